// dst[m][n] = (first[m][n], second[m][n]): joins two matrices of bfloat16 into one of 32-bit words.
#pragma once

#include "kernel.hpp"

namespace dnnlx {

struct PairSpec {
    bool has_first, has_second;  // an absent matrix is never read, and counts as zeros
};

// Of the elements so far, each shifted left to drop its sign. Any lane may stand for any element.
struct PairExtremes {
    uint16_t least[32];  // less one, so that zero comes last
    uint16_t greatest[32];
};

struct PairArgs {
    const char *first, *second;
    char* dst;
    int64_t m, n;
    int64_t src_stride, dst_stride;  // between rows, in bytes
    PairExtremes* extremes;
};

Kernel make_kernel(Isa isa, const PairSpec& spec);

}  // namespace dnnlx
