"""The plain sum. For each tap, brgemm's rows are input channels, its columns output channels, and k the pixels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core import staging
from ..._core.dtypes import BF16, F64, S32
from ..._core.kernels import BrgemmSpec, Dot, plain_store
from ..._core.layout import Box
from ..._core.products import choose_dot, tile_rows, uses_amx
from ..._core.sizes import ceil_div, even_part, part_sizes, round_up
from ..._core.staging import Window
from ..costs import CALL, gemm_cycles
from ..lookahead import run_lines
from ..problem import Problem
from ..request import Request
from . import reading, split
from .cores import DirectCore
from .paired_core import PairedCore, Pairer
from .reading import Reader, dy_problem
from .split import Part, Plan, Sums

SHORTEST_SUM, LONGEST_SUM = 96, 1024  # pixels in one accumulator
L1_PIXEL = 5 * 64  # bytes of L1 that a pixel takes: lines of x and of dy, which may be straddled, in uneven sets
CLOSE_CHANNELS = 64  # pixels of no more lie so close that the CPU fetches them in time
REUSING_ROWS = 256  # that repay a copy of dy
STRIDED_LINE = 3.2  # cycles for a cache line of dy from L2, if a panel takes only a piece of each pixel


class Calls(NamedTuple):
    """How a core calls brgemm, or a kernel that takes the same arguments."""

    products: list[Any]  # the specs for a whole panel and for the last
    column_sums: list[Any]  # for a whole part and for the last
    one: bytes = b""  # their A
    abreast: int = 1  # pixels that they take as one, so that narrow ones do not wait for each other
    folds: bool = False
    bands: int = 1
    multiplies_padding: bool = False
    fetches: bool = False  # the next box


class Method:
    """If it `folds`, the taps along x lie in one run with the channels, and so are more rows.

    If it also `pads`, x is staged with its padding. Where no tap along x is skipped, a tile may take several taps along
    y too, as `bands`.
    """

    def __init__(self, r: Request, dot: Dot, folds: bool = False, pads: bool = False, bands: int = 1) -> None:
        self.r, self.dot, self.folds, self.pads, self.bands, p = r, dot, folds, pads, bands, r.problem
        self.run_length = bands * p.phases[0].kernel[2] if folds else 1
        self.readers = self._reader(p, True), self._reader(dy_problem(p), False)
        self.windows = partial(reading.windows, self.readers)
        # What brgemm reads where it lies, and the pixels of padding that it must either skip or multiply.
        self.in_place = [side for side in self.readers if side.dtype is None and side.p.src.dtype == dot.sum_dtype]
        self.edges = folds * sum(p.overhang(p.phases[0], 2))
        self.multiplies_padding = (self.edges > 0 or self.bands > 1) and self.readers[0] not in self.in_place

    def _reader(self, p: Problem, is_x: bool) -> Reader:
        src, folds = p.src, is_x and self.folds
        if folds:
            usable = src.channels_last and p.groups == 1 and not self.pads
        elif src.channels_last:
            # Pixels so far apart would share one set of L1, or too few for a panel of dy that many rows use.
            reused = self.r.machine.needs_l1 and not is_x and self.r.problem.ic * self.r.problem.taps >= REUSING_ROWS
            usable = src.pixel_sets > (8 if reused else 1)
        else:
            # A may have any strides, but planes so far apart share one set of L1. A copy pays if it is used enough.
            crowded = src.plane_sets == 1 and p.ic > 8 and (p.oc >= 128 or p.stride[2] == 1)
            usable = is_x and not src.blocked and not crowded
        planar = is_x and not folds and not src.channels_last and not src.blocked
        dtype = None if usable and src.dtype == self.dot.a_dtype else self.dot.a_dtype
        return Reader(self.r, p, dtype, planar, padded=True, spread=self.r.machine.needs_l1 and not (folds or planar))

    def plans(self, merge: int) -> Iterator[Plan]:
        r, p = self.r, self.r.problem
        ic, oc = merge * p.ic, merge * p.oc
        b_load = STRIDED_LINE * r.machine.vector_bytes / 64 if oc > 64 else 0.5
        panel = r.lanes * split.panel_vectors(r, min(ic * self.run_length, 128), oc, b_load)
        panel = min(panel, _banded_vectors(r) * r.lanes) if self.bands > 1 else panel
        sums = Sums(r.sums, p.groups // merge, ic, oc, p.taps, panel, merge)
        # Pixels that lie a large power of two apart share few sets of the cache.
        apart = (math.gcd(side.base.steps[3] * r.sums.itemsize or 1, 1 << 16) for side in self.in_place)
        longest = min(LONGEST_SUM, r.machine.l2_bytes * 3 // 4 // max(apart, default=1))
        x_stays = self.readers[0] in self.in_place and p.src.channels_last and r.machine.needs_l1
        shortest = SHORTEST_SUM if len(self.in_place) == 2 or x_stays else 1
        unit = r.lanes if not p.dst.channels_last and p.extent[3] > LONGEST_SUM else 1  # pieces of planes stay aligned
        for part in split.parts(sums, r.lanes, 32, 512):
            part = part._replace(groups=1) if self.folds else part
            x_channels, dy_channels = part.channels(sums)
            pixel_bytes = (x_channels * math.prod(p.stride) + dy_channels) * self.dot.a_dtype.itemsize
            cached = r.machine.l2_bytes * 3 // 10 // pixel_bytes  # beside the next box
            if self.dot == Dot.BF16 and p.dst.channels_last and cached > 2 * SHORTEST_SUM:
                cached = cached * 2 // 3  # and the pairs
            pixels = min(max(cached, shortest), longest, ceil_div(p.pixels * part.count(sums), 8) + 128)
            if self._crowds_l1(sums, part):
                pixels = min(pixels, r.machine.l1_bytes // L1_PIXEL)
            box = r.fit(max(pixels, 1), (1, 1, 1, unit))
            if r.boxes(box) * part.count(sums) in (3, 5, 7):  # one thread would wait for the last
                box = r.fit(ceil_div(p.pixels, r.boxes(box) + 1), (1, 1, 1, unit))
            cycles = self._box_cycles(sums, part, box) * p.pixels / math.prod(box) * part.count(sums)
            yield Plan("direct", r, sums, part, box, cycles, self.windows, self.core)

    def _crowds_l1(self, sums: Sums, part: Part) -> bool:
        """Whether several tiles read the same pixels, and these lie too far apart for a long box."""
        r, dy_channels = self.r, sums.oc if self.readers[1] in self.in_place else part.oc(sums)
        several_tiles = sums.ic * self.run_length * sums.panel > r.machine.registers * r.lanes
        apart = max(dy_channels, sums.ic * r.problem.src.channels_last) > CLOSE_CHANNELS
        return r.machine.needs_l1 and several_tiles and apart

    def _skips(self, box: Box) -> list[bool]:
        """The axes on which taps leave out the padding."""
        p, skips = self.r.problem, not self.multiplies_padding
        return [p.pads(0), p.pads(1) and (self.bands == 1 or skips), p.pads(2) and skips]

    def _box_cycles(self, sums: Sums, part: Part, box: Box) -> float:
        (x, dy), (ic, oc) = self.readers, part.channels(sums)
        fetching = x.cycles(box, ic, fetches=True) + dy.cycles(box, oc, fetches=True)
        nbytes = part.nbytes(sums) * (self.r.boxes(box) > 1)
        keeping = nbytes * reading.FAR_BYTE / 2 * min(nbytes / self.r.machine.l2_bytes, 3)
        shares = (reading.present_share(self.r.problem, axis) for axis, skip in enumerate(self._skips(box)) if skip)
        return fetching + keeping + self._product_cycles(sums, part, box, math.prod(shares))

    def _product_cycles(self, sums: Sums, part: Part, box: Box, share: float) -> float:
        """`share` of the products are not skipped."""
        r, vectors, m, rows = self.r, sums.panel // self.r.lanes, part.ic * self.run_length, math.prod(box[:3])
        steps = rows * (box[3] + 0.5) * share
        zips = self.folds and self.bands == 1 and 2 * sums.oc <= r.lanes and r.sums != F64  # two rows share a vector
        in_l1 = r.machine.needs_l1 and math.prod(box) * vectors * r.machine.vector_bytes < r.machine.l1_bytes / 2
        call = gemm_cycles(r, self.dot, ceil_div(m, 1 + zips), vectors, steps, 1 if in_l1 else 2) + 2 * m * vectors
        if not self.multiplies_padding:
            edges = self.edges / r.problem.stride[2] * box[3] / r.problem.extent[3]
            call += edges * (3 * m * vectors + 4 * rows + 2 * CALL)
        return sums.taps / self.run_length * (call * part.oc(sums) / sums.widths[0] + 3 * rows + CALL) * part.groups

    def core(self, plan: Plan) -> DirectCore:
        skips = self._skips(plan.box)
        calls = self._calls(plan, plan.x, plan.dy, plan.box, skips)
        return DirectCore(plan, plan.x, plan.dy, reading.taps(self.r.problem, plan.x, skips), calls)

    def _calls(self, plan: Plan, x: Window, dy: Window, box: Box, skips: list[bool]) -> Calls:
        """`box` counts steps of k, which may be pairs. If taps along x skip the padding, their k varies."""
        r, sums, part, size = self.r, plan.sums, plan.part, plan.sums.dtype.itemsize
        m, regular = part.ic * self.run_length, r.problem.extent[3] % plan.box[3] == 0
        tall = m if self.bands > 1 else min(tile_rows(r.machine, self.dot, sums.panel // r.lanes), m)
        k = box[3] if regular and not skips[2] else 0
        tiles = part.groups * part.panels * sums.taps / self.run_length * ceil_div(m, tall)
        lines = run_lines(reading.ahead(self.readers, plan), tiles * math.prod(box))
        a_row, b_stride = size if self.folds else x.image.c_stride * size, dy.steps[3] * size
        multiply = BrgemmSpec(
            self.dot,
            m=0,
            n=0,
            k=k,
            tile_rows=tall,
            tile_columns=sums.panel,
            a_row_stride=a_row,
            a_k_stride=x.steps[3] * size,
            b_k_stride=b_stride,
            b_tile_stride=0,
            epilogue=plan.store,
            b_padded=dy.staged,
            offsets=True,
            run_lines=lines,
        )
        if self.bands > 1:
            band_stride = r.problem.phases[0].tap_offsets(x, 1)[1] * size
            always_all = not skips[1] and r.problem.phases[0].kernel[1] % self.bands == 0
            multiply = multiply._replace(m=m * always_all, a_band=m // self.bands, a_band_stride=band_stride)
        oc, wide = part.oc(sums), r.lanes * (r.machine.registers // 4)
        abreast = _abreast(box) if regular and dy.steps[3] == oc == sums.oc < 4 * r.lanes else 1
        store = plain_store(sums.dtype, sums.dtype, 0)
        total = BrgemmSpec(
            self.dot,
            m=1,
            n=0,
            k=0,
            tile_rows=1,
            tile_columns=wide,
            a_row_stride=0,
            a_k_stride=0,
            b_k_stride=abreast * b_stride,
            b_tile_stride=wide * size,
            epilogue=store,
            offsets=True,
        )
        return Calls(
            [multiply._replace(n=n) for n in sums.widths],
            [total._replace(n=abreast * n) for n in part_sizes(sums.oc, oc)],
            np.ones(self.dot.group, self.dot.a_dtype).tobytes(),
            abreast,
            self.folds,
            self.bands,
            self.multiplies_padding,
            lines > 0,
        )


class PairedMethod(Method):
    """For products of two bfloat16 pixels at once: one from each half of the box."""

    def _reader(self, p: Problem, is_x: bool) -> Reader:
        return Reader(self.r, p, None if p.src.channels_last or (p.src.planar and not p.src.blocked) else BF16)

    def _planar(self, reader: Reader) -> tuple[bool, bool]:
        """Whether pairs are made in planes, and whether they are multiplied so. A tile of AMX needs adjacent k."""
        made = reader.dtype is None and not reader.p.src.channels_last
        return made, reader is self.readers[0] and not self.folds and (made or self.r.machine.has("amx"))

    def _skips(self, box: Box) -> list[bool]:
        """Where both halves have the same padding. Along x, only if it pays for a k that varies."""
        p, cut = self.r.problem, _halves(box)[0] - 1
        wanted = (True, self.bands == 1, not self.folds and reading.present_share(p, 2) < 0.9)
        return [p.pads(axis) and axis != cut and wanted[axis] for axis in range(3)]

    def _product_cycles(self, sums: Sums, part: Part, box: Box, share: float) -> float:
        """The pairs hold all padding, and all that lies between dilated taps, which may be too much."""
        half, lanes, channels = _halves(box)[1], self.r.lanes, part.channels(sums)
        spans = map(lambda c, s, e: (c - 1) * s + e, box[1:], self.r.problem.stride, self.readers[0].base.reach)
        if box[0] * math.prod(spans) * channels[0] * 4 > reading.LARGEST_WINDOW:
            return math.inf
        cycles = super()._product_cycles(sums, part, half, share)
        for reader, c in zip(self.readers, channels, strict=True):
            (made, wanted), (rows, width) = self._planar(reader), reader.extent(half)
            pairing = 7 * c * (ceil_div(width, lanes) if made else width / lanes) + 20 * part.groups
            cycles += rows * (pairing + (made != wanted) * 3 * round_up(c, lanes) * ceil_div(width, lanes))
        return cycles

    def _pairs(self, reader: Reader, half: Box, channels: int) -> tuple[Window, Window]:
        """As they are made, and as they are multiplied."""
        made, wanted = self._planar(reader)
        words, turned = (
            staging.staged(reader.base, half, S32, channels, planar=p, padded=True) for p in (False, wanted)
        )
        extent = (half[0], *words.image.size)
        if made:
            words = words._replace(image=staging.buffer(S32, channels, extent, planar=True))
        elif channels % 32 == 0 and not wanted:
            words = staging.spread(words)
        scattered = made and self.r.machine.has("amx") and words.steps[3] > 1
        return words, turned if made != wanted or scattered else words

    def core(self, plan: Plan) -> DirectCore:
        (axis, half), skips = _halves(plan.box), self._skips(plan.box)
        x, dy = map(self._pairs, self.readers, (half, half), (plan.part.ic, plan.part.oc(plan.sums)))
        pairers = Pairer(self.readers[0].p, plan.x, *x), Pairer(self.readers[1].p, plan.dy, *dy)
        calls = self._calls(plan, x[1], dy[1], half, skips)._replace(multiplies_padding=False)  # pairing checks
        return PairedCore(plan, x[1], dy[1], reading.taps(self.r.problem, x[1], skips), calls, axis, *pairers)


def _banded_vectors(r: Request) -> int:
    """The width of a tile that holds bands. Tall tiles are two vectors wide, unless three fit and take all."""
    total = ceil_div(r.problem.oc, r.lanes)
    return total if total <= (2 if r.machine.needs_l1 else 3) else 2


def _methods(r: Request, dot: Dot, merge: int) -> Iterator[Method]:
    p, (_, height, width) = r.problem, r.problem.phases[0].kernel
    method, may_pad = partial(PairedMethod if dot == Dot.BF16 else Method, r, dot), p.pads(2) and dot != Dot.BF16
    yield method()
    if p.ic * merge >= 32 or p.dilation[2] > 1:
        return
    if width > 1:
        yield from (method(folds=True, pads=pads) for pads in dict.fromkeys((False, may_pad)))
    most_rows = (r.machine.registers - 1) // _banded_vectors(r) - 1
    bands = even_part(height, max(most_rows // (p.ic * width), 1))
    if bands > 1 and p.groups == 1 and not uses_amx(r.machine, dot, p.ic * width * bands):
        yield method(folds=True, pads=may_pad, bands=bands)


def _abreast(box: Box) -> int:
    """A sum waits four cycles for the one before, and ten for each of the pixels abreast in the end."""
    counts = (count for count in range(1, 64) if box[3] % count == 0)
    return min(counts, key=lambda count: 4 * math.prod(box) / min(count, 4) + 10 * count)


def _halves(box: Box) -> tuple[int, Box]:
    """The axis along which a box is cut in two, so that each pixel has a partner in the other half, and the half."""
    waste = [count % 2 / count for count in box]
    half, axis = list(box), waste.index(min(waste))
    half[axis] = ceil_div(box[axis], 2)
    return axis, (half[0], half[1], half[2], half[3])


def _least_cycles(r: Request, dot: Dot) -> float:
    p = r.problem
    step = 1 / 16 if uses_amx(r.machine, dot, p.ic) else 0.5
    step *= math.prod(reading.present_share(p, axis) for axis in range(3))
    return step * p.pixels * p.taps * p.ic * p.dst.channels / r.lanes / dot.group


def candidates(r: Request, rivals: list[Plan]) -> list[Plan]:
    """Planning takes time too, so those are left unmade that could not beat the `rivals`, or each other."""
    p, merges = r.problem, split.merges(r.problem, r.lanes)
    plans: list[Plan] = []
    for dot in dict.fromkeys((choose_dot(r.machine, p.src.dtype, p.dst.dtype, r.sums, 2, "strict"), r.float_dot)):
        if 0.8 * _least_cycles(r, dot) < min((plan.cycles for plan in rivals + plans), default=math.inf):
            methods = _methods(r, dot, merges[-1])
            checkable = (method for method in methods if dot != Dot.F64 or not method.multiplies_padding)
            plans += [plan for method in checkable for merge in merges for plan in method.plans(merge)]
    return [plan for plan in plans if plan.cycles < math.inf]


def stand_in(plan: Plan) -> Plan:
    """Adds the boxes that the plan's own core refuses to the same sums. It multiplies no padding."""
    method = Method(plan.request, plan.request.float_dot)
    return replace(plan, windows=method.windows, core=method.core)
