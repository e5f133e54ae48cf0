#include "dnnlx/pair.hpp"

#include "generator.hpp"

namespace dnnlx {
namespace {

constexpr int RUN = 32;  // elements in a vector

// For AVX-512 only, since no earlier set multiplies bfloat16 pairs.
class PairGenerator : public Generator {
  public:
    PairGenerator(Isa isa, const PairSpec& spec) : Generator(isa), s(spec) {
        if (isa < AVX512) throw Unsupported();
        const Gpr extremes = fetch(arg(offsetof(PairArgs, extremes)));
        vmovups(least, ptr[extremes + offsetof(PairExtremes, least)]);
        vmovups(greatest, ptr[extremes + offsetof(PairExtremes, greatest)]);
        vmovups(minus_one, constant({0xffffffff}));
        for (uint32_t half = 0; half < 2; ++half) {
            std::vector<uint32_t> words;
            for (uint32_t i = half * RUN / 2; words.size() < RUN / 2; ++i) words.push_back(i | (RUN + i) << 16);
            vmovups(orders[half], constant(words));
        }
        cut_row();
        repeat(fetch(arg(offsetof(PairArgs, m))), [&] { row(); });
        vmovups(ptr[extremes + offsetof(PairExtremes, least)], least);
        vmovups(ptr[extremes + offsetof(PairExtremes, greatest)], greatest);
    }

  private:
    // Into `runs` whole vectors and a tail, whose elements are k1, and whose two vectors of words are k1 and k2.
    void cut_row() {
        const Scope scope(*this);
        const Gpr rest = fetch(runs);
        shr(runs, __builtin_ctz(RUN));
        and_(rest, RUN - 1);
        xor_(spare, spare);
        bts(spare, rest);
        dec(spare);
        kmovd(k1, spare.cvt32());
        kshiftrd(k2, k1, RUN / 2);
    }

    void row() {
        Label done;
        xor_(at, at);
        repeat(fetch(runs), [&] {
            run(false);
            add(at, 2 * RUN);
        });
        kortestd(k1, k1);
        jz(done);
        run(true);
        L(done);
        add(first, arg(offsetof(PairArgs, src_stride)));
        add(second, arg(offsetof(PairArgs, src_stride)));
        add(dst, arg(offsetof(PairArgs, dst_stride)));
    }

    void run(bool tail) {
        const Scope scope(*this);
        const Reg a = load(first, s.has_first, tail), b = load(second, s.has_second, tail), words = reg();
        for (int half = 0; half < 2; ++half) {
            const Address to = ptr[dst + at * 2 + half * vector_bytes];
            vmovaps(words, a);
            vpermt2w(words, orders[half], b);
            vmovups(tail ? to | (half ? k2 : k1) : to, words);
        }
        for (const Reg& r : {a, b}) vpaddw(r, r, r);
        vpmaxuw(words, a, b);
        vpmaxuw(greatest, greatest, words);
        for (const Reg& r : {a, b}) vpaddw(r, r, minus_one);
        vpminuw(words, a, b);
        vpminuw(least, least, words);
    }

    Reg load(const Gpr& src, bool present, bool tail) {
        const Reg value = reg();
        present ? vmovdqu16(tail ? value | k1 | T_z : value, ptr[src + at]) : vxorps(value, value, value);
        return value;
    }

    const PairSpec& s;
    const Gpr first = fetch(arg(offsetof(PairArgs, first))), second = fetch(arg(offsetof(PairArgs, second)));
    const Gpr dst = fetch(arg(offsetof(PairArgs, dst))), runs = fetch(arg(offsetof(PairArgs, n))), at = gpr();
    const Reg least = reg(), greatest = reg(), minus_one = reg(), orders[2] = {reg(), reg()};
};

}  // namespace

template <>
Kernel generate(Isa isa, const PairSpec& spec) {
    return run_generator<PairGenerator>(isa, spec);
}

}  // namespace dnnlx
