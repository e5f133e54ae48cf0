"""Cuts the passes of a normalization into tasks, and lays out their scratch memory and prefetching."""

import math
from typing import NamedTuple

from .._core.arrays import TensorDesc
from .._core.cpu import Machine, l1_sets
from .._core.kernels import ReorderSpec, plain_store
from .._core.sizes import ceil_div, round_up
from . import sliding
from .arrangement import NARROWEST_ROW
from .descriptor import LrnDesc
from .passes import Pass, Passes
from .specs import LrnSpec, Taps

ROWS_PER_HALO = 8  # a task repeats no more than this share of its neighbour's work
TASK_BYTES = 256 << 10  # of the result, which repay the fence that ends a task
LEAD_BYTES = 4096  # how far ahead memory must be asked for, to arrive in time
RAGGED_STREAM_BYTES = 4096  # a row that repays streaming although its ends are not aligned
SHORTEST_SHARED = 2048  # elements in a strip that is cut only to make more tasks
TASKS = 32  # enough to share out evenly


class Geometry(NamedTuple):
    """Mirrors the struct in rows.pxd. A piece is `band` rows by `width` columns, done `step` rows at a time."""

    pieces: int
    batch: int  # pieces in a task
    strands: int  # blocks of channels that go along the rows together
    rows: dict[str, int]
    band: int
    step: int
    width: int
    ring: int
    pitch: int  # of a row of the ring
    margin: int  # zeros around each row of the first pass's sums
    stacks: bool
    realigns: bool  # stacked passes stream at any alignment
    lead: int  # rows between the next step and those being fetched
    block: int  # if not 0, rows are gathered from blocks of this many channels: the window is too wide for them
    real_size: int
    sizes: list[int]  # of an element of x, dy and the result
    partial: list[int]  # this and the rest are places in scratch memory
    g: int
    t: int
    gathered: list[int]
    zeros: int
    discarded: int


class Plan(NamedTuple):
    algorithm: str
    geometry: Geometry
    inputs: dict[str, TensorDesc]
    dst: TensorDesc
    stages: list[list[Pass]]
    streaming: LrnSpec | None  # the last pass, for a result that is aligned
    copies: list[ReorderSpec]  # between blocks and rows, for x, dy and the result
    scratch_bytes: int
    nanoseconds: float


class Planner(Passes):
    def __init__(self, desc: LrnDesc, machine: Machine, backward: bool) -> None:
        super().__init__(desc, machine, backward)
        self.moved, self.scratch_bytes = self.x.nbytes + self.dy.nbytes * backward + self.dst.nbytes, 0

    def operations(self, each: Pass) -> float:
        """For one vector."""
        spec = each.spec
        if spec.taps in (Taps.STACKED, Taps.UNROLLED):
            return (spec.interleaved.length or spec.program.length) // spec.vectors
        if spec.taps == Taps.DOUBLED and self.machine.isa != "portable":
            return self.doubling_operations(each.axis)
        return spec.program.length + 2 * (spec.before + spec.after)

    def cut(self, passes: list[Pass]) -> tuple[int, int, int, int]:
        """The band, step, width and ring of a piece."""
        rows, elements = self.rows, self.machine.l1_bytes // self.real.itemsize
        least_band = max(ROWS_PER_HALO * rows.halo, 1)
        if not rows.halo:
            vectors = math.lcm(*(each.spec.vectors for each in passes if each.spec.taps != Taps.DOUBLED))
            block = vectors // self.strands * self.lanes
            whole_blocks = block // math.gcd(rows.inner, block)
            lone = min(max(self.x.size // TASKS, elements), 4 * elements) // self.strands  # few fillings of a pipeline
            buffered = len(passes) > 1 or self.block  # and the buffers must stay in L1
            step = max((elements // 8 if buffered else lone) // rows.inner, 1)
            step = min(step // whole_blocks * whole_blocks or step, rows.length)
            return step, step, rows.inner, step
        if rows.inner < NARROWEST_ROW:
            band = ceil_div(rows.length, max(rows.length // max(elements // 4 // rows.inner, least_band), 1))
            return band, band, rows.inner, min(band + rows.halo, rows.length)
        width = rows.inner
        if not self.others:
            live_rows = (rows.halo + 4) * (3 if self.backward else 1)  # those being fetched included
            room = self.machine.l2_bytes // 3 // self.real.itemsize if self.stack else elements
            most = max(room // live_rows, 2 * NARROWEST_ROW)
            most = min(most, max(ceil_div(width, ceil_div(TASKS, self.outer)), SHORTEST_SHARED))
            width = min(round_up(ceil_div(width, ceil_div(width, most)), 64), width)
        bands = min(ceil_div(TASKS, self.outer * ceil_div(rows.inner, width)), max(rows.length // least_band, 1))
        step = self.stack or 1
        return ceil_div(rows.length, bands * step) * step, step, width, rows.halo + step

    def fetching_ahead(self, stages: list[list[Pass]], streams: bool) -> list[list[Pass]]:
        """Each pass fetches its share of the next step's rows, so that memory is busy all the time."""
        total = sum(self.operations(each) for passes in stages for each in passes)
        sizes = (self.x.dtype.itemsize, self.dy.dtype.itemsize * self.backward, self.dst.dtype.itemsize * (not streams))
        rows = self.stack if self.stack and not self.others else self.strands  # that lie apart
        row_bytes = tuple((self.rows.inner if self.stack else self.rows.period) * size for size in sizes if rows > 1)

        def sharing(each: Pass) -> Pass:
            elements = each.spec.vectors * self.lanes * self.operations(each)
            ahead = tuple(math.ceil(elements * size / (total * rows)) for size in sizes)
            return each._replace(spec=each.spec._replace(ahead=ahead, row_bytes=row_bytes))

        return [[sharing(each) for each in passes] for passes in stages]

    def streams(self, last: Pass, elements: int) -> bool:
        """Whether the result, stored in runs of so many elements, should bypass the cache."""
        size, taps = self.dst.dtype.itemsize, last.spec.taps
        pairs = size == 2 and taps != Taps.STACKED and last.spec.vectors // self.strands % 2 == 0
        whole_vectors = self.dst.dtype == self.real or pairs
        if taps == Taps.STACKED:
            elements //= self.stack
        realigns = taps in (Taps.GIVEN, Taps.BLOCKED) or (taps == Taps.STACKED and self.machine.has("avx512"))
        aligned = (self.rows.inner if self.rows.halo else elements) * size % 64 == 0
        aligned |= realigns and elements * size >= RAGGED_STREAM_BYTES
        aligned &= self.strands == 1 or self.rows.period * size % 64 == 0
        # Loads from the same set of L1 hold up the half-filled lines of a stack, at up to eight times the cost.
        crowded = taps == Taps.STACKED and self.machine.needs_l1 and l1_sets(self.rows.inner * size) <= 2
        return (
            self.machine.streams(self.moved * 2 // 3)  # until then, enough of it would stay in the cache
            and aligned
            and whole_vectors
            and not (self.block or crowded)
        )

    def nanoseconds(self, passes: list[Pass]) -> float:
        """Where rows are narrow, those whose windows are clipped fill only part of a vector."""
        clipped = (p.axis for p in passes if p.spec.taps == Taps.GIVEN and p.axis.length and p.axis.inner < self.lanes)
        waste = sum(axis.halo * min(axis.halo / axis.length, 1) * self.lanes / axis.inner * 8 for axis in clipped)
        return self.machine.nanoseconds(self.x.size / self.lanes * (sum(map(self.operations, passes)) + waste) / 3)

    def reserve(self, elements: int, margin: int = 0) -> int:
        """A place in scratch memory, with `margin` readable elements on each side."""
        margin, size = (round_up(count * self.real.itemsize, 64) for count in (margin, elements))
        start = self.scratch_bytes + margin
        self.scratch_bytes = start + size + margin
        return start

    def geometry(self, stages: list[list[Pass]]) -> Geometry:
        """Reserves the scratch memory that it names."""
        passes, size = [each for stage in stages for each in stage], self.real.itemsize
        band, step, width, ring = self.cut(passes)
        pieces = self.outer * ceil_div(self.rows.length, band) * ceil_div(self.rows.inner, width)
        margin = round_up(max((p.axis.reach for p in passes if not p.axis.length), default=0), self.lanes)
        pitch = width if step > 1 and not self.stack else round_up(width, self.lanes)
        lead = LEAD_BYTES // (width * size * self.strands)
        if step > 1:  # a step ahead is far enough, and for the long steps of a lone pass it is too far
            lead = 2 * lead + 1 - step if len(passes) == 1 and not self.rows.halo else 0
        sums = step * (width + margin)
        return Geometry(
            pieces=pieces,
            batch=max(min(TASK_BYTES // (band * width * self.strands * size), pieces // TASKS), 1),
            strands=self.strands,
            rows=self.rows._asdict(),
            band=band,
            step=step,
            width=width,
            ring=ring,
            pitch=pitch,
            margin=margin,
            stacks=bool(self.stack),
            realigns=self.machine.has("avx512"),
            lead=lead,
            block=self.block,
            real_size=size,
            sizes=[tensor.dtype.itemsize for tensor in (self.x, self.dy, self.dst)],
            partial=[self.reserve(sums * (len(stages[0]) > i), margin + self.lanes) for i in (1, 2, 3)],
            g=self.reserve(ring * pitch * self.backward, self.lanes),
            t=self.reserve(ring * pitch * self.backward, self.lanes),
            gathered=[self.reserve(band * width * bool(self.block)) for _ in range(3)],
            zeros=self.reserve(width * bool(self.stack)),
            discarded=self.reserve(width * bool(self.stack)),
        )

    def copies(self, width: int) -> list[ReorderSpec]:
        if not self.block:
            return []
        real, block = self.real, self.block
        gathers = [ReorderSpec(given.dtype, block, 1, plain_store(real, real, width)) for given in (self.x, self.dy)]
        return [*gathers, ReorderSpec(real, width, 1, plain_store(real, self.dst.dtype, block))]

    def plan(self) -> Plan:
        stages = self.best_stages()
        geometry = self.geometry(stages)
        nanoseconds = self.nanoseconds([each for stage in stages for each in stage])
        streaming = None
        if self.machine.prefetches(self.moved):
            stages = self.fetching_ahead(stages, False)
        if self.streams(stages[-1][-1], geometry.step * geometry.width):
            plain = stages[-1][-1]  # serves where the result is not aligned
            stages = self.fetching_ahead(stages, True)
            streaming, stages[-1][-1] = stages[-1][-1].spec._replace(stream=True), plain
        plan = Plan(
            algorithm="+".join(each.spec.taps.name.lower() for each in stages[0]),
            geometry=geometry,
            inputs={"x": self.x, "dy": self.dy} if self.backward else {"x": self.x},
            dst=self.dst,
            stages=stages,
            streaming=streaming,
            copies=self.copies(geometry.width),
            scratch_bytes=self.scratch_bytes,
            nanoseconds=nanoseconds,
        )
        if nanoseconds > sliding.nanoseconds(self.desc, self.backward):
            return plan._replace(algorithm="sliding", stages=[], streaming=None, scratch_bytes=0)
        return plan
