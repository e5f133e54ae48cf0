"""The plain sum. For each tap, brgemm's rows are input channels, its columns output channels, and k the pixels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..._core.dtypes import BF16, F64, S32
from ..._core.kernels import BrgemmSpec, Dot, choose_dot, plain_store, tile_rows, uses_amx
from ..._core.panels import ceil_div
from .. import staging
from ..problem import Box, Problem
from ..request import CALL, Request
from ..staging import Window
from . import reading, split
from .cores import DirectCore, PairedCore, Pairer
from .reading import Reader, dy_problem
from .split import Part, Plan, Sums

SHORTEST_SUM, LONGEST_SUM = 96, 1024  # pixels in one accumulator
WIDEST_EDGE = 4  # pixels of padding that folded taps skip, one call for each
STRIDED_LINE = 3.2  # cycles for a cache line of dy from L2, if a panel takes only a piece of each pixel


class Calls(NamedTuple):
    """How a core calls brgemm."""

    products: list[BrgemmSpec]  # for a whole panel and for the last
    column_sums: list[BrgemmSpec]  # for a whole part and for the last
    abreast: int  # pixels that the column sums take as one, so that narrow ones do not wait for each other
    folds: bool
    fetched: int  # bytes of the next box, for each step of k
    multiplies_padding: bool


class Method:
    """If it `folds`, the taps along x lie in one run with the channels, and so are more rows."""

    def __init__(self, r: Request, dot: Dot, folds: bool) -> None:
        self.r, self.dot, self.folds, self.paired = r, dot, folds, dot == Dot.BF16
        self.run_length = r.problem.phases[0].kernel[2] if folds else 1
        self.readers = self._reader(r.problem, True), self._reader(dy_problem(r.problem), False)
        self.windows = partial(reading.windows, self.readers)
        self.multiplies_padding = folds and self.readers[0].dtype is not None and not self.paired and r.problem.pads(2)

    def _reader(self, p: Problem, is_x: bool) -> Reader:
        src, folds = p.src, is_x and self.folds
        if self.paired:
            return Reader(self.r, p, None if src.channels_last or (src.planar and not src.blocked) else BF16)
        readable = src.channels_last or (is_x and not src.blocked)  # A may have any strides
        if folds:
            readable = src.channels_last and p.groups == 1 and max(p.overhang(p.phases[0], 2)) <= WIDEST_EDGE
        usable = readable and src.dtype == self.dot.a_dtype
        if src.channels_last and src.strides[2] * src.dtype.itemsize % 4096 == 0:
            usable = False  # all pixels would share one set of L1
        planar = is_x and not folds and not src.channels_last and not src.blocked
        return Reader(self.r, p, None if usable else self.dot.a_dtype, planar, True)

    def _wants_planar(self, reader: Reader) -> tuple[bool, bool]:
        """Whether pairs are made in planes, and whether they are multiplied so. A tile of AMX needs adjacent k."""
        made = reader.dtype is None and not reader.p.src.channels_last
        return made, reader is self.readers[0] and not self.folds and (made or self.r.machine.has("amx"))

    def plan(self, sums: Sums, part: Part, box: Box) -> Plan:
        r, vectors, m = self.r, sums.panel // self.r.lanes, part.ic * self.run_length
        count = _halves(box)[1] if self.paired else box
        rows, channels = count[0] * count[1] * count[2], part.channels(sums)
        steps = rows * count[3]
        call = r.gemm_cycles(self.dot, m, vectors, steps + rows / 2, r.machine.vector_bytes / 32) + 2 * m * vectors
        if self.folds and not self.paired and not self.multiplies_padding:
            edges = sum(r.problem.overhang(r.problem.phases[0], 2)) / r.problem.stride[2] * box[3] / r.problem.extent[3]
            call += edges * (3 * m * vectors + 4 * rows + 2 * CALL)
        cycles = sums.taps / self.run_length * (call * part.oc(sums) / sums.widths[0] + 3 * rows + CALL) * part.groups
        for reader, c in zip(self.readers, channels, strict=True):
            cycles += reader.cycles(box, c, True)
            if self.paired:
                made, wanted = self._wants_planar(reader)
                lines, width = reader.extent(count)
                each = c * ceil_div(width, r.lanes) if made else width * c / r.lanes
                moved = (made != wanted) * 3 * ceil_div(c, r.lanes) * r.lanes * ceil_div(width, r.lanes)
                cycles += lines * (2 * each + moved + 20 * part.groups)
        part_bytes = part.nbytes(sums)
        cycles += part_bytes * reading.FAR_BYTE * min(part_bytes / r.machine.l2_bytes, 1) * (r.boxes(box) > 1)
        cycles *= r.problem.pixels / math.prod(box) * part.count(sums)
        return Plan("direct", r, sums, part, box, cycles, self.windows, self.core)

    def plans(self, merge: int) -> Iterator[Plan]:
        r, p, dot = self.r, self.r.problem, self.dot
        ic, oc = merge * p.ic, merge * p.oc
        b_load = STRIDED_LINE * r.machine.vector_bytes / 64 if oc > 64 else 0.5
        panel = r.lanes * split.panel_vectors(r, min(ic * self.run_length, 128), oc, b_load)
        sums = Sums(r.sums, p.groups // merge, ic, oc, p.taps, panel, merge)
        # Pixels that lie a large power of two apart share few sets of the cache.
        apart = [side.base.steps[3] * side.p.src.dtype.itemsize for side in self.readers if side.dtype is None]
        crowding = 1 if self.paired else max((math.gcd(step or 1, 1 << 16) for step in apart), default=1)
        longest = min(LONGEST_SUM, r.machine.l2_bytes * 3 // 4 // crowding)
        in_place = len(apart) == 2 and not self.paired
        for part in split.parts(sums, r.lanes, 32, 512):
            part = part._replace(groups=1) if self.folds else part
            x_channels, dy_channels = part.channels(sums)
            pixel_bytes = (x_channels * math.prod(p.stride) + dy_channels) * dot.a_dtype.itemsize
            shared_out = ceil_div(p.pixels * part.count(sums), 8) + 128
            cached = max(r.machine.l2_bytes * 3 // 10 // pixel_bytes, SHORTEST_SUM if in_place else 1)
            box = r.fit(max(min(cached, longest, shared_out), 1))
            if not self.paired or self._pairs_fit(box, x_channels):
                yield self.plan(sums, part, box)

    def _pairs_fit(self, box: Box, channels: int) -> bool:
        """They hold all padding, and all that lies between dilated taps."""
        spans = map(lambda c, s, e: (c - 1) * s + e, box[1:], self.r.problem.stride, self.readers[0].base.reach)
        return box[0] * math.prod(spans) * channels * 4 <= reading.LARGEST_WINDOW

    def _pairs(self, reader: Reader, half: Box, channels: int) -> tuple[Window, Window]:
        """Words, each a pixel of the first half beside its partner: as they are made, and as they are multiplied."""
        made, wanted = self._wants_planar(reader)
        words, turned = (staging.staged(reader.base, half, S32, channels, p, True, False) for p in (False, wanted))
        if made:
            words = words._replace(image=staging.buffer(S32, channels, (half[0], *words.image.size), True))
        elif channels % 32 == 0 and not wanted:  # an odd number of cache lines for each pixel spreads a panel over L1
            wider = staging.buffer(S32, channels + 16, (half[0], *words.image.size), False)
            words = words._replace(image=wider._replace(channels=channels))
        scattered = made and self.r.machine.has("amx") and words.steps[3] > 1
        return words, turned if made != wanted or scattered else words

    def core(self, plan: Plan) -> DirectCore:
        p, x, dy, box = self.r.problem, plan.x, plan.dy, plan.box
        if self.paired:
            axis, box = _halves(box)
            pairs = list(map(self._pairs, self.readers, (box, box), (plan.part.ic, plan.part.oc(plan.sums))))
            pairers = [Pairer(r.p, w, *both) for r, w, both in zip(self.readers, (x, dy), pairs, strict=True)]
            x, dy = pairs[0][1], pairs[1][1]
        skips = [not self.paired and not (self.multiplies_padding and axis == 2) and p.pads(axis) for axis in range(3)]
        arguments = plan, x, dy, reading.taps(p, x, skips), self._calls(plan, x, dy, box, skips[2])
        return PairedCore(*arguments, axis, *pairers) if self.paired else DirectCore(*arguments)

    def _calls(self, plan: Plan, x: Window, dy: Window, box: Box, skips: bool) -> Calls:
        """`box` counts steps of k, which may be pairs. If taps along x skip the padding, their k varies."""
        r, sums, part, size = self.r, plan.sums, plan.part, plan.sums.dtype.itemsize
        m, regular = part.ic * self.run_length, r.problem.extent[3] % plan.box[3] == 0
        k = box[3] if regular and not skips else 0
        tall = min(tile_rows(r.machine, self.dot, sums.panel // r.lanes), m)
        calls, tiles = part.groups * part.panels * sums.taps / self.run_length, ceil_div(m, tall)
        ahead = sum(side.ahead(plan.box, c, calls) for side, c in zip(self.readers, part.channels(sums), strict=True))
        lines = reading.prefetch_lines(ahead, calls * tiles * math.prod(box))
        a_strides, b_stride = (size if self.folds else x.image.c_stride * size, x.steps[3] * size), dy.steps[3] * size
        store = plain_store(sums.dtype, sums.dtype, sums.oc) if plan.stores else sums.adding(sums.panel)
        multiply = BrgemmSpec(
            self.dot, 0, 0, k, tall, sums.panel, *a_strides, b_stride, 0, store, dy.staged, offsets=True
        )._replace(prefetch_lines=lines)
        oc, wide = part.oc(sums), r.lanes * (r.machine.registers // 4)
        abreast = math.gcd(box[3], 4) if regular and dy.steps[3] == oc == sums.oc < 4 * r.lanes else 1
        store = plain_store(sums.dtype, sums.dtype, 0)
        total = BrgemmSpec(self.dot, 1, 0, 0, 1, wide, 0, 0, abreast * b_stride, wide * size, store, offsets=True)
        return Calls(
            [multiply._replace(n=n) for n in sums.widths],
            [total._replace(n=abreast * n) for n in (oc, sums.oc % oc or oc)],
            abreast,
            self.folds,
            16 * tiles * lines,
            self.multiplies_padding,
        )


def _halves(box: Box) -> tuple[int, Box]:
    """The axis along which a box is cut in two, so that each pixel has a partner in the other half, and the half."""
    waste = [count % 2 / count for count in box]
    half, axis = list(box), waste.index(min(waste))
    half[axis] = ceil_div(box[axis], 2)
    return axis, (half[0], half[1], half[2], half[3])


def _exact_dot(r: Request) -> Dot:
    return Dot.F64 if r.sums == F64 else Dot.F32


def _least_cycles(r: Request, dot: Dot) -> float:
    p = r.problem
    step = 1 / 16 if uses_amx(r.machine, dot, p.ic) else 0.5
    return step * p.pixels * p.taps * p.ic * p.dst.channels / r.lanes / dot.group


def candidates(r: Request, rivals: list[Plan]) -> list[Plan]:
    """Planning takes time too, so those are left unmade that could not beat the `rivals`, or each other."""
    p, merges = r.problem, split.merges(r.problem, r.lanes)
    can_fold = p.ic * merges[-1] < 32 and p.phases[0].kernel[2] > 1 and p.dilation[2] == 1
    plans: list[Plan] = []
    for dot in dict.fromkeys((choose_dot(r.machine, p.src.dtype, p.dst.dtype, r.sums, 2, "strict"), _exact_dot(r))):
        if 0.8 * _least_cycles(r, dot) < min((plan.cycles for plan in rivals + plans), default=math.inf):
            methods = (Method(r, dot, folds) for folds in (False, True)[: 1 + can_fold])
            checkable = (method for method in methods if dot != Dot.F64 or not method.multiplies_padding)
            plans += [plan for method in checkable for merge in merges for plan in method.plans(merge)]
    return plans


def stand_in(plan: Plan) -> Plan:
    """Adds the boxes that the plan's own core refuses to the same sums. It multiplies no padding."""
    method = Method(plan.request, _exact_dot(plan.request), False)
    return replace(plan, windows=method.windows, core=method.core)
