// What the portable pooling kernels share.
#pragma once

#include "dnnlx/pool.hpp"
#include "lanes.hpp"

namespace dnnlx::portable {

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

// Calls run(line) for each line of each slice, and moves the arguments from slice to slice.
template <class Run>
void for_lines(const PoolSpec& s, PoolArgs& args, Run run) {
    for (; args.slices--; args.output.offset += s.dst_slice_stride) {
        for (const PoolLine* line = args.lines; line < args.end; ++line) run(*line);
        args.src += s.strides[3] * size_of(s.type);
        args.dy += s.dy_slice_stride * size_of(s.dy_type);
    }
}

void route_lines(const PoolSpec& s, PoolArgs args);

}  // namespace dnnlx::portable
