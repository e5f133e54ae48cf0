#include "dnnlx/pool.hpp"

#include <cstring>
#include <tuple>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

constexpr int SPAN = 32 * RUN;  // the most elements that a block reads at one tap: no plan holds more in registers

template <class Lane>
constexpr Type LANE_TYPE = std::is_integral_v<Lane> ? S32
                           : sizeof(Lane) == 8      ? F64
                                                    : F32;

template <class Lane>
bool beats(Lane x, Lane best) {
    return (best == best) & ((x > best) | (x != x));
}

// Runs body(j) for each j below n. No step reads what another writes.
template <class Body>
void each(int n, Body body) {
    if (n == 1) return body(0);
#pragma omp simd
    for (int j = 0; j < n; ++j) body(j);
}

template <class Lane>
void raise(Lane* best, const Lane* x, int n) {
    each(n, [=](int j) { best[j] = ((x[j] > best[j]) | (x[j] != x[j])) ? x[j] : best[j]; });
}

// Up to RUN results: `pixels` by n channels. Like the generated kernel, it first reduces their sources over the taps.
// Lanes narrower than 32 bits are packed elements. Sums are in float64, so they need no blocks.
template <class Lane, class Count = int>
class Block {
  public:
    static constexpr int PACKING = std::max<int>(4 / sizeof(Lane), 1);

    Block(const PoolSpec& s, const PoolArgs& args, const PoolLine& line, int64_t first, int pixels, int64_t column,
          Count n)
        : s(s), args(args), line(line), first(first), pixels(pixels), column(column), n(n) {
        for (int p = 0; p < pixels; ++p) std::tie(sources[p].first, sources[p].second) = s.sources(first + p);
        if (s.kind == ROUTES) std::fill_n(results, pixels * n, 0);
        if (s.kind == AVERAGES || s.kind == SHARES) std::fill_n(sums, span * n, 0);
    }

    void run() {
        int64_t tap = 0;
        for (int64_t d = 0; d < line.taps[0]; ++d)
            for (int64_t h = 0; h < line.taps[1]; ++h)
                for (int64_t w = 0; w < line.taps[2]; ++w) {
                    const auto offset = [&](auto& strides) { return d * strides[0] + h * strides[1] + w * strides[2]; };
                    take_tap(tap++, offset(s.strides), offset(s.place_strides));
                }
        for (int p = 0; p < pixels && s.kind != ROUTES; ++p)
            s.kind == MAXIMA || s.kind == PLACES ? finish_maxima(p, results + p * n) : finish_sums(p, results + p * n);
        Output output = args.output;
        output.offset += line.dst;
        const int64_t row = first - s.row.first, at = output.offset + row * s.epilogue.row_stride + column;
        if (PACKING == 1 && s.kind != PLACES) return finish(s.epilogue, output, row, column, lanes, pixels * n);
        std::memcpy(static_cast<Lane*>(output.dst) + at * PACKING, &lanes, pixels * n * sizeof(Lane));
    }

  private:
    using Place = std::conditional_t<sizeof(Lane) == 8, int64_t, int32_t>;
    static constexpr Place EACH_WORD = static_cast<Place>(0x100000001);

    void take_tap(int64_t tap, int64_t offset, int64_t place) {
        const int run = s.pitch * PACKING == n ? RUN : int{n};
        for (int e = 0; e < span * n; e += run) {
            const int count = std::min(run, span * n - e);
            const int64_t at =
                line.src + offset + origin * s.pitch + column + (run == n ? e / n * s.pitch : e / PACKING);
            Lanes room;
            const Lane* x = view<Lane>(room, LANE_TYPE<Lane>, args.src + at * size_of(s.type), s.type, count);
            Lane* best = values + e;
            if (s.kind == AVERAGES || s.kind == SHARES) {
                const double weight = s.kind == SHARES ? line.weights[place] : 1;
                each(count, [=, sum = sums + e](int j) { sum[j] += x[j] * weight; });
            } else if (!tap || s.kind == ROUTES) {
                std::copy_n(x, count, best);
                if (s.kind == PLACES) std::fill_n(places + e, count, 0);
            } else if (s.kind == MAXIMA) {
                raise(best, x, count);
            } else {
                const Place here = static_cast<Place>(place);
                each(count, [=, at = places + e](int j) { at[j] = beats(x[j], best[j]) ? here : at[j]; });
                raise(best, x, count);
            }
        }
        if (s.kind == ROUTES) route(reinterpret_cast<const Place*>(args.places) + line.places + place + column);
    }

    void route(const Place* all_wanted) {
        for (int p = 0; p < pixels; ++p) {
            const Place cell = static_cast<Place>(line.place + first + p) * EACH_WORD;
            for (int64_t j = sources[p].first; j < sources[p].second; ++j) {
                const Place* wanted = all_wanted + j * s.channels;
                const Lane* dy = values + (j - origin) * n;
                each(n, [=, sum = results + p * n](int c) {
                    const Lane amount = dy[c];
                    sum[c] += wanted[c] == cell ? amount : 0;
                });
            }
        }
    }

    void finish_maxima(int p, Lane* to) const {
        const auto [low, high] = sources[p];
        std::copy_n(values + (low - origin) * n, n, to);
        for (int64_t j = low + 1; j < high; ++j) raise(to, values + (j - origin) * n, n);
        if (s.kind == MAXIMA) return;
        Place all_least[RUN], *least = all_least;
        std::fill_n(least, n, INT32_MAX);
        for (int64_t j = low; j < high; ++j) {
            const Place cell = static_cast<Place>(line.place + j), *at = places + (j - origin) * n;
            each(n, [=, x = values + (j - origin) * n](int c) {
                const Place place = cell + at[c];
                least[c] = (!beats(to[c], x[c]) & (place < least[c])) ? place : least[c];
            });
        }
        each(n, [=](int c) { reinterpret_cast<Place*>(to)[c] = least[c] * EACH_WORD; });
    }

    void finish_sums(int p, Lane* to) const {
        const auto [low, high] = sources[p];
        const double divisor = s.kind == AVERAGES ? line.divisor * s.row.divisor(first + p) : 1;
        const double padded = divisor - line.cells * (high - low);
        double totals[RUN], *total = totals;
        for (int c = 0; c < n; ++c)
            total[c] = s.fills ? padded * reinterpret_cast<const Lane*>(args.fill)[column + c] : 0;
        for (int64_t j = low; j < high; ++j) {
            const double weight = s.kind == SHARES ? 1.0 / s.row.divisor(j) : 1;
            each(n, [=, sum = sums + (j - origin) * n](int c) { total[c] += sum[c] * weight; });
        }
        each(n, [=](int c) { to[c] = static_cast<Lane>(total[c] / divisor); });
    }

    const PoolSpec& s;
    const PoolArgs& args;
    const PoolLine& line;
    const int64_t first;
    const int pixels;
    const int64_t column;
    const Count n;
    const int64_t origin = s.sources(first).first;
    const int span = static_cast<int>(s.sources(first + pixels - 1).second - origin);
    struct {
        int64_t first, second;
    } sources[RUN];
    Lanes lanes;
    Lane* const results = lanes.as<Lane>();
    double sums[SPAN];
    Lane values[SPAN];
    Place places[SPAN];
};

template <class Lane>
void pool_lines(const PoolSpec& s, PoolArgs args) {
    constexpr int packing = Block<Lane>::PACKING;
    const int64_t channels = s.channels * packing;
    const int most = s.vectors ? 1 : static_cast<int>(std::clamp<int64_t>(RUN / channels, 1, s.pixels));
    for (; args.slices--; args.output.offset += s.dst_slice_stride) {
        for (const PoolLine* line = args.lines; line < args.end; ++line)
            for (int64_t first = s.row.first; first < s.row.end; first += most) {
                const int pixels = std::min(most, run_length(first, s.row.end));
                if constexpr (std::is_same_v<Lane, float>) {  // planes are common, and loops of one step are slow
                    if (channels == 1) {
                        Block<Lane, std::integral_constant<int, 1>>(s, args, *line, first, pixels, 0, {}).run();
                        continue;
                    }
                }
                for (int64_t c = 0; c < channels; c += RUN)
                    Block<Lane>(s, args, *line, first, pixels, c / packing, run_length(c, channels)).run();
            }
        args.src += s.strides[3] * size_of(s.type);
        args.places += s.place_strides[3] * sizeof(Lane);
    }
}

void pool(const PoolArgs& args, const PoolSpec& s) {
    switch (s.packed != s.type ? s.packed : s.epilogue.sum_type) {
        case U8: return pool_lines<uint8_t>(s, args);
        case S8: return pool_lines<int8_t>(s, args);
        case U16: return pool_lines<uint16_t>(s, args);
        case S16: return pool_lines<int16_t>(s, args);
        case S32: return pool_lines<int32_t>(s, args);
        case F32: return pool_lines<float>(s, args);
        default: return pool_lines<double>(s, args);
    }
}

// Reduces the plane's runs to one, and then that run's lanes.
template <class Lane>
Lane pool_plane(const PoolPlanesSpec& s, const char* plane, double divisor) {
    Lanes best, room;
    double sums[RUN] = {};
    Lane* maxima = best.as<Lane>();
    load(best, LANE_TYPE<Lane>, plane, s.type, run_length(0, s.cells));
    for (int64_t cell = 0; cell < s.cells; cell += RUN) {
        const int n = run_length(cell, s.cells);
        const Lane* x = view<Lane>(room, LANE_TYPE<Lane>, plane + cell * size_of(s.type), s.type, n);
        for (int j = 0; s.average && j < n; ++j) sums[j] += x[j];
        if (!s.average) raise(maxima, x, n);
    }
    for (int j = 1; j < run_length(0, s.cells); ++j) {
        sums[0] += sums[j];
        if (beats(maxima[j], maxima[0])) maxima[0] = maxima[j];
    }
    return s.average ? static_cast<Lane>(sums[0] / divisor) : maxima[0];
}

void pool_planes(const PoolArgs& args, const PoolPlanesSpec& s) {
    for (int64_t first = 0; first < s.n; first += RUN) {
        Lanes results;
        for (int i = 0; i < run_length(first, s.n); ++i) {
            const char* plane = args.src + (first + i) * s.cells * size_of(s.type);
            const double divisor = args.lines->divisor;
            if (s.epilogue.sum_type == F32) results.f32[i] = pool_plane<float>(s, plane, divisor);
            if (s.epilogue.sum_type == F64) results.f64[i] = pool_plane<double>(s, plane, divisor);
            if (s.epilogue.sum_type == S32) results.s32[i] = pool_plane<int32_t>(s, plane, divisor);
        }
        finish(s.epilogue, args.output, 0, first, results, run_length(first, s.n));
    }
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const PoolSpec& spec) { return generated_or_portable(isa, spec, portable::pool); }

Kernel make_kernel(Isa isa, const PoolPlanesSpec& spec) {
    return generated_or_portable(isa, spec, portable::pool_planes);
}

}  // namespace dnnlx
