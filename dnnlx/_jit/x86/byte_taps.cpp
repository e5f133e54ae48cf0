#include "byte_taps.hpp"

namespace dnnlx {

constexpr uint32_t SIGNS = 0x80808080;

ByteTaps::ByteTaps(Generator& g, Vec& vec, const BrdgmmSpec& spec, const Tile& acc, int columns)
    : g(g),
      vec(vec),
      s(spec),
      acc(acc),
      whole(columns == g.vector_bytes),
      shifted(s.zero_points || s.a_type == S8),
      zero(g.local(g.vector_bytes)),
      excess(g.local(VECTORS * g.vector_bytes)),
      order(g.reg()) {
    if (!whole) {
        g.mov(g.spare, (uint64_t{1} << columns) - 1);
        g.kmovq(g.k4, g.spare);
    }
    vec.zero(order);
    for (int v = 0; shifted && v < acc.vectors; ++v) vec.store_bits(excess + v * g.vector_bytes, order);
    if (s.zero_points) {
        g.mov(g.spare, g.arg(offsetof(BrdgmmArgs, zero_points)));
        g.vpbroadcastb(order, g.ptr[g.spare]);
    }
    if (s.a_type == S8) g.vpxord(order, order, vec.int32(SIGNS));
    if (shifted) vec.store_bits(zero, order);
    std::vector<uint32_t> words(vec.lanes);  // unpacking works within 16 bytes, and this puts its results in order
    for (int i = 0; i < vec.lanes; ++i) words[i] = i % 4 * 4 + i / 4;
    vec.move(order, g.constant(words));
}

Address ByteTaps::weights(const Gpr& b, int word, int v) const {
    return g.ptr[b + word * s.b_tap_stride + v * g.vector_bytes];
}

void ByteTaps::load_row(const Reg& to, const Gpr& a, int64_t row, const Presence& is_present) {
    if (!is_present(row)) return shifted ? vec.load_bits(to, zero) : vec.zero(to);
    const Address from = g.ptr[a + row * s.a_row_stride];
    if (!whole) g.vmovdqu8(to | g.k4 | g.T_z, from);
    whole ? g.vpermd(to, order, from) : g.vpermd(to, order, to);
    if (s.a_type == S8) g.vpxord(to, to, vec.int32(SIGNS));
}

void ByteTaps::multiply(const Gpr& a, const Gpr& b, const Presence& is_present) {
    const Generator::Scope scope(g);
    const int words = s.taps / 4 + 1;
    const auto row_of = [&](int m, int tap) { return m * s.stride + tap * s.dilation - s.padding; };
    std::map<int64_t, bool> read;                                                  // the rows that have a weight
    std::map<std::pair<int64_t, int64_t>, std::vector<std::pair<int, int>>> uses;  // (phase, first row) -> (m, word)
    for (int m = 0; m < acc.rows; ++m) {
        const int odd = static_cast<int>(m * s.stride / s.dilation % 2);
        for (int tap = 0; tap < s.taps; ++tap) read[row_of(m, tap)] = is_present(row_of(m, tap));
        for (int word = 0; 4 * word < s.taps + odd; ++word)
            uses[{m * s.stride % s.dilation, row_of(m, 4 * word - odd)}].emplace_back(m, odd * words + word);
    }

    // A pair is two rows, interleaved: the low and the high half of each 16 bytes.
    auto upper = vec.take(2), lower = vec.take(2);
    const Reg quad = g.reg();
    const auto load_pair = [&](const std::vector<Reg>& pair, int64_t row) {
        load_row(pair[1], a, row, [&](int64_t r) { return read[r]; });
        load_row(quad, a, row + s.dilation, [&](int64_t r) { return read[r]; });
        g.vpunpcklbw(pair[0], pair[1], quad);
        if (acc.vectors > 2) g.vpunpckhbw(pair[1], pair[1], quad);
    };
    int64_t lower_row = INT64_MIN;
    for (const auto& [place, users] : uses) {
        place.second == lower_row ? upper.swap(lower) : load_pair(upper, place.second);
        load_pair(lower, lower_row = place.second + 2 * s.dilation);
        for (int v = 0; v < acc.vectors; ++v) {
            v % 2 ? g.vpunpckhwd(quad, upper[v / 2], lower[v / 2]) : g.vpunpcklwd(quad, upper[v / 2], lower[v / 2]);
            for (const auto& [m, word] : users) vec.dot(DOT_U8S8, acc(m, v), quad, weights(b, word, v));
        }
    }
    if (!shifted) return;
    vec.load_bits(quad, zero);
    for (int v = 0; v < acc.vectors; ++v) {
        vec.load_bits(upper[0], excess + v * g.vector_bytes);
        for (int word = 0; 4 * word < s.taps; ++word) vec.dot(DOT_U8S8, upper[0], quad, weights(b, word, v));
        vec.store_bits(excess + v * g.vector_bytes, upper[0]);
    }
}

void ByteTaps::compensate() {
    for (int v = 0; shifted && v < acc.vectors; ++v) {
        vec.load_bits(order, excess + v * g.vector_bytes);
        for (int m = 0; m < acc.rows; ++m) vec.sub(acc(m, v), acc(m, v), order, true);
    }
}

}  // namespace dnnlx
