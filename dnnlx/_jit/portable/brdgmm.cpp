#include "dnnlx/brdgmm.hpp"

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// sums += one row of A times one tap of B, over n columns from `column` on.
template <class Sum>
void multiply(const BrdgmmSpec& s, const BrdgmmArgs& args, const char* a_row, const char* b_tap, int64_t column, int n,
              Lanes& sums) {
    const Type lane_type = s.epilogue.sum_type;
    Lanes a, b;
    load(a, lane_type, a_row + column * size_of(s.a_type), s.a_type, n);
    if (s.zero_points)
        for (int j = 0; j < n; ++j) a.s32[j] -= args.zero_points[column + j];
    const char* b_first = b_tap + (s.b_period ? column % s.b_period : column) * size_of(s.b_type);
    for (int member = 0; member < s.group; ++member) {
        load(b, lane_type, b_first + member * s.b_tap_stride, s.b_type, n, s.b_period != 1);
        if (s.group == 1) {
            for (int j = 0; j < n; ++j) sums.as<Sum>()[j] += a.as<Sum>()[j] * b.as<Sum>()[j];
        } else {
            for (int j = 0; j < n; ++j) sums.as<Sum>()[j] += a.as<Sum>()[(j & -s.group) + member] * b.as<Sum>()[j];
        }
    }
}

template <class Sum>
void sum_row(const BrdgmmSpec& s, const BrdgmmArgs& args, int64_t row) {
    for (int64_t column = 0; column < s.n;) {
        const int n = run_length(column, s.b_period > 1 ? std::min(s.n, (column / s.b_period + 1) * s.b_period) : s.n);
        Lanes sums;
        std::fill_n(sums.as<Sum>(), n, 0);
        for (int64_t i = 0; i < args.batch; ++i) {
            for (int t = 0; t < s.taps; ++t) {
                const int64_t r = row * s.stride + t * s.dilation - s.padding;
                if (s.a_rows && (r < 0 || r >= s.a_rows)) continue;
                multiply<Sum>(s, args, args.a + args.offsets[2 * i] + r * s.a_row_stride,
                              args.b + args.offsets[2 * i + 1] + t * s.group * s.b_tap_stride, column, n, sums);
            }
        }
        end_run<Sum>(s, args, row, column, sums, n);
        column += n;
    }
}

void brdgmm(const BrdgmmArgs& args, const BrdgmmSpec& s) {
    with_sum_type(s.epilogue.sum_type, [&](auto sum) {
        for (int64_t row = 0; row < (s.m ? s.m : args.m); ++row) sum_row<decltype(sum)>(s, args, row);
    });
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const BrdgmmSpec& spec) { return generated_or_portable(isa, spec, portable::brdgmm); }

}  // namespace dnnlx
