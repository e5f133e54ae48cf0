#include "dnnlx/lrn.hpp"

#include "epilogue.hpp"

namespace dnnlx {
namespace {

class LrnGenerator : public Generator {
  public:
    LrnGenerator(Isa isa, const LrnSpec& spec) : Generator(isa), s(spec), vec(*this, s.real == F64) {
        for (size_t i = 0; i < s.arrays.size(); ++i) arrays.push_back(fetch(arg(offsetof(LrnArgs, arrays) + 8 * i)));
        xor_(column, column);
        xor_(phase, phase);
        if (s.taps == SHIFTED_TAPS) {
            carried = vec.take(2);
            vec.zero(carried[0]);
            vec.set_tail(left);
            load_term(carried[1], src, true);
        }
        const int width = s.vectors * vec.lanes;
        const Gpr enough = gpr();
        mov(enough, width);
        if (s.taps == SHIFTED_TAPS) {  // a block reads the vector after it
            lea(spare, ptr[enough + vec.lanes]);
            cmp(arg(offsetof(LrnArgs, slack)), vec.lanes);
            cmovl(enough, spare);
        }
        while_left(enough, [&] { block(s.interleaved, s.vectors, false); });
        mov(enough, 1);
        while_left(enough, [&] { block(s.program, 1, true); });
    }

  private:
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

    void block(const Program& program, int vectors, bool tail) {
        const Scope scope(*this);
        std::vector<Reg> slots = vec.take(vectors);
        if (tail && s.taps != SHIFTED_TAPS) vec.set_tail(left);
        s.taps == GIVEN_TAPS    ? sum_given(slots, tail)
        : s.taps == MASKED_TAPS ? sum_masked(slots)
                                : sum_shifted(slots, tail);
        if (tail && s.taps == SHIFTED_TAPS) vec.set_tail(left);
        for (const Reg& r : vec.take(program.slots - vectors)) slots.push_back(r);
        const auto type = [&](int number) { return s.arrays[number / vectors - 1]; };
        const auto at = [&](int number) {
            return element(arrays[number / vectors - 1], type(number), number % vectors);
        };
        const auto input = [&](int number, const Reg& to, bool) {
            if (number >= vectors) vec.load(to, at(number), type(number), false, tail);
        };
        const auto output = [&](int number, const Reg& r, bool) {
            number += (1 + s.inputs) * vectors;
            vec.store(at(number), r, type(number), false, tail);
        };
        emit_program(*this, vec, program, slots, input, output);
        add(column, vectors * vec.lanes);
        sub(left, vectors * vec.lanes);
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
            xor_(spare, spare);
            add(offset, arg(offsetof(LrnArgs, stride)));
            cmp(offset, arg(offsetof(LrnArgs, ring)));
            cmove(offset, spare);
            for (size_t v = 0; v < sums.size(); ++v) {
                vec.load(term, tap(v), s.src_type, false, tail);
                s.squares ? vec.fma(sums[v], term, term, sums[v]) : vec.add(sums[v], sums[v], term);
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

    // A tap t cells earlier exists where t - 1 < position, and one t cells later where position < length - t.
    int64_t limit_of(int64_t tap) const { return tap < 0 ? -tap - 1 : s.length - tap; }

    void add_tap(const Reg& sum, const Vec::Source& term, const Reg& position, const Reg& limit, bool earlier) {
        earlier ? vec.add_where_less(sum, term, limit, position) : vec.add_where_less(sum, term, position, limit);
    }

    void sum_masked(const std::vector<Reg>& sums) {
        const Scope scope(*this);
        if (s.squares || s.src_type != s.real) throw Unsupported();
        const int vectors = static_cast<int>(sums.size());
        const auto positions = load_positions(vectors);
        const Reg limit = reg();
        const Gpr tap = gpr();
        for (int v = 0; v < vectors; ++v) vec.load_bits(sums[v], element(src, s.real, v));
        for (const int direction : {-1, 1}) {
            lea(tap, ptr[element(src, s.real, 0)]);
            vec.set(limit, static_cast<double>(limit_of(direction)));
            repeat(direction < 0 ? s.before : s.after, [&] {
                advance(tap, direction * s.inner * size_of(s.real));
                for (int v = 0; v < vectors; ++v)
                    add_tap(sums[v], ptr[tap + v * vector_bytes], positions[v], limit, direction < 0);
                vec.sub(limit, limit, vec.real(direction));
            });
        }
    }

    void sum_shifted(const std::vector<Reg>& sums, bool tail) {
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
        const auto positions = load_positions(vectors);
        const Reg limit = reg(), term = reg();
        for (int v = 0; v < vectors; ++v) vec.move(sums[v], terms[v + 1]);
        for (int64_t tap = -s.before; tap <= s.after; ++tap) {
            if (!tap) continue;
            const int distance = static_cast<int>(tap * s.inner), later = tap > 0;
            vec.set(limit, static_cast<double>(limit_of(tap)));
            for (int v = 0; v < vectors; ++v) {
                vec.shift(term, terms[v + later], terms[v + later + 1], later ? distance : vec.lanes + distance);
                add_tap(sums[v], term, positions[v], limit, !later);
            }
        }
        for (const int i : {0, 1}) vec.move(carried[i], terms[vectors + i]);
    }

    const LrnSpec& s;
    Vec vec;
    const Gpr src = fetch(arg(offsetof(LrnArgs, src))), left = fetch(arg(offsetof(LrnArgs, n)));
    const Gpr column = gpr(), phase = gpr();
    std::vector<Gpr> arrays;
    std::vector<Reg> carried;  // the terms of the vector before `column`, and of the one at it
};

}  // namespace

template <>
Kernel generate(Isa isa, const LrnSpec& spec) {
    return run_generator<LrnGenerator>(isa, spec);
}

}  // namespace dnnlx
