"""Each post-op as a program: the one definition that the generated, portable and GPU back ends share.

A formula takes the value so far, the float type in which it runs, and its run-time values in the order of `dnnlx.post`.
"""

import math
from collections.abc import Callable
from decimal import Decimal

from . import polynomials
from .dtypes import DType
from .elementary import LIFT, exact_product, exp, exp_floor, expm1, lifted_exp, log, log1p, polynomial, power, split
from .program import Value, fma, if_equal, if_less, maximum, minimum, rint, sqrt, to_float

DROP = 2.0**-LIFT
LOWEST, HIGHEST = -(2**31), 2**31 - 1
PI = Decimal("3.141592653589793238462643383")


def add(x: Value, y: Value) -> Value:
    """Integers saturate."""
    if x.integer and y.integer:
        x = minimum(maximum(x, LOWEST - minimum(y, 0)), HIGHEST - maximum(y, 0))
    return x + y


def subtract(x: Value, y: Value) -> Value:
    """Integers saturate."""
    if x.integer and y.integer:
        x = minimum(maximum(x, LOWEST + maximum(y, 0)), HIGHEST + minimum(y, 0))
    return x - y


def _keeping_nan(x: Value, result: Value) -> Value:
    """min and max pass on a NaN only from their second term."""
    return result if result.integer else if_equal(x, x, result, x)


def _lifted_decay(x: Value, real: DType) -> Value:
    """2 ** LIFT * exp(-|x|), which never overflows."""
    return lifted_exp(maximum(exp_floor(real), -abs(x)), real)


def _tanh(x: Value, real: DType) -> Value:
    t = expm1(abs(x) * -2, real)
    negative = t / (t + 2)
    return if_less(0, x, -negative, negative)


def _sigmoid(x: Value, real: DType) -> Value:
    decay = _lifted_decay(x, real) * DROP
    return if_less(x, 0, decay, 1) / (decay + 1)


def _softplus(x: Value, real: DType) -> Value:
    return log1p(_lifted_decay(x, real) * DROP, real) + maximum(0, x)


def _times_sigmoid(x: Value, lifted: Value, floor: float) -> Value:
    """x * sigmoid(u), for a u of the sign of x, given 2 ** LIFT * exp(-|u|). Below `floor` it rounds to zero."""
    return if_less(x, 0, maximum(floor, x) * lifted * DROP, x) / fma(lifted, DROP, 1)


def _gelu(x: Value, real: DType) -> Value:
    """max(x, 0) - t * Phi(-t), with t = |x|."""
    t = minimum(math.sqrt(-2 * exp_floor(real)), abs(x))
    w = t / (t + polynomials.GELU_KNEE)
    head, tail = exact_product(t * -0.5, t)
    bell = lifted_exp(head, real, tail) * w
    return fma(polynomial(w - 0.5, polynomials.NORMAL_TAIL[real]) * bell, -DROP, maximum(0, x))


def _gelu_tanh(x: Value, real: DType) -> Value:
    """x * sigmoid(x * (a + b * x**2)). The exponential magnifies its argument's error, so that carries a tail."""
    reach, scale = 22, -(8 / PI).sqrt()
    a, a_rest = split(scale, real, 6 * real.itemsize - 6)  # short, so that a - factor is exact
    b, b_rest = split(scale * Decimal("0.044715"), real)
    t = minimum(reach, abs(x))
    square, tail = exact_product(t, t)
    tail = fma(tail, b, fma(square, b_rest, a_rest))
    factor = fma(square, b, a)
    tail += fma(square, b, a - factor)
    head, lost = exact_product(factor, t)
    tail = fma(tail, t, lost)
    return _times_sigmoid(x, lifted_exp(maximum(exp_floor(real), head), real, tail), -reach)


def _mish(x: Value, real: DType) -> Value:
    """tanh(softplus(x)) is n / (n + 2), with n = e**x * (e**x + 2). From 20 on it rounds to 1."""
    limited = minimum(20, maximum(exp_floor(real), x))
    lifted = lifted_exp(limited, real)
    n = fma(lifted * DROP, lifted, lifted + lifted)
    return if_less(x, 20, n / fma(n, DROP, 2) * limited * DROP, x)


def _hardsigmoid(x: Value, _: DType) -> Value:
    return minimum(6, maximum(0, x + 3)) * (1 / 6)


def _leaky(x: Value, _: DType, slope: Value) -> Value:
    return if_less(x, 0, x * slope, x)


_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "leaky_relu": _leaky,
    "clip": lambda x, _, lo, hi: minimum(hi, maximum(lo, x)),
    "linear": lambda x, _, a, b: fma(x, a, b),
    "abs": lambda x, _: abs(x),
    "square": lambda x, _: x * x,
    "sqrt": lambda x, _: sqrt(x),
    "pow": lambda x, real, p: power(x, p, real),
    "exp": exp,
    "log": log,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "elu": lambda x, real, alpha: if_less(x, 0, expm1(x, real) * alpha, x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x, real: _times_sigmoid(x, _lifted_decay(x, real), exp_floor(real)),
    "mish": _mish,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x, real: _hardsigmoid(x, real) * maximum(-3, x),
    "mul": lambda x, _, y: x * y,
    "div": lambda x, _, y: x / y,
    "prelu": _leaky,
    "gt": lambda x, _, y: if_less(y, x, 1, 0),
    "ge": lambda x, _, y: if_less(y, x, 1, if_equal(x, y, 1, 0)),
    "lt": lambda x, _, y: if_less(x, y, 1, 0),
    "le": lambda x, _, y: if_less(x, y, 1, if_equal(x, y, 1, 0)),
    "eq": lambda x, _, y: if_equal(x, y, 1, 0),
    "ne": lambda x, _, y: if_equal(x, y, 0, 1),
    "relu_backward": lambda x, _, y: if_equal(maximum(0, y), 0, 0, x),
}

# On an int32 value and an integer operand these stay in int32, and so exact beyond 2**24.
EXACT_ON_INTEGERS: dict[str, Callable[..., Value]] = {
    "relu": lambda x, _: maximum(0, x),
    "round": lambda x, _: x if x.integer else rint(x),
    "add": lambda x, _, y: add(x, y),
    "sum": lambda x, _, y: add(x, y),
    "sub": lambda x, _, y: subtract(x, y),
    "minimum": lambda x, _, y: _keeping_nan(x, minimum(x, y)),
    "maximum": lambda x, _, y: _keeping_nan(x, maximum(x, y)),
}


def apply(name: str, x: Value, real: DType, *values: Value | None) -> Value:
    if name in EXACT_ON_INTEGERS:
        return EXACT_ON_INTEGERS[name](x, real, *values)
    return _ON_FLOATS[name](to_float(x), real, *values)
