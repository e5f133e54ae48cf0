"""Windows that overlap so much that visiting each one's cells is too slow. Here time does not depend on their size."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.layout import Layout
from .descriptor import Axis, PoolDesc

Array = NDArray[Any]

NANOSECONDS = 25  # for each cell and axis
OVERHEAD = 100_000  # nanoseconds
SLAB = 1 << 16  # cells that are reduced together, unless one plane has more


def slide(combine: np.ufunc, values: Array, axis: int, before: int, after: int, nothing: complex = 0) -> Array:
    """Combines each value with its neighbours along an axis, subtracting nothing, so that NaN and Inf stay local.

    With the axis cut into blocks of a window's length, each window is the end of one block and the start of the next.
    """
    values = np.moveaxis(values, axis, -1)
    *others, length = values.shape
    before, after = min(before, length), min(after, length)
    window = before + 1 + after
    blocks = np.full((*others, (length - 1) // window + 2, window), nothing, values.dtype)
    blocks.reshape(*others, -1)[..., before : before + length] = values
    ends = combine.accumulate(blocks[..., :-1, ::-1], -1)[..., ::-1]
    combine(ends[..., 1:], combine.accumulate(blocks[..., 1:, :-1], -1), out=ends[..., 1:])
    return np.moveaxis(ends.reshape(*others, -1)[..., :length], -1, axis)


def slabs(layout: Layout, *tensors: Array) -> Iterator[list[Array]]:
    """Matching views of some planes of each tensor, with the spatial axes last."""
    count = len(layout.spatial_axes)
    views = [np.moveaxis(tensor, layout.spatial_axes, range(-count, 0))[None] for tensor in tensors]
    *outer, inner = views[0].shape[:-count]
    step = max(SLAB // math.prod(views[0].shape[-count:]), 1)
    for index in np.ndindex(*outer):
        for first in range(0, inner, step):
            yield [view[index][first : first + step] for view in views]


def _starts(axis: Axis) -> Array:
    return np.arange(axis.outputs) * axis.stride - axis.before


def _windows(combine: np.ufunc, values: Array, axes: tuple[Axis, ...], nothing: complex = 0) -> Array:
    """Each window that starts in the padding is a prefix."""
    for number, axis in enumerate(axes, 1):
        starts = _starts(axis)
        ends = np.minimum(starts[starts < 0] + axis.window, axis.cells) - 1
        prefixes = combine.accumulate(values, number).take(ends, number)
        others = slide(combine, values, number, 0, axis.window - 1, nothing).take(starts[starts >= 0], number)
        values = np.concatenate([prefixes, others], number)
    return values


def _divisors(axes: tuple[Axis, ...], count_padding: bool) -> Array:
    divisors = np.ones(())
    for axis in axes:
        low, high = (-axis.before, axis.cells + axis.after) if count_padding else (0, axis.cells)
        counts = np.minimum(_starts(axis) + axis.window, high) - np.maximum(_starts(axis), low)
        divisors = np.multiply.outer(divisors, counts)
    return divisors


def _shares(dy: Array, axes: tuple[Axis, ...]) -> Array:
    """Each gradient is put at its window's first cell, or at the last for one that starts in the padding."""
    for number, axis in enumerate(axes, 1):
        starts, dy = _starts(axis), np.moveaxis(dy, number, 0)
        firsts, lasts = np.zeros((2, axis.cells, *dy.shape[1:]))
        firsts[starts[starts >= 0]] = dy[starts >= 0]
        np.add.at(lasts, np.minimum(starts[starts < 0] + axis.window, axis.cells) - 1, dy[starts < 0])
        dy = np.moveaxis(slide(np.add, firsts, 0, axis.window - 1, 0) + lasts[::-1].cumsum(0)[::-1], 0, number)
    return dy


def _routes(x: Array, dy: Array, axes: tuple[Axis, ...]) -> Array:
    """Complex numbers are ordered by their real parts first, so the imaginary parts carry the places and break ties."""
    keys = np.empty(x.shape, complex)
    keys.real, keys.imag = np.where(np.isnan(x), np.inf, x), np.isnan(x) * x.size - np.arange(x.size).reshape(x.shape)
    places = -_windows(np.maximum, keys, axes, complex(-np.inf, -np.inf)).imag.astype(np.int64) % x.size
    return np.bincount(places.ravel(), dy.ravel(), x.size).reshape(x.shape)


def nanoseconds(desc: PoolDesc) -> float:
    return OVERHEAD + NANOSECONDS * desc.x.size * len(desc.axes) * (2 if desc.dy else 1)


@np.errstate(all="ignore")
def pool(desc: PoolDesc, inputs: list[Array], zero_point: Any, result: Array) -> None:
    """Fills `result` with what the epilogue takes. Padding that an average counts holds `zero_point`."""
    axes, divisors = desc.axes, _divisors(desc.axes, desc.count_include_pad)
    padded = divisors - _divisors(axes, False)
    channels = desc.layout.split(result.shape)[1]
    fills = np.broadcast_to(zero_point, channels).reshape(desc.layout.shape(1, channels, (1,) * len(axes)))
    for x, *dy, fill, out in slabs(desc.layout, *inputs, np.broadcast_to(fills, result.shape), result):
        x = x.astype(float)
        if dy:
            out[...] = _shares(dy[0] / divisors, axes) if desc.average else _routes(x, dy[0].astype(float), axes)
        elif desc.average:
            out[...] = (_windows(np.add, x, axes) + padded * fill) / divisors
        else:
            out[...] = _windows(np.maximum, x, axes, -np.inf)
