#include <algorithm>
#include <deque>
#include <optional>

#include "amx.hpp"
#include "backlog.hpp"
#include "crossing.hpp"
#include "ending.hpp"
#include "fold.hpp"
#include "lookahead.hpp"
#include "stack.hpp"
#include "tile_fetcher.hpp"

namespace dnnlx {
namespace {

constexpr int UNROLL = 4;

class BrgemmGenerator : public Generator {
  public:
    BrgemmGenerator(Isa isa, const BrgemmSpec& spec) : Generator(isa), s(spec), vec(*this, s.dot == DOT_F64) {
        if (s.last_bytes && isa < AVX512) throw Unsupported();
        if (s.a_type != F32 && (s.n > 1 || s.fold != vec.lanes)) throw Unsupported();
        if (s.crossed && isa < (s.dot == DOT_S16 ? AVX512_VNNI : s.woven ? AVX512 : AVX2)) throw Unsupported();
        if (s.last_bytes) kmovd(k4, constant({s.last_bytes == 2 ? 0x55555555u : 7u}));
        mov(ahead, arg(offsetof(BrgemmArgs, prefetch)));
        for_stack(*this, s, [&] { matrix(); });
    }

  private:
    void matrix() {
        const int folded = s.fold > 1 ? static_cast<int>((s.n - 1) % vec.lanes) + 1 : 0;
        const int last = static_cast<int>((s.n - folded) % s.tile_columns);
        mov(b_panel, arg(offsetof(BrgemmArgs, b)));
        mov(column, 0);
        repeat((s.n - folded) / s.tile_columns, [&] { panel(s.tile_columns); });
        if (last) panel(last);
        if (!folded) return;
        if (last) advance(b_panel, last / vec.lanes * vector_bytes - s.b_tile_stride);
        fold.emplace(*this, vec, s, folded);
        panel(folded);
    }

    // All rows of one tile's width of columns.
    void panel(int columns) {
        const int fitting = s.present.empty() && !s.crossed ? vec.lanes / ((columns - 1) % vec.lanes + 1) : 1;
        sharing = columns > vec.lanes ? std::min(fitting, Vec::MOST_PARTS) : 1;
        const bool adjacent_rows = s.a_row_stride == 4 && s.a_k_stride > 0 && !s.a_band && !vec.wide && !s.last_bytes;
        zips_rows = fitting > 1 && sharing == 1 && !fold && adjacent_rows;
        mov(a_rows, arg(offsetof(BrgemmArgs, a)));
        mov(row, 0);
        const Scope scope(*this);
        if (s.lags && !s.partial_stride && !fold && columns % vec.lanes == 0)
            backlog.emplace(*this, vec, s, columns, row, column);
        RowRange in_every_term{0, s.m};
        for (const auto [first, end] : s.present)
            in_every_term = {std::max(in_every_term.first, first), std::min(in_every_term.end, end)};
        const int most = fold ? fold->most_rows() : zips_rows && s.m ? free_regs() - 4 : most_rows(columns);
        if (s.m) for_row_tiles(s.m, most, in_every_term, [&](int rows, int64_t first) { tile(rows, columns, first); });
        if (!s.m) for_row_tiles(0, arg(offsetof(BrgemmArgs, m)), most, [&](int rows) { tile(rows, columns, INNER); });
        if (backlog) backlog->finish(true), backlog.reset();
        advance(b_panel, s.b_tile_stride);
        add(column, columns);
    }

    // A narrow last panel takes taller tiles, so that its sums do not wait for each other.
    int most_rows(int columns) const {
        if (s.crossed || s.lags || s.a_band) return s.tile_rows;
        const int as_many_sums = s.tile_rows * (s.tile_columns / vec.lanes) / ((columns - 1) / vec.lanes + 1);
        return std::max(s.tile_rows, std::min(as_many_sums, L1_WAYS));
    }

    void tile(int rows, int columns, int64_t first) {
        if (s.prefetch_dst) fetcher.emplace(*this, vec, s, rows, columns, row, column);
        const Tile acc = fold ? fold->take_tile(rows) : vec.take_tile(rows, columns);
        vec.prepare_parts(sharing);
        if (s.crossed) crossing.correct(acc, a_rows);
        first == INNER ? reduce_batch(acc) : reduce_present(acc, first);
        if (s.crossed) crossing.unscale(acc, a_rows);
        for (int m = 0; zips_rows && m < rows; m += 2)
            vec.shuffle(acc(m, 0), acc(m, 0), [&](int i) { return 2 * i % vec.lanes + 2 * i / vec.lanes; });
        const int paired = two_rows_fill_a_vector(columns) ? rows / 2 * 2 : 0;
        if (paired) store_pairs(acc.part(0, paired));
        for (int m = 0; m < paired; ++m) release(acc(m, 0));
        if (paired < rows) store(acc.part(paired, rows));
        advance(a_rows, rows * s.a_row_stride);
    }

    Ending ending(TileLines lines = {}) const { return ending_of<BrgemmArgs>(s.epilogue, s.partial_stride, lines); }

    void store(const Tile& acc) {
        for (int m = 0, parts = zips_rows ? 2 : sharing, last = acc.vectors - 1; m < acc.rows; ++m)
            if (m % parts) vec.repeat_part(acc(m, last), acc(m - m % parts, last), m % parts, parts);
        if (!backlog || !backlog->add(acc)) end_tile(*this, vec, ending(), fold ? fold->unfold(acc) : acc, row, column);
        add(row, acc.rows);
    }

    // In the result too, so that one epilogue can finish both.
    bool two_rows_fill_a_vector(int columns) const {
        const EpilogueSpec& e = s.epilogue;
        const bool adjacent = 2 * columns == vec.lanes && e.row_stride == columns && !e.block && !e.stream;
        const auto by_row = [](const Operand& operand) { return operand.spread == PER_ROW; };
        return (zips_rows || (fold && fold->steps == 2)) && adjacent && !s.partial_stride &&
               std::none_of(e.operands.begin(), e.operands.end(), by_row);
    }

    void store_pairs(const Tile& acc) {
        Tile pairs{acc.rows / 2, 1, false, {}};
        for (int m = 0; m < acc.rows; m += 2) {
            if (fold) fold->unfold_two(acc(m, 0), acc(m + 1, 0));
            pairs.regs.push_back(acc(m, 0));
            release(acc(m + 1, 0));
        }
        end_tile(*this, vec, ending(TileLines::pairs(vec)), pairs, row, column);
        add(row, acc.rows);
    }

    // Points a and b at the next term in the table.
    void next_term(const Gpr& pair, const Gpr& a, const Gpr& b) {
        mov(a, ptr[pair]);
        mov(b, ptr[pair + 8]);
        add(a, a_rows);
        add(b, b_panel);
        add(pair, 16);
    }

    // For a tile that starts at row `first`, and lacks some rows in some terms.
    void reduce_present(const Tile& acc, int64_t first) {
        const Scope scope(*this);
        const Gpr a = gpr(), b = gpr(), batch = fetch(arg(offsetof(BrgemmArgs, batch)));
        const Gpr pair = fetch(arg(offsetof(BrgemmArgs, offsets)));
        repeat(batch, [&] {
            for (const RowRange& present : s.present) {
                const Scope term(*this);
                const int64_t low = std::max<int64_t>(present.first - first, 0);
                const int64_t high = std::min<int64_t>(present.end - first, acc.rows);
                next_term(pair, a, b);
                if (low >= high) continue;
                advance(a, low * s.a_row_stride);
                reduce_k(acc.part(low, high), a, b);
            }
            sub(batch, static_cast<uint32_t>(s.present.size() - 1));
        });
    }

    void reduce_batch(const Tile& acc) {
        const Scope scope(*this);
        const Gpr a = gpr(), b = gpr(), batch = fetch(arg(offsetof(BrgemmArgs, batch)));
        if (s.offsets) {
            const Gpr pair = fetch(arg(offsetof(BrgemmArgs, offsets)));
            return for_terms(batch, [&] {
                next_term(pair, a, b);
                reduce_k(acc, a, b);
            });
        }
        const Gpr a_i = fetch(a_rows), b_i = fetch(b_panel);
        for_terms(batch, [&] {
            mov(a, a_i);
            mov(b, b_i);
            advance(a_i, s.a_batch_stride);
            advance(b_i, s.b_batch_stride);
            reduce_k(acc, a, b);
        });
    }

    void for_terms(const Gpr& batch, const std::function<void()>& term) {
        if (s.batch_unroll > 1) {
            Label rest;
            const Label top = L();
            cmp(batch, s.batch_unroll);
            jl(rest);
            for (int i = 0; i < s.batch_unroll; ++i) {
                const Scope scope(*this);
                term();
            }
            sub(batch, s.batch_unroll);
            jmp(top);
            L(rest);
        }
        repeat(batch, term);
    }

    void reduce_k(const Tile& acc, const Gpr& a, const Gpr& b) {
        const int at_once = fold ? fold->steps : s.crossed ? CROSS_SPAN : 1, unroll = std::max(UNROLL, at_once);
        const int64_t whole_groups = s.k - (s.last_bytes > 0),
                      rounds = whole_groups < 2 * unroll ? 0 : whole_groups / unroll;
        const auto steps = [&](int count, bool then_advance) {
            if (backlog && count > 1) backlog->finish(false);
            if (fetcher && (count > 1 || s.k == 1)) fetcher->fetch(s.k ? std::max<int64_t>(rounds, 1) : 4);
            const bool adds_late = s.dot == DOT_S16 && isa == AVX2 && sharing == 1 && !fold && !zips_rows;
            if (zips_rows) multiply_zipped(acc, a, b, count);
            if (adds_late) multiply_adding_late(acc, a, b, count);
            for (int k = 0; k < count; ++k) {
                const RegExp a_k = a + k * s.a_k_stride, b_k = b + k * s.b_k_stride;
                const bool whole = k < count - count % at_once;
                const bool crossed = s.crossed && whole && crossing.takes(k);
                if (crossed && opens_pair(k)) crossing.multiply(acc, a_k, b_k);
                if (!fold && !crossed && !zips_rows && !adds_late) multiply(acc, a_k, b_k);
                if (fold && (!whole || k % at_once == 0)) fold->multiply(acc, a_k, b_k, whole);
                for (int at = (k * s.prefetch_bytes + 63) / 64 * 64; at < (k + 1) * s.prefetch_bytes; at += 64)
                    prefetcht1(ptr[ahead + at]);
            }
            advance(ahead, count * s.prefetch_bytes);
            prefetch_runs(*this, arg(offsetof(BrgemmArgs, runs)), s.run_lines, count);
            if (!then_advance) return;
            advance(a, count * s.a_k_stride);
            advance(b, count * s.b_k_stride);
        };
        if (s.k) {
            const int rest = static_cast<int>(whole_groups - rounds * unroll);
            repeat(rounds, [&] { steps(unroll, true); });
            steps(rest, false);
            const RegExp a_last = a + rest * s.a_k_stride, b_last = b + rest * s.b_k_stride;
            const auto partial = [&](const Reg& to, const RegExp& from) { broadcast_a(to, from, true); };
            if (s.last_bytes)
                fold ? fold->multiply_first(acc, a_last, b_last, partial) : multiply(acc, a_last, b_last, true);
            return;
        }
        const Gpr count = fetch(arg(offsetof(BrgemmArgs, k)));
        shr(count, __builtin_ctz(unroll));
        repeat(count, [&] { steps(unroll, true); });
        mov(count, arg(offsetof(BrgemmArgs, k)));
        and_(count, unroll - 1);
        repeat(count, [&] { steps(1, true); });
    }

    // As many of the tile's vectors as there are registers in `b`.
    std::vector<Reg> load_b(const Tile& acc, const RegExp& b_k, const std::vector<Reg>& b) {
        for (int v = 0; v < static_cast<int>(b.size()); ++v) {
            const RegExp from = b_k + v * vec.lanes * s.b_lane_bytes();
            const bool tail = acc.is_tail(v) && !s.b_padded;
            if (s.b_type == S8)
                vpmovsxbw(b[v], ptr[from]);
            else
                s.b_type == F32 ? vec.load_bits(b[v], from, tail) : vec.load(b[v], from, s.b_type, false, tail);
        }
        return b;
    }

    // acc[m][v] += A[m][k] * B[k][v], for one k.
    void multiply(const Tile& acc, const RegExp& a_k, const RegExp& b_k, bool partial = false) {
        const Scope scope(*this);
        const auto b = load_b(acc, b_k, vec.take(acc.vectors));
        if (acc.vectors == 1 && isa >= AVX512 && !partial && s.dot != DOT_U8S8 && s.dot != DOT_S16) {
            for (int m = 0; m < acc.rows; ++m) vec.dot(s.dot, acc(m, 0), b[0], ptr_b[a_k + s.a_row(m)]);
            return;
        }
        const int last = acc.vectors - 1;
        if (sharing > 1 && acc.rows > 1) vec.repeat_part(b[last], b[last], 0, sharing);
        const Reg a = reg();
        for (int m = 0; m < acc.rows; ++m) {
            const int part = m % sharing;
            const Reg& factor = part ? acc(m, last) : a;  // a row that shares leaves its own register free
            broadcast_a(factor, a_k + s.a_row(m), partial);
            for (int v = 0; v < last; ++v) vec.dot(s.dot, acc(m, v), factor, b[v]);
            if (part) vec.take_part(a, factor, part, sharing);
            if (part == sharing - 1 || m == acc.rows - 1) vec.dot(s.dot, acc(m - part, last), a, b[last]);
        }
    }

    // Products of int16 without VNNI. Zen 3's multipliers wait least if each addition comes as late as the registers
    // allow, so B's last vector is read where it lies, if it can be.
    void multiply_adding_late(const Tile& acc, const Gpr& a, const Gpr& b, int steps) {
        const Scope scope(*this);
        const int last = acc.vectors - 1;
        const bool in_place = last && s.b_type == F32 && (s.b_padded || !acc.tail);
        const auto held = vec.take(acc.vectors - in_place);
        std::deque<std::pair<Reg, Reg>> waiting;  // a sum and its product
        const auto add_oldest = [&] {
            const auto [sum, product] = waiting.front();
            vpaddd(sum, sum, product);
            release(product);
            waiting.pop_front();
        };
        const auto take = [&] {
            if (!free_regs() && !waiting.empty()) add_oldest();
            return reg();
        };
        for (int k = 0; k < steps; ++k) {
            load_b(acc, b + k * s.b_k_stride, held);
            for (int m = 0; m < acc.rows; ++m) {
                const Reg factor = take();
                vec.broadcast_bits(factor, a + k * s.a_k_stride + s.a_row(m));
                for (int v = 0; v <= last; ++v) {
                    const Reg product = v < last ? take() : factor;
                    if (v < last || !in_place)
                        vpmaddwd(product, factor, held[v]);
                    else
                        vpmaddwd(product, factor, ptr[b + k * s.b_k_stride + v * vector_bytes]);
                    waiting.emplace_back(acc(m, v), product);
                }
            }
        }
        while (!waiting.empty()) add_oldest();
    }

    // What a partial group lacks is zero, and is not read.
    void broadcast_a(const Reg& to, const RegExp& from, bool partial) {
        if (!partial) return vec.broadcast_bits(to, from);
        if (s.last_bytes == 1) return vpbroadcastb(to, ptr[from]);  // only integers, for which B's zeros are enough
        if (s.last_bytes == 2) return vpbroadcastw(to | k4 | T_z, ptr[from]);
        vmovdqu8(Xbyak::Xmm(to.getIdx()) | k4 | T_z, ptr[from]);
        vpbroadcastd(to, Xbyak::Xmm(to.getIdx()));
    }

    // Rows m and m + 1 take turns in the lanes of one vector, so one load brings both their elements of A. Where rows
    // overlap, as a convolution's windows do, that load serves several steps of k too.
    void multiply_zipped(const Tile& acc, const Gpr& a, const Gpr& b, int steps) {
        const Scope scope(*this);
        for (int m = 1; m < acc.rows; m += 2) release(acc(m, 0));
        std::map<int64_t, std::vector<std::pair<int, Reg>>> users;  // by their place in A, in the order of k
        for (int k = 0; k < steps; ++k) {
            const Reg b_k = load_b(acc, b + k * s.b_k_stride, {reg()})[0];
            vec.shuffle(b_k, b_k, [](int i) { return i / 2; });
            for (int m = 0; m < acc.rows; m += 2) users[4 * m + k * s.a_k_stride].emplace_back(m, b_k);
        }
        const Reg both = reg(), lone = reg();
        const auto has_partner = [&](const auto& user) { return user.first + 1 < acc.rows; };
        for (const auto& [at, products] : users) {
            if (std::any_of(products.begin(), products.end(), has_partner)) vbroadcastsd(both, ptr[a + at]);
            for (const auto& user : products) {
                if (!has_partner(user)) vec.broadcast_bits(lone, a + at);
                vec.dot(s.dot, acc(user.first, 0), has_partner(user) ? both : lone, user.second);
            }
        }
    }

    const BrgemmSpec& s;
    Vec vec;
    Crossing crossing{*this, vec, s};
    int sharing = 1;           // rows that share the panel's last vector, a part each
    bool zips_rows = false;    // its only vector is at most half full, and A's rows are adjacent
    std::optional<Fold> fold;  // while the last columns are emitted
    std::optional<Backlog> backlog;
    std::optional<TileFetcher> fetcher;
    const Gpr a_rows = gpr(), b_panel = gpr(), ahead = gpr();
    const Address row = variable(), column = variable();
};

}  // namespace

template <>
Kernel generate(Isa isa, const BrgemmSpec& spec) {
    const bool suits_tiles = isa == AMX && spec.present.empty() && !spec.last_bytes && !spec.a_band;
    if (Kernel kernel = suits_tiles ? generate_on_tiles(spec) : Kernel(); kernel.function) return kernel;
    return run_generator<BrgemmGenerator>(isa, spec);
}

}  // namespace dnnlx
