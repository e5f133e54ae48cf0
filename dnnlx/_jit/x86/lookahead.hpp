// Prefetching along a list of runs, so that one call can fetch many rows or planes.
#pragma once

#include "dnnlx/lookahead.hpp"
#include "generator.hpp"

namespace dnnlx {

// Into L2, using up the list whose address is at `list`: its first open run shrinks, and is dropped when spent.
inline void prefetch_runs(Generator& g, const Address& list, int lines) {
    if (!lines) return;
    const Generator::Scope scope(g);
    const Address current = g.qword[g.spare + offsetof(Run, next)];
    g.mov(g.spare, list);
    const Gpr run = g.fetch(current);
    const Address at = g.ptr[run + offsetof(Run, start)], end = g.ptr[run + offsetof(Run, end)];
    g.mov(g.spare, at);
    for (int line = 0; line < lines; ++line) g.prefetcht1(g.ptr[g.spare + 64 * line]);
    g.add(g.spare, 64 * lines);
    g.cmp(g.spare, end);
    g.cmovae(g.spare, end);
    g.mov(at, g.spare);
    g.cmovae(run, g.ptr[run + offsetof(Run, next)]);
    g.mov(g.spare, list);
    g.mov(current, run);
}

// Fetches what is due for so many steps, at `rate` lines for every RUN_STEPS.
inline void prefetch_runs(Generator& g, const Address& list, int rate, int steps) {
    prefetch_runs(g, list, (rate * steps + RUN_STEPS - 1) / RUN_STEPS);
}

// Spreads the fetching of some bytes over so many steps of unrolled code, a few lines at a time.
class SpreadFetch {
  public:
    SpreadFetch(Generator& g, size_t list_arg, int64_t bytes, int64_t steps)
        : g(g), list_arg(list_arg), lines((bytes + 63) / 64), steps(steps) {}

    void step() {
        const int64_t due = lines * ++taken / steps - fetched;
        if (due < FEWEST_LINES && taken < steps) return;
        prefetch_runs(g, g.arg(list_arg), static_cast<int>(due));
        fetched += due;
    }

  private:
    static constexpr int FEWEST_LINES = 6;  // to pay for moving along the list

    Generator& g;
    const size_t list_arg;
    const int64_t lines, steps;
    int64_t taken = 0, fetched = 0;
};

// Cache lines to fetch into L2, in shares: a burst of twenty prefetches can halve the speed of the loads around it.
struct Prefetches {
    std::vector<RegExp> lines;

    void add(const RegExp& start, int64_t bytes) {
        for (int64_t at = 0; at < bytes; at += 64) lines.push_back(start + at);
    }

    Prefetches share(size_t number, size_t shares) const {
        return {{lines.begin() + lines.size() * number / shares, lines.begin() + lines.size() * (number + 1) / shares}};
    }

    void emit(Generator& g) const {
        for (const RegExp& line : lines) g.prefetcht1(g.ptr[line]);
    }
};

// Into L1, leaving the list as it is: the arguments hold a copy of a Run at offset `run`, which moves on `pace` bytes.
inline void look_ahead(Generator& g, size_t run, int pace) {
    if (!pace) return;
    const Generator::Scope scope(g);
    const Gpr at = g.fetch(g.arg(run + offsetof(Run, start)));
    for (int byte = 0; byte < pace; byte += 64) g.prefetcht0(g.ptr[at + byte]);
    g.add(at, pace);
    Label within;
    g.cmp(at, g.arg(run + offsetof(Run, end)));
    g.jb(within);
    g.mov(g.spare, g.arg(run + offsetof(Run, next)));
    for (const size_t field : {offsetof(Run, next), offsetof(Run, end)}) {
        g.mov(at, g.ptr[g.spare + field]);
        g.mov(g.arg(run + field), at);
    }
    g.mov(at, g.ptr[g.spare + offsetof(Run, start)]);
    g.L(within);
    g.mov(g.arg(run + offsetof(Run, start)), at);
}

}  // namespace dnnlx
