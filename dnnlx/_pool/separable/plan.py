"""Chooses the boxes, and says how they are staged and stored."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._core import staging
from ..._core.arrays import TensorDesc
from ..._core.cpu import Machine
from ..._core.dtypes import F32, S32, DType
from ..._core.kernels import EpilogueSpec, Spread
from ..._core.layout import Box, Image, triple
from ..._core.program import Value, if_less, lower, read, to_float
from ..._core.sizes import ceil_div, even_part, round_up
from ..._core.staging import Tile, Window
from ..descriptor import Axis, PoolDesc
from ..plan import Plan as OtherPlan
from .passes import UNIT, Pass, Schedule

LOWEST = 0xFE  # in every byte, it makes a float near the bottom of the range: a maximum's padding
LEAST_CYCLES, FIXED_CYCLES = 40, 100_000  # for each vector and each call, under which it is not worth planning
MARGIN = 1.4  # by which it must win, since the other ways run faster than they are estimated
SLOW_ROUTES = 1.75  # but a maximum's gradient runs slower, once the rows of its windows outgrow L1

Store = Callable[[int, Spread], EpilogueSpec]


class Staged(NamedTuple):
    """One of a task's input arrays."""

    tensor: int  # 0 for x and 1 for dy
    image: Image
    window: Window
    store: Store
    padding: int  # each byte of it
    place: int


class Plan(NamedTuple):
    """A task is one box of the result, for as many channels as the tile has."""

    cycles: float
    box: Box
    inputs: list[Staged]
    passes: list[Pass]
    searches: bool  # the first pass leaves an Inf if the task must give up
    tile: Tile
    dst: Image
    store: Store
    result: int  # its place
    end: int


def _staging_store(convert: Callable[[Value], Value], real: DType, row_stride: int, _: Spread) -> EpilogueSpec:
    x = read(0)
    return EpilogueSpec(lower([convert(x)], x), (), real, real, row_stride)


class Planner:
    def __init__(self, desc: PoolDesc, machine: Machine, inputs: list[TensorDesc], dst: TensorDesc) -> None:
        self.desc, self.machine, self.axes = desc, machine, triple(desc.axes, Axis())
        self.images, self.dst = list(map(desc.layout.image, inputs)), desc.layout.image(dst)
        self.real = F32 if desc.epilogue.sums == S32 else desc.epilogue.sums
        self.lanes, self.cells = machine.lanes(self.real), math.prod(axis.window for axis in self.axes)

    def served_cell(self, x: Value) -> Value:
        """Or else Inf. A sum must not overflow, and a maximum must be above its padding."""
        if self.desc.average:
            return if_less(float(np.finfo(self.real).max) / 2 / self.cells, abs(x), math.inf, x)
        return if_less(float(np.frombuffer(bytes([LOWEST] * 8), self.real)[0]), x, x, math.inf)

    def sum_store(self, row_stride: int, channel: Spread) -> EpilogueSpec:
        return self.desc.epilogue.spec(row_stride, channel=channel, sums=self.real)

    def windows(self, box: Box, channels: int, planar: bool) -> list[Window]:
        """Of x and any dy, whose element p belongs to the window that starts at x's.

        Backward, a whole axis needs only its own padding: the zeros that end one row of dy also precede the next.
        """
        sides = []
        for axis, count in zip(self.axes, box[1:], strict=True):
            cut = self.desc.dy is not None and count < axis.cells
            earlier = (axis.window - 1 - axis.before) * cut
            reach = 2 * axis.window - 1 if cut else axis.before + 1 + axis.after if self.desc.dy else axis.window
            sides.append((reach, axis.before + earlier, earlier))
        (reach, *befores), ones = zip(*sides, strict=True), (1, 1, 1)
        bases = (
            Window(image, staged=False, padded=False, stride=ones, dilation=ones, before=at, reach=reach)
            for image, at in zip(self.images, befores, strict=False)
        )
        return [staging.staged(base, box, self.real, channels, planar=planar, padded=True) for base in bases]

    def plan(self, box: Box, channels: int, planar: bool) -> Plan:
        desc, windows, inputs = self.desc, self.windows(box, channels, planar), []
        s = Schedule(self.axes, desc.average, windows[0], box)

        def staged(tensor: int, convert: Callable[[Value], Value] = to_float, padding: int = 0) -> int:
            store = partial(_staging_store, convert, self.real)
            inputs.append(Staged(tensor, self.images[tensor], windows[tensor], store, padding, s.array()))
            return inputs[-1].place

        if not desc.average:
            x = staged(0, self.served_cell, LOWEST)
            result = s.routes(x, staged(1)) if desc.dy else s.windows(x)
        else:
            counts = not desc.count_include_pad and any(axis.before or axis.after for axis in self.axes)
            divisor = staged(0, lambda _: to_float(1.0)) if counts else None, self.cells
            result = s.shares(staged(1), *divisor) if desc.dy else s.averages(staged(0, self.served_cell), *divisor)
        tile, searches = Tile(windows[0].image, True, (1, 1, 1), raw=True), not (desc.average and desc.dy)
        plan = Plan(0, box, inputs, s.passes, searches, tile, self.dst, self.sum_store, result, s.end)
        return plan._replace(cycles=self.cycles(plan))

    def cycles(self, plan: Plan) -> float:
        box, channels, nbytes = plan.box, plan.tile.image.channels, plan.end * self.real.itemsize
        cycles = sum(each.length * (3.5 + 0.45 * each.program.program.length) for each in plan.passes) / self.lanes
        cycles *= 1 + 0.15 * self.machine.spilled(nbytes)
        moves = [(staging.source_move(each.image, each.window), plan.tile.image.size) for each in plan.inputs]
        for move, size in (*moves, (staging.sink_move(plan.tile, self.dst), box[1:])):
            cycles += size[0] * size[1] * (2 * move.cycles(self.lanes, channels, size[2]) + 10)
        tasks = math.prod(map(ceil_div, self.dst.size, box[1:])) * self.dst.n * ceil_div(self.dst.channels, channels)
        return (cycles + 1000) * round_up(tasks, self.machine.cores) if nbytes <= staging.MOST_SCRATCH else math.inf

    def plans(self, channels: int, planar: bool) -> Iterator[Plan]:
        """Boxes are halved along the axis that is the most windows long, until they fit L2 and are shared out."""
        size, shortest = list(self.dst.size), [axis.window for axis in self.axes]
        shortest[2] += 8 * UNIT if planar else 8 * UNIT // channels
        while True:
            yield (plan := self.plan((1, size[0], size[1], size[2]), channels, planar))
            axis = max(range(3), key=lambda a: (size[a] - 1) / shortest[a])
            fits = plan.end * self.real.itemsize <= self.machine.l2_bytes // 4
            if 2 * size[axis] < shortest[axis] or size[axis] == 1 or fits:
                return
            size[axis] = ceil_div(size[axis], 2)

    def candidates(self) -> Iterator[Plan]:
        channels = self.dst.channels
        if self.dst.c_stride > 1 or channels == 1:
            yield from self.plans(1, True)
        if channels > 1:
            yield from self.plans(min(even_part(channels, 2 * UNIT, UNIT), channels), False)


def _applies(desc: PoolDesc) -> bool:
    """Another way may have to start again, so the epilogue must read nothing that could be the result."""
    epilogue = desc.epilogue
    exact_in_floats = epilogue.sums != S32 or (desc.src_dtype.itemsize <= 2 and not epilogue.slots)
    slides = all(axis.stride == 1 for axis in desc.axes) and any(axis.window > 1 for axis in desc.axes)
    return slides and exact_in_floats and not epilogue.reads_result_sized_operand and desc.x.size > 0


def faster_than(other: OtherPlan, desc: PoolDesc, machine: Machine) -> Plan | None:
    """A plan that takes fewer cycles, if there is one."""
    least = FIXED_CYCLES + LEAST_CYCLES * other.dst.size / machine.lanes(desc.epilogue.sums)
    if other.cycles < least or other.fill is not None or not _applies(desc):
        return None
    planner = Planner(desc, machine, list(other.inputs.values()), other.dst)
    best = min(planner.candidates(), key=lambda plan: plan.cycles)
    margin = MARGIN / (SLOW_ROUTES if desc.dy and not desc.average else 1)
    return best if margin * best.cycles < other.cycles else None
