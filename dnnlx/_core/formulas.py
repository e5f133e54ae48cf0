"""Each post-op as a program: the one definition that the generated, portable and GPU back ends share.

A formula takes the value so far, the float type in which it runs, and its run-time values in the order of `dnnlx.post`.
"""

from collections.abc import Callable

from .program import Value, fma, if_equal, if_less, maximum, minimum


def _keeping_nan(x: Value, result: Value) -> Value:
    """min and max pass on a NaN only from their second term."""
    return result if result.integer else if_equal(x, x, result, x)


FORMULAS: dict[str, Callable[..., Value]] = {
    "relu": lambda x, _: maximum(0, x),
    "leaky_relu": lambda x, _, slope: if_less(x, 0, x * slope, x),
    "clip": lambda x, _, lo, hi: minimum(hi, maximum(lo, x)),
    "linear": lambda x, _, a, b: fma(x, a, b),
    "add": lambda x, _, y: x + y,
    "sub": lambda x, _, y: x - y,
    "minimum": lambda x, _, y: _keeping_nan(x, minimum(x, y)),
    "maximum": lambda x, _, y: _keeping_nan(x, maximum(x, y)),
    "sum": lambda x, _, y: x + y,
}

# On an int32 sum and an integer operand these stay in int32, and so exact beyond 2**24.
EXACT_ON_INTEGERS = frozenset({"add", "sub", "minimum", "maximum", "sum"})
