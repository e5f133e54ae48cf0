"""Sizes that plans treat apart: strides that crowd the sets of L1, taps along z alone, and very few channels."""

import numpy as np
import pytest
from helpers import assert_same, guarded, small_integers

import dnnlx
from dnnlx import reference
from dnnlx._core import cpu

from .cases import BF16, FLOAT_PAIRS, Case, exact_epilogue, operands, pick


@pytest.fixture
def any_last_cache(isa, rng, monkeypatch):
    """A tiny one makes every job large enough to stream and to fetch ahead."""
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=pick(rng, [16 << 10, 32 << 20])))


def assert_all_directions_exact(rng, x_shape, w_shape, layouts, stride=1):
    types = pick(rng, [*FLOAT_PAIRS, ("u1", "i1")])
    groups, layout = x_shape[1] // w_shape[1], pick(rng, layouts)
    options = {"stride": stride, "padding": "same", "groups": groups}
    y_shape = (x_shape[0], w_shape[0], *(-(-np.array(x_shape[2:]) // stride)).tolist())
    for function, src_shape, dst_shape in (("conv", x_shape, y_shape), ("conv_backward_data", y_shape, x_shape)):
        case = Case(function, src_shape, w_shape, dst_shape, options, layout)
        more, out = exact_epilogue(rng, case, types) if rng.random() < 0.3 else ({}, None)
        arrays = operands(rng, case, types, small_integers)
        print(case, types, more)
        actual, expected = (
            case.run(module, *arrays, algorithm="direct", out=out if out is None else guarded(out), **more)
            for module in (dnnlx, reference)
        )
        assert_same(actual, expected)
    dtype = pick(rng, ["f4", "f4", "f8", BF16])
    x, dy = (case.arrange(small_integers(rng, shape, dtype)) for shape in (x_shape, y_shape))
    actual, expected = (
        module.conv_backward_weights(x, dy, w_shape, layout=layout, algorithm="direct", **options)
        for module in (dnnlx, reference)
    )
    for ours, exact in zip(actual, expected, strict=True):
        assert_same(ours, exact)


@pytest.mark.parametrize("seed", range(16))
def test_depthwise_layers_of_power_of_two_channels(any_last_cache, rng, seed):
    channels, group, taps = pick(rng, [64, 128, 256, 512, 1024]), pick(rng, [1, 1, 2, 4, 8]), pick(rng, [3, 3, 5, 7])
    x_shape = (1, channels, rng.integers(1, 9), rng.integers(1, 2560 // channels + 12))
    layouts = ["nhwc", "nhwc", "nhwc", None]
    assert_all_directions_exact(rng, x_shape, (channels, group, taps, taps), layouts, pick(rng, [1, 1, 2]))


@pytest.mark.parametrize("seed", range(12))
def test_filters_on_rows_of_whole_pages(any_last_cache, rng, seed):
    channels, kernel = pick(rng, [1, 1, 2, 3, 4, 5]), pick(rng, [(3, 3), (5, 5), (7, 3), (9, 1), (1, 9)])
    x_shape = (1, channels, rng.integers(1, 14), pick(rng, [512, 1024]))
    assert_all_directions_exact(rng, x_shape, (channels, 1, *kernel), ["nhwc", "nhwc", None], pick(rng, [1, 1, 2]))


@pytest.mark.parametrize("seed", range(12))
def test_taps_along_z_alone(any_last_cache, rng, seed):
    ic, oc, groups = pick(rng, [(1, 1, 1), (1, 1, 3), (1, 1, 24), (5, 19, 1), (16, 2, 2)])
    x_shape, stride = (2, ic * groups, *rng.integers(1, 12, 3)), [pick(rng, [1, 1, 2]), 1, 1]
    w_shape = (oc * groups, ic, pick(rng, [2, 3, 9]), 1, 1)
    assert_all_directions_exact(rng, x_shape, w_shape, [None, "ndhwc", "nCdhw8c", "nhdwc", "ncdwh"], stride)


@pytest.mark.parametrize("seed", range(8))
def test_depthwise_kernels_of_one_column(any_last_cache, rng, seed):
    channels, stride = pick(rng, [16, 21, 64]), rng.integers(1, 3, 2).tolist()
    x_shape, w_shape = (2, channels, *rng.integers(1, 30, 2)), (channels, 1, pick(rng, [3, 7, 21]), 1)
    assert_all_directions_exact(rng, x_shape, w_shape, ["nhwc"], stride)


@pytest.mark.parametrize("seed", range(12))
def test_few_output_channels(any_last_cache, rng, seed):
    ic, oc, groups = pick(rng, [7, 16, 33, 64, 1024]), pick(rng, [1, 1, 2, 3, 4]), pick(rng, [1, 1, 2])
    x_shape, taps = (1, ic * groups, rng.integers(1, 6), rng.integers(1, 40)), pick(rng, [1, 3])
    assert_all_directions_exact(rng, x_shape, (oc * groups, ic, taps, taps), ["nhwc", "nhwc", None], pick(rng, [1, 2]))


@pytest.mark.parametrize("dtype", ["f2", BF16])
@pytest.mark.parametrize("seed", range(8))
def test_narrow_planes_into_few_channels(any_last_cache, rng, dtype, seed):
    groups, ic, oc, kernel = (
        pick(rng, [1, 1, 3]),
        *rng.integers(1, (40, 12)),
        pick(rng, [(1, 1), (1, 1), (3, 1), (2, 3)]),
    )
    x = guarded(small_integers(rng, (2, groups * ic, *rng.integers(3, (9, 150))), dtype))
    w, options = small_integers(rng, (groups * oc, ic, *kernel), dtype), {"padding": (1, 0), "groups": groups}
    assert_same(*(module.conv(x, w, algorithm="direct", **options) for module in (dnnlx, reference)))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("ic", "oc", "groups", "taps"), [(96, 96, 96, 3), (512, 512, 512, 3), (16, 256, 1, 1)])
def test_bits_do_not_depend_on_where_a_streamed_result_lies(isa, rng, monkeypatch, ic, oc, groups, taps, stride):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=16 << 10))
    x, w = rng.standard_normal((2, 12, 13, ic), "f4"), rng.standard_normal((oc, ic // groups, taps, taps), "f4")
    options = {"stride": stride, "padding": "same", "groups": groups, "layout": "nhwc"}
    y = dnnlx.conv(x, w, **options)
    room = np.empty(y.size + 2048, "f4")
    for after in (4, 64, 1024):  # bytes past the cache line of x, within a page
        out = room[(x.ctypes.data // 64 * 64 + after - room.ctypes.data) % 4096 // 4 :][: y.size].reshape(y.shape)
        assert_same(dnnlx.conv(x, w, out=out, **options), y)


def test_a_staged_grouped_result_takes_little_scratch(isa):
    x, w = dnnlx.TensorDesc((1, 64, 64, 1024), "f4"), dnnlx.TensorDesc((24576, 1, 1, 1), "f4")
    assert dnnlx.Conv(dnnlx.ConvDesc(x, w, groups=1024, layout="nhwc", dtype="f8")).scratch_bytes < 2 << 20
