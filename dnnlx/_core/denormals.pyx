"""Finds the operands on which the CPU's bfloat16 products, which take denormals for zero, would break IEEE 754."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint16_t

import numpy as np

from .arrays cimport Weights, as_array, data_of
from .dnnlx_jit cimport Kernel, parallel_for
from .native cimport LeastArgs

from . import kernels
from .dnnlx_jit import flushing
from .dtypes import BF16

cnp.import_array()

cdef cnp.dtype BFLOAT16 = BF16
cdef Kernel find_least = kernels.make(kernels.LeastSpec(ahead=2048))

cdef enum:
    PIECE = 32768  # the fewest elements in a task
    MOST_PIECES = 256
    NONE = 255  # as a least exponent: all are zero, or of another type, which has no promise here


cdef struct Scan:
    # Each task takes the same part of both operands, as the thread that runs it will in the product.
    const char* data[2]
    int64_t size[2]
    int64_t pieces
    int exponents[MOST_PIECES][2]


cdef inline int least_in(const char* data, int64_t size) noexcept nogil:
    """The biased exponent of the smallest element that is not zero."""
    cdef uint16_t least = 0
    cdef LeastArgs args = LeastArgs(data, size, &least)
    if size > 0:
        find_least.native.call(&args)
    return least >> 7 if least else NONE


cdef void scan_piece(void* context, int64_t piece, char* _scratch) noexcept nogil:
    cdef Scan* scan = <Scan*>context
    cdef int64_t length
    cdef int side
    for side in range(2):
        length = (scan.size[side] // scan.pieces | 63) + 1
        scan.exponents[piece][side] = least_in(
            scan.data[side] + 2 * piece * length, min(length, scan.size[side] - piece * length)
        )


cdef bint is_dense(cnp.ndarray array) noexcept:
    """Whether its elements follow the first without a gap, in any order of the axes."""
    cdef int64_t run = 2
    cdef int axis, _found
    for _found in range(array.ndim):
        for axis in range(array.ndim):
            if array.strides[axis] == run:
                run *= array.shape[axis]
    return run == 2 * cnp.PyArray_SIZE(array)


cdef cnp.ndarray elements(object value):
    """A dense array of its bfloat16 elements; None if it has another type."""
    cdef cnp.ndarray array = as_array(value, "an operand")
    if cnp.PyArray_TYPE(array) != BFLOAT16.type_num:
        return None
    if cnp.PyArray_ISCARRAY_RO(array) or cnp.PyArray_ISBEHAVED_RO(array) and is_dense(array):
        return array
    return np.array(array, BF16, order="K")


cdef int least_exponent(object value) except -1:
    cdef cnp.ndarray array
    cdef int least = NONE
    if type(value) is Weights:
        if (known := (<Weights>value).packed.get("least_exponent")) is None:
            known = (<Weights>value).packed["least_exponent"] = least_exponent((<Weights>value).array)
        return known
    if isinstance(value, (list, tuple)):
        for term in value:
            least = min(least, least_exponent(term))
    elif (array := elements(value)) is not None:
        least = least_in(data_of(array), cnp.PyArray_SIZE(array))
    return least


cdef bint would_flush(object a, object b) except -1:
    """Whether an element of either, or a sum of their products, could be denormal, and the caller minds."""
    if flushing():
        return False
    cdef Scan scan
    cdef int least[2]
    cdef int64_t piece
    cdef int side
    cdef tuple arrays = (
        elements(a) if type(a) is cnp.ndarray else None, elements(b) if type(b) is cnp.ndarray else None
    )
    for side in range(2):
        array = arrays[side]
        scan.data[side] = <char*>NULL if array is None else data_of(array)
        scan.size[side] = 0 if array is None else cnp.PyArray_SIZE(<cnp.ndarray>array)
        least[side] = least_exponent(b if side else a) if array is None else NONE
    scan.pieces = min((scan.size[0] + scan.size[1]) // (2 * PIECE) * 2, <int64_t>MOST_PIECES)
    if scan.pieces == 0:
        scan.pieces = 1
        scan_piece(&scan, 0, NULL)
    else:
        parallel_for(scan_piece, &scan, scan.pieces, 0, (scan.size[0] + scan.size[1]) * 0.015)
    for piece in range(scan.pieces):
        for side in range(2):
            least[side] = min(least[side], scan.exponents[piece][side])
    return least[0] == 0 or least[1] == 0 or least[0] + least[1] < LEAST_EXPONENTS
