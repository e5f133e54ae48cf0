// The vector layer: hides the width of registers, masks and element types from the generators.
#pragma once

#include <optional>

#include "dnnlx/brgemm.hpp"
#include "generator.hpp"

namespace dnnlx {

// A block of accumulators. If `tail`, the last vector of each row is partial.
struct Tile {
    int rows, vectors;
    bool tail;
    std::vector<Reg> regs;

    const Reg& operator()(int m, int v) const { return regs[m * vectors + v]; }
    bool is_tail(int v) const { return tail && v == vectors - 1; }
    Tile part(int64_t first_row, int64_t end) const {
        const auto first = regs.begin() + first_row * vectors, last = regs.begin() + end * vectors;
        return {static_cast<int>(end - first_row), vectors, tail, {first, last}};
    }
};

// Lanes hold float64 if `wide`, else float32 or int32. An operation with `tail` touches only the lanes of the last
// set_tail(), and loads zeros into the rest.
class Vec {
  public:
    using Source = Xbyak::Operand;  // a register or a whole vector in memory

    const bool wide;
    const int lanes;
    bool halves = false;  // integer constants, sums, products and left shifts act on the two int16 of each lane

    Vec(Generator& g, bool wide);

    // The narrowest register that holds `bytes`.
    static Xbyak::Xmm part(const Reg& r, int64_t bytes);

    std::vector<Reg> take(int count);
    // Takes a tile of zeros, and sets the tail if the columns end within a vector.
    Tile take_tile(int rows, int columns);

    void set_tail(int count);
    void set_tail(const Gpr& count);  // any value: it is clamped to [0, lanes]
    // Makes the tail the lanes i with 0 <= first + i < count. With AVX2, only for loads of whole lanes.
    void set_window(const Gpr& first, int64_t count);
    // Emits `body(tail)` for each vector from `column` up to column n. Any last partial one has `rest` lanes.
    static constexpr int ANY_REST = -1;
    void for_columns(const Gpr& column, const Source& n, int rest, const std::function<void(bool)>& body);

    // Moves whole lanes, whatever they hold.
    void load_bits(const Reg& to, const RegExp& from, bool tail = false);
    void store_bits(const RegExp& to, const Reg& from, bool tail = false);
    // For AVX2, which cannot mask bytes: moves fewer than 32 in pieces. A load leaves zeros after them.
    void load_bytes(const Reg& to, const RegExp& from, int bytes);
    void store_bytes(const RegExp& to, const Reg& from, int bytes);
    void broadcast_bits(const Reg& to, const RegExp& from);
    void broadcast_double(const Reg& to, const RegExp& from);
    // Converts elements of `type` to floats, or to int32 if `integer`.
    void load(const Reg& to, const RegExp& from, Type type, bool integer, bool tail = false);
    void broadcast(const Reg& to, const RegExp& from, Type type, bool integer);
    // With AVX-512, takes a register for good, so that `load` widens bfloat16 in one step instead of two.
    void hold_widening();
    // Rounds half to even, saturates, and turns NaN into an integer 0. May overwrite `from`.
    void store(const RegExp& to, const Reg& from, Type type, bool integer, bool tail = false, bool stream = false);
    // As `store`, for the adjacent vectors that fill one whole vector of a narrow type; there are packed_count().
    void store_packed(const RegExp& to, const std::vector<Reg>& from, Type type, bool integer, bool stream);
    // With AVX2, the same for two to packed_count() vectors that each have their own place.
    void store_apart(const std::vector<RegExp>& to, const std::vector<Reg>& from, Type type, bool integer);
    // Packing instructions work within 16 bytes; this puts what they made of `count` vectors in order.
    void order_packed(const Reg& r, int count);
    void store_whole(const RegExp& to, const Reg& from, bool stream);
    int packed_count(Type type) const { return wide || type == F64 ? 1 : 4 / size_of(type); }

    Address real(double value);
    Address int32(int64_t value) { return g.constant({static_cast<uint32_t>(value)}); }
    void set(const Reg& to, double value, bool integer = false);
    void zero(const Reg& to) { g.vxorps(to, to, to); }
    void move(const Reg& to, const Source& from);

    void add(const Reg& to, const Reg& a, const Source& b, bool integer = false);
    void sub(const Reg& to, const Reg& a, const Source& b, bool integer = false);
    void mul(const Reg& to, const Reg& a, const Source& b, bool integer = false);
    void shift_left(const Reg& to, const Reg& a, uint8_t bits) {
        halves ? g.vpsllw(to, a, bits) : g.vpslld(to, a, bits);
    }
    void div(const Reg& to, const Reg& a, const Source& b);
    void min(const Reg& to, const Reg& a, const Source& b, bool integer = false);  // b if either is NaN
    void max(const Reg& to, const Reg& a, const Source& b, bool integer = false);  // b if either is NaN
    void fma(const Reg& to, const Reg& a, const Reg& b, const Reg& c);             // a * b + c
    void abs(const Reg& to, const Reg& a);
    void sqrt(const Reg& to, const Reg& a);
    void rough_rsqrt(const Reg& to, const Reg& a);
    void round(const Reg& to, const Reg& a);
    void pow2(const Reg& to, const Reg& a);
    void exponent(const Reg& to, const Reg& a);

    enum Comparison { EQUAL = 0x00, UNORDERED = 0x03, LESS = 0x11, LESS_EQUAL = 0x12 };
    void select(const Reg& to, const Reg& a, Comparison is, const Source& b, const Reg& then, const Reg& otherwise);

    // acc += x where a < b.
    void add_where_less(const Reg& acc, const Source& x, const Reg& a, const Reg& b);
    // acc = max(acc, x) on whole registers of 8-bit or 16-bit integers.
    void max_packed(const Reg& acc, const Reg& x, Type type);

    // acc += a . b in each lane. With AVX-512, `b` may be a broadcast from memory except for DOT_U8S8.
    void dot(Dot kind, const Reg& acc, const Reg& a, const Source& b);

    // to[i] = from[sources[i]] where that index is not negative; other lanes keep their value.
    void permute(const Reg& to, const Reg& from, const std::vector<int>& sources);
    void shuffle(const Reg& to, const Reg& from, const std::function<int(int)>& source_of_lane);
    // The vector whose lane i is element sources[i] at `from`: in place if it can be, and else in `room`. If that index
    // is negative, the lane has some element less than a vector away from the others. It may read as far.
    // Only a shared pointer can destroy an operand, whose destructor is not virtual.
    std::shared_ptr<Source> gather(const Reg& room, const RegExp& from, const std::vector<int>& sources);
    // For up to MOST_PARTS equal parts of a vector, each of lanes / parts.
    static constexpr int MOST_PARTS = 4;
    void repeat_part(const Reg& to, const Reg& from, int part, int parts);
    void prepare_parts(int parts);  // for take_part
    void take_part(const Reg& to, const Reg& from, int part, int parts);
    // A permutation known at run time: a byte for each 32 bits, 128 + the word to take, or else below 128 for a zero.
    struct Picks {
        Reg words, present;
    };
    Picks take_picks(const RegExp& bytes);  // valid until the next select, permute or store
    // `from` is one register, or with AVX-512 two.
    void pick(const Reg& to, const std::vector<Reg>& from, const Picks& picks);
    // to[i] = lane i + count of `low` followed by `high`, for a count below `lanes`. `to` is neither.
    void shift(const Reg& to, const Reg& low, const Reg& high, int count);
    // The lanes of the two, taken in turn, fill `a` and then `b`.
    void weave(const Reg& a, const Reg& b);
    // Transposes `lanes` registers of 32-bit lanes, using and renaming one more.
    void transpose(std::vector<Reg>& rows, Reg& extra);
    // Every lane becomes the combination of all, given how to `combine` another register into `r`.
    void reduce(const Reg& r, const std::function<void(const Reg&)>& combine);

  private:
    Reg masked(const Reg& r, bool tail) const { return tail ? r | g.k1 | g.T_z : r; }
    void gather_vectors(const Reg& to, const RegExp& from, std::vector<int> words);
    void gather_quads(const Reg& to, const RegExp& from, std::vector<int> words);
    void widen(const Reg& to, const Source& from, Type type, bool tail);
    void to_lanes(const Reg& r, Type type, bool integer);
    void to_int32(const Reg& r, Type type, bool integer);
    void pack(const std::vector<Reg>& from, Type type, bool integer);
    void round_to_odd(const Reg& r);
    void round_to_bfloat16(const Reg& r);
    void pack_bfloat16(const Reg& low, const Reg& high);
    void zero_nan(const Reg& r);
    void store_bfloat16(const RegExp& to, const Reg& from, bool tail);
    void store_low_bits(const RegExp& to, const Reg& from, int size, bool tail);
    void store_part(const RegExp& to, const Reg& from, int size, bool tail);
    void load_tail_mask(const Reg& to);
    void store_told_tail(const RegExp& to, const Reg& from);
    Xbyak::Xmm moved_part(const Reg& r, bool tail) const;
    bool tail_fills(const Xbyak::Xmm& r) const;
    int words_of_part(int part, int parts) const;
    void for_tail_lanes(int first, int end, const std::function<void(int)>& body);

    Generator& g;
    const bool evex;
    RegExp tail_mask_, tail_count_;  // AVX2 has no mask registers
    int static_tail_ = -1;
    std::optional<Reg> widening_;
};

}  // namespace dnnlx
