from libc.stdint cimport int64_t

from ..._core.native cimport NativeKernel, Output
from ..moves cimport Box


cdef struct Work:
    # One box, and one group's share of a part.
    Box box
    const char* x  # the windows' origins, at the first channels
    const char* dy
    const char* sources[2]  # where x and dy themselves hold the box's first pixel
    int64_t ic, oc
    char* sums  # of the first panel, tap and input channel
    bint bias  # is to be summed too
    char* scratch


cdef class Core:
    cdef readonly int64_t scratch_bytes, table_bytes
    cdef int64_t size, panel, tap_size, panel_size
    cdef NativeKernel products[2]  # for a whole panel and for a narrow one
    cdef NativeKernel column_sums[2]

    cdef bint run(self, const Work* work) noexcept nogil


cdef inline Output adding_to(const Work* work, int64_t offset) noexcept nogil:
    """For the epilogue of Sums.adding."""
    return Output(work.sums, <const void* const*>&work.sums, offset, 0, 0)


cdef inline int64_t panels_of(Core core, const Work* work) noexcept nogil:
    return (work.oc + core.panel - 1) // core.panel


cdef inline bint is_narrow(Core core, const Work* work, int64_t panel) noexcept nogil:
    return (panel + 1) * core.panel > work.oc
