#include "dnnlx/tiny_gemm.hpp"

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

template <class Sum>
void multiply(const TinyGemmSpec& s, const char* a, const char* b, const Output& output) {
    for (int m = 0; m < s.m; ++m) {
        Lanes left, right, sums;
        load(left, s.epilogue.sum_type, a + m * s.a_row_stride * size_of(s.a_type), s.a_type, s.k, s.a_k_stride);
        std::fill_n(sums.as<Sum>(), s.n, 0);
        for (int k = 0; k < s.k; ++k) {
            load(right, s.epilogue.sum_type, b + k * s.b_k_stride * size_of(s.b_type), s.b_type, s.n,
                 s.b_column_stride);
            for (int n = 0; n < s.n; ++n) sums.as<Sum>()[n] += left.as<Sum>()[k] * right.as<Sum>()[n];
        }
        finish(s.epilogue, output, m, 0, sums, s.n);
    }
}

void tiny_gemm(const TinyGemmArgs& args, const TinyGemmSpec& s) {
    with_sum_type(s.epilogue.sum_type, [&](auto sum) {
        Output output = args.output;
        for (int64_t i = 0; i < args.stack; ++i, output.offset += s.dst_stack_stride)
            multiply<decltype(sum)>(s, args.a + i * s.a_stack_stride, args.b + i * s.b_stack_stride, output);
    });
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const TinyGemmSpec& spec) { return generated_or_portable(isa, spec, portable::tiny_gemm); }

}  // namespace dnnlx
