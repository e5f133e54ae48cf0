"""Winograd's minimal filters, transposed: F(3, 4) where the forward pass has F(4, 3)."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from ..problem import Problem
from ..tiling import MOST_POINTS, Sizes, axis_options
from ..toom_cook import Filter, Matrix, minimal_filter

LARGEST_ERROR = 45  # times that of a direct sum over 64 tiles: about 1.5e-5 of the largest result
FAR_POINT = 1.5  # cycles


class Axis(NamedTuple):
    """taps = back @ m, where m[k] sums (x_rows @ x)[i] * (dy_rows @ dy)[j] over the pairs (i, j) of terms[k]."""

    x_rows: Matrix
    dy_rows: Matrix
    back: Matrix
    terms: tuple[tuple[tuple[int, int], ...], ...]
    errors: tuple[float, float]  # as Filter.error, for random dy and for constant dy


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@cache
def _axis(size: int, taps: int, stride: int) -> Axis:
    """Equal rows for dy are computed once, and products that go back alike share a sum."""
    forward = minimal_filter(size, taps, stride)
    f = Filter(forward.inputs, _transposed(forward.outputs), _transposed(forward.weights))
    level = f._replace(weights=tuple((sum(row),) for row in f.weights))
    dy_rows, columns = f.distinct_weights, forward.distinct_weights
    terms = tuple(
        tuple((i, dy_rows.index(f.weights[i])) for i, row in enumerate(forward.weights) if row == column)
        for column in columns
    )
    return Axis(f.inputs, dy_rows, _transposed(columns), terms, (f.error, level.error / math.sqrt(size)))


def axes_of(p: Problem, sizes: Sizes) -> list[Axis]:
    return [_axis(*axis) for axis in zip(sizes, p.phases[0].kernel, p.stride, strict=True)]


def is_accurate(axes: list[Axis], tiles: int) -> bool:
    error = max(map(math.prod, zip(*(axis.errors for axis in axes), strict=True)))
    return error * math.sqrt(max(tiles, 40) / 64) <= LARGEST_ERROR


def tile_sizes(p: Problem) -> Iterator[Sizes]:
    """The accurate enough tile sizes, roughly the fastest first."""
    ranked = []
    for z, y, x in product(*map(axis_options, [False] * 3, p.extent[1:], p.phases[0].kernel, p.stride, p.dilation)):
        if z[0] * y[0] * x[0] > 1 and (points := z[2] * y[2] * x[2]) <= MOST_POINTS:
            ranked.append((points * (p.extent[0] * z[1] * y[1] * x[1] + 8), (z[0], y[0], x[0])))
    return (sizes for _, sizes in sorted(ranked) if is_accurate(axes_of(p, sizes), 0))


@cache
def _line_cycles(matrix: Matrix) -> float:
    """Measured: a cycle for each load and store, and less for each factor."""
    factors = sum(abs(factor) not in (0, 1) for row in matrix for factor in row)
    return len(matrix) + len(matrix[0]) + 0.23 * factors if len(matrix) * len(matrix[0]) > 1 else 0


def transform_cycles(matrices: Sequence[Matrix]) -> float:
    """For one vector of channels, with its input and output beyond L1."""
    ins, outs = [len(matrix[0]) for matrix in matrices], list(map(len, matrices))
    passes = sum(math.prod(ins[:a]) * math.prod(outs[a + 1 :]) * _line_cycles(matrices[a]) for a in range(3))
    return passes + FAR_POINT * (math.prod(ins) + math.prod(outs))
