"""The plain sum. For each tap, brgemm's rows are input channels, its columns output channels, and k the pixels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._core import kernels
from ..._core.dtypes import BF16, S32
from ..._core.kernels import BrgemmSpec, Dot, choose_dot, plain_store, tile_rows
from ..._core.panels import ceil_div, interleaving
from .. import staging
from ..moves import Source
from ..problem import Box, Problem
from ..request import CALL, Request
from ..staging import Window
from . import split
from .cores import DirectCore, PairedCore, Pairer
from .split import Part, Plan, Sums, dy_problem

LONGEST_SUM = 1024  # pixels in one accumulator
STRIDED_LINE = 3.2  # cycles for a cache line of dy from L2, if a panel takes only a piece of each pixel
MOST_PREFETCHES = 4  # cache lines for every 4 pixels of a tile


class Detail(NamedTuple):
    dot: Dot
    folds: bool  # the taps along x lie in one run with the channels, and so are more rows


def _halves(box: Box) -> tuple[int, Box]:
    """The axis along which a box is cut in two, so that each pixel has a partner in the other half, and the half."""
    axis = min(range(4), key=lambda axis: box[axis] % 2 / box[axis])
    n, z, y, x = (ceil_div(count, 2) if a == axis else count for a, count in enumerate(box))
    return axis, (n, z, y, x)


def _paired(p: Problem, half: Box, channels: int) -> Window:
    """A buffer of words, each a pixel of the first half beside its partner."""
    return staging.staged(staging.in_place(p), half, S32, channels, False, True, False)


def _windows(r: Request, box: Box, channels: tuple[int, int], detail: Detail) -> tuple[Window, Window]:
    windows = []
    for p, count in zip((r.problem, dy_problem(r.problem)), channels, strict=True):
        src, base, is_x = p.src, staging.in_place(p), p is r.problem
        usable = src.dtype == detail.dot.a_dtype and not src.blocked
        if detail.dot == Dot.BF16:
            windows.append(base if src.channels_last else staging.staged(base, box, BF16, count, False, False, False))
            continue
        folds = is_x and detail.folds
        if folds:
            usable &= src.channels_last and count == src.channels and not p.pads(2)
        elif src.channels_last:
            usable &= src.strides[2] * src.dtype.itemsize % 2048 != 0  # pixels would share few sets of the caches
        else:
            usable &= is_x  # A may have any strides
        planar = is_x and not folds and not src.channels_last and not src.blocked
        windows.append(base if usable else staging.staged(base, box, detail.dot.a_dtype, count, planar, True, True))
    return windows[0], windows[1]


def plan_for(r: Request, sums: Sums, part: Part, box: Box, detail: Detail) -> Plan:
    p, (dot, folds), vectors = r.problem, detail, sums.panel // r.lanes
    x, dy = _windows(r, box, channels := part.channels(sums), detail)
    count = _halves(box)[1] if dot == Dot.BF16 else box
    run = p.phases[0].kernel[2] if folds else 1
    rows, pixels = math.prod(count[:3]), math.prod(count)
    call = (
        r.gemm_cycles(dot, part.ic * run, vectors, pixels + rows / 2, r.machine.vector_bytes / 32)
        + 2 * part.ic * run * vectors
    )
    cycles = sums.taps / run * (call * part.oc(sums) / sums.widths[0] + 3 * rows + CALL) * part.groups
    for q, window, c in zip((p, dy_problem(p)), (x, dy), channels, strict=True):
        cycles += split.fetch_cycles(r, q, box, window, c, prefetched=split.next_box(q, box, c)[1] > 0)
        if dot == Dot.BF16:
            image = _paired(q, count, c).image
            calls = 1 if c == window.image.channels and part.groups == 1 else image.size[2] * part.groups
            cycles += image.n * math.prod(image.size[:2]) * (1.5 * image.size[2] * c / r.lanes + calls * 20)
    part_bytes = sums.taps * part.ic * channels[1] * sums.dtype.itemsize
    cycles += part_bytes * split.FAR_BYTE * min(part_bytes / r.machine.l2_bytes, 1) * (r.boxes(box) > 1)
    cycles *= p.pixels / math.prod(box) * part.count(sums)
    spreads = dot == Dot.BF16 or (folds and p.pads(2))
    return Plan("direct", box, x, dy, sums, part, _core, detail, spreads, cycles)


def _details(r: Request, sums: Sums) -> Iterator[Detail]:
    p, exact = r.problem, Dot.F64 if r.sums.itemsize == 8 else Dot.F32
    careful = r.skip_padding or exact == Dot.F64
    fastest = exact if careful else choose_dot(r.machine, p.src.dtype, p.dst.dtype, r.sums, 2, "strict")
    can_fold = sums.ic < 32 and p.phases[0].kernel[2] > 1 and p.dilation[2] == 1 and not (careful and p.pads(2))
    for dot in dict.fromkeys((fastest, exact)):
        yield from (Detail(dot, folds) for folds in (False, True)[: 1 + can_fold])


def candidates(r: Request) -> Iterator[Plan]:
    p = r.problem
    for merge in split.merges(p, r.lanes):
        ic, oc = merge * p.ic, merge * p.oc
        vectors = split.panel_vectors(r, ic, oc, STRIDED_LINE * r.machine.vector_bytes / 64 if oc > 64 else 0.5)
        sums = Sums(r.sums, p.groups // merge, ic, oc, p.taps, vectors * r.lanes, merge)
        for detail in _details(r, sums):
            for part in split.parts(sums, r.lanes, 512):
                if detail.folds and part.groups > 1:
                    part = part._replace(groups=1)
                x_channels, dy_channels = part.channels(sums)
                pixel_bytes = (x_channels * math.prod(p.stride) + dy_channels) * detail.dot.a_dtype.itemsize
                room = r.machine.l2_bytes // 6 * detail.dot.group  # pairs halve the steps that pay for each call
                pixels = min(room // pixel_bytes, LONGEST_SUM, ceil_div(p.pixels, 4) + 128)
                box = r.fit(max(pixels, 1))
                plan = plan_for(r, sums, part, box, detail)
                paired = [_paired(p, _halves(box)[1], x_channels)] if detail.dot == Dot.BF16 else []
                if detail.dot != Dot.BF16 or split.fits(plan.x, *paired):
                    yield plan


def stand_in(r: Request, plan: Plan) -> Plan:
    """Adds the boxes that Winograd's guard refused to the same sums."""
    return plan_for(r, plan.sums, plan.part, plan.box, Detail(Dot.F32, False))._replace(slices=plan.slices)


def _core(r: Request, plan: Plan) -> DirectCore:
    p, sums, (dot, folds) = r.problem, plan.sums, plan.detail
    x, dy, box = plan.x, plan.dy, plan.box
    if dot == Dot.BF16:
        axis, box = _halves(box)
        x, dy = _paired(p, box, plan.part.ic), _paired(dy_problem(p), box, plan.part.oc(sums))
        pairers = [
            Pairer(*both, kernels.make(interleaving(2))) for both in ((p, plan.x, x), (dy_problem(p), plan.dy, dy))
        ]
        transposer = None
        if r.machine.has("amx") and not folds:  # a tile of A needs adjacent k
            words, x = x.image, staging.staged(x, box, S32, plan.part.ic, True, True, False)
            unshifted = x._replace(before=(0, 0, 0))  # the words hold the padding already
            transposer = Source(words, unshifted, "zeros", lambda stride, _: plain_store(S32, S32, stride))

    size = sums.dtype.itemsize
    skips = [dot != Dot.BF16 and not (folds and axis == 2) and p.pads(axis) for axis in range(3)]
    taps = split.taps(p, x, skips)
    multiply = BrgemmSpec(
        dot,
        m=0,
        n=sums.panel,
        k=0 if skips[2] or p.extent[3] % plan.box[3] else box[3],
        tile_rows=min(tile_rows(r.machine, dot, sums.panel // r.lanes), plan.part.ic * (len(taps[2]) if folds else 1)),
        tile_columns=sums.panel,
        a_row_stride=size if folds else x.image.c_stride * size,
        a_k_stride=x.steps[3] * size,
        b_k_stride=dy.steps[3] * size,
        b_tile_stride=0,
        epilogue=sums.adding(),
        b_padded=dy.staged,
        offsets=True,
    )
    sides = zip((p, dy_problem(p)), plan.part.channels(sums), strict=True)
    ahead = [split.next_box(q, plan.box, channels) for q, channels in sides]
    row_tiles = ceil_div(plan.part.ic * (len(taps[2]) if folds else 1), multiply.tile_rows)
    calls = plan.part.panels * p.taps // (len(taps[2]) if folds else 1)
    wanted = sum(nbytes for _, nbytes in ahead) / (16 * row_tiles * calls * math.prod(box))
    multiply = multiply._replace(prefetch_lines=min(math.ceil(wanted), MOST_PREFETCHES))
    specs = [multiply._replace(n=width) for width in sums.widths]
    specs += [sums.column_sum(dot, width, multiply.b_k_stride, True) for width in sums.widths]
    arguments = (
        sums,
        box,
        x,
        dy,
        taps,
        folds,
        dot,
        list(map(kernels.make, specs)),
        ahead,
        16 * row_tiles * multiply.prefetch_lines,
    )
    return PairedCore(*arguments).pairing(axis, *pairers, transposer) if dot == Dot.BF16 else DirectCore(*arguments)
