#include "dnnlx/brgemm.hpp"

#include "dnnlx/balance.hpp"
#include "floats.hpp"
#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// Of a block's row. Four rows fill half the registers.
#if defined(__aarch64__)
constexpr int BLOCK_BYTES = 64;
#else
constexpr int BLOCK_BYTES = 32;
#endif

// sums[m][at + n] += A[m][k] * B[k][n] for a block whose size the compiler knows, so that it stays in registers.
template <class A, class B, class Sum, int ROWS, int COLUMNS>
void multiply(const BrgemmSpec& s, const BrgemmArgs& args, int64_t row, const char* b_columns, Lanes* sums, int at) {
    constexpr int GROUP = sizeof(Sum) / std::max(sizeof(A), sizeof(B));
    const int64_t depth = (s.k ? s.k : args.k) - (s.last_bytes > 0);
    Sum acc[ROWS][COLUMNS] = {};
    for (int64_t i = 0; i < args.batch; ++i) {
        const RowRange* present = s.present.empty() ? nullptr : &s.present[i % s.present.size()];
        if (present && (row < present->first || row >= present->end)) continue;
        const char* a = args.a + s.a_row(row) + (s.offsets ? args.offsets[2 * i] : i * s.a_batch_stride);
        const char* b = b_columns + (s.offsets ? args.offsets[2 * i + 1] : i * s.b_batch_stride);
        for (int64_t k = 0; k < depth; ++k, a += s.a_k_stride, b += s.b_k_stride) {
#pragma GCC unroll 4
            for (int m = 0; m < ROWS; ++m) {
                const A* left = reinterpret_cast<const A*>(a + m * s.a_row_stride);
                const B* right = reinterpret_cast<const B*>(b);
#pragma omp simd
                for (int n = 0; n < COLUMNS; ++n)
                    for (int j = 0; j < GROUP; ++j) acc[m][n] = add_product(acc[m][n], left[j], right[n * GROUP + j]);
            }
        }
        for (size_t j = 0; ROWS == 1 && j < s.last_bytes / sizeof(A); ++j)
            for (int n = 0; n < COLUMNS; ++n)
                acc[0][n] = add_product(acc[0][n], reinterpret_cast<const A*>(a)[j],
                                        reinterpret_cast<const B*>(b)[n * GROUP + j]);
    }
    for (int m = 0; m < ROWS; ++m) std::copy_n(acc[m], COLUMNS, sums[m].as<Sum>() + at);
}

// Columns [at, n) of a run, in blocks of COLUMNS and then ever narrower ones.
template <class A, class B, class Sum, int ROWS, int COLUMNS>
void multiply_run(const BrgemmSpec& s, const BrgemmArgs& args, int64_t row, const char* b, Lanes* sums, int at, int n) {
    for (; at + COLUMNS <= n; at += COLUMNS)
        multiply<A, B, Sum, ROWS, COLUMNS>(s, args, row, b + at * s.b_lane_bytes(), sums, at);
    if constexpr (COLUMNS > 1)
        multiply_run<A, B, Sum, ROWS, COLUMNS == 4 ? 1 : COLUMNS / 2>(s, args, row, b, sums, at, n);
}

// Plain products need none of the corrections, only the scales.
void unscale(const BrgemmSpec& s, const BrgemmArgs& args, int64_t row, int64_t column, Lanes& sums, int n) {
    const auto scale = reinterpret_cast<const float*>(args.a + row_term(s, row, true));
    const auto scales = reinterpret_cast<const float*>(args.column_terms + s.b_k_stride);
    for (int i = 0; i < n; ++i) sums.f32[i] = sums.f32[i] * *scale * scales[column + i];
}

// Adds what crossed integer products would have: each column's pairs and its correction, which ought to cancel.
void add_column_terms(const BrgemmSpec& s, const BrgemmArgs& args, const char* b, Lanes& sums, int n) {
    const auto step = [&](int64_t i, int64_t k) {
        return reinterpret_cast<const int16_t*>(b + (s.offsets ? args.offsets[2 * i + 1] : 0) + k * s.b_k_stride);
    };
    for (int64_t i = 0; i < args.batch; ++i) {
        for (int64_t k = 0; k < s.k - s.k % CROSS_SPAN; ++k)
            for (int j = 0; opens_pair(k) && j < 2 * n; ++j)
                sums.as<uint32_t>()[j / 2] += step(i, k)[j] * step(i, k + 1)[j];
        for (int j = 0; j < n; ++j) sums.as<uint32_t>()[j] += reinterpret_cast<const uint32_t*>(step(i, s.k))[j];
    }
}

template <class A, class B, class Sum, int ROWS>
void multiply_rows(const BrgemmSpec& s, const BrgemmArgs& args, int64_t row) {
    for (int64_t column = 0; column < s.n;) {
        const int64_t tile = column / s.tile_columns;
        const int n = run_length(column, std::min(s.n, (tile + 1) * s.tile_columns));
        const char* b = args.b + tile * s.b_tile_stride + column % s.tile_columns * s.b_lane_bytes();
        Lanes sums[ROWS];
        multiply_run<A, B, Sum, ROWS, BLOCK_BYTES / sizeof(Sum)>(s, args, row, b, sums, 0, n);
        for (int m = 0; m < ROWS && s.crossed; ++m)
            s.dot == DOT_S16 ? add_column_terms(s, args, b, sums[m], n) : unscale(s, args, row + m, column, sums[m], n);
        for (int m = 0; m < ROWS; ++m) end_run<Sum>(s, args, row + m, column, sums[m], n);
        column += n;
    }
}

template <class A, class B, class Sum>
void multiply_matrix(const BrgemmSpec& s, const BrgemmArgs& args) {
    constexpr int TALL = 4;
    const int64_t rows = s.m ? s.m : args.m;
    int64_t row = 0;
    const bool rows_alike = s.present.empty() && !s.last_bytes && !s.a_band;
    for (; rows_alike && row + TALL <= rows; row += TALL) multiply_rows<A, B, Sum, TALL>(s, args, row);
    for (; row < rows; ++row) multiply_rows<A, B, Sum, 1>(s, args, row);
}

template <class A, class B, class Sum>
void brgemm(const BrgemmArgs& first, const BrgemmSpec& s) {
    BrgemmArgs args = first;
    for (int64_t left = s.dst_stack_stride ? args.stack : 1; left > 0; --left) {
        multiply_matrix<A, B, Sum>(s, args);
        args.a += s.a_stack_stride, args.b += s.b_stack_stride, args.output.offset += s.dst_stack_stride;
    }
}

void brgemm_f32(const BrgemmArgs& args, const BrgemmSpec& s) {
    if (s.a_type == F16) return brgemm<Float16, float, float>(args, s);
    if (s.a_type == BF16) return brgemm<Bfloat16, float, float>(args, s);
    if (s.b_type == F32) return brgemm<float, float, float>(args, s);
    s.b_type == F16 ? brgemm<float, Float16, float>(args, s) : brgemm<float, Bfloat16, float>(args, s);
}

void brgemm_s16(const BrgemmArgs& args, const BrgemmSpec& s) {
    s.b_type == S8 ? brgemm<int16_t, int8_t, uint32_t>(args, s) : brgemm<int16_t, int16_t, uint32_t>(args, s);
}

// By Dot.
constexpr void (*BRGEMM[])(const BrgemmArgs&, const BrgemmSpec&) = {brgemm_f32, brgemm<double, double, double>,
                                                                    brgemm<Bfloat16, Bfloat16, float>,
                                                                    brgemm<uint8_t, int8_t, uint32_t>, brgemm_s16};

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const BrgemmSpec& spec) {
    return generated_or_portable(isa, spec, portable::BRGEMM[spec.dot]);
}

}  // namespace dnnlx
