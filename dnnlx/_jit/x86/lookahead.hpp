// Prefetching along a list of runs.
#pragma once

#include "dnnlx/lookahead.hpp"
#include "generator.hpp"

namespace dnnlx {

// Prefetches `pace` bytes of the Run at offset `run` in the arguments, and moves it on.
inline void look_ahead(Generator& g, size_t run, int pace) {
    if (!pace) return;
    const Generator::Scope scope(g);
    const Gpr at = g.fetch(g.arg(run + offsetof(Run, start)));
    for (int byte = 0; byte < pace; byte += 64) g.prefetcht0(g.ptr[at + byte]);
    g.add(at, pace);
    Label within;
    g.cmp(at, g.arg(run + offsetof(Run, end)));
    g.jb(within);
    g.mov(g.spare, g.arg(run + offsetof(Run, next)));
    for (const size_t field : {offsetof(Run, next), offsetof(Run, end)}) {
        g.mov(at, g.ptr[g.spare + field]);
        g.mov(g.arg(run + field), at);
    }
    g.mov(at, g.ptr[g.spare + offsetof(Run, start)]);
    g.L(within);
    g.mov(g.arg(run + offsetof(Run, start)), at);
}

}  // namespace dnnlx
