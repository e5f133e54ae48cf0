from libc.stdint cimport int64_t

from .._core.native cimport NativeKernel
from .._core.primitive cimport Binding, Primitive
from .tables cimport Axis


cdef enum:
    MOST_STAGES = 4


cdef struct Stage:
    const NativeKernel* kernel
    bint changes[3]
    bint picks, flat
    int64_t src_strides[3]  # in bytes
    int64_t dst_strides[3]  # in elements
    int64_t buffer


cdef struct Call:
    void* primitive
    const char* src
    const Binding* binding


cdef class Resampler(Primitive):
    cdef Axis depth, height, width
    cdef Stage stages[MOST_STAGES]
    cdef int stage_count, deep  # the stage that changes the depth, or else 0
    cdef int64_t tiles, batch, sheets, channels, src_plane_bytes, dst_plane, buffer_bytes, groups, period, operand_run
    cdef int64_t dst_itemsize, runs_at
    cdef int64_t dst_byte_strides[3]
    cdef bint fetches_src, fetches_dst, streams
    cdef double nanoseconds
    cdef tuple repeated
    cdef dict long_axes
    cdef object src
