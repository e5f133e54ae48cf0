"""Each unary post-op, in units in the last place, over the whole range of float32 and float64."""

from functools import cache

import mpmath as mp
import numpy as np
import pytest
from helpers import assert_same

import dnnlx
from dnnlx import post
from dnnlx._core import formulas
from dnnlx._core.program import lower, read


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def power(p):
    return post.pow(p), lambda x: x**p if x > 0 or p == int(p) else mp.nan, 2


# The post-op, its exact value, and the most ulp by which it may miss that.
CASES = {
    "exp": (post.exp(), mp.exp, 1.5),
    "log": (post.log(), lambda x: mp.log(x) if x > 0 else mp.nan, 1.5),
    "sqrt": (post.sqrt(), lambda x: mp.sqrt(x) if x > 0 else mp.nan, 0.5),
    "tanh": (post.tanh(), mp.tanh, 3),
    "sigmoid": (post.sigmoid(), sigmoid, 3),
    "softplus": (post.softplus(), softplus, 3),
    "elu": (post.elu(1.5), lambda x: x if x > 0 else 1.5 * mp.expm1(x), 2),
    "gelu": (post.gelu(), lambda x: x * mp.ncdf(x), 6),
    "gelu_tanh": (post.gelu("tanh"), lambda x: x * sigmoid(mp.sqrt(8 / mp.pi) * (x + 44715 * x**3 / 10**6)), 4),
    "silu": (post.silu(), lambda x: x * sigmoid(x), 4),
    "mish": (post.mish(), lambda x: x * mp.tanh(softplus(x)), 5),
    "hardsigmoid": (post.hardsigmoid(), lambda x: min(max(x + 3, 0), 6) / 6, 2),
    "hardswish": (post.hardswish(), lambda x: x * min(max(x + 3, 0), 6) / 6, 3),
    **{f"pow({p})": power(p) for p in (3, -2, -0.75, 2.0**-20, 19.5, -251, 2001)},
}
SATURATED = 2000  # beyond it, each function with an exponential in it has rounded to its limit


def arguments(name, dtype, count):
    """All magnitudes, and more densely where the function bends, underflows and overflows."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    low, high = np.log(float(info.smallest_subnormal)), np.log(float(info.max))
    sizes = [np.exp(rng.uniform(low, high, count)), [info.smallest_subnormal, info.smallest_normal, info.max]]
    sizes += [rng.uniform(0, end, count) for end in (1, 4, 16, 40, -low + 10)]
    sizes += [rng.uniform(high - 5, -low + 10, count // 2), 1 + rng.normal(0, 1e-4, count // 4)]
    if name.startswith("pow"):
        sizes += [np.exp(np.clip(rng.uniform(low, high, count) / CASES[name][0].values[0], low, high - 1))]
    sizes = np.concatenate(sizes).astype(dtype)
    return np.concatenate([sizes[sizes > 0], -sizes[sizes > 0]])


@cache
def exact(name, dtype, count=40):
    """The arguments, the nearest values of the type, and how many ulp the exact ones lie above those."""
    x, function, info = arguments(name, dtype, count), CASES[name][1], np.finfo(dtype)
    saturates = name not in ("log", "sqrt") and not name.startswith("pow")
    with mp.workprec(100), np.errstate(all="ignore"):
        values = [function(mp.mpf(float(v))) for v in (np.clip(x, -SATURATED, SATURATED) if saturates else x)]
        values = [mp.mpf(float(v)) if y == SATURATED else y for v, y in zip(x, values, strict=True)]
        nearest = np.array([float(y) for y in values]).astype(dtype)
        ulp = np.ldexp(1.0, np.frexp(np.maximum(np.abs(nearest), info.smallest_normal))[1] - 1 - info.nmant)
        above = [float((y - float(near)) / float(unit)) for y, near, unit in zip(values, nearest, ulp, strict=True)]
    return x, nearest, ulp, np.array(above)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_error_in_ulp(isa, name, dtype):
    x, nearest, ulp, above = exact(name, dtype)
    y, finite = dnnlx.reorder(x, "w", "w", post_ops=[CASES[name][0]]), np.isfinite(nearest)
    assert_same(y[~finite], nearest[~finite])
    error = np.abs((y[finite] - nearest[finite]) / ulp[finite] - above[finite])
    assert error.max() <= CASES[name][2], f"at {x[finite][error.argmax()]!r}"


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_within_its_own_tolerance(name):
    x, nearest, _, _ = exact(name, np.float64)
    y = dnnlx.reference.reorder(x, "w", "w", post_ops=[CASES[name][0]])
    np.testing.assert_allclose(y, nearest, rtol=5e-13, atol=2e-321)


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("op", "limits"),
    [
        (post.relu(), [0, 0, 0, INF]),
        (post.relu(0.5), [-INF, 0, 0, INF]),
        (post.clip(-1, None), [-1, 0, 0, INF]),
        (post.linear(-2, 1), [INF, 1, 1, -INF]),
        (post.abs(), [INF, 0, 0, INF]),
        (post.square(), [INF, 0, 0, INF]),
        (post.sqrt(), [NAN, 0, 0, INF]),
        (post.round(), [-INF, 0, 0, INF]),
        (post.exp(), [0, 1, 1, INF]),
        (post.log(), [NAN, -INF, -INF, INF]),
        (post.tanh(), [-1, 0, 0, 1]),
        (post.sigmoid(), [0, 0.5, 0.5, 1]),
        (post.softplus(), [0, np.log(2), np.log(2), INF]),
        (post.elu(), [-1, 0, 0, INF]),
        (post.hardsigmoid(), [0, 0.5, 0.5, 1]),
        *((op, [0, 0, 0, INF]) for op in (post.gelu(), post.gelu("tanh"), post.silu(), post.mish(), post.hardswish())),
        (post.pow(0), [1, 1, 1, 1]),
        (post.pow(3), [-INF, 0, 0, INF]),
        (post.pow(4), [INF, 0, 0, INF]),
        (post.pow(1.5), [INF, 0, 0, INF]),
        (post.pow(-1), [0, -INF, INF, 0]),
        (post.pow(-0.5), [0, INF, INF, 0]),
    ],
    ids=repr,
)
def test_infinities_zeros_and_nan(isa, op, limits, dtype):
    x = np.array([-INF, -0.0, 0.0, INF, NAN], dtype)
    for reorder in (dnnlx.reorder, dnnlx.reference.reorder):
        assert_same(reorder(x, "w", "w", post_ops=[op]), np.array([*limits, NAN], dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_a_program_fits_beside_a_transposed_block_in_16_registers(name, dtype):
    op, x = CASES[name][0], read(0)
    result = formulas.apply(op.name, x, np.dtype(dtype), *(read(1) for _ in op.values))
    assert lower([result], x).slots <= 8
