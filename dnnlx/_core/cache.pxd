from cpython.object cimport PyObject
from libcpp.string cimport string

from .primitive cimport Primitive

ctypedef PyObject* Ref

cdef enum:
    MOST_OPTIONS = 13


cdef Primitive cached(string& key)
cdef Primitive remember(string& key, Primitive primitive)
# `options` are a call's other arguments, after a string that names the function; `count` of them.
cdef object repeat_recent(const Ref* options, int count, src, w, bias, post_ops, out)
cdef int note_recent(const Ref* options, int count, src, w, Primitive primitive) except -1
