// What normalization's generators that run a program share: the loop along a row, and the program's inputs and outputs.
#pragma once

#include <utility>

#include "lrn.hpp"
#include "lrn_power.hpp"
#include "program.hpp"

namespace dnnlx {

class LrnGenerator : public Generator {
  protected:
    // What one run of a program covers in each array: `run` adjacent vectors of each strand, from vector `first` on.
    struct Block {
        int run;
        bool tail;
        int first = 0, strands = 1;
    };

    LrnGenerator(Isa isa, const LrnSpec& spec) : Generator(isa), s(spec), vec(*this, s.real == F64) {}

    // Emits the kernel. A call with no elements only has the fence.
    void emit(const std::function<void()>& whole_row) {
        Label empty, done;
        test(left, left);
        jz(empty);
        for (size_t i = 0; !stacked && i < s.arrays.size(); ++i)
            arrays.push_back(fetch(arg(offsetof(LrnArgs, arrays) + 8 * i)));
        xor_(column, column);
        whole_row();
        jmp(done);
        L(empty);
        if (std::exchange(streamed, false)) sfence();
        L(done);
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

    void move_on(int vectors) {
        add(column, vectors * vec.lanes);
        sub(left, vectors * vec.lanes);
    }

    // Array 0 is the source, and the others are LrnSpec::arrays.
    Type type_of(int array) const { return array ? s.arrays[array - 1] : s.src_type; }

    RegExp locate(const Block& block, int array, int v) {
        if (stacked) mov(row, ptr[src + 8 * (array - 1)]);
        const Gpr& base = stacked ? row : array ? arrays[array - 1] : src;
        const Type type = type_of(array);
        return element(base, type, block.first + v % block.run) + v / block.run * s.inner * size_of(type);
    }

    // `slots` holds the block's sums, if it has any.
    void run_program(const Program& program, std::vector<Reg> slots, const Block& block) {
        const Scope scope(*this);
        for (const Reg& r : vec.take(program.slots - static_cast<int>(slots.size()))) slots.push_back(r);
        const bool pairs = block.run % 2 == 0 && vec.packed_count(s.arrays.back()) == 2;
        even = pairs ? std::optional(reg()) : std::nullopt;
        const int vectors = block.run * block.strands;
        const auto input = [&](int number, const Reg& to, bool) {
            if (number < 0) return work_out(block, number, to);
            const int array = number / vectors, v = number % vectors;
            if (array || unrolled) vec.load(to, locate(block, array, v), type_of(array), false, block.tail);
        };
        const auto output = [&](int number, const Reg& r, bool) {
            if (number < 0) return void(previous_argument = std::exchange(argument, r));
            const int array = 1 + s.inputs + number / vectors, v = number % vectors;
            if (array >= first_result) return store_result(block, array, v, r);
            vec.store(locate(block, array, v), r, type_of(array), false, block.tail);
        };
        emit_program(*this, vec, program, slots, input, output);
    }

    // An input with a negative number.
    virtual void work_out(const Block&, int number, const Reg& to) {
        if (number == TABLE_POWER) return table_power(*this, vec, to, argument, s.beta);
        shift(to, previous_argument, argument, TABLE_POWER - number);
    }

    virtual void store_result(const Block& block, int array, int v, const Reg& r) {
        if (!even) return vec.store(locate(block, array, v), r, type_of(array), false, block.tail, s.stream);
        if (v % 2 == 0) return vec.move(*even, r);
        vec.store_packed(locate(block, array, v - 1), {*even, r}, type_of(array), false, s.stream);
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

    const LrnSpec& s;
    Vec vec;
    const bool stacked = s.taps == STACKED_TAPS, unrolled = s.taps == UNROLLED_TAPS;
    // Two blocks of 8 in a vector.
    const bool several_pixels = (s.taps == BLOCKED_TAPS || unrolled) && s.length < vec.lanes;
    const int first_result = static_cast<int>(s.arrays.size() - (stacked ? s.after : 0));  // a stack has one a row
    const Gpr src = fetch(arg(offsetof(LrnArgs, src))), left = fetch(arg(offsetof(LrnArgs, n))), column = gpr();
    Reg previous_argument, argument;  // of the next negative input

  private:
    const Gpr row = stacked ? gpr() : Gpr();
    std::vector<Gpr> arrays;
    std::optional<Reg> even;  // a 16-bit result that waits to share its neighbour's store
};

}  // namespace dnnlx
