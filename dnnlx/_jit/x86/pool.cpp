#include "dnnlx/pool.hpp"

#include <algorithm>
#include <limits>

#include "epilogue.hpp"

namespace dnnlx {
namespace {

// Loops over the cells of a window, and reduces them.
class WindowGenerator : public Generator {
  protected:
    WindowGenerator(Isa isa, Type lane_type, bool average)
        : Generator(isa), vec(*this, lane_type == F64), integer(lane_type == S32), average(average) {}

    // A pointer that moves through a window.
    struct Walker {
        Gpr at;
        const std::vector<int64_t>& strides;
    };

    // Emits `body` to run for each cell of the first `axes` axes, and leaves the walkers where they were.
    void for_cells(int axes, const std::vector<Walker>& walkers, const std::function<void()>& body, int axis = 0) {
        const Scope scope(*this);
        if (axis == axes) return body();
        const Address taps = arg(offsetof(PoolArgs, taps) + 8 * axis);
        if (std::all_of(walkers.begin(), walkers.end(), [&](auto& w) { return !w.strides[axis]; }))
            return for_cells(axes, walkers, body, axis + 1);
        const Gpr left = fetch(taps);
        const Label top = L();
        for_cells(axes, walkers, body, axis + 1);
        for (const Walker& w : walkers) advance(w.at, w.strides[axis]);
        dec(left);
        jnz(top);
        for (const Walker& w : walkers) {
            mov(spare, w.strides[axis]);
            imul(spare, taps);
            sub(w.at, spare);
        }
    }

    // Fetches ahead of vector v of a run that starts at `first`, once for each cache line.
    void fetch_ahead(const RegExp& first, int64_t v, Type type, int64_t ahead) {
        const int64_t offset = v * vec.lanes * size_of(type);
        if (ahead && offset % 64 == 0) prefetcht0(ptr[first + offset + ahead]);
    }

    void start(const Reg& r) {
        const double lowest = integer ? INT32_MIN : -std::numeric_limits<double>::infinity();
        vec.set(r, average ? 0 : lowest, integer);
    }

    void combine(const Reg& acc, const Reg& x) {
        average ? vec.add(acc, acc, x) : integer ? vec.max(acc, acc, x, true) : vec.max_keeping_nan(acc, x);
    }

    Vec vec;
    const bool integer, average;
};

// Cuts a row of windows into tiles, with channels in the lanes.
class ChannelsGenerator : public WindowGenerator {
  protected:
    ChannelsGenerator(Isa isa, const Windows& windows, Type lane_type)
        : WindowGenerator(isa, lane_type, windows.average), w(windows) {}

    void for_tiles(const std::function<void(const Tile&)>& body) {
        const int width = w.tile_vectors * vec.lanes;
        const auto tile = [&](int rows, int columns) {
            const Scope scope(*this);
            body(vec.take_tile(rows, columns));
            add(column, columns);
        };
        xor_(row, row);
        for_row_tiles(0, arg(offsetof(PoolArgs, m)), w.tile_rows, [&](int rows) {
            xor_(column, column);
            repeat(w.n / width, [&] { tile(rows, width); });
            if (w.n % width) tile(rows, static_cast<int>(w.n % width));
            add(row, rows);
        });
    }

    // The tile's first element in the array whose pointer is the argument at `offset`.
    Gpr corner(size_t offset, int64_t step, Type type) {
        const Gpr at = gpr();
        mov(at, step);
        imul(at, row);
        add(at, arg(offset));
        lea(at, ptr[at + column * size_of(type)]);
        return at;
    }

    RegExp element(const Gpr& at, int64_t step, Type type, int m, int v) const {
        return at + m * step + v * vec.lanes * size_of(type);
    }

    void each(const Tile& tile, const std::function<void(int m, int v)>& body) {
        for (int m = 0; m < tile.rows; ++m) {
            for (int v = 0; v < tile.vectors; ++v) {
                const Scope scope(*this);
                body(m, v);
            }
        }
    }

    Reg load_cell(const Gpr& src, const Tile& tile, int m, int v, bool first_visit = true) {
        const Reg x = reg();
        if (first_visit) fetch_ahead(src + m * w.step, v, w.type, w.ahead);
        vec.load(x, element(src, w.step, w.type, m, v), w.type, integer, tile.is_tail(v));
        return x;
    }

    const Windows& w;
    const Gpr row = gpr(), column = gpr();
};

class PoolGenerator : public ChannelsGenerator {
  public:
    PoolGenerator(Isa isa, const PoolSpec& spec)
        : ChannelsGenerator(isa, spec.windows, spec.epilogue.sum_type), s(spec) {
        for_tiles([&](const Tile& acc) {
            if (w.ahead) {
                const Scope scope(*this);
                Epilogue(*this, vec, s.epilogue, offsetof(PoolArgs, output), row, column)
                    .prefetch(acc.rows, acc.vectors * vec.lanes);
            }
            s.packed != w.type ? packed_maxima(acc) : s.sum_block ? long_sums(acc) : reduce(acc, [] {});
            if (s.fills) add_padding(acc);
            if (average) divide(acc);
            Epilogue(*this, vec, s.epilogue, offsetof(PoolArgs, output), row, column).store(acc);
        });
    }

  private:
    void reduce(const Tile& acc, const std::function<void()>& after_cell) {
        const Scope scope(*this);
        const Gpr src = corner(offsetof(PoolArgs, src), w.step, w.type);
        for (const Reg& r : acc.regs) start(r);
        for_cells(3, {{src, w.strides}}, [&] {
            each(acc, [&](int m, int v) { combine(acc(m, v), load_cell(src, acc, m, v)); });
            after_cell();
        });
    }

    void packed_maxima(const Tile& acc) {
        const Scope scope(*this);
        const Gpr src = corner(offsetof(PoolArgs, src), w.step, w.type);
        const int64_t lowest = s.packed == S8 ? 0x80808080 : s.packed == S16 ? 0x80008000 : 0;
        for (const Reg& r : acc.regs) vec.move(r, vec.int32(lowest));
        for_cells(3, {{src, w.strides}}, [&] {
            each(acc, [&](int m, int v) { vec.max_packed(acc(m, v), load_cell(src, acc, m, v), s.packed); });
        });
    }

    void long_sums(const Tile& acc) {
        const Scope scope(*this);
        const RegExp totals = local(vector_bytes * acc.regs.size());
        const auto total = [&](int m, int v) { return totals + (m * acc.vectors + v) * vector_bytes; };
        const Gpr left = gpr();
        each(acc, [&](int m, int v) { vec.store_bits(total(m, v), acc(m, v)); });
        mov(left, s.sum_block);
        reduce(acc, [&] {
            Label unfinished;
            dec(left);
            jnz(unfinished);
            each(acc, [&](int m, int v) {
                vec.add(acc(m, v), acc(m, v), ptr[total(m, v)]);
                vec.store_bits(total(m, v), acc(m, v));
                vec.zero(acc(m, v));
            });
            mov(left, s.sum_block);
            L(unfinished);
        });
        each(acc, [&](int m, int v) { vec.add(acc(m, v), acc(m, v), ptr[total(m, v)]); });
    }

    void add_padding(const Tile& acc) {
        const Scope scope(*this);
        const Type type = s.epilogue.sum_type;
        const Gpr fills = corner(offsetof(PoolArgs, fill), 0, type);
        mov(spare, arg(offsetof(PoolArgs, output) + offsetof(Output, column)));
        lea(fills, ptr[fills + spare * size_of(type)]);
        const Reg padded = reg(), fill = reg();
        vec.broadcast_double(padded, args + offsetof(PoolArgs, padded));
        each(acc, [&](int m, int v) {
            vec.load_bits(fill, element(fills, 0, type, m, v), acc.is_tail(v));
            vec.fma(acc(m, v), fill, padded, acc(m, v));
        });
    }

    void divide(const Tile& acc) {
        const Scope scope(*this);
        const Reg divisor = reg();
        vec.broadcast_double(divisor, args + offsetof(PoolArgs, divisor));
        for (const Reg& r : acc.regs) vec.div(r, r, divisor);
    }

    const PoolSpec& s;
};

class PoolBackwardGenerator : public ChannelsGenerator {
  public:
    PoolBackwardGenerator(Isa isa, const PoolBackwardSpec& spec)
        : ChannelsGenerator(isa, spec.windows, spec.sum_type), s(spec) {
        for_tiles([&](const Tile& dy) {
            const Gpr sums = corner(offsetof(PoolArgs, sums), s.sum_step, s.dx_type);
            const Gpr from = corner(offsetof(PoolArgs, dy), s.dy_step, s.dy_type);
            each(dy, [&](int m, int v) {
                fetch_ahead(from + m * s.dy_step, v, s.dy_type, w.ahead);
                vec.load(dy(m, v), element(from, s.dy_step, s.dy_type, m, v), s.dy_type, false, dy.is_tail(v));
            });
            average ? share(dy, sums) : give_to_maxima(dy, sums);
        });
    }

  private:
    void add_to_cell(const Gpr& sums, const Tile& dy, int m, int v, const Reg& amount, const Reg& sum) {
        const RegExp cell = element(sums, s.sum_step, s.dx_type, m, v);
        if (!s.adds) {
            fetch_ahead(sums + m * s.sum_step, v, s.dx_type, w.ahead);
            vec.move(sum, amount);
            return vec.store(cell, sum, s.dx_type, false, !s.whole_vectors && dy.is_tail(v));
        }
        if (s.whole_vectors || !dy.is_tail(v)) {
            vec.add(sum, amount, ptr[cell]);
            return vec.store_bits(cell, sum);
        }
        const Reg earlier = reg();
        vec.load_bits(earlier, cell, true);
        vec.add(sum, amount, earlier);
        vec.store_bits(cell, sum, true);
    }

    void share(const Tile& dy, const Gpr& sums) {
        const Reg divisor = reg();
        vec.broadcast_double(divisor, args + offsetof(PoolArgs, divisor));
        for (const Reg& r : dy.regs) vec.div(r, r, divisor);
        for_cells(3, {{sums, s.sum_strides}},
                  [&] { each(dy, [&](int m, int v) { add_to_cell(sums, dy, m, v, dy(m, v), reg()); }); });
    }

    // The first cell that holds the maximum takes the gradient, and leaves zero for the others.
    void give_to_maxima(const Tile& dy, const Gpr& sums) {
        const Gpr src = corner(offsetof(PoolArgs, src), w.step, w.type);
        const Tile best{dy.rows, dy.vectors, dy.tail, vec.take(static_cast<int>(dy.regs.size()))};
        for (const Reg& r : best.regs) start(r);
        for_cells(3, {{src, w.strides}},
                  [&] { each(dy, [&](int m, int v) { combine(best(m, v), load_cell(src, dy, m, v)); }); });
        for_cells(3, {{src, w.strides}, {sums, s.sum_strides}}, [&] {
            each(dy, [&](int m, int v) {
                const Reg x = load_cell(src, dy, m, v, false);
                vec.take_where_equal_or_nan(x, best(m, v), dy(m, v));
                add_to_cell(sums, dy, m, v, x, x);
            });
        });
    }

    const PoolBackwardSpec& s;
};

// Reduces whole vectors of the source through depth and height, then picks each window's cells out of them.
class PoolRowsGenerator : public WindowGenerator {
  public:
    PoolRowsGenerator(Isa isa, const PoolRowsSpec& spec)
        : WindowGenerator(isa, spec.epilogue.sum_type, spec.average), s(spec) {
        if (s.pixels * s.channels > vec.lanes) throw Unsupported();
        const Gpr rows = fetch(arg(offsetof(PoolArgs, m)));
        mov(src_row, arg(offsetof(PoolArgs, src)));
        mov(row, 0);
        repeat(rows, [&] {
            xor_(column, column);
            for (int64_t first = 0; first < s.outputs;) {
                const int64_t alike = std::max<int64_t>(blocks_inside(first), 1);
                const int pixels = static_cast<int>(std::min<int64_t>(s.pixels, s.outputs - first));
                mov(src, src_row);
                advance(src, first_cell(first) * s.channels * size_of(s.type));
                repeat(alike, [&] { block(first, pixels); });
                first += alike * pixels;
            }
            advance(src_row, s.strides[2]);
            inc(row);
        });
    }

  private:
    int64_t window_start(int64_t output) const { return s.start + output * s.stride; }
    int64_t first_cell(int64_t output) const { return std::max<int64_t>(window_start(output), 0); }
    int vectors_for(int64_t cells) const { return static_cast<int>((cells * s.channels + vec.lanes - 1) / vec.lanes); }

    // How many whole blocks from this output on meet no padding, and may read whole vectors.
    int64_t blocks_inside(int64_t first) const {
        const int64_t read = vectors_for((s.pixels - 1) * s.stride + s.window) * vec.lanes;
        const int64_t room = (s.width - window_start(first)) * s.channels - read;
        if (window_start(first) < 0 || room < 0) return 0;
        return std::min(room / (s.pixels * s.stride * s.channels) + 1, (s.outputs - first) / s.pixels);
    }

    void block(int64_t first, int pixels) {
        const Scope scope(*this);
        const Reg result = reg();
        const int count = pixels * s.channels;
        reduce_block(result, first, pixels);
        if (average) divide(result, first, pixels);
        if (count < vec.lanes) vec.set_tail(count);
        Epilogue(*this, vec, s.epilogue, offsetof(PoolArgs, output), row, column)
            .store(result, 0, 0, count < vec.lanes);
        advance(src, pixels * s.stride * s.channels * size_of(s.type));
        add(column, count);
    }

    void reduce_block(const Reg& result, int64_t first, int pixels) {
        const Scope scope(*this);
        const int64_t low = first_cell(first), high = std::min(window_start(first + pixels - 1) + s.window, s.width);
        const auto columns = vec.take(vectors_for(high - low));
        const Reg x = reg();
        const int64_t in_last = (s.width - low) * s.channels - (columns.size() - 1) * vec.lanes;
        if (in_last < vec.lanes) vec.set_tail(static_cast<int>(in_last));
        for (const Reg& r : columns) start(r);
        for_cells(2, {{src, s.strides}}, [&] {
            for (size_t v = 0; v < columns.size(); ++v) {
                const bool tail = v + 1 == columns.size() && in_last < vec.lanes;
                fetch_ahead(src, v, s.type, s.ahead);
                vec.load(x, src + v * vec.lanes * size_of(s.type), s.type, integer, tail);
                combine(columns[v], x);
            }
        });
        for (int64_t tap = 0; tap < s.window; ++tap) {
            std::vector<int64_t> sources(pixels * s.channels);
            for (int i = 0; i < pixels * s.channels; ++i) {
                const int64_t cell = window_start(first + i / s.channels) + tap;
                const int64_t nearest = std::clamp(cell, low, high - 1);  // a maximum may see a cell twice
                sources[i] = average && cell != nearest ? -1 : (nearest - low) * s.channels + i % s.channels;
            }
            pick(tap ? x : result, columns, sources);
            if (tap) combine(result, x);
        }
    }

    // to[i] = element sources[i] of `from`, or 0 where that is negative.
    void pick(const Reg& to, const std::vector<Reg>& from, const std::vector<int64_t>& sources) {
        bool filled = std::count(sources.begin(), sources.end(), -1) > 0;
        if (filled) vec.zero(to);
        for (int v = 0; v < static_cast<int>(from.size()); ++v) {
            std::vector<int> indices(vec.lanes, filled ? -1 : 0);
            bool used = false;
            for (size_t i = 0; i < sources.size(); ++i) {
                if (sources[i] < 0 || sources[i] / vec.lanes != v) continue;
                indices[i] = static_cast<int>(sources[i] % vec.lanes);
                used = true;
            }
            if (used) vec.permute(to, from[v], indices);
            filled |= used;
        }
    }

    void divide(const Reg& result, int64_t first, int pixels) {
        const Scope scope(*this);
        std::vector<uint32_t> widths(vec.lanes, 1);
        for (int i = 0; i < pixels * s.channels; ++i) {
            const int64_t output = first + i / s.channels, end = window_start(output) + s.window;
            widths[i] = static_cast<uint32_t>(s.count_padding ? std::min(end, s.padded_width) - window_start(output)
                                                              : std::min(end, s.width) - first_cell(output));
        }
        const Reg divisor = reg(), width = reg();
        vec.broadcast_double(divisor, args + offsetof(PoolArgs, divisor));
        vcvtdq2ps(width, constant(widths));
        vec.mul(divisor, divisor, width);
        vec.div(result, result, divisor);
    }

    const PoolRowsSpec& s;
    const Gpr src_row = gpr(), src = gpr(), column = gpr();
    const Address row = variable();
};

// Reduces each plane to one vector. A transposition then brings a vector's worth of planes side by side.
class PoolPlanesGenerator : public WindowGenerator {
  public:
    PoolPlanesGenerator(Isa isa, const PoolPlanesSpec& spec)
        : WindowGenerator(isa, spec.epilogue.sum_type, spec.average), s(spec) {
        if (s.cells < vec.lanes) throw Unsupported();
        xor_(row, row);
        xor_(column, column);
        repeat(s.n / vec.lanes, [&] { planes(vec.lanes); });
        if (s.n % vec.lanes) planes(static_cast<int>(s.n % vec.lanes));
    }

  private:
    void planes(int count) {
        const Scope scope(*this);
        const RegExp reduced = local(vec.lanes * vector_bytes);
        const Gpr next = gpr();
        if (average && s.cells % vec.lanes) vec.set_tail(static_cast<int>(s.cells % vec.lanes));
        lea(next, ptr[reduced]);
        repeat(count, [&] {
            plane(next);
            add(next, vector_bytes);
        });
        auto lines = vec.take(vec.lanes);
        Reg extra = reg();
        for (int i = 0; i < vec.lanes; ++i) vec.load_bits(lines[i], reduced + std::min(i, count - 1) * vector_bytes);
        vec.transpose(lines, extra);
        for (int half = vec.lanes / 2; half; half /= 2)
            for (int i = 0; i < half; ++i) combine(lines[i], lines[i + half]);
        for (int i = 1; i < vec.lanes; ++i) release(lines[i]);
        if (average) {
            vec.broadcast_double(extra, args + offsetof(PoolArgs, divisor));
            vec.div(lines[0], lines[0], extra);
        }
        if (count < vec.lanes) vec.set_tail(count);
        Epilogue(*this, vec, s.epilogue, offsetof(PoolArgs, output), row, column)
            .store(lines[0], 0, 0, count < vec.lanes);
        add(column, count);
    }

    void plane(const Gpr& result) {
        const Scope scope(*this);
        const Reg total = reg(), x = reg();
        const int64_t vectors = s.cells / vec.lanes, rest = s.cells % vec.lanes * size_of(s.type);
        start(total);
        repeat(vectors / s.sum_block, [&] { add_block(total, s.sum_block); });
        if (vectors % s.sum_block) add_block(total, vectors % s.sum_block);
        if (rest) {  // a maximum may see a cell twice
            fetch_ahead(src, 0, s.type, s.ahead);
            vec.load(x, average ? src + 0 : src + rest - vec.lanes * size_of(s.type), s.type, integer, average);
            combine(total, x);
            advance(src, rest);
        }
        vec.store_bits(result, total);
    }

    void add_block(const Reg& total, int64_t vectors) {
        const Scope scope(*this);
        const auto partial = vec.take(static_cast<int>(std::min<int64_t>(vectors, 4)));
        const int chains = static_cast<int>(partial.size());
        const Reg x = reg();
        const auto take_in = [&](int count, bool first) {
            for (int v = 0; v < count; ++v) {
                fetch_ahead(src, v, s.type, s.ahead);
                vec.load(first ? partial[v] : x, src + v * vec.lanes * size_of(s.type), s.type, integer);
                if (!first) combine(partial[v], x);
            }
            advance(src, count * vec.lanes * size_of(s.type));
        };
        take_in(chains, true);
        repeat(vectors / chains - 1, [&] { take_in(chains, false); });
        take_in(static_cast<int>(vectors % chains), false);
        for (const Reg& r : partial) combine(total, r);
    }

    const PoolPlanesSpec& s;
    const Gpr src = fetch(arg(offsetof(PoolArgs, src))), row = gpr(), column = gpr();
};

}  // namespace

template <>
Kernel generate(Isa isa, const PoolPlanesSpec& spec) {
    return run_generator<PoolPlanesGenerator>(isa, spec);
}

template <>
Kernel generate(Isa isa, const PoolSpec& spec) {
    return run_generator<PoolGenerator>(isa, spec);
}

template <>
Kernel generate(Isa isa, const PoolRowsSpec& spec) {
    return run_generator<PoolRowsGenerator>(isa, spec);
}

template <>
Kernel generate(Isa isa, const PoolBackwardSpec& spec) {
    return run_generator<PoolBackwardGenerator>(isa, spec);
}

}  // namespace dnnlx
