"""Problems for the brgemm kernel."""

import numpy as np
from helpers import full_range, guarded, poisoned, small_integers

from dnnlx._core import cpu
from dnnlx._core.dtypes import S32
from dnnlx._core.kernels import BrgemmSpec, Dot, plain_store
from dnnlx._core.products import tile_rows

from .calls import call, lanes


def has_instruction(dot):
    return {Dot.BF16: cpu.machine().has("avx512_bf16"), Dot.U8S8: cpu.machine().vnni}.get(dot, True)


def prefetch_runs(array):
    """A list with a run for each row, between the two empty ones."""
    runs = np.zeros((len(array) + 2, 3), np.int64)
    runs[1:-1, :2] = array.ctypes.data + np.arange(len(array))[:, None] * array.strides[0] + [0, array[0].nbytes]
    runs[:, 2] = runs.ctypes.data + np.minimum(np.arange(len(runs)) + 1, len(array) + 1) * runs.strides[0]
    return runs


class Product:
    """Random operands against guard pages, their spec and their exact sums. k counts groups."""

    def __init__(self, dot, m, n, k, batch=1, vectors=2, side="end", column_major=False, b_type=None):
        rng = np.random.default_rng([dot, m, n, k])
        draw = full_range if dot.sum_dtype == S32 else small_integers
        a, b = (
            draw(rng, (batch, m, k, dot.group), dot.a_dtype),
            draw(rng, (batch, k, n, dot.group), b_type or dot.b_dtype),
        )
        self.terms = np.einsum("imkg,ikng->imn", a.astype(np.int64), b.astype(np.int64))
        self.sums = self.terms.sum(0).astype(dot.sum_dtype)
        self.a = guarded(a.swapaxes(1, 2).copy().swapaxes(1, 2) if column_major else a, side)
        self.b, self.side = guarded(b, side), side
        columns, size = vectors * lanes(dot.sum_dtype), dot.sum_dtype.itemsize
        self.spec = BrgemmSpec(
            *(dot, m, n, k, tile_rows(cpu.machine(), dot, vectors), columns),
            *(self.a.strides[1], self.a.strides[2] if column_major else size, n * size, columns * size),
            plain_store(dot.sum_dtype, dot.sum_dtype, n),
            a_batch_stride=self.a.strides[0],
            b_batch_stride=self.b.strides[0],
        )

    def run(self, changes=None, dst=None, **args):
        spec = self.spec._replace(**changes or {})
        dst = poisoned(self.sums.shape, spec.epilogue.dst_type, self.side) if dst is None else dst
        args = {"a": self.a, "b": self.b, "batch": len(self.a), "generated": has_instruction(spec.dot)} | args
        return call(spec, dst, **args)

    def pack_b(self):
        """Turns B into panels whose last vector is padded, with NaN where the type has one."""
        (batch, k, n, group), width = self.b.shape, self.spec.tile_columns
        padded = np.array(poisoned((batch, k, n + -n % width, group), self.b.dtype))
        padded[:, :, :n] = self.b
        self.b = guarded(padded.reshape(batch, k, -1, width * group).swapaxes(1, 2).copy(), self.side)
        strides = dict(zip(("b_batch_stride", "b_tile_stride", "b_k_stride"), self.b.strides, strict=False))
        self.spec = self.spec._replace(b_padded=True, **strides)
        return self
