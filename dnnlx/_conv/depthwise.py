"""Depthwise convolution, and groups of a few channels, as loops around brdgmm.

The kernel slides along one axis and keeps what it loads in registers. Either vectors run across channels and it slides
along x, or they run along the row (of one plane, or of pixels with their few channels) and it slides along y.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._core import kernels
from .._core.dtypes import BF16, F32, F64, S8, S16, S32, DType
from .._core.kernels import BrdgmmSpec, Dot, Spread, choose_dot
from .._core.packing import Packer
from .._core.panels import Panels, ceil_div, even_part, part_sizes, round_up
from . import results, staging
from .arrangements import RepeatChannels, SwapWithinGroups, TapsInWords
from .cores import DepthwiseCore
from .costs import CALL, moving_cycles
from .problem import Box, Phase
from .request import Plan, Request
from .staging import Window

NO_ROWS = -1  # as BrdgmmSpec.a_rows, where 0 means all
MOST_TAPS = 4096  # in one accumulator
LEAST_AHEAD = 8192  # bytes from a load to its prefetch
GATHERED_ROW = 12  # cycles for the masks at its end
MOST_UNROLLED = 32  # taps along the sliding axis


class Detail(NamedTuple):
    axis: int  # along which the kernel slides: 1 (y) or 2 (x)
    period: int = 0  # of the weights along a vector, as in BrdgmmSpec
    masks: bool = False  # reads rows in place, and zeros beyond their ends
    byte_taps: bool = False  # sums four taps with one instruction


def _has_byte_products(r: Request) -> bool:
    plain = r.w_dtype == S8 and r.weight_zero_point is None and r.src_zero_point != Spread.PER_COLUMN
    return r.machine.has("avx512_vnni") and r.sums == S32 and plain


def _has_byte_taps(r: Request) -> bool:
    """Whether the kernel can sum four taps with one instruction, given a source of bytes."""
    slides = all(1 < phase.kernel[2] <= MOST_UNROLLED for phase in r.problem.phases if phase.taps)
    return _has_byte_products(r) and r.problem.ic == 1 and slides


def _group_dot(r: Request) -> Dot | None:
    """The product that sums several channels of a small group at once, if there is one."""
    p = r.problem
    dot = choose_dot(r.machine, p.src.dtype, r.w_dtype, r.sums, p.ic, "strict")
    usable = dot == Dot.BF16 or _has_byte_products(r)
    return dot if usable and p.ic in (2, 4, 8, 16) and p.ic >= dot.group else None


def _staged_dtype(r: Request) -> DType:
    return S16 if r.sums == S32 else r.sums


def _tall(r: Request) -> int:
    """About how many outputs the kernel slides over at a time."""
    return 16 if r.machine.registers > 16 else 10


def _vector_cycles(r: Request, axis: int, rows: int, unaligned: bool, byte_taps: bool = False) -> float:
    """For one vector of each phase's output, if the kernel slides over `rows` outputs."""
    p, dot, cycles, rows = r.problem, _group_dot(r), 0.0, min(rows, _tall(r))
    for phase in p.phases:
        taps = phase.kernel[axis] if phase.kernel[axis] <= MOST_UNROLLED else 1
        loads = min(taps, p.stride[axis] + (taps - 1) * p.dilation[axis] / rows) * (2 if unaligned else 1) + taps / rows
        sliding = max(taps, loads, 8 * taps / rows / 2) / 2 + 2 / rows + (0.15 * loads if p.ic > 1 else 0)
        sliding = 0.5 * (taps // 4 + 1) + 0.2 * p.stride[axis] if byte_taps else sliding / (dot.group if dot else 1)
        cycles += len(phase.taps) / (taps or 1) * p.ic * sliding + 1 + 12 / rows
    return cycles


def _can_skip_padding(r: Request, box: Box, axis: int) -> bool:
    """On the sliding axis, where only the first box and the last two have kernels that can."""
    p, length = r.problem, box[1 + axis]
    overhang = max(max(p.overhang(phase, axis)) for phase in p.phases)
    slides = all(phase.kernel[axis] <= MOST_UNROLLED for phase in p.phases)
    near = length == p.extent[1 + axis] or overhang <= length * p.stride[axis]
    return not p.pads() or (p.padding_mode == "zeros" and slides and near)


def _across_channels(r: Request, base: Window, padded: bool) -> Plan | None:
    p, total = r.problem, r.problem.dst.channels
    dot, blocks_hold_groups = _group_dot(r), p.src.blocked and p.src.block % p.ic == 0
    as_it_lies = not padded and (p.src.channels_last or blocks_hold_groups) and (not dot or p.src.dtype == dot.a_dtype)
    wide = (p.src.block if p.src.blocked else total) >= 2 * r.lanes
    byte_taps = _has_byte_taps(r) and wide and (as_it_lies or r.src_zero_point is None)
    staged_dtype = dot.a_dtype if dot else p.src.dtype if byte_taps else _staged_dtype(r)
    widest, compensated = (4 if dot or byte_taps else 2) * r.lanes, dot == Dot.U8S8 and r.offsets_bytes
    if compensated and p.pads() and not padded:
        return None
    whole_pixels = as_it_lies and p.src.channels_last and p.dst.channels_last
    channels = total if whole_pixels else max(p.src.block, p.ic) if p.src.blocked else even_part(total, widest, r.lanes)
    channels = min(channels, total)
    per_vector, parts = _vector_cycles(r, 2, p.extent[3], False, byte_taps), ceil_div(total, channels)
    pixels = r.task_pixels(ceil_div(total, r.lanes) * per_vector) * (total // channels)
    if not whole_pixels:
        pixels = min(max(pixels, 1024), r.machine.l2_bytes // 32 // (channels * math.prod(p.stride + p.interleave)))
    elif len(p.phases) > 1 and p.extent[3] * channels >= 128 * r.lanes:  # phases fill a row while it is in L1
        pixels = min(pixels, p.extent[3])
    box = r.fit(max(pixels, min(p.extent[3], 64)))
    if not padded and not _can_skip_padding(r, box, 2):
        return None
    strips = len(p.phases) == 1
    window = base if as_it_lies else staging.staged(base, box, staged_dtype, channels, False, padded, strips)
    tile = results.tile(r, box, channels, False)
    row = box[3] * ceil_div(channels, r.lanes) * per_vector + CALL * len(p.phases)
    cycles = parts * r.boxes(box) * math.prod(box[:3]) * row + moving_cycles(r, box, window, tile, parts)
    per_task = channels // p.oc
    return Plan(
        "depthwise",
        cycles,
        box,
        window,
        tile,
        p.oc,
        per_task,
        _core,
        Detail(2, byte_taps=byte_taps),
        compensated=compensated,
        flushes=dot == Dot.BF16,
        streams=results.streams(r, tile),
    )


def _reads_rows(r: Request, flat: bool) -> bool:
    """Whether the kernel gains from reading the source's rows as they lie; most narrow types are best widened once."""
    src = r.problem.src
    widens = src.dtype == BF16 and r.sums == F32 and r.machine.has("avx512") and not flat
    dense = src.channels_last and src.strides[2] == src.channels if flat else src.planar and not src.blocked
    return dense and (src.dtype == r.sums or widens) and r.problem.stride[2] == 1 and r.problem.padding_mode == "zeros"


def _along_rows(r: Request, base: Window, flat: bool) -> Plan:
    p = r.problem
    channels = p.dst.channels if flat or (p.src.c_stride == 1 and p.dst.channels <= r.lanes) else 1
    row_channels = channels if flat else 1
    pixels, tall = r.machine.l1_bytes * 4 // (4 * channels * math.prod(p.stride)), min(_tall(r), p.extent[2])
    shared_out = r.task_pixels(p.dst.channels * p.taps / r.lanes) * p.dst.channels // channels
    _, depth, height, width = r.fit(min(pixels, max(shared_out, 16384)), (1, 1, tall, r.lanes))
    box = (1, depth, height, width)  # the next plane in memory is another channel's, not another image's
    if not flat and channels == 1 and p.src.planar and p.dst.planar:  # small planes go several at a time
        channels = even_part(
            p.dst.channels, max(min(pixels // math.prod(box) // 2, p.dst.channels * r.boxes(box) // 16), 1)
        )
    masks = _reads_rows(r, flat) and _can_skip_padding(r, box, 1)
    window = (
        base if masks else staging.staged(base, box, _staged_dtype(r), channels, not flat, True, len(p.phases) == 1)
    )
    tile = results.tile(r, box, channels, not flat)
    vectors = ceil_div(box[3] * row_channels, r.lanes)
    calls = p.dst.channels // row_channels * r.boxes(box) * box[0] * box[1]
    cycles = calls * (box[2] * vectors * _vector_cycles(r, 1, box[2], True) + CALL * len(p.phases))
    cycles += moving_cycles(r, box, window, tile, p.dst.channels / channels)
    if window.x_phases > 1:
        cycles += calls * window.image.size[1] * window.x_phases * GATHERED_ROW
    detail = Detail(1, math.lcm(channels, r.lanes) if flat else 1, masks)
    return Plan("depthwise_rows", cycles, box, window, tile, 1, channels, _core, detail, repeats_channels=box[3] * flat)


def candidates(r: Request) -> Iterator[Plan]:
    p = r.problem
    small_groups = p.groups > 1 and ((p.ic in (2, 4, 8) and r.sums != F64) or _group_dot(r))
    if p.ic != p.oc or not (p.ic == 1 or small_groups) or not 0 < p.taps <= MOST_TAPS or r.skip_padding or r.box:
        return
    base = staging.in_place(p)
    yield from filter(None, [_across_channels(r, base, False)])
    if p.pads():
        yield from filter(None, [_across_channels(r, base, True)])
    if p.ic > 1:
        return
    yield _along_rows(r, base, False)
    dense = p.stride[2] == p.interleave[2] == 1 and p.dst.strides[2] == p.dst.channels and p.dst.channels_last
    in_place = dense and p.dst.dtype.itemsize <= r.sums.itemsize
    if in_place and 1 < p.dst.channels < 2 * r.lanes and r.weight_zero_point is None:
        yield _along_rows(r, base, True)


def _panels(r: Request, plan: Plan, phase: Phase) -> Panels:
    """One panel of [tap][member of a group][channel]."""
    p, period = r.problem, plan.detail.period
    columns = period if period > 1 else p.dst.channels
    width = round_up(columns, r.lanes)
    if plan.detail.byte_taps and phase.taps:
        words: Any = TapsInWords(phase.taps, phase.kernel[2])
        count = len(phase.taps) // words.width * words.words
        return Panels(S32, S32, 1, columns, 1, count, count, width, 1, 0, count, tuple(range(count)), arrange=words)
    form: dict[str, Any] = {"matrices": 1, "column_stride": p.ic * p.stored_taps, "k_stride": p.stored_taps}
    if period > 1:
        form["arrange"] = RepeatChannels(period // p.dst.channels)
    elif p.transposed and p.ic > 1:
        form["arrange"] = SwapWithinGroups(p.ic)
    if dot := _group_dot(r):
        surveyed = plan.compensated or r.multiplies_padding(plan.window)
        return r.panels(phase, dot.b_dtype, dot.group, width, columns=columns, survey=dot if surveyed else None, **form)
    if r.multiplies_padding(plan.window) or (plan.detail.masks and p.pads(2)):
        form["survey"] = Dot.F64 if r.sums == F64 else Dot.F32
    narrow = plan.window.image.dtype == r.w_dtype == BF16 and r.machine.has("avx512") and not period
    dtype = BF16 if narrow else _staged_dtype(r)
    return r.panels(phase, dtype, 1, width, columns=columns, **form)


def _for_box(r: Request, plan: Plan, phase: Phase, spec: BrdgmmSpec, index: int) -> BrdgmmSpec:
    """The kernel of one box along the sliding axis, which skips the padding that the window does not hold."""
    axis = plan.detail.axis
    length, size = plan.box[1 + axis], r.problem.src.size[axis]
    spec = spec._replace(m=min(length, phase.size[axis] - index * length))
    origin = index * length * spec.stride - phase.before[axis]
    reach = (spec.m - 1) * spec.stride + (spec.taps - 1) * spec.dilation + 1
    if plan.window.padded or not phase.taps or 0 <= origin <= size - reach:
        return spec
    present = min(size - origin, reach) - max(-origin, 0)
    return spec._replace(padding=max(-origin, 0), a_rows=present if present > 0 else NO_ROWS)


def _prefetching(r: Request, plan: Plan, spec: BrdgmmSpec) -> BrdgmmSpec:
    """A tile's lines lie too far apart for the CPU to see them coming."""
    window, tile = plan.window, plan.tile
    src_row, dst_row = window.steps[2] * window.image.dtype.itemsize, tile.steps[2] * tile.image.dtype.itemsize
    rows = 1 if plan.detail.axis == 2 else max(_tall(r), LEAST_AHEAD // (src_row or 1))
    tall = plan.detail.masks and src_row % 2048 != 0  # rows that share cache sets get wide tiles, which the CPU follows
    reads = (r.is_large or tall) and not window.staged
    writes = r.is_large and not tile.staged and plan.detail.axis == 1
    return spec._replace(a_ahead=rows * src_row * reads, dst_ahead=rows * dst_row * writes)


def _core(r: Request, plan: Plan, phase: Phase) -> DepthwiseCore:
    p, window, tile, (axis, period, masks, _) = r.problem, plan.window, plan.tile, plan.detail
    panels, (_, height, width) = _panels(r, plan, phase), phase.kernel
    taps = phase.kernel[axis] if 0 < phase.kernel[axis] <= MOST_UNROLLED else 1
    places, inputs = staging.batch(window, phase, (1, taps, 1) if axis == 1 else (1, 1, taps))
    row = panels.arrange.words if isinstance(panels.arrange, TapsInWords) else width
    weights = [((z * height + y) * row + x) * panels.point_bytes for z, y, x in places]
    store = results.store(
        r, tile, tile.steps[1 + axis], Spread.PER_CALL if period == 1 else Spread.PER_COLUMN, plan.compensated
    )
    spec = BrdgmmSpec(
        window.image.dtype,
        S32 if panels.group > 1 else panels.dtype,
        m=0,
        n=0,
        a_row_stride=window.image.strides[axis] * window.image.dtype.itemsize,
        epilogue=store._replace(stream=plan.streams),
        taps=taps,
        stride=p.stride[axis],
        dilation=window.strip[axis] or p.dilation[axis],
        b_tap_stride=width * panels.point_bytes if axis == 1 else panels.step_bytes,
        b_period=period,
        group=p.ic,
        byte_taps=isinstance(panels.arrange, TapsInWords),
        word_groups=panels.group > 1,
        zero_points=r.src_zero_point is not None and not (window.staged or plan.compensated),
    )
    row_channels, shifts = p.dst.channels if period > 1 else 1, []
    if masks and p.pads(2):
        spec = spec._replace(a_columns=p.src.size[2] * row_channels)
        shifts = [(x * p.dilation[2] - phase.before[2]) * row_channels for _, _, x in places]
    spec = _prefetching(r, plan, spec)
    boxes = ceil_div(phase.size[axis], plan.box[1 + axis])
    by_box = [_for_box(r, plan, phase, spec, i) for i in (0, min(1, boxes - 1), max(boxes - 2, 0), boxes - 1)]
    part, total = (plan.per_task * p.oc, p.dst.channels) if axis == 2 else (plan.box[3], phase.size[2])
    columns = [n * row_channels for n in part_sizes(total, part)]
    made = [(kernels.make(s._replace(n=n)), s.padding * s.a_row_stride) for s in by_box for n in columns]
    zeros, pairs = p.padding_mode == "zeros" and not plan.compensated, list(zip(inputs, weights, strict=True))
    skips = (zeros and (axis == 2 or masks), zeros and axis == 2, False)
    core = DepthwiseCore(r, plan, phase, Packer(panels), pairs, places, skips=skips, scratch_bytes=0)
    return core.finish(made, axis, period == 1, boxes, plan.per_task * p.oc, shifts, row_channels)
