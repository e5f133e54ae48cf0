#include "lrn.hpp"

#include <cmath>

namespace dnnlx {

void fetch_ahead(Generator& g, const LrnSpec& s, double vectors) {
    const Generator::Scope scope(g);
    const Gpr cursors = g.fetch(g.arg(offsetof(LrnArgs, cursors)));
    for (size_t i = 0; i < s.ahead.size(); ++i) {
        const auto bytes = static_cast<int64_t>(std::ceil(s.ahead[i] * vectors / s.vectors));
        if (!bytes) continue;
        g.mov(g.spare, g.ptr[cursors + 8 * i]);
        for (int64_t line = 0; line < bytes; line += 64) g.prefetcht0(g.ptr[g.spare + line]);
        g.advance(g.spare, bytes);
        g.mov(g.ptr[cursors + 8 * i], g.spare);
    }
}

template <>
Kernel generate(Isa isa, const LrnSpec& spec) {
    if (spec.taps == DOUBLED_TAPS) return generate_doubling(isa, spec);
    if (spec.taps == STACKED_TAPS || spec.taps == UNROLLED_TAPS) return generate_pipelined(isa, spec);
    return generate_windows(isa, spec);
}

}  // namespace dnnlx
