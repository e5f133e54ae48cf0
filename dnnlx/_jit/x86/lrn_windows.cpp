// Given, shifted and blocked taps: sums the windows of a block of vectors, and runs the program on those sums.
#include <algorithm>
#include <array>
#include <cmath>

#include "lrn_generator.hpp"

namespace dnnlx {
namespace {

class WindowsGenerator : public LrnGenerator {
  public:
    WindowsGenerator(Isa isa, const LrnSpec& spec) : LrnGenerator(isa, spec) {
        emit([&] { whole_row(); });
    }

  private:
    static constexpr int64_t ANYWHERE = -1;  // a block whose place in the period is known only from the positions

    void whole_row() {
        xor_(phase, phase);
        if (s.taps == SHIFTED_TAPS) {
            carried = vec.take(2);
            vec.zero(carried[0]);
            vec.set_tail(left);
            load_term(carried[1], src, true);
        }
        if (s.taps == BLOCKED_TAPS) find_rows();
        const int64_t period = s.length * s.inner / vec.lanes;  // in vectors
        if ((s.taps == SHIFTED_TAPS || s.taps == BLOCKED_TAPS) && period && period * vec.lanes == s.length * s.inner &&
            (period % s.vectors == 0 || s.vectors % period == 0))
            whole_period = period;
        if (several_pixels) whole_period = 1;
        const int64_t blocks = std::max<int64_t>(whole_period / s.vectors, 1);
        const int64_t width = blocks * s.vectors * vec.lanes;
        const Gpr enough = gpr();
        mov(enough, width);
        if (s.taps == SHIFTED_TAPS) {  // a block reads the vector after it
            lea(spare, ptr[enough + vec.lanes]);
            cmp(arg(offsetof(LrnArgs, slack)), vec.lanes);
            cmovl(enough, spare);
        }
        waiting = vec.take(s.vectors);
        while_left(enough, [&] {
            whole_block(0);
            repeat(blocks - 2, [&] { whole_block(s.vectors); });
            if (blocks > 1) whole_block((blocks - 1) * s.vectors);
        });
        finish_waiting();
        for (const Reg& r : waiting) release(r);
        mov(enough, 1);
        while_left(enough, [&] {
            if (s.taps != BLOCKED_TAPS) return single_vector(true, ANYWHERE);
            for (int64_t place = 0; place < whole_period; ++place) single_vector(several_pixels, place);
        });
    }

    void load_term(const Reg& to, const RegExp& from, bool tail) {
        vec.load(to, from, s.src_type, false, tail);
        if (s.squares) vec.mul(to, to, to);
    }

    // Its program runs after the next block's sums, so that fewer instructions wait for their operands at once.
    void whole_block(int64_t place) {
        const Scope scope(*this);
        const auto sums = sum_windows(s.vectors, false, whole_period ? place : ANYWHERE);
        finish_waiting();
        for (int v = 0; v < s.vectors; ++v) vec.move(waiting[v], sums[v]);
        move_on(s.vectors);
    }

    void finish_waiting() {
        Label none;
        test(column, column);
        jz(none);
        run_program(s.interleaved, waiting, {s.vectors, false, -s.vectors});
        L(none);
    }

    void single_vector(bool tail, int64_t place) {
        const Scope scope(*this);
        run_program(s.program, sum_windows(1, tail, place), {1, tail});
        move_on(1);
    }

    std::vector<Reg> sum_windows(int vectors, bool tail, int64_t place) {
        fetch_ahead(*this, s, vectors);
        const auto sums = vec.take(vectors);
        if (tail && s.taps != SHIFTED_TAPS) vec.set_tail(left);
        if (s.taps == GIVEN_TAPS) sum_given(sums, tail);
        if (s.taps == SHIFTED_TAPS) sum_shifted(sums, tail, place);
        for (int v = 0; s.taps == BLOCKED_TAPS && v < vectors; ++v) sum_blocked(sums[v], v, tail, place + v);
        if (tail && s.taps == SHIFTED_TAPS) vec.set_tail(left);
        return sums;
    }

    void next_tap(const Gpr& offset) {
        xor_(spare, spare);
        add(offset, arg(offsetof(LrnArgs, stride)));
        cmp(offset, arg(offsetof(LrnArgs, ring)));
        cmove(offset, spare);
    }

    void sum_given(const std::vector<Reg>& sums, bool tail) {
        const Scope scope(*this);
        const Gpr offset = fetch(arg(offsetof(LrnArgs, first))), others = fetch(arg(offsetof(LrnArgs, count)));
        const Gpr base = gpr();
        const Reg term = reg();
        const auto tap = [&](size_t v) { return base + offset + v * vec.lanes * size_of(s.src_type); };
        lea(base, ptr[element(src, s.src_type, 0)]);
        for (size_t v = 0; v < sums.size(); ++v) load_term(sums[v], tap(v), tail);
        dec(others);
        repeat(others, [&] {
            next_tap(offset);
            for (size_t v = 0; v < sums.size(); ++v) {
                const bool plain = !s.squares && s.src_type == s.real && !tail;
                plain ? vec.add(sums[v], sums[v], ptr[tap(v)]) : vec.load(term, tap(v), s.src_type, false, tail);
                if (!plain) s.squares ? vec.fma(sums[v], term, term, sums[v]) : vec.add(sums[v], sums[v], term);
            }
        });
    }

    std::vector<Reg> load_positions(int vectors) {
        const auto positions = vec.take(vectors);
        mov(spare, arg(offsetof(LrnArgs, positions)));
        for (int v = 0; v < vectors; ++v)
            vec.load_bits(positions[v], spare + phase * size_of(s.real) + v * vector_bytes);
        add(phase, vectors * vec.lanes);
        lea(spare, ptr[phase - s.cycle]);
        test(spare, spare);
        cmovns(phase, spare);
        return positions;
    }

    void sum_shifted(const std::vector<Reg>& sums, bool tail, int64_t place) {
        const Scope scope(*this);
        const int vectors = static_cast<int>(sums.size());
        std::vector<Reg> terms = carried;  // terms[v + 1] is vector v
        if (tail) {
            const Gpr beyond = gpr();
            lea(beyond, ptr[left - vec.lanes]);
            vec.set_tail(beyond);
        }
        for (int v = 1; v <= vectors; ++v) {
            terms.push_back(reg());
            load_term(terms.back(), element(src, s.src_type, v), tail);
        }
        place == ANYWHERE ? add_masked_shifts(sums, terms) : add_shifts(sums, terms, place);
        for (const int i : {0, 1}) vec.move(carried[i], terms[vectors + i]);
    }

    Reg shift_to_tap(const Reg& to, const Reg& own, const Reg& neighbour, int64_t tap) {
        const int distance = static_cast<int>(tap * s.inner);
        tap > 0 ? shift(to, own, neighbour, distance)
                : shift(to, neighbour, own, (several_pixels ? 8 : vec.lanes) + distance);
        return to;
    }

    // sum = start + the taps low, low + step, ... up to high but for 0, of the middle one of three adjacent vectors.
    Reg add_taps(const Reg& sum, Reg start, const std::array<Reg, 3>& row, int64_t low, int64_t high, int step = 1) {
        const Scope scope(*this);
        const Reg term = reg();
        for (int64_t tap = low; tap <= high; tap += step)
            if (tap) vec.add(sum, std::exchange(start, sum), shift_to_tap(term, row[1], row[tap > 0 ? 2 : 0], tap));
        return start;
    }

    // A tap t cells earlier exists where t - 1 < position, and one t cells later where position < length - t.
    void add_masked_shifts(const std::vector<Reg>& sums, const std::vector<Reg>& terms) {
        const auto positions = load_positions(static_cast<int>(sums.size()));
        const Reg limit = reg(), term = reg();
        for (size_t v = 0; v < sums.size(); ++v) vec.move(sums[v], terms[v + 1]);
        for (int64_t tap = -s.before; tap <= s.after; ++tap) {
            if (!tap) continue;
            vec.set(limit, static_cast<double>(tap < 0 ? -tap - 1 : s.length - tap));
            for (size_t v = 0; v < sums.size(); ++v) {
                shift_to_tap(term, terms[v + 1], terms[tap > 0 ? v + 2 : v], tap);
                vec.add_where_less(sums[v], term, tap < 0 ? limit : positions[v], tap < 0 ? positions[v] : limit);
            }
        }
    }

    // Periods of whole vectors need no masks: zeros stand in for the neighbours beyond their ends. Windows share the
    // sums of short runs of taps: one run starts at tap `low`, and the others lie from `first` to `last` taps away.
    void add_shifts(const std::vector<Reg>& sums, const std::vector<Reg>& terms, int64_t place) {
        const int vectors = static_cast<int>(sums.size()), size = static_cast<int>(s.before + 1 + s.after);
        const int run = static_cast<int>(std::sqrt(size));
        const int64_t low = -(s.before % run), first = -s.before - low, last = first + (size / run - 1) * run;
        const Reg zeros = reg();
        const auto room = vec.take(3);
        std::array<Reg, 3> runs;
        vec.zero(zeros);
        for (int v = 0; v < vectors; ++v) {
            const auto around = [&](int middle) {
                std::array<Reg, 3> row;
                for (int i = middle - 1; i <= middle + 1; ++i) {
                    const int64_t within = (place + v) % whole_period + i - v;
                    const bool present = within >= 0 && within < whole_period && i >= -1 && i <= vectors;
                    row[i - middle + 1] = present ? terms[i + 1] : zeros;
                }
                return row;
            };
            const bool fresh = v == 0 || (place + v) % whole_period == 0;
            for (int i = 0; i < 3; ++i) {
                const auto row = around(v + i - 1);
                if (i == 2 && !last) continue;  // then no window reads ahead
                const bool known = !fresh && (i == 0 || (i == 1 && last));
                runs[i] = known ? runs[i + 1] : add_taps(room[(v + i) % 3], row[1], row, low, low + run - 1);
            }
            const Reg with_rest = add_taps(sums[v], runs[1], around(v), last + low + run, s.after);
            vec.move(sums[v], add_taps(sums[v], with_rest, runs, first, last, run));
        }
    }

    // Points `src` at this block's row, and `neighbours` at the others or at null.
    void find_rows() {
        neighbours = {gpr(), gpr()};
        const Scope scope(*this);
        const Gpr offset = fetch(arg(offsetof(LrnArgs, first)));
        Label first, last;
        for (const Gpr& row : neighbours) xor_(row, row);
        cmp(arg(offsetof(LrnArgs, own)), 0);
        je(first);
        lea(neighbours[0], ptr[src + offset]);
        next_tap(offset);
        L(first);
        lea(phase, ptr[src + offset]);
        mov(spare, arg(offsetof(LrnArgs, own)));
        inc(spare);
        cmp(spare, arg(offsetof(LrnArgs, count)));
        je(last);
        next_tap(offset);
        lea(neighbours[1], ptr[src + offset]);
        L(last);
        mov(src, phase);
    }

    void sum_blocked(const Reg& sum, int v, bool tail, int64_t place) {
        const Scope scope(*this);
        const Reg own = reg(), other = reg();
        load_term(own, element(src, s.src_type, v), tail);
        vec.move(sum, own);
        for (const int side : {-1, 1}) {
            if (!(side < 0 ? s.before : s.after)) continue;
            Label absent;
            if ((place + (side > 0)) % whole_period) {
                load_term(other, element(src, s.src_type, v + side), tail);
            } else {
                const Gpr& row = neighbours[side > 0];
                vec.zero(other);
                test(row, row);
                jz(absent);
                load_term(other, element(row, s.src_type, v - side * static_cast<int>(whole_period - 1)), tail);
            }
            L(absent);
            add_taps(sum, sum, {other, own, other}, side < 0 ? -s.before : 1, side < 0 ? -1 : s.after);
        }
    }

    const Gpr phase = gpr();
    int64_t whole_period = 0;  // its vectors, if blocks keep step with it
    std::vector<Gpr> neighbours;
    std::vector<Reg> waiting;  // the sums of the block before `column`
    std::vector<Reg> carried;  // the terms of the vector before `column`, and of the one at it
};

}  // namespace

Kernel generate_windows(Isa isa, const LrnSpec& spec) { return run_generator<WindowsGenerator>(isa, spec); }

}  // namespace dnnlx
