#include "dnnlx/balance.hpp"

#include <cstring>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

uint32_t bits_of(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    return bits;
}

RowTerms balance_slice(float* a, const float* gains, int64_t steps, int32_t* refused) {
    float largest = 0, correction = 0;
    for (int64_t k = 0; k < steps; ++k) largest = std::fmax(largest, std::fabs(a[k] *= gains[k]));
    if (largest == 0) return {0, 0};
    if (bits_of(largest) <= LEAST_SCALE || bits_of(largest) > GREATEST_SCALE) return {0, float(*refused = 1)};
    const float scale = std::ldexp(1.0f, std::ilogb(largest));
    for (int64_t k = 0; k < steps; ++k) a[k] *= 2 / scale;
    for (int64_t k = 0; k < steps - steps % CROSS_SPAN; ++k) correction -= opens_pair(k) ? a[k] * a[k + 1] : 0;
    return {correction, scale};
}

void balance(const BalanceArgs& args, const BalanceSpec& s) {
    const int64_t depth = s.run * static_cast<int64_t>(s.runs.size());
    for (int64_t m = 0; m < args.m; ++m) {
        for (int64_t first = 0; first < depth; first += s.slice) {
            char* dst = args.dst + first / s.slice * s.dst_slice_stride + m * s.dst_stride;
            const auto a = reinterpret_cast<float*>(dst);
            const int64_t steps = std::min(s.slice, depth - first);
            for (int64_t k = first, count; k < first + steps; k += count) {
                const char* src = args.src + m * s.src_stride + s.runs[k / s.run] + k % s.run * size_of(s.src_type);
                Lanes values;
                count = run_length(k, std::min(first + steps, k + s.run - k % s.run));
                load(values, F32, src, s.src_type, static_cast<int>(count));
                std::copy_n(values.f32, count, a + k - first);
            }
            reinterpret_cast<RowTerms*>(dst + s.dst_stride)[-1] =
                balance_slice(a, args.gains + first, steps, args.refused);
        }
    }
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const BalanceSpec& spec) { return generated_or_portable(isa, spec, portable::balance); }

}  // namespace dnnlx
