"""Chooses the cheapest passes and tile, and lays out their buffers and tables."""

import math
from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

from .._core.cpu import Machine
from .._core.dtypes import S16, DType
from .._core.sizes import ceil_div, round_up
from .bands import Joint
from .costs import L2, Costs
from .geometry import LINE, SHORTEST_UNALIGNED_STREAM, D, Extents, H, Pass, Route, W
from .problem import Problem

ROUTES_TILED = 4  # of those that are cheapest without tiles
MOST_CARRIED_TAPS = 4
LONGEST_BURST = 6 * LINE


class Form(NamedTuple):
    """The tables of one axis."""

    tile: int
    taps: int = 0  # the most for one result; 0 if the axis stays as it is
    stride: int = 0  # of the cells that are read, in bytes
    itemsize: int = 0
    weight_bytes: int = 0
    window: int = 0
    parts: int = 1
    lanes: int = 0
    round_bytes: int = 0
    taps_bytes: int = 0  # for one tile
    windows_bytes: int = 0  # for one tile, at most
    bounded: bool = False  # windows must end within the row
    kept: bool = False
    repeats: bool = False  # tiles away from the edges have equal tables
    even: bool = False  # tiles differ by one cell at most, so that threads get equal shares
    sparse: bool = False  # some cells of the source are never read


class Stage(NamedTuple):
    """A pass within its plan. Strides are in elements."""

    axes: tuple[int, ...]
    window: int
    parts: int
    carried: int
    flat: bool
    rows: int  # at a time
    src_type: DType
    src_strides: Extents
    dst_strides: Extents
    buffer: int  # where it writes in scratch memory, unless it is the last
    n: int  # the length of the kernel's runs, or 0 if each call tells
    streams: bool


class Lookahead(NamedTuple):
    """What a tile prefetches of the next one's memory."""

    paces: tuple[tuple[int, bool], ...]  # for each stage, the kernel's pace and whether that is for each tap
    src: bool = False
    dst: bool = False
    runs: int = 0  # at most


class Plan(NamedTuple):
    stages: tuple[Stage, ...]
    forms: tuple[Form, ...]
    lanes: int
    sheets: int  # of a tile that go through the stages at a time
    buffer_bytes: int
    lookahead: Lookahead
    cycles: float

    @property
    def algorithm(self) -> str:
        return "_".join("".join("dhw"[axis] for axis in stage.axes) or "copy" for stage in self.stages)


class Planner:
    def __init__(self, problem: Problem, machine: Machine) -> None:
        self.p, self.machine, self.costs = problem, machine, Costs(problem, machine)
        self.whole = self.costs.whole

    def best_parts(self, window: int) -> Pass:
        """Sharing many taps among lanes keeps a vector's taps within few windows."""
        costs, sums = self.costs, self.p.sum_type
        most = 1 if sums == S16 else min(self.p.bands[W].most_taps, costs.lanes)
        steps = [Pass((W,), window, 1 << power) for power in range(most.bit_length())]
        return min(steps, key=lambda step: costs.arithmetic(step, costs.source, self.whole, sums, sums))

    def ways(self, axes: tuple[int, ...]) -> Iterator[Pass]:
        lanes, taps = self.costs.lanes, self.p.bands[W].most_taps
        if len(axes) < 2 or self.p.sum_type != S16:  # a product of two weights would lose bits
            yield Pass(axes)
        if axes == (W,):
            windows = (lanes, 2 * lanes) if self.machine.has("avx512") else (lanes,)
            picking = [self.best_parts(window) for window in windows]
            yield from (step for step in picking if self.costs.table_bytes(W, 1, step)[1] < self.machine.l2_bytes)
        if axes == (H, W) and self.p.weighted and taps <= MOST_CARRIED_TAPS:
            vectors = min((self.machine.registers - 4) // (taps + 1), 8)
            yield Pass(axes, carried=1 << vectors.bit_length() - 1)

    def routes(self) -> Iterator[Route]:
        """Every order of the axes that change, with each way to treat an axis or neighbours at once."""
        changing = [axis for axis, band in enumerate(self.p.bands) if band.changes]
        groupings: list[list[tuple[int, ...]]] = [[(axis,) for axis in changing] or [()]]
        groupings += [
            [pair, *((axis,) for axis in changing if axis not in pair)]
            for pair in ((D, H), (H, W))
            if set(pair) <= set(changing)
        ]
        if len(changing) == 3 and not self.p.weighted:
            groupings.append([(D, H, W)])
        for groups in groupings:
            for order in permutations(groups):
                for route in product(*map(self.ways, order)):
                    # A window must not reach beyond the source, so a shorter row is copied to a buffer first.
                    short = route[0].window > self.p.bands[W].reads * self.p.channels
                    yield (Pass(()), *route) if short else route

    def halved(self, tile: Extents, axis: int) -> Extents:
        """Whole periods let tiles share a table, and whole lines keep the rows of buffers aligned."""
        half = ceil_div(tile[axis], 2)
        aligned = LINE // math.gcd(LINE, self.p.channels * self.p.dst_type.itemsize) if axis == W else 1
        units = (math.lcm(self.costs.period(axis), aligned), aligned)
        unit = next((unit for unit in units if 2 * unit <= half or unit == half), 1)
        return (*tile[:axis], round_up(half, unit), *tile[axis + 1 :])

    def best_tile(self, route: Route) -> tuple[float, Extents]:
        """Halves the axis that costs least, for as long as that may pay, and takes the best on the way."""
        tile, axes = self.whole, (D, H) if isinstance(self.p.bands[W], Joint) else (D, H, W)
        seen = [(self.costs.job(route, tile), tile)]
        while smaller := [self.halved(tile, axis) for axis in axes if tile[axis] > 1]:
            seen.append(min((self.costs.job(route, candidate), candidate) for candidate in smaller))
            cycles, tile = seen[-1]
            if cycles > 1.3 * min(seen)[0]:
                break
        return min(seen)

    def untiled_cycles(self, route: Route) -> float:
        return self.costs.passes(self.costs.flattened(route, self.whole), self.costs.extents(route, self.whole), L2)

    def choose(self) -> tuple[float, Extents, Route]:
        routes = sorted(self.routes(), key=self.untiled_cycles)
        return min((*self.best_tile(route), route) for route in routes[:ROUTES_TILED])

    def form(self, axis: int, tile: int, route: Route, stages: list[Stage]) -> Form:
        band = self.p.bands[axis]
        if not band.changes:
            return Form(tile, even=axis != W)
        step, stage = next((step, stage) for step, stage in zip(route, stages, strict=True) if axis in step.axes)
        size, repeats = stage.src_type.itemsize, tile % self.costs.period(axis) == 0
        return Form(
            tile,
            band.most_taps,
            stage.src_strides[axis] * size,
            size,
            self.p.sum_type.itemsize,
            step.window,
            step.parts,
            self.costs.lanes,
            self.costs.round_bytes,
            *self.costs.table_bytes(axis, tile, step),
            bounded=stage is stages[0],
            kept=self.costs.keeps(axis, tile, step),
            repeats=repeats,
            even=axis != W and not repeats,
            sparse=self.costs.share(route[0], axis) < 1,
        )

    def pace(self, step: Pass, after: Extents, nbytes: float) -> tuple[int, bool]:
        """A long burst of prefetches would stall the arithmetic, so it is divided among the taps."""
        pace = nbytes / self.costs.steps(step, after)
        by_taps = pace > LONGEST_BURST and bool(step.axes) and not step.carried and not step.window
        pace /= max(self.costs.taps[step.axes[0]], 1) if by_taps else 1
        return min(math.ceil(pace), 8 * LONGEST_BURST), by_taps

    def lookahead(self, route: Route, sizes: list[Extents]) -> Lookahead:
        """Spreads the prefetching of a tile in main memory evenly over the arithmetic of the one before."""
        costs, p = self.costs, self.p
        src = costs.nbytes(sizes[0], p.src_type) * costs.far * costs.share(route[0], D) * costs.share(route[0], H)
        dst = costs.nbytes(sizes[-1], p.dst_type) * (costs.far and not costs.can_stream(route[-1], sizes[-1]))
        efforts = costs.efforts(route, sizes)
        rate = (src + dst) / sum(efforts)
        paces = tuple(self.pace(step, sizes[n + 1], rate * efforts[n]) for n, step in enumerate(route))
        runs = sum(d * h for d, h, _ in (sizes[0], sizes[-1]))
        return Lookahead(paces, src > 0, dst > 0, runs * costs.far)

    def plan(self) -> Plan:
        p, costs = self.p, self.costs
        cycles, tile, route = self.choose()
        route, sizes = costs.flattened(route, tile), costs.extents(route, tile)
        whole_rows = tile[W] == self.whole[W]
        flat = [step.flat for step in route]
        blocks = [
            (extents[H], extents[W] * p.channels if any(flat[number - 1 : number + 1]) else costs.row_length(extents))
            for number, extents in enumerate(sizes)
        ]
        blocks[0], blocks[-1] = ((extents[H], extents[W] * p.channels) for extents in (costs.source, self.whole))
        strides = [(rows * length, length, p.channels) for rows, length in blocks]
        stages: list[Stage] = []
        end = 0
        for number, (step, after) in enumerate(zip(route, sizes[1:], strict=True)):
            last, src_type = number == len(route) - 1, p.sum_type if number else p.src_type
            streams = last and costs.can_stream(step, tile)
            n = costs.runs(step, after)[1]
            aligns = streams and n * p.dst_type.itemsize >= SHORTEST_UNALIGNED_STREAM
            if step.window or step.flat or (W not in step.axes and (aligns or not whole_rows)):
                n = 0
            rows = costs.rows_at_once(step)
            stages.append(Stage(*step, rows, src_type, strides[number], strides[number + 1], end, n, streams))
            if not last:
                end += round_up(costs.buffers(route, sizes)[number], LINE) + 2 * LINE  # a window may reach beyond it
        forms = tuple(self.form(axis, tile[axis], route, stages) for axis in (D, H, W))
        return Plan(tuple(stages), forms, costs.lanes, costs.sheets(sizes), end, self.lookahead(route, sizes), cycles)


def best_plan(problem: Problem, machine: Machine) -> tuple[Problem, Plan]:
    """The cheapest variant of a problem, and its plan."""
    plans = [(variant, Planner(variant, machine).plan()) for variant in problem.variants()]
    return min(plans, key=lambda pair: pair[1].cycles)
