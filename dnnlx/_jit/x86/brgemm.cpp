#include <algorithm>

#include "amx.hpp"
#include "epilogue.hpp"

namespace dnnlx {
namespace {

constexpr int UNROLL = 4;

class BrgemmGenerator : public Generator {
  public:
    BrgemmGenerator(Isa isa, const BrgemmSpec& spec) : Generator(isa), s(spec), vec(*this, s.dot == DOT_F64) {
        mov(b_panel, arg(offsetof(BrgemmArgs, b)));
        mov(ahead, arg(offsetof(BrgemmArgs, prefetch)));
        mov(column, 0);
        repeat(s.n / s.tile_columns, [&] { panel(s.tile_columns); });
        if (s.n % s.tile_columns) panel(static_cast<int>(s.n % s.tile_columns));
    }

  private:
    // All rows of one tile's width of columns.
    void panel(int columns) {
        mov(a_rows, arg(offsetof(BrgemmArgs, a)));
        mov(row, 0);
        for_row_tiles(s.m, arg(offsetof(BrgemmArgs, m)), s.tile_rows, [&](int rows) {
            if (s.prefetch_dst) {
                const Scope scope(*this);
                Epilogue(*this, vec, s.epilogue, offsetof(BrgemmArgs, output), row, column).prefetch(rows, columns);
            }
            const Tile acc = vec.take_tile(rows, columns);
            reduce_batch(acc);
            const Ending ending{s.epilogue, s.partial_stride, offsetof(BrgemmArgs, resume),
                                offsetof(BrgemmArgs, suspend), offsetof(BrgemmArgs, output)};
            end_tile(*this, vec, ending, acc, row, column);
            advance(a_rows, rows * s.a_row_stride);
            add(row, rows);
        });
        advance(b_panel, s.b_tile_stride);
        add(column, columns);
    }

    void reduce_batch(const Tile& acc) {
        const Scope scope(*this);
        const Gpr a = gpr(), b = gpr(), batch = fetch(arg(offsetof(BrgemmArgs, batch)));
        if (s.offsets) {
            const Gpr pair = fetch(arg(offsetof(BrgemmArgs, offsets)));
            return repeat(batch, [&] {
                mov(a, ptr[pair]);
                mov(b, ptr[pair + 8]);
                add(a, a_rows);
                add(b, b_panel);
                add(pair, 16);
                reduce_k(acc, a, b);
            });
        }
        const Gpr a_i = fetch(a_rows), b_i = fetch(b_panel);
        repeat(batch, [&] {
            mov(a, a_i);
            mov(b, b_i);
            advance(a_i, s.a_batch_stride);
            advance(b_i, s.b_batch_stride);
            reduce_k(acc, a, b);
        });
    }

    void reduce_k(const Tile& acc, const Gpr& a, const Gpr& b) {
        const auto steps = [&](int count, bool then_advance) {
            for (int k = 0; k < count; ++k) {
                multiply(acc, a + k * s.a_k_stride, b + k * s.b_k_stride);
                for (int line = k * s.prefetch_lines / UNROLL; line < (k + 1) * s.prefetch_lines / UNROLL; ++line)
                    prefetcht1(ptr[ahead + 64 * line]);
            }
            advance(ahead, 64 * (count * s.prefetch_lines / UNROLL));
            if (!then_advance) return;
            advance(a, count * s.a_k_stride);
            advance(b, count * s.b_k_stride);
        };
        if (s.k) {
            const int64_t rounds = s.k < 2 * UNROLL ? 0 : s.k / UNROLL;
            repeat(rounds, [&] { steps(UNROLL, true); });
            return steps(static_cast<int>(s.k - rounds * UNROLL), false);
        }
        const Gpr count = fetch(arg(offsetof(BrgemmArgs, k)));
        shr(count, __builtin_ctz(UNROLL));
        repeat(count, [&] { steps(UNROLL, true); });
        mov(count, arg(offsetof(BrgemmArgs, k)));
        and_(count, UNROLL - 1);
        repeat(count, [&] { steps(1, true); });
    }

    // acc[m][v] += A[m][k] * B[k][v], for one k.
    void multiply(const Tile& acc, const RegExp& a_k, const RegExp& b_k) {
        const Scope scope(*this);
        const auto b = vec.take(acc.vectors);
        for (int v = 0; v < acc.vectors; ++v)
            vec.load_bits(b[v], b_k + v * vector_bytes, acc.is_tail(v) && !s.b_padded);
        if (acc.vectors == 1 && isa >= AVX512 && (s.dot == DOT_F32 || s.dot == DOT_F64)) {
            for (int m = 0; m < acc.rows; ++m) vec.dot(s.dot, acc(m, 0), b[0], ptr_b[a_k + m * s.a_row_stride]);
            return;
        }
        const Reg a = reg();
        for (int m = 0; m < acc.rows; ++m) {
            vec.broadcast_bits(a, a_k + m * s.a_row_stride);
            for (int v = 0; v < acc.vectors; ++v) vec.dot(s.dot, acc(m, v), a, b[v]);
        }
    }

    const BrgemmSpec& s;
    Vec vec;
    const Gpr a_rows = gpr(), b_panel = gpr(), ahead = gpr();
    const Address row = variable(), column = variable();
};

}  // namespace

template <>
Kernel generate(Isa isa, const BrgemmSpec& spec) {
    if (Kernel kernel = isa == AMX ? generate_on_tiles(spec) : Kernel(); kernel.function) return kernel;
    return run_generator<BrgemmGenerator>(isa, spec);
}

}  // namespace dnnlx
