cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from ..._core.moves cimport Sink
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
    cdef vector[Staged] staged
    cdef vector[Pass] passes
    cdef vector[int64_t] inputs  # of all passes, in bytes
    cdef int64_t extent[4]
    cdef int64_t box[4]
    cdef int64_t boxes[4]
    cdef int64_t channels, group, tasks, itemsize, result, scratch_bytes
    cdef bint searches
    cdef double nanoseconds

    cdef bint run(self, const char* x, const char* dy, Binding* binding) except -1
