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
        for_terms(acc, a_rows, false,
                  [&](const Reg& sum, const Reg& row, const Reg& across) { vec.add(sum, row, across); });
    }

    // acc[m][v] += (A[m][k] + B[k + 1][v]) * (A[m][k + 1] + B[k][v])
    void multiply(const Tile& acc, const RegExp& a_k, const RegExp& b_k) {
        const Generator::Scope scope(g);
        const std::vector<Reg> b[] = {vec.take(acc.vectors), vec.take(acc.vectors)}, a = vec.take(2), sum = vec.take(2);
        for (int v = 0; v < acc.vectors; ++v)
            for (int i = 0; i < 2; ++i) vec.load_bits(b[i][v], b_k + i * s.b_k_stride + v * g.vector_bytes);
        for (int m = 0; m < acc.rows; ++m) {
            for (int i = 0; i < 2; ++i) vec.broadcast_bits(a[i], a_k + m * s.a_row_stride + i * s.a_k_stride);
            for (int v = 0; v < acc.vectors; ++v) {
                for (int i = 0; i < 2; ++i) vec.add(sum[i], a[i], b[1 - i][v]);
                vec.dot(s.dot, acc(m, v), sum[0], sum[1]);
            }
        }
    }

    // Undoes the scales: the row's first, so that only the last product can leave the range.
    void unscale(const Tile& acc, const Gpr& a_rows) {
        for_terms(acc, a_rows, true, [&](const Reg& sum, const Reg& row, const Reg& across) {
            vec.mul(sum, sum, row);
            vec.mul(sum, sum, across);
        });
    }

  private:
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
};

}  // namespace dnnlx
