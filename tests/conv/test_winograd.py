"""The corners of Winograd's tiles that random layers seldom reach."""

import numpy as np
import pytest
from helpers import assert_same, full_range, guarded

import dnnlx
from dnnlx import Quant, Weights, reference
from dnnlx._conv import exact, tiling, winograd
from dnnlx._core import cpu

from .cases import normal, pick


@pytest.fixture(params=[False, True], ids=["apart", "woven"])
def tiles(isa, request, monkeypatch):
    """Forces a tile's sizes, and crossed products on any CPU."""
    monkeypatch.setattr(cpu.Machine, "adds_beside_dots", True)
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(half_width=request.param))
    return lambda *sizes: monkeypatch.setattr(winograd, "tile_sizes", lambda _: [sizes]) or dnnlx.cache_clear()


def extremes(along_y, along_x, low, high, channels=66):
    """For each point of a tile, the two patterns that drive it furthest, alike in every channel."""
    signs = np.einsum("ai,bj->abij", along_y, along_x).reshape(-1, 1, len(along_y[0]), len(along_x[0]))
    return np.where(np.concatenate([signs, -signs]) > 0, high, low).repeat(channels, 1)


@pytest.mark.parametrize(("dtype", "zero_point"), [("u1", 0), ("u1", 255), ("i1", 0), ("i1", -128)])
def test_crossed_integers_fit_at_every_point(tiles, dtype, zero_point):
    tiles(1, 4, 4)
    f, limits = exact.integer_filter(4, 3, 1, False), np.iinfo(dtype)
    x = extremes(f.inputs, f.inputs, limits.min, limits.max).astype(dtype)
    w = extremes(f.weights, f.weights, -128, 127).astype("i1")
    quant = Quant(src_zero_point=zero_point)
    assert_same(dnnlx.conv(x, w, quant=quant, algorithm="winograd"), reference.conv(x, w, quant=quant))


@pytest.mark.parametrize(("taps", "stride"), [(2, 1), (3, 1), (4, 1), (5, 1), (3, 2), (4, 2), (5, 2), (4, 3)])
def test_every_integer_tile_on_offer_holds_its_extremes(isa, monkeypatch, taps, stride):
    offered, w = [], np.zeros((16, 2, taps, taps), "i1")
    monkeypatch.setattr(winograd, "tile_sizes", lambda r: offered.extend(tiling.tile_sizes(r)) or offered[:1])
    dnnlx.Conv(dnnlx.ConvDesc(np.zeros((1, 2, 200, 200), "u1"), w, stride=stride, algorithm="winograd"))
    for sizes in offered:
        monkeypatch.setattr(winograd, "tile_sizes", lambda _, sizes=sizes: [sizes])
        y, x = (exact.integer_filter(size, taps, stride, False) for size in sizes[1:])
        src = extremes(y.inputs, x.inputs, 0, 255, 2).astype("u1")
        w = extremes(y.weights, x.weights, -128, 127, 2).astype("i1")
        conv = dnnlx.Conv(dnnlx.ConvDesc(src, w, stride=stride, algorithm="winograd"))
        assert_same(conv(src, w), reference.conv(src, w, stride=stride))
        assert conv.impl.startswith("winograd")


@pytest.mark.parametrize("seed", range(24))
def test_integer_filters_serve_any_stride_and_direction(isa, rng, monkeypatch, seed):
    monkeypatch.setattr(cpu.Machine, "adds_beside_dots", True)
    monkeypatch.setattr(winograd, "tile_sizes", lambda r: [pick(rng, list(tiling.tile_sizes(r)))])
    axes, function, dtype = pick(rng, [1, 2, 2, 3]), pick(rng, ["conv", "conv_transpose"]), pick(rng, ["u1", "i1"])
    stride = rng.integers(1, 3, axes)
    x = guarded(full_range(rng, (2, *rng.integers(7, (60, 20, 11)[axes - 1], axes), pick(rng, [1, 6, 21, 34])), dtype))
    w = full_range(rng, (x.shape[-1], x.shape[-1], *(stride + rng.integers(1, 6 - axes, axes))), "i1")
    options = {"stride": stride.tolist(), "padding": 1, "layout": f"n{'dhw'[-axes:]}c"}
    options["quant"] = pick(rng, [None, Quant(src_zero_point=full_range(rng, (), dtype))])
    result = getattr(dnnlx, function)(x, pick(rng, [w, Weights(w)]), algorithm="winograd", **options)
    assert_same(result, getattr(reference, function)(x, w, **options))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (5, 2), (4, 3), (5, 3)])
@pytest.mark.parametrize("size", [1, 2])
def test_integer_phases_may_differ_in_their_taps(tiles, rng, axis, taps, stride, size):
    def along(value, others):
        return [value if a == axis else others for a in range(3)]

    tiles(*along(size, 2))
    x, w = guarded(full_range(rng, (1, 5, 6, 7, 6), "u1")), full_range(rng, (6, 16, *along(taps, 2)), "i1")
    options = {"stride": along(stride, 1), "padding": 1, "layout": "ndhwc"}
    assert_same(dnnlx.conv_transpose(x, w, algorithm="winograd", **options), reference.conv_transpose(x, w, **options))


@pytest.mark.parametrize(("ic", "kernel"), [(700, (5, 5)), (4096, (5,)), (512, (5, 5, 5)), (256, (128,))])
def test_sums_too_large_for_every_tile_are_direct(ic, kernel):
    x, w = np.full((1, ic, *(k + 4 for k in kernel)), 255, "u1"), np.full((16, ic, *kernel), -128, "i1")
    assert (dnnlx.conv(x, w, algorithm="winograd") == -128 * 255 * w[0].size).all()


@pytest.mark.parametrize(("ic", "oc", "depth"), [(32, 16, 1), (62, 35, 3), (63, 3, 1), (66, 35, 3), (97, 70, 1)])
def test_crossed_integers_are_exact(tiles, rng, ic, oc, depth):
    x, w = guarded(full_range(rng, (2, depth, 9, 22, ic), "u1")), full_range(rng, (oc, ic, depth, 3, 3), "i1")
    options = {"padding": "same", "layout": "ndhwc"}
    for sizes in [(1, 4, 4), (1, 2, 4), (1, 4, 1)]:
        tiles(*sizes)
        assert_same(dnnlx.conv(x, Weights(w), algorithm="winograd", **options), reference.conv(x, w, **options))


@pytest.mark.parametrize("keep", [Weights, np.asarray])
@pytest.mark.parametrize(("ic", "value", "name"), [(128, 100, "f4"), (128, 127, "f4x2"), (512, 127, "direct")])
def test_large_integer_sums_step_down_to_a_plan_that_holds_them(isa, monkeypatch, ic, value, name, keep):
    """F(4,3) on two axes recovers results below 2**25, and beside F(2,3) below 2**27."""
    offered = winograd.tile_sizes
    monkeypatch.setattr(winograd, "tile_sizes", lambda r: [max(set(offered(r)) & {(1, 4, 4), (1, 4, 2)})])
    x, w = np.full((1, ic, 18, 18), 255, "u1"), np.full((16, ic, 3, 3), value, "i1")
    conv = dnnlx.Conv(dnnlx.ConvDesc(x, w, algorithm="winograd"))
    assert (conv(x, keep(w)) == 255 * value * 9 * ic).all()
    assert conv.impl.split(":")[0].removeprefix("winograd_").removesuffix("_rows") == name


def test_refused_weights_keep_no_packing_and_leave_no_name(monkeypatch):
    monkeypatch.setattr(winograd, "tile_sizes", lambda r: [(1, 4, 2 if r.large_sums else 4)])
    x, w = np.ones((1, 512, 10, 10), "u1"), np.full((64, 512, 3, 3), 127, "i1")
    conv, large = dnnlx.Conv(dnnlx.ConvDesc(x, Weights(w), algorithm="winograd")), Weights(w)
    conv(x, large)
    assert sorted(packed.nbytes > 0 for packed in large.packed.values()) == [False, False, True]
    conv(x, Weights(w // 64))
    assert conv.impl.startswith("winograd_f4:")


@pytest.mark.parametrize(("dtype", "size", "stride"), [("u1", 4, 1), ("f4", 4, 1), ("f4", 5, 1), ("f4", 4, 2)])
def test_short_tiles_leave_out_only_what_they_do_not_need(tiles, rng, dtype, size, stride):
    tiles(1, size, size)
    make, w_type = (normal, "f4") if dtype == "f4" else (full_range, "i1")
    w, options = make(rng, (20, 16, 3, 3), w_type), {"padding": 1, "stride": stride, "layout": "nhwc"}
    for height, width in zip(range(2, 2 * size + 2), rng.permutation(2 * size) + 2, strict=True):
        x = guarded(make(rng, (2, height * stride, width * stride, 16), dtype))
        with dnnlx.verify():
            assert np.isfinite(dnnlx.conv(x, w, algorithm="winograd", **options)).all()


@pytest.mark.parametrize("seed", [157, 278, 305, 589])  # whose weights are the worst of 600 for large tiles
def test_one_channel_keeps_the_accuracy_promise(isa, seed):
    rng = np.random.default_rng(seed)
    x, w = rng.standard_normal((1, 59, 59, 1), "f4"), rng.standard_normal((32, 1, 5, 5), "f4")
    expected = reference.conv(x.astype("f8"), w.astype("f8"), padding=2, layout="nhwc")
    result = dnnlx.conv(x, Weights(w), padding=2, layout="nhwc", algorithm="winograd")
    assert np.abs(result - expected).max() <= 2e-5 * np.abs(expected).max()
