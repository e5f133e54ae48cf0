// The gradient of a maximum by columns. A line's windows share their rows, so a column has one candidate for them all.
#include "pool_router.hpp"

namespace dnnlx {
namespace {

// Three passes along the row meet in the state: columns find their candidates, windows choose among those, and columns
// pass what they have won to the candidate's row.
class ColumnsGenerator : public Router {
  public:
    ColumnsGenerator(Isa isa, const PoolSpec& spec) : Router(isa, spec) {
        if (s.strides[3] / s.pitch > INT32_MAX / 2 / row_step) throw Unsupported();  // ranks have 32 bits
        fence_places();
        const int whole = s.vectors ? 1 : vec.lanes / static_cast<int>(std::gcd(s.channels, vec.lanes));
        const int windows = std::lcm(std::max<int>(s.pixels / s.row.stride, 1), whole);
        const Pass searching{Pass::ITSELF, 0, s.row.cells, s.pixels, [&](Tile& cells) { search(cells); }};
        Pass choosing{Pass::ITS_CELLS, 0, s.row.windows, windows, [&](Tile& some) { choose(some); }};
        Pass spreading{Pass::ITS_WINDOWS, s.row.first, s.row.end, s.pixels, [&](Tile& cells) { spread(cells); }};
        choosing.lag = lag_behind(searching, choosing), spreading.lag = lag_behind(choosing, spreading);
        emit({searching, choosing, spreading});
    }

  private:
    using Use = std::function<void(const Vec::Source&)>;

    // Loads that straddle vectors wait for recent stores, so they keep a distance.
    int64_t lag_behind(const Pass& writer, const Pass& reader) const {
        int64_t lag = 0;
        for (int64_t block = 0; block < reader.blocks(); ++block) {
            const int64_t last = std::min(reader.begin + (block + 1) * reader.pixels, reader.end) - 1;
            lag = std::max(lag, (sources_of(reader, last).second - 1) / writer.pixels - block);
        }
        return writer.lag + lag + !s.vectors;
    }

    // Points to the block's channels of one pixel, in the state's first part.
    Gpr state_at(const Address& pixels) {
        const Gpr at = gpr();
        imul(at, pixels, static_cast<int>(state_pitch));
        add(at, column);
        mov(spare, arg(offsetof(PoolArgs, state)));
        lea(at, ptr[spare + at * size_of(real)]);
        return at;
    }
    int in_state(int e) const { return static_cast<int>(e / width * state_pitch + e % width); }
    Lanes in_state(Lanes lanes) const {
        for (int& e : lanes) e = e < 0 ? e : in_state(e);
        return lanes;
    }
    RegExp at(const Gpr& base, PoolPart part, int v) const {
        return base + s.state_part(part) + in_state(v * vec.lanes) * size_of(real);
    }

    // Loads these elements of a part. Lanes without one may hold any element near those.
    void gather(const Reg& to, const Gpr& base, PoolPart part, const Lanes& lanes) {
        vec.move(to, *vec.gather(to, at(base, part, 0), in_state(lanes)));
    }

    // The same, but may leave them in memory.
    void with_lanes(const Gpr& base, PoolPart part, const Lanes& lanes, const Use& use) {
        const Scope scope(*this);
        use(*vec.gather(reg(), at(base, part, 0), in_state(lanes)));
    }

    // The first constants that are asked for stay in all but `reserved` registers, for the present scope.
    void keep_constants(int reserved) { kept.clear(), idle = vec.take(std::max(free_regs() - reserved, 0)); }

    std::shared_ptr<Vec::Source> keep(const Address& constant) {
        const Label* name = constant.getLabel();
        if (!kept.count(name) && !idle.empty()) vec.move(kept[name] = idle.back(), constant), idle.pop_back();
        if (kept.count(name)) return std::make_shared<Reg>(kept[name]);
        return std::make_shared<Address>(constant);
    }

    // So that whatever is read beside the places is a place too.
    void fence_places() {
        const Scope scope(*this);
        const Reg zero = reg();
        vec.zero(zero);
        mov(spare, arg(offsetof(PoolArgs, state)));
        for (const int64_t e : {int64_t{-vec.lanes}, s.row.windows * state_pitch})
            vec.store_bits(spare + s.state_part(PLACES) + e * size_of(real), zero);
    }

    void search(const Tile& cells) {
        const int count = cells.rows * cells.vectors, most = (free_regs() - 4) / 2;
        const int passes = (count + most - 1) / most;
        const Gpr to = state_at(pixel);
        for (int pass = 0; pass < passes; ++pass) search(to, pass * count / passes, (pass + 1) * count / passes);
    }

    void search(const Gpr& to, int first, int end) {
        const Scope scope(*this);
        const Regs most = vec.take(end - first), rows = vec.take(end - first);
        search_rows(most, rows, first);
        prepare_keys();
        const Reg key = reg();
        for (int v = first; v < end; ++v) {
            maximum_to_key(key, most[v - first]);
            vec.store_bits(at(to, KEYS, v), key);
            if (!one_row) vec.store_bits(at(to, ROWS, v), rows[v - first]);
        }
    }

    void search_rows(const Regs& most, const Regs& rows, int first) {
        const Scope scope(*this);
        const Reg here = reg(), x = reg();
        prepare_maxima();
        vec.zero(here);
        for (const Reg& r : rows) vec.zero(r);
        for_taps([&](const Gpr& src, bool opens) {
            Label gap;
            if (!opens) vec.add(here, here, vec.int32(row_step), true), skip_gap(gap);
            for (size_t i = 0; i < most.size(); ++i) {
                load_chunk(x, src, first + i);
                opens ? open_maximum(most[i], x) : raise(most[i], x, rows[i], here);
            }
            L(gap);
        });
    }

    // Of the columns with the greatest key, the least rank wins: its row, and then its place in the window.
    void choose(const Tile& windows) {
        const Gpr from = state_at(source), to = state_at(pixel), dy = dy_corner(windows);
        keep_constants(7 + std::min<int>(s.row.window, 16));
        for (int r = 0; r < windows.rows * windows.vectors; ++r) {
            const Scope scope(*this);
            const auto taps = picks(r, b.sources, false);
            const Reg most = reg(), winner = reg(), rank = reg();
            const Regs held = vec.take(std::min<int>(taps.size(), free_regs() - 4));
            for (size_t t = 0; t < held.size(); ++t) gather(held[t], from, KEYS, taps[t]);
            const auto with_key = [&](size_t t, const Use& use) {
                t < held.size() ? use(held[t]) : with_lanes(from, KEYS, taps[t], use);
            };
            for (size_t t = taps.size() > 1; t < taps.size(); ++t)
                with_key(t, [&](const Vec::Source& key) { greater_key(most, t > 1 ? most : held[0], key); });
            for (size_t t = 0; t < taps.size(); ++t) {
                const auto place = [&] { return keep(places_picked(r, taps[t])); };
                if (one_row) vec.move(rank, *place());
                if (!one_row) gather(rank, from, ROWS, taps[t]);
                if (!one_row && (t || b.start || !s.vectors)) vorps(rank, rank, *place());
                with_key(t, [&](const Vec::Source& key) { lower_where_equal(winner, !t, rank, most, key); });
            }
            vandps(winner, winner, *keep(vec.int32(row_step - 1)));
            vec.store_bits(at(to, PLACES, r), winner);
            load_dy(winner, dy, windows, r);
            vec.store_bits(at(to, AMOUNTS, r), winner);
        }
    }

    // least = min(least, rank) in the lanes where `key` is `most`, without sign. May overwrite `rank`.
    void lower_where_equal(const Reg& least, bool opens, const Reg& rank, const Reg& most, const Vec::Source& key) {
        if (evex) {
            if (opens) vec.move(least, vec.int32(-1));
            vec.wide ? vpcmpeqq(k2, most, key) : vpcmpeqd(k2, most, key);
            return vec.wide ? vpminuq(least | k2, least, rank) : vpminud(least | k2, least, rank);
        }
        const Scope scope(*this);
        const Reg loses = reg();
        vec.wide ? vpcmpgtq(loses, most, key) : vpcmpgtd(loses, most, key);
        vorps(opens ? least : rank, rank, loses);
        if (!opens) vpminud(least, least, rank);
    }

    // As many columns as registers can hold go down the rows together.
    void spread(const Tile& cells) {
        with_epilogue(pixel, nullptr, [&](Epilogue& epilogue) {
            mov(origin, epilogue.offset);
            const int at_once = std::max(vec.packed_count(s.epilogue.dst_type), 2);
            const int room = std::max((free_regs() - 1 - epilogue.temporaries()) / at_once - 1, 1);
            std::vector<Part> parts = parts_of(b.sources.size(), at_once);
            const int count = static_cast<int>(parts.size()), passes = (count + room - 1) / room;
            for (int pass = 0; pass < passes; ++pass)
                spread(epilogue, {parts.begin() + pass * count / passes, parts.begin() + (pass + 1) * count / passes});
        });
    }

    void spread(Epilogue& epilogue, const std::vector<Part>& parts) {
        const Scope scope(*this);
        const int first = parts[0].first;
        const Regs sums = vec.take(parts.back().first + parts.back().count() - first);
        sum_winnings(sums, first);
        const Gpr columns = state_at(pixel);
        const Reg here = reg();
        const auto make_row = [&](bool adds, bool ends) {
            if (ends) start_row(epilogue);
            const Scope row_scope(*this);
            const Gpr waiting = adds || !ends ? fetch(tap(offsetof(PoolTap, state))) : Gpr();
            for (Part part : parts) {
                const Scope inner(*this);
                for (int v = part.first; v < part.first + part.count(); ++v) {
                    const Reg dx = part.tile.regs.emplace_back(reg()), sum = sums[v - first];
                    one_row ? vec.move(dx, sum) : where_equal(dx, false, here, ptr[at(columns, ROWS, v)], sum);
                    if (adds) vec.add(dx, dx, ptr[at(columns, WAITING, v) + waiting]);
                    if (!ends) vec.store_bits(at(columns, WAITING, v) + waiting, dx);
                }
                if (ends) store_cells(epilogue, part);
            }
        };
        vec.zero(here);
        for_taps([&](const Gpr&, bool) { by_visit(make_row), vec.add(here, here, vec.int32(row_step), true); }, false);
    }

    // Emits `body(adds, ends)` for each kind of visit to a row: with lines before it or not, and the last or not.
    void by_visit(const std::function<void(bool, bool)>& body) {
        if (!s.rows_wait) return body(false, true);
        Label waits, done;
        for (const bool ends : {true, false}) {
            Label fresh;
            if (ends) cmp(line, tap(offsetof(PoolTap, last))), jne(waits);
            if (!ends) L(waits);
            skip_gap(ends ? fresh : done);
            cmp(line, tap(offsetof(PoolTap, first))), je(fresh);
            body(true, ends), jmp(done);
            L(fresh);
            body(false, ends);
            if (ends) jmp(done);
        }
        L(done);
    }

    // The dy of the windows that have chosen each column, from vector `first` on. A window is loaded once.
    void sum_winnings(const Regs& sums, int first) {
        const Scope scope(*this);
        const Gpr from = state_at(source);
        const Reg place = reg(), amount = reg();
        std::map<Lanes, std::vector<int>> columns;
        for (size_t i = 0; i < sums.size(); ++i) {
            const auto taps = picks(first + i, b.sources, true);
            if (taps.empty()) vec.zero(sums[i]);
            for (const Lanes& windows : taps) columns[windows].push_back(i);
        }
        keep_constants(1);
        std::set<int> opened;
        for (const auto& [windows, numbers] : columns) {
            gather(place, from, PLACES, windows), gather(amount, from, AMOUNTS, windows);
            for (const int i : numbers) {
                const auto own = keep(places_held(first + i, windows, b.start));
                where_equal(sums[i], !opened.insert(i).second, place, *own, amount);
            }
        }
    }

    std::map<const Label*, Reg> kept;
    Regs idle;
    const int64_t state_pitch = s.vectors ? (s.channels + vec.lanes - 1) / vec.lanes * vec.lanes : s.channels;
    const int64_t row_step = int64_t{1} << (64 - __builtin_clzll(s.row.window));  // a power of two above any place
    const bool one_row = !(s.strides[0] | s.strides[1] | s.strides[2]);
};

}  // namespace

Kernel generate_by_columns(Isa isa, const PoolSpec& spec) { return run_generator<ColumnsGenerator>(isa, spec); }

}  // namespace dnnlx
