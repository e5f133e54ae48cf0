from libc.stdint cimport int64_t
from libcpp.string cimport string


cdef int key_int(string& key, int64_t value) except -1
cdef int key_option(string& key, object value) except -1
cdef int key_array(string& key, object array) except -1
