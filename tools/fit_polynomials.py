"""Derives the polynomials of dnnlx/_core/elementary.py.

    python tools/fit_polynomials.py > dnnlx/_core/polynomials.py && ruff format dnnlx/_core/polynomials.py

Each is the Chebyshev interpolant of the lowest degree whose error, as it counts in the result, is below a quarter of
the type's epsilon.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import mpmath as mp

mp.mp.dps = 80
EPSILON = {"F32": 2.0**-23, "F64": 2.0**-52}
GELU_KNEE = 4
GELU_REACH = {"F32": 16.3, "F64": 38.9}  # the program's clamp lies just within


class Fit(NamedTuple):
    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    interval: tuple[float, float]
    weight: Callable[[mp.mpf], mp.mpf]  # the result's relative error for an error of 1 in the polynomial


def atanh_series(z: mp.mpf, first: int) -> mp.mpf:
    return mp.fsum(2 * z**k / (2 * (k + first) + 1) for k in range(60))


def normal_tail(y: mp.mpf) -> mp.mpf:
    t = GELU_KNEE * (0.5 + y) / (0.5 - y)
    return (t + GELU_KNEE) * mp.ncdf(-t) * mp.exp(t * t / 2)


def fits(real: str) -> dict[str, Fit]:
    log_reach = 0.02944  # (3 - sqrt(8)) ** 2, rounded up
    largest_exponent = {"F32": 104, "F64": 745}[real]
    gelu_end = GELU_REACH[real] / (GELU_REACH[real] + GELU_KNEE) - 0.5
    return {
        "EXP": Fit(
            "exp(r) = 1 + r + r**2 * P(r), for |r| <= log(2) / 2",
            lambda r: mp.fsum(r**k / mp.factorial(k + 2) for k in range(40)),
            (-0.347, 0.347),
            lambda r: abs(r),
        ),
        "LOG": Fit(
            "2 * atanh(s) = 2 * s + s**3 * P(s**2), for |s| <= 3 - sqrt(8)",
            lambda z: atanh_series(z, 1),
            (0, log_reach),
            lambda z: z / 2,
        ),
        "LOG1P": Fit("The same, for |s| <= 1 / 3", lambda z: atanh_series(z, 1), (0, 1 / 9), lambda z: z / 2),
        "LONG_LOG": Fit(
            "2 * atanh(s) = 2 * s + 2 / 3 * s**3 + s**5 * P(s**2), for |s| <= 3 - sqrt(8), good enough for any power",
            lambda z: atanh_series(z, 2),
            (0, log_reach),
            lambda z: z * z / 2 * largest_exponent,
        ),
        "NORMAL_TAIL": Fit(
            f"Phi(-t) = exp(-t**2 / 2) * P(t / (t + {GELU_KNEE}) - 1 / 2) / (t + {GELU_KNEE}), until it underflows",
            normal_tail,
            (-0.5, gelu_end),
            lambda y: 1 / normal_tail(y),
        ),
    }


def coefficients(fit: Fit, epsilon: float) -> tuple[float, ...]:
    points = [(x, fit.function(x), fit.weight(x)) for x in mp.linspace(*fit.interval, 200)]
    for terms in count(2):
        polynomial = mp.chebyfit(fit.function, fit.interval, terms)
        if all(abs(mp.polyval(polynomial, x) - value) * weight < epsilon / 4 for x, value, weight in points):
            break
    return tuple(map(float, reversed(polynomial)))


if __name__ == "__main__":
    print('"""Coefficients, the constant term first, as tools/fit_polynomials.py writes them."""\n')
    print("from .dtypes import F32, F64\n")
    print(f"GELU_KNEE = {GELU_KNEE}")
    for name, fit in fits("F32").items():
        rows = [f"{real}: {coefficients(fits(real)[name], epsilon)}," for real, epsilon in EPSILON.items()]
        print(f"\n# {fit.meaning}\n{name} = {{{' '.join(rows)}}}")
