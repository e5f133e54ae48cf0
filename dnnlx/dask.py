"""`conv` and `resample` on chunked Dask arrays. Needs the `dask` extra.

Each chunk of the result is one in-memory call on the window of the input that it reads, so there are no seams.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

import dnnlx

from ._core.epilogue import Reach
from ._core.layout import Layout
from ._resample.bands import Band

__all__ = ["conv", "resample"]


class Window(NamedTuple):
    """Along one axis: what a chunk of the result reads, how much it writes, and what its call must be told."""

    cells: range | np.ndarray
    outputs: int
    detail: Any


def conv(x: Any, w: Any, bias: Any = None, **options: Any) -> da.Array:
    """As `dnnlx.conv`, lazily. The channels are joined into one chunk; `w` and `bias` must fit in memory.

    >>> import dask.array, dnnlx.dask
    >>> x = dask.array.arange(6.0, chunks=3)
    >>> dnnlx.dask.conv(x, [[[1.0, 10.0]]], layout="w").compute()
    array([10., 21., 32., 43., 54.])
    """
    x, w = _checked(x, options), w if isinstance(w, dnnlx.Weights) else dnnlx.Weights(w)
    bias = None if bias is None else np.array(bias)
    desc = dnnlx.ConvDesc(dnnlx.TensorDesc(x.shape, x.dtype), w, bias, **options)
    g = desc.geometry
    windows = [_conv_windows(g, number, x.chunks[axis]) for number, axis in enumerate(g.layout.spatial_axes)]
    return _map_windows(_conv_chunk, x, desc, g.layout, windows, options | {"w": w, "bias": bias})


def resample(x: Any, size: Any = None, **options: Any) -> da.Array:
    """As `dnnlx.resample`, lazily. The channels are joined into one chunk.

    >>> import dask.array, dnnlx.dask
    >>> dnnlx.dask.resample(dask.array.arange(6.0, chunks=3), (4,)).compute()
    array([0.25, 1.75, 3.25, 4.75])
    """
    x = _checked(x, options)
    desc = dnnlx.ResampleDesc(dnnlx.TensorDesc(x.shape, x.dtype), size, **options)
    axes = zip(desc.bands, desc.axes.spatial_axes, strict=True)
    windows = [_resample_windows(band, x.chunks[axis]) for band, axis in axes]
    return _map_windows(_resample_chunk, x, desc, desc.axes, windows, options | {"scale": None})


def _checked(x: Any, options: dict[str, Any]) -> da.Array:
    x = da.asarray(x)
    if np.isnan(x.shape).any():
        raise ValueError(f"x must have known chunk sizes, got shape {x.shape}; call x.compute_chunk_sizes()")
    if options.get("out") is not None:
        raise TypeError("out cannot be given for a lazy result; use dask.array.store")
    return x


def _conv_windows(g: Any, number: int, chunks: Sequence[int]) -> list[Window]:
    """The detail is the zero padding. Other padding is gathered with the window, as it may come from any chunk."""
    size, stride, before = g.x_size[number], g.stride[number], g.padding[number][0]
    extent = (g.kernel[number] - 1) * g.dilation[number] + 1
    # A cut must leave both sides some of the input, and not padding alone.
    cuts = {-((extent // 2 - before - int(edge)) // stride) for edge in np.cumsum(chunks)[:-1]}
    cuts = {o for o in cuts if 0 < o < g.y_size[number] and stride - extent < o * stride - before < size}
    windows = []
    for first, end in pairwise([0, *sorted(cuts), g.y_size[number]]):
        low, high = first * stride - before, max((end - 1) * stride - before + extent, min(size, 1))
        if g.padding_mode == "zeros" or 0 <= low <= high <= size:
            window = range(max(low, 0), min(high, size)), (max(-low, 0), max(high - size, 0))
            windows.append(Window(window[0], end - first, window[1]))
        else:
            padded = np.pad(np.arange(size), g.padding[number], g.padding_mode)
            windows.append(Window(padded[low + before : high + before], end - first, (0, 0)))
    return windows


def _conv_chunk(x: np.ndarray, windows: list[Window], options: dict[str, Any]) -> np.ndarray:
    options = options | {"padding": [window.detail for window in windows]}
    return dnnlx.conv(x, **options)


class _Part(Band):
    """A block of a larger band, which resamples even if it happens to be square."""

    changes = True


class _PartDesc(dnnlx.ResampleDesc):
    def __init__(self, x: np.ndarray, windows: list[Window], options: dict[str, Any]) -> None:
        super().__init__(x, [window.outputs for window in windows], **options)
        vars(self).update(bands=tuple(window.detail for window in windows))


def _resample_windows(band: Band, chunks: Sequence[int]) -> list[Window]:
    """The detail is the band's block. Enlarging makes more chunks, not larger ones."""
    step = min(max(max(chunks) * band.writes // band.reads, 1), max(chunks))
    windows = []
    for first in range(0, band.writes, step):
        outputs, start = min(step, band.writes - first), band.start + band.pitch * first
        low = min(max(-((band.high - start) // band.spacing), 0), band.reads - 1)
        high = min(max((start + band.pitch * (outputs - 1) - band.low) // band.spacing, low), band.reads - 1) + 1
        block = band._replace(reads=high - low, writes=outputs, start=start - band.spacing * low)
        windows.append(Window(range(low, high), outputs, _Part(*block) if band.changes else block))
    return windows


def _resample_chunk(x: np.ndarray, windows: list[Window], options: dict[str, Any]) -> np.ndarray:
    return dnnlx.Resample(_PartDesc(x, windows, options))(x)


def _on_chunk(function: Callable[..., Any], x: np.ndarray, windows: Any, options: Any, block_id: Any = None) -> Any:
    return function(x, [along[block_id[axis]] for axis, along in windows.items()], options)


def _map_windows(
    function: Callable[..., Any], x: da.Array, desc: Any, layout: Layout, windows: list[list[Window]], options: Any
) -> da.Array:
    for slot in desc.epilogue.slots:
        if slot.reach not in (Reach.SCALAR, Reach.CHANNEL):
            raise ValueError(f"post_ops must take scalars or one value per channel; apply {slot.name} with Dask")
    if 0 in desc.dst_shape:
        return da.empty(desc.dst_shape, dtype=desc.dst_dtype)
    chunks: list[Any] = [x.chunks[axis] if axis == layout.batch_axis else n for axis, n in enumerate(desc.dst_shape)]
    x = x.rechunk({axis: -1 for axis in range(x.ndim) if axis not in (layout.batch_axis, *layout.spatial_axes)})
    by_axis = dict(zip(layout.spatial_axes, windows, strict=True))
    for axis, along in by_axis.items():
        indices = (slice(c.start, c.stop) if isinstance(c, range) else c for c, _, _ in along)
        x = da.concatenate([x[(slice(None),) * axis + (index,)].rechunk({axis: -1}) for index in indices], axis)
        chunks[axis] = tuple(window.outputs for window in along)
    shared = dask.delayed(options | {"layout": layout.name}, traverse=False)  # sent once, not with every task
    meta = np.empty((0,) * x.ndim, desc.dst_dtype)
    return da.map_blocks(partial(_on_chunk, function, windows=by_axis), x, options=shared, chunks=chunks, meta=meta)
