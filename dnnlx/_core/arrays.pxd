cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libcpp.vector cimport vector


@cython.final
cdef class TensorDesc:
    cdef readonly tuple shape, order
    cdef readonly cnp.dtype dtype, accepts
    cdef readonly int64_t size, nbytes
    cdef readonly int64_t lead_bytes  # of the nbytes spanned, those that negative strides put before the first element
    cdef readonly bint dense, repeats  # repeats: two elements may have one address
    cdef vector[cnp.npy_intp] extents, byte_strides

    cdef bint describes(self, cnp.ndarray array) noexcept
    cdef int spread_out(self, list byte_strides) except -1
    cdef bint same_strides(self, cnp.ndarray array) noexcept
    cdef bint fits(self, cnp.ndarray array) noexcept
    cdef int check(self, cnp.ndarray array, str name) except -1
    cpdef cnp.ndarray conform(self, object value, str name)
    cpdef cnp.ndarray empty(self)


@cython.final
cdef class Weights:
    cdef readonly cnp.ndarray array
    cdef readonly dict packed
    cdef object __weakref__


cpdef bint on_gpu(object value) except -1
cpdef cnp.ndarray as_array(object value, str name)
cdef cnp.ndarray as_writable(object out, str name)
cdef object as_operand(object value, str name)
cdef bint overlap(cnp.ndarray a, cnp.ndarray b) noexcept


cdef inline char* data_of(object array) noexcept:
    """The first element of an ndarray."""
    return <char*>cnp.PyArray_DATA(<cnp.ndarray>array)
