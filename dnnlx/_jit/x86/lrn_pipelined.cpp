// Stacked and unrolled taps: the program does everything, and its prefetches are spread among its results.
#include <algorithm>

#include "lrn_generator.hpp"
#include "realigner.hpp"

namespace dnnlx {
namespace {

class PipelinedGenerator : public LrnGenerator {
  public:
    PipelinedGenerator(Isa isa, const LrnSpec& spec) : LrnGenerator(isa, spec) {
        emit([&] { whole_row(); });
    }

  private:
    void whole_row() {
        if (s.src_type == BF16) vec.hold_widening();
        const Gpr enough = gpr(), list = fetch(arg(offsetof(LrnArgs, cursors)));
        for (size_t i = 0; i < s.ahead.size(); ++i) cursors.push_back(fetch(ptr[list + 8 * i]));
        const auto blocks = [&](const Program& program, int run, bool tail) {
            mov(enough, tail ? 1 : run * vec.lanes);
            while_left(enough, [&] {
                if (tail) vec.set_tail(left);
                run_program(program, {}, {run, tail, 0, unrolled ? strands : 1});
                next_block(run);
            });
        };
        if (stacked && s.stream && isa >= AVX512 && s.arrays.back() == s.real)
            realigner.emplace(*this, src + 8 * (first_result - 1), strands, column);
        const int run = s.vectors / strands, least = unrolled ? std::max<int>(s.length / vec.lanes, 1) : 1;
        if (run > least) blocks(s.interleaved, run, false);
        blocks(s.program, least, false);
        if (realigner) realigner->finish(size_of(s.real));
        if (stacked || several_pixels) blocks(s.program, 1, true);
        for (size_t i = 0; i < cursors.size(); ++i) mov(ptr[list + 8 * i], cursors[i]);
    }

    void next_block(int run) {
        for (size_t i = 0; i < cursors.size(); ++i) advance(cursors[i], fetched_before(i, run * turns));
        move_on(run);
    }

    void work_out(const Block& block, int number, const Reg& to) override {
        if (number > LOOP_START) return LrnGenerator::work_out(block, number, to);
        if (number == LOOP_START && needed.empty()) L(round_top);
        (number == LOOP_START ? needed : handed).push_back(to);
        if (number == LOOP_END && handed.size() == needed.size()) go_round(block.run, needed, handed);
    }

    // If another round is left beyond this `run` of vectors: to[i] = from[i] all at once, and back to the top.
    void go_round(int run, const std::vector<Reg>& to, std::vector<Reg> from) {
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
        next_block(static_cast<int>(s.before));
        jmp(round_top);
        L(last);
    }

    void store_result(const Block& block, int array, int v, const Reg& r) override {
        const int strand = stacked ? array - first_result : v / block.run;
        fetch_share(strand, v % block.run);
        if (realigner && !block.tail) return realigner->store(strand, locate(block, array, v), r);
        LrnGenerator::store_result(block, array, v, r);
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

    const int strands = static_cast<int>(1 + s.after);    // or the rows of a stack
    const int turns = s.row_bytes.empty() ? strands : 1;  // strands that share each cursor
    std::vector<Gpr> cursors;
    std::optional<Realigner> realigner;
    Label round_top;                  // of the loop within `interleaved`
    std::vector<Reg> needed, handed;  // by a round from earlier ones, and to the next
};

}  // namespace

Kernel generate_pipelined(Isa isa, const LrnSpec& spec) { return run_generator<PipelinedGenerator>(isa, spec); }

}  // namespace dnnlx
