"""Resamples the middle axis of an array, one output at a time."""

cimport cython
from libc.math cimport fabs
from libc.stdint cimport int64_t

import numpy as np


cdef double keys(double x, double a) noexcept nogil:
    """Keys's cubic."""
    if x < 1:
        return (a + 2) * x * x * x - (a + 3) * x * x + 1
    return 0 if x == 1 or x >= 2 else a * (x * x * x - 5 * x * x + 8 * x - 4)


cdef dict taps(object o, object inputs, object outputs, str mode, bint align_corners, bint antialias):
    """The weight of each input in output o. The output lies at position / cell, in Python's exact integers."""
    if mode == "nearest":
        return {(2 * o + 1) * inputs // (2 * outputs): 1.0}
    across, among = (inputs, outputs) if not align_corners else (inputs - 1, outputs - 1) if outputs > 1 else (0, 1)
    cell = 2 * among
    position = 2 * o * across if align_corners and not antialias else (2 * o + 1) * across - among
    width = 2 * across if antialias and across > among else cell
    reach = width * (1 if mode == "linear" else 2)
    cells = range((position - reach) // cell, (position + reach) // cell + 1)
    weights = {}
    for i in cells:
        if antialias and not 0 <= i < inputs:
            continue
        x = fabs((position - i * cell) / width)
        weight = max(1 - x, 0.0) if mode == "linear" else keys(x, -0.5 if antialias else -0.75)
        if weight:
            clamped = min(max(i, 0), inputs - 1)
            weights[clamped] = weights.get(clamped, 0.0) + weight
    total = sum(weights.values()) if antialias else 1.0
    return {i: weight / total for i, weight in weights.items()}


@cython.wraparound(False)
def along(const double[:, :, ::1] x, int64_t size, str mode, bint align_corners, bint antialias, bint backward):
    """y[:, o] = sum_i weight(o, i) * x[:, i]; `backward`, y[:, i] = sum_o weight(o, i) * x[:, o]."""
    result = np.zeros((x.shape[0], size, x.shape[2]))
    cdef double[:, :, ::1] y = result
    cdef int64_t inputs = size if backward else x.shape[1], outputs = x.shape[1] if backward else size
    cdef int64_t o, i, read, written, before, after
    cdef double weight
    for o in range(outputs):
        for i, weight in taps(o, inputs, outputs, mode, align_corners, antialias).items():
            read, written = (o, i) if backward else (i, o)
            for before in range(x.shape[0]):
                for after in range(x.shape[2]):
                    y[before, written, after] += weight * x[before, read, after]
    return result
