"""Gives each pass of an arrangement its program and its kernel's spec, as large as the registers allow.

A pass down the rows takes a stack of them at once, and if it is the only pass, it can run both stages of a gradient.
So can a pass that is unrolled over a whole period of vectors, such as all the channels of a pixel.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import TensorDesc
from .._core.dtypes import BF16, DType
from .._core.program import Program, lower, read
from .._core.sizes import ceil_div, round_up
from . import formulas, programs, unrolled
from .arrangement import NARROWEST_ROW, Arrangement, Axis
from .programs import Formula
from .specs import LrnSpec, Taps

WIDEST_STACKED = 1000  # taps, which are unrolled
WIDEST_IN_ONE_PASS = 24  # taps of a gradient; beyond, the taller stacks that separate stages allow save more
UNROLLED_VECTORS = 6  # in a round of a pipeline, at least; more do worse outside L2
# Rows, and whether x stays in registers; best first.
STACKS = ((16, False), (12, False), (8, False), (6, True), (4, True), (4, False), (3, True), (3, False), (2, False))


class Pass(NamedTuple):
    axis: Axis
    spec: LrnSpec
    positions: NDArray[Any] | None = None


class Passes(Arrangement):
    keeps = False  # a stack's rows of x stay in registers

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
        spec = LrnSpec(
            real=self.real,
            src_type=source,
            squares=squares,
            taps=taps,
            **axis._asdict(),
            cycle=cycle,
            arrays=arrays,
            inputs=len(arrays) - len(formula),
            program=programs.along_row(formula, 1),
            vectors=vectors,
            interleaved=program,
            beta=self.desc.beta,
        )
        return Pass(axis, spec, positions)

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
        (_, once), (vectors, pipeline) = program(1, loops=False), program(periods, loops=True)
        spec = LrnSpec(
            real=self.real,
            src_type=source,
            squares=squares,
            taps=Taps.UNROLLED,
            length=length,
            inner=self.rows.period,
            before=periods * parts,
            after=self.strands - 1,
            cycle=group,
            arrays=arrays,
            inputs=len(arrays) - len(stages[-1]),
            program=once,
            vectors=vectors,
            interleaved=pipeline,
            beta=self.desc.beta,
        )
        return Pass(axis, spec)

    def stacked_pass(self, axis: Axis, program: Program, inputs: list[DType], outputs: list[DType]) -> Pass:
        if not self.fits(program, outputs[-1], inputs[0] == BF16 and self.machine.has("avx512")):
            raise ValueError("too few registers")
        spec = LrnSpec(
            real=self.real,
            src_type=inputs[0],
            squares=False,
            taps=Taps.STACKED,
            length=0,
            inner=0,
            before=0,
            after=self.stack - 1,
            cycle=0,
            arrays=(*inputs, *outputs),
            inputs=len(inputs),
            program=program,
            vectors=self.stack,
            interleaved=lower([]),
            beta=self.desc.beta,
        )
        return Pass(axis, spec)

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
            elif taps == Taps.STACKED:
                rows = [source] * (self.stack + axis.halo) + [dtype for dtype in types for _ in range(self.stack)]
                program = programs.stacked(ending, not mirrored, self.stack, axis.before, axis.after, self.keeps)
                outputs = len(ending) * self.stack
                passes.append(self.stacked_pass(axis, program, rows[:-outputs], rows[-outputs:]))
            else:
                passes.append(self.one_pass(axis, taps, *reading, ending, types))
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
