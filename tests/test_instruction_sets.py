"""The public functions, end to end, at every instruction set: on the CPU where it can, and otherwise emulated."""

from functools import partial

import emulator
import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, small_integers

import dnnlx
from dnnlx import Quant, post, reference
from dnnlx._conv import plan, shifted
from dnnlx._core.dtypes import BF16, F16, F32, F64, S8, S32, U8

PAIRS = [(F32, F32), (F64, F64), (BF16, BF16), (F16, F16), (U8, S8), (S8, S8), (U8, U8)]
every_pair = pytest.mark.parametrize("x_type, w_type", PAIRS, ids=str)
every_float = pytest.mark.parametrize("dtype", [F32, F64, BF16, F16], ids=str)
both_orders = pytest.mark.parametrize("last", [False, True], ids=["nchw", "nhwc"])


def data(shape, dtype, last=False):
    """Values whose sums are exact, against a guard page, with axis 1 innermost if `last`."""
    values = (full_range if dtype.kind in "iu" else small_integers)(np.random.default_rng(shape), shape, dtype)
    return guarded(np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if last else values)


def exactly(name, *args, **options):
    results, expected = (getattr(module, name)(*args, **options) for module in (dnnlx, reference))
    for pair in zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]:
        assert_same(*pair)


def closely(name, *args, **options):
    with dnnlx.verify():
        getattr(dnnlx, name)(*args, **options)


# x's shape, w's shape, geometry
CONVOLUTIONS = {
    "3x3": ((1, 68, 3, 19), (35, 68, 3, 3), {"padding": 1}),
    "1x1": ((2, 76, 3, 7), (17, 76, 1, 1), {}),
    "first": ((1, 3, 9, 37), (17, 3, 7, 7), {"stride": 2, "padding": 3}),
    "depthwise": ((1, 17, 5, 9), (17, 1, 3, 3), {"padding": 1, "groups": 17}),
    "grouped": ((1, 12, 21), (12, 4, 3), {"dilation": 2, "groups": 3}),
    "signal": ((1, 1, 150), (1, 1, 35), {"padding": "same"}),
    "filter": ((1, 1, 3, 5, 37), (1, 1, 2, 3, 3), {"padding": "same"}),
}


@every_pair
@both_orders
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_its_data_gradient(any_isa, name, last, x_type, w_type):
    x_shape, w_shape, geometry = CONVOLUTIONS[name]
    x, w = data(x_shape, x_type, last), data(w_shape, w_type)
    exactly("conv", x, w, algorithm="direct", **geometry)
    if name in ("3x3", "first") and last:
        dy = data(dnnlx.ConvDesc(x, w, **geometry).dst_shape, x_type, last)
        exactly("conv_backward_data", dy, w, x_shape, algorithm="direct", **geometry)


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_weight_gradient(any_isa, name, dtype):
    x_shape, w_shape, geometry = CONVOLUTIONS[name]
    x = data(x_shape, dtype, True)
    dy = data(dnnlx.ConvDesc(x, data(w_shape, dtype), **geometry).dst_shape, dtype, True)
    exactly("conv_backward_weights", x, dy, w_shape, algorithm="direct", **geometry)


@every_float
@both_orders
@pytest.mark.parametrize("oc", [1, 3, 4])
def test_multiplying_first(any_isa, monkeypatch, oc, last, dtype):
    monkeypatch.setattr(plan, "choose", lambda r, _: next(shifted.candidates(r)))
    exactly("conv", data((1, 34, 3, 19), dtype, last), data((oc, 34, 7, 5), dtype), padding="same")


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_winograd(any_isa, dtype):
    x, w = data((1, 17, 9, 9), dtype), data((17, 17, 3, 3), dtype)
    closely("conv", x, w, padding=1, algorithm="winograd", post_ops=[post.relu()])


@pytest.mark.parametrize("dtype", [U8, S8], ids=str)
def test_a_quantized_layer(any_isa, dtype):
    x, w = data((1, 64, 2, 18), dtype, True), dnnlx.Weights(data((33, 64, 3, 3), S8))
    quant = Quant(2**-6, 3, 2.0 ** -(np.arange(33) % 3 + 6), dst_scale=0.5, dst_zero_point=5)
    steps = [post.add(data((1, 33, 2, 18), dtype, True), scale=0.25), post.relu()]
    closely("conv", x, w, data((33,), F32), padding=1, quant=quant, post_ops=steps, dtype=dtype)


@every_pair
def test_matrix_products(any_isa, x_type, w_type):
    exactly("matmul", data((37, 150), x_type), data((150, 35), w_type))
    exactly("matmul", data((3, 17, 68), x_type), data((3, 68, 33), w_type))
    exactly("matmul", data((9, 3, 4), x_type), data((9, 4, 3), w_type))
    exactly("brgemm", data((3, 21, 76), x_type), data((3, 76, 19), w_type), skip_rows=[(0, 0), (2, 0), (0, 7)])
    exactly("brdgmm", data((3, 5, 19), x_type), data((3, 19), w_type))


@both_orders
@pytest.mark.parametrize("dtype", [F32, F64, BF16, F16, U8, S32], ids=str)
def test_pooling_resampling_and_reordering(any_isa, dtype, last):
    x = data((1, 19, 5, 21), dtype, last)
    exactly("pool", x, 3, stride=2, padding=1)
    closely("pool", x, 2, mode="avg")
    exactly("resample", x, (7, 9), mode="nearest")
    closely("resample", x, (3, 31))
    exactly("reorder", x, "nchw", "nChw16c")


@both_orders
@every_float
def test_normalization_and_gradients(any_isa, dtype, last):
    x, dy = data((1, 19, 4, 9), dtype, last), data((1, 19, 2, 4), dtype, last)
    closely("lrn", x, alpha=0.1, beta=0.6)
    closely("lrn_backward", x, x, 3, alpha=0.1, within_channel=True)
    exactly("pool_backward", x, dy, 2)
    closely("resample_backward", dy, (4, 9), mode="cubic")


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 33, 64)], ids=["alone", "tiled"])
class TestKnownIntegerFaults:
    """Each is given as small as it can be, and as a layer of (rows, columns, output channels) that fills tiles."""

    @staticmethod
    def dot(shape, x, w, **options):
        """The value that a 1x1 convolution of this pixel and this filter gives everywhere."""
        rows, columns, filters = shape
        x, w = (np.pad(vector, (0, (filters > 1) * (-len(vector) % 128))) for vector in (x, w))
        result = dnnlx.conv(np.tile(x, (rows, columns, 1)), np.tile(w[:, None, None], (filters, 1, 1, 1)), **options)
        (value,) = np.unique(result)
        return value

    def test_no_sixteen_bit_saturation(self, any_isa, shape):
        assert self.dot(shape, np.array([255, 255], U8), np.array([127, 127], S8), layout="hwc") == 64770
        assert self.dot(shape, np.array([1], S8), np.array([1], S8), layout="hwc") == 1

    def test_sums_never_pass_through_float(self, any_isa, shape):
        assert self.dot(shape, np.full(1041, 127, U8), np.full(1041, 127, S8), layout="hwc") == 16790289

    def test_ties_round_to_even(self, any_isa, shape):
        halved = partial(self.dot, shape, w=np.array([1], S8), layout="hwc", quant=Quant(dst_scale=2), dtype=S8)
        assert [halved(np.array([x], S8)) for x in (1, 3, 5, -1, -3, -5)] == [0, 2, 2, 0, -2, -2]

    def test_clamping_comes_before_conversion(self, any_isa, shape):
        x = np.array([127], S8)
        assert self.dot(shape, x, x, layout="hwc", quant=Quant(dst_scale=1e-6), dtype=S8) == 127

    def test_clamping_comes_after_the_sum_post_op(self, any_isa, shape):
        options = {"layout": "hwc", "out": np.full(shape, -100, S8), "post_ops": [post.sum()]}
        assert self.dot(shape, np.array([100], S8), np.array([2], S8), **options) == 100

    def test_padding_holds_the_zero_point(self, any_isa, shape):
        width, channels = max(shape[1], 3), shape[2]
        x, w = np.full((3, width, channels), 130, U8), np.ones((channels, channels, 3, 3), S8)
        result = dnnlx.conv(x, w, padding=1, layout="hwc", quant=Quant(src_zero_point=128))
        taps = np.outer([2, 3, 2], [2, *[3] * (width - 2), 2])
        assert_same(result, np.repeat(2 * channels * taps[..., None], channels, 2).astype(S32))


def test_known_rounding_faults(any_isa):
    assert dnnlx.resample(np.array([1, 2], U8), (6,)).tolist() == [1, 1, 1, 2, 2, 2]
    ones = np.ones((1, 1, 40, 40), BF16)
    assert dnnlx.conv_backward_weights(ones, ones, (1, 1, 1, 1))[1].tolist() == [1600]


@pytest.mark.skipif(not emulator.AVAILABLE, reason="the emulator needs Linux on x86-64")
@pytest.mark.parametrize(
    "x_type, w_type, feature", [(U8, S8, "AMX_INT8"), (S8, S8, "AMX_INT8"), (BF16, BF16, "AMX_BF16")]
)
def test_ordinary_layers_keep_one_configuration_of_tiles(x_type, w_type, feature):
    from emulator.machine import shared_machine

    x, tiles = data((1, 64, 3, 28), x_type, True), shared_machine().tiles
    for name, operands, options in [
        ("conv", (x, data((64, 64, 3, 3), w_type)), {"padding": 1}),
        ("conv", (x, data((64, 64, 1, 1), w_type)), {}),
        ("matmul", (data((96, 256), x_type), data((256, 64), w_type)), {}),
    ]:
        with emulator.running("amx", emulate=True) as used:
            before = tiles.configurations
            exactly(name, *operands, **options)
        assert feature in used
        assert tiles.configurations - before <= 1
