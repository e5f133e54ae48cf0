"""Chooses what a vector's lanes hold, cuts the tensor into tiles, and describes the kernels.

    channels    the lanes hold adjacent channels of one window: channels-last and blocked tensors
    transposed  the same, on a tile of planes that is transposed into scratch memory and back
    rows        the lanes hold neighbouring windows: planes, and pixels of few channels (forward only)
    planes      the lanes hold neighbouring cells of a window that is a whole plane (forward only)

A task is one image, one group of channels and one box of windows.
"""

import math
from typing import Any, NamedTuple

from .._core.arrays import TensorDesc
from .._core.cpu import Machine
from .._core.dtypes import F64, S32, DType, readable
from .._core.epilogue import Reach
from .._core.kernels import EpilogueSpec, ReorderSpec, Spread, plain_store
from .._core.layout import Image, Triple, triple
from .._core.panels import ceil_div
from .descriptor import Axis, PoolDesc

LONGEST_PLAIN_SUM = 512
AHEAD = 2048  # bytes by which each of several rows is fetched early
AHEAD_IN_ORDER = 8192  # the same where the whole tensor is read from start to end
TASKS = 32  # enough to share out evenly
SMALLEST_TASK = 8 << 10  # bytes
WINDOWS_PER_HALO = 8  # a tile repeats no more than this share of its neighbour's work


class Windows(NamedTuple):
    average: bool
    type: DType
    n: int
    tile_rows: int
    tile_vectors: int
    strides: tuple[int, ...]
    step: int
    ahead: int


class PoolSpec(NamedTuple):
    windows: Windows
    packed: DType
    sum_block: int
    fills: bool
    epilogue: EpilogueSpec


class PoolRowsSpec(NamedTuple):
    average: bool
    count_padding: bool
    type: DType
    channels: int
    pixels: int
    width: int
    padded_width: int
    window: int
    stride: int
    start: int
    outputs: int
    strides: tuple[int, ...]
    ahead: int
    epilogue: EpilogueSpec


class PoolPlanesSpec(NamedTuple):
    average: bool
    type: DType
    n: int
    cells: int
    ahead: int
    sum_block: int
    epilogue: EpilogueSpec


class PoolBackwardSpec(NamedTuple):
    windows: Windows
    dy_type: DType
    sum_type: DType
    dy_step: int
    sum_strides: tuple[int, ...]
    sum_step: int
    whole_vectors: bool
    adds: bool
    dx_type: DType


class Grid(NamedTuple):
    """Where a tensor, or a box in scratch memory, keeps its elements. In elements, but `start` is in bytes."""

    itemsize: int
    strides: Triple
    image_stride: int = 0
    group_stride: int = 0
    start: int = 0


class Geometry(NamedTuple):
    """Mirrors the struct in drivers.pyx."""

    axes: list[dict[str, int]]
    images: int
    channels: int
    group: int
    count_padding: bool
    transposed: bool
    adds: bool  # gradients are summed in a box that starts as zeros
    packing: int  # elements in each of the kernel's
    x: dict[str, Any]
    y: dict[str, Any]
    dx: dict[str, Any]
    x_box: dict[str, Any]
    y_box: dict[str, Any]
    dx_box: dict[str, Any]


class Plan(NamedTuple):
    algorithm: str
    geometry: Geometry
    inputs: dict[str, TensorDesc]
    dst: TensorDesc
    kernels: list[tuple[Any, ...]]  # for "rows", one for each tile of a row; else for whole groups and for the last
    copies: dict[str, ReorderSpec]  # between a tensor and its box
    fill: DType | None  # the type in which padding needs the source's zero point
    scratch_bytes: int
    nanoseconds: float


def _taps(axis: Axis) -> int:
    return min(axis.window, axis.cells)


def _halo(axis: Axis) -> int:
    """How many earlier windows reach into a window's own cells."""
    return min((axis.window - 1) // axis.stride, axis.outputs - 1)


def _partitions(axis: Axis) -> bool:
    """Whether each cell is in exactly one window."""
    abut = axis.outputs == 1 or axis.window == axis.stride
    return abut and axis.outputs * axis.window - axis.before >= axis.cells


def _span(axis: Axis, windows: int) -> int:
    return min((windows - 1) * axis.stride + axis.window, axis.cells)


def _box(extents: list[int], pitch: int, dtype: DType, start: int) -> tuple[Grid, int]:
    """A box in scratch memory, and where it ends."""
    strides = (extents[1] * extents[2] * pitch, extents[2] * pitch, pitch)
    return Grid(dtype.itemsize, strides, start=start), start + ceil_div(
        extents[0] * strides[0] * dtype.itemsize, 64
    ) * 64


class Planner:
    """What the plans of both directions share."""

    def __init__(self, desc: PoolDesc, machine: Machine) -> None:
        self.desc, self.machine, self.epilogue = desc, machine, desc.epilogue
        self.sums = self.epilogue.sums
        self.lanes = machine.lanes(self.sums)
        self.axes: list[Axis] = [
            axis._replace(stride=min(axis.stride, axis.cells + axis.before)) for axis in triple(desc.axes, Axis())
        ]
        self.x = desc.layout.served(desc.x, desc.src_dtype)
        self.image = image = desc.layout.image(self.x)
        self.planar = not image.blocked and not image.channels_last
        self.per_channel = any(slot.reach == Reach.CHANNEL for slot in self.epilogue.slots)
        self.images, self.channels = image.n, image.channels
        if self.planar and not self.per_channel:
            self.images, self.channels = 1, image.n * image.channels
        self.taps = math.prod(map(_taps, self.axes))
        self.windows = math.prod(axis.outputs for axis in self.axes)
        self.cells = math.prod(axis.cells for axis in self.axes)
        self.group = max(image.block, 1)
        self.fetches = self.x.nbytes > machine.l3_bytes // 8
        self.unchanged = not self.epilogue.slots and not self.epilogue.steps
        self.tiles = [axis.outputs for axis in self.axes]

    def cut(self, budget: int, least_group: int, halos: bool) -> None:
        """Halves the group of channels and the tile until a task's cells fit `budget` bytes, as far as that pays."""

        def task_bytes() -> int:
            spans = (min(tile * axis.stride, axis.cells) for axis, tile in zip(self.axes, self.tiles, strict=True))
            cells = max(math.prod(spans), self.taps)
            return cells * (ceil_div(self.group, self.lanes) * self.lanes if halos else self.group) * self.sums.itemsize

        def narrow_group() -> None:
            while task_bytes() > budget and self.group > least_group and not self.image.blocked:
                self.group = ceil_div(self.group, 2 * least_group) * least_group

        if self.planar:
            self.group = min(self.group, self.channels) or 1
            narrow_group()
        for number, axis in enumerate(self.axes):
            least = max(WINDOWS_PER_HALO * _halo(axis) * halos, 8 if number == 2 else 1)
            while task_bytes() > budget and self.tiles[number] >= 2 * least:
                self.tiles[number] = ceil_div(self.tiles[number], 2)
        narrow_group()

    def budget(self, most: int) -> int:
        return max(min(self.x.size * self.sums.itemsize // TASKS, most), SMALLEST_TASK)

    def grid(self, image: Image) -> Grid:
        group_stride = image.block_stride or self.group * image.c_stride
        return Grid(image.dtype.itemsize, image.strides, image.n_stride, group_stride)

    def group_sizes(self) -> list[int]:
        return [self.group, self.channels % self.group or self.group]

    def cell_strides(self, grid: Grid) -> tuple[int, ...]:
        """In bytes; 0 along an axis on which a window has one cell."""
        return tuple(s * grid.itemsize * (_taps(axis) > 1) for s, axis in zip(grid.strides, self.axes, strict=True))

    def step(self, grid: Grid) -> int:
        return self.axes[2].stride * grid.strides[2] * grid.itemsize

    def windows_in(self, grid: Grid, dtype: DType, n: int, accumulators: int) -> Windows:
        vectors = ceil_div(n, self.lanes)
        vectors = ceil_div(vectors, ceil_div(vectors, accumulators))
        ahead = AHEAD * (self.fetches and not self.planar)
        rows = max(min((4 if ahead else accumulators) // vectors, self.tiles[2], 4), 1)  # short tiles fetch evenly
        return Windows(self.desc.average, dtype, n, rows, vectors, self.cell_strides(grid), self.step(grid), ahead)

    def copy_in(self, image: Image, box: Grid) -> ReorderSpec:
        return ReorderSpec(image.dtype, 1, image.c_stride, plain_store(self.sums, self.sums, box.strides[2]))

    def copy_out(self, box: Grid, image: Image) -> ReorderSpec:
        if self.planar:
            return ReorderSpec(self.sums, 1, box.strides[2], self.epilogue.spec(image.c_stride, channel=Spread.PER_ROW))
        return ReorderSpec(self.sums, box.strides[2], 1, self.epilogue.spec(image.strides[2]))

    def geometry(self, transposed: bool, packing: int = 1, adds: bool = False, **grids: Grid) -> Geometry:
        axes = [
            axis._asdict() | {"tile": tile, "tiles": ceil_div(axis.outputs, tile), "halo": _halo(axis)}
            for axis, tile in zip(self.axes, self.tiles, strict=True)
        ]
        places = (grids.get(name, Grid(0, (0, 0, 0)))._asdict() for name in Geometry._fields[-6:])
        counts = self.desc.count_include_pad
        return Geometry(axes, self.images, self.channels, self.group, counts, transposed, adds, packing, *places)

    def nanoseconds(self, cycles_per_plane: float) -> float:
        memory = (self.x.nbytes + self.epilogue.dst.nbytes) / 32
        return self.machine.nanoseconds(memory + cycles_per_plane * self.images * self.channels)

    def cycles_across_channels(self) -> float:
        """For one plane, with channels in the lanes."""
        busy = max(min(self.channels if self.planar else self.image.block, self.lanes), 1)
        transposing = 5 * (self.cells + self.windows) * self.planar
        return (self.windows * (self.taps * 0.8 + 3) + transposing) / busy


class ForwardPlanner(Planner):
    def __init__(self, desc: PoolDesc, machine: Machine) -> None:
        super().__init__(desc, machine)
        self.y = self.epilogue.dst.stored_as(order=self.x.order)
        self.y_image = desc.layout.image(self.y)
        padded = any(axis.before or axis.after for axis in self.axes)
        self.fills = desc.average and desc.count_include_pad and padded and "src_zero_point" in self.epilogue.given
        self.row_channels = 1 if self.planar else self.image.channels

    def plan(self) -> Plan:
        whole_planes = self.windows == 1 and all(axis.window - axis.before >= axis.cells for axis in self.axes)
        if whole_planes and self.row_channels == 1 and self.cells >= self.lanes and self.sums != F64 and not self.fills:
            return self.planes()
        across = self.cycles_across_channels()
        along, pixels = min(self.ways_along_rows(), default=(math.inf, 0))
        return self.rows(pixels, along) if along < across else self.channels_in_lanes(across)

    def planes(self) -> Plan:
        fitting = self.budget(self.machine.l2_bytes // 4) // (self.cells * self.sums.itemsize)
        self.group = max(min(fitting // self.lanes * self.lanes or fitting, self.channels), 1)
        block = max(math.isqrt(self.cells // self.lanes), LONGEST_PLAIN_SUM)
        ending = (self.cells, AHEAD_IN_ORDER * self.fetches, block, self.epilogue.spec(0))
        specs = [PoolPlanesSpec(self.desc.average, self.x.dtype, n, *ending) for n in self.group_sizes()]
        geometry = self.geometry(False, x=self.grid(self.image), y=self.grid(self.y_image))
        return Plan("planes", geometry, {"x": self.x}, self.y, [*specs], {}, None, 0, self.nanoseconds(4))

    def ways_along_rows(self) -> list[tuple[float, int]]:
        """(cycles for one plane, windows in a vector) for each way to put windows in the lanes."""
        channels, row = self.row_channels, self.axes[2]
        long_sum = self.desc.average and self.taps > LONGEST_PLAIN_SUM
        by_lane = self.per_channel and channels > 1
        if self.image.blocked or self.sums == F64 or self.fills or long_sum or by_lane or not channels:
            return []
        ways = []
        for pixels in range(1, min(self.lanes // channels, row.outputs) + 1):
            vectors = ceil_div(((pixels - 1) * row.stride + row.window) * channels, self.lanes)
            if vectors <= self.machine.registers // 2:
                picks = row.window * (1 + ceil_div(pixels * row.stride * channels, self.lanes))
                block = vectors * self.taps // _taps(row) + picks * 0.7 + 4
                cycles = self.windows // row.outputs * ceil_div(row.outputs, pixels) * block + 120
                ways.append((cycles / channels, pixels))
        return ways

    def rows(self, pixels: int, cycles: float) -> Plan:
        self.group = self.row_channels
        self.cut(self.budget(self.machine.l2_bytes // 4), self.group, halos=False)
        row, x = self.axes[2], self.grid(self.image)
        self.tiles[2] = tile = max(self.tiles[2], ceil_div(row.outputs, TASKS))
        epilogue = self.epilogue.spec(self.y_image.strides[1], channel=Spread.PER_CALL)
        strides = (*self.cell_strides(x)[:2], self.axes[1].stride * x.strides[1] * x.itemsize)
        specs = []
        for first in range(0, row.outputs, tile):
            start, outputs = first * row.stride - row.before, min(tile, row.outputs - first)
            origin, reach = max(start, 0), start + (outputs - 1) * row.stride + row.window
            width, padded_width = (min(end, reach) - origin for end in (row.cells, row.cells + row.after))
            kind = (self.desc.average, self.desc.count_include_pad, self.x.dtype, self.group, pixels)
            extent = (width, padded_width, row.window, row.stride, start - origin, outputs)
            specs.append(PoolRowsSpec(*kind, *extent, strides, AHEAD_IN_ORDER * self.fetches, epilogue))
        geometry = self.geometry(False, x=x, y=self.grid(self.y_image))
        return Plan("rows", geometry, {"x": self.x}, self.y, [*specs], {}, None, 0, self.nanoseconds(cycles))

    def channels_in_lanes(self, cycles: float) -> Plan:
        packing = 1
        if self.planar:
            self.group = self.channels
            self.cut(self.machine.l1_bytes // 2, self.lanes, halos=True)
            spans = [_span(axis, tile) for axis, tile in zip(self.axes, self.tiles, strict=True)]
            source, scratch = _box(spans, self.group, self.sums, 0)
            target, scratch = _box(self.tiles, self.group, self.sums, scratch)
            copies = {"x": self.copy_in(self.image, source), "y": self.copy_out(target, self.y_image)}
            dtype = packed = self.sums
            epilogue = plain_store(self.sums, self.sums, self.group)
        else:
            self.cut(self.budget(self.machine.l2_bytes // 4), 4 * self.lanes, halos=False)
            source, target, scratch, copies = self.grid(self.image), self.grid(self.y_image), 0, {}
            dtype = packed = self.x.dtype
            epilogue = self.epilogue.spec(target.strides[2])
            unchanged = self.unchanged and self.y.dtype == dtype
            if self.sums == S32 and unchanged and self.image.block * dtype.itemsize % S32.itemsize == 0:
                packing, dtype = S32.itemsize // dtype.itemsize, S32
                epilogue = plain_store(S32, S32, target.strides[2] // packing)
        block = math.isqrt(self.taps) if self.desc.average and self.taps > LONGEST_PLAIN_SUM else 0
        accumulators = self.machine.registers // 2
        windows = (self.windows_in(source, dtype, n // packing, accumulators) for n in self.group_sizes())
        return Plan(
            "transposed" if self.planar else "channels",
            self.geometry(
                self.planar, packing, x=self.grid(self.image), y=self.grid(self.y_image), x_box=source, y_box=target
            ),
            {"x": self.x},
            self.y,
            [PoolSpec(each, packed, block, self.fills, epilogue) for each in windows],
            copies,
            self.sums if self.fills else None,
            scratch,
            self.nanoseconds(cycles),
        )


class BackwardPlanner(Planner):
    """A task sums the gradients of a box of cells in scratch memory, from all the windows that reach into it."""

    def plan(self) -> Plan:
        assert self.desc.dy
        layout, average = self.desc.layout, self.desc.average
        x = self.x.stored_as(readable(self.x.dtype, self.sums))
        dy = self.desc.dy.stored_as(readable(self.desc.dy.dtype, self.sums), x.order)
        dx = self.epilogue.dst.stored_as(order=x.order)
        images = {name: layout.image(tensor) for name, tensor in (("x", x), ("y", dy), ("dx", dx))}
        if self.planar:
            self.group = self.channels
        most = self.machine.l2_bytes // 2 if any(map(_halo, self.axes)) else self.machine.l1_bytes
        self.cut(self.budget(most), self.lanes * (1 if self.planar else 4), halos=True)
        windows = [min(tile + _halo(axis), axis.outputs) for axis, tile in zip(self.axes, self.tiles, strict=True)]
        spans = [_span(axis, count + 1) for axis, count in zip(self.axes, windows, strict=True)]
        pitch = ceil_div(self.group, self.lanes) * self.lanes
        if math.prod(spans) * pitch * self.sums.itemsize > self.machine.l2_bytes:
            pitch = self.group
        grids = {name: self.grid(image) for name, image in images.items()}
        source, gradient, types = grids["x"], grids["y"], (x.dtype, dy.dtype)
        adds = not all(map(_partitions, self.axes))
        if adds or self.planar or not self.unchanged:
            sums, scratch = _box(spans, pitch, self.sums, 0)
            copies, dx_type = {"dx": self.copy_out(sums, images["dx"])}, self.sums
        else:
            sums, scratch, copies, dx_type = grids["dx"], 0, {}, dx.dtype
        if self.planar:
            gradient, scratch = _box(windows, self.group, self.sums, scratch)
            copies["y"], types = self.copy_in(images["y"], gradient), (self.sums, self.sums)
            if not average:
                source, scratch = _box(spans, self.group, self.sums, scratch)
                copies["x"] = self.copy_in(images["x"], source)
        accumulators = self.machine.registers // 4
        specs = (
            PoolBackwardSpec(
                self.windows_in(source, types[0], n, accumulators),
                types[1],
                self.sums,
                gradient.strides[2] * gradient.itemsize,
                self.cell_strides(sums),
                self.step(sums),
                bool(copies) and pitch % self.lanes == 0,
                adds,
                dx_type,
            )
            for n in self.group_sizes()
        )
        return Plan(
            "transposed" if self.planar else "channels",
            self.geometry(self.planar, 1, adds, **grids, x_box=source, y_box=gradient, dx_box=sums),
            {"x": x, "dy": dy},
            dx,
            [*specs],
            copies,
            None,
            scratch,
            self.nanoseconds(3 * self.cycles_across_channels()),
        )
