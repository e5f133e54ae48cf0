"""Every depthwise plan against the reference, whether or not it is the cheapest."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, small_integers

import dnnlx
from dnnlx import Quant, post, reference
from dnnlx._conv import depthwise, plan
from dnnlx._core import cpu, kernels

from .cases import BF16, BYTE_PAIRS, FLOAT_PAIRS, Case, exact_epilogue, normal, operands, pick, random_case, zero_points


@pytest.fixture
def chosen(isa, rng, monkeypatch):
    """The plans that ran: any depthwise one, on a CPU whose caches may be tiny. All their kernels must be generated."""

    def choose(r, algorithm):
        if not (offered := list(depthwise.candidates(r))):
            return cheapest(r, algorithm)
        plans.append(next((offer for offer in offered if offer.detail.fold), pick(rng, offered[:1] * 2 + offered)))
        return plans[-1]

    def make(spec):
        kernel = usual(spec)
        if type(spec) is kernels.BrdgmmSpec and spec.a_type != "f8":  # whose narrow operands need portable code
            assert kernel.code_bytes or isa == "portable", spec
        return kernel

    plans, cheapest, usual = [], plan.choose, kernels.make
    monkeypatch.setattr(plan, "choose", choose)
    monkeypatch.setattr(kernels, "make", make)
    caches = pick(rng, [{}, {"l1_bytes": 4 << 10, "l2_bytes": 16 << 10, "l3_bytes": 16 << 10}])
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(**caches))
    return plans


def depthwise_case(rng):
    """A random geometry, with other channels."""
    case = random_case(rng, channels=16, work=3e4, layouts=False, kernels=(1, 2, 3, 3, 3, 3, 5, 7))
    group = pick(rng, [1, 1, 1, 1, 2, 4, 8])
    channels = group * pick(rng, [3, 16, 20, 33, 64, 83, 208 // group])
    case = replace(
        case,
        src_shape=(case.src_shape[0], channels, *case.src_shape[2:]),
        w_shape=(channels, group, *case.w_shape[2:]),
        dst_shape=(case.dst_shape[0], channels, *case.dst_shape[2:]),
        options=case.options | {"groups": channels // group},
    )
    spatial = "dhw"[5 - len(case.src_shape) :]
    return replace(case, layout=pick(rng, [None, f"nC{spatial}16c", *[f"n{spatial}c"] * 3]))


def assert_exact(rng, case):
    types = pick(rng, FLOAT_PAIRS + BYTE_PAIRS)
    draw, (options, out) = small_integers, exact_epilogue(rng, case, types)
    if types in BYTE_PAIRS and rng.random() < 0.7:
        quant = pick(rng, [None, Quant(src_zero_point=7), Quant(**zero_points(rng, case, types))])
        draw, options, out = full_range, {"quant": quant}, None
    src, w = operands(rng, case, types, draw)
    print(case, src.dtype, options)
    outs = [None if out is None else guarded(out, case.side) for _ in range(2)]
    assert_same(case.run(dnnlx, src, w, out=outs[0], **options), case.run(reference, src, w, out=outs[1], **options))


@pytest.mark.parametrize("seed", range(24))
def test_layers_are_exact(chosen, rng, seed):
    assert_exact(rng, depthwise_case(rng))


@pytest.mark.parametrize("seed", range(8))
def test_planes_with_a_stride_of_two_are_read_in_place(isa, rng, seed):
    taps, (height, width) = pick(rng, [3, 5]), rng.integers([9, 56], [20, 150]).tolist()
    x, w = (
        small_integers(rng, shape, "f8" if seed % 4 == 0 else "f4")
        for shape in ((1, 3, height, width), (3, 1, taps, taps))
    )
    x, options = guarded(x, pick(rng, ["start", "end"])), {"stride": 2, "padding": pick(rng, ["same", 0]), "groups": 3}
    primitive = dnnlx.Conv(dnnlx.ConvDesc(x, w, **options))
    assert_same(primitive(x, w), reference.conv(x, w, **options))
    assert primitive.scratch_bytes < 1024


@pytest.mark.parametrize("seed", range(10))
def test_long_rows_of_taps_are_folded(chosen, rng, seed):
    channels, height, width = pick(rng, [1, 3]), pick(rng, [1, 1, 2]), pick(rng, [17, 25, 32, 63, 530])
    size = pick(rng, [1, 3]), pick(rng, [5, 64, 333, 4800])
    options = {"padding": "same", "groups": channels, "padding_mode": pick(rng, ["zeros", "zeros", "edge"])}
    shape, layout = (2, channels, *size), pick(rng, [None, "nhwc"])
    assert_exact(rng, Case("conv", shape, (channels, 1, height, width), shape, options, layout))
    assert chosen[0].detail.fold


@pytest.mark.parametrize("stride", [1, 2])
def test_one_long_row_of_results_fits_the_registers(isa, rng, stride):
    x, w = small_integers(rng, (1, 1, 9, 700), "f4"), small_integers(rng, (1, 1, 9, 3), "f4")
    for taps in (5, 9):
        arrays, options = (x[:, :, :taps], w[:, :, :taps]), {"padding": (0, 1), "stride": stride}
        primitive = dnnlx.Conv(dnnlx.ConvDesc(*arrays, **options))
        assert_same(primitive(*arrays), reference.conv(*arrays, **options))
        assert all(kernel.code_bytes for kernel in primitive.kernels) == (isa != "portable")


@pytest.mark.parametrize("kernel", [(3, 3), (11, 11), (3, 3, 3)])
@pytest.mark.parametrize("function", ["conv", "conv_transpose"])
def test_fetching_ahead_along_padded_rows_fits_the_registers(isa, rng, monkeypatch, kernel, function):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0))
    monkeypatch.setattr(plan, "choose", lambda r, _: next(p for p in depthwise.candidates(r) if p.detail.axis == 1))
    x = small_integers(rng, (1, 2, *(3, 40, 300)[-len(kernel) :]), "f4")
    w, forward = small_integers(rng, (2, 1, *kernel), "f4"), function == "conv"
    options = {"padding": 1, "groups": 2, "stride": 1 if forward else 2}
    desc = (dnnlx.ConvDesc if forward else dnnlx.ConvTransposeDesc)(x, w, **options)
    primitive = (dnnlx.Conv if forward else dnnlx.ConvBackwardData)(desc)
    assert_same(primitive(x, w), getattr(reference, function)(x, w, **options))
    assert all(kernel.code_bytes for kernel in primitive.kernels) == (isa != "portable")


@pytest.mark.parametrize(("stride", "width"), [(1, 1 << 20), (2, 3 << 18)])
def test_rows_too_long_to_fetch_ahead_keep_their_generated_kernels(isa, stride, width):
    x, w = dnnlx.TensorDesc((1, 12, width, 64), "f4"), dnnlx.TensorDesc((64, 1, 3, 3), "f4")
    primitive = dnnlx.Conv(dnnlx.ConvDesc(x, w, groups=64, stride=stride, padding=1, layout="nhwc"))
    assert all(kernel.code_bytes for kernel in primitive.kernels) == (isa != "portable")


def test_a_nan_spoils_only_its_windows_in_a_folded_row(chosen, rng):
    x, w = small_integers(rng, (1, 1, 700), "f4"), small_integers(rng, (1, 1, 37), "f4")
    x[..., 300] = np.nan
    assert_same(dnnlx.conv(x, w), reference.conv(x, w))


@pytest.mark.parametrize("channels", [32, 48, 96, 128])
@pytest.mark.parametrize(
    "types", [("u1", "i1", "u1"), ("u1", "i1", BF16), (BF16, BF16, BF16)], ids=["u8", "mix", "bf16"]
)
def test_narrow_results_stream_only_whole_lines(isa, rng, monkeypatch, channels, types):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0))
    x, w = small_integers(rng, (1, 7, 9, channels), types[0]), small_integers(rng, (channels, 1, 3, 3), types[1])
    for mode in ("zeros", "edge"):
        options = {"padding": 1, "padding_mode": mode, "groups": channels, "layout": "nhwc", "dtype": types[2]}
        assert_same(dnnlx.conv(x, w, **options), reference.conv(x, w, **options))


def test_a_new_result_of_one_channel_is_written_in_place():
    x = np.moveaxis(np.zeros((1, 600, 700, 1), "f4"), -1, 1)
    dnnlx.cache_clear()
    tracemalloc.start()
    try:
        y = dnnlx.conv(x, np.ones((1, 1, 1, 9), "f4"))
        assert tracemalloc.get_traced_memory()[1] < 1.5 * y.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("step", [post.gelu(), post.mish(), post.hardswish()], ids=str)
def test_a_long_epilogue_follows_a_tile_from_line_to_line(isa, rng, step):
    x, w, skip = (normal(rng, shape, "f4") for shape in ((1, 11, 9, 40), (40, 1, 3, 3), (1, 11, 9, 40)))
    with dnnlx.verify():
        y = dnnlx.conv(x, w, padding=1, groups=40, layout="nhwc", post_ops=[post.add(skip), step])
    assert np.isfinite(y).all()


@pytest.mark.parametrize("seed", range(30))
def test_both_phases_of_a_row_are_made_together(chosen, rng, seed):
    axes, channels = pick(rng, [1, 2, 2, 3]), pick(rng, [3, 16, 20, 33, 83, 208])
    size = [*rng.integers(7, 10, axes - 1), 2 * rng.integers(4, 30)]
    kernel, stride = rng.integers(2, 7, axes), [*rng.integers(1, 3, axes - 1), 2]
    padding = rng.integers(0, kernel[:, None] + 1, (axes, 2))
    out = (size + padding.sum(1) - kernel) // stride + 1
    options = {"stride": np.array(stride).tolist(), "padding": padding.tolist(), "groups": channels}
    shapes = (2, channels, *out.tolist()), (channels, 1, *kernel.tolist()), (2, channels, *np.array(size).tolist())
    spatial = "dhw"[-axes:]
    layout = pick(rng, [None, f"nC{spatial}16c", *[f"n{spatial}c"] * 3])
    assert_exact(rng, Case("conv_backward_data", *shapes, options, layout, side=pick(rng, ["start", "end"])))


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("dilation", [3, 5, 7, 9, 11, 41])
def test_a_dilation_may_set_two_phases_far_apart(isa, rng, dilation, channels):
    dy, w = (
        guarded(small_integers(rng, (1, 3, 50, channels), "f4")),
        rng.integers(1, 9, (channels, 1, 1, 2)).astype("f4"),
    )
    options = {"stride": (1, 2), "dilation": (1, dilation), "groups": channels, "layout": "nhwc"}
    assert_same(*(module.conv_transpose(dy, w, **options) for module in (dnnlx, reference)))


@pytest.mark.parametrize("seed", range(24))
def test_both_phases_of_a_planar_row_at_once(any_isa, rng, monkeypatch, seed):
    def choose(r, algorithm):
        plans.extend(offer for offer in depthwise.candidates(r) if offer.detail.axis == 1)
        return plans[-1]

    plans = []
    monkeypatch.setattr(plan, "choose", choose)
    kernel, size = rng.integers(2, 8, 2), (int(rng.integers(7, 20)), int(rng.integers(7, 80)))
    stride, padding = np.array([pick(rng, [1, 2]), 2]), rng.integers(0, kernel)
    y_size = ((size + 2 * padding - kernel) // stride + 1).tolist()
    options = {"stride": stride.tolist(), "padding": padding.tolist(), "groups": 2}
    assert_exact(rng, Case("conv_backward_data", (1, 2, *y_size), (2, 1, *kernel), (1, 2, *size), options, None))
    assert plans[0].detail.phases == 2 or plans[0].tile.raw  # as for a float64 result of float32 sums
