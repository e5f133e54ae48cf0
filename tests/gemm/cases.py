"""Random operands in every layout, with data on which all arithmetic is exact."""

import numpy as np
from helpers import full_range, guarded, small_integers

import dnnlx
from dnnlx._core.dtypes import BF16, F16, F32, F64, S8, U8

TYPES = [(F32, F32), (F64, F64), (BF16, BF16), (F16, F16), (U8, S8), (S8, S8), (U8, U8), (S8, U8)]
TYPES += [(F32, S8), (BF16, F16), (F32, F64), (np.dtype(np.int64), np.dtype(bool))]


def type_id(types):
    return "-".join(map(str, types))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def is_bytes(types):
    return all(dtype in (U8, S8) for dtype in types)


def values(rng, shape, dtype, types):
    return full_range(rng, shape, dtype) if is_bytes(types) else small_integers(rng, shape, dtype)


def laid_out(rng, array):
    """The same values: against a guard page, column-major, with a leading dimension, reversed, or byte-swapped."""
    style = rng.integers(8)
    if style < 3 or not array.size or not array.ndim:
        return guarded(array, pick(rng, ["start", "end"])) if array.size else array
    if style == 3:
        order = rng.permutation(array.ndim)
        return guarded(array.transpose(order).copy()).transpose(np.argsort(order))
    if style == 4:
        return guarded(array.swapaxes(-1, -2).copy()).swapaxes(-1, -2) if array.ndim > 1 else array
    if style == 5 and array.dtype != BF16:
        return array.astype(array.dtype.newbyteorder())
    steps = [pick(rng, [1, 1, -1, 2]) if style == 7 else 1 for _ in array.shape]
    wide = np.zeros([extent * abs(step) + 3 for extent, step in zip(array.shape, steps, strict=True)], array.dtype)
    view = wide[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, array.shape))]
    view[...] = array
    return view


def zero_points(rng, m, n, k, diagonal=False):
    def one(shapes):
        shape = pick(rng, [None, (), *shapes])
        return None if shape is None else rng.integers(-3, 4, shape)

    if diagonal:
        return dnnlx.Quant(src_zero_point=one([(m, 1), (1, n)]), weight_zero_point=one([(n,)]))
    return dnnlx.Quant(src_zero_point=one([(m, 1), (1, k)]), weight_zero_point=one([None, None, (n,), (k, 1)]))


def extent(rng, most):
    return int(pick(rng, [1, rng.integers(1, 9), rng.integers(1, most), rng.integers(1, most)]))
