// Maxima and averages over windows, and their gradients. Each result gathers from a box of source pixels. Its extent
// along a row is known when the kernel is made; the rest comes with each line of results.
#pragma once

#include <algorithm>

#include "lookahead.hpp"
#include "program.hpp"

namespace dnnlx {

enum Pooling {
    MAXIMA,
    AVERAGES,
    PLACES,  // the number of the first cell that holds the maximum, as an integer in each 32 bits of a float
    ROUTES,  // for each cell, the sum of dy over the windows whose place it is
    SHARES,  // for each cell, the sum of dy / divisor over the windows that hold it
};

// The windows along a row. Forward there is a result for each window, and backward for each cell from `first` to `end`.
struct PoolRow {
    int64_t cells, padded_cells;    // where the cells end, and where the padding does
    int64_t window, stride, start;  // the first window starts at cell `start`, which is negative in padding
    int64_t windows, first, end;
    bool count_padding;

    using Range = std::pair<int64_t, int64_t>;

    Range cells_of(int64_t j) const {
        return {std::max<int64_t>(start + j * stride, 0), std::min(start + j * stride + window, cells)};
    }
    Range windows_of(int64_t cell) const {
        const int64_t high = std::min((cell - start) / stride + 1, windows);
        return {std::clamp<int64_t>((cell - start - window + stride) / stride, 0, high), high};
    }
    int64_t divisor(int64_t j) const {
        const auto [low, high] = cells_of(j);
        return count_padding ? std::min(window, padded_cells - start - j * stride) : high - low;
    }
};

// Strides are in elements.
struct PoolSpec {
    Pooling kind;
    PoolRow row;
    Type type;
    Type packed;  // if not `type`, each S32 element is several of these, each with its own maximum
    int64_t channels, pitch;
    // A block is `pixels` results by `vectors` of channels. With 0 vectors, whole pixels are packed into the lanes.
    int pixels, vectors;
    // From one tap of a line to the next in depth, height and width (0 if it has but one), and to the next slice.
    std::vector<int64_t> strides;
    std::vector<int64_t> place_strides;  // the same for the cells' numbers, or backward for the places or the weights
    int64_t dst_slice_stride;
    int pace;               // bytes of PoolArgs::ahead to prefetch at each tap of a block
    int64_t sum_block;      // if not 0, this many taps are summed apart and then added to the total
    bool fills;             // an average counts padding as fill[channel]
    EpilogueDesc epilogue;  // its `stream` holds only for calls with an aligned `dst`

    bool backward() const { return kind >= ROUTES; }
    PoolRow::Range sources(int64_t result) const { return backward() ? row.windows_of(result) : row.cells_of(result); }
};

// dst[n] = epilogue(the maximum or average of plane n), for adjacent planes of a vector's length or more.
struct PoolPlanesSpec {
    bool average;
    Type type;
    int64_t n, cells, ahead;
    int64_t sum_block;  // in vectors
    EpilogueDesc epilogue;
};

// A row of results. The driver leaves padding out of its taps.
struct PoolLine {
    int64_t src, places, dst;  // offsets of the row's first pixel, at its first tap
    int64_t place;             // the number of the row's cell 0
    int64_t taps[3];           // backward, the first may be 0
    double divisor, cells;     // of the taps: with padding if that counts, and without
    const double* weights;     // for SHARES, 1 / divisor of the first tap
};

// A call runs every line for each slice, and may change these.
struct PoolArgs {
    const char *src, *places, *fill;
    const PoolLine *lines, *end;
    int64_t slices;
    Output output;
    Run ahead;
};

Kernel make_kernel(Isa isa, const PoolSpec& spec);
Kernel make_kernel(Isa isa, const PoolPlanesSpec& spec);

}  // namespace dnnlx
