// dst[m][p][n] = epilogue(sum_r sum_t a[m][r] * b[p][t] * src[r][t][n]), for banded matrices a and b held in tables.
#pragma once

#include "program.hpp"

namespace dnnlx {

// A table of taps has 1 + most of these for each output. The offset of the first counts the taps that follow.
struct Tap {
    int64_t offset;  // in bytes
    union {
        float f32;
        double f64;
    };
};

// A table of windows has one or more of these for each vector of outputs, each followed by its rounds. A round is a
// vector of weights, then a byte for each 32 bits of a vector: PICKED + the word of the window to take, or 0 for none.
struct Window {
    int64_t offset;  // in bytes
    int32_t rounds, last;
};
constexpr int PICKED = 128;

struct ResampleSpec {
    Type src_type;
    bool weighted;                 // if not, each output has one tap, which is copied
    int64_t row_taps, pixel_taps;  // the most that an output has; 0 for an axis that has a stride and no table
    int64_t src_row_stride, src_pixel_stride;  // in bytes
    int64_t dst_pixel_stride;                  // in elements
    int64_t n;                                 // 0 if each call tells
    int window;  // if not 0, a row is one run of n outputs, picked from windows of this many elements
    int lanes;   // of the vectors in a table of windows
    EpilogueDesc epilogue;
};

struct ResampleArgs {
    const char *src, *row_table, *pixel_table;
    int64_t rows, pixels, n;
    Output output;
};

Kernel make_kernel(Isa isa, const ResampleSpec& spec);

}  // namespace dnnlx
