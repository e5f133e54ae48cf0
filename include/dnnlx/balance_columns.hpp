// Prepares either operand of crossed products (balance.hpp) whose rows are steps of k, as in the weight gradient.
#pragma once

#include "balance.hpp"

namespace dnnlx {

// Both operands change sign at these steps, so that the terms a0 * a1 do not pile up where data are all positive.
constexpr bool flips_sign(int64_t k) { return k % CROSS_SPAN % 6 == 4; }

// dst[n / width][2 + k][n % width] = src[offsets[k]][n], each column scaled to a largest magnitude in [2, 4). A block's
// first two rows get the corrections and what the columns were divided by.
struct BalanceColumnsSpec {
    Type src_type;
    int n, width;          // a block is 16 or 32 columns
    int64_t block_stride;  // in bytes
};

// The bits of float32 magnitudes, NaN counting as largest. A row or column is as large as its largest element.
struct Magnitudes {
    uint32_t largest, least_row;
    uint32_t least_column;  // less one, so that zero comes last
};

struct BalanceColumnsArgs {
    const char* src;
    const int64_t* offsets;  // in bytes
    int64_t k;               // at least 1
    char* dst;
    float* totals;  // the sum of each column of src; there is room for whole blocks
    Magnitudes* magnitudes;
};

Kernel make_kernel(Isa isa, const BalanceColumnsSpec& spec);

}  // namespace dnnlx
