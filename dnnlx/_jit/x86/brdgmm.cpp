#include "dnnlx/brdgmm.hpp"

#include <algorithm>
#include <optional>

#include "byte_taps.hpp"
#include "epilogue.hpp"

namespace dnnlx {
namespace {

// The vectors that one load fills. Narrow elements are cheapest to widen a whole register at a time.
int loaded_vectors(Isa isa, const BrdgmmSpec& s) {
    if (s.byte_taps) return ByteTaps::VECTORS;
    const bool bfloat16 = s.a_type == BF16 && s.epilogue.sum_type == F32 && isa >= AVX512 && s.group == 1;
    return bfloat16 && (s.b_period == 1 || (s.b_type == BF16 && !s.b_period)) && s.n > (s.a_columns ? 16 : 31) ? 2 : 1;
}

// The loads side by side in a tile. Terms read the same lines again, which a tall tile would lose from L1 if its rows
// share cache sets. With weights for each column, only the lightest sums can afford a low tile.
int tile_strips(Isa isa, const BrdgmmSpec& s) {
    const bool light = s.taps <= 3 && s.group == 1 && s.a_type == F32 && isa >= AVX512;
    const bool collides = s.b_period ? s.b_period == 1 && s.a_row_stride % 2048 == 0 && !is_integer(s.a_type)
                                     : light && (s.a_row_stride % 512 == 0 || s.stride > 1);
    return !collides || loaded_vectors(isa, s) > 1 ? 1 : isa >= AVX512 ? 4 : 2;
}

// A tile is many rows tall, so that each row of A is loaded once for all the taps that use it.
class BrdgmmGenerator : public Generator {
  public:
    BrdgmmGenerator(Isa isa, const BrdgmmSpec& spec)
        : Generator(isa),
          s(spec),
          vec(*this, s.epilogue.sum_type == F64),
          vectors(loaded_vectors(isa, s)),
          strips(tile_strips(isa, s)),
          integer(s.epilogue.sum_type == S32),
          taps_at_once(std::min(s.taps, free_regs() / vectors > 16 ? 8 : 4 + (s.taps == 5))) {
        const bool narrow = size_of(s.a_type) * vec.lanes < vector_bytes;
        if (s.group > vec.lanes || (s.a_columns && narrow && isa < AVX512)) throw Unsupported();
        if ((s.byte_taps || s.word_groups) && isa < AVX512_VNNI) throw Unsupported();
        const int others =
            (s.b_period == 1 ? 1 : vectors) * taps_at_once + vectors + integer + s.zero_points + (s.group > 1);
        const int fitting = (free_regs() - std::max(others + (s.a_columns && vectors == 1), 4)) / (vectors * strips);
        const int most = s.byte_taps ? ByteTaps::ROWS : std::min(fitting, s.m ? 16 : 8);
        mov(a_rows, arg(offsetof(BrdgmmArgs, a)));
        mov(row, 0);
        if (!s.a_rows) {
            for_row_tiles(s.m, arg(offsetof(BrdgmmArgs, m)), most, [&](int rows) { row_tile(rows, INNER); });
            return;
        }
        const int64_t room = s.a_rows + s.padding - (s.taps - 1) * s.dilation;  // for the first tap
        const RowRange with_all_taps{(s.padding + s.stride - 1) / s.stride, (room + s.stride - 1) / s.stride};
        for_row_tiles(s.m, most, with_all_taps, [&](int rows, int64_t first) { row_tile(rows, first); });
    }

  private:
    void row_tile(int rows, int64_t first) {
        xor_(column, column);
        xor_(b_column, b_column);
        const int width = vec.lanes * vectors * strips,
                  step = s.byte_taps || s.a_columns || strips > 1 ? width : vec.lanes;
        repeat(s.n / width, [&] { tile(rows, width, first); });
        for (int left = static_cast<int>(s.n % width); left > 0; left -= step) tile(rows, std::min(left, step), first);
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
        if (s.zero_points && !s.byte_taps) {
            zero_point = reg();
            mov(a, arg(offsetof(BrdgmmArgs, zero_points)));
            vec.load_bits(zero_point, a + column * 4, acc.tail);
        }
        std::optional<ByteTaps> bytes;
        if (s.byte_taps) bytes.emplace(*this, vec, s, acc, columns);
        const Gpr shift = s.a_columns ? fetch(arg(offsetof(BrdgmmArgs, shifts))) : Gpr();
        repeat(batch, [&] {
            mov(a, ptr[pair]);
            mov(b, ptr[pair + 8]);
            add(a, a_tile);
            add(b, b_tile);
            add(pair, 16);
            if (bytes) return bytes->multiply(a, b, [&](int64_t r) { return is_present(first, r); });
            const auto term = [&](const Gpr* window) {
                for (int member = 0; member < rows_per_tap(s); ++member)
                    for (int tap = 0; tap < s.taps; tap += taps_at_once)
                        multiply(acc, a, b, first, tap, member, window);
            };
            s.a_columns ? with_window(shift, acc.vectors * vec.lanes, term) : term(nullptr);
        });
        if (bytes) bytes->compensate();
        for (int m = 0; vectors == 2 && acc.vectors == 2 && m < acc.rows; ++m) interleave(acc(m, 0), acc(m, 1));
        if (s.a_columns && acc.tail) vec.set_tail(columns % vec.lanes);
        for (int64_t r = 0; s.a_ahead && r < acc.rows * s.stride; ++r)
            for (int byte = 0; byte < columns * size_of(s.a_type) && (!byte || strips > 1); byte += 64)
                prefetcht1(ptr[a + r * s.a_row_stride + s.a_ahead + byte]);
    }

    // Emits a term twice: for columns that all exist, and for a window whose first column is in a register.
    void with_window(const Gpr& shift, int columns, const std::function<void(const Gpr*)>& term) {
        const Gpr window = fetch(arg(offsetof(BrdgmmArgs, first_column)));
        add(window, ptr[shift]);
        add(window, column);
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

    // For `count` vectors from vector `first` on. The window of two is k4.
    void select_columns(const Gpr& window, int first, int count) {
        for (int v = first + count - 1; v >= first; --v) {
            lea(spare, ptr[window + v * vec.lanes]);
            vec.set_window(spare, s.a_columns);
            if (count > 1) kunpckwd(k4, k4, k1);
        }
    }

    Dot product() const {
        if (s.word_groups) return integer ? DOT_U8S8 : DOT_BF16;
        return integer ? DOT_S16 : vec.wide ? DOT_F64 : DOT_F32;
    }

    // Whether a tile that starts at output `first` has this row of A, counted from its own first.
    bool is_present(int64_t first, int64_t r) const {
        return first == INNER || (first * s.stride + r >= 0 && first * s.stride + r < s.a_rows);
    }

    // acc[m] += A[m * stride + t * dilation - padding] * B[t], for some taps t and one member of each group.
    void multiply(const Tile& acc, const Gpr& a_i, const Gpr& b_i, int64_t first, int first_tap, int member,
                  const Gpr* window) {
        const Scope scope(*this);
        const int count = std::min(vectors, acc.vectors), taps = std::min(taps_at_once, s.taps - first_tap);
        std::vector<std::vector<Reg>> b;
        std::map<int64_t, std::vector<std::pair<int, int>>> uses;  // row of A -> (m, t)
        for (int t = 0; t < taps; ++t) {
            b.push_back(s.b_period == 1 ? std::vector<Reg>(count, reg()) : vec.take(count));
            for (int m = 0; m < acc.rows; ++m) {
                const int64_t r = m * s.stride + (first_tap + t) * s.dilation - s.padding;
                if (is_present(first, r)) uses[r].emplace_back(m, t);
            }
        }
        const bool crosses_quads = s.group > 4 && !vec.wide;
        const Reg order = s.word_groups || crosses_quads ? member_words(member) : Reg();
        const Dot kind = product();
        for (int start = 0; start < acc.vectors; start += count) {
            const Scope strip(*this);
            for (int t = 0; t < taps && (!start || !s.b_period); ++t) {
                const int64_t at = ((first_tap + t) * rows_per_tap(s) + member) * s.b_tap_stride;
                load_b(b[t], b_i + at + start * vec.lanes * size_of(s.b_type), acc.is_tail(start) && !s.a_columns);
            }
            if (window) select_columns(*window, start, count);
            const auto a = vec.take(count);
            const bool masked = window || (acc.is_tail(start) && !s.a_columns);
            for (const auto& [r, users] : uses) {
                const RegExp a_r = a_i + r * s.a_row_stride + start * vec.lanes * size_of(s.a_type);
                s.word_groups ? load_words(a[0], a_r, order, member, masked) : load(a, a_r, s.a_type, masked);
                if (s.zero_points) vec.sub(a[0], a[0], zero_point, true);
                if (s.group > 1 && !s.word_groups)
                    crosses_quads ? vpermps(a[0], order, a[0]) : spread_member(a[0], member);
                for (const auto& [m, t] : users)
                    for (int v = 0; v < count; ++v) vec.dot(kind, acc(m, start + v), a[v], b[t][v]);
            }
        }
    }

    // Two registers get the even and the odd columns of bfloat16.
    void load(const std::vector<Reg>& to, const RegExp& from, Type type, bool tail) {
        if (to.size() == 1) return vec.load(to[0], from, type, integer, tail);
        tail ? vmovdqu16(to[1] | k4 | T_z, ptr[from]) : vec.load_bits(to[1], from);
        vpslld(to[0], to[1], 16);
        vandps(to[1], to[1], vec.int32(0xffff0000));
    }

    void load_b(const std::vector<Reg>& b, const RegExp& from, bool tail) {
        if (s.word_groups) return vec.load_bits(b[0], from, tail);
        s.b_period == 1 ? vec.broadcast(b[0], from, s.b_type, integer) : load(b, from, s.b_type, tail);
        if (integer)
            vandps(b[0], b[0], vec.int32(0xffff));  // a lane is a pair of int16: only the low product may count
    }

    void interleave(const Reg& even, const Reg& odd) {
        const Scope scope(*this);
        const auto order = [&](uint32_t first) {
            std::vector<uint32_t> sources(vec.lanes);
            for (int i = 0; i < vec.lanes; ++i) sources[i] = first + i / 2 + i % 2 * vec.lanes;
            const Reg r = reg();
            vec.move(r, constant(sources));
            vpermi2ps(r, even, odd);
            return r;
        };
        const Reg low = order(0), high = order(vec.lanes / 2);
        vec.move(even, low);
        vec.move(odd, high);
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
        const Xbyak::Xmm part = integer ? Xbyak::Xmm(to.getIdx()) : Xbyak::Ymm(to.getIdx());
        const Xbyak::Xmm masked = tail ? part | k1 | T_z : part;
        integer ? vmovdqu8(masked, ptr[from]) : vmovdqu16(masked, ptr[from]);
        vpermd(to, order, to);
    }

    void spread_member(const Reg& a, int member) {
        std::vector<int> sources(vec.lanes);
        for (int i = 0; i < vec.lanes; ++i) sources[i] = i / s.group * s.group + member;
        vec.permute(a, a, sources);
    }

    const BrdgmmSpec& s;
    Vec vec;
    const int vectors, strips;
    const bool integer;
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
