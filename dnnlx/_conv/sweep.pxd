cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t
from libcpp.vector cimport vector

from .._core.primitive cimport Binding
from .._core.moves cimport Sink, Source


cdef struct Call:
    const char* src
    Binding* binding
    const int32_t* zero_points  # of the source, for each channel
    int32_t zero_byte  # what stands for zero among unsigned bytes
    uint8_t* refused  # for each box and group: set by a core's guard, and read by the sweep that redoes those
    bint redo


cdef enum Outcome:
    DONE = 0
    WOULD_SPREAD  # nothing is stored: the weights hold a value that this plan would spread,
    UNEVEN  # or do not suit its crossed products


@cython.final
cdef class Sweep:
    cdef readonly object plan
    cdef readonly int64_t scratch_bytes, table_bytes, regions
    cdef Source source, result  # the second only lists its runs
    cdef Sink sink
    cdef list cores
    cdef vector[void*] core_pointers
    cdef vector[int64_t] core_scratch, core_weights
    cdef int64_t extent[4]
    cdef int64_t box[4]
    cdef int64_t boxes[4]
    cdef int64_t guarded_box[4]
    cdef int64_t ic, oc, groups, panel, panels_in_group, per_task, parts, tasks, repeats_channels, pixel_period
    cdef int64_t tile_at, runs_at, packer_at  # in the scratch
    cdef int packing
    cdef double nanoseconds
    cdef bint compensated, guarded, has_gaps, streams, flushes, fetches_result, fetches_source

    cdef int run(self, Call* call, object w, object weight_zero_point) except -1
