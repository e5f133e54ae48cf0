"""Plans that use the minimal filters of filters.py.

A task transforms a box's tiles of x and of dy, sums their products over the tiles at each point, and transforms that
sum back into taps.

A strided layer with few input channels is first made one of stride 1, whose channels are the pixels within a stride:
7x7 taps at stride 2 on 3 channels become 4x4 taps on 12.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice, product
from typing import NamedTuple

from ..._core import kernels, staging
from ..._core.dtypes import F32
from ..._core.kernels import BrgemmSpec, Dot, TransformSpec, plain_store
from ..._core.layout import Box, triple
from ..._core.products import tile_rows
from ..._core.sizes import ceil_div, odd_lines, round_up
from ..._core.staging import Window
from ..costs import CALL, gemm_cycles
from ..lookahead import run_lines
from ..problem import Phase, Problem
from ..request import Request
from ..tiles import Tiler
from ..tiling import Sizes, algorithm_name, tile_count
from ..toom_cook import Matrix
from ..winograd_specs import transform_axes
from . import reading, split
from .filters import axes_of, is_accurate, tile_sizes, transform_cycles
from .reading import Reader, dy_problem
from .split import Plan, Sums
from .winograd_core import PhasedCore, WinogradCore

TILE_COUNTS = (28, 48, 64, 112, 192)  # in a box
SIZES_TRIED = 3
LARGEST_SCRATCH = 6 << 20  # bytes
BLOCK = 64  # input channels that lie together in V
SPILLED_BYTE = 0.008  # cycles


class Tiling(NamedTuple):
    """What a core needs to know."""

    sizes: Sizes  # pixels of dy in a tile, along z, y and x
    rows: int  # input channels that are multiplied and transformed back at a time
    block: int  # input channels that lie together in V
    strides: tuple[int, int, int]  # in bytes, between V's blocks, U's panels and M's points
    fetches: bool  # the next box
    places: list[list[int]]
    terms: list[list[tuple[int, int]]]  # for each point, the offsets into V and U of the products that it sums


def _phased(p: Problem) -> tuple[Problem, Problem]:
    """`p` with its taps rounded up to whole strides, and the problem of stride 1 that has its phases as channels."""
    phase = p.phases[0]
    kernel = triple(tuple(map(ceil_div, phase.kernel, p.stride)))
    before = triple(tuple(b // s for b, s in zip(phase.before, p.stride, strict=True)))
    size = tuple(ceil_div(b + i, s) - b // s for b, i, s in zip(phase.before, p.src.size, p.stride, strict=True))
    rounded = phase._replace(kernel=triple(tuple(k * s for k, s in zip(kernel, p.stride, strict=True))))
    src = p.src._replace(channels=p.ic * math.prod(p.stride), size=triple(size))
    gathered = Phase((0, 0, 0), phase.size, kernel, before, tuple(range(math.prod(kernel))))
    return p._replace(phases=(rounded,)), p._replace(src=src, stride=(1, 1, 1), phases=(gathered,))


def _refused_share(p: Problem, sizes: Sizes, box: Box) -> float:
    """Of the pixels. The guard refuses a box if in each of its tiles some tap meets padding alone."""
    phase, kept = p.phases[0], 1.0
    for axis in (axis for axis in range(3) if sizes[axis] > 1):
        length, extent = box[1 + axis], phase.size[axis]
        first = length * (reading.reached(p, axis, 0)[0] >= length)
        last = (extent - 1) % length + 1
        last *= reading.reached(p, axis, phase.kernel[axis] - 1)[1] <= extent - last
        kept *= max(1 - (first + last) / extent, 0)
    return 1 - kept


def _plans(r: Request, p: Problem, readers: list[Reader], sums: Sums, sizes: Sizes) -> Iterator[Plan]:
    axes, lanes, vectors, l2 = axes_of(p, sizes), r.lanes, sums.panel // r.lanes, r.machine.l2_bytes
    phases, (x_rows, dy_rows, back, terms, _) = p.ic // r.problem.ic, zip(*axes, strict=True)
    x_vector, back_vector = transform_cycles(x_rows), transform_cycles(back)
    dy_vector = transform_cycles(dy_rows) + math.prod(sizes)
    v_points, u_points, m_points = (math.prod(map(len, rows)) for rows in (x_rows, dy_rows, terms))
    most_rows = next((rows for rows in (64, 32) if phases > 1 or 4 * m_points * rows * sums.panel <= l2), 16)
    n, z, y, x = (1, *(size * (d if size > 1 else 1) for size, d in zip(sizes, p.dilation, strict=True)))
    name = algorithm_name(sizes)
    parts, all_tiles = list(split.parts(sums, lanes, 64, 256)), tile_count(r, p.extent, sizes)
    windows = partial(reading.windows, readers)
    counts = [min(tiles, all_tiles) for tiles in TILE_COUNTS] + [all_tiles * 2 // 3] * (all_tiles <= TILE_COUNTS[0])
    for box in dict.fromkeys(r.fit(tiles * math.prod(sizes), (n, z, y, x)) for tiles in dict.fromkeys(counts)):
        tiles = tile_count(r, box, sizes)
        boxes, steps = 0.8 * all_tiles / tiles + 0.2 * r.boxes(box), tiles * v_points / m_points
        redone = _refused_share(p, sizes, box) * p.pixels * sums.taps * sums.ic * p.dst.channels / lanes
        multiply = cache(partial(gemm_cycles, r, Dot.F32, vectors=vectors, k=steps, b_load=1.2))
        fetch = [cache(partial(reader.cycles, box)) for reader in readers]
        for part in parts if is_accurate(axes, tiles) else ():
            ic, oc, channels = part.ic * phases, part.oc(sums), part.channels(sums)
            rows, block = min(ic, most_rows), min(round_up(ic, 16), BLOCK)
            v_bytes, u_bytes = 4 * tiles * v_points * round_up(ic, block), 4 * tiles * u_points * oc
            m_bytes, u_panel_bytes = 4 * m_points * rows * sums.panel, u_bytes / part.panels
            if (
                v_bytes + u_bytes + m_bytes + sum(map(Reader.buffer_bytes, readers, (box, box), channels))
                > LARGEST_SCRATCH
            ):
                continue
            per_tile = ceil_div(ic, lanes) * x_vector + ceil_div(oc, lanes) * dy_vector
            per_tile += 3 * v_points + (4 + ceil_div(ic, block) + part.panels) * CALL
            blocks = ic / rows * oc / sums.widths[0]
            cycles = tiles * per_tile + blocks * (m_points * multiply(rows) + rows * vectors * back_vector)
            # What does not stay in L2 is written out, and read back for each use.
            spilled = r.machine.spilled(v_bytes + u_bytes + m_bytes + 4 * sums.taps * part.ic * oc)
            traffic = spilled * (v_bytes * (1 + part.panels) + 2 * u_bytes)
            traffic += r.machine.spilled(u_panel_bytes + m_bytes + v_bytes * rows / ic) * u_panel_bytes * blocks
            cycles = (cycles + traffic * SPILLED_BYTE) * part.groups + fetch[0](channels[0]) + fetch[1](channels[1])
            cycles += (phases > 1) * 3 * phases * math.prod(box)
            core = partial(_core, readers, p, sizes, tiles, rows, block)
            yield Plan(name, r, sums, part, box, cycles * boxes * part.count(sums) + redone, windows, core)


def candidates(r: Request, forced: bool) -> Iterator[Plan]:
    """Unless `forced`, only for many channels."""
    p, phases = r.problem, math.prod(r.problem.stride)
    if not (forced or r.has_many_channels):
        return
    ways = [(p, reading.channels_last(r, p, F32))]
    if 1 < phases <= BLOCK // p.ic and p.groups == 1 and p.dilation == (1, 1, 1):
        rounded, gathered = _phased(p)
        ways.append((gathered, Reader(r, rounded, F32, padded=True)))
    for q, x in ways if r.sums == F32 else ():
        merge, readers = split.merges(p, r.lanes)[-1], [x, reading.channels_last(r, dy_problem(p), F32)]
        ic, oc = merge * p.ic, merge * p.oc
        sums = Sums(F32, p.groups // merge, ic, oc, p.taps, split.panel_vectors(r, 48, oc) * r.lanes, merge)
        for sizes in islice(tile_sizes(q), SIZES_TRIED):
            yield from _plans(r, q, readers, sums, sizes)


def _places(p: Problem, tiled: Problem, tap_size: int) -> list[list[int]]:
    """For each phase, where the taps of `tiled` lie among those of `p`. Those that rounding added lie nowhere."""
    stride = [own // left for own, left in zip(p.stride, tiled.stride, strict=True)]
    numbers = {tap: i * tap_size for i, tap in enumerate(product(*map(range, p.phases[0].kernel)))}
    ends = [k * s for k, s in zip(tiled.phases[0].kernel, stride, strict=True)]
    return [
        [numbers.get(tap, -1) for tap in product(*map(range, first, ends, stride))]
        for first in product(*map(range, stride))
    ]


def _gathered_window(p: Problem, box: Box, run: int) -> Window:
    """It holds the padding too, but the guard must know which pixels are that."""
    window = staging.staged(p.in_place(), box, F32, round_up(p.ic + -run % 4, 16), padded=True)
    return window._replace(padded=False)


def _core(
    readers: list[Reader], p: Problem, sizes: Sizes, tiles: int, rows: int, block: int, plan: Plan
) -> WinogradCore:
    r, sums, part, axes = plan.request, plan.sums, plan.part, axes_of(p, sizes)
    panel, phases = sums.panel, p.ic // r.problem.ic
    x = _gathered_window(p, plan.box, r.problem.stride[2] * part.ic) if phases > 1 else plan.x

    # V[block][point][tile][ic], U[panel][point][tile][oc] and M[point][ic][oc]. An odd number of cache lines between
    # points spreads them over L1.
    v_point, u_point, m_point = (odd_lines(size, 16) for size in (tiles * block, tiles * panel, rows * panel))
    v, u = [len(axis.x_rows) for axis in axes], [len(axis.dy_rows) for axis in axes]
    terms = [
        [
            (((z[0] * v[1] + y[0]) * v[2] + x[0]) * 4 * v_point, ((z[1] * u[1] + y[1]) * u[2] + x[1]) * 4 * u_point)
            for z, y, x in product(*point)
        ]
        for point in product(*(axis.terms for axis in axes))
    ]
    strides = (4 * v_point * math.prod(v), 4 * u_point * math.prod(u), 4 * m_point)

    def tiler(q: Problem, window: Window, matrices: list[Matrix], stride: int, channels: int, total: int) -> Tiler:
        dtype, store = window.image.dtype, plain_store(F32, F32, 0)
        tail = total % r.lanes if channels % r.lanes == 0 or channels == total else -1
        ahead = 0 if window.staged else sizes[2] * p.dilation[2] * window.steps[3] * dtype.itemsize
        spec = TransformSpec(dtype, transform_axes(r, matrices), 0, stride, store, tail, measure=True, src_ahead=ahead)
        q = q._replace(groups=1, src=q.src._replace(channels=channels))
        return Tiler(q, window, q.phases[0], sizes, kernels.make(spec))

    tall = min(tile_rows(r.machine, Dot.F32, panel // r.lanes), rows)
    held = strides[0] * ceil_div(part.ic, block) + strides[1] * part.panels + len(terms) * strides[2]
    row_tiles = len(terms) * part.groups * part.panels * ceil_div(part.ic * phases, rows) * ceil_div(rows, tall)
    lines = run_lines(reading.ahead(readers, plan, held), row_tiles * tiles)
    store = plain_store(F32, F32, panel)
    multiply = BrgemmSpec(
        Dot.F32,
        m=0,
        n=panel,
        k=0,
        tile_rows=tall,
        tile_columns=panel,
        a_row_stride=4,
        a_k_stride=4 * block,
        b_k_stride=4 * panel,
        b_tile_stride=0,
        epilogue=store,
        offsets=True,
    )
    ones = transform_axes(r, [((1.0,) * size,) for size in sizes])
    specs = [
        TransformSpec(plan.dy.image.dtype, ones, 0, 1, sums.adding(0), sums.oc % r.lanes),
        TransformSpec(F32, transform_axes(r, [axis.back for axis in axes]), 4 * m_point, 0, sums.adding(0)),
        *(multiply._replace(n=width, run_lines=lines) for width in sums.widths),
    ]
    arguments = (
        plan,
        Tiling(sizes, rows, block, strides, lines > 0, _places(r.problem, p, part.ic * panel), terms),
        tiler(p, x, [axis.x_rows for axis in axes], v_point, part.ic * phases, sums.ic * phases),
        tiler(dy_problem(p), plan.dy, [axis.dy_rows for axis in axes], u_point, part.oc(sums), sums.oc),
        list(map(kernels.make, specs)),
    )
    return PhasedCore(*arguments, x.image) if phases > 1 else WinogradCore(*arguments)
