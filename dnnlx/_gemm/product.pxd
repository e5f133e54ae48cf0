cimport cython
from libc.stdint cimport int32_t

from .._core.arrays cimport TensorDesc, Weights
from .._core.primitive cimport Primitive
from .._core.values cimport Quant
from .driver cimport Driver
from .loops cimport Call


@cython.final
cdef class Operands:
    cdef Call call
    cdef int32_t scalars[2]  # zero points
    cdef const void* c
    cdef object a, b  # each an array, a list of terms or `Weights`
    cdef object packed


cdef class Product(Primitive):
    cdef Driver driver
    cdef TensorDesc a_form, b_form
    cdef bint weights  # whether b is `Weights`
    cdef bint integer, flushes, keeps_denormals
    cdef Product careful  # keeps the denormals that this one would flush
    cdef int operand_count
    cdef Call usual  # the batch of a call whose operands are the descriptor's
    cdef dict variants

    cdef Product add_variant(self, key, bint weights, dict changes)
    cdef bint loses_denormals(self, tuple inputs) except -1
    cdef int take_weights(self, Operands operands, Weights b) except -1
    cdef int resolve(self, Operands operands, Quant quant) except -1
    cdef object locate(self, Call* call, object a, object b, object a_zero_point, object b_zero_point)
    cdef const int32_t* zero_point(self, value, int32_t* scalar, str name) except? NULL


cdef Product built(cls, desc, bint weights, bint keeps_denormals=*)
