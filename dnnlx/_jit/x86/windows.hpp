// Resampling's sums along a row, where a pixel is narrower than a vector: each lane picks its taps out of a window.
#pragma once

#include "dnnlx/resample.hpp"
#include "fixed_vec.hpp"

namespace dnnlx {

// `Vectors` is Vec or FixedVec. `table` moves on through a table of windows, which all the rows from `src` share.
template <class Vectors>
struct Windows {
    Generator& g;
    Vectors& vec;
    const ResampleSpec& s;
    const Gpr &src, &table;
    const std::function<void()> at_each_window;

    // Each lane of a row's sum becomes the total of `parts` adjacent lanes, out of the table's next `parts` vectors.
    void sum(const std::vector<Reg>& sums, int parts) const {
        const Generator::Scope scope(g);
        if (parts == 1) {
            for (const Reg& r : sums) vec.zero(r);
            const Label next = g.L();
            at_each_window();
            add_window(sums);
            return g.jz(next);
        }
        sum(sums, parts / 2);
        const auto high = vec.take(static_cast<int>(sums.size()));
        sum(high, parts / 2);
        for (size_t m = 0; m < sums.size(); ++m) add_neighbours(sums[m], high[m]);
    }

    // sums += weights * window[picks], for each round. Sets the zero flag unless the window is the last.
    void add_window(const std::vector<Reg>& sums) const {
        const Generator::Scope scope(g);
        const Gpr rounds = g.gpr(), last = g.gpr();
        std::vector<std::vector<Reg>> windows;
        g.mov(g.spare, g.ptr[table + offsetof(Window, offset)]);
        for (size_t m = 0; m < sums.size(); ++m) windows.push_back(load(src + g.spare + m * s.src_row_stride));
        g.mov(rounds.cvt32(), g.ptr[table + offsetof(Window, rounds)]);
        g.mov(last.cvt32(), g.ptr[table + offsetof(Window, last)]);
        g.add(table, sizeof(Window));
        g.repeat(rounds, [&] {
            const Vec::Picks picks = vec.take_picks(table + g.vector_bytes);
            const Reg weights = g.reg(), value = g.reg();
            if (s.weighted) vec.load_bits(weights, table);
            for (size_t m = 0; m < sums.size(); ++m) {
                vec.pick(value, windows[m], picks);
                s.weighted ? vec.dot(vec.wide ? DOT_F64 : DOT_F32, sums[m], weights, value)
                           : g.vorps(sums[m], sums[m], value);
            }
            g.add(table, g.vector_bytes + vec.lanes * (vec.wide ? 2 : 1));
        });
        g.test(last, last);
    }

    std::vector<Reg> load(const RegExp& from) const {
        const auto window = vec.take(s.window / vec.lanes);
        for (size_t v = 0; v < window.size(); ++v) {
            const RegExp at = from + v * vec.lanes * size_of(s.src_type);
            if constexpr (std::is_same_v<Vectors, FixedVec>) {
                vec.load_window(window[v], at, s.src_type);
            } else {
                vec.load(window[v], at, s.src_type, s.epilogue.sum_type == S32);
            }
        }
        return window;
    }

    // low[i] = x[2 * i] + x[2 * i + 1], where x is `low` followed by `high`. For floats.
    void add_neighbours(const Reg& low, const Reg& high) const {
        if (g.isa < AVX512) {
            vec.wide ? g.vhaddpd(low, low, high) : g.vhaddps(low, low, high);
            return g.vpermpd(low, low, 0xd8);
        }
        const Generator::Scope scope(g);
        const Reg even = g.reg(), odd = g.reg();
        const uint32_t words = vec.wide ? 2 : 1;
        for (const Reg& r : {even, odd}) {
            std::vector<uint32_t> sources(16);
            for (uint32_t i = 0; i < 16; ++i) sources[i] = 2 * i - i % words + (r == odd) * words;
            g.vmovups(r, g.constant(sources));
            g.vpermi2ps(r, low, high);
        }
        vec.wide ? g.vaddpd(low, even, odd) : g.vaddps(low, even, odd);
    }
};

}  // namespace dnnlx
