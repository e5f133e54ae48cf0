"""Arranges the window sums of a normalization as passes over rows that stay in the cache.

A tensor is seen as (outer, rows, width). Windows are separable, so each of their axes is one pass; the last pass also
runs a formula. Forward is one such stage. Backward is two, and the second follows the first through a ring of rows.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import TensorDesc
from .._core.cpu import Machine
from .._core.dtypes import DType, readable
from .._core.kernels import ReorderSpec, plain_store
from .._core.program import MOST_SLOTS, Program, Value, lower, read, schedule
from . import formulas
from .descriptor import LrnDesc

LONGEST_MASKED = 4096  # elements in a period; it bounds the table of positions
NARROWEST_ROW = 256  # elements that repay a call of their own
ROWS_PER_HALO = 8  # a task repeats no more than this share of its neighbour's work
TASKS = 32  # enough to share out evenly
MOST_VECTORS = 4

Formula = Callable[[Value, LrnDesc], list[Value]]


class Taps(IntEnum):
    GIVEN = 0
    MASKED = 1
    SHIFTED = 2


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


class Axis(NamedTuple):
    """`length` cells of `inner` elements; a window runs from `before` cells earlier to `after` cells later."""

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

    def mirrored(self) -> "Axis":
        return self._replace(before=self.after, after=self.before)


class Pass(NamedTuple):
    axis: Axis
    spec: LrnSpec
    positions: NDArray[Any] | None


class Geometry(NamedTuple):
    """Mirrors the struct in drivers.pyx. A task is `band` rows by `width` columns, done `step` rows at a time."""

    outer: int
    rows: dict[str, int]
    band: int
    step: int
    width: int
    ring: int
    pitch: int  # of a row of the ring
    block: int  # if not 0, rows are gathered from blocks of this many channels
    real_size: int
    sizes: list[int]  # of an element of x, dy and the result
    partial: list[int]  # this and the rest are places in scratch memory
    g: int
    t: int
    gathered: list[int]


class Plan(NamedTuple):
    algorithm: str
    geometry: Geometry
    inputs: dict[str, TensorDesc]
    dst: TensorDesc
    stages: list[list[Pass]]
    copies: list[ReorderSpec]  # between blocks and rows, for x, dy and the result
    scratch_bytes: int
    nanoseconds: float


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def interleaved(outputs: list[Value], sums: Value, vectors: int) -> Program:
    """The program for several vectors in lock step, which hides its latency. They share each constant."""
    copies: dict[Value, list[Value]] = {}
    for value in schedule(outputs, sums):
        if value.op == "constant":
            copies[value] = [value] * vectors
        elif value.op == "input":
            copies[value] = [read(int(value.value) * vectors + v) for v in range(vectors)]
        elif value.op != "output":
            copies[value] = [Value(value.op, tuple(copies[a][v] for a in value.args)) for v in range(vectors)]
    return lower([copy for output in outputs for copy in copies[output]], *copies[sums])


class Planner:
    def __init__(self, desc: LrnDesc, machine: Machine, backward: bool) -> None:
        self.desc, self.machine, self.backward = desc, machine, backward
        self.real = desc.epilogue.sums
        self.lanes = machine.lanes(self.real)
        self.x = desc.layout.served(desc.x, readable(desc.x.dtype, self.real))
        self.dy = desc.dy.stored_as(readable(desc.dy.dtype, self.real), self.x.order)
        self.dst = desc.epilogue.dst.stored_as(order=self.x.order)
        self.image = desc.layout.image(self.x)
        self.block = 0 if desc.within_channel else desc.layout.block
        self.scratch_bytes = 0
        axes, size = self.window_axes(), max(self.x.size, 1)
        if self.block:
            self.rows = Axis(max(math.prod(self.image.size), 1), max(self.image.channels, 1))
        elif axes and axes[0].period > LONGEST_MASKED:
            self.rows = axes.pop(0)
        else:
            period = axes[0].period if axes else 1
            self.rows = Axis(size // period, period)
        self.others, self.outer = axes[::-1], size // self.rows.period

    def window_axes(self) -> list[Axis]:
        """Outermost first, without those along which a window holds one cell."""
        image, size = self.image, self.desc.size
        found = zip(image.size, image.strides, strict=True) if self.desc.within_channel else None
        axes = (
            Axis(length, inner, min((size - 1) // 2, length - 1), min(size // 2, length - 1))
            for length, inner in found or [(image.channels, image.c_stride)]
        )
        return [axis for axis in axes if axis.halo and self.x.size]

    def taps_for(self, axis: Axis) -> Taps:
        if axis.period > LONGEST_MASKED:
            return Taps.GIVEN
        return Taps.SHIFTED if max(axis.before, axis.after) * axis.inner < self.lanes else Taps.MASKED

    def one_pass(
        self, axis: Axis, taps: Taps, source: DType, squares: bool, formula: Formula, arrays: tuple[DType, ...]
    ) -> Pass:
        sums = read(0)
        outputs = formula(sums, self.desc)
        single = interleaved(outputs, sums, 1)
        for vectors in range(min(MOST_VECTORS, MOST_SLOTS // single.slots), 0, -1):
            program = interleaved(outputs, sums, vectors)
            summing = {Taps.GIVEN: vectors + 1, Taps.MASKED: 2 * vectors + 2, Taps.SHIFTED: 3 * vectors + 5}[taps]
            converting = 1 if arrays[-1] == self.real else 4
            if max(summing, program.slots + converting + 2 * (taps == Taps.SHIFTED)) <= self.machine.registers:
                break
        shape, positions = (0, 0, 0, 0, 0), None
        if taps != Taps.GIVEN:
            cycle = _ceil(vectors * self.lanes, axis.period) * axis.period
            shape, positions = (*axis, cycle), TensorDesc((cycle + vectors * self.lanes,), self.real).empty()
            positions[:] = np.arange(positions.size) // axis.inner % axis.length
        inputs = len(arrays) - len(outputs)
        spec = LrnSpec(self.real, source, squares, taps, *shape, arrays, inputs, single, vectors, program)
        return Pass(axis, spec, positions)

    def stage(self, source: DType, formula: Formula, arrays: tuple[DType, ...], mirrored: bool = False) -> list[Pass]:
        """The first pass reads the rows. Only shifted taps stay within them, so others need a pass before."""
        axes = [(axis, self.taps_for(axis)) for axis in self.others]
        if self.rows.halo or not axes or axes[0][1] != Taps.SHIFTED:
            axes.insert(0, (self.rows, Taps.GIVEN))
        passes = []
        for number, (axis, taps) in enumerate(axes):
            reading = (self.real, False) if number else (source, not mirrored)
            ending = (formula, arrays) if number == len(axes) - 1 else (lambda sums, _: [sums], (self.real,))
            passes.append(self.one_pass(axis.mirrored() if mirrored else axis, taps, *reading, *ending))
        return passes

    def cut(self) -> tuple[int, int, int, int]:
        """The band, step, width and ring of a task."""
        rows, elements = self.rows, self.machine.l1_bytes // self.real.itemsize
        least_band = max(ROWS_PER_HALO * rows.halo, 1)
        if not rows.halo:
            whole_blocks = MOST_VECTORS * self.lanes // math.gcd(rows.inner, MOST_VECTORS * self.lanes)
            step = max(elements // 8 // rows.inner, 1)
            step = min(step // whole_blocks * whole_blocks or step, rows.length)
            return step, step, rows.inner, step
        if rows.inner < NARROWEST_ROW:
            band = _ceil(rows.length, max(rows.length // max(elements // 4 // rows.inner, least_band), 1))
            return band, band, rows.inner, min(band + rows.halo, rows.length)
        width = rows.inner
        if not self.others:
            most = max(self.machine.l2_bytes // self.real.itemsize // (8 * rows.halo + 16), NARROWEST_ROW)
            width = min(_ceil(_ceil(width, _ceil(width, most)), 64) * 64, width)
        bands = min(_ceil(TASKS, self.outer * _ceil(rows.inner, width)), max(rows.length // least_band, 1))
        return _ceil(rows.length, bands), 1, width, min(rows.halo + 1, rows.length)

    def reserve(self, elements: int, margin: int = 0) -> int:
        """A place in scratch memory, with `margin` readable elements on each side."""
        margin, size = (_ceil(count * self.real.itemsize, 64) * 64 for count in (margin, elements))
        start = self.scratch_bytes + margin
        self.scratch_bytes = start + size + margin
        return start

    def plan(self) -> Plan:
        real, tensors = self.real, (self.x, self.dy, self.dst)
        x, dy, dst = (real if self.block else tensor.dtype for tensor in tensors)
        if self.backward:
            stages = [
                self.stage(x, formulas.gradient_terms, (x, dy, real, real)),
                self.stage(real, formulas.gradient, (x, real, dst), mirrored=True),
            ]
        else:
            stages = [self.stage(x, formulas.normalized, (x, dst))]
        band, step, width, ring = self.cut()
        reach = max((p.axis.halo * p.axis.inner for p in stages[0] if p.spec.taps == Taps.MASKED), default=0)
        partial = [self.reserve(step * width * (len(stages[0]) > i), reach + self.lanes) for i in (1, 2)]
        pitch = width if step > 1 else _ceil(width, self.lanes) * self.lanes
        g, t = (self.reserve(ring * pitch * self.backward, self.lanes) for _ in "gt")
        gathered = [self.reserve(step * width * bool(self.block)) for _ in tensors]
        copies = []
        if self.block:
            copies = [ReorderSpec(given.dtype, self.block, 1, plain_store(real, real, width)) for given in tensors[:2]]
            copies.append(ReorderSpec(real, width, 1, plain_store(real, self.dst.dtype, self.block)))
        sizes = [tensor.dtype.itemsize for tensor in tensors]
        rows, places = self.rows._asdict(), (partial, g, t, gathered)
        geometry = Geometry(self.outer, rows, band, step, width, ring, pitch, self.block, real.itemsize, sizes, *places)
        operations = sum(len(p.spec.program.code) + 2 * p.axis.halo for passes in stages for p in passes)
        return Plan(
            "+".join(p.spec.taps.name.lower() for p in stages[0]),
            geometry,
            {"x": self.x, "dy": self.dy} if self.backward else {"x": self.x},
            self.dst,
            stages,
            copies,
            self.scratch_bytes,
            self.machine.nanoseconds(self.x.size / self.lanes * operations / 3),
        )
