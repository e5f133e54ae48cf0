cimport cython
from libc.stdint cimport int64_t

from ..._core.moves cimport Source
from .cores cimport Core
from .reduction cimport Reduction, Shape


@cython.final
cdef class Adder:
    cdef Source x, dy
    cdef Core core
    cdef int64_t x_channel_bytes, dy_channel_bytes, x_at, dy_at, core_at, runs_at, end, table_bytes


@cython.final
cdef class Sweep:
    cdef readonly object plan
    cdef Adder adder, stand_in
    cdef Reduction reduction
    cdef Shape shape
    cdef int64_t extent[4]
    cdef int64_t box[4]
    cdef int64_t boxes[4]
    cdef int64_t box_count, round_boxes, rounds, sums_bytes, adder_at
    cdef double nanoseconds
    cdef bint depthwise, stores

    cdef Adder last_adder(self)
    cdef bint run(self, const char* x, const char* dy, char* dw, char* dbias) except -1
