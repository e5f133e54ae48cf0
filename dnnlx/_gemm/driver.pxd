cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .._core.dnnlx_jit cimport Kernel
from .._core.packing cimport Packer
from .loops cimport Axis, Call, Loops
from .staging cimport Stager


@cython.final
cdef class Driver:
    cdef Loops loops
    cdef vector[Axis] stack
    cdef int64_t runs, blocks, slices_bytes
    cdef Packer packer
    cdef Stager stager  # None if kernels read everything in place
    cdef bint packs_ahead, streams
    cdef Kernel full, last, full_streaming, last_streaming, slice_adder

    cdef int run(self, Call* call) except -1
    cdef int run_in_rounds(self, Call* call, double task_nanoseconds) except -1
    cdef void run_alone(self, Call* call, char* scratch) noexcept nogil
