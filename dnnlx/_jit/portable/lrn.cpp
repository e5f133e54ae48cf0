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

void lrn(const LrnArgs& args, const LrnSpec& s) {
    char* const* arrays = s.taps == STACKED_TAPS ? reinterpret_cast<char* const*>(args.src) : args.arrays;
    for (int64_t column = 0; column < args.n; column += RUN) {
        const int n = run_length(column, args.n);
        const float* base = nullptr;
        const auto at = [&](int number) { return arrays[number - 1] + column * size_of(s.arrays[number - 1]); };
        const auto input = [&](int number, Lanes& to, Type) {
            if (number > 0) return load(to, s.real, at(number), s.arrays[number - 1], n);
            if (!number)
                s.real == F64 ? sum_windows(s, args, column, n, to.f64) : sum_windows(s, args, column, n, to.f32);
            for (int j = 0; number && j < n; ++j) to.f32[j] = static_cast<float>(std::pow(base[j], -s.beta));
        };
        const auto output = [&](int number, Lanes& from, Type) {
            if (number < 0) return void(base = from.f32);
            store(at(1 + s.inputs + number), s.arrays[s.inputs + number], from, s.real, n);
        };
        evaluate(s.program, s.real, n, std::cref(input), std::cref(output));
    }
}

}  // namespace
}  // namespace portable

// A back end does not see an input's argument, so that of a power first goes out as output -1.
Kernel make_kernel(Isa isa, const LrnSpec& spec) {
    LrnSpec shown = spec;
    for (Program* program : {&shown.program, &shown.interleaved}) {
        for (const Instruction& i : std::exchange(program->code, {})) {
            if (i.op == OP_INPUT && i.value < 0) program->code.emplace_back(i).op = OP_OUTPUT;
            program->code.push_back(i);
        }
    }
    return generated_or_portable(isa, shown, portable::lrn);
}

}  // namespace dnnlx
