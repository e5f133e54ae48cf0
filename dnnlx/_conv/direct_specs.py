"""Turns a direct plan into the kernels, tables and packed weights of one phase."""

import math
from typing import NamedTuple

from .._core import kernels
from .._core.dnnlx_jit import LONGEST_EPILOGUE
from .._core.dtypes import F32, S32
from .._core.kernels import BrgemmSpec, Dot, RowRange, Spread
from .._core.layout import Triple
from .._core.packing import Packer
from .._core.panels import Panels
from .._core.products import tile_rows, uses_amx
from .._core.sizes import ceil_div, even_part, part_sizes, round_up
from . import lookahead, results
from .cores import DirectCore
from .problem import Phase
from .request import Packing, Plan, Request

LONGEST_SUM = 4096  # steps in one accumulator; longer sums go in two levels, which keeps them accurate
SHORTEST_FETCHING = 3  # steps in a term, under which it would wait for its turn in the list of runs


class Detail(NamedTuple):
    dot: Dot
    along_rows: bool
    vectors: int  # in a tile
    merged: bool = False  # a kernel row's taps and channels are adjacent, and form one k
    skips_rows: bool = False  # leaves out the taps that meet padding along z and y
    clips: bool = False  # the kernel leaves out the padding at the ends of a row
    trims: bool = False  # each tile leaves out the taps along x that meet only the staged padding


class Chunks(NamedTuple):
    """A kernel call sums some taps, or a slice of one tap's k, so that its weights stay in L2 while the box passes."""

    steps: int
    slice_steps: int
    taps: int


def zips_rows(r: Request) -> bool:
    """Whether two pixels share each vector of sums, as the kernel arranges for one input channel and a few outputs."""
    p = r.problem
    return r.sums == F32 and p.src.channels == p.stride[2] == 1 and 2 < p.oc <= r.lanes // 2


def fold_steps(r: Request, columns: int, steps: int, batch: int) -> int:
    """How many steps of k share the lanes of a last vector that few output channels would leave mostly empty."""
    last = (columns - 1) % r.lanes + 1
    if zips_rows(r):
        return 1
    if columns == r.lanes == 16 and steps % 2 == 0 and steps * batch >= 32:
        return 2  # a tile one vector wide waits on its broadcasts, and this halves them
    folds = (fold for fold in (1, 2, 4, 8, 16) if fold == 1 or fold * last <= r.lanes)
    return min(folds, key=lambda fold: batch * (steps // fold + steps % fold) + 5 * (fold.bit_length() - 1))


def _may_fold(r: Request, detail: Detail, columns: int) -> bool:
    """After whole vectors, it is faster for rows to share the last one, which those of a clipped tile cannot."""
    return not detail.along_rows and (columns <= r.lanes or detail.clips)


def _packed_width(r: Request, dot: Dot, panel: int) -> int:
    """The columns in a step of packed weights: so few that one load brings a deep fold's steps, where that applies.

    Other loads then run on into the next steps, so a vector of memory must follow the last.
    """
    narrow = r.problem.oc <= r.lanes // 4 and not uses_amx(r.machine, dot, r.problem.pixels)
    return 1 << (r.problem.oc - 1).bit_length() if narrow else panel


def _prefetched_bytes(r: Request, plan: Plan, panels: Panels, tiles: int) -> int:
    """Of large weights, for a step of k in each of a row's `tiles`."""
    if plan.detail.along_rows or plan.packing == Packing.LATE or panels.nbytes <= r.machine.l2_bytes // 8:
        return 0
    return min(ceil_div(panels.step_bytes, tiles * math.prod(plan.box[:3])), 128)


def _tiles(r: Request, plan: Plan, spec: BrgemmSpec) -> int:
    """In a box, for all the groups of a task."""
    rows, columns = (r.problem.oc, plan.box[3]) if plan.detail.along_rows else (plan.box[3], r.problem.oc)
    in_row = ceil_div(rows, spec.tile_rows) * ceil_div(columns, spec.tile_columns)
    return r.groups(plan) * math.prod(plan.box[:3]) * in_row


def _spec(r: Request, plan: Plan, panels: Panels, chunks: Chunks) -> BrgemmSpec:
    """For a whole panel and a whole row of a box."""
    window, tile, (dot, along_rows, vectors, *_) = plan.window, plan.tile, plan.detail
    size, read = dot.a_dtype.itemsize, window.image.dtype if along_rows else dot.a_dtype
    if along_rows:
        rows, columns, store = plan.panel, plan.box[3], results.store(r, tile, tile.image.c_stride, Spread.PER_ROW)
        a_row, a_k, b_k = size, panels.step_bytes, read.itemsize * window.image.c_stride
    else:
        rows, columns = plan.box[3], plan.panel
        store = results.store(r, tile, tile.steps[3], Spread.PER_COLUMN, plan.compensated)
        a_row, a_k, b_k = size * window.steps[3], size * dot.group, panels.step_bytes
    tall = min(tile_rows(r.machine, dot, vectors), rows, r.machine.lines_held(a_row))
    chunked = chunks.slice_steps < chunks.steps or chunks.steps * chunks.taps < panels.steps * panels.points
    return BrgemmSpec(
        dot,
        m=0,
        n=columns,
        k=chunks.slice_steps if chunks.steps % chunks.slice_steps == 0 else 0,
        tile_rows=tall,
        tile_columns=vectors * r.lanes,
        a_row_stride=a_row,
        a_k_stride=a_k,
        b_k_stride=b_k,
        b_tile_stride=vectors * r.machine.vector_bytes * read.itemsize // size,
        b_type=F32 if read == dot.a_dtype else read,
        epilogue=store._replace(stream=plan.streams),
        b_padded=not along_rows,
        offsets=True,
        partial_stride=round_up(columns * r.sums.itemsize, 64) if chunked else 0,
        prefetch_bytes=_prefetched_bytes(r, plan, panels, ceil_div(rows, tall)),
        prefetch_dst=results.prefetches(r, tile),
    )


def _terms(r: Request, plan: Plan, phase: Phase, panels: Panels) -> tuple[list[Triple], list[tuple[int, int]], int]:
    """Each term's tap and its offsets into A and B, and a term's steps of k. Each block of channels is a term."""
    places, inputs = phase.batch(plan.window, (1, 1, panels.merge))
    starts = plan.window.image.block_offsets(r.problem.ic)
    inputs, blocks = [at + start for at in inputs for start in starts], len(starts)
    weights = [term * panels.point_bytes // blocks for term in range(len(inputs))]
    pairs = list(zip(*((weights, inputs) if plan.detail.along_rows else (inputs, weights)), strict=True))
    return [place for place in places for _ in range(blocks)], pairs, panels.steps // blocks


def _chunks(r: Request, panels: Panels, terms: int, steps: int, together: int, may_slice: bool) -> Chunks:
    most = min(LONGEST_SUM, max(r.machine.l2_bytes // 3 // panels.step_bytes, 64))
    slice_steps = even_part(steps, most // together) if may_slice else max(steps, 1)
    return Chunks(steps, slice_steps, even_part(terms, most // slice_steps, together))


def _lags(r: Request, plan: Plan, spec: BrgemmSpec, panels: Panels) -> bool:
    """Whether each epilogue runs among the next tile's products. Tiles are then half as tall, so B must stay in L1."""
    program, plain = spec.epilogue.program, not (spec.present or spec.partial_stride or r.problem.oc % r.lanes)
    light = 2 < program.length <= LONGEST_EPILOGUE and program.slots <= 6
    shallow = spec.dot == Dot.U8S8 and 16 * panels.step_bytes <= panels.panel_bytes <= r.machine.l1_bytes // 2
    several_tiles = plan.detail.vectors == 4 and plan.box[3] >= 2 * spec.tile_rows
    return r.machine.adds_beside_dots and plain and light and shallow and several_tiles


def make_core(r: Request, plan: Plan, phase: Phase) -> DirectCore:
    p, window, (dot, along_rows, _, merged, skips_rows, clips, trims) = r.problem, plan.window, plan.detail
    merge = phase.kernel[2] if merged and phase.taps else 1
    survey = dot if plan.compensated or r.multiplies_padding(window) else None
    width = plan.panel if along_rows else _packed_width(r, dot, plan.panel)
    panels = r.panels(phase, dot.b_dtype, dot.group, width, merge=merge, survey=survey)
    places, pairs, steps = _terms(r, plan, phase, panels)
    present = tuple(RowRange(*p.outputs_reached(phase, 2, tap)) for tap in range(phase.kernel[2] * clips))
    may_overread = window.spare_channel or (window.staged and r.sums == S32)
    last_bytes = 0 if may_overread else merge * p.ic % dot.group * dot.a_dtype.itemsize
    chunks = _chunks(r, panels, len(pairs), steps, len(present) or 1, bool(pairs) and not last_bytes)
    skips = (skips_rows, skips_rows, trims or (skips_rows and not window.padded and not clips))
    # A kernel that knows its rows is a fraction of the size, and so takes less time to make.
    all_rows, rows = (p.oc, plan.panel) if along_rows else (phase.size[2], min(plan.box[3], phase.size[2]))
    known = all_rows % rows == 0 and not (skips[2] and p.pads(2))
    spec = _spec(r, plan, panels, chunks)._replace(m=rows * known, present=present, last_bytes=last_bytes)
    if steps >= SHORTEST_FETCHING or len(pairs) == 1:
        spec = spec._replace(run_lines=lookahead.pace(r, plan, _tiles(r, plan, spec) * len(pairs) * steps))
    if not spec.partial_stride and not (skips[2] and p.pads(2)) and plan.box[2] > 1:
        step = window.steps[2] * window.image.dtype.itemsize
        a, b = (0, step) if along_rows else (step, 0)
        spec = spec._replace(a_stack_stride=a, b_stack_stride=b, dst_stack_stride=plan.tile.steps[2])
    if _lags(r, plan, spec, panels):
        spec = spec._replace(lags=True, tile_rows=spec.tile_rows // 2)
    total, whole_steps = phase.size[2] if along_rows else p.oc, chunks.slice_steps - (last_bytes > 0)
    specs = [
        spec._replace(n=n, fold=fold_steps(r, n, whole_steps, chunks.taps) if _may_fold(r, plan.detail, n) else 1)
        for n in part_sizes(total, spec.n)
    ]
    partial_row_bytes = (plan.panel if along_rows else plan.box[3]) * spec.partial_stride
    scratch = math.prod(plan.box[:3]) * partial_row_bytes
    stretch = trims * spec.tile_rows
    # Whole groups lie alike if their taps are not merged, and packing them then needs no copy of a whole panel.
    packer = Packer(panels if p.ic % dot.group else panels._replace(merge=1))
    core = DirectCore(r, plan, phase, packer, pairs, places, skips=skips, scratch_bytes=scratch)
    return core.finish(list(map(kernels.make, specs)), spec, along_rows, chunks, partial_row_bytes, stretch)
