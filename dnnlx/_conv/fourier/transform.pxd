cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from ..._core.dnnlx_jit cimport Kernel
from ..._core.native cimport NativeKernel
from ..._core.packing cimport Packer

ctypedef fused real:
    float
    double


cdef struct Pass:
    const NativeKernel* kernel[2]  # forward and inverse
    const char* factors
    int64_t leaf_bytes  # of factors


@cython.final
cdef class Transform:
    cdef list owned
    cdef vector[Pass] passes
    cdef Kernel into_lanes, out_of_lanes, scan
    cdef int wide, outer  # the passes before the leaves, and before the transposition
    cdef int64_t size, lanes, leaf, leaves, length, nbytes, scratch_bytes, table_bytes

    cdef void forward(self, const char* signal, char* spectrum, char* scratch) noexcept nogil
    cdef void inverse_leaf(self, char* signal, int64_t leaf, char* scratch) noexcept nogil
    cdef void inverse_wide(self, char* signal) noexcept nogil
    cdef double largest(self, const char* signal, char* scratch) noexcept nogil


cdef struct Filter:
    # Its spectrum follows, at SPECTRUM_AT, and then its taps.
    double gain  # the largest of any frequency, within a factor of sqrt(2)
    bint coarse  # the taps are whole numbers, or small multiples of a power of two


cdef enum:
    SPECTRUM_AT = 64


@cython.final
cdef class Spectra(Packer):
    cdef Transform transform
    cdef vector[int64_t] places
    cdef int64_t filter_bytes
    cdef bint transposed
    cdef double smallest, largest, nanoseconds
