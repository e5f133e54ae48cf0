// sums[band][tap][n] += sum over rows r and pixels p of A[r][band][p][tap][n] * B[r][p][n]: depthwise weight gradients.
#pragma once

#include <vector>

#include "kernel.hpp"
#include "lookahead.hpp"

namespace dnnlx {

struct CorrelateTap {
    int64_t offset;
    int64_t low, high;  // the pixels at which it is present; elsewhere A is never read
};

// Strides and offsets are in bytes. Columns are adjacent everywhere.
struct CorrelateSpec {
    Type a_type, b_type, sum_type;
    int64_t pixels;
    int bands;
    std::vector<CorrelateTap> taps;
    int64_t a_row_stride, a_band_stride, a_pixel_stride, b_row_stride, b_pixel_stride;
    int64_t sum_band_stride, sum_tap_stride;  // there is room for whole vectors
    bool ragged;                              // the columns may end within a vector
    int group;                                // a power of two; column n reads A's column n / group * group + member
    int b_repeat;                             // 1 or 2; column n reads B's column n / b_repeat
    int a_prefetch, b_prefetch;               // vectors' worth fetched ahead, in one run, for each vector of B
    int a_prefetch_bands;                     // that each have such a run
    int lines;                                // rows that share their loads of A
    int run_bytes;                            // fetched from CorrelateArgs::runs, for each vector of B
};

struct CorrelateArgs {
    const char *a, *b;
    int64_t rows, n, member;
    char* sums;
    char* totals;  // if not null, totals[n] += the sum of B
    const char *a_ahead, *b_ahead;
    Run* runs;
};

Kernel make_kernel(Isa isa, const CorrelateSpec& spec);

}  // namespace dnnlx
