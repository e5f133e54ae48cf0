#include "dnnlx/reorder.hpp"

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

void reorder(const ReorderArgs& args, const ReorderSpec& s) {
    constexpr int64_t BAND = 16;  // rows that share the cache lines of a transposed source
    for (int64_t top = 0; top < args.m; top += BAND) {
        for (int64_t column = 0; column < args.n; column += RUN) {
            for (int64_t row = top; row < std::min(top + BAND, args.m); ++row) {
                const int n = run_length(column, args.n);
                const char* from = args.src + (row * s.row_stride + column * s.column_stride) * size_of(s.src_type);
                Lanes values;
                load(values, s.epilogue.sum_type, from, s.src_type, n, s.column_stride);
                finish(s.epilogue, args.output, row, column, values, n);
            }
        }
    }
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const ReorderSpec& spec) { return generated_or_portable(isa, spec, portable::reorder); }

}  // namespace dnnlx
