// Crossed products, and the kernel that prepares the rows of A for them.
//
// Winograd's inner product takes two steps of k in one multiplication:
//
//     a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1
//
// The last two terms belong to a row or a column alone. The additions use pipes that multiply-adds leave idle on some
// CPUs. Sums keep their accuracy only if a and b are of like size, so both are first scaled by powers of two.
//
// Products of int16 need no scales, only sums a + b that fit. Their k is fixed, and the kernel finds the rows' terms
// itself. Those of the columns, -sum(b0 * b1), follow each B of the batch as one more step.
#pragma once

#include <vector>

#include "brgemm.hpp"

namespace dnnlx {

// Of each whole span of k, five pairs are crossed and six steps are plain: ten additions to eleven multiplications.
constexpr int CROSS_SPAN = 16;
constexpr bool opens_pair(int64_t k) { return k % CROSS_SPAN % 3 == 0 && k % CROSS_SPAN < CROSS_SPAN - 1; }

// Follows a slice of a row of A, in the row's last cache line.
struct alignas(64) RowTerms {
    float correction;  // -sum(a0 * a1)
    float scale;       // twice what the slice was divided by; 0 if it is all zeros
};

// Bytes from A to a row's correction or scale. If its rows are adjacent instead of its k, they are two steps before it.
inline int64_t row_term(const BrgemmSpec& s, int64_t m, bool scale) {
    if (s.a_k_stride > s.a_row_stride) return m * s.a_row_stride + (scale - 2) * s.a_k_stride;
    return (m + 1) * s.a_row_stride - sizeof(RowTerms) + scale * offsetof(RowTerms, scale);
}

// The bits of the least and greatest float32 scale that keep every sum within range.
constexpr uint32_t LEAST_SCALE = (127 - 100) << 23, GREATEST_SCALE = (127 + 100) << 23;

// dst[k / slice][m][k % slice] = src[m][k] * gains[k], each slice scaled to a largest magnitude in [2, 4).
struct BalanceSpec {
    Type src_type;
    int64_t run;                                       // a row of src is runs of so many adjacent elements,
    std::vector<int64_t> runs;                         // which start at these bytes
    int64_t slice;                                     // at most 16 spans, and whole ones unless it is the whole row
    int64_t src_stride, dst_stride, dst_slice_stride;  // in bytes
};

struct BalanceArgs {
    const char* src;
    char* dst;
    int64_t m;
    const float* gains;
    int32_t* refused;  // set to 1 if a scale is out of range, as with Inf
};

Kernel make_kernel(Isa isa, const BalanceSpec& spec);

}  // namespace dnnlx
