// A block of 32 x 32 sums lives in four tiles, beside two of A and two of B. Finished sums rest on the stack, and go
// through the epilogue a few rows at a time between the next block's products, so that tiles and vectors work at once.
//
// Loading a configuration costs as much as a dozen products, so one serves the whole call, tails included: the last
// tile of rows overlaps the one before it, B's columns are padded, and a tail of k is copied into tiles of zeros.
#include "amx.hpp"

#include <algorithm>

#include "ending.hpp"
#include "lookahead.hpp"
#include "stack.hpp"

namespace dnnlx {
namespace {

using Xbyak::Tmm;

constexpr int SIDE = 16, BLOCK = 2 * SIDE;  // of a tile, in rows, sums or groups of k
constexpr int ROW_BYTES = 4 * SIDE, TILE_BYTES = SIDE * ROW_BYTES, SUMS_STRIDE = 2 * ROW_BYTES;
constexpr int FIRST_A = 4, FIRST_B = 6, TILES = 8;
constexpr int WIDTHS_AT = 16, HEIGHTS_AT = 48;  // in a configuration
constexpr int STORED_ROWS = 4;                  // their epilogue hides behind one step's products
constexpr int MOST_UNROLLED = 4;                // steps
constexpr int TAIL_STEPS = 4;                   // what a copied tail of k costs

// The groups of k in a step: a divisor of k, unless whole tiles and a tail are cheaper.
int depth_for(int64_t k) {
    for (int depth = SIDE; depth > 0 && k / depth <= k / SIDE + TAIL_STEPS; --depth)
        if (k % depth == 0) return depth;
    return SIDE;
}

class AmxGenerator : public Generator {
  public:
    AmxGenerator(Isa isa, const BrgemmSpec& spec) : Generator(isa), s(spec), vec(*this, false) {
        Label done;
        s.m ? set(m, s.m) : copy(m, arg(offsetof(BrgemmArgs, m)));
        cmp(m, 0);
        jle(done);
        cut_k();
        configure();
        copy(ahead, arg(offsetof(BrgemmArgs, prefetch)));
        for_stack(*this, s, [&] { matrix(); });
        L(done);
    }

  private:
    using Body = std::function<void()>;

    // Down the rows of each block's width of columns. The last block's sums have no products to hide behind.
    void matrix() {
        Label next_block, flush, done;
        copy(b_next, arg(offsetof(BrgemmArgs, b)));
        set(left_in_panel, s.tile_columns / SIDE);
        for (const Address& index : {column, resting}) set(index, 0);
        const Label next_columns = L();
        take_columns();
        set(row, 0);
        L(next_block);
        multiply_block();
        L(flush);
        store_all_resting();
        cmp(column, static_cast<uint32_t>(s.n));
        jge(done);
        rest_block();
        add(row, BLOCK);
        mov(spare, row);
        cmp(spare, m);
        jl(next_block);
        add(column, BLOCK);
        cmp(column, static_cast<uint32_t>(s.n));
        jl(next_columns);
        jmp(flush);
        L(done);
    }

    void set(const Address& to, int64_t value) {
        mov(spare, value);
        mov(to, spare);
    }

    void copy(const Address& to, const Address& from) {
        mov(spare, from);
        mov(to, spare);
    }

    void at_most(const Gpr& r, int most) {
        mov(spare, most);
        cmp(r, spare);
        cmovg(r, spare);
    }

    void if_greater(const Address& value, int64_t bound, const Body& body) {
        Label skip;
        cmp(value, static_cast<uint32_t>(bound));
        jle(skip);
        body();
        L(skip);
    }

    // As `repeat`, counting on the stack: the epilogue within needs the registers.
    void loop(const Address& count, const Body& body) {
        const Scope scope(*this);
        const Address left = variable();
        copy(left, count);
        if_greater(left, 0, [&] {
            const Label top = L();
            body();
            dec(left);
            jnz(top);
        });
    }

    // Emits `body(i)` for the block's tiles of rows. Tile 0 ends with the block; tile 1, if needed, starts with it.
    void for_rows(const std::function<void(int)>& body) {
        body(0);
        if (!s.m || s.m > SIDE) if_greater(rows, SIDE, [&] { body(1); });
    }

    void for_columns(const std::function<void(int)>& body) {
        body(0);
        if (s.n > SIDE) (s.n - 1) % BLOCK >= SIDE ? body(1) : if_greater(columns, SIDE, [&] { body(1); });
    }

    // k = steps * step_depth + tail. A run-time k below a tile's is one shallow step.
    void cut_k() {
        const Scope scope(*this);
        const Gpr k = gpr(), groups = gpr();
        s.k ? mov(k, s.k) : mov(k, arg(offsetof(BrgemmArgs, k)));
        mov(groups, k);
        at_most(groups, depth);
        cmp(groups, 1);
        adc(groups, 0);  // a tile cannot be empty
        mov(step_depth, groups);
        if (s.k) {
            set(steps, s.k / depth);
            set(tail, s.k % depth);
        } else {
            sub(k, groups);  // what the first step leaves; -1 if there is none
            lea(groups, ptr[k + SIDE]);
            shr(groups, __builtin_ctz(SIDE));
            mov(steps, groups);
            cmovz(k, groups);
            and_(k, SIDE - 1);
            mov(tail, k);
        }
        if (!has_tail) return;
        if_greater(tail, 0, [&] {
            const Reg zeros = reg();
            vec.zero(zeros);
            for (int r = 0; r < BLOCK; ++r) vec.store_bits(copied(Tmm(FIRST_B)) + r * ROW_BYTES, zeros);
        });
    }

    // Loads the configuration unless the thread has it already, as it does from the call before.
    void configure() {
        const Scope scope(*this);
        const RegExp wanted = local(64), current = local(64);
        const Gpr value = fetch(m);
        const Reg config = reg();
        std::vector<uint32_t> words(16, 0);
        words[0] = 1;  // the palette
        std::fill_n(&words[WIDTHS_AT / 4], TILES / 2, ROW_BYTES << 16 | ROW_BYTES);
        vec.move(config, constant(words));
        vec.store_bits(wanted, config);
        at_most(value, SIDE);
        mov(height, value);
        for (int t = 0; t < FIRST_B; ++t) mov(byte[wanted + HEIGHTS_AT + t], value.cvt8());
        mov(value, step_depth);
        for (int t = FIRST_B; t < TILES; ++t) mov(byte[wanted + HEIGHTS_AT + t], value.cvt8());
        shl(value, 2);
        for (int t = FIRST_A; t < FIRST_B; ++t) mov(word[wanted + WIDTHS_AT + 2 * t], value.cvt16());
        constexpr int NOT_EQUAL = 4;
        Label same;
        sttilecfg(ptr[current]);
        vec.load_bits(config, wanted);
        vpcmpd(k2, config, ptr[current], NOT_EQUAL);
        kortestw(k2, k2);
        jz(same);
        ldtilecfg(ptr[wanted]);
        L(same);
    }

    // Finds the next two tiles of B's columns, which may lie in different panels.
    void take_columns() {
        const auto pass_tile = [&] {
            Label within;
            add(b_next, ROW_BYTES);
            dec(left_in_panel);
            jnz(within);
            advance(b_next, s.b_tile_stride - 4 * s.tile_columns);
            set(left_in_panel, s.tile_columns / SIDE);
            L(within);
        };
        copy(b_block, b_next);
        pass_tile();
        mov(spare, b_next);
        sub(spare, b_block);
        mov(b_gap, spare);
        pass_tile();
        mov(spare, s.n);
        sub(spare, column);
        mov(columns, spare);
    }

    void take_rows() {
        const Scope scope(*this);
        const Gpr count = fetch(m), stride = gpr();
        sub(count, row);
        at_most(count, BLOCK);
        mov(rows, count);
        sub(count, height);
        mov(stride, s.a_row_stride);
        imul(count, stride);
        imul(stride, row);
        add(stride, count);
        add(stride, arg(offsetof(BrgemmArgs, a)));
        mov(a_block, stride);
        neg(count);
        mov(a_gap, count);
    }

    void multiply_block() {
        const Scope scope(*this);
        take_rows();
        for (int t = 0; t < FIRST_A; ++t) tilezero(Tmm(t));
        const Address pair = variable(), b_i = variable();
        a = gpr(), b = gpr(), a_stride = gpr(), b_stride = gpr();
        mov(a_stride, s.a_row_stride);
        mov(b_stride, s.b_k_stride);
        copy(b_i, b_block);
        if (s.offsets) copy(pair, arg(offsetof(BrgemmArgs, offsets)));
        loop(arg(offsetof(BrgemmArgs, batch)), [&] {
            mov(a, a_block);
            mov(b, b_i);
            if (s.offsets) {
                mov(spare, pair);
                add(a, ptr[spare]);
                add(b, ptr[spare + 8]);
                add(pair, 16);
            } else {
                advance(a_block, s.a_batch_stride);
                advance(b_i, s.b_batch_stride);
            }
            reduce_k();
        });
    }

    void reduce_k() {
        const auto step = [&] {
            multiply(false);
            advance(a, 4 * depth);
            advance(b, depth * s.b_k_stride);
            prefetch();
            if_greater(resting, STORED_ROWS - 1, [&] { store_resting(STORED_ROWS); });
        };
        if (s.k && s.k / depth <= MOST_UNROLLED) {
            for (int64_t i = 0; i < s.k / depth; ++i) step();
        } else {
            loop(steps, step);
        }
        if (has_tail) if_greater(tail, 0, [&] { multiply(true); });
    }

    // sums[i][j] += A[i] * B[j]. Tile registers are not renamed, so each is loaded just before its first use.
    void multiply(bool is_tail) {
        for_rows([&](int i) {
            load(Tmm(FIRST_A + i), is_tail);
            for_columns([&](int j) {
                if (i == 0) load(Tmm(FIRST_B + j), is_tail);
                const Tmm sums(2 * i + j), left(FIRST_A + i), right(FIRST_B + j);
                s.dot == DOT_BF16 ? tdpbf16ps(sums, left, right) : tdpbusd(sums, left, right);
            });
        });
    }

    // A tail is padded with zeros in both A and B: a zero in one alone would turn the other's Inf into NaN.
    void load(const Tmm& tile, bool is_tail) {
        const Scope scope(*this);
        const bool of_a = tile.getIdx() < FIRST_B;
        const Gpr from = fetch(of_a ? a : b), stride = of_a ? a_stride : b_stride;
        if (tile.getIdx() % 2) add(from, of_a ? a_gap : b_gap);
        if (!is_tail) return tileloadd(tile, ptr[from + stride]);
        const Gpr to = fetch(tail);
        const Reg line = reg();
        mov(spare, -1);
        if (of_a) bzhi(spare, spare, to);
        kmovw(k2, spare.cvt32());
        lea(to, ptr[copied(tile)]);
        repeat(fetch(of_a ? height : tail), [&] {
            vmovups(line | k2 | T_z, ptr[from]);
            vec.store_bits(to, line);
            add(from, stride);
            add(to, ROW_BYTES);
        });
        mov(to, ROW_BYTES);
        tileloadd(tile, ptr[copied(tile) + to]);
    }

    RegExp copied(const Tmm& tile) const { return tails + (tile.getIdx() - FIRST_A) * TILE_BYTES; }

    void prefetch() {
        prefetch_runs(*this, arg(offsetof(BrgemmArgs, runs)), s.run_lines, depth);
        const int bytes = s.prefetch_bytes * depth;
        if (!bytes) return;
        mov(spare, ahead);
        for (int at = 0; at < bytes; at += 64) prefetcht1(ptr[spare + at]);
        add(ahead, bytes);
    }

    // Moves the block's sums to the stack. Rows that belong to the block before land in front of them.
    void rest_block() {
        const Scope scope(*this);
        const Gpr first = gpr(), last = fetch(rows), stride = gpr();
        mov(resting, last);
        lea(first, ptr[sums_area + SIDE * SUMS_STRIDE]);
        mov(resting_at, first);
        sub(last, height);
        imul(last, last, SUMS_STRIDE);
        add(last, first);
        mov(stride, SUMS_STRIDE);
        for_rows([&](int i) {
            for_columns([&](int j) { tilestored(ptr[(i ? first : last) + stride + j * ROW_BYTES], Tmm(2 * i + j)); });
        });
        copy(resting_row, row);
        copy(resting_column, column);
    }

    void store_all_resting() {
        for (const int count : {STORED_ROWS, 1}) {
            const Label again = L();
            if_greater(resting, count - 1, [&] {
                store_resting(count);
                jmp(again);
            });
        }
    }

    void store_resting(int count) {
        const int64_t narrow = s.n % BLOCK;
        Label done;
        if (narrow)
            if_greater(resting_column, s.n - narrow - 1, [&] {
                end_rows(count, static_cast<int>(narrow));
                jmp(done);
            });
        if (s.n >= BLOCK) end_rows(count, BLOCK);
        L(done);
        add(resting_at, count * SUMS_STRIDE);
        add(resting_row, count);
        sub(resting, count);
    }

    void end_rows(int count, int width) {
        const Scope scope(*this);
        const Tile sums = vec.take_tile(count, width);
        mov(spare, resting_at);
        for (int r = 0; r < count; ++r)
            for (int v = 0; v < sums.vectors; ++v) vec.load_bits(sums(r, v), spare + r * SUMS_STRIDE + v * ROW_BYTES);
        end_tile(*this, vec, ending_of<BrgemmArgs>(s.epilogue, s.partial_stride), sums, resting_row, resting_column);
    }

    const BrgemmSpec& s;
    Vec vec;
    const int depth = s.k ? depth_for(s.k) : SIDE;
    const bool has_tail = !s.k || s.k % depth;
    Gpr a, b, a_stride, b_stride;
    const Address m = variable(), height = variable(), step_depth = variable(), steps = variable(), tail = variable();
    const Address row = variable(), rows = variable(), column = variable(), columns = variable();      // of the block
    const Address a_block = variable(), b_block = variable(), a_gap = variable(), b_gap = variable();  // tiles 0 to 1
    const Address b_next = variable(), left_in_panel = variable(), ahead = variable();
    const Address resting = variable(), resting_at = variable(), resting_row = variable(), resting_column = variable();
    const RegExp sums_area = local((SIDE + BLOCK) * SUMS_STRIDE), tails = local(has_tail ? 4 * TILE_BYTES : 0);
};

bool tiles_can_serve(const BrgemmSpec& s) {
    const bool whole_vectors = s.tile_columns % SIDE == 0 && (s.b_padded || s.n % SIDE == 0);
    return (s.dot == DOT_BF16 || s.dot == DOT_U8S8) && s.a_k_stride == 4 && s.n > 0 && whole_vectors;
}

// A product takes 16 cycles however few its rows and groups, and a call waits some hundreds for its first sums.
// An extent that only the call tells is taken to be ample, unless the plan asks for very few rows at a time.
bool tiles_pay(const BrgemmSpec& s) {
    constexpr int64_t AMPLE = 1024, LEAST_VECTOR_DOTS = 1024, LIKELY_BATCH = 4;
    const auto extent = [&](int64_t given) { return given ? std::min(given, AMPLE) : AMPLE; };
    const int64_t m = extent(s.m || s.tile_rows >= 4 ? s.m : s.tile_rows), k = extent(s.k);
    const int64_t batch = s.offsets || s.a_batch_stride ? LIKELY_BATCH : 1;
    const int64_t dots_in_a_product = std::min<int64_t>(m, SIDE) * depth_for(k);
    return dots_in_a_product >= 64 && k * batch >= 8 && m * k * batch * ((s.n + SIDE - 1) / SIDE) >= LEAST_VECTOR_DOTS;
}

}  // namespace

Kernel generate_on_tiles(const BrgemmSpec& spec) {
    return tiles_can_serve(spec) && tiles_pay(spec) ? run_generator<AmxGenerator>(AMX, spec) : Kernel();
}

}  // namespace dnnlx
