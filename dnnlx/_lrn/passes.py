"""Arranges the window sums of a normalization as passes over rows that stay in the cache.

A tensor is seen as (outer, rows, width). Windows are separable, so each of their axes is one pass; the last pass also
runs a formula. Forward is one such stage. Backward is two, and the second follows the first through a ring of rows.
A pass down the rows takes a stack of them at once, and if it is the only pass, it can run both stages.
So can a pass that is unrolled over a whole period of vectors, such as all the channels of a pixel.
"""

import math
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import TensorDesc
from .._core.cpu import Machine
from .._core.dtypes import BF16, DType, readable
from .._core.panels import ceil_div, round_up
from .._core.program import Program, lower, read
from . import formulas, programs, unrolled
from .descriptor import LrnDesc
from .programs import Formula

LONGEST_SHIFTED = 4096  # elements in a period; it bounds the table of positions
LONGEST_DOUBLED = 32768  # elements in a period, whose sums should stay in L2
WIDEST_DOUBLED = 8192  # elements in a window, which the kernel keeps on its stack
NARROWEST_ROW = 128  # elements that repay a call of their own
PASS_OPERATIONS = 4  # for a vector that goes through a buffer
WIDEST_STACKED = 1000  # taps, which are unrolled
WIDEST_IN_ONE_PASS = 24  # taps of a gradient; beyond, the taller stacks that separate stages allow save more
LONGEST_UNROLLED = 30  # vectors in a period; longer code is slow to fetch while data streams through L2
UNROLLED_VECTORS = 6  # in a round of a pipeline, at least; more do worse outside L2
MOST_STRANDS = 16  # that prefetching keeps up with
LARGEST_STRANDED = 2**28  # elements in an image: a kernel reaches its strands by 32-bit displacements
# Rows, and whether x stays in registers; best first.
STACKS = ((16, False), (12, False), (8, False), (6, True), (4, True), (4, False), (3, True), (3, False), (2, False))


class Taps(IntEnum):
    GIVEN = 0
    DOUBLED = 1
    SHIFTED = 2
    BLOCKED = 3
    STACKED = 4
    UNROLLED = 5


class LrnSpec(NamedTuple):
    real: DType
    src_type: DType
    squares: bool
    taps: Taps
    length: int
    inner: int
    before: int
    after: int
    cycle: int
    arrays: tuple[DType, ...]
    inputs: int
    program: Program
    vectors: int
    interleaved: Program
    beta: float
    stream: bool = False
    ahead: tuple[int, ...] = ()
    row_bytes: tuple[int, ...] = ()


class Axis(NamedTuple):
    """`length` cells of `inner` elements; a window runs from `before` cells earlier to `after` cells later.

    With a length of 0, it has no ends at which to clip a window.
    """

    length: int
    inner: int
    before: int = 0
    after: int = 0

    @property
    def period(self) -> int:
        return self.length * self.inner

    @property
    def halo(self) -> int:
        return self.before + self.after

    @property
    def reach(self) -> int:
        """In elements."""
        return max(self.before, self.after) * self.inner

    def mirrored(self) -> "Axis":
        return self._replace(before=self.after, after=self.before)


class Pass(NamedTuple):
    axis: Axis
    spec: LrnSpec
    positions: NDArray[Any] | None


class Passes:
    def __init__(self, desc: LrnDesc, machine: Machine, backward: bool) -> None:
        self.desc, self.machine, self.backward = desc, machine, backward
        self.real = desc.epilogue.sums
        self.lanes = machine.lanes(self.real)
        self.x = desc.layout.served(desc.x, readable(desc.x.dtype, self.real))
        self.dy = desc.dy.stored_as(readable(desc.dy.dtype, self.real), self.x.order)
        self.dst = desc.epilogue.dst.stored_as(order=self.x.order)
        self.image = desc.layout.image(self.x)

    def arrange(self, unrolls: bool) -> None:
        desc = self.desc
        self.block = 0 if desc.within_channel else desc.layout.block
        self.stack, self.keeps, self.strands, self.unrolls = 0, False, 1, unrolls
        axes, size = self.window_axes(), max(self.x.size, 1)
        self.across_blocks: Axis | None = None
        if 0 < self.block < self.image.channels and axes and self.makes_strands(axes[0]):
            self.strands = self.image.channels // self.block
            self.rows, self.block = Axis(math.prod(self.image.size), self.block), 0
        elif self.block and axes and axes[0].reach < min(self.lanes, self.block):
            self.across_blocks = window = axes.pop()._replace(length=self.block)
            blocks, self.block = self.image.channels // self.block, 0
            self.rows = Axis(blocks, size // self.image.n // blocks, min(window.before, 1), min(window.after, 1))
        elif self.block:
            self.rows = Axis(max(math.prod(self.image.size), 1), max(self.image.channels, 1))
        elif axes and self.makes_rows(axes[0], len(axes)):
            self.rows = axes.pop(0)
        else:
            period = axes[0].period if axes else 1
            self.rows = Axis(size // period, period)
        self.others, self.outer = axes, size // self.rows.period // self.strands

    def window_axes(self) -> list[Axis]:
        """Outermost first, without those along which a window holds one cell."""
        image, size = self.image, self.desc.size
        found = zip(image.size, image.strides, strict=True) if self.desc.within_channel else None
        axes = (
            Axis(length, inner, min((size - 1) // 2, length - 1), min(size // 2, length - 1))
            for length, inner in found or [(image.channels, image.c_stride)]
        )
        return [axis for axis in axes if axis.halo and self.x.size]

    def doubling_operations(self, axis: Axis) -> float:
        """For one vector of results. Each period is rounded up to vectors, and followed by a gap."""
        size = axis.halo + 1
        vectors = ceil_div(axis.period, self.lanes) + ceil_div(axis.reach, self.lanes)
        return 2 * (size.bit_length() + size.bit_count() - 1) * vectors * self.lanes / axis.period

    def can_unroll(self, axis: Axis, group: int) -> bool:
        longest = LONGEST_UNROLLED * (1 if axis.reach < group else 2)  # a wide window has no other way as quick
        return self.unrolls and axis.period % group == 0 and axis.period <= longest * group

    def makes_strands(self, window: Axis) -> bool:
        """Whether to take all the blocks of a pixel at once. Narrow windows can also take a block at a time."""
        group, far = min(self.lanes, self.block), self.machine.prefetches(2 * self.x.nbytes)
        suits_memory = window.length <= MOST_STRANDS * self.block and (self.block >= self.lanes or not far)
        possible = self.can_unroll(window, group) and self.x.size // self.image.n < LARGEST_STRANDED
        return possible and (suits_memory or window.reach >= group)

    def taps_for(self, axis: Axis) -> Taps:
        """The cheapest way along an axis within the rows."""
        if self.strands > 1 or self.can_unroll(axis, self.lanes):
            return Taps.UNROLLED
        doubles = axis.period <= LONGEST_DOUBLED and axis.halo * axis.inner <= WIDEST_DOUBLED
        costs = {Taps.DOUBLED: self.doubling_operations(axis) + PASS_OPERATIONS if doubles else math.inf}
        if axis.period > LONGEST_SHIFTED or self.has_margins(axis):
            costs[Taps.GIVEN] = axis.halo * (2 if axis.inner % self.lanes else 1.25)  # loads may straddle lines
        if axis.period <= LONGEST_SHIFTED and axis.reach < self.lanes:
            costs[Taps.SHIFTED] = 2.4 * axis.halo if axis.period % self.lanes else 4 * math.sqrt(axis.halo)
        return min(costs, key=lambda taps: (costs[taps], -taps))

    def makes_rows(self, axis: Axis, passes: int) -> bool:
        """Whether to go down the outermost axis row by row, which takes a call for each pass."""
        narrowest = NARROWEST_ROW * (passes if axis.period <= LONGEST_SHIFTED else 1)
        return axis.inner >= narrowest or self.taps_for(axis) == Taps.GIVEN

    def has_margins(self, axis: Axis) -> bool:
        """Whether zeros lie beyond the ends of the axis: the rows that a stack leaves are set apart."""
        return bool(self.stack) and axis.period == self.rows.inner

    def vector_counts(self, axis: Axis, taps: Taps) -> list[int]:
        """For a block, best first. Shifted taps need no masks if blocks keep step with the period."""
        if taps == Taps.DOUBLED:
            return [10 if self.machine.has("avx512") else 4]
        period, ragged = divmod(axis.period, self.lanes)
        in_step = [n for n in (4, 6, 3, 5, 7, 2) if not ragged and (period % n == 0 or n % period == 0)]
        return [*(in_step if taps == Taps.SHIFTED else [6] if taps == Taps.GIVEN else []), 4, 2, 1]

    def fits(self, program: Program, result: DType, held: int = 0) -> bool:
        temporaries = max(4 * program.reads(formulas.TABLE_POWER), 2 if result == self.real else 4)
        return program.slots + temporaries + held <= self.machine.registers

    def one_pass(
        self, axis: Axis, taps: Taps, source: DType, squares: bool, formula: Formula, arrays: tuple[DType, ...]
    ) -> Pass:
        for vectors in self.vector_counts(axis, taps):
            summing = 3 * vectors + 7 if taps == Taps.SHIFTED else 2 * vectors + 3
            with suppress(ValueError):  # more slots than any back end has
                program = programs.along_row(formula, vectors)
                if summing <= self.machine.registers and self.fits(
                    program, arrays[-1], vectors + 2 * (taps == Taps.SHIFTED) + (arrays[-1].itemsize == 2)
                ):
                    break
        cycle, positions = 0, None
        if taps in (Taps.DOUBLED, Taps.SHIFTED):
            cycle = round_up(vectors * self.lanes, axis.period)
            positions = TensorDesc((cycle + vectors * self.lanes,), self.real).empty()
            positions[:] = np.arange(positions.size) // axis.inner % axis.length
        window = (axis.length, axis.inner, axis.before, axis.after, cycle)
        ending = (len(arrays) - len(formula), programs.along_row(formula, 1), vectors, program, self.desc.beta)
        return Pass(axis, LrnSpec(self.real, source, squares, taps, *window, arrays, *ending), positions)

    def unrolled_pass(
        self, axis: Axis, source: DType, squares: bool, stages: list[Formula], arrays: tuple[DType, ...]
    ) -> Pass:
        def program(periods: int, loops: bool) -> tuple[int, Program]:
            window, unit = (axis.before, axis.after, axis.inner), unrolled.Unit(periods, self.strands, parts, group)
            for choice, units in unrolled.choices(stages, squares, window, unit, pairs, loops):
                if self.fits(choice, arrays[-1], pairs + (source == BF16)):
                    return units * unit.strands * unit.run, choice
            raise ValueError("too few registers")

        length, pairs = axis.period // self.strands, arrays[-1].itemsize == 2
        parts, group = ceil_div(length, self.lanes), min(length, self.lanes)
        periods = ceil_div(UNROLLED_VECTORS, parts * self.strands)
        periods += pairs and periods * parts % 2
        shape = (length, self.rows.period, periods * parts, self.strands - 1, group)
        ending = (len(arrays) - len(stages[-1]), program(1, False)[1], *program(periods, True), self.desc.beta)
        spec = LrnSpec(self.real, source, squares, Taps.UNROLLED, *shape, arrays, *ending)
        return Pass(axis, spec, None)

    def stacked_pass(self, axis: Axis, program: Program, inputs: list[DType], outputs: list[DType]) -> Pass:
        if not self.fits(program, outputs[-1], inputs[0] == BF16 and self.machine.has("avx512")):
            raise ValueError("too few registers")
        ending = ((*inputs, *outputs), len(inputs), program, self.stack, lower([]), self.desc.beta)
        return Pass(axis, LrnSpec(self.real, inputs[0], False, Taps.STACKED, 0, 0, 0, self.stack - 1, 0, *ending), None)

    def stage(self, source: DType, formula: Formula, arrays: tuple[DType, ...], mirrored: bool = False) -> list[Pass]:
        """The first pass reads the rows. Given taps within them need a pass before, and doubled ones a pass after."""
        axes = [(axis, self.taps_for(axis)) for axis in self.others]
        if self.across_blocks:
            axes = [(self.across_blocks, Taps.BLOCKED)]
        elif self.rows.halo or not axes or axes[0][1] == Taps.GIVEN:
            axes.insert(0, (self.rows, Taps.STACKED if self.stack else Taps.GIVEN))
        if axes[-1][1] == Taps.DOUBLED:
            axes.append((Axis(0, 0), Taps.GIVEN))
        passes = []
        for number, (axis, taps) in enumerate(axes):
            reading = (self.real, False) if number else (source, not mirrored)
            ending, types = (formula, arrays) if number == len(axes) - 1 else ([read(0)], (self.real,))
            axis = axis.mirrored() if mirrored else axis
            if taps == Taps.GIVEN and self.has_margins(axis):
                axis = axis._replace(length=0)
            if taps == Taps.UNROLLED:
                passes.append(self.unrolled_pass(axis, *reading, [ending], types))
                continue
            if taps != Taps.STACKED:
                passes.append(self.one_pass(axis, taps, *reading, ending, types))
                continue
            rows = [source] * (self.stack + axis.halo) + [dtype for dtype in types for _ in range(self.stack)]
            program, outputs = (
                programs.stacked(ending, not mirrored, self.stack, axis.before, axis.after, self.keeps),
                len(ending) * self.stack,
            )
            passes.append(self.stacked_pass(axis, program, rows[:-outputs], rows[-outputs:]))
        if self.across_blocks:  # the driver's taps are whole blocks
            passes[0] = passes[0]._replace(axis=self.rows.mirrored() if mirrored else self.rows)
        return passes

    def stages(self) -> list[list[Pass]]:
        desc, real = self.desc, self.real
        x, dy, dst = (real if self.block else tensor.dtype for tensor in (self.x, self.dy, self.dst))
        if not self.backward:
            return [self.stage(x, formulas.normalized(desc, self.machine), (x, dst))]
        first, second = formulas.gradient_terms(desc, self.machine), formulas.gradient()
        if not self.rows.halo and [*map(self.taps_for, self.others)] == [Taps.UNROLLED]:
            return [[self.unrolled_pass(self.others[0], x, True, [first, second], (x, dy, dst))]]
        if not self.stack or self.others or self.rows.halo > WIDEST_IN_ONE_PASS or not formulas.vanishes_on_zeros(desc):
            return [self.stage(x, first, (x, dy, real, real)), self.stage(real, second, (x, real, dst), mirrored=True)]
        # One pass does it all, where zeros in the rows beyond the tensor give a t of zero.
        rows, n = self.rows, self.stack
        inputs = [x] * (2 * n + rows.halo) + [dy] * n + [real] * (rows.halo + rows.before)
        outputs = [real] * (min(rows.halo, n) + min(rows.before, n)) + [dst] * n
        program = programs.both_stages(first, second, n, rows.before, rows.after, self.keeps)
        return [[self.stacked_pass(rows, program, inputs, outputs)]]

    def stacked_stages(self) -> list[list[Pass]]:
        """With as many rows in a stack as the registers allow."""
        stacks = 0 < self.rows.halo < WIDEST_STACKED and self.rows.inner >= NARROWEST_ROW and not self.across_blocks
        tallest = max(self.rows.halo - 1, 3 if self.others else 6)  # passes that take long turns leave memory idle
        tallest = min(tallest, self.rows.length + self.rows.before * self.backward)
        for self.stack, self.keeps in (stack for stack in STACKS * stacks if stack[0] <= tallest):
            with suppress(ValueError):
                return self.stages()
        self.stack = 0
        return self.stages()

    def best_stages(self) -> list[list[Pass]]:
        """Unrolled, if the registers allow."""
        if self.machine.has("avx512"):
            with suppress(ValueError):
                self.arrange(True)
                return self.stacked_stages()
        self.arrange(False)
        return self.stacked_stages()
