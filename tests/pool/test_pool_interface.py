"""Pooling's arguments, descriptors and primitives."""

import pickle

import numpy as np
import pytest
from helpers import assert_same

import dnnlx

X = np.random.default_rng(0).standard_normal((2, 5, 8, 6), np.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be from 1"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"size": (2, 2, 2)}, ValueError, "each of the 2 spatial axes"),
        ({"size": 7}, ValueError, "smaller size or more padding"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"padding": 2}, ValueError, "padding must be less than the size"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"mode": "mean"}, ValueError, "'max', 'avg'"),
        ({"ceil_mode": "no"}, TypeError, "ceil_mode must be True or False"),
        ({"layout": "hwc"}, ValueError, "needs 3 axes"),
        ({"quant": dnnlx.Quant(weight_scale=2)}, ValueError, "no weights"),
        ({"out": np.empty((2, 5, 4, 4), np.float32)}, ValueError, r"out must have shape \(2, 5, 4, 3\)"),
    ],
)
def test_bad_arguments_name_the_fix(options, error, message):
    with pytest.raises(error, match=message):
        dnnlx.pool(X, **{"size": 2} | options)


def test_ambiguous_axes_and_wrong_gradients_are_refused():
    with pytest.raises(ValueError, match="such as 'hwc' or 'hw'"):
        dnnlx.pool(X[0, 0], 2)
    with pytest.raises(ValueError, match=r"dy must have the shape of pool's result, \(2, 5, 4, 3\)"):
        dnnlx.pool_backward(X, X, 2)


def test_any_array_gives_the_result_of_a_clean_one():
    expected = dnnlx.pool(X, 2)
    flipped = X[:, ::-1, ::-1].copy()[:, ::-1, ::-1]
    for x in (flipped, X.astype(">f4"), np.asfortranarray(X), np.repeat(X, 2, 3)[..., ::2], memoryview(X)):
        assert_same(dnnlx.pool(x, 2), expected)
        assert_same(dnnlx.pool_backward(x, expected, 2), dnnlx.pool_backward(X, expected, 2))
    assert_same(dnnlx.pool(X.transpose(2, 0, 3, 1), 2, layout="hnwc"), expected.transpose(2, 0, 3, 1))
    assert_same(dnnlx.pool([1, 4, 2, 3], 2, layout="w"), np.float64([4, 3]))


def test_result_keeps_the_memory_order():
    y = dnnlx.pool(X.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2), 2)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("empty", "nc")
def test_empty_tensors(layout, empty):
    x = np.zeros([0 if axis == empty else 4 for axis in layout], np.float32)
    y = dnnlx.pool(x, 2, layout=layout)
    assert y.shape == tuple(0 if axis == empty else 2 if axis in "hw" else 4 for axis in layout)
    assert dnnlx.pool_backward(x, y, 2, layout=layout).shape == x.shape


def test_huge_windows_and_strides_cost_nothing():
    with dnnlx.verify():
        for options in ({"size": 2**31 - 1, "stride": 1, "padding": "same"}, {"size": 2, "stride": 2**31 - 1}):
            for mode in ("max", "avg"):
                dnnlx.pool_backward(X, dnnlx.pool(X, mode=mode, **options), mode=mode, **options)


def test_out_may_be_the_input():
    x = X.copy()
    assert dnnlx.pool(x, 3, stride=1, padding=1, out=x) is x
    assert_same(x, dnnlx.pool(X, 3, stride=1, padding=1))


def test_one_descriptor_serves_both_directions_and_pickles():
    desc = dnnlx.PoolDesc(dnnlx.TensorDesc(X.shape, X.dtype), 3, stride=2, padding=1)
    assert (desc.dst_shape, desc.dst_dtype) == ((2, 5, 4, 3), np.float32)
    assert {desc} == {dnnlx.PoolDesc(X, (3, 3), stride=[2, 2], padding=[(1, 1), 1], layout="NCHW")}
    forward, backward = pickle.loads(pickle.dumps((dnnlx.Pool(desc), dnnlx.PoolBackward(desc))))
    with dnnlx.verify():
        backward(X, forward(X))
    with pytest.raises(ValueError, match="x must have shape"):
        forward(X[:1])
    with pytest.raises(AttributeError):
        desc.average = True


def test_bits_do_not_depend_on_the_thread_count():
    x = np.random.default_rng(1).standard_normal((2, 40, 60, 50), np.float32)
    options, results, threads = {"mode": "avg", "stride": 1, "layout": "nhwc"}, [], dnnlx.get_num_threads()
    for count in (1, 3, threads):
        dnnlx.set_num_threads(count)
        results.append(dnnlx.pool_backward(x, dnnlx.pool(x, 3, **options), 3, **options))
    assert_same(results[0], results[1])


@pytest.mark.parametrize("shape", [(8, 64, 512, 512), (1, 1, 2**27), (1, 3, 256, 256, 256)])
@pytest.mark.parametrize("primitive", [dnnlx.Pool, dnnlx.PoolBackward])
def test_scratch_does_not_grow_with_the_tensor(primitive, shape):
    desc = dnnlx.PoolDesc(dnnlx.TensorDesc(shape, np.float32), 3, stride=2, padding=1)
    assert primitive(desc).scratch_bytes < 4 << 20


def test_wide_overlapping_windows_keep_tasks_small():
    desc = dnnlx.PoolDesc(dnnlx.TensorDesc((1, 100, 150, 250, 16), np.float32), 9, stride=1, layout="ndhwc")
    assert dnnlx.PoolBackward(desc).scratch_bytes < 16 << 20
