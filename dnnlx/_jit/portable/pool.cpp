#include "pool.hpp"

#include <cstring>
#include <tuple>

namespace dnnlx {
namespace portable {
namespace {

constexpr int SPAN = 32 * RUN;  // the most elements that a block reads at one tap: no plan holds more in registers

// Up to RUN steps: `pixels` by n channels, in the order of the generated kernel. Lanes narrower than 32 bits are packed
// elements. Sums are in float64, so they need no blocks.
template <class Lane, class Count = int>
class Block {
  public:
    static constexpr int PACKING = std::max<int>(4 / sizeof(Lane), 1);

    Block(const PoolSpec& s, const PoolArgs& args, const PoolLine& line, int64_t first, int pixels, int64_t column,
          Count n)
        : s(s), args(args), line(line), first(first), pixels(pixels), column(column), n(n) {
        for (int p = 0; p < pixels; ++p) std::tie(sources[p].first, sources[p].second) = s.sources(first + p);
        if (s.kind == AVERAGES || s.kind == SHARES) std::fill_n(sums, span * n, 0);
    }

    void run() {
        bool later = false;
        for_taps(s, line, [&](int64_t offset, const char* weight) {
            read(offset, [&](int e, const Lane* x, int count) {
                if (s.kind == MAXIMA)
                    return later ? raise(values + e, x, count) : void(std::copy_n(x, count, values + e));
                const double factor = s.kind == SHARES ? *reinterpret_cast<const double*>(weight) : 1;
                each(count, [=, sum = sums + e](int j) { sum[j] += x[j] * factor; });
            });
            later = true;
        });
        for (int p = 0; p < pixels; ++p)
            s.kind == MAXIMA ? finish_maxima(p, results + p * n) : finish_sums(p, results + p * n);
        store(line.dst, first - s.row.first, pixels);
    }

  private:
    // Calls take(first element, elements, count) for the runs of one tap's sources.
    template <class Take>
    void read(int64_t offset, Take take) {
        const int run = s.pitch * PACKING == n ? RUN : int{n};
        for (int e = 0; e < span * n; e += run) {
            const int count = std::min(run, span * n - e);
            const int64_t at = offset + origin * s.pitch + column + (run == n ? e / n * s.pitch : e / PACKING);
            Lanes room;
            take(e, view<Lane>(room, LANE_TYPE<Lane>, args.src + at * size_of(s.type), s.type, count), count);
        }
    }

    void store(int64_t offset, int64_t row, int count) {
        Output output = args.output;
        output.offset += offset;
        if (PACKING == 1) return finish(s.epilogue, output, row, column, lanes, count * n);
        const int64_t at = output.offset + row * s.epilogue.row_stride + column;
        std::memcpy(static_cast<Lane*>(output.dst) + at * PACKING, &lanes, count * n * sizeof(Lane));
    }

    void finish_maxima(int p, Lane* to) const {
        const auto [low, high] = sources[p];
        std::copy_n(values + (low - origin) * n, n, to);
        for (int64_t j = low + 1; j < high; ++j) raise(to, values + (j - origin) * n, n);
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
};

template <class Lane>
void pool_lines(const PoolSpec& s, PoolArgs args) {
    constexpr int packing = Block<Lane>::PACKING;
    const int64_t channels = s.channels * packing, most = s.vectors ? 1 : std::max<int64_t>(RUN / channels, 1);
    const auto [begin, end] = s.steps();
    for_lines(s, args, [&, begin = begin, end = end](const PoolLine& line) {
        for (int64_t first = begin, pixels; first < end; first += pixels) {
            pixels = std::min({most, end - first, s.pixels - (first - begin) % s.pixels});
            if constexpr (std::is_same_v<Lane, float>) {  // planes are common, and loops of one step are slow
                if (channels == 1) {
                    Block<Lane, std::integral_constant<int, 1>>(s, args, line, first, pixels, 0, {}).run();
                    continue;
                }
            }
            for (int64_t c = 0; c < channels; c += RUN)
                Block<Lane>(s, args, line, first, pixels, c / packing, run_length(c, channels)).run();
        }
    });
}

void pool(const PoolArgs& args, const PoolSpec& s) {
    if (s.kind == ROUTES) return route_lines(s, args);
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
        for (int j = 0; s.kind == AVERAGES && j < n; ++j) sums[j] += x[j];
        if (s.kind != AVERAGES) raise(maxima, x, n);
    }
    for (int j = 1; j < run_length(0, s.cells); ++j) sums[0] += sums[j], raise(maxima, maxima + j, 1);
    return s.kind == AVERAGES ? static_cast<Lane>(sums[0] / divisor) : maxima[0];
}

void route_plane(const PoolArgs& args, const PoolPlanesSpec& s, int64_t number) {
    const char* plane = args.src + number * s.cells * size_of(s.type);
    const float best = pool_plane<float>(s, plane, 1);
    Lanes dy, room, dx;
    load(dy, F32, args.dy + number * size_of(s.dy_type), s.dy_type, 1);
    for (int64_t cell = 0, open = true; cell < s.cells; cell += RUN) {
        const int n = run_length(cell, s.cells);
        const float* x = open ? view<float>(room, F32, plane + cell * size_of(s.type), s.type, n) : nullptr;
        std::fill_n(dx.f32, n, 0);
        for (int j = 0; open && j < n; ++j)
            if (!beats(best, x[j])) dx.f32[j] = dy.f32[0], open = false;
        finish(s.epilogue, args.output, number, cell, dx, n);
    }
}

// No plan has float64 sums here.
void pool_planes(const PoolArgs& args, const PoolPlanesSpec& s) {
    for (int64_t plane = 0; s.kind == ROUTES && plane < s.n; ++plane) route_plane(args, s, plane);
    for (int64_t first = 0; s.kind != ROUTES && first < s.n; first += RUN) {
        Lanes results;
        for (int i = 0; i < run_length(first, s.n); ++i) {
            const char* plane = args.src + (first + i) * s.cells * size_of(s.type);
            if (s.epilogue.sum_type == F32) results.f32[i] = pool_plane<float>(s, plane, args.lines->divisor);
            if (s.epilogue.sum_type == S32) results.s32[i] = pool_plane<int32_t>(s, plane, 1);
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
