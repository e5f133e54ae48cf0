"""What follows each window's sum, as programs. With u = k + scale * (sum of squares):

forward     y = x * u ** -beta
backward    g = dy * u ** -beta and t = -2 * scale * beta * g * x / u; then dx = g + x * (sum of t, window mirrored)
"""

import math
from collections.abc import Callable
from functools import cache, reduce
from operator import mul

import numpy as np

from .._core.cpu import Machine
from .._core.dtypes import F32
from .._core.elementary import exp, log, polynomial, power
from .._core.program import (
    Value,
    fma,
    if_less,
    maximum,
    minimum,
    pow2,
    read,
    rint,
    rough_rsqrt,
    sqrt,
    to_float,
)
from .descriptor import LrnDesc

SLOW_ROOTS = ("avx512", "avx512_vnni", "avx512_fp16", "amx")  # Intel's, whose 512-bit square roots are not pipelined
TABLE_POWER = -1  # the input that the kernel works out from its argument
LARGEST_TABLED_BETA = 0.9999  # the tables hold 2 ** (128 * beta)
LARGEST_FITTED_BETA = 8  # it multiplies the error of the fitted logarithm


@cache
def _fitted(function: Callable[[float], float], middle: float, radius: float, degree: int) -> list[float]:
    """The coefficients of a polynomial in x - middle that is nearly the best within the radius."""
    nodes = radius * np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))
    return list(np.linalg.solve(np.vander(nodes, increasing=True), [function(middle + node) for node in nodes]))


def _on_bits(op: str, x: Value, operand: Value | int) -> Value:
    """An integer sum or difference of floats' bits."""
    return Value(op, (x, operand if isinstance(operand, Value) else Value("constant", (), operand, True)), 0, True)


def _newton(u: Value, rough: Value, start: float) -> Value:
    """start - u * rough ** 2 / 2."""
    # Adding to the bits gives -u / 2 in one step, and leaves it finite where u is Inf and the root 0.
    return fma(Value("mul", (_on_bits("add", u, 0x7F800000), rough)), rough, start)


def _reciprocal_root(u: Value) -> Value:
    """A rough one, refined by a step of Newton's method."""
    rough = rough_rsqrt(u)
    return rough * _newton(u, rough, 1.5)


def _root_beside_newton(x: Value, desc: LrnDesc) -> Value:
    """x * u ** -0.75, where the square root does not wait for the step that refines it."""
    shrink = 1.5 ** (-4 / 3)  # brings the factor 1.5 that the step lacks
    u = fma(read(0), desc.scale * shrink, desc.k * shrink)
    rough = rough_rsqrt(u)
    root, step = sqrt(rough), _newton(u, rough, 7 / 6)
    return x * rough * step * root


def _by_two_estimates(u: Value) -> Value:
    """For beta 3/4, with no true square root. One step refines both: p * r is nearly 1/2, and p * w * w nearly 1."""
    r = rough_rsqrt(u)
    p = u * 0.5 * r
    w = rough_rsqrt(p)
    return minimum(fma(p * fma(w, w, r), -(2**-1.5), 3.5 * 2**-1.5) * w, 2.0**127) * r


def _by_polynomials(u: Value, beta: float) -> Value:
    """2 ** z for z = -beta * log2(u). With u = 2 ** e * m, m is from 2 to 4."""
    e = _on_bits("sub", u, 128 << 23) >> 23
    m = Value("add", (_on_bits("sub", u, e << 23), to_float(-3)))
    z = fma(e, -beta, polynomial(m, [-beta * c for c in _fitted(np.log2, 3, 1, 7)]))
    whole = rint(z)
    fraction = polynomial(z - whole, _fitted(np.exp2, 0, 0.5, 5))
    finite = fraction * pow2(whole if abs(beta) < 0.98 else minimum(128, maximum(-127, whole)))
    return if_less(u, math.inf, finite, 1 / u if beta > 0 else u)


def _by_roots(u: Value, beta: float) -> Value:
    """For beta a positive multiple of 1/4."""
    whole, quarters = divmod(int(4 * beta), 4)
    root = sqrt(u)
    return 1 / reduce(mul, [u] * whole + [root] * (quarters >> 1) + [sqrt(root)] * (quarters & 1))


def _power(u: Value, desc: LrnDesc, machine: Machine, single_and_normal: bool) -> Value:
    """u ** -beta, by the cheapest way that is right for every u that can occur."""
    beta, real = desc.beta, desc.epilogue.sums
    if beta == 0:
        return to_float(1)
    if single_and_normal and beta == 0.75:
        return _by_two_estimates(u)
    if single_and_normal and machine.has("avx512") and abs(beta) <= LARGEST_TABLED_BETA:
        return Value("input", (u,), TABLE_POWER)
    if single_and_normal and abs(beta) <= LARGEST_FITTED_BETA and beta not in (1, 2):
        return _by_polynomials(u, beta)
    if min(desc.scale, desc.k) < 0:
        return power(u, to_float(-beta), real)
    return _by_roots(u, beta) if 0 < beta <= 2 and 4 * beta % 1 == 0 else exp(log(u, real) * -beta, real)


def _scaled(x: Value, desc: LrnDesc, machine: Machine) -> tuple[Value, Value, Value | None]:
    """x * u ** -beta, u, and u ** -0.5 if that came on the way."""
    u, halves = fma(read(0), desc.scale, desc.k), 2 * desc.beta
    single_and_normal = desc.epilogue.sums == F32 and desc.scale >= 0 and desc.k >= 2 * float(np.finfo(F32).tiny)
    if not single_and_normal or halves not in ((1, 3) if machine.isa in SLOW_ROOTS else (0.5, 1, 1.5, 2.5, 3, 3.5)):
        return _power(u, desc, machine, single_and_normal) * x, u, None
    root = _reciprocal_root(u)
    return reduce(mul, [root] * int(halves) + [sqrt(root)] * (halves % 1 > 0), x), u, root


def normalized(desc: LrnDesc, machine: Machine) -> list[Value]:
    """y, from the sum and x."""
    usual = desc.beta == 0.75 and desc.scale >= 0 and desc.k >= 4 * float(np.finfo(F32).tiny)
    if usual and machine.isa.startswith("avx2") and desc.epilogue.dst.dtype == desc.epilogue.sums == F32:
        return [_root_beside_newton(read(1), desc)]
    return [_scaled(read(1), desc, machine)[0]]


def gradient_terms(desc: LrnDesc, machine: Machine) -> list[Value]:
    """g and t, from the sum, x and dy. Scaled here, t is about g / x whatever alpha and k are."""
    (g, u, root), factor = _scaled(read(2), desc, machine), -2 * desc.scale * desc.beta
    return [g, (read(1) * root * (root * factor) if root else read(1) / u * factor) * g]


def vanishes_on_zeros(desc: LrnDesc) -> bool:
    """Whether t is zero wherever x and dy are, which takes a finite power whatever the sum."""
    info = np.finfo(desc.epilogue.sums)
    positive = min(desc.scale, desc.beta) >= 0 and desc.k >= float(info.tiny)
    return positive and -desc.beta * math.log2(desc.k) < info.maxexp - 1


def gradient() -> list[Value]:
    """dx, from the sum, x and g."""
    return [fma(read(0), read(1), read(2))]
