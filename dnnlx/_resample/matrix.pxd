"""The entries of an axis's banded matrix: which cells a result reads, and with what weights."""

from libc.math cimport fabs, sqrt
from libc.stdint cimport int64_t

from .._core.boxes cimport Range


cdef enum Curve:
    NEAREST, LINEAR, CUBIC


cdef struct Band:  # as in bands.py
    int64_t reads, writes
    bint adjoint
    Curve curve
    bint antialias
    int64_t pitch, start, spacing, unit, low, high


cdef inline int64_t floor_divide(int64_t a, int64_t b) noexcept nogil:
    return a // b - (a % b < 0)


cdef inline Range solve(int64_t least, int64_t most, int64_t step, int64_t size) noexcept nogil:
    """The k from 0 to size - 1 with least <= k * step <= most."""
    if not step:
        return Range(0, size if least <= 0 <= most else 0)
    cdef int64_t first = min(max(-floor_divide(-least, step), 0), size)
    return Range(first, max(min(floor_divide(most, step) + 1, size) - first, 0))


cdef inline Range inputs_of(const Band* b, int64_t first, int64_t last) noexcept nogil:
    cdef int64_t inputs = b.writes if b.adjoint else b.reads
    return solve(b.pitch * first + b.start - b.high, b.pitch * last + b.start - b.low, b.spacing, inputs)


cdef inline Range reach(const Band* b, int64_t first, int64_t last) noexcept nogil:
    """The cells that the results from `first` to `last` read."""
    if not b.adjoint:
        return inputs_of(b, first, last)
    return solve(b.spacing * first - b.start + b.low, b.spacing * last - b.start + b.high, b.pitch, b.reads)


cdef inline double curve(const Band* b, double distance) noexcept nogil:
    cdef double x = fabs(distance) / b.unit, a = -0.5 if b.antialias else -0.75
    if b.curve == LINEAR:
        return max(1 - x, 0.0)
    if x <= 1:
        return (x - 1) * (((a + 2) * x - 1) * x - 1)
    return a * (x - 1) * (x - 2) * (x - 2) if x < 2 else 0


cdef inline double total_weight(const Band* b, int64_t o) noexcept nogil:
    """Within each unit the curve is a cubic at most, so its mean over evenly spaced taps is that at two points."""
    cdef int64_t piece, centre = b.pitch * o + b.start, inputs = b.writes if b.adjoint else b.reads
    cdef double middle, deviation, total = 0
    cdef Range taps
    for piece in range(-<int64_t>b.curve, <int64_t>b.curve):
        taps = solve(centre + piece * b.unit, centre + (piece + 1) * b.unit - 1, b.spacing, inputs)
        if taps.count:
            middle = centre - b.spacing * taps.first - b.spacing * (taps.count - 1) / 2.0
            deviation = b.spacing * sqrt((<double>taps.count * taps.count - 1) / 12)
            total += taps.count * (curve(b, middle - deviation) + curve(b, middle + deviation)) / 2
    return total


cdef inline double weight(const Band* b, int64_t o, int64_t i) noexcept nogil:
    """Taps beyond an edge are left out of an antialiased mean; otherwise they fall on the edge's cell.

    Forward, the caller divides by the total, which is the same for all of a result's taps.
    """
    if b.curve == NEAREST:
        return 1
    cdef int64_t distance = b.pitch * o + b.start - b.spacing * i
    cdef double value = curve(b, distance)
    if b.antialias:
        return value / total_weight(b, o) if b.adjoint else value
    if i == 0:
        value += curve(b, distance + b.spacing) + curve(b, distance + 2 * b.spacing)
    if i == (b.writes if b.adjoint else b.reads) - 1:
        value += curve(b, distance - b.spacing) + curve(b, distance - 2 * b.spacing)
    return value
