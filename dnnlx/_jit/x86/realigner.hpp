// Lets rows that start anywhere bypass the cache, with AVX-512: each line is put together from two adjacent vectors.
#pragma once

#include "generator.hpp"

namespace dnnlx {

class Realigner {
  public:
    // `rows` lists the addresses of `count` rows, and `column` counts the elements that have been stored in each.
    Realigner(Generator& g, const RegExp& rows, int count, const Gpr& column)
        : g(g), rows(rows), count(count), column(column), orders(g.local(64 * count)), kept(g.local(64 * count)) {
        const Generator::Scope scope(g);
        const Reg order = g.reg();
        for (int m = 0; m < count; ++m) {
            g.mov(g.spare, g.ptr[rows + 8 * m]);
            g.and_(g.spare, 63);
            g.shr(g.spare, 2);
            g.neg(g.spare);
            g.vpbroadcastd(order, g.spare.cvt32());
            g.vpaddd(order, order, g.constant({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}));
            g.vmovaps(g.ptr[orders + 64 * m], order);
        }
    }

    void store(int m, const RegExp& to, const Reg& value) {
        const Generator::Scope scope(g);
        const Reg line = g.reg();
        Label later, done;
        compose(line, m, to, value);
        g.vmovaps(g.ptr[kept + 64 * m], value);
        g.test(column, column);
        g.jnz(later);
        store_part(line, m, false);
        g.jmp(done);
        g.L(later);
        g.vmovntps(g.ptr[g.spare], line);
        g.L(done);
        g.streamed = true;
    }

    // Stores what the last vectors have left over, for elements of `size` bytes.
    void finish(int size) {
        const Generator::Scope scope(g);
        const Reg line = g.reg();
        Label none;
        g.test(column, column);
        g.jz(none);
        for (int m = 0; m < count; ++m) {
            g.mov(g.spare, g.ptr[rows + 8 * m]);
            compose(line, m, g.spare + column * size, line);
            store_part(line, m, true);
        }
        g.L(none);
    }

  private:
    // The line in which `to` lies, and its address in `spare`.
    void compose(const Reg& line, int m, const RegExp& to, const Reg& value) {
        g.lea(g.spare, g.ptr[to]);
        g.and_(g.spare, -64);
        g.vmovaps(line, g.ptr[orders + 64 * m]);
        g.vpermi2ps(line, value, g.ptr[kept + 64 * m]);
    }

    // Only the words that come from the earlier vector, whose order is negative; or only the others.
    void store_part(const Reg& line, int m, bool earlier) {
        const Generator::Scope scope(g);
        const Reg order = g.reg();
        g.vmovaps(order, g.ptr[orders + 64 * m]);
        g.vpmovd2m(g.k2, order);
        if (!earlier) g.knotw(g.k2, g.k2);
        g.vmovaps(g.ptr[g.spare] | g.k2, line);
    }

    Generator& g;
    const RegExp rows;
    const int count;
    const Gpr column;
    const RegExp orders, kept;  // for each row
};

}  // namespace dnnlx
