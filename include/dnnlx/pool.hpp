// Maxima and averages over windows, and their gradients. A kernel visits boxes of source pixels, whose extent
// along a row is known when the kernel is made; the rest comes with each line of results.
#pragma once

#include <algorithm>

#include "program.hpp"

namespace dnnlx {

enum Pooling {
    MAXIMA,
    AVERAGES,
    ROUTES,  // for each cell, the sum of dy over the windows whose first maximum it is
    SHARES,  // for each cell, the sum of dy / divisor over the windows that hold it
};

// The windows along a row. Forward there is a result for each window, and backward for each cell from `first` to `end`.
struct PoolRow {
    int64_t cells, padded_cells;    // where the cells end, and where the padding does
    int64_t window, stride, start;  // the first window starts at cell `start`, which is negative in padding
    int64_t windows, first, end;
    bool count_padding;

    using Range = std::pair<int64_t, int64_t>;

    int64_t start_of(int64_t j) const { return start + j * stride; }
    Range cells_of(int64_t j) const {
        return {std::max<int64_t>(start_of(j), 0), std::min(start_of(j) + window, cells)};
    }
    Range windows_of(int64_t cell) const {
        const int64_t high = std::min((cell - start) / stride + 1, windows);
        return {std::clamp<int64_t>((cell - start - window + stride) / stride, 0, high), high};
    }
    int64_t divisor(int64_t j) const {
        const auto [low, high] = cells_of(j);
        return count_padding ? std::min(window, padded_cells - start_of(j)) : high - low;
    }
};

// A maximum's gradient by columns keeps these for the row of a line, each an array of pixels. The first two are a
// column's maximum, as an integer, and the row that holds it; the next two a window's choice of column, and its dy.
// The portable kernel keeps its maxima as floats, and in AMOUNTS what each column has won.
enum PoolPart { KEYS, ROWS, PLACES, AMOUNTS, WAITING };  // the last are rows of dx that later lines add to

// Strides are in elements.
struct PoolSpec {
    Pooling kind;
    PoolRow row;
    Type type;
    Type packed;  // if not `type`, each S32 element is several of these, each with its own maximum
    Type dy_type;
    int64_t channels, pitch;
    // A block is `pixels` of steps() by `vectors` of channels. With 0 vectors, whole pixels are packed into the lanes.
    int pixels, vectors;
    bool by_columns;  // for ROUTES; `pixels` then counts cells, and packed ones fill whole vectors
    bool rows_wait;   // lines share rows of cells
    // From one tap of a line to the next in depth, height and width (0 if it has but one), and to the next slice.
    std::vector<int64_t> strides;
    std::vector<int64_t> table_strides;  // the same in PoolLine::table, in bytes
    int64_t dy_slice_stride, dst_slice_stride;
    int64_t state_stride;   // bytes from one PoolPart to the next, with a spare vector
    int64_t sum_block;      // if not 0, this many taps are summed apart and then added to the total
    bool fetches;           // each load prefetches, by PoolArgs::ahead
    bool fills;             // an average counts padding as fill[channel]
    EpilogueSpec epilogue;  // its `stream` holds only for calls that allow it

    // SHARES steps through the cells of a row, and the others through its windows.
    PoolRow::Range steps() const {
        return kind == ROUTES ? PoolRow::Range{0, row.windows} : std::pair{row.first, row.end};
    }
    PoolRow::Range sources(int64_t step) const { return kind == SHARES ? row.windows_of(step) : row.cells_of(step); }
    int64_t state_part(PoolPart part) const { return 64 + part * state_stride; }
};

// Windows that are n whole, adjacent planes of a vector's length or more. Not for SHARES.
struct PoolPlanesSpec {
    Pooling kind;
    Type type, dy_type;
    int64_t n, cells, ahead;
    int64_t sum_block;  // in vectors
    EpilogueSpec epilogue;
};

// A row of steps. The driver leaves padding out of its taps; for ROUTES it adds the gaps between windows.
struct PoolLine {
    int64_t src, dst;       // offsets of the row's first pixel, at its first tap. For ROUTES, `dst` is in dy
    int64_t taps[3];        // for SHARES, the first may be 0
    double divisor, cells;  // of the taps: with padding if that counts, and without
    const char* table;      // at the first tap: for SHARES 1 / divisor, and for ROUTES a PoolTap
};

// A row of cells.
struct PoolTap {
    int64_t state, dst;            // offsets; the first in bytes, within WAITING
    const PoolLine *first, *last;  // to visit it; null if it is in a gap, and if another task stores it
};

// A call runs every line for each slice, and may change these.
struct PoolArgs {
    const char *src, *dy, *fill;
    char* state;
    const PoolLine *lines, *end;
    int64_t slices;
    Output output;
    int64_t ahead[2];  // bytes from a load of src, and of dy, to what it prefetches
    int64_t streams;   // if not 0, `dst` is aligned and may bypass the cache
};

Kernel make_kernel(Isa isa, const PoolSpec& spec);
Kernel make_kernel(Isa isa, const PoolPlanesSpec& spec);

}  // namespace dnnlx
