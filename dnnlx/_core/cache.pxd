from libcpp.string cimport string

from .primitive cimport Primitive


cdef Primitive cached(string& key)
cdef Primitive remember(string& key, Primitive primitive)
