"""Winograd's minimal filters, transposed: F(3, 4) where the forward pass has F(4, 3).

A task transforms a box's tiles of x and of dy, sums their products over the tiles at each point, and transforms that
sum back into taps.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import islice, product
from typing import NamedTuple

from ..._core import kernels
from ..._core.dtypes import F32
from ..._core.kernels import BrgemmSpec, Dot, TransformSpec, plain_store, tile_rows
from ..._core.panels import ceil_div, round_up
from .. import staging
from ..problem import Problem
from ..request import CALL, Request
from ..staging import Window
from ..tiles import Tiler
from ..toom_cook import Filter, Matrix, minimal_filter
from ..winograd import MOST_POINTS, Sizes, axis_options, tile_count, transform_axes, transform_cycles
from . import split
from .split import Plan, Sums, dy_problem
from .winograd_core import WinogradCore

LARGEST_ERROR = 45  # times that of a direct sum over 64 tiles: about 1.5e-5 of the largest result
TILE_COUNTS = (24, 32, 48, 64, 96, 128, 192)  # in a box
LARGEST_SCRATCH = 5 << 20
FORWARD_COST = 1.8  # of a transform whose input and output lie beyond L1, over that of one within
SPILLED_BYTE = 0.008  # cycles


class Axis(NamedTuple):
    """taps = back @ m, where m[k] sums (x_rows @ x)[i] * (dy_rows @ dy)[j] over the pairs (i, j) of terms[k]."""

    x_rows: Matrix
    dy_rows: Matrix
    back: Matrix
    terms: tuple[tuple[tuple[int, int], ...], ...]
    errors: tuple[float, float]  # as Filter.error, for random dy and for constant dy


class Detail(NamedTuple):
    sizes: Sizes  # pixels of dy in a tile, along z, y and x
    tiles: int  # in a box
    rows: int  # input channels that are multiplied and transformed back at a time
    block: int  # input channels that lie together in V


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@cache
def _axis(size: int, taps: int, stride: int) -> Axis:
    """Equal rows for dy are computed once, and products that go back alike share a sum."""
    forward = minimal_filter(size, taps, stride)
    f = Filter(forward.inputs, _transposed(forward.outputs), _transposed(forward.weights))
    level = f._replace(weights=tuple((sum(row),) for row in f.weights))
    dy_rows, columns = f.distinct_weights, forward.distinct_weights
    terms = tuple(
        tuple((i, dy_rows.index(f.weights[i])) for i, row in enumerate(forward.weights) if row == column)
        for column in columns
    )
    return Axis(f.inputs, dy_rows, _transposed(columns), terms, (f.error, level.error / math.sqrt(size)))


def _axes(p: Problem, sizes: Sizes) -> list[Axis]:
    return [_axis(*axis) for axis in zip(sizes, p.phases[0].kernel, p.stride, strict=True)]


def _is_accurate(axes: list[Axis], tiles: int) -> bool:
    error = max(map(math.prod, zip(*(axis.errors for axis in axes), strict=True)))
    return error * math.sqrt(max(tiles, 40) / 64) <= LARGEST_ERROR


def _is_lean(r: Request, axis: Axis) -> bool:
    """Whether the transforms fit the registers."""
    programs = (transform_axes(r, [matrix])[0].program for matrix in (axis.x_rows, axis.dy_rows, axis.back))
    return all(program.slots <= r.machine.registers - 3 for program in programs)


def _tile_sizes(r: Request) -> Iterator[Sizes]:
    """The accurate enough tile sizes, roughly the fastest first."""
    p, ranked = r.problem, []
    for options in product(*map(axis_options, [False] * 3, p.extent[1:], p.phases[0].kernel, p.stride, p.dilation)):
        sizes, tiles, points, _ = zip(*options, strict=True)
        if max(sizes) > 1 and math.prod(points) <= MOST_POINTS:
            ranked.append((math.prod(points) * (p.extent[0] * math.prod(tiles) + 8), sizes))
    for _, sizes in sorted(ranked):
        axes = _axes(p, sizes)
        if _is_accurate(axes, 0) and all(_is_lean(r, axis) for axis in axes):
            yield sizes


def _plans(r: Request, sums: Sums, sizes: Sizes) -> Iterator[Plan]:
    p, axes, vectors, l2 = r.problem, _axes(r.problem, sizes), sums.panel // r.lanes, r.machine.l2_bytes
    inputs, taps = [len(a.x_rows[0]) for a in axes], list(p.phases[0].kernel)
    v, u, m = ([len(getattr(a, name)) for a in axes] for name in ("x_rows", "dy_rows", "terms"))
    x_vector, dy_vector = transform_cycles(inputs, v), transform_cycles(list(sizes), u) + math.prod(sizes)
    x_vector, dy_vector = FORWARD_COST * x_vector, FORWARD_COST * dy_vector
    back_vector = transform_cycles(m, taps) + p.taps
    v_points, u_points, m_points = map(math.prod, (v, u, m))
    most_rows = next((rows for rows in (64, 32) if 4 * m_points * rows * sums.panel <= l2), 16)
    n, z, y, x = (1, *(size * (d if size > 1 else 1) for size, d in zip(sizes, p.dilation, strict=True)))
    for box in dict.fromkeys(r.fit(tiles * math.prod(sizes), (n, z, y, x)) for tiles in TILE_COUNTS):
        tiles, all_tiles = (tile_count(r, extent, sizes) for extent in (box, p.extent))
        for part in split.parts(sums, r.lanes, 256) if _is_accurate(axes, tiles) else ():
            oc, rows = part.oc(sums), min(part.ic, most_rows)
            block = min(round_up(part.ic, 16), 64)
            v_bytes, u_bytes = 4 * tiles * v_points * part.ic, 4 * tiles * u_points * oc
            m_bytes, u_panel_bytes = 4 * m_points * rows * sums.panel, u_bytes / part.panels
            if v_bytes + u_bytes + m_bytes > LARGEST_SCRATCH:
                continue
            per_tile = ceil_div(part.ic, r.lanes) * x_vector + ceil_div(oc, r.lanes) * dy_vector
            per_tile += 3 * math.prod(inputs) + (3 + ceil_div(part.ic, block) + 2 * part.panels) * CALL
            multiply = m_points * r.gemm_cycles(Dot.F32, rows, vectors, tiles * v_points / m_points, 1.2)
            blocks = part.ic / rows * oc / sums.widths[0]
            cycles = tiles * per_tile + blocks * (multiply + rows * vectors * back_vector)
            # What does not stay in L2 is written out, and read back for each use.
            spilled = _spill(v_bytes + u_bytes + m_bytes + 4 * p.taps * part.ic * oc, l2)
            traffic = spilled * (v_bytes * (1 + part.panels) + 2 * u_bytes)
            traffic += _spill(u_panel_bytes + m_bytes + v_bytes * rows / part.ic, l2) * u_panel_bytes * blocks
            cycles = (cycles + traffic * SPILLED_BYTE) * part.groups
            windows = []
            for q, channels in zip((p, dy_problem(p)), part.channels(sums), strict=True):
                base = staging.in_place(q)
                windows.append(
                    base if q.src.channels_last else staging.staged(base, box, F32, channels, False, False, False)
                )
                cycles += split.fetch_cycles(r, q, box, windows[-1], channels)
            if split.fits(*windows):
                cycles *= (0.8 * all_tiles / tiles + 0.2 * r.boxes(box)) * part.count(sums)
                name = "winograd_f" + "x".join(map(str, dict.fromkeys(size for size in sizes if size > 1)))
                yield Plan(
                    name,
                    box,
                    windows[0],
                    windows[1],
                    sums,
                    part,
                    _core,
                    Detail(sizes, tiles, rows, block),
                    True,
                    cycles,
                )


def _spill(nbytes: float, cache_bytes: int) -> float:
    return min(max(nbytes / cache_bytes - 0.7, 0), 1)


def candidates(r: Request) -> Iterator[Plan]:
    p = r.problem
    if r.sums != F32:
        return
    merge = split.merges(p, r.lanes)[-1]
    ic, oc = merge * p.ic, merge * p.oc
    sums = Sums(F32, p.groups // merge, ic, oc, p.taps, split.panel_vectors(r, 48, oc) * r.lanes, merge)
    for sizes in islice(_tile_sizes(r), 5):
        yield from _plans(r, sums, sizes)


def _core(r: Request, plan: Plan) -> WinogradCore:
    p, sums, part, (sizes, tiles, rows, block) = r.problem, plan.sums, plan.part, plan.detail
    axes, panel = _axes(p, sizes), sums.panel

    # V[block][point][tile][ic], U[panel][point][tile][oc] and M[point][ic][oc]. An odd number of cache lines between
    # points spreads them over L1.
    v_point, u_point, m_point = ((ceil_div(size, 16) | 1) * 16 for size in (tiles * block, tiles * panel, rows * panel))
    v, u = ([len(getattr(axis, name)) for axis in axes] for name in ("x_rows", "dy_rows"))
    terms = [
        [
            (((z[0] * v[1] + y[0]) * v[2] + x[0]) * 4 * v_point, ((z[1] * u[1] + y[1]) * u[2] + x[1]) * 4 * u_point)
            for z, y, x in product(*point)
        ]
        for point in product(*(axis.terms for axis in axes))
    ]

    def transform(window: Window, matrices: list[Matrix], stride: int, channels: int) -> TransformSpec:
        dtype, store, ragged = window.image.dtype, plain_store(F32, F32, 0), channels % r.lanes != 0
        ahead = 0 if window.staged else sizes[2] * p.dilation[2] * window.steps[3] * dtype.itemsize
        return TransformSpec(dtype, transform_axes(r, matrices), 0, stride, store, ragged, True, src_ahead=ahead)

    forward = transform(plan.x, [axis.x_rows for axis in axes], v_point, math.gcd(sums.ic, part.ic))
    dy_forward = transform(plan.dy, [axis.dy_rows for axis in axes], u_point, sums.oc)
    total = transform(plan.dy, [((1.0,) * size,) for size in sizes], 1, sums.oc)._replace(measure=False, src_ahead=0)
    back = TransformSpec(F32, transform_axes(r, [a.back for a in axes]), 4 * m_point, sums.ic * panel, sums.adding())
    tall = min(tile_rows(r.machine, Dot.F32, panel // r.lanes), rows)
    store = plain_store(F32, F32, panel)
    multiply = BrgemmSpec(Dot.F32, 0, panel, 0, tall, panel, 4, 4 * block, 4 * panel, 0, store, offsets=True)
    specs = [total, back, *(multiply._replace(n=width) for width in sums.widths)]
    specs += [sums.column_sum(Dot.F32, width, 4 * panel, False) for width in sums.widths]
    tilers = [
        Tiler(
            q._replace(groups=1, src=q.src._replace(channels=channels)), window, q.phases[0], sizes, kernels.make(spec)
        )
        for q, window, channels, spec in (
            (p, plan.x, part.ic, forward),
            (dy_problem(p), plan.dy, part.oc(sums), dy_forward),
        )
    ]
    strides = (4 * v_point * math.prod(v), 4 * u_point, 4 * u_point * (math.prod(u) + 1), 4 * m_point)
    return WinogradCore(plan, *tilers, list(map(kernels.make, specs)), terms, strides)
