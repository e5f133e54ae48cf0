#include "dnnlx/row_dots.hpp"

#include "vec.hpp"

namespace dnnlx {
namespace {

constexpr int COLUMNS = 4;

// A few rows of A wait in L1 while all of B passes by.
class RowDotsGenerator : public Generator {
  public:
    RowDotsGenerator(Isa isa, const RowDotsSpec& spec) : Generator(isa), s(spec), vec(*this, false) {
        mov(c, arg(offsetof(BrgemmArgs, k)));
        and_(c, vec.lanes - 1);
        vec.set_tail(c);
        imul(c, arg(offsetof(BrgemmArgs, output.offset)), 4);
        add(c, arg(offsetof(BrgemmArgs, output.dst)));
        const int most = (free_regs() - 1) / (COLUMNS + 1);
        for_row_tiles(!s.c_stride, arg(offsetof(BrgemmArgs, m)), most, [&](int rows) {
            mov(b_rows, arg(offsetof(BrgemmArgs, b)));
            repeat(s.n / COLUMNS, [&] { tile(rows, COLUMNS); });
            if (s.n % COLUMNS) tile(rows, s.n % COLUMNS);
            advance(a_rows, rows * s.a_stride);
            advance(c, rows * s.c_stride - (s.n + COLUMNS - 1) / COLUMNS * COLUMNS * 4);
        });
    }

  private:
    void tile(int rows, int columns) {
        const Scope scope(*this);
        const Tile sums = vec.take_tile(rows, COLUMNS * vec.lanes);
        const Gpr pair = fetch(arg(offsetof(BrgemmArgs, offsets))), a = gpr(), b = gpr();
        repeat(fetch(arg(offsetof(BrgemmArgs, batch))), [&] {
            mov(a, ptr[pair]);
            mov(b, ptr[pair + 8]);
            add(a, a_rows);
            add(b, b_rows);
            add(pair, 16);
            const Gpr count = fetch(arg(offsetof(BrgemmArgs, k)));
            shr(count, __builtin_ctz(vec.lanes));
            repeat(count, [&] { step(sums, columns, a, b, false); });
            Label whole;
            test(arg(offsetof(BrgemmArgs, k)), vec.lanes - 1);
            jz(whole);
            step(sums, columns, a, b, true);
            L(whole);
        });
        for (int m = 0; m < rows; ++m) finish_row(&sums(m, 0), c + m * s.c_stride);
        advance(b_rows, COLUMNS * s.b_stride);
        add(c, COLUMNS * 4);
    }

    void step(const Tile& sums, int columns, const Gpr& a, const Gpr& b, bool tail) {
        const Scope scope(*this);
        const auto left = vec.take(s.c_stride ? sums.rows : 0);
        const Reg right = reg();
        for (size_t m = 0; m < left.size(); ++m) vec.load(left[m], a + m * s.a_stride, s.a_type, false, tail);
        for (int n = 0; n < columns; ++n) {
            vec.load(right, b + n * s.b_stride, s.b_type, false, tail);
            for (size_t m = 0; m < left.size(); ++m) vec.dot(DOT_F32, sums(m, n), left[m], right);
            if (left.empty()) vec.add(sums(0, n), sums(0, n), right);
        }
        add(a, vec.lanes * size_of(s.a_type));
        add(b, vec.lanes * size_of(s.b_type));
    }

    // Adds up the lanes of four vectors at once.
    void finish_row(const Reg* sums, const RegExp& to) {
        const Scope scope(*this);
        const Reg other = reg();
        const auto merge = [&](const Reg& x, const Reg& y) {
            vshufps(other, x, y, 0x88);
            vshufps(x, x, y, 0xdd);
            vec.add(x, x, other);
        };
        merge(sums[0], sums[1]);
        merge(sums[2], sums[3]);
        merge(sums[0], sums[2]);
        for (int distance = vector_bytes / 2; distance >= 16; distance /= 2) {
            const Reg& x = sums[0];
            isa >= AVX512 ? vshuff32x4(other, x, x, distance == 32 ? 0x4e : 0xb1) : vperm2f128(other, x, x, 1);
            vec.add(x, x, other);
        }
        const Xbyak::Xmm four(sums[0].getIdx());
        if (s.c_stride) vaddps(four, four, ptr[to]);
        vmovups(ptr[to], four);
    }

    const RowDotsSpec& s;
    Vec vec;
    const Gpr a_rows = fetch(arg(offsetof(BrgemmArgs, a))), b_rows = gpr(), c = gpr();
};

}  // namespace

template <>
Kernel generate(Isa isa, const RowDotsSpec& spec) {
    return run_generator<RowDotsGenerator>(isa, spec);
}

}  // namespace dnnlx
