"""Turns a plan that multiplies first into its buffers, kernels and packed weights."""

import math
from functools import partial
from typing import Any, NamedTuple

from .._core import kernels, staging
from .._core.kernels import BrdgmmSpec, BrgemmSpec, Dot, Spread, plain_store
from .._core.layout import Box
from .._core.packing import Packer
from .._core.panels import Panels
from .._core.products import tile_rows
from .._core.sizes import ceil_div, even_part, odd_lines, part_sizes, round_up
from .._core.staging import Window
from . import lookahead, results
from .arrangements import Permute
from .direct_specs import fold_steps
from .problem import Phase
from .request import Plan, Request
from .shifted_core import ShiftedCore


class Detail(NamedTuple):
    dot: Dot
    along_rows: bool
    vectors: int  # in a tile of products
    piece: Box  # of the source, that is multiplied at a time
    reading: Window  # onto a piece


def column_count(r: Request) -> int:
    """A pixel's products: each stored tap's channels in turn."""
    return r.problem.stored_taps * r.problem.oc


def products_window(r: Request, plan: Plan) -> Window:
    """The planes that a plane of the box needs, with padding. Along rows, each has room for a whole last piece."""
    columns, (_, _, height, width) = column_count(r), plan.detail.piece
    window = staging.staged(plan.window, (1, 1, plan.box[2], plan.box[3]), r.sums, columns, padded=True)
    if not plan.detail.along_rows:
        return window
    depth, rows, pitch = window.image.size
    plane = odd_lines(round_up(rows, height) * pitch + width + r.lanes, 64 // r.sums.itemsize)
    image = window.image._replace(n_stride=depth * columns * plane, c_stride=plane, strides=(columns * plane, pitch, 1))
    return window._replace(image=image)


def _panels(r: Request, detail: Detail) -> Panels:
    p, dot, columns = r.problem, detail.dot, column_count(r)
    if p.transposed:
        order = (0, 2, 1, 3) if p.dst.blocked else (0, 2, 3, 1)
        arrange: Any = Permute((p.ic, p.oc // p.joined, p.stored_taps, p.joined), order)
    else:
        arrange = Permute((p.oc, p.ic, p.stored_taps), (1, 2, 0))
    width, survey = detail.vectors * r.lanes, dot if detail.along_rows and p.pads(1, 2) else None
    if detail.along_rows:  # a panel should stay in L1
        fitting = r.machine.l1_bytes // 2 // (p.ic * r.sums.itemsize)
        width = min(even_part(columns, fitting, tile_rows(r.machine, dot, detail.vectors)), columns)
    return Panels(r.w_dtype, dot.b_dtype, dot.group, columns, p.ic, 1, columns, width, survey=survey, arrange=arrange)


def _multiplying(r: Request, detail: Detail, panels: Panels, products: Window) -> BrgemmSpec:
    """For one piece, while it fetches the next."""
    dot, along_rows, vectors, piece, reading = detail
    size, tall, wide = dot.a_dtype.itemsize, tile_rows(r.machine, dot, vectors), vectors * r.lanes
    store = plain_store(r.sums, r.sums, products.image.c_stride if along_rows else products.steps[3])
    form = partial(BrgemmSpec, dot, k=panels.steps, tile_columns=wide, epilogue=store)
    if along_rows:
        n = round_up(math.prod(piece), r.lanes)
        spec = form(
            m=panels.columns * (panels.panels == 1),
            n=n,
            tile_rows=tall,
            a_row_stride=size,
            a_k_stride=panels.step_bytes,
            b_k_stride=size * reading.image.c_stride,
            b_tile_stride=size * wide,
        )
        tiles = panels.columns / tall * n / wide
    else:
        tall = min(tall, piece[3], r.machine.lines_held(size * reading.steps[3]))
        spec = form(
            m=0,
            n=panels.columns,
            tile_rows=tall,
            a_row_stride=size * reading.steps[3],
            a_k_stride=size * dot.group,
            b_k_stride=panels.step_bytes,
            b_tile_stride=panels.panel_bytes,
            b_padded=True,
            a_stack_stride=size * reading.steps[2],
            dst_stack_stride=products.steps[2],
            fold=1 if panels.columns // r.lanes % vectors else fold_steps(r, panels.columns, panels.steps, 1),
        )
        tiles = piece[2] * ceil_div(piece[3], tall) * panels.panels
    fetched = lookahead.Footprint(staging.pointwise(r.problem.src)).ahead(piece, r.problem.ic)
    return spec._replace(run_lines=lookahead.run_lines(1.2 * fetched, tiles * spec.k, lookahead.FASTEST_PACE))


def _adding(r: Request, plan: Plan, phase: Phase, products: Window) -> tuple[list[BrdgmmSpec], list[int]]:
    """A phase's kernels for a whole box and the last, with weights of 1; and the offset of each row of its taps."""
    p, size, width, along_rows = r.problem, r.sums.itemsize, phase.kernel[2] or 1, plan.detail.along_rows
    places = phase.batch(products)[1]
    offsets = [at + tap * p.oc * products.image.c_stride * size for at, tap in zip(places, phase.taps, strict=True)]
    apart = (offsets[1] - offsets[0]) // size if offsets and width > 1 else 1
    axis, channel = (2, Spread.PER_CALL) if along_rows else (3, Spread.PER_COLUMN)
    store = results.store(r, plan.tile, plan.tile.steps[axis], channel)
    spec = BrdgmmSpec(r.sums, r.sums, 0, p.oc, size, store, width, products.steps[axis], apart, b_period=1)
    if not along_rows:
        return [spec, spec], offsets[::width]
    return [spec._replace(n=n, strips=4) for n in part_sizes(phase.size[2], plan.box[3])], offsets[::width]


def make_core(r: Request, plan: Plan, phase: Phase) -> ShiftedCore | None:
    """The first phase's makes them all."""
    p, detail = r.problem, plan.detail
    if phase != p.phases[0]:
        return None
    products, panels = products_window(r, plan), _panels(r, detail)
    multiply, adders = _multiplying(r, detail, panels, products), []
    for each in p.phases:
        specs, offsets = _adding(r, plan, each, products)
        adders.append((*map(kernels.make, specs), offsets, each.size, each.origin(plan.tile)))
    whole = phase._replace(offset=(0, 0, 0), size=p.extent[1:])
    core = ShiftedCore(r, plan, whole, Packer(panels))
    return core.finish(p.src, detail, products, kernels.make(multiply), multiply.run_lines > 0, adders)
