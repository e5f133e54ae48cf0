// brdgmm on bytes with VNNI: each lane holds four rows of its column, so that one instruction sums four taps.
#pragma once

#include "dnnlx/brdgmm.hpp"
#include "vec.hpp"

namespace dnnlx {

// A line of A, and the lines of the result that it adds to, each with its line of B.
struct Line {
    int64_t index;
    std::vector<std::pair<int, int>> users;
};

// A whole vector of bytes gives a tile four vectors wide. Quads of rows start at every second row, and an output that
// starts between them takes weights that are moved up by one byte.
class ByteTaps {
  public:
    static constexpr int VECTORS = 4, SUMS = 24;  // of a tile

    // Holds registers until the enclosing scope ends.
    ByteTaps(Generator& g, Vec& vec, const BrdgmmSpec& spec, const Tile& acc, int columns);

    using Presence = std::function<bool(int64_t row)>;
    // Adds one line of a term. If `is_present` is null, the line is absent.
    void multiply(const Gpr& a, const Gpr& b, const Line& line, const Presence& is_present);
    // Notes what the zero point adds to a term; `compensate` subtracts that for all terms.
    void count_zeros(const Gpr& b);
    void compensate();

    const bool shifted;  // zero is not the byte 0

  private:
    void load_row(const Reg& to, const RegExp& from, bool present);
    Address weights(const Gpr& b, int line, int word, int v) const;

    Generator& g;
    Vec& vec;
    const BrdgmmSpec& s;
    const Tile& acc;
    const int columns;
    const RegExp zero, excess;
    const Reg order;
};

}  // namespace dnnlx
