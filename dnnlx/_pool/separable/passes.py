"""The passes over one staged box. Places and distances are in elements of scratch memory."""

from collections.abc import Callable
from functools import cache, reduce
from operator import add, mul
from typing import NamedTuple

from ..._core import staging
from ..._core.kernels import TransformAxis
from ..._core.layout import Box
from ..._core.program import Value, if_less, lower, maximum, read
from ..._core.sizes import ceil_div, odd_lines, round_up
from ..._core.staging import Window
from ..descriptor import Axis

MOST_TAPS = 7  # of a level
STRANDS = 32  # into which the search for Inf cuts an array
UNIT = 16  # elements, a whole number of vectors


class Level(NamedTuple):
    """Each new window joins `taps` of the last level's, which lie `step` cells apart, and then `rest` single cells."""

    taps: int
    step: int
    rest: int
    cell: int = 1  # the distance from one to the next

    @property
    def span(self) -> int:
        """By how much it widens them."""
        return ((self.taps - 1) * self.step + self.rest) * self.cell

    def along(self, place: int, first: int, end: int) -> list[int]:
        return [place + n * self.step * self.cell for n in range(first, end)]


class Pass(NamedTuple):
    program: TransformAxis
    inputs: list[int]
    output: int
    length: int


@cache
def _levels(window: int, overlap: bool) -> tuple[Level, ...]:
    """The cheapest that make a window so wide. Those that may `overlap` need no single cells."""
    options = []
    for taps in range(2, min(window, MOST_TAPS) + 1):
        step, rest = divmod(window, taps)
        options.append((*_levels(step + rest * overlap, overlap), Level(taps, step, 0 if overlap else rest)))
    return min(options, key=lambda levels: sum(level.taps + level.rest + 5 for level in levels), default=())


def _later_if_greater(most: Value, cell: Value) -> Value:
    return maximum(cell, most)


@cache
def _joining(combine: Callable[[Value, Value], Value], taps: int) -> TransformAxis:
    return TransformAxis(taps, 1, lower([reduce(combine, map(read, range(taps)))]))


@cache
def _searching() -> TransformAxis:
    """The maximum, which passes over NaN."""
    return TransformAxis(
        STRANDS, 1, lower([reduce(_later_if_greater, map(read, range(1, STRANDS)), maximum(read(0), 0.0))])
    )


@cache
def _dividing(constant: int) -> TransformAxis:
    """By the constant, or else by a count of cells, which may be zero between rows."""
    return TransformAxis(2 - bool(constant), 1, lower([read(0) / (constant or maximum(read(1), 1.0))]))


@cache
def _routing(taps: int) -> TransformAxis:
    """Its inputs are a cell with `taps - 1` on each side, and the amounts of the windows over it, earliest first.

    The cell wins a window if it is above those before it, and not below those after it.
    """
    cell, later, total = read(taps - 1), read(taps), read(2 * taps - 1)
    for tap in range(1, taps):
        total = if_less(read(tap - 1), cell, total, 0)
        later = maximum(later, read(taps - 1 + tap)) if tap > 1 else later
        total += if_less(cell, later, 0, read(2 * taps - 1 + tap))
    return TransformAxis(3 * taps - 1, 1, lower([total]))


class Schedule:
    """Each of the last four methods adds the passes for one kind of pooling, and returns the place of the result."""

    def __init__(self, axes: tuple[Axis, ...], average: bool, window: Window, box: Box) -> None:
        image, self.combine = window.image, add if average else _later_if_greater
        self.levels = [  # x comes first, which decides ties as the order depth, height, width does
            [level._replace(cell=stride) for level in _levels(axis.window, not average)]
            for axis, stride in zip(axes[::-1], image.strides[::-1], strict=True)
            if axis.window > 1
        ]
        spans = [level.span for levels in self.levels for level in levels]
        self.span, self.size = sum(spans), staging.buffer_bytes(image) // image.dtype.itemsize
        self.margin = sum(round_up(span, UNIT) for span in spans) + UNIT  # which passes may read or write
        self.strand = odd_lines(ceil_div(self.size, STRANDS), UNIT)
        self.first = sum(map(mul, window.before, image.strides))  # of the box's own cells
        counts, strides = (image.channels, *box[1:]), (image.c_stride, *image.strides)
        self.length = 1 + sum((n - 1) * stride for n, stride in zip(counts, strides, strict=True))
        self.passes: list[Pass] = []
        self.end = self.margin

    def array(self) -> int:
        place = self.end
        self.end += odd_lines(self.strand * STRANDS + self.margin, UNIT)
        return place

    def run(self, program: TransformAxis, inputs: list[int], output: int, low: int, high: int) -> int:
        """On the elements from `low` to `high` past each place."""
        low -= low % UNIT
        self.passes.append(Pass(program, [at + low for at in inputs], output + low, round_up(high - low, UNIT)))
        return output

    def search(self, x: int) -> None:
        """It must be the first pass. Its output is where the next array will be."""
        self.run(_searching(), [x + n * self.strand for n in range(STRANDS)], self.end, 0, self.strand)

    def widen(self, place: int, low: int, high: int, keeps: bool = False) -> list[int]:
        """Returns the places of the cells and of each level. Unless it `keeps` them, an axis's levels share one."""
        places, high = [place], high + self.span
        for levels in self.levels:
            cells = places[-1]
            for level in levels:
                rest = cells + level.taps * level.step * level.cell
                inputs = level.along(places[-1], 0, level.taps) + [rest + n * level.cell for n in range(level.rest)]
                output, high = self.array() if keeps or level is levels[0] else places[-1], high - level.span
                places.append(self.run(_joining(self.combine, len(inputs)), inputs, output, low, high))
        return places

    def divide(self, place: int, ones: int | None, cells: int, low: int, high: int, output: int) -> int:
        """By a window's `cells`, or else by how many of them are `ones`."""
        counts = [] if ones is None else self.widen(ones, 0, min(high, self.size - self.span))[-1:]
        return self.run(_dividing(0 if counts else cells), [place, *counts], output, low, high)

    def windows(self, x: int) -> int:
        self.search(x)
        return self.widen(x, 0, self.length)[-1]

    def averages(self, x: int, ones: int | None, cells: int) -> int:
        sums = self.windows(x)
        return self.divide(sums, ones, cells, 0, self.length, sums)

    def shares(self, dy: int, ones: int | None, cells: int) -> int:
        low, high = self.first - self.span, self.first + self.length
        shares = self.divide(dy, ones, cells, low, high, self.array())
        return self.widen(shares, low, low + self.length)[-1] + low

    def routes(self, x: int, dy: int) -> int:
        """Back through the levels. Each pass stores a little below what it reads, in the array of the last level."""
        self.search(x)
        high = self.first + self.length
        *places, output = self.widen(x, 0, min(high, self.size - self.span), keeps=True)
        self.passes.pop()  # the windows' own maxima are of no use
        levels, amounts, low = [level for levels in self.levels for level in levels], dy, self.first - self.span
        for level, cells in zip(levels[::-1], places[::-1], strict=True):
            inputs = level.along(cells, 1 - level.taps, level.taps) + level.along(amounts, 1 - level.taps, 1)
            output, low = output - round_up(level.span, UNIT) * (amounts != dy), low + level.span
            amounts = self.run(_routing(level.taps), inputs, output, low, high)
        return amounts + self.first
