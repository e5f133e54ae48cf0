cimport cython
from libc.stdint cimport int32_t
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


cdef int check_byte_zero_points(const int32_t* values, Py_ssize_t count, str name) except -1
cdef tuple as_post_ops(object post_ops)
cdef int key_values(string& key, tuple post_ops, object quant) except -1
