"""The kernels' specs, which mirror pool.hpp, and the choice of a kernel's block."""

import math
from enum import IntEnum
from typing import NamedTuple

from .._core.cpu import Machine
from .._core.dtypes import DType
from .._core.kernels import EpilogueSpec
from .._core.sizes import ceil_div
from .descriptor import Axis


class Kind(IntEnum):
    MAXIMA = 0
    AVERAGES = 1
    ROUTES = 2
    SHARES = 3

    @property
    def backward(self) -> bool:
        return self >= Kind.ROUTES


class Row(NamedTuple):
    """By default, one window of one cell."""

    cells: int = 1
    padded_cells: int = 1
    window: int = 1
    stride: int = 1
    start: int = 0
    windows: int = 1
    first: int = 0
    end: int = 1
    count_padding: bool = False

    def steps(self, kind: Kind) -> int:
        return self.windows if kind == Kind.ROUTES else self.end - self.first


class PoolSpec(NamedTuple):
    kind: Kind
    row: Row
    type: DType
    packed: DType
    dy_type: DType
    channels: int
    pitch: int
    pixels: int
    vectors: int
    by_columns: bool
    rows_wait: bool
    strides: tuple[int, ...]
    table_strides: tuple[int, ...]
    dy_slice_stride: int
    dst_slice_stride: int
    state_stride: int
    sum_block: int
    fetches: bool
    fills: bool
    epilogue: EpilogueSpec


class PoolPlanesSpec(NamedTuple):
    kind: Kind
    type: DType
    dy_type: DType
    n: int
    cells: int
    ahead: int
    sum_block: int
    epilogue: EpilogueSpec


class Block(NamedTuple):
    cycles: float  # for a line
    pixels: int
    vectors: int
    by_columns: bool = False

    def in_row(self, steps: int, channels: int, lanes: int) -> int:
        """How many a row takes."""
        return ceil_div(steps, self.pixels) * (ceil_div(channels, self.vectors * lanes) if self.vectors else 1)

    def holding(self, pixels: int, channels: int, lanes: int) -> int:
        """The vectors that so many of its pixels take."""
        return pixels * self.vectors or ceil_div(pixels * channels, lanes)


# Cycles for each chunk at each tap of a line, and for each vector of results at each tap along the row.
MAXIMUM_CYCLES, SUM_CYCLES = (1, 0.6), (0.9, 0.5)
BLOCK_CYCLES = 12
SHORT_RUN_CYCLES = 2.7
EVICTED_CYCLES = 2  # for a cache line that leaves L1 before the next block reads the rest of it
STATE_RISK = 1.1  # the way by columns suffers more than its estimate from crowded caches
MOST_RESULTS = 26  # vectors in a block
MOST_CELLS = 128  # vectors in a row of a block that routes
MOST_PAIRS = 4096  # of a cell and a window, at the ends of a row, where each has its own code


def _shapes(kind: Kind, row: Row, channels: int, packs: bool, lanes: int) -> set[Block]:
    """The pixels and vectors that a block might have."""
    widths = range(1, min(ceil_div(channels, lanes), MOST_RESULTS) + 1)
    shapes = [(pixels, vectors) for vectors in widths for pixels in range(1, 1 + MOST_RESULTS // vectors)]
    if packs and channels < 4 * lanes:
        shapes += [(max(n * lanes // 8 // channels, 1), 0) for n in (0, 1, 2, 4, *range(8, 136, 8))]
    unit = row.stride if kind == Kind.SHARES else 1  # so that blocks are alike
    return {Block(0, min(pixels // unit * unit or pixels, row.steps(kind)), vectors) for pixels, vectors in shapes}


def _picking(block: Block, sources: int, machine: Machine) -> float:
    """Cycles to gather a vector's lanes from so many."""
    return 0 if block.vectors else 0.4 * max(sources - 1, 1) if machine.has("avx512") else sources


def _reducing(kind: Kind, row: Row, block: Block, channels: int, taps: int, lanes: int, machine: Machine) -> float:
    """Cycles for a block of maxima, averages or shares."""
    pixels, vectors, window, gathers = block.pixels, block.vectors, min(row.window, row.cells), kind == Kind.SHARES
    if gathers:
        row_taps, early = min(ceil_div(row.window, row.stride), row.windows), max(row.window, row.stride)
        span = min((pixels + row.window - 2) // row.stride + 1, row.windows)
    else:
        row_taps, early = window, 1 + ceil_div(-min(row.start, 0), row.stride)
        span = min((pixels - 1) * (min(row.stride, window) if vectors else row.stride) + window, row.cells)
    chunks, outputs, first, last = (block.holding(n, channels, lanes) for n in (span, pixels, early, row_taps))
    # Results take the registers of idle chunks. None is idle before the first results, and the last never are.
    first, last = (first, last) if vectors else (first + 1, last + 1 + row.stride * (not gathers))
    if max(chunks + min(first, outputs), min(last, chunks) + outputs) - max(vectors - 1, 0) > machine.registers - 3:
        return math.inf
    sources = 1 if row.stride == 1 else min(chunks, 2 if gathers else row.stride + (lanes % channels > 0))
    (per_chunk, per_tap), latency = (MAXIMUM_CYCLES, 5) if kind == Kind.MAXIMA else (SUM_CYCLES, 2)
    cycles = taps * max(chunks * per_chunk + 1, latency) + BLOCK_CYCLES
    cycles += outputs * (row_taps * (per_tap + _picking(block, sources, machine)) + 1)
    return cycles + _cutting(block, channels, lanes, machine) * (min(taps, 3) * chunks + outputs) * (pixels * taps > 2)


def _cutting(block: Block, channels: int, lanes: int, machine: Machine) -> float:
    """Cycles for each vector moved, if the block cuts pixels into short runs, which defeat the prefetchers."""
    whole, size = ceil_div(channels, lanes), machine.vector_bytes
    return SHORT_RUN_CYCLES * min(whole * size / 512, 1) * size / 64 / block.vectors if 0 < block.vectors < whole else 0


def _by_windows(row: Row, block: Block, channels: int, taps: int, far: bool, lanes: int, machine: Machine) -> float:
    """Cycles for a block of a maximum's gradient, if no windows overlap."""
    pixels, vectors, window = block.pixels, block.vectors, min(row.window, row.cells)
    spans = [min(n, row.cells) for n in ((pixels - 1) * row.stride + window, pixels * row.stride)]
    chunks, cells, outputs = (block.holding(n, channels, lanes) for n in (*spans, pixels))
    sources = min(chunks, 2 if row.stride == 1 else row.stride + (lanes % channels > 0))
    live = 2 * outputs + (7 if vectors else sources + 8) + machine.registers // 32
    if live > machine.registers or max(chunks, cells) > MOST_CELLS or row.window > MOST_CELLS * lanes:
        return math.inf
    search = chunks + outputs * (window * (1.4 + _picking(block, sources, machine)) + 1)
    spread = cells * (1.4 + 2 * _picking(block, 1, machine))
    moved = (chunks + cells) * _cutting(block, channels, lanes, machine) / 2
    # Long bursts of loads and of stores do not overlap, and least of all in far memory.
    long = (pixels > 1 and taps * cells > 256) or (far and outputs > 4 and row.stride > 1 < row.windows)
    moved += 3 * cells * bool(long and vectors)
    return taps * (max(search, 2 * window) + spread + moved + 9) + BLOCK_CYCLES


def _by_columns(row: Row, channels: int, taps: int, packs: bool, lanes: int, machine: Machine) -> Block:
    """The block of a maximum's gradient that has this way. It holds whole windows, and packed ones fill vectors."""
    whole, usual = ceil_div(channels, lanes), machine.registers // 2
    window, over = min(row.window, row.cells), min(ceil_div(row.window, row.stride), row.windows)
    length, period = max(row.cells, row.end), row.stride if row.windows > 1 else 1
    unit = min(period * lanes // math.gcd(channels, lanes), length)
    if packs and channels < 0.8 * whole * lanes and unit * channels <= MOST_CELLS * lanes:
        block, width = Block(0, unit, 0, by_columns=True), channels / lanes
    else:
        vectors = whole if whole < usual else usual if period >= 4 else usual // 2
        vectors = max(min(vectors, MOST_PAIRS // (window * over), MOST_CELLS // period), 1)
        block, width = Block(0, min(period, length), vectors, by_columns=True), whole
    least = block.holding(block.pixels, channels, lanes)
    if least > MOST_CELLS or max(window, block.pixels) * over * (block.vectors or max(width, 1)) > MOST_PAIRS:
        return block._replace(cycles=math.inf, pixels=0)
    # The blocks at the ends of a row each have their own code, which must fit the cache of decoded instructions.
    wanted = usual // 2 if over > 3 and least <= 2 else usual
    short = block.holding(length, channels, lanes) <= 4 * wanted
    block = block._replace(pixels=length if short else min(block.pixels * max(wanted // least, 1), length))
    cells, windows = math.ceil(length * width), math.ceil(row.windows * width)
    gather = 0 if block.vectors or row.stride == 1 else 1 if machine.has("avx512") else min(row.stride, 4) / 2
    search = cells * (1.6 * taps + 2)
    choose = windows * (window * (1.5 + 2 * gather) + 2)
    spread = cells * (over * (1 + 2 * min(gather, 1)) + 1.6 * taps + 2)
    turns = block.in_row(length, channels, lanes)
    return block._replace(cycles=search + choose + spread + (turns + 1) * (2 * BLOCK_CYCLES + 4 * taps))


def best_block(
    kind: Kind,
    row: Row,
    channels: int,
    axes: list[Axis],
    overlaps: bool,
    packs: bool,
    far: bool,
    held: int,
    lanes: int,
    machine: Machine,
) -> Block:
    """For lines that loop over `axes`. Only if `packs` may pixels share a vector. It has none if nothing fits.

    L1 has room for one cache line of each of `held` pixels.
    """
    taps, whole = math.prod(axis.taps(kind == Kind.SHARES) for axis in axes), ceil_div(channels, lanes)
    found = [Block(math.inf, 0, 0)]
    shapes = _shapes(kind, row, channels, packs, lanes) if row.steps(kind) > 0 else set()
    if kind == Kind.ROUTES and shapes:
        columns = _by_columns(row, channels, taps, packs, lanes, machine)
        if overlaps or machine.isa == "portable":
            return columns
        found.append(columns._replace(cycles=columns.cycles * STATE_RISK))
    for block in shapes:
        pixels, vectors = block.pixels, block.vectors
        if kind == Kind.ROUTES:
            cycles = _by_windows(row, block, channels, taps, far, lanes, machine)
        else:
            cycles = _reducing(kind, row, block, channels, taps, lanes, machine)
            read = taps * min((pixels - 1) * row.stride + row.window, row.cells)
            if machine.needs_l1 and vectors == 1 and read > 1.5 * held:
                cycles += EVICTED_CYCLES * read * min(read / held - 1, 2)
        ragged = bool((channels if vectors else pixels * channels) % lanes) * (pixels if vectors else 1)
        cycles += ragged * (1 if machine.has("avx512") else 4)
        if vectors and whole % vectors and whole > MOST_RESULTS:  # runs of uneven lengths defeat the prefetchers too
            cycles += pixels * vectors
        found.append(block._replace(cycles=cycles * block.in_row(row.steps(kind), channels, lanes)))
    return min(found)
