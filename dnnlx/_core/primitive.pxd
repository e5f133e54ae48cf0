cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libcpp.string cimport string

from .arrays cimport Form, TensorDesc
from .values cimport Quant


cdef enum:
    MOST_OPERANDS = 108  # the driver's 4, a bias, 6 of Quant, and 3 for each of 32 post-ops


cdef union Scalar:
    float f32
    double f64
    int32_t s32


cdef struct Binding:
    # What Output needs for one call. The first DRIVER_OPERANDS pointers are the driver's to set.
    char* dst
    const void* operands[MOST_OPERANDS]
    Scalar scalars[MOST_OPERANDS]


cdef class Descriptor:
    cdef readonly dict arguments
    cdef readonly object epilogue
    cdef readonly tuple post_ops
    cdef readonly Quant quant
    cdef string values_key


cdef class Primitive:
    cdef readonly Descriptor desc
    cdef readonly int64_t scratch_bytes
    cdef public str algorithm
    cdef readonly str isa
    cdef readonly set kernels
    cdef readonly TensorDesc result, dst
    cdef tuple names, inputs, operands
    cdef bint needs_out, has_bias, recently_used
    cdef int64_t table_bytes, cached_bytes
    cdef bint repeatable, only_bias
    cdef Form forms[4]  # of the source, the weights, the bias and `out` in the call that `repeat` can repeat
    cdef object __weakref__

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1
    cdef int bind(self, Binding* binding, list keep, object bias, tuple post_ops, Quant quant) except -1
    cdef Py_ssize_t gather(self, tuple inputs, list arrays) except -1
    cpdef object execute(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out)
    cdef cnp.ndarray stand_in(self, cnp.ndarray target, object src)
    cdef bint reads_as_they_are(self, object src, object w) except -1
    cdef bint compute_again(self, object src, object w, Binding* binding) except -1
    cdef int prepare_repeat(self, object src, object w, object bias, object out) except -1
    cdef object repeat(self, object src, object w, object bias, tuple post_ops, object out)
    cdef object run(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out)
    cdef int check_built(self) except -1
    cdef object call(self, tuple inputs, object bias, object post_ops, object quant, object out)
