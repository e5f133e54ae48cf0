#include "dnnlx/balance.hpp"

#include "vec.hpp"

namespace dnnlx {
namespace {

constexpr uint8_t LARGER_MAGNITUDE = 0b1011;  // vrangeps

class BalanceGenerator : public Generator {
  public:
    BalanceGenerator(Isa isa, const BalanceSpec& spec) : Generator(isa), s(spec), vec(*this, false) {
        if (vec.lanes != CROSS_SPAN) throw Unsupported();
        std::vector<uint32_t> next(CROSS_SPAN);
        int openers = 0;
        for (int k = 0; k < CROSS_SPAN; ++k) next[k] = k + 1, openers |= opens_pair(k) << k;
        vec.move(partners, constant(next));
        mov(spare, openers);
        kmovw(k4, spare.cvt32());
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
            const int64_t lane = k - first, at = s.runs[k / s.run] + (k % s.run - lane) * size_of(s.src_type);
            if (count < vec.lanes) kmovw(k1, constant({((1u << count) - 1) << lane}));
            vec.load(lane ? more : r, src + at, s.src_type, false, count < vec.lanes);
            if (lane) vorps(r, r, more);
        }
    }

    void slice(int64_t first, int steps) {
        const Scope scope(*this);
        const Tile a{1, (steps - 1) / vec.lanes + 1, false, vec.take((steps - 1) / vec.lanes + 1)};
        for (int v = 0; v < a.vectors; ++v) {
            gather(a(0, v), first + v * vec.lanes, first + std::min(steps, (v + 1) * vec.lanes));
            vec.mul(a(0, v), a(0, v), ptr[gains + 4 * (first + v * vec.lanes)]);
        }
        scale(a);
        const auto sums = vec.take(2);
        const Reg partner = reg();
        for (const Reg& sum : sums) vec.zero(sum);
        for (int v = 0; v < steps / vec.lanes; ++v) {
            vpermps(partner | k4 | T_z, partners, a(0, v));
            vec.dot(DOT_F32, sums[v % 2], partner, a(0, v));
        }
        vec.add(sums[0], sums[0], sums[1]);
        vec.reduce(sums[0], [&](const Reg& other) { vec.add(sums[0], sums[0], other); });
        vec.zero(partner);
        vec.sub(partner, partner, sums[0]);
        vmovss(ptr[terms + offsetof(RowTerms, correction)], Xbyak::Xmm(partner.getIdx()));
    }

    // A NaN is passed over here, and spoils its row's sums as it should.
    void scale(const Tile& a) {
        const Scope scope(*this);
        const auto largest = vec.take(2);
        for (int v = 1; v < a.vectors; ++v)
            vrangeps(largest[v % 2], v < 3 ? a(0, 0) : largest[v % 2], a(0, v), LARGER_MAGNITUDE);
        const Reg &size = largest[0], &factor = largest[1];
        if (a.vectors > 2) vrangeps(size, size, largest[1], LARGER_MAGNITUDE);
        if (a.vectors <= 2) vec.move(size, a.vectors == 1 ? a(0, 0) : largest[1]);
        vec.reduce(size, [&](const Reg& other) { vrangeps(size, size, other, LARGER_MAGNITUDE); });
        vpmaxud(greatest, greatest, size);
        vpaddd(factor, size, vec.int32(-1));  // zero wraps, and so is never the least
        vpminud(least, least, factor);
        vandps(size, size, vec.int32(0x7f800000));
        vmovss(ptr[terms + offsetof(RowTerms, scale)], Xbyak::Xmm(size.getIdx()));
        vxorps(factor, size, vec.int32(0x7f800000));  // 2 / size
        vpminud(factor, factor, vec.int32(0x7f000000));
        for (int v = 0; v < a.vectors; ++v) {
            vec.mul(a(0, v), a(0, v), factor);
            vec.store_bits(to + v * vector_bytes, a(0, v));
        }
    }

    void judge() {
        Label in_range;
        vpcmpud(k2, greatest, vec.int32(GREATEST_SCALE), 6);  // above
        vpcmpud(k3, least, vec.int32(LEAST_SCALE), 1);        // below
        kortestw(k2, k3);
        jz(in_range);
        mov(spare, arg(offsetof(BalanceArgs, refused)));
        mov(dword[spare], 1);
        L(in_range);
    }

    const BalanceSpec& s;
    Vec vec;
    const Gpr src = fetch(arg(offsetof(BalanceArgs, src))), dst = fetch(arg(offsetof(BalanceArgs, dst)));
    const Gpr gains = fetch(arg(offsetof(BalanceArgs, gains))), to = gpr();
    const RegExp terms = to + (s.dst_stride - sizeof(RowTerms));
    const Reg partners = reg(), greatest = reg(), least = reg();
};

}  // namespace

template <>
Kernel generate(Isa isa, const BalanceSpec& spec) {
    return run_generator<BalanceGenerator>(isa, spec);
}

}  // namespace dnnlx
