// C[m][n] = epilogue(sum_i sum_t A_i[m * stride + t * dilation - padding][n] * B_i[t][n]).
#pragma once

#include "program.hpp"

namespace dnnlx {

// Strides are in bytes. Integer elements, less their zero points, must fit 16 bits.
struct BrdgmmSpec {
    Type a_type, b_type;
    int64_t m, n;  // m may be 0, if there is no padding: each call then tells
    int taps;
    int64_t stride, dilation, padding;
    int64_t a_rows;  // if not 0, rows of A outside [0, a_rows) are absent and never read
    int64_t a_row_stride, b_tap_stride;
    int64_t b_period;  // if not 0, B's columns repeat after this many: 1, or a multiple of the vector length
    int group;         // a power of two; column n sums its group's columns j, each times B_i[t * group + j][n]
    bool zero_points;  // BrdgmmArgs::zero_points[n] is subtracted from A
    int64_t partial_stride;
    int64_t a_ahead, dst_ahead;  // if not 0, the last A or the result is fetched this many bytes further on
    EpilogueDesc epilogue;
};

struct BrdgmmArgs {
    const char *a, *b;
    const int64_t* offsets;  // pairs, added to a and b
    int64_t batch, m;
    const void* resume;  // as in BrgemmArgs
    void* suspend;
    const int32_t* zero_points;
    Output output;
};

Kernel make_kernel(Isa isa, const BrdgmmSpec& spec);

}  // namespace dnnlx
