"""The kernels' specs, which mirror pool.hpp, and the choice of a kernel's block."""

import math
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
    ahead: int
    fresh_rows: int
    height: int
    sum_block: int
    fills: bool
    epilogue: EpilogueSpec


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

    def scatter(self, channels: int, lanes: int, beyond_cache: bool) -> float:
        """The share by which memory is slower for a block that is long, or that moves short runs."""
        if self.pixels == 1 or not self.vectors:
            return 0
        return 0.2 * beyond_cache if self.vectors * lanes >= channels else 0.3 + 0.6 / self.vectors


# Cycles for each chunk at each tap of a line, and for each vector of results at each tap along the row.
CYCLES = {Kind.MAXIMA: (1, 0.7), Kind.PLACES: (1.6, 2.2), Kind.ROUTES: (1.3, 0.7)}
SUM_CYCLES = (0.7, 0.5)
TAP_LATENCY = {Kind.MAXIMA: 6, Kind.PLACES: 10}
BLOCK_CYCLES = 12


def blocks(
    kind: Kind, row: Row, channels: int, taps: int, packs: bool, lanes: int, machine: Machine
) -> Iterator[Block]:
    """Those that fit the registers, for lines of `taps` taps. Only if `packs` may several pixels share a vector."""
    results, whole = row.end - row.first, ceil_div(channels, lanes)
    window = min(row.window, row.cells)
    row_taps = min(ceil_div(row.window, row.stride), row.windows) if kind.backward else window
    copies = 1 + (kind in (Kind.PLACES, Kind.ROUTES))  # of each chunk: its values and its places
    room = machine.registers - (2 + copies if machine.has("avx512") else 1 + 2 * copies)
    per_chunk, per_tap = CYCLES.get(kind, SUM_CYCLES)
    shapes = [(pixels, vectors) for vectors in range(1, min(whole, 16) + 1) for pixels in range(1, 1 + 16 // vectors)]
    if packs and channels < 4 * lanes:
        shapes += [(pixels, 0) for pixels in {n * lanes // 8 // channels for n in (1, 2, 4, *range(8, 104, 8))} | {1}]
    for pixels, vectors in shapes:
        if kind.backward and pixels > row.stride:
            pixels -= pixels % row.stride  # so that blocks are alike
        if not (pixels := min(pixels, results)):
            continue
        if kind.backward:
            span = min((pixels + row.window - 2) // row.stride + 1, row.windows)
        else:
            span = min((pixels - 1) * (min(row.stride, window) if vectors else row.stride) + window, row.cells)
        chunks, outputs = (n * vectors or ceil_div(n * channels, lanes) for n in (span, pixels))
        if chunks * copies + outputs > room:
            continue
        picking = 0.0
        if not vectors:
            sources = 1 if row.stride == 1 else min(chunks, 2 if kind.backward else row.stride + (lanes % channels > 0))
            picking = (0.5 if machine.has("avx512") and sources <= 2 else sources) * (2 * copies - 1)
        along_row = outputs * row_taps * (per_tap + picking) * (taps if kind == Kind.ROUTES else 1)
        ragged = bool((channels if vectors else pixels * channels) % lanes) * (pixels if vectors else 1)
        tap = max(chunks * per_chunk + 1, TAP_LATENCY.get(kind, 2))
        cycles = taps * tap + along_row + outputs + ragged * (1 if machine.has("avx512") else 4) + BLOCK_CYCLES
        yield Block(cycles * ceil_div(results, pixels) * math.ceil(whole / vectors if vectors else 1), pixels, vectors)
