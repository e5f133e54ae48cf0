"""TensorDesc with explicit strides, through which matrices are used in place."""

import pickle

import numpy as np
import pytest

from dnnlx import TensorDesc

BASE = np.arange(60, dtype=np.float32).reshape(6, 10)


@pytest.mark.parametrize("view", [BASE[:, :4], BASE[::-1, ::-2], BASE.T[2:], np.broadcast_to(BASE[0], (3, 10))])
def test_a_view_is_used_in_place_and_a_swapped_one_is_copied_to_the_same_strides(view):
    form = TensorDesc.in_place(view)
    assert form.conform(view, "a") is view
    assert pickle.loads(pickle.dumps(form)) == form
    swapped = form.empty()
    swapped[...] = view.byteswap()
    copy = form.conform(swapped.view(view.dtype.newbyteorder()), "a")
    assert copy.strides == view.strides
    np.testing.assert_array_equal(copy, view)


def test_dense_strides_describe_the_same_as_none():
    assert TensorDesc.in_place(BASE.T) == TensorDesc.of(BASE.T)
    assert TensorDesc.in_place(BASE[:, :4]) != TensorDesc.of(BASE[:, :4])


def test_distinct_elements_are_not_copied_into_a_form_that_repeats():
    with pytest.raises(ValueError, match="a must repeat its elements"):
        TensorDesc.in_place(np.broadcast_to(BASE[0], BASE.shape)).conform(BASE, "a")
