// Prefetching that follows a list of runs, so that one call can fetch many rows or planes.
#pragma once

#include "dnnlx/lookahead.hpp"
#include "generator.hpp"

namespace dnnlx {

// `current` holds the address of a Run, which shrinks, and moves on to the next when that is spent.
inline void prefetch_runs(Generator& g, const Xbyak::Operand& current, int lines) {
    if (!lines) return;
    const Generator::Scope scope(g);
    const Gpr run = current.isREG() ? Gpr(current.getIdx()) : g.fetch(current);
    const Address at = g.ptr[run + offsetof(Run, start)], end = g.ptr[run + offsetof(Run, end)];
    g.mov(g.spare, at);
    for (int line = 0; line < lines; ++line) g.prefetcht1(g.ptr[g.spare + 64 * line]);
    g.add(g.spare, 64 * lines);
    g.cmp(g.spare, end);
    g.cmovae(g.spare, end);
    g.mov(at, g.spare);
    g.cmovae(run, g.ptr[run + offsetof(Run, next)]);
    if (!current.isREG()) g.mov(current, run);
}

}  // namespace dnnlx
