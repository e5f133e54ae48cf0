// The vector layer's loads and stores, with their conversions.
#include <algorithm>

#include "vec.hpp"

namespace dnnlx {

constexpr int DENORMAL = 0x20;  // a class of vfpclassps

// Cuts fewer than 32 bytes into powers of two, the largest first: body(offset, size).
static void for_pieces(int bytes, const std::function<void(int, int)>& body) {
    for (int size = 16; size; size /= 2)
        if (bytes & size) body(bytes & -2 * size, size);
}

// A piece lies at a multiple of its size within the 16 bytes of `x`.
static void load_piece(Generator& g, const Xbyak::Xmm& x, const RegExp& from, int offset, int size) {
    const Address at = g.ptr[from + offset];
    const int index = offset % 16 / size;
    if (size >= 4) return size == 8 ? g.vmovq(x, g.qword[from + offset]) : g.vpinsrd(x, x, at, index);
    size == 2 ? g.vpinsrw(x, x, at, index) : g.vpinsrb(x, x, at, index);
}

static void store_piece(Generator& g, const RegExp& to, const Xbyak::Xmm& x, int offset, int size) {
    const int index = offset % 16 / size;
    if (size == 16) return g.vmovups(g.ptr[to + offset], x);
    if (size == 8) return index ? g.vmovhps(g.ptr[to + offset], x) : g.vmovq(g.qword[to + offset], x);
    if (size == 4) return index ? g.vpextrd(g.ptr[to + offset], x, index) : g.vmovd(g.ptr[to + offset], x);
    size == 2 ? g.vpextrw(g.ptr[to + offset], x, index) : g.vpextrb(g.ptr[to + offset], x, index);
}

// The narrowest register that holds the tail, so that its moves straddle the fewest cache lines.
Xbyak::Xmm Vec::moved_part(const Reg& r, bool tail) const {
    const int bytes = tail ? static_tail_ * g.vector_bytes / lanes : 0;
    return part(r, bytes > 0 ? bytes : g.vector_bytes);
}

bool Vec::tail_fills(const Xbyak::Xmm& r) const {
    return static_tail_ * g.vector_bytes / lanes == (r.isXMM() ? 16 : 32);
}

void Vec::load_tail_mask(const Reg& to) {
    if (static_tail_ < 0) return load_bits(to, tail_mask_);
    std::vector<uint32_t> words(8, 0);
    std::fill_n(words.begin(), std::min(static_tail_ * 8 / lanes, 8), ~0u);
    move(to, g.constant(words));
}

void Vec::load_bits(const Reg& to, const RegExp& from, bool tail) {
    const Xbyak::Xmm x = moved_part(to, tail);
    if (!tail || tail_fills(x)) return g.vmovups(x, g.ptr[from]);
    if (evex) return wide ? g.vmovupd(x | g.k1 | g.T_z, g.ptr[from]) : g.vmovups(x | g.k1 | g.T_z, g.ptr[from]);
    if (const int bytes = static_tail_ * g.vector_bytes / lanes; bytes == 4 || bytes == 8)
        return bytes == 4 ? g.vmovss(x, g.dword[from]) : g.vmovsd(x, g.qword[from]);
    load_tail_mask(to);
    g.vmaskmovps(x, x, g.ptr[from]);
}

void Vec::store_bits(const RegExp& to, const Reg& from, bool tail) {
    const Xbyak::Xmm x = moved_part(from, tail);
    if (!tail || tail_fills(x)) return g.vmovups(g.ptr[to], x);
    if (evex) return wide ? g.vmovupd(g.ptr[to] | g.k1, x) : g.vmovups(g.ptr[to] | g.k1, x);
    // AVX2's masked store takes 12 cycles on Zen 3.
    static_tail_ < 0 ? store_told_tail(to, from) : store_bytes(to, from, static_tail_ * g.vector_bytes / lanes);
}

void Vec::store_told_tail(const RegExp& to, const Reg& from) {
    const Generator::Scope scope(g);
    const int half = lanes / 2, size = 16 / half;
    const Xbyak::Xmm low = part(from, 16), high = part(g.reg(), 16);
    Label short_of_half, done;
    g.cmp(g.qword[tail_count_], half);
    g.jl(short_of_half);
    store_piece(g, to, low, 0, 16);
    g.vextractf128(high, from, 1);
    for_tail_lanes(half, lanes, [&](int i) { store_piece(g, to, high, i * size, size); });
    g.jmp(done);
    g.L(short_of_half);
    for_tail_lanes(0, half - 1, [&](int i) { store_piece(g, to, low, i * size, size); });
    g.L(done);
}

void Vec::load_bytes(const Reg& to, const RegExp& from, int bytes) {
    const Xbyak::Xmm last = part(to, 16);
    zero(to);
    for_pieces(bytes % 16, [&](int offset, int size) { load_piece(g, last, from, (bytes & 16) + offset, size); });
    if (bytes < 16) return;
    g.vinserti128(to, to, last, 1);
    g.vinserti128(to, to, g.ptr[from], 0);
}

void Vec::store_bytes(const RegExp& to, const Reg& from, int bytes) {
    const Generator::Scope scope(g);
    const Xbyak::Xmm low = part(from, 16), high = bytes > 16 ? part(g.reg(), 16) : low;
    if (bytes > 16) g.vextractf128(high, from, 1);
    for_pieces(bytes, [&](int offset, int size) { store_piece(g, to, offset < 16 ? low : high, offset, size); });
}

void Vec::broadcast_bits(const Reg& to, const RegExp& from) {
    wide ? g.vbroadcastsd(to, g.ptr[from]) : g.vbroadcastss(to, g.ptr[from]);
}

void Vec::broadcast_double(const Reg& to, const RegExp& from) {
    if (wide) return broadcast_bits(to, from);
    const auto x = part(to, 16);
    g.vmovsd(x, g.qword[from]);
    g.vcvtsd2ss(x, x, x);
    g.vbroadcastss(to, x);
}

// With AVX2, the lanes in [first, end) of a tail that the call tells, one by one.
void Vec::for_tail_lanes(int first, int end, const std::function<void(int)>& body) {
    Label done;
    for (int i = first; i < end; ++i) {
        g.cmp(g.qword[tail_count_], i);
        g.jle(done);
        body(i);
    }
    g.L(done);
}

void Vec::widen(const Reg& to, const Source& from, Type type, bool tail) {
    switch (type) {
        case F32: return g.vcvtps2pd(masked(to, tail), from);
        case S32: return g.vcvtdq2pd(masked(to, tail), from);
        case F16: return g.vcvtph2ps(masked(to, tail), from);
        case S16: return g.vpmovsxwd(masked(to, tail), from);
        case S8: return g.vpmovsxbd(masked(to, tail), from);
        case U8: return g.vpmovzxbd(masked(to, tail), from);
        default: return g.vpmovzxwd(masked(to, tail), from);
    }
}

void Vec::to_lanes(const Reg& r, Type type, bool integer) {
    if (wide ? size_of(type) < 4 || integer : type == F64 || (integer && !is_integer(type))) throw Unsupported();
    if (type == BF16) g.vpslld(r, r, 16);
    if (is_integer(type) && !integer && !wide) g.vcvtdq2ps(r, r);
}

// The permutation takes its zeros from the register's empty half.
void Vec::hold_widening() {
    if (!evex || wide) return;
    std::vector<uint32_t> words(lanes);
    for (int i = 0; i < lanes; ++i) words[i] = i << 16 | lanes;
    move(widening_.emplace(g.reg()), g.constant(words));
}

void Vec::load(const Reg& to, const RegExp& from, Type type, bool integer, bool tail) {
    const int size = size_of(type);
    if (type == BF16 && widening_) {
        const Xbyak::Ymm half(to.getIdx());
        g.vmovdqu16(tail ? half | g.k1 | g.T_z : half, g.ptr[from]);
        return g.vpermw(to, *widening_, to);
    }
    if (size * lanes >= g.vector_bytes) {
        load_bits(to, from, tail);
    } else if (evex || !tail) {
        widen(to, g.ptr[from], type, tail);
    } else {
        const auto x = part(to, 16);
        load_bytes(to, from, std::max(static_tail_, 0) * size);
        if (static_tail_ < 0) for_tail_lanes(0, lanes, [&](int i) { load_piece(g, x, from, i * size, size); });
        widen(to, x, type, false);
    }
    to_lanes(to, type, integer);
}

void Vec::broadcast(const Reg& to, const RegExp& from, Type type, bool integer) {
    const int size = size_of(type);
    if (size * lanes >= g.vector_bytes) {
        broadcast_bits(to, from);
    } else if (type == F16 && g.isa >= AVX512_FP16) {
        g.vcvtph2psx(to, g.ptr_b[from]);
    } else {
        const auto narrow = part(to, size * lanes);
        const Address at = g.ptr[from];
        size == 1 ? g.vpbroadcastb(narrow, at) : size == 2 ? g.vpbroadcastw(narrow, at) : g.vpbroadcastd(narrow, at);
        widen(to, narrow, type, false);
    }
    to_lanes(to, type, integer);
}

void Vec::zero_nan(const Reg& r) {
    const Generator::Scope scope(g);
    constexpr int ORDERED = 0x07;
    if (evex) {
        wide ? g.vcmppd(g.k2, r, r, ORDERED) : g.vcmpps(g.k2, r, r, ORDERED);
        return wide ? g.vmovapd(r | g.k2 | g.T_z, r) : g.vmovaps(r | g.k2 | g.T_z, r);
    }
    const Reg ordered = g.reg();
    wide ? g.vcmppd(ordered, r, r, ORDERED) : g.vcmpps(ordered, r, r, ORDERED);
    g.vandps(r, r, ordered);
}

// Leaves int32 values within the range of `type`.
void Vec::to_int32(const Reg& r, Type type, bool integer) {
    const Generator::Scope scope(g);
    const bool is_signed = type != U8 && type != U16;
    const int64_t span = int64_t{1} << 8 * size_of(type), low = is_signed ? -span / 2 : 0, high = low + span - 1;
    if (!integer && is_signed) zero_nan(r);
    if (type != S32 || wide) {
        max(r, r, integer ? int32(low) : real(low), integer);
        min(r, r, integer ? int32(high) : real(high), integer);
        if (!integer) wide ? g.vcvtpd2dq(part(r, 4 * lanes), r) : g.vcvtps2dq(r, r);
    } else if (!integer) {  // the conversion gives the lowest int32 for an overflow either way
        const Reg converted = g.reg(), highest = g.reg();
        g.vcvtps2dq(converted, r);
        move(highest, int32(high));
        select(r, r, LESS, real(0x1p31), converted, highest);
    }
}

// Stores the first `lanes` elements of `size` bytes.
void Vec::store_part(const RegExp& to, const Reg& from, int size, bool tail) {
    const auto x = part(from, size * lanes);
    const Address whole = evex && tail ? g.ptr[to] | g.k1 : g.ptr[to];
    if (evex) return size == 2 ? g.vmovdqu16(whole, x) : g.vmovups(whole, x);
    if (!tail) return store_piece(g, to, x, 0, size * lanes);
    if (static_tail_ >= 0) return store_bytes(to, from, static_tail_ * size);
    for_tail_lanes(0, lanes, [&](int i) { store_piece(g, to, x, i * size, size); });
}

void Vec::store_low_bits(const RegExp& to, const Reg& from, int size, bool tail) {
    if (evex) {
        const Address address = tail ? g.ptr[to] | g.k1 : g.ptr[to];
        const auto words = part(from, 4 * lanes);
        return size == 1 ? g.vpmovdb(address, words) : g.vpmovdw(address, words);
    }
    g.vpshufb(from, from, size == 1 ? int32(0x0c080400) : g.constant({0x05040100, 0x0d0c0908}));
    if (size == 1 && !wide) permute(from, from, {0, 4, 0, 4, 0, 4, 0, 4});
    if (size == 2 && !wide) g.vpermq(from, from, 0x08);
    store_part(to, from, size, tail);
}

// To 14 digits, which float32 holds exactly. A second rounding to 16 bits then gives what a single one would.
void Vec::round_to_odd(const Reg& r) {
    const Generator::Scope scope(g);
    const Reg inexact = g.reg();
    const Address dropped = g.constant({0xffffffff, 0x7f});
    g.vandps(inexact, r, dropped);
    g.vpaddq(inexact, inexact, dropped);
    g.vorps(r, r, inexact);
    g.vandps(r, r, g.constant({0, 0xffffff80}));
}

// Leaves the bits in the low half of each lane.
void Vec::round_to_bfloat16(const Reg& r) {
    const Generator::Scope scope(g);
    const Reg rounded = g.reg();
    g.vpsrld(rounded, r, 16);
    g.vandps(rounded, rounded, int32(1));
    add(rounded, rounded, int32(0x7fff), true);
    add(rounded, rounded, r, true);
    const Reg quiet = g.reg();
    g.vorps(quiet, r, int32(0x00400000));
    select(r, r, UNORDERED, r, quiet, rounded);
    g.vpsrld(r, r, 16);
}

// With AVX2, for values that are not NaN. Rounding both vectors' halves at once takes half the instructions.
void Vec::pack_bfloat16(const Reg& low, const Reg& high) {
    const Generator::Scope scope(g);
    const Reg dropped = g.reg();
    move(dropped, g.constant({0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a}));
    for (const Reg& r : {low, high}) g.vpshufb(r, r, dropped);
    g.vpunpcklqdq(dropped, low, high);
    g.vpunpckhqdq(low, low, high);
    g.vpand(high, low, int32(0x00010001));
    g.vpor(dropped, dropped, high);  // an odd value's tie is now above half
    g.vpavgw(dropped, dropped, int32(0x7ffe7ffe));
    g.vpsrlw(dropped, dropped, 15);
    g.vpaddw(low, low, dropped);
    order_packed(low, 2);
}

void Vec::store_bfloat16(const RegExp& to, const Reg& from, bool tail) {
    const Generator::Scope scope(g);
    Label emulate, done;
    if (g.isa >= AVX512_BF16) {  // the instruction flushes denormals, so a vector that holds one goes the long way
        g.vfpclassps(g.k2, from, DENORMAL);
        g.kortestw(g.k2, g.k2);
        g.jnz(emulate);
        g.vcvtneps2bf16(part(from, 32), from);
        store_part(to, from, 2, tail);
        g.jmp(done);
    }
    g.L(emulate);
    Vec(g, false).round_to_bfloat16(from);
    store_low_bits(to, from, 2, tail);
    g.L(done);
}

void Vec::store(const RegExp& to, const Reg& from, Type type, bool integer, bool tail, bool stream) {
    if (wide ? integer : type == F64) throw Unsupported();
    if (wide && (type == F16 || type == BF16)) round_to_odd(from);
    if (wide && type != F64 && !is_integer(type)) g.vcvtpd2ps(part(from, 4 * lanes), from);
    if (evex && type == U8 && !integer && !wide) {  // both conversions saturate at the top
        max(from, from, real(0));
        g.vcvtps2udq(from, from);
        return g.vpmovusdb(tail ? g.ptr[to] | g.k1 : g.ptr[to], from);
    }
    if (is_integer(type)) to_int32(from, type, integer);
    if (!is_integer(type) && integer) g.vcvtdq2ps(from, from);
    if (type == BF16) return store_bfloat16(to, from, tail);
    if (type == F16) {
        g.vcvtps2ph(part(from, 2 * lanes), part(from, 4 * lanes), 0);
        return store_part(to, from, 2, tail);
    }
    if (size_of(type) < 4) return store_low_bits(to, from, size_of(type), tail);
    if (wide && type != F64) return store_part(to, from, 4, tail);
    tail ? store_bits(to, from, true) : store_whole(to, from, stream);
}

void Vec::store_packed(const RegExp& to, const std::vector<Reg>& from, Type type, bool integer, bool stream) {
    pack(from, type, integer);
    if (size_of(type) == 1) order_packed(from[0], 4);
    store_whole(to, from[0], stream);
}

void Vec::store_apart(const std::vector<RegExp>& to, const std::vector<Reg>& from, Type type, bool integer) {
    const Generator::Scope scope(g);
    const Xbyak::Xmm low = part(from[0], 16), high = part(from[1], 16);
    pack(from, type, integer);
    if (size_of(type) == 2) return g.vmovups(g.ptr[to[0]], low), g.vextracti128(g.ptr[to[1]], from[0], 1);
    const Xbyak::Xmm pair = part(g.reg(), 16);
    g.vextracti128(high, from[0], 1);
    for (size_t i = 0; i < to.size(); i += 2) {
        const bool has_second = i + 1 < to.size(), adjacent = has_second && to[i] + 8 == to[i + 1];
        i ? g.vpunpckhdq(pair, low, high) : g.vpunpckldq(pair, low, high);
        store_piece(g, to[i], pair, 0, adjacent ? 16 : 8);
        if (has_second && !adjacent) g.vmovhps(g.ptr[to[i + 1]], pair);
    }
}

// Into the first, where bytes are left out of order. Packing saturates, and a float that is too low converts to the
// lowest int32, so only the top needs a clamp.
void Vec::pack(const std::vector<Reg>& from, Type type, bool integer) {
    const Generator::Scope scope(g);
    const Reg& all = from[0];
    Label emulate, done;
    for (const Reg& r : from)
        if (integer && !is_integer(type)) g.vcvtdq2ps(r, r);
    if (type == F16) {
        for (const Reg& r : from) g.vcvtps2ph(part(r, 2 * lanes), r, 0);
        const Xbyak::Zmm both(all.getIdx());
        return evex ? g.vinserti64x4(both, both, part(from[1], 32), 1) : g.vinserti128(all, all, part(from[1], 16), 1);
    }
    if (type == BF16) {
        if (g.isa >= AVX512_BF16) {
            g.vfpclassps(g.k2, from[0], DENORMAL);
            g.vfpclassps(g.k3, from[1], DENORMAL);
            g.kortestw(g.k2, g.k3);
            g.jnz(emulate);
            g.vcvtne2ps2bf16(all, from[1], from[0]);
            g.jmp(done);
        } else if (!evex) {
            const Reg nans = g.reg();
            g.vcmpps(nans, from[0], from[1], UNORDERED);
            g.vtestps(nans, nans);
            g.release(nans);
            g.jnz(emulate);
            pack_bfloat16(from[0], from[1]);
            g.jmp(done);
        }
        g.L(emulate);
        for (const Reg& r : from) round_to_bfloat16(r);
    } else if (!integer) {
        const Reg top = g.reg();
        set(top, 0x1p16);
        for (const Reg& r : from) {
            if (type == S8 || type == S16) zero_nan(r);
            min(r, top, r);  // NaN stays, and converts to the lowest int32
            g.vcvtps2dq(r, r);
        }
    }
    type == U16 || type == BF16 ? g.vpackusdw(all, all, from[1]) : g.vpackssdw(all, all, from[1]);
    if (size_of(type) == 1) {
        const Reg& rest = from.size() > 2 ? from[2] : all;
        if (from.size() > 2) g.vpackssdw(rest, rest, from.back());
        type == U8 ? g.vpackuswb(all, all, rest) : g.vpacksswb(all, all, rest);
    } else {
        order_packed(all, 2);
    }
    g.L(done);
}

void Vec::order_packed(const Reg& r, int count) {
    if (!evex && count == 2) return g.vpermq(r, r, 0xd8);
    const int share = 4 / count, each = lanes / count;  // words of one source in 16 bytes, and in all
    std::vector<int> order(lanes);
    for (int i = 0; i < lanes; ++i) order[i] = i % each / share * 4 + i / each * share + i % share;
    permute(r, r, order);
}

void Vec::store_whole(const RegExp& to, const Reg& from, bool stream) {
    stream ? g.vmovntps(g.ptr[to], from) : store_bits(to, from);
    g.streamed |= stream;
}

}  // namespace dnnlx
