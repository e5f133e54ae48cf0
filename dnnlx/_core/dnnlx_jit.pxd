cimport cython
from libc.stdint cimport int64_t

from .native cimport NativeBuffer, NativeKernel, Task


@cython.final
cdef class Kernel:
    cdef NativeKernel native  # drivers run kernel.native.call(&args), with or without the GIL
    cdef object __weakref__


@cython.final
cdef class Memory:
    cdef NativeBuffer buffer
    cdef char* data
    cdef bint borrowed


cdef Memory allocate(size_t size)
cdef Memory borrow(size_t size)
cdef int parallel_for(Task task, void* context, int64_t count, size_t scratch_bytes, double nanoseconds) except -1
