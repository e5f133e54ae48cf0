"""Cuts a problem into tasks, and describes the kernels that run them.

A tensor is seen as (slices, depth, height, width, channels): a slice is an image, a plane or a block of channels. A
task is some slices, a group of channels and a box of windows. It takes one sweep, or two for the gradient of a maximum,
which first finds the maxima's places. A sweep goes line by line, and its kernel serves

    rows      a line is a row of results, whose windows along the row are unrolled
    pixels    a line is one result, for windows too wide for that
    planes    a window is a whole plane, whose cells are in the lanes
"""

import math
from typing import Any, NamedTuple

from .._core.arrays import TensorDesc
from .._core.cpu import Machine
from .._core.dtypes import F64, S32, DType, readable
from .._core.epilogue import Reach
from .._core.kernels import Spread, plain_store
from .._core.layout import triple
from .._core.panels import ceil_div, round_up
from . import sliding
from .descriptor import Axis, PoolDesc
from .specs import Block, Kind, PoolPlanesSpec, PoolSpec, Row, blocks

LONGEST_PLAIN_SUM = 512
AHEAD = 4096  # bytes by which each of several rows is fetched early
AHEAD_IN_ORDER = 12288  # the same where the whole tensor is read from start to end
TASKS = 32  # enough to share out evenly
SMALLEST_TASK = 48 << 10  # bytes
SHORTEST_ROW = 1024  # elements, of a row that is cut
WINDOWS_PER_HALO = (12, 4, 1)  # a tile repeats this share of its neighbour's work, or more if it would be huge
LINE_CYCLES = 30  # to list one
LINE_BYTES = 80  # of a PoolLine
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
    kernels: list[
        tuple[Any, ...]
    ]  # for whole groups and then for the last: the first, inner and last two tiles of a row
    cycles: float


class Plan(NamedTuple):
    algorithm: str
    geometry: dict[str, Any]  # the struct in drivers.pyx
    inputs: dict[str, TensorDesc]
    dst: TensorDesc
    sweeps: list[Sweep]
    fill: DType | None  # the type in which padding needs the source's zero point
    scratch_bytes: int
    nanoseconds: float


def _halo(axis: Axis) -> int:
    """How many earlier windows reach into a window's own cells."""
    return min((axis.window - 1) // axis.stride, axis.outputs - 1)


def _taps(axis: Axis, kind: Kind = Kind.MAXIMA) -> int:
    return _halo(axis) + 1 if kind.backward else min(axis.window, axis.cells)


def _is_whole(axis: Axis) -> bool:
    return axis.outputs == 1 and axis.window == axis.cells and not axis.before


def _grid(dtype: DType, extents: list[int], pitch: int) -> Grid:
    return Grid(dtype.itemsize, tuple(pitch * math.prod(extents[start:]) for start in (1, 2, 3, 0)))


class Planner:
    """If `finishing`, it plans only the epilogue, on results that `sliding` has made."""

    def __init__(self, desc: PoolDesc, machine: Machine, finishing: bool = False) -> None:
        self.desc, self.machine, self.epilogue, self.finishing = desc, machine, desc.epilogue, finishing
        self.sums, self.lanes = self.epilogue.sums, machine.lanes(self.epilogue.sums)
        x = desc.layout.served(desc.x, readable(desc.src_dtype, self.sums) if desc.dy else desc.src_dtype)
        self.inputs, self.dst = {"x": x}, self.epilogue.dst.stored_as(order=x.order)
        self.kinds = [Kind.AVERAGES if desc.average else Kind.MAXIMA]
        if desc.dy:
            self.inputs["dy"] = desc.dy.stored_as(readable(desc.dy.dtype, self.sums), x.order)
            self.kinds = [Kind.SHARES] if desc.average else [Kind.PLACES, Kind.ROUTES]
        self.types = [tensor.dtype for tensor in self.inputs.values()][-len(self.kinds) :]
        image = desc.layout.image(x)
        self.axes = [
            axis._replace(stride=min(axis.stride, axis.cells + axis.before)) for axis in triple(desc.axes, Axis())
        ]
        if finishing:
            self.kinds, self.types = [Kind.MAXIMA], [self.sums]
            self.axes = [Axis(n, n) for n in desc.layout.image(self.dst).size]
        self.pitch = max(image.block if image.blocked or image.channels_last else 1, 1)
        self.slices_per_image = image.channels // self.pitch
        self.slices = image.n * self.slices_per_image
        padded = desc.count_include_pad and any(axis.before or axis.after for axis in self.axes)
        self.fills = self.kinds == [Kind.AVERAGES] and padded and "src_zero_point" in self.epilogue.given
        self.per_channel = any(slot.reach == Reach.CHANNEL for slot in self.epilogue.slots)
        unchanged = not self.epilogue.slots and not self.epilogue.steps and self.dst.dtype == self.types[0]
        self.packed = self.types[0]
        self.packs = self.sums == S32 and unchanged and self.pitch * self.packed.itemsize % S32.itemsize == 0
        if self.packs:
            self.pitch, self.types = self.pitch * self.packed.itemsize // S32.itemsize, [S32]
        self.moved = self.dst.nbytes + sum(t.nbytes for t in list(self.inputs.values())[-len(self.kinds) :])
        self.fetches = self.moved > machine.l3_bytes
        self.cells = math.prod(axis.cells for axis in self.axes)
        self.scratch_bytes = 64  # the driver's own
        self.group, self.task_slices, self.tiles = self.pitch, 1, [axis.outputs for axis in self.axes]

    def reshape(self) -> None:
        """A window that spans a short row goes on into the next, and one too wide to unroll is folded into rows."""
        widest = (self.machine.registers // 2 - 4) * self.lanes // self.pitch
        while _is_whole(row := self.axes[2]) and (column := self.axes[1]) != Axis():
            if row.cells * column.window > widest:
                break
            joined = Axis(*(n * row.cells for n in column))._replace(outputs=column.outputs)
            self.axes = [Axis(), self.axes[0], joined]
        if row.window > widest > self.lanes and self.axes[0] == Axis() and self.kinds != [Kind.SHARES]:
            common = math.gcd(row.cells, row.window, row.stride * (row.outputs > 1), row.before, row.after)
            if (width := max(n for n in range(1, min(widest, 4 * self.lanes) + 1) if common % n == 0)) > 1:
                folded = Axis(*(ceil_div(n, width) for n in row))._replace(outputs=row.outputs)
                self.axes = [self.axes[1], folded, Axis(width, 1, width, width)]
        self.tiles = [axis.outputs for axis in self.axes]

    def budget(self) -> int:
        """For the cells of a task, in elements."""
        least, most = (size // self.sums.itemsize for size in (SMALLEST_TASK, self.machine.l2_bytes // 2))
        return max(min(self.slices * self.cells * self.pitch // TASKS, most), least)

    def cut(self) -> None:
        """Halves the tile and then the group of channels until a task fits the budget, as far as that pays."""

        def task_size() -> int:
            spans = (
                max(min(n * axis.stride, axis.cells), _taps(axis))
                for axis, n in zip(self.axes, self.tiles, strict=True)
            )
            return math.prod(spans) * self.group

        budget, largest = self.budget(), 4 * self.machine.l2_bytes // self.sums.itemsize
        for per_halo, room in zip(WINDOWS_PER_HALO, (budget, largest, largest), strict=True):
            for number, axis in enumerate(self.axes):
                least = max(per_halo * _halo(axis) * (Kind.PLACES in self.kinds), 1)
                if number == 2:  # only the tiles at the ends of a row may meet its padding
                    least = max(least, 2 * axis.window // axis.stride + 2, SHORTEST_ROW // (axis.stride * self.group))
                while task_size() > room and self.tiles[number] >= 2 * least:
                    self.tiles[number] = ceil_div(self.tiles[number], 2)
        least = 4 * self.lanes
        if self.slices * math.prod(map(ceil_div, (axis.outputs for axis in self.axes), self.tiles)) >= TASKS // 4:
            budget = largest  # whole pixels are read faster
        while task_size() > budget and self.group > least:
            self.group = ceil_div(self.group, 2 * least) * least
        if self.tiles == [axis.outputs for axis in self.axes]:
            self.task_slices = max(self.budget() // (self.cells * self.group), 1)

    def windows(self) -> list[int]:
        """The extents of the windows that a task visits."""
        halos = (_halo(axis) * self.kinds[-1].backward for axis in self.axes)
        return [min(n + halo, axis.outputs) for axis, n, halo in zip(self.axes, self.tiles, halos, strict=True)]

    def spans(self) -> list[int]:
        """Bounds on the extents of their cells."""
        return [min(n * a.stride + a.window, a.cells) for a, n in zip(self.axes, self.windows(), strict=True)]

    def row(self, kind: Kind, number: int) -> Row:
        """That of a tile. Backward, it owns the cells from the start of its first window to that of the next tile's."""
        axis, tile = self.axes[2], self.tiles[2]
        own, end = number * tile, min((number + 1) * tile, axis.outputs)
        first = max(own - _halo(axis), 0) if self.kinds[-1].backward else own
        start, own_start, own_end = (n * axis.stride - axis.before for n in (first, own, end))
        origin, reach = max(start, 0), own_end - axis.stride + axis.window
        cells, padded_cells = (min(n, reach) - origin for n in (axis.cells, axis.cells + axis.after))
        owned = (max(own_start, 0) - origin, (axis.cells if end == axis.outputs else own_end) - origin)
        results = owned if kind.backward else (0, end - first)
        windows = (axis.window, axis.stride, start - origin, end - first)
        return Row(cells, padded_cells, *windows, *results, self.desc.count_include_pad)

    def best_block(self, kind: Kind, row: Row, channels: int, axes: list[Axis]) -> Block:
        taps = math.prod(_taps(axis, kind) for axis in axes)
        shared = channels == self.pitch and (channels == 1 or not self.per_channel)
        results = (
            math.prod(axis.cells if kind.backward else axis.outputs for axis in self.axes) * self.slices * self.pitch
        )
        speed = 12 if self.fetches else 60 if self.moved > 4 * self.machine.l2_bytes else math.inf
        memory = self.moved / len(self.kinds) / speed * (row.end - row.first) * channels / max(results, 1)  # cycles
        found = blocks(kind, row, channels, taps, shared, self.lanes, self.machine)
        costed = (b._replace(cycles=b.cycles + memory * b.scatter(channels, self.lanes, self.fetches)) for b in found)
        return min(costed, default=Block(math.inf, 0, 0))

    def reserve(self, size: int) -> int:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + round_up(size, 64)
        return start

    def sweep(self, kind: Kind, dtype: DType) -> Sweep:
        cells, outputs = [axis.cells for axis in self.axes], [axis.outputs for axis in self.axes]
        src_size, dst_size = (outputs, cells) if kind.backward else (cells, outputs)
        src, dst = (
            _grid(dtype, src_size, self.pitch),
            _grid(S32 if self.packs else self.dst.dtype, dst_size, self.pitch),
        )
        tiles = ceil_div(outputs[2], self.tiles[2])
        rows = [self.row(kind, min(max(n, 0), tiles - 1)) for n in (0, 1, tiles - 2, tiles - 1)]
        variants = [(row, n) for n in (self.group, self.pitch % self.group or self.group) for row in rows]
        chosen = {variant: self.best_block(kind, *variant, self.axes[:2]) for variant in set(variants)}
        by_pixels = {(Row(), n): self.best_block(kind, Row(), n, self.axes) for n in {n for _, n in variants}}
        cycles = (by_pixels[Row(), self.group].cycles + LINE_CYCLES) * (rows[0].end - rows[0].first)
        unrolls = chosen[variants[0]].cycles <= cycles and all(block.pixels for block in chosen.values())
        if unrolls:
            cycles = chosen[variants[0]].cycles
        else:
            chosen, variants = by_pixels, [(Row(), n) for _, n in variants]
        taps = [_taps(axis, kind) for axis in self.axes[: 3 - unrolls]] + [1] * unrolls
        specs = {variant: self.spec(kind, dtype, *variant, block, taps, src, dst) for variant, block in chosen.items()}
        if kind == Kind.SHARES:
            weight_strides = (*_grid(F64, self.windows()[: 3 - unrolls] + [1] * unrolls, 1).strides[:3], 0)
            specs = {variant: spec._replace(place_strides=weight_strides) for variant, spec in specs.items()}
        lines = math.prod((self.spans() if kind.backward else self.windows())[: 3 - unrolls])
        weights = math.prod(self.windows()[: 3 - unrolls]) * (kind == Kind.SHARES)
        tables = self.reserve(lines * LINE_BYTES), self.reserve(weights * F64.itemsize)
        cycles *= self.slices * ceil_div(self.pitch, self.group) * dst_size[0] * dst_size[1] * tiles
        if kind == Kind.PLACES:
            cycles *= math.prod(self.windows()[:2]) / math.prod(self.tiles[:2])
        return Sweep(kind, unrolls, src, dst, *tables, [specs[variant] for variant in variants], cycles)

    def spec(
        self, kind: Kind, dtype: DType, row: Row, n: int, block: Block, taps: list[int], src: Grid, dst: Grid
    ) -> PoolSpec:
        """For n channels."""
        places, numbers = _grid(self.sums, self.windows(), n), _grid(self.sums, self.spans(), 1)
        if kind == Kind.PLACES:
            epilogue, dst, place_strides = plain_store(self.sums, self.sums, n), places, (*numbers.strides[:3], 0)
        else:
            channel = Spread.PER_COLUMN if self.pitch > 1 else Spread.PER_CALL
            epilogue = (
                plain_store(S32, S32, self.pitch) if self.packs else self.epilogue.spec(self.pitch, channel=channel)
            )
            epilogue, place_strides = epilogue._replace(stream=self.streams(block, dst)), places.strides
        long_sum = kind == Kind.AVERAGES and math.prod(taps) > LONGEST_PLAIN_SUM
        return PoolSpec(
            kind,
            row,
            dtype,
            self.packed if self.packs else dtype,
            n,
            self.pitch,
            block.pixels,
            block.vectors,
            tuple(stride * (count > 1) for stride, count in zip(src.strides, [*taps, math.inf], strict=True)),
            place_strides,
            dst.strides[3],
            *self.fetching(kind, row, taps[1], src),
            math.isqrt(math.prod(taps)) * long_sum,
            self.fills,
            epilogue,
        )

    def fetching(self, kind: Kind, row: Row, height: int, src: Grid) -> tuple[int, int, int]:
        """A spec's `ahead`, `fresh_rows` and `height`."""
        fresh = 1 if kind.backward else self.axes[1].stride
        whole_rows = row != Row() and self.tiles[2] == self.axes[2].outputs and self.group == self.pitch
        if self.fetches and whole_rows and fresh <= height:
            return AHEAD_IN_ORDER + height * src.strides[1] * src.itemsize, fresh, height
        return AHEAD * self.fetches, 0, 0

    def streams(self, block: Block, dst: Grid) -> bool:
        """Whether the result is beyond the cache, and is stored in whole cache lines."""
        runs = [self.pitch, self.group, block.vectors * self.lanes]
        if not block.vectors:
            runs = [block.pixels * self.pitch, dst.strides[1], self.tiles[2] < self.axes[2].outputs]
        aligned = all(n * dst.itemsize % 64 == 0 for n in runs)
        return self.fetches and aligned and not self.epilogue.needs_out

    def planes(self) -> Sweep:
        """The kernel sees planes as the channels of one pixel."""
        self.pitch = self.slices_per_image if self.per_channel else self.slices
        self.slices, self.slices_per_image = self.slices // self.pitch, 1
        fitting = self.budget() // 2 // self.cells
        self.group = max(min(fitting // self.lanes * self.lanes or fitting, self.pitch), 1)
        block = max(math.isqrt(self.cells // self.lanes), LONGEST_PLAIN_SUM)
        ending = (self.cells, AHEAD_IN_ORDER * self.fetches, block, self.epilogue.spec(0))
        groups = [self.group] * 4 + [self.pitch % self.group or self.group] * 4
        specs = [PoolPlanesSpec(self.desc.average, self.types[0], n, *ending) for n in groups]
        src = Grid(self.types[0].itemsize, (0, 0, 0, self.pitch * self.cells), self.cells)
        return Sweep(
            self.kinds[0],
            False,
            src,
            _grid(self.dst.dtype, [1] * 3, self.pitch),
            self.reserve(LINE_BYTES),
            0,
            [*specs],
            0,
        )

    def plan(self) -> Plan:
        whole = all(axis.outputs == 1 and axis.window - axis.before >= axis.cells for axis in self.axes)
        plain = not self.kinds[-1].backward and not self.fills and not self.packs and self.sums != F64
        if whole and plain and self.pitch == 1 and self.slices and self.cells >= self.lanes:
            algorithm, sweeps = "planes", [self.planes()]
        else:
            self.reshape()
            self.cut()
            sweeps = list(map(self.sweep, self.kinds, self.types))
            algorithm = "rows" if sweeps[0].rows else "pixels"
        nanoseconds = self.machine.nanoseconds(self.moved / 32 + sum(sweep.cycles for sweep in sweeps))
        uncountable = Kind.PLACES in self.kinds and math.prod(self.spans()) > MOST_PLACES
        if not self.finishing and (nanoseconds > sliding.nanoseconds(self.desc) or uncountable):
            return Planner(self.desc, self.machine, finishing=True).plan()._replace(algorithm="sliding")
        places = self.task_slices * math.prod(self.windows()) * self.group * self.sums.itemsize
        geometry = {
            name: getattr(self, name) for name in ("slices", "slices_per_image", "task_slices", "pitch", "group")
        }
        geometry["axes"] = [
            axis._asdict()
            | {"tile": n, "tiles": ceil_div(axis.outputs, n), "halo": _halo(axis), "windows": w, "span": s}
            for axis, n, w, s in zip(self.axes, self.tiles, self.windows(), self.spans(), strict=True)
        ]
        geometry |= {"count_padding": self.desc.count_include_pad, "per_channel": self.per_channel}
        geometry |= {"places": self.reserve(places * (Kind.PLACES in self.kinds)), "real_size": self.sums.itemsize}
        fill = self.sums if self.fills else None
        return Plan(algorithm, geometry, self.inputs, self.dst, sweeps, fill, self.scratch_bytes, nanoseconds)
