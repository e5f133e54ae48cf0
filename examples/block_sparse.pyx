"""A loop of one's own around the Brgemm microkernel: relu(A @ b + bias), for a block-sparse A.

Build it with

    CFLAGS="-I$(python -c 'import dnnlx; print(dnnlx.get_include())')" cythonize -i block_sparse.pyx
"""

from libc.stdint cimport int64_t

cimport dnnlx

import numpy as np

import dnnlx


def multiply(a, b, bias):
    """`a` is a scipy.sparse.bsr_array, and `b` and `bias` are dense. All are float32."""
    if a.shape[1] != len(b) or np.shape(bias) != np.shape(b)[1:]:
        raise ValueError(f"shapes {a.shape}, {np.shape(b)} and {np.shape(bias)} do not fit together")
    blocks, b, bias = [np.ascontiguousarray(array, np.float32) for array in (a.data, b, bias)]
    (height, width), n = a.blocksize, b.shape[1]
    result = np.empty((a.shape[0], n), np.float32)
    if not result.size or not blocks.size:
        return np.maximum(bias, np.zeros_like(result))

    # One call sums a row of blocks, each times the rows of b that it meets, and applies the epilogue.
    desc = dnnlx.BrgemmDesc(blocks[:1], b[None, :width], bias, post_ops=[dnnlx.post.relu()])
    primitive = dnnlx.Brgemm(desc)
    pairs = np.arange(len(blocks)) * blocks[0].nbytes, a.indices.astype(np.int64) * b[:width].nbytes
    cdef const int64_t[:, ::1] offsets = np.stack(pairs, axis=1)
    cdef const int64_t[::1] starts = a.indptr.astype(np.int64)
    cdef float[:, :, ::1] out = result.reshape(-1, height, n)
    cdef char[::1] scratch = np.empty(primitive.scratch_bytes + 1, np.int8)
    cdef const float[::1] first_block = blocks.ravel(), first_row = b.ravel(), biases = bias

    cdef dnnlx.BrgemmArgs args
    cdef dnnlx.BrgemmFunction brgemm = dnnlx.bind_brgemm(primitive, &args)
    cdef Py_ssize_t row
    args.a, args.b, args.bias, args.scratch = &first_block[0], &first_row[0], &biases[0], &scratch[0]
    with nogil:
        for row in range(out.shape[0]):
            args.offsets = &offsets[0, 0] + 2 * starts[row]
            args.batch = starts[row + 1] - starts[row]
            args.out = &out[row, 0, 0]
            brgemm(&args)
    return result
