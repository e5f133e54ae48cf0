"""Turns a Winograd plan into the kernels and packed weights of one phase."""

from itertools import chain, product
from typing import NamedTuple

from .._core import kernels
from .._core.dtypes import F32, S32, U16
from .._core.kernels import BrgemmSpec, Spread, TransformAxis, TransformSpec, plain_store
from .._core.packing import Packer
from .._core.products import tile_rows
from .._core.sizes import ceil_div, even_part, odd_lines, part_sizes, round_up
from . import exact, lookahead, results
from .matrix_programs import transform_axis
from .problem import Phase
from .request import Plan, Request
from .tiles import Tiler
from .tiling import (
    Sizes,
    axis_filters,
    crosses,
    data_filters,
    product_dot,
    product_steps,
    sum_check,
    summed_channels,
    summed_planes,
    tile_count,
    transformed_tiles,
    trimmed_sizes,
)
from .toom_cook import Filter, Matrix, minimal_filter, numbered
from .winograd_core import WinogradCore

LATE_SLICE = 32  # input channels, whose transformed weights stay in L2


class Detail(NamedTuple):
    sizes: Sizes  # outputs in a tile, along z, y and x
    vectors: int
    late: bool  # each task transforms its weights, a slice at a time, and only their taps are packed


def transform_axes(r: Request, matrices: list[Matrix], after: exact.Step | None = None) -> tuple[TransformAxis, ...]:
    """The kernel takes the first axis last."""
    used = [matrix for matrix in matrices if len(matrix) * len(matrix[0]) > 1] or matrices[:1]
    return tuple(transform_axis(matrix, r.sums == S32, None if i else after) for i, matrix in enumerate(used))


def _input_transform(r: Request, plan: Plan, filters: list[Filter], point_stride: int) -> TransformSpec:
    window, integer = plan.window, r.sums == S32
    src_type = window.image.dtype if not integer else S32 if window.staged else U16
    axes = transform_axes(r, [f.inputs for f in filters])
    ahead = 0 if window.staged else _next_tile(r, filters) * window.steps[3] * window.image.dtype.itemsize
    tail, store = product_steps(r) % r.lanes, plain_store(r.sums, r.sums, 0)
    return TransformSpec(src_type, axes, 0, point_stride, store, tail, not integer, src_ahead=ahead, halves=integer)


def _output_transform(r: Request, plan: Plan, filters: list[Filter], point_stride: int) -> TransformSpec:
    tile = plan.tile
    after = exact.unscaling(exact.scale_of(filters)) if r.sums == S32 else None
    axes = transform_axes(r, [f.outputs_of_sums for f in filters], after)
    ahead = 0 if tile.staged else _next_tile(r, filters) * tile.steps[3] * tile.image.dtype.itemsize
    store, tail = results.store(r, tile, 0, Spread.PER_COLUMN), r.problem.oc % r.lanes
    return TransformSpec(r.sums, axes, 4 * point_stride, 0, store, tail, dst_ahead=ahead)


def _next_tile(r: Request, filters: list[Filter]) -> int:
    """Outputs along x from a tile to one that comes soon after."""
    return filters[2].size * r.problem.dilation[2]


def make_core(r: Request, plan: Plan, phase: Phase) -> WinogradCore:
    p, dot, (sizes, vectors, late) = r.problem, product_dot(r), plan.detail
    filters, tiles, steps = axis_filters(r, phase, sizes), tile_count(r, plan.box, sizes), product_steps(r)
    distinct = [f.distinct_weights for f in filters]
    transform = ((exact.pairing_axis(),) if dot.group > 1 else ()) + transform_axes(r, distinct)
    packing = transform_axes(r, [minimal_filter(1, len(phase.taps), 1).weights]) if late else transform
    crossed = crosses(r, sizes)
    panels = r.panels(
        phase,
        dot.b_dtype,
        dot.group,
        plan.panel,
        transform=packing,
        admits=sum_check(r, sizes),
        survey=dot if crossed else None,
    )
    slice_steps = steps if dot.group > 1 else even_part(steps, LATE_SLICE) if late else summed_channels(r, filters)
    rows = product(*[map(own.index, f.weights) for f, own in zip(filters, distinct, strict=True)])
    point_bytes = (slice_steps | 1) * panels.step_bytes if late else panels.point_bytes
    _, height, width = map(len, distinct)
    weight_offsets = [((z * height + y) * width + x) * point_bytes for z, y, x in rows]

    # V[point][tile][ic] and M[point][tile][panel]; an odd number of cache lines between points spreads them over L1.
    v_row = round_up(steps, 16) + (16 if steps % 256 == 0 else 0)
    extents = (transformed_tiles(r, plan.box, sizes) * v_row, tiles * plan.panel)
    v_point, m_point = (odd_lines(extent, 16) for extent in extents)
    # With one panel, each point of M takes the place of the point of V before it, which is still in the cache.
    overlaid = p.oc <= plan.panel and not late
    v_point, m_point = (max(v_point, m_point),) * 2 if overlaid else (v_point, m_point)
    planes, on_data = summed_planes(r, sizes), data_filters(r, phase, sizes)
    points = len(weight_offsets) // planes
    sums = numbered(product(*(f.sums for f in on_data)))
    tall = tile_rows(r.machine, dot, vectors, crossed=crossed)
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
        partial_stride=4 * plan.panel if slice_steps < steps or max(sums) + 1 < points else 0,
        prefetch_bytes=ceil_div(panels.step_bytes, max(tiles // tall, 1)) if streams else 0,
        run_lines=lookahead.pace(r, plan, points * ceil_div(tiles, tall) * ceil_div(p.oc, plan.panel) * planes * steps),
        crossed=crossed,
        woven=crossed and r.machine.weaves,
    )
    widths = (round_up(n, r.lanes) for n in part_sizes(p.oc, plan.panel))
    specs = (
        _output_transform(r, plan, on_data, m_point),
        *(multiply._replace(n=n) for n in widths),
        TransformSpec(F32, transform, panels.point_bytes, point_bytes // 4, plain_store(F32, F32, 0)) if late else None,
    )
    tiled = phase._replace(kernel=(1, *phase.kernel[1:])) if planes > 1 else phase
    core = WinogradCore(r, plan, phase, Packer(panels))
    return core.finish(
        Tiler(p, plan.window, tiled, sizes, kernels.make(_input_transform(r, plan, on_data, v_point)), r.sums == S32),
        [spec and kernels.make(spec) for spec in specs],
        weight_offsets[:points],
        sums,
        [*chain(*product(on_data[1].feeds, on_data[2].feeds))] * on_data[0].products,
        trimmed_sizes(r, sizes),
        (4 * v_row, 4 * v_point, 4 * m_point),
        (planes, steps, slice_steps),
        overlaid,
    )
