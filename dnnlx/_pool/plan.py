"""Describes the kernels that run the tasks of a tiling.

A task takes one sweep, or two for the gradient of a maximum, which first finds the maxima's places. A sweep goes line
by line, and its kernel serves

    rows      a line is a row of results, whose windows along the row are unrolled
    pixels    a line is one result, for windows too wide for that
    planes    a window is a whole plane, whose cells are in the lanes

Small planes fill few lanes, so a task may first transpose some into a block of channels, and its results back.
"""

import math
from typing import Any, NamedTuple

from .._core.arrays import TensorDesc
from .._core.cpu import Machine
from .._core.dtypes import F64, S32, DType, readable
from .._core.epilogue import Reach
from .._core.kernels import ReorderSpec, Spread, plain_store
from .._core.layout import triple
from .._core.panels import ceil_div, even_part, round_up
from .._reorder.plan import BITS
from . import sliding
from .descriptor import Axis, PoolDesc
from .specs import Block, Kind, PoolPlanesSpec, PoolSpec, Row, blocks
from .tiling import Tiling

LONGEST_PLAIN_SUM = 512
PLANES_AHEAD = 12288  # bytes by which whole planes are fetched early
LONGEST_BURST = 4096  # bytes that are prefetched at once
LINE_CYCLES = 100  # to list one, and to start on it
LINE_BYTES, RUN_BYTES = 80, 24  # of a PoolLine and a Run
MOST_PLACES = 2**31 - 2


class Grid(NamedTuple):
    """Where a tensor, or a box in scratch memory, keeps its elements."""

    itemsize: int
    strides: tuple[int, ...]  # through depth, height, width and slices
    channel_stride: int = 1


class Sweep(NamedTuple):
    kind: Kind
    rows: bool
    src: Grid
    dst: Grid
    lines: int  # this and `weights` are offsets in scratch memory
    weights: int
    # For whole groups and then for the last: the first, inner and last two tiles of a row.
    kernels: list[Any]
    cycles: float = 0
    taps: float = 0  # of all its blocks


class Transposition(NamedTuple):
    spec: ReorderSpec
    cells: int  # of a plane
    buffer: int  # in scratch memory


class Plan(NamedTuple):
    algorithm: str
    geometry: dict[str, Any]  # the struct in lines.pxd
    inputs: dict[str, TensorDesc]
    dst: TensorDesc
    sweeps: list[Sweep]
    transpositions: list[Transposition]  # of each sweep's source, and of the result
    fill: DType | None  # the type in which padding needs the source's zero point
    scratch_bytes: int
    nanoseconds: float


def _grid(dtype: DType, extents: list[int], pitch: int) -> Grid:
    return Grid(dtype.itemsize, tuple(pitch * math.prod(extents[start:]) for start in (1, 2, 3, 0)))


class Planner:
    """If `finishing`, it plans only the epilogue, on results that `sliding` has made."""

    def __init__(self, desc: PoolDesc, machine: Machine, transposing: bool = False, finishing: bool = False) -> None:
        self.desc, self.machine, self.epilogue = desc, machine, desc.epilogue
        self.sums, self.lanes = self.epilogue.sums, machine.lanes(self.epilogue.sums)
        x = desc.layout.served(desc.x, readable(desc.src_dtype, self.sums) if desc.dy else desc.src_dtype)
        self.inputs, self.dst = {"x": x}, self.epilogue.dst.stored_as(order=x.order)
        self.kinds = [Kind.AVERAGES if desc.average else Kind.MAXIMA]
        if desc.dy:
            self.inputs["dy"] = desc.dy.stored_as(readable(desc.dy.dtype, self.sums), x.order)
            self.kinds = [Kind.SHARES] if desc.average else [Kind.PLACES, Kind.ROUTES]
        self.tensors = [*self.inputs.values(), self.dst][-1 - len(self.kinds) :]
        self.types = [tensor.dtype for tensor in self.tensors[:-1]]
        image = desc.layout.image(x)
        axes = [axis._replace(stride=min(axis.stride, axis.cells + axis.before)) for axis in triple(desc.axes, Axis())]
        if finishing:
            self.kinds, self.types = [Kind.MAXIMA], [self.sums]
            axes = [Axis(n, n) for n in desc.layout.image(self.dst).size]
        padded = desc.count_include_pad and any(axis.before or axis.after for axis in axes)
        self.fills = self.kinds == [Kind.AVERAGES] and padded and "src_zero_point" in self.epilogue.given
        self.per_channel = any(slot.reach == Reach.CHANNEL for slot in self.epilogue.slots)
        self.packed = self.types[0]
        packable = (
            self.sums == S32 and not self.epilogue.slots and not self.epilogue.steps and self.dst.dtype == self.packed
        )
        packing = S32.itemsize // self.packed.itemsize if packable else 1
        pitch = max(image.block if image.blocked or image.channels_last else 1, 1)
        self.slices_per_image = image.channels // pitch
        slices, self.planes, self.block = image.n * self.slices_per_image, 0, 0
        if transposing:
            fitting = machine.l1_bytes // 6 // self.packed.itemsize // math.prod(image.size)
            self.planes, self.block = slices, even_part(slices, fitting, self.lanes * packing)
            pitch, slices = self.block, ceil_div(slices, self.block)
        self.packs = packable and pitch % packing == 0
        if self.packs:
            pitch, self.types = pitch // packing, [S32]
        self.moved = sum(tensor.nbytes for tensor in self.tensors)
        self.tiling = Tiling(axes, slices, pitch, self.kinds[-1], self.lanes, machine)
        self.scratch_bytes = 64  # the driver's own

    def best_block(self, kind: Kind, row: Row, channels: int, axes: list[Axis]) -> Block:
        pitch = self.tiling.pitch
        taps = math.prod(axis.taps(kind.backward) for axis in axes)
        shared = channels == pitch and (channels == 1 or not self.per_channel)
        found = blocks(kind, row, channels, taps, shared, self.lanes, self.machine)
        return min(found, default=Block(math.inf, 0, 0))

    def reserve(self, size: int) -> int:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + round_up(size, 64)
        return start

    def sweep(self, kind: Kind, dtype: DType) -> Sweep:
        t = self.tiling
        cells = [axis.cells for axis in t.axes]
        src_size, dst_size = (t.outputs, cells) if kind.backward else (cells, t.outputs)
        src, dst = _grid(dtype, src_size, t.pitch), _grid(S32 if self.packs else self.dst.dtype, dst_size, t.pitch)
        tiles = ceil_div(t.outputs[2], t.tiles[2])
        rows = [
            t.row(kind, min(max(n, 0), tiles - 1), self.desc.count_include_pad) for n in (0, 1, tiles - 2, tiles - 1)
        ]
        variants = [(row, n) for n in (t.group, t.pitch % t.group or t.group) for row in rows]
        chosen = {variant: self.best_block(kind, *variant, t.axes[:2]) for variant in set(variants)}
        by_pixels = {(Row(), n): self.best_block(kind, Row(), n, t.axes) for n in {n for _, n in variants}}
        results = rows[0].end - rows[0].first
        cycles = (by_pixels[Row(), t.group].cycles + LINE_CYCLES) * results
        unrolls = chosen[variants[0]].cycles <= cycles and all(block.pixels for block in chosen.values())
        if unrolls:
            cycles = chosen[variants[0]].cycles
        else:
            chosen, variants = by_pixels, [(Row(), n) for _, n in variants]
        looped = t.axes[: 3 - unrolls]
        taps = [axis.taps(kind.backward) for axis in looped] + [1] * unrolls
        specs = {variant: self.spec(kind, dtype, *variant, block, taps, src, dst) for variant, block in chosen.items()}
        if kind == Kind.SHARES:
            weight_strides = (*_grid(F64, t.windows()[: 3 - unrolls] + [1] * unrolls, 1).strides[:3], 0)
            specs = {variant: spec._replace(place_strides=weight_strides) for variant, spec in specs.items()}
        lines = math.prod((t.spans() if kind.backward else t.windows())[: 3 - unrolls])
        weights = math.prod(t.windows()[: 3 - unrolls]) * (kind == Kind.SHARES)
        tables = self.reserve(lines * LINE_BYTES), self.reserve(weights * F64.itemsize)
        all_rows: float = t.slices * ceil_div(t.pitch, t.group) * dst_size[0] * dst_size[1] * tiles
        if kind == Kind.PLACES:
            all_rows *= math.prod(t.windows()[:2]) / math.prod(t.tiles[:2])
        row_taps = chosen[variants[0]].in_row(results, t.group, self.lanes)
        row_taps *= math.prod(axis.mean_taps(kind.backward) for axis in looped)
        return Sweep(
            kind, unrolls, src, dst, *tables, [specs[v] for v in variants], cycles * all_rows, row_taps * all_rows
        )

    def spec(
        self, kind: Kind, dtype: DType, row: Row, n: int, block: Block, taps: list[int], src: Grid, dst: Grid
    ) -> PoolSpec:
        """For n channels."""
        t = self.tiling
        places, numbers = _grid(self.sums, t.windows(), n), _grid(self.sums, t.spans(), 1)
        if kind == Kind.PLACES:
            epilogue, dst, place_strides = plain_store(self.sums, self.sums, n), places, (*numbers.strides[:3], 0)
        else:
            channel = Spread.PER_COLUMN if t.pitch > 1 else Spread.PER_CALL
            epilogue = plain_store(S32, S32, t.pitch) if self.packs else self.epilogue.spec(t.pitch, channel=channel)
            epilogue, place_strides = epilogue._replace(stream=self.streams(block, dst)), places.strides
        strides = tuple(stride * (count > 1) for stride, count in zip(src.strides, [*taps, math.inf], strict=True))
        long_sum = kind == Kind.AVERAGES and math.prod(taps) > LONGEST_PLAIN_SUM
        shape = (self.packed if self.packs else dtype, n, t.pitch, block.pixels, block.vectors)
        ending = (math.isqrt(math.prod(taps)) * long_sum, self.fills, epilogue)
        return PoolSpec(kind, row, dtype, *shape, strides, place_strides, dst.strides[3], *ending)

    def streams(self, block: Block, dst: Grid) -> bool:
        """Whether the result is beyond the cache, and is stored in whole cache lines."""
        t = self.tiling
        runs = [t.pitch, t.group, block.vectors * self.lanes]
        if not block.vectors:
            runs = [block.pixels * t.pitch, dst.strides[1], t.tiles[2] < t.outputs[2]]
        aligned = all(n * dst.itemsize % 64 == 0 for n in runs)
        far = self.machine.streams(self.moved * 3 // 2)  # with little arithmetic to hide a miss, it pays early
        return far and aligned and not self.epilogue.needs_out and not self.block

    def paced(self, sweeps: list[Sweep]) -> list[Sweep]:
        """Spreads the prefetching of the next task's sources over the arithmetic of this one."""
        rate = (self.moved - self.dst.nbytes) / sum(sweep.cycles for sweep in sweeps)
        paces = [min(math.ceil(rate * sweep.cycles / sweep.taps), LONGEST_BURST) for sweep in sweeps]
        pairs = zip(sweeps, paces, strict=True)
        return [sweep._replace(kernels=[spec._replace(pace=pace) for spec in sweep.kernels]) for sweep, pace in pairs]

    def whole_planes(self) -> Sweep:
        """The kernel sees planes as the channels of one pixel."""
        t = self.tiling
        t.pitch = self.slices_per_image if self.per_channel else t.slices
        t.slices, self.slices_per_image = t.slices // t.pitch, 1
        fitting = t.budget() // t.cells
        t.group = max(min(fitting // self.lanes * self.lanes or fitting, t.pitch), 1)
        block = max(math.isqrt(t.cells // self.lanes), LONGEST_PLAIN_SUM)
        ending = (t.cells, PLANES_AHEAD * self.machine.prefetches(self.moved), block, self.epilogue.spec(0))
        groups = [t.group] * 4 + [t.pitch % t.group or t.group] * 4
        specs = [PoolPlanesSpec(self.desc.average, self.types[0], n, *ending) for n in groups]
        src = Grid(self.types[0].itemsize, (0, 0, 0, t.pitch * t.cells), t.cells)
        return Sweep(
            self.kinds[0], False, src, _grid(self.dst.dtype, [1] * 3, t.pitch), self.reserve(LINE_BYTES), 0, specs
        )

    def transpositions(self) -> list[Transposition]:
        """The result takes the buffer of the x that has been searched for maxima."""
        found: list[Transposition] = []
        for tensor in self.tensors if self.block else ():
            cells, bits = tensor.size // self.planes, BITS[tensor.dtype.itemsize]
            rows, columns = (self.block, cells) if tensor is self.dst else (cells, self.block)
            spec = ReorderSpec(bits, 1, rows, plain_store(F64 if bits == F64 else S32, bits, columns))
            reuses = len(found) == 2 and tensor.nbytes <= self.tensors[0].nbytes
            buffer = found[0].buffer if reuses else self.reserve(cells * self.block * bits.itemsize)
            found.append(Transposition(spec, cells, buffer))
        return found

    def cycles_of(self, transposition: Transposition) -> float:
        """Larger planes are slower, as they leave L1 and then crowd L2."""
        size, cells = transposition.spec.src_type.itemsize, round_up(transposition.cells, self.lanes)
        levels = math.log2(max(cells * self.block * size / (self.machine.l1_bytes / 4), 1))
        return self.tiling.slices * cells * self.block / self.lanes * size * (1 + 0.25 * levels)

    def plan(self) -> Plan:
        t = self.tiling
        whole = all(axis.outputs == 1 and axis.window - axis.before >= axis.cells for axis in t.axes)
        plain = not t.kind.backward and not self.fills and not self.packs and self.sums != F64
        if whole and plain and t.pitch == 1 and t.slices and t.cells >= self.lanes:
            algorithm, sweeps, fetches = "planes", [self.whole_planes()], False
        else:
            t.gather_slices() if self.block else t.cut(self.machine.prefetches(self.moved))
            sweeps = list(map(self.sweep, self.kinds, self.types))
            algorithm = "transposed" if self.block else "rows" if sweeps[0].rows else "pixels"
            gaps = math.prod(min(axis.window / axis.stride, 1) for axis in t.axes) < 0.5
            if fetches := self.machine.prefetches(self.moved) and t.group == t.pitch and not gaps:
                sweeps = self.paced(sweeps)
        transpositions = self.transpositions()
        cycles = self.moved / 32 + sum(sweep.cycles for sweep in sweeps) + sum(map(self.cycles_of, transpositions))
        places = (1 if self.block else t.task_slices) * math.prod(t.windows()) * t.group * (t.kind == Kind.ROUTES)
        geometry = t.fields() | {
            "places": self.reserve(places * self.sums.itemsize),
            "runs": self.reserve((2 * math.prod(t.spans()[:2]) + 2) * RUN_BYTES * fetches),
            "fetches": fetches,
            "count_padding": self.desc.count_include_pad,
            "real_size": self.sums.itemsize,
            **{name: getattr(self, name) for name in ("slices_per_image", "per_channel", "planes", "block")},
        }
        ending = (self.sums if self.fills else None, self.scratch_bytes, self.machine.nanoseconds(cycles))
        return Plan(algorithm, geometry, self.inputs, self.dst, sweeps, transpositions, *ending)


def best_plan(desc: PoolDesc, machine: Machine) -> Plan:
    planner = Planner(desc, machine)
    t, plan = planner.tiling, planner.plan()
    fits = t.cells * machine.vector_bytes <= machine.l2_bytes // 2 and machine.isa != "portable"
    if t.pitch == 1 and 2 * t.slices >= t.lanes and fits and not desc.epilogue.slots and plan.algorithm != "planes":
        other = Planner(desc, machine, transposing=True).plan()
        plan = min(plan, other, key=lambda each: each.nanoseconds)
    uncountable = t.kind == Kind.ROUTES and math.prod(t.spans()) > MOST_PLACES
    if plan.nanoseconds > sliding.nanoseconds(desc) or uncountable:
        return Planner(desc, machine, finishing=True).plan()._replace(algorithm="sliding")
    return plan
