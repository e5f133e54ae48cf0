// C[m][n] = epilogue(sum_i sum_k A_i[m][k] * B_i[k][n]).
#pragma once

#include "lookahead.hpp"
#include "program.hpp"

namespace dnnlx {

// What one lane of a dot instruction multiplies. A group of k (1, 1, 2, 4 or 2 elements) fills the lane.
enum Dot { DOT_F32, DOT_F64, DOT_BF16, DOT_U8S8, DOT_S16 };

// The rows of a term that exist.
struct RowRange {
    int64_t first, end;
};

// Strides are in bytes, and k counts groups.
struct BrgemmSpec {
    Dot dot;
    int64_t m, n, k;  // m or k may be 0: each call then tells
    int tile_rows, tile_columns;
    int64_t a_row_stride, a_k_stride;
    int64_t a_band, a_band_stride;      // if not 0, A's rows come in bands of so many; one plain tile must hold all m
    int64_t b_k_stride, b_tile_stride;  // within a tile, B's columns are adjacent
    Type a_type;    // F32, or one to widen: F16 or BF16 for DOT_F32, if n is 1 and its fold fills a vector
    Type b_type;    // F32, or one to widen, with no fold: F16 or BF16 for DOT_F32, a padded S8 for DOT_S16
    bool b_padded;  // whole vectors of B may be read beyond column n, whatever they hold
    bool offsets;   // the batch is a table, not strided
    int64_t a_batch_stride, b_batch_stride;
    int64_t partial_stride;  // between rows of partial sums; 0 if there are none
    int prefetch_bytes;      // fetched from BrgemmArgs::prefetch for each step of k
    int run_lines;           // cache lines fetched from BrgemmArgs::runs, for every RUN_STEPS
    bool prefetch_dst;
    int batch_unroll;  // terms in each round of the loop over the batch
    int fold;          // 1, or how many steps of k share the lanes of the last vector of columns: see x86/fold.hpp
    int64_t a_stack_stride, b_stack_stride;
    int64_t dst_stack_stride;  // in elements; if not 0, a call computes BrgemmArgs::stack results, 1 or more
    // If not empty, the terms take these in turn, and the batch is a multiple of their number. Needs m and `offsets`.
    std::vector<RowRange> present;
    int last_bytes;  // if not 0, A has only so many bytes in its last group of k, which must be fixed
    bool crossed;    // see balance.hpp; for one term of F32 and one padded tile of columns
    bool woven;      // see x86/crossing.hpp; the sums are the same
    // See x86/backlog.hpp. Needs `offsets`, one tile of columns, room for two, and a short epilogue with no PER_ROW.
    bool lags;
    EpilogueSpec epilogue;

    int b_lane_bytes() const { return dot == DOT_F64 ? 8 : b_type == S8 ? 2 : size_of(b_type); }
    int64_t a_row(int64_t i) const {
        return a_band ? i / a_band * a_band_stride + i % a_band * a_row_stride : i * a_row_stride;
    }
};

struct BrgemmArgs {
    const char *a, *b;
    const int64_t* offsets;  // pairs, added to a and b
    int64_t batch, m, k;
    const void* resume;  // if not null, partial sums that are added to this call's
    void* suspend;       // if not null, the sums go there and no epilogue runs
    const char* prefetch;
    int64_t stack;
    Output output;
    const char* column_terms;  // for crossed products: a row like B's of corrections, then one of scales
    Run* runs;                 // a list, which the call uses up
};

Kernel make_kernel(Isa isa, const BrgemmSpec& spec);

}  // namespace dnnlx
