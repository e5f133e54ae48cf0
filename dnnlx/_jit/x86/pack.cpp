// These kernels fill whole registers with narrow elements, where the vector layer would give each a lane of its own.
#include "dnnlx/pack.hpp"

#include <algorithm>

#include "vec.hpp"

namespace dnnlx {
namespace {

using Xbyak::Xmm;

constexpr int UNROLL = 4;  // vectors

class PackGenerator : public Generator {
  public:
    PackGenerator(Isa isa, const PackSpec& spec) : Generator(isa), s(spec), vec(*this, false) {
        prepare();
        const Gpr terms = fetch(arg(offsetof(PackArgs, terms))), offset = fetch(arg(offsetof(PackArgs, offsets)));
        const Gpr dst_term = fetch(arg(offsetof(PackArgs, dst)));
        repeat(terms, [&] {
            mov(src, arg(offsetof(PackArgs, src)));
            add(src, ptr[offset]);
            mov(dst, dst_term);
            matrix();
            add(offset, 16);
            add(dst_term, arg(offsetof(PackArgs, dst_term_stride)));
        });
    }

  private:
    // Unpacking works within 16 bytes, so `order` first deals each row's words out to where they will be taken from.
    void prepare() {
        const int share = 4 / s.group;
        std::vector<uint32_t> words(vec.lanes);
        for (int i = 0; i < vec.lanes; ++i) words[i] = (i % 4 / share * (vec.lanes / 4) + i / 4) * share + i % share;
        if (s.group > 1) vec.move(order, constant(words));
        if (isa < AVX512) return;
        for (const auto& [mask, bytes] : {std::pair(k1, s.n % lanes * src_size), {k2, s.width * step % vector_bytes}}) {
            mov(spare, (uint64_t{1} << bytes) - 1);
            kmovq(mask, spare);
        }
    }

    void matrix() {
        const Gpr count = fetch(arg(offsetof(PackArgs, rows)));
        if (s.group > 1) shr(count, s.group / 2);
        repeat(count, [&] {
            group(s.group);
            advance(src, s.group * s.src_stride);
            advance(dst, s.dst_stride);
        });
        for (int rows = 1; rows < s.group; ++rows) {
            Label other;
            mov(count, arg(offsetof(PackArgs, rows)));
            and_(count, s.group - 1);
            cmp(count, rows);
            jne(other);
            group(rows);
            L(other);
        }
    }

    void group(int rows) {
        const Scope scope(*this);
        const int64_t rounds = s.n / (UNROLL * lanes);
        const Gpr done = gpr();  // columns
        xor_(done, done);
        const auto vectors = [&](int64_t n, int64_t width) {
            for (int64_t first = 0; first < width; first += lanes)
                vector(src + done * src_size + first * src_size, n > first ? rows : 0, std::min(n - first, lanes),
                       dst + done * step + first * step, width - first);
        };
        repeat(rounds, [&] {
            vectors(UNROLL * lanes, UNROLL * lanes);
            add(done, UNROLL * lanes);
        });
        vectors(s.n - rounds * UNROLL * lanes, s.width - rounds * UNROLL * lanes);
    }

    // Reads n columns of each of `rows`, and writes a vector for each member of the group, up to `width` columns.
    void vector(const RegExp& from, int rows, int64_t n, const RegExp& to, int64_t width) {
        const Scope scope(*this);
        const auto in = vec.take(s.group);
        const Reg out = reg(), other = reg();
        for (int r = 0; r < s.group; ++r) r < rows ? load(in[r], from + r * s.src_stride, n) : vec.zero(in[r]);
        if (s.src_type == S8 && s.dst_type == U8) vxorps(in[0], in[0], vec.int32(0x80808080));
        for (int v = 0; v < s.group && v * vector_bytes < width * step; ++v) {
            if (s.group == 2) step == 2 ? unpack_bytes(out, in[0], in[1], v) : unpack_words(out, in[0], in[1], v);
            if (s.group == 4) {
                unpack_bytes(out, in[0], in[1], v >= 2);
                unpack_bytes(other, in[2], in[3], v >= 2);
                unpack_words(out, out, other, v % 2);
            }
            store(to + v * vector_bytes, s.group > 1 ? out : in[0], width * step - v * vector_bytes);
        }
    }

    void unpack_bytes(const Reg& to, const Reg& x, const Reg& y, bool high) {
        high ? vpunpckhbw(to, x, y) : vpunpcklbw(to, x, y);
    }

    void unpack_words(const Reg& to, const Reg& x, const Reg& y, bool high) {
        high ? vpunpckhwd(to, x, y) : vpunpcklwd(to, x, y);
    }

    void load(const Reg& to, const RegExp& from, int64_t n) {
        const bool widens = src_size < size_of(s.dst_type), whole = n == lanes;
        const Address memory = ptr[from];
        const Xmm narrow = Vec::part(to, vector_bytes / 2);
        if (!widens || !whole) load_bytes(to, from, n * src_size);
        const auto& source = whole ? static_cast<const Xbyak::Operand&>(memory) : narrow;
        if (widens && s.src_type == F16) vcvtph2ps(to, source);
        if (widens && s.src_type == BF16) vpmovzxwd(to, source), vpslld(to, to, 16);
        if (widens && src_size == 1) s.src_type == U8 ? vpmovzxbw(to, source) : vpmovsxbw(to, source);
        if (s.group > 1) vpermd(to, order, to);
    }

    void load_bytes(const Reg& to, const RegExp& from, int64_t bytes) {
        const Xmm x = Vec::part(to, bytes);
        if (8 * bytes == x.getBit()) return vmovups(x, ptr[from]);
        isa >= AVX512 ? vmovdqu8(x | k1 | T_z, ptr[from]) : vec.load_bytes(to, from, static_cast<int>(bytes));
    }

    // Stores at most a vector.
    void store(const RegExp& to, const Reg& from, int64_t bytes) {
        const Xmm x = Vec::part(from, std::min<int64_t>(bytes, vector_bytes));
        if (8 * bytes >= x.getBit()) return vmovups(ptr[to], x);
        isa >= AVX512 ? vmovdqu8(ptr[to] | k2, x) : vec.store_bytes(to, from, static_cast<int>(bytes));
    }

    const PackSpec& s;
    Vec vec;
    const int src_size = size_of(s.src_type), step = s.group * size_of(s.dst_type);  // bytes from column to column
    const int64_t lanes = vector_bytes / size_of(s.dst_type);
    const Gpr src = gpr(), dst = gpr();
    const Reg order = reg();
};

// Times -2, a float loses its sign, zero stays zero, and the least of the other magnitudes becomes the largest.
class LeastGenerator : public Generator {
  public:
    LeastGenerator(Isa isa, const LeastSpec& s) : Generator(isa), vec(*this, false) {
        if (isa < AVX512) throw Unsupported();
        const auto largest = vec.take(UNROLL);
        for (const Reg& r : largest) vec.zero(r);
        vec.move(factor, vec.int32(0xfffefffe));
        const Gpr count = fetch(arg(offsetof(LeastArgs, n))), left = fetch(count);
        shr(count, __builtin_ctz(UNROLL * LANES));
        repeat(count, [&] {
            for (int v = 0; v < UNROLL; ++v) {
                if (s.ahead) prefetcht0(ptr[src + v * vector_bytes + s.ahead]);
                take(largest[v], value, v);
            }
            add(src, UNROLL * vector_bytes);
        });
        Label done;
        and_(left, UNROLL * LANES - 1);
        for (int v = 0; v < UNROLL; ++v) {
            jle(done);
            mov(spare, -1);
            bzhi(spare, spare, left);
            kmovd(k1, spare.cvt32());
            take(largest[v], value | k1 | T_z, v);
            sub(left, LANES);
        }
        L(done);
        finish_with(largest);
    }

  private:
    static constexpr int LANES = 32;

    void take(const Reg& largest, const Reg& product, int v) {
        vpmullw(product, factor, ptr[src + v * vector_bytes]);
        vpmaxuw(largest, largest, value);
    }

    void finish_with(const std::vector<Reg>& largest) {
        const Reg& all = largest[0];
        for (int v = 1; v < UNROLL; ++v) vpmaxuw(all, all, largest[v]);
        vpslld(value, all, 16);
        vpmaxuw(all, all, value);
        vec.reduce(all, [&](const Reg& other) { vpmaxud(all, all, other); });
        vpextrw(spare.cvt32(), Vec::part(all, 16), 1);
        neg(spare.cvt16());
        shr(spare.cvt16(), 1);
        mov(src, arg(offsetof(LeastArgs, least)));
        mov(word[src], spare.cvt16());
    }

    Vec vec;
    const Gpr src = fetch(arg(offsetof(LeastArgs, src)));
    const Reg factor = reg(), value = reg();
};

}  // namespace

template <>
Kernel generate(Isa isa, const PackSpec& spec) {
    return run_generator<PackGenerator>(isa, spec);
}

template <>
Kernel generate(Isa isa, const LeastSpec& spec) {
    return run_generator<LeastGenerator>(isa, spec);
}

}  // namespace dnnlx
