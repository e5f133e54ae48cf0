#include "dnnlx/transform.hpp"

#include <optional>

#include "epilogue.hpp"

namespace dnnlx {
namespace {

constexpr int STORE_REGISTERS = 5;  // a copy of the sum, and the temporaries of its conversion

class TransformGenerator : public Generator {
  public:
    TransformGenerator(Isa isa, const TransformSpec& spec)
        : Generator(isa), s(spec), vec(*this, s.epilogue.sum_type == F64) {
        vec.halves = s.halves;
        if (s.measure) vec.zero(magnitude = reg());
        if (s.measure && isa >= AVX512) vec.move(*(no_sign = reg()), vec.int32(0x7fffffff));
        mov(row, 0);
        xor_(column, column);
        vec.for_columns(column, arg(offsetof(TransformArgs, n)), s.tail, [&](bool tail) { transform(tail); });
        if (!s.measure) return;
        vec.reduce(magnitude, [&](const Reg& other) { vpmaxud(magnitude, magnitude, other); });
        mov(spare, arg(offsetof(TransformArgs, magnitude)));
        vmovss(ptr[spare], Xbyak::Xmm(magnitude.getIdx()));
    }

  private:
    // The last axis goes first. Between axes, the tile rests on the stack.
    void transform(bool tail) {
        const Gpr src = fetch(arg(offsetof(TransformArgs, src)));
        const Gpr table = fetch(arg(offsetof(TransformArgs, src_offsets)));
        lea(src, ptr[src + column * size_of(s.src_type)]);
        Transfer load = [&](int point, const Reg& to, bool integer) {
            load_point(src, table, point, to, integer, tail);
        };
        int before = 1, after = 1;  // points on the axes before and after the current one
        for (const auto& axis : s.axes) before *= axis.inputs;
        for (size_t a = s.axes.size() - 1; a > 0; --a) {
            const TransformAxis& axis = s.axes[a];
            before /= axis.inputs;
            const RegExp rest = local(before * axis.outputs * after * vector_bytes);
            apply(axis, before, after, 1, load,
                  [&](int point, const Reg& from, bool) { vec.store_bits(rest + point * vector_bytes, from); });
            load = [this, rest](int point, const Reg& to, bool) { vec.load_bits(to, rest + point * vector_bytes); };
            after *= axis.outputs;
        }
        Epilogue epilogue(*this, vec, s.epilogue, offsetof(TransformArgs, output), row, column);
        const Gpr origin = fetch(epilogue.offset), places = fetch(arg(offsetof(TransformArgs, dst_offsets)));
        const bool plain = s.epilogue.dst_type == s.epilogue.sum_type && s.epilogue.program.code.size() == 2;
        const int reserved = plain ? 1 : STORE_REGISTERS;
        epilogue.hold(tail, s.axes[0].program.slots + reserved);
        apply(s.axes[0], 1, after, reserved + s.epilogue.program.slots, load, [&](int point, const Reg& from, bool) {
            const Scope scope(*this);
            Label dropped;
            if (!s.dst_point_stride) {
                mov(epilogue.offset, ptr[places + 8 * point]);
                test(epilogue.offset, epilogue.offset);
                js(dropped);
                add(epilogue.offset, origin);
            } else {
                lea(epilogue.offset, ptr[origin + point * s.dst_point_stride]);
            }
            const Reg sum = plain ? from : reg();
            vec.move(sum, from);
            if (s.dst_ahead) epilogue.prefetch(1, 1, s.dst_ahead);
            epilogue.store(sum, 0, 0, tail);
            L(dropped);
        });
    }

    void load_point(const Gpr& src, const Gpr& table, int point, const Reg& to, bool integer, bool tail) {
        const Scope scope(*this);
        if (!s.src_point_stride) mov(spare, ptr[table + 8 * point]);
        const RegExp at = s.src_point_stride ? src + point * s.src_point_stride : src + spare;
        if (s.src_ahead) prefetcht1(ptr[at + s.src_ahead]);
        if (s.halves && s.src_type == U16 && !tail) return vpmovzxbw(to, ptr[at]);
        vec.load(to, at, s.src_type, integer, tail);
        if (s.halves && s.src_type == U16) vpshufb(to, to, constant({0x80018000, 0x80058004, 0x80098008, 0x800d800c}));
        if (!s.measure) return;
        const Reg size = reg();
        no_sign ? vandps(size, to, *no_sign) : vec.abs(size, to);
        vpmaxud(magnitude, magnitude, size);
    }

    // Runs the axis's program on every line of a [before][axis][after] tile.
    void apply(const TransformAxis& axis, int before, int after, int reserved, const Transfer& load,
               const Transfer& store) {
        const Scope scope(*this);
        const auto slots = vec.take(axis.program.slots);
        const Constants held =
            hold_constants(*this, vec, axis.program, before * after > 1 ? free_regs() - reserved : 0);
        for (int b = 0; b < before; ++b)
            for (int a = 0; a < after; ++a)
                emit_program(
                    *this, vec, axis.program, slots,
                    [&](int i, const Reg& r, bool integer) { load((b * axis.inputs + i) * after + a, r, integer); },
                    [&](int o, const Reg& r, bool integer) { store((b * axis.outputs + o) * after + a, r, integer); },
                    held);
    }

    const TransformSpec& s;
    Vec vec;
    const Gpr column = gpr();
    const Address row = variable();
    Reg magnitude;
    std::optional<Reg> no_sign;
};

}  // namespace

template <>
Kernel generate(Isa isa, const TransformSpec& spec) {
    return run_generator<TransformGenerator>(isa, spec);
}

}  // namespace dnnlx
