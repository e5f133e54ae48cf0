// For each of n adjacent elements: sums a window along one axis, and runs a program on the sum.
#pragma once

#include "program.hpp"

namespace dnnlx {

enum Taps {
    GIVEN_TAPS,    // each call names them, and they all exist
    DOUBLED_TAPS,  // of any width; it only stores the sums, in `real`, and may write a vector beyond them
    SHIFTED_TAPS,  // within a vector's length, so that they come from registers
    BLOCKED_TAPS,  // shifted, across blocks of `length` channels; the given taps are this block's row and its
                   // neighbours'
    STACKED_TAPS,  // the program sums by itself, for 1 + `after` rows at once; `src` lists the address of each array
    // With AVX-512. The program sums by itself, over whole periods, and its input 0 is the source. A period is `length`
    // elements in each of 1 + `after` strands, which lie `inner` elements apart. Vectors are numbered strand by strand.
    UNROLLED_TAPS,
};

constexpr int LRN_ARRAYS = 4;

// A program's inputs with negative numbers are worked out from their arguments.
constexpr int TABLE_POWER = -1;  // u ** -beta, for a normal float32 u and a beta between -1 and 1
// TABLE_POWER - n takes groups of `cycle` lanes: lane i + n of the first argument's group followed by the second's.
// The part of `interleaved` between these may repeat, `before` vectors further on. They pass on their arguments, in the
// same slots: first all the values that a round needs from earlier ones, and then the same for the next round.
constexpr int LOOP_START = -100, LOOP_END = -101;

struct LrnSpec {
    Type real, src_type;
    bool squares;  // the window sums the squares of the source
    Taps taps;
    // A window runs from `before` cells earlier to `after` cells later. Unless taps are given, the source is whole
    // periods of `length` cells of `inner` elements, and LrnArgs::positions repeats after `cycle` elements.
    int64_t length, inner, before, after, cycle;
    // Input 0 of the program is the sum, in slot 0. Its other inputs and then its outputs are these, in order.
    std::vector<Type> arrays;
    int inputs;  // among the arrays
    Program program;
    // The same for `vectors` at once: number i of vector v is i * vectors + v, and its sum is in slot v.
    int vectors;
    Program interleaved;
    double beta;
    // The last array (if stacked, the last `vectors`) is aligned, and its whole vectors bypass the cache. A fence is
    // slow: only a call with no elements has one, and other threads need not see the stores before that.
    bool stream;
    std::vector<int64_t> ahead;      // bytes that each block of `vectors` fetches at each cursor
    std::vector<int64_t> row_bytes;  // if not empty, it fetches that much in each row or strand, this far apart
};

struct LrnArgs {
    const char* src;
    int64_t n;
    // Given taps lie at src + first, then each `stride` bytes further, going back to src on reaching src + ring.
    int64_t count, first, stride, ring;
    int64_t own;            // with blocked taps, the number of this block's row among them
    const char* positions;  // each element's cell, as `real`, for `cycle` elements and `vectors` more
    int64_t slack;          // elements of the source after the n that may be read
    char* arrays[LRN_ARRAYS];
    const char** cursors;  // the next bytes to fetch into the cache; a kernel may move them on
};

Kernel make_kernel(Isa isa, const LrnSpec& spec);

}  // namespace dnnlx
