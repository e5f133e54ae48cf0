#include "lanes.hpp"

#include <cmath>
#include <limits>

#include "floats.hpp"

namespace dnnlx::portable {
namespace {

constexpr int MAX_SLOTS = 32;  // program.pyx allows no more

template <class Body>
void with_type(Type type, Body body) {
    switch (type) {
        case F32: return body(float());
        case F64: return body(double());
        case BF16: return body(Bfloat16(0));
        case F16: return body(Float16(0));
        case S32: return body(int32_t());
        case S16: return body(int16_t());
        case U16: return body(uint16_t());
        case S8: return body(int8_t());
        case U8: return body(uint8_t());
    }
}

template <class Body>
void with_lanes(Type lane_type, Body body) {
    lane_type == F32 ? body(float()) : lane_type == F64 ? body(double()) : body(int32_t());
}

// Rounds to odd, so that a second rounding to fewer digits gives what a single one would.
float sticky_float(double value) {
    const auto nearest = static_cast<float>(value);
    if (nearest == value || value != value) return nearest;
    return bit_cast<float>((bit_cast<uint32_t>(nearest) - (std::fabs(nearest) > std::fabs(value))) | 1);
}

template <class To, class From>
To convert(From value) {
    if constexpr (std::is_class_v<To> && std::is_same_v<From, double>) {
        return To(sticky_float(value));
    } else if constexpr (!std::is_integral_v<To>) {
        return To(static_cast<std::conditional_t<std::is_class_v<To>, float, To>>(value));
    } else if constexpr (std::is_integral_v<From>) {
        return static_cast<To>(
            std::clamp<int32_t>(value, std::numeric_limits<To>::min(), std::numeric_limits<To>::max()));
    } else {
        using Real = std::conditional_t<sizeof(To) == 4, double, From>;  // holds both ends of the range
        constexpr Real LOW = std::numeric_limits<To>::min(), HIGH = std::numeric_limits<To>::max();
        constexpr Real ROUNDER = 1.5 / std::numeric_limits<Real>::epsilon();
        const Real real = value == value ? value : 0, raised = real > LOW ? real : LOW;
        return static_cast<To>(static_cast<int32_t>((raised < HIGH ? raised : HIGH) + ROUNDER - ROUNDER));
    }
}

// Without the instructions, std::fma and std::nearbyint are a library call for each lane.
template <class Real>
Real fused(Real a, Real b, Real c) {
    if constexpr (!HAS_FMA && sizeof(Real) == 4) return static_cast<Real>(double{a} * b + c);  // the product is exact
    return std::fma(a, b, c);
}

template <class Real>
Real rounded(Real a) {
    constexpr Real WHOLE = 1 / std::numeric_limits<Real>::epsilon();  // no larger number has a fraction
    const Real size = std::fabs(a), whole = size + WHOLE - WHOLE;
    return std::copysign(size < WHOLE ? whole : size, a);
}

// Takes both values, so that there is no load behind a branch.
template <class Real>
Real choose(bool condition, Real then, Real otherwise) {
    return condition ? then : otherwise;
}

template <class Real>
void execute(const Instruction& i, Lanes* slots, int n) {
    using Bits = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;
    constexpr int MANTISSA = std::numeric_limits<Real>::digits - 1, BIAS = std::numeric_limits<Real>::max_exponent - 1;
    const Real *a = slots[i.a].as<Real>(), *b = slots[i.b].as<Real>();
    const int32_t* whole = slots[i.a].s32;
    const auto constant = static_cast<Real>(i.value);
    const Real *c = slots[i.c].as<Real>(), *d = slots[i.d].as<Real>();
    const auto each = [to = slots[i.to].as<Real>(), n](auto formula) {
#pragma omp simd  // `to` is often an operand, which would send the compiler's own check to a scalar loop
        for (int j = 0; j < n; ++j) to[j] = formula(j);
    };
    switch (i.op) {
        case OP_CONSTANT: return each([=](int) { return constant; });
        case OP_ADD: return each([=](int j) { return a[j] + b[j]; });
        case OP_SUB: return each([=](int j) { return a[j] - b[j]; });
        case OP_MUL: return each([=](int j) { return a[j] * b[j]; });
        case OP_DIV: return each([=](int j) { return a[j] / b[j]; });
        case OP_FMA: return each([=](int j) { return fused(a[j], b[j], c[j]); });
        case OP_MIN: return each([=](int j) { return a[j] < b[j] ? a[j] : b[j]; });
        case OP_MAX: return each([=](int j) { return a[j] > b[j] ? a[j] : b[j]; });
        case OP_ABS: return each([=](int j) { return std::fabs(a[j]); });
        case OP_SQRT: return each([=](int j) { return std::sqrt(a[j]); });
        case OP_ROUGH_RSQRT: return each([=](int j) { return 1 / std::sqrt(a[j]); });
        case OP_ROUND: return each([=](int j) { return rounded(a[j]); });
        case OP_POW2:
            return each([=](int j) {
                return bit_cast<Real>(bit_cast<Bits>(a[j] + static_cast<Real>((Bits{1} << MANTISSA) + BIAS))
                                      << MANTISSA);
            });
        case OP_EXPONENT:
            return each([=](int j) {
                return static_cast<Real>(static_cast<int32_t>(bit_cast<Bits>(a[j]) >> MANTISSA) - BIAS);
            });
        case OP_IF_LESS: return each([=](int j) { return choose(a[j] < b[j], c[j], d[j]); });
        case OP_IF_EQUAL: return each([=](int j) { return choose(a[j] == b[j], c[j], d[j]); });
        case OP_TO_FLOAT: return each([=](int j) { return static_cast<Real>(whole[j]); });
        default: return;
    }
}

void execute_integer(const Instruction& i, Lanes* slots, int n) {
    const uint32_t *a = slots[i.a].as<uint32_t>(), *b = slots[i.b].as<uint32_t>();
    const auto value = static_cast<uint32_t>(static_cast<int64_t>(i.value));
    const auto each = [to = slots[i.to].as<uint32_t>(), n](auto formula) {
#pragma omp simd
        for (int j = 0; j < n; ++j) to[j] = formula(j);
    };
    switch (i.op) {
        case OP_CONSTANT: return each([=](int) { return value; });
        case OP_ADD: return each([=](int j) { return a[j] + b[j]; });
        case OP_SUB: return each([=](int j) { return a[j] - b[j]; });
        case OP_MUL: return each([=](int j) { return a[j] * b[j]; });
        case OP_MIN: return each([=](int j) { return std::min<int32_t>(a[j], b[j]); });
        case OP_MAX: return each([=](int j) { return std::max<int32_t>(a[j], b[j]); });
        case OP_SHIFT_LEFT: return each([=](int j) { return a[j] << value; });
        case OP_SHIFT_RIGHT: return each([=](int j) { return static_cast<int32_t>(a[j]) >> value; });
        default: return;
    }
}

}  // namespace

void load(Lanes& to, Type lane_type, const void* from, Type type, int n, int64_t step) {
    with_lanes(lane_type, [&](auto lane) {
        with_type(type, [&](auto element) {
            using Lane = decltype(lane);
            const auto* source = static_cast<const decltype(element)*>(from);
            const auto gather = [lanes = to.as<Lane>(), source, n](auto stride) {
#pragma omp simd
                for (int i = 0; i < n; ++i) lanes[i] = static_cast<Lane>(source[i * stride]);
            };
            if (step == 0 && n) return void(std::fill_n(to.as<Lane>(), n, static_cast<Lane>(*source)));
            step == 1 ? gather(std::integral_constant<int, 1>()) : gather(step);
        });
    });
}

void store(void* to, Type type, const Lanes& from, Type lane_type, int n) {
    with_lanes(lane_type, [&](auto lane) {
        with_type(type, [&](auto element) {
            using Element = decltype(element);
            const auto* source = reinterpret_cast<const decltype(lane)*>(&from);
            auto* const target = static_cast<Element*>(to);
            const int count = n;  // a store of bytes might change `n` itself, for all the compiler knows
            for (int i = 0; i < count; ++i) target[i] = convert<Element>(source[i]);
        });
    });
}

void evaluate(const Program& program, Type real, int n, const Transfer& input, const Transfer& output) {
    Lanes slots[MAX_SLOTS];
    for (const Instruction& i : program.code) {
        if (i.op == OP_INPUT) {
            input(static_cast<int>(i.value), slots[i.to], i.integer ? S32 : real);
        } else if (i.op == OP_OUTPUT) {
            output(static_cast<int>(i.value), slots[i.a], i.integer ? S32 : real);
        } else {
            (i.integer ? execute_integer : real == F64 ? execute<double> : execute<float>)(i, slots, n);
        }
    }
}

void finish(const EpilogueSpec& epilogue, const Output& output, int64_t row, int64_t column, const Lanes& sums, int n) {
    const int64_t block = epilogue.block, within = block ? column % block : column;
    if (const int here = static_cast<int>(block - within); block && here < n) {
        Lanes rest;
        load(rest, epilogue.sum_type, reinterpret_cast<const char*>(&sums) + here * size_of(epilogue.sum_type),
             epilogue.sum_type, n - here);
        finish(epilogue, output, row, column + here, rest, n - here);
        n = here;
    }
    const int64_t index =
        output.offset + row * epilogue.row_stride + within + (block ? column / block * epilogue.block_stride : 0);
    const auto put = [&](int, const Lanes& result, Type lane_type) {
        store(static_cast<char*>(output.dst) + index * size_of(epilogue.dst_type), epilogue.dst_type, result, lane_type,
              n);
    };
    if (epilogue.program.code.size() == 2) return put(0, sums, epilogue.sum_type);
    const auto get = [&](int number, Lanes& lanes, Type lane_type) {
        if (!number) return load(lanes, lane_type, &sums, epilogue.sum_type, n);
        const auto [type, spread] = epilogue.operands[number - 1];
        const int64_t first[] = {0, output.column + column, output.row + row, output.row, index};  // by Spread
        const char* from = static_cast<const char*>(output.operands[number - 1]) + first[spread] * size_of(type);
        load(lanes, lane_type, from, type, n, spread == PER_COLUMN || spread == FULL);
    };
    evaluate(epilogue.program, epilogue.sum_type == F64 ? F64 : F32, n, std::cref(get), std::cref(put));
}

}  // namespace dnnlx::portable
