"""Turns two strided layouts into loops around the reorder kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._core import cpu
from .._core.arrays import TensorDesc
from .._core.dtypes import BITS, DType
from .._core.epilogue import Epilogue
from .._core.kernels import ReorderSpec, Spread, carrier, plain_store
from .._core.layout import Layout
from .._core.sizes import ceil_div, round_up

WIDEST_GATHER = 4  # the kernel picks the elements of a row out of whole vectors up to this stride
TILE_BYTES = 32 << 10
LARGEST_TILE_BYTES = 128 << 10  # of a transpose, whose runs are much shorter than its tile
FEWEST_TILES = 64
MOST_PLANES_READ = 64  # at once, of wide types: about as many streams as the CPU prefetches
WORTH_A_CALL = 256  # elements; the nearest axis gives the rows if it makes this many


class Axis(NamedTuple):
    """A loop, and how far one turn moves in the source, the result and the channels."""

    extent: int = 1
    src: int = 0
    dst: int = 0
    channel: int = 0

    def tiled(self, length: int) -> "Axis":
        return Axis(ceil_div(self.extent, length), self.src * length, self.dst * length, self.channel * length)


class Nest(NamedTuple):
    spec: ReorderSpec
    origin: Axis  # the position of the first tile; its extent is unused
    loops: list[Axis]  # outermost first
    row_loop: int  # which of them step over tiles of rows and of columns
    column_loop: int
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    nanoseconds: float
    reads_zeros: bool = False  # it fills the lanes beyond the last channel


class Side(NamedTuple):
    tensor: TensorDesc
    layout: Layout

    def stride(self, axis: int | None) -> int:
        return 0 if axis is None else self.tensor.strides[axis]

    def channel_offset(self, channel: int) -> int:
        block, lane = divmod(channel, self.layout.block or 1)
        return block * self.stride(self.layout.channel_axis) + lane * self.stride(-1)


def channel_ranges(src: Side, dst: Side, channels: int) -> Iterator[tuple[Axis, list[Axis]]]:
    """The origin and loops of each range of channels: whole wide blocks, whole narrow ones, then the rest."""

    def step(extent: int, width: int) -> Axis:
        return Axis(extent, src.channel_offset(width), dst.channel_offset(width), width)

    widths = sorted({src.layout.block or 1, dst.layout.block or 1, 1}, reverse=True)
    first = 0
    for level, width in enumerate(widths):
        if count := (channels - first) // width:
            inner = [step(widths[i - 1] // widths[i], widths[i]) for i in range(level + 1, len(widths))]
            yield step(1, first), [step(count, width), *inner]
            first += count * width


def merged(axes: list[Axis]) -> list[Axis]:
    """The fewest loops that visit the same elements, the innermost in the result first."""
    loops: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.extent > 1), key=lambda axis: axis.dst):
        if loops and loops[-1].tiled(loops[-1].extent)[1:] == axis[1:]:
            loops[-1] = loops[-1]._replace(extent=loops[-1].extent * axis.extent)
        else:
            loops.append(axis)
    return loops


def kernel_axes(loops: list[Axis], copies_bits: bool) -> tuple[Axis, Axis]:
    """Takes the kernel's rows and columns out of `loops`. A kernel can count channels along only one, by ones."""
    column = loops.pop(0) if loops and loops[0].dst == 1 else Axis(src=1)
    usable = [axis for axis in loops if axis.channel <= 1 - column.channel]
    usable.sort(key=lambda axis: -min(axis.extent * column.extent, WORTH_A_CALL))
    whole_pixels = copies_bits and any(axis[:2] == (column.src, 1) for axis in usable)
    if 1 < column.src <= WIDEST_GATHER and not whole_pixels:
        usable = [axis for axis in usable if axis.src != 1]
    elif column.src != 1:
        usable.sort(key=lambda axis: axis.src != 1)
    if not usable:
        return Axis(), column
    loops.remove(usable[0])
    return usable[0], column


def even_tile(extent: int, most: int, multiple: int) -> int:
    """The length of tiles that are about equal, and whole vectors if there are several."""
    tiles = ceil_div(extent, max(most, 1))
    return min(extent, round_up(ceil_div(extent, tiles), multiple))


def copied_tile(row: Axis, column: Axis, loops: list[Axis], itemsize: int) -> tuple[int, int]:
    """Its rows and columns."""
    columns = even_tile(column.extent, TILE_BYTES // itemsize, 64)
    # Loops that fill the gaps between a tile's rows must find those rows still in the cache.
    gaps = math.prod(axis.extent for axis in loops if axis.dst < row.dst)
    return even_tile(row.extent, max(TILE_BYTES // itemsize // gaps, WORTH_A_CALL) // columns, 1), columns


def transposed_tile(row: Axis, column: Axis, size: int, itemsize: int) -> tuple[int, int]:
    """The axis that is adjacent on the side with the shorter strides is cut first: whole pixels make one long run."""
    elements = min(max(size * itemsize // FEWEST_TILES, TILE_BYTES), LARGEST_TILE_BYTES) // itemsize
    line = 64 // itemsize
    if abs(column.src) < row.dst:
        rows = even_tile(row.extent, elements // line, line)
        return rows, even_tile(column.extent, elements // rows, line)
    planes = MOST_PLANES_READ if itemsize >= 4 and column.extent > 2 * MOST_PLANES_READ else column.extent
    columns = even_tile(planes, elements // line, line)
    return even_tile(row.extent, elements // columns, line), columns


def nest(origin: Axis, axes: list[Axis], src_type: DType, epilogue: Epilogue | None) -> Nest:
    """Without an epilogue, it copies bits."""
    loops = merged(axes)
    row, column = kernel_axes(loops, epilogue is None)
    if epilogue:
        spread = Spread.PER_COLUMN if column.channel else Spread.PER_ROW if row.channel else Spread.PER_CALL
        ending = epilogue.spec(row.dst, channel=spread)
    else:
        src_type = BITS[src_type.itemsize]
        ending = plain_store(carrier(src_type, src_type), src_type, row.dst)
    transposes = column.src != 1 and row.src == 1
    size, itemsize = math.prod(axis.extent for axis in axes), max(src_type.itemsize, ending.dst_type.itemsize)
    if transposes:
        tile_rows, tile_columns = transposed_tile(row, column, size, itemsize)
    else:
        tile_rows, tile_columns = copied_tile(row, column, loops, itemsize)
    loops += [row.tiled(tile_rows), column.tiled(tile_columns)]
    order = sorted(range(len(loops)), key=lambda i: -min(abs(loops[i].src), loops[i].dst))
    machine = cpu.machine()
    lanes = machine.lanes(ending.sum_type) if epilogue else machine.vector_bytes // itemsize
    vectors = size / min(lanes, max(column.extent, row.extent * transposes))
    cycles = vectors * (1 + transposes + ending.program.length / 4)
    return Nest(
        spec=ReorderSpec(src_type, row.src, column.src, ending),
        origin=origin,
        loops=[loops[i] for i in order],
        row_loop=order.index(len(loops) - 2),
        column_loop=order.index(len(loops) - 1),
        rows=row.extent,
        columns=column.extent,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        nanoseconds=machine.nanoseconds(cycles, size * ending.dst_type.itemsize),
    )


def plan(src: Side, dst: Side, channels: int, epilogue: Epilogue) -> list[Nest]:
    if not dst.tensor.size:
        return []
    n, _, size = src.layout.split(src.tensor.shape)
    src_axes, dst_axes = ((side.layout.batch_axis, *side.layout.spatial_axes) for side in (src, dst))
    pixels = list(map(Axis, (n, *size), map(src.stride, src_axes), map(dst.stride, dst_axes)))
    computes = epilogue.steps or epilogue.slots or src.tensor.dtype != dst.tensor.dtype
    nests = []
    for origin, loops in channel_ranges(src, dst, channels):
        loops = loops if epilogue.by_channel else [loop._replace(channel=0) for loop in loops]
        nests.append(nest(origin, pixels + loops, src.tensor.dtype, epilogue if computes else None))
    if spare := -channels % (dst.layout.block or 1):
        loops = [*(pixel._replace(src=0) for pixel in pixels), Axis(spare, 1, 1)]
        zeros = nest(Axis(dst=dst.channel_offset(channels)), loops, dst.tensor.dtype, None)
        nests.append(zeros._replace(reads_zeros=True))
    return nests
