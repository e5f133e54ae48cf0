cdef enum:
    # The last bit of a product is 2 ** (the sum of two biased exponents - 2 * (127 + 7)), and must reach 2 ** -126.
    LEAST_EXPONENTS = 142

cdef bint would_flush(object a, object b) except -1
