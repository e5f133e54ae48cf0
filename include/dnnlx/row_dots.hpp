// C[m][n] += sum_i sum_k A_i[m][k] * B_i[n][k] in float32, with the vectors along k: weight gradients of planes.
#pragma once

#include "brgemm.hpp"

namespace dnnlx {

// Strides are in bytes. It takes BrgemmArgs with `offsets`. C has room for a multiple of four columns.
struct RowDotsSpec {
    Type a_type, b_type;
    int n;
    int64_t a_stride, b_stride;
    int64_t c_stride;  // if 0, A is one row of ones, and C is set and not added to
};

Kernel make_kernel(Isa isa, const RowDotsSpec& spec);

}  // namespace dnnlx
