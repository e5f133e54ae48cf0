#include "dnnlx/resample.hpp"

#include <utility>

#include "fixed_vec.hpp"
#include "lookahead.hpp"
#include "resample_results.hpp"
#include "windows.hpp"

namespace dnnlx {
namespace {

constexpr int LINE = 64;          // bytes
constexpr int MOST_SUMS = 8;      // vectors: enough to hide the latency of a sum
constexpr int MOST_UNROLLED = 4;  // taps

template <class Vectors>
class ResampleGenerator : public Generator {
    static constexpr bool FIXED = std::is_same_v<Vectors, FixedVec>;

  public:
    ResampleGenerator(Isa isa, const ResampleSpec& spec)
        : Generator(isa),
          s(spec),
          vec(*this, s.epilogue.sum_type == F64),
          integer(s.epilogue.sum_type == S32),
          size(size_of(s.src_type)) {
        Label empty, done;
        cmp(arg(offsetof(ResampleArgs, rows)), 0);
        je(empty);
        mov(row, 0);
        s.row_taps ? walk_row_table() : walk_rows();
        jmp(done);
        L(empty);
        if (std::exchange(streamed, false)) sfence();
        L(done);
    }

  private:
    struct Carried {
        Tile sums;
        Address offset;  // of the tap whose sums these are
    };

    static int64_t entry_bytes(int64_t taps) { return (1 + taps) * sizeof(Tap); }

    int widest(int rows) const { return rows == 2 && isa < AVX512 ? MOST_SUMS / 2 : MOST_SUMS; }

    void walk_rows() {
        for_row_tiles(0, arg(offsetof(ResampleArgs, rows)), s.rows, [&](int rows) {
            s.window ? pick_rows(rows) : blend_rows(rows);
            advance(src, rows * s.src_row_stride);
            add(row, rows);
        });
    }

    // Two rows that copy the same one go together, so that it is fetched into L1 once.
    void walk_row_table() {
        const int64_t entry = entry_bytes(s.row_taps);
        const auto take = [&](int rows) {
            const Scope scope(*this);
            s.carried ? carry_row() : blend_rows(rows);
            advance(row_taps, rows * entry);
            add(row, rows);
        };
        Label single, done;
        const Label next = L();
        mov(spare, arg(offsetof(ResampleArgs, rows)));
        sub(spare, row);
        jle(done);
        if (s.rows == 2) {
            dec(spare);
            jz(single);
            mov(spare, ptr[row_taps + sizeof(Tap)]);
            cmp(spare, ptr[row_taps + entry + sizeof(Tap)]);
            jne(single);
            take(2);
            jmp(next);
        }
        L(single);
        take(1);
        jmp(next);
        L(done);
    }

    void look_ahead() { dnnlx::look_ahead(*this, offsetof(ResampleArgs, ahead), s.pace); }

    void blend_rows(int rows) {
        const Gpr pixels = fetch(arg(offsetof(ResampleArgs, pixels)));
        s.pixel_taps ? mov(pixel, arg(offsetof(ResampleArgs, pixel_table))) : xor_(pixel, pixel);
        xor_(position, position);
        repeat(pixels, [&] {
            xor_(column, column);
            s.n ? across_pixel(widest(rows), [&](int columns) { blend(zeros(rows, columns)); }) : blend_run(rows);
            advance(pixel, s.pixel_taps ? entry_bytes(s.pixel_taps) : s.src_pixel_stride);
            advance(position, s.dst_pixel_stride);
        });
    }

    // Emits `body(columns)` for tiles across a pixel, none wider than `vectors`.
    void across_pixel(int vectors, const std::function<void(int)>& body) {
        const int widest = vectors * vec.lanes;
        const auto tile = [&](int columns) {
            const Scope scope(*this);
            body(columns);
            add(column, columns);
        };
        repeat(s.n / widest, [&] { tile(widest); });
        if (s.n % widest) tile(static_cast<int>(s.n % widest));
    }

    // A run whose length the call tells. If it is streamed, the lines that it shares at each end go through the cache.
    void blend_run(int rows) {
        const Address n = arg(offsetof(ResampleArgs, n));
        const int dst_size = size_of(s.epilogue.dst_type);
        const auto tile = [&](int vectors, bool tail) {
            blend(zeros(rows, vectors, tail), !tail && vectors * vec.lanes * dst_size % LINE == 0);
        };
        if (s.epilogue.stream) {
            const Scope scope(*this);
            const Address head = variable();
            fetch_next_end(n, dst_size);
            results.load_address();
            neg(spare);
            and_(spare, LINE - 1);
            shr(spare, __builtin_ctz(dst_size));
            cmp(spare, n);
            cmovg(spare, n);
            mov(head, spare);
            for_columns(head, vec.lanes, tile);
        }
        // Without masks, a last whole vector that repeats some results is cheaper than a part of one. But an
        // operand of the result's size may be the result itself.
        const auto& operands = s.epilogue.operands;
        const bool reads_result =
            std::any_of(operands.begin(), operands.end(), [](auto o) { return o.spread == FULL; });
        for_columns(n, widest(rows) * vec.lanes, tile, isa < AVX512 && !reads_result && !s.epilogue.stream);
    }

    // Of the run after this one. A store that waits for its line holds up all later ones.
    void fetch_next_end(const Address& n, int dst_size) {
        const Scope scope(*this);
        const Gpr end = fetch(n);
        Label aligned;
        advance(end, s.pixel_taps || !s.row_taps ? s.dst_pixel_stride : s.epilogue.row_stride);
        results.load_address();
        lea(end, ptr[spare + end * dst_size]);
        test(end, LINE - 1), jz(aligned);
        prefetcht0(ptr[end]);
        L(aligned);
    }

    // Emits `body(vectors, tail)` for tiles from `column` up to `end`, none wider than `widest` columns.
    void for_columns(const Address& end, int widest, const std::function<void(int, bool)>& body, bool repeats = false) {
        Label last_vector;
        for (int columns = widest; columns >= vec.lanes; columns /= 2) {
            Label narrower;
            const Label again = L();
            lea(spare, ptr[column + columns]);
            cmp(spare, end);
            jg(narrower);
            if (columns == vec.lanes) L(last_vector);
            const Scope scope(*this);
            body(columns / vec.lanes, false);
            add(column, columns);
            if (columns == widest) jmp(again);
            L(narrower);
        }
        Label done;
        {
            const Scope scope(*this);
            const Gpr left = fetch(end);
            sub(left, column);
            jz(done);
            if (repeats) mov(spare, end), sub(spare, vec.lanes), cmovge(column, spare), jge(last_vector);
            vec.set_tail(left);
        }
        const Scope scope(*this);
        body(1, true);
        mov(column, end);
        L(done);
    }

    Tile zeros(int rows, int vectors, bool tail) {
        const Tile tile{rows, vectors, tail, vec.take(rows * vectors)};
        for (const Reg& r : tile.regs) vec.zero(r);
        return tile;
    }

    // Also sets the tail, if the columns end within a vector.
    Tile zeros(int rows, int columns) {
        if (columns % vec.lanes) vec.set_tail(columns % vec.lanes);
        return zeros(rows, (columns + vec.lanes - 1) / vec.lanes, columns % vec.lanes);
    }

    void carry_row() {
        xor_(column, column);
        across_pixel(s.carried, [&](int columns) { carry_along_row(columns); });
    }

    // Neighbouring pixels share taps, so the sums over r of the latest taps stay in registers.
    void carry_along_row(int columns) {
        std::vector<Carried> taps;
        for (int t = 0; t < s.pixel_taps; ++t) {
            taps.push_back({zeros(1, columns), variable()});
            mov(taps[t].offset, -1);
        }
        const Gpr pixels = fetch(arg(offsetof(ResampleArgs, pixels)));
        mov(pixel, arg(offsetof(ResampleArgs, pixel_table)));
        xor_(position, position);
        repeat(pixels, [&] {
            look_ahead();
            const Tile sums = zeros(1, taps[0].sums.vectors, taps[0].sums.tail);
            for_taps(pixel, s.pixel_taps, [&](const RegExp& tap, int t) {
                renew(taps, t, tap);
                const Reg b = reg();
                vec.broadcast_bits(b, tap + offsetof(Tap, f32));
                for (int v = 0; v < sums.vectors; ++v) add_product(sums(0, v), b, taps[t].sums(0, v), t == 0);
            });
            results.store(sums);
            advance(pixel, entry_bytes(s.pixel_taps));
            advance(position, s.dst_pixel_stride);
        });
    }

    // Makes taps[t] the sum over r for `tap`: it may be so already, or a later one may, or else it is computed.
    void renew(const std::vector<Carried>& taps, size_t t, const RegExp& tap) {
        const Scope scope(*this);
        const Tile& sums = taps[t].sums;
        const Gpr offset = fetch(qword[tap]);
        Label done;
        cmp(offset, taps[t].offset);
        je(done);
        mov(taps[t].offset, offset);
        for (size_t later = t + 1; later < taps.size(); ++later) {
            Label another;
            cmp(offset, taps[later].offset);
            jne(another);
            for (int v = 0; v < sums.vectors; ++v) vec.move(sums(0, v), taps[later].sums(0, v));
            jmp(done);
            L(another);
        }
        for (const Reg& r : sums.regs) vec.zero(r);
        add(offset, src);
        lea(offset, ptr[offset + column * size]);
        const Reg a = reg();
        for_taps(row_taps, s.row_taps, [&](const RegExp& row_tap, int r) {
            mov(spare, ptr[row_tap]);
            vec.broadcast_bits(a, row_tap + offsetof(Tap, f32));
            accumulate(sums, offset + spare, a, r == 0);
        });
        L(done);
    }

    // Emits `body(tap, its number or -1 in a loop)` for the taps of the table entry at `entry`, jumping over absent
    // ones.
    void for_taps(const Gpr& entry, int64_t most, const std::function<void(const RegExp&, int)>& body) {
        const Scope scope(*this);
        if (!s.weighted) return body(entry + sizeof(Tap), 0);
        const Gpr count = fetch(qword[entry]);
        if (most > MOST_UNROLLED) {
            const Gpr tap = fetch(entry);
            return repeat(count, [&] {
                add(tap, sizeof(Tap));
                body(tap, -1);
            });
        }
        Label done;
        for (int t = 0; t < most; ++t) {
            const Scope inner(*this);
            cmp(count, t);
            jle(done);
            body(entry + (1 + t) * sizeof(Tap), t);
        }
        L(done);
    }

    void blend(const Tile& sums, bool may_stream = true) {
        if (!s.paced_by_taps) look_ahead();
        sum_taps(sums);
        results.store(sums, may_stream);
    }

    // sums += a[r] * b[t] * src[r][t], over the taps r of the row and t of the pixel.
    void sum_taps(const Tile& sums) {
        const Scope scope(*this);
        const Gpr line = gpr();
        const Reg a = reg(), b = reg();
        const auto over_pixels = [&](bool first) {
            if (!s.pixel_taps) return accumulate(sums, line + pixel, a, first);
            for_taps(pixel, s.pixel_taps, [&](const RegExp& tap, int t) {
                if (s.paced_by_taps && !s.row_taps) look_ahead();
                mov(spare, ptr[tap]);
                if (s.weighted) vec.broadcast_bits(b, tap + offsetof(Tap, f32));
                if (s.weighted && s.row_taps) vec.mul(b, b, a);
                accumulate(sums, line + spare, b, first && t == 0);
            });
        };
        if (!s.row_taps) {
            lea(line, ptr[src + column * size]);
            return over_pixels(true);
        }
        for_taps(row_taps, s.row_taps, [&](const RegExp& tap, int r) {
            if (s.paced_by_taps) look_ahead();
            lea(line, ptr[src + column * size]);
            add(line, ptr[tap]);
            if (s.weighted) vec.broadcast_bits(a, tap + offsetof(Tap, f32));
            over_pixels(r == 0);
        });
    }

    void accumulate(const Tile& sums, const RegExp& from, const Reg& weight, bool first) {
        const Scope scope(*this);
        const Reg value = reg();
        for (int m = 0; m < sums.rows; ++m) {
            for (int v = 0; v < sums.vectors; ++v) {
                const RegExp at = from + (s.row_taps ? 0 : m * s.src_row_stride) + v * vec.lanes * size;
                if (!s.weighted) {
                    vec.load(sums(m, v), at, s.src_type, integer, sums.is_tail(v));
                } else if (s.src_type == s.epilogue.sum_type && !sums.is_tail(v)) {
                    add_product(sums(m, v), weight, ptr[at], first);
                } else {
                    vec.load(value, at, s.src_type, false, sums.is_tail(v));
                    add_product(sums(m, v), weight, value, first);
                }
            }
        }
    }

    void pick_rows(int rows) {
        if (s.lanes != vec.lanes) throw Unsupported();
        mov(pixel, arg(offsetof(ResampleArgs, pixel_table)));
        xor_(position, position);
        xor_(column, column);
        for_columns(arg(offsetof(ResampleArgs, n)), vec.lanes, [&](int vectors, bool tail) {
            const Tile sums{rows, vectors, tail, vec.take(rows)};
            Windows<Vectors>{*this, vec, s, src, pixel, [&] { look_ahead(); }}.sum(sums.regs, s.parts);
            results.store(sums);
        });
    }

    // Fixed point has no fused instruction, so it gains from leaving out the first addition.
    void add_product(const Reg& sum, const Reg& weight, const Vec::Source& value, bool first) {
        FIXED&& first ? vec.mul(sum, weight, value) : vec.dot(vec.wide ? DOT_F64 : DOT_F32, sum, weight, value);
    }

    const ResampleSpec& s;
    Vectors vec;
    const bool integer;
    const int size;
    const Gpr src = fetch(arg(offsetof(ResampleArgs, src))), row_taps = fetch(arg(offsetof(ResampleArgs, row_table)));
    const Gpr pixel = gpr();     // its place in the table, or else its offset in the source
    const Gpr position = gpr();  // of the pixel in the result
    const Gpr column = gpr();
    const Address row = variable();
    const ResampleResults<Vectors> results{*this, vec, s, row, position, column};
};

}  // namespace

template <>
Kernel generate(Isa isa, const ResampleSpec& spec) {
    if (spec.epilogue.sum_type == S16) return run_generator<ResampleGenerator<FixedVec>>(isa, spec);
    return run_generator<ResampleGenerator<Vec>>(isa, spec);
}

}  // namespace dnnlx
