#include "dnnlx/reorder.hpp"

#include <algorithm>

#include "epilogue.hpp"
#include "transpose.hpp"

namespace dnnlx {
namespace {

constexpr int WIDEST_STEP = 4;
constexpr int SHORTEST_RUN = 128;  // elements written to a plane at a time

class ReorderGenerator : public Generator {
  public:
    ReorderGenerator(Isa isa, const ReorderSpec& spec)
        : Generator(isa),
          s(spec),
          sides(s),
          vec(*this, s.epilogue.sum_type == F64),
          integer(s.epilogue.sum_type == S32),
          size(size_of(s.src_type)) {
        if (s.column_stride != 1 && s.row_stride == 1) {
            const int64_t pixel_bytes = sides.pixel_stride;
            const bool fills_blocks = pixel_bytes % vector_bytes == 0 || pixel_bytes > 4 * vector_bytes;
            Label done;
            if (moves_bits() && (size < 4 || !fills_blocks)) BitTranspose(*this, s).emit(done);
            if (!moves_bits() && makes_short_pixels()) weave(done);
            transpose();
            L(done);
        } else if (s.column_stride >= 1 && s.column_stride <= WIDEST_STEP) {
            copy();
        } else {
            throw Unsupported();
        }
    }

  private:
    bool moves_bits() const {
        const auto& code = s.epilogue.program.code;
        const auto passes_on = [](const Instruction& i) { return i.op == OP_INPUT || i.op == OP_OUTPUT; };
        return s.src_type == s.epilogue.dst_type && s.epilogue.operands.empty() &&
               std::all_of(code.begin(), code.end(), passes_on);
    }

    // Of so few channels that a square block would be mostly empty, and all treated alike.
    bool makes_short_pixels() const {
        const EpilogueSpec& e = s.epilogue;
        const auto is_scalar = [](const Operand& operand) { return operand.spread == SCALAR; };
        return !sides.to_planes && 1 < e.row_stride && e.row_stride <= WIDEST_STEP && !e.block && !e.stream &&
               std::all_of(e.operands.begin(), e.operands.end(), is_scalar);
    }

    // A vector of each plane makes as many of adjacent pixels; the last overlap. Other calls fall through.
    void weave(Label& done) {
        const Scope scope(*this);
        const int count = static_cast<int>(s.epilogue.row_stride);
        const Gpr top = gpr(), last = fetch(arg(offsetof(ReorderArgs, m)));
        Label other;
        cmp(arg(offsetof(ReorderArgs, n)), count);
        jne(other);
        sub(last, vec.lanes);
        jl(other);
        xor_(column, column);
        mov(top, -vec.lanes);
        const Label again = L();
        add(top, vec.lanes);
        cmp(top, last);
        cmovg(top, last);
        const Tile pixels = vec.take_tile(1, count * vec.lanes);
        for (int plane = 0; plane < count; ++plane) spread_plane(pixels, plane, top);
        Epilogue(*this, vec, s.epilogue, offsetof(ReorderArgs, output), top, column).store(pixels);
        cmp(top, last);
        jl(again);
        jmp(done);
        L(other);
    }

    void spread_plane(const Tile& pixels, int plane, const Gpr& top) {
        const Scope scope(*this);
        const Gpr from = fetch(arg(offsetof(ReorderArgs, src)));
        const Reg values = reg();
        advance(from, plane * s.column_stride * size);
        vec.load(values, from + top * size, s.src_type, integer);
        std::vector<int> sources(vec.lanes);
        for (int v = 0, at = 0; v < pixels.vectors; ++v) {
            for (int& source : sources) source = at % pixels.vectors == plane ? at / pixels.vectors : -1, ++at;
            vec.permute(pixels(0, v), values, sources);
        }
    }

    // AVX2 moves a tail lane by lane. Storing some elements twice is faster, unless the epilogue may read them.
    bool overlaps_tails() const {
        const auto is_full = [](const Operand& operand) { return operand.spread == FULL; };
        const EpilogueSpec& e = s.epilogue;
        return isa < AVX512 && !e.block && !e.stream && std::none_of(e.operands.begin(), e.operands.end(), is_full);
    }

    // So far that a whole vector lies before `limit`, if there is room for one.
    void step_back(const Gpr& index, const Address& limit) {
        Label too_short;
        mov(spare, limit);
        sub(spare, vec.lanes);
        jl(too_short);
        cmp(index, spare);
        cmovg(index, spare);
        L(too_short);
    }

    void copy() {
        const Gpr src = fetch(arg(offsetof(ReorderArgs, src))), rows = fetch(arg(offsetof(ReorderArgs, m)));
        mov(row, 0);
        repeat(rows, [&] {
            xor_(column, column);
            Epilogue epilogue(*this, vec, s.epilogue, offsetof(ReorderArgs, output), row, column);
            if (s.column_stride == 1 && isa < AVX512 && !s.epilogue.block) copy_packed(epilogue, src);
            const auto move_vector = [&](bool tail) {
                const Reg value = reg();
                s.column_stride == 1 ? vec.load(value, src + column * size, s.src_type, integer, tail)
                                     : gather(value, src, tail);
                epilogue.store(value, 0, 0, tail);
                epilogue.advance(vec.lanes);
            };
            const Address n = arg(offsetof(ReorderArgs, n));
            Label done;
            if (overlaps_tails()) {
                vec.for_columns(column, n, 0, move_vector);
                cmp(column, n);
                je(done);
                epilogue.move_along(column, -1);
                step_back(column, n);
                epilogue.move_along(column, 1);
            }
            vec.for_columns(column, n, Vec::ANY_REST, move_vector);
            L(done);
            advance(src, s.row_stride * size);
            inc(row);
        });
    }

    // AVX2 narrows one vector in several steps, and as many as fill a store in hardly more.
    void copy_packed(Epilogue& epilogue, const Gpr& src) {
        const Scope scope(*this);
        const int vectors = vec.packed_count(s.epilogue.dst_type), width = vectors * vec.lanes;
        if (vectors == 1 || !epilogue.runs_in_registers(vectors)) return;
        const Gpr count = fetch(arg(offsetof(ReorderArgs, n)));
        shr(count, __builtin_ctz(width));
        repeat(count, [&] {
            const Tile values{1, vectors, false, vec.take(vectors)};
            for (int v = 0; v < vectors; ++v)
                vec.load(values(0, v), src + column * size + v * vec.lanes * size, s.src_type, integer);
            epilogue.store(values);
            epilogue.advance(width);
            add(column, width);
        });
    }

    // Picks every step-th element out of `step` vectors, reading nothing past the row's last element.
    void gather(const Reg& value, const Gpr& src, bool tail) {
        const Scope scope(*this);
        const int step = static_cast<int>(s.column_stride);
        const Gpr from = gpr();
        const Reg piece = reg();
        // Sets the tail to times * (the columns left) - less.
        const auto set_tail = [&](int times, int less) {
            const Scope inner(*this);
            const Gpr count = fetch(arg(offsetof(ReorderArgs, n)));
            sub(count, column);
            imul(count, count, times);
            sub(count, less);
            vec.set_tail(count);
        };
        imul(from, column, step * size);
        add(from, src);
        vec.zero(value);
        for (int p = 0; p < step; ++p) {
            const bool partial = tail || p == step - 1;
            if (tail) {
                set_tail(step, step - 1 + p * vec.lanes);
            } else if (partial) {
                vec.set_tail(vec.lanes - step + 1);
            }
            vec.load(piece, from + p * vec.lanes * size, s.src_type, integer, partial);
            std::vector<int> sources(vec.lanes);
            for (int i = 0; i < vec.lanes; ++i) sources[i] = i * step / vec.lanes == p ? i * step % vec.lanes : -1;
            vec.permute(value, piece, sources);
        }
        if (tail) set_tail(1, 0);
    }

    // In square blocks of whole lanes.
    void transpose() {
        const Gpr top = gpr();
        const Gpr &pixel = sides.to_planes ? column : top, &channel = sides.to_planes ? top : column;
        const Address first = variable(), end = variable();
        const auto along = [&](const Gpr& index, const Address& limit, const std::function<void()>& body) {
            Label done;
            const Label again = L();
            cmp(index, limit);
            jge(done);
            if (overlaps_tails()) step_back(index, limit);
            body();
            add(index, vec.lanes);
            jmp(again);
            L(done);
        };
        mov(end, 0);
        const Label stretch = L();
        mov(spare, end);
        mov(first, spare);
        add(spare, std::max(sides.stretch(vec.lanes), sides.to_planes * SHORTEST_RUN));
        cmp(spare, arg(sides.pixel_count));
        cmovg(spare, arg(sides.pixel_count));
        mov(end, spare);
        xor_(channel, channel);
        along(channel, arg(sides.channel_count), [&] {
            mov(pixel, first);
            along(pixel, end, [&] {
                Label partial, done;
                lea(spare, ptr[top + vec.lanes]);
                cmp(spare, arg(offsetof(ReorderArgs, m)));
                jg(partial);
                lea(spare, ptr[column + vec.lanes]);
                cmp(spare, arg(offsetof(ReorderArgs, n)));
                jg(partial);
                block(top, false);
                jmp(done);
                L(partial);
                block(top, true);
                L(done);
            });
        });
        mov(spare, end);
        cmp(spare, arg(sides.pixel_count));
        jl(stretch);
    }

    void block(const Gpr& top, bool partial) {
        const Scope scope(*this);
        const Gpr rows = fetch(arg(offsetof(ReorderArgs, m))), columns = fetch(arg(offsetof(ReorderArgs, n)));
        sub(rows, top);
        sub(columns, column);
        Tile lines{vec.lanes, 1, partial, vec.take(vec.lanes)};
        Reg extra = reg();
        load_block(lines.regs, top, rows, columns, partial);
        vec.transpose(lines.regs, extra);
        release(extra);
        if (partial) vec.set_tail(columns);
        Epilogue epilogue(*this, vec, s.epilogue, offsetof(ReorderArgs, output), top, column);
        epilogue.store(lines, partial ? &rows : nullptr);
    }

    void load_block(const std::vector<Reg>& lines, const Gpr& top, const Gpr& rows, const Gpr& columns, bool partial) {
        const Scope scope(*this);
        const Gpr from = gpr(), step = gpr();
        mov(step, s.column_stride * size);
        mov(from, step);
        imul(from, column);
        add(from, arg(offsetof(ReorderArgs, src)));
        lea(from, ptr[from + top * size]);
        if (partial) vec.set_tail(rows);
        Label done;
        for (int n = 0; n < vec.lanes; ++n) {
            if (partial) {
                cmp(columns, n);
                jle(done);
            }
            vec.load(lines[n], from, s.src_type, integer, partial);
            if (!sides.to_planes)
                prefetcht1(ptr[from + sides.plane_ahead(2 * vector_bytes)]);  // too many for the CPU to follow
            add(from, step);
        }
        L(done);
    }

    const ReorderSpec& s;
    const Sides sides;
    Vec vec;
    const bool integer;
    const int size;
    const Gpr column = gpr();
    const Address row = variable();
};

}  // namespace

template <>
Kernel generate(Isa isa, const ReorderSpec& spec) {
    return run_generator<ReorderGenerator>(isa, spec);
}

}  // namespace dnnlx
