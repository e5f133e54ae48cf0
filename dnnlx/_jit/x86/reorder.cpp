#include "dnnlx/reorder.hpp"

#include "epilogue.hpp"

namespace dnnlx {
namespace {

constexpr int WIDEST_STEP = 4;

class ReorderGenerator : public Generator {
  public:
    ReorderGenerator(Isa isa, const ReorderSpec& spec)
        : Generator(isa),
          s(spec),
          vec(*this, s.epilogue.sum_type == F64),
          integer(s.epilogue.sum_type == S32),
          size(size_of(s.src_type)) {
        if (s.column_stride != 1 && s.row_stride == 1) {
            transpose();
        } else if (s.column_stride >= 1 && s.column_stride <= WIDEST_STEP) {
            copy();
        } else {
            throw Unsupported();
        }
    }

  private:
    void copy() {
        const Gpr src = fetch(arg(offsetof(ReorderArgs, src))), rows = fetch(arg(offsetof(ReorderArgs, m)));
        mov(row, 0);
        repeat(rows, [&] {
            xor_(column, column);
            Epilogue epilogue(*this, vec, s.epilogue, offsetof(ReorderArgs, output), row, column);
            vec.for_columns(column, arg(offsetof(ReorderArgs, n)), true, [&](bool tail) {
                const Reg value = reg();
                s.column_stride == 1 ? vec.load(value, src + column * size, s.src_type, integer, tail)
                                     : gather(value, src, tail);
                epilogue.store(value, 0, 0, tail);
                epilogue.advance(vec.lanes);
            });
            advance(src, s.row_stride * size);
            inc(row);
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

    // Square blocks, down the rows within each vector of columns or the other way: along the side with far strides
    // only one block's worth of streams is then open.
    void transpose() {
        const bool columns_outside = s.column_stride >= s.epilogue.row_stride;
        const Gpr top = gpr();
        const auto along = [&](const Gpr& index, size_t extent, const std::function<void()>& body) {
            Label done;
            xor_(index, index);
            const Label again = L();
            cmp(index, arg(extent));
            jge(done);
            body();
            add(index, vec.lanes);
            jmp(again);
            L(done);
        };
        const size_t m = offsetof(ReorderArgs, m), n = offsetof(ReorderArgs, n);
        along(columns_outside ? column : top, columns_outside ? n : m, [&] {
            along(columns_outside ? top : column, columns_outside ? m : n, [&] {
                const Scope scope(*this);
                Label partial, done;
                for (const auto& [index, extent] : {std::pair(top, m), std::pair(column, n)}) {
                    lea(spare, ptr[index + vec.lanes]);
                    cmp(spare, arg(extent));
                    jg(partial);
                }
                block(top, false);
                jmp(done);
                L(partial);
                block(top, true);
                L(done);
            });
        });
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
            add(from, step);
        }
        L(done);
    }

    const ReorderSpec& s;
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
