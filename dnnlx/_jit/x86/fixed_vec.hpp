// The vector layer's counterpart for 16-bit fixed point, in which 8-bit images have twice the lanes of float32.
#pragma once

#include "vec.hpp"

namespace dnnlx {

// Values have FRACTION_BITS after the point, and weights 15. In memory, an S16 is such a value and a byte an integer.
// A tail of S16 is read as a whole vector, since only buffers hold that type. The methods mean what they do in Vec.
class FixedVec {
  public:
    const bool wide = false;
    const int lanes;

    FixedVec(Generator& g, bool wide);

    std::vector<Reg> take(int count) { return words.take(count); }
    void zero(const Reg& to) { words.zero(to); }
    void move(const Reg& to, const Reg& from) { words.move(to, from); }

    void set_tail(int count);
    void set_tail(const Gpr& count);  // from 1 to lanes - 1

    void load_bits(const Reg& to, const RegExp& from) { words.load_bits(to, from); }
    void broadcast_bits(const Reg& to, const RegExp& from) { words.broadcast_bits(to, from); }  // a weight, twice
    void load(const Reg& to, const RegExp& from, Type type, bool integer, bool tail = false);
    // Stores row m of the tile, which it overwrites. Bytes round half to even and saturate.
    void store(const RegExp& to, const Tile& tile, int m, Type type, bool stream);

    void mul(const Reg& to, const Reg& a, const Vec::Source& b) { g.vpmulhrsw(to, a, b); }
    void dot(Dot, const Reg& acc, const Reg& a, const Vec::Source& b);

    void load_window(const Reg& to, const RegExp& from, Type type);  // for pick()
    // A byte for each lane. A lane that has no pick takes any value, which a weight of zero cancels.
    Vec::Picks take_picks(const RegExp& bytes);
    void pick(const Reg& to, const std::vector<Reg>& from, const Vec::Picks& picks);

  private:
    Address every(uint32_t value) { return g.constant({value << 16 | value}); }
    void round(const Reg& r);
    void store_bytes(const RegExp& to, const Reg& from, bool tail);
    void copy_tail(const RegExp& array, int size, bool in);  // in to `staged`, or out of it

    Generator& g;
    Vec words;
    const bool evex;
    const RegExp staged;  // AVX2 has no masks for these lanes, so a tail passes through the stack
    const Address tail_count;
    int known_tail = 0;  // if the kernel is made for one
    Type window_type = S16;
    std::vector<Reg> rounding;  // its constants, where there are registers to spare
};

}  // namespace dnnlx
