"""Steps that a call applies to its result before storing it, as in `post_ops=[post.add(skip), post.relu()]`."""

from numbers import Real
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from ._core.arrays import as_array
from ._core.dtypes import real_dtype
from ._core.values import PostOp, checked_scale, checked_zero_point

_RELU = PostOp("relu")


def _number(value: Any, name: str) -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    return float(value)


def _binary(name: str, operand: ArrayLike, scale: ArrayLike | None, zero_point: ArrayLike | None) -> PostOp:
    value = float(operand) if isinstance(operand, (int, float)) else as_array(operand, "operand")
    return PostOp(name, (value, checked_scale(scale, "scale"), checked_zero_point(zero_point, "zero_point")), True)


def relu(slope: float = 0) -> PostOp:
    """`x` where it is positive, else `slope * x`."""
    return PostOp("leaky_relu", (slope,)) if (slope := _number(slope, "slope")) else _RELU


def clip(lo: float, hi: float) -> PostOp:
    """`x` limited to the range from `lo` to `hi`."""
    lo, hi = _number(lo, "lo"), _number(hi, "hi")
    if not lo <= hi:
        raise ValueError(f"lo must not exceed hi, got {lo} and {hi}")
    return PostOp("clip", (lo, hi))


def add(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """`x + operand`."""
    return _binary("add", operand, scale, zero_point)


def sum(scale: float = 1, zero_point: int = 0, dtype: DTypeLike | None = None) -> PostOp:
    """Adds `scale * (out - zero_point)`, with what `out` held read as `dtype`."""
    scale, zero = _number(scale, "scale"), checked_zero_point(_number(zero_point, "zero_point") or None, "zero_point")
    read_as = None if dtype is None else real_dtype(dtype, "dtype")
    return PostOp("sum", (None, None if scale == 1 else scale, zero), True, read_as)
