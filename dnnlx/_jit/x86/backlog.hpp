// Lets a brgemm tile's epilogue run a row at a time among the next tile's products, on the pipes that they leave idle.
#pragma once

#include "epilogue.hpp"

namespace dnnlx {

class Backlog {
  public:
    // `row` is the first of the tile being summed, and so the end of those that wait.
    Backlog(Generator& g, Vec& vec, const BrgemmSpec& spec, int columns, const Address& row, const Address& column)
        : g(g), vec(vec), s(spec), row(row), column(column), waiting(vec.take_tile(s.tile_rows, columns)) {
        g.mov(next, 0);
    }

    // Finishes one waiting row, or `all`.
    void finish(bool all) {
        const Generator::Scope scope(g);
        Label done;
        const Label top = g.L();
        g.mov(g.spare, next);
        g.cmp(g.spare, row);
        g.jge(done);
        Epilogue(g, vec, s.epilogue, offsetof(BrgemmArgs, output), next, column).store(waiting.part(0, 1));
        wait(waiting.part(1, waiting.rows).regs);
        g.inc(next);
        if (all) g.jmp(top);
        g.L(done);
    }

    void add(const Tile& sums) {
        finish(true);
        wait(sums.regs);
    }

  private:
    void wait(const std::vector<Reg>& sums) {
        for (size_t i = 0; i < sums.size(); ++i) vec.move(waiting.regs[i], sums[i]);
    }

    Generator& g;
    Vec& vec;
    const BrgemmSpec& s;
    const Address row, column, next = g.variable();
    const Tile waiting;
};

}  // namespace dnnlx
