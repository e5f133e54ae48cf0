"""For drivers that cut tensors into boxes: how many there are, and the lists by which kernels prefetch one."""

from libc.stdint cimport int64_t

from .native cimport Run


cdef struct Range:
    int64_t first, count


cdef inline int64_t pieces(int64_t total, int64_t piece) noexcept nogil:
    return (total + piece - 1) // piece


cdef inline int64_t quotient(int64_t a, int64_t b) noexcept nogil:
    """A small job would notice its divisions, and most are trivial."""
    return 0 if a < b else a if b == 1 else a // b


cdef inline Run* open_runs(Run* runs) noexcept nogil:
    """A list has an empty run at each end."""
    runs[0] = Run(<char*>runs, <char*>runs, runs + 1)
    return runs


cdef inline Run* add_runs(
    Run* last, const char* origin, Range d, Range h, Range w, const int64_t* strides
) noexcept nogil:
    """Appends a box, and returns the list's new last. Strides are in bytes."""
    cdef int64_t sheet, row, length = w.count * strides[2]
    cdef const char* start
    if length == strides[1]:
        h.count, length = 1, h.count * length
    for sheet in range(d.first, d.first + d.count):
        for row in range(h.first, h.first + h.count):
            start = origin + sheet * strides[0] + row * strides[1] + w.first * strides[2]
            if last.end != start:
                last += 1
                last.start, last.next = start - <size_t>start % 64, last + 1
            last.end = start + length
    return last


cdef inline Run close_runs(Run* runs, Run* last) noexcept nogil:
    """Returns the first."""
    last[1] = Run(<char*>runs, <char*>runs, last + 1)
    return runs[0]
