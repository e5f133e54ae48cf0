"""Direct convolution as loops around brgemm: the batch is the taps and k the input channels.

Vectors run across output channels: A is the input and B the weights.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from .._core import staging
from .._core.kernels import Dot
from .._core.layout import Box
from .._core.products import AMX_BLOCK, amx_paid_steps, choose_dot, uses_amx
from .._core.sizes import ceil_div, even_part, round_up
from .._core.staging import Tile, Window
from . import results
from .costs import gemm_cycles, in_parts, packing_cycles, with_moves
from .direct_specs import LONGEST_SUM, Detail, fold_steps, make_core, zips_rows
from .request import MOST_REPACKINGS, SHALLOW, Packing, Plan, Request

REPACKING_PIXELS = 400  # in a box that packs its own weights
FEWEST_STEPS = 8  # under which a sum only waits for its stores
FEWEST_PIXELS = 24  # in a box, however deep they are
GROUPED_PIXELS = 128  # in a box that takes all groups
TALL_KERNEL = 5  # rows
WIDEST_TILE = 5  # vectors, with 32 registers
WIDEST_MARGIN = 1.02  # by which that must win, since it measures a little worse than is estimated
TRIMMED_PADDING = 16  # outputs that it reaches
MOST_CLIPPED = 7  # taps along x, each of which then has code of its own


def _skips_rows(r: Request, dot: Dot, window: Window, box: Box) -> bool:
    """Even where padding is staged, a long row gains more from leaving it out than a call of its own costs."""
    p = r.problem
    products = box[3] * p.taps * p.ic * min(ceil_div(p.oc, r.lanes), 4) / len(p.phases)
    return r.may_skip_padding(dot) and (not window.padded or products > 120 * p.extent[2])


def fitting_box(r: Request, cycles_per_pixel: float, in_bytes: int, out_bytes: int, unit: Box = (1, 1, 1, 1)) -> Box:
    """Input and output of a box share the L2 cache with the weights, which should serve enough pixels to stream in."""
    p = r.problem
    fitting = r.machine.l2_bytes // 4 // (in_bytes * math.prod(p.stride) + out_bytes * math.prod(p.interleave))
    streaming = 96 if p.ic * p.oc * p.taps * 4 > r.machine.l2_bytes // 2 else 56
    repacks = r.fresh_weights and p.ic * p.oc * p.taps * r.w_dtype.itemsize > r.machine.l2_bytes
    # Small tiles cannot wait for input from beyond L2, but still less for the weights.
    most = max((2 if r.machine.needs_l1 else 4) * fitting, FEWEST_PIXELS)
    if repacks and p.pixels <= MOST_REPACKINGS * min(REPACKING_PIXELS, 4 * fitting):
        streaming, most = REPACKING_PIXELS, 4 * fitting
    return r.fit(max(min(r.task_pixels(cycles_per_pixel), fitting), min(streaming, most)), unit)


def _takes_all_groups(r: Request, dot: Dot) -> bool:
    """A light pointwise layer does best to read and write each pixel once, and in order."""
    p = r.problem
    in_place = p.src.channels_last and p.dst.channels_last and p.src.dtype == dot.a_dtype == r.sums
    light = p.taps == 1 and p.ic * p.dst.channels * r.sums.itemsize <= r.machine.l2_bytes // 4
    return p.groups > 1 and in_place and light and len(p.phases) == 1 and not (r.box or p.pads() or r.outgrows_lanes)


def groups_per_task(r: Request, panel: int) -> int:
    p = r.problem
    return 1 if r.box or p.oc > panel else even_part(p.groups, max(4 * r.lanes // min(p.ic or 1, p.oc), 1))


def _panel_cycles(r: Request, dot: Dot, rows: int, vectors: int, k: float, depth: int) -> float:
    """For `rows` pixels and all of a group's channels, over k steps in terms of `depth`."""
    b_load = 0.5 if k * vectors * r.machine.vector_bytes < r.machine.l1_bytes * 0.7 else 2
    if r.problem.oc < r.lanes and (fold := fold_steps(r, r.problem.oc, depth, math.ceil(k / depth))) > 1:
        folded = k / depth * (depth // fold * (1 + 3 / min(rows, 12)) + 1.5 * (depth % fold) + 0.3)
        if (
            fold == r.lanes and 30 * k > r.machine.l1_bytes
        ):  # each product loads a vector, and a tile's windows leave L1
            folded *= 1.4
        return gemm_cycles(r, dot, rows, 1, folded + 4 * fold.bit_length(), b_load)
    if zips_rows(r):
        return gemm_cycles(r, dot, ceil_div(rows, 2), 1, k, b_load) + rows
    # Narrow vectors that share a store; the rest cost more. AVX2 makes up a store of bytes from two rows.
    packs = min(4 // min(r.problem.dst.dtype.itemsize, 4), r.machine.vector_bytes // 16)
    return in_parts(
        ceil_div(r.problem.oc, r.lanes),
        vectors,
        lambda v: gemm_cycles(r, dot, rows, v, k, b_load) + rows * (1 + 2 * (v % packs)),
    )


def _masks_last_group(r: Request, dot: Dot) -> bool:
    p = r.problem
    return r.machine.has("avx512") and not uses_amx(r.machine, dot, p.pixels) and p.ic * p.taps <= LONGEST_SUM


def _windows(r: Request, dot: Dot, base: Window, box: Box, groups: int) -> Iterator[Window]:
    """Padding is either skipped or staged; so is a source that kernels cannot read as it lies."""
    p, masks = r.problem, _masks_last_group(r, dot)
    whole_blocks = p.reads_whole_blocks and p.oc > r.lanes // 2 and not uses_amx(r.machine, dot, p.pixels)
    as_it_lies = p.src.dtype == dot.a_dtype and (
        whole_blocks or (p.src.channels_last and (masks or p.ic % dot.group == 0))
    )
    may_skip = not p.pads() or r.may_skip_padding(dot)
    for padded in [False] * may_skip + [True] * (p.pads() and not r.skip_padding):
        if as_it_lies and not padded:
            yield base
        else:
            window = staging.staged(base, box, dot.a_dtype, p.ic * groups, padded=padded, strips=len(p.phases) == 1)
            yield staging.in_pairs(window) if dot == Dot.BF16 and p.ic % 2 and not masks else window


def _is_worth_trimming(r: Request, dot: Dot) -> bool:
    """Whether taps along x are deep enough to be terms of their own, and padding is wide beside a tile and the row."""
    p = r.problem
    wide = max(p.overhang(p.phases[0], 2)) >= TRIMMED_PADDING * p.stride[2] and p.useful_share(2) < 0.95
    return wide and p.ic >= 8 * dot.group and p.ic % dot.group == 0


def _detail(r: Request, dot: Dot, vectors: int, window: Window, box: Box) -> Detail:
    p = r.problem
    adjacent, zeros = p.has_adjacent_taps(window), r.may_skip_padding(dot)
    skips_columns = p.pads(2) and ((zeros and not adjacent) or not window.padded)
    few_taps = max(phase.kernel[2] for phase in p.phases) <= MOST_CLIPPED and not window.image.blocked
    whole_rows = uses_amx(r.machine, dot, p.pixels) or zips_rows(r)
    clips = skips_columns and few_taps and box[3] == p.extent[3] and not whole_rows
    trims = window.padded and zeros and not (few_taps or whole_rows) and _is_worth_trimming(r, dot)
    merged = adjacent and not (skips_columns or trims)
    return Detail(dot, False, vectors, merged, _skips_rows(r, dot, window, box), clips, trims)


def _row_cycles(r: Request, detail: Detail, window: Window, box: Box) -> float:
    """For one row of a box, one phase and one group."""
    p, dot, width = r.problem, detail.dot, box[3]
    taps = p.taps / len(p.phases)
    entries = max(taps / (max(f.kernel[2] for f in p.phases) or 1) if detail.merged else taps, 1)
    depth, amx = math.ceil(taps / entries * p.ic / dot.group) or 1, uses_amx(r.machine, dot, width)
    k = entries * (amx_paid_steps(depth) if amx else depth + 0.15)
    k *= p.useful_share(0, 1) if detail.skips_rows else 1
    row = _panel_cycles(r, dot, width, detail.vectors, k, depth)
    if detail.clips:  # a term takes no less than one row's
        return max(row * p.useful_share(2), _panel_cycles(r, dot, 1, detail.vectors, k, depth))
    if window.padded or not p.pads(2):
        return row * (0.25 + 0.75 * p.useful_share(2) if detail.trims else 1)
    edges = min(sum(p.overhang(p.phases[0], 2)) // p.dilation[2], width)
    edge = _panel_cycles(r, dot, AMX_BLOCK if amx else 1, detail.vectors, k, depth)  # AMX reconfigures
    return row * p.useful_share(2) + edges * edge * 0.6 * width / p.extent[3]


def _boxes(r: Request, dot: Dot, base: Window) -> Iterator[Box]:
    """The usual one. If a tall kernel would stage each of its rows many times, then also a taller one."""
    p, all_vectors, pixel_bytes = r.problem, ceil_div(r.problem.oc, r.lanes), r.problem.ic * dot.a_dtype.itemsize
    per_pixel = p.groups * all_vectors * (p.taps * p.ic / dot.group / 2 + len(p.phases))
    if _takes_all_groups(r, dot):
        yield r.fit(min(max(r.task_pixels(per_pixel), GROUPED_PIXELS // 2), GROUPED_PIXELS))
        return
    parts = p.groups * ceil_div(all_vectors, 4) if all_vectors > 1 else 1
    yield (box := fitting_box(r, per_pixel / math.sqrt(parts), pixel_bytes, min(p.oc, 4 * r.lanes) * 4))
    height = min(2 * (base.reach[1] - 1) // p.stride[1], p.extent[2])
    if base.reach[1] >= TALL_KERNEL and p.dilation[1] == 1 and box[2] < height:
        fitting = r.machine.l2_bytes // 8 // (pixel_bytes * math.prod(p.stride) or 1)
        yield r.fit(min(box[3] * height, max(math.prod(box), fitting)), (1, 1, height, 1))


def _widths(r: Request, dot: Dot, steps: float) -> list[int]:
    """The vectors that a panel may have. With AVX2, one is half a cache line, which light sums should fill at once."""
    p = r.problem
    widths = list(range(r.widest(WIDEST_TILE), 0, -1))
    widths = [v for v in widths if v * r.lanes % p.dst.block == 0 or not p.dst.blocked] or widths
    if r.machine.vector_bytes == 64 or 2 not in widths:
        return widths
    whole = p.dst.channels_last and p.oc % (4 * r.lanes) == 0 and r.most_vectors >= 4 and r.machine.has("avx2")
    light = p.dst.pixel_sets <= 2 if steps < FEWEST_STEPS else steps <= 2 * SHALLOW and not r.is_large
    if whole and light and dot == Dot.F32:  # a tile then stores two pixels, which may share a set of L1
        return [4]
    return [2] if results.streams_panels(r, Tile(p.dst, False, p.interleave), 2 * r.lanes) else widths


def _across_channels(r: Request, dot: Dot, base: Window, box: Box) -> Iterator[Plan]:
    p, phases = r.problem, len(r.problem.phases)
    steps = p.taps / phases * ceil_div(p.ic, dot.group)
    panel_cycles = partial(_panel_cycles, r, dot, box[3], k=steps, depth=int(steps) or 1)
    vectors = min(_widths(r, dot, steps), key=lambda v: panel_cycles(v) * (WIDEST_MARGIN if v > 4 else 1))
    panel = vectors * r.lanes
    groups = p.groups if _takes_all_groups(r, dot) else groups_per_task(r, panel)
    per_task = groups * ceil_div(p.oc, panel) if groups > 1 else results.panels_per_task(r, box, panel)
    tile = results.tile(r, box, min(p.oc, per_task * panel) * groups, panel=panel)
    weight_bytes = p.groups * round_up(p.ic, dot.group) * p.taps * round_up(p.oc, panel) * dot.b_dtype.itemsize
    parts = ceil_div(p.groups * ceil_div(p.oc, panel), per_task)
    small_share = parts > 1 and weight_bytes / parts <= 2 * r.machine.l2_bytes
    rows = p.groups * phases * r.boxes(box) * math.prod(box[:3])
    stagings = p.groups / groups * r.readers(box, ceil_div(p.oc, panel * per_task))
    needs: dict[str, Any] = {
        "compensated": r.compensates(dot),
        "streams": results.streams_panels(r, tile, panel),
        "flushes": r.flushes(dot),
        # Prefetches would take the turns of such stores, which the CPU foresees unless they go to memory.
        "looks_ahead": steps >= FEWEST_STEPS or not r.machine.needs_l1 or r.machine.streams(p.dst.nbytes // 2),
    }
    for window in _windows(r, dot, base, box, groups):
        detail = _detail(r, dot, vectors, window, box)
        by_panel = small_share and not (r.compensates(dot) or r.multiplies_padding(window))
        needs["packing"] = r.packing(weight_bytes, box, window if by_panel else None)
        cycles = rows * _row_cycles(r, detail, window, box)
        cycles += packing_cycles(r, weight_bytes, late=needs["packing"] == Packing.LATE)
        plan = Plan("direct", cycles, box, window, tile, panel, per_task, make_core, detail, **needs)
        yield with_moves(r, plan, stagings)


def _pairs_taps(r: Request) -> bool:
    """Whether a single channel's taps along x can stand in for a pair of channels."""
    p = r.problem
    return p.dilation[2] == 1 and all(phase.kernel[2] > 2 for phase in p.phases) and _masks_last_group(r, Dot.BF16)


def _dot(r: Request) -> Dot:
    p = r.problem
    staged_channels = round_up(p.ic, 2) if p.groups == 1 and (p.ic > 1 or _pairs_taps(r)) else p.ic
    return choose_dot(r.machine, p.src.dtype, r.w_dtype, r.sums, staged_channels, r.fpmath, not r.has_plain_zero_points)


def least_cycles(r: Request) -> float:
    """The arithmetic alone, at two vector products a cycle; matrix units know no such bound."""
    p, dot = r.problem, _dot(r)
    products = p.pixels * p.groups * p.ic * p.oc * p.taps * p.useful_share(0, 1, 2)
    return 0 if uses_amx(r.machine, dot, p.pixels) else products / (2 * r.lanes * dot.group)


def candidates(r: Request) -> Iterator[Plan]:
    p, dot = r.problem, _dot(r)
    base = p.in_place()
    for box in _boxes(r, dot, base):
        plans = list(_across_channels(r, dot, base, box))
        yield from plans
        if not min(plans, key=lambda plan: plan.cycles).window.staged:
            break
