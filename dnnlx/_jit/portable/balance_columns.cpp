#include "dnnlx/balance_columns.hpp"

#include "floats.hpp"
#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

uint32_t magnitude_of(float value) { return bit_cast<uint32_t>(value) & 0x7fffffff; }

void balance_columns(const BalanceColumnsArgs& args, const BalanceColumnsSpec& s) {
    const auto at = [&](int64_t k, int n) -> float& {
        return reinterpret_cast<float*>(args.dst + n / s.width * s.block_stride)[(2 + k) * s.width + n % s.width];
    };
    Magnitudes& sizes = *args.magnitudes = {0, UINT32_MAX, UINT32_MAX};
    for (int64_t k = 0; k < args.k; ++k) {
        uint32_t row = 0;
        for (int n = 0; n < s.n; ++n) {
            Lanes element;
            load(element, F32, args.src + args.offsets[k] + n * size_of(s.src_type), s.src_type, 1);
            row = std::max(row, magnitude_of(at(k, n) = element.f32[0]));
        }
        sizes = {std::max(sizes.largest, row), std::min(sizes.least_row, row), UINT32_MAX};
    }
    for (int n = 0; n < s.n; ++n) {
        float largest = args.totals[n] = at(-2, n) = 0;
        for (int64_t k = 0; k < args.k; ++k) largest = std::fmax(largest, std::fabs(at(k, n)));
        sizes.least_column = std::min(sizes.least_column, magnitude_of(largest) - 1);
        const float scale = at(-1, n) = std::isnormal(largest) ? std::ldexp(0.5f, std::ilogb(largest)) : 0;
        for (int64_t k = 0, whole = args.k - args.k % CROSS_SPAN; k < args.k; ++k) {
            args.totals[n] += at(k, n);
            if (scale != 0) at(k, n) /= k < whole && flips_sign(k) ? -scale : scale;
            if (0 < k && k < whole && opens_pair(k - 1)) at(-2, n) -= at(k - 1, n) * at(k, n);
        }
    }
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const BalanceColumnsSpec& spec) {
    return generated_or_portable(isa, spec, portable::balance_columns);
}

}  // namespace dnnlx
