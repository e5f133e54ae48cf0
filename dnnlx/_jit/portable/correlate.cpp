#include "dnnlx/correlate.hpp"

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// sums += A * B over the pixels of one tap, for n columns. Without `a`, sums += B.
template <class Sum>
void add_products(const CorrelateSpec& s, const CorrelateArgs& args, const CorrelateTap& tap, const char* a,
                  const char* b, int n, Sum* sums) {
    Lanes total, a_lanes, b_lanes;
    std::fill_n(total.as<Sum>(), n, 0);
    std::fill_n(a_lanes.as<Sum>(), n, 1);
    for (int64_t r = 0; r < args.rows; ++r) {
        for (int64_t p = tap.low; p < tap.high; ++p) {
            if (a) load(a_lanes, s.sum_type, a + r * s.a_row_stride + p * s.a_pixel_stride + tap.offset, s.a_type, n);
            for (int j = 0; s.group > 1 && j < n; ++j)
                a_lanes.as<Sum>()[j] = a_lanes.as<Sum>()[(j & -s.group) + args.member];
            load(b_lanes, s.sum_type, b + r * s.b_row_stride + p * s.b_pixel_stride, s.b_type,
                 (n - 1) / s.b_repeat + 1);
            for (int j = n - 1; s.b_repeat > 1 && j > 0; --j) b_lanes.as<Sum>()[j] = b_lanes.as<Sum>()[j / 2];
            for (int j = 0; j < n; ++j) total.as<Sum>()[j] += a_lanes.as<Sum>()[j] * b_lanes.as<Sum>()[j];
        }
    }
    for (int j = 0; j < n; ++j) sums[j] += total.as<Sum>()[j];
}

template <class Sum>
void correlate(const CorrelateArgs& args, const CorrelateSpec& s) {
    for (int64_t column = 0; column < args.n; column += RUN) {
        const auto add = [&](const CorrelateTap& tap, const char* a, char* sums) {
            add_products(s, args, tap, a, args.b + column / s.b_repeat * size_of(s.b_type), run_length(column, args.n),
                         reinterpret_cast<Sum*>(sums) + column);
        };
        for (int band = 0; band < s.bands; ++band)
            for (size_t t = 0; t < s.taps.size(); ++t)
                add(s.taps[t], args.a + band * s.a_band_stride + column * size_of(s.a_type),
                    args.sums + band * s.sum_band_stride + t * s.sum_tap_stride);
        if (args.totals) add({0, 0, s.pixels}, nullptr, args.totals);
    }
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const CorrelateSpec& spec) {
    const auto run = spec.sum_type == F64 ? portable::correlate<double> : portable::correlate<float>;
    return generated_or_portable(isa, spec, run);
}

}  // namespace dnnlx
