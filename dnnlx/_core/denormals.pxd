cdef bint would_flush(object a, object b) except -1
