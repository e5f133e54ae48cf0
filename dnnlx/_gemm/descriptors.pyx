"""The descriptors of the matrix family, and the checks of the tables that descriptors and calls bring."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from .._core.arrays cimport TensorDesc, as_array, data_of

import numpy as np

from .problem import batch_problem, matmul_problem

cnp.import_array()


cdef class ProductDesc(Descriptor):
    def _describe(self, problem, bias, **options):
        self.problem = problem
        bias = None if bias is None else TensorDesc.of(bias, "bias")
        dst = problem.epilogue.dst
        out = None if problem.out == TensorDesc(dst.shape, dst.dtype) else problem.out
        self._end(problem.epilogue, a=problem.a, b=problem.b, bias=bias, **options, dtype=dst.dtype, out=out)


@cython.final
cdef class MatmulDesc(ProductDesc):
    """The problem of `matmul`, with an array or a `TensorDesc` for each tensor."""

    def __init__(self, a, b, bias=None, *, fpmath="strict", post_ops=(), quant=None, dtype=None, out=None):
        self._begin(post_ops, quant)
        problem = matmul_problem(a, b, bias, self.post_ops, quant, dtype, out, fpmath)
        self._describe(problem, bias, fpmath=fpmath)


@cython.final
cdef class BrgemmDesc(ProductDesc):
    """The problem of `brgemm`, with an array or a `TensorDesc` for each tensor.

    With `epilogue=False` the result is `alpha * sum + beta * c`, in the type of the sums. `hints` is a `BrgemmHints`.
    """

    def __init__(
        self, a, b, bias=None, *, c=None, alpha=1.0, beta=1.0, skip_rows=None, row_mask=None, fpmath="strict",
        epilogue=True, hints=None, post_ops=(), quant=None, dtype=None, out=None,
    ):
        self._begin(post_ops, quant)
        c = None if c is None else TensorDesc.in_place(c, "c")
        p = batch_problem(
            a, b, bias, self.post_ops, quant, dtype, out, diagonal=False, c=c, skips_rows=skip_rows is not None,
            masks_rows=row_mask is not None, alpha=alpha, beta=beta, fpmath=fpmath, finishes=as_flag(epilogue),
            hints=hints,
        )
        row_mask = None if row_mask is None else tuple(checked_row_mask(row_mask, p.m).tolist())
        self._describe(
            p, bias, c=c, alpha=p.alpha, beta=p.beta, skip_rows=frozen_skip_rows(skip_rows, p),
            row_mask=row_mask, fpmath=fpmath, epilogue=bool(epilogue), hints=hints,
        )


@cython.final
cdef class BrdgmmDesc(ProductDesc):
    """The problem of `brdgmm`, with an array or a `TensorDesc` for each tensor."""

    def __init__(
        self, a, b, bias=None, *, c=None, skip_rows=None, fpmath="strict", post_ops=(), quant=None, dtype=None, out=None
    ):
        self._begin(post_ops, quant)
        c = None if c is None else TensorDesc.in_place(c, "c")
        p = batch_problem(
            a, b, bias, self.post_ops, quant, dtype, out, diagonal=True, c=c, skips_rows=skip_rows is not None,
            fpmath=fpmath,
        )
        self._describe(p, bias, c=c, skip_rows=frozen_skip_rows(skip_rows, p), fpmath=fpmath)


cdef bint as_flag(epilogue) except -1:
    if epilogue is not True and epilogue is not False and not isinstance(epilogue, np.bool_):
        raise TypeError(f"epilogue must be True or False, got {epilogue!r}")
    return epilogue


# Tables are private copies, which no other thread can change once they are checked.

cdef cnp.ndarray pairs(value, str name, str meaning):
    cdef cnp.ndarray array = as_array(value, name)
    cdef cnp.npy_intp size = cnp.PyArray_SIZE(array)
    if size and not cnp.PyArray_ISINTEGER(array):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if not (array.ndim == 2 and array.shape[1] == 2) and not (array.ndim == 1 and not size):
        raise ValueError(f"{name} must have shape (batch, 2), {meaning} for each term; got {(<object>array).shape}")
    return cnp.PyArray_FROM_OTF(
        array, cnp.NPY_INT64, cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_ENSURECOPY | cnp.NPY_ARRAY_FORCECAST
    )


cdef cnp.ndarray checked_skip_rows(skip_rows, int64_t batch, int64_t m):
    cdef cnp.ndarray table = pairs(skip_rows, "skip_rows", "(top, bottom)")
    cdef const int64_t* counts = <int64_t*>data_of(table)
    cdef int64_t i
    if table.shape[0] != batch:
        raise ValueError(f"skip_rows must have {batch} pairs, one for each term; got {table.shape[0]}")
    for i in range(2 * batch):
        if not 0 <= counts[i] <= m:
            raise ValueError(f"skip_rows must hold counts from 0 to M = {m}, got {counts[i]} for term {i // 2}")
    return table


cdef object frozen_skip_rows(skip_rows, problem):
    if skip_rows is None:
        return None
    return tuple(map(tuple, checked_skip_rows(skip_rows, problem.batch, problem.m).tolist()))


cdef cnp.ndarray checked_row_mask(row_mask, int64_t m):
    cdef cnp.ndarray mask = as_array(row_mask, "row_mask")
    if cnp.PyArray_SIZE(mask) and not cnp.PyArray_ISBOOL(mask):
        raise TypeError(f"row_mask must have type bool, got {mask.dtype}")
    if mask.ndim != 1 or mask.shape[0] != m:
        raise ValueError(f"row_mask must have shape ({m},), got {(<object>mask).shape}")
    return cnp.PyArray_NewCopy(mask, cnp.NPY_CORDER)
