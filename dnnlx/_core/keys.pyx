"""Cache keys: bytes from which a descriptor's arguments could be read back, so equal keys mean equal problems."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint64_t

from .arrays cimport Weights

cnp.import_array()

cdef enum:
    INT_BYTES = 10  # at most
    MOST_AXES = 64
    DEEPEST_OPTION = 8  # no legal one nests so far, and a list may hold itself
    USUAL_KEY_BYTES = 200


cdef inline char* write_int(char* to, uint64_t value) noexcept:
    while value >= 128:
        to[0], to, value = <char>(value | 128), to + 1, value >> 7
    to[0] = <char>value
    return to + 1


cdef int key_int(string& key, int64_t value) except -1:
    cdef char text[INT_BYTES]
    key.append(text, write_int(text, value) - text)
    return 0


cdef int key_option(string& key, object value) except -1:
    """Adds a keyword argument: None, a number, a string, a type or a sequence of those."""
    if key.capacity() < USUAL_KEY_BYTES:
        key.reserve(USUAL_KEY_BYTES)
    return key_plain(key, value) or key_nested(key, value, 0)


cdef inline bint key_plain(string& key, object value) except -1:
    """Adds None, a string or an integer, as most options are; false for anything else."""
    cdef int overflow = 0
    cdef int64_t whole
    cdef Py_ssize_t length
    cdef const char* text
    if value is None:
        key.push_back(c"N")
    elif type(value) is str:
        text = PyUnicode_AsUTF8AndSize(value, &length)
        key.push_back(c"s")
        key.append(text, length)
        key.push_back(<char>0xff)  # never part of UTF-8
    elif type(value) is int or isinstance(value, cnp.integer):
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if 0 <= whole < 32:  # below every tag
            key.push_back(<char>whole)
        else:
            key.push_back(c"o" if overflow else c"i")
            key_int(key, whole)
    else:
        return False
    return True


cdef int key_nested(string& key, object value, int depth) except -1:
    cdef double real
    if key_plain(key, value):
        return 0
    if value is True or value is False:
        key.push_back(c"T" if value is True else c"F")
    elif isinstance(value, float):
        real = value
        key.push_back(c"f")
        key.append(<char*>&real, sizeof(real))
    elif isinstance(value, (tuple, list)):
        key.push_back(c"(")
        for item in value if depth < DEEPEST_OPTION else ():
            key_nested(key, item, depth + 1)
        key.push_back(c")")
    elif isinstance(value, (type, cnp.dtype)):
        key.push_back(c"t")
        key_int(key, (<cnp.dtype>cnp.dtype(value)).type_num)
    else:
        key.push_back(c"?")
        plain = value.tolist() if hasattr(value, "tolist") else repr(value)
        key_nested(key, [type(value).__qualname__, plain], depth + 1)
    return 0


cdef int key_array(string& key, object array) except -1:
    """Adds what `as_operand` gave."""
    cdef char text[2 * (MOST_AXES + 1) * INT_BYTES]
    cdef char* end
    cdef int axis
    if array is None:
        key.push_back(c"N")
        return 0
    text[0] = c"W" if type(array) is Weights else c"A"
    if type(array) is Weights:
        array = (<Weights>array).array
    text[1] = cnp.PyArray_NDIM(<cnp.ndarray>array)
    end = write_int(text + 2, cnp.PyArray_TYPE(<cnp.ndarray>array))
    for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>array)):
        end = write_int(end, cnp.PyArray_DIM(<cnp.ndarray>array, axis))
        end = write_int(end, cnp.PyArray_STRIDE(<cnp.ndarray>array, axis))
    if key.capacity() < USUAL_KEY_BYTES:
        key.reserve(USUAL_KEY_BYTES)
    key.append(text, end - text)
    return 0
