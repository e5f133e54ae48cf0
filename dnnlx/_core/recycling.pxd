cimport numpy as cnp


cdef enum:
    SMALLEST_RECYCLED = 1 << 20


cdef cnp.ndarray large_block(cnp.npy_intp size)


cdef inline cnp.ndarray new_bytes(cnp.npy_intp size):
    """At least `size`."""
    if size < SMALLEST_RECYCLED:
        return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
    return large_block(size)
