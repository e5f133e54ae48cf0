"""The matrices of Winograd's minimal filters along one axis, and their rounding error."""

from collections.abc import Hashable, Iterable
from functools import cache
from itertools import compress
from typing import NamedTuple

from .._core.sizes import ceil_div
from .interpolation import interpolation, rounding_error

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
WHOLE_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)  # an integer filter takes the first few; more would outgrow int16


def numbered(items: Iterable[Hashable]) -> list[int]:
    """Equal items share a number; the numbers count up in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]


class Filter(NamedTuple):
    """y = outputs @ ((weights @ w) * (inputs @ x)): a few outputs of a correlation along one axis."""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix
    scale: int = 1  # by which y comes out too large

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
    def sums(self) -> list[int]:
        """For each product, the number of its sum: those that the outputs take alike are added first."""
        return numbered(zip(*self.outputs, strict=True))

    @property
    def outputs_of_sums(self) -> Matrix:
        return tuple(zip(*dict.fromkeys(zip(*self.outputs, strict=True)), strict=True))

    @property
    def feeds(self) -> list[int]:
        """For each product, a bit for each output that needs it."""
        bits = [1 << o for o in range(self.size)]
        return [sum(compress(bits, column)) for column in zip(*self.outputs, strict=True)]

    @property
    def error(self) -> float:
        return rounding_error(self.inputs, self.weights, self.outputs)


def most_products(integer: bool) -> int:
    """In one filter of a sum."""
    return len(WHOLE_POINTS) + 1 if integer else max(POINTS)


def _toom_cook(size: int, taps: int, integer: bool) -> Filter:
    """Evaluates both polynomials at `size + taps - 1` points, and interpolates, transposed."""
    n = size + taps - 1
    if size == 1 or taps == 1:
        eye = tuple([(0.0,) * i + (1.0,) + (0.0,) * (n - 1 - i) for i in range(n)])
        return Filter(eye, eye, ((1.0,) * n,)) if size == 1 else Filter(eye, ((1.0,),) * n, eye)
    if integer:
        return Filter(*interpolation(WHOLE_POINTS[: n - 1], size, taps))
    points = [0.0] * (1 - n % 2) + [sign * point for point in POINTS[n] for sign in (1.0, -1.0)]
    return Filter(*interpolation(points, size, taps))


def _without_last_tap(f: Filter, integer: bool) -> Filter:
    """It needs no point at infinity. The products of a single float tap can all have the same weight."""
    inputs, weights = (tuple(row[:-1] for row in matrix[:-1]) for matrix in (f.inputs, f.weights))
    if len(weights[0]) == 1 and not integer:
        inputs = tuple(tuple(x * w for x in row) for row, (w,) in zip(inputs, weights, strict=True))
        weights = ((1.0,),) * len(weights)
    return Filter(inputs, weights, tuple(row[:-1] for row in f.outputs))


def shares(size: int, taps: int, stride: int, integer: bool) -> list[range]:
    """The taps of each filter in a sum: those at one position within the stride, in pieces that have enough points.

    Their lengths differ by one at most.
    """
    phases = [range(first, taps, stride) for first in range(min(stride, taps))]
    n = ceil_div(len(phases[0]), most_products(integer) + 1 - size) if size > 1 else 1
    return [phase[i * len(phase) // n : (i + 1) * len(phase) // n] for phase in phases for i in range(n)]


@cache
def minimal_filter(size: int, taps: int, stride: int, integer: bool = False) -> Filter:
    """A strided or long filter is a sum of several, at the same points, so that their products can be added first."""
    if size == 1:
        return _toom_cook(size, taps, integer)
    parts = shares(size, taps, stride, integer)
    longest = _toom_cook(size, max(map(len, parts)), integer)
    shorter = _without_last_tap(longest, integer)

    def spread(rows: Matrix, first: int, length: int) -> Matrix:
        wide = [[0.0] * length for _ in rows]
        for target, row in zip(wide, rows, strict=True):
            target[first : first + len(row) * stride : stride] = row
        return tuple(map(tuple, wide))

    inputs: Matrix = ()
    weights: Matrix = ()
    outputs: Matrix = ((),) * size
    for share in parts:
        part, first = longest if len(share) == len(longest.weights[0]) else shorter, share.start
        inputs += spread(part.inputs, first, (size - 1) * stride + taps)
        weights += spread(part.weights, first, taps)
        outputs = tuple(so_far + row for so_far, row in zip(outputs, part.outputs, strict=True))
    return Filter(inputs, weights, outputs)
