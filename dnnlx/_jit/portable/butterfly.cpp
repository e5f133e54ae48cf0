#include "dnnlx/butterfly.hpp"

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

void run(const ButterflyArgs& args, const ButterflySpec& s, int64_t block, int64_t column) {
    const int n = run_length(column, s.columns);
    const auto at = [&](const Points& points, size_t number, int step = 1) {
        return (points.offsets[number] + block * points.block_stride + column * step) * size_of(s.type);
    };
    const auto input = [&](size_t number, Lanes& to, Type) {
        const size_t factor = number - s.src.offsets.size(), held = factor - s.factors.offsets.size();
        const int step = !s.shared_factors;
        if (number < s.src.offsets.size()) return load(to, s.type, args.src + at(s.src, number), s.type, n);
        if (factor >= s.factors.offsets.size()) return load(to, s.type, args.dst + at(s.dst, held), s.type, n);
        load(to, s.type, args.factors + at(s.factors, factor, step), s.type, n, step);
    };
    const auto output = [&](int number, Lanes& from, Type) {
        store(args.dst + at(s.dst, number), s.type, from, s.type, n);
    };
    evaluate(s.program, s.type, n, std::cref(input), std::cref(output));
}

void butterfly(const ButterflyArgs& args, const ButterflySpec& s) {
    for (int64_t block = 0; block < s.blocks; ++block)
        for (int64_t column = 0; column < s.columns; column += RUN) run(args, s, block, column);
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const ButterflySpec& spec) { return generated_or_portable(isa, spec, portable::butterfly); }

}  // namespace dnnlx
