"""Checks the arguments of the matrix functions. The fast path and the reference both start from a `Problem`."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from .._core import checks
from .._core.arrays import TensorDesc
from .._core.dtypes import F32, S8, S32, U8, DType, is_integer, product_types
from .._core.epilogue import Epilogue, Reach, Result
from .._core.values import QUANT_FIELDS, PostOp, Quant

MOST_AXES = 32  # that np.broadcast_shapes takes


class Along(IntEnum):
    """How a zero point varies."""

    ABSENT = 0
    NOTHING = 1
    LINES = 2  # the rows of a, or the columns of b
    K = 3  # in brdgmm, the columns of a


class BrgemmHints(NamedTuple):
    """Choices that change a `Brgemm`'s speed and never its result. None leaves one to the plan.

    Sizes are rounded to what the CPU can do.
    """

    tile_rows: int | None = None  # of the sums held in registers
    tile_columns: int | None = None
    block_rows: int | None = None  # of the part of the result that a thread takes at a time
    block_columns: int | None = None
    loop_order: str | None = None  # "mn" walks the blocks along rows, "nm" down columns
    prefetch: bool | None = None  # the result and the operands that lie like it
    non_temporal: bool | None = None  # an aligned result bypasses the cache
    unroll_batch: int | None = None


class Problem(NamedTuple):
    a: TensorDesc
    b: TensorDesc
    m: int
    n: int
    k: int
    stack: tuple[int, ...]
    sums: DType
    a_zero_point: Along
    b_zero_point: Along
    epilogue: Epilogue
    out: TensorDesc | None
    fpmath: str = "strict"
    batch: int | None = None  # None in matmul
    diagonal: bool = False
    c: TensorDesc | None = None
    alpha: float = 1
    beta: float = 1
    skips_rows: bool = False
    masks_rows: bool = False
    hints: BrgemmHints = BrgemmHints()

    @property
    def exact_factors(self) -> bool:
        """Whether alpha * sum + beta * c stays in int32."""
        return self.sums == S32 and _are_integers(self.alpha, self.beta, self.c)


def _are_integers(alpha: float, beta: float, c: TensorDesc | None) -> bool:
    factors = (alpha,) if c is None else (alpha, beta)
    return all(float(f).is_integer() and abs(f) < 2**31 for f in factors) and (c is None or c.dtype.kind in "iub")


def _factor(value: Any, name: str) -> float:
    if not math.isfinite(number := checks.real(value, name)):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return number


def _optional(value: Any, name: str) -> TensorDesc | None:
    return None if value is None else TensorDesc.in_place(value, name)


def _along(quant: Quant | None, name: str, shapes: dict[tuple[int, ...], Along]) -> Along:
    if quant is None or (value := quant.values[QUANT_FIELDS.index(name)]) is None:
        return Along.ABSENT
    if isinstance(value, float):
        return Along.NOTHING
    shape = value.shape[-2:] if math.prod(value.shape[:-2]) == 1 else value.shape
    if shape not in shapes:
        raise ValueError(f"{name} must be a scalar or have shape {' or '.join(map(str, shapes))}; got {value.shape}")
    return shapes[shape]


def _zero_points(quant: Quant | None, m: int, n: int, k: int, diagonal: bool = False) -> tuple[Along, Along]:
    of_a: dict[tuple[int, ...], Along] = {(m, 1): Along.LINES, (1, n if diagonal else k): Along.K}
    of_b: dict[tuple[int, ...], Along] = {(n,): Along.LINES, (1, n): Along.LINES}
    if diagonal:
        of_a[(n,)] = Along.K
    else:
        of_b[k, 1] = Along.K
    return _along(quant, "src_zero_point", of_a), _along(quant, "weight_zero_point", of_b)


def matmul_problem(
    a: Any, b: Any, bias: Any, post_ops: tuple[PostOp, ...], quant: Quant | None, dtype: Any, out: Any, fpmath: Any
) -> Problem:
    a, b, out = TensorDesc.in_place(a, "a"), TensorDesc.in_place(b, "b"), _optional(out, "out")
    if not a.ndim or not b.ndim:
        raise ValueError(f"a and b must have at least one axis, got shapes {a.shape} and {b.shape}")
    if max(a.ndim, b.ndim) > MOST_AXES:
        raise ValueError(f"a and b may have at most {MOST_AXES} axes, got {a.ndim} and {b.ndim}")
    rows, k, columns = a.shape[-2:-1], a.shape[-1], b.shape[-1:] if b.ndim > 1 else ()
    if b.shape[-2:][0] != k:
        raise ValueError(f"b must have {k} rows, one for each column of a; got shapes {a.shape} and {b.shape}")
    try:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of a and b must broadcast, got shapes {a.shape} and {b.shape}") from None
    m, n, shape = math.prod(rows), math.prod(columns), (*stack, *rows, *columns)
    channels, channel_axis = (shape[-1], len(shape) - 1) if rows or columns else (1, None)
    sums, default = product_types(a.dtype, b.dtype)
    result = Result(shape, tuple(range(len(shape))), channels, channel_axis, is_matrix=True)
    epilogue = Epilogue(
        result, sums, default, bias=bias, post_ops=post_ops, quant=quant, dtype=dtype, out=out, products=True
    )
    if not (rows and columns):  # what the epilogue took for rows is an axis of the stack
        epilogue.slots = [s._replace(reach=Reach.FULL) if s.reach == Reach.ROW else s for s in epilogue.slots]
    return Problem(a, b, m, n, k, stack, sums, *_zero_points(quant, m, n, k), epilogue, out, _fpmath(fpmath))


def _fpmath(fpmath: Any) -> str:
    return checks.choice(fpmath, "fpmath", ("strict", "bf16"))


def _batch_of(value: Any, name: str) -> TensorDesc | None:
    """A sequence is described as a batch of terms like its first. None for an empty one, which tells nothing."""
    if not isinstance(value, (list, tuple)):
        return TensorDesc.in_place(value, name)
    if not value:
        return None
    first = TensorDesc.in_place(value[0], f"{name}[0]")
    for number, term in enumerate(value[1:], 1):
        other = TensorDesc.of(term, f"{name}[{number}]")
        if other.shape != first.shape:
            raise ValueError(f"each term of {name} must have shape {first.shape}, got {other.shape} at {number}")
        if other.dtype != first.dtype:
            raise TypeError(f"each term of {name} must have type {first.dtype}, got {other.dtype} at {number}")
    if first.repeats:  # the others need not repeat
        first = first.stored_as()
    order = (0, *(axis + 1 for axis in first.order))
    strides = (first.nbytes // first.dtype.itemsize, *first.strides)
    return TensorDesc((len(value), *first.shape), first.dtype, order, strides)


def _batches(a: Any, b: Any, like: TensorDesc | None, diagonal: bool) -> tuple[TensorDesc, TensorDesc]:
    a, b = _batch_of(a, "a"), _batch_of(b, "b")
    if a is None or b is None:
        if like is None or like.ndim != 2:
            raise ValueError("an empty sequence does not tell the result's shape; give a 2-D c or out, or 3-D arrays")
        m, n = like.shape
        a_type, b_type = (U8, S8) if is_integer(like.dtype) else (like.dtype, like.dtype)
        a = a or TensorDesc((0, m, n if diagonal else 0), a_type)
        b = b or TensorDesc((0, n) if diagonal else (0, a.shape[-1], n), b_type)
    if diagonal and (a.ndim != 3 or b.shape != (a.shape[0], a.shape[2])):
        raise ValueError(f"a must have shape (batch, M, N) and b (batch, N); got {a.shape} and {b.shape}")
    if not diagonal and not (
        a.ndim in (3, 4) and b.ndim in (3, 4) and (a.shape[0], a.shape[-1]) == (b.shape[0], b.shape[1])
    ):
        raise ValueError(
            f"a must have shape (batch, M, K) and b (batch, K, N), where M and N may each be split over two axes; "
            f"got {a.shape} and {b.shape}"
        )
    return a, b


def _hints(hints: Any) -> BrgemmHints:
    if hints is None:
        return BrgemmHints()
    if not isinstance(hints, BrgemmHints):
        raise TypeError(f"hints must be a dnnlx.BrgemmHints or None, got {hints!r}")
    for name, value in hints._asdict().items():
        if value is None:
            continue
        if name == "loop_order":
            checks.choice(value, name, ("mn", "nm"))
        elif name not in ("prefetch", "non_temporal"):
            checks.integer(value, name)
        elif not isinstance(value, bool):
            raise TypeError(f"{name} must be True, False or None, got {value!r}")
    return hints


def batch_problem(
    a: Any,
    b: Any,
    bias: Any,
    post_ops: tuple[PostOp, ...],
    quant: Quant | None,
    dtype: Any,
    out: Any,
    *,
    diagonal: bool,
    c: Any,
    skips_rows: bool,
    masks_rows: bool = False,
    alpha: Any = 1,
    beta: Any = 1,
    fpmath: Any = "strict",
    finishes: bool = True,
    hints: Any = None,
) -> Problem:
    """Of brgemm or brdgmm. Unless it `finishes`, the result is alpha * sum + beta * c, in the type of the sums."""
    alpha, beta, c, out = _factor(alpha, "alpha"), _factor(beta, "beta"), _optional(c, "c"), _optional(out, "out")
    a, b = _batches(a, b, c or out, diagonal)
    m = math.prod(a.shape[1:-1])
    n, k = (a.shape[2], 1) if diagonal else (math.prod(b.shape[2:]), b.shape[1])
    if c and c.shape != (m, n):
        raise ValueError(f"c must have the result's shape {m, n}, got {c.shape}")
    sums, default = product_types(a.dtype, b.dtype)
    default = default if finishes else sums
    if sums == S32 and not _are_integers(alpha, beta, c if beta else None):
        default = F32
    result = Result((m, n), (0, 1), n, 1, is_matrix=True)
    if finishes:
        epilogue = Epilogue(
            result, sums, default, bias=bias, post_ops=post_ops, quant=quant, dtype=dtype, out=out, products=True
        )
    else:
        epilogue = Epilogue(result, sums, default, dtype=default, out=out, products=True)
    problem = Problem(a, b, m, n, k, (), sums, *_zero_points(quant, m, n, k, diagonal), epilogue, out, _fpmath(fpmath))
    return problem._replace(
        batch=a.shape[0],
        diagonal=diagonal,
        c=c if beta else None,
        alpha=alpha,
        beta=beta,
        skips_rows=skips_rows,
        masks_rows=masks_rows,
        hints=_hints(hints),
    )
