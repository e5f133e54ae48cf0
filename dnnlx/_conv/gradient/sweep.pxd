cimport cython
from libc.stdint cimport int64_t, uint8_t
from libcpp.string cimport string

from ..._core.dnnlx_jit cimport Kernel
from ..moves cimport Source
from .cores cimport Core


cdef struct Call:
    const char* x
    const char* dy
    char* dw
    char* dbias
    char* sums
    uint8_t* refused  # for each box and group's part: set by Winograd's guard, and read by the sweep that redoes those
    bint redo
    bint finite  # cleared if a plan that spreads gave a sum that is not


cdef struct Shape:
    # See Sums.
    int64_t size, groups, ic, oc, taps, panel, panels, panel_size, merge, nbytes, slices


@cython.final
cdef class Sweep:
    cdef readonly object plan
    cdef readonly int64_t scratch_bytes, table_bytes, regions
    cdef Source x, dy
    cdef Core core
    cdef Shape shape
    cdef int64_t extent[4]
    cdef int64_t box[4]
    cdef int64_t boxes[4]
    cdef int64_t part[3]
    cdef int64_t parts[3]
    cdef int64_t box_count, part_count, x_channel_bytes, dy_channel_bytes, dy_at, core_at
    cdef double nanoseconds
    cdef bint depthwise

    cdef int run(self, Call* call) except -1


@cython.final
cdef class Reduction:
    cdef Shape shape
    cdef Kernel add_by_tap, add_by_channel, measure, store, store_bias
    cdef int64_t rows, chunks, scratch_bytes, tile_at
    cdef double nanoseconds
    cdef string one

    cdef int run(self, Call* call) except -1
