#include "dnnlx/pool.hpp"

#include <limits>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

template <class Lane>
constexpr Type LANE_TYPE = std::is_integral_v<Lane> ? S32
                           : sizeof(Lane) == 8      ? F64
                                                    : F32;

template <class Body>
void with_lane(Type type, Body body) {
    type == F32 ? body(float()) : type == F64 ? body(double()) : body(int32_t());
}

// Calls body(d, h, w) for the cells of a window, in order.
template <class Body>
void for_cells(const int64_t* taps, Body body) {
    for (int64_t d = 0; d < taps[0]; ++d)
        for (int64_t h = 0; h < taps[1]; ++h)
            for (int64_t w = 0; w < taps[2]; ++w) body(d, h, w);
}

int64_t offset(const std::vector<int64_t>& strides, int64_t d, int64_t h, int64_t w) {
    return d * strides[0] + h * strides[1] + w * strides[2];
}

// The running maxima, or sums, of a run of windows. Sums are in float64, so they need no blocks.
template <class Lane>
class Reduction {
  public:
    explicit Reduction(bool average) : average(average) {
        using Limits = std::numeric_limits<Lane>;
        average ? void(std::fill_n(sums, RUN, 0))
                : void(std::fill_n(maxima, RUN, Limits::has_infinity ? -Limits::infinity() : Limits::min()));
    }

    // Takes in n cells, for the windows from `first` on.
    void add(const char* cells, Type type, int n, int first = 0, int64_t step = 1) {
        Lanes converted;
        const bool as_it_is = type == LANE_TYPE<Lane> && step == 1;
        if (!as_it_is) load(converted, LANE_TYPE<Lane>, cells, type, n, step);
        const Lane* x = as_it_is ? reinterpret_cast<const Lane*>(cells) : converted.as<Lane>();
        if (average) {
            for (int j = 0; j < n; ++j) sums[first + j] += x[j];
        } else {
            for (int j = 0; j < n; ++j) raise(maxima[first + j], x[j]);
        }
    }

    // Takes the first n of another reduction into one window.
    void add_whole(const Reduction& other, int n, int window) {
        for (int j = 0; j < n; ++j)
            average ? void(sums[window] += other.sums[j]) : raise(maxima[window], other.maxima[j]);
    }

    static void raise(Lane& best, Lane x) { best = ((x > best) | (x != x)) ? x : best; }

    template <class Divisor>
    Lanes result(int n, Divisor divisor) const {
        Lanes lanes;
        for (int j = 0; j < n; ++j) lanes.as<Lane>()[j] = average ? static_cast<Lane>(sums[j] / divisor(j)) : maxima[j];
        return lanes;
    }

    const bool average;
    double sums[RUN];
    Lane maxima[RUN];
};

template <class Lane>
Reduction<Lane> reduce(const Windows& w, const PoolArgs& args, const char* first, int n) {
    Reduction<Lane> reduction(w.average);
    for_cells(args.taps, [&](auto... cell) { reduction.add(first + offset(w.strides, cell...), w.type, n); });
    return reduction;
}

template <class Lane>
void pool_run(const PoolSpec& s, const PoolArgs& args, int64_t row, int64_t column, int n) {
    const Windows& w = s.windows;
    auto reduction = reduce<Lane>(w, args, args.src + row * w.step + column * size_of(w.type), n);
    if (s.fills)
        for (int j = 0; j < n; ++j)
            reduction.sums[j] +=
                args.padded * reinterpret_cast<const Lane*>(args.fill)[args.output.column + column + j];
    finish(s.epilogue, args.output, row, column, reduction.result(n, [&](int) { return args.divisor; }), n);
}

// The epilogue of packed elements only stores.
template <class Element>
void pool_packed(const PoolSpec& s, const PoolArgs& args) {
    const int64_t n = s.windows.n * size_of(S32) / sizeof(Element);
    for (int64_t row = 0; row < args.m; ++row) {
        int32_t* words = static_cast<int32_t*>(args.output.dst) + args.output.offset + row * s.epilogue.row_stride;
        auto* best = reinterpret_cast<Element*>(words);
        std::fill_n(best, n, std::numeric_limits<Element>::min());
        for_cells(args.taps, [&](auto... cell) {
            const char* cells = args.src + row * s.windows.step + offset(s.windows.strides, cell...);
            for (int64_t j = 0; j < n; ++j) best[j] = std::max(best[j], reinterpret_cast<const Element*>(cells)[j]);
        });
    }
}

void pool(const PoolArgs& args, const PoolSpec& s) {
    if (s.packed != s.windows.type) {
        if (size_of(s.packed) == 1) return (s.packed == U8 ? pool_packed<uint8_t> : pool_packed<int8_t>)(s, args);
        return (s.packed == U16 ? pool_packed<uint16_t> : pool_packed<int16_t>)(s, args);
    }
    with_lane(s.epilogue.sum_type, [&](auto lane) {
        for (int64_t row = 0; row < args.m; ++row)
            for (int64_t column = 0; column < s.windows.n; column += RUN)
                pool_run<decltype(lane)>(s, args, row, column, run_length(column, s.windows.n));
    });
}

// Finishes `pixels` windows from output `first` on. Within the reduction, each channel's windows are adjacent.
template <class Lane>
void pool_row_run(const PoolRowsSpec& s, const PoolArgs& args, int64_t row, int64_t first, int pixels) {
    const int64_t taps[] = {args.taps[0], args.taps[1], s.window}, start = s.start + first * s.stride;
    const auto windows_before = [&](int64_t cell) {
        return static_cast<int>(std::clamp<int64_t>((cell + s.stride - 1) / s.stride, 0, pixels));
    };
    Reduction<Lane> reduction(s.average);
    for_cells(taps, [&](int64_t d, int64_t h, int64_t w) {
        const int low = windows_before(-start - w), high = windows_before(s.width - start - w);
        for (int c = 0; c < s.channels && low < high; ++c) {
            const int64_t element = (start + low * s.stride + w) * s.channels + c;
            reduction.add(args.src + offset(s.strides, d, h, row) + element * size_of(s.type), s.type, high - low,
                          c * pixels + low, s.stride * s.channels);
        }
    });
    Lanes ordered, planar = reduction.result(pixels * s.channels, [&](int j) {
        const int64_t low = start + j % pixels * s.stride, high = low + s.window;
        return args.divisor * (s.count_padding ? std::min(high, s.padded_width) - low
                                               : std::min(high, s.width) - std::max<int64_t>(low, 0));
    });
    for (int c = 0; c < s.channels; ++c)
        for (int p = 0; p < pixels; ++p) ordered.as<Lane>()[p * s.channels + c] = planar.as<Lane>()[c * pixels + p];
    finish(s.epilogue, args.output, row, first * s.channels, ordered, pixels * s.channels);
}

void pool_rows(const PoolArgs& args, const PoolRowsSpec& s) {
    const int most = RUN / s.channels;
    with_lane(s.epilogue.sum_type, [&](auto lane) {
        for (int64_t row = 0; row < args.m; ++row)
            for (int64_t first = 0; first < s.outputs; first += most)
                pool_row_run<decltype(lane)>(s, args, row, first, std::min(most, run_length(first, s.outputs)));
    });
}

template <class Lane>
void pool_plane_run(const PoolPlanesSpec& s, const PoolArgs& args, int64_t first, int n) {
    Reduction<Lane> planes(s.average);
    for (int i = 0; i < n; ++i) {
        const char* plane = args.src + (first + i) * s.cells * size_of(s.type);
        Reduction<Lane> runs(s.average);
        for (int64_t cell = 0; cell < s.cells; cell += RUN)
            runs.add(plane + cell * size_of(s.type), s.type, run_length(cell, s.cells));
        planes.add_whole(runs, run_length(0, s.cells), i);
    }
    finish(s.epilogue, args.output, 0, first, planes.result(n, [&](int) { return args.divisor; }), n);
}

void pool_planes(const PoolArgs& args, const PoolPlanesSpec& s) {
    with_lane(s.epilogue.sum_type, [&](auto lane) {
        for (int64_t first = 0; first < s.n; first += RUN)
            pool_plane_run<decltype(lane)>(s, args, first, run_length(first, s.n));
    });
}

template <class Real>
void pool_backward_run(const PoolBackwardSpec& s, const PoolArgs& args, int64_t row, int64_t column, int n) {
    const Windows& w = s.windows;
    const auto give = [&](Lanes& amounts, auto... cell) {
        char* to = args.sums + row * s.sum_step + offset(s.sum_strides, cell...) + column * size_of(s.dx_type);
        if (!s.adds) return store(to, s.dx_type, amounts, s.sum_type, n);
        for (int j = 0; j < n; ++j) reinterpret_cast<Real*>(to)[j] += amounts.as<Real>()[j];
    };
    Lanes gradients, cells;
    Real *dy = gradients.as<Real>(), *x = cells.as<Real>();
    load(gradients, s.sum_type, args.dy + row * s.dy_step + column * size_of(s.dy_type), s.dy_type, n);
    if (w.average) {
        for (int j = 0; j < n; ++j) dy[j] /= static_cast<Real>(args.divisor);
        return for_cells(args.taps, [&](auto... cell) { give(gradients, cell...); });
    }
    const char* first = args.src + row * w.step + column * size_of(w.type);
    const auto reduction = reduce<Real>(w, args, first, n);
    for_cells(args.taps, [&](auto... cell) {
        load(cells, s.sum_type, first + offset(w.strides, cell...), w.type, n);
        for (int j = 0; j < n; ++j) {
            const bool holds = (x[j] == reduction.maxima[j]) | (x[j] != x[j]);
            x[j] = holds ? dy[j] : 0;
            dy[j] = holds ? 0 : dy[j];
        }
        give(cells, cell...);
    });
}

void pool_backward(const PoolArgs& args, const PoolBackwardSpec& s) {
    const auto run = s.sum_type == F64 ? pool_backward_run<double> : pool_backward_run<float>;
    for (int64_t row = 0; row < args.m; ++row)
        for (int64_t column = 0; column < s.windows.n; column += RUN)
            run(s, args, row, column, run_length(column, s.windows.n));
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const PoolSpec& spec) { return generated_or_portable(isa, spec, portable::pool); }

Kernel make_kernel(Isa isa, const PoolRowsSpec& spec) { return generated_or_portable(isa, spec, portable::pool_rows); }

Kernel make_kernel(Isa isa, const PoolPlanesSpec& spec) {
    return generated_or_portable(isa, spec, portable::pool_planes);
}

Kernel make_kernel(Isa isa, const PoolBackwardSpec& spec) {
    return generated_or_portable(isa, spec, portable::pool_backward);
}

}  // namespace dnnlx
