// The gradient of a maximum by windows, which must share no cell. Their maxima and places stay in registers.
#include "pool_router.hpp"

namespace dnnlx {
namespace {

// Places are counted from the start of the present row.
class WindowsGenerator : public Router {
  public:
    WindowsGenerator(Isa isa, const PoolSpec& spec) : Router(isa, spec) {
        if (s.strides[3] / s.pitch > INT32_MAX / 2) throw Unsupported();  // places have 32 bits
        emit([&](Tile& windows) {
            const Regs best = vec.take(windows.rows * windows.vectors), places = vec.take(best.size());
            search(best, places);
            {
                const Scope scope(*this);
                const Gpr dy = dy_corner(windows);
                for (size_t r = 0; r < best.size(); ++r) load_dy(best[r], dy, windows, r);
            }
            spread(best, places);
        });
    }

  private:
    Address row_step() { return vec.int32(std::min(s.row.window, s.row.cells)); }

    void next_row(const Regs& places) {
        for (const Reg& r : places) vec.sub(r, r, row_step(), true);
    }

    void search(const Regs& best, const Regs& places) {
        const Scope scope(*this);
        const Reg passed = reg();
        for (size_t r = 0; r < best.size(); ++r) {
            vec.move(places[r], places_picked(r, picks(r, b.sources, false)[0]));
        }
        vec.zero(passed);
        prepare_maxima();
        for_taps([&](const Gpr& src, bool opens) {
            Label gap;
            if (!opens) skip_gap(gap);
            search_row(src, best, places, opens);
            next_row(places), vec.add(passed, passed, row_step(), true);
            L(gap);
        });
        for (const Reg& r : places) vec.add(r, r, passed, true);
    }

    // Goes through the row's chunks in order.
    void search_row(const Gpr& src, const Regs& best, const Regs& places, bool opens) {
        const Scope scope(*this);
        std::multimap<int, std::tuple<int, Lanes, bool>> steps;  // by their first chunk
        for (size_t r = 0; r < best.size(); ++r) {
            const auto taps = picks(r, b.sources, false);
            for (const Lanes& lanes : taps)
                steps.insert({*chunks_of(lanes).begin(), {r, lanes, opens && &lanes == &taps[0]}});
        }
        Chunks chunks;
        for (const auto& [first, step] : steps) {
            const auto& [r, lanes, opening] = step;
            for (; !chunks.empty() && chunks.begin()->first < first; chunks.erase(chunks.begin()))
                release(chunks.begin()->second);
            for (const int c : chunks_of(lanes))
                if (!chunks.count(c)) load_chunk(chunks[c] = reg(), src, c);
            const Scope inner(*this);
            const Reg x = pick(reg(), chunks, lanes);
            opening ? open_maximum(best[r], x) : raise(best[r], x, places[r], places_picked(r, lanes));
        }
    }

    void spread(const Regs& dy, const Regs& places) {
        with_epilogue(source, nullptr, [&](Epilogue& epilogue) {
            const int most = free_regs() >= 4 + (s.vectors ? epilogue.temporaries() : 6) ? 4 : 2;
            const std::vector<Part> parts = parts_of(b.targets.size(), most);
            const auto store_row = [&](const std::function<void(const Reg&, int)>& make) {
                start_row(epilogue);
                for (Part part : parts) {
                    const Scope scope(*this);
                    for (int i = 0; i < part.count(); ++i) make(part.tile.regs.emplace_back(reg()), part.first + i);
                    part.m += b.owned;
                    store_cells(epilogue, part);
                }
            };
            const auto visit = [&](const Gpr&, bool) {
                Label gap, done;
                skip_gap(gap);
                store_row([&](const Reg& to, int v) { winnings(to, v, dy, places); });
                next_row(places);
                jmp(done);
                L(gap);
                store_row([&](const Reg& to, int) { vec.zero(to); });
                L(done);
            };
            mov(origin, epilogue.offset);
            for_taps(visit, false);
        });
    }

    // Vector v of the cells takes the dy of the windows whose places they are.
    void winnings(const Reg& to, int v, const Regs& dy, const Regs& places) {
        const Scope scope(*this);
        const auto taps = picks(v, b.targets, true);
        if (taps.empty()) return vec.zero(to);
        Lanes lanes = taps[0];
        for (int& e : lanes) e = e < 0 ? UNUSED : e;
        const auto gather = [&](const Regs& held) {
            Chunks chunks;
            for (const int c : chunks_of(lanes)) chunks[c] = held[c];
            return s.vectors ? chunks.begin()->second : pick(reg(), chunks, lanes);
        };
        const Reg amount = gather(dy);
        where_equal(to, false, gather(places), places_held(v, taps[0], b.owned - b.start), amount);
    }
};

}  // namespace

Kernel generate_by_windows(Isa isa, const PoolSpec& spec) { return run_generator<WindowsGenerator>(isa, spec); }

}  // namespace dnnlx
