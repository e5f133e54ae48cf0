#include "dnnlx/resample.hpp"

#include <algorithm>

#include "epilogue.hpp"

namespace dnnlx {
namespace {

constexpr int MOST_SUMS = 8;      // vectors: enough to hide the latency of a sum
constexpr int MOST_UNROLLED = 4;  // taps

class ResampleGenerator : public Generator {
  public:
    ResampleGenerator(Isa isa, const ResampleSpec& spec)
        : Generator(isa),
          s(spec),
          vec(*this, s.epilogue.sum_type == F64),
          integer(s.epilogue.sum_type == S32),
          size(size_of(s.src_type)) {
        mov(row, 0);
        for_row_tiles(0, arg(offsetof(ResampleArgs, rows)), rows_at_once(), [&](int rows) {
            s.window ? pick_rows(rows) : blend_rows(rows);
            s.row_taps ? advance(row_taps, entry_bytes(s.row_taps)) : advance(src, rows * s.src_row_stride);
            add(row, rows);
        });
    }

  private:
    static int64_t entry_bytes(int64_t taps) { return (1 + taps) * sizeof(Tap); }

    // Rows that have no table of their own share the reading of the pixels' table.
    int rows_at_once() const {
        if (s.window) return isa >= AVX512 ? 6 : 4;
        return s.row_taps || !s.n || s.n > 2 * vec.lanes ? 1 : 4;
    }

    void blend_rows(int rows) {
        const Gpr pixels = fetch(arg(offsetof(ResampleArgs, pixels))), position = gpr();
        s.pixel_taps ? mov(pixel, arg(offsetof(ResampleArgs, pixel_table))) : xor_(pixel, pixel);
        xor_(position, position);
        repeat(pixels, [&] {
            for_tiles(rows, [&](const Tile& sums) {
                blend(sums);
                Epilogue epilogue(*this, vec, s.epilogue, offsetof(ResampleArgs, output), row, column);
                add(epilogue.offset, position);
                epilogue.store(sums);
            });
            advance(pixel, s.pixel_taps ? entry_bytes(s.pixel_taps) : s.src_pixel_stride);
            advance(position, s.dst_pixel_stride);
        });
    }

    // Emits `body` for tiles of zeros that cover the columns, with `column` at the start of each.
    void for_tiles(int rows, const std::function<void(const Tile&)>& body) {
        const auto tile = [&](int columns) {
            const Scope scope(*this);
            body(vec.take_tile(rows, columns));
            add(column, columns);
        };
        const int widest = MOST_SUMS * vec.lanes;
        xor_(column, column);
        if (s.n) {
            repeat(s.n / widest, [&] { tile(widest); });
            if (s.n % widest) tile(static_cast<int>(s.n % widest));
            return;
        }
        for (int columns = widest; columns >= vec.lanes; columns /= 2) {
            Label narrower;
            const Label again = L();
            lea(spare, ptr[column + columns]);
            cmp(spare, arg(offsetof(ResampleArgs, n)));
            jg(narrower);
            tile(columns);
            if (columns == widest) jmp(again);
            L(narrower);
        }
        Label done;
        {
            const Scope scope(*this);
            const Gpr left = fetch(arg(offsetof(ResampleArgs, n)));
            sub(left, column);
            jz(done);
            vec.set_tail(left);
        }
        const Scope scope(*this);
        body(zeros(rows, true));
        L(done);
    }

    Tile zeros(int rows, bool tail) {
        Tile tile = vec.take_tile(rows, vec.lanes);
        tile.tail = tail;
        return tile;
    }

    // Emits `body(tap)` for the taps of the table entry at `entry`; absent ones are jumped over.
    void for_taps(const Gpr& entry, int64_t most, const std::function<void(const RegExp&)>& body) {
        const Scope scope(*this);
        if (!s.weighted) return body(entry + sizeof(Tap));
        const Gpr count = fetch(qword[entry]);
        if (most > MOST_UNROLLED) {
            const Gpr tap = fetch(entry);
            return repeat(count, [&] {
                add(tap, sizeof(Tap));
                body(tap);
            });
        }
        Label done;
        for (int t = 0; t < most; ++t) {
            const Scope inner(*this);
            cmp(count, t);
            jle(done);
            body(entry + (1 + t) * sizeof(Tap));
        }
        L(done);
    }

    // sums += a[r] * b[t] * src[r][t], over the taps r of the row and t of the pixel.
    void blend(const Tile& sums) {
        const Scope scope(*this);
        const Gpr line = gpr();
        const Reg a = reg(), b = reg();
        const auto over_pixels = [&] {
            if (!s.pixel_taps) return accumulate(sums, line + pixel, a);
            for_taps(pixel, s.pixel_taps, [&](const RegExp& tap) {
                mov(spare, ptr[tap]);
                if (s.weighted) vec.broadcast_bits(b, tap + offsetof(Tap, f32));
                if (s.weighted && s.row_taps) vec.mul(b, b, a);
                accumulate(sums, line + spare, b);
            });
        };
        if (!s.row_taps) {
            lea(line, ptr[src + column * size]);
            return over_pixels();
        }
        for_taps(row_taps, s.row_taps, [&](const RegExp& tap) {
            lea(line, ptr[src + column * size]);
            add(line, ptr[tap]);
            if (s.weighted) vec.broadcast_bits(a, tap + offsetof(Tap, f32));
            over_pixels();
        });
    }

    void accumulate(const Tile& sums, const RegExp& from, const Reg& weight) {
        const Scope scope(*this);
        const Reg value = reg();
        for (int m = 0; m < sums.rows; ++m) {
            for (int v = 0; v < sums.vectors; ++v) {
                const RegExp at = from + m * s.src_row_stride + v * vec.lanes * size;
                if (!s.weighted) {
                    vec.load(sums(m, v), at, s.src_type, integer, sums.is_tail(v));
                } else if (s.src_type == s.epilogue.sum_type && !sums.is_tail(v)) {
                    vec.dot(product(), sums(m, v), weight, ptr[at]);
                } else {
                    vec.load(value, at, s.src_type, false, sums.is_tail(v));
                    vec.dot(product(), sums(m, v), weight, value);
                }
            }
        }
    }

    void pick_rows(int rows) {
        if (s.lanes != vec.lanes) throw Unsupported();
        mov(pixel, arg(offsetof(ResampleArgs, pixel_table)));
        vec.for_columns(column, arg(offsetof(ResampleArgs, n)), true, [&](bool tail) {
            const Tile sums = zeros(rows, tail);
            const Label next = L();
            pick_from_window(sums);
            jz(next);
            Epilogue(*this, vec, s.epilogue, offsetof(ResampleArgs, output), row, column).store(sums);
        });
    }

    // sums += weights * window[picks], for each round. Sets the zero flag unless the window is the last.
    void pick_from_window(const Tile& sums) {
        const Scope scope(*this);
        const Gpr rounds = gpr(), last = gpr();
        std::vector<std::vector<Reg>> windows;
        mov(spare, ptr[pixel + offsetof(Window, offset)]);
        for (int m = 0; m < sums.rows; ++m) {
            windows.push_back(vec.take(s.window / vec.lanes));
            for (int v = 0; v < s.window / vec.lanes; ++v)
                vec.load(windows[m][v], src + spare + m * s.src_row_stride + v * vec.lanes * size, s.src_type, integer);
        }
        mov(rounds.cvt32(), ptr[pixel + offsetof(Window, rounds)]);
        mov(last.cvt32(), ptr[pixel + offsetof(Window, last)]);
        add(pixel, sizeof(Window));
        repeat(rounds, [&] {
            const Vec::Picks picks = vec.take_picks(pixel + vector_bytes);
            const Reg weights = reg(), value = reg();
            if (s.weighted) vec.load_bits(weights, pixel);
            for (int m = 0; m < sums.rows; ++m) {
                vec.pick(value, windows[m], picks);
                s.weighted ? vec.dot(product(), sums(m, 0), weights, value) : vorps(sums(m, 0), sums(m, 0), value);
            }
            add(pixel, vector_bytes + vector_bytes / 4);
        });
        test(last, last);
    }

    Dot product() const { return vec.wide ? DOT_F64 : DOT_F32; }

    const ResampleSpec& s;
    Vec vec;
    const bool integer;
    const int size;
    const Gpr src = fetch(arg(offsetof(ResampleArgs, src))), row_taps = fetch(arg(offsetof(ResampleArgs, row_table)));
    const Gpr pixel = gpr();  // its place in the table, or else its offset in the source
    const Gpr column = gpr();
    const Address row = variable();
};

}  // namespace

template <>
Kernel generate(Isa isa, const ResampleSpec& spec) {
    return run_generator<ResampleGenerator>(isa, spec);
}

}  // namespace dnnlx
