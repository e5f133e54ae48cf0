"""Finds the operands on which the CPU's bfloat16 products, which take denormals for zero, would break IEEE 754."""

cimport numpy as cnp
from libc.stdint cimport int16_t, int64_t, uint16_t
from libcpp.vector cimport vector

import numpy as np

from .arrays cimport Weights, as_array, data_of
from .dnnlx_jit cimport parallel_for

from .dnnlx_jit import flushing
from .dtypes import BF16

cnp.import_array()

cdef int BFLOAT16 = BF16.num

cdef enum:
    RUN = 256  # a fixed count, which the compiler vectorises
    PIECE = 16384  # elements in a task
    NONE = 0x7fff  # as a least magnitude: all are zero
    # The last bit of a product is 2 ** (the sum of two biased exponents - 2 * (127 + 7)), and must reach 2 ** -126.
    LEAST_EXPONENTS = 142


cdef struct Scan:
    const uint16_t* data
    int64_t size
    int16_t* least


cdef inline int16_t rank(uint16_t bits) noexcept nogil:
    """Orders magnitudes, with zero last."""
    return (bits - 1) & 0x7fff


cdef inline int16_t lower_rank(const uint16_t* data) noexcept nogil:
    return min(rank(data[0]), rank(data[RUN]))


cdef void scan_piece(void* context, int64_t piece, char* scratch) noexcept nogil:
    cdef const Scan* scan = <Scan*>context
    cdef const uint16_t* data = scan.data + piece * PIECE
    cdef const uint16_t* end = data + min(<int64_t>PIECE, scan.size - piece * PIECE)
    cdef int16_t least = NONE
    cdef int i
    while end - data >= 4 * RUN:  # four at a time, so that few steps wait for the one before
        for i in range(RUN):
            least = min(least, min(lower_rank(data + i), lower_rank(data + i + 2 * RUN)))
        data += 4 * RUN
    for i in range(end - data):
        least = min(least, rank(data[i]))
    scan.least[piece] = least


cdef int least_exponent(object value) except -1:
    """The biased exponent of the smallest element that is not zero; 255 for another type, which has no promise here."""
    if type(value) is Weights:
        if "least_exponent" not in (<Weights>value).packed:
            (<Weights>value).packed["least_exponent"] = least_exponent((<Weights>value).array)
        return (<Weights>value).packed["least_exponent"]
    if isinstance(value, (list, tuple)):
        return min([least_exponent(term) for term in value], default=255)
    cdef cnp.ndarray flat = as_array(value, "an operand")
    if cnp.PyArray_TYPE(flat) != BFLOAT16:
        return 255
    if not cnp.PyArray_ISCARRAY_RO(flat):  # a dense array in another order still needs no copy
        flat = np.require(flat.ravel("K"), BF16, "A")
    cdef int64_t size = cnp.PyArray_SIZE(flat), pieces = (size + PIECE - 1) // PIECE
    cdef vector[int16_t] ranks = vector[int16_t](pieces)
    cdef Scan scan = Scan(<uint16_t*>data_of(flat), size, ranks.data())
    cdef int least = NONE - 1
    parallel_for(scan_piece, &scan, pieces, 0, size * 0.02)
    for found in ranks:
        least = min(least, found)
    return (least + 1) >> 7


cdef bint would_flush(object a, object b) except -1:
    """Whether an element of either, or a sum of their products, could be denormal, and the caller minds."""
    if flushing():
        return False
    cdef int first = least_exponent(a), second = least_exponent(b)
    return first == 0 or second == 0 or first + second < LEAST_EXPONENTS
