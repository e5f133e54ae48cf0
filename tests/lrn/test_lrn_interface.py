"""Normalization's arguments, descriptors and primitives."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, channels_last
from ml_dtypes import bfloat16

import dnnlx

X = np.random.default_rng(0).standard_normal((2, 7, 8, 6), np.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be from 1"),
        ({"size": (3, 3)}, TypeError, "size must be an integer"),
        ({"alpha": np.nan}, ValueError, "alpha must be finite"),
        ({"beta": "0.75"}, TypeError, "beta must be a real number"),
        ({"k": 10**400}, ValueError, "k must be within float64's range"),
        ({"within_channel": "yes"}, TypeError, "within_channel must be True or False"),
        ({"layout": "ndhw"}, ValueError, "add 'c', or pass within_channel=True"),
        ({"out": X[0].copy()}, ValueError, "out must have shape"),
    ],
)
def test_bad_arguments_name_the_fix(options, error, message):
    with pytest.raises(error, match=message):
        dnnlx.lrn(X, **options)


def test_ambiguous_axes_and_wrong_gradients_are_refused():
    with pytest.raises(ValueError, match="such as 'hwc' or 'hw'"):
        dnnlx.lrn(X[0, 0])
    with pytest.raises(ValueError, match="dy must have the shape of x"):
        dnnlx.lrn_backward(X, X[:1])


def test_any_array_gives_the_result_of_a_clean_one():
    flipped = X[:, ::-1, ::-1].copy()[:, ::-1, ::-1]
    for x in (flipped, X.astype(">f4"), np.repeat(X, 2, 3)[..., ::2], memoryview(X)):
        assert_same(dnnlx.lrn(x, alpha=1), dnnlx.lrn(X, alpha=1))
        assert_same(dnnlx.lrn_backward(x, channels_last(X), alpha=1), dnnlx.lrn_backward(X, X, alpha=1))
    with dnnlx.verify():
        assert dnnlx.lrn(np.asfortranarray(X), alpha=1).flags.f_contiguous


@pytest.mark.parametrize(
    ("x", "dy", "result"),
    [(np.uint8, np.uint8, np.float32), (np.int64, np.float32, np.float64), (bfloat16, np.float32, np.float32)],
)
def test_other_types_are_promoted(x, dy, result):
    with dnnlx.verify():
        assert dnnlx.lrn_backward(abs(X).astype(x), abs(X).astype(dy), alpha=1).dtype == result


@pytest.mark.parametrize("within", [False, True])
@pytest.mark.parametrize("axis", range(4))
def test_empty_tensors(axis, within):
    x = X.take([], axis)
    for tensor, layout in ((x, None), (x, "nhwc"), (np.zeros((*x.shape, 8), np.float32), "nChw8c")):
        assert dnnlx.lrn(tensor, within_channel=within, layout=layout).shape == tensor.shape
        assert dnnlx.lrn_backward(tensor, tensor, within_channel=within, layout=layout).shape == tensor.shape


@pytest.mark.parametrize("within", [False, True])
def test_a_huge_window_costs_no_more_than_the_axis(within):
    with dnnlx.verify():
        dnnlx.lrn_backward(X, X, 2**31 - 1, alpha=1e17 if within else 1e9, within_channel=within)


def test_out_may_be_an_input():
    x, dy = X.copy(), X[::-1].copy()
    assert_same(dnnlx.lrn_backward(x, dy, alpha=1, out=dy), dnnlx.lrn_backward(X, X[::-1], alpha=1))
    assert_same(dnnlx.lrn(x, alpha=1, out=x), dnnlx.lrn(X, alpha=1))


def test_one_descriptor_serves_both_directions_and_pickles():
    desc = dnnlx.LrnDesc(dnnlx.TensorDesc(X.shape, X.dtype), 3, alpha=1)
    assert (desc.dst_shape, desc.dst_dtype) == (X.shape, np.float32)
    assert {desc} == {dnnlx.LrnDesc(X, 3, alpha=1.0, layout="NCHW")}
    forward, backward = pickle.loads(pickle.dumps((dnnlx.Lrn(desc), dnnlx.LrnBackward(desc))))
    with dnnlx.verify():
        backward(X, forward(X))
    with pytest.raises(TypeError, match="x must have type float32"):
        forward(X.astype(np.float64))


@pytest.mark.parametrize("within", [False, True])
def test_bits_do_not_depend_on_the_thread_count(within):
    x = np.random.default_rng(1).standard_normal((2, 40, 60, 90), np.float32)
    results, threads = [], dnnlx.get_num_threads()
    for count in (1, 3, threads):
        dnnlx.set_num_threads(count)
        results.append(dnnlx.lrn_backward(x, x, alpha=1, within_channel=within))
    assert_same(results[0], results[1])


@pytest.mark.parametrize("shape", [(8, 64, 512, 512), (1, 2, 2**27), (1, 2**27, 1)])
@pytest.mark.parametrize("within", [False, True])
def test_scratch_does_not_grow_with_the_tensor(shape, within):
    desc = dnnlx.LrnDesc(dnnlx.TensorDesc(shape, np.float32), within_channel=within)
    assert dnnlx.LrnBackward(desc).scratch_bytes < 4 << 20
