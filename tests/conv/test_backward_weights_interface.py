"""What the weight gradient accepts, returns and refuses."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, channels_last, small_integers

import dnnlx
from dnnlx import ConvBackwardWeights, ConvBackwardWeightsDesc, ConvDesc, TensorDesc, conv_backward_weights, reference

from .cases import BF16

W_SHAPE = (4, 3, 3, 3)


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    return small_integers(rng, (2, 3, 8, 8), "f4"), small_integers(rng, (2, 4, 6, 6), "f4")


def assert_pairs(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same(np.asarray(one), other)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_bfloat16_is_summed_in_float32(isa, algorithm):
    ones = np.ones((1, 16, 40, 40), BF16)
    dw, dbias = conv_backward_weights(ones, ones, (16, 16, 3, 3), padding=1, algorithm=algorithm)
    assert_same(dbias, np.full(16, 1600, np.float32))
    np.testing.assert_allclose(dw, np.broadcast_to(np.outer([39, 40, 39], [39, 40, 39]), dw.shape), rtol=2e-5)


def test_winograd_does_not_overflow_float16(isa):
    x, dy = np.full((1, 64, 16, 16), 2048, "f2"), np.full((1, 16, 14, 14), 2**-11, "f2")
    dw, _ = conv_backward_weights(x, dy, (16, 64, 3, 3), algorithm="winograd", dtype="f2")
    assert_same(dw, np.full(dw.shape, 196, "f2"))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e8])
@pytest.mark.parametrize(("spoiled", "taps"), [(0, np.s_[:, 5, :2, :2]), (1, np.s_[5, :, 1:, 1:])])
def test_winograd_spreads_nothing_from_a_corner(isa, value, spoiled, taps):
    arrays = [channels_last(np.ones((1, 32, 12, 12), "f4")) for _ in range(2)]
    arrays[spoiled][0, 5, 0, 0] = value
    expected = np.tile(np.outer([11.0, 12, 11], [11, 12, 11]), (32, 32, 1, 1))
    expected[taps] += value - 1
    dw, _ = conv_backward_weights(*arrays, expected.shape, padding=1, algorithm="winograd")
    np.testing.assert_allclose(dw, expected, rtol=2e-5)


def test_a_fill_value_under_a_masked_gradient_leaves_no_trace(isa):
    x, dy = np.random.default_rng(0).standard_normal((2, 1, 32, 20, 20), np.float32)
    x[..., 9, 9], dy[..., 8:11, 8:11] = 1e8, 0
    dw, _ = conv_backward_weights(x, dy, (32, 32, 3, 3), padding=1, algorithm="winograd")
    exact, _ = reference.conv_backward_weights(x, dy, dw.shape, padding=1)
    np.testing.assert_allclose(dw, exact, rtol=0, atol=2e-5 * np.abs(exact).max())


@pytest.mark.parametrize(("x_scale", "dy_scale"), [(1e36, 1e-30), (1e-42, 1e30), (1e18, 1e18), (1e-20, 1e-19)])
def test_winograd_serves_the_ends_of_the_range(isa, x_scale, dy_scale):
    x, dy = np.random.default_rng(0).standard_normal((2, 1, 16, 12, 12))
    with dnnlx.verify():
        arrays = (x * x_scale).astype("f4"), (dy * dy_scale).astype("f4")
        dw, _ = conv_backward_weights(*arrays, (16, 16, 3, 3), padding=1, algorithm="winograd")
    assert np.isfinite(dw).all()


def test_sparse_data_stay_with_winograd():
    """Activations after ReLU, and a gradient with empty pixels, must not look like fill values to the guard."""
    rng = np.random.default_rng(0)
    x, dy = np.maximum(rng.standard_normal((2, 2, 32, 27, 29), np.float32), 0)
    dy *= rng.random((2, 1, 27, 29)) < 0.9
    primitive = ConvBackwardWeights(ConvDesc(x, TensorDesc((32, 32, 3, 3), "f4"), padding=1))
    kernels = set(primitive.kernels)
    primitive(x, dy)
    assert primitive.impl.startswith("winograd") and primitive.kernels == kernels
    x[0, 0, 0, 0] = 1e8
    primitive(x, dy)
    assert primitive.kernels > kernels


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dy_shape", "padding", "bias"),
    [
        ((0, 3, 8, 8), W_SHAPE, (0, 4, 6, 6), 0, 0),
        ((2, 0, 8, 8), (4, 0, 3, 3), (2, 4, 6, 6), 0, 72),
        ((2, 3, 8, 8), (0, 3, 3, 3), (2, 0, 6, 6), 0, 0),
        ((2, 3, 0, 1), W_SHAPE, (2, 4, 2, 3), 2, 12),
    ],
)
def test_empty_arrays(x_shape, w_shape, dy_shape, padding, bias):
    result = conv_backward_weights(np.ones(x_shape, "f4"), np.ones(dy_shape, "f4"), w_shape, padding=padding)
    assert_pairs(result, (np.zeros(w_shape, "f4"), np.full(w_shape[0], bias, "f4")))


@pytest.mark.parametrize(
    "hold",
    [
        channels_last,
        np.asfortranarray,
        lambda a: a.astype(">f4"),
        lambda a: a[..., ::-1].copy()[..., ::-1],
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
        memoryview,
    ],
)
def test_arrays_may_be_held_in_any_way(arrays, hold):
    (x, dy), expected = arrays, reference.conv_backward_weights(*arrays, W_SHAPE)
    assert_pairs(conv_backward_weights(hold(x), dy, W_SHAPE), expected)
    assert_pairs(conv_backward_weights(x, hold(dy), W_SHAPE), expected)


@pytest.mark.parametrize(
    ("x_type", "dy_type", "result"),
    [("f2", "f2", "f4"), (BF16, BF16, "f4"), ("f4", "f8", "f8"), ("u1", "i1", "f4"), ("i8", "f4", "f8")],
)
def test_results_have_the_type_of_the_sums(arrays, x_type, dy_type, result):
    dw, dbias = conv_backward_weights(abs(arrays[0]).astype(x_type), arrays[1].astype(dy_type), W_SHAPE)
    assert dw.dtype == dbias.dtype == result
    assert dw.flags.c_contiguous and dw.ctypes.data % 64 == 0


def test_out_is_filled_and_returned(arrays):
    expected = reference.conv_backward_weights(*arrays, W_SHAPE)
    dw, dbias = channels_last(np.empty(W_SHAPE, "f8")), np.empty(8, "f2")[::-2]
    for out in ((dw, dbias), (dw, None), [None, dbias]):
        dw[...] = dbias[...] = np.nan
        with dnnlx.verify():
            results = conv_backward_weights(*arrays, W_SHAPE, out=out)
        assert all(given is None or given is result for given, result in zip(out, results, strict=True))
        assert_pairs([result.astype("f4") for result in results], expected)


def test_out_may_overlap_the_inputs(arrays):
    x, dy = arrays[0], np.pad(arrays[1], ((0, 0), (0, 0), (1, 1), (1, 1)))
    dy[1, 2, 0, 0] = np.nan  # so that the inputs are read twice
    expected = reference.conv_backward_weights(x, dy, W_SHAPE, padding=1)
    out = x.reshape(-1)[:108].reshape(W_SHAPE), dy.reshape(-1)[:4]
    assert_pairs(conv_backward_weights(x, dy, W_SHAPE, padding=1, out=out), expected)


def test_a_primitive_is_built_from_the_forward_descriptor(arrays):
    desc = ConvDesc(arrays[0], TensorDesc(W_SHAPE, "f4"), TensorDesc((4,), "f4"), post_ops=[dnnlx.post.relu()])
    primitive, expected = ConvBackwardWeights(desc), reference.conv_backward_weights(*arrays, W_SHAPE)
    assert primitive.impl in (f"direct:{dnnlx.isa()}", f"direct_rows:{dnnlx.isa()}")
    assert primitive.desc == ConvBackwardWeightsDesc(*arrays, W_SHAPE)
    assert_pairs(pickle.loads(pickle.dumps(primitive))(*arrays), expected)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: primitive(*arrays), range(32)):
            assert_pairs(result, expected)
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 4, 6, 6\), got \(1, 4, 6, 6\)"):
        primitive(arrays[0], arrays[1][:1])
    with pytest.raises(AttributeError, match="cannot be changed"):
        primitive.desc.geometry = None


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((64, 56, 56), (64, 64, 3, 3), {"padding": 1}),
        ((3, 224, 224), (64, 3, 7, 7), {"stride": 2}),
        ((1024, 14, 14), (2048, 1024, 3, 3), {}),
        ((96, 1_000_000), (96, 1, 3), {"groups": 96, "dilation": 100_000}),
        ((64, 1_000_000), (64, 64, 3), {"dilation": 100_000}),
    ],
)
def test_memory_does_not_grow_with_the_batch(x_shape, w_shape, options, last):
    order = (0, *range(2, len(w_shape)), 1) if last else None
    for batch, dtype in ((1, "f4"), (4096, "f4"), (4096, BF16)):
        desc = ConvDesc(TensorDesc((batch, *x_shape), dtype, order), TensorDesc(w_shape, dtype), **options)
        primitive = ConvBackwardWeights(desc)
        assert primitive.scratch_bytes <= 8 << 20
        assert primitive.sums_bytes <= max(32 << 20, 1.01 * 4 * np.prod(w_shape))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"w_shape": (4, 3, 2, 2)}, ValueError, r"dy must have shape \(2, 4, 7, 7\).*got \(2, 4, 6, 6\)"),
        ({"w_shape": (4, 2, 3, 3)}, ValueError, "x must have 2 channels"),
        ({"w_shape": (4, 3, 9, 9)}, ValueError, "w spans"),
        ({"w_shape": (4, 3, 3)}, ValueError, "2 non-empty spatial axes"),
        ({"w_shape": 3}, TypeError, "w_shape must be a sequence"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"groups": 0}, ValueError, "groups must be from 1"),
        ({"algorithm": "fft"}, ValueError, "algorithm must be one of"),
        ({"algorithm": "winograd", "stride": 3, "padding": 5}, ValueError, "algorithm 'winograd' needs"),
        ({"dtype": "i4"}, TypeError, "dtype must be one of float32, float64, bfloat16, float16; got int32"),
        ({"dtype": "?"}, TypeError, "dtype must be one of float32, float64, bfloat16, float16; got bool"),
        ({"out": np.zeros(W_SHAPE, "f4")}, TypeError, "out must be a pair"),
        ({"out": (None, np.zeros(5, "f4"))}, ValueError, r"out must have shape \(4,\)"),
        ({"out": (None, np.broadcast_to(np.float32(0), 4))}, ValueError, "out must be writable"),
    ],
)
def test_bad_arguments_are_named(arrays, options, error, message):
    with pytest.raises(error, match=message):
        conv_backward_weights(*arrays, **({"w_shape": W_SHAPE} | options))


def test_a_refused_call_leaves_out_untouched(arrays):
    dw = np.full(W_SHAPE, 7, "f4")
    with pytest.raises(ValueError, match="must not share memory"):
        conv_backward_weights(*arrays, W_SHAPE, out=(dw, dw.reshape(-1)[:4]))
    assert (dw == 7).all()


def test_padding_modes_are_refused(arrays):
    with pytest.raises(ValueError, match="gradients need padding_mode 'zeros'"):
        ConvBackwardWeights(ConvDesc(arrays[0], TensorDesc(W_SHAPE, "f4"), padding=1, padding_mode="wrap"))
