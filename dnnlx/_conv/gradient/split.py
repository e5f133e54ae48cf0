"""How the sums are laid out and shared among tasks, whichever algorithm fills them."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._core.dtypes import DType
from ..._core.kernels import BrgemmSpec, CorrelateTap, Dot, EpilogueSpec, Operand, Spread
from ..._core.panels import ceil_div
from ..._core.program import lower, read
from .. import staging
from ..problem import Box, Phase, Problem
from ..request import CALL, Request
from ..staging import Window

SLICE_COUNTS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
SLICES_BYTES = 32 << 20  # for all copies of the sums, unless one is larger
LARGEST_WINDOW = 4 << 20  # bytes
# A plan must not depend on the number of threads, so it is judged on a blend of what the machine can run.
CROWDS = [(min(threads, os.cpu_count() or 1), weight) for threads, weight in ((2, 0.4), (4, 0.3), (16, 0.2), (64, 0.1))]
JITTER = 0.04  # of the last task, for which the other threads wait
FAR_BYTE = 0.035  # cycles to wait for a byte from beyond the L2 cache


class Sums(NamedTuple):
    """sums[group][panel][tap][ic][column], each panel ending in one more row for the bias.

    Groups too narrow to fill a vector count as one, `merge` at a time. The products between them are never used.
    """

    dtype: DType
    groups: int
    ic: int
    oc: int
    taps: int
    panel: int  # output channels, in whole vectors
    merge: int = 1
    depthwise: bool = False  # one group of one input channel, which for each column is that column's own

    @property
    def panels(self) -> int:
        return ceil_div(self.oc, self.panel)

    @property
    def widths(self) -> tuple[int, int]:
        """Of the first panel and the last."""
        return min(self.oc, self.panel), self.oc % self.panel or self.panel

    @property
    def panel_size(self) -> int:
        return (self.taps * self.ic + 1) * self.panel

    @property
    def nbytes(self) -> int:
        return self.groups * self.panels * self.panel_size * self.dtype.itemsize

    def adding(self) -> EpilogueSpec:
        """Adds rows to the sums, which must be the epilogue's one operand too."""
        x, previous = read(0), Operand(self.dtype, Spread.FULL)
        return EpilogueSpec(lower([x + read(1)], x), (previous,), self.dtype, self.dtype, self.panel)

    def column_sum(self, dot: Dot, width: int, k_stride: int, offsets: bool) -> BrgemmSpec:
        """For the bias: A is a single one."""
        return BrgemmSpec(dot, 1, width, 0, 1, self.panel, 0, 0, k_stride, 0, self.adding(), offsets=offsets)


class Part(NamedTuple):
    """What one task computes: several whole groups, or a block of one."""

    groups: int
    ic: int
    panels: int

    def count(self, sums: Sums) -> int:
        return math.prod(map(ceil_div, (sums.groups, sums.ic, sums.panels), self))

    def oc(self, sums: Sums) -> int:
        """Of one group."""
        return min(self.panels * sums.panel, sums.oc)

    def channels(self, sums: Sums) -> tuple[int, int]:
        """Of x and of dy."""
        return self.groups * (self.oc(sums) if sums.depthwise else self.ic), self.groups * self.oc(sums)


class Plan(NamedTuple):
    name: str
    box: Box
    x: Window
    dy: Window
    sums: Sums
    part: Part
    core: Callable[[Request, "Plan"], Any]
    detail: Any  # for `core`
    spreads: bool  # a value that is not finite might reach sums that should not hold it
    cycles: float  # for all boxes and parts; `sliced` adds the rest
    slices: int = 1
    rating: float = 0  # the cycles of all threads of a blend, idle ones included


def dy_problem(p: Problem) -> Problem:
    """Reads dy as `p` reads x. The dilation stays, since it shapes Winograd's tiles."""
    phase = Phase((0, 0, 0), p.dst.size, (1, 1, 1), (0, 0, 0), (0,))
    return p._replace(src=p.dst, stride=(1, 1, 1), phases=(phase,))


def halvings(total: int, unit: int, least: int, most: int) -> list[int]:
    """Sizes of at most `most`, in whole units, that cut `total` evenly into 1, 2, 3, 4, 6... blocks."""
    first = ceil_div(total, most)
    sizes = [min(ceil_div(total, first * cuts * unit) * unit, total) for cuts in (1, 2, 3, 4, 8)]
    return [size for size in dict.fromkeys(sizes) if size >= min(least, sizes[0])]


def parts(sums: Sums, lanes: int, most: int) -> Iterator[Part]:
    """With at most about `most` channels of x, and as many of dy."""
    if sums.groups > 1 and max(sums.ic, sums.oc) < 4 * lanes:
        together = halvings(sums.groups, 1, 1, max(most // max(sums.ic, sums.oc), 1))
        yield from (Part(groups, sums.ic, sums.panels) for groups in together)
        return
    for ic in halvings(sums.ic, lanes, 32, most):
        yield from (Part(1, ic, panels) for panels in halvings(sums.panels, 1, 1, max(most // sums.panel, 1)))


def merges(p: Problem, lanes: int) -> list[int]:
    """The numbers of groups that are worth treating as one."""
    fitting = [merge for merge in range(1, max(lanes // p.oc, 1) + 1) if p.groups % merge == 0]
    return fitting[-2:]


def fetch_cycles(r: Request, p: Problem, box: Box, window: Window, channels: int, prefetched: bool = False) -> float:
    """To bring one box of `p.src` within reach of a core."""
    spans = (
        min((c - 1) * s + e, size) for c, s, e, size in zip(box[1:], p.stride, window.reach, p.src.size, strict=True)
    )
    depth, height, width = window.image.size if window.staged else spans
    run = width if p.src.planar else channels * (width if channels == p.src.channels else 1)
    lines = 0.3 if prefetched else 1 + 48 / (run * p.src.dtype.itemsize)  # short runs defeat the prefetcher
    cycles = box[0] * depth * height * width * channels * p.src.dtype.itemsize * FAR_BYTE * lines
    if window.staged:
        row = staging.source_move(p.src, window).cycles(r.lanes, channels, width)
        cycles += box[0] * depth * (height * row + CALL) + 2 * CALL
    return cycles


def next_box(p: Problem, box: Box, channels: int) -> tuple[int, int]:
    """The distance and number of the bytes that the next box is the first to read, if they lie in one run."""
    src, axis = p.src, next((axis for axis in range(3) if box[axis] > 1), 3)
    if not src.channels_last or channels < src.channels or src.strides[2] > 2 * channels:
        return 0, 0
    base = staging.in_place(p)
    halo = sum((e - b - 1) * step for e, b, step in zip(base.reach, base.before, src.strides, strict=True))
    span = box[axis] * base.steps[axis] * src.dtype.itemsize
    return span + halo * src.dtype.itemsize * (axis > 0), span


def fits(*windows: Window) -> bool:
    return all(staging.buffer_bytes(window.image) <= LARGEST_WINDOW for window in windows if window.staged)


def sliced(r: Request, plan: Plan) -> Plan:
    """`plan` with its best number of slices."""
    boxes, count, vectors = r.boxes(plan.box), plan.part.count(plan.sums), plan.sums.nbytes / r.machine.vector_bytes
    most = min(boxes, max(SLICES_BYTES // plan.sums.nbytes, 1))
    options = []
    for slices in {min(slices, most) for slices in SLICE_COUNTS}:
        tasks = slices * count
        cycles = plan.cycles + slices * 7 * vectors + tasks * 300
        longest = cycles / count * ceil_div(boxes, slices) / boxes
        rating = sum(w * n * (max(ceil_div(tasks, n) * cycles / tasks, longest) + JITTER * longest) for n, w in CROWDS)
        # The rounding error of a slice grows with its boxes.
        options.append((rating * (1 + boxes / slices * 1e-4), slices, cycles))
    rating, slices, cycles = min(options)
    return plan._replace(slices=slices, cycles=cycles, rating=rating)


def reached(p: Problem, axis: int, tap: int) -> tuple[int, int]:
    """The range of outputs for which this tap reads x and not its padding."""
    start, stride = tap * p.dilation[axis] - p.phases[0].before[axis], p.stride[axis]
    return max(ceil_div(-start, stride), 0), max(ceil_div(p.src.size[axis] - start, stride), 0)


def taps(p: Problem, x: Window, skips: Sequence[bool]) -> list[list[CorrelateTap]]:
    """For each axis, where its taps lie in the window, in bytes. They skip the padding where `skips` says."""
    return [
        [
            CorrelateTap(offset * x.image.dtype.itemsize, *(reached(p, axis, tap) if skips[axis] else (0, 2**62)))
            for tap, offset in enumerate(x.tap_offsets(p.phases[0], axis))
        ]
        for axis in range(3)
    ]


def panel_vectors(r: Request, rows: int, oc: int, b_load: float = 0.5) -> int:
    """The width of panel that multiplies fastest. `b_load` is as for Request.gemm_cycles."""
    total = ceil_div(oc, r.lanes)

    def cycles(vectors: int) -> float:
        widths = ((total // vectors, vectors), (1, total % vectors))
        return sum(count * r.gemm_cycles(Dot.F32, rows, width, 128, b_load) for count, width in widths if width)

    return min(range(min(total, 4 if r.machine.registers > 16 else 3), 0, -1), key=cycles)
