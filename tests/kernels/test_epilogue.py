"""Programs and operands, through the reorder kernel: its rows take the vector path, and its transposes the tile's."""

from functools import reduce

import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, poisoned, small_integers

from dnnlx._core import program as p
from dnnlx._core.dtypes import F32, F64, NATIVE, S32, is_integer
from dnnlx._core.kernels import EpilogueSpec, Operand, ReorderSpec, Spread

from .calls import call

pytestmark = pytest.mark.usefixtures("any_isa")

SPECIAL = [0.0, -0.0, 1, -1, 0.5, 1.5, -2.5, 3, 1e-40, 2**23 + 1, 1e30, np.inf, -np.inf, np.nan]
ON_FLOATS = {
    "add": (lambda a, b, c: a + b,) * 2,
    "sub": (lambda a, b, c: b - a,) * 2,
    "mul": (lambda a, b, c: a * b,) * 2,
    "div": (lambda a, b, c: b / a,) * 2,
    "constant": (lambda a, b, c: a * 0.1 + -0.0,) * 2,
    "abs": (lambda a, b, c: abs(a),) * 2,
    "min": (lambda a, b, c: p.minimum(a, b), lambda a, b, c: np.where(a < b, a, b)),
    "max": (lambda a, b, c: p.maximum(a, b), lambda a, b, c: np.where(a > b, a, b)),
    "sqrt": (lambda a, b, c: p.sqrt(a), lambda a, b, c: np.sqrt(a)),
    "round": (lambda a, b, c: p.rint(a), lambda a, b, c: np.rint(a)),
    "if_less": (lambda a, b, c: p.if_less(a, b, c, a), lambda a, b, c: np.where(a < b, c, a)),
    "if_equal": (lambda a, b, c: p.if_equal(a, b, c, b), lambda a, b, c: np.where(a == b, c, b)),
}
ON_INTEGERS = {
    "add": (lambda a, b: a + b,) * 2,
    "sub": (lambda a, b: b - a,) * 2,
    "mul": (lambda a, b: a * b * -954437177,) * 2,
    "shifts": (lambda a, b: (a << 5) + (b >> 6),) * 2,
    "min": (p.minimum, np.minimum),
    "max": (p.maximum, np.maximum),
}


def evaluate(formula, x, *operands, spreads=None, dst=None, **position):
    """formula(x, *operands), lane by lane. Operands are read as integers if x is one."""
    integer = x.dtype == S32
    inputs = [p.read(number, integer) for number in range(1 + len(operands))]
    spreads = spreads or [Spread.FULL] * len(operands)
    forms = tuple(Operand(operand.dtype, spread) for operand, spread in zip(operands, spreads, strict=True))
    epilogue = EpilogueSpec(p.lower([formula(*inputs)], inputs[0]), forms, x.dtype, dst or x.dtype, x.shape[1])
    spec = ReorderSpec(x.dtype, *(stride // x.itemsize for stride in x.strides), epilogue)
    x, *operands = map(guarded, (x, *operands))
    return call(spec, poisoned(x.shape, epilogue.dst_type), operands, src=x, m=len(x), n=x.shape[1], **position)


@pytest.mark.parametrize("real", [F32, F64], ids=str)
@pytest.mark.parametrize("name", ON_FLOATS)
def test_float_primitives(name, real):
    formula, oracle = ON_FLOATS[name]
    a, b = np.meshgrid(*[np.array(SPECIAL, real)] * 2)
    c = np.full_like(a, 7)
    with np.errstate(all="ignore"):
        result, expected = evaluate(formula, a, b, c), oracle(a, b, c)
    assert_same(result, expected)
    assert_same(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("real", [F32, F64], ids=str)
def test_fma_rounds_once_whichever_slot_takes_the_result(real):
    eps = np.finfo(real).eps
    a, b, c = (np.full((1, 5), value, real) for value in (1 + eps, 1 - eps, -1))
    assert_same(evaluate(p.fma, a, b, c), np.full_like(a, -eps * eps))
    assert_same(evaluate(lambda a, b, c: p.fma(a, b, c) * (c * c), a, b, c), np.full_like(a, -eps * eps))
    assert_same(evaluate(lambda a, b, c: p.fma(a, b, c) * (b / b * (c * c)), a, b, c), np.full_like(a, -eps * eps))
    assert_same(evaluate(lambda a, c: p.fma(a, a, a) + p.fma(c, a, c), c * 3, c * 2), np.full_like(a, 10))


@pytest.mark.parametrize("real", [F32, F64], ids=str)
def test_pow2_and_exponent_over_all_normal_numbers(real):
    exponents = np.arange(np.finfo(real).minexp, np.finfo(real).maxexp)[None]
    assert_same(evaluate(p.pow2, exponents.astype(real)), np.ldexp(real.type(1), exponents))
    assert_same(evaluate(p.exponent, np.ldexp(real.type(1.99), exponents)), exponents.astype(real))


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integer_primitives_wrap(name):
    formula, oracle = ON_INTEGERS[name]
    a, b = full_range(np.random.default_rng(0), (2, 3, 21), S32)
    assert_same(evaluate(formula, a, b), oracle(a, b))


def test_to_float():
    a = full_range(np.random.default_rng(0), (3, 21), S32)
    assert_same(evaluate(lambda a: a * 0.5, a, dst=F32), a.astype(F32) * 0.5)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("repeats", [1, 30], ids=["unrolled", "looped"])
@pytest.mark.parametrize("spread", Spread, ids=lambda spread: spread.name)
def test_operands_of_every_type(spread, repeats, order):
    rng = np.random.default_rng(0)
    m, n, row, column = 18, 19, 2, 3
    shape, used = {
        Spread.SCALAR: ((1,), np.s_[0]),
        Spread.PER_COLUMN: ((column + n,), np.s_[column:]),
        Spread.PER_ROW: ((row + m, 1), np.s_[row:]),
        Spread.PER_CALL: ((row + 1,), np.s_[row]),
        Spread.FULL: ((m, n), np.s_[:]),
    }[spread]

    def formula(x, y):
        return reduce(lambda total, _: total + y, range(repeats), x)

    for sums, dtype in [*((F32, t) for t in NATIVE if t != F64), *((S32, t) for t in NATIVE if is_integer(t))]:
        x, y = np.asarray(small_integers(rng, (m, n), sums), order=order), small_integers(rng, shape, dtype, 120)
        result = evaluate(formula, x, y, spreads=[spread], row=row, column=column)
        assert_same(result, x + repeats * y.astype(sums)[used])


@pytest.mark.parametrize("order", "CF")
def test_a_program_with_many_live_values(order):
    def formula(x):
        terms = [x + number for number in range(1, 12)]
        return reduce(lambda total, term: p.maximum(total * 0.5, term), reversed(terms))

    x = np.asarray(small_integers(np.random.default_rng(0), (18, 19), F32), order=order)
    assert_same(evaluate(formula, x), reduce(lambda total, i: np.maximum(total * 0.5, x + i), range(10, 0, -1), x + 11))
