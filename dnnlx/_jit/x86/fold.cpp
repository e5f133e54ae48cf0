#include "fold.hpp"

#include <algorithm>

namespace dnnlx {

constexpr int MOST_ROWS = 18;  // each needs a load for every product, so only height spreads those of B

Fold::Fold(Generator& g, Vec& vec, const BrgemmSpec& spec, int columns)
    : steps(spec.fold),
      vectors((columns * steps + vec.lanes - 1) / vec.lanes),
      g(g),
      vec(vec),
      s(spec),
      columns(columns),
      lane_bytes(g.vector_bytes / vec.lanes),
      integer(s.epilogue.sum_type == S32) {
    const int step_bytes = s.a_type == F32 ? lane_bytes : size_of(s.a_type);
    if (s.a_k_stride != step_bytes || (vectors > 1 && steps != 2)) throw Unsupported();
    if (g.isa < AVX512) return;
    g.kmovw(g.k5, g.constant({0xffffu / ((1u << steps) - 1)}));  // the lanes of a fold's first step
    if (vectors > 1) return;
    std::vector<uint32_t> order(g.vector_bytes / 4);
    for (int i = 0; i < vec.lanes; ++i) order[i * lane_bytes / 4] = i / 2 + i % 2 * vec.lanes;
    vec.move(interleaving = g.reg(), g.constant(order));
}

int Fold::most_rows() const {
    const int fitting = (g.free_regs() - 3 - __builtin_ctz(steps)) / vectors;
    return std::min(fitting, s.a_row_stride % PAGE ? MOST_ROWS : L1_WAYS);
}

Tile Fold::take_tile(int rows) {
    if (columns < vec.lanes) vec.set_tail(columns);
    return vec.take_tile(rows, vectors * vec.lanes);
}

void Fold::multiply(const Tile& acc, const RegExp& a_k, const RegExp& b_k, bool whole) {
    multiply(acc, a_k, b_k, whole ? steps : 1, [&](const Reg& a, const RegExp& from) { broadcast_a(a, from, whole); });
}

void Fold::multiply_first(const Tile& acc, const RegExp& a_k, const RegExp& b_k, const Broadcast& broadcast) {
    multiply(acc, a_k, b_k, 1, [&](const Reg& a, const RegExp& from) {
        broadcast(a, from);
        if (!integer) g.vmovaps(a | g.k5 | g.T_z, a);
    });
}

void Fold::multiply(const Tile& acc, const RegExp& a_k, const RegExp& b_k, int count, const Broadcast& broadcast) {
    const Generator::Scope scope(g);
    const auto b = vec.take(vectors);
    load_b(b, b_k, count);
    const Reg a = g.reg();
    for (int m = 0; m < acc.rows; ++m) {
        broadcast(a, a_k + m * s.a_row_stride);
        for (int v = 0; v < vectors; ++v) vec.dot(s.dot, acc(m, v), a, b[v]);
    }
}

// Lanes of steps from `count` on hold zero.
void Fold::load_b(const std::vector<Reg>& b, const RegExp& b_k, int count) {
    const Generator::Scope scope(g);
    const int width = vec.lanes / steps;
    if (vectors == 2) {
        const Reg second = g.reg();
        load_rows(b[1], b_k, 0, steps, count);
        load_rows(second, b_k, 1, steps, count);
        unpack(b[0], b[1], second, false);
        unpack(b[1], b[1], second, true);
    } else if (count == steps && s.b_k_stride == width * lane_bytes && (columns == width || s.b_padded)) {
        vec.load_bits(b[0], b_k);
        if (width > 1) vec.shuffle(b[0], b[0], [&](int i) { return i % steps * width + i / steps; });
    } else {
        load_rows(b[0], b_k, 0, 1, count);
    }
}

// Interleaves the rows first, first + stride, ... of one fold.
void Fold::load_rows(const Reg& to, const RegExp& b_k, int first, int stride, int count) {
    if (first >= count) return vec.zero(to);
    if (stride == steps) return vec.load_bits(to, b_k + first * s.b_k_stride, columns < vec.lanes && !s.b_padded);
    const Generator::Scope scope(g);
    load_rows(to, b_k, first, 2 * stride, count);
    const Reg others = g.reg();
    load_rows(others, b_k, first + stride, 2 * stride, count);
    interleave(to, others);
}

// The lanes of absent steps must hold zero in A too: an infinity there would meet B's zero.
void Fold::broadcast_a(const Reg& to, const RegExp& from, bool whole) {
    const int bytes = steps * lane_bytes;
    const bool widens = s.a_type != F32;
    if (whole && widens) return vec.load(to, from, s.a_type, false);
    if (!whole && !widens && g.isa >= AVX512) return vec.broadcast_bits(to | g.k5 | g.T_z, from);
    if (!whole) {
        std::vector<uint32_t> first_step(bytes / 4, 0);
        std::fill_n(first_step.begin(), lane_bytes / 4, ~0u);
        widens ? vec.broadcast(to, from, s.a_type, false) : vec.broadcast_bits(to, from);
        return g.vandps(to, to, g.constant(first_step));
    }
    if (bytes == g.vector_bytes) return vec.load_bits(to, from);
    if (bytes == 8) return g.vbroadcastsd(to, g.ptr[from]);
    if (bytes == 32) return g.vbroadcastf32x8(Xbyak::Zmm(to.getIdx()), g.ptr[from]);
    g.isa >= AVX512 ? g.vbroadcastf32x4(to, g.ptr[from]) : g.vbroadcastf128(to, g.ptr[from]);
}

// x becomes x[0], y[0], x[1], y[1], ...
void Fold::interleave(const Reg& x, const Reg& y) {
    if (g.isa >= AVX512) return vec.wide ? g.vpermt2q(x, interleaving, y) : g.vpermt2d(x, interleaving, y);
    const Generator::Scope scope(g);
    const Reg other = g.reg();
    unpack(other, x, y, true);
    unpack(x, x, y, false);
    g.vinsertf128(x, x, Xbyak::Xmm(other.getIdx()), 1);
}

// Interleaves the low or high half of each 16 bytes.
void Fold::unpack(const Reg& to, const Reg& x, const Reg& y, bool high) {
    if (vec.wide) return high ? g.vunpckhpd(to, x, y) : g.vunpcklpd(to, x, y);
    high ? g.vunpckhps(to, x, y) : g.vunpcklps(to, x, y);
}

// Each 16 bytes of x become the sums of its pairs of lanes, and then those of y.
void Fold::add_neighbours(const Reg& x, const Reg& y) {
    const Generator::Scope scope(g);
    const Reg odd = g.reg();
    g.vshufps(odd, x, y, vec.wide ? 0xee : 0xdd);
    g.vshufps(x, x, y, vec.wide ? 0x44 : 0x88);
    vec.add(x, x, odd, integer);
}

void Fold::unfold_two(const Reg& x, const Reg& y) {
    const int run = 8 / lane_bytes;
    add_neighbours(x, y);
    vec.shuffle(x, x, [&](int i) { return i % columns / run * 2 * run + i / columns * run + i % run; });
}

Tile Fold::unfold(const Tile& acc) {
    Tile sums{acc.rows, 1, columns < vec.lanes, {}};
    for (int m = 0; m < acc.rows; ++m) {
        const Generator::Scope scope(g);
        const Reg& sum = acc(m, 0);
        sums.regs.push_back(sum);
        if (vectors == 2) {
            add_neighbours(sum, acc(m, 1));
            continue;
        }
        const Reg other = g.reg();
        for (int distance = steps / 2; distance; distance /= 2) {
            vec.shuffle(other, sum, [&](int i) { return i ^ distance; });
            vec.add(sum, sum, other, integer);
        }
        if (columns > 1) vec.shuffle(sum, sum, [&](int i) { return i * steps % vec.lanes; });
    }
    return sums;
}

}  // namespace dnnlx
