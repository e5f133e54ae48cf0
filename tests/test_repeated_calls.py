"""A call like the last one takes a shortcut. Whatever differs from that one must still be noticed."""

import numpy as np
import pytest
from helpers import assert_same, small_integers

import dnnlx
from dnnlx import post

SHAPES = {
    "conv": ((1, 4, 4, 4), (4, 4, 1, 1)),
    "conv_transpose": ((1, 4, 4, 4), (4, 4, 1, 1)),
    "matmul": ((4, 4), (4, 4)),
    "brgemm": ((4, 4, 4), (4, 4, 4)),
    "brdgmm": ((4, 4, 4), (4, 4)),
}


def unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    copy[...] = array
    return copy


CHANGES = {
    "values": lambda array: array + 1,
    "strides": lambda array: array[..., ::-1],
    "order": np.asfortranarray,
    "byte order": lambda array: array.astype(array.dtype.newbyteorder()),
    "alignment": unaligned,
    "type": lambda array: array.astype(np.int32),
    "list": np.ndarray.tolist,
}


@pytest.fixture(params=SHAPES)
def warm(request):
    """A function, its reference, and the arrays and `out` with which it was just called."""
    function, rng = getattr(dnnlx, request.param), np.random.default_rng(0)
    arrays = [small_integers(rng, shape, np.float32) for shape in (*SHAPES[request.param], 4)]
    out = function(*arrays)
    function(*arrays, out=out)
    return function, getattr(dnnlx.reference, request.param), arrays, out


@pytest.mark.parametrize("change", CHANGES)
def test_any_array_may_change(warm, change):
    function, reference, arrays, _ = warm
    for which in range(3):
        changed = [CHANGES[change](array) if i == which else array for i, array in enumerate(arrays)]
        for given in (arrays, arrays, changed, changed):
            assert_same(function(*given), reference(*given))


def test_out_may_change(warm):
    function, reference, arrays, out = warm
    for change in ("strides", "order", "byte order", "alignment"):
        for target in (out, *[CHANGES[change](np.zeros_like(out))] * 2):
            assert function(*arrays, out=target) is target
            np.testing.assert_array_equal(target, reference(*arrays))
    function(*arrays, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        function(*arrays, out=out)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("shift", [-3, 0, 3])
def test_out_may_come_to_overlap_an_input(warm, which, shift):
    function, reference, arrays, out = warm
    expected, memory = reference(*arrays), np.zeros(100, np.float32)
    moved = memory[8 : 8 + arrays[which].size].reshape(arrays[which].shape)
    moved[...], arrays[which] = arrays[which], moved
    assert_same(function(*arrays, out=memory[8 + shift : 8 + shift + out.size].reshape(out.shape)), expected)


def test_post_ops_may_change(warm):
    function, reference, arrays, out = warm
    steps = []
    for step in (post.relu(), post.relu(2), post.relu(4), post.abs(), post.add(arrays[2]), post.add(-arrays[2])):
        steps[:] = [step]
        assert_same(function(*arrays, post_ops=steps, out=out), reference(*arrays, post_ops=steps))
    assert_same(function(*arrays, out=out), reference(*arrays))


def test_other_weights_may_come(warm):
    function, reference, (x, w, bias), _ = warm
    for values in (w, w + 1, w + 2):
        assert_same(function(x, dnnlx.Weights(values), bias), reference(x, values, bias))


def test_an_option_may_be_changed_in_place():
    x, w, stride = np.ones((1, 1, 4, 4), np.float32), np.ones((1, 1, 1, 1), np.float32), [1, 1]
    assert [dnnlx.conv(x, w, stride=stride).shape for _ in range(2)] == [(1, 1, 4, 4)] * 2
    stride[0] = 2
    assert dnnlx.conv(x, w, stride=stride).shape == (1, 1, 2, 4)


def test_tuples_are_compared_by_value_and_type():
    x, w = np.ones((1, 1, 4, 4), np.float32), np.ones((1, 1, 1, 1), np.float32)
    for before in (0, 0, 300, 300, 301, 1):
        assert dnnlx.conv(x, w, padding=(0, (before, 0))).shape == (1, 1, 4, 4 + before)
    with pytest.raises(TypeError, match="padding"):
        dnnlx.conv(x, w, padding=(0, (1.0, 0)))


def test_the_cache_counts_repeats_and_forgets_them(warm):
    function, _, arrays, out = warm
    dnnlx.cache_clear()
    for _ in range(3):
        function(*arrays, out=out)
    assert dnnlx.cache_info()[:3] == (2, 1, 1)
