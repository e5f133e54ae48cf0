#include "dnnlx/balance.hpp"

#include <numeric>

#include "vec.hpp"

namespace dnnlx {
namespace {

constexpr int TEMPORARIES = 4;  // registers
static_assert(!opens_pair(7), "a pair must not straddle two vectors of 8 lanes");

class BalanceGenerator : public Generator {
  public:
    BalanceGenerator(Isa isa, const BalanceSpec& spec) : Generator(isa), s(spec), vec(*this, false) {
        std::vector<uint32_t> next(vec.lanes);
        std::iota(next.begin(), next.end(), 1);
        vec.move(partners, constant(next));
        vec.move(no_sign, vec.int32(0x7fffffff));
        vec.zero(greatest);
        vec.move(least, vec.int32(-1));
        repeat(fetch(arg(offsetof(BalanceArgs, m))), [&] { row(); });
        judge();
    }

  private:
    void row() {
        const int64_t depth = s.run * static_cast<int64_t>(s.runs.size());
        mov(to, dst);
        for (int64_t first = 0; first < depth; first += s.slice) {
            slice(first, static_cast<int>(std::min(s.slice, depth - first)));
            advance(to, s.dst_slice_stride);
        }
        advance(src, s.src_stride);
        advance(dst, s.dst_stride);
    }

    // Elements [first, end) of the row, and zeros after them.
    void gather(const Reg& r, int64_t first, int64_t end) {
        const Scope scope(*this);
        const Reg more = reg();
        for (int64_t k = first, count; k < end; k += count) {
            count = std::min(end - k, s.run - k % s.run);
            const int64_t lane = k - first, at = s.runs[k / s.run] + k % s.run * size_of(s.src_type);
            if (count < vec.lanes) vec.set_tail(static_cast<int>(count));
            vec.load(lane ? more : r, src + at, s.src_type, false, count < vec.lanes);
            if (!lane) continue;
            vec.shuffle(more, more, [&](int i) { return static_cast<int>(i + vec.lanes - lane) % vec.lanes; });
            vorps(r, r, more);
        }
    }

    // The vectors that find no register wait in their places in dst.
    void slice(int64_t first, int steps) {
        const Scope scope(*this);
        const int vectors = (steps - 1) / vec.lanes + 1;
        const auto pair = vec.take(2), held = vec.take(std::min(vectors, free_regs() - TEMPORARIES));
        const Reg other = reg(), factor = reg();
        const auto is_held = [&](int v) { return v < static_cast<int>(held.size()); };
        for (const Reg& largest : pair) vec.zero(largest);
        for (int v = 0; v < vectors; ++v) {
            const Reg& a = is_held(v) ? held[v] : other;
            gather(a, first + v * vec.lanes, first + std::min(steps, (v + 1) * vec.lanes));
            vec.mul(a, a, ptr[gains + 4 * (first + v * vec.lanes)]);
            if (!is_held(v)) vec.store_bits(to + v * vector_bytes, a);
            vandps(other, a, no_sign);
            vec.max(pair[v % 2], other, pair[v % 2]);  // passes over a NaN, which spoils its row's sums as it should
        }
        vec.max(pair[0], pair[0], pair[1]);
        choose_scale(factor, pair[0]);
        for (const Reg& sum : pair) vec.zero(sum);
        for (int v = 0; v < vectors; ++v) {
            const Scope inner(*this);
            const Reg a = is_held(v) ? held[v] : reg();
            is_held(v) ? vec.mul(a, factor, a) : vec.mul(a, factor, ptr[to + v * vector_bytes]);
            vec.store_bits(to + v * vector_bytes, a);
            if (v * vec.lanes >= steps - steps % CROSS_SPAN) continue;
            vpermps(other, partners, a);
            vfnmadd231ps(pair[v % 2], other, a);
        }
        store_correction(pair);
    }

    void choose_scale(const Reg& factor, const Reg& size) {
        vec.reduce(size, [&](const Reg& other) { vec.max(size, size, other); });
        vpmaxud(greatest, greatest, size);
        vpaddd(factor, size, vec.int32(-1));  // zero wraps, and so is never the least
        vpminud(least, least, factor);
        vandps(size, size, vec.int32(0x7f800000));
        vmovss(ptr[terms + offsetof(RowTerms, scale)], Xbyak::Xmm(size.getIdx()));
        vxorps(factor, size, vec.int32(0x7f800000));  // 2 / size
        vpminud(factor, factor, vec.int32(0x7f000000));
    }

    // From the products of all neighbours in the even and the odd vectors.
    void store_correction(const std::vector<Reg>& sums) {
        for (int v = 0; v < 2; ++v) {
            std::vector<uint32_t> openers(vec.lanes);
            for (int i = 0; i < vec.lanes; ++i) openers[i] = opens_pair(v * vec.lanes + i) ? ~0u : 0;
            vandps(sums[v], sums[v], constant(openers));
        }
        vec.add(sums[0], sums[0], sums[1]);
        vec.reduce(sums[0], [&](const Reg& other) { vec.add(sums[0], sums[0], other); });
        vmovss(ptr[terms + offsetof(RowTerms, correction)], Xbyak::Xmm(sums[0].getIdx()));
    }

    // All lanes are alike.
    void judge() {
        Label out_of_range, in_range;
        vmovd(eax, Xbyak::Xmm(greatest.getIdx()));
        cmp(eax, GREATEST_SCALE);
        ja(out_of_range);
        vmovd(eax, Xbyak::Xmm(least.getIdx()));
        cmp(eax, LEAST_SCALE);
        jae(in_range);
        L(out_of_range);
        mov(spare, arg(offsetof(BalanceArgs, refused)));
        mov(dword[spare], 1);
        L(in_range);
    }

    const BalanceSpec& s;
    Vec vec;
    const Gpr src = fetch(arg(offsetof(BalanceArgs, src))), dst = fetch(arg(offsetof(BalanceArgs, dst)));
    const Gpr gains = fetch(arg(offsetof(BalanceArgs, gains))), to = gpr();
    const RegExp terms = to + (s.dst_stride - sizeof(RowTerms));
    const Reg partners = reg(), no_sign = reg(), greatest = reg(), least = reg();
};

}  // namespace

template <>
Kernel generate(Isa isa, const BalanceSpec& spec) {
    return run_generator<BalanceGenerator>(isa, spec);
}

}  // namespace dnnlx
