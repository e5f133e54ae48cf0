"""verify() raises for a wrong result, and only then."""

from contextlib import contextmanager

import numpy as np
import pytest
from helpers import run_python

import dnnlx
from dnnlx import Quant, post, reorder
from dnnlx._core.primitive import observers
from dnnlx.reference import MismatchError

X = np.array([1, -2, 300, np.inf, np.nan, 1e-3], np.float32)


@contextmanager
def spoiling(index, value):
    """Plants a fault between the kernels and verify()."""

    def spoil(*call):
        result = call[-1]()
        result[index] = value
        return result

    observers.insert(0, spoil)
    try:
        yield
    finally:
        observers.remove(spoil)


@pytest.mark.parametrize(
    ("options", "index", "value"),
    [
        ({}, 0, np.nextafter(np.float32(1), np.float32(2))),
        ({"dtype": np.float16}, 0, 1.001),
        ({"dtype": np.int8}, 4, 1),
        ({"quant": Quant(dst_scale=4), "dtype": np.uint8}, 2, 76),
        ({"post_ops": [post.relu()]}, 4, 0),
        ({"post_ops": [post.relu()]}, 3, np.nan),
        ({"post_ops": [post.relu()]}, 3, 3e38),
        ({"post_ops": [post.relu()]}, 1, 1e-30),
        ({"post_ops": [post.tanh()]}, 5, 1.0001e-3),
        ({"post_ops": [post.gt(0)]}, 1, 1),
        ({"post_ops": [post.sum()], "out": np.ones(6, np.float32)}, 0, 1),
    ],
)
def test_one_wrong_element_is_found(options, index, value):
    primitive = dnnlx.Reorder(dnnlx.ReorderDesc(X, "w", "w", **options))
    for call in (lambda: reorder(X, "w", "w", **options), lambda: primitive(X, out=options.get("out"))):
        with dnnlx.verify():
            call()
            with spoiling(index, value), pytest.raises(MismatchError, match=rf"1 of 6 .* at \({index},\)"):
                call()
        with spoiling(index, value):
            call()


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_raise_no_false_alarm(isa, seed):
    rng = np.random.default_rng(seed)
    dtype = [np.float32, np.float64, np.float16][seed % 3]
    x, y = (np.concatenate([rng.normal(0, 1, 200), rng.normal(0, 60, 50), X, -X]).astype(dtype)[None] for _ in "xy")
    unary = "relu abs square sqrt exp log tanh sigmoid softplus elu gelu silu mish hardsigmoid hardswish round"
    binary = "add sub mul div minimum maximum prelu gt ge lt le eq ne relu_backward"
    ops = [getattr(post, name)() for name in unary.split()] + [post.pow(-3), post.pow(1.7), post.linear(0.3, -0.1)]
    ops += [getattr(post, name)(y, scale=rng.choice([None, 0.3])) for name in binary.split()]
    chain = list(rng.choice(ops, 4))
    with dnnlx.verify():
        for result in (dtype, np.int8):
            assert reorder(x, "hw", "hw", post_ops=chain, quant=Quant(dst_scale=0.1), dtype=result).dtype == result


def test_a_primitive_keeps_its_own_message():
    primitive = dnnlx.Reorder(dnnlx.ReorderDesc(X, "w", "w"))
    with dnnlx.verify(), pytest.raises(ValueError, match=r"x must have shape \(6,\)"):
        primitive(X[1:])


def test_the_reference_loads_on_first_use():
    source = "import dnnlx, sys; print('dnnlx.reference' in sys.modules, dnnlx.verify is dnnlx.reference.verify)"
    assert run_python(source) == "False True"


@pytest.mark.parametrize("op", [post.silu(), post.gelu(), post.gelu("tanh"), post.mish(), post.hardswish()], ids=repr)
def test_a_sum_at_the_bottom_of_an_activation_is_accepted(op):
    a = np.append(np.linspace(-1.6, -0.7, 901), 1e4).astype(np.float32)[:, None]  # the last widens the tolerance
    with dnnlx.verify():
        y = dnnlx.matmul(a, np.ones((1, 1), np.float32), post_ops=[op])
    assert 0 < y.argmin() < 900


@pytest.mark.parametrize(
    ("op", "edge"), [(post.silu(), -730), (post.gelu(), -38), (post.gelu("tanh"), -21.4), (post.mish(), -730)], ids=repr
)
def test_gated_activations_are_accepted_where_float64_underflows(op, edge):
    with dnnlx.verify():
        y = reorder(edge * np.linspace(0.98, 1.02, 200), "w", "w", post_ops=[op])
    assert ((y < 0) & (y > -np.finfo(np.float64).tiny)).sum() > 50
