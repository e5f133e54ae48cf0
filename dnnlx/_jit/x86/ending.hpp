// Ends a brgemm or brdgmm tile: adds the partial sums at `resume`, then stores at `suspend` or through the epilogue.
#pragma once

#include "epilogue.hpp"

namespace dnnlx {

struct Ending {
    const EpilogueSpec& epilogue;
    int64_t partial_stride;
    size_t resume, suspend, output;  // offsets in the arguments
    TileLines lines;                 // not with partial sums
};

template <class Args>
Ending ending_of(const EpilogueSpec& epilogue, int64_t partial_stride, TileLines lines = {}) {
    return {epilogue, partial_stride, offsetof(Args, resume), offsetof(Args, suspend), offsetof(Args, output), lines};
}

inline void end_tile(Generator& g, Vec& vec, const Ending& ending, const Tile& sums, const Xbyak::Operand& row,
                     const Xbyak::Operand& column) {
    const Generator::Scope scope(g);
    const Type type = ending.epilogue.sum_type;
    // Emits `body` for each vector if the pointer in the arguments is not null, and otherwise jumps to `absent`.
    const auto with_partial = [&](size_t pointer, Label& absent, auto body) {
        const Generator::Scope inner(g);
        const Gpr partial = g.fetch(g.arg(pointer));
        g.test(partial, partial);
        g.jz(absent);
        g.mov(g.spare, ending.partial_stride);
        g.imul(g.spare, row);
        g.add(partial, g.spare);
        g.mov(g.spare, column);
        g.lea(partial, g.ptr[partial + g.spare * size_of(type)]);
        for (int m = 0; m < sums.rows; ++m)
            for (int v = 0; v < sums.vectors; ++v)
                body(sums(m, v), partial + m * ending.partial_stride + v * g.vector_bytes, sums.is_tail(v));
    };
    Label resumed, last, done;
    if (ending.partial_stride) {
        with_partial(ending.resume, resumed, [&](const Reg& sum, const RegExp& at, bool tail) {
            const Generator::Scope inner(g);
            const Reg earlier = g.reg();
            vec.load_bits(earlier, at, tail);
            vec.add(sum, sum, earlier, type == S32);
        });
        g.L(resumed);
        with_partial(ending.suspend, last,
                     [&](const Reg& sum, const RegExp& at, bool tail) { vec.store_bits(at, sum, tail); });
        g.jmp(done);
        g.L(last);
    }
    Epilogue epilogue(g, vec, ending.epilogue, ending.output, row, column);
    epilogue.lines = ending.lines;
    epilogue.store(sums);
    g.L(done);
}

}  // namespace dnnlx
