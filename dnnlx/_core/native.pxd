# The C++ declarations under include/dnnlx, where their meanings are documented.

from libc.stdint cimport int32_t, int64_t, uint32_t
from libcpp cimport bool as flag
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "dnnlx/kernel.hpp" namespace "dnnlx" nogil:
    enum:
        PAGE

    enum Type:
        pass

    enum Isa:
        pass

    cppclass NativeKernel "dnnlx::Kernel":
        void (*function)(const void* args, const void* context) noexcept nogil
        const void* context
        size_t code_bytes
        void call(const void* args)


cdef extern from "dnnlx/lookahead.hpp" namespace "dnnlx" nogil:
    enum:
        RUN_STEPS

    struct Run:
        const char* start
        const char* end
        Run* next


cdef extern from "dnnlx/program.hpp" namespace "dnnlx" nogil:
    enum:
        LONGEST_EPILOGUE, MOST_OPEN_LINES

    enum Op:
        pass

    enum Spread:
        pass

    struct Instruction:
        Op op
        flag integer
        int to, a, b, c, d
        double value

    struct Program:
        string code
        int slots

    struct Operand:
        Type type
        Spread spread

    struct EpilogueSpec:
        Program program
        vector[Operand] operands
        Type sum_type, dst_type
        int64_t row_stride, block, block_stride
        flag stream

    struct Output:
        void* dst
        const void* const* operands
        int64_t offset, row, column


cdef inline Output plain_output(void* dst, int64_t offset) noexcept nogil:
    """For an epilogue with no operands."""
    return Output(dst, NULL, offset, 0, 0)


cdef extern from "dnnlx/brgemm.hpp" namespace "dnnlx" nogil:
    enum Dot:
        pass

    struct RowRange:
        int64_t first, end

    struct BrgemmSpec:
        Dot dot
        int64_t m, n, k
        int tile_rows, tile_columns
        int64_t a_row_stride, a_band, a_band_stride, a_k_stride, b_k_stride, b_tile_stride
        Type a_type, b_type
        flag b_padded, offsets
        int64_t a_batch_stride, b_batch_stride, partial_stride
        int prefetch_bytes, run_lines
        flag prefetch_dst, crossed, woven, lags
        int batch_unroll, fold, last_bytes
        vector[RowRange] present
        int64_t a_stack_stride, b_stack_stride, dst_stack_stride
        EpilogueSpec epilogue

    struct BrgemmArgs:
        const char* a
        const char* b
        const int64_t* offsets
        int64_t batch, m, k
        const void* resume
        void* suspend
        const char* prefetch
        int64_t stack
        Output output
        const char* column_terms
        Run* runs


cdef extern from "dnnlx/balance.hpp" namespace "dnnlx" nogil:
    enum:
        CROSS_SPAN

    flag opens_pair(int64_t k)

    struct BalanceSpec:
        Type src_type
        vector[int64_t] runs
        int64_t run, slice, src_stride, dst_stride, dst_slice_stride

    struct BalanceArgs:
        const char* src
        char* dst
        int64_t m
        const float* gains
        int32_t* refused


cdef extern from "dnnlx/balance_columns.hpp" namespace "dnnlx" nogil:
    struct BalanceColumnsSpec:
        Type src_type
        int n, width
        int64_t block_stride

    struct Magnitudes:
        uint32_t largest, least_row, least_column

    struct BalanceColumnsArgs:
        const char* src
        const int64_t* offsets
        int64_t k
        char* dst
        float* totals
        Magnitudes* magnitudes


cdef extern from "dnnlx/brdgmm.hpp" namespace "dnnlx" nogil:
    struct BrdgmmLines:
        int outputs, taps
        int64_t stride, dilation, present, a_step, b_step, dst_step

    struct BrdgmmSpec:
        Type a_type, b_type
        int64_t m, n
        int taps
        int64_t stride, dilation, padding, a_rows, a_columns, a_row_stride, b_tap_stride, b_period
        int group
        flag zero_points, byte_taps, word_groups, woven, fetches_in_terms
        BrdgmmLines lines
        int column_step, phases, absent_taps, strips, run_bytes
        int64_t short_terms, odd_terms, partial_stride, a_ahead, dst_ahead
        EpilogueSpec epilogue

    struct BrdgmmArgs:
        const char* a
        const char* b
        const int64_t* offsets
        int64_t batch, m
        const void* resume
        void* suspend
        const int32_t* zero_points
        const int64_t* shifts
        int64_t first_column, first_line
        Output output
        Run* runs


cdef extern from "dnnlx/correlate.hpp" namespace "dnnlx" nogil:
    struct CorrelateTap:
        int64_t offset, low, high

    struct CorrelateSpec:
        Type a_type, b_type, sum_type
        int64_t pixels
        int bands
        vector[CorrelateTap] taps
        int64_t a_row_stride, a_band_stride, a_pixel_stride, b_row_stride, b_pixel_stride
        int64_t sum_band_stride, sum_tap_stride
        flag ragged
        int group, b_repeat, a_prefetch, a_prefetch_bands, b_prefetch, lines, run_bytes

    struct CorrelateArgs:
        const char* a
        const char* b
        int64_t rows, n, member
        char* sums
        char* totals
        const char* a_ahead
        const char* b_ahead
        Run* runs


cdef extern from "dnnlx/pair.hpp" namespace "dnnlx" nogil:
    struct PairSpec:
        flag has_first, has_second

    struct PairExtremes:
        unsigned short least[32]
        unsigned short greatest[32]

    struct PairArgs:
        const char* first
        const char* second
        char* dst
        int64_t m, n, src_stride, dst_stride
        PairExtremes* extremes


cdef extern from "dnnlx/row_dots.hpp" namespace "dnnlx" nogil:
    struct RowDotsSpec:
        Type a_type, b_type
        int n
        int64_t a_stride, b_stride, c_stride


cdef extern from "dnnlx/reorder.hpp" namespace "dnnlx" nogil:
    struct ReorderSpec:
        Type src_type
        int64_t row_stride, column_stride
        EpilogueSpec epilogue

    struct ReorderArgs:
        const char* src
        int64_t m, n
        Output output


cdef extern from "dnnlx/resample.hpp" namespace "dnnlx" nogil:
    struct ResampleSpec:
        Type src_type
        flag weighted
        int64_t row_taps, pixel_taps, src_row_stride, src_pixel_stride, dst_pixel_stride, n
        int rows, lanes, window, parts, carried, pace
        flag paced_by_taps
        EpilogueSpec epilogue


cdef extern from "dnnlx/pack.hpp" namespace "dnnlx" nogil:
    struct PackSpec:
        Type src_type, dst_type
        int group
        int64_t n, width, src_stride, dst_stride

    struct PackArgs:
        const char* src
        const int64_t* offsets
        int64_t terms, rows
        char* dst
        int64_t dst_term_stride

    struct LeastSpec:
        int64_t ahead

    struct LeastArgs:
        const char* src
        int64_t n
        unsigned short* least


cdef extern from "dnnlx/tiny_gemm.hpp" namespace "dnnlx" nogil:
    struct TinyGemmSpec:
        Type a_type, b_type
        int m, n, k, rows
        int64_t a_row_stride, a_k_stride, b_k_stride, b_column_stride
        int64_t a_stack_stride, b_stack_stride, dst_stack_stride
        EpilogueSpec epilogue

    struct TinyGemmArgs:
        const char* a
        const char* b
        int64_t stack
        Output output


cdef extern from "dnnlx/transform.hpp" namespace "dnnlx" nogil:
    struct TransformAxis:
        int inputs, outputs
        Program program

    struct TransformSpec:
        Type src_type
        vector[TransformAxis] axes
        int64_t src_point_stride, dst_point_stride, src_ahead, dst_ahead
        int tail
        flag measure, halves
        EpilogueSpec epilogue

    struct TransformArgs:
        const char* src
        const int64_t* src_offsets
        const int64_t* dst_offsets
        int64_t n
        uint32_t* magnitude
        Output output


cdef extern from "dnnlx/butterfly.hpp" namespace "dnnlx" nogil:
    struct Points:
        vector[int64_t] offsets
        int64_t block_stride

    struct ButterflySpec:
        Type type
        Program program
        Points src, factors, dst
        int64_t blocks, columns
        flag shared_factors

    struct ButterflyArgs:
        const char* src
        const char* factors
        char* dst


cdef extern from "dnnlx/lrn.hpp" namespace "dnnlx" nogil:
    enum:
        LRN_ARRAYS

    enum Taps:
        pass

    struct LrnSpec:
        Type real, src_type
        flag squares
        Taps taps
        int64_t length, inner, before, after, cycle
        vector[Type] arrays
        int inputs, vectors
        Program program, interleaved
        double beta
        flag stream
        vector[int64_t] ahead, row_bytes

    struct LrnArgs:
        const char* src
        int64_t n, count, first, stride, ring, own
        const char* positions
        int64_t slack
        char* arrays[4]
        const char** cursors


cdef extern from "dnnlx/pool.hpp" namespace "dnnlx" nogil:
    enum Pooling:
        pass

    struct PoolRow:
        int64_t cells, padded_cells, window, stride, start, windows, first, end
        flag count_padding

    struct PoolSpec:
        Pooling kind
        PoolRow row
        Type type, packed, dy_type
        int64_t channels, pitch, dy_slice_stride, dst_slice_stride, state_stride, sum_block
        int pixels, vectors
        vector[int64_t] strides, table_strides
        flag by_columns, rows_wait, fetches, fills
        EpilogueSpec epilogue

    struct PoolPlanesSpec:
        Pooling kind
        Type type, dy_type
        int64_t n, cells, ahead, sum_block
        EpilogueSpec epilogue


cdef extern from "dnnlx/threads.hpp" namespace "dnnlx" nogil:
    ctypedef void (*Task)(void* context, int64_t index, char* scratch) noexcept nogil

    cppclass NativeBuffer "dnnlx::Buffer":
        flag reserve(size_t bytes)
        void clear()
        void swap(NativeBuffer& other)
        char* data()
        size_t size()
