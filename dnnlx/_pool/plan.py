"""Chooses the kernels that run the tasks of a tiling, and lays out their scratch memory."""

import math
from typing import Any, NamedTuple

from .._core.arrays import TensorDesc
from .._core.cpu import Machine
from .._core.dnnlx_jit import MOST_OPEN_LINES, PAGE
from .._core.dtypes import BITS, F64, S32, DType, readable
from .._core.kernels import ReorderSpec, Spread, plain_store
from .._core.layout import triple
from .._core.sizes import ceil_div, even_part, part_sizes, round_up
from . import sliding
from .descriptor import Axis, PoolDesc
from .specs import Block, Kind, PoolPlanesSpec, PoolSpec, Row, best_block
from .tiling import Tiling

LONGEST_PLAIN_SUM = 512
AHEAD = 12288  # bytes that are prefetched, over all streams of loads
GATHERED = 32  # channels that a task copies out of pixels which crowd the cache
LINE_CYCLES = 100  # to list one, and to start on it
STATE_MARGIN, STATE_PARTS = 64, 4  # before the waiting rows, as in PoolSpec::state_part
LINE_BYTES, TAP_BYTES = 64, 32  # of a PoolLine and a PoolTap

Kernels = list[PoolSpec] | list[PoolPlanesSpec]
Variant = tuple[Row, int, Block]  # of one kernel: its row, channels and block


class Grid(NamedTuple):
    """Where a tensor, or a box in scratch memory, keeps its elements."""

    itemsize: int
    strides: tuple[int, ...]  # through depth, height, width and slices
    channel_stride: int = 1


class Sweep(NamedTuple):
    """Mirrors the struct in lines.pxd."""

    kind: Kind
    rows: bool  # kernels run along the rows
    src: Grid
    dy: Grid
    dst: Grid
    lines: int  # this, `table` and `state` are places in scratch memory
    table: int = 0
    state: int = 0
    entries: Grid = Grid(0, (0, 0, 0, 0))  # of the table
    states: Grid = Grid(0, (0, 0, 0, 0))
    ring: tuple[int, ...] = (1, 1, 1)

    def fields(self) -> dict[str, Any]:
        return {name: value._asdict() if isinstance(value, Grid) else value for name, value in self._asdict().items()}


class Transposition(NamedTuple):
    spec: ReorderSpec
    cells: int  # of a plane
    buffer: int  # in scratch memory


class Plan(NamedTuple):
    algorithm: str
    geometry: dict[str, Any]  # the struct in lines.pxd
    inputs: dict[str, TensorDesc]
    dst: TensorDesc
    sweep: Sweep
    kernels: Kernels  # for whole groups and then for the last: the first, inner and last two tiles of a row
    transpositions: list[Transposition]  # of the sources, and of the result
    fill: DType | None  # the type in which padding needs the source's zero point
    scratch_bytes: int
    cycles: float
    nanoseconds: float


def _grid(itemsize: int, extents: list[int], pitch: int) -> Grid:
    return Grid(itemsize, tuple(pitch * math.prod(extents[start:]) for start in (1, 2, 3, 0)))


class Planner:
    """For one `way` of the package's list; by default it chooses among those that work in place.

    For "sliding" it plans only the epilogue, on results that NumPy has made.
    """

    def __init__(self, desc: PoolDesc, machine: Machine, way: str = "") -> None:
        self.way = way
        self.desc, self.machine, self.epilogue = desc, machine, desc.epilogue
        self.sums, self.lanes = self.epilogue.sums, machine.lanes(self.epilogue.sums)
        x = desc.layout.served(desc.x, readable(desc.src_dtype, self.sums) if desc.dy else desc.src_dtype)
        self.inputs, self.dst = {"x": x}, self.epilogue.dst.stored_as(order=x.order)
        self.kind = Kind.AVERAGES if desc.average else Kind.MAXIMA
        if desc.dy:
            self.inputs["dy"] = desc.dy.stored_as(readable(desc.dy.dtype, self.sums), x.order)
            self.kind = Kind.SHARES if desc.average else Kind.ROUTES
        self.tensors = [*self.inputs.values(), self.dst][self.kind == Kind.SHARES :]
        self.types = [tensor.dtype for tensor in self.tensors[:-1]]
        image = desc.layout.image(x)
        axes = [axis._replace(stride=min(axis.stride, axis.cells + axis.before)) for axis in triple(desc.axes, Axis())]
        if way == "sliding":
            self.kind, self.types = Kind.MAXIMA, [self.sums]
            axes = [Axis(n, n) for n in desc.layout.image(self.dst).size]
        padded = desc.count_include_pad and any(axis.before or axis.after for axis in axes)
        self.fills = self.kind == Kind.AVERAGES and padded and "src_zero_point" in self.epilogue.given
        self.per_channel = self.epilogue.by_channel
        self.packed = self.types[0]
        packable = (
            self.sums == S32 and not self.epilogue.slots and not self.epilogue.steps and self.dst.dtype == self.packed
        )
        packing = S32.itemsize // self.packed.itemsize if packable else 1
        pitch = max(image.block if image.blocked or image.channels_last else 1, 1)
        self.slices_per_image = image.channels // pitch
        slices, self.planes, self.block = image.n * self.slices_per_image, 0, 0
        self.image_blocks = pitch // GATHERED if way == "gathered" else 0
        if self.image_blocks:
            self.planes, self.block = slices * pitch, GATHERED
            pitch, slices = self.block, slices * self.image_blocks
        elif way == "transposed":
            fitting = machine.l1_bytes // 6 // self.packed.itemsize // math.prod(image.size)
            self.planes, self.block = slices, even_part(slices, fitting, self.lanes * packing)
            pitch, slices = self.block, ceil_div(slices, self.block)
        self.packs = packable and pitch % packing == 0
        if self.packs:
            pitch, self.types = pitch // packing, [S32]
        self.moved = sum(tensor.nbytes for tensor in self.tensors)
        self.far = machine.prefetches(self.moved)
        self.tiling = Tiling(axes, slices, pitch, self.kind, self.lanes, machine)
        self.scratch_bytes = 64  # the first bytes are the driver's own

    def is_crowded(self) -> bool:
        """Whether cells are read many times, and L1 cannot keep them, while a copy of a few channels would fit L2."""
        t, machine = self.tiling, self.machine
        rereads = math.prod(axis.taps() * axis.outputs for axis in t.axes) > 4 * t.cells
        in_use = math.prod(axis.taps() / axis.stride for axis in t.axes)
        crowded = machine.needs_l1 and in_use > 1.4 * machine.lines_held(t.pitch * self.types[0].itemsize)
        fits = t.pitch % (4 * GATHERED) == 0 and t.cells * GATHERED * self.sums.itemsize <= machine.l2_bytes // 2
        return rereads and crowded and fits and t.slices > 0 and self.kind != Kind.ROUTES

    def best_block(self, row: Row, channels: int, axes: list[Axis]) -> Block:
        shared = channels == self.tiling.pitch and (channels == 1 or not self.per_channel)
        far = self.far or (not self.tiling.overlaps and self.moved > 2 * self.machine.cores * self.machine.l2_bytes)
        held = self.machine.lines_held(self.tiling.pitch * self.types[0].itemsize)
        return best_block(
            self.kind, row, channels, axes, self.tiling.overlaps, shared, far, held, self.lanes, self.machine
        )

    def reserve(self, size: int) -> int:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + round_up(size, 64)
        return start

    def choose_blocks(self) -> tuple[bool, list[Variant]]:
        """Whether kernels run along the rows, and each one's variant."""
        t, tiles = self.tiling, ceil_div(self.tiling.outputs[2], self.tiling.tiles[2])
        rows = [t.row(min(max(n, 0), tiles - 1), self.desc.count_include_pad) for n in (0, 1, tiles - 2, tiles - 1)]
        variants = [(row, n) for n in part_sizes(t.pitch, t.group) for row in rows]
        by_rows = {variant: self.best_block(*variant, t.axes[:2]) for variant in set(variants)}
        by_pixels = {n: self.best_block(Row(), n, t.axes) for n in {n for _, n in variants}}
        cycles = (by_pixels[t.group].cycles + LINE_CYCLES) * rows[0].steps(self.kind)
        # Hardware prefetchers follow a load that steps from one long pixel to the next, but not a row of such loads.
        steps = self.kind == Kind.ROUTES and t.outputs[2] == 1 and t.group >= 16 * self.lanes
        if not steps and by_rows[variants[0]].cycles <= cycles and all(block.pixels for block in by_rows.values()):
            return True, [(*variant, by_rows[variant]) for variant in variants]
        return False, [(Row(), n, by_pixels[n]._replace(cycles=cycles)) for _, n in variants]

    def waiting_rows(self, looped: list[Axis]) -> list[int]:
        """For ROUTES: how many rows along each axis wait in the state at once."""
        shared = [n for n, axis in enumerate(looped) if axis.halo]
        ring = [self.tiling.spans()[n] if shared and n > shared[0] else axis.taps() for n, axis in enumerate(looped)]
        if len(shared) == 1:  # a line ends some rows before it starts as many
            ring[shared[0]] = min(ring[shared[0]], looped[shared[0]].window - looped[shared[0]].stride)
        return ring

    def part_bytes(self, variants: list[Variant]) -> int:
        """Of a PoolPart, for ROUTES."""
        longest = max(
            max(row.cells, row.end, row.windows) * (round_up(n, self.lanes) if block.vectors else n)
            for row, n, block in variants
        )
        return round_up((longest + 2 * self.lanes) * self.sums.itemsize, 64) * (self.kind == Kind.ROUTES)

    def ahead(self) -> int:
        """Bytes by which loads prefetch. Short rows make one stream."""
        t, gathers = self.tiling, self.kind == Kind.SHARES
        depth, column, row = t.axes
        run = t.tiles[2] * row.stride * t.pitch * self.types[0].itemsize
        line = (row.outputs if gathers else row.cells * column.stride) * t.pitch * self.types[0].itemsize
        cut = t.group < t.pitch or (t.tiles[2] < row.outputs and run < 4 * AHEAD)
        if t.overlaps and cut and column.outputs > 1:  # what follows in memory is another task's
            return round_up(line * (1 if self.kind == Kind.ROUTES else 2), 64)
        # Windows read several planes in step, so only the next slice, or the next planes, are not yet begun.
        plane = column.cells * row.cells * t.pitch * self.types[0].itemsize * (depth.taps() > 1 and not gathers)
        for distance, share in ((plane * depth.cells, 16), (plane * depth.stride, 8)):
            if 0 < distance <= self.machine.l2_bytes // share:
                return round_up(max(distance, 2048), 64)
        short = line < self.machine.l1_bytes // (1 if self.kind == Kind.ROUTES and column.halo else 2)
        streams = math.prod(axis.taps(gathers) for axis in t.axes[: 2 - short])
        return round_up(max(AHEAD // streams, line * short, 1024), 64)

    def sweep(self, unrolls: bool, variants: list[Variant]) -> Sweep:
        t, kind, gathers = self.tiling, self.kind, self.kind == Kind.SHARES
        looped, cells = t.axes[: 3 - unrolls], [axis.cells for axis in t.axes]
        lines, listed = (t.spans(), t.windows()) if gathers else (t.windows(), t.spans())
        entries = _grid(1, listed[: len(looped)], (F64.itemsize if gathers else TAP_BYTES) * kind.backward)
        ring, part = self.waiting_rows(looped), self.part_bytes(variants)
        states = _grid(1, ring, part * any(axis.halo for axis in looped))
        src = _grid(self.types[0].itemsize, t.outputs if gathers else cells, t.pitch)
        return Sweep(
            kind=kind,
            rows=unrolls,
            src=src if t.repeats == 1 else src._replace(strides=(0, 0, 0, t.pitch)),
            dy=_grid(self.types[-1].itemsize, t.outputs, t.pitch),
            dst=_grid((S32 if self.packs else self.dst.dtype).itemsize, cells if kind.backward else t.outputs, t.pitch),
            lines=self.reserve(math.prod(lines[: len(looped)]) * LINE_BYTES),
            table=self.reserve(entries.strides[3]),
            state=self.reserve(STATE_MARGIN + STATE_PARTS * part + states.strides[3]),
            entries=entries,
            states=states,
            ring=(*ring, 1)[:3],
        )

    def fetches(self, looped: list[Axis]) -> bool:
        """Whether kernels prefetch. If most prefetches find their line, they pay only from memory."""
        t, kind = self.tiling, self.kind
        gaps = math.prod(min(axis.window / axis.stride, 1) for axis in t.axes) < 0.5
        repeats = kind == Kind.SHARES or (kind != Kind.ROUTES and math.prod(a.window / a.stride for a in looped) > 2)
        return not gaps and (self.machine.streams(self.moved) if repeats and t.pitch > 1 else self.far)

    def kernels(self, sweep: Sweep, variants: list[Variant]) -> list[PoolSpec]:
        t, kind = self.tiling, self.kind
        looped = t.axes[: 3 - sweep.rows]
        taps = [a.cells if kind == Kind.ROUTES else a.taps(kind == Kind.SHARES) for a in looped]  # at most
        counts = [*taps, *[1] * sweep.rows, math.inf]
        strides = tuple(stride * (count > 1) for stride, count in zip(sweep.src.strides, counts, strict=True))
        sum_block = math.isqrt(math.prod(taps)) * (kind == Kind.AVERAGES and math.prod(taps) > LONGEST_PLAIN_SUM)
        fetches, channel = self.fetches(looped), Spread.PER_COLUMN if t.pitch > 1 else Spread.PER_CALL
        epilogue = plain_store(S32, S32, t.pitch) if self.packs else self.epilogue.spec(t.pitch, channel=channel)
        return [
            PoolSpec(
                kind=kind,
                row=row,
                type=self.types[0],
                packed=self.packed if self.packs else self.types[0],
                dy_type=self.types[-1],
                channels=channels,
                pitch=t.pitch,
                pixels=block.pixels,
                vectors=block.vectors,
                by_columns=block.by_columns,
                rows_wait=sweep.states.strides[3] > 0,
                strides=strides,
                table_strides=sweep.entries.strides,
                dy_slice_stride=sweep.dy.strides[3],
                dst_slice_stride=sweep.dst.strides[3],
                state_stride=self.part_bytes(variants),
                sum_block=sum_block,
                fetches=fetches,
                fills=self.fills,
                epilogue=epilogue._replace(stream=self.streams(block, sweep.dst)),
            )
            for row, channels, block in variants
        ]

    def streams(self, block: Block, dst: Grid) -> bool:
        """Whether the result is beyond the cache, and is stored in whole cache lines."""
        t = self.tiling
        # A store may be half a cache line, which the next block completes.
        halves = dst.itemsize * self.lanes == self.machine.vector_bytes == 32
        completes = halves and self.kind != Kind.ROUTES and block.pixels <= MOST_OPEN_LINES
        runs = [t.pitch, t.group, block.vectors * self.lanes * (1 + completes)]
        if not block.vectors:
            by_windows = self.kind == Kind.ROUTES and not block.by_columns  # other blocks count what they store
            stride, before = (t.axes[2].stride, t.axes[2].before) if by_windows else (1, 0)
            runs = [
                block.pixels * stride * t.pitch,
                before * t.pitch,
                dst.strides[1],
                t.tiles[2] < t.outputs[2],
            ]
        aligned = all(n * dst.itemsize % 64 == 0 for n in runs)
        # With little arithmetic to hide a miss it pays early, and most of all for the rows that ROUTES stores in turn.
        in_turn = self.kind == Kind.ROUTES and (t.overlaps or t.axes[0].taps() * t.axes[1].taps() > 2)
        beyond = self.machine.streams(self.moved * (2 + in_turn) // 2)
        return beyond and aligned and not self.epilogue.needs_out and not self.block

    def whole_planes(self) -> tuple[Sweep, list[PoolPlanesSpec]]:
        """The kernel sees planes as the channels of one pixel."""
        t = self.tiling
        t.pitch = self.slices_per_image if self.per_channel else t.slices
        t.slices, self.slices_per_image = t.slices // t.pitch, 1
        fitting = t.budget() // t.cells
        t.group = max(min(fitting // self.lanes * self.lanes or fitting, t.pitch), 1)
        block = max(math.isqrt(t.cells // self.lanes), LONGEST_PLAIN_SUM)
        epilogue = self.epilogue.spec(t.cells, channel=Spread.PER_ROW) if t.kind.backward else self.epilogue.spec(0)
        specs = [
            PoolPlanesSpec(self.kind, self.types[0], self.types[-1], n, t.cells, AHEAD * self.far, block, epilogue)
            for n in part_sizes(t.pitch, t.group)
            for _ in range(4)
        ]
        sizes = [(self.types[0], t.cells), (self.types[-1], 1), (self.dst.dtype, t.cells if t.kind.backward else 1)]
        src, dy, dst = (Grid(dtype.itemsize, (0, 0, 0, t.pitch * n), n) for dtype, n in sizes)
        return Sweep(Kind.MAXIMA, False, src, dy, dst, self.reserve(LINE_BYTES)), specs

    def transpositions(self) -> list[Transposition]:
        """dx takes the buffer of x, whose cells have all been searched when they are stored."""
        found: list[Transposition] = []
        for tensor in self.tensors if self.block else ():
            cells, bits = tensor.size // self.planes, BITS[tensor.dtype.itemsize]
            rows, columns = (self.block, cells) if tensor is self.dst else (cells, self.block)
            strides = (1, rows)
            if pixel := self.image_blocks * self.block:
                strides, columns = ((self.block, 1), pixel) if tensor is self.dst else ((pixel, 1), self.block)
            spec = ReorderSpec(bits, *strides, plain_store(F64 if bits == F64 else S32, bits, columns))
            reuses = len(found) == 2 and tensor.nbytes == self.tensors[0].nbytes
            buffer = found[0].buffer if reuses else self.reserve(cells * self.block * bits.itemsize)
            found.append(Transposition(spec, cells, buffer))
        return found

    def cycles_of(self, transposition: Transposition) -> float:
        """Larger planes are slower, as they leave L1 and then crowd L2."""
        size, cells = transposition.spec.src_type.itemsize, round_up(transposition.cells, self.lanes)
        levels = math.log2(max(cells * self.block * size / (self.machine.l1_bytes / 4), 1))
        # Against the estimate of the sweep, which runs while far memory is fetched.
        weight = (0.6 if self.kind == Kind.ROUTES else 1) * (2 if self.far else 1)
        return self.tiling.slices * cells * self.block / self.lanes * size * (1 + 0.25 * levels) * weight

    def plan(self) -> Plan:
        t = self.tiling
        whole = all(axis.outputs == 1 and axis.window - axis.before >= axis.cells for axis in t.axes)
        plain = t.kind != Kind.SHARES and not self.fills and not self.packs and self.sums != F64
        kernels: Kernels
        if whole and plain and t.pitch == 1 and t.slices and self.lanes <= t.cells < 2**30:
            sweep, kernels = self.whole_planes()
            algorithm, arithmetic = "planes", 0.0
        else:
            t.gather_slices() if self.block else t.cut(self.far)
            unrolls, variants = self.choose_blocks()
            sweep = self.sweep(unrolls, variants)
            kernels, arithmetic = self.kernels(sweep, variants), t.lines() * variants[0][2].cycles
            algorithm = "rows" if unrolls else "pixels"
        transpositions = self.transpositions()
        cycles = self.moved / 32 + arithmetic + sum(map(self.cycles_of, transpositions))
        geometry = t.fields() | {
            "ahead": self.ahead(),
            "pixel_period": math.gcd(t.pitch * self.types[0].itemsize, PAGE),
            "count_padding": self.desc.count_include_pad,
            "real_size": self.sums.itemsize,
            **{
                name: getattr(self, name)
                for name in ("slices_per_image", "per_channel", "planes", "block", "image_blocks")
            },
        }
        return Plan(
            algorithm=self.way or algorithm,
            geometry=geometry,
            inputs=self.inputs,
            dst=self.dst,
            sweep=sweep,
            kernels=kernels,
            transpositions=transpositions,
            fill=self.sums if self.fills else None,
            scratch_bytes=self.scratch_bytes,
            cycles=cycles,
            nanoseconds=self.machine.nanoseconds(cycles, self.dst.nbytes),
        )


def best_plan(desc: PoolDesc, machine: Machine) -> Plan:
    planner = Planner(desc, machine)
    t, plan = planner.tiling, planner.plan()
    moves = not desc.epilogue.slots and machine.isa != "portable" and plan.algorithm != "planes"
    room = machine.l2_bytes // (1 if t.kind == Kind.ROUTES and t.overlaps else 2)  # such searches repay a larger copy
    if moves and planner.is_crowded():
        plan = Planner(desc, machine, "gathered").plan()
    elif moves and t.pitch == 1 and 2 * t.slices >= t.lanes and t.cells * machine.vector_bytes <= room:
        plan = min(plan, Planner(desc, machine, "transposed").plan(), key=lambda each: each.nanoseconds)
    if plan.nanoseconds > (nanoseconds := sliding.nanoseconds(desc)):
        cycles = plan.cycles * nanoseconds / plan.nanoseconds
        return Planner(desc, machine, "sliding").plan()._replace(cycles=cycles)
    return plan
