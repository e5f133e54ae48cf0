// brdgmm on bytes with VNNI: each lane holds four rows of its column, so that one instruction sums four taps.
#pragma once

#include "dnnlx/brdgmm.hpp"
#include "vec.hpp"

namespace dnnlx {

// A whole vector of bytes gives a tile four vectors wide. Quads of rows start at every second row, and an output that
// starts between them takes weights that are moved up by one byte.
class ByteTaps {
  public:
    static constexpr int VECTORS = 4, ROWS = 6;  // of a tile

    // Holds registers until the enclosing scope ends.
    ByteTaps(Generator& g, Vec& vec, const BrdgmmSpec& spec, const Tile& acc, int columns);

    using Presence = std::function<bool(int64_t row)>;
    // Adds one term of the batch.
    void multiply(const Gpr& a, const Gpr& b, const Presence& is_present);
    // Subtracts what the zero point added to all terms.
    void compensate();

  private:
    void load_row(const Reg& to, const Gpr& a, int64_t row, const Presence& is_present);
    Address weights(const Gpr& b, int word, int v) const;

    Generator& g;
    Vec& vec;
    const BrdgmmSpec& s;
    const Tile& acc;
    const bool whole, shifted;  // shifted: zero is not the byte 0
    const RegExp zero, excess;
    const Reg order;
};

}  // namespace dnnlx
