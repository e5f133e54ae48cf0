// dst[m][p][n] = epilogue(sum_r sum_t a[m][r] * b[p][t] * src[r][t][n]), for banded matrices a and b held in tables.
#pragma once

#include "lookahead.hpp"
#include "program.hpp"

namespace dnnlx {

// With sums of S16, 8-bit images are computed in fixed point, with no epilogue: values have this many bits after the
// point, weights 15, and each product is rounded half up.
constexpr int FRACTION_BITS = 6;

// A table of taps has 1 + most of these for each output. The offset of the first counts the taps that follow.
struct Tap {
    int64_t offset;  // in bytes
    union {
        float f32;
        double f64;
        int16_t fixed[2];  // the same twice
    };
};

// A table of windows has one or more of these for each vector of lanes, each followed by its rounds. A round is a
// vector of weights, then a byte for each word of a vector: PICKED + the word of the window to take, or 0 for none.
// A word is a lane, or half a lane of float64.
struct Window {
    int64_t offset;  // in bytes
    int32_t rounds, last;
};
constexpr int PICKED = 128, MOST_LANES = 32;

struct ResampleSpec {
    Type src_type;
    bool weighted;                 // if not, each output has one tap, which is copied
    int64_t row_taps, pixel_taps;  // the most that an output has; 0 for an axis that has a stride and no table
    int64_t src_row_stride, src_pixel_stride;  // in bytes
    int64_t dst_pixel_stride;                  // in elements
    int64_t n;                                 // 0 if each call tells
    int rows;                                  // at a time; with a table 1, or 2 to pair copies of one row
    int lanes;                                 // of the vectors in a table of windows
    int window;             // if not 0, a row is one run of n outputs, picked from windows of this many elements
    int parts;              // so many adjacent lanes of a table of windows share the taps of an output; a power of two
    int carried;            // if not 0, so many vectors of a pixel at a time go along the row, keeping the sums over r
    int pace;               // bytes of ResampleArgs::ahead to prefetch at each tile of sums, or at each window
    bool paced_by_taps;     // or rather at each of the tile's outer taps
    EpilogueSpec epilogue;  // with no program, finite sums become integers of half their width
};

struct ResampleArgs {
    const char *src, *row_table, *pixel_table;
    int64_t rows, pixels, n;  // only a call with no rows has the fence that streamed stores need
    Output output;
    Run ahead;  // the kernel moves it on
};

Kernel make_kernel(Isa isa, const ResampleSpec& spec);

}  // namespace dnnlx
