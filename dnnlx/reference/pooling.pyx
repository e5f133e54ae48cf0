"""Pooling, one window at a time."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport isnan
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

import numpy as np

from .._core.layout import triple
from .._pool.descriptor import Axis, PoolDesc
from .._pool.drivers import Pool, PoolBackward
from .frame import Sums, answer, largest, oracle, planes


def windows_along(axis, count_include_pad):
    """For each window: its first cell, the cell after its last, and what it counts in an average."""
    starts = np.arange(axis.outputs, dtype=np.int64) * axis.stride - axis.before
    low, high = np.maximum(starts, 0), np.minimum(starts + axis.window, axis.cells)
    counted = np.minimum(starts + axis.window, axis.cells + axis.after) - starts if count_include_pad else high - low
    return np.stack([low, high, counted], axis=1)


cdef class Windows:
    cdef int64_t[:, ::1] depths, heights, widths
    cdef int64_t height, width
    cdef readonly tuple shape

    def __init__(self, desc):
        axes = triple(desc.axes, Axis())
        self.depths, self.heights, self.widths = [windows_along(axis, desc.count_include_pad) for axis in axes]
        self.height, self.width, self.shape = axes[1].cells, axes[2].cells, tuple([axis.outputs for axis in axes])

    cdef double cells(self, int64_t window, vector[int64_t]& found) except -1:
        """Lists a window's cells in order, by their positions in the plane. Returns its average's divisor."""
        cdef int64_t k = window % self.widths.shape[0], j = window // self.widths.shape[0] % self.heights.shape[0]
        cdef int64_t i = window // self.widths.shape[0] // self.heights.shape[0], d, h, w
        PyErr_CheckSignals()
        found.clear()
        for d in range(self.depths[i, 0], self.depths[i, 1]):
            for h in range(self.heights[j, 0], self.heights[j, 1]):
                for w in range(self.widths[k, 0], self.widths[k, 1]):
                    found.push_back((d * self.height + h) * self.width + w)
        return <double>self.depths[i, 2] * self.heights[j, 2] * self.widths[k, 2]


cdef int64_t first_maximum(const double* plane, vector[int64_t]& cells) noexcept:
    """NaN is above every number."""
    cdef int64_t best = cells[0], cell
    for cell in cells:
        if plane[cell] > plane[best] or (isnan(plane[cell]) and not isnan(plane[best])):
            best = cell
    return best


def flat(array):
    """One row for each plane."""
    return array.reshape(array.shape[0] * array.shape[1], np.prod(array.shape[2:]))


@oracle(Pool)
def pool_sums(call):
    desc = call.desc
    cdef Windows windows = Windows(desc)
    source = planes(call.inputs[0], desc.layout)
    result = np.empty(source.shape[:2] + windows.shape)
    cdef double[:, ::1] x = flat(source), y = flat(result)
    cdef double[::1] zero_points = np.resize(np.float64(call.quant.src_zero_point), x.shape[0])
    cdef vector[int64_t] cells
    cdef int64_t plane, window, cell
    cdef double divisor, total
    cdef bint average = desc.average
    for window in range(y.shape[1]):
        divisor = windows.cells(window, cells)
        for plane in range(y.shape[0]):
            if average:  # padding holds a real zero, which is stored as the zero point
                total = (divisor - cells.size()) * zero_points[plane]
                for cell in cells:
                    total += x[plane, cell]
                y[plane, window] = total / divisor
            else:
                y[plane, window] = x[plane, first_maximum(&x[plane, 0], cells)]
    return Sums(result, desc.layout, exact=not average, magnitude=largest(source) / np.sqrt(cells.size() or 1))


@oracle(PoolBackward)
def pool_backward_sums(call):
    desc = call.desc.backward()
    cdef Windows windows = Windows(desc)
    source, gradient = [planes(value, desc.layout) for value in call.inputs]
    result = np.zeros_like(source)
    cdef double[:, ::1] x = flat(source), dy = flat(gradient), dx = flat(result)
    cdef vector[int64_t] cells
    cdef int64_t plane, window, cell
    cdef double divisor = 1
    cdef bint average = desc.average
    for window in range(dy.shape[1]):
        divisor = windows.cells(window, cells)
        for plane in range(dy.shape[0]):
            if average:
                for cell in cells:
                    dx[plane, cell] += dy[plane, window] / divisor
            else:
                dx[plane, first_maximum(&x[plane, 0], cells)] += dy[plane, window]
    magnitude = largest(gradient) / (divisor if average else 1)
    shares = np.prod([axis.taps(backward=True) for axis in desc.axes]) * average  # each may round among the denormals
    error = shares * float(np.finfo(desc.epilogue.sums).smallest_subnormal)
    return Sums(result, desc.layout, desc.epilogue, magnitude=magnitude, error=error)


def pool(x, size, *, out=None, **options):
    """The reference for `dnnlx.pool`."""
    return answer(pool_sums, PoolDesc(x, size, out=out, dy=None, **options), x, out=out)


def pool_backward(x, dy, size, *, out=None, **options):
    """The reference for `dnnlx.pool_backward`."""
    return answer(pool_backward_sums, PoolDesc(x, size, out=out, dy=dy, **options), x, dy, out=out)
