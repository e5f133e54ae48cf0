cimport cython
from libcpp.string cimport string


@cython.final
cdef class PostOp:
    cdef readonly str name
    cdef readonly tuple values
    cdef readonly bint has_operand
    cdef readonly object read_as
    cdef string key


@cython.final
cdef class Quant:
    cdef readonly tuple values
    cdef tuple singles
    cdef string key


cdef tuple as_post_ops(object post_ops)
cdef int key_values(string& key, tuple post_ops, object quant) except -1
