"""Fused Winograd convolution: a task transforms its box's tiles, multiplies point by point, and transforms back."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import islice, product
from operator import itemgetter
from typing import NamedTuple

from .._core import kernels
from .._core.dtypes import F32, S8, S32, U8, U16
from .._core.kernels import BrgemmSpec, Dot, Spread, TransformAxis, TransformSpec, plain_store, tile_rows
from .._core.packing import Packer
from .._core.panels import ceil_div, even_part, round_up
from . import exact, staging
from .matrix_programs import transform_axis
from .problem import Box, Phase
from .request import CALL, Plan, Request
from .staging import Window
from .tiles import Tiler
from .toom_cook import POINTS, Filter, Matrix, minimal_filter
from .winograd_core import WinogradCore

MANY_CHANNELS = 16  # in and out; below this "auto" keeps the direct sum and its exact zeros
MOST_SCRATCH = 8 << 20  # bytes
MOST_PRODUCTS = 24  # along one axis, whose transform holds about a register for each
MOST_POINTS = 512  # in a tile
# On random data the largest error over the largest result is about 2e-8 * Filter.error * sqrt(24 + channels summed in
# one accumulator), so this budget keeps it near half of the 2e-5 that is promised.
ERROR_BUDGET = 460
SLICES = (256, 128, 64)  # input channels in one accumulator
SHARING_PLANES = 8  # of output, in a box whose input planes are transformed alone
LONGEST_EPILOGUE = 24  # instructions that are worth repeating for each output of a tile

Sizes = tuple[int, ...]


class Detail(NamedTuple):
    sizes: Sizes  # outputs in a tile, along z, y and x
    vectors: int


def applies(r: Request) -> bool:
    p = r.problem
    in_int16 = (
        r.w_dtype == S8 and p.ic % 2 == 0 and r.weight_zero_point is None and r.src_zero_point != Spread.PER_COLUMN
    )
    return (r.sums == F32 or (r.sums == S32 and in_int16)) and all(phase.taps for phase in p.phases)


def _dot(r: Request) -> Dot:
    return Dot.S16 if r.sums == S32 else Dot.F32


def _filters(r: Request, phase: Phase, sizes: Sizes) -> list[Filter]:
    make = exact.integer_filter if r.sums == S32 else minimal_filter
    return [make(*axis) for axis in zip(sizes, phase.kernel, r.problem.stride, strict=True)]


def _tiles_along(extent: int, size: int, dilation: int) -> int:
    blocks, rest = divmod(extent, size * dilation)
    return blocks * dilation + min(rest, dilation)


def tile_count(r: Request, box: Box, sizes: Sizes) -> int:
    return box[0] * math.prod(map(_tiles_along, box[1:], sizes, r.problem.dilation))


@cache
def axis_options(
    integer: bool, extent: int, taps: int, stride: int, dilation: int
) -> list[tuple[int, int, int, float]]:
    """(size, tiles, products, error) of each tile size that needs fewer products than all smaller ones."""
    longest, options = ceil_div(taps, stride), [(1, extent, taps, 1.0)]
    if longest < 2 or (stride > 1 and dilation > 1) or (integer and (taps, stride) != (3, 1)):
        return options
    for size in exact.SIZES if integer else range(2, max(POINTS) + 2 - longest):
        tiles, products = _tiles_along(extent, size, dilation), taps + (size - 1) * min(stride, taps)
        if products <= MOST_PRODUCTS and tiles * products < options[-1][1] * options[-1][2]:
            options.append((size, tiles, products, minimal_filter(size, taps, stride).error))
    return options


def _error_budget(r: Request, longest_slice: int) -> float:
    steps = even_part(r.problem.ic, longest_slice)
    rounded_anyway = r.problem.src.dtype.itemsize == r.problem.dst.dtype.itemsize == 2
    return ERROR_BUDGET * (4 if rounded_anyway else 1) / math.sqrt(24 + steps + r.problem.ic / steps)


def _slice(r: Request, filters: list[Filter]) -> int:
    error = math.prod(f.error for f in filters)
    return even_part(r.problem.ic, next((s for s in SLICES if error <= _error_budget(r, s)), SLICES[-1]))


def _tile_sizes(r: Request) -> Iterator[Sizes]:
    """The tile sizes that are accurate enough, or for integers exact; roughly the fastest first."""
    p, integer, ranked = r.problem, r.sums == S32, []
    if integer and len(p.phases) > 1:
        return
    kernel = (max(phase.kernel[axis] for phase in p.phases) for axis in range(3))
    budget = math.inf if integer else _error_budget(r, SLICES[-1])
    images, most_products = p.dst.n, r.machine.registers - 3
    streaming = 28 if r.fresh_weights else 9  # tiles whose arithmetic takes as long as their weights
    for z, y, x in product(*map(axis_options, [integer] * 3, p.extent[1:], kernel, p.stride, p.dilation)):
        points = z[2] * y[2] * x[2]
        if z[3] * y[3] * x[3] > budget or z[0] * y[0] * x[0] == 1 or points > MOST_POINTS:
            continue
        if all(size == 1 or products <= most_products for size, _, products, _ in (z, y, x)):
            ranked.append((points * (images * z[1] * y[1] * x[1] + streaming), (z[0], y[0], x[0])))
    yield from (
        sizes for _, sizes in sorted(ranked) if not integer or exact.fits_int16(_filters(r, p.phases[0], sizes))
    )


def transform_cycles(ins: list[int], outs: list[int]) -> float:
    """For one vector of channels: about a cycle for each point that an axis reads or writes, more in a large tile."""
    passes = (
        math.prod(ins[:a]) * math.prod(outs[a + 1 :]) * (ins[a] + outs[a]) for a in range(3) if ins[a] * outs[a] > 1
    )
    return (0.7 * sum(passes) + math.prod(ins) + math.prod(outs)) * (1 + max(math.prod(ins), math.prod(outs)) / 600)


def _sum_check(r: Request, sizes: Sizes) -> exact.SmallSums | None:
    """For integer layers so deep that some weights would make results too large to recover."""
    p, limit = r.problem, exact.result_limit(sizes) if r.sums == S32 else None
    if limit is None or 255 * 128 * p.ic * p.taps < limit:
        return None
    shape = (p.groups, *((p.ic, p.oc) if p.transposed else (p.oc, p.ic)), p.stored_taps)
    return exact.SmallSums(shape, 1 if p.transposed else 2, limit)


def _summed_planes(r: Request, sizes: Sizes) -> int:
    """Integers cannot afford a third transformed axis. Each plane is then transformed alone, once for all the outputs
    of a box, and the taps along z are the batch of each product.
    """
    p = r.problem
    return p.phases[0].kernel[0] if r.sums == S32 and sizes[0] == p.stride[0] == 1 else 1


def _transformed_tiles(r: Request, box: Box, sizes: Sizes) -> int:
    depth = box[1] + (_summed_planes(r, sizes) - 1) * r.problem.dilation[0]
    return tile_count(r, (box[0], depth, box[2], box[3]), sizes)


def _data_filters(r: Request, phase: Phase, sizes: Sizes) -> list[Filter]:
    """The filters as the input and output transforms see them."""
    filters = _filters(r, phase, sizes)
    return [minimal_filter(1, 1, 1), *filters[1:]] if _summed_planes(r, sizes) > 1 else filters


def _box(r: Request, sizes: Sizes, points: int, weight_bytes: int, vectors: int) -> Box:
    """Transformed tiles should stay in L2 beside the weights; weights that cannot stay need many tiles to pay."""
    p, l2, outputs = r.problem, r.machine.l2_bytes, math.prod(sizes)
    steps = p.ic // _dot(r).group
    tile_bytes = points * (steps + vectors * r.lanes) * 4
    if weight_bytes < l2 // 2:
        tile_cycles = p.groups * points * (steps / 2 + 4) * ceil_div(p.oc, r.lanes)
        shared_out = max(r.task_pixels(tile_cycles / outputs) // outputs, 18)
        tiles = min(max((l2 * 3 // 4 - weight_bytes) // tile_bytes, 12), shared_out, 96)
    else:
        tiles = 28 if weight_bytes < 16 * l2 else 48
    z, y, x = (size * (dilation if size > 1 else 1) for size, dilation in zip(sizes, p.dilation, strict=True))
    tiles = max(min(tiles, 3 * l2 // tile_bytes), 6)
    if _summed_planes(r, sizes) == 1:
        return r.fit(tiles * outputs, (1, z, y, x))
    depth = even_part(p.extent[1], SHARING_PLANES)
    return (1, *r.fit(max(tiles, 4 * depth) * outputs, (1, depth, y, x))[1:])


def _window(r: Request, box: Box) -> Window:
    p, dot, base = r.problem, _dot(r), staging.in_place(r.problem)
    padded = p.padding_mode != "zeros" and p.pads()
    readable = dot == Dot.F32 or (p.src.dtype == U8 and r.src_zero_point is None)
    as_it_lies = p.src.channels_last and readable and not padded
    return base if as_it_lies else staging.staged(base, box, dot.a_dtype, p.ic, False, padded, False)


def _transforms_cycles(r: Request, filters: list[Filter], panel: int, tiles_in: int, tiles_out: int) -> float:
    """For one box, and all of a group's channels."""
    p, group = r.problem, _dot(r).group
    ins, products = [len(f.inputs[0]) for f in filters], [f.products for f in filters]
    forward = ceil_div(p.ic // group, r.lanes) * transform_cycles(ins, products) + 3 * math.prod(ins) + 2 * CALL
    back = ceil_div(p.oc, r.lanes) * transform_cycles(products, [f.size for f in filters])
    return tiles_in * forward + tiles_out * (back + ceil_div(p.oc, panel) * CALL)


def _plan(r: Request, sizes: Sizes, apart: bool) -> Plan | None:
    """None if its buffers would be too large, as with a very wide dilation."""
    p, dot = r.problem, _dot(r)
    steps, filters = p.ic // dot.group, [_data_filters(r, phase, sizes) for phase in p.phases]
    planes = _summed_planes(r, sizes)
    points = sum(math.prod(f.products for f in axes) for axes in filters)
    matrices = planes * sum(math.prod(len(f.distinct_weights) for f in axes) for axes in filters)
    weight_bytes = matrices * steps * p.oc * 4
    widest = r.widest(4)
    box = _box(r, sizes, points, weight_bytes, widest)
    tiles, tiles_in, window = tile_count(r, box, sizes), _transformed_tiles(r, box, sizes), _window(r, box)
    scratch = points * (tiles_in * steps + tiles * widest * r.lanes) * 4
    if scratch + window.staged * staging.buffer_bytes(window.image) > MOST_SCRATCH:
        return None

    all_vectors = ceil_div(p.oc, r.lanes)

    def product_cycles(vectors: int) -> float:
        whole, rest = divmod(all_vectors, vectors)
        panels = ((whole, vectors), (1, rest))
        return sum(n * r.gemm_cycles(dot, tiles, v, steps * planes, 2) for n, v in panels if v)

    products, vectors = min(((product_cycles(v), v) for v in range(widest, widest // 2, -1)), key=itemgetter(0))
    panel = vectors * r.lanes
    tile = r.tile(box, min(panel, p.oc), False, apart, panel)
    readers = r.readers(box, ceil_div(p.oc, panel))
    per_box = sum(_transforms_cycles(r, axes, panel, tiles_in * readers, tiles) for axes in filters) + points * products
    per_box += 0.01 * weight_bytes * (weight_bytes > r.machine.l2_bytes // 2)
    checking = 3 * p.ic * p.oc * p.taps * (r.fresh_weights and _sum_check(r, sizes) is not None)
    cycles = p.groups * (r.boxes(box) * per_box + r.packing_cycles(weight_bytes) + checking)
    cycles += r.moving_cycles(box, window, tile, p.groups * readers)
    name = "winograd_f" + "x".join(map(str, dict.fromkeys(size for size in sizes if size > 1)))
    return Plan(name, cycles, box, window, tile, panel, 1, _core, Detail(sizes, vectors), guarded=r.sums == F32)


def candidates(r: Request) -> Iterator[Plan]:
    several_stores = len(r.problem.phases) > 1 and r.reads_result_sized_operand  # the guard may refuse a later phase
    program = r.epilogue.spec(0).program if r.epilogue.steps else None
    long = program is not None and (len(program.code) > LONGEST_EPILOGUE or program.slots > r.machine.registers // 5)
    apart = several_stores or long
    yield from filter(None, (_plan(r, sizes, apart) for sizes in islice(_tile_sizes(r), 4)))


def transform_axes(
    r: Request, matrices: list[Matrix], before: exact.Step | None = None, after: exact.Step | None = None
) -> tuple[TransformAxis, ...]:
    """The kernel takes the last axis first."""
    used = [matrix for matrix in matrices if len(matrix) * len(matrix[0]) > 1] or matrices[:1]
    return tuple(
        transform_axis(matrix, r.sums == S32, before if i == len(used) - 1 else None, None if i else after)
        for i, matrix in enumerate(used)
    )


def _input_transform(r: Request, plan: Plan, filters: list[Filter], point_stride: int) -> TransformSpec:
    p, window, matrices = r.problem, plan.window, [f.inputs for f in filters]
    src_type = window.image.dtype
    if r.sums == S32:
        src_type, unpack = (S32, exact.from_words) if window.staged else (U16, exact.from_bytes)
    axes = transform_axes(r, matrices, unpack, exact.to_words) if r.sums == S32 else transform_axes(r, matrices)
    ahead = 0 if window.staged else _next_tile(r, filters) * window.steps[3] * window.image.dtype.itemsize
    ragged, store = p.ic // _dot(r).group % r.lanes != 0, plain_store(r.sums, r.sums, 0)
    return TransformSpec(src_type, axes, 0, point_stride, store, ragged, r.sums == F32, src_ahead=ahead)


def _output_transform(r: Request, plan: Plan, filters: list[Filter], point_stride: int) -> TransformSpec:
    tile = plan.tile
    axes = transform_axes(
        r, [f.outputs for f in filters], after=exact.unscaling(plan.detail.sizes) if r.sums == S32 else None
    )
    ahead = 0 if tile.staged else _next_tile(r, filters) * tile.steps[3] * tile.image.dtype.itemsize
    store, ragged = r.store(tile, 0, Spread.PER_COLUMN), r.problem.oc % r.lanes != 0
    return TransformSpec(r.sums, axes, 4 * point_stride, 0, store, ragged, dst_ahead=ahead)


def _next_tile(r: Request, filters: list[Filter]) -> int:
    """Outputs along x from a tile to one that comes soon after."""
    return filters[2].size * r.problem.dilation[2]


def _core(r: Request, plan: Plan, phase: Phase) -> WinogradCore:
    p, dot, (sizes, vectors) = r.problem, _dot(r), plan.detail
    filters, tiles, steps = _filters(r, phase, sizes), tile_count(r, plan.box, sizes), p.ic // dot.group
    distinct = [f.distinct_weights for f in filters]
    transform = (exact.pairing_axis(),) * (dot.group > 1) + transform_axes(r, distinct)
    panels = r.panels(phase, dot.b_dtype, dot.group, plan.panel, transform=transform, admits=_sum_check(r, sizes))
    rows = product(*([own.index(row) for row in f.weights] for f, own in zip(filters, distinct, strict=True)))
    weight_offsets = [((z * len(distinct[1]) + y) * len(distinct[2]) + x) * panels.point_bytes for z, y, x in rows]

    # V[point][tile][ic] and M[point][tile][panel]; an odd number of cache lines between points spreads them over L1.
    v_row = round_up(steps, 16) + (16 if steps % 256 == 0 else 0)
    extents = (_transformed_tiles(r, plan.box, sizes) * v_row, tiles * plan.panel)
    v_point, m_point = ((ceil_div(extent, 16) | 1) * 16 for extent in extents)
    # With one panel, each point of M takes the place of the point of V before it, which is still in the cache.
    overlaid = p.oc <= plan.panel
    v_point, m_point = (max(v_point, m_point),) * 2 if overlaid else (v_point, m_point)
    planes, data_filters = _summed_planes(r, sizes), _data_filters(r, phase, sizes)
    points = len(weight_offsets) // planes
    slice_steps = steps if dot.group > 1 else _slice(r, filters)
    tall = tile_rows(r.machine, dot, vectors)
    streams = panels.nbytes > r.machine.l2_bytes // 8
    multiply = BrgemmSpec(
        dot,
        m=0,
        n=plan.panel,
        k=slice_steps if steps % slice_steps == 0 else 0,
        tile_rows=min(tall, tiles),
        tile_columns=plan.panel,
        a_row_stride=4 * v_row,
        a_k_stride=4,
        b_k_stride=panels.step_bytes,
        b_tile_stride=0,
        epilogue=plain_store(r.sums, r.sums, plan.panel),
        b_padded=True,
        offsets=planes > 1,
        partial_stride=4 * plan.panel if slice_steps < steps else 0,
        prefetch_lines=ceil_div(4 * panels.step_bytes // 64, ceil_div(tiles, tall)) if streams else 0,
    )
    widths = (round_up(n, r.lanes) for n in (min(p.oc, plan.panel), p.oc % plan.panel or plan.panel))
    specs = (
        _output_transform(r, plan, data_filters, m_point),
        *(multiply._replace(n=n) for n in widths),
    )
    tiled = phase._replace(kernel=(1, *phase.kernel[1:])) if planes > 1 else phase
    return WinogradCore(r, plan, phase, Packer(panels), [], [], skips=(False,) * 3, scratch_bytes=0).finish(
        Tiler(p, plan.window, tiled, sizes, kernels.make(_input_transform(r, plan, data_filters, v_point))),
        list(map(kernels.make, specs)),
        weight_offsets[:points],
        (4 * v_row, 4 * v_point, 4 * m_point),
        (planes, steps, slice_steps),
        overlaid,
    )
