// Fetches a brgemm tile's result, and the operands like it, a few rows in each round of the loop over k: all at once,
// they would fill the buffers for cache misses and stall the products.
#pragma once

#include "epilogue.hpp"

namespace dnnlx {

class TileFetcher {
  public:
    TileFetcher(Generator& g, Vec& vec, const BrgemmSpec& s, int rows, int columns, const Address& row,
                const Address& column)
        : g(g), desc(s.epilogue), rows(rows), columns(columns) {
        for (const ResultSized tensor : worth_prefetching(desc)) cursors.emplace_back(tensor, g.variable());
        const Generator::Scope scope(g);
        const int ahead = s.m && s.m < 4 * rows ? 0 : 2 * rows;  // a short call has no later tiles to think of
        Epilogue epilogue(g, vec, desc, offsetof(BrgemmArgs, output), row, column);
        for (const auto& [tensor, cursor] : cursors) {
            g.lea(g.spare, g.ptr[epilogue.locate(tensor)]);
            g.advance(g.spare, ahead * desc.row_stride * size_of(tensor.type));
            g.mov(cursor, g.spare);
        }
        g.mov(left, rows);
        if (!s.partial_stride) return;
        Label stores;
        g.cmp(g.arg(offsetof(BrgemmArgs, suspend)), 0);
        g.je(stores);
        g.mov(left, 0);
        g.L(stores);
    }

    // In a loop that runs about so many `rounds`.
    void fetch(int64_t rounds) {
        const int count = static_cast<int>((rows + rounds - 1) / rounds);
        Label done;
        g.cmp(left, 0);
        g.jle(done);
        g.sub(left, count);
        for (const auto& [tensor, cursor] : cursors) {
            g.mov(g.spare, cursor);
            prefetch_tile(g, desc, {}, g.spare, tensor.type, count, columns);
            g.advance(cursor, count * desc.row_stride * size_of(tensor.type));
        }
        g.L(done);
    }

  private:
    Generator& g;
    const EpilogueSpec& desc;
    const int rows, columns;
    const Address left = g.variable();
    std::vector<std::pair<ResultSized, Address>> cursors;
};

}  // namespace dnnlx
