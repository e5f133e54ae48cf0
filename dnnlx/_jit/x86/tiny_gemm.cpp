// Lane r * n + j holds row r and column j of a group of C's rows. Shuffles bring each factor to its lane, so a matrix
// is loaded once, where brgemm would load each element of A on its own.
#include "dnnlx/tiny_gemm.hpp"

#include <algorithm>

#include "epilogue.hpp"

namespace dnnlx {
namespace {

class TinyGemmGenerator : public Generator {
  public:
    TinyGemmGenerator(Isa isa, const TinyGemmSpec& spec)
        : Generator(isa), s(spec), vec(*this, s.epilogue.sum_type == F64), integer(s.epilogue.sum_type == S32) {
        const Gpr stack = fetch(arg(offsetof(TinyGemmArgs, stack))), origin = gpr();
        xor_(origin, origin);
        Epilogue epilogue(*this, vec, s.epilogue, offsetof(TinyGemmArgs, output), origin, origin);
        repeat(stack, [&] {
            const auto b_rows = load_b();
            for (int m = 0; m < s.m; m += s.rows) {
                const Scope scope(*this);
                const int rows = std::min(s.rows, s.m - m);
                const Reg sum = multiply(m, rows, b_rows);
                epilogue.store(sum, m, 0, limit_to(rows * s.n));
            }
            advance(a, s.a_stack_stride);
            advance(b, s.b_stack_stride);
            advance(epilogue.offset, s.dst_stack_stride);
        });
    }

  private:
    // Sets the tail, and tells whether there is one.
    bool limit_to(int64_t count) {
        if (count < vec.lanes && count != tail) vec.set_tail(tail = static_cast<int>(count));
        return count < vec.lanes;
    }

    // Row k of B, once for each row of a group.
    std::vector<Reg> load_b() {
        const auto rows = vec.take(s.k);
        const Scope scope(*this);
        const Reg loaded = reg();
        const int64_t span = (s.n - 1) * s.b_column_stride + 1, at_once = (vec.lanes - span) / s.b_k_stride + 1;
        for (int k = 0; k < s.k; ++k) {
            if (k % at_once == 0) {
                const bool partial = limit_to((std::min<int64_t>(at_once, s.k - k) - 1) * s.b_k_stride + span);
                vec.load(loaded, b + k * s.b_k_stride * size_of(s.b_type), s.b_type, integer, partial);
                if (integer) vandps(loaded, loaded, vec.int32(0xffff));  // only the low int16 of a lane may count
            }
            vec.shuffle(rows[k], loaded,
                        [&](int lane) { return k % at_once * s.b_k_stride + lane % s.n * s.b_column_stride; });
        }
        return rows;
    }

    Reg multiply(int m, int rows, const std::vector<Reg>& b_rows) {
        const Reg sum = reg();
        const Scope scope(*this);
        const Reg loaded = reg(), factor = reg();
        const Dot kind = integer ? DOT_S16 : vec.wide ? DOT_F64 : DOT_F32;
        const bool partial = limit_to((rows - 1) * s.a_row_stride + (s.k - 1) * s.a_k_stride + 1);
        vec.load(loaded, a + m * s.a_row_stride * size_of(s.a_type), s.a_type, integer, partial);
        vec.zero(sum);
        for (int k = 0; k < s.k; ++k) {
            vec.shuffle(factor, loaded,
                        [&](int lane) { return std::min(lane / s.n, s.rows - 1) * s.a_row_stride + k * s.a_k_stride; });
            vec.dot(kind, sum, factor, b_rows[k]);
        }
        return sum;
    }

    const TinyGemmSpec& s;
    Vec vec;
    const bool integer;
    const Gpr a = fetch(arg(offsetof(TinyGemmArgs, a))), b = fetch(arg(offsetof(TinyGemmArgs, b)));
    int tail = 0;
};

}  // namespace

template <>
Kernel generate(Isa isa, const TinyGemmSpec& spec) {
    return run_generator<TinyGemmGenerator>(isa, spec);
}

}  // namespace dnnlx
