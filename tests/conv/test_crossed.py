"""Crossed products, forced whether or not this CPU gains from them."""

import numpy as np
import pytest
from helpers import assert_same, guarded, small_integers

import dnnlx
from dnnlx import Weights, reference
from dnnlx._conv import crossed, plan
from dnnlx._core import cpu, kernels
from dnnlx._core.kernels import BalanceSpec, BrgemmSpec

from .cases import BF16, exact_epilogue, operands, pick, random_case


def normal(rng, shape, dtype):
    """Without the rare value so near zero that it would send a layer to the direct sum."""
    values = rng.standard_normal(shape)
    return (values + np.copysign(1e-3, values)).astype(dtype)


@pytest.fixture
def force(monkeypatch, rng):
    """Makes crossed plans win wherever they apply, and lists the plans that calls take."""
    choose, taken = plan.choose, []

    def prefer(r, algorithm):
        offered = list(crossed.candidates(r)) if algorithm == "auto" and r.problem.ic else []
        taken.append(offered[-1] if offered else choose(r, algorithm))
        return taken[-1]

    def start(half_width=None):
        half_width = rng.random() < 0.5 if half_width is None else half_width
        monkeypatch.setattr(cpu.Machine, "crosses", property(lambda m: m.spare_adders))
        monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(spare_adders=True, half_width=half_width))
        monkeypatch.setattr(plan, "choose", prefer)
        return taken

    return start


@pytest.fixture
def taken(isa, force):
    return force()


def pointwise(x, w, module=dnnlx):
    """x is (pixels, ic) and w (oc, ic)."""
    return module.conv(guarded(x), guarded(w[..., None]), layout="wc")


def worst_error(x, w, axis):
    """Over each pixel's or each channel's own largest result."""
    exact = x.astype(np.float64) @ w.T.astype(np.float64)
    return (np.abs(pointwise(x, w) - exact).max(axis) / np.abs(exact).max(axis)).max()


@pytest.mark.parametrize("half_width", [False, True])
@pytest.mark.parametrize(("ic", "oc"), [(33, 33), (48, 64), (165, 40)])
def test_kernels_on_every_set(any_isa, force, rng, ic, oc, half_width):
    taken = force(half_width)
    assert worst_error(normal(rng, (11, ic), "f4"), normal(rng, (oc, ic), "f4"), None) < 1e-6
    assert {p.name for p in taken} == {"crossed"}


@pytest.mark.parametrize("seed", range(25))
def test_random_layers(taken, rng, seed):
    while not any(p.name == "crossed" for p in taken):
        case, types = (
            random_case(rng, channels=300, work=5e6, kernels=(1, 1, 1, 2, 3, 7)),
            pick(rng, ["f4"] * 3 + ["f2", BF16]),
        )
        src, w = operands(rng, case, (types, types), normal)
        options, out = exact_epilogue(rng, case, (types, types)) if rng.random() < 0.5 else ({}, None)
        print(case, src.dtype, w, options)
        with dnnlx.verify():
            result = case.run(dnnlx, src, w, out=out, **options)
        assert np.isfinite(result.astype(np.float64)).all()


@pytest.mark.parametrize("dtype", ["f4", "f2", BF16])
@pytest.mark.parametrize("dilation", [1, 2])
def test_patches_of_few_channels(taken, rng, dtype, dilation):
    x, w = guarded(normal(rng, (2, 35, 35, 3), dtype)), normal(rng, (40, 3, 9, 9), dtype)
    with dnnlx.verify():
        result = dnnlx.conv(x, w, stride=9, dilation=dilation, layout="nhwc")
    assert result.dtype == dtype and taken[0].name == "crossed"


@pytest.mark.parametrize("half_width", [False, True])
@pytest.mark.parametrize(("ic", "taps", "oc"), [(3, 9, 32), (3, 9, 64), (300, 1, 48), (300, 1, 64)])
def test_no_kernel_is_left_portable(isa, force, rng, ic, taps, oc, half_width):
    taken, x, w = force(half_width), normal(rng, (2, 27, 27, ic), "f4"), normal(rng, (oc, ic, taps, taps), "f4")
    conv = dnnlx.Conv(dnnlx.ConvDesc(x, w, stride=taps, layout="nhwc"))
    assert taken[0].name == "crossed"
    assert {kernel.code_bytes > 0 for kernel in conv.kernels} == {isa != "portable"}


@pytest.mark.parametrize("oc", [32, 48, 70])
def test_weaving_keeps_the_sums(isa, force, rng, monkeypatch, oc):
    force(half_width=True)
    x, w, make = normal(rng, (30, 300), "f4"), normal(rng, (oc, 300), "f4"), kernels.make
    woven = pointwise(x, w)
    dnnlx.cache_clear()
    monkeypatch.setattr(kernels, "make", lambda s: make(s._replace(woven=False) if type(s) is BrgemmSpec else s))
    assert_same(pointwise(x, w), woven)


@pytest.mark.parametrize("positive", [False, True])
def test_pixels_and_channels_of_any_size_keep_their_own_accuracy(taken, rng, positive):
    x, w = (np.abs(a) if positive else a for a in (normal(rng, (40, 1000), "f4"), normal(rng, (70, 1000), "f4")))

    def spread(*shape):
        return (10.0 ** rng.uniform(-8, 8, shape)).astype("f4")

    gains = spread(1000)
    assert worst_error(x * spread(40, 1), w, 1) < 2e-6
    assert worst_error(x, w * spread(70, 1), 0) < 2e-6
    assert worst_error(x * gains, w / gains, None) < 2e-6
    assert {p.name for p in taken} == {"crossed"}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e8, 3e38])
def test_an_outlier_spoils_only_its_pixel(taken, rng, value):
    x, w = normal(rng, (30, 200), "f4"), normal(rng, (48, 200), "f4") / 8
    x[7, rng.integers(200)], x[9], w[5], w[:, 3] = value, 0, 0, 0
    result, exact = pointwise(x, w), pointwise(x, w, reference)
    np.testing.assert_allclose(np.delete(result, 7, 0), np.delete(exact, 7, 0), rtol=0, atol=1e-5)
    np.testing.assert_allclose(result[7], exact[7], rtol=0, atol=1e-6 * value if np.isfinite(value) else 0)
    assert not result[9].any() and not np.delete(result[:, 5], 7).any()
    assert taken[0].name == "crossed"


@pytest.mark.parametrize(
    ("x_size", "w_size"), [(1e-41, 1e20), (1e20, 1e-41), (1e-20, 1e-19), (1e35, 1e-30), (1e-30, 1e35)]
)
def test_the_ends_of_the_range(taken, rng, x_size, w_size):
    x, w = normal(rng, (20, 64), "f4") * np.float32(x_size), normal(rng, (32, 64), "f4") * np.float32(w_size)
    assert worst_error(x, w, None) < 2e-6


@pytest.mark.parametrize("kind", ["one zero", "one tiny", "triangle", "faint block", "nan", "inf"])
@pytest.mark.parametrize("kept", [False, True])
def test_weights_that_shut_a_channel_out_take_the_direct_plan(taken, rng, kind, kept):
    x, w = normal(rng, (20, 64), "f4"), normal(rng, (64, 64, 1), "f4")
    x[:, 63] = 1e9
    if kind == "triangle":
        w[..., 0] = np.tril(w[..., 0])
    elif kind == "faint block":
        w[:32, 32:] *= 1e-9
    else:
        w[0, 63] = {"one zero": 0, "one tiny": 1e-8, "nan": np.nan, "inf": np.inf}[kind]
    w = Weights(w) if kept else w
    for _ in range(2):
        assert_same(dnnlx.conv(x, w, layout="wc"), dnnlx.conv(x, w, layout="wc", algorithm="direct"))
    assert taken[0].name == "crossed"


@pytest.mark.parametrize("layout", ["ncw", "nwc"])
def test_joined_patches_keep_their_bias_when_the_weights_are_refused(taken, rng, layout):
    x, w = small_integers(rng, (1, 40, 40), "f4"), small_integers(rng, (40, 5, 8), "f4")
    bias, options = np.arange(5, dtype="f4"), {"stride": 8, "layout": layout}
    assert_same(dnnlx.conv_transpose(x, w, bias, **options), reference.conv_transpose(x, w, bias, **options))
    assert taken[0].name == "crossed"


def test_weights_first_used_while_flushing_keep_their_denormals(taken, rng):
    x, w = normal(rng, (20, 64), "f4") * np.float32(1e10), normal(rng, (32, 64, 1), "f4")
    w[3] *= np.float32(1e-40)
    kept = Weights(w)
    with dnnlx.flush_denormals():
        dnnlx.conv(x, kept, layout="wc")
    result = dnnlx.conv(x, kept, layout="wc")
    assert_same(result, dnnlx.conv(x, Weights(w), layout="wc"))
    assert result[:, 3].all() and taken[0].name == "crossed"


@pytest.mark.parametrize("portable", [BalanceSpec, BrgemmSpec])
def test_either_kernel_may_be_the_portable_one(taken, rng, monkeypatch, portable):
    make = kernels.make

    def mixed(spec):
        with monkeypatch.context() as patch:
            if type(spec) is portable:
                patch.setattr(cpu, "_machine", cpu.machine()._replace(isa="portable"))
            return make(spec)

    monkeypatch.setattr(kernels, "make", mixed)
    x, w = normal(rng, (13, 300), "f4"), normal(rng, (40, 300), "f4")
    assert worst_error(x, w, None) < 1e-6
    assert {p.name for p in taken} == {"crossed"}
    x[3, 3] = np.inf
    assert_same(pointwise(x, w)[3], np.copysign(np.float32(np.inf), w[:, 3]))
