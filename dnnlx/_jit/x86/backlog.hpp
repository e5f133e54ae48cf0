// Lets a brgemm tile's epilogue run a part at a time among the next tile's products, on the pipes that they leave idle.
#pragma once

#include "epilogue.hpp"

namespace dnnlx {

class Backlog {
  public:
    // `row` is the first of the tile being summed.
    Backlog(Generator& g, Vec& vec, const BrgemmSpec& spec, int columns, const Address& row, const Address& column)
        : g(g), vec(vec), s(spec), row(row), column(column), waiting(vec.take_tile(s.tile_rows, columns)) {
        g.mov(next, parts);
    }

    // Runs the next part, or `all` that are left.
    void finish(bool all) {
        const Generator::Scope scope(g);
        Label done;
        g.cmp(next, parts);
        g.jge(done);
        Epilogue epilogue(g, vec, s.epilogue, offsetof(BrgemmArgs, output), first_row, column);
        for (int part = 0; part < parts; ++part) {
            Label later;
            g.cmp(next, part);
            g.jg(later);
            epilogue.store_part(waiting, part, parts);
            g.mov(next, part + 1);
            if (!all) g.jmp(done);
            g.L(later);
        }
        g.L(done);
    }

    // Returns false for a short tile, which cannot wait.
    bool add(const Tile& sums) {
        finish(true);
        if (sums.rows < waiting.rows) return false;
        for (size_t i = 0; i < sums.regs.size(); ++i) vec.move(waiting.regs[i], sums.regs[i]);
        g.mov(g.spare, row);
        g.mov(first_row, g.spare);
        g.mov(next, 0);
        return true;
    }

  private:
    Generator& g;
    Vec& vec;
    const BrgemmSpec& s;
    const Address row, column, first_row = g.variable(), next = g.variable();
    const Tile waiting;
    const int parts = s.k < 32 ? 4 : 7;  // no more than the sum has rounds
};

}  // namespace dnnlx
