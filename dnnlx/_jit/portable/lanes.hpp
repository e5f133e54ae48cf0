// What portable kernels share: conversions, programs and the epilogue, on runs of up to RUN adjacent elements.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "../generate.hpp"
#include "dnnlx/program.hpp"

namespace dnnlx::portable {

constexpr int RUN = 64;

#if defined(__ARM_FEATURE_FMA) || defined(__FMA__) || defined(__FP_FAST_FMA)
constexpr bool HAS_FMA = true;
#else
constexpr bool HAS_FMA = false;
#endif

// sum + a * b, in one instruction where the target has it. The compiler is told never to fuse by itself.
template <class Sum, class A, class B>
Sum add_product(Sum sum, A a, B b) {
    if constexpr (HAS_FMA && std::is_floating_point_v<Sum>) return std::fma(Sum(a), Sum(b), sum);
    return sum + static_cast<Sum>(a * b);
}

union Lanes {
    float f32[RUN];
    double f64[RUN];
    int32_t s32[RUN];

    template <class T>
    T* as() {
        return reinterpret_cast<T*>(this);
    }
};

// Reads n elements of `type`, `step` elements apart, as `lane_type` (F32, F64 or S32).
void load(Lanes& to, Type lane_type, const void* from, Type type, int n, int64_t step = 1);

// As `load` with a step of 1, but in place where there is nothing to convert.
template <class Lane>
const Lane* view(Lanes& room, Type lane_type, const void* from, Type type, int n) {
    if (type == lane_type) return static_cast<const Lane*>(from);
    load(room, lane_type, from, type, n);
    return room.as<Lane>();
}

// Rounds half to even, saturates, and turns NaN into an integer 0.
void store(void* to, Type type, const Lanes& from, Type lane_type, int n);

// Runs a program whose floats are `real` (F32 or F64). `input` fills lanes and `output` takes them.
using Transfer = std::function<void(int number, Lanes& lanes, Type lane_type)>;
void evaluate(const Program& program, Type real, int n, const Transfer& input, const Transfer& output);

// Applies the epilogue to n sums that start at (row, column) of the call, and stores them.
void finish(const EpilogueSpec& epilogue, const Output& output, int64_t row, int64_t column, const Lanes& sums, int n);

// Sums of int32 wrap, so they are done unsigned. Calls `body` with a value of the type that sums of `type` use.
template <class Body>
void with_sum_type(Type type, Body body) {
    type == F32 ? body(float()) : type == F64 ? body(double()) : body(uint32_t());
}

// Ends a run of brgemm or brdgmm: adds the sums to resume, then suspends or finishes.
template <class Sum, class Spec, class Args>
void end_run(const Spec& s, const Args& args, int64_t row, int64_t column, Lanes& sums, int n) {
    const int64_t at = row * s.partial_stride / static_cast<int64_t>(sizeof(Sum)) + column;
    if (s.partial_stride && args.resume)
        for (int i = 0; i < n; ++i) sums.as<Sum>()[i] += static_cast<const Sum*>(args.resume)[at + i];
    if (s.partial_stride && args.suspend) {
        std::copy_n(sums.as<Sum>(), n, static_cast<Sum*>(args.suspend) + at);
    } else {
        finish(s.epilogue, args.output, row, column, sums, n);
    }
}

inline int run_length(int64_t first, int64_t end) { return static_cast<int>(std::min<int64_t>(RUN, end - first)); }

}  // namespace dnnlx::portable
