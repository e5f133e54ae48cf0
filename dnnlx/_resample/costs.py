"""A model of the cycles that a tile takes, given the passes that it goes through. Its constants fit Zen 5."""

import math
from typing import NamedTuple

from .._core.dtypes import S16, DType
from .._core.sizes import ceil_div
from .bands import Joint
from .geometry import LINE, D, Extents, Geometry, H, Pass, Route, W

CALL_CYCLES = 25
TILE_CYCLES = 150
TAP_WRITING_CYCLES = 40
SPARE_TASKS = 2  # threads end about this many tasks apart
UNSHARED_CYCLES = 6000  # a shorter job stays on one thread


class Memory(NamedTuple):
    """Cycles to read a line and to write one, and until prefetching has found a new run of lines."""

    read: float
    write: float
    run: float


L1, L2, L3, MAIN = Memory(0, 0, 0), Memory(0.9, 1.5, 0), Memory(1.6, 2.3, 50), Memory(6.5, 6.5, 200)
STREAMED = MAIN._replace(write=4.5, run=60)


class Costs(Geometry):
    def steps(self, step: Pass, after: Extents) -> float:
        """How often the kernel's outer loop runs: once for each tile of sums, or for each window."""
        runs, n = self.runs(step, after)
        vectors = ceil_div(n, self.lanes)
        each = vectors * self.mean_windows(step) if step.window else ceil_div(vectors, step.carried or 8)
        return runs / after[H] * ceil_div(after[H], self.rows_at_once(step)) * each

    def mean_windows(self, step: Pass) -> float:
        """The bound of a joint axis is loose, since it counts whole rows."""
        return max(self.windows(step)[0] * (0.65 if isinstance(self.p.bands[W], Joint) else 1), 1)

    def arithmetic(self, step: Pass, before: Extents, after: Extents, src: DType, dst: DType) -> float:
        runs, n = self.runs(step, after)
        vectors, steps = runs * ceil_div(n, self.lanes), self.steps(step, after)
        load = 0.45 if src == self.p.sum_type else 1.0
        store = 0.8 if dst == self.p.sum_type else 2.0 if n >= 2 * self.lanes and not step.window else 3.2
        unmasked = not self.machine.has("avx512") and min(src.itemsize, dst.itemsize) < 4
        pieces = 8 * bool(n % self.lanes) if self.p.sum_type == S16 else n % self.lanes  # or as slow as that many
        tails = runs * pieces * (1 if step.window else 3) * unmasked
        if step.window:
            windows, rounds = self.mean_windows(step), float(math.prod(self.windows(step)))
            rounds = min(rounds, round(self.lanes * self.taps[W]) + step.parts)
            if isinstance(self.p.bands[W], Joint):
                rounds = min(rounds, max(self.taps[W], windows))
            picks = (windows + 0.4 * rounds) * (1.6 if step.window > self.lanes else 1) + step.parts - 1
            picks += windows * step.window / self.lanes * (load - 0.45)
            return vectors * (picks + store) + steps * (1 + 1.4 * rounds / windows) + tails
        load += 0.6 if n % self.lanes and W in step.axes else 0  # vectors straddle lines
        if self.machine.isa == "portable" and len(step.axes) > 1:  # it carries nothing, and converts at every tap
            return 2 * vectors * (math.prod(self.taps[axis] for axis in step.axes) * load + store)
        if step.carried:
            loads = self.taps[H] * min(self.taps[W], before[W] / after[W])
            branches = (1.5 + loads + self.taps[W]) * (1 if self.machine.has("avx512") else 1.6)
            return vectors * (loads * load + 0.25 * self.taps[W] + store) + steps * branches + tails
        taps = math.prod(self.taps[axis] for axis in step.axes)
        return vectors * (taps * load + store) + steps * (1.5 + taps) + tails

    def run_count(self, extents: Extents, whole: Extents, step: Pass, skips: bool = False) -> float:
        d, h, w = extents
        pieces = ceil_div(self.p.channels, step.carried * self.lanes) if step.carried else 1
        short_pieces = d * h * w * pieces / 100 if pieces > 1 else 0
        return short_pieces + (d * h if w < whole[W] or skips else d if h < whole[H] else 1)

    def rereading(self, step: Pass, before: Extents, after: Extents, dtype: DType) -> float:
        """A row that serves several results comes from L2 again, unless it has stayed in L1."""
        taps = math.prod(self.taps[axis] for axis in step.axes if axis != W)
        row, written = self.nbytes(before[W:], dtype), self.nbytes(after[W:], dtype)
        fetched = taps * after[D] * after[H]
        if taps * row + written <= 0.7 * self.machine.l1_bytes:
            fetched = (self.taps[D] if D in step.axes else 1) * after[D] * before[H]
        return max(fetched - before[D] * before[H], 0) * row / LINE * L2.read

    def moving(self, route: Route, sizes: list[Extents], number: int, buffers: Memory) -> float:
        step, before, after = route[number], sizes[number], sizes[number + 1]
        outside = MAIN if self.far else L3
        if number == 0:
            reading = self.nbytes(before, self.p.src_type) / LINE * outside.read
            cycles = self.share(step, D) * min(  # short gaps between rows cost no more than reading them
                share * (reading + self.run_count(before, self.source, step, share < 1) * outside.run)
                for share in (1, self.share(step, H))
            )
        else:
            cycles = self.buffer_bytes(before) / LINE * buffers.read
        cycles += self.rereading(step, before, after, self.p.sum_type if number else self.p.src_type)
        if number < len(route) - 1:
            return cycles + self.buffer_bytes(after) / LINE * buffers.write
        outside = STREAMED if self.can_stream(step, after) else outside
        lines = self.nbytes(after, self.p.dst_type) / LINE
        return cycles + lines * outside.write + self.run_count(after, self.whole, step) * outside.run

    def efforts(self, route: Route, sizes: list[Extents]) -> list[float]:
        types = [self.p.src_type, *[self.p.sum_type] * (len(route) - 1), self.p.dst_type]
        return [self.arithmetic(step, sizes[n], sizes[n + 1], types[n], types[n + 1]) for n, step in enumerate(route)]

    def passes(self, route: Route, sizes: list[Extents], buffers: Memory) -> float:
        """Within a pass, arithmetic and the moving of lines mostly overlap."""
        pairs = [(effort, self.moving(route, sizes, n, buffers)) for n, effort in enumerate(self.efforts(route, sizes))]
        return sum(max(pair) + 0.45 * min(pair) for pair in pairs)

    def job(self, route: Route, tile: Extents) -> float:
        route, sizes = self.flattened(route, tile), self.extents(route, tile)
        buffer_bytes, sheets = sum(self.buffers(route, sizes)), self.sheets(sizes)
        hot = sum(self.buffer_bytes((min(d, sheets), h, w)) for d, h, w in sizes[1:-1])
        task = TILE_CYCLES + self.passes(route, sizes, L1 if hot <= self.machine.l1_bytes / 2 else L2)
        written = 0 if self.can_stream(route[-1], tile) else self.nbytes(tile, self.p.dst_type)
        held = buffer_bytes + 2 * self.far * (self.nbytes(sizes[0], self.p.src_type) + written)  # with the next tile
        room, penalty = (0.5, 0.25) if self.far else (0.7, 0.08)  # what is fetched too early must be fetched again
        task *= 1 + penalty * max(held / (self.machine.l2_bytes * room) - 1, 0)
        for step, after in zip(route, sizes[1:], strict=True):
            task += CALL_CYCLES * (
                after[D] if W in step.axes and tile[H] < self.whole[H] else ceil_div(after[D], sheets)
            )
            for axis in step.axes:
                if not self.keeps(axis, tile[axis], step):
                    spill = sum(self.table_bytes(axis, tile[axis], step)) / self.machine.l2_bytes
                    task += tile[axis] * self.taps[axis] * TAP_WRITING_CYCLES * (1 + spill)
        total = task * self.p.planes * math.prod(w / t for w, t in zip(self.whole, tile, strict=True))
        return total + SPARE_TASKS * task * (total > UNSHARED_CYCLES)
