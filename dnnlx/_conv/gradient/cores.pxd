from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from ..._core.dnnlx_jit cimport Kernel
from ..._core.native cimport NativeKernel, Output, Run
from ..._core.moves cimport Box


cdef struct Work:
    # One box, and one group's share of a part.
    Box box
    const char* x  # the windows' origins, at the first channels
    const char* dy
    int64_t channel, ic, oc  # x's first channel, and the numbers of channels
    char* sums  # of the first panel, tap and input channel
    char* totals  # of dy, for the bias; null if another task sums them
    char* scratch
    Run* runs  # what is left to fetch of the next box
    bint fresh  # the scratch holds another task's leavings
    bint flushes  # the caller does not mind losing denormals


cdef class Core:
    cdef readonly int64_t scratch_bytes, table_bytes
    cdef int64_t size, panel, tap_size, panel_size, abreast
    cdef bint fetches  # its calls of brgemm fetch the next box
    cdef Kernel add_row

    cdef int64_t reserve(self, int64_t nbytes) noexcept
    cdef bint run(self, const Work* work) noexcept nogil
    cdef void add_totals(self, const Work* work) noexcept nogil


cdef struct Tap:
    # Along one axis.
    int64_t offset  # in bytes
    int64_t low, high  # the outputs for which it reads no padding


cdef class TapCore(Core):
    cdef vector[Tap] taps[3]
    cdef int64_t x_steps[4]
    cdef int64_t dy_steps[4]


cdef class DirectCore(TapCore):
    cdef NativeKernel products[2]  # for a whole panel and for a narrow one
    cdef NativeKernel column_sums[2]  # for a whole part and for a narrow one
    cdef int64_t part_oc, dy_panel, bands, table_at
    cdef bint folds, multiplies_padding
    cdef string one


cdef inline int64_t clip(const Tap* tap, const Box* box, int axis, int64_t* low) noexcept nogil:
    """How many of the box's outputs the tap serves, and from which on."""
    low[0] = max(tap.low - box.first[axis], 0)
    return max(min(tap.high - box.first[axis], box.count[axis]) - low[0], 0)


cdef inline int64_t dot(const int64_t* steps, int64_t n, int64_t z, int64_t y) noexcept nogil:
    return n * steps[0] + z * steps[1] + y * steps[2]


cdef inline Output adding_to(char* const* sums, int64_t offset) noexcept nogil:
    """For the epilogue of Sums.adding."""
    return Output(sums[0], <const void* const*>sums, offset, 0, 0)


cdef inline int64_t panels_of(Core core, const Work* work) noexcept nogil:
    return (work.oc + core.panel - 1) // core.panel


cdef inline bint is_narrow(Core core, const Work* work, int64_t panel) noexcept nogil:
    return (panel + 1) * core.panel > work.oc
