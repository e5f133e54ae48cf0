"""The cost model, in cycles of a core that starts two dot instructions and two loads a cycle."""

from functools import cache
from itertools import product
from typing import NamedTuple

from .._core.cpu import Machine
from .._core.kernels import Dot
from .._core.products import AMX_BLOCK, AMX_SIDE, amx_step_cycles, tile_rows, uses_amx
from .._core.sizes import ceil_div, even_part, round_up
from .staging import MOST_TERMS

WIDEST_TILE = 4  # vectors
MOST_SHARING = 4  # rows, of a last vector that each would leave mostly empty
LATENCY = 4  # of a dot instruction: fewer than 8 sums in a tile leave the units idle
LOAD_CYCLES = 0.6  # two a cycle, less what stores and split cache lines take
LONGEST_RUN = 1024  # steps added one after another; a longer sum has two levels, which keeps it accurate
FOLD_SUMS = 12  # about as many as a folded tile holds
FOLD_CYCLES = 20  # to start and end one
FAR_ROW_CYCLES = 30  # until hardware prefetchers follow a row
NEAR_ROW_CYCLES = 4  # what they fetch in vain past the end of a row that is not far
SPILL_CYCLES = 3  # for each staged vector, if they do not all stay in L1
TASK_CYCLES, CALL_CYCLES = 80, 80
FAR_BYTE_CYCLES = 1 / 64  # what a byte from beyond L2 costs after prefetching has hidden the rest
SLICE_CYCLES, MERGE_CYCLES = 600, 60  # for a slice, and each vector of its sums, which another core may hold
LARGEST_BLOCK = 1 << 15  # vectors: a kernel call cannot be interrupted
THREAD_CYCLES = 4000  # the least work worth a thread
# Plans never see the thread count, so they weigh the core time that several counts would take.
THREAD_WEIGHTS = ((1, 1), (2, 1), (8, 0.04), (64, 0.005))
WANTED_TASKS, AMPLE_TASK_CYCLES = 64, 250_000  # fewer tasks than that should not be longer than that
SLICES = (1, 2, 4, 16, 64)
SLICES_VECTORS = 1 << 16  # of the sums of all slices
SHORTEST_SLICE = 256  # steps, where the result alone could feed many threads


class Tile(NamedTuple):
    rows: int
    columns: int
    fold: int = 1  # steps of k that share the last vector of columns
    folded: int = 0  # those columns

    def folds(self, n: int, lanes: int) -> bool:
        """Whether a block of n columns ends with them."""
        return self.fold > 1 and _last_columns(n, lanes) == self.folded

    @property
    def is_amx(self) -> bool:
        return self.rows == AMX_BLOCK  # more than registers could hold


class Work(NamedTuple):
    """`copies` results of m by n, each summed over `batch` terms of `steps` groups of k."""

    m: int
    n: int
    steps: int
    batch: int
    copies: int
    lanes: int
    tile: Tile
    deepest: int  # the most steps in one kernel call
    a_staging: float  # cycles for each vector; 0 if the operand is read in place
    b_staging: float
    b_row_cycles: float  # to start reading a row of B from beyond L2
    dst_row_cycles: float
    open_rows: int  # of the result; with more, each panel starts on all of them anew
    diagonal: bool


class Blocks(NamedTuple):
    """A task sums one slice of the terms for `rows` by `columns` results, `terms` terms of `depth` steps a call."""

    rows: int
    columns: int
    slices: int
    depth: int
    terms: int
    cycles: float  # of all tasks


def _panel_cycles(m: int, most_rows: int, vectors: float, b_loads: int) -> float:
    tiles = ceil_div(m, most_rows)
    loads = m / tiles + b_loads
    return tiles * (max(m / tiles * vectors / 2, loads * LOAD_CYCLES, LATENCY) + loads / 32) if vectors else 0


def _last_columns(n: int, lanes: int) -> int:
    """Those that may be folded: of a partial vector, or of the only one."""
    return n if n == lanes else n % lanes


def _fold_cycles(m: int, columns: int, tile: Tile, lanes: int) -> float:
    """Of `tile.fold` steps."""
    vectors = ceil_div(columns * tile.fold, lanes)
    return _panel_cycles(m, FOLD_SUMS // max(vectors, 1), vectors, tile.fold)


@cache
def step_cycles(m: int, n: int, tile: Tile, lanes: int) -> float:
    """Of one step of k for m by n results."""
    if tile.is_amx:
        return amx_step_cycles(m, ceil_div(n, lanes))
    folded = tile.folded if tile.folds(n, lanes) else 0
    panels, rest = divmod(n - folded, tile.columns)
    wide, narrow = tile.columns // lanes, ceil_div(rest, lanes)
    shared = (narrow > 1) * (1 - 1 / min(lanes // ((rest - 1) % lanes + 1), MOST_SHARING, m))
    cycles = panels * _panel_cycles(m, tile.rows, wide, wide) + _panel_cycles(m, tile.rows, narrow - shared, narrow)
    return cycles + _fold_cycles(m, folded, tile, lanes) / tile.fold


def choose_tile(
    machine: Machine, dot: Dot, m: int, n: int, steps: int, batch: int, most_rows: int, may_fold: bool, packed: bool
) -> Tile:
    lanes = machine.lanes(dot.sum_dtype)
    last = _last_columns(n, lanes)
    if uses_amx(machine, dot, m) and steps * batch >= AMX_SIDE:
        return Tile(AMX_BLOCK, min(round_up(n, lanes), AMX_BLOCK))

    def cycles(tile: Tile) -> float:
        """Steps left over by a fold are done one at a time, and its lanes must be added up in the end."""
        total = batch * steps * step_cycles(m, n, tile, lanes)
        if tile.fold > 1:
            total += batch * (steps % tile.fold) * _fold_cycles(m, last, tile, lanes)
            total += FOLD_CYCLES + m * tile.fold.bit_length()
        return total

    folds = [1, *(fold for fold in (2, 4, 8, 16) if may_fold and last and (fold == 2 or fold * last <= lanes))]
    # Rows of a B that is not packed are best read in long runs, for which one or two rows of A leave registers.
    long_runs = (
        v for v in range(WIDEST_TILE + 1, 2 * WIDEST_TILE + 1) if not packed and tile_rows(machine, dot, v) >= m
    )
    widths = [v for v in (*range(1, WIDEST_TILE + 1), *long_runs) if v <= ceil_div(n, lanes)]
    tiles = (
        Tile(min(tile_rows(machine, dot, v), most_rows), v * lanes, fold, last) for v, fold in product(widths, folds)
    )
    return min(tiles, key=cycles)


def _sizes(total: int, unit: int) -> list[int]:
    """Ways to cut `total` into nearly equal parts, the largest first."""
    sizes, parts = [total], 2
    while sizes[-1] > unit:
        sizes.append(round_up(ceil_div(total, parts), unit))
        parts *= 2
    return sizes


def _most_terms(work: Work) -> int:
    return max(min(work.deepest // work.steps, MOST_TERMS), 1)


def _cut_sum(work: Work, slices: int) -> tuple[int, int]:
    """The depth and the terms of a kernel call."""
    most = min(work.deepest, ceil_div(work.steps, ceil_div(slices, work.batch)))
    depth = even_part(work.steps, most, AMX_SIDE if work.tile.is_amx else work.tile.fold)
    if max(depth, most) < work.steps:
        return depth, 1
    depth = work.steps
    return depth, even_part(ceil_div(work.batch, slices), _most_terms(work))


def _task_cycles(machine: Machine, work: Work, rows: int, columns: int, slices: int, depth: int, terms: int) -> float:
    """Infinite if what the task keeps does not fit its share of L2."""
    steps, vectors = work.batch * work.steps / slices, ceil_div(columns, work.lanes)
    a_vectors = rows * vectors if work.diagonal else rows / work.lanes  # in each step
    room = machine.l2_bytes / 2 / machine.vector_bytes
    call_steps = depth * terms
    calls = max(steps / call_steps, 1)
    a_fits = rows * terms * (vectors if work.diagonal else ceil_div(depth, work.lanes)) <= room
    too_large = (
        (work.a_staging and not a_fits and rows > work.tile.rows)
        or (work.b_staging and vectors * call_steps > room and columns > work.tile.columns)
        or rows * vectors > (room if calls > 1 or slices > 1 else LARGEST_BLOCK)
    )
    if too_large:
        return float("inf")
    passes = 1 if a_fits or work.diagonal else ceil_div(columns, work.tile.columns)
    b_stays = work.a_staging and work.batch * work.steps * ceil_div(work.n, work.lanes) <= room / 2  # in L2
    far = (a_vectors * passes + vectors * (0.25 if b_stays else 1)) * machine.vector_bytes * FAR_BYTE_CYCLES

    def staging_cycles(count: float, each: float) -> float:
        spills = count * call_steps * machine.vector_bytes > 0.75 * machine.l1_bytes
        return each and count * (each + SPILL_CYCLES * spills)

    staging = staging_cycles(a_vectors, work.a_staging) + staging_cycles(vectors, work.b_staging) + work.b_row_cycles
    fixed = TASK_CYCLES + calls * (CALL_CYCLES + rows * vectors)
    fixed += (slices > 1) * (SLICE_CYCLES + rows * vectors * MERGE_CYCLES)
    fixed += rows * work.dst_row_cycles * (ceil_div(columns, work.tile.columns) if rows > work.open_rows else 1)
    return fixed + steps * (step_cycles(rows, columns, work.tile, work.lanes) + far + staging)


def _worthwhile_threads(work: Work) -> int:
    """Of the problem, not of a plan, which could otherwise earn a thread by wasting time."""
    vectors = ceil_div(work.n, work.lanes)
    a_vectors = work.m * vectors if work.diagonal else work.m / work.lanes
    moves = a_vectors * (1 + work.a_staging) + vectors * (1 + work.b_staging)
    cycles = work.copies * work.batch * work.steps * (step_cycles(work.m, work.n, work.tile, work.lanes) + moves)
    return max(int((cycles + work.copies * work.m * vectors) / THREAD_CYCLES), 1)


def _core_time(tasks: int, cycles: float, worth: int) -> float:
    """A tenth of a task stands for a thread that starts late or runs slowly."""
    times = (weight * threads * ceil_div(tasks, min(threads, worth)) for threads, weight in THREAD_WEIGHTS)
    shortage = max(1 - max(tasks / WANTED_TASKS, AMPLE_TASK_CYCLES / cycles), 0)
    return cycles * (sum(times) + 0.1) * (1 + shortage)


def _slice_counts(work: Work) -> list[int]:
    tiles = work.copies * ceil_div(work.m, work.tile.rows) * ceil_div(work.n, work.tile.columns)
    fit = SLICES_VECTORS // (work.copies * work.m * ceil_div(work.n, work.lanes))
    most = work.batch * work.steps // (SHORTEST_SLICE if tiles >= WANTED_TASKS else 1)
    return [slices for slices in SLICES if slices <= max(min(fit, most), 1)]


def choose_blocks(machine: Machine, work: Work) -> Blocks:
    halves = [ceil_div(work.m, 2)] if work.m > work.tile.rows and not work.tile.is_amx else []
    heights, widths = [*halves, *_sizes(work.m, work.tile.rows)], _sizes(work.n, work.tile.columns)
    best, least = Blocks(heights[-1], widths[-1], 1, *_cut_sum(work, 1), 0), float("inf")
    worth = _worthwhile_threads(work)
    for slices in _slice_counts(work):
        depth, most = _cut_sum(work, slices)
        few = {ceil_div(most, 4)} if work.a_staging or work.b_staging else set()  # which may then stay in L1
        for rows, columns, terms in product(heights, widths, {most} | few):
            if (cycles := _task_cycles(machine, work, rows, columns, slices, depth, terms)) >= least:
                continue
            tasks = work.copies * ceil_div(work.m, rows) * ceil_div(work.n, columns) * slices
            if (time := _core_time(tasks, cycles, worth)) < least:
                best, least = Blocks(rows, columns, slices, depth, terms, tasks * cycles), time
    if best.depth == work.steps and best.terms * best.slices >= work.batch and not (work.a_staging or work.b_staging):
        return best._replace(terms=_most_terms(work))  # a later call may bring more
    return best
