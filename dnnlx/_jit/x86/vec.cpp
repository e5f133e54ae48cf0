// The vector layer's registers, tails, arithmetic and shuffles.
#include "vec.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace dnnlx {

Vec::Vec(Generator& g, bool wide)
    : wide(wide),
      lanes(g.vector_bytes / (wide ? 8 : 4)),
      g(g),
      evex(g.isa >= AVX512),
      tail_mask_(g.local(32)),
      tail_count_(g.local(8)) {}

std::vector<Reg> Vec::take(int count) {
    std::vector<Reg> regs;
    while (count--) regs.push_back(g.reg());
    return regs;
}

Tile Vec::take_tile(int rows, int columns) {
    const int vectors = (columns + lanes - 1) / lanes;
    const Tile tile{rows, vectors, columns % lanes != 0, take(rows * vectors)};
    if (tile.tail) set_tail(columns % lanes);
    for (const Reg& r : tile.regs) zero(r);
    return tile;
}

void Vec::set_tail(int count) {
    static_tail_ = count;
    if (!evex) return;
    g.mov(g.spare, (1 << count) - 1);
    g.kmovw(g.k1, g.spare.cvt32());
}

void Vec::set_tail(const Gpr& count) {
    const Generator::Scope scope(g);
    static_tail_ = -1;
    g.mov(g.spare, lanes);
    g.cmp(count, g.spare);
    g.cmovl(g.spare, count);
    g.mov(g.qword[tail_count_], g.spare);
    const Reg mask = g.reg();
    std::vector<uint32_t> lane_of_word(g.vector_bytes / 4);
    for (size_t i = 0; i < lane_of_word.size(); ++i) lane_of_word[i] = !evex && wide ? i / 2 : i;
    g.vmovd(part(mask, 16), g.spare.cvt32());
    g.vpbroadcastd(mask, part(mask, 16));
    if (evex) return g.vpcmpgtd(g.k1, mask, g.constant(lane_of_word));
    g.vpcmpgtd(mask, mask, g.constant(lane_of_word));
    store_bits(tail_mask_, mask);
}

void Vec::set_window(const Gpr& first, int64_t count) {
    const Generator::Scope scope(g);
    static_tail_ = -1;
    std::vector<uint32_t> flipped_lane(g.vector_bytes /
                                       4);  // the sign bit turns a signed comparison into an unsigned one
    for (size_t i = 0; i < flipped_lane.size(); ++i) flipped_lane[i] = 0x80000000 + (!evex && wide ? i / 2 : i);
    const Reg column = g.reg(), limit = g.reg();
    g.vmovd(part(column, 16), first.cvt32());
    g.vpbroadcastd(column, part(column, 16));
    add(column, column, g.constant(flipped_lane), true);
    move(limit, int32(0x80000000 + count));
    if (evex) return g.vpcmpgtd(g.k1, limit, column);
    g.vpcmpgtd(column, limit, column);
    store_bits(tail_mask_, column);
}

void Vec::for_columns(const Gpr& column, const Source& n, int rest, const std::function<void(bool)>& body) {
    const Generator::Scope scope(g);
    const auto emit = [&](bool tail) {
        const Generator::Scope inner(g);
        body(tail);
    };
    const Gpr left = g.fetch(n);
    Label test, done;
    g.sub(left, column);
    g.jmp(test);
    const Label top = g.L();
    emit(false);
    g.add(column, lanes);
    g.L(test);
    g.sub(left, lanes);
    g.jge(top);
    if (!rest) return;
    g.add(left, lanes);
    g.jle(done);
    rest == ANY_REST ? set_tail(left) : set_tail(rest);
    emit(true);
    g.L(done);
}

Xbyak::Xmm Vec::part(const Reg& r, int64_t bytes) {
    if (bytes > 32) return r;
    return bytes > 16 ? Xbyak::Xmm(r.getIdx(), Reg::YMM, 256) : Xbyak::Xmm(r.getIdx());
}

Address Vec::real(double value) {
    std::vector<uint32_t> words(wide ? 2 : 1);
    const float single = static_cast<float>(value);
    wide ? std::memcpy(words.data(), &value, 8) : std::memcpy(words.data(), &single, 4);
    return g.constant(words);
}

void Vec::set(const Reg& to, double value, bool integer) {
    if (value == 0 && !std::signbit(value)) return zero(to);
    if (!integer) return move(to, real(value));
    const auto whole = static_cast<int64_t>(value);
    move(to, int32(halves ? (whole & 0xffff) * 0x10001 : whole));
}

void Vec::move(const Reg& to, const Source& from) {
    if (from.isMEM() || from.getIdx() != to.getIdx()) g.vmovups(to, from);
}

void Vec::add(const Reg& to, const Reg& a, const Source& b, bool integer) {
    if (integer && halves) return g.vpaddw(to, a, b);
    integer ? g.vpaddd(to, a, b) : wide ? g.vaddpd(to, a, b) : g.vaddps(to, a, b);
}

void Vec::sub(const Reg& to, const Reg& a, const Source& b, bool integer) {
    if (integer && halves) return g.vpsubw(to, a, b);
    integer ? g.vpsubd(to, a, b) : wide ? g.vsubpd(to, a, b) : g.vsubps(to, a, b);
}

void Vec::mul(const Reg& to, const Reg& a, const Source& b, bool integer) {
    if (integer && halves) return g.vpmullw(to, a, b);
    integer ? g.vpmulld(to, a, b) : wide ? g.vmulpd(to, a, b) : g.vmulps(to, a, b);
}

void Vec::div(const Reg& to, const Reg& a, const Source& b) { wide ? g.vdivpd(to, a, b) : g.vdivps(to, a, b); }

void Vec::min(const Reg& to, const Reg& a, const Source& b, bool integer) {
    integer ? g.vpminsd(to, a, b) : wide ? g.vminpd(to, a, b) : g.vminps(to, a, b);
}

void Vec::max(const Reg& to, const Reg& a, const Source& b, bool integer) {
    integer ? g.vpmaxsd(to, a, b) : wide ? g.vmaxpd(to, a, b) : g.vmaxps(to, a, b);
}

void Vec::fma(const Reg& to, const Reg& a, const Reg& b, const Reg& c) {
    if (to == a) return wide ? g.vfmadd213pd(to, b, c) : g.vfmadd213ps(to, b, c);
    if (to == b) return fma(to, b, a, c);
    move(to, c);
    dot(wide ? DOT_F64 : DOT_F32, to, a, b);
}

void Vec::abs(const Reg& to, const Reg& a) {
    g.vandps(to, a, wide ? g.constant({0xffffffff, 0x7fffffff}) : int32(0x7fffffff));
}

void Vec::sqrt(const Reg& to, const Reg& a) { wide ? g.vsqrtpd(to, a) : g.vsqrtps(to, a); }

void Vec::rough_rsqrt(const Reg& to, const Reg& a) {
    if (wide) throw Unsupported();
    evex ? g.vrsqrt14ps(to, a) : g.vrsqrtps(to, a);
}

void Vec::round(const Reg& to, const Reg& a) {
    constexpr int NEAREST_EVEN = 8;
    if (evex) return wide ? g.vrndscalepd(to, a, NEAREST_EVEN) : g.vrndscaleps(to, a, NEAREST_EVEN);
    wide ? g.vroundpd(to, a, NEAREST_EVEN) : g.vroundps(to, a, NEAREST_EVEN);
}

// A small integer added to 2^mantissa_bits lands in the low bits of the mantissa.
void Vec::pow2(const Reg& to, const Reg& a) {
    add(to, a, real(wide ? 0x1p52 + 1023 : 0x1p23 + 127));
    wide ? g.vpsllq(to, to, 52) : g.vpslld(to, to, 23);
}

void Vec::exponent(const Reg& to, const Reg& a) {
    wide ? g.vpsrlq(to, a, 52) : g.vpsrld(to, a, 23);
    g.vorps(to, to, real(wide ? 0x1p52 : 0x1p23));
    sub(to, to, real(wide ? 0x1p52 + 1023 : 0x1p23 + 127));
}

void Vec::select(const Reg& to, const Reg& a, Comparison is, const Source& b, const Reg& then, const Reg& otherwise) {
    if (evex) {
        wide ? g.vcmppd(g.k2, a, b, is) : g.vcmpps(g.k2, a, b, is);
        return wide ? g.vblendmpd(to | g.k2, otherwise, then) : g.vblendmps(to | g.k2, otherwise, then);
    }
    const Generator::Scope scope(g);
    const Reg mask = g.reg();
    wide ? g.vcmppd(mask, a, b, is) : g.vcmpps(mask, a, b, is);
    g.vblendvps(to, otherwise, then, mask);
}

void Vec::add_where_less(const Reg& acc, const Source& x, const Reg& a, const Reg& b) {
    if (evex) {
        wide ? g.vcmppd(g.k2, a, b, LESS) : g.vcmpps(g.k2, a, b, LESS);
        return add(acc | g.k2, acc, x);
    }
    const Generator::Scope scope(g);
    const Reg term = g.reg();
    wide ? g.vcmppd(term, a, b, LESS) : g.vcmpps(term, a, b, LESS);
    g.vandps(term, term, x);
    add(acc, acc, term);
}

void Vec::max_packed(const Reg& acc, const Reg& x, Type type) {
    if (size_of(type) == 1) return type == U8 ? g.vpmaxub(acc, acc, x) : g.vpmaxsb(acc, acc, x);
    type == U16 ? g.vpmaxuw(acc, acc, x) : g.vpmaxsw(acc, acc, x);
}

void Vec::dot(Dot kind, const Reg& acc, const Reg& a, const Source& b) {
    const bool vnni = g.isa == AVX2_VNNI || g.isa >= AVX512_VNNI;
    const auto encoding = evex ? Xbyak::EvexEncoding : Xbyak::VexEncoding;
    if (kind == DOT_F32) return g.vfmadd231ps(acc, a, b);
    if (kind == DOT_F64) return g.vfmadd231pd(acc, a, b);
    if (kind == DOT_BF16 && g.isa >= AVX512_BF16) return g.vdpbf16ps(acc, a, b);
    if (kind == DOT_U8S8 && vnni) return g.vpdpbusd(acc, a, b, encoding);
    if (kind != DOT_S16) throw Unsupported();
    if (vnni) return g.vpdpwssd(acc, a, b, encoding);
    const Generator::Scope scope(g);
    const Reg products = g.reg();
    g.vpmaddwd(products, a, b);
    g.vpaddd(acc, acc, products);
}

void Vec::permute(const Reg& to, const Reg& from, const std::vector<int>& sources) {
    const Generator::Scope scope(g);
    const int words = g.vector_bytes / 4;
    std::vector<int> indices(words);
    for (int i = 0; i < words; ++i) indices[i] = wide ? 2 * sources[i / 2] + i % 2 : sources[i];
    int chosen = 0, pattern = 0;
    bool within_quads = true;
    for (int i = 0; i < words; ++i) {
        chosen |= (indices[i] >= 0) << i;
        within_quads &= indices[i] >= 0 && indices[i] == i / 4 * 4 + indices[i % 4] % 4;
        pattern |= (indices[i] & 3) << 2 * (i % 4);
    }
    if (within_quads) return g.vshufps(to, from, from, static_cast<uint8_t>(pattern));
    const Reg order = g.reg();
    move(order, g.constant({indices.begin(), indices.end()}));
    if (chosen == (1 << words) - 1) return g.vpermps(to, order, from);
    if (evex) {
        g.mov(g.spare, chosen);
        g.kmovw(g.k2, g.spare.cvt32());
        return g.vpermps(to | g.k2, order, from);
    }
    g.vpermps(order, order, from);
    g.vblendps(to, to, order, static_cast<uint8_t>(chosen));
}

void Vec::shuffle(const Reg& to, const Reg& from, const std::function<int(int)>& source_of_lane) {
    std::vector<int> sources(lanes);
    for (int i = 0; i < lanes; ++i) sources[i] = source_of_lane(i);
    permute(to, from, sources);
}

void Vec::repeat_part(const Reg& to, const Reg& from, int part, int parts) {
    const int width = lanes / parts;
    if (parts > 2) return shuffle(to, from, [&](int i) { return part * width + i % width; });
    evex ? g.vshuff32x4(to, from, from, part ? 0xee : 0x44) : g.vperm2f128(to, from, from, part ? 0x11 : 0x00);
}

// A bit for each 32 bits.
int Vec::words_of_part(int part, int parts) const {
    const int words = lanes / parts << wide;
    return ((1 << words) - 1) << part * words;
}

void Vec::prepare_parts(int parts) {
    for (int part = 1; evex && part < parts; ++part) {
        g.mov(g.spare, words_of_part(part, parts));
        g.kmovw(Xbyak::Opmask(4 + part), g.spare.cvt32());
    }
}

void Vec::take_part(const Reg& to, const Reg& from, int part, int parts) {
    if (evex) return g.vblendmps(to | Xbyak::Opmask(4 + part), to, from);
    g.vblendps(to, to, from, static_cast<uint8_t>(words_of_part(part, parts)));
}

Vec::Picks Vec::take_picks(const RegExp& bytes) {
    const Picks picks{g.reg(), evex ? Reg() : g.reg()};
    g.vpmovsxbd(picks.words, g.ptr[bytes]);
    evex ? g.vpmovd2m(g.k2, picks.words) : g.vpsrad(picks.present, picks.words, 31);
    return picks;
}

void Vec::pick(const Reg& to, const std::vector<Reg>& from, const Picks& picks) {
    if (from.size() > (evex ? 2 : 1)) throw Unsupported();
    if (from.size() == 2) {
        move(to, picks.words);
        return g.vpermi2ps(to | g.k2 | g.T_z, from[0], from[1]);
    }
    g.vpermps(evex ? to | g.k2 | g.T_z : to, picks.words, from[0]);
    if (!evex) g.vandps(to, to, picks.present);
}

void Vec::shift(const Reg& to, const Reg& low, const Reg& high, int count) {
    const auto bytes = static_cast<uint8_t>(count * g.vector_bytes / lanes);
    if (evex) return g.valignd(to, high, low, bytes / 4);
    g.vperm2f128(to, low, high, 0x21);
    if (bytes < 16) g.vpalignr(to, to, low, bytes);
    if (bytes > 16) g.vpalignr(to, high, to, bytes - 16);
}

void Vec::weave(const Reg& a, const Reg& b) {
    const Generator::Scope scope(g);
    const Reg low = g.reg();
    if (!evex) {
        wide ? g.vunpcklpd(low, a, b) : g.vunpcklps(low, a, b);
        wide ? g.vunpckhpd(b, a, b) : g.vunpckhps(b, a, b);
        return g.vinsertf128(a, low, part(b, 16), 1), g.vperm2f128(b, low, b, 0x31);
    }
    const Reg high = g.reg();
    for (const int half : {0, 1}) {
        std::vector<uint32_t> words(16);
        for (int i = 0; i < 16; ++i)
            words[i] = (i >> wide) % 2 * 16 + 8 * half + ((i >> wide) / 2 << wide) + (i & wide);
        move(half ? high : low, g.constant(words));
        g.vpermi2ps(half ? high : low, a, b);
    }
    move(a, low), move(b, high);
}

// Each round pairs the registers whose numbers differ in one bit, and sorts their lanes by one bit.
void Vec::transpose(std::vector<Reg>& rows, Reg& extra) {
    const auto sort_pairs = [&](int bit, const std::function<void(const Reg&, const Reg&, const Reg&, bool)>& pick) {
        for (int i = 0; i < lanes; ++i) {
            if (i & bit) continue;
            pick(extra, rows[i], rows[i + bit], false);
            pick(rows[i + bit], rows[i], rows[i + bit], true);
            std::swap(extra, rows[i]);
        }
    };
    const int quad = wide ? 2 : 4;  // lanes in 128 bits
    for (int bit = quad / 2; bit; bit /= 2)
        sort_pairs(bit, [&](auto& to, auto& a, auto& b, bool high) {
            if (wide) return high ? g.vunpckhpd(to, a, b) : g.vunpcklpd(to, a, b);
            high ? g.vunpckhps(to, a, b) : g.vunpcklps(to, a, b);
        });
    for (int bit = quad; bit < lanes; bit *= 2)
        sort_pairs(bit, [&](auto& to, auto& a, auto& b, bool high) {
            evex ? g.vshuff32x4(to, a, b, high ? 0xdd : 0x88) : g.vperm2f128(to, a, b, high ? 0x31 : 0x20);
        });
}

void Vec::reduce(const Reg& r, const std::function<void(const Reg&)>& combine) {
    const Generator::Scope scope(g);
    const Reg other = g.reg();
    for (int distance = g.vector_bytes / 2; distance >= (wide ? 8 : 4); distance /= 2) {
        if (distance < 16) g.vshufps(other, r, r, distance == 8 ? 0x4e : 0xb1);
        if (distance >= 16)
            evex ? g.vshuff32x4(other, r, r, distance == 32 ? 0x4e : 0xb1) : g.vperm2f128(other, r, r, 1);
        combine(other);
    }
}

}  // namespace dnnlx
