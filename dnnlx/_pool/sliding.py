"""Pooling in float64 by sliding windows, for those that overlap heavily."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import sliding
from .._core.sizes import ceil_div
from .._core.sliding import Array, Box, at, boxes, slabs, slide, store, within
from .descriptor import Axis, PoolDesc


def _starts(axis: Axis) -> Array:
    return np.arange(axis.outputs) * axis.stride - axis.before


def _windows(combine: np.ufunc, values: Array, axes: tuple[Axis, ...], nothing: complex = 0) -> Array:
    """Each window that starts in the padding is a prefix."""
    for number, axis in enumerate(axes, 1):
        starts = _starts(axis)
        ends = np.minimum(starts[starts < 0] + axis.window, axis.cells) - 1
        running = combine.accumulate(values.take(np.arange(ends.max(initial=0) + 1), number), number)
        others = slide(combine, values, number, 0, axis.window - 1, nothing).take(starts[starts >= 0], number)
        values = np.concatenate([running.take(ends, number), others], number)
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
    keys.real, keys.imag = x, np.arange(0, -x.size, -1).reshape(x.shape)
    nan = np.isnan(keys.real)
    keys.real[nan] = np.inf
    keys.imag[nan] += x.size
    places = -_windows(np.maximum, keys, axes, complex(-np.inf, -np.inf)).imag.astype(np.int64) % x.size
    return np.bincount(places.ravel(), dy.ravel(), x.size).reshape(x.shape)


def nanoseconds(desc: PoolDesc) -> float:
    return sliding.nanoseconds(desc.x.size, len(desc.axes) * (2 if desc.dy else 1))


def _part(axis: Axis, own: slice, backward: bool) -> tuple[slice, slice, Axis]:
    """The smaller problem that gives some of the results: its cells, its windows and its axis."""
    low, high = own.start, own.stop
    if backward:
        high = min((own.stop - 1 + axis.before) // axis.stride + 1, axis.outputs)
        low = min(max((own.start + axis.before - axis.window) // axis.stride + 1, 0), high)
    start, reach = low * axis.stride - axis.before, (high - 1) * axis.stride - axis.before + axis.window
    first, end = max(start, 0), min(reach, axis.cells)
    if backward:  # some cells may lie in no window
        first, end = min(first, own.start), max(end, own.stop)
    return (
        slice(first, end),
        slice(low, high),
        axis._replace(cells=end - first, outputs=high - low, before=first - start),
    )


def _boxes(axes: tuple[Axis, ...], backward: bool) -> Iterator[Box]:
    if backward:
        return boxes([axis.cells for axis in axes], [axis.window for axis in axes])
    spread = math.prod(axis.cells / axis.outputs for axis in axes)
    return boxes([axis.outputs for axis in axes], [ceil_div(axis.window, axis.stride) for axis in axes], spread)


@np.errstate(all="ignore")
def pool(desc: PoolDesc, inputs: list[Array], zero_point: Any, result: Array) -> None:
    """Fills `result` with what the epilogue takes. Padding that an average counts holds `zero_point`."""
    channels = desc.layout.split(result.shape)[1]
    fills = np.broadcast_to(zero_point, channels).reshape(desc.layout.shape(1, channels, (1,) * len(desc.axes)))
    for x, *dy, fill, out in slabs(desc.layout.spatial_axes, *inputs, np.broadcast_to(fills, result.shape), result):
        for box in _boxes(desc.axes, bool(dy)):
            parts = (_part(axis, own, bool(dy)) for axis, own in zip(desc.axes, box, strict=True))
            cells, windows, axes = zip(*parts, strict=True)
            divisors = _divisors(axes, desc.count_include_pad) if desc.average else 1
            if dy:
                amounts = dy[0][at(windows)].astype(float) / divisors
                dx = _shares(amounts, axes) if desc.average else _routes(x[at(cells)], amounts, axes)
                values = dx[within(box, cells)]
            elif desc.average:
                padding = (divisors - _divisors(axes, False)) * fill[at(windows)]
                values = (_windows(np.add, x[at(cells)].astype(float), axes) + padding) / divisors
            else:
                values = _windows(np.maximum, x[at(cells)].astype(float), axes, -np.inf)
            store(out[at(box)], values)
