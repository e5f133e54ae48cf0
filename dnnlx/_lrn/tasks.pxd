from libc.stdint cimport int64_t

from .._core.native cimport NativeKernel
from .rows cimport Geometry, Stage


cdef struct Recipe:
    Geometry geometry
    Stage stages[2]
    NativeKernel* copies[3]
    NativeKernel* streaming
    bint backward


cdef struct Job:
    Recipe* recipe
    char* tensors[3]
    bint overflowed


cdef void normalize(void* context, int64_t index, char* scratch) noexcept nogil
