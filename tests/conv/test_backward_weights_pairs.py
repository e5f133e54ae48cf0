"""The kernel that pairs bfloat16 pixels, alone: its portable form runs only where generated code is refused."""

import numpy as np
import pytest
from helpers import guarded

from dnnlx._core import kernels


@pytest.mark.parametrize("present", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("n", [1, 15, 16, 17, 32, 33, 95])
def test_pairs_and_their_extremes(isa, n, present):
    rng = np.random.default_rng(n)
    halves = [guarded(rng.integers(0, 1 << 16, (3, n), np.uint16) * (rng.random((3, n)) < 0.8), "end") for _ in present]
    pairs = guarded(np.full((3, n, 2), 77, np.uint16), "end")
    extremes = np.repeat(np.uint16([[0xFFFF], [0]]), 32, axis=1)
    sources = (half.ctypes.data * has for half, has in zip(halves, present, strict=True))
    args = np.int64([*sources, pairs.ctypes.data, 3, n, 2 * n, 4 * n, extremes.ctypes.data])
    kernels.make(kernels.PairSpec(*present))(args.ctypes.data)
    expected = np.stack(halves, axis=-1) * np.uint16(present)
    np.testing.assert_array_equal(pairs, expected)
    assert (extremes[0].min(), extremes[1].max()) == ((2 * expected - 1).min(), (2 * expected).max())
