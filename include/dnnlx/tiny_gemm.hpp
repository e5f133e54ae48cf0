// C_s[m][n] = epilogue(sum_k A_s[m][k] * B_s[k][n]), for a stack of matrices whose rows each span no more than a
// vector.
#pragma once

#include "program.hpp"

namespace dnnlx {

// Elements are widened to the type of the sums as they are loaded.
struct TinyGemmSpec {
    Type a_type, b_type;
    int m, n, k;
    int64_t a_row_stride, a_k_stride, b_k_stride, b_column_stride;  // in elements, and positive
    // Rows of C that share a vector; as many rows of A must fit one. If more than 1, C's rows must be adjacent and the
    // epilogue's operands SCALAR or FULL.
    int rows;
    int64_t a_stack_stride, b_stack_stride;  // in bytes
    int64_t dst_stack_stride;                // in elements
    EpilogueSpec epilogue;
};

struct TinyGemmArgs {
    const char *a, *b;
    int64_t stack;
    Output output;
};

Kernel make_kernel(Isa isa, const TinyGemmSpec& spec);

}  // namespace dnnlx
