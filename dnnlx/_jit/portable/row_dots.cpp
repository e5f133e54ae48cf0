#include "dnnlx/row_dots.hpp"

#include <numeric>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// Without `a`, the sum of B's row.
float dot(const BrgemmArgs& args, const RowDotsSpec& s, const char* a, const char* b) {
    Lanes sums{}, a_room, b_room;
    for (const int64_t* pair = args.offsets; pair < args.offsets + 2 * args.batch; pair += 2) {
        for (int64_t k = 0; k < args.k; k += RUN) {
            const int count = run_length(k, args.k);
            const float* x =
                a ? view<float>(a_room, F32, a + pair[0] + k * size_of(s.a_type), s.a_type, count) : nullptr;
            const float* y = view<float>(b_room, F32, b + pair[1] + k * size_of(s.b_type), s.b_type, count);
            for (int i = 0; i < count; ++i) sums.f32[i] += x ? x[i] * y[i] : y[i];
        }
    }
    return std::accumulate(sums.f32, sums.f32 + RUN, 0.0f);
}

void row_dots(const BrgemmArgs& args, const RowDotsSpec& s) {
    float* c = static_cast<float*>(args.output.dst) + args.output.offset;
    for (int n = 0; n < s.n; ++n) {
        const char* b = args.b + n * s.b_stride;
        if (!s.c_stride) c[n] = dot(args, s, nullptr, b);
        for (int64_t m = 0; s.c_stride && m < args.m; ++m)
            c[m * s.c_stride / 4 + n] += dot(args, s, args.a + m * s.a_stride, b);
    }
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const RowDotsSpec& spec) { return generated_or_portable(isa, spec, portable::row_dots); }

}  // namespace dnnlx
