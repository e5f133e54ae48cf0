#include "dnnlx/brdgmm.hpp"

#include <algorithm>
#include <optional>

#include "byte_taps.hpp"
#include "ending.hpp"
#include "lookahead.hpp"

namespace dnnlx {
namespace {

// In an order in which neighbours share their lines of B.
std::vector<Line> lines_of(const BrdgmmLines& s) {
    std::map<std::pair<int64_t, int64_t>, Line> sorted;
    for (int h = 0; h < s.outputs; ++h)
        for (int k = 0; k < s.taps; ++k) {
            const int64_t index = h * s.stride + k * s.dilation;
            sorted.try_emplace({index % (s.stride * s.dilation), index}, Line{index, {}})
                .first->second.users.emplace_back(h, k);
        }
    std::vector<Line> lines;
    for (const auto& [place, line] : sorted) lines.push_back(line);
    return lines;
}

// A tile spans many rows and lines, so that each vector of A is loaded once for all the taps that use it.
class BrdgmmGenerator : public Generator {
  public:
    BrdgmmGenerator(Isa isa, const BrdgmmSpec& spec)
        : Generator(isa),
          s(spec),
          vec(*this, s.epilogue.sum_type == F64),
          integer(s.epilogue.sum_type == S32 && s.b_type != F32),
          taps_at_once(std::min(s.taps, isa >= AVX512 ? 8 : 4 + (s.taps == 5))),
          lines(lines_of(s.lines)) {
        const bool narrow = size_of(s.a_type) * vec.lanes < vector_bytes;
        if (s.group > vec.lanes || (s.a_columns && narrow && isa < AVX512)) throw Unsupported();
        if ((s.byte_taps || (s.word_groups && s.a_type != S16)) && isa < AVX512_VNNI) throw Unsupported();
        if (s.phases > 1 && s.taps > taps_at_once) throw Unsupported();
        if (s.a_type == BF16 && !s.word_groups) vec.hold_widening();
        // The columns that bytes leave over get their own pass, in which narrower tiles are taller.
        const int64_t left = s.byte_taps ? s.n % vector_bytes : 0;
        if (s.n > left) all_rows(0, s.n - left);
        if (left) all_rows(s.n - left, left);
    }

  private:
    // The columns of A between those of the result are summed too, which costs less than leaving them out of each load.
    int spanned(int columns) const { return (columns - 1) * s.column_step / (1 + s.woven) + 1; }

    // The column of A that the tile starts at.
    void load_column(const Gpr& to) {
        imul(to, column, s.column_step);
        if (s.woven) shr(to, 1);
    }

    int most_rows(int vectors) const {
        if (s.byte_taps) return ByteTaps::SUMS / (vectors * s.lines.outputs);
        int shared = 0;
        for (const Line& line : lines) shared = std::max(shared, static_cast<int>(line.users.size()));
        const int others =
            taps_at_once * s.phases * shared + 1 + integer + s.zero_points + (s.group > 1) + (s.a_columns > 0);
        const int results = s.lines.outputs * s.phases,
                  fitting = (free_regs() - std::max(others, 4)) / (vectors * results);
        const bool leaves_lines_open = s.epilogue.stream && vectors * vector_bytes < 64;
        return leaves_lines_open ? std::min(fitting, std::max(MOST_OPEN_LINES / results, 1)) : fitting;
    }

    void all_rows(int64_t first_column, int64_t columns) {
        const int width = s.byte_taps ? vector_bytes : s.strips * vec.lanes;
        const int vectors = (spanned(static_cast<int>(std::min<int64_t>(columns, width))) + vec.lanes - 1) / vec.lanes;
        const int most = std::min(most_rows(std::max(vectors, 1) << s.woven), s.m ? 16 : 8);
        if (most < 1) throw Unsupported();
        const auto row_tile = [&](int rows, int64_t first) {
            mov(column, first_column);
            mov(b_column, first_column);
            repeat(columns / width, [&] { tile(rows * s.phases, width, first); });
            if (columns % width) tile(rows * s.phases, static_cast<int>(columns % width), first);
            advance(a_rows, rows * s.stride * s.a_row_stride);
            add(row, rows * s.phases);
        };
        mov(a_rows, arg(offsetof(BrdgmmArgs, a)));
        mov(row, 0);
        if (!s.a_rows)
            return for_row_tiles(s.m, arg(offsetof(BrdgmmArgs, m)), most, [&](int rows) { row_tile(rows, INNER); });
        const int64_t room = s.a_rows + s.padding - (s.taps - 1) * s.dilation;  // for the first tap
        const RowRange with_all_taps{(s.padding + s.stride - 1) / s.stride, (room + s.stride - 1) / s.stride};
        for_row_tiles(s.m, most, with_all_taps, row_tile);
    }

    void tile(int rows, int columns, int64_t first) {
        const Scope scope(*this);
        const TileLines in_result{rows, s.lines.dst_step};
        if (s.dst_ahead) {
            const Scope inner(*this);
            Epilogue result(*this, vec, s.epilogue, offsetof(BrdgmmArgs, output), row, column);
            result.lines = in_result;
            result.prefetch(s.lines.outputs * rows, columns, s.dst_ahead);
        }
        Tile acc = vec.take_tile(s.lines.outputs * rows, spanned(columns));
        reduce_batch(acc, spanned(columns), first, false);
        if (s.woven) {
            const Tile odd = vec.take_tile(acc.rows, spanned(columns));
            reduce_batch(odd, spanned(columns), first, true);
            acc = woven_columns(acc, odd, columns);
        }
        if (s.epilogue.sum_type == S32 && !integer)
            for (const Reg& sum : acc.regs) vcvtps2dq(sum, sum);
        if (s.column_step > 1) acc = even_columns(acc, columns);
        if ((s.a_columns || s.column_step > 1 || s.woven) && acc.tail) vec.set_tail(columns % vec.lanes);
        end_tile(*this, vec, ending_of<BrdgmmArgs>(s.epilogue, s.partial_stride, in_result), acc, row, column);
        add(column, columns);
        if (s.b_period == 1 || (s.b_period && s.strips > 1)) return;
        add(b_column, columns);
        if (!s.b_period) return;
        xor_(spare, spare);
        cmp(b_column, static_cast<uint32_t>(s.b_period));
        cmove(b_column, spare);
    }

    void reduce_batch(const Tile& acc, int columns, int64_t first, bool odd) {
        const Scope scope(*this);
        const Gpr a = gpr(), b = gpr(), a_tile = gpr();
        const Gpr batch = fetch(arg(offsetof(BrdgmmArgs, batch))), pair = fetch(arg(offsetof(BrdgmmArgs, offsets)));
        load_column(a_tile);
        lea(a_tile, ptr[a_rows + a_tile * size_of(s.a_type)]);
        std::optional<ByteTaps> bytes;
        if (s.byte_taps) bytes.emplace(*this, vec, s, acc, columns);
        const Gpr shift = s.a_columns ? fetch(arg(offsetof(BrdgmmArgs, shifts))) : Gpr();
        if (odd) {
            shl(batch, 3), lea(pair, ptr[pair + batch * 2]);
            if (s.a_columns) add(shift, batch);
            mov(batch, s.odd_terms);
        }
        const auto add_term = [&](int taps) {
            mov(a, ptr[pair]);
            mov(b, ptr[pair + 8]);
            add(a, a_tile);
            add(b, arg(offsetof(BrdgmmArgs, b)));
            lea(b, ptr[b + b_column * size_of(s.b_type)]);
            add(pair, 16);
            const int parts = rows_per_tap(s) * ((taps - 1) / taps_at_once + 1),
                      passes = bytes ? 1 : parts * acc.vectors;
            SpreadFetch ahead(*this, offsetof(BrdgmmArgs, runs), s.run_bytes * acc.regs.size(), passes * lines.size());
            const Prefetches next = s.fetches_in_terms ? following(a, acc, columns) : Prefetches();
            if (bytes) return multiply_bytes(*bytes, a, b, first, ahead, next);
            const auto term = [&](const Gpr* window) {
                for (int member = 0, number = 0; member < rows_per_tap(s); ++member)
                    for (int tap = 0; tap < taps; tap += taps_at_once) {
                        const Part part{a, b, window, first, member, tap, std::min(taps_at_once, taps - tap)};
                        multiply(acc, part, ahead, next.share(number++, parts));
                    }
            };
            s.a_columns ? with_window(shift, acc.vectors * vec.lanes, term) : term(nullptr);
        };
        repeat(batch, [&] { add_term(s.taps); });
        if (s.short_terms) mov(batch, s.short_terms), repeat(batch, [&] { add_term(s.taps - 1); });
        if (bytes) bytes->compensate();
        if (!s.fetches_in_terms && !odd) following(a, acc, columns).emit(*this);
    }

    Tile even_columns(const Tile& all, int columns) {
        const Scope scope(*this);
        Tile even{all.rows, (all.vectors + 1) / 2, columns % vec.lanes != 0, {}};
        std::vector<uint32_t> words(vector_bytes / 4);
        for (uint32_t i = 0; i < words.size(); ++i) words[i] = 2 * i - (vec.wide ? i % 2 : 0);
        const Reg order = reg();
        if (isa >= AVX512) vec.move(order, constant(words));
        for (int m = 0; m < all.rows; ++m)
            for (int v = 0; v < all.vectors; v += 2) {
                const Reg &low = even.regs.emplace_back(all(m, v)), &high = all(m, std::min(v + 1, all.vectors - 1));
                if (isa >= AVX512) {
                    vpermt2ps(low, order, high);
                } else {
                    vshufps(low, low, high, vec.wide ? 0x44 : 0x88);
                    vpermpd(low, low, 0xd8);
                }
            }
        return even;
    }

    Tile woven_columns(const Tile& even, const Tile& odd, int columns) {
        Tile all{even.rows, (columns + vec.lanes - 1) / vec.lanes, columns % vec.lanes != 0, {}};
        for (int m = 0; m < all.rows; ++m)
            for (int v = 0; v < all.vectors; ++v) {
                if (v % 2 == 0) vec.weave(even(m, v / 2), odd(m, v / 2));
                all.regs.push_back((v % 2 ? odd : even)(m, v / 2));
            }
        return all;
    }

    // As much of A as a tile reads that its neighbours do not.
    Prefetches following(const Gpr& a, const Tile& acc, int columns) const {
        const int rows = s.a_ahead ? acc.rows / s.lines.outputs / s.phases : 0;
        Prefetches next;
        for (int64_t line = 0; line < (s.lines.taps > 1 ? s.lines.outputs * s.lines.stride : 1); ++line)
            for (int64_t r = 0; r < rows * s.stride; ++r)
                next.add(a + line * s.lines.a_step + r * s.a_row_stride + s.a_ahead, columns * size_of(s.a_type));
        return next;
    }

    // Emits `body` for a line that is present, and `otherwise`, if given, for one that is not.
    void if_present(const Line& line, const std::function<void()>& body, const std::function<void()>& otherwise = {}) {
        if (!s.lines.present) return body();
        Label absent, done;
        mov(spare, arg(offsetof(BrdgmmArgs, first_line)));
        add(spare, static_cast<uint32_t>(line.index));
        cmp(spare, static_cast<uint32_t>(s.lines.present));
        jae(absent);
        body();
        if (otherwise) jmp(done);
        L(absent);
        if (otherwise) otherwise();
        L(done);
    }

    void multiply_bytes(ByteTaps& bytes, const Gpr& a, const Gpr& b, int64_t first, SpreadFetch& ahead,
                        const Prefetches& next) {
        for (const Line& line : lines) {
            ahead.step();
            next.share(&line - lines.data(), lines.size()).emit(*this);
            const std::function<void()> zeros = [&] { bytes.multiply(a, b, line, nullptr); };
            const auto data = [&] { bytes.multiply(a, b, line, [&](int64_t r) { return is_present(first, r); }); };
            if_present(line, data, bytes.shifted ? zeros : nullptr);
        }
        bytes.count_zeros(b);
    }

    // Emits a term twice: for columns that all exist, and for a window whose first column is in a register.
    void with_window(const Gpr& shift, int columns, const std::function<void(const Gpr*)>& term) {
        const Gpr window = fetch(arg(offsetof(BrdgmmArgs, first_column)));
        add(window, ptr[shift]);
        load_column(spare), add(window, spare);
        add(shift, 8);
        Label partial, done;
        if (s.a_columns >= 3 * columns) {
            cmp(window, static_cast<uint32_t>(s.a_columns - columns));
            ja(partial);
            term(nullptr);
            jmp(done);
        }
        L(partial);
        term(&window);
        L(done);
    }

    Dot product() const {
        if (s.word_groups && s.a_type != S16) return integer ? DOT_U8S8 : DOT_BF16;
        return integer ? DOT_S16 : vec.wide ? DOT_F64 : DOT_F32;
    }

    // Whether a tile that starts at output `first` has this row of A, counted from its own first.
    bool is_present(int64_t first, int64_t r) const {
        return first == INNER || (first * s.stride + r >= 0 && first * s.stride + r < s.a_rows);
    }

    // Some taps of a term, and one member of each group.
    struct Part {
        const Gpr &a, &b;
        const Gpr* window;
        int64_t first;  // output of the tile
        int member, first_tap, taps;
    };

    // acc[h][m] += A[line][m * stride + t * dilation - padding] * B[k][t], for each line and its users (h, k).
    void multiply(const Tile& acc, const Part& part, SpreadFetch& ahead, const Prefetches& next) {
        const Scope scope(*this);
        const int rows = acc.rows / s.lines.outputs;
        std::map<int64_t, std::vector<std::pair<int, int>>> uses;  // row of A -> (m, t)
        for (int t = 0; t < part.taps; ++t)
            for (int m = 0; m < rows; ++m) {
                const int64_t r = m / s.phases * s.stride + (part.first_tap + t) * s.dilation - s.padding;
                const int tap = m % s.phases * s.taps + t;
                if (has_tap(s, tap) && is_present(part.first, r)) uses[r].emplace_back(m, tap);
            }
        const bool broadcasts = s.group == vec.lanes && s.a_type == F32 && !vec.wide;
        const bool crosses_quads = s.group > 4 && !vec.wide && !broadcasts;
        const Reg order = s.word_groups || crosses_quads ? member_words(part.member) : Reg();
        const Dot kind = product();
        const Reg zero_point = s.zero_points ? reg() : Reg();
        Weights b;
        for (int v = 0; v < acc.vectors; ++v) {
            const bool tail = acc.is_tail(v) && !s.a_columns, masked = tail || part.window;
            if (s.b_period != 1) keep_weights(b, {});
            if (s.zero_points) {
                mov(spare, arg(offsetof(BrdgmmArgs, zero_points)));
                vec.load(zero_point, spare + column * 4 + v * vector_bytes, S32, integer, tail);
            }
            if (part.window) {
                lea(spare, ptr[*part.window + v * vec.lanes]);
                vec.set_window(spare, s.a_columns);
            }
            for (const Line& line : lines) {
                ahead.step();
                keep_weights(b, line);
                load_weights(b, line, part, v, tail);
                const Scope inner(*this);
                const Reg a = reg();
                const RegExp a_line = part.a + line.index * s.lines.a_step + v * vec.lanes * size_of(s.a_type);
                const Prefetches due = next.share(v, acc.vectors).share(&line - lines.data(), lines.size());
                const std::function<void()> only_fetch = [&] { due.emit(*this); }, sum_line = [&] {
                    int step = 0;
                    for (const auto& [r, users] : uses) {
                        due.share(step++, uses.size()).emit(*this);
                        const RegExp at = a_line + r * s.a_row_stride;
                        if (broadcasts)
                            vec.broadcast_bits(a, at + 4 * part.member);
                        else if (s.word_groups)
                            load_words(a, at, order, part.member, masked);
                        else
                            vec.load(a, at, s.a_type, integer, masked);
                        if (s.zero_points) vec.sub(a, a, zero_point, integer);
                        if (s.group > 1 && !s.word_groups && !broadcasts)
                            crosses_quads ? vpermps(a, order, a) : spread_member(a, part.member);
                        for (const auto& [h, k] : line.users)
                            for (const auto& [m, t] : users) vec.dot(kind, acc(h * rows + m, v), a, b[k][t]);
                    }
                };
                if_present(line, sum_line, due.lines.empty() ? nullptr : only_fetch);
            }
        }
    }

    // The registers that hold B: by its line and tap.
    using Weights = std::map<int, std::vector<Reg>>;

    // Gives back those that `line` does not use.
    void keep_weights(Weights& b, const Line& line) {
        Weights kept;
        for (const auto& [h, k] : line.users) kept.insert(b.extract(k));
        for (const auto& [k, taps] : b)
            for (const Reg& r : taps) release(r);
        b.swap(kept);
    }

    void load_weights(Weights& b, const Line& line, const Part& part, int v, bool tail) {
        const int64_t column = s.b_period ? v * vec.lanes % s.b_period : v * vec.lanes;
        for (const auto& [h, k] : line.users)
            for (int t = static_cast<int>(b[k].size()); t < part.taps * s.phases; ++t) {
                const int64_t tap = ((part.first_tap + t) * rows_per_tap(s) + part.member) * s.b_tap_stride;
                load_b(b[k].emplace_back(reg()), part.b + k * s.lines.b_step + tap + column * size_of(s.b_type), tail);
            }
    }

    void load_b(const Reg& b, const RegExp& from, bool tail) {
        if (s.word_groups) return vec.load_bits(b, from, tail);
        s.b_period == 1 ? vec.broadcast(b, from, s.b_type, integer) : vec.load(b, from, s.b_type, integer, tail);
        if (integer) vandps(b, b, vec.int32(0xffff));  // a lane is a pair of int16: only the low product may count
    }

    // For each column, which word of A holds these members of its group.
    Reg member_words(int member) {
        std::vector<uint32_t> words(vec.lanes);
        for (int i = 0; i < vec.lanes; ++i) words[i] = i / s.group * rows_per_tap(s) + member;
        const Reg order = reg();
        vec.move(order, constant(words));
        return order;
    }

    void load_words(const Reg& to, const RegExp& from, const Reg& order, int member, bool tail) {
        if (s.group == vec.lanes) return vec.broadcast_bits(to, from + 4 * member);
        if (isa < AVX512 && !tail) return vbroadcastf128(to, ptr[from]), vpermilps(to, to, order);
        const Xbyak::Xmm part = Vec::part(to, vec.lanes * size_of(s.a_type)), masked = tail ? part | k1 | T_z : part;
        if (isa < AVX512) vec.load_bytes(to, from, s.n % vec.lanes * size_of(s.a_type));
        if (isa >= AVX512) s.a_type == U8 ? vmovdqu8(masked, ptr[from]) : vmovdqu16(masked, ptr[from]);
        vpermd(to, order, to);
    }

    void spread_member(const Reg& a, int member) {
        std::vector<int> sources(vec.lanes);
        for (int i = 0; i < vec.lanes; ++i) sources[i] = i / s.group * s.group + member;
        vec.permute(a, a, sources);
    }

    const BrdgmmSpec& s;
    Vec vec;
    const bool integer;  // the products
    const int taps_at_once;
    const std::vector<Line> lines;
    const Gpr a_rows = gpr(), column = gpr(), b_column = gpr();
    const Address row = variable();
};

}  // namespace

template <>
Kernel generate(Isa isa, const BrdgmmSpec& spec) {
    return run_generator<BrdgmmGenerator>(isa, spec);
}

}  // namespace dnnlx
