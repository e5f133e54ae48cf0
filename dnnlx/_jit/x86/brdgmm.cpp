#include "dnnlx/brdgmm.hpp"

#include <algorithm>
#include <optional>

#include "byte_taps.hpp"
#include "epilogue.hpp"

namespace dnnlx {
namespace {

// A tile is one vector wide and many rows tall, so that each row of A is loaded once for all the taps that use it.
class BrdgmmGenerator : public Generator {
  public:
    BrdgmmGenerator(Isa isa, const BrdgmmSpec& spec)
        : Generator(isa),
          s(spec),
          vec(*this, s.epilogue.sum_type == F64),
          integer(s.epilogue.sum_type == S32),
          in_bytes(integer && s.b_type == S32),
          taps_at_once(std::min(s.taps, isa >= AVX512 ? 8
                                        : s.taps == 5 ? 5
                                                      : 4)) {
        const bool narrow = size_of(s.a_type) * vec.lanes < vector_bytes;
        if (s.group > vec.lanes || (s.a_columns && narrow && isa < AVX512) || (in_bytes && isa < AVX512_VNNI))
            throw Unsupported();
        const int others = taps_at_once + 1 + integer + s.zero_points + (s.group > 1);
        const int most = in_bytes ? ByteTaps::ROWS : std::min(free_regs() - std::max(others, 4), s.m ? 16 : 8);
        mov(a_rows, arg(offsetof(BrdgmmArgs, a)));
        mov(row, 0);
        if (!s.a_rows) {
            for_row_tiles(s.m, arg(offsetof(BrdgmmArgs, m)), most, [&](int rows) { row_tile(rows, INSIDE); });
            return;
        }
        const int64_t tiles = (s.m + most - 1) / most, height = in_bytes ? most : (s.m + tiles - 1) / tiles;
        for (int64_t first = 0; first < s.m;) {
            const int64_t inside = rows_inside(first) / height;
            const int rows = static_cast<int>(std::min(height, s.m - first));
            inside ? repeat(inside, [&] { row_tile(rows, INSIDE); }) : row_tile(rows, first);
            first += rows * std::max<int64_t>(inside, 1);
        }
    }

  private:
    static constexpr int64_t INSIDE = -1;  // a tile that needs no absent row

    // How many rows from `first` on have all their taps.
    int64_t rows_inside(int64_t first) const {
        const int64_t room = s.a_rows - 1 + s.padding - (s.taps - 1) * s.dilation;
        if (first * s.stride < s.padding || room < first * s.stride) return 0;
        return std::min(s.m, room / s.stride + 1) - first;
    }

    void row_tile(int rows, int64_t first) {
        xor_(column, column);
        xor_(b_column, b_column);
        const int width = vec.lanes * (in_bytes ? ByteTaps::VECTORS : 1);
        repeat(s.n / width, [&] { tile(rows, width, first); });
        if (s.n % width) tile(rows, static_cast<int>(s.n % width), first);
        advance(a_rows, rows * s.stride * s.a_row_stride);
        add(row, rows);
    }

    void tile(int rows, int columns, int64_t first) {
        const Scope scope(*this);
        if (s.dst_ahead) {
            const Scope inner(*this);
            Epilogue(*this, vec, s.epilogue, offsetof(BrdgmmArgs, output), row, column)
                .prefetch(rows, columns, s.dst_ahead);
        }
        const Tile acc = vec.take_tile(rows, columns);
        reduce_batch(acc, columns, first);
        const Ending ending{s.epilogue, s.partial_stride, offsetof(BrdgmmArgs, resume), offsetof(BrdgmmArgs, suspend),
                            offsetof(BrdgmmArgs, output)};
        end_tile(*this, vec, ending, acc, row, column);
        add(column, columns);
        if (s.b_period != 1) add(b_column, columns);
        if (s.b_period <= 1) return;
        xor_(spare, spare);
        cmp(b_column, static_cast<uint32_t>(s.b_period));
        cmove(b_column, spare);
    }

    void reduce_batch(const Tile& acc, int columns, int64_t first) {
        const Scope scope(*this);
        const Gpr a = gpr(), b = gpr(), a_tile = gpr(), b_tile = fetch(arg(offsetof(BrdgmmArgs, b)));
        const Gpr batch = fetch(arg(offsetof(BrdgmmArgs, batch))), pair = fetch(arg(offsetof(BrdgmmArgs, offsets)));
        lea(a_tile, ptr[a_rows + column * size_of(s.a_type)]);
        lea(b_tile, ptr[b_tile + b_column * size_of(s.b_type)]);
        if (s.zero_points && !in_bytes) {
            zero_point = reg();
            mov(a, arg(offsetof(BrdgmmArgs, zero_points)));
            vec.load_bits(zero_point, a + column * 4, acc.tail);
        }
        std::optional<ByteTaps> bytes;
        if (in_bytes) bytes.emplace(*this, vec, s, acc, columns);
        const Gpr shift = s.a_columns ? fetch(arg(offsetof(BrdgmmArgs, shifts))) : Gpr();
        repeat(batch, [&] {
            mov(a, ptr[pair]);
            mov(b, ptr[pair + 8]);
            add(a, a_tile);
            add(b, b_tile);
            add(pair, 16);
            if (s.a_columns) select_columns(shift);
            if (bytes) return bytes->multiply(a, b, [&](int64_t r) { return is_present(first, r); });
            for (int member = 0; member < s.group; ++member)
                for (int tap = 0; tap < s.taps; tap += taps_at_once) multiply(acc, a, b, first, tap, member);
        });
        if (bytes) bytes->compensate();
        if (s.a_columns && acc.tail) vec.set_tail(columns % vec.lanes);
        if (!s.a_ahead) return;
        for (int64_t r = 0; r < acc.rows * s.stride; ++r) prefetcht1(ptr[a + r * s.a_row_stride + s.a_ahead]);
    }

    void select_columns(const Gpr& shift) {
        mov(spare, arg(offsetof(BrdgmmArgs, first_column)));
        add(spare, ptr[shift]);
        add(spare, column);
        add(shift, 8);
        vec.set_window(spare, s.a_columns);
    }

    // Whether a tile that starts at output `first` has this row of A, counted from its own first.
    bool is_present(int64_t first, int64_t r) const {
        return first == INSIDE || (first * s.stride + r >= 0 && first * s.stride + r < s.a_rows);
    }

    // acc[m] += A[m * stride + t * dilation - padding] * B[t], for some taps t and one member of each group.
    void multiply(const Tile& acc, const Gpr& a_i, const Gpr& b_i, int64_t first, int first_tap, int member) {
        const Scope scope(*this);
        const auto b = vec.take(std::min(taps_at_once, s.taps - first_tap));
        std::map<int64_t, std::vector<std::pair<int, int>>> uses;  // row of A -> (m, t)
        for (int t = 0; t < static_cast<int>(b.size()); ++t) {
            load_b(b[t], b_i + ((first_tap + t) * s.group + member) * s.b_tap_stride, acc.tail && !s.a_columns);
            for (int m = 0; m < acc.rows; ++m) {
                const int64_t r = m * s.stride + (first_tap + t) * s.dilation - s.padding;
                if (is_present(first, r)) uses[r].emplace_back(m, t);
            }
        }
        const Reg a = reg();
        const Dot kind = integer ? DOT_S16 : vec.wide ? DOT_F64 : DOT_F32;
        for (const auto& [r, users] : uses) {
            vec.load(a, a_i + r * s.a_row_stride, s.a_type, integer, acc.tail || s.a_columns);
            if (s.zero_points) vec.sub(a, a, zero_point, true);
            if (s.group > 1) spread_member(a, member);
            for (const auto& [m, t] : users) vec.dot(kind, acc(m, 0), a, b[t]);
        }
    }

    void load_b(const Reg& b, const RegExp& from, bool tail) {
        s.b_period == 1 ? vec.broadcast(b, from, s.b_type, integer) : vec.load(b, from, s.b_type, integer, tail);
        if (integer) vandps(b, b, vec.int32(0xffff));  // a lane is a pair of int16: only the low product may count
    }

    void spread_member(const Reg& a, int member) {
        std::vector<int> sources(vec.lanes);
        for (int i = 0; i < vec.lanes; ++i) sources[i] = i / s.group * s.group + member;
        vec.permute(a, a, sources);
    }

    const BrdgmmSpec& s;
    Vec vec;
    const bool integer, in_bytes;
    const int taps_at_once;
    const Gpr a_rows = gpr(), column = gpr(), b_column = gpr();
    const Address row = variable();
    Reg zero_point;
};

}  // namespace

template <>
Kernel generate(Isa isa, const BrdgmmSpec& spec) {
    return run_generator<BrdgmmGenerator>(isa, spec);
}

}  // namespace dnnlx
