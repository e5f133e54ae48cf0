// Runs a program on points that lie far apart, for every column of every block: one pass of a Fourier transform.
#pragma once

#include "program.hpp"

namespace dnnlx {

// In elements. A point's columns are adjacent.
struct Points {
    std::vector<int64_t> offsets;
    int64_t block_stride;
};

// The program's inputs are the points of src, then of factors, then of dst. Its outputs are those of dst.
struct ButterflySpec {
    Type type;  // F32 or F64
    Program program;
    Points src, factors, dst;
    int64_t blocks, columns;  // the columns fill whole vectors
    bool shared_factors;      // a factor is one number for all columns
};

struct ButterflyArgs {
    const char* src;
    const char* factors;
    char* dst;
};

Kernel make_kernel(Isa isa, const ButterflySpec& spec);

}  // namespace dnnlx
