"""Convolution on crossed products (balance.hpp), for large windows and many output channels."""

import math
from collections.abc import Iterator
from functools import partial

from .._core import kernels, staging
from .._core.dnnlx_jit import CROSS_SPAN
from .._core.dtypes import F32, is_integer
from .._core.kernels import BalanceSpec, BrgemmSpec, Dot, Spread
from .._core.layout import Box
from .._core.packing import Packer
from .._core.products import tile_rows
from .._core.sizes import ceil_div, even_part, odd_lines, part_sizes
from .._core.staging import Tile, Window
from . import lookahead, results
from .costs import CALL, crossed_cycles, in_parts, packing_cycles, with_moves
from .crossed_core import CrossedCore
from .problem import Phase
from .request import MANY_CHANNELS, Plan, Request

SHARE = 0.75  # of the plain products' time, at best
FEWEST_CHANNELS = 32  # of the result: each window is balanced once for all of them
LEAST_DEPTH = 32  # values in a window
PATCH = 192  # values in a window of few channels; image filters, which have fewer, keep their exact direct sum
MOST_DEPTH = 8192  # values in a window; the balancing kernel's code grows with them
MOST_INPUT = 2 << 20  # bytes of a box's balanced input
FEWEST_PIXELS = 8  # below which the weights' loads set the pace


def _is_flat(box: Box, tile: Tile, extent: Box) -> bool:
    outermost = next((axis for axis in range(3) if box[axis] > 1), 3)
    inner = range(outermost + 1, 4)
    return all(box[a] == extent[a] and tile.steps[a - 1] == box[a] * tile.steps[a] for a in inner)


def _slice(r: Request, depth: int, vectors: int) -> int:
    """A slice's weights must stay in L1: from L2 they would come too slowly for so low a tile."""
    most = min(r.machine.l1_bytes * 3 // 4 // (vectors * r.machine.vector_bytes), 16 * CROSS_SPAN)
    return min(even_part(depth, most, CROSS_SPAN), depth)


def _row_bytes(steps: int) -> int:
    """Of a balanced slice with its terms: an odd number of cache lines."""
    return 4 * odd_lines(steps + CROSS_SPAN, 16)


def _adjacent_taps(r: Request, window: Window, phase: Phase) -> int:
    """How many taps along x form one run with their channels."""
    return phase.kernel[2] if r.problem.has_adjacent_taps(window) else 1


def _phase_cycles(r: Request, window: Window, phase: Phase, box: Box, rows: int, vectors: int, readers: int) -> float:
    """For one box and group, multiplied `rows` pixels at a time."""
    p, pixels, depth = r.problem, math.prod(box), len(phase.taps) * r.problem.ic
    steps = _slice(r, depth, vectors)
    run = _adjacent_taps(r, window, phase) * p.ic // len(window.image.block_offsets(p.ic))
    vector_cycles = partial(in_parts, ceil_div(p.oc, r.lanes), vectors)
    products = in_parts(depth, steps, lambda k: vector_cycles(lambda v: crossed_cycles(r, rows, v, k)))
    per_vector = 7 if r.machine.needs_l1 else 3
    balancing = per_vector * depth / r.lanes + 3 * depth / run * bool(run % r.lanes) + 12 * ceil_div(depth, steps)
    return pixels * (products / rows + readers * (balancing + CALL / box[3]) + ceil_div(p.oc, r.lanes))


def _plan(r: Request, vectors: int) -> Plan | None:
    p, l2, base = r.problem, r.machine.l2_bytes, r.problem.in_place()
    tall, panel = tile_rows(r.machine, Dot.F32, vectors, crossed=True), vectors * r.lanes
    pixel_bytes, weight_bytes = 9 * p.taps * p.ic // 2 + 64, 4 * p.taps * p.ic * p.oc
    panels = ceil_div(p.oc, panel)
    shared_out = r.task_pixels(p.groups * weight_bytes / 4 / r.lanes / 3 / math.sqrt(panels))
    pixels = max(min(shared_out, l2 // 8 // pixel_bytes), 200 if weight_bytes > l2 // 2 else 40)
    box = r.fit(max(min(pixels, l2 // 2 // pixel_bytes), 4 * tall), (1, 1, 1, tall if p.extent[3] > pixels else 1))
    pixels = math.prod(box)
    if pixels * pixel_bytes > MOST_INPUT:
        return None
    as_it_lies = (p.src.channels_last or p.reads_whole_blocks) and not is_integer(p.src.dtype) and not p.pads()
    window = base if as_it_lies else staging.staged(base, box, F32, p.ic, padded=True, strips=len(p.phases) == 1)
    per_task = results.panels_per_task(r, box, panel)
    tile = results.tile(r, box, min(p.oc, per_task * panel), apart=results.may_store_twice(r), panel=panel)
    rows = pixels if _is_flat(box, tile, p.extent) else box[3]
    readers = r.readers(box, ceil_div(panels, per_task))
    per_box = sum(_phase_cycles(r, window, phase, box, rows, vectors, readers) for phase in p.phases)
    per_box += readers * pixels * p.ic * p.src.dtype.itemsize / 32 * as_it_lies  # no arithmetic hides these reads
    per_box += 0.045 * weight_bytes * (weight_bytes > l2 // 2)
    cycles = p.groups * r.boxes(box) * per_box + packing_cycles(r, p.groups * weight_bytes, True)
    plan = Plan("crossed", cycles, box, window, tile, panel, per_task, _core, None, guarded=True, looks_ahead=True)
    return with_moves(r, plan._replace(streams=results.streams_panels(r, tile, panel)), p.groups * readers)


def candidates(r: Request) -> Iterator[Plan]:
    p = r.problem
    least_depth = LEAST_DEPTH if p.ic >= MANY_CHANNELS else PATCH
    deep = all(least_depth <= len(phase.taps) * p.ic <= MOST_DEPTH for phase in p.phases)
    large = deep and p.oc >= FEWEST_CHANNELS and p.pixels >= FEWEST_PIXELS
    if r.sums == F32 and r.machine.crosses and large:
        widths = [v for v in range(r.widest(3 if r.machine.weaves else 4), 1, -1) if v * r.lanes % CROSS_SPAN == 0]
        yield from filter(None, (_plan(r, vectors) for vectors in widths[:2]))


def _prefetches_weights(r: Request, plan: Plan, nbytes: int) -> bool:
    """AVX2's tiles have no load to spare, which only the first boxes would repay."""
    return nbytes > r.machine.l2_bytes // 8 and (not r.machine.needs_l1 or r.boxes(plan.box) <= 4 * r.machine.cores)


def _core(r: Request, plan: Plan, phase: Phase) -> CrossedCore:
    p, window, tile, depth = r.problem, plan.window, plan.tile, len(phase.taps) * r.problem.ic
    steps = _slice(r, depth, plan.panel // r.lanes)
    panels = r.panels(phase, F32, 1, plan.panel, crossed_slice=steps)
    a_row, pixels = _row_bytes(steps), math.prod(plan.box)
    flat = _is_flat(plan.box, tile, (p.dst.n, *phase.size))
    tall = min(tile_rows(r.machine, Dot.F32, plan.panel // r.lanes, crossed=True), pixels if flat else plan.box[3])
    source, tiles = window.image.dtype, ceil_div(pixels, tall)
    spec = BrgemmSpec(
        Dot.F32,
        m=0,
        n=plan.panel,
        k=steps if depth % steps == 0 else 0,
        tile_rows=tall,
        tile_columns=plan.panel,
        a_row_stride=a_row,
        a_k_stride=4,
        b_k_stride=panels.step_bytes,
        b_tile_stride=0,
        epilogue=results.store(r, tile, tile.steps[3], Spread.PER_COLUMN)._replace(stream=plan.streams),
        b_padded=True,
        partial_stride=4 * plan.panel if steps < depth else 0,
        prefetch_bytes=ceil_div(panels.step_bytes, tiles) * _prefetches_weights(r, plan, panels.nbytes),
        run_lines=lookahead.pace(r, plan, tiles * ceil_div(p.oc, plan.panel) * depth),
        prefetch_dst=results.prefetches(r, tile),
        crossed=True,
        woven=r.machine.weaves,
    )
    taps = _adjacent_taps(r, window, phase)
    starts = window.image.block_offsets(p.ic)
    runs = tuple(at + start for at in phase.batch(window, (1, 1, taps))[1] for start in starts)
    balance = BalanceSpec(
        source, taps * p.ic // len(starts), runs, steps, window.steps[3] * source.itemsize, a_row, pixels * a_row
    )
    specs = (balance, *(spec._replace(n=n) for n in part_sizes(p.oc, plan.panel)))
    core = CrossedCore(r, plan, phase, Packer(panels))
    return core.finish(list(map(kernels.make, specs)), a_row, spec.partial_stride, flat)
