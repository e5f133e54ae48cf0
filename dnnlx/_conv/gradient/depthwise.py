"""Layers with one channel in each group, or a few, for which a few rows of taps stay in registers.

Vectors run across the groups or, if the channels come first, along the rows.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from ..._core import kernels
from ..._core.cpu import l1_sets
from ..._core.dnnlx_jit import Kernel
from ..._core.dtypes import F64
from ..._core.kernels import BrgemmSpec, CorrelateSpec, CorrelateTap
from ..._core.sizes import ceil_div, even_part, odd_lines, round_up
from ..costs import CALL
from ..depthwise_tiles import LIGHT_TAPS
from ..lookahead import run_bytes
from ..problem import Problem
from ..request import MANY_CHANNELS, Request
from ..restating import permuted
from . import reading
from .depthwise_core import DepthwiseCore, PlanarCore
from .reading import Reader, dy_problem
from .split import Part, Plan, Sums

WIDEST_PANEL = 1024  # channels
STAGED_PANEL = 64
WIDEST_ROW = 1024  # pixels; a box of whole rows can be fetched ahead in one run
PLANES = 8  # in a task whose vectors run along the rows
LONGEST_WALK = 256  # pixels
MOST_LINES, SHORTEST_RUN = 4, 5  # of the pixels of dy that wait in registers
MOST_TAP_RANGES = 4096  # over all kernels, which bounds their code


def _band_taps(p: Problem, walk: int) -> int:
    """Along rows at a stride of two, each element of dy fills two lanes, which meet x at neighbouring taps."""
    return p.stride[2] if walk == 1 else 1


def _tap_block(r: Request, walk: int) -> tuple[int, int]:
    """How many bands one kernel sums across the axis of its `walk`, and taps along it. The other registers hold dy."""
    kernel, room = r.problem.phases[0].kernel, r.machine.registers - (6 if r.machine.registers > 16 else 4)
    room -= r.problem.ic > 1
    taps = even_part(kernel[walk], room)
    return even_part(ceil_div(kernel[3 - walk], _band_taps(r.problem, walk)), room // taps), taps


def _lines(r: Request, walk: int) -> int:
    """The rows of dy that a kernel holds at once. A walk down a plane has only one."""
    bands, taps = _tap_block(r, walk)
    fitting = (r.machine.registers - bands * taps - 2) // SHORTEST_RUN
    return min(max(fitting, 1), MOST_LINES) if walk == 2 and bands > 1 else 1


def _stretches(p: Problem, walk: int, length: int) -> list[int]:
    """The first outputs of the boxes whose length or taps along the walk may differ from those of the box before."""
    changes = [edge for tap in range(p.phases[0].kernel[walk]) for edge in reading.reached(p, walk, tap)]
    firsts = {(edge // length + after) * length for edge in (0, p.dst.size[walk], *changes) for after in (0, 1)}
    return sorted(first for first in firsts if first < p.dst.size[walk])


def _has_few_kernels(p: Problem, walk: int, length: int) -> bool:
    taps = p.phases[0].kernel[walk]
    return taps * taps < MOST_TAP_RANGES / 8 or len(_stretches(p, walk, length)) * taps <= MOST_TAP_RANGES


def _pixel_sets(r: Request) -> int:
    """Of L1, that x uses in place. That matters where vectors are half lines: each must last until its second half."""
    src = r.problem.src
    return src.pixel_sets if r.machine.needs_l1 and src.channels_last else 64


def _longest_walk(r: Request) -> int:
    """In pixels read in place."""
    sets, stride = _pixel_sets(r), r.problem.stride[2]
    least = 4 if stride > 1 and r.problem.taps <= LIGHT_TAPS else 7  # to pay for adding the sums to memory
    return max(sets // stride, min(2 * sets, least)) if sets <= 16 else LONGEST_WALK


def _call_rows(r: Request, plan: Plan) -> int:
    """Enough to pay for adding a call's sums to memory, and few enough for the next call's input to wait in L2."""
    pixel_bytes = plan.sums.panel * r.sums.itemsize * (1 + math.prod(r.problem.stride))
    room = r.machine.l2_bytes // (4 if r.may_be_far else 2)
    room = room if r.problem.ic == 1 else r.machine.l1_bytes * 2 // 3  # members share their input
    pixels = min(max(room // pixel_bytes, 48), 2 * LONGEST_WALK)
    if not plan.x.staged and _longest_walk(r) < LONGEST_WALK:
        pixels = _longest_walk(r)
    return min(max(pixels // plan.box[3], 1), plan.box[2])


def _across_groups(r: Request) -> Iterator[Plan]:
    p, block = r.problem, math.prod(_tap_block(r, 2))
    # A group's members each read the input, which only a copy keeps in L1.
    crowded = _pixel_sets(r) <= (2 if p.taps * p.ic > LIGHT_TAPS else p.stride[2] == 1) and p.src.dtype == r.sums
    copies, total = p.ic > 2 or crowded, p.dst.channels
    readers = [Reader(r, q, r.sums) if copies else reading.channels_last(r, q, r.sums) for q in (p, dy_problem(p))]
    in_place = p.src.channels_last and p.dst.channels_last and not copies
    half = min(max(total // 2 + r.lanes, STAGED_PANEL), WIDEST_PANEL)
    for most in (WIDEST_PANEL, half) if in_place else (STAGED_PANEL, r.lanes * (1 + copies)):
        panel = even_part(total, most, r.lanes)
        if in_place and _pixel_sets(r) <= 8:  # the sums of the taps should not lie in those sets too
            panel = odd_lines(panel, 64 // r.sums.itemsize)
        sums, channels = Sums(r.sums, 1, p.ic, total, p.taps, panel, depthwise=True), min(panel, total)
        staged_pixels = r.machine.l2_bytes // 4 // (channels * (1 + math.prod(p.stride)) * r.sums.itemsize)
        pixels = min(4096 if in_place else staged_pixels, ceil_div(p.pixels * sums.whole.panels, 16) + 128)
        box = r.fit(max(min(pixels, LONGEST_WALK) if p.extent[3] > LONGEST_WALK else pixels, 1))
        if r.boxes(box) in (3, 5, 7) and sums.whole.panels == 1:  # one thread would wait for the last
            box = r.fit(ceil_div(p.pixels, r.boxes(box) - 1))
        if in_place:
            box = (*box[:3], even_part(box[3], _longest_walk(r)))
        if not _has_few_kernels(p, 2, box[3]):
            continue
        if readers[0].buffer_bytes(box, channels) > reading.LARGEST_WINDOW:  # a very wide dilation
            readers[0] = Reader(r, p, r.sums, padded=True)
        windows, core = partial(reading.windows, tuple(readers)), partial(_core, tuple(readers))
        plan = Plan("depthwise", r, sums, Part(1, p.ic, 1), box, 0, windows, core)
        call = _call_rows(r, plan) * box[3]
        product = 0.5 if p.ic == r.lanes else 0.6  # a vector that is one group is broadcast, with no shuffle
        per_pixel = ceil_div(channels, r.lanes) * (max(product * block, 4) + 2 * block / call) + CALL / call
        cycles = math.prod(box) * p.ic * p.taps / block * per_pixel + sum(
            side.cycles(box, channels) for side in readers
        )
        plan.cycles = cycles * p.pixels / math.prod(box) * sums.whole.panels
        yield plan


def _along_rows(r: Request) -> Iterator[Plan]:
    p, (images, depth, height, width), (bands, together) = r.problem, r.problem.extent, _tap_block(r, 1)
    step, (_, kernel_height, kernel_width) = p.stride[2], p.phases[0].kernel
    flat = depth == p.src.size[0] == p.phases[0].kernel[0] == 1 and (step == 1 or (step, p.dilation[2]) == (2, 1))
    planar = all(image.planar and not image.blocked for image in (p.src, p.dst))
    if not (flat and planar) or max(p.overhang(p.phases[0], 2)) + step - 1 > p.src.size[2]:
        return
    # A walk down a large plane must leave its rows in L2 for the next.
    pitch = max(p.stride[1] * p.src.strides[1] * p.src.dtype.itemsize, 1)
    height = even_part(height, min(max(r.machine.l2_bytes // 4 // pitch, 16), LONGEST_WALK))
    sums, channels = Sums(r.sums, 1, 1, p.groups, p.taps, PLANES, depthwise=True), min(PLANES, p.groups)
    column_bytes = channels * p.taps * step * r.sums.itemsize
    widest = min(max(r.machine.l2_bytes // 2 // column_bytes, 16 * r.lanes), WIDEST_ROW)
    width = even_part(width, widest, r.lanes if width > widest else 1)
    box = (
        even_part(images, max(min(4 * LONGEST_WALK // height, images * sums.whole.panels // 16), 1)),
        1,
        height,
        width,
    )
    readers, block = [Reader(r, q) for q in (p, dy_problem(p))], bands * together
    strip = height * max(0.6 * block, 1.5 * bands * p.stride[1] + 1) + 3 * block + 20
    calls = box[0] * kernel_height * ceil_div(kernel_width, step) / block
    cycles = channels * (calls * (ceil_div(step * width, r.lanes) * strip + CALL) + (p.taps + 1) * width)
    cycles *= 4 * step if r.machine.needs_l1 and l1_sets(pitch) == 1 else 1
    cycles += sum(side.cycles(box, channels) for side in readers)
    if _has_few_kernels(p, 1, height) and column_bytes * width <= reading.LARGEST_WINDOW:
        cycles *= r.boxes(box) * p.groups / channels
        yield Plan("depthwise", r, sums, Part(1, 1, 1), box, cycles, partial(reading.windows, readers), _planar_core)


def facing_taps(p: Problem) -> Problem:
    """With channels in the lanes, only taps along x share their loads. So a kernel of one column swaps y and x."""
    _, height, width = p.phases[0].kernel
    in_lanes = p.ic == p.oc == 1 and p.groups >= MANY_CHANNELS and p.src.channels_last and p.dst.channels_last
    pays = width == 1 and height >= (3 if p.src.row_sets > 2 else 7)
    return permuted(p, 0, 2, 1) if in_lanes and pays else p


def candidates(r: Request) -> Iterator[Plan]:
    p = r.problem
    if p.ic == p.oc == 1:
        yield from (*_across_groups(r), *_along_rows(r))
    elif p.ic == p.oc in (2, 4, 8) and p.groups > 1 and r.sums != F64:
        yield from _across_groups(r)


def _tables(
    plan: Plan,
    walk: int,
    sum_strides: tuple[int, int],
    ragged: bool,
    prefetch: tuple[int, int, int],
    run_bytes: int = 0,
) -> tuple[list[list[CorrelateTap]], tuple[int, int], list[int], list[Kernel]]:
    """The arguments of a CorrelatingCore whose kernels walk along y (1) or x (2)."""
    p, length, (bands, together) = plan.request.problem, plan.box[1 + walk], _tap_block(plan.request, walk)
    taps = reading.taps(p, plan.x, (True, True, True))
    x, dy = ([step * window.image.dtype.itemsize for step in window.steps] for window in (plan.x, plan.dy))
    across, step = taps[3 - walk], _band_taps(p, walk)
    band = across[step].offset - across[0].offset if len(across) > step else 0
    types = plan.x.image.dtype, plan.dy.image.dtype, plan.sums.dtype
    spec = CorrelateSpec(
        *types, 0, 0, (), x[2], band, x[1 + walk], dy[2], dy[1 + walk], *sum_strides, ragged, *prefetch, p.ic, step
    )
    spec = spec._replace(lines=_lines(plan.request, walk), run_bytes=run_bytes)
    stretches, table = _stretches(p, walk, length), []
    for first in stretches:
        pixels = min(length, p.dst.size[walk] - first)
        within = [CorrelateTap(at, *(min(max(e - first, 0), pixels) for e in edges)) for at, *edges in taps[walk]]
        for tap in range(0, len(within), together):
            some = spec._replace(pixels=pixels, taps=tuple(within[tap : tap + together]))
            table += [kernels.make(some._replace(bands=count)) for count in range(bands + 1)]
    return taps, (bands, together), stretches, table


def _run_bytes(plan: Plan, readers: Sequence[Reader]) -> int:
    """Staging would wait for its input, so the kernels fetch the next box's meanwhile."""
    r, p, (bands, together) = plan.request, plan.request.problem, _tap_block(plan.request, 2)
    depth, height, width = p.phases[0].kernel
    passes = p.ic * depth * ceil_div(height, bands) * ceil_div(width, together)
    vectors = math.prod(plan.box) * ceil_div(min(plan.sums.panel, plan.sums.oc), r.lanes)
    waits = r.is_large and (plan.x.staged or plan.dy.staged)
    return run_bytes(1.15 * reading.ahead(readers, plan) * waits, vectors * passes)


def _core(readers: Sequence[Reader], plan: Plan) -> DepthwiseCore:
    r, p, row = plan.request, plan.request.problem, plan.sums.ic * plan.sums.panel * plan.sums.dtype.itemsize
    far = r.may_be_far if p.stride[2] == 1 else r.is_large
    streams = far and not plan.x.staged and not plan.dy.staged and plan.sums.whole.panels == p.ic == 1
    runs = min(p.stride[1], 2) if plan.box[3] < p.extent[3] else 1  # whole rows follow each other
    prefetch = min(p.stride[1] * p.stride[2], 4) // runs * streams, streams, runs
    pace = _run_bytes(plan, readers)
    tables = _tables(plan, 2, (p.phases[0].kernel[2] * row, row), plan.sums.oc % r.lanes != 0, prefetch, pace)
    return DepthwiseCore(plan, *tables, _call_rows(r, plan), pace > 0)


def _planar_core(plan: Plan) -> PlanarCore:
    r, p, sums, size = plan.request, plan.request.problem, plan.sums, plan.sums.dtype.itemsize
    step = p.stride[2]
    row = round_up(step * plan.box[3], r.lanes) * size
    streams = plan.box[3] == p.extent[3] and (p.groups > 1 or plan.box[2] == p.extent[2])
    tables = _tables(
        plan, 1, (step * row, p.phases[0].kernel[2] * row), True, (min(p.stride[1], 4) * streams, streams, 1)
    )
    add = BrgemmSpec(
        r.float_dot,
        m=0,
        n=1,
        k=0,
        tile_rows=8,
        tile_columns=r.lanes,
        a_row_stride=(p.taps + 1) * row,
        a_k_stride=step * size,
        b_k_stride=0,
        b_tile_stride=0,
        epilogue=sums.adding(1),
    )
    add = add._replace(fold=r.lanes // 2 if step == 1 else 1)
    return PlanarCore(plan, *tables, kernels.make(add), row)
