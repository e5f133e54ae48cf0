#include "byte_taps.hpp"

namespace dnnlx {

constexpr uint32_t SIGNS = 0x80808080;

ByteTaps::ByteTaps(Generator& g, Vec& vec, const BrdgmmSpec& spec, const Tile& acc, int columns)
    : shifted(spec.zero_points || spec.a_type == S8),
      g(g),
      vec(vec),
      s(spec),
      acc(acc),
      columns(columns),
      zero(g.local(g.vector_bytes)),
      excess(g.local(VECTORS * g.vector_bytes)),
      order(g.reg()) {
    if (columns < g.vector_bytes) {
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

Address ByteTaps::weights(const Gpr& b, int line, int word, int v) const {
    return g.ptr[b + line * s.lines.b_step + word * s.b_tap_stride + v * g.vector_bytes];
}

void ByteTaps::load_row(const Reg& to, const RegExp& from, bool present) {
    if (!present) return shifted ? vec.load_bits(to, zero) : vec.zero(to);
    const bool whole = columns == g.vector_bytes;
    if (columns == 16 || columns == 32) {  // a masked load would be as slow as a whole one across cache lines
        g.vmovups(columns == 16 ? Xbyak::Xmm(to.getIdx()) : Xbyak::Ymm(to.getIdx()), g.ptr[from]);
    } else if (!whole) {
        g.vmovdqu8(to | g.k4 | g.T_z, g.ptr[from]);
    }
    whole ? g.vpermd(to, order, g.ptr[from]) : g.vpermd(to, order, to);
    if (s.a_type == S8) g.vpxord(to, to, vec.int32(SIGNS));
}

void ByteTaps::multiply(const Gpr& a, const Gpr& b, const Line& line, const Presence& is_present) {
    const Generator::Scope scope(g);
    const int words = s.taps / 4 + 1, rows = acc.rows / s.lines.outputs;
    const auto row_of = [&](int m, int tap) { return m * s.stride + tap * s.dilation - s.padding; };
    std::map<int64_t, bool> read;                                                  // the rows that have a weight
    std::map<std::pair<int64_t, int64_t>, std::vector<std::pair<int, int>>> uses;  // (phase, first row) -> (m, word)
    for (int m = 0; m < rows; ++m) {
        const int odd = static_cast<int>(m * s.stride / s.dilation % 2);
        for (int tap = 0; is_present && tap < s.taps; ++tap) read[row_of(m, tap)] = is_present(row_of(m, tap));
        for (int word = 0; 4 * word < s.taps + odd; ++word)
            uses[{m * s.stride % s.dilation, row_of(m, 4 * word - odd)}].emplace_back(m, odd * words + word);
    }

    // A pair is two rows, interleaved: the low and the high half of each 16 bytes.
    auto upper = vec.take(2), lower = vec.take(2);
    const Reg quad = g.reg();
    const auto load_pair = [&](const std::vector<Reg>& pair, int64_t row) {
        const RegExp from = a + line.index * s.lines.a_step + row * s.a_row_stride;
        load_row(pair[1], from, read[row]);
        load_row(quad, from + s.dilation * s.a_row_stride, read[row + s.dilation]);
        g.vpunpcklbw(pair[0], pair[1], quad);
        if (acc.vectors > 2) g.vpunpckhbw(pair[1], pair[1], quad);
    };
    int64_t lower_row = INT64_MIN;
    if (!is_present) vec.load_bits(quad, zero);
    for (const auto& [place, users] : uses) {
        if (is_present) place.second == lower_row ? upper.swap(lower) : load_pair(upper, place.second);
        if (is_present) load_pair(lower, lower_row = place.second + 2 * s.dilation);
        for (int v = 0; v < acc.vectors; ++v) {
            const Reg &first = upper[v / 2], &second = lower[v / 2];
            if (is_present) v % 2 ? g.vpunpckhwd(quad, first, second) : g.vpunpcklwd(quad, first, second);
            for (const auto& [h, k] : line.users)
                for (const auto& [m, word] : users)
                    vec.dot(DOT_U8S8, acc(h * rows + m, v), quad, weights(b, k, word, v));
        }
    }
}

void ByteTaps::count_zeros(const Gpr& b) {
    if (!shifted) return;
    const Generator::Scope scope(g);
    const Reg zeros = g.reg(), sum = g.reg();
    vec.load_bits(zeros, zero);
    for (int v = 0; v < acc.vectors; ++v) {
        vec.load_bits(sum, excess + v * g.vector_bytes);
        for (int k = 0; k < s.lines.taps; ++k)
            for (int word = 0; 4 * word < s.taps; ++word) vec.dot(DOT_U8S8, sum, zeros, weights(b, k, word, v));
        vec.store_bits(excess + v * g.vector_bytes, sum);
    }
}

void ByteTaps::compensate() {
    for (int v = 0; shifted && v < acc.vectors; ++v) {
        vec.load_bits(order, excess + v * g.vector_bytes);
        for (int m = 0; m < acc.rows; ++m) vec.sub(acc(m, v), acc(m, v), order, true);
    }
}

}  // namespace dnnlx
