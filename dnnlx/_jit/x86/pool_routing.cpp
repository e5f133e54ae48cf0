// The gradient of a maximum, in one pass: each row of cells is searched once, and spread once.
#include <cmath>

#include "pool_blocks.hpp"

namespace dnnlx {
namespace {

class RoutingGenerator : public PoolBlocks {
  public:
    RoutingGenerator(Isa isa, const PoolSpec& spec) : PoolBlocks(isa, spec) {
        emit([&](Tile& windows) {
            count = windows.rows * windows.vectors;
            full = (s.pixels * width + vec.lanes - 1) / vec.lanes;
            const int idle = free_regs() - (s.state_stride ? 3 * count : 2 * count + 4) - 2 - temporaries;
            numbers = vec.take(s.vectors && evex ? std::clamp<int64_t>(idle, 0, s.row.window) : 0);
            for (size_t n = 0; n < numbers.size(); ++n) vec.move(numbers[n], vec.int32(n));
            const Regs best = vec.take(count);
            s.state_stride ? vec.move(best[0], lowest_key()) : vec.set(best[0], -HUGE_VAL);
            for (const Reg& r : best) vec.move(r, best[0]);
            s.state_stride ? overlapping(windows, best) : apart(windows, best);
        });
    }

  private:
    static constexpr int STORES_AHEAD = 2048;  // bytes by which dx is fetched early, if it is far and does not stream
    enum Part { SUMS, MOST, PLACES };          // of a row's state

    // Of vector v, which is negative in the blocks before this one.
    Address at(Part part, int v) const {
        const int64_t back = (full - 1 - std::min(v, full - 1)) / full, most = s.vectors * vec.lanes;
        const int64_t distance = back * (most ? (s.channels + most - 1) / most : 1) * s.state_stride;
        return ptr[row_state + ((part * full + v + back * full) * vector_bytes - distance)];
    }

    // Calls `use` with the places of vector v, from a register if one holds them.
    void with_places(int v, const std::function<int64_t(int)>& place,
                     const std::function<void(const Vec::Source&)>& use) {
        const size_t n = place(v * vec.lanes);
        n < numbers.size() ? use(numbers[n]) : use(by_element(v, place, true));
    }

    // Those of the cells that the windows of vector r pick.
    void with_places(int r, const Lanes& lanes, const std::function<void(const Vec::Source&)>& use) {
        with_places(r, [&](int e) { return lanes[e % vec.lanes] / width - b.start - e / width * s.row.stride; }, use);
    }

    Address tap(size_t offset) const { return qword[table + offset]; }

    // Emits `body(src, done)` for the rows that lie in a window, and `gap()` for the others.
    void for_rows(bool reads, const std::function<void(const Gpr&, Label&)>& body, const std::function<void()>& gap) {
        const auto visit = [&](const Gpr& src, bool) {
            const Scope scope(*this);
            Label outside, done;
            if (s.state_stride) mov(row_state, state), add(row_state, tap(offsetof(PoolTap, state)));
            cmp(tap(offsetof(PoolTap, first)), 0), je(outside);
            body(src, done);
            if (gap) jmp(done);
            L(outside);
            if (gap) cmp(line, tap(offsetof(PoolTap, last))), jne(done), gap();
            L(done);
        };
        for_taps(visit, reads);
    }

    // Emits `body(epilogue, done)`, which stores a row that lies in a window.
    void for_stores(const std::function<void(Epilogue&, Label&)>& body) {
        for_alignments(source, nullptr, [&](Epilogue& epilogue) {
            mov(origin, epilogue.offset);
            const auto zeros = [&] { store_cells(epilogue, [&](const Reg& to, int) { vec.zero(to); }); };
            for_rows(false, [&](const Gpr&, Label& done) { body(epilogue, done); }, zeros);
        });
    }

    // Windows that share no cell keep their places in registers, counted from the start of the present row.
    void apart(const Tile& windows, const Regs& best) {
        if (s.strides[3] / s.pitch > INT32_MAX / 2) throw Unsupported();  // places have 32 bits
        const Regs places = vec.take(count);
        const Reg passed = reg();
        Chunks most, found;
        for (int r = 0; r < count; ++r) {
            most[r] = best[r], found[r] = places[r];
            with_places(r, picks(r, b.sources, false)[0],
                        [&](const Vec::Source& first) { vec.move(places[r], first); });
        }
        const Address step = vec.int32(std::min(s.row.window, s.row.cells));
        const auto next_row = [&] {
            for (const Reg& r : places) vec.sub(r, r, step, true);
        };
        const auto search = [&](const Gpr& src, Label&) {
            search_row(src, most, found, nullptr), next_row(), vec.add(passed, passed, step, true);
        };
        vec.zero(passed);
        for_rows(true, search, nullptr);
        for (const Reg& r : places) vec.add(r, r, passed, true);
        release(passed);
        load_dy(best, windows);
        for_stores([&](Epilogue& epilogue, Label&) {
            store_cells(epilogue, [&](const Reg& to, int v) { spread(to, v, best, places); });
            next_row();
        });
    }

    // A window's dy goes to the first of its rows that holds its maximum, and leaves zero for the rows below. Once a
    // row's last window has passed, what it has won goes to its first maxima.
    void overlapping(const Tile& windows, const Regs& best) {
        const auto search = [&](const Gpr& src, Label& done) {
            Label known;
            cmp(line, tap(offsetof(PoolTap, first))), jne(known);
            search_row(src, {}, {}, [&](int r, const Reg& most, const Reg& place) {
                take_greater(best[r], most);
                vmovups(at(MOST, r), most), vmovups(at(PLACES, r), place);
            });
            jmp(done);
            L(known);
            for (int r = 0; r < count; ++r) take_greater(best[r], at(MOST, r));
        };
        for_rows(true, search, nullptr);
        const Regs dy = vec.take(count), sums = vec.take(count);
        load_dy(dy, windows);
        for_stores([&](Epilogue& epilogue, Label& done) {
            Label fresh;
            for (int r = 0; r < count; ++r) {
                where_equal(sums[r], false, best[r], at(MOST, r), dy[r]);
                vxorps(dy[r], dy[r], sums[r]);
            }
            cmp(line, tap(offsetof(PoolTap, first))), je(fresh);
            for (int r = 0; r < count; ++r) vec.add(sums[r], sums[r], at(SUMS, r));
            L(fresh);
            for (int r = 0; r < count; ++r) vmovups(at(SUMS, r), sums[r]);
            cmp(line, tap(offsetof(PoolTap, last))), jne(done);
            store_cells(epilogue, [&](const Reg& to, int v) { spread(to, v, sums, {}); });
        });
        advance(state, s.state_stride);
    }

    // Goes through the row's chunks in order. It raises the given `most` and `places`; or else starts its own, of keys,
    // and calls `found(r, maxima, places)` as each vector of windows ends.
    void search_row(const Gpr& src, Chunks most, Chunks places,
                    const std::function<void(int, const Reg&, const Reg&)>& found) {
        const Scope scope(*this);
        std::multimap<int, std::tuple<int, Lanes, bool>> steps;  // by their first chunk
        for (int r = 0; r < count; ++r) {
            const auto taps = picks(r, b.sources, false);
            for (const Lanes& lanes : taps)
                steps.insert({*chunks_of(lanes).begin(), {r, lanes, &lanes == &taps.back()}});
        }
        if (tail && !s.vectors) vec.set_tail(tail);
        found ? prepare_keys() : prepare_maxima();
        Chunks keys;
        for (const auto& [first, step] : steps) {
            const auto& [r, lanes, last] = step;
            for (; !keys.empty() && keys.begin()->first < first; keys.erase(keys.begin()))
                release(keys.begin()->second);
            for (const int c : chunks_of(lanes)) {
                if (keys.count(c)) continue;
                const Reg x = keys[c] = reg();
                load_chunk(x, src, c);
                if (found) to_key(keys[c] = reg(), x), release(x);
            }
            with_places(r, lanes, [&, r = r, &lanes = lanes](const Vec::Source& here) {
                if (most.count(r)) {
                    const Scope inner(*this);
                    const Reg x = pick(reg(), keys, lanes);
                    return found ? take_greater(most[r], x, &places[r], &here) : raise(most[r], x, places[r], here);
                }
                most[r] = reg(), places[r] = reg();
                vec.move(most[r], pick(most[r], keys, lanes));
                vec.move(places[r], here);
            });
            if (last && found) found(r, most[r], places[r]), release(most[r]), release(places[r]);
        }
    }

    void load_dy(const Regs& dy, const Tile& windows) {
        const Scope scope(*this);
        const Gpr from = corner(offsetof(PoolArgs, dy), field(offsetof(PoolLine, dst)), pixel, size_of(s.dy_type));
        if (windows.tail && !s.vectors) vec.set_tail(b.sources.size() * width % vec.lanes);
        for (int r = 0, v = 0; r < count; v = ++r % windows.vectors) {
            const int64_t e = r / windows.vectors * s.pitch + v * vec.lanes;
            fetch_ahead(from + e * size_of(s.dy_type), 1);
            vec.load(dy[r], from + e * size_of(s.dy_type), s.dy_type, false, windows.is_tail(v));
        }
    }

    // Vector v of the cells takes the sums of the windows whose places they are. The state has what registers lack.
    void spread(const Reg& to, int v, const Regs& sums, const Regs& places) {
        const auto taps = picks(v, b.targets, true);
        const int before = b.behind / s.pixels * full, elements = s.pixels * width;  // each block starts a vector
        if (taps.empty()) vec.zero(to);
        for (const Lanes& windows : taps) {
            const Scope scope(*this);
            Lanes lanes = windows;
            for (int& e : lanes) e = e >= 0 ? e / elements * full * vec.lanes + e % elements : UNUSED;
            const auto gather = [&](Part part, const Regs& held) {
                const Reg room = reg();
                const Scope chunks_scope(*this);
                Chunks chunks;
                for (const int c : chunks_of(lanes)) {
                    const bool holds = c >= before && !held.empty();
                    chunks[c] = holds ? held[c - before] : s.vectors ? room : reg();
                    if (!holds) vmovups(chunks[c], at(part, c - before));
                }
                const Reg picked = pick(room, chunks, lanes);
                if (!s.vectors) vec.move(room, picked);
                return s.vectors ? picked : room;
            };
            const auto place = [&](int e) {
                const int window = windows[e % vec.lanes];
                const int64_t start = b.start + (window / width - b.behind) * s.row.stride;
                return window < 0 ? INT32_MIN : b.settled + e / width - start;  // the first is no window's place
            };
            const Reg amount = gather(SUMS, sums);
            const bool adds = &windows != &taps[0];
            with_places(v, place, [&](const Vec::Source& here) {
                if (here.isMEM() || !places.empty()) return where_equal(to, adds, gather(PLACES, places), here, amount);
                where_equal(to, adds, static_cast<const Reg&>(here), at(PLACES, lanes[0] / vec.lanes - before), amount);
            });
        }
    }

    // Stores the cells that the block settles, a few vectors at a time. `make(to, v)` fills vector v.
    void store_cells(Epilogue& epilogue, const std::function<void(const Reg&, int)>& make) {
        const int cells = static_cast<int>(b.targets.size()), rows = s.vectors ? cells : 1;
        const int most = free_regs() >= 4 + (s.vectors ? temporaries : 6) ? 4 : 2;
        const int vectors = ((s.vectors ? 1 : cells) * width + vec.lanes - 1) / vec.lanes;
        const int ragged = s.vectors ? tail : cells * width % vec.lanes;
        const int height = std::max(most / std::max(vectors, 1), 1);
        if (ragged && !s.vectors) vec.set_tail(ragged);
        mov(epilogue.offset, origin), add(epilogue.offset, tap(offsetof(PoolTap, dst))),
            mov(row_offset, epilogue.offset);
        for (int m = 0; m < rows; m += height)
            for (int v = 0; v < vectors; v += most) {
                const Scope scope(*this);
                Tile tile{std::min(height, rows - m), std::min(most, vectors - v), ragged && v + most >= vectors, {}};
                tile.regs = vec.take(tile.rows * tile.vectors);
                for (size_t i = 0; i < tile.regs.size(); ++i) make(tile.regs[i], m * vectors + v + i);
                if (m || v) mov(epilogue.offset, row_offset);
                advance(epilogue.offset, (b.settled + m) * s.pitch);
                if (v) epilogue.advance(v * vec.lanes);
                if (s.fetches) epilogue.prefetch(tile.rows, tile.vectors * vec.lanes, STORES_AHEAD);
                epilogue.store(tile);
                if (v) epilogue.advance(-v * vec.lanes);
            }
    }

    const Gpr row_state = gpr();
    const Address origin = variable(), row_offset = variable();
    const int temporaries = std::max(size_of(s.epilogue.dst_type) < 4 ? 4 : 2, s.epilogue.program.slots);  // of a store
    Regs numbers;             // 0, 1, 2 and so on, as far as registers are idle
    int count = 0, full = 0;  // vectors of windows in this block, and in a whole one
};

}  // namespace

Kernel generate_routing(Isa isa, const PoolSpec& spec) { return run_generator<RoutingGenerator>(isa, spec); }

}  // namespace dnnlx
