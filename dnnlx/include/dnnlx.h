/* dnnlx.Brgemm as a microkernel for C, C++, Cython and Numba. There is nothing to link against.
 *
 * Given `primitive = dnnlx.Brgemm(desc)` in Python, `primitive.address` is a dnnlx_brgemm_function. It computes
 *
 *     out = epilogue(alpha * sum_i a[i] @ b[i] + beta * c)
 *
 * on the calling thread, in that thread's floating-point mode. It needs no GIL, allocates nothing and checks nothing.
 * Any number of threads may call it at once, each with its own scratch memory, for as long as the primitive lives.
 *
 * Shapes, types, strides, alpha, beta, scales and zero points are the descriptor's. `c` and every post-op operand that
 * varies over both rows and columns have the strides of `out`, counted in elements.
 */
#ifndef DNNLX_H
#define DNNLX_H

#include <stdint.h>

/* Every field is 8 bytes wide. Set those that you do not use to 0. */
typedef struct {
    const void* handle; /* primitive.handle */
    void* scratch;      /* primitive.scratch_bytes of memory, aligned to 8 bytes; 64 is faster */
    const void* a;      /* the first element of a[0] */
    const void* b;
    const int64_t* offsets; /* null for the descriptor's batch strides, or `batch` pairs of bytes to add to a and b;
                               with a and b null, the pairs are addresses */
    int64_t batch;          /* any number of terms, 0 included */
    const void* c;          /* if the descriptor has one; it may be `out` */
    void* out;
    const void* bias;                 /* if the descriptor has one */
    const void* const* post_operands; /* null, or for each post-op its array operand; a null one is the descriptor's */
    const int64_t* skip_rows;         /* null, or if the descriptor has skip_rows, `batch` pairs (top, bottom) */
    const uint8_t* row_mask;          /* null, or if the descriptor has a row_mask, M flags */
} dnnlx_brgemm_args;

typedef void (*dnnlx_brgemm_function)(const dnnlx_brgemm_args* args);

#endif
