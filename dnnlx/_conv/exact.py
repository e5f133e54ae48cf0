"""Winograd's filters in integers, for 8-bit data: int16 products whose sums give the exact result.

The weights' matrix is scaled to integers, so the output comes out multiplied by 2**a * 3**b, modulo 2**32. An inverse
removes the odd factor and a shift the even one, which is exact if the result fits the 32 - a bits that are left.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from .._core.kernels import TransformAxis
from .._core.program import Value, lower, read
from .toom_cook import Filter, minimal_filter

Step = Callable[[Value], Value]

_COMMON_SCALE = 24  # makes the weights' matrix whole at any of the points
_LARGEST_SHRUNK = 7  # of the sum of a row's magnitudes


def _shrinking(row: list[int]) -> int:
    """A power of two that divides the row."""
    factor = 1
    while sum(map(abs, row)) > factor * _LARGEST_SHRUNK and math.gcd(*row) % (2 * factor) == 0:
        factor *= 2
    return factor


@cache
def integer_filter(size: int, taps: int, stride: int, shrunk: bool) -> Filter:
    """With two axes the weights would outgrow int16, so one has them `shrunk`, and its outputs make up."""
    f = minimal_filter(size, taps, stride, True)
    rows = [[round(g * _COMMON_SCALE) for g in row] for row in f.weights]
    surplus = math.gcd(_COMMON_SCALE, *chain(*rows))
    rows = [[g // surplus for g in row] for row in rows]
    restored = [_shrinking(row) if shrunk else 1 for row in rows]
    weights = tuple(tuple(g / factor for g in row) for row, factor in zip(rows, restored, strict=True))
    outputs = tuple(tuple(map(mul, row, restored)) for row in f.outputs)
    return Filter(f.inputs, weights, outputs, _COMMON_SCALE // surplus)


def fits_int16(filters: Sequence[Filter], crossed: bool = False) -> bool:
    """At every point, for int8 weights and data that spans 255 at most, 0 included. Crossed products add the two."""
    points = [(255.0, 0.0, 128.0)]  # the sums of the data's positive and negative factors, and the largest weight
    for f in filters:
        rows = {
            (sum(x for x in row if x > 0), -sum(x for x in row if x < 0), sum(map(abs, w)))
            for row, w in zip(f.inputs, f.weights, strict=True)
        }
        points = [(up * p + down * n, up * n + down * p, weight * w) for up, down, weight in points for p, n, w in rows]
    return all((max(up, down) + weight if crossed else max(up, down, weight)) < 2**15 for up, down, weight in points)


def scale_of(filters: Sequence[Filter]) -> int:
    return math.prod(f.scale for f in filters)


def _factors(scale: int) -> tuple[int, int]:
    """The odd part, and the exponent of the even part."""
    shift = (scale & -scale).bit_length() - 1
    return scale >> shift, shift


@cache
def unscaling(scale: int) -> Step:
    odd, shift = _factors(scale)
    inverse = (pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31
    return lambda x: (x * inverse if odd > 1 else x) >> shift


class SmallSums(NamedTuple):
    """Whether these weights keep every result within `limit`, whatever the data."""

    shape: tuple[int, ...]  # (groups, a, b, taps), summed over taps and `axis`
    axis: int
    limit: int

    def __call__(self, w: Any) -> bool:
        w, axes = w.reshape(self.shape), (self.axis, 3)
        positive = np.maximum(w, 0).sum(axes, np.int32)
        return 255 * int(max(positive.max(), (positive - w.sum(axes, np.int32)).max())) < self.limit


def result_limit(filters: Sequence[Filter]) -> int:
    return 2 ** (31 - _factors(scale_of(filters))[1])


@cache
def pairing_axis() -> TransformAxis:
    """Joins the weights of two channels into one lane of int16."""
    low, high = read(0, True), read(1, True)
    return TransformAxis(2, 1, lower([low + ((high - (low >> 31)) << 16)]))  # a negative low borrows one from high
