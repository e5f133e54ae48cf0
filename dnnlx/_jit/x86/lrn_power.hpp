// u ** -beta from tables in registers, with AVX-512: see TABLE_POWER.
#pragma once

#include <cmath>
#include <cstring>

#include "vec.hpp"

namespace dnnlx {

// Of m ** -beta for m in the i-th sixteenth of [1, 2): the parabola through three Chebyshev nodes.
inline double power_coefficient(double beta, int i, int degree) {
    const auto node = [&](int j) { return 1 + (i + 0.5 + (j % 3 - 1) * std::sqrt(3) / 4) / 16; };
    double sum = 0;
    for (int j = 0; j < 3; ++j) {
        const double m = node(j), a = node(j + 1), b = node(j + 2), terms[] = {a * b, -a - b, 1};
        sum += std::pow(m, -beta) * terms[degree] / ((m - a) * (m - b));
    }
    return sum;
}

// The mantissa's top four bits, and each half of the exponent, index tables.
inline void table_power(Generator& g, Vec& vec, const Reg& to, const Reg& u, double beta) {
    if (g.isa < AVX512 || vec.wide) throw Unsupported();
    const auto table = [&](const std::function<float(int)>& entry) {
        std::vector<uint32_t> words(16);
        for (int i = 0; i < 16; ++i) {
            const float value = entry(i);
            std::memcpy(&words[i], &value, sizeof value);
        }
        return g.constant(words);
    };
    const Generator::Scope scope(g);
    const Reg result = g.reg(), index = g.reg(), a = g.reg(), b = g.reg();
    g.vpsrld(index, u, 19);
    g.vgetmantps(a, u, 0);
    for (const int degree : {2, 1, 0}) {
        g.vpermps(degree == 2 ? result : b, index, table([&](int i) { return power_coefficient(beta, i, degree); }));
        if (degree < 2) vec.fma(result, result, a, b);
    }
    g.vpsrld(a, u, 23);
    g.vpsrld(b, u, 27);
    g.vpermps(a, a, table([&](int i) { return std::exp2(-beta * (i - 15)); }));
    g.vpermps(b, b, table([&](int i) { return std::exp2(-beta * (16 * i - 112)); }));
    vec.mul(a, a, b);
    g.vfixupimmps(a, u, vec.int32((beta > 0 ? 8 : 5) << 20), 0);  // for Inf, 0 or Inf
    vec.mul(to, result, a);
}

}  // namespace dnnlx
