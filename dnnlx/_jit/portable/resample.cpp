#include "dnnlx/resample.hpp"

#include <cstring>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// A value or a weight in fixed point.
struct Fixed {
    int16_t bits;

    Fixed(int value = 0) : bits(static_cast<int16_t>(value)) {}
    Fixed operator+(Fixed other) const { return bits + other.bits; }
    Fixed operator*(Fixed other) const { return (bits * other.bits + (1 << 14)) >> 15; }
};

template <class Sum>
void end(const ResampleSpec& s, const Output& output, int64_t row, int64_t column, Lanes& sums, int n) {
    const Type type = s.epilogue.dst_type;
    char* to = static_cast<char*>(output.dst) + (output.offset + row * s.epilogue.row_stride + column) * size_of(type);
    if constexpr (std::is_same_v<Sum, Fixed>) {
        if (type == S16) return void(std::memcpy(to, &sums, n * sizeof(Fixed)));
        const int16_t low = type == U8 ? 0 : -128, high = low + 255;
        for (int j = 0; j < n; ++j) {
            const int16_t sum = sums.as<int16_t>()[j], half = (1 << FRACTION_BITS) / 2 - 1 + (sum >> FRACTION_BITS & 1);
            to[j] = static_cast<char>(std::clamp<int16_t>((sum + half) >> FRACTION_BITS, low, high));
        }
    } else if (s.epilogue.program.code.empty()) {
        store(to, type, sums, s.epilogue.sum_type, n);
    } else {
        finish(s.epilogue, output, row, column, sums, n);
    }
}

// Calls `body(offset, weight)` for each tap of an output. An axis with no table has one, at its stride and
// with no weight.
template <class Sum, class Body>
void for_taps(const char* table, int64_t most, int64_t stride, int64_t output, Body body) {
    if (!most) return body(output * stride, Sum());
    const Tap* entry = reinterpret_cast<const Tap*>(table) + output * (1 + most);
    for (const Tap* tap = entry + 1; tap <= entry + entry->offset; ++tap)
        body(tap->offset, *reinterpret_cast<const Sum*>(&tap->f64));
}

// n elements as sums: where they lie if they need no conversion, else in `converted`.
template <class Sum>
const Sum* read(const ResampleSpec& s, const char* from, int n, Lanes& converted) {
    if (s.src_type == s.epilogue.sum_type) return reinterpret_cast<const Sum*>(from);
    if constexpr (std::is_same_v<Sum, Fixed>) {
        const int sign = s.src_type == S8 ? 128 : 0;
        for (int j = 0; j < n; ++j)
            converted.as<Fixed>()[j] = ((static_cast<uint8_t>(from[j]) ^ sign) - sign) * (1 << FRACTION_BITS);
    } else {
        load(converted, s.epilogue.sum_type, from, s.src_type, n);
    }
    return converted.as<Sum>();
}

template <class Sum>
void blend_pixel(const ResampleArgs& args, const ResampleSpec& s, int64_t row, int64_t pixel) {
    Output output = args.output;
    output.offset += pixel * s.dst_pixel_stride;
    for (int64_t column = 0; column < args.n; column += RUN) {
        const int n = run_length(column, args.n);
        Lanes sums, over_rows, converted;
        const auto add = [&](Lanes& to, Sum weight, const Sum* values) {
            if (!s.weighted) return void(std::copy_n(values, n, to.as<Sum>()));
            for (int j = 0; j < n; ++j) to.as<Sum>()[j] = to.as<Sum>()[j] + weight * values[j];
        };
        const bool both = s.weighted && s.row_taps && s.pixel_taps;  // fixed point cannot afford a product of weights
        std::fill_n(sums.as<Sum>(), n, 0);
        for_taps<Sum>(args.pixel_table, s.pixel_taps, s.src_pixel_stride, pixel, [&](int64_t t, Sum b) {
            if (both) std::fill_n(over_rows.as<Sum>(), n, 0);
            for_taps<Sum>(args.row_table, s.row_taps, s.src_row_stride, row, [&](int64_t r, Sum a) {
                const Sum* values = read<Sum>(s, args.src + r + t + column * size_of(s.src_type), n, converted);
                add(both ? over_rows : sums, s.row_taps ? a : b, values);
            });
            if (both) add(sums, b, over_rows.as<Sum>());
        });
        end<Sum>(s, output, row, column, sums, n);
    }
}

// Sums one vector of lanes, and returns the next one's place in the table.
template <class Sum>
const char* pick_vector(const ResampleSpec& s, const char* line, const char* table, Sum* sums) {
    constexpr int WORDS = sizeof(Sum) == 8 ? 2 : 1;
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
        for (int j = 0; j < n; j += s.lanes) {
            for (int part = 0; part < s.parts; ++part) {
                Sum lanes[MOST_LANES] = {}, *to = sums.as<Sum>() + j + part * s.lanes / s.parts;
                table = pick_vector(s, args.src + row * s.src_row_stride, table, s.parts == 1 ? to : lanes);
                for (int i = 0; s.parts > 1 && i < s.lanes; ++i) to[i / s.parts] = to[i / s.parts] + lanes[i];
            }
        }
        end<Sum>(s, args.output, row, column, sums, n);
    }
}

void resample(const ResampleArgs& args, const ResampleSpec& s) {
    const auto run = [&](auto sum) {
        for (int64_t row = 0; row < args.rows; ++row) {
            if (s.window) {
                pick_row<decltype(sum)>(args, s, row);
            } else {
                for (int64_t pixel = 0; pixel < args.pixels; ++pixel) blend_pixel<decltype(sum)>(args, s, row, pixel);
            }
        }
    };
    s.epilogue.sum_type == S16 ? run(Fixed()) : with_sum_type(s.epilogue.sum_type, run);
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const ResampleSpec& spec) { return generated_or_portable(isa, spec, portable::resample); }

}  // namespace dnnlx
