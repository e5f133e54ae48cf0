cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from ..._core.moves cimport Sink, Source
from ..._core.native cimport NativeKernel
from ..._core.primitive cimport Binding


cdef struct Staged:
    void* source
    int tensor, padding
    int64_t place  # in bytes


cdef struct Pass:
    const NativeKernel* kernel
    int64_t first_input, output, count


@cython.final
cdef class Separable:
    cdef list sources
    cdef Sink sink
    cdef Source stored  # only lists the runs of the result
    cdef vector[Staged] staged
    cdef vector[Pass] passes
    cdef vector[int64_t] inputs  # of all passes, in bytes
    cdef int64_t extent[4]
    cdef int64_t box[4]
    cdef int64_t boxes[4]
    cdef int64_t channels, group, tasks, itemsize, result, scratch_bytes, runs_at
    cdef int64_t stretch  # elements of a pass between two bursts of prefetches; 0 if there are none
    cdef bint searches
    cdef double nanoseconds

    cdef bint run(self, const char* x, const char* dy, Binding* binding) except -1
