"""Fused Winograd convolution: a task transforms its box's tiles, multiplies point by point, and transforms back."""

import math
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter

from .._core import staging
from .._core.dnnlx_jit import LONGEST_EPILOGUE
from .._core.dtypes import F32, S8, S32, U8, is_integer
from .._core.kernels import Dot
from .._core.layout import Box
from .._core.sizes import ceil_div, even_part
from .._core.staging import Window
from . import results
from .costs import CALL, gemm_cycles, in_parts, packing_cycles, with_moves
from .request import Packing, Plan, Request
from .tiling import (
    Sizes,
    algorithm_name,
    crosses,
    data_filters,
    needed_share,
    product_dot,
    product_steps,
    sum_check,
    summed_planes,
    tile_count,
    tile_sizes,
    transformed_tiles,
)
from .toom_cook import Filter
from .winograd_specs import Detail, make_core

SHARING_PLANES = 8  # of output, in a box whose input planes are transformed alone
MANY_PIXELS = 2000  # from which the count of products ranks a small kernel's tile sizes well
# Cycles for a byte of new weights that several cores need.
HANDOVER = {Packing.SHARED: 0.22, Packing.PRIVATE: 0.14}
INTEGER_PACKING = 0.3  # cycles more for a byte, to widen, pair and correct
CROSSED = 0.85  # of the time of plain integer products
STRADDLING = 3  # cycles more to read a vector of a pixel that does not start on one
MARGIN = 1.07  # by which it must beat the direct sum, which suffers less where other programs share the caches


def applies(r: Request) -> bool:
    p = r.problem
    in_int16 = r.w_dtype == S8 and r.has_plain_zero_points
    return (r.sums == F32 or (r.sums == S32 and in_int16)) and all(phase.taps for phase in p.phases)


def transform_cycles(r: Request, ins: list[int], outs: list[int]) -> float:
    """For one vector of channels: about a cycle for each point that an axis reads or writes, more in a large tile."""
    read = written = math.prod(ins)
    passes = 0
    for before, after in zip(ins[::-1], outs[::-1], strict=True):
        lines = written // before
        passes, written = passes + lines * (before + after) * (before * after > 1), lines * after
    in_l1 = min(0.8 * r.machine.l1_bytes / r.machine.vector_bytes, 600)
    return (0.7 * passes + read + written) * (1 + max(read, written) / in_l1)


def _box(r: Request, sizes: Sizes, points: int, weight_bytes: int, vectors: int) -> Box:
    """Transformed tiles should stay in L2 beside the weights; weights that cannot stay need many tiles to pay."""
    p, l2, outputs = r.problem, r.machine.l2_bytes, math.prod(sizes)
    steps = product_steps(r)
    tile_bytes = points * (steps + vectors * r.lanes) * 4
    if weight_bytes < l2 // 2:
        tile_cycles = p.groups * points * (steps / 2 + 4) * ceil_div(p.oc, r.lanes)
        shared_out = max(r.task_pixels(tile_cycles / outputs) // outputs, 18)
        tiles = min(max((l2 * 3 // 4 - weight_bytes) // tile_bytes, 12), shared_out, 96)
    else:
        tiles = 64 if crosses(r, sizes) else 56 if r.fresh_weights else 28 if weight_bytes < 16 * l2 else 48
    z, y, x = (size * (dilation if size > 1 else 1) for size, dilation in zip(sizes, p.dilation, strict=True))
    room = min(max(weight_bytes // 2, 3 * l2), staging.MOST_SCRATCH * 3 // 4)
    tiles = max(min(tiles, room // tile_bytes), 6)
    if summed_planes(r, sizes) == 1:
        return r.fit(tiles * outputs, (1, z, y, x))
    depth = even_part(p.extent[1], SHARING_PLANES)
    return (1, *r.fit(max(tiles, 4 * depth) * outputs, (1, depth, y, x))[1:])


def _window(r: Request, box: Box) -> Window:
    p, dot, base = r.problem, product_dot(r), r.problem.in_place()
    padded = p.padding_mode != "zeros" and p.pads()
    readable = not is_integer(p.src.dtype) if dot == Dot.F32 else p.src.dtype == U8 and r.src_zero_point is None
    if p.src.channels_last and readable and not padded and p.ic % dot.group == 0:
        return base
    window = staging.staged(base, box, dot.a_dtype, p.ic, padded=padded)
    return staging.in_pairs(window) if p.ic % dot.group else window


def _transforms_cycles(
    r: Request, filters: list[Filter], panel: int, tiles_in: int, tiles_out: int, straddles: bool
) -> float:
    """For one box, and all of a group's channels."""
    p = r.problem
    ins, products = [len(f.inputs[0]) for f in filters], [f.products for f in filters]
    forward = ceil_div(product_steps(r), r.lanes) * transform_cycles(r, ins, products) + 3 * math.prod(ins) + 2 * CALL
    forward += STRADDLING * math.prod(ins) * ceil_div(product_steps(r), r.lanes) * straddles
    back = ceil_div(p.oc, r.lanes) * transform_cycles(r, [max(f.sums) + 1 for f in filters], [f.size for f in filters])
    return tiles_in * forward + tiles_out * (back + ceil_div(p.oc, panel) * CALL)


def _weight_cycles(r: Request, nbytes: int, box: Box) -> tuple[float, bool]:
    """For one group, and whether they are better transformed late, again for each box, than once for all."""
    p, boxes = r.problem, r.boxes(box)
    early = packing_cycles(r, nbytes) + 0.01 * nbytes * boxes * (nbytes > r.machine.l2_bytes // 2)
    if not r.fresh_weights:
        return early, False

    def handover(size: int) -> float:
        return size * HANDOVER[r.packing(p.groups * size, box)] * (min(boxes, r.machine.cores) > 1)

    taps_bytes = 4 * p.taps * p.ic * p.oc
    early += handover(nbytes) + 0.09 * nbytes * r.machine.prefetches(nbytes * p.groups * 5 // 4)
    late = packing_cycles(r, taps_bytes) + handover(taps_bytes) + 0.09 * nbytes * boxes
    return min((early, False), (late, True)) if r.sums == F32 else (early + INTEGER_PACKING * nbytes, False)


def _plan(r: Request, sizes: Sizes, apart: bool) -> Plan | None:
    """None if the buffers of even the least box would be too large, as with a very wide dilation."""
    p, dot = r.problem, product_dot(r)
    steps, filters = product_steps(r), [data_filters(r, phase, sizes) for phase in p.phases]
    planes = summed_planes(r, sizes)
    points = sum(math.prod(f.products for f in axes) for axes in filters)
    matrices = planes * sum(math.prod(len(f.distinct_weights) for f in axes) for axes in filters)
    weight_bytes = matrices * steps * p.oc * 4
    widest = r.widest(4)
    box = _box(r, sizes, points, weight_bytes, widest)
    tiles, tiles_in, window = tile_count(r, box, sizes), transformed_tiles(r, box, sizes), _window(r, box)
    scratch = points * (tiles_in * steps + tiles * widest * r.lanes) * 4
    if scratch + staging.staged_bytes(window) > staging.MOST_SCRATCH:
        smaller = r._replace(most_pixels=math.prod(box) * 2 // 3)
        return _plan(smaller, sizes, apart) if _box(smaller, sizes, points, weight_bytes, widest) != box else None

    def product_cycles(vectors: int) -> float:
        return in_parts(ceil_div(p.oc, r.lanes), vectors, lambda v: gemm_cycles(r, dot, tiles, v, steps * planes, 2))

    products, vectors = min(((product_cycles(v), v) for v in range(widest, widest // 2, -1)), key=itemgetter(0))
    panel = vectors * r.lanes
    tile = results.tile(r, box, min(panel, p.oc), apart=apart, panel=panel)
    boxes, readers = r.boxes(box), r.readers(box, ceil_div(p.oc, panel))
    straddles = not window.staged and p.ic % r.lanes > 0 and r.machine.vector_bytes == 64
    per_box = sum(_transforms_cycles(r, axes, panel, tiles_in * readers, tiles, straddles) for axes in filters)
    per_box += points * products * needed_share(r, box, sizes, filters[0]) * (CROSSED if crosses(r, sizes) else 1)
    weights, late = _weight_cycles(r, weight_bytes, box)
    checking = 3 * p.ic * p.oc * p.taps * (r.fresh_weights and sum_check(r, sizes) is not None)
    margin = 1 if min(sizes) > 1 else MARGIN  # transforms on three axes are already overestimated
    cycles = margin * p.groups * (boxes * per_box + weights + checking)
    plan = Plan(algorithm_name(sizes), cycles, box, window, tile, panel, 1, make_core, Detail(sizes, vectors, late))
    packed_bytes = p.groups * (4 * p.taps * p.ic * p.oc if late else weight_bytes)
    plan = plan._replace(guarded=r.sums == F32, looks_ahead=True, packing=r.packing(packed_bytes, box))
    return with_moves(r, plan, p.groups * readers)


def candidates(r: Request) -> Iterator[Plan]:
    program = r.epilogue.spec(0).program if r.epilogue.steps else None
    long = program is not None and (program.length > LONGEST_EPILOGUE or program.slots > r.machine.registers // 5)
    apart = long or results.may_store_twice(r)
    tries = 2 if r.problem.taps <= 9 and r.problem.pixels > MANY_PIXELS else 4  # planning takes time too
    yield from filter(None, (_plan(r, sizes, apart) for sizes in islice(tile_sizes(r), tries)))
