"""The weight gradient on crossed products, forced whether or not this CPU gains from them."""

import numpy as np
import pytest
from helpers import assert_same, channels_last, guarded

import dnnlx
from dnnlx import reference
from dnnlx._conv.gradient import direct, plan
from dnnlx._core import cpu

from .cases import BF16, normal, pick


@pytest.fixture
def refusals(any_isa, rng, monkeypatch):
    """Makes any of the crossed plans win, and lists those that needed a stand-in."""
    best, stand_in, refused = plan.best, direct.stand_in, []

    def any_crossed(plans):
        crossed = [candidate for candidate in plans if candidate.name == "crossed"]
        assert crossed or plans[0].request.problem.groups == plans[0].request.problem.dst.channels  # the bias's pass
        return best([pick(rng, crossed)] if crossed else plans)

    monkeypatch.setattr(cpu.Machine, "crosses", True)
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(half_width=rng.random() < 0.5))
    monkeypatch.setattr(plan, "best", any_crossed)
    monkeypatch.setattr(direct, "stand_in", lambda chosen: refused.append(chosen) or stand_in(chosen))
    return refused


def pointwise(x, dy):
    """Of (pixels, channels) arrays: dw as (oc, ic), and its exact value."""
    dw, _ = dnnlx.conv_backward_weights(x, dy, (dy.shape[1], x.shape[1], 1), layout="wc")
    return dw[..., 0], dy.T.astype("f8") @ x.astype("f8")


def worst_error(actual, exact, axis=None):
    return (np.abs(actual - exact).max(axis) / np.abs(exact).max(axis)).max()


@pytest.mark.parametrize("seed", range(8))
def test_random_layers(refusals, rng, seed):
    groups, kernel = pick(rng, [1, 1, 2]), pick(rng, [(1, 1), (1, 1), (2, 2), (1, 3)])
    ic, oc = rng.integers(64, [pick(rng, [80, 300]), 100]).tolist()[:: pick(rng, [1, -1])]
    options = {"stride": pick(rng, [1, 2]), "dilation": pick(rng, [1, 2]), "groups": groups}
    hold, dtype = pick(rng, [channels_last, np.asarray]), pick(rng, ["f4", "f4", "f2", BF16])
    x, w_shape = normal(rng, (2, groups * ic, 4, rng.integers(5, 12)), dtype), (groups * oc, ic, *kernel)
    dy = normal(rng, dnnlx.ConvDesc(x, dnnlx.TensorDesc(w_shape, dtype), **options).dst_shape, dtype)
    x = np.where(abs(x) < 0.1, 1, x).astype(dtype)  # in a last part of one channel, such a value is a faint pixel
    x, dy = guarded(hold(x)), guarded(hold(dy))
    results = (module.conv_backward_weights(x, dy, w_shape, **options) for module in (dnnlx, reference))
    assert max(map(worst_error, *results)) < 2e-6
    assert not refusals


def test_each_channel_is_accurate_at_its_own_scale(refusals, rng):
    x = np.maximum(normal(rng, (250, 64), "f4"), 0) * 2 ** rng.uniform(0, 3, 64).astype("f4")
    dy = normal(rng, (250, 64), "f4") * 10 ** rng.uniform(-9, 9, 64).astype("f4")
    x[:, 7] = 0
    dw, exact = pointwise(x, dy)
    assert worst_error(dw, exact, 1) < 4e-6 and not dw[:, 7].any() and not refusals


@pytest.mark.parametrize("hidden", [np.s_[5], np.s_[5, 9], np.s_[1:], np.s_[1:, 9], np.s_[::2, ::2]], ids=str)
def test_a_fill_value_under_zeros_of_dy_spoils_nothing(refusals, rng, hidden):
    x, dy, filled = normal(rng, (40, 64), "f4"), normal(rng, (40, 64), "f4"), np.zeros((40, 64), bool)
    x[hidden], filled[hidden] = -9999, True
    dy[filled.any(1)] = 0
    assert worst_error(*pointwise(x, dy)) < 1e-6 and refusals


@pytest.mark.parametrize("where", [np.s_[5], np.s_[1:], np.s_[::2]], ids=str)
def test_a_fill_value_in_dy_stays_in_its_own_channel(refusals, rng, where):
    """It needs no guard: each of that channel's sums holds it, and the other channels have scales of their own."""
    x, dy = normal(rng, (40, 64), "f4"), normal(rng, (40, 64), "f4")
    dy[where, 9] = 1e8
    assert worst_error(*pointwise(x, dy), 1) < 2e-6 and not refusals


def test_a_fill_value_under_zeros_of_x_spoils_nothing(refusals, rng):
    x, dy = normal(rng, (40, 64), "f4"), normal(rng, (40, 64), "f4")
    x[5], dy[5] = 0, 1e8
    assert worst_error(*pointwise(x, dy)) < 1e-6 and refusals


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e38, 1e-42])
@pytest.mark.parametrize("side", range(2))
def test_values_out_of_range_are_summed_directly(refusals, value, side):
    arrays = np.ones((2, 32, 64), "f4")
    arrays[side, :, 3] = [0] * 31 + [value]
    dw, exact = pointwise(*arrays)
    assert_same(dw, exact.astype("f4"))


def test_a_long_sum_of_positive_data_is_accurate_at_any_thread_count(rng):
    """As many pixels as a batch of 256 on 14x14, with this CPU's own plan."""
    x, dy = 2 + rng.random((3136, 256), np.float32), normal(rng, (3136, 256), "f4")
    exact, threads, results = 16 * dy.T.astype("f8") @ x, dnnlx.get_num_threads(), set()
    x, dy = np.tile(x, (16, 1)), np.tile(dy, (16, 1))
    try:
        for count in (1, 2, 3):
            dnnlx.set_num_threads(count)
            dnnlx.cache_clear()
            dw = dnnlx.conv_backward_weights(x, dy, (256, 256, 1), layout="wc")[0][..., 0]
            results.add(dw.tobytes())
    finally:
        dnnlx.set_num_threads(threads)
    assert worst_error(dw, exact) < 2e-6 and len(results) == 1
