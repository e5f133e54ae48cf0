"""Depthwise convolution, and groups of a few channels, as loops around brdgmm.

The kernel slides along an axis and keeps what it loads in registers. Either vectors run across channels and it slides
along x, on a few rows at once, or they run along the row (of one plane, or of pixels with their few channels) and it
slides along y. A long row of taps is folded: those a vector apart share their loads, as the taps of a column do.
"""

import math
from collections.abc import Iterator
from enum import Enum

from .._core import staging
from .._core.dnnlx_jit import PAGE
from .._core.dtypes import BF16, F16, F32, F64, S8, S32, DType
from .._core.kernels import Dot
from .._core.layout import Box
from .._core.products import choose_dot
from .._core.sizes import ceil_div, even_part, round_up
from .._core.staging import Tile, Window
from . import results
from .costs import CALL, with_moves
from .depthwise_specs import MOST_UNROLLED, Detail, core, staged_dtype, tallest
from .depthwise_tiles import LIGHT_TAPS, MOST_WOVEN, is_wide_enough, row_strips, with_tile
from .request import Plan, Request

MOST_TAPS = 4096  # in one accumulator
GATHERED_ROW = 12  # cycles for the masks at its end
NEAR_PAGES = 56  # that a tile can read in turn before it slows down
CHANNEL_RUN = 128  # channels that are read together, at least, for the CPU to fetch ahead
LONG_ROW = 384  # bytes
LONGEST_RUN, NARROW_RUN, NARROW_ROWS = 1024, 96, 16  # with AVX2; the last in a box of narrow runs


def _has_byte_products(r: Request) -> bool:
    plain = r.w_dtype == S8 and r.has_plain_zero_points
    return r.machine.has("avx512_vnni") and r.sums == S32 and plain


def _has_byte_taps(r: Request) -> bool:
    """Whether the kernel can sum four taps with one instruction, given a source of bytes."""
    slides = all(1 < phase.kernel[2] <= MOST_UNROLLED for phase in r.problem.phases if phase.taps)
    return _has_byte_products(r) and r.problem.ic == 1 and slides


def _group_dot(r: Request) -> Dot | None:
    """The product that sums several channels of a small group at once, if there is one."""
    p = r.problem
    wide = p.ic < Dot.U8S8.group or not _has_byte_products(r)
    dot = choose_dot(r.machine, p.src.dtype, r.w_dtype, r.sums, p.ic, "strict", wide)
    return dot if dot.group > 1 and p.ic in (2, 4, 8, 16) and p.ic <= r.lanes and r.machine.has("avx2") else None


def _vector_cycles(r: Request, detail: Detail, rows: int, read: DType = F32) -> float:
    """For one vector of each phase's output, if the kernel may slide over `rows` outputs and finds the type `read`."""
    p, axis, cycles = r.problem, detail.axis, 0.0
    rows = min(rows, tallest(r) // detail.strips or 1)
    sums = rows * detail.strips
    sharing = sums if detail.period == 1 else rows  # a vector of weights
    term, store = 6 if detail.masks else 2, 1 + 1.5 * (axis == 1) + 2 * (detail.period > 1)  # rows are not aligned
    unaligned = 1.5 if r.machine.vector_bytes == 32 else 2  # lines that a load touches
    shuffles = p.ic > 1 and not (p.ic == r.lanes and read == F32)  # or else it broadcasts
    for phase in p.phases:
        taps = phase.kernel[axis] if phase.kernel[axis] <= MOST_UNROLLED else 1
        loads = (
            min(taps, p.stride[axis] + (taps - 1) * p.dilation[axis] / rows) * (unaligned if axis == 1 else 1)
            + taps / sharing
        )
        sliding = (
            max(taps, loads, 8 * taps / sums / 2) / 2
            + term / sums
            + shuffles * (0.15 if p.ic <= 4 or detail.dot or not r.machine.needs_l1 else 0.5) * loads
        )
        if detail.dot:  # without VNNI, each product needs an addition
            sliding *= (1 if r.machine.vnni else 1.35) / detail.dot.group
        sliding = 0.5 * (taps // 4 + 1) + 0.2 * p.stride[axis] if detail.byte_taps else sliding
        cycles += len(phase.taps) / (taps or 1) * p.ic * sliding + store + 12 / sums
    return cycles


def _masking(r: Request) -> float:
    """How many times as long a kernel takes if most of its loads need masks."""
    return 1.35 if r.machine.vector_bytes == 32 else 1


def _crowding(r: Request, window: Window) -> float:
    """How many times as long a large kernel takes if the pixels under a tile overflow their sets of L1, or its TLB."""
    p, image = r.problem, window.image
    _, height, width = p.phases[0].kernel
    lines = min(height, image.size[1]) * min(tallest(r) * p.stride[2] + width - 1, image.size[2])
    pixel = image.strides[2] * image.dtype.itemsize
    room = min(r.machine.lines_held(pixel), NEAR_PAGES * max(PAGE / (pixel or 1), 1))
    return min(max(1.2 * lines / room, 1), 1.8) if r.machine.needs_l1 and height * width > LIGHT_TAPS else 1


def _can_skip_padding(r: Request, box: Box, axis: int) -> bool:
    """On the sliding axis, where only the first box and the last two have kernels that can."""
    p, length = r.problem, box[1 + axis]
    overhang = max(max(p.overhang(phase, axis)) for phase in p.phases)
    slides = all(phase.kernel[axis] <= MOST_UNROLLED for phase in p.phases)
    near = length == p.extent[1 + axis] or overhang <= length * p.stride[axis]
    return not p.pads() or (p.padding_mode == "zeros" and slides and near)


class Copy(Enum):
    """Of the source."""

    IF_NEEDED, ALWAYS, PADDED = range(3)


def _part_of_pixels(r: Request, detail: Detail) -> tuple[int, int]:
    """The channels of a task that works in place, and the rows that it should have at least."""
    p, total = r.problem, r.problem.dst.channels
    if not r.machine.needs_l1 or p.ic > 1:  # a task's weights, and what neighbouring tiles share, should stay in L1
        fitting = r.machine.l1_bytes // 16 // p.taps * (2 if detail.byte_taps else 1)
        return even_part(total, max(fitting, CHANNEL_RUN * 3 // 2), CHANNEL_RUN // 2), 1
    # Whole pixels are read fastest, unless L2 loses the rows before the next ones need them again.
    reach, unit = p.in_place().reach[1], math.lcm(detail.strips, 2) * r.lanes
    in_use = min(reach + detail.lines - 1, p.src.size[1]) * p.src.strides[1] * p.src.dtype.itemsize
    light = max(len(phase.taps) for phase in p.phases) <= LIGHT_TAPS
    if total <= CHANNEL_RUN or (light and (in_use <= 0.75 * r.machine.l2_bytes or reach < 2 * p.stride[1])):
        return even_part(total, LONGEST_RUN, unit), 1
    return even_part(total, NARROW_RUN, unit), NARROW_ROWS


def _across_channels(r: Request, base: Window, copy: Copy) -> Plan | None:
    p, total, padded = r.problem, r.problem.dst.channels, copy == Copy.PADDED
    dot, blocks_hold_groups = _group_dot(r), p.src.blocked and p.src.block % p.ic == 0
    readable = (p.src.channels_last or blocks_hold_groups) and (not dot or p.src.dtype == dot.a_dtype)
    as_it_lies = readable and copy == Copy.IF_NEEDED
    byte_taps = _has_byte_taps(r) and (as_it_lies or r.src_zero_point is None)
    dtype = dot.a_dtype if dot else p.src.dtype if byte_taps else staged_dtype(r)
    widest, compensated = (4 if dot or byte_taps else 2) * r.lanes, r.compensates(dot)
    if compensated and p.pads() and not padded:
        return None
    whole_pixels = as_it_lies and p.src.channels_last and p.dst.channels_last
    detail = with_tile(r, Detail(2, byte_taps=byte_taps, dot=dot), whole_pixels)
    rows = 1
    if whole_pixels:
        channels, rows = _part_of_pixels(r, detail)
    else:
        channels = max(p.src.block, p.ic) if p.src.blocked else even_part(total, widest, r.lanes)
    channels = min(channels, total)
    per_vector = _vector_cycles(r, detail._replace(strips=1), p.extent[3], p.src.dtype if as_it_lies else dtype)
    parts = ceil_div(total, channels)
    per_vector *= p.useful_share(0, 1, 2) if p.taps > LIGHT_TAPS and not padded else 1
    pixels = r.task_pixels(ceil_div(total, r.lanes) * per_vector) * (total // channels)
    if not whole_pixels:
        pixels = min(max(pixels, 1024), r.machine.l2_bytes // 32 // (channels * math.prod(p.stride + p.interleave)))
    elif len(p.phases) > 1 and p.extent[3] * channels >= 128 * r.lanes:  # phases fill a row while it is in L1
        pixels = min(pixels, p.extent[3])
    box = r.fit(max(pixels, min(p.extent[3], 64) * max(detail.lines, rows)), (1, 1, detail.lines, 1))
    if not padded and not _can_skip_padding(r, box, 2):
        return None
    window = (
        base if as_it_lies else staging.staged(base, box, dtype, channels, padded=padded, strips=len(p.phases) == 1)
    )
    tile = results.tile(r, box, channels)
    row = box[3] * ceil_div(total, r.lanes) / parts * per_vector + CALL * len(p.phases)
    row *= _masking(r) if total < r.lanes else _crowding(r, window)
    cycles = parts * r.boxes(box) * math.prod(box[:3]) * row
    plan = with_moves(r, Plan("depthwise", cycles, box, window, tile, p.oc, channels // p.oc, core, detail), parts)
    run = math.gcd(channels, r.lanes * (4 if byte_taps else detail.strips))
    if run * p.dst.dtype.itemsize == r.machine.vector_bytes:  # the next tile may complete the line
        run = math.gcd(channels, 2 * run)
    streams = results.streams(r, tile, run) and results.is_close(r, tile, channels)
    streams &= not whole_pixels or is_wide_enough(r, detail.strips)
    return plan._replace(compensated=compensated, flushes=dot == Dot.BF16, streams=streams)


def _reads_rows(r: Request, flat: bool) -> bool:
    """Whether the kernel gains from reading the source's rows as they lie; most narrow types are best widened once.

    Rows that share one set of L1 are best copied too, if many are read again for each tap along x.
    """
    src = r.problem.src
    widens = src.dtype == BF16 and r.sums == F32 and r.machine.has("avx512") and not flat
    dense = src.channels_last and src.strides[2] == src.channels if flat else src.planar and not src.blocked
    _, height, width = r.problem.phases[0].kernel
    crowded = r.machine.needs_l1 and src.row_sets == 1 and min(height, src.size[1]) >= 4 and width > 1
    readable = dense and (src.dtype == r.sums or widens)
    return readable and not crowded and r.problem.stride[2] <= 2 and r.problem.padding_mode == "zeros"


def _weaves_rows(r: Request) -> bool:
    """Whether one kernel can make both phases along x of a planar result, and store them in place."""
    p = r.problem
    planar = p.dst.planar and not p.dst.blocked and p.src.planar and not r.outgrows_lanes
    alike = p.interleave[2] == 2 <= p.dst.size[2] and p.dilation[2] == 1 and not (p.has_gaps or p.pads(0) or r.box)
    return planar and alike and all(phase.taps for phase in p.phases) and p.in_place().reach[2] <= MOST_WOVEN


def _along_rows(r: Request, base: Window, flat: bool) -> Plan:
    p = r.problem
    channels = p.dst.channels if flat or (p.src.c_stride == 1 and p.dst.channels <= r.lanes) else 1
    row_channels = channels if flat else 1
    pixels, tall = r.machine.l1_bytes * 4 // (4 * channels * math.prod(p.stride)), min(tallest(r), p.extent[2])
    shared_out = r.task_pixels(p.dst.channels * p.taps / r.lanes) * p.dst.channels // channels
    _, depth, height, width = r.fit(min(pixels, max(shared_out, 16384)), (1, 1, tall, r.lanes))
    box = (1, depth, height, width)  # the next plane in memory is another channel's, not another image's
    if not flat and channels == 1 and p.src.planar and p.dst.planar:  # small planes go several at a time
        channels = even_part(
            p.dst.channels, max(min(pixels // math.prod(box) // 2, p.dst.channels * r.boxes(box) // 16), 1)
        )
    masks = _reads_rows(r, flat) and _can_skip_padding(r, box, 1)
    window = (
        base
        if masks
        else staging.staged(
            base, box, staged_dtype(r), channels, planar=not flat, padded=True, strips=len(p.phases) == 1
        )
    )
    woven = _weaves_rows(r)
    tile = Tile(p.dst, False, p.interleave) if woven else results.tile(r, box, channels, planar=not flat)
    period, step = math.lcm(channels, r.lanes) if flat else 1, p.stride[2] if masks else 1
    detail = Detail(1, period, strips=ceil_div(row_strips(r, height, window, tile, period), step), masks=masks)
    vectors = ceil_div((box[3] * row_channels - 1) * step + 1, r.lanes)
    calls = p.dst.channels // row_channels * r.boxes(box) * box[0] * box[1]
    cycles = calls * (
        box[2] * vectors * _vector_cycles(r, detail._replace(strips=min(detail.strips * step, vectors)), box[2])
        + CALL * len(p.phases)
    )
    cycles *= _masking(r) if masks and vectors <= 4 else 1
    if woven:
        detail = detail._replace(phases=2, strips=round_up(detail.strips, 2))
        cycles += calls * box[2] * vectors * len(p.phases) / 2
    if window.x_phases > 1:
        cycles += calls * window.image.size[1] * window.x_phases * GATHERED_ROW
    plan = Plan("depthwise_rows", cycles, box, window, tile, 1, channels, core, detail, repeats_channels=box[3] * flat)
    return with_moves(r, plan, p.dst.channels / channels)


def _folded(r: Request, base: Window) -> Plan:
    p, width = r.problem, r.problem.phases[0].kernel[2]
    fold = ceil_div(width, MOST_UNROLLED * r.lanes) * r.lanes
    channels = p.dst.channels if p.src.c_stride == 1 and p.dst.channels <= r.lanes else 1
    shared_out = r.task_pixels(p.dst.channels * p.taps / r.lanes) * p.dst.channels // channels
    _, *size = r.fit(min(max(shared_out, 8 * width), r.machine.l2_bytes // 64 // channels), (1, 1, 1, r.lanes))
    box = (1, size[0], size[1], size[2])
    window = staging.staged(base, box, staged_dtype(r), channels, planar=True, padded=True)
    # The kernel writes whole vectors.
    tile = results.tile(r, box, channels, planar=True, apart=p.extent[3] % r.lanes != 0)
    taps, rows = width / fold, min(ceil_div(box[3], r.lanes), tallest(r))
    term = max(taps / 2, 4 * taps / rows, 1.1 * (1 + (taps - 1) * fold / r.lanes / rows)) + 4 / rows
    term *= 4 if r.machine.isa == "portable" else 1  # that kernel gains from long rows, and these are one vector
    row = ceil_div(box[3], r.lanes) * (p.taps / taps * term + 2) + CALL
    cycles = p.dst.channels * r.boxes(box) * box[1] * box[2] * row
    plan = Plan("depthwise_rows", cycles, box, window, tile, 1, channels, core, Detail(2, 1, fold=fold))
    return with_moves(r, plan, p.dst.channels / channels)


def _looks_ahead(r: Request, plan: Plan) -> bool:
    """Short rows and whole pixels are read almost in order, which a fixed distance serves better.

    Estimates leave the gain out, since staging, which fetches nothing, takes most of the time.
    """
    window = plan.window
    if window.staged or plan.tile.staged:
        return True
    return plan.detail.axis == 1 and window.image.strides[1] * window.image.dtype.itemsize >= LONG_ROW


def candidates(r: Request) -> Iterator[Plan]:
    weight_bytes = r.problem.dst.channels * r.problem.ic * r.problem.taps * r.sums.itemsize
    for plan in _plans(r):
        yield plan._replace(packing=r.packing(weight_bytes, plan.box), looks_ahead=_looks_ahead(r, plan))


def _plans(r: Request) -> Iterator[Plan]:
    p = r.problem
    small_groups = p.groups > 1 and ((p.ic in (2, 4, 8) and r.sums != F64) or _group_dot(r))
    if p.ic != p.oc or not (p.ic == 1 or small_groups) or not 0 < p.taps <= MOST_TAPS or r.skip_padding:
        return
    if r.box and r.box[0] > 1:  # some plans take one image at a time
        return
    base = p.in_place()
    widens_groups = p.ic == r.lanes and p.src.dtype in (BF16, F16)
    # A copy of a few channels stays in L1, and its groups can be broadcast.
    copies = r.machine.needs_l1 and p.src.channels_last and (p.taps > LIGHT_TAPS or widens_groups)
    ways = [Copy.IF_NEEDED, *[Copy.ALWAYS] * copies, *[Copy.PADDED] * p.pads()]
    yield from filter(None, (_across_channels(r, base, way) for way in ways))
    if p.ic > 1:
        return
    yield _along_rows(r, base, False)
    plain_rows = len(p.phases) == p.stride[2] == p.dilation[2] == p.interleave[2] == 1
    if plain_rows and p.phases[0].kernel[2] > r.lanes and r.fits(3, r.lanes):
        yield _folded(r, base)
    dense = p.stride[2] == p.interleave[2] == 1 and p.dst.strides[2] == p.dst.channels and p.dst.channels_last
    in_place = dense and p.dst.dtype.itemsize <= r.sums.itemsize and not results.redoes_apart(r)
    if in_place and 1 < p.dst.channels < 2 * r.lanes and r.weight_zero_point is None:
        yield _along_rows(r, base, True)
