#include "dnnlx/butterfly.hpp"

#include "program.hpp"

namespace dnnlx {
namespace {

class ButterflyGenerator : public Generator {
  public:
    ButterflyGenerator(Isa isa, const ButterflySpec& spec) : Generator(isa), s(spec), vec(*this, s.type == F64) {
        const auto slots = vec.take(s.program.slots);
        const Constants held = hold_constants(*this, vec, s.program, free_regs());
        const Transfer input = [&](int number, const Reg& to, bool) { load(number, to); };
        const Transfer output = [&](int number, const Reg& from, bool) {
            vec.store_bits(at(dst, s.dst, number), from);
        };
        repeat(s.blocks, [&] {
            repeat(s.columns / vec.lanes, [&] {
                emit_program(*this, vec, s.program, slots, input, output, held);
                step(vec.lanes, 0);
            });
            step(-s.columns, 1);
        });
    }

  private:
    RegExp at(const Gpr& base, const Points& points, size_t number) const {
        return base + points.offsets[number] * size_of(s.type);
    }

    void load(size_t number, const Reg& to) {
        if (number < s.src.offsets.size()) return vec.load_bits(to, at(src, s.src, number));
        number -= s.src.offsets.size();
        if (number >= s.factors.offsets.size())
            return vec.load_bits(to, at(dst, s.dst, number - s.factors.offsets.size()));
        const RegExp factor = at(factors, s.factors, number);
        s.shared_factors ? vec.broadcast_bits(to, factor) : vec.load_bits(to, factor);
    }

    void step(int64_t columns, int64_t blocks) {
        advance(src, (columns + blocks * s.src.block_stride) * size_of(s.type));
        advance(factors, (columns * !s.shared_factors + blocks * s.factors.block_stride) * size_of(s.type));
        advance(dst, (columns + blocks * s.dst.block_stride) * size_of(s.type));
    }

    const ButterflySpec& s;
    Vec vec;
    const Gpr src = fetch(arg(offsetof(ButterflyArgs, src)));
    const Gpr factors = fetch(arg(offsetof(ButterflyArgs, factors)));
    const Gpr dst = fetch(arg(offsetof(ButterflyArgs, dst)));
};

}  // namespace

template <>
Kernel generate(Isa isa, const ButterflySpec& spec) {
    return run_generator<ButterflyGenerator>(isa, spec);
}

}  // namespace dnnlx
