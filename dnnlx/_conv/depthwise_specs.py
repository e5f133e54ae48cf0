"""The weights and kernels of a depthwise plan."""

import math
from itertools import product
from typing import Any, NamedTuple

from .._core import kernels
from .._core.cpu import l1_sets
from .._core.dtypes import F32, S8, S16, S32, DType
from .._core.kernels import BrdgmmLines, BrdgmmSpec, Dot, Spread
from .._core.layout import Triple
from .._core.packing import Packer
from .._core.panels import Panels
from .._core.sizes import ceil_div, odd_lines, part_sizes, round_up
from . import lookahead, results
from .arrangements import RepeatChannels, SwapWithinGroups, TapsInWords
from .cores import DepthwiseCore
from .problem import Phase, Problem
from .request import Plan, Request

NO_ROWS = -1  # as BrdgmmSpec.a_rows, where 0 means all
LEAST_AHEAD, MOST_AHEAD = 8192, 1 << 28  # bytes from a load to its prefetch; displacements have 32 bits
MOST_UNROLLED = 32  # taps along the sliding axis


class Detail(NamedTuple):
    axis: int  # along which the kernel slides: 1 (y) or 2 (x)
    period: int = 0  # of the weights along a vector, as in BrdgmmSpec
    lines: int = 1  # of the image in a tile that slides along x
    strips: int = 1  # vectors side by side in a tile
    masks: bool = False  # reads rows in place, and zeros beyond their ends
    byte_taps: bool = False  # sums four taps with one instruction
    dot: Dot | None = None  # sums several channels of a small group with one instruction
    phases: int = 1  # along x, that one kernel makes together
    fold: int = 0  # if not 0, the kernel slides along a row by whole vectors, and a term's taps are so far apart


def staged_dtype(r: Request) -> DType:
    """Without VNNI, a product of floats takes half the instructions, and serves integers whose sums stay exact."""
    if r.sums != S32:
        return r.sums
    exact = r.has_plain_zero_points and r.problem.taps * r.problem.ic * 255 * (128 if r.w_dtype == S8 else 255) <= 2**24
    return F32 if exact and r.machine.has("avx2") and not r.machine.vnni else S16


def tallest(r: Request) -> int:
    """About how many vectors of sums a tile holds."""
    return 16 if r.machine.registers > 16 else 10


def _panels(r: Request, plan: Plan, phase: Phase) -> Panels:
    """One panel of [tap][member of a group][channel]."""
    p, period = r.problem, plan.detail.period
    columns = period if period > 1 else p.dst.channels
    width = round_up(columns, r.lanes)
    if plan.per_task * p.oc <= 4 * r.lanes < width and l1_sets(width * r.sums.itemsize) <= 16:  # a line of each tap
        width = odd_lines(width, 64 // r.sums.itemsize)
    if plan.detail.byte_taps and phase.taps:
        words: Any = TapsInWords(phase.taps, phase.kernel[2])
        count = len(phase.taps) // words.width * words.words
        return Panels(S32, S32, 1, columns, 1, count, count, width, 1, 0, count, tuple(range(count)), arrange=words)
    form: dict[str, Any] = {"matrices": 1, "column_stride": p.ic * p.stored_taps, "k_stride": p.stored_taps}
    if period > 1:
        form["arrange"] = RepeatChannels(period // p.dst.channels)
    elif p.transposed and p.ic > 1:
        form["arrange"] = SwapWithinGroups(p.ic)
    if dot := plan.detail.dot:
        surveyed = plan.compensated or r.multiplies_padding(plan.window)
        return r.panels(phase, dot.b_dtype, dot.group, width, columns=columns, survey=dot if surveyed else None, **form)
    if r.multiplies_padding(plan.window) or (plan.detail.masks and p.pads(2)):
        form["survey"] = r.float_dot
    return r.panels(phase, staged_dtype(r), 1, width, columns=columns, **form)


def _for_box(r: Request, plan: Plan, phase: Phase, spec: BrdgmmSpec, index: int) -> BrdgmmSpec:
    """The kernel of one box along the sliding axis, which skips the padding that the window does not hold."""
    axis = plan.detail.axis
    length, size = plan.box[1 + axis], r.problem.src.size[axis]
    spec = spec._replace(m=min(length, phase.size[axis] - index * length))
    if plan.detail.fold:
        return spec._replace(m=ceil_div(spec.m, r.lanes))
    origin = index * length * spec.stride - phase.before[axis]
    reach = (spec.m - 1) * spec.stride + (spec.taps - 1) * spec.dilation + 1
    if plan.window.padded or not phase.taps or 0 <= origin <= size - reach:
        return spec
    present = min(size - origin, reach) - max(-origin, 0)
    return spec._replace(padding=max(-origin, 0), a_rows=present if present > 0 else NO_ROWS)


def _prefetching(r: Request, plan: Plan, spec: BrdgmmSpec, terms: int) -> BrdgmmSpec:
    """A tile's cache lines lie too far apart for the CPU to see them coming.

    What the task does not list, the kernel fetches at a fixed distance from its own loads and stores.
    """
    p, window, tile, lines = r.problem, plan.window, plan.tile, spec.lines
    along_x = plan.detail.axis == 2 and p.extent[2] == 1  # there is no row below
    src_row, dst_row = (side.steps[2 + along_x] * side.image.dtype.itemsize for side in (window, tile))
    rows = max(tallest(r) * (1 + along_x), LEAST_AHEAD // (src_row or 1))
    rows = lines.outputs if plan.detail.axis == 2 and not along_x else rows
    shared = max((lines.taps - 1) * lines.dilation + 1 - lines.stride, 0) * lines.a_step  # with the tile before
    shared += (spec.taps - 1) * spec.dilation * spec.a_row_stride * along_x
    tall = plan.detail.masks and spec.strips == 1  # the CPU follows wide tiles
    result_listed, source_listed = lookahead.fetched(r, plan)
    far = r.may_be_far if plan.detail.axis == 2 and not along_x else r.is_large or tall
    reads = far and not (window.staged or source_listed) and rows * src_row + shared < MOST_AHEAD
    writes = (r.is_large if plan.detail.axis == 1 else r.machine.streams(p.dst.nbytes)) and not result_listed
    repeats = terms > 1 and lines.taps == 1 and (plan.detail.axis == 1 or p.stride[1] == 1)  # what others fetch
    channels = plan.per_task * p.oc
    vectors = math.prod(plan.box) * (ceil_div(channels, r.lanes) if plan.detail.axis == 2 else channels / r.lanes)
    return spec._replace(
        a_ahead=(rows * src_row + shared) * reads,
        dst_ahead=rows * dst_row * (writes and not tile.staged and rows * dst_row < MOST_AHEAD),
        fetches_in_terms=reads and not repeats,
        run_bytes=lookahead.run_bytes(result_listed + source_listed, vectors * terms * len(p.phases)),
    )


def _sliding(r: Request, plan: Plan, phase: Phase, panels: Panels) -> BrdgmmSpec:
    """The kernel for any box, with the taps that each term of its batch covers."""
    p, window, tile, detail, axis = r.problem, plan.window, plan.tile, plan.detail, plan.detail.axis
    size, row_bytes = (
        window.image.dtype.itemsize,
        panels.points * panels.point_bytes // (math.prod(phase.kernel[:2]) or 1),
    )
    channel = Spread.PER_CALL if detail.period == 1 else Spread.PER_COLUMN
    row_stride = r.lanes if detail.fold else tile.steps[1 + axis] // (detail.phases if axis == 2 else 1)
    store = results.store(r, tile, row_stride, channel, plan.compensated)
    spec = BrdgmmSpec(
        window.image.dtype,
        S32 if panels.group > 1 else panels.dtype,
        m=0,
        n=0,
        a_row_stride=window.image.strides[axis] * size,
        epilogue=store._replace(stream=plan.streams),
        taps=phase.kernel[axis] if 0 < phase.kernel[axis] <= MOST_UNROLLED else 1,
        stride=p.stride[axis],
        dilation=window.strip[axis] or p.dilation[axis],
        b_tap_stride=row_bytes if axis == 1 else panels.step_bytes,
        b_period=detail.period,
        group=p.ic,
        byte_taps=isinstance(panels.arrange, TapsInWords),
        word_groups=panels.group > 1,
        zero_points=r.src_zero_point is not None and not (window.staged or plan.compensated),
        column_step=p.stride[2] if detail.masks else 1,
        strips=detail.strips,
    )
    if fold := detail.fold:
        taps, short = ceil_div(phase.kernel[2], fold), -phase.kernel[2] % fold * math.prod(phase.kernel[:2])
        steps: dict[str, Any] = {"a_row_stride": r.lanes * size, "b_tap_stride": fold * panels.step_bytes}
        return spec._replace(taps=taps, short_terms=short, dilation=fold // r.lanes, **steps)
    if detail.lines == 1:
        return spec
    taps, present = phase.kernel[1] if phase.taps else 1, p.src.size[1] * (p.pads(1) and not window.padded)
    along_y = detail.lines, taps, p.stride[1], window.strip[1] or p.dilation[1], present
    return spec._replace(lines=BrdgmmLines(*along_y, window.image.strides[1] * size, row_bytes, tile.steps[2]))


def _batch(plan: Plan, phase: Phase, panels: Panels, spec: BrdgmmSpec) -> tuple[list[Triple], list[tuple[int, int]]]:
    """Each term's first tap, and its offsets in the input and the weights."""
    (_, height, width), fold = phase.kernel, plan.detail.fold
    every = (1, spec.taps, 1) if plan.detail.axis == 1 else (1, spec.lines.taps, 1 if fold else spec.taps)
    terms = list(zip(*phase.batch(plan.window, every), strict=True))
    if fold:  # the short terms come last
        terms = sorted((term for term in terms if term[0][2] < fold), key=lambda term: term[0][2] >= width % fold)
    row = panels.points // (math.prod(phase.kernel[:2]) or 1)
    return [place for place, _ in terms], [
        (at, ((z * height + y) * row + x) * panels.point_bytes) for (z, y, x), at in terms
    ]


def _woven(p: Problem, first: Phase) -> tuple[Phase, int]:
    """The phases along x as one, whose rows of taps hold each one's in turn; and the bits of those that they lack."""
    phases = [phase for phase in p.phases if phase.offset[:2] == first.offset[:2]]
    before = max(phase.before[2] for phase in phases)
    width = max(phase.kernel[2] - phase.before[2] for phase in phases) + before
    own = [(phase, t - before + phase.before[2]) for phase in phases for t in range(width)]
    absent = sum(1 << bit for bit, (phase, t) in enumerate(own) if not 0 <= t < phase.kernel[2])
    rows = range(math.prod(first.kernel[:2]))
    taps = tuple(phase.taps[row * phase.kernel[2] + t % phase.kernel[2]] for row in rows for phase, t in own)
    return first._replace(kernel=(*first.kernel[:2], width), before=(*first.before[:2], before), taps=taps), absent


def core(r: Request, plan: Plan, phase: Phase) -> DepthwiseCore | None:
    """None for a phase that another's core makes."""
    p, detail, axis = r.problem, plan.detail, plan.detail.axis
    if phase.offset[2] % detail.phases:
        return None
    phase, absent = _woven(p, phase) if detail.phases > 1 else (phase, 0)
    panels = _panels(r, plan, phase)
    spec = _sliding(r, plan, phase, panels)
    places, pairs = _batch(plan, phase, panels, spec)
    spec = _prefetching(r, plan, spec, len(pairs))
    if detail.phases > 1 and axis == 1:  # each phase has terms of its own
        width = phase.kernel[2]
        even, odd = ([i for i, (*_, x) in enumerate(places) if not absent >> x + skip & 1] for skip in (0, width))
        pairs = [pairs[i] for i in even] + [(pairs[i][0], pairs[i][1] + width * panels.point_bytes) for i in odd]
        places, spec = [places[i] for i in even + odd], spec._replace(woven=True, odd_terms=len(odd))
    else:
        spec = spec._replace(phases=detail.phases, absent_taps=absent)
    row_channels, shifts = p.dst.channels if detail.period > 1 else 1, []
    if detail.masks and (p.pads(2) or spec.woven):  # the odd phase may end sooner
        spec = spec._replace(a_columns=p.src.size[2] * row_channels)
        shifts = [(x * p.dilation[2] - phase.before[2]) * row_channels for _, _, x in places]
    boxes = ceil_div(phase.size[axis], plan.box[1 + axis])
    part, total = (plan.per_task * p.oc, p.dst.channels) if axis == 2 else (plan.box[3], phase.size[2])
    part, total = (2 * part, p.dst.size[2]) if spec.woven else (part, total)
    indices = 0, min(1, boxes - 1), max(boxes - 2, 0), boxes - 1
    forms = list(product(part_sizes(phase.size[1], detail.lines), indices, part_sizes(total, part)))
    made = {}
    for lines, index, n in set(forms):
        s = _for_box(r, plan, phase, spec, index)
        s = s._replace(n=r.lanes if detail.fold else n * row_channels, lines=s.lines._replace(outputs=lines))
        made[lines, index, n] = kernels.make(s), s.padding * s.a_row_stride
    zeros = p.padding_mode == "zeros" and not plan.compensated and not detail.fold
    skips = (zeros and (axis == 2 or detail.masks), zeros and axis == 2 and detail.lines == 1, False)
    loops = DepthwiseCore(r, plan, phase, Packer(panels), pairs, places, skips=skips)
    pixel_columns = row_channels * spec.column_step
    return loops.finish([made[form] for form in forms], axis, spec, boxes, plan.per_task * p.oc, shifts, pixel_columns)
