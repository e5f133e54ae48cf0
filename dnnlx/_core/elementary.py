"""Elementary functions as programs, good to a few ulp in `real` (float32 or float64). NaN gives NaN.

Statements are ordered so that few values live at once: a program runs in the order of its making.
"""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from . import polynomials
from .dtypes import DType
from .program import Term, Value, exponent, fma, if_equal, if_less, maximum, minimum, pow2, rint

LN2 = Decimal(2).ln()
LIFT = 64  # binary places by which a value is raised, so that it keeps its digits where it would be denormal


def split(number: Decimal, real: DType, places: int | None = None) -> tuple[float, float]:
    """`number` as a head that `real` holds, with at most `places` binary places, and the rest."""
    head = float(real.type(number)) if places is None else round(number * 2**places) / 2**places
    return head, float(number - Decimal(head))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def exact_product(a: Value, b: Term) -> tuple[Value, Value]:
    """The rounded product, and what rounding lost."""
    product = a * b
    return product, fma(a, b, -product)


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, (larger - total) + smaller


def exp_floor(real: DType) -> float:
    """The least argument of `lifted_exp`. The exponential there rounds to zero, even times the argument."""
    return (np.finfo(real).minexp - LIFT) * float(LN2)


def _reduced(x: Value, real: DType, tail: Value | None = None) -> tuple[Value, Value]:
    """An integer n and a small r with x + tail = n * log(2) + r."""
    head, rest = split(LN2, real)
    n = rint(x * float(1 / LN2))
    r = fma(n, -head, x)
    return n, r + fma(n, -rest, tail) if tail else fma(n, -rest, r)


def _small_exp(r: Value, real: DType) -> Value:
    return polynomial(r, (1, 1, *polynomials.EXP[real]))


def exp(x: Value, real: DType, tail: Value | None = None) -> Value:
    """e ** (x + tail), for any x and a tiny tail."""
    n, r = _reduced(minimum(-exp_floor(real), maximum(exp_floor(real), x)), real, tail)
    half = rint(n * 0.5)
    return _small_exp(r, real) * pow2(half) * pow2(n - half)


def lifted_exp(x: Value, real: DType, tail: Value | None = None) -> Value:
    """2 ** LIFT * e ** (x + tail), for x from `exp_floor` to 40 and a tiny tail."""
    n, r = _reduced(x, real, tail)
    return _small_exp(r, real) * pow2(n + LIFT)


def expm1(x: Value, real: DType) -> Value:
    """e ** x - 1, for x up to 80."""
    n, r = _reduced(maximum(-40, x), real)
    small = fma(polynomial(r, polynomials.EXP[real]) * r, r, r)
    scale = pow2(n)
    return fma(small, scale, scale - 1)


def _decomposed(x: Value) -> tuple[Value, Value]:
    """An integer e and an f with x = 2 ** e * (1 + f) and 1 + f within a factor sqrt(2) of 1, for finite x > 0."""
    shift = if_less(x, 1, LIFT, -LIFT)
    normal = x * pow2(shift)
    e = exponent(normal * math.sqrt(2))
    return e - shift, fma(normal, pow2(-e), -1)


def _small_log1p(f: Value, coefficients: Sequence[float]) -> Value:
    """With s = f / (2 + f), log(1 + f) is 2 * atanh(s), and 2 * s is f - s * f."""
    s = f / (f + 2)
    z = s * s
    return fma(s, polynomial(z, coefficients) * z - f, f)


def _with_log_limits(x: Value, logarithm: Value) -> Value:
    return if_less(0, x, if_equal(x, math.inf, x, logarithm), if_equal(x, 0, -math.inf, math.nan))


def log(x: Value, real: DType) -> Value:
    """The natural logarithm, for any x."""
    head, rest = split(LN2, real)
    e, f = _decomposed(x)
    return _with_log_limits(x, fma(e, head, fma(e, rest, _small_log1p(f, polynomials.LOG[real]))))


def log1p(x: Value, real: DType) -> Value:
    """log(1 + x), for x from -1/2 to 1."""
    return _small_log1p(x, polynomials.LOG1P[real])


def _long_log(x: Value, real: DType) -> tuple[Value, Value]:
    """log(x) as a head and a tail, about 12 bits longer than `real`, for finite x > 0."""
    ln2, ln2_rest = split(LN2, real, np.finfo(real).nmant - 11)  # short, so that its product with e is exact
    third, third_rest = split(Decimal(2) / 3, real)
    e, f = _decomposed(x)
    s = f / (f + 2)
    tail = fma(-s, f, fma(s, -2, f)) / (s + 1)  # what the rounding of s takes from the logarithm
    tail = fma(e, ln2_rest, tail)
    head, lost = _exact_sum(e * ln2, s + s)
    tail += lost
    z, lost = exact_product(s, s)
    tail = fma(lost * s, third, tail)
    cube, lost = exact_product(z, s)
    tail = fma(lost, third, tail)
    tail = fma(fma(polynomial(z, polynomials.LONG_LOG[real]), z, third_rest), cube, tail)
    total = fma(cube, third, head)
    return _exact_sum(total, fma(cube, third, head - total) + tail)


def power(x: Value, p: Value, real: DType) -> Value:
    """x ** p, for any x and finite p, with the C library's signs and limits."""
    head, tail = _long_log(abs(x), real)
    y, lost = exact_product(_with_log_limits(abs(x), head), p)
    size = exp(y, real, if_less(abs(y), -exp_floor(real), fma(tail, p, lost), 0))
    size = if_equal(p, 0, if_equal(x, x, 1, x), size)
    sign = if_equal(abs(fma(rint(p * 0.5), -2, p)), 1, -1, 1)
    result = if_less(x + 1 / x, 0, size * sign, size)  # the reciprocal shows the sign of a zero
    return if_equal(rint(p), p, result, if_less(x, 0, if_equal(x, -math.inf, size, math.nan), size))
