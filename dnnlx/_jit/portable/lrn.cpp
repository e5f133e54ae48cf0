#include "dnnlx/lrn.hpp"

#include <utility>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// sums[j] += the term at `from`[j], for j below n where present(j).
template <class Real, class Present>
void add_terms(const LrnSpec& s, Real* sums, const char* from, int n, Present present) {
    Lanes converted;
    if (s.src_type != s.real) load(converted, s.real, from, s.src_type, n);
    const Real* x = s.src_type == s.real ? reinterpret_cast<const Real*>(from) : converted.as<Real>();
    const bool squares = s.squares;
    for (int j = 0; j < n; ++j) {
        const Real term = squares ? x[j] * x[j] : x[j];
        sums[j] += present(j) ? term : 0;
    }
}

int64_t next_tap(const LrnArgs& args, int64_t offset) {
    return offset + args.stride == args.ring ? 0 : offset + args.stride;
}

template <class Real>
void sum_blocked(const LrnSpec& s, const LrnArgs& args, int64_t column, int n, Real* sums) {
    Real rows[3][RUN] = {}, channels[3 * RUN];
    for (int64_t tap = 0, offset = args.first; tap < args.count; ++tap, offset = next_tap(args, offset))
        add_terms(s, rows[tap + 1 - args.own], args.src + offset + column * size_of(s.src_type), n,
                  [](int) { return true; });
    for (int first = 0; first < n; first += s.length) {
        for (int row = 0; row < 3; ++row) std::copy_n(rows[row] + first, s.length, channels + row * s.length);
        for (int64_t tap = -s.before; tap <= s.after; ++tap)
            for (int c = 0; c < s.length; ++c) sums[first + c] += channels[s.length + c + tap];
    }
}

template <class Real>
void sum_windows(const LrnSpec& s, const LrnArgs& args, int64_t column, int n, Real* sums) {
    const int size = size_of(s.src_type);
    std::fill_n(sums, n, 0);
    if (s.taps == BLOCKED_TAPS) return sum_blocked(s, args, column, n, sums);
    if (s.taps == GIVEN_TAPS) {
        for (int64_t tap = 0, offset = args.first; tap < args.count; ++tap, offset = next_tap(args, offset))
            add_terms(s, sums, args.src + offset + column * size, n, [](int) { return true; });
        return;
    }
    Real positions[RUN];
    for (int64_t j = 0, phase = column % s.cycle; j < n; ++j, phase = phase + 1 == s.cycle ? 0 : phase + 1)
        positions[j] = reinterpret_cast<const Real*>(args.positions)[phase];
    for (int64_t tap = -s.before; tap <= s.after; ++tap) {
        const int64_t first = column + tap * s.inner;
        const int low = static_cast<int>(std::clamp<int64_t>(-first, 0, n));
        const int high = static_cast<int>(std::clamp<int64_t>(args.n - first, low, n));
        const Real least = static_cast<Real>(-tap), end = static_cast<Real>(s.length - tap), *cells = positions + low;
        add_terms(s, sums + low, args.src + (first + low) * size, high - low,
                  [=](int j) { return (cells[j] >= least) & (cells[j] < end); });
    }
}

// The program's negative inputs and outputs.
struct Derived {
    const LrnSpec& s;
    Lanes first, second;

    void take(const Lanes& argument) { first = second, second = argument; }

    void give(int number, Lanes& to, int n) {
        if (number == TABLE_POWER) {
            for (int j = 0; j < n; ++j) to.f32[j] = static_cast<float>(std::pow(second.f32[j], -s.beta));
            return;
        }
        const int64_t size = size_of(s.real), group = s.cycle * size, moved = (TABLE_POWER - number) * size;
        for (int64_t at = 0; at < n * size; at += group) {
            std::copy_n(first.as<char>() + at + moved, group - moved, to.as<char>() + at);
            std::copy_n(second.as<char>() + at, moved, to.as<char>() + at + group - moved);
        }
    }
};

// Each of the program's vectors holds the same group of lanes from several periods.
void unrolled(const LrnArgs& args, const LrnSpec& s) {
    const int64_t parts = s.length / s.cycle, vectors = parts * (1 + s.after);
    Derived derived{s, {}, {}};
    Lanes gathered;
    for (int64_t first = 0; first < args.n / parts; first += RUN) {
        const int n = run_length(first, args.n / parts);
        const auto for_groups = [&](int64_t v, Type type, auto copy) {
            const int64_t size = size_of(type), start = first * parts + v / parts * s.inner + v % parts * s.cycle;
            for (int j = 0; j < n; j += s.cycle)
                copy((start + j * parts) * size, gathered.as<char>() + j * size, s.cycle * size);
        };
        const auto input = [&](int number, Lanes& to, Type) {
            if (number < 0) return derived.give(number, to, n);
            const int64_t array = number / vectors - 1;
            const Type type = array < 0 ? s.src_type : s.arrays[array];
            for_groups(number % vectors, type, [&](int64_t at, char* group, int64_t bytes) {
                std::copy_n((array < 0 ? args.src : args.arrays[array]) + at, bytes, group);
            });
            load(to, s.real, &gathered, type, n);
        };
        const auto output = [&](int number, Lanes& from, Type) {
            if (number < 0) return derived.take(from);
            const int64_t array = s.inputs + number / vectors;
            store(&gathered, s.arrays[array], from, s.real, n);
            for_groups(number % vectors, s.arrays[array], [&](int64_t at, char* group, int64_t bytes) {
                std::copy_n(group, bytes, args.arrays[array] + at);
            });
        };
        evaluate(s.program, s.real, n, std::cref(input), std::cref(output));
    }
}

void lrn(const LrnArgs& args, const LrnSpec& s) {
    if (s.taps == UNROLLED_TAPS) return unrolled(args, s);
    char* const* arrays = s.taps == STACKED_TAPS ? reinterpret_cast<char* const*>(args.src) : args.arrays;
    Derived derived{s, {}, {}};
    for (int64_t column = 0; column < args.n; column += RUN) {
        const int n = run_length(column, args.n);
        const auto at = [&](int number) { return arrays[number - 1] + column * size_of(s.arrays[number - 1]); };
        const auto input = [&](int number, Lanes& to, Type) {
            if (number < 0) return derived.give(number, to, n);
            if (number > 0) return load(to, s.real, at(number), s.arrays[number - 1], n);
            s.real == F64 ? sum_windows(s, args, column, n, to.f64) : sum_windows(s, args, column, n, to.f32);
        };
        const auto output = [&](int number, Lanes& from, Type) {
            if (number < 0) return derived.take(from);
            store(at(1 + s.inputs + number), s.arrays[s.inputs + number], from, s.real, n);
        };
        evaluate(s.program, s.real, n, std::cref(input), std::cref(output));
    }
}

}  // namespace
}  // namespace portable

// A back end does not see an input's arguments, so they first go out as negative outputs.
Kernel make_kernel(Isa isa, const LrnSpec& spec) {
    LrnSpec shown = spec;
    for (Program* program : {&shown.program, &shown.interleaved}) {
        for (const Instruction& i : std::exchange(program->code, {})) {
            if (i.op == OP_INPUT && i.value < 0) program->code.push_back({OP_OUTPUT, false, 0, i.a, 0, 0, 0, -1});
            if (i.op == OP_INPUT && i.value < TABLE_POWER && i.value > LOOP_START)
                program->code.push_back({OP_OUTPUT, false, 0, i.b, 0, 0, 0, -1});
            program->code.push_back(i);
        }
    }
    return generated_or_portable(isa, shown, portable::lrn);
}

}  // namespace dnnlx
