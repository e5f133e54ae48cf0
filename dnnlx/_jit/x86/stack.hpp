// The loop over a stack of products, for brgemm on vectors and on tiles.
#pragma once

#include "dnnlx/brgemm.hpp"
#include "generator.hpp"

namespace dnnlx {

// Emits `matrix` once. For a stack, it sees a copy of the arguments that steps from one product to the next.
inline void for_stack(Generator& g, const BrgemmSpec& s, const std::function<void()>& matrix) {
    if (!s.dst_stack_stride) return matrix();
    const RegExp copy = g.local(sizeof(BrgemmArgs));
    for (size_t at = 0; at < sizeof(BrgemmArgs); at += 8) {
        g.mov(g.spare, g.arg(at));
        g.mov(g.ptr[copy + at], g.spare);
    }
    g.lea(g.args, g.ptr[copy]);
    const Label top = g.L();
    matrix();
    g.advance(g.arg(offsetof(BrgemmArgs, a)), s.a_stack_stride);
    g.advance(g.arg(offsetof(BrgemmArgs, b)), s.b_stack_stride);
    g.advance(g.arg(offsetof(BrgemmArgs, output.offset)), s.dst_stack_stride);
    g.dec(g.arg(offsetof(BrgemmArgs, stack)));
    g.jg(top);
}

}  // namespace dnnlx
