cimport numpy as cnp
from libc.stdint cimport int64_t

from .._core.primitive cimport Descriptor


cdef class ProductDesc(Descriptor):
    cdef readonly object problem


cdef bint as_flag(epilogue) except -1
cdef cnp.ndarray pairs(value, str name, str meaning)
cdef cnp.ndarray checked_skip_rows(skip_rows, int64_t batch, int64_t m)
cdef cnp.ndarray checked_row_mask(row_mask, int64_t m)
