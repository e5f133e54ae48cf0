"""Axes, arrays as people hold them, descriptors, and bad arguments."""

import pickle
import tracemalloc
from itertools import permutations

import numpy as np
import pytest
from helpers import assert_same

import dnnlx
from dnnlx import post, reference

X = np.random.default_rng(0).standard_normal((2, 3, 6, 7)).astype(np.float32)
SIZE = (9, 4)


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_any_order_of_axes_and_of_memory(order):
    shift = post.add(np.float32([1, 2, 3]))
    expected = reference.resample(X, SIZE, post_ops=[shift])
    moved, layout = np.ascontiguousarray(X.transpose(order)), "".join("nchw"[axis] for axis in order)
    assert_close(dnnlx.resample(moved, SIZE, layout=layout, post_ops=[shift]), expected.transpose(order))
    y = dnnlx.resample(moved.transpose(np.argsort(order)), SIZE, post_ops=[shift])
    assert_close(y, expected)
    assert y.transpose(order).flags.c_contiguous


@pytest.mark.parametrize(
    ("x", "size"),
    [(np.ones((40, 50, 60), np.float32, order="F"), (50, 60, 70)), (np.ones((4, 64, 1, 1), np.float32), (30, 30))],
)
def test_dense_arrays_are_not_copied(x, size):
    out = dnnlx.resample(x, size)
    dnnlx.resample(x, size, out=out)
    tracemalloc.start()
    dnnlx.resample(x, size, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 10


def test_axes_follow_from_the_size():
    assert dnnlx.resample(X[0], (4, 5, 2)).shape == (4, 5, 2)
    assert dnnlx.resample(X[0], (5,)).shape == (3, 6, 5)
    assert dnnlx.resample(X[0, 0], scale=2).shape == (12, 14)
    assert dnnlx.resample(X, 5).shape == (2, 3, 5, 5)
    assert dnnlx.resample(X[0], np.array([4, 5]), layout="HWC").shape == (4, 5, 7)


def test_odd_arrays_give_the_same_result():
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for odd in (unaligned, X.astype(">f4"), X[..., ::-1].copy()[..., ::-1], X.repeat(2, 3)[..., ::2], memoryview(X)):
        assert_same(dnnlx.resample(odd, SIZE), dnnlx.resample(X, SIZE))
    repeated = np.broadcast_to(X[:, :, :1], X.shape)
    assert_close(dnnlx.resample(repeated, SIZE), dnnlx.resample(repeated.copy(), SIZE))


@pytest.mark.parametrize(("given", "result"), [(np.int64, np.float64), (np.uint32, np.float64), (bool, np.float32)])
def test_other_types_become_floats(given, result):
    assert_same(dnnlx.resample(np.array([0, 1], given), (4,)), np.array([0, 0.25, 0.75, 1], result))
    converted = dnnlx.resample(np.array([0, 1], given), (4,), mode="nearest", dtype=np.uint8)
    assert_same(converted, np.uint8([0, 0, 1, 1]))


def test_out_may_be_strided_or_overlap_the_input():
    expected = dnnlx.resample(X, SIZE)
    wide = np.zeros((2, 3, 9, 8), np.float32)
    assert_close(dnnlx.resample(X, SIZE, out=wide[..., ::2]), expected)
    assert not wide[..., 1::2].any()
    x = X.copy()
    assert_same(dnnlx.resample(x, SIZE, out=x.ravel()[: expected.size].reshape(expected.shape)), expected)


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8)])
def test_empty_batches(shape):
    for function in (dnnlx.resample, dnnlx.resample_backward):
        assert function(np.zeros(shape, np.float32), (4, 5)).shape == (*shape[:2], 4, 5)
        assert function(np.zeros(shape, np.float32).transpose(0, 2, 3, 1), 4, layout="nhwc").size == 0


def test_descriptors_and_primitives():
    desc = dnnlx.ResampleDesc(dnnlx.TensorDesc(X.shape, X.dtype), scale=(1.5, 0.6), mode="cubic")
    assert (desc.dst_shape, desc.dst_dtype) == ((2, 3, *SIZE), np.float32)
    assert len({desc, dnnlx.ResampleDesc(X, SIZE, mode="cubic"), pickle.loads(pickle.dumps(desc))}) == 1
    assert desc != dnnlx.ResampleDesc(X, SIZE)
    forward, backward = pickle.loads(pickle.dumps((dnnlx.Resample(desc), dnnlx.ResampleBackward(desc))))
    y = forward(X)
    assert_same(y, dnnlx.resample(X, SIZE, mode="cubic"))
    assert_same(backward(y), dnnlx.resample_backward(y, X.shape[2:], mode="cubic"))
    assert forward.impl.endswith(":" + dnnlx.isa())
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 3, 9, 4\)"):
        backward(X)


def test_a_primitive_takes_new_values():
    primitive = dnnlx.Resample(dnnlx.ResampleDesc(X, SIZE, post_ops=[post.add(1.0)]))
    assert_close(primitive(X, post_ops=[post.add(3.0)]), primitive(X) + 2)
    with pytest.raises(ValueError, match="belong to the forward result"):
        dnnlx.ResampleBackward(primitive.desc)


@pytest.mark.parametrize(
    ("x", "arguments", "error", "message"),
    [
        (X, {}, ValueError, "either size or scale"),
        (X, {"size": 3, "scale": 2}, ValueError, "either size or scale"),
        (X, {"size": (0, 3)}, ValueError, "size must be from 1"),
        (X, {"size": (2**31, 3)}, ValueError, "size must be from 1"),
        (X, {"size": (2.5, 3)}, TypeError, "size must be an integer"),
        (X, {"size": (3,)}, ValueError, "each of the 2 spatial axes"),
        (X, {"size": X.shape}, ValueError, "one to three entries"),
        (X, {"size": (2**31 - 1,) * 2}, MemoryError, "too large"),
        (X, {"size": (2**25,) * 2}, MemoryError, "allocate|too large"),
        (X, {"scale": 0.01}, ValueError, "scale must turn"),
        (X, {"scale": float("nan")}, ValueError, "scale must turn"),
        (X, {"scale": 10**400}, ValueError, "scale must be within float64's range"),
        (X, {"scale": "2"}, TypeError, "scale must be a real number"),
        (X, {"size": 3, "mode": "bilinear"}, ValueError, "'nearest', 'linear', 'cubic'"),
        (X, {"size": 3, "mode": "nearest", "antialias": True}, ValueError, "antialias needs mode"),
        (X, {"size": 3, "mode": "nearest", "align_corners": True}, ValueError, "align_corners needs mode"),
        (X, {"size": 3, "antialias": "no"}, TypeError, "True or False"),
        (X, {"size": 3, "layout": "hwc"}, ValueError, "needs 3 axes"),
        (X, {"size": 3, "out": np.zeros(3)}, ValueError, "out must have shape"),
        (X, {"size": 3, "quant": dnnlx.Quant(weight_scale=2)}, ValueError, "no weights"),
        (X[0], {"size": (4, 4)}, ValueError, "ambiguous.*layout='hwc' or layout='chw'"),
        (X[0], {"scale": 2}, ValueError, "ambiguous.*layout="),
        (X[:, :, :0], {"size": 3}, ValueError, "at least one cell"),
        (X.astype(complex), {"size": 3}, TypeError, "real number"),
        (1.0, {"size": 3}, ValueError, "x must have axes"),
    ],
)
def test_bad_arguments(x, arguments, error, message):
    with pytest.raises(error, match=message):
        dnnlx.resample(x, **arguments)


def test_bad_arguments_of_the_gradient():
    with pytest.raises(TypeError, match="size must be the spatial size"):
        dnnlx.resample_backward(X, None)
    with pytest.raises(ValueError, match="src_zero_point"):
        dnnlx.resample_backward(X, 3, quant=dnnlx.Quant(src_zero_point=1))
