#include "dnnlx/pool.hpp"

#include <cstring>
#include <limits>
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

// Calls visit(offset in the source, entry of the table) for each tap.
template <class Visit>
void for_taps(const PoolSpec& s, const PoolLine& line, Visit visit) {
    for (int64_t d = 0; d < line.taps[0]; ++d)
        for (int64_t h = 0; h < line.taps[1]; ++h)
            for (int64_t w = 0; w < line.taps[2]; ++w) {
                const auto offset = [&](auto& strides) { return d * strides[0] + h * strides[1] + w * strides[2]; };
                visit(line.src + offset(s.strides), line.table + offset(s.table_strides));
            }
}

// Up to RUN steps: `pixels` by n channels, in the order of the generated kernel. Lanes narrower than 32 bits are packed
// elements. Sums are in float64, so they need no blocks.
template <class Lane, class Count = int>
class Block {
  public:
    static constexpr int PACKING = std::max<int>(4 / sizeof(Lane), 1);

    Block(const PoolSpec& s, const PoolArgs& args, const PoolLine& line, int64_t first, int pixels, int64_t column,
          Count n, int64_t width)
        : s(s), args(args), line(line), first(first), pixels(pixels), column(column), n(n), width(width) {
        for (int p = 0; p < pixels; ++p) std::tie(sources[p].first, sources[p].second) = s.sources(first + p);
        if (s.kind == AVERAGES || s.kind == SHARES) std::fill_n(sums, span * n, 0);
    }

    void run() {
        if constexpr (std::is_floating_point_v<Lane>)
            if (s.kind == ROUTES) return route();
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

    // Of a row, for window j. Its maxima and places follow its sums, `part` apart.
    Lane* state_of(const PoolTap& tap, int64_t j) const {
        const int64_t block = j / s.pixels * ((s.channels - 1) / width + 1) + column / width;
        return reinterpret_cast<Lane*>(args.state + block * s.state_stride + tap.state) + j % s.pixels * width +
               column % width;
    }

    void search(int64_t offset, Lane* most, Lane* places) {
        read(offset, [&](int e, const Lane* x, int count) { std::copy_n(x, count, values + e); });
        for (int p = 0; p < pixels; ++p, most += n, places += n) {
            const int64_t start = s.row.start + (first + p) * s.row.stride;
            std::fill_n(most, n, -std::numeric_limits<Lane>::infinity());
            std::fill_n(places, n, static_cast<Lane>(sources[p].first - start));
            for (int64_t j = sources[p].first; j < sources[p].second; ++j) {
                const Lane here = static_cast<Lane>(j - start), *x = values + (j - origin) * n;
                each(n, [=](int c) {
                    const Lane place = places[c];
                    places[c] = beats(x[c], most[c]) ? here : place;
                });
                raise(most, x, n);
            }
        }
    }

    void route() {
        const int count = pixels * n;
        Lane all_best[RUN], *best = all_best;
        Lanes gradient;
        const int64_t at = line.dst + first * s.pitch + column;
        load(gradient, LANE_TYPE<Lane>, args.dy + at * size_of(s.dy_type), s.dy_type, count);
        std::fill_n(best, count, -std::numeric_limits<Lane>::infinity());
        s.state_stride ? overlapping(best, gradient.as<Lane>()) : apart(best, gradient.as<Lane>());
    }

    // Each window remembers which row has won so far.
    void apart(Lane* best, const Lane* dy) {
        Lane room[3 * RUN] = {}, *sum = room, *most = room + RUN, *places = room + 2 * RUN;
        int32_t all_winners[RUN] = {}, *winners = all_winners, row = 0;
        for_taps(s, line, [&](int64_t offset, const char* entry) {
            if (!reinterpret_cast<const PoolTap*>(entry)->first) return;
            search(offset, most, sum);
            each(pixels * n, [=](int j) {
                const bool wins = !row | beats(most[j], best[j]);
                const Lane here = sum[j], place = places[j];
                const int32_t winner = winners[j];
                places[j] = wins ? here : place, winners[j] = wins ? row : winner;
            });
            raise(best, most, pixels * n), ++row;
        });
        row = 0;
        for_taps(s, line, [&](int64_t, const char* entry) {
            const PoolTap& tap = *reinterpret_cast<const PoolTap*>(entry);
            each(pixels * n, [=](int j) {
                const Lane amount = dy[j];
                sum[j] = winners[j] == row ? amount : 0;
            });
            spread(tap, sum), row += tap.first != nullptr;
        });
    }

    void overlapping(Lane* best, Lane* dy) {
        for (const bool shares : {false, true})
            for_taps(s, line, [&](int64_t offset, const char* entry) {
                const PoolTap& tap = *reinterpret_cast<const PoolTap*>(entry);
                Lane *sum = state_of(tap, first), *most = sum + part;
                if (tap.first == &line && !shares) search(offset, most, most + part), std::fill_n(sum, pixels * n, 0);
                if (tap.first && !shares) raise(best, most, pixels * n);
                if (tap.first && shares)
                    each(pixels * n, [=](int j) {
                        const Lane amount = dy[j], none = 0;
                        const bool loses = beats(best[j], most[j]);
                        sum[j] += loses ? none : amount, dy[j] = loses ? amount : none;
                    });
                if (shares && tap.last == &line) spread(tap, sum);
            });
    }

    void spread(const PoolTap& tap, const Lane* own) {
        const int64_t end = s.settled(first + pixels), most = s.vectors ? 1 : RUN / n;
        for (int64_t low = s.settled(first); low < end; low += most) {
            const int count = static_cast<int>(std::min(most, end - low));
            std::fill_n(results, count * n, 0);
            const int64_t from = s.row.windows_of(low).first, to = s.row.windows_of(low + count - 1).second;
            for (int64_t j = from; tap.first && j < to; ++j) {
                const Lane* sum = j < first ? state_of(tap, j) : own + (j - first) * n;
                const auto [begin, stop] = s.row.cells_of(j);
                const Lane* places = sum + 2 * part;
                for (int64_t cell = std::max(begin, low); cell < std::min(stop, low + count); ++cell) {
                    const Lane here = static_cast<Lane>(cell - s.row.start - j * s.row.stride);
                    each(n, [=, to = results + (cell - low) * n](int c) {
                        const Lane amount = sum[c];
                        to[c] += places[c] == here ? amount : 0;
                    });
                }
            }
            store(tap.dst, low, count);
        }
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
    const int64_t width, part = s.state_stride ? s.pixels * width : RUN;  // of the plan's blocks, which may be larger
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
void pool_lines(const PoolSpec& s, PoolArgs args, int vector_bytes) {
    constexpr int packing = Block<Lane>::PACKING;
    const int64_t channels = s.channels * packing,
                  width = s.vectors && s.kind == ROUTES ? s.vectors * vector_bytes / sizeof(Lane) : channels;
    const int64_t most = s.vectors ? 1 : std::max<int64_t>(RUN / channels, 1);
    const auto [begin, end] = s.steps();
    for (; args.slices--; args.output.offset += s.dst_slice_stride) {
        for (const PoolLine* line = args.lines; line < args.end; ++line)
            for (int64_t first = begin, pixels; first < end; first += pixels) {
                pixels = std::min({most, end - first, s.pixels - (first - begin) % s.pixels});
                if constexpr (std::is_same_v<Lane, float>) {  // planes are common, and loops of one step are slow
                    if (channels == 1) {
                        Block<Lane, std::integral_constant<int, 1>>(s, args, *line, first, pixels, 0, {}, width).run();
                        continue;
                    }
                }
                for (int64_t c = 0, n; c < channels; c += n) {
                    n = std::min<int64_t>(run_length(c, channels), width - c % width);
                    Block<Lane>(s, args, *line, first, pixels, c / packing, n, width).run();
                }
            }
        args.src += s.strides[3] * size_of(s.type);
        args.dy += s.dy_slice_stride * size_of(s.dy_type);
    }
}

template <int VECTOR_BYTES>  // of the machine that the plan is for
void pool(const PoolArgs& args, const PoolSpec& s) {
    switch (s.packed != s.type ? s.packed : s.epilogue.sum_type) {
        case U8: return pool_lines<uint8_t>(s, args, VECTOR_BYTES);
        case S8: return pool_lines<int8_t>(s, args, VECTOR_BYTES);
        case U16: return pool_lines<uint16_t>(s, args, VECTOR_BYTES);
        case S16: return pool_lines<int16_t>(s, args, VECTOR_BYTES);
        case S32: return pool_lines<int32_t>(s, args, VECTOR_BYTES);
        case F32: return pool_lines<float>(s, args, VECTOR_BYTES);
        default: return pool_lines<double>(s, args, VECTOR_BYTES);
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

Kernel make_kernel(Isa isa, const PoolSpec& spec) {
    return generated_or_portable(isa, spec, isa >= AVX512 ? portable::pool<64> : portable::pool<32>);
}

Kernel make_kernel(Isa isa, const PoolPlanesSpec& spec) {
    return generated_or_portable(isa, spec, portable::pool_planes);
}

}  // namespace dnnlx
