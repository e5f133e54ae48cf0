#include "dnnlx/resample.hpp"

#include <cstring>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// Calls `body(offset, weight)` for each tap of an output. An axis with no table has one, at its stride.
template <class Sum, class Body>
void for_taps(const char* table, int64_t most, int64_t stride, int64_t output, Body body) {
    if (!most) return body(output * stride, Sum(1));
    const Tap* entry = reinterpret_cast<const Tap*>(table) + output * (1 + most);
    for (const Tap* tap = entry + 1; tap <= entry + entry->offset; ++tap)
        body(tap->offset, static_cast<Sum>(sizeof(Sum) == 8 ? tap->f64 : tap->f32));
}

// n elements as sums: where they lie if they need no conversion, else in `converted`.
template <class Sum>
const Sum* read(const ResampleSpec& s, const char* from, int n, Lanes& converted) {
    if (s.src_type == s.epilogue.sum_type) return reinterpret_cast<const Sum*>(from);
    load(converted, s.epilogue.sum_type, from, s.src_type, n);
    return converted.as<Sum>();
}

template <class Sum>
void blend_pixel(const ResampleArgs& args, const ResampleSpec& s, int64_t row, int64_t pixel) {
    Output output = args.output;
    output.offset += pixel * s.dst_pixel_stride;
    for (int64_t column = 0; column < args.n; column += RUN) {
        const int n = run_length(column, args.n);
        Lanes sums, converted;
        std::fill_n(sums.as<Sum>(), n, 0);
        for_taps<Sum>(args.row_table, s.row_taps, s.src_row_stride, row, [&](int64_t r, Sum a) {
            for_taps<Sum>(args.pixel_table, s.pixel_taps, s.src_pixel_stride, pixel, [&](int64_t t, Sum b) {
                const Sum* values = read<Sum>(s, args.src + r + t + column * size_of(s.src_type), n, converted);
                if (!s.weighted) return void(std::copy_n(values, n, sums.as<Sum>()));
                for (int j = 0; j < n; ++j) sums.as<Sum>()[j] += a * b * values[j];
            });
        });
        finish(s.epilogue, output, row, column, sums, n);
    }
}

// Sums one vector of outputs, and returns the next one's place in the table.
template <class Sum>
const char* pick_vector(const ResampleSpec& s, const char* line, const char* table, Sum* sums) {
    constexpr int WORDS = sizeof(Sum) / 4;
    for (Window window{}; !window.last;) {
        std::memcpy(&window, table, sizeof window);
        table += sizeof window;
        Lanes converted;
        const Sum* values = read<Sum>(s, line + window.offset, s.window, converted);
        for (int round = 0; round < window.rounds; ++round, table += s.lanes * (sizeof(Sum) + WORDS)) {
            const auto* weights = reinterpret_cast<const Sum*>(table);
            const auto* picks = reinterpret_cast<const uint8_t*>(weights + s.lanes);
            for (int j = 0; j < s.lanes; ++j) {
                if (!picks[j * WORDS]) continue;
                const Sum value = values[(picks[j * WORDS] - PICKED) / WORDS];
                sums[j] = s.weighted ? sums[j] + weights[j] * value : value;
            }
        }
    }
    return table;
}

template <class Sum>
void pick_row(const ResampleArgs& args, const ResampleSpec& s, int64_t row) {
    const char* table = args.pixel_table;
    for (int64_t column = 0; column < args.n; column += RUN) {
        const int n = run_length(column, args.n);
        Lanes sums;
        std::fill_n(sums.as<Sum>(), RUN, 0);
        for (int j = 0; j < n; j += s.lanes)
            table = pick_vector(s, args.src + row * s.src_row_stride, table, sums.as<Sum>() + j);
        finish(s.epilogue, args.output, row, column, sums, n);
    }
}

void resample(const ResampleArgs& args, const ResampleSpec& s) {
    with_sum_type(s.epilogue.sum_type, [&](auto sum) {
        for (int64_t row = 0; row < args.rows; ++row) {
            if (s.window) {
                pick_row<decltype(sum)>(args, s, row);
            } else {
                for (int64_t pixel = 0; pixel < args.pixels; ++pixel) blend_pixel<decltype(sum)>(args, s, row, pixel);
            }
        }
    });
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const ResampleSpec& spec) { return generated_or_portable(isa, spec, portable::resample); }

}  // namespace dnnlx
