"""Chooses the passes and the tile by a model of their cost in cycles, and lays out buffers and tables."""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from .._core.cpu import Machine
from .._core.dtypes import F64, DType
from .._core.panels import ceil_div, round_up
from .bands import Band
from .problem import Problem

D, H, W = range(3)
Extents = tuple[int, ...]

LINE = 64  # bytes
TAP_BYTES = WINDOW_BYTES = 16
MOST_KEPT_BYTES = 8 << 20  # of one axis's tables
WIDEST_REWRITTEN_MEAN = 1024  # cells; each task that writes a table sums the weights of the means that it meets

MEMORY_CYCLES = 3.0  # to move a line to or from the last cache
L2_CYCLES = 1.0  # to move a line to or from the second
RUN_CYCLES = 40  # until prefetching has found a new run of lines
CALL_CYCLES = 50
TASK_CYCLES = 150
TAP_WRITING_CYCLES = 40
SHARES = 32  # a job should have about this many tasks, so that threads end together


class Pass(NamedTuple):
    axes: tuple[int, ...]  # none for a copy
    window: int = 0  # in elements, if lanes are picked


class Form(NamedTuple):
    """The tables of one axis."""

    tile: int
    taps: int = 0  # the most for one result; 0 if the axis stays as it is
    stride: int = 0  # of the cells that are read, in bytes
    itemsize: int = 0
    window: int = 0
    lanes: int = 0
    taps_bytes: int = 0  # for one tile
    windows_bytes: int = 0  # for one tile, at most
    wide: bool = False  # weights are float64
    bounded: bool = False  # windows must end within the row
    kept: bool = False
    repeats: bool = False  # tiles away from the edges have equal tables


class Stage(NamedTuple):
    """A pass within its plan. Strides are in elements."""

    axes: tuple[int, ...]
    window: int
    src_type: DType
    src_strides: Extents
    dst_strides: Extents
    buffer: int  # where it writes in scratch memory, unless it is the last
    n: int  # the length of the kernel's runs, if every tile has the same


class Plan(NamedTuple):
    stages: tuple[Stage, ...]
    forms: tuple[Form, ...]
    buffer_bytes: int
    cycles: float


class Planner:
    def __init__(self, problem: Problem, machine: Machine) -> None:
        self.p, self.machine = problem, machine
        self.lanes = machine.lanes(problem.sum_type)
        self.whole = tuple(band.writes for band in problem.bands)
        self.taps = tuple(band.mean_taps for band in problem.bands)

    def routes(self) -> Iterator[tuple[Pass, ...]]:
        """Every order of the axes that change, with each way to treat the width and to fuse two neighbours."""
        changing = [axis for axis, band in enumerate(self.p.bands) if band.changes]
        windows = [0, self.lanes, 2 * self.lanes][: 3 if self.machine.has("avx512") else 2]
        groupings: list[list[tuple[int, ...]]] = [[(axis,) for axis in changing] or [()]]
        groupings += [
            [pair, *((axis,) for axis in changing if axis not in pair)]
            for pair in ((D, H), (H, W))
            if set(pair) <= set(changing)
        ]
        for groups in groupings:
            for order in permutations(groups):
                for window in windows if (W,) in order else [0]:
                    route = tuple(Pass(axes, window if axes == (W,) else 0) for axes in order)
                    # A window must not reach beyond the source, so a shorter row is copied to a buffer first.
                    short = route[0].window > self.p.bands[W].reads * self.p.channels
                    yield (Pass(()), *route) if short else route

    def extents(self, route: tuple[Pass, ...], tile: Extents) -> list[Extents]:
        """Of a tile, before each pass and after the last."""
        sizes = [tuple(b.reads if t == b.writes else b.span(t) for b, t in zip(self.p.bands, tile, strict=True))]
        for step in route:
            sizes.append(tuple(tile[axis] if axis in step.axes else sizes[-1][axis] for axis in (D, H, W)))
        return sizes

    def windows(self, window: int) -> tuple[int, int]:
        """The most windows for one vector of results, and the most rounds in one window."""
        band, channels = self.p.bands[W], self.p.channels
        pixels = ceil_div(self.lanes - math.gcd(self.lanes, channels), channels) + 1
        count = min(ceil_div(band.span(pixels) * channels, window), self.lanes * band.most_taps)
        return count, min(band.most_taps, ceil_div(window, channels))

    def arithmetic(self, step: Pass, after: Extents, src: DType, dst: DType) -> float:
        d, h, w = after
        load = 0.5 if src == self.p.sum_type else 0.8
        store = 1.0 if dst == self.p.sum_type else 1.5
        if step.window:
            windows, rounds = self.windows(step.window)
            rounds = min(windows * rounds, round(self.lanes * self.taps[W]) + 1)
            per_row = windows * step.window / self.lanes + 0.7 * rounds + store
            table = 3 + 2 * windows + 2 * rounds
            return d * ceil_div(w * self.p.channels, self.lanes) * (h * per_row + ceil_div(h, 6) * table)
        runs, n = (d * h * w, self.p.channels) if W in step.axes else (d * h, w * self.p.channels)
        taps, vectors = math.prod(self.taps[axis] for axis in step.axes), ceil_div(n, self.lanes)
        load += 0.4 if n % self.lanes and W in step.axes else 0  # vectors straddle lines
        shared = min(h, 4) if step.axes == (W,) and vectors <= 2 else 1
        return runs * (vectors * (taps * load + store) + ceil_div(vectors, 8) * (2 + taps) / shared)

    def traffic(self, extents: Extents, whole: Extents, dtype: DType, share: float = 1) -> float:
        """To read or write a tile of a tensor, or a share of its rows."""
        d, h, w = extents
        runs = d * h * share if w < whole[W] or share < 1 else d if h < whole[H] else 1
        return d * h * w * share * self.p.channels * dtype.itemsize / LINE * MEMORY_CYCLES + runs * RUN_CYCLES

    def buffer_bytes(self, extents: Extents) -> int:
        return extents[D] * extents[H] * self.row_length(extents) * self.p.sum_type.itemsize

    def row_length(self, extents: Extents) -> int:
        return round_up(extents[W] * self.p.channels, self.lanes)

    def table_bytes(self, band: Band, tile: int, window: int) -> tuple[int, int]:
        taps_bytes = tile * (1 + band.most_taps) * TAP_BYTES
        if not window:
            return taps_bytes, 0
        windows, rounds = self.windows(window)
        vector_bytes = windows * (WINDOW_BYTES + rounds * self.machine.vector_bytes * 5 // 4)
        return taps_bytes, round_up(ceil_div(tile * self.p.channels, self.lanes) * vector_bytes, TAP_BYTES)

    def keeps(self, band: Band, tile: int, window: int) -> bool:
        tiles = ceil_div(band.writes, tile)
        distinct = min(tiles, 5) if tile % band.period == 0 else tiles
        wide_means = band.antialias and (band.high - band.low) // band.spacing > WIDEST_REWRITTEN_MEAN
        return wide_means or distinct * self.table_bytes(band, tile, window)[bool(window)] <= MOST_KEPT_BYTES

    def work(self, route: tuple[Pass, ...], sizes: list[Extents], buffer_cycles: float) -> float:
        """For one tile. Within a pass, arithmetic and the moving of lines overlap."""
        p, total = self.p, 0.0
        for number, step in enumerate(route):
            first, last = number == 0, number == len(route) - 1
            before, after = sizes[number : number + 2]
            if first:
                share = math.prod(min(1, self.taps[a] * after[a] / before[a]) for a in step.axes if a != W)
                moving = self.traffic(before, tuple(band.reads for band in p.bands), p.src_type, share)
            else:
                moving = self.buffer_bytes(before) / LINE * buffer_cycles
            if last:
                moving += self.traffic(after, self.whole, p.dst_type)
            else:
                moving += self.buffer_bytes(after) / LINE * buffer_cycles
            types = p.src_type if first else p.sum_type, p.dst_type if last else p.sum_type
            arithmetic = self.arithmetic(step, after, *types)
            total += max(arithmetic, moving) + 0.25 * min(arithmetic, moving)
        return total

    def cycles(self, route: tuple[Pass, ...], tile: Extents) -> float:
        sizes = self.extents(route, tile)
        buffers = sum(map(self.buffer_bytes, sizes[1:-1]))
        spill = buffers / (self.machine.l2_bytes / 4)
        buffer_cycles = 0 if buffers <= self.machine.l1_bytes / 2 else L2_CYCLES + MEMORY_CYCLES * max(spill - 1, 0)
        task = TASK_CYCLES + self.work(route, sizes, buffer_cycles)
        for step, after in zip(route, sizes[1:], strict=True):
            task += CALL_CYCLES * (after[D] if W in step.axes and tile[H] < self.whole[H] else 1)
            for axis in step.axes:
                if not self.keeps(self.p.bands[axis], tile[axis], step.window):
                    written = sum(self.table_bytes(self.p.bands[axis], tile[axis], step.window))
                    task += tile[axis] * self.taps[axis] * TAP_WRITING_CYCLES * (1 + written / self.machine.l2_bytes)
        tasks = self.p.planes * math.prod(w / t for w, t in zip(self.whole, tile, strict=True))
        return task * (tasks + SHARES / 8)

    def halved(self, tile: Extents, axis: int) -> Extents:
        """Whole periods let tiles share a table, and whole lines keep the rows of buffers aligned."""
        band, half = self.p.bands[axis], ceil_div(tile[axis], 2)
        aligned = LINE // math.gcd(LINE, self.p.channels * self.p.dst_type.itemsize) if axis == W else 1
        units = (math.lcm(band.period, aligned), aligned)
        unit = next((unit for unit in units if 2 * unit <= half or unit == half), 1)
        return (*tile[:axis], round_up(half, unit), *tile[axis + 1 :])

    def best_tile(self, route: tuple[Pass, ...]) -> tuple[float, Extents]:
        """Halves the axis that costs least, until a tile is tiny, and takes the best on the way."""
        tile = self.whole
        seen = [(self.cycles(route, tile), tile)]
        while smaller := [self.halved(tile, axis) for axis in (D, H, W) if tile[axis] > 1]:
            seen.append(min((self.cycles(route, candidate), candidate) for candidate in smaller))
            cycles, tile = seen[-1]
            if cycles > 1.5 * min(seen)[0]:
                break
        return min(seen)

    def choose(self) -> tuple[float, Extents, tuple[Pass, ...]]:
        routes = sorted(self.routes(), key=lambda route: self.work(route, self.extents(route, self.whole), L2_CYCLES))
        return min((*self.best_tile(route), route) for route in routes[:3])

    def dense(self, extents: Extents, row_length: int) -> Extents:
        return extents[H] * row_length, row_length, self.p.channels

    def form(self, axis: int, tile: int, stages: list[Stage]) -> Form:
        band = self.p.bands[axis]
        if not band.changes:
            return Form(tile)
        stage = next(stage for stage in stages if axis in stage.axes)
        size = stage.src_type.itemsize
        return Form(
            tile,
            band.most_taps,
            stage.src_strides[axis] * size,
            size,
            stage.window,
            self.lanes,
            *self.table_bytes(band, tile, stage.window),
            wide=self.p.sum_type == F64,
            bounded=stage is stages[0],
            kept=self.keeps(band, tile, stage.window),
            repeats=tile % band.period == 0,
        )

    def plan(self) -> Plan:
        p = self.p
        cycles, tile, route = self.choose()
        sizes = self.extents(route, tile)
        source = tuple(band.reads for band in p.bands)
        strides = [self.dense(source, source[W] * p.channels)]
        strides += [self.dense(extents, self.row_length(extents)) for extents in sizes[1:-1]]
        strides += [self.dense(self.whole, self.whole[W] * p.channels)]
        stages: list[Stage] = []
        end = 0
        for number, (step, after) in enumerate(zip(route, sizes[1:], strict=True)):
            row = after[W] * p.channels if tile[W] == self.whole[W] else 0
            n = 0 if step.window else p.channels if W in step.axes else row
            src_type = p.sum_type if number else p.src_type
            stages.append(Stage(step.axes, step.window, src_type, strides[number], strides[number + 1], end, n))
            if number < len(route) - 1:
                end += round_up(self.buffer_bytes(after), LINE) + 2 * LINE  # a window may reach beyond the last row
        return Plan(tuple(stages), tuple(self.form(axis, tile[axis], stages) for axis in (D, H, W)), end, cycles)
