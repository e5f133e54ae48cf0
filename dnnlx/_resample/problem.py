"""Reduces every layout and type to one form: planes of (depth, height, width) pixels of adjacent channels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._core.arrays import TensorDesc
from .._core.dtypes import BYTES, F32, F64, NATIVE, S16, S32, U8, U16, DType
from .bands import Band, Curve, Joint
from .desc import ResampleDesc

WIDEST_FOLDED_PIXEL = LARGEST_JOINT = 1024  # elements
MOST_TAPS = 1 << 21  # of a result in a task, which needs a table of them and cannot be interrupted
FIXED_POINT_ERROR = 0.1  # the most that fixed point may add to the error of rounding


class Problem(NamedTuple):
    planes: int
    bands: tuple[Band | Joint, ...]  # three
    channels: int
    src_type: DType
    sum_type: DType  # int32 if bits are only moved, int16 for fixed point
    dst_type: DType
    weighted: bool
    # The planes take turns among `groups` groups, each with `period` values of a per-channel operand.
    groups: int
    period: int
    finite: bool = False  # sums come from integers of half their width, and go straight back to them

    def variants(self) -> Iterator["Problem"]:
        """Short rows fill few lanes, so a small plane may be better off as one row."""
        yield self
        d, h, w = self.bands
        if isinstance(h, Band) and isinstance(w, Band) and h.changes and w.changes and not d.changes:
            joint = Joint.of(h, w)
            small = max(joint.reads, joint.writes) * self.channels <= LARGEST_JOINT
            if small and self.sum_type != S16:  # a product of two weights would lose bits
                yield self._replace(bands=(Band(1, 1), d, joint))


def _same_memory(tensor: TensorDesc, order: tuple[int, ...]) -> bool:
    kept = [[axis for axis in axes if tensor.shape[axis] > 1] for axes in (tensor.order, order)]
    return kept[0] == kept[1]


def memory_order(desc: ResampleDesc) -> tuple[int, ...]:
    """The served order that needs the least copying. Spatial axes are alike, so they may lie in any order."""
    tensors, axes = (desc.epilogue.dst, desc.src), desc.axes
    orders = [
        axes._replace(spatial_axes=tuple(sorted(axes.spatial_axes, key=tensor.order.index))).order(channels_last)
        for tensor in tensors
        for channels_last in (False, True)
    ]
    return min(orders, key=lambda order: sum(tensor.nbytes for tensor in tensors if not _same_memory(tensor, order)))


def stored(tensor: TensorDesc, dtype: DType, order: tuple[int, ...]) -> TensorDesc:
    return tensor.stored_as(dtype, None if _same_memory(tensor, order) else order)


def fits_fixed_point(desc: ResampleDesc) -> bool:
    """Whether 6 bits after the point and weights of 15 bits are enough for any 8-bit image."""
    error, spread = 0.0, 127.5
    for band in desc.bands:
        if band.adjoint or (band.curve == Curve.CUBIC and (band.unit != band.spacing or band.reads <= 4)):
            return False
        if band.curve != Curve.NEAREST:
            gain = 1.375 if band.curve == Curve.CUBIC else 1  # the largest sum of the weights' magnitudes
            error, spread = error * gain + band.most_taps * (2**-7 + spread * 2**-16), spread * gain
    return error < FIXED_POINT_ERROR


def long_axes(desc: ResampleDesc) -> dict[int, Band]:
    return {
        axis: band for axis, band in zip(desc.axes.spatial_axes, desc.bands, strict=True) if band.most_taps > MOST_TAPS
    }


def reduce(desc: ResampleDesc) -> tuple[TensorDesc, TensorDesc, Problem]:
    """The forms in which the driver reads the source and writes the result, and the problem between them.

    The source's `long_axes` have been resized beforehand.
    """
    axes, epilogue, order = desc.axes, desc.epilogue, memory_order(desc)
    by_axis, src = dict(zip(axes.spatial_axes, desc.bands, strict=True)), desc.src
    for axis, band in long_axes(desc).items():
        by_axis[axis] = Band(band.writes, band.writes)
        src = TensorDesc((*src.shape[:axis], band.writes, *src.shape[axis + 1 :]), F64, order)
    bands = [by_axis[axis] for axis in order if axis in by_axis]
    n, all_channels, _ = axes.split(desc.src.shape)
    channels = axes.block or (max(all_channels, 1) if order[-1] == axes.channel_axis else 1)
    planes = n * all_channels // channels
    groups, period = (max(all_channels // channels, 1), channels) if epilogue.by_channel else (1, 1)

    # Axes that stay as they are join the pixels or the planes, which makes loops longer.
    while len(bands) > 1 and not bands[-1].changes and channels * bands[-1].reads <= WIDEST_FOLDED_PIXEL:
        channels *= bands.pop().reads
    kept = next((number for number, band in enumerate(bands) if band.changes), len(bands) - 1)
    rows = math.prod(band.reads for band in bands[:kept])
    if groups == 1 and planes and len(bands) - kept < 3:
        planes, rows = 1, planes * rows
    bands = [Band(1, 1), Band(1, 1), Band(rows, rows), *bands[kept:]][-3:]

    weighted = any(band.changes and (band.adjoint or band.curve != Curve.NEAREST) for band in bands)
    src = stored(src, src.dtype, order)
    dst = stored(epilogue.dst, epilogue.dst.dtype, order)
    plain = src.dtype == dst.dtype and not epilogue.slots and not epilogue.steps
    if plain and not weighted:
        word = next(word for word in (S32, U16, U8) if channels * src.dtype.itemsize % word.itemsize == 0)
        words, sums = channels * src.dtype.itemsize // word.itemsize, S16 if word == U8 else S32
        return src, dst, Problem(planes, tuple(bands), words, word, sums, word, sums == S16, 1, 1)
    if plain and src.dtype in BYTES and fits_fixed_point(desc):
        return src, dst, Problem(planes, tuple(bands), channels, src.dtype, S16, dst.dtype, True, 1, 1)
    src = src if src.dtype in NATIVE else src.stored_as(epilogue.sums)
    finite = plain and not desc.adjoint and (dst.dtype, epilogue.sums) in ((S32, F64), (S16, F32), (U16, F32))
    types = src.dtype, epilogue.sums, dst.dtype
    return src, dst, Problem(planes, tuple(bands), channels, *types, weighted, groups, period, finite)
