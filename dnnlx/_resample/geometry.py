"""The shapes that a tile takes on its way through the passes, and the sizes of their buffers and tables."""

import math
from typing import NamedTuple

from .._core.cpu import Machine
from .._core.dtypes import F64, S16, DType
from .._core.sizes import ceil_div, round_up
from .bands import Joint
from .problem import Problem

D, H, W = range(3)
Extents = tuple[int, ...]

LINE = 64  # bytes
TAP_BYTES = WINDOW_BYTES = 16
LONGEST_SHORT_AXIS = 4096
MOST_KEPT_BYTES = 8 << 20  # of one axis's tables
SHORTEST_UNALIGNED_STREAM = 32 * LINE  # its ends go through the cache, and wait for their lines
SHORTEST_GAP = 6 * LINE  # between rows that are read; a shorter one is fetched with them
LONGEST_GROUPED_ROW = 2**31 // 6  # bytes: a kernel reaches the rows of a group by 32-bit displacements


class Pass(NamedTuple):
    axes: tuple[int, ...]  # none for a copy
    window: int = 0  # in elements, if lanes are picked
    parts: int = 1  # lanes that share the taps of one result
    carried: int = 0  # in vectors, if the sums over the height stay in registers along the width
    flat: bool = False  # it takes adjacent rows as one run


Route = tuple[Pass, ...]


class Geometry:
    def __init__(self, problem: Problem, machine: Machine) -> None:
        self.p, self.machine = problem, machine
        self.lanes = machine.vector_bytes // problem.sum_type.itemsize
        self.round_bytes = machine.vector_bytes + self.lanes * (2 if problem.sum_type == F64 else 1)
        self.source = tuple(band.reads for band in problem.bands)
        self.whole = tuple(band.writes for band in problem.bands)
        self.taps = tuple(band.mean_taps for band in problem.bands)
        read = self.share(Pass((D, H)), D) * self.share(Pass((D, H)), H)
        src_bytes = int(problem.planes * self.nbytes(self.source, problem.src_type) * read)
        dst_bytes = problem.planes * self.nbytes(self.whole, problem.dst_type)
        self.longest_row = max(
            self.nbytes(self.source[W:], problem.src_type), self.nbytes(self.whole[W:], problem.dst_type)
        )
        # Long pixels are read in order, which the CPU foresees well enough while the last cache may hold them.
        in_order = problem.channels * problem.sum_type.itemsize >= 2 * LINE
        self.far = (machine.streams if in_order else machine.prefetches)(src_bytes + dst_bytes)
        # Streaming sends all of the result to memory, which pays soonest where that leaves the source in the cache.
        self.streams = machine.streams(src_bytes + dst_bytes * 3 // 5)

    def nbytes(self, extents: Extents, dtype: DType) -> int:
        return math.prod(extents) * self.p.channels * dtype.itemsize

    def extents(self, route: Route, tile: Extents) -> list[Extents]:
        """Of a tile, before each pass and after the last."""
        sizes = [tuple(b.reads if t == b.writes else b.span(t) for b, t in zip(self.p.bands, tile, strict=True))]
        for step in route:
            sizes.append(tuple(tile[axis] if axis in step.axes else sizes[-1][axis] for axis in (D, H, W)))
        return sizes

    def flattened(self, route: Route, tile: Extents) -> Route:
        """Whole rows make one run, unless a per-channel operand would have to be repeated for all of it."""
        if tile[W] < self.whole[W] or self.p.period > 1:
            return route
        return tuple(step._replace(flat=True) if step.axes in ((), (D,)) else step for step in route)

    def row_length(self, extents: Extents) -> int:
        """Of a buffer, at most."""
        return round_up(extents[W] * self.p.channels, self.lanes)

    def buffer_bytes(self, extents: Extents) -> int:
        return extents[D] * extents[H] * self.row_length(extents) * self.p.sum_type.itemsize

    def sheets(self, sizes: list[Extents]) -> int:
        """How many go through the passes at a time. Short turns keep main memory busy, but take more calls."""
        sheet = sum(self.buffer_bytes((1, h, w)) for _, h, w in sizes[1:-1])
        room = self.machine.l1_bytes // (4 if self.far else 1)
        return max(room // sheet, 1) if sheet else max(sizes[0][D], sizes[-1][D])

    def buffers(self, route: Route, sizes: list[Extents]) -> list[int]:
        """The bytes after each pass but the last. Only a pass along the depth needs all the sheets."""
        sheets = self.sheets(sizes)
        return [
            self.buffer_bytes((d if D in step.axes else min(d, sheets), h, w))
            for step, (d, h, w) in zip(route[1:], sizes[1:-1], strict=True)
        ]

    def share(self, step: Pass, axis: int) -> float:
        """Of the cells along an axis, those that a pass brings into the cache."""
        share = self.taps[axis] * self.whole[axis] / self.source[axis]
        gap = (1 - share) * self.nbytes(self.source[axis:], self.p.src_type) / self.whole[axis]
        return share if axis in step.axes and axis != W and share < 0.9 and gap >= SHORTEST_GAP else 1

    def windows(self, step: Pass) -> tuple[int, int]:
        """The most windows for one vector of results, and the most rounds in one window."""
        band, channels, results = self.p.bands[W], self.p.channels, self.lanes // step.parts
        pixels = ceil_div(results - math.gcd(results, channels), channels) + 1
        count = min(ceil_div(band.span(pixels) * channels, step.window), results * band.most_taps)
        split_taps = self.p.sum_type == S16
        rounds = min(band.most_taps, ceil_div(step.window, channels) + split_taps)
        return step.parts * count, ceil_div(rounds, step.parts)

    def table_bytes(self, axis: int, tile: int, step: Pass) -> tuple[int, int]:
        """Of one tile's taps, and at most of its windows."""
        taps_bytes = tile * (1 + self.p.bands[axis].most_taps) * TAP_BYTES
        if not step.window:
            return taps_bytes, 0
        windows, rounds = self.windows(step)
        vectors = ceil_div(tile * self.p.channels, self.lanes)
        return taps_bytes, round_up(vectors * windows * (WINDOW_BYTES + rounds * self.round_bytes), TAP_BYTES)

    def period(self, axis: int) -> int:
        """Tiles of whole periods share one table. That is no gain for a short axis other than the width."""
        band = self.p.bands[axis]
        return band.period if axis == W or band.writes > LONGEST_SHORT_AXIS else band.writes

    def keeps(self, axis: int, tile: int, step: Pass) -> bool:
        """Whether the primitive keeps the tables of an axis."""
        tiles = ceil_div(self.whole[axis], tile)
        distinct = min(tiles, 5) if tile % self.period(axis) == 0 else tiles
        return distinct * self.table_bytes(axis, tile, step)[bool(step.window)] <= MOST_KEPT_BYTES

    def runs(self, step: Pass, after: Extents) -> tuple[int, int]:
        """How many runs of adjacent results a pass writes, and their length."""
        d, h, w = after
        if step.flat:
            sheets = d if step.axes or h not in (self.source[H], self.whole[H]) else 1
            return sheets, d * h * w * self.p.channels // sheets
        return (d * h * w, self.p.channels) if W in step.axes and not step.window else (d * h, w * self.p.channels)

    def rows_at_once(self, step: Pass) -> int:
        """Rows that have no table of their own share the reading of the width's; copies share their source."""
        if self.longest_row > LONGEST_GROUPED_ROW:
            return 1
        if step.window:
            registers = step.parts.bit_length() + step.window // self.lanes
            most = 4 if not self.machine.has("avx512") else 12 if isinstance(self.p.bands[W], Joint) else 6
            return min((self.machine.registers - 4) // registers, most)
        outer = self.p.bands[H if W in step.axes else D]
        repeats = not self.p.weighted and outer.writes > outer.reads
        if repeats and step.axes[-2:] in ((D,), (D, H), (H, W)) and not self.far:
            return 2
        return 4 if step.axes == (W,) and self.p.channels <= 2 * self.lanes else 1

    def can_stream(self, step: Pass, tile: Extents) -> bool:
        """Whether the last pass writes whole aligned vectors of the result."""
        size, sums = self.p.dst_type.itemsize, self.p.sum_type
        run = self.runs(step, tile if step.flat else self.whole)[1] * size
        if size != sums.itemsize and (step.window or (sums == F64 and not self.p.finite)):
            return False
        if step.window and self.machine.vector_bytes < LINE:  # it would leave a line of each row half filled
            return False
        return self.streams and (run % LINE == 0 or (W not in step.axes and run >= SHORTEST_UNALIGNED_STREAM))
