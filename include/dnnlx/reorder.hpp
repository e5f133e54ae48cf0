// dst[m][n] = epilogue(src[m][n]): copies, converts and transposes.
#pragma once

#include "program.hpp"

namespace dnnlx {

// Strides are in elements. Generated code serves a column stride of 1 to 4, or a row stride of 1.
struct ReorderSpec {
    Type src_type;
    int64_t row_stride, column_stride;
    EpilogueSpec epilogue;
};

struct ReorderArgs {
    const char* src;
    int64_t m, n;
    Output output;
};

Kernel make_kernel(Isa isa, const ReorderSpec& spec);

}  // namespace dnnlx
