"""Steps that a call applies to its result before storing it, as in `post_ops=[post.add(skip), post.relu()]`.

`x` is the value so far. An operand is a scalar, a 1-D array with one value for each channel (column), or an array that
broadcasts to the result; a quantized one stands for `scale * (operand - zero_point)`.
"""

import math
from functools import cache

from numpy.typing import ArrayLike, DTypeLike

from ._core.checks import choice, real
from ._core.dtypes import real_dtype
from ._core.values import PostOp, binary, checked_scale, checked_zero_point

_plain = cache(PostOp)  # a post-op without values is made once


def relu(slope: float = 0) -> PostOp:
    """`x` where it is positive, else `slope * x`."""
    return PostOp("leaky_relu", (slope,)) if (slope := real(slope, "slope")) else _plain("relu")


def clip(lo: float | None, hi: float | None) -> PostOp:
    """`x` limited to the range from `lo` to `hi`; None sets no limit."""
    lo, hi = -math.inf if lo is None else real(lo, "lo"), math.inf if hi is None else real(hi, "hi")
    if not lo <= hi:
        raise ValueError(f"lo must not exceed hi, got {lo} and {hi}")
    return PostOp("clip", (lo, hi))


def linear(a: float, b: float) -> PostOp:
    """`a * x + b`, rounded once."""
    return PostOp("linear", (real(a, "a"), real(b, "b")))


def pow(p: float) -> PostOp:
    """`x ** p`. As in NumPy, the powers 2 and 0.5 are `square()` and `sqrt()`."""
    p = real(p, "p")
    if not -1e38 < p < 1e38:
        raise ValueError(f"p must be finite in float32, got {p}")
    return square() if p == 2 else sqrt() if p == 0.5 else PostOp("pow", (p,))


def elu(alpha: float = 1) -> PostOp:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return PostOp("elu", (real(alpha, "alpha"),))


def gelu(approximate: str = "none") -> PostOp:
    """`x` times the normal distribution function of `x`, or with "tanh", PyTorch's approximation to that."""
    return _plain("gelu" if choice(approximate, "approximate", ("none", "tanh")) == "none" else "gelu_tanh")


def abs() -> PostOp:
    """`|x|`."""
    return _plain("abs")


def square() -> PostOp:
    """`x * x`."""
    return _plain("square")


def sqrt() -> PostOp:
    """The square root of `x`."""
    return _plain("sqrt")


def exp() -> PostOp:
    """`e ** x`."""
    return _plain("exp")


def log() -> PostOp:
    """The natural logarithm of `x`."""
    return _plain("log")


def tanh() -> PostOp:
    """The hyperbolic tangent of `x`."""
    return _plain("tanh")


def sigmoid() -> PostOp:
    """`1 / (1 + exp(-x))`."""
    return _plain("sigmoid")


def softplus() -> PostOp:
    """`log(1 + exp(x))`."""
    return _plain("softplus")


def silu() -> PostOp:
    """`x * sigmoid(x)`."""
    return _plain("silu")


def mish() -> PostOp:
    """`x * tanh(softplus(x))`."""
    return _plain("mish")


def hardsigmoid() -> PostOp:
    """`clip(x + 3, 0, 6) / 6`."""
    return _plain("hardsigmoid")


def hardswish() -> PostOp:
    """`x * hardsigmoid(x)`."""
    return _plain("hardswish")


def round() -> PostOp:
    """The integer nearest to `x`, ties going to the even one."""
    return _plain("round")


def add(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """`x + operand`."""
    return binary("add", operand, scale, zero_point)


def sub(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """`x - operand`."""
    return binary("sub", operand, scale, zero_point)


def mul(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """`x * operand`."""
    return binary("mul", operand, scale, zero_point)


def div(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """`x / operand`."""
    return binary("div", operand, scale, zero_point)


def minimum(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """The lesser of `x` and `operand`; NaN if either is."""
    return binary("minimum", operand, scale, zero_point)


def maximum(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """The greater of `x` and `operand`; NaN if either is."""
    return binary("maximum", operand, scale, zero_point)


def prelu(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """`x` where it is positive, else `operand * x`."""
    return binary("prelu", operand, scale, zero_point)


def gt(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """1 where `x > operand`, else 0."""
    return binary("gt", operand, scale, zero_point)


def ge(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """1 where `x >= operand`, else 0."""
    return binary("ge", operand, scale, zero_point)


def lt(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """1 where `x < operand`, else 0."""
    return binary("lt", operand, scale, zero_point)


def le(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """1 where `x <= operand`, else 0."""
    return binary("le", operand, scale, zero_point)


def eq(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """1 where `x == operand`, else 0."""
    return binary("eq", operand, scale, zero_point)


def ne(operand: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """1 where `x != operand`, else 0."""
    return binary("ne", operand, scale, zero_point)


def relu_backward(y: ArrayLike, *, scale: ArrayLike | None = None, zero_point: ArrayLike | None = None) -> PostOp:
    """Zero where `y <= 0`, else `x`: the gradient through a ReLU whose input or output was `y`."""
    return binary("relu_backward", y, scale, zero_point)


def sum(scale: float = 1, zero_point: int = 0, dtype: DTypeLike | None = None) -> PostOp:
    """Adds `scale * (out - zero_point)`, with what `out` held read as `dtype`."""
    scale, zero = real(scale, "scale"), checked_zero_point(real(zero_point, "zero_point") or None, "zero_point")
    read_as = None if dtype is None else real_dtype(dtype, "dtype")
    return PostOp("sum", (None, None if scale == 1 else checked_scale(scale, "scale"), zero), True, read_as)
