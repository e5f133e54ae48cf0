"""The CPU's bfloat16 products take denormals for zero, and no result may show it."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import dnnlx

# Each gives all 32 by 32 results of `a @ b`.
PRODUCTS = {
    "matmul": lambda a, b: dnnlx.matmul(a, b, dtype="f4"),
    "matmul of Weights": lambda a, b: dnnlx.matmul(a, dnnlx.Weights(b), dtype="f4"),
    "brgemm": lambda a, b: dnnlx.brgemm([a], [b], dtype="f4"),
    "skipping brgemm": lambda a, b: dnnlx.brgemm(a[None], b[None], skip_rows=[(0, 0)], dtype="f4"),
    "conv": lambda a, b: dnnlx.conv(a, dnnlx.Weights(b.T[..., None]), layout="wc", dtype="f4"),
    "data gradient": lambda a, b: dnnlx.conv_backward_data(a, b[..., None], (32, 32), layout="wc", dtype="f4"),
    "weight gradient": lambda a, b: dnnlx.conv_backward_weights(b, a.T.copy(), (32, 32, 1), layout="wc")[0][..., 0],
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(("small", "factor"), [(2.0**-130, 1), (2.0**-130, 2.0**100), (2.0**-70, 2.0**-70)])
def test_one_tiny_product_among_ordinary_ones(isa, product, small, factor):
    a, b = np.ones((32, 32), bfloat16), (np.eye(32) * factor).astype(bfloat16)
    a[-1, -1] = small
    np.testing.assert_array_equal(PRODUCTS[product](a, b), a.astype("f8") * factor)
