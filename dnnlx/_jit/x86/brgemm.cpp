#include <algorithm>
#include <optional>

#include "amx.hpp"
#include "epilogue.hpp"
#include "fold.hpp"
#include "stack.hpp"

namespace dnnlx {
namespace {

constexpr int UNROLL = 4;

class BrgemmGenerator : public Generator {
  public:
    BrgemmGenerator(Isa isa, const BrgemmSpec& spec) : Generator(isa), s(spec), vec(*this, s.dot == DOT_F64) {
        mov(ahead, arg(offsetof(BrgemmArgs, prefetch)));
        for_stack(*this, s, [&] { matrix(); });
    }

  private:
    void matrix() {
        const int folded = s.fold > 1 ? static_cast<int>((s.n - 1) % vec.lanes) + 1 : 0;
        const int last = static_cast<int>((s.n - folded) % s.tile_columns);
        mov(b_panel, arg(offsetof(BrgemmArgs, b)));
        mov(column, 0);
        repeat((s.n - folded) / s.tile_columns, [&] { panel(s.tile_columns); });
        if (last) panel(last);
        if (!folded) return;
        if (last) advance(b_panel, last / vec.lanes * vector_bytes - s.b_tile_stride);
        fold.emplace(*this, vec, s, folded);
        panel(folded);
    }

    // All rows of one tile's width of columns.
    void panel(int columns) {
        pairs_rows = columns > vec.lanes && (columns - 1) % vec.lanes < vec.lanes / 2;
        mov(a_rows, arg(offsetof(BrgemmArgs, a)));
        mov(row, 0);
        for_row_tiles(s.m, arg(offsetof(BrgemmArgs, m)), fold ? fold->most_rows() : s.tile_rows, [&](int rows) {
            if (s.prefetch_dst) {
                const Scope scope(*this);
                Epilogue(*this, vec, s.epilogue, offsetof(BrgemmArgs, output), row, column).prefetch(rows, columns);
            }
            const Tile acc = fold ? fold->take_tile(rows) : vec.take_tile(rows, columns);
            if (pairs_rows) vec.prepare_halves();
            reduce_batch(acc);
            for (int m = 1; pairs_rows && m < rows; m += 2)
                vec.repeat_half(acc(m, acc.vectors - 1), acc(m - 1, acc.vectors - 1), true);
            const Ending ending{s.epilogue, s.partial_stride, offsetof(BrgemmArgs, resume),
                                offsetof(BrgemmArgs, suspend), offsetof(BrgemmArgs, output)};
            end_tile(*this, vec, ending, fold ? fold->unfold(acc) : acc, row, column);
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
            return for_terms(batch, [&] {
                mov(a, ptr[pair]);
                mov(b, ptr[pair + 8]);
                add(a, a_rows);
                add(b, b_panel);
                add(pair, 16);
                reduce_k(acc, a, b);
            });
        }
        const Gpr a_i = fetch(a_rows), b_i = fetch(b_panel);
        for_terms(batch, [&] {
            mov(a, a_i);
            mov(b, b_i);
            advance(a_i, s.a_batch_stride);
            advance(b_i, s.b_batch_stride);
            reduce_k(acc, a, b);
        });
    }

    void for_terms(const Gpr& batch, const std::function<void()>& term) {
        if (s.batch_unroll > 1) {
            Label rest;
            const Label top = L();
            cmp(batch, s.batch_unroll);
            jl(rest);
            for (int i = 0; i < s.batch_unroll; ++i) {
                const Scope scope(*this);
                term();
            }
            sub(batch, s.batch_unroll);
            jmp(top);
            L(rest);
        }
        repeat(batch, term);
    }

    void reduce_k(const Tile& acc, const Gpr& a, const Gpr& b) {
        const int at_once = fold ? fold->steps : 1, unroll = std::max(UNROLL, at_once);
        const auto steps = [&](int count, bool then_advance) {
            for (int k = 0; k < count; ++k) {
                const RegExp a_k = a + k * s.a_k_stride, b_k = b + k * s.b_k_stride;
                const bool whole = k < count - count % at_once;
                if (!fold) multiply(acc, a_k, b_k);
                if (fold && (!whole || k % at_once == 0)) fold->multiply(acc, a_k, b_k, whole);
                for (int line = k * s.prefetch_lines / UNROLL; line < (k + 1) * s.prefetch_lines / UNROLL; ++line)
                    prefetcht1(ptr[ahead + 64 * line]);
            }
            advance(ahead, 64 * (count * s.prefetch_lines / UNROLL));
            if (!then_advance) return;
            advance(a, count * s.a_k_stride);
            advance(b, count * s.b_k_stride);
        };
        if (s.k) {
            const int64_t rounds = s.k < 2 * unroll ? 0 : s.k / unroll;
            repeat(rounds, [&] { steps(unroll, true); });
            return steps(static_cast<int>(s.k - rounds * unroll), false);
        }
        const Gpr count = fetch(arg(offsetof(BrgemmArgs, k)));
        shr(count, __builtin_ctz(unroll));
        repeat(count, [&] { steps(unroll, true); });
        mov(count, arg(offsetof(BrgemmArgs, k)));
        and_(count, unroll - 1);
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
        const int paired = pairs_rows ? acc.rows / 2 * 2 : 0;
        if (paired) vec.repeat_half(b.back(), b.back(), false);
        for (int m = 0; m < paired; m += 2) multiply_pair(acc, m, a, a_k + m * s.a_row_stride, b);
        for (int m = paired; m < acc.rows; ++m) {
            vec.broadcast_bits(a, a_k + m * s.a_row_stride);
            for (int v = 0; v < acc.vectors; ++v) vec.dot(s.dot, acc(m, v), a, b[v]);
        }
    }

    // Rows m and m + 1 share their last vector, half each; the register that this frees holds the second row's A.
    void multiply_pair(const Tile& acc, int m, const Reg& a, const RegExp& a_m, const std::vector<Reg>& b) {
        const int last = acc.vectors - 1;
        const Reg factors[] = {a, acc(m + 1, last)};
        for (int i = 0; i < 2; ++i) {
            vec.broadcast_bits(factors[i], a_m + i * s.a_row_stride);
            for (int v = 0; v < last; ++v) vec.dot(s.dot, acc(m + i, v), factors[i], b[v]);
        }
        vec.take_high_half(a, factors[1]);
        vec.dot(s.dot, acc(m, last), a, b[last]);
    }

    const BrgemmSpec& s;
    Vec vec;
    bool pairs_rows = false;   // the panel's last vector is at most half full
    std::optional<Fold> fold;  // while the last columns are emitted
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
