// brgemm's part in crossed products: see dnnlx/balance.hpp.
#pragma once

#include "dnnlx/balance.hpp"
#include "vec.hpp"

namespace dnnlx {

class Crossing {
  public:
    Crossing(Generator& g, Vec& vec, const BrgemmSpec& spec) : g(g), vec(vec), s(spec) {}

    // acc[m][v] = the corrections of its row and its column.
    void correct(const Tile& acc, const Gpr& a_rows) {
        if (s.dot == DOT_S16) return start_integers(acc, a_rows);
        for_terms(acc, a_rows, false,
                  [&](const Reg& sum, const Reg& row, const Reg& across) { vec.add(sum, row, across); });
    }

    // Whether `multiply`, at the start of a pair, does step k of a whole span.
    bool takes(int k) const {
        for (int i = 0; i < steps && i <= k; ++i)
            if (opens_pair(k - i)) return true;
        return false;
    }

    // acc[m][v] += (A[m][k] + B[k + 1][v]) * (A[m][k + 1] + B[k][v])
    //
    // Zen 4 overlaps additions only with products close by, and a broadcast into a register holds up one of them. So a
    // woven kernel does the plain step after the pair too, and floats are broadcast by the instructions that use them.
    void multiply(const Tile& acc, const RegExp& a_k, const RegExp& b_k) {
        const Generator::Scope scope(g);
        const bool integer = s.dot == DOT_S16;
        const auto b = vec.take(steps * acc.vectors), a = vec.take(s.woven && !integer ? 0 : 2), sum = vec.take(2);
        for (int v = 0; v < acc.vectors; ++v)
            for (int i = 0; i < steps; ++i)
                vec.load_bits(b[v * steps + i], b_k + i * s.b_k_stride + v * g.vector_bytes);
        for (int m = 0; m < acc.rows; ++m) {
            const auto a_at = [&](int i) { return a_k + m * s.a_row_stride + i * s.a_k_stride; };
            for (size_t i = 0; i < a.size(); ++i) vec.broadcast_bits(a[i], a_at(i));
            for (int v = 0; v < acc.vectors; ++v) {
                for (int i = 0; i < 2; ++i) {
                    const Reg& other = b[v * steps + 1 - i];
                    if (a.empty())
                        vec.add(sum[i], other, g.ptr_b[a_at(i)]);
                    else
                        integer ? g.vpaddw(sum[i], a[i], other) : vec.add(sum[i], a[i], other);
                }
                vec.dot(s.dot, acc(m, v), sum[0], sum[1]);
                if (s.woven) vec.dot(s.dot, acc(m, v), b[v * steps + 2], g.ptr_b[a_at(2)]);
            }
        }
    }

    // Undoes the scales: the row's first, so that only the last product can leave the range.
    void unscale(const Tile& acc, const Gpr& a_rows) {
        if (s.dot == DOT_S16) return finish_integers(acc);
        for_terms(acc, a_rows, true, [&](const Reg& sum, const Reg& row, const Reg& across) {
            vec.mul(sum, sum, row);
            vec.mul(sum, sum, across);
        });
    }

  private:
    // The sums start as the columns' corrections. Those of the rows wait on the stack, since they take long to add up.
    void start_integers(const Tile& acc, const Gpr& a_rows) {
        if (!s.k || s.a_k_stride != 4) throw Unsupported();
        const Generator::Scope scope(g);
        const auto across = vec.take(acc.vectors);
        const Reg other = g.reg();
        const Gpr a = g.fetch(a_rows), b = g.fetch(g.arg(offsetof(BrgemmArgs, b)));
        uint32_t opening = 0;
        for (int k = 0; k < CROSS_SPAN; ++k) opening |= opens_pair(k) << k;
        g.kmovw(g.k3, g.constant({opening}));
        const auto add_term = [&] {
            for (int v = 0; v < acc.vectors; ++v) {
                const Address terms = g.ptr[b + s.k * s.b_k_stride + v * g.vector_bytes];
                s.offsets ? vec.add(across[v], across[v], terms, true) : vec.move(across[v], terms);
            }
            for (int64_t at = 0; at < s.k / CROSS_SPAN * g.vector_bytes; at += g.vector_bytes)
                for (int m = 0; m < acc.rows; ++m) {
                    vec.load_bits(other, a + m * s.a_row_stride + at);
                    vec.dot(s.dot, acc(m, 0) | g.k3, other, g.ptr[a + m * s.a_row_stride + at + 4]);
                }
        };
        if (s.offsets) {
            const Gpr pair = g.fetch(g.arg(offsetof(BrgemmArgs, offsets)));
            for (const Reg& r : across) vec.zero(r);
            g.repeat(g.fetch(g.arg(offsetof(BrgemmArgs, batch))), [&] {
                g.mov(a, g.ptr[pair]);
                g.mov(b, g.ptr[pair + 8]);
                g.add(a, a_rows);
                g.add(b, g.arg(offsetof(BrgemmArgs, b)));
                add_term();
                g.add(pair, 16);
            });
        } else {
            add_term();
        }
        std::vector<Reg> rows;
        for (int m = 0; m < acc.rows; ++m) rows.push_back(acc(m, 0));
        vec.store_bits(row_terms, sum_lanes(rows, other));
        for (int m = 0; m < acc.rows; ++m)
            for (int v = 0; v < acc.vectors; ++v) vec.move(acc(m, v), across[v]);
    }

    void finish_integers(const Tile& acc) {
        const Generator::Scope scope(g);
        const Reg row = g.reg();
        for (int m = 0; m < acc.rows; ++m) {
            vec.broadcast_bits(row, row_terms + 4 * m);
            for (int v = 0; v < acc.vectors; ++v) vec.sub(acc(m, v), acc(m, v), row, true);
        }
    }

    // Lane i of the result is the sum of the lanes of rows[i]. Each round halves the lanes that a row has.
    Reg sum_lanes(std::vector<Reg> rows, const Reg& odd) {
        for (int round = 0; round < 4; ++round) {
            for (size_t i = 0; i < rows.size(); i += 2) {
                const Reg even = rows[i], next = rows[std::min(i + 1, rows.size() - 1)];
                for (const auto& [to, picks] : {std::pair{odd, 0xdd}, {even, 0x88}})
                    round < 2 ? g.vshufps(to, even, next, picks) : g.vshuff32x4(to, even, next, picks);
                vec.add(rows[i / 2] = even, even, odd, true);
            }
            rows.resize((rows.size() + 1) / 2);
        }
        return rows[0];
    }

    template <class Body>
    void for_terms(const Tile& acc, const Gpr& a_rows, bool scales, Body body) {
        const Generator::Scope scope(g);
        const Gpr columns = g.fetch(g.arg(offsetof(BrgemmArgs, column_terms)));
        const auto across = vec.take(acc.vectors);
        const Reg row = g.reg();
        for (int v = 0; v < acc.vectors; ++v)
            vec.load_bits(across[v], columns + (scales * s.b_k_stride + v * g.vector_bytes));
        for (int m = 0; m < acc.rows; ++m) {
            vec.broadcast_bits(row, a_rows + row_term(s, m, scales));
            for (int v = 0; v < acc.vectors; ++v) body(acc(m, v), row, across[v]);
        }
    }

    Generator& g;
    Vec& vec;
    const BrgemmSpec& s;
    const int steps = s.woven ? 3 : 2;
    const RegExp row_terms = g.local(g.vector_bytes);
};

}  // namespace dnnlx
