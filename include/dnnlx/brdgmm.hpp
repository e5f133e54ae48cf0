// C[m][n] = epilogue(sum_i sum_t A_i[m * stride + t * dilation - padding][n] * B_i[t][n]).
#pragma once

#include "lookahead.hpp"
#include "program.hpp"

namespace dnnlx {

// A second axis to slide along. A call makes `outputs` results, and each term adds, for each k < taps, line
// h * stride + k * dilation of its A times line k of its B to result h.
struct BrdgmmLines {
    int outputs, taps;
    int64_t stride, dilation;
    int64_t present;  // if not 0, line r of A is absent and never read unless 0 <= BrdgmmArgs::first_line + r < present
    int64_t a_step, b_step, dst_step;  // from line to line: in bytes, and for the result in elements
};

// Strides are in bytes. Integer elements, less their zero points, must fit 16 bits. With a B of F32, sums of S32 are
// made in floats, so these must be whole numbers whose sums stay within 2^24.
//
// With `byte_taps`, B is S32 with four int8 taps in each element: taps / 4 + 1 rows of them, and then as many with a
// zero before the first tap. A must then be bytes with one zero point, itself a byte, and B padded to whole vectors.
// With `word_groups`, each S32 of B holds the weights of several members of a group: four S8 for an A of U8 with no
// zero point, or two S16 or BF16 for an A of that type, also with none.
// With several `phases`, row m makes rows m * phases + p of the result, with B's taps p * taps + t but for those whose
// bits are set in `absent_taps`. There are then no groups or byte taps; generated code serves up to four taps.
// If `woven`, with a period of 1, columns 2n and 2n + 1 of the result both sum column n of A: the first over the batch,
// and the second over the `odd_terms` that follow it.
struct BrdgmmSpec {
    Type a_type, b_type;
    int64_t m, n;  // m may be 0, if there is no padding: each call then tells
    int taps;
    int64_t stride, dilation, padding;
    int64_t a_rows;     // if not 0, rows of A outside [0, a_rows) are absent and never read
    int64_t a_columns;  // if not 0, columns of A outside [0, a_columns) hold zero and are never read; B must then
                        // repeat, with no groups or zero points
    int64_t a_row_stride, b_tap_stride;
    int64_t b_period;  // if not 0, B's columns repeat after this many: 1, or a multiple of the vector length
    int group;         // a power of two; column n sums its group's columns j, each times B_i[t * group + j][n]
    bool zero_points;  // BrdgmmArgs::zero_points[n] is subtracted from A
    bool byte_taps, word_groups;
    int64_t short_terms;  // so many terms follow the batch that lack the last tap; not with byte_taps
    int column_step;      // 1, or with a period of 1 also 2: column n of the result sums column n * column_step of A
    int phases, absent_taps;
    bool woven;
    int64_t odd_terms;
    BrdgmmLines lines;
    int strips;                  // vectors side by side in a tile; with a period above 1, one or whole periods
    int64_t partial_stride;      // only for one line
    int64_t a_ahead, dst_ahead;  // if not 0, A or the result is fetched this many bytes further on
    bool fetches_in_terms;       // each term fetches A among its loads, and not just the last at its end
    int run_bytes;               // fetched from BrdgmmArgs::runs, for each term of each vector of sums
    EpilogueSpec epilogue;
};

inline bool has_tap(const BrdgmmSpec& s, int tap) { return s.phases == 1 || !(s.absent_taps >> tap & 1); }
inline int rows_per_tap(const BrdgmmSpec& s) { return s.word_groups ? s.group * size_of(s.a_type) / 4 : s.group; }

struct BrdgmmArgs {
    const char *a, *b;
    const int64_t* offsets;  // pairs, added to a and b
    int64_t batch, m;
    const void* resume;  // as in BrgemmArgs
    void* suspend;
    const int32_t* zero_points;
    const int64_t* shifts;  // with a_columns: term i's column n is column first_column + shifts[i] + n of its row
    int64_t first_column, first_line;
    Output output;
    Run* runs;
};

Kernel make_kernel(Isa isa, const BrdgmmSpec& spec);

}  // namespace dnnlx
