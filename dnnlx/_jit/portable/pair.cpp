#include "dnnlx/pair.hpp"

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

void pair(const PairArgs& args, const PairSpec& s) {
    uint16_t &least = args.extremes->least[0], &greatest = args.extremes->greatest[0];
    for (int64_t m = 0; m < args.m; ++m) {
        const auto dst = reinterpret_cast<uint16_t*>(args.dst + m * args.dst_stride);
        for (int half = 0; half < 2; ++half) {
            const auto src = reinterpret_cast<const uint16_t*>((half ? args.second : args.first) + m * args.src_stride);
            for (int64_t n = 0; n < args.n; ++n) {
                const uint16_t bits = dst[2 * n + half] = (half ? s.has_second : s.has_first) ? src[n] : 0;
                least = std::min<uint16_t>(least, 2 * bits - 1);
                greatest = std::max<uint16_t>(greatest, 2 * bits);
            }
        }
    }
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const PairSpec& spec) { return generated_or_portable(isa, spec, portable::pair); }

}  // namespace dnnlx
