"""Which axis of an array is which, and how a driver sees it."""

import math
from typing import Any, NamedTuple

from .arrays import TensorDesc
from .cpu import l1_sets
from .dtypes import DType

Triple = tuple[int, int, int]
Box = tuple[int, int, int, int]  # extents along n, z, y and x
BLOCKED = {f"{axes}{block}c": (axes, block) for axes in ("ncw", "nchw", "ncdhw") for block in (8, 16)}


def triple(values: tuple[Any, ...], filler: Any = 1) -> Any:
    """One to three per-axis values as (depth, height, width)."""
    return (filler,) * (3 - len(values)) + tuple(values)


def replaced(values: Triple, axis: int, value: int) -> Triple:
    return triple((*values[:axis], value, *values[axis + 1 :]))


class Image(NamedTuple):
    """A tensor as drivers see it: always (n, c, d, h, w), with strides in elements.

    Channel c lies at (c // block) * block_stride + (c % block) * c_stride. Without blocks, `block` is `channels`.
    """

    dtype: DType
    n: int
    channels: int
    size: Triple
    n_stride: int
    c_stride: int
    strides: Triple
    block: int
    block_stride: int
    start: int = 0  # of the first element within its array

    @property
    def nbytes(self) -> int:
        return self.n * self.channels * math.prod(self.size) * self.dtype.itemsize

    @property
    def blocked(self) -> bool:
        return self.block_stride != 0

    @property
    def channels_last(self) -> bool:
        """All of a pixel's channels are adjacent."""
        return not self.blocked and (self.c_stride == 1 or self.channels == 1)

    @property
    def planar(self) -> bool:
        """The pixels of a row are adjacent. With one channel, an image is both planar and channels-last."""
        return self.strides[2] == 1

    def block_offsets(self, channels: int) -> list[int]:
        """The bytes at which the first so many channels start their runs: one, unless they fill whole blocks."""
        return [
            n * self.block_stride * self.dtype.itemsize for n in range(channels // self.block if self.blocked else 1)
        ]

    @property
    def plane_sets(self) -> int:
        """How many sets of L1 hold the same place in each channel."""
        return l1_sets(self.c_stride * self.dtype.itemsize)

    @property
    def row_sets(self) -> int:
        return l1_sets(self.strides[1] * self.dtype.itemsize)

    @property
    def pixel_sets(self) -> int:
        return l1_sets(self.strides[2] * self.dtype.itemsize)


class Layout(NamedTuple):
    name: str
    batch_axis: int | None
    channel_axis: int | None
    spatial_axes: tuple[int, ...]  # in the order d, h, w
    block: int  # channels in the extra last axis of a blocked layout, else 0

    @property
    def ndim(self) -> int:
        return (
            (self.batch_axis is not None) + (self.channel_axis is not None) + len(self.spatial_axes) + bool(self.block)
        )

    @property
    def whole_channel_axis(self) -> int | None:
        """None if there is none, or if the channels are blocked."""
        return None if self.block else self.channel_axis

    def split(self, shape: tuple[int, ...]) -> tuple[int, int, tuple[int, ...]]:
        """Batch, channels (rounded up to whole blocks) and spatial size."""
        n, c = (1 if axis is None else shape[axis] for axis in (self.batch_axis, self.channel_axis))
        return n, c * (self.block or 1), tuple(shape[axis] for axis in self.spatial_axes)

    def shape(self, n: int, channels: int, size: tuple[int, ...]) -> tuple[int, ...]:
        if self.channel_axis is None and channels != 1:
            raise ValueError(
                f"layout {self.name!r} has no axis for the result's {channels} channels; add one, with 'c'"
            )
        extents = {self.batch_axis: n, self.channel_axis: -(-channels // (self.block or 1))}
        extents.update(zip(self.spatial_axes, size, strict=True))
        return tuple(extents.get(axis, self.block) for axis in range(self.ndim))

    def order(self, channels_last: bool) -> tuple[int, ...]:
        """One of the two memory orders that drivers serve. A blocked layout has only C order."""
        if self.block:
            return tuple(range(self.ndim))
        axes = (*self.spatial_axes, self.channel_axis) if channels_last else (self.channel_axis, *self.spatial_axes)
        return tuple(axis for axis in (self.batch_axis, *axes) if axis is not None)

    def served(self, tensor: TensorDesc, dtype: DType | None = None) -> TensorDesc:
        """`tensor` in the served memory order that is nearest to its own."""
        inner = [axis for axis in tensor.order if tensor.shape[axis] > 1][-1:]
        return tensor.stored_as(dtype, self.order(self.channel_axis in inner))

    def image(self, tensor: TensorDesc, channels: int | None = None) -> Image:
        """For a tensor in a served order. `channels` is the true count in a blocked layout."""
        n, stored_channels, size = self.split(tensor.shape)
        channels = stored_channels if channels is None else channels
        n_stride, c_stride = (
            0 if axis is None else tensor.strides[axis] for axis in (self.batch_axis, self.channel_axis)
        )
        strides = triple(tuple(tensor.strides[axis] for axis in self.spatial_axes), 0)
        if self.block:
            return Image(tensor.dtype, n, channels, triple(size), n_stride, 1, strides, self.block, c_stride)
        return Image(tensor.dtype, n, channels, triple(size), n_stride, c_stride or 1, strides, channels, 0)


def parse_layout(layout: Any, shape: tuple[int, ...], name: str = "x", argument: str = "layout") -> Layout:
    """The layout of the array `name`; None means (N, C, *spatial)."""
    if layout is None:
        if not 3 <= len(shape) <= 5:
            raise ValueError(
                f"{name} must have axes (N, C, *spatial) with one to three spatial axes, got shape {shape}; "
                f"name other axes with {argument}, such as 'hwc' or 'hw'"
            )
        layout = "nc" + "dhw"[5 - len(shape) :]
    parsed = named_layout(layout, argument)
    if parsed.ndim != len(shape) or (parsed.block and shape[-1] != parsed.block):
        last = f", the last of length {parsed.block}" if parsed.block else ""
        raise ValueError(f"{argument} {layout!r} needs {parsed.ndim} axes{last}, but {name} has shape {shape}")
    return parsed


def named_layout(layout: Any, argument: str = "layout") -> Layout:
    if not isinstance(layout, str):
        raise TypeError(f"{argument} must be a string such as 'nhwc', got {layout!r}")
    letters, block = layout.lower(), 0
    if blocked := BLOCKED.get(letters):
        letters, block = blocked
    spatial = "".join(letter for letter in "dhw" if letter in letters)
    if set(letters) - set("ncdhw") or len(set(letters)) < len(letters) or spatial not in ("w", "hw", "dhw"):
        raise ValueError(
            f"{argument} must order the axes n, c (both optional) and w, hw or dhw, as in 'nhwc' or 'hw', "
            f"or be blocked, as in 'nChw8c' or 'nChw16c'; got {layout!r}"
        )
    n, c = (letters.index(letter) if letter in letters else None for letter in "nc")
    return Layout(layout.lower(), n, c, tuple(map(letters.index, spatial)), block)
