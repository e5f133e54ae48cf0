#include "lrn.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <utility>

#include "program.hpp"
#include "realigner.hpp"

namespace dnnlx {
namespace {

class LrnGenerator : public Generator {
  public:
    LrnGenerator(Isa isa, const LrnSpec& spec) : Generator(isa), s(spec), vec(*this, s.real == F64) {
        if (unrolled && isa < AVX512) throw Unsupported();
        Label empty, done;
        test(left, left);
        jz(empty);
        for (size_t i = 0; !stacked && i < s.arrays.size(); ++i)
            arrays.push_back(fetch(arg(offsetof(LrnArgs, arrays) + 8 * i)));
        xor_(column, column);
        if ((unrolled || stacked) && s.src_type == BF16) vec.hold_widening();
        unrolled || stacked ? run_pipelined() : run_vectors();
        jmp(done);
        L(empty);
        if (std::exchange(streamed, false)) sfence();
        L(done);
    }

  private:
    static constexpr int64_t ANYWHERE = -1;  // a block whose place in the period is known only from the positions

    void run_vectors() {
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

    void while_left(const Gpr& enough, const std::function<void()>& body) {
        Label test;
        jmp(test);
        const Label top = L();
        body();
        L(test);
        cmp(left, enough);
        jge(top);
    }

    RegExp element(const Gpr& base, Type type, int v) const {
        return base + column * size_of(type) + v * vec.lanes * size_of(type);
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
        run_program(s.interleaved, waiting, s.vectors, false, -s.vectors);
        L(none);
    }

    void single_vector(bool tail, int64_t place) {
        const Scope scope(*this);
        run_program(s.program, sum_windows(1, tail, place), 1, tail);
        move_on(1);
    }

    void move_on(int vectors) {
        for (size_t i = 0; i < cursors.size(); ++i) advance(cursors[i], fetched_before(i, vectors * turns));
        add(column, vectors * vec.lanes);
        sub(left, vectors * vec.lanes);
    }

    std::vector<Reg> sum_windows(int vectors, bool tail, int64_t place) {
        fetch_ahead(*this, s, vectors);
        const auto sums = vec.take(vectors);
        if (tail && s.taps != SHIFTED_TAPS) vec.set_tail(left);
        switch (s.taps) {
            case GIVEN_TAPS: sum_given(sums, tail); break;
            case STACKED_TAPS:
            case UNROLLED_TAPS:
            case DOUBLED_TAPS: break;
            case SHIFTED_TAPS: sum_shifted(sums, tail, place); break;
            case BLOCKED_TAPS:
                for (int v = 0; v < vectors; ++v) sum_blocked(sums[v], v, tail, place + v);
                break;
        }
        if (tail && s.taps == SHIFTED_TAPS) vec.set_tail(left);
        return sums;
    }

    // `slots` holds the sums, if any, of the vectors from `first` on.
    void run_program(const Program& program, std::vector<Reg> slots, int vectors, bool tail, int first = 0) {
        const Scope scope(*this);
        for (const Reg& r : vec.take(program.slots - static_cast<int>(slots.size()))) slots.push_back(r);
        const int run = unrolled ? vectors / strands : vectors;
        const auto type = [&](int number) { return number < vectors ? s.src_type : s.arrays[number / vectors - 1]; };
        const auto at = [&](int number) {
            if (stacked) mov(row, ptr[src + 8 * (number / vectors - 1)]);
            const Gpr& base = stacked ? row : number < vectors ? src : arrays[number / vectors - 1];
            const int64_t strand = number % vectors / run;
            return element(base, type(number), first + number % run) + strand * s.inner * size_of(type(number));
        };
        const bool pairs = run % 2 == 0 && vec.packed_count(s.arrays.back()) == 2;
        const Reg even = pairs ? reg() : Reg();
        Reg a, b;
        Label top;
        std::vector<Reg> needed, handed;
        const auto input = [&](int number, const Reg& to, bool) {
            if (number == LOOP_START && needed.empty()) L(top);
            if (number <= LOOP_START) (number == LOOP_START ? needed : handed).push_back(to);
            if (number == LOOP_END && handed.size() == needed.size()) go_round(top, run, needed, handed);
            if (number <= LOOP_START) return;
            if (number < 0) return number == TABLE_POWER ? power(to, b) : shift(to, a, b, TABLE_POWER - number);
            if (number >= vectors || unrolled) vec.load(to, at(number), type(number), false, tail);
        };
        const auto output = [&](int number, const Reg& r, bool) {
            if (number < 0) return void(a = std::exchange(b, r));
            number += (1 + s.inputs) * vectors;
            const int result = number / vectors + (stacked ? strands : 1) - static_cast<int>(s.arrays.size()) - 1;
            if (result >= 0) fetch_share(result + number % vectors / run, number % run);
            if (result >= 0 && realigner && !tail) return realigner->store(result, at(number), r);
            if (result < 0 || !pairs)
                return vec.store(at(number), r, type(number), false, tail, s.stream && result >= 0);
            number % 2 ? vec.store_packed(at(number - 1), {even, r}, type(number), false, s.stream) : vec.move(even, r);
        };
        emit_program(*this, vec, program, slots, input, output);
    }

    // The program does everything, its prefetches spread among its results.
    void run_pipelined() {
        const Gpr enough = gpr(), list = fetch(arg(offsetof(LrnArgs, cursors)));
        for (size_t i = 0; i < s.ahead.size(); ++i) cursors.push_back(fetch(ptr[list + 8 * i]));
        const auto blocks = [&](const Program& program, int run, bool tail) {
            mov(enough, tail ? 1 : run * vec.lanes);
            while_left(enough, [&] {
                if (tail) vec.set_tail(left);
                run_program(program, {}, unrolled ? run * strands : run, tail);
                move_on(run);
            });
        };
        const RegExp results = src + 8 * (s.arrays.size() - strands);
        if (stacked && s.stream && isa >= AVX512 && s.arrays.back() == s.real)
            realigner.emplace(*this, results, strands, column);
        const int run = s.vectors / strands, least = unrolled ? std::max<int>(s.length / vec.lanes, 1) : 1;
        if (run > least) blocks(s.interleaved, run, false);
        blocks(s.program, least, false);
        if (realigner) realigner->finish(size_of(s.real));
        if (stacked || several_pixels) blocks(s.program, 1, true);
        for (size_t i = 0; i < cursors.size(); ++i) mov(ptr[list + 8 * i], cursors[i]);
    }

    // If another round is left beyond this `run` of vectors: to[i] = from[i] all at once, and back to the top.
    void go_round(const Label& top, int run, const std::vector<Reg>& to, std::vector<Reg> from) {
        const Scope scope(*this);
        const Reg saved = reg();
        Label last;
        cmp(left, static_cast<uint32_t>((run + s.before) * vec.lanes));
        jl(last);
        const auto wanted = [&](size_t i) { return std::count(from.begin(), from.end(), to[i]); };
        while (from != to) {
            size_t next = 0;
            for (size_t i = 0; i < to.size(); ++i)
                if (from[i] != to[i] && (from[next] == to[next] || !wanted(i))) next = i;
            if (wanted(next)) vec.move(saved, to[next]);
            std::replace(from.begin(), from.end(), to[next], saved);
            vec.move(to[next], std::exchange(from[next], to[next]));
        }
        move_on(static_cast<int>(s.before));
        jmp(top);
        L(last);
    }

    int64_t fetched_before(size_t cursor, int turn) const {
        return s.ahead[cursor] * turn * strands / (s.vectors * turns);
    }

    void fetch_share(int strand, int v) {
        const int turn = v * turns + strand % turns;
        for (size_t i = 0; i < cursors.size(); ++i) {
            const int64_t start = turns < strands ? strand * s.row_bytes[i] : 0, end = fetched_before(i, turn + 1);
            for (int64_t line = (fetched_before(i, turn) + 63) / 64 * 64; line < end && start + line <= INT32_MAX;
                 line += 64)
                prefetcht0(ptr[cursors[i] + start + line]);
        }
    }

    // As Vec::shift, within each block where a vector holds two.
    void shift(const Reg& to, const Reg& low, const Reg& high, int count) {
        if (!several_pixels) return vec.shift(to, low, high, count);
        const Scope scope(*this);
        const Reg result = to == low || to == high ? reg() : to;
        std::vector<uint32_t> order;
        for (int i = 0; i < 16; ++i) order.push_back((i & 8) + (i + count) % 8 + 16 * (i % 8 + count >= 8));
        vec.move(result, constant(order));
        vpermi2ps(result, low, high);
        vec.move(to, result);
    }

    Address table(const std::function<double(int)>& entry) {
        std::vector<uint32_t> words(16);
        for (int i = 0; i < 16; ++i) {
            const float value = static_cast<float>(entry(i));
            std::memcpy(&words[i], &value, sizeof value);
        }
        return constant(words);
    }

    // Of m ** -beta for m in the i-th sixteenth of [1, 2): the parabola through three Chebyshev nodes.
    double coefficient(int i, int degree) const {
        const auto node = [&](int j) { return 1 + (i + 0.5 + (j % 3 - 1) * std::sqrt(3) / 4) / 16; };
        double sum = 0;
        for (int j = 0; j < 3; ++j) {
            const double m = node(j), a = node(j + 1), b = node(j + 2), terms[] = {a * b, -a - b, 1};
            sum += std::pow(m, -s.beta) * terms[degree] / ((m - a) * (m - b));
        }
        return sum;
    }

    // u ** -beta: the mantissa's top four bits, and each half of the exponent, index tables.
    void power(const Reg& to, const Reg& u) {
        if (isa < AVX512 || vec.wide) throw Unsupported();
        const Scope scope(*this);
        const Reg result = reg(), index = reg(), a = reg(), b = reg();
        vpsrld(index, u, 19);
        vgetmantps(a, u, 0);
        for (const int degree : {2, 1, 0}) {
            vpermps(degree == 2 ? result : b, index, table([&](int i) { return coefficient(i, degree); }));
            if (degree < 2) vec.fma(result, result, a, b);
        }
        vpsrld(a, u, 23);
        vpsrld(b, u, 27);
        vpermps(a, a, table([&](int i) { return std::exp2(-s.beta * (i - 15)); }));
        vpermps(b, b, table([&](int i) { return std::exp2(-s.beta * (16 * i - 112)); }));
        vec.mul(a, a, b);
        vfixupimmps(a, u, vec.int32((s.beta > 0 ? 8 : 5) << 20), 0);  // for Inf, 0 or Inf
        vec.mul(to, result, a);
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

    const LrnSpec& s;
    const bool stacked = s.taps == STACKED_TAPS, unrolled = s.taps == UNROLLED_TAPS;
    const int strands = unrolled || stacked ? static_cast<int>(1 + s.after) : 1;
    const int turns = s.row_bytes.empty() ? strands : 1;  // strands that share each cursor
    Vec vec;
    const bool several_pixels =
        (s.taps == BLOCKED_TAPS || unrolled) && s.length < vec.lanes;  // two blocks of 8 in a vector
    const Gpr src = fetch(arg(offsetof(LrnArgs, src))), left = fetch(arg(offsetof(LrnArgs, n)));
    const Gpr column = gpr(), phase = unrolled || stacked ? Gpr() : gpr(), row = stacked ? gpr() : Gpr();
    int64_t whole_period = 0;  // its vectors, if blocks keep step with it
    std::optional<Realigner> realigner;
    std::vector<Gpr> arrays, neighbours, cursors;
    std::vector<Reg> waiting;  // the sums of the block before `column`
    std::vector<Reg> carried;  // the terms of the vector before `column`, and of the one at it
};

}  // namespace

void fetch_ahead(Generator& g, const LrnSpec& s, double vectors) {
    const Generator::Scope scope(g);
    const Gpr cursors = g.fetch(g.arg(offsetof(LrnArgs, cursors)));
    for (size_t i = 0; i < s.ahead.size(); ++i) {
        const auto bytes = static_cast<int64_t>(std::ceil(s.ahead[i] * vectors / s.vectors));
        if (!bytes) continue;
        g.mov(g.spare, g.ptr[cursors + 8 * i]);
        for (int64_t line = 0; line < bytes; line += 64) g.prefetcht0(g.ptr[g.spare + line]);
        g.advance(g.spare, bytes);
        g.mov(g.ptr[cursors + 8 * i], g.spare);
    }
}

template <>
Kernel generate(Isa isa, const LrnSpec& spec) {
    return spec.taps == DOUBLED_TAPS ? generate_doubling(isa, spec) : run_generator<LrnGenerator>(isa, spec);
}

}  // namespace dnnlx
