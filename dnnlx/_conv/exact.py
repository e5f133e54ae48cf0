"""Winograd's filters in integers, for 8-bit data: int16 products whose sums give the exact result.

The weights' matrix is scaled to integers, so the output comes out multiplied by 2**a * 3**b, modulo 2**32. An inverse
removes the odd factor and a shift the even one, which is exact if the result fits the 32 - a bits that are left.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._core.kernels import TransformAxis
from .._core.program import Value, lower, read
from .toom_cook import Filter, Matrix, minimal_filter, toom_cook

Step = Callable[[Value], Value]

SIZES = (2, 4)  # outputs of a filter of 3 taps
_SCALES = {1: 1, 2: 2, 4: 24}


@cache
def integer_filter(size: int, taps: int, stride: int) -> Filter:
    if size == 1:
        return minimal_filter(size, taps, stride)
    f, scale = toom_cook(size, taps, (1, 2)[: size // 2]), _SCALES[size]
    restored = 4 if size == 4 else 1  # the last weight would outgrow int16, so the output transform makes up the scale
    scales = [scale] * (f.products - 1) + [scale // restored]
    weights = tuple(tuple(float(round(g * s)) for g in row) for row, s in zip(f.weights, scales, strict=True))
    return Filter(f.inputs, weights, tuple((*row[:-1], row[-1] * restored) for row in f.outputs))


def _gain(matrices: Sequence[Matrix]) -> float:
    return math.prod(max(sum(map(abs, row)) for row in matrix) for matrix in matrices)


def fits_int16(filters: Sequence[Filter]) -> bool:
    """For data that spans at most 255, and int8 weights."""
    return max(255 * _gain([f.inputs for f in filters]), 128 * _gain([f.weights for f in filters])) < 2**15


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
