"""Winograd's filters in integers, for 8-bit data: int16 products whose sums give the exact result.

The weights' matrix is scaled to integers, so the output comes out multiplied by 2**a * 3**b, modulo 2**32. An inverse
removes the odd factor and a shift the even one, which is exact if the result fits the 32 - a bits that are left.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from .._core.kernels import TransformAxis
from .._core.program import Value, lower, read
from .toom_cook import Filter, minimal_filter, toom_cook

Step = Callable[[Value], Value]

SIZES = (2, 4)  # outputs of a filter of 3 taps
_SCALES = {1: 1, 2: 2, 4: 24}


@cache
def integer_filter(size: int, taps: int, stride: int, shrunk: bool) -> Filter:
    """With two axes of F(4,3) the weights would outgrow int16, so one has them `shrunk`, and its outputs make up."""
    if size == 1:
        return minimal_filter(size, taps, stride)
    f = toom_cook(size, taps, (1, 2)[: size // 2])
    restored = (1, 2, 2, 1, 1, 4) if shrunk and size == 4 else (1,) * f.products
    scales = [_SCALES[size] // factor for factor in restored]
    weights = tuple(tuple(float(round(g * s)) for g in row) for row, s in zip(f.weights, scales, strict=True))
    return Filter(f.inputs, weights, tuple(tuple(map(mul, row, restored)) for row in f.outputs))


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


def _factors(sizes: Sequence[int]) -> tuple[int, int]:
    """The odd part of the scale, and the exponent of its even part."""
    scale = math.prod(_SCALES[size] for size in sizes)
    shift = (scale & -scale).bit_length() - 1
    return scale >> shift, shift


@cache
def unscaling(sizes: tuple[int, ...]) -> Step:
    odd, shift = _factors(sizes)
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


def result_limit(sizes: Sequence[int]) -> int:
    return 2 ** (31 - _factors(sizes)[1])


@cache
def pairing_axis() -> TransformAxis:
    """Joins the weights of two channels into one lane of int16."""
    low, high = read(0, True), read(1, True)
    return TransformAxis(2, 1, lower([low + ((high - (low >> 31)) << 16)]))  # a negative low borrows one from high
