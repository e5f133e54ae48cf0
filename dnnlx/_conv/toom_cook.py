"""The matrices of Winograd's minimal filters along one axis, and their rounding error."""

import math
from functools import cache
from operator import mul
from typing import NamedTuple

from .._core.panels import ceil_div

Matrix = tuple[tuple[float, ...], ...]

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
    def feeds(self) -> list[int]:
        """For each product, a bit for each output that needs it."""
        return [sum([1 << o for o, x in enumerate(column) if x]) for column in zip(*self.outputs, strict=True)]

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


def shares(size: int, taps: int, stride: int) -> list[range]:
    """The taps of each filter in a sum: those at one position within the stride, in pieces that have enough points."""
    phases = [range(first, taps, stride) for first in range(min(stride, taps))]
    counts = [ceil_div(len(phase), max(POINTS) + 1 - size) if size > 1 else 1 for phase in phases]
    return [
        phase[i * len(phase) // n : (i + 1) * len(phase) // n]
        for phase, n in zip(phases, counts, strict=True)
        for i in range(n)
    ]


@cache
def minimal_filter(size: int, taps: int, stride: int) -> Filter:
    """A strided or long filter is a sum of several."""
    parts = shares(size, taps, stride)
    if stride == len(parts) == 1:
        return toom_cook(size, taps)

    def spread(rows: Matrix, first: int, length: int) -> Matrix:
        wide = [[0.0] * length for _ in rows]
        for target, row in zip(wide, rows, strict=True):
            target[first : first + len(row) * stride : stride] = row
        return tuple(map(tuple, wide))

    inputs: Matrix = ()
    weights: Matrix = ()
    outputs: Matrix = ((),) * size
    for share in parts:
        part, first = toom_cook(size, len(share)), share.start
        inputs += spread(part.inputs, first, (size - 1) * stride + taps)
        weights += spread(part.weights, first, taps)
        outputs = tuple(so_far + row for so_far, row in zip(outputs, part.outputs, strict=True))
    return Filter(inputs, weights, outputs)
