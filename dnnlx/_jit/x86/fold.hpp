// Fills the lanes of a narrow tile with several steps of k: each column takes `steps` adjacent lanes.
#pragma once

#include "vec.hpp"

namespace dnnlx {

constexpr int L1_WAYS = 8;  // at least; rows that are whole pages apart share one set

class Fold {
  public:
    const int steps;    // a power of two
    const int vectors;  // in a row of sums: 1, or 2 if `steps` is 2

    Fold(Generator& g, Vec& vec, const BrgemmSpec& spec, int columns);

    int most_rows() const;
    Tile take_tile(int rows);
    // Adds `steps` steps of k from these addresses on, or if not `whole` only the first.
    void multiply(const Tile& acc, const RegExp& a_k, const RegExp& b_k, bool whole);
    // With AVX-512, adds the first step only, and leaves it to the caller to `broadcast` its A.
    using Broadcast = std::function<void(const Reg&, const RegExp&)>;
    void multiply_first(const Tile& acc, const RegExp& a_k, const RegExp& b_k, const Broadcast& broadcast);
    // Adds up the lanes of each column, which leaves an ordinary tile.
    Tile unfold(const Tile& acc);
    // For two rows of half a vector's columns: leaves both in x.
    void unfold_two(const Reg& x, const Reg& y);

  private:
    void multiply(const Tile& acc, const RegExp& a_k, const RegExp& b_k, int count, const Broadcast& broadcast);
    void load_b(const std::vector<Reg>& b, const RegExp& b_k, int count);
    void load_rows(const Reg& to, const RegExp& b_k, int first, int stride, int count);
    void broadcast_a(const Reg& to, const RegExp& from, bool whole);
    void add_neighbours(const Reg& x, const Reg& y);
    void interleave(const Reg& x, const Reg& y);
    void unpack(const Reg& to, const Reg& x, const Reg& y, bool high);

    Generator& g;
    Vec& vec;
    const BrgemmSpec& s;
    const int columns, lane_bytes;
    const bool integer;
    Reg interleaving;  // with AVX-512
};

}  // namespace dnnlx
