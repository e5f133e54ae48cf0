"""The references of `matmul`, `brgemm` and `brdgmm`."""

import copy
import math
from typing import Any

import numpy as np

from .._core.arrays import TensorDesc, as_array
from .._core.dtypes import F32, S32
from .._gemm.descriptors import BrdgmmDesc, BrgemmDesc, MatmulDesc
from .._gemm.primitives import Brdgmm, Brgemm, Matmul
from .._gemm.problem import Problem
from .epilogue import wrapped
from .frame import Array, Call, Sums, answer, largest, oracle, widened
from .gemm_loops import add_product, add_scaled


def _wide(problem: Problem) -> type:
    return np.int64 if problem.sums == S32 else np.float64


def _less(matrix: Array, zero_point: Any) -> Array:
    return np.ascontiguousarray(matrix - np.reshape(zero_point, np.shape(zero_point)[-2:]))


def _typical(values: Array) -> float:
    """The root mean square of the finite values."""
    top = largest(values) or 1
    return top * math.sqrt(np.sum(np.square(values / top), where=np.isfinite(values)) / max(values.size, 1))


@oracle(Matmul)
def matmul_sums(call: Call) -> Sums:
    p = call.desc.problem
    a, b = (widened(value, _wide(p)) for value in call.inputs)
    a = _less(a.reshape(*a.shape[:-2], p.m, p.k), call.quant.src_zero_point)
    b = _less(b.reshape(*b.shape[:-2], p.k, p.n), call.quant.weight_zero_point)
    magnitude = _typical(a) * _typical(b) * math.sqrt(p.k)
    a, b = np.broadcast_to(a, (*p.stack, p.m, p.k)), np.broadcast_to(b, (*p.stack, p.k, p.n))
    sums: Array = np.zeros((*p.stack, p.m, p.n), _wide(p))
    for index in np.ndindex(p.stack):
        add_product(sums[index], a[index], b[index], 0, p.m)
    return Sums(sums, magnitude=magnitude)


def _terms(value: Any, batch: TensorDesc, offsets: Array | None, wide: type) -> list[Array]:
    if offsets is None:
        return [widened(term, wide) for term in (value if isinstance(value, (list, tuple)) else as_array(value, "a"))]
    memory = widened(as_array(value, "a base").transpose(TensorDesc.of(value).order), wide).ravel()
    within = np.tensordot(batch.strides[1:], np.indices(batch.shape[1:]), 1)
    return [memory[offset + within] for offset in offsets]


def _batch_sums(call: Call) -> Sums:
    p, (a, b, c, skip_rows, row_mask, offsets) = call.desc.problem, call.inputs
    columns = (None, None) if offsets is None else np.reshape(offsets, (-1, 2)).astype(np.int64).T
    a_terms, b_terms = _terms(a, p.a, columns[0], _wide(p)), _terms(b, p.b, columns[1], _wide(p))
    skips = [(0, 0)] * len(a_terms) if skip_rows is None else skip_rows
    sums: Array = np.zeros((p.m, p.n), _wide(p))
    magnitudes = []
    for left, right, (top, bottom) in zip(a_terms, b_terms, skips, strict=True):
        left = _less(left.reshape(p.m, p.n if p.diagonal else p.k), call.quant.src_zero_point)
        right = _less(right.reshape(p.k, p.n), call.quant.weight_zero_point)
        end = p.m - int(bottom)
        add_scaled(sums, left, right[0], top, end) if p.diagonal else add_product(sums, left, right, top, end)
        magnitudes.append(_typical(left[top:end]) * _typical(right) * math.sqrt(p.k))
    written = None if row_mask is None else widened(row_mask, bool)[:, None]
    return _with_c(p, sums, c)._replace(
        written=written, magnitude=abs(p.alpha) * math.hypot(*magnitudes, largest(sums))
    )


def _with_c(p: Problem, sums: Array, c: Any) -> Sums:
    if p.exact_factors:
        return Sums(int(p.alpha) * sums + (int(p.beta) * widened(c, np.int64) if p.c else 0))
    epilogue = p.epilogue
    if p.sums == S32:  # from here on the arithmetic is float32's
        sums, epilogue = wrapped(sums), copy.copy(epilogue)
        epilogue.sums = F32
    return Sums(p.alpha * sums + (p.beta * widened(c) if p.c else 0), epilogue=epilogue)


oracle(Brgemm)(_batch_sums)
oracle(Brdgmm)(_batch_sums)


def matmul(a: Any, b: Any, bias: Any = None, *, out: Any = None, **options: Any) -> Any:
    """As `dnnlx.matmul`."""
    result = answer(matmul_sums, MatmulDesc(a, b, bias, out=out, **options), a, b, bias=bias, out=out)
    return result[()] if out is None and not result.ndim else result


def brgemm(a: Any, b: Any, bias: Any = None, *, c: Any = None, out: Any = None, **options: Any) -> Any:
    """As `dnnlx.brgemm`."""
    desc = BrgemmDesc(a, b, bias, c=c, out=out, **options)
    inputs = (a, b, c, desc.arguments["skip_rows"], desc.arguments["row_mask"], None)
    return answer(_batch_sums, desc, *inputs, bias=bias, out=out)


def brdgmm(a: Any, b: Any, bias: Any = None, *, c: Any = None, out: Any = None, **options: Any) -> Any:
    """As `dnnlx.brdgmm`."""
    desc = BrdgmmDesc(a, b, bias, c=c, out=out, **options)
    return answer(_batch_sums, desc, a, b, c, desc.arguments["skip_rows"], None, None, bias=bias, out=out)
