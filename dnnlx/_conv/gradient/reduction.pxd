cimport cython
from libc.stdint cimport int64_t
from libcpp.string cimport string

from ..._core.dnnlx_jit cimport Kernel


cdef struct Shape:
    # See Sums and Part.
    int64_t size, ic, oc, taps, panel, merge, slices
    int64_t whole[3]  # groups, input channels and panels
    int64_t part[3]
    int64_t parts[3]
    int64_t part_count, part_bytes, group_bytes, totals_at
    bint swapped


cdef struct Block:
    # One part, along groups, input channels and panels.
    int64_t first[3]
    int64_t count[3]


cdef struct Results:
    char* dw
    char* dbias


cdef inline Block block_of(const Shape* s, int64_t part) noexcept nogil:
    """Numbers the parts in dw's order, so that threads seldom write to one cache line."""
    cdef Block block
    cdef int[3] order = [2 if s.swapped else 1, 1 if s.swapped else 2, 0]
    cdef int axis
    for axis in order:
        block.first[axis] = part % s.parts[axis] * s.part[axis]
        block.count[axis] = min(s.part[axis], s.whole[axis] - block.first[axis])
        part //= s.parts[axis]
    return block


@cython.final
cdef class Reduction:
    cdef Shape shape
    cdef Kernel add_by_tap, add_by_channel, store, store_bias
    cdef int64_t rows, row_chunks, chunks, scratch_bytes, tile_at
    cdef double nanoseconds
    cdef bint by_row
    cdef string one

    cdef int run(self, const char* sums, Results results) except -1
    cdef void reduce(self, const char* sums, Results to, int64_t part, int64_t chunk, char* scratch) noexcept nogil
