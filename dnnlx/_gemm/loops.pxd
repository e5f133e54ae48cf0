# The loop nest as a plan fixes it, one call of it, and one task's part of that.

from libc.stdint cimport int32_t, int64_t, uint8_t


cdef struct Side:
    # A or B, as lines (rows or columns) that run along k. Stored blocks of `extent` lines are each cut into `steps`
    # tasks of `step` lines, `count` in all. Strides are in bytes.
    int64_t extent, step, steps, count
    int64_t line_stride, k_stride, block_stride, batch_stride
    int64_t staged_bytes  # of one term in a task's scratch; 0 if kernels read it where it is


cdef struct Axis:
    int64_t extent
    int64_t a, b  # strides in bytes
    int64_t dst  # in elements


cdef struct Loops:
    Side a, b
    int64_t m, k, group, width, row_stride
    int64_t depth, pieces  # k is cut into `pieces` of `depth` elements
    int64_t terms  # in one kernel call
    int64_t slices  # of the sum, which different tasks take
    int64_t run  # matrices of the stack in one task
    bint stacked  # and in one kernel call
    bint tiny, rows_inside, swapped, diagonal, packs_a, compensates, sums_columns
    int64_t a_row_bytes, panel_bytes, partial_row_bytes
    int64_t partial_bytes  # the sums of B's columns, if tasks add them up, and then those of the block
    int64_t staged_b_at, partial_at, packer_at, scratch_bytes  # staged A comes first
    double term_nanoseconds


cdef struct Call:
    # Each pair is a's and b's, as the user names them.
    const char* base[2]
    int64_t batch_stride[2]
    int64_t offset_unit[2]  # bytes
    const int32_t* zero_point[2]
    const int64_t* offsets  # if not null, pairs that replace the batch strides
    int64_t batch
    const int64_t* skip_rows
    const uint8_t* row_mask
    const int32_t* column_sums  # of packed matrices
    char* dst
    const void** operands
    int operand_count
    char* slices  # their partial sums
    void* driver


cdef struct Lines:
    int64_t first, count  # in the result
    int64_t offset  # of the first in its operand, in bytes
    int64_t stored_block, within


cdef struct Block:
    # The part of the result that a task computes.
    Lines rows, columns
    const char* a
    const char* b
    int64_t dst, matrices
    const void** operands
    char* scratch
    char* partial
