cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from .._core.arrays cimport TensorDesc
from .loops cimport Call
from .product cimport Operands, Product


@cython.final
cdef class Batch:
    cdef TensorDesc whole, term
    cdef str name
    cdef int side

    cdef object take(self, value, Call* call, list arrays)
    cdef list terms(self, values, list arrays)
    cdef cnp.ndarray base(self, value, const int64_t* offsets, int64_t batch, list arrays)


cdef class BatchProduct(Product):
    cdef Batch a_batch, b_batch
    cdef TensorDesc c_form
    cdef int64_t m
    cdef int c_type  # NumPy's number for the type of the descriptor's c, or -1
    cdef bint finishes, reads_c
    cdef object skip_rows, row_mask

    cdef object dispatch(self, a, b, bias, c, skip_rows, row_mask, offsets, bint finishes, post_ops, quant, out)
    cdef dict changes(self, c, skip_rows, row_mask, bint finishes, int64_t batch, out)
    cdef int take_terms(self, Operands operands, a, b, list arrays) except -1
    cdef int take_offsets(self, Operands operands, a, b, offsets, list arrays) except -1
