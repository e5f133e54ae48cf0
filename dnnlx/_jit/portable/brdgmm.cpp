#include "dnnlx/brdgmm.hpp"

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// One of the weights in each S32 of B.
template <class Sum>
const Sum* part_of_words(const BrdgmmSpec& s, Lanes& room, const char* b_run, int n) {
    const Type type = s.word_groups && s.a_type != U8 ? s.a_type : S8;
    load(room, s.epilogue.sum_type, b_run, type, n, 4 / size_of(type));
    return room.as<Sum>();
}

// sums += one row of A times one tap of B, over n columns. `zero_points` may be null.
template <class Sum>
void multiply(const BrdgmmSpec& s, const char* a_run, const char* b_run, const int32_t* zero_points, int n, Sum* sums) {
    const Type lane_type = s.epilogue.sum_type;
    Lanes a_room, b_room, members;
    if (s.column_step > 1) load(a_room, lane_type, a_run, s.a_type, n, s.column_step);
    const Sum* a = s.column_step > 1 ? a_room.as<Sum>() : view<Sum>(a_room, lane_type, a_run, s.a_type, n);
    if (zero_points) {
#pragma omp simd
        for (int j = 0; j < n; ++j) a_room.as<Sum>()[j] = a[j] - zero_points[j];
        a = a_room.as<Sum>();
    }
    for (int member = 0; member < s.group; ++member) {
        const int byte = member * (s.word_groups ? size_of(s.a_type) : 4);
        const char* row = b_run + byte / 4 * s.b_tap_stride + byte % 4;
        for (int j = 0; s.group > 1 && j < n; ++j) members.as<Sum>()[j] = a[(j & -s.group) + member];
        const Sum* x = s.group > 1 ? members.as<Sum>() : a;
        const Sum* b = s.byte_taps || s.word_groups
                           ? part_of_words<Sum>(s, b_room, row, n)
                           : view<Sum>(b_room, lane_type, row, s.b_type, s.b_period == 1 ? 1 : n);
        const auto add = [=](auto weight) {
#pragma omp simd
            for (int j = 0; j < n; ++j) sums[j] = add_product(sums[j], x[j], weight(j));
        };
        s.b_period == 1 ? add([only = *b](int) { return only; }) : add([b](int j) { return b[j]; });
    }
}

// Adds one line of term i to the sums of a run of n columns.
template <class Sum>
void add_line(const BrdgmmSpec& s, const BrdgmmArgs& args, int64_t i, const char* a, const char* b, int64_t row,
              int64_t column, int n, Sum* sums) {
    const int step = s.column_step;
    const int64_t first = s.a_columns ? args.first_column + args.shifts[i] + column * step : 0;
    const int64_t low = std::max<int64_t>((step - 1 - first) / step, 0);
    const int64_t high = s.a_columns ? std::min<int64_t>(n, (s.a_columns - first + step - 1) / step) : n;
    a += args.offsets[2 * i] + (column + low) * step * size_of(s.a_type);
    b += args.offsets[2 * i + 1] + (s.b_period ? (column + low) % s.b_period : column) * size_of(s.b_type);
    for (int t = 0; low < high && t < s.taps - (i >= args.batch && !s.woven); ++t) {
        const int64_t r = row / s.phases * s.stride + t * s.dilation - s.padding;
        const int own = static_cast<int>(row % s.phases) * s.taps + t;
        if (!has_tap(s, own) || (s.a_rows && (r < 0 || r >= s.a_rows))) continue;
        const int64_t tap = s.byte_taps ? t / 4 * s.b_tap_stride + t % 4 : own * rows_per_tap(s) * s.b_tap_stride;
        multiply(s, a + r * s.a_row_stride, b + tap, s.zero_points ? args.zero_points + column : nullptr,
                 static_cast<int>(high - low), sums + low);
    }
}

// Over the terms from `first` to `end`.
template <class Sum>
void sum_run(const BrdgmmSpec& s, const BrdgmmArgs& args, int64_t first, int64_t end, int line, int64_t row,
             int64_t column, int n, Sum* sums) {
    std::fill_n(sums, n, 0);
    for (int64_t i = first; i < end; ++i)
        for (int k = 0; k < s.lines.taps; ++k) {
            const int64_t r = line * s.lines.stride + k * s.lines.dilation;
            if (s.lines.present && (args.first_line + r < 0 || args.first_line + r >= s.lines.present)) continue;
            add_line(s, args, i, args.a + r * s.lines.a_step, args.b + k * s.lines.b_step, row, column, n, sums);
        }
}

template <class Sum>
void sum_row(const BrdgmmSpec& s, const BrdgmmArgs& args, int line, int64_t row) {
    for (int64_t column = 0; column < s.n;) {
        const int n = run_length(column, s.b_period > 1 ? std::min(s.n, (column / s.b_period + 1) * s.b_period) : s.n);
        Lanes sums;
        if (s.woven) {
            Sum even[RUN / 2], odd[RUN / 2];
            sum_run(s, args, 0, args.batch, line, row, column / 2, (n + 1) / 2, even);
            sum_run(s, args, args.batch, args.batch + s.odd_terms, line, row, column / 2, (n + 1) / 2, odd);
            for (int j = 0; j < (n + 1) / 2; ++j) sums.as<Sum>()[2 * j] = even[j], sums.as<Sum>()[2 * j + 1] = odd[j];
        } else {
            sum_run(s, args, 0, args.batch + s.short_terms, line, row, column, n, sums.as<Sum>());
        }
        end_run<Sum>(s, args, row, column, sums, n);
        column += n;
    }
}

void brdgmm(const BrdgmmArgs& first, const BrdgmmSpec& s) {
    with_sum_type(s.epilogue.sum_type, [&](auto sum) {
        BrdgmmArgs args = first;
        for (int line = 0; line < s.lines.outputs; ++line, args.output.offset += s.lines.dst_step)
            for (int64_t row = 0; row < (s.m ? s.m : args.m) * s.phases; ++row)
                sum_row<decltype(sum)>(s, args, line, row);
    });
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const BrdgmmSpec& spec) { return generated_or_portable(isa, spec, portable::brdgmm); }

}  // namespace dnnlx
