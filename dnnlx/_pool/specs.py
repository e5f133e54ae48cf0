"""The kernels' specs, which mirror pool.hpp, and the choice of a kernel's block."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from .._core.cpu import Machine
from .._core.dtypes import DType
from .._core.kernels import EpilogueSpec
from .._core.panels import ceil_div


class Kind(IntEnum):
    MAXIMA = 0
    AVERAGES = 1
    PLACES = 2
    ROUTES = 3
    SHARES = 4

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


class PoolSpec(NamedTuple):
    kind: Kind
    row: Row
    type: DType
    packed: DType
    channels: int
    pitch: int
    pixels: int
    vectors: int
    strides: tuple[int, ...]
    place_strides: tuple[int, ...]
    dst_slice_stride: int
    sum_block: int
    fills: bool
    epilogue: EpilogueSpec
    pace: int = 0


class PoolPlanesSpec(NamedTuple):
    average: bool
    type: DType
    n: int
    cells: int
    ahead: int
    sum_block: int
    epilogue: EpilogueSpec


class Block(NamedTuple):
    cycles: float  # for a row of results
    pixels: int
    vectors: int

    def in_row(self, results: int, channels: int, lanes: int) -> float:
        """How many a row takes."""
        return ceil_div(results, self.pixels) * (ceil_div(channels, self.vectors * lanes) if self.vectors else 1)


# Cycles for each chunk at each tap of a line, and for each vector of results at each tap along the row.
CYCLES = {Kind.MAXIMA: (1, 0.6), Kind.PLACES: (1.4, 1.6), Kind.ROUTES: (1.2, 1)}
SUM_CYCLES = (0.9, 0.5)
TAP_LATENCY = {Kind.MAXIMA: 5, Kind.PLACES: 6}
BLOCK_CYCLES = 12
SHORT_RUN_CYCLES = 2.7
MOST_RESULTS = 26  # vectors in a block


def _shapes(kind: Kind, row: Row, channels: int, packs: bool, lanes: int) -> set[tuple[int, int]]:
    """The pixels and vectors that a block might have."""
    widths = range(1, min(ceil_div(channels, lanes), MOST_RESULTS) + 1)
    shapes = [(pixels, vectors) for vectors in widths for pixels in range(1, 1 + MOST_RESULTS // vectors)]
    if packs and channels < 4 * lanes:
        shapes += [(max(n * lanes // 8 // channels, 1), 0) for n in (0, 1, 2, 4, *range(8, 136, 8))]
    unit = row.stride if kind.backward else 1  # so that blocks are alike
    return {(min(pixels // unit * unit or pixels, row.end - row.first), vectors) for pixels, vectors in shapes}


def blocks(
    kind: Kind, row: Row, channels: int, taps: int, packs: bool, lanes: int, machine: Machine
) -> Iterator[Block]:
    """Those that fit the registers, for lines of `taps` taps. Only if `packs` may several pixels share a vector."""
    whole, window, wide = ceil_div(channels, lanes), min(row.window, row.cells), machine.has("avx512")
    row_taps = min(ceil_div(row.window, row.stride), row.windows) if kind.backward else window
    early = max(row.window, row.stride) if kind.backward else 1 + ceil_div(-min(row.start, 0), row.stride)
    copies = 1 + (kind in (Kind.PLACES, Kind.ROUTES))  # of each chunk: its values and its places
    per_chunk, per_tap = CYCLES.get(kind, SUM_CYCLES)
    short_run = SHORT_RUN_CYCLES * min(whole * machine.vector_bytes / 512, 1) * machine.vector_bytes / 64 / copies
    for pixels, vectors in _shapes(kind, row, channels, packs, lanes) if row.end > row.first else ():
        if kind.backward:
            span = min((pixels + row.window - 2) // row.stride + 1, row.windows)
        else:
            span = min((pixels - 1) * (min(row.stride, window) if vectors else row.stride) + window, row.cells)
        chunks, outputs, first, last = (
            n * vectors or ceil_div(n * channels, lanes) for n in (span, pixels, early, row_taps)
        )
        # Results take the registers of idle chunks. None is idle before the first results, and the last never are.
        first, last = (first, last) if vectors else (first + 1, last + 1 + row.stride * (not kind.backward))
        live = max(chunks * copies + min(first, outputs), min(last, chunks) * copies + outputs) - max(vectors - 1, 0)
        if live > machine.registers - 1 - 2 * copies:
            continue
        picking = 0.0
        if not vectors:
            sources = 1 if row.stride == 1 else min(chunks, 2 if kind.backward else row.stride + (lanes % channels > 0))
            picking = (0.4 * max(sources - 1, 1) if wide else sources) * (copies + (kind == Kind.PLACES))
        ragged = bool((channels if vectors else pixels * channels) % lanes) * (pixels if vectors else 1)
        cycles = taps * max(chunks * per_chunk + 1, TAP_LATENCY.get(kind, 2)) + ragged * (1 if wide else 4)
        cycles += outputs * (row_taps * (per_tap + picking) + 1) + BLOCK_CYCLES
        if 0 < vectors < whole and pixels * taps > 2:  # short runs defeat the prefetchers
            cycles += (min(taps, 3) * chunks + outputs) * short_run / vectors
        if vectors and whole % vectors and whole > MOST_RESULTS:  # so do runs of uneven lengths
            cycles += outputs
        block = Block(cycles, pixels, vectors)
        yield block._replace(cycles=cycles * block.in_row(row.end - row.first, channels, lanes))
