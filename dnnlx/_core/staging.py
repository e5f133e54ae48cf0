"""The buffers through which a box's input and output pass when kernels cannot use the tensors in place."""

from typing import NamedTuple

from .cpu import l1_sets
from .dtypes import DType
from .kernels import Spread
from .layout import Box, Image, Triple, triple
from .sizes import ceil_div, odd_lines, round_up

CHANNEL, ROW, PIXEL = range(3)  # the axes c, y and x of a move
PADDING_MODES = ("zeros", "reflect", "symmetric", "edge", "wrap")
MOST_RUNS = 1024  # of adjacent bytes in one tensor's box, that are listed for prefetching
MOST_SCRATCH = 8 << 20  # bytes for a thread
SLACK = 128  # bytes after a buffer that kernels may read and ignore


def _off_cache_sets(stride: int, dtype: DType) -> int:
    """A cache line more, if rows so far apart would share only one or two sets of L1."""
    return stride + 64 // dtype.itemsize if l1_sets(stride * dtype.itemsize) <= 2 else stride


def buffer(dtype: DType, channels: int, extent: Box, planar: bool, pitch: int = 0) -> Image:
    """A dense image. The rows of a planar one are `pitch` elements apart."""
    n, depth, height, width = extent
    if planar:
        pitch = pitch or width
        plane = odd_lines(n * depth * height * pitch, 64 // dtype.itemsize)
        return Image(
            dtype, n, channels, extent[1:], depth * height * pitch, plane, (height * pitch, pitch, 1), channels, 0
        )
    pixel = _off_cache_sets(channels, dtype) if channels else 0
    strides = (height * width * pixel, width * pixel, pixel)
    return Image(dtype, n, channels, extent[1:], depth * strides[0], 1, strides, channels, 0)


def buffer_bytes(image: Image) -> int:
    elements = max(image.channels * image.c_stride, image.n * image.n_stride)
    return round_up(elements * image.dtype.itemsize, 64) + SLACK


def _steps(image: Image, every: Triple, x_phases: int) -> Box:
    z, y, x = (count * stride for count, stride in zip(every, image.strides, strict=True))
    return (image.n_stride, z, y, x // x_phases)


class Window(NamedTuple):
    """The input of a box as cores see it. Its origin is the source's pixel `first * stride - before`.

    Where taps are further apart than the box is long, each has a `strip` of its own and the gaps are left out. A
    planar buffer holds each row as `x_phases` parts, so that the pixels which one tap reads are adjacent.
    """

    image: Image
    staged: bool
    padded: bool  # holds the padding too; otherwise cores skip it
    stride: Triple
    dilation: Triple
    before: Triple
    reach: Triple  # the extent that one output needs
    strip: Triple = (0, 0, 0)
    x_phases: int = 1
    spare_channel: bool = False  # a zero follows each pixel's channels

    @property
    def steps(self) -> Box:
        """Elements from one output's input to the next, along n, z, y and x."""
        return _steps(self.image, self.stride, self.x_phases)

    @property
    def phase_stride(self) -> int:
        return self.image.strides[1] // self.x_phases


def pointwise(image: Image) -> Window:
    """Onto a box's own pixels."""
    return Window(
        image, staged=False, padded=False, stride=(1, 1, 1), dilation=(1, 1, 1), before=(0, 0, 0), reach=(1, 1, 1)
    )


def staged(
    base: Window,
    box: Box,
    dtype: DType,
    channels: int,
    *,
    planar: bool = False,
    padded: bool = False,
    strips: bool = False,
) -> Window:
    """A buffer for the input of `box`, given the window `base` on the source itself."""
    extent, strip = [], []
    for count, stride, dilation, reach, size in zip(
        box[1:], base.stride, base.dilation, base.reach, base.image.size, strict=True
    ):
        span = (count - 1) * stride + 1
        strip.append(span if strips and padded and span < dilation else 0)
        whole = span * ceil_div(reach, dilation) if strip[-1] else span + reach - 1
        extent.append(whole if padded else min(whole, size))
    x_phases = base.stride[2] if planar else 1
    pitch = ceil_div(extent[2], x_phases)
    pitch = x_phases * (round_up(pitch, 64 // dtype.itemsize) if pitch > 16 else pitch)
    image = buffer(dtype, channels, (box[0], extent[0], extent[1], extent[2]), planar, pitch)
    return base._replace(image=image, staged=True, padded=padded, strip=triple(tuple(strip)), x_phases=x_phases)


def _widened(window: Window, pitch: int) -> Window:
    old = window.image
    return window._replace(image=buffer(old.dtype, pitch, (old.n, *old.size), False)._replace(channels=old.channels))


def in_pairs(window: Window) -> Window:
    """A staged channels-last window with a zero after an odd count of channels, for products of 16-bit pairs."""
    return _widened(window, window.image.channels + 1)._replace(spare_channel=True)


def spread(window: Window) -> Window:
    """A staged channels-last window whose pixels take an odd number of cache lines, so that a panel fills L1 evenly."""
    return _widened(window, odd_lines(window.image.channels, 64 // window.image.dtype.itemsize))


class Tile(NamedTuple):
    """Where cores put the output of a box: the result itself, or a buffer with all phases interleaved."""

    image: Image
    staged: bool
    interleave: Triple
    x_phases: int = 1  # as in Window
    raw: bool = False  # holds sums, which pass through the epilogue as they are moved

    @property
    def steps(self) -> Box:
        return _steps(self.image, self.interleave, self.x_phases)

    @property
    def phase_stride(self) -> int:
        return self.image.strides[1] // self.x_phases


def staged_bytes(*buffers: Window | Tile) -> int:
    return sum(buffer_bytes(buffer.image) for buffer in buffers if buffer.staged)


class Move(NamedTuple):
    """How the reorder kernel copies a block (c, y, x) from `src` to `dst`: the axes that are its rows and columns.

    If `flat`, a row's pixels and channels run on as one axis. If `single`, `dst` has no adjacent elements at all, and
    the columns are one channel at a time. If `woven`, the block is of one channel, and its phases along x stand as c.
    """

    src: Image
    dst: Image
    rows: int
    columns: int
    flat: bool = False
    single: bool = False
    woven: bool = False

    def stride(self, image: Image, axis: int) -> int:
        if axis == self.columns and (self.flat or self.single):
            return 1
        return (image.c_stride, *image.strides[1:])[axis]

    @property
    def channel_spread(self) -> Spread:
        spreads = {} if self.woven else {self.columns: Spread.PER_COLUMN, self.rows: Spread.PER_ROW}
        return spreads.get(CHANNEL, Spread.PER_CALL)

    def cycles(self, lanes: int, channels: int, width: int) -> float:
        """For one row of `width` pixels."""
        if self.single:
            return 12 * channels * width
        if self.woven:
            return channels * (width + 30) / 2
        extents = (channels, 1, width * (channels if self.flat else 1))
        rows, vectors = extents[self.rows], ceil_div(extents[self.columns], lanes)
        repeats = 1 if self.flat or CHANNEL in (self.rows, self.columns) else channels
        share = min(self.src.dtype.itemsize / 4, 1) if self.src.dtype == self.dst.dtype else 1  # moved as bytes
        if (step := self.stride(self.src, self.columns)) == 1:
            return repeats * rows * (1.5 * vectors * share + (3 if self.src.dtype == self.dst.dtype else 6))
        if self.stride(self.src, self.rows) == 1:
            return 3.0 * round_up(rows, lanes) * vectors * share + 20
        return repeats * rows * (vectors * (2 * step + 2 if step <= 4 else 3 * lanes) + 6)


def move(src: Image, dst: Image, channels: int, by_channel: bool) -> Move:
    """For blocks of up to `channels` channels. `by_channel` says that the epilogue has a value for each."""
    src_by_pixel = src.c_stride == 1 and channels > 1
    if dst.c_stride == 1 and channels > 1:
        dense = src_by_pixel and src.strides[2] == dst.strides[2] == channels == src.channels == dst.channels
        return (
            Move(src, dst, ROW, PIXEL, flat=True)
            if dense and not by_channel and not (src.blocked or dst.blocked)
            else Move(src, dst, PIXEL, CHANNEL)
        )
    if not dst.planar:
        return Move(src, dst, PIXEL, CHANNEL, single=True)
    return Move(src, dst, CHANNEL if src_by_pixel or min(src.size[1], dst.size[1]) == 1 else ROW, PIXEL)


def stepping(image: Image, step: int) -> Image:
    """Every `step`-th pixel of each row."""
    return image._replace(strides=(*image.strides[:2], image.strides[2] * step))


def source_move(src: Image, window: Window, by_channel: bool = False) -> Move:
    return move(stepping(src, window.x_phases), window.image, window.image.channels, by_channel)


def sink_move(tile: Tile, dst: Image) -> Move:
    if tile.x_phases > 1 and dst.planar and not dst.blocked:
        phases = tile.image._replace(c_stride=tile.phase_stride)
        return Move(phases, stepping(dst, tile.x_phases)._replace(c_stride=1), PIXEL, CHANNEL, woven=True)
    return move(tile.image, stepping(dst, tile.x_phases), tile.image.channels, tile.raw)
