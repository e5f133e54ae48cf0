#include "fixed_vec.hpp"

#include "dnnlx/resample.hpp"

namespace dnnlx {

FixedVec::FixedVec(Generator& g, bool)
    : lanes(g.vector_bytes / 2),
      g(g),
      words(g, false),
      evex(g.isa >= AVX512),
      staged(g.local(32)),
      tail_count(g.variable()) {
    if (!evex) return;
    for (const uint32_t value : {1 << FRACTION_BITS, 1, 1 << (15 - FRACTION_BITS)})
        words.move(rounding.emplace_back(g.reg()), every(value));
}

void FixedVec::set_tail(int count) {
    known_tail = count;
    if (!evex) return;
    g.mov(g.spare, (1u << count) - 1);
    g.kmovd(g.k1, g.spare.cvt32());
}

void FixedVec::set_tail(const Gpr& count) {
    known_tail = 0;
    if (!evex) return g.mov(tail_count, count);
    g.mov(g.spare, -1);
    g.bzhi(g.spare, g.spare, count);
    g.kmovd(g.k1, g.spare.cvt32());
}

void FixedVec::copy_tail(const RegExp& array, int size, bool in) {
    const Generator::Scope scope(g);
    const Gpr address = g.gpr(), left = g.fetch(tail_count);
    const Xbyak::Xmm piece(g.reg().getIdx());
    g.lea(address, g.ptr[array]);
    for (int bytes = size; bytes < lanes * size; bytes *= 2) {  // from the end, a piece for each bit of the count
        Label absent;
        g.test(left, bytes / size);
        g.jz(absent);
        g.sub(left, bytes / size);
        const Address outside = g.ptr[address + left * size], inside = g.ptr[staged + left * size];
        const Address &from = in ? outside : inside, &to = in ? inside : outside;
        switch (bytes) {
            case 1: g.vpbroadcastb(piece, from), g.vpextrb(to, piece, 0); break;
            case 2: g.vpbroadcastw(piece, from), g.vpextrw(to, piece, 0); break;
            case 4: g.vmovd(piece, from), g.vmovd(to, piece); break;
            case 8: g.vmovq(piece, from), g.vmovq(to, piece); break;
            default: g.vmovdqu(piece, from), g.vmovdqu(to, piece);
        }
        g.L(absent);
    }
}

void FixedVec::load(const Reg& to, const RegExp& from, Type type, bool, bool tail) {
    if (type == S16) return load_bits(to, from);
    const auto widen = [&](const Reg& target, const Vec::Source& bytes) {
        type == U8 ? g.vpmovzxbw(target, bytes) : g.vpmovsxbw(target, bytes);
        g.vpsllw(to, to, FRACTION_BITS);
    };
    if (!tail || evex) return widen(tail ? to | g.k1 | g.T_z : to, g.ptr[from]);
    if (known_tail) return words.load_bytes(to, from, known_tail), widen(to, Vec::part(to, 16));
    copy_tail(from, 1, true), widen(to, g.ptr[staged]);
}

// The product rounds half up, so one unit comes off first where the integer part is even.
void FixedVec::round(const Reg& r) {
    const Generator::Scope scope(g);
    if (evex) {
        g.vptestnmw(g.k2, r, rounding[0]);
        g.vpsubw(r | g.k2, r, rounding[1]);
        return mul(r, r, rounding[2]);
    }
    const Reg even = g.reg();
    g.vpsrlw(even, r, FRACTION_BITS);
    g.vpandn(even, even, every(1));
    g.vpsubw(r, r, even);
    mul(r, r, every(1 << (15 - FRACTION_BITS)));
}

// Stores the low half of a vector of bytes.
void FixedVec::store_bytes(const RegExp& to, const Reg& from, bool tail) {
    if (evex) return g.vmovdqu8(tail ? g.ptr[to] | g.k1 : g.ptr[to], Xbyak::Ymm(from.getIdx()));
    if (tail && known_tail) return words.store_bytes(to, from, known_tail);
    g.vmovdqu(g.ptr[tail ? staged : to], Xbyak::Xmm(from.getIdx()));
    if (tail) copy_tail(to, 1, false);
}

void FixedVec::store(const RegExp& to, const Tile& tile, int m, Type type, bool stream) {
    for (int v = 0; v < tile.vectors; ++v) {
        const Reg& r = tile(m, v);
        const RegExp at = to + v * lanes * size_of(type);
        if (type == S16 && !tile.is_tail(v)) {
            words.store_bits(at, r);
        } else if (type == S16 && evex) {
            g.vmovdqu16(g.ptr[at] | g.k1, r);
        } else if (type == S16 && known_tail) {
            words.store_bytes(at, r, 2 * known_tail);
        } else if (type == S16) {
            words.store_bits(staged, r);
            copy_tail(at, 2, false);
        } else {
            const bool pair = v + 1 < tile.vectors - tile.tail;
            const Reg& second = tile(m, v + pair);
            round(r);
            if (pair) round(second);
            type == U8 ? g.vpackuswb(r, r, second) : g.vpacksswb(r, r, second);
            words.order_packed(r, 2);
            pair ? words.store_whole(at, r, stream) : store_bytes(at, r, tile.is_tail(v));
            v += pair;
        }
    }
}

void FixedVec::dot(Dot, const Reg& acc, const Reg& a, const Vec::Source& b) {
    const Generator::Scope scope(g);
    const Reg product = g.reg();
    mul(product, a, b);
    g.vpaddw(acc, acc, product);
}

// AVX2 shuffles bytes within halves, so both hold all of a window of bytes.
void FixedVec::load_window(const Reg& to, const RegExp& from, Type type) {
    window_type = evex ? S16 : type;
    window_type == S16 ? load(to, from, type, false) : g.vbroadcasti128(to, g.ptr[from]);
}

// From a window of words, AVX2's `words` serves the lanes whose pick is in their own half, and `present` the others.
Vec::Picks FixedVec::take_picks(const RegExp& bytes) {
    const Vec::Picks picks{g.reg(), evex ? Reg() : g.reg()};
    g.vpmovzxbw(picks.words, g.ptr[bytes]);
    if (evex) return picks;
    if (window_type != S16) {  // the pick into the high byte, and zero into the low one
        g.vpsllw(picks.words, picks.words, 8);
        g.vpxor(picks.words, picks.words, every(0x8080));
        return picks;
    }
    g.vpand(picks.words, picks.words, every(lanes - 1));
    g.vpmullw(picks.words, picks.words, every(0x0202));
    constexpr uint32_t LOW = 0x01000100, HIGH = LOW | 0x10101010;
    g.vpxor(picks.words, picks.words, g.constant({LOW, LOW, LOW, LOW, HIGH, HIGH, HIGH, HIGH}));
    g.vpaddb(picks.words, picks.words, every(0x7070));
    g.vpxor(picks.present, picks.words, every(0x8080));
    return picks;
}

void FixedVec::pick(const Reg& to, const std::vector<Reg>& from, const Vec::Picks& picks) {
    if (from.size() > (evex ? 2 : 1)) throw Unsupported();
    if (from.size() == 2) {
        move(to, picks.words);
        return g.vpermi2w(to, from[0], from[1]);
    }
    if (evex) return g.vpermw(to, picks.words, from[0]);
    if (window_type != S16) {
        g.vpshufb(to, from[0], picks.words);
        return window_type == U8 ? g.vpsrlw(to, to, 8 - FRACTION_BITS) : g.vpsraw(to, to, 8 - FRACTION_BITS);
    }
    const Generator::Scope scope(g);
    const Reg other = g.reg();
    g.vpermq(other, from[0], 0x4e);
    g.vpshufb(other, other, picks.present);
    g.vpshufb(to, from[0], picks.words);
    g.vpor(to, to, other);
}

}  // namespace dnnlx
