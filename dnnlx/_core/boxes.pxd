"""For drivers that cut tensors into boxes: how many there are, whether they stream, and what kernels prefetch."""

from libc.stdint cimport int64_t, uintptr_t

from .native cimport Run

cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)


cdef struct Range:
    int64_t first, count


cdef inline int64_t pieces(int64_t total, int64_t piece) noexcept nogil:
    return (total + piece - 1) // piece


cdef inline int64_t quotient(int64_t a, int64_t b) noexcept nogil:
    """A small job would notice its divisions, and most are trivial."""
    return 0 if a < b else a if b == 1 else a // b


cdef inline bint may_stream(const char* dst, const char* src, int64_t period) noexcept nogil:
    """Whether the result starts on a cache line, and does not lie in the way of the next loads.

    Pixels come back to the same sets of L1 every `period` bytes. If that leaves them one or two sets, loads
    miss; and on Zen 3 those that meet a streaming store in their set make a kernel up to seven times slower.
    """
    return <uintptr_t>dst % 64 == 0 and (period < 2048 or (<uintptr_t>dst - <uintptr_t>src - 1) % period >= 256)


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


cdef inline void fetch_runs(Run* run, int64_t lines) noexcept nogil:
    """For drivers whose kernels do not. `run` is a copy of the list's first, and moves on."""
    for _ in range(lines):
        if run.start >= run.end:
            run[0] = run.next[0]
        prefetch(run.start)
        run.start += 64
