from libc.stdint cimport int64_t


cdef struct Blocks:
    # Packed weights as `count` blocks of [steps][width] for each matrix, `pitch` bytes apart.
    char* data
    int64_t matrices, count, steps, width, pitch
    int64_t slice  # steps that share their terms, which follow a block's weights
    float* gains  # [matrix][steps in whole spans]


cdef bint balance(const Blocks* blocks) except -1
