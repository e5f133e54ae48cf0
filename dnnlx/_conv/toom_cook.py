"""The matrices of Winograd's minimal filters along one axis, their rounding error, and their programs."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import mul
from typing import NamedTuple

from .._core.kernels import TransformAxis
from .._core.program import Value, fma, lower, read, to_float

Matrix = tuple[tuple[float, ...], ...]

MOST_CONSTANTS = 20  # that a program keeps in registers

# By the number of products. Each point comes with its negative; infinity is always one, and 0 makes up the count.
# Chosen among short binary fractions for the least `Filter.error`.
POINTS = {
    3: (1,),
    4: (1,),
    5: (0.40625, 1.25),
    6: (0.6875, 1.4375),
    7: (0.3125, 0.875, 1.625),
    8: (0.5625, 1, 1.8125),
    9: (0.25, 0.71875, 1.09375, 2),
}


class Filter(NamedTuple):
    """y = outputs @ ((weights @ w) * (inputs @ x)): a few outputs of a correlation along one axis."""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix

    @property
    def size(self) -> int:
        return len(self.outputs)

    @property
    def products(self) -> int:
        return len(self.inputs)

    @property
    def distinct_weights(self) -> Matrix:
        return tuple(dict.fromkeys(self.weights))

    @property
    def error(self) -> float:
        """On random data, the rounding error of the worst output over that of the direct sum."""
        powers = [math.hypot(*x) * math.hypot(*w) for x, w in zip(self.inputs, self.weights, strict=True)]
        return max(math.hypot(*map(mul, row, powers)) for row in self.outputs) / math.sqrt(len(self.weights[0]))


def _unit(index: int, length: int) -> tuple[float, ...]:
    return tuple(float(i == index) for i in range(length))


@cache
def _interpolation(points: tuple[float, ...]) -> tuple[Matrix, list[float]]:
    """The input matrix: the coefficients of P(x) / (x - p) for each point, then of P(x), whose roots are the points.

    Also each quotient's value at its own point.
    """
    whole = [1.0]
    for p in points:
        whole = [below - p * term for below, term in zip([0.0, *whole], [*whole, 0.0], strict=True)]
    rows, values = [], []
    for p in points:
        quotient, value = [0.0], 0.0
        for term in whole[:0:-1]:  # exact, since the points are short binary fractions
            quotient.append(term + p * quotient[-1])
            value = value * p + quotient[-1]
        rows.append(tuple(quotient[::-1]))
        values.append(value)
    return (*rows, tuple(whole)), values


def toom_cook(size: int, taps: int, positive_points: tuple[float, ...] = ()) -> Filter:
    """Evaluates both polynomials at `size + taps - 1` points, and interpolates, transposed."""
    n = size + taps - 1
    if size == 1 or taps == 1:
        eye = tuple(_unit(i, n) for i in range(n))
        return Filter(eye, eye, ((1.0,) * n,)) if size == 1 else Filter(eye, ((1.0,),) * n, eye)
    points = [0.0] * (1 - n % 2) + [sign * point for point in positive_points or POINTS[n] for sign in (1.0, -1.0)]
    inputs, values = _interpolation(tuple(points))
    weights = [tuple([p**k / value for k in range(taps)]) for p, value in zip(points, values, strict=True)]
    outputs = tuple([(*[p**o for p in points], float(o == size - 1)) for o in range(size)])
    return Filter(inputs, (*weights, _unit(taps - 1, taps)), outputs)


@cache
def minimal_filter(size: int, taps: int, stride: int) -> Filter:
    """With a stride, the taps at each position within it form a filter of their own, and the results add up."""
    if stride == 1:
        return toom_cook(size, taps)

    def spread(rows: Matrix, first: int, length: int) -> Matrix:
        wide = [[0.0] * length for _ in rows]
        for target, row in zip(wide, rows, strict=True):
            target[first::stride] = row
        return tuple(map(tuple, wide))

    inputs: Matrix = ()
    weights: Matrix = ()
    outputs: Matrix = ((),) * size
    for first in range(min(stride, taps)):
        part = toom_cook(size, len(range(first, taps, stride)))
        inputs += spread(part.inputs, first, (size - 1) * stride + taps)
        weights += spread(part.weights, first, taps)
        outputs = tuple(so_far + row for so_far, row in zip(outputs, part.outputs, strict=True))
    return Filter(inputs, weights, outputs)


def _mirrored(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether the two are equal but for some signs, so that a sum and a difference serve both."""
    return list(map(abs, a)) == list(map(abs, b)) and len({x == y for x, y in zip(a, b, strict=True) if x}) == 2


Step = Callable[[Value], Value] | None


def _combine_floats(terms: list[tuple[float, Value]], constant: Callable[[float], Value]) -> Value:
    (first, total), *rest = terms
    total = total if first == 1 else total * constant(first)
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else fma(x, constant(factor), total)
    return total


def _combine_integers(terms: list[tuple[float, Value]]) -> Value:
    def times(x: Value, n: int) -> Value:
        return x if n == 1 else x << n.bit_length() - 1 if n > 0 and n & (n - 1) == 0 else x * n

    (first, x), *rest = sorted(terms, key=lambda term: term[0] < 0)
    total = times(x, int(first))
    for factor, x in rest:
        total = total + times(x, int(factor)) if factor > 0 else total - times(x, -int(factor))
    return total


@cache
def transform_axis(
    matrix: Matrix, hold_constants: bool, integer: bool = False, before: Step = None, after: Step = None
) -> TransformAxis:
    """The program for `after(matrix @ before(x))`. Constants are reloaded at each use unless `hold_constants`."""
    held: dict[float, Value] = {}
    hold_constants &= len({abs(factor) for row in matrix for factor in row}) <= MOST_CONSTANTS

    def constant(value: float) -> Value:
        if value not in held or not hold_constants:
            held[value] = to_float(value)
        return held[value]

    def combine(terms: Iterable[tuple[float, Value]]) -> Value:
        present = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
        return _combine_integers(present) if integer else _combine_floats(present, constant)

    def finish(value: Value) -> Value:
        return after(value) if after else value

    values = [before(read(i, integer)) if before else read(i, integer) for i in range(len(matrix[0]))]
    columns = [list(column) for column in zip(*matrix, strict=True)]
    for i in range(len(values) - 1):
        if _mirrored(a := columns[i], b := columns[i + 1]) and len(matrix) < len(values):
            values[i : i + 2] = values[i] + values[i + 1], values[i] - values[i + 1]
            columns[i : i + 2] = (
                [x if (x == y) == same else 0.0 for x, y in zip(a, b, strict=True)] for same in (True, False)
            )
    rows = list(zip(*columns, strict=True))
    results: list[Value] = []
    while len(results) < len(rows):
        row, *below = rows[len(results) : len(results) + 2]
        if below and _mirrored(row, below[0]) and sum(map(bool, row)) > 2:
            even, odd = (
                combine((x, v) for x, y, v in zip(row, below[0], values, strict=True) if (x == y) == same)
                for same in (True, False)
            )
            results += [finish(even + odd), finish(even - odd)]
        else:
            results.append(finish(combine(zip(row, values, strict=True))))
    return TransformAxis(len(values), len(rows), lower(results))
