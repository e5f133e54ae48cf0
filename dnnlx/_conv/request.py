"""What a plan is asked for and what it answers."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from .._core.cpu import Machine
from .._core.dtypes import F64, S8, S32, DType
from .._core.epilogue import Epilogue
from .._core.kernels import Dot, Spread
from .._core.layout import Box
from .._core.panels import Panels
from .._core.sizes import ceil_div, even_part
from .._core.staging import Tile, Window
from .arrangements import JoinPhases
from .problem import Phase, Problem

MANY_CHANNELS = 16  # as in a network, and not in an image filter
WANTED_TASKS = 128  # enough for many threads, and for few to finish together
SMALLEST_TASK = 12000  # cycles
LONGEST_REDO = 1 << 30  # products in a task
MOST_REPACKINGS = 2  # of large weights, once for each box
SHALLOW = 32  # steps, whose operands stay in L1 however they lie
MANY_PHASES = 16  # beyond which each picks its taps out before packing, which would read them all


class Packing(IntEnum):
    """Who packs weights that are new in each call. Handing them to another core can cost more than packing them."""

    SHARED = 0  # all threads together, before the first task
    PRIVATE = 1  # each thread, all of them, for itself
    LATE = 2  # each task, its own panels. Unless inputs are staged, a thread takes those panels' boxes in turn


class Request(NamedTuple):
    problem: Problem
    machine: Machine
    epilogue: Epilogue
    w_dtype: DType
    fpmath: str = "strict"
    fresh_weights: bool = False  # they are packed on every call
    src_zero_point: Spread | None = None
    weight_zero_point: Spread | None = None
    skip_padding: bool = False  # a weight is not finite, so it must never meet a padding zero
    large_sums: bool = False  # integer results may outgrow what the first choice of tiles can recover
    guarded_box: Box | None = None  # of the plan whose guard refused some, which are now redone
    box: Box | None = None  # in these parts
    most_pixels: int = 1 << 62  # in a box, and
    most_vectors: int = 1 << 62  # in a panel: they cut a job finer for a machine with many cores

    @property
    def sums(self) -> DType:
        return self.epilogue.sums

    @property
    def lanes(self) -> int:
        return self.machine.lanes(self.sums)

    @property
    def float_dot(self) -> Dot:
        """The product of floats that pairs and flushes nothing."""
        return Dot.F64 if self.sums == F64 else Dot.F32

    @property
    def outgrows_lanes(self) -> bool:
        """Whether the result is float64 and the sums are not, so that no core can store it."""
        return self.problem.dst.dtype == F64 != self.sums

    @property
    def has_many_channels(self) -> bool:
        """Or else "auto" keeps the direct sum and its exact zeros. Integers lose none, so need only enough to gain."""
        ic, oc = self.problem.ic, self.problem.oc
        if self.sums == S32:
            return max(ic, oc) >= MANY_CHANNELS <= 2 * ic
        return ic * oc >= MANY_CHANNELS**2 and 2 * min(ic, oc) >= MANY_CHANNELS

    @property
    def has_plain_zero_points(self) -> bool:
        """None for the weights, and for the source at most one, which is a byte."""
        return self.weight_zero_point is None and self.src_zero_point != Spread.PER_COLUMN

    def compensates(self, dot: Dot | None) -> bool:
        """Whether products of unsigned bytes need a correction, because some other byte stands for zero."""
        return dot == Dot.U8S8 and (self.src_zero_point is not None or self.problem.src.dtype == S8)

    def may_skip_padding(self, dot: Dot) -> bool:
        return self.problem.padding_mode == "zeros" and not self.compensates(dot)

    def flushes(self, dot: Dot) -> bool:
        """Whether the products would lose denormals that the call must keep."""
        return dot == Dot.BF16 and self.fpmath == "strict"

    def panels(self, phase: Phase, dtype: DType, group: int, width: int, **more: Any) -> Panels:
        p, taps, arrange = self.problem, phase.taps, None
        many_phases = len(p.phases) > MANY_PHASES and p.groups == 1 < p.ic * p.oc
        if taps and (p.joined > 1 or many_phases):
            arrange = JoinPhases(taps, p.joined, p.dst.blocked)
            p, taps = p._replace(stored_taps=len(taps)), tuple(range(len(taps)))
        form: dict[str, Any] = {"columns": p.oc, "depth": p.ic, "matrices": p.groups, **p.weight_strides()}
        form |= {"arrange": arrange, "stored_taps": p.stored_taps, "taps": taps, **more}
        return Panels(self.w_dtype, dtype, group, width=width, zero_point=self.weight_zero_point, **form)

    def packing(self, nbytes: int, box: Box, window: Window | None = None) -> Packing:
        """For so many bytes of packed weights. A plan whose panels can be packed alone gives its `window`."""
        if not self.fresh_weights or self.weight_zero_point is not None or self.box:
            return Packing.SHARED
        boxes, l2 = self.boxes(box), self.machine.l2_bytes
        if window and window.staged and boxes <= (MOST_REPACKINGS if nbytes > l2 else 1):
            return Packing.LATE
        if window and not window.staged and (boxes == 1 or nbytes > max(l2, self.nbytes) / 8):
            return Packing.LATE
        return Packing.PRIVATE if boxes >= self.machine.cores and nbytes <= 2 * l2 else Packing.SHARED

    def multiplies_padding(self, window: Window) -> bool:
        """Whether float weights meet zeros of padding, which only finite ones may."""
        return self.sums != S32 and window.padded and self.problem.padding_mode == "zeros"

    def task_pixels(self, cycles_per_pixel: float) -> int:
        """The pixels of a task that is small enough to share the job out well, and large enough to be worth it."""
        task = max(self.problem.pixels * cycles_per_pixel / WANTED_TASKS, SMALLEST_TASK)
        return max(int(task / cycles_per_pixel), 1)

    def fit(self, pixels: int, unit: Box = (1, 1, 1, 1)) -> Box:
        """A box of about `pixels`, in whole units, that cuts the output evenly and takes whole rows first."""
        if self.box:
            return self.box
        box, room = [], max(min(pixels, self.most_pixels) // math.prod(unit), 1)
        for extent, step in zip(self.problem.extent[::-1], unit[::-1], strict=True):
            size = even_part(extent, room * step, step)
            box.append(min(size, extent))
            room = max(room // (size // step), 1)
        return (box[3], box[2], box[1], box[0])

    def redoing(self, guarded: Box) -> "Request":
        """In parts that nest in those boxes, and that neither take long nor need much scratch memory."""
        p, box = self.problem, list(guarded)
        most = LONGEST_REDO // (p.taps * p.ic * min(p.oc, 4 * self.lanes) or 1)
        for axis, (side, extent) in enumerate(zip(guarded, p.extent, strict=True)):
            unit, room = self.lanes if axis == 3 else 1, most // (math.prod(box) // side)
            sides = range(max(room // unit, 1) * unit, 0, -unit) if room < side else ()
            box[axis] = next((part for part in sides if side % part == 0 or part < side == extent), side)
        return self._replace(guarded_box=guarded, box=(box[0], box[1], box[2], box[3]))

    def fits(self, axis: int, unit: int) -> bool:
        """Whether `fit` can give whole units along an axis, as it need not if the box is given."""
        return not self.box or self.box[axis] % unit == 0 or self.box[axis] >= self.problem.extent[axis]

    def with_smaller_boxes(self, than: Box) -> "Request":
        return self._replace(most_pixels=max(min(math.prod(than), self.most_pixels) // 4, 1))

    def boxes(self, box: Box) -> int:
        return math.prod(map(ceil_div, self.problem.extent, box))

    def widest(self, vectors: int) -> int:
        """The most vectors in a panel, given what 32 registers would allow."""
        fitting = vectors if self.machine.registers > 16 else 3
        return min(ceil_div(self.problem.oc, self.lanes), fitting, self.most_vectors)

    def tasks(self, plan: "Plan") -> int:
        panels = self.problem.groups * ceil_div(self.problem.oc, plan.panel)
        return self.boxes(plan.box) * ceil_div(panels, plan.per_task)

    def groups(self, plan: "Plan") -> int:
        """In a task."""
        return min(ceil_div(plan.per_task, ceil_div(self.problem.oc, plan.panel)), self.problem.groups)

    def readers(self, box: Box, parts: int) -> int:
        """How many cores prepare the same input, if each box and group has so many tasks."""
        return min(ceil_div(self.machine.cores, self.boxes(box) * self.problem.groups), parts)

    @property
    def nbytes(self) -> int:
        """Read and written, without the weights."""
        return self.problem.src.nbytes + self.problem.dst.nbytes

    @property
    def is_large(self) -> bool:
        return self.machine.prefetches(self.nbytes)

    @property
    def may_be_far(self) -> bool:
        """Whether other programs could push the tensors out of the last cache. Then cheap prefetching already pays."""
        return self.machine.prefetches(2 * self.nbytes)


class Plan(NamedTuple):
    """A task is one box and `per_task` panels: each group's output channels are cut into panels of `panel`."""

    name: str
    cycles: float
    box: Box
    window: Window
    tile: Tile
    panel: int
    per_task: int
    core: Callable[["Request", "Plan", Phase], Any]  # makes the core of a phase
    detail: Any  # for `core`
    compensated: bool = False  # cores multiply unsigned bytes and correct for the zero point afterwards
    streams: bool = False  # if the result lies well for that
    repeats_channels: int = 0  # kernels see a row of this many pixels as one, so per-channel operands must repeat
    guarded: bool = False  # a core may refuse a box
    looks_ahead: bool = False  # if the tensors are large, its cores fetch them ahead: see lookahead.py
    packing: Packing = Packing.SHARED
    flushes: bool = False  # its products would lose denormals, so a call must look for them
