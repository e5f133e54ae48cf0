"""Fused Winograd convolution: a task transforms its box's tiles, multiplies point by point, and transforms back."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from .._core import kernels
from .._core.dtypes import F32
from .._core.kernels import BrgemmSpec, Dot, Spread, TransformAxis, TransformSpec, plain_store, tile_rows
from .._core.packing import Packer
from .._core.panels import ceil_div, even_part, round_up
from . import staging
from .problem import Phase, Problem
from .request import CALL, Plan, Request
from .tiles import Tiler
from .toom_cook import POINTS, Filter, Matrix, minimal_filter, transform_axis
from .winograd_core import WinogradCore

MANY_CHANNELS = 16  # in and out; below this "auto" keeps the direct sum and its exact zeros
MOST_POINTS = 512  # in a tile
# On random data the largest error over the largest result is about 2e-8 * Filter.error * sqrt(24 + channels summed in
# one accumulator), so this budget keeps it near half of the 2e-5 that is promised.
ERROR_BUDGET = 460
SLICES = (256, 128, 64)  # input channels in one accumulator
LONGEST_EPILOGUE = 24  # instructions that are worth repeating for each output of a tile

Sizes = tuple[int, ...]


class Detail(NamedTuple):
    sizes: Sizes  # outputs in a tile, along z, y and x
    vectors: int


def applies(r: Request) -> bool:
    p = r.problem
    return r.sums == F32 and p.ic > 0 and all(phase.taps for phase in p.phases) and bool(_tile_sizes(r))


def _filters(p: Problem, phase: Phase, sizes: Sizes) -> list[Filter]:
    return [minimal_filter(*axis) for axis in zip(sizes, phase.kernel, p.stride, strict=True)]


@cache
def _axis_options(extent: int, taps: int, stride: int, dilation: int) -> list[tuple[int, int, int, float]]:
    """(size, tiles, products, error) of each tile size that needs fewer products than all smaller ones."""
    longest, options = ceil_div(taps, stride), [(1, extent, taps, 1.0)]
    if longest < 2 or (stride > 1 and dilation > 1):
        return options
    for size in range(2, max(POINTS) + 2 - longest):
        blocks, rest = divmod(extent, size * dilation)
        tiles, products = blocks * dilation + min(rest, dilation), taps + (size - 1) * min(stride, taps)
        if tiles * products < options[-1][1] * options[-1][2]:
            options.append((size, tiles, products, minimal_filter(size, taps, stride).error))
    return options


def _error_budget(r: Request, longest_slice: int) -> float:
    steps = even_part(r.problem.ic, longest_slice)
    rounded_anyway = r.problem.src.dtype.itemsize == r.problem.dst.dtype.itemsize == 2
    return ERROR_BUDGET * (4 if rounded_anyway else 1) / math.sqrt(24 + steps + r.problem.ic / steps)


def _slice(r: Request, filters: list[Filter]) -> int:
    error = math.prod(f.error for f in filters)
    return even_part(r.problem.ic, next((s for s in SLICES if error <= _error_budget(r, s)), SLICES[-1]))


def _tile_sizes(r: Request) -> list[Sizes]:
    """The accurate enough tile sizes, roughly the fastest first."""
    p, ranked = r.problem, []
    kernel = (max(phase.kernel[axis] for phase in p.phases) for axis in range(3))
    budget = _error_budget(r, SLICES[-1])
    streaming = 28 if r.fresh_weights else 5  # tiles whose arithmetic takes as long as their weights
    for z, y, x in product(*map(_axis_options, p.extent[1:], kernel, p.stride, p.dilation)):
        points = z[2] * y[2] * x[2]
        if z[0] * y[0] * x[0] > 1 and z[3] * y[3] * x[3] <= budget and points <= MOST_POINTS:
            ranked.append((points * (p.extent[0] * z[1] * y[1] * x[1] + streaming), (z[0], y[0], x[0])))
    return [sizes for _, sizes in sorted(ranked)]


def _transform_cycles(ins: list[int], outs: list[int]) -> float:
    """For one vector of channels: about a cycle for each point that an axis reads or writes."""
    passes = (
        math.prod(ins[:a]) * math.prod(outs[a + 1 :]) * (ins[a] + outs[a]) for a in range(3) if ins[a] * outs[a] > 1
    )
    return 0.7 * sum(passes) + math.prod(ins) + math.prod(outs)


def _plan(r: Request, sizes: Sizes) -> Plan | None:
    p, l2 = r.problem, r.machine.l2_bytes
    filters = [_filters(p, phase, sizes) for phase in p.phases]
    points = sum(math.prod(f.products for f in axes) for axes in filters)
    weight_bytes = sum(math.prod(len(f.distinct_weights) for f in axes) for axes in filters) * p.ic * p.oc * 4
    unit = (1, *(size * (d if size > 1 else 1) for size, d in zip(sizes, p.dilation, strict=True)))
    widest = min(ceil_div(p.oc, r.lanes), 4 if r.machine.registers > 16 else 2)

    # Transformed tiles should stay in L2 beside the weights; weights that cannot stay need many tiles to pay for them.
    tile_bytes = points * (p.ic + widest * r.lanes) * 4
    tiles = (
        max((l2 * 3 // 4 - weight_bytes) // tile_bytes, 12)
        if weight_bytes < l2 // 2
        else 28
        if weight_bytes < 16 * l2
        else 48
    )
    tiles = max(min(tiles, 3 * l2 // tile_bytes, 96), 6)
    box = r.fit(tiles * math.prod(sizes), unit)  # type: ignore[arg-type]
    counts = (c // u * (u // s) + min(c % u, u // s) for c, u, s in zip(box[1:], unit[1:], sizes, strict=True))
    tiles = box[0] * math.prod(counts)
    if tiles * tile_bytes > 8 << 20:
        return None

    base = staging.in_place(p)
    padded = p.padding_mode != "zeros" and p.pads()
    window = base if p.src.channels_last and not padded else staging.staged(base, box, F32, p.ic, False, padded, False)
    if window.staged and staging.buffer_bytes(window.image) > 4 << 20:
        return None

    def product_cycles(vectors: int) -> float:
        whole, rest = divmod(ceil_div(p.oc, r.lanes), vectors)
        return sum(n * r.gemm_cycles(Dot.F32, tiles, v, p.ic, 2) for n, v in ((whole, vectors), (1, rest)) if v)

    vectors = min(range(widest + (r.machine.registers == 16), 0, -1), key=product_cycles)
    panel = vectors * r.lanes
    several_stores = len(p.phases) > 1 and r.reads_result_sized_operand  # the guard may refuse a later phase
    apart = several_stores or len(r.epilogue.spec(0).program.code) > LONGEST_EPILOGUE
    tile = r.tile(box, min(panel, p.oc), False, apart)
    per_tile = 0.0
    for axes in filters:
        ins, products = [len(f.inputs[0]) for f in axes], [f.products for f in axes]
        per_tile += ceil_div(p.ic, r.lanes) * _transform_cycles(ins, products) + 3 * math.prod(ins) + 2 * CALL
        per_tile += ceil_div(p.oc, r.lanes) * _transform_cycles(products, list(sizes)) + ceil_div(p.oc, panel) * CALL
    per_box = (
        tiles * per_tile + points * product_cycles(vectors) + weight_bytes * (0.01 if weight_bytes > l2 // 2 else 0)
    )
    cycles = p.groups * (r.boxes(box) * per_box + r.packing_cycles(weight_bytes)) + r.moving_cycles(
        box, window, tile, p.groups
    )
    name = "winograd_f" + "x".join(map(str, dict.fromkeys(size for size in sizes if size > 1)))
    return Plan(name, cycles, box, window, tile, panel, 1, _core, Detail(sizes, vectors))


def candidates(r: Request) -> Iterator[Plan]:
    yield from filter(None, (_plan(r, sizes) for sizes in _tile_sizes(r)[:3]))


def _axes(r: Request, matrices: list[Matrix]) -> tuple[TransformAxis, ...]:
    axes = [transform_axis(matrix, r.machine.registers > 16) for matrix in matrices]
    return tuple(axis for axis in axes if axis.inputs * axis.outputs > 1) or (axes[0],)


def _core(r: Request, plan: Plan, phase: Phase) -> WinogradCore:
    p, window, (sizes, vectors) = r.problem, plan.window, plan.detail
    filters = _filters(p, phase, sizes)
    steps = [d if size > 1 else 1 for size, d in zip(sizes, p.dilation, strict=True)]
    counts = (c // (s * d) * d + min(c % (s * d), d) for c, s, d in zip(plan.box[1:], sizes, steps, strict=True))
    tiles = plan.box[0] * math.prod(counts)
    distinct = [f.distinct_weights for f in filters]
    panels = r.panels(phase, F32, 1, plan.panel, transform=_axes(r, distinct))
    rows = product(*([own.index(row) for row in f.weights] for f, own in zip(filters, distinct, strict=True)))
    weight_offsets = [((z * len(distinct[1]) + y) * len(distinct[2]) + x) * panels.point_bytes for z, y, x in rows]

    # V[point][tile][ic] and M[point][tile][panel]; an odd number of cache lines between points spreads them over L1.
    v_row = round_up(p.ic, 16) + (16 if p.ic % 256 == 0 else 0)
    v_point, m_point = ((ceil_div(tiles * row, 16) | 1) * 16 for row in (v_row, plan.panel))
    ragged_in, ragged_out = p.ic % r.lanes != 0, p.oc % r.lanes != 0
    forward = TransformSpec(
        window.image.dtype, _axes(r, [f.inputs for f in filters]), 0, v_point, plain_store(F32, F32, 0), ragged_in, True
    )
    back = TransformSpec(
        F32,
        _axes(r, [f.outputs for f in filters]),
        4 * m_point,
        0,
        r.store(plan.tile, 0, Spread.PER_COLUMN),
        ragged_out,
    )
    slice_steps = _slice(r, filters)
    tall = tile_rows(r.machine, Dot.F32, vectors)
    streams = panels.nbytes > r.machine.l2_bytes // 2
    multiply = BrgemmSpec(
        Dot.F32,
        m=0,
        n=plan.panel,
        k=slice_steps if p.ic % slice_steps == 0 else 0,
        tile_rows=min(tall, tiles),
        tile_columns=plan.panel,
        a_row_stride=4 * v_row,
        a_k_stride=4,
        b_k_stride=panels.step_bytes,
        b_tile_stride=0,
        epilogue=plain_store(F32, F32, plan.panel),
        b_padded=True,
        partial_stride=4 * plan.panel if slice_steps < p.ic else 0,
        prefetch_lines=ceil_div(4 * panels.step_bytes // 64, ceil_div(tiles, tall)) if streams else 0,
    )
    widths = (round_up(n, r.lanes) for n in (min(p.oc, plan.panel), p.oc % plan.panel or plan.panel))
    return WinogradCore(r, plan, phase, Packer(panels), [], [], skips=(False,) * 3, scratch_bytes=0).finish(
        Tiler(p, window, phase, sizes, kernels.make(forward)),
        [kernels.make(spec) for spec in (back, *(multiply._replace(n=n) for n in widths))],
        weight_offsets,
        (4 * v_row, 4 * v_point, 4 * m_point),
        slice_steps,
    )
