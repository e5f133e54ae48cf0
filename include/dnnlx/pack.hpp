// Prepares operands for brgemm at the speed of a copy: packs them, or looks through them.
#pragma once

#include "kernel.hpp"

namespace dnnlx {

// dst_i[row / group][column][row % group] = src_i[row][column], with zeros up to `width` and to the end of a group.
// Elements keep their type, or widen from F16 or BF16 to F32 or from 8 bits to S16; from S8 to U8 adds 128, to the
// zeros too.
struct PackSpec {
    Type src_type, dst_type;
    int group;  // 1 or 2; also 4 for bytes
    int64_t n, width;
    int64_t src_stride, dst_stride;  // in bytes, between rows and between groups
};

struct PackArgs {
    const char* src;
    const int64_t* offsets;  // of each term, from src: every second one, as in a table of brgemm's pairs
    int64_t terms, rows;
    char* dst;
    int64_t dst_term_stride;
};

// Finds the least magnitude but zero among 16-bit floats.
struct LeastSpec {
    int64_t ahead;  // bytes by which prefetching leads
};

struct LeastArgs {
    const char* src;
    int64_t n;
    uint16_t* least;  // its bits; 0 if all are zero
};

Kernel make_kernel(Isa isa, const PackSpec& spec);
Kernel make_kernel(Isa isa, const LeastSpec& spec);

}  // namespace dnnlx
