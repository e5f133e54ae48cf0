#include "dnnlx/balance_columns.hpp"

#include "vec.hpp"

namespace dnnlx {
namespace {

// Copies the rows while it measures them, and then measures and scales the copy a vector of columns at a time.
class BalanceColumnsGenerator : public Generator {
  public:
    BalanceColumnsGenerator(Isa isa, const BalanceColumnsSpec& spec) : Generator(isa), s(spec), vec(*this, false) {
        vec.move(no_sign, vec.int32(0x7fffffff));
        copy();
        vec.move(least, vec.int32(-1));
        const Gpr block = fetch(arg(offsetof(BalanceColumnsArgs, dst)));
        const Gpr totals = fetch(arg(offsetof(BalanceColumnsArgs, totals)));
        const auto scale_block = [&](int columns) {
            for (int n = 0; n < columns; n += vec.lanes) scale(block + 4 * n, totals + 4 * n);
            advance(block, s.block_stride);
            add(totals, row_bytes);
        };
        repeat(s.n / s.width, [&] { scale_block(s.width); });
        scale_block(s.n % s.width);
        vec.reduce(least, [&](const Reg& other) { vpminud(least, least, other); });
        report(offsetof(Magnitudes, least_column), least);
    }

  private:
    int64_t place(int v) const { return v * vec.lanes / s.width * s.block_stride + v * vec.lanes % s.width * 4; }

    void copy() {
        const Scope scope(*this);
        const Gpr offsets = fetch(arg(offsetof(BalanceColumnsArgs, offsets))), from = gpr();
        const Gpr to = fetch(arg(offsetof(BalanceColumnsArgs, dst)));
        const Reg value = reg(), row = reg(), largest = reg();
        if (s.n % vec.lanes) vec.set_tail(s.n % vec.lanes);
        vec.move(least, no_sign);
        vec.zero(largest);
        repeat(fetch(arg(offsetof(BalanceColumnsArgs, k))), [&] {
            mov(from, ptr[offsets]);
            add(from, arg(offsetof(BalanceColumnsArgs, src)));
            vec.zero(row);
            for (int v = 0; v * vec.lanes < s.n; ++v) {
                const bool tail = (v + 1) * vec.lanes > s.n;
                vec.load(value, from + v * vec.lanes * size_of(s.src_type), s.src_type, false, tail);
                vec.store_bits(to + (2 * row_bytes + place(v)), value);
                vandps(value, value, no_sign);
                vpmaxud(row, row, value);
            }
            vec.reduce(row, [&](const Reg& other) { vpmaxud(row, row, other); });
            vpmaxud(largest, largest, row);
            vpminud(least, least, row);
            add(offsets, 8);
            add(to, row_bytes);
        });
        report(offsetof(Magnitudes, largest), largest);
        report(offsetof(Magnitudes, least_row), least);
    }

    void report(size_t field, const Reg& value) {
        mov(spare, arg(offsetof(BalanceColumnsArgs, magnitudes)));
        vmovss(ptr[spare + field], Xbyak::Xmm(value.getIdx()));
    }

    // Emits body(k, address) for each step of a span, and with k = 0 for those after the last whole one.
    void for_steps(const RegExp& terms, const std::function<void(int, const RegExp&)>& body) {
        const Scope scope(*this);
        const Gpr at = gpr(), count = fetch(arg(offsetof(BalanceColumnsArgs, k))), rest = fetch(count);
        const auto steps = [&](int length) {
            for (int k = 0; k < length; ++k) body(k, at + k * row_bytes);
            add(at, length * row_bytes);
        };
        lea(at, ptr[terms + 2 * row_bytes]);
        shr(count, __builtin_ctz(CROSS_SPAN));
        and_(rest, CROSS_SPAN - 1);
        repeat(count, [&] { steps(CROSS_SPAN); });
        repeat(rest, [&] { steps(1); });
    }

    void measure(const std::vector<Reg>& sizes, const RegExp& terms) {
        const Scope scope(*this);
        const Reg value = reg();
        for (const Reg& size : sizes) vec.zero(size);
        for_steps(terms, [&](int k, const RegExp& at) {
            vandps(value, no_sign, ptr[at]);
            vpmaxud(sizes[k % 2], sizes[k % 2], value);
        });
        vpmaxud(sizes[0], sizes[0], sizes[1]);
        vpaddd(value, sizes[0], vec.int32(-1));
        vpminud(least, least, value);
    }

    void scale(const RegExp& terms, const RegExp& total) {
        const Scope scope(*this);
        const auto factors = vec.take(2), values = vec.take(2), sums = vec.take(2);
        const Reg correction = reg();
        for (const Reg& r : {sums[0], sums[1], correction}) vec.zero(r);
        measure(values, terms);
        vandps(values[0], values[0], vec.int32(0x7f800000));
        vxorps(factors[0], values[0], vec.int32(0x7f800000));  // 2 / the power of two
        vpminud(factors[0], factors[0], vec.int32(0x7f000000));
        vec.sub(factors[1], correction, factors[0]);
        vec.mul(values[0], values[0], vec.real(0.5));
        vec.store_bits(terms + row_bytes, values[0]);
        for_steps(terms, [&](int k, const RegExp& at) {
            const Reg& value = values[k % 2];
            vec.load_bits(value, at);
            vec.add(sums[k % 2], sums[k % 2], value);
            vec.mul(value, value, factors[flips_sign(k)]);
            vec.store_bits(at, value);
            if (k && opens_pair(k - 1)) vfnmadd231ps(correction, values[0], values[1]);
        });
        vec.add(sums[0], sums[0], sums[1]);
        vec.store_bits(total, sums[0]);
        vec.store_bits(terms, correction);
    }

    const BalanceColumnsSpec& s;
    Vec vec;
    const int row_bytes = 4 * s.width;
    const Reg no_sign = reg(), least = reg();
};

}  // namespace

template <>
Kernel generate(Isa isa, const BalanceColumnsSpec& spec) {
    return run_generator<BalanceColumnsGenerator>(isa, spec);
}

}  // namespace dnnlx
