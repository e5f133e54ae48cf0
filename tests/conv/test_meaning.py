"""What convolution means: the reference against PyTorch, the adjoint identity, and values worked out by hand."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, guarded, run_python, small_integers

import dnnlx
from dnnlx import Quant, post, reference

from .cases import FUNCTIONS, normal, random_case

BOTH = pytest.mark.parametrize("module", [dnnlx, reference], ids=["fast", "reference"])


def padding_pairs(case, size):
    stride, dilation, padding = (case.options[name] for name in ("stride", "dilation", "padding"))
    if padding == "same":
        axes = zip(size, case.w_shape[2:], stride, dilation, strict=True)
        totals = [max((-(-i // s) - 1) * s + (k - 1) * d + 1 - i, 0) for i, k, s, d in axes]
        return [(total // 2, total - total // 2) for total in totals]
    padding = np.array(0 if padding == "valid" else padding)
    return np.broadcast_to(padding[:, None] if padding.ndim == 1 else padding, (len(size), 2)).tolist()


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_reference_agrees_with_pytorch(function, seed):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    case = random_case(rng, function, work=2e5, layouts=False)
    src, w = normal(rng, case.src_shape, "f8"), normal(rng, case.w_shape, "f8")
    bias, axes = normal(rng, case.dst_shape[1], "f8"), w.ndim - 2
    options = {name: case.options[name] for name in ("stride", "dilation", "groups")}
    if function == "conv":
        mode = case.options["padding_mode"].replace("zeros", "constant")
        padded = np.pad(src, [(0, 0), (0, 0), *padding_pairs(case, src.shape[2:])], mode)
        expected = getattr(torch, f"conv{axes}d")(torch.tensor(padded), torch.tensor(w), **options).numpy()
    else:
        whole = getattr(torch, f"conv_transpose{axes}d")(torch.tensor(src), torch.tensor(w), **options).numpy()
        size = np.multiply(src.shape[2:], options["stride"]) if function == "conv_transpose" else case.dst_shape[2:]
        starts = [before for before, _ in padding_pairs(case, size)]
        whole = np.pad(whole, [(0, 0), (0, 0), *[(0, 8)] * axes])
        expected = whole[(..., *map(slice, starts, np.add(starts, case.dst_shape[2:])))]
    result = case.run(reference, src, w, bias=bias)
    assert result.shape == case.dst_shape
    np.testing.assert_allclose(result, expected + bias.reshape(-1, *[1] * axes), rtol=0, atol=1e-12)


def test_transpose_takes_padding_as_pytorch_does():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    x, w = small_integers(rng, (2, 4, 5, 6), "f8"), small_integers(rng, (4, 3, 3, 2), "f8")
    options = {"stride": (2, 3), "padding": (2, 0), "output_padding": (1, 2), "groups": 2, "dilation": (2, 1)}
    expected = torch.conv_transpose2d(torch.tensor(x), torch.tensor(w), **options).numpy()
    assert_same(dnnlx.conv_transpose(x, w, **options), expected)


@BOTH
@pytest.mark.parametrize("seed", range(40))
def test_the_data_gradient_is_the_adjoint(module, seed):
    rng = np.random.default_rng(seed)
    case = random_case(rng, "conv_backward_data", work=3e5)
    x, dy = (case.arrange(small_integers(rng, shape, "f8")) for shape in (case.dst_shape, case.src_shape))
    w = small_integers(rng, case.w_shape, "f8")
    y = module.conv(x, w, layout=case.layout, **case.options)
    assert np.sum(y * dy) == np.sum(x * case.run(module, dy, w))


def pointwise(x, w, **options):
    """One pixel with these channels, forward and backward."""
    forward = dnnlx.conv(x.reshape(1, -1, 1), w.reshape(1, -1, 1), **options)
    assert_same(dnnlx.conv_transpose(x.reshape(1, -1, 1), w.reshape(-1, 1, 1), **options), forward)
    return forward.item()


def test_integer_sums_neither_saturate_nor_pass_through_floats(any_isa):
    assert pointwise(np.uint8([255, 255]), np.int8([127, 127])) == 64770
    assert pointwise(np.int8([1]), np.int8([1])) == 1
    assert pointwise(np.full(1041, 127, "i1"), np.full(1041, 127, "i1")) == 16790289
    assert pointwise(np.int8([127]), np.int8([127]), quant=Quant(dst_scale=1e-6), dtype=np.int8) == 127


def test_integer_sums_wrap(isa):
    assert pointwise(np.full(70000, 255, "u1"), np.full(70000, 127, "i1")) == 70000 * 255 * 127 - 2**32


@BOTH
def test_padding_is_a_real_zero(isa, module):
    x, w = np.full((1, 1, 3, 3), 130, np.uint8), np.ones((1, 1, 3, 3), np.int8)
    y = module.conv(x, w, padding=1, quant=Quant(src_zero_point=128))
    assert_same(y[0, 0], np.int32([[8, 12, 8], [12, 18, 12], [8, 12, 8]]))


@BOTH
def test_rounding_and_saturation_come_last(isa, module):
    x, one = np.int8([[[1, 3, 5, -1, -3, -5]]]), np.int8([[[1]]])
    assert_same(module.conv(x, one, quant=Quant(dst_scale=2), dtype="i1"), np.int8([[[0, 2, 2, 0, -2, -2]]]))
    assert module.conv(100 * one, 2 * one, post_ops=[post.sum()], out=-100 * one) == 100


@pytest.mark.parametrize("taps", [3, 5000])
def test_a_lone_channel_has_no_stride(isa, taps):
    rng = np.random.default_rng(0)
    x, w = guarded(small_integers(rng, (2, 1, taps + 40), "f4")), small_integers(rng, (64, 1, taps), "f4")
    assert_same(*(module.conv(x, w, stride=4, algorithm="direct") for module in (dnnlx, reference)))


def test_a_deep_gradient_runs_its_epilogue_once_where_no_tap_reaches(isa):
    w, dy, dx = np.zeros((8200, 64, 1, 1), "f4"), np.zeros((1, 2, 2, 8200), "f4"), np.ones((1, 4, 4, 64), "f4")
    dnnlx.conv_backward_data(dy, w, dx.shape, stride=2, layout="nhwc", post_ops=[post.linear(1, 1), post.sum()], out=dx)
    assert (dx == 2).all()


def test_relu_keeps_nan(isa):
    y = dnnlx.conv(np.float32([[[np.nan, -1, 1, np.inf]]]), np.float32([[[1]]]), post_ops=[post.relu()])
    assert_same(y, np.float32([[[np.nan, 0, 1, np.inf]]]))


@pytest.mark.parametrize("algorithm", ["auto", "direct", "winograd"])
def test_16_bit_floats_are_transformed_and_summed_in_float32(isa, algorithm):
    for dtype in (np.float16, ml_dtypes.bfloat16):
        x, w = np.full((1, 64, 16, 16), 2048, dtype), np.full((64, 64, 3, 3), 2.0**-11, dtype)
        assert_same(dnnlx.conv(x, w, algorithm=algorithm), np.full((1, 64, 14, 14), 576, dtype))


@pytest.mark.parametrize("order", ["nchw", "nhwc"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e8, 1e3])
@pytest.mark.parametrize("function", [dnnlx.conv, dnnlx.conv_transpose])
def test_winograd_does_not_spread_an_outlier(isa, function, value, order):
    x, w = np.ones((1, 128, 12, 12), np.float32), np.ones((128, 128, 3, 3), np.float32)
    x[0, 7, 5, 5] = value
    cells = np.r_[2, [3] * 10, 2]
    expected = 128.0 * np.outer(cells, cells)
    expected[4:7, 4:7] += value - 1
    x = x if order == "nchw" else np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    y = function(x, w, padding=1, algorithm="winograd")
    np.testing.assert_allclose(y, np.broadcast_to(expected, y.shape), rtol=2e-5)


@pytest.mark.parametrize("fill", [-9999, 1e20, 3e38])
def test_a_fill_value_leaves_other_outputs_accurate(isa, fill):
    rng = np.random.default_rng(0)
    x, w = normal(rng, (2, 32, 30, 41), "f4"), normal(rng, (32, 32, 3, 3), "f4") / 1000
    clean = np.ones((2, 1, 30, 41), bool)
    for n, rows, columns in [
        (0, slice(0, 1), slice(7, 8)),
        (0, slice(20, 30), slice(0, 41)),
        (1, slice(3, 25), slice(5, 33)),
    ]:
        x[n, :, rows, columns], clean[n, :, rows, columns] = fill, False
    clean = reference.conv(~clean, np.ones((1, 1, 3, 3)), padding=1) == 0
    y, exact = (
        np.where(clean, y, 0)
        for y in (dnnlx.conv(x, w, padding=1, algorithm="winograd"), reference.conv(x, w, padding=1))
    )
    assert np.abs(y - exact).max() <= 2e-5 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((1, 1_000_000, 2), (2, 1_000_000, 1)),
        ((1, 1, 300_004), (1, 1, 300_000)),
        ((1, 8192, 6, 6), (2, 8192, 3, 3)),
        ((1, 8, 130, 130), (1, 8, 128, 128)),
    ],
    ids=str,
)
def test_long_sums_stay_accurate(isa, x_shape, w_shape):
    rng = np.random.default_rng(0)
    x, w = rng.random(x_shape, np.float32), rng.random(w_shape, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype("f8"), w.shape[1:])[0]
    exact = np.stack([[np.vdot(windows[at], kernel) for at in np.ndindex(windows.shape[: x.ndim - 2])] for kernel in w])
    assert np.abs(dnnlx.conv(x, w).reshape(exact.shape) - exact).max() <= 2e-5 * exact.max()


def test_few_channels_and_direct_keep_exact_zeros(isa):
    for ic, oc, algorithm in [
        (3, 64, "auto"),
        (7, 128, "auto"),
        (128, 7, "auto"),
        (15, 16, "auto"),
        (64, 64, "direct"),
    ]:
        x, w = np.zeros((1, ic, 20, 20), "f4"), normal(np.random.default_rng(0), (oc, ic, 3, 3), "f4")
        x[..., 9, 9] = 0.1
        assert np.count_nonzero(dnnlx.conv(x, w, algorithm=algorithm)) == oc * 9


def test_denormals_are_kept_unless_flushed(isa):
    x, w = np.full((8, 1, 5000), 2.0**-140, "f4"), np.ones((4, 1, 2), "f4")
    with dnnlx.flush_denormals():
        flushed = dnnlx.conv(x, w)
    assert not flushed.any()
    assert (dnnlx.conv(x, w) == 2.0**-139).all()


@BOTH
def test_empty_arrays(module):
    def shape_of(function, x_shape, w_shape, *more, **options):
        y = function(np.ones(x_shape, "f4"), np.ones(w_shape, "f4"), *more, **options)
        assert (y == 2).all()
        return y.shape

    assert shape_of(module.conv, (0, 3, 8, 8), (4, 3, 3, 3)) == (0, 4, 6, 6)
    assert shape_of(module.conv, (2, 3, 8, 8), (0, 3, 3, 3)) == (2, 0, 6, 6)
    assert shape_of(module.conv, (2, 0, 8, 8), (4, 0, 3, 3), [2] * 4) == (2, 4, 6, 6)
    assert shape_of(module.conv, (2, 3, 0, 8), (4, 3, 3, 3), [2] * 4, padding=2) == (2, 4, 2, 10)
    assert shape_of(module.conv_transpose, (0, 4, 6, 6), (4, 3, 3, 3)) == (0, 3, 8, 8)
    assert shape_of(module.conv_backward_data, (2, 0, 6, 6), (0, 3, 3, 3), (2, 3, 8, 8), [2] * 3) == (2, 3, 8, 8)


@pytest.mark.parametrize("channels", [1, 3, 9, 17])
@pytest.mark.parametrize("types", [("f4", "f4"), ("u1", "i1"), ("f2", "f2")], ids=str)
def test_no_byte_outside_an_array_is_touched(any_isa, channels, types):
    rng = np.random.default_rng(0)
    for layout, side, groups in [("ncw", "end", 1), ("nwc", "end", channels), ("nwc", "end", 1), ("nwc", "start", 1)]:
        x = guarded(small_integers(rng, (1, channels, 5) if layout == "ncw" else (1, 5, channels), types[0]), side)
        w = guarded(small_integers(rng, (channels, channels // groups, 3), types[1]), side)
        options = {"bias": guarded(np.ones(channels, "f4"), side), "padding": 1, "groups": groups, "layout": layout}
        expected = reference.conv(x, w, **options)
        out = guarded(np.zeros_like(expected), side)
        assert_same(dnnlx.conv(x, w, algorithm="direct", out=out, **options), expected)


def test_offsets_beyond_32_bits():
    """The input's pages are never written, so they take no memory."""
    source = """
        import numpy as np, dnnlx
        x = np.zeros((1, 32, 513, 512, 256), np.uint8)
        x[0, -1, -1, -1, -1] = 7
        for x in (x, x.reshape(1, 513, 512, 256, 32).transpose(0, 4, 1, 2, 3)):
            y = dnnlx.conv(x, np.ones((1, 32, 1, 1, 1), np.int8), dtype=np.uint8)
            print(y.shape, y.flat[-1], np.count_nonzero(y))
    """
    assert run_python(source).splitlines() == ["(1, 1, 513, 512, 256) 7 1"] * 2


def test_no_input_channels_give_zeros(isa):
    y = dnnlx.conv(np.ones((1, 0, 4, 4, 16), "f4"), np.ones((32, 0, 3, 3), "f4"), layout="nChw16c")
    assert_same(y, np.zeros((1, 2, 2, 2, 16), "f4"))
    y = dnnlx.conv_transpose(np.ones((1, 2, 2, 0), "f4"), np.ones((0, 3, 2, 2), "f4"), stride=2, layout="nhwc")
    assert_same(y, np.zeros((1, 4, 4, 3), "f4"))
