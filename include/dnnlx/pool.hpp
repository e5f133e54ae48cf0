// Maxima and averages over windows, and their gradients. The driver leaves padding out of the windows that it passes.
#pragma once

#include "program.hpp"

namespace dnnlx {

// A row of windows over pixels of n adjacent channels, each channel in a lane. Strides are in bytes.
struct Windows {
    bool average;
    Type type;
    int64_t n;
    int tile_rows, tile_vectors;   // windows and vectors that are reduced together
    std::vector<int64_t> strides;  // from one cell of a window to the next in depth, height and width
    int64_t step;                  // from one window to the next
    int64_t ahead;                 // if not 0, reads fetch this many bytes ahead
};

// dst[m][n] = epilogue(the maximum or average of window m in channel n).
struct PoolSpec {
    Windows windows;
    Type packed;        // if not `windows.type`, each S32 element is several of these, each with its own maximum
    int64_t sum_block;  // if not 0, this many cells are summed apart and then added to the total
    bool fills;         // an average also counts `padded` cells that hold fill[Output::column + n]
    EpilogueDesc epilogue;
};

// The same with the windows in the lanes, for pixels of few channels. Each of the m rows of results comes from whole
// rows of the source: `taps[2]` is not used, and `divisor` counts depth and height alone.
struct PoolRowsSpec {
    bool average, count_padding;
    Type type;
    int channels, pixels;           // a vector holds the results of `pixels` windows
    int64_t width, padded_width;    // where the row's cells end, and where its padding does
    int64_t window, stride, start;  // the first window starts at cell `start`, which is negative in padding
    int64_t outputs;
    std::vector<int64_t> strides;  // in bytes: through a window's depth and height, and to the next row of windows
    int64_t ahead;
    EpilogueDesc epilogue;
};

// dst[n] = epilogue(the maximum or average of plane n), for adjacent planes of a vector's length or more.
struct PoolPlanesSpec {
    bool average;
    Type type;
    int64_t n, cells, ahead;
    int64_t sum_block;  // in vectors
    EpilogueDesc epilogue;
};

// Adds dy[m][n] to the first cell of window m that holds the maximum, or dy[m][n] / divisor to all its cells.
struct PoolBackwardSpec {
    Windows windows;
    Type dy_type, sum_type;
    int64_t dy_step;
    std::vector<int64_t> sum_strides;
    int64_t sum_step;
    bool whole_vectors;  // the pixels of the sums are padded to them
    bool adds;           // otherwise no two windows share a cell, and the kernel stores elements of `dx_type`
    Type dx_type;
};

struct PoolArgs {
    const char* src;  // the first cell of the first window
    int64_t m;
    int64_t taps[3];  // a window's depth, height and width, each at least 1
    double divisor, padded;
    const char* fill;
    const char* dy;
    char* sums;  // the first cell of the first window
    Output output;
};

Kernel make_kernel(Isa isa, const PoolSpec& spec);
Kernel make_kernel(Isa isa, const PoolRowsSpec& spec);
Kernel make_kernel(Isa isa, const PoolPlanesSpec& spec);
Kernel make_kernel(Isa isa, const PoolBackwardSpec& spec);

}  // namespace dnnlx
