"""Binary post-ops, `Quant` and the order of the epilogue, through reorder, against one line of NumPy each."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, small_integers, stored

import dnnlx
from dnnlx import Quant, post, reference, reorder
from dnnlx._core.dtypes import NATIVE

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "prelu": lambda x, y: np.where(x < 0, x * y, x),
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "relu_backward": lambda x, y: np.where(y <= 0, 0, x),
}
SHAPE = (2, 19, 3, 7)
MOVES = [("nchw", "nchw"), ("nhwc", "nchw"), ("nchw", "nhwc"), ("nhwc", "nhwc")]


def check(x, expected, src="w", dst="w", out=None, **options):
    """The reference agrees with `expected`, and the fast path with both."""
    with dnnlx.verify():
        for function in (reference.reorder, reorder):
            assert_same(function(x, src, dst, out=None if out is None else guarded(out), **options), expected)


def moved(nchw, layout):
    return np.ascontiguousarray(np.einsum(f"nchw->{layout}", nchw))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BINARY)
def test_every_pair_of_special_values(isa, name, dtype):
    values = np.array([-np.inf, -3, -1e-42, 0, 1e-42, 0.1, 3, np.inf, np.nan], dtype)
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        check(x, BINARY[name](x, y).astype(dtype), "hw", "hw", post_ops=[getattr(post, name)(y)])
        check(values, BINARY[name](values, 0.1).astype(dtype), post_ops=[getattr(post, name)(0.1)])


@pytest.mark.parametrize(("src", "dst"), MOVES)
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (19,), (1, 19, 1, 1), (2, 19, 1, 1), (1, 1, 3, 7), SHAPE], ids=str)
def test_an_operand_of_any_type_broadcasts(isa, src, dst, shape):
    rng = np.random.default_rng(0)
    x = small_integers(rng, SHAPE, np.float32, 50)
    for dtype in (*NATIVE, np.int64, bool, ">f4"):
        y = small_integers(rng, shape, dtype, 50)
        expected = x - (y[:, None, None] if y.ndim == 1 else y).astype(np.float32)
        op = post.sub(guarded(y if y.ndim == 1 else moved(y, dst)))
        check(moved(x, src), moved(expected, dst), src, dst, post_ops=[op])


@pytest.mark.parametrize(("src", "dst"), MOVES)
@pytest.mark.parametrize("seed", range(12))
def test_quant_and_quantized_operands_in_every_broadcast(isa, src, dst, seed):
    rng = np.random.default_rng(seed)
    types = [np.uint8, np.int8, np.int16, np.float32, ml_dtypes.bfloat16, np.float64]
    x, y = small_integers(rng, SHAPE, types[seed % 6], 120), full_range(rng, SHAPE, np.uint8)
    scales = [2.0 ** rng.integers(-2, 3, (19, 1, 1) if rng.random() < 0.5 else ()) for _ in range(3)]
    zeros = [rng.integers(-9, 99, (19, 1, 1) if rng.random() < 0.5 else ()) for _ in range(3)]
    real = (x.astype(np.float64) - zeros[0]) * scales[0] + (y.astype(np.float64) - zeros[1]) * scales[1]
    expected = stored(np.maximum(real, 0) / scales[2] + zeros[2], NATIVE[rng.integers(len(NATIVE))])
    scales, zeros = [np.squeeze(v) for v in scales], [np.squeeze(v) for v in zeros]
    quant = Quant(scales[0], zeros[0], dst_scale=scales[2], dst_zero_point=zeros[2])
    ops = [post.add(moved(y, dst), scale=scales[1], zero_point=zeros[1]), post.relu()]
    check(moved(x, src), moved(expected, dst), src, dst, post_ops=ops, quant=quant, dtype=expected.dtype)


def test_ties_go_to_even_and_saturation_comes_last(isa):
    x = np.array([1, 3, 5, -1, -3, -5], np.int8)
    check(x, np.array([0, 2, 2, 0, -2, -2], np.int8), quant=Quant(dst_scale=2))
    check(x, np.array([127] * 3 + [-128] * 3, np.int8), quant=Quant(dst_scale=1e-12))
    check(x / 2, np.array([0.0, 2, 2, 0, -2, -2]), post_ops=[post.round()])
    hundred = np.full(9, 100, np.int8)
    check(hundred, hundred, post_ops=[post.mul(2), post.sum()], out=-hundred)


@pytest.mark.parametrize("each", [False, True])
def test_a_tie_stays_one_whatever_the_scale(isa, each):
    halves = np.arange(-255, 255, 2, dtype=np.float32)[:, None] / 2
    scales = np.arange(-99.0, 100, 2) * 2
    for scale in [scales] if each else scales:
        x = halves * np.float32(scale)
        check(
            x,
            np.broadcast_to(np.rint(halves), x.shape).astype(np.int8),
            "wc",
            "wc",
            dtype="i1",
            quant=Quant(dst_scale=scale),
        )


@pytest.mark.parametrize("scale", [3.0, 0.5, 1e-42, 1e30, 1e33, 3e38])
def test_infinities_saturate_whatever_the_scale(isa, scale):
    x = np.array([np.inf, -np.inf, np.nan, 0], np.float32)
    check(x, np.array([127, -128, 0, 0], np.int8), dtype="i1", quant=Quant(dst_scale=scale))


@pytest.mark.parametrize("scale", [2e-39, 1e-31, 1e-29, 1e29, 1e31, 2e36])
def test_scales_may_reach_the_ends_of_float32(isa, scale):
    x = np.array([1, 3, -100], np.int8)
    check(x, x, quant=Quant(src_scale=scale, dst_scale=scale))


def test_int32_stays_exact_and_saturates(isa):
    rng = np.random.default_rng(0)
    x, y = (full_range(rng, (5, 21), np.int32) for _ in range(2))
    wide = x.astype(np.int64)
    for name in ("add", "sub", "minimum", "maximum"):
        check(x, stored(BINARY[name](wide, y), np.int32), "hw", "hw", post_ops=[getattr(post, name)(y)])
    check(x, stored(wide + y, np.int32), "hw", "hw", post_ops=[post.sum()], out=y)
    check(x, np.maximum(x, 0), "hw", "hw", post_ops=[post.round(), post.relu()])
    check(x, stored(wide + 7, np.uint8), "hw", "hw", quant=Quant(dst_zero_point=7), dtype=np.uint8)
    check(x, stored(wide - 7, np.int32), "hw", "hw", quant=Quant(src_zero_point=7))


def test_sum_reads_out_as_told(isa):
    x, out = np.arange(19, dtype=np.float32), np.arange(-9, 10, dtype=np.int8)
    op = post.sum(2, zero_point=-3, dtype=np.int8)
    check(x, stored(x + 2 * (out + 3), np.uint8), post_ops=[op], out=out.view(np.uint8))


def test_an_operand_may_be_out_or_overlap_it(isa):
    x, memory = np.ones((9, 9), np.float32), np.arange(82, dtype=np.float32)
    out = memory[1:].reshape(9, 9)
    for operand in (out, out.T, out[::-1], memory[:-1].reshape(9, 9), out[:1]):
        expected = x + operand
        with dnnlx.verify():
            assert_same(reorder(x, "hw", "hw", post_ops=[post.add(operand)], out=out), expected)


def test_32_post_ops_run_in_order(isa):
    x = np.linspace(-4, 4, 21 * 19, dtype=np.float32).reshape(21, 19)
    ops = [post.gelu(), post.add(x.T, scale=0.5, zero_point=1), post.tanh(), post.pow(3)] * 8
    np.testing.assert_allclose(*(f(x, "hw", "wh", post_ops=ops) for f in (reorder, reference.reorder)), atol=1e-5)


def test_new_values_compile_nothing_and_an_operand_is_read_afresh():
    dnnlx.cache_clear()
    x, y = np.ones((2, 2), np.float32), np.zeros((2, 2), np.float32)
    add = post.add(y)
    for value in (1, 2, 4):
        y[...] = value
        result = reorder(x, "hw", "hw", post_ops=[add, post.linear(value, 0)], quant=Quant(src_scale=value))
        assert (result == 2 * value * value).all()
    assert dnnlx.cache_info().misses == 1


def test_values_pickle_and_compare():
    def values(number):
        return [post.clip(0, number), post.add(np.full(3, number)), post.sum(number), Quant(dst_scale=[1, number])]

    assert pickle.loads(pickle.dumps(values(2))) == values(2)
    assert all(a != b for a, b in zip(values(2), values(3), strict=True))


X = np.zeros((1, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"post_ops": [post.relu]}, TypeError, "post_ops must hold"),
        (lambda: {"post_ops": "relu"}, TypeError, "post_ops must be a list"),
        (lambda: {"post_ops": [post.relu()] * 33}, ValueError, "at most 32"),
        (lambda: {"post_ops": [post.relu("1")]}, TypeError, "slope must be a real number"),
        (lambda: {"post_ops": [post.clip(1, 0)]}, ValueError, "lo must not exceed hi"),
        (lambda: {"post_ops": [post.pow(np.inf)]}, ValueError, "p must be finite"),
        (lambda: {"post_ops": [post.gelu("erf")]}, ValueError, "approximate must be one of"),
        (lambda: {"post_ops": [post.add(np.zeros(4))]}, ValueError, r"have shape \(3,\) for the channels"),
        (lambda: {"post_ops": [post.add(np.zeros((3, 4)))]}, ValueError, "at the same rank"),
        (lambda: {"post_ops": [post.add(1j)]}, TypeError, "real number type"),
        (lambda: {"post_ops": [post.add(None)]}, TypeError, "operand must be an array"),
        (lambda: {"post_ops": [post.add(X, zero_point=0.5)]}, ValueError, "zero_point must hold integers"),
        (lambda: {"post_ops": [post.add(X.astype("u1"))], "quant": Quant(2)}, ValueError, "give its scale="),
        (lambda: {"post_ops": [post.sum()]}, ValueError, "out must be given"),
        (lambda: {"post_ops": [post.sum(dtype="i1")], "out": X.copy()}, TypeError, "sizes must be equal"),
        (lambda: {"quant": {"dst_scale": 2}}, TypeError, "quant must be a dnnlx.Quant"),
        (lambda: {"quant": Quant(dst_scale=0.0)}, ValueError, "dst_scale must be finite and not zero"),
        (lambda: {"quant": Quant(np.nan)}, ValueError, "src_scale must be finite"),
        (lambda: {"quant": Quant(dst_zero_point=2**31)}, ValueError, "fit int32"),
        (lambda: {"quant": Quant(dst_scale=X + 1)}, ValueError, r"dst_scale must be a scalar or have shape \(3,\)"),
        (lambda: {"dtype": np.int64}, TypeError, "dtype must be one of"),
        (lambda: {"dtype": np.int8, "out": X.copy()}, TypeError, "leave one of them out"),
    ],
)
def test_bad_arguments(options, error, message):
    for function in (reorder, reference.reorder):
        with pytest.raises(error, match=message):
            function(X, "ncw", "ncw", **options())
