"""Long kernels as products of spectra, forced whether or not they are the cheapest plan."""

import numpy as np
import pytest
from helpers import assert_same, channels_last, guarded, small_integers

import dnnlx
from dnnlx import Weights, post, reference
from dnnlx._conv import plan, request
from dnnlx._conv.fourier import plan as fourier
from dnnlx._core.dtypes import F32

from .cases import BF16, exact_epilogue, normal, operands, pick, random_case

# The shapes of x and w for one, two and three axes. Each needs several boxes of the shortest signal.
FILTERS = [((1, 1, 20000), (1, 1, 150)), ((1, 1, 130, 140), (1, 1, 11, 13)), ((1, 1, 24, 25, 26), (1, 1, 5, 5, 6))]


@pytest.fixture
def force(monkeypatch):
    """Makes the candidate that `which` picks win, and lists the names of the plans that calls take."""
    choose, taken = plan.choose, []

    def start(which=lambda offered: offered[0]):
        def prefer(r, algorithm):
            offered = list(fourier.candidates(r)) if algorithm == "auto" else []
            chosen = which(offered) if offered else choose(r, algorithm)
            taken.append(chosen.name)
            return chosen

        monkeypatch.setattr(plan, "choose", prefer)
        return taken

    return start


@pytest.fixture
def taken(isa, force):
    return force()


def assert_accurate(result, exact, where=True):
    assert np.abs(result - exact)[where].max() <= (2e-6 if result.dtype == F32 else 1e-14) * np.abs(exact[where]).max()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_kernels_on_every_set(any_isa, force, rng, dtype):
    taken = force(lambda offered: offered[-1])
    x, w = guarded(normal(rng, (1, 5, 1500), dtype)), guarded(normal(rng, (1, 5, 100), dtype))
    assert_accurate(dnnlx.conv(x, w), reference.conv(x, w))
    assert taken == ["fft"]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("length", [odd << bits for odd in (1, 3) for bits in range(9, 18)])
def test_every_length_of_signal(isa, force, rng, dtype, length):
    taken = force(lambda offered: offered[-1])
    x, w = normal(rng, length - 3, dtype), normal(rng, 100, dtype)
    assert_accurate(dnnlx.conv(x, w[None, None], layout="w"), np.correlate(x.astype("f8"), w.astype("f8")))
    assert taken == ["fft"]


@pytest.mark.parametrize("seed", range(40))
def test_random_layers(isa, force, monkeypatch, rng, seed):
    monkeypatch.setattr(fourier, "FEWEST_TAPS", 2)
    taken = force(lambda offered: pick(rng, offered))
    while "fft" not in taken:
        case = random_case(rng, channels=20, work=4e6, steps=seed % 2, kernels=(1, 2, 5, 8, 11, 19, 40))
        types = pick(rng, [("f4", "f4")] * 3 + [("f8", "f8"), ("f2", "f2"), (BF16, BF16), ("i2", "f4"), ("f4", "f8")])
        src, w = operands(rng, case, types, lambda *form: (8 * normal(*form[:2], "f8")).astype(form[2]))
        src[rng.random(src.shape) < pick(rng, [0, 0, 0.001])] = np.nan if src.dtype.kind != "i" else 0
        np.moveaxis(src, rng.integers(src.ndim), 0)[: pick(rng, [0, 0, 1, 12])] = 0
        options, out = exact_epilogue(rng, case, types) if rng.random() < 0.5 else ({}, None)
        print(case, src.dtype, w, options)
        with dnnlx.verify():
            case.run(dnnlx, src, w, out=out, **options)


@pytest.mark.parametrize(("x_shape", "w_shape"), [((1, 1, 50000), (1, 1, 4000)), ((1, 3, 300, 300), (3, 1, 41, 41))])
def test_long_filters_take_it_by_themselves(isa, x_shape, w_shape):
    x, w = dnnlx.TensorDesc(x_shape, F32), dnnlx.TensorDesc(w_shape, F32)
    assert dnnlx.Conv(dnnlx.ConvDesc(x, w, groups=x_shape[1])).impl.startswith("fft")
    assert not dnnlx.Conv(dnnlx.ConvDesc(x, w, groups=x_shape[1], algorithm="direct")).impl.startswith("fft")


@pytest.mark.parametrize(("x_shape", "w_shape"), FILTERS)
@pytest.mark.parametrize("padding", ["valid", "same", "full"])
def test_random_data_needs_no_second_plan(taken, rng, x_shape, w_shape, padding):
    x, w = normal(rng, x_shape, "f4"), normal(rng, w_shape, "f4")
    padding = [k - 1 for k in w_shape[2:]] if padding == "full" else padding
    assert_accurate(dnnlx.conv(x, w, padding=padding), reference.conv(x, w, padding=padding))
    assert taken == ["fft"]


@pytest.mark.parametrize(("x_shape", "w_shape"), FILTERS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -9999, 1e30])
@pytest.mark.parametrize("filled", ["one cell", "all but one window"])
def test_an_outlier_spoils_only_its_windows(taken, rng, x_shape, w_shape, value, filled):
    clean, w = normal(rng, x_shape, "f4"), normal(rng, w_shape, "f4")
    corner = [rng.integers(size - k + 1) for size, k in zip(x_shape, w_shape, strict=True)]
    sides = np.ones_like(w_shape) if filled == "one cell" else w_shape
    bad = np.full(x_shape, filled != "one cell")
    bad[tuple(map(slice, corner, np.add(corner, sides)))] ^= True
    spared = reference.conv(bad, np.ones_like(w)) == 0
    result = dnnlx.conv(np.where(bad, np.float32(value), clean), w)
    assert np.abs(result - reference.conv(clean, w))[spared].max() < 1e-5 * np.linalg.norm(w)
    assert np.isfinite(value) or not np.isfinite(result[~spared]).any()
    assert taken[0] == "fft"


@pytest.mark.parametrize("kind", ["rainfall", "spikes", "level"])
@pytest.mark.parametrize("channel", [0, 2])
def test_a_fill_value_in_any_channel_of_uneven_data(isa, force, rng, kind, channel):
    taken, shape, w = force(lambda offered: offered[-1]), (1, 3, 120, 120), np.full((1, 3, 15, 15), 1e-5, F32)
    w[0, channel] = 1 / 225
    x = {
        "rainfall": rng.gamma(0.1, 30, shape),
        "spikes": np.where(rng.random(shape) < 0.02, 100, 2.1),
        "level": 1.3 + rng.random(shape),
    }[kind].astype(F32)
    x[0, channel, 30:90, 30:90] = -999
    spared = reference.conv(x == -999, np.ones_like(w)) == 0
    np.testing.assert_allclose(dnnlx.conv(x, w)[spared], reference.conv(x, w)[spared], rtol=1e-5)
    assert taken[0] == "fft"


@pytest.mark.parametrize("channel", [0, 2])
def test_a_few_zeros_among_large_sums_are_exact(taken, channel):
    x, w = np.zeros((1, 3, 6000), F32), np.full((1, 3, 128), 1e-6, F32)
    x[0, channel], w[0, channel] = 0.99 * (-1) ** np.arange(6000), 0.3 * (np.arange(128) == 5)
    x[0, channel, 7::601] = 0
    x[0, 1], w[0, 1] = x[0, channel] * 1e-9, w[0, channel]
    assert np.count_nonzero(dnnlx.conv(x, w) == 0) == 10 and taken == ["fft"]


def test_the_zeros_of_an_odd_filter_along_a_reflected_edge_need_no_second_plan(isa, force, rng):
    taken, x, half = (
        force(lambda offered: offered[-1]),
        normal(rng, (1, 1, 90, 90), "f4"),
        normal(rng, (1, 1, 15, 7), "f4"),
    )
    w = np.concatenate([half, np.zeros((1, 1, 15, 1), F32), -half[..., ::-1]], 3)
    result = dnnlx.conv(x, w, padding="same", padding_mode="reflect")
    assert np.abs(result[..., [0, -1]]).max() < 1e-12 and taken == ["fft"]


def test_a_matched_filter_keeps_its_zeros(force, isa):
    taken, rng = force(lambda offered: offered[-1]), np.random.default_rng(0)
    w, x = rng.choice([-1, 1], 65536).astype(F32), rng.choice([-0.5, 0.5], 98304).astype(F32)
    x[9000 : 9000 + len(w)] = w / 2
    exact = np.rint(2 * np.fft.irfft(np.fft.rfft(x.astype("f8")) * np.fft.rfft(w.astype("f8"), len(x)).conj()))[:32769]
    result = dnnlx.conv(x, w[None, None], layout="w")
    assert_same(np.sign(result), np.sign(exact).astype(F32))
    assert taken[0] == "fft" and np.count_nonzero(exact == 0) > 10


@pytest.mark.parametrize(("x_shape", "w_shape"), FILTERS)
@pytest.mark.parametrize("seed", range(4))
def test_boxes_are_redone_in_parts(isa, force, monkeypatch, rng, x_shape, w_shape, seed):
    taken = force(lambda offered: pick(rng, offered))
    monkeypatch.setattr(request, "LONGEST_REDO", int(np.prod(w_shape)) * pick(rng, [1, 40, 300]))
    x, w = normal(rng, (2, 3, *x_shape[2:]), "f4"), normal(rng, (3, *w_shape[1:]), "f4")
    x.flat[rng.integers(x.size, size=3)] = np.nan
    x = pick(rng, [x, channels_last(x)])
    with dnnlx.verify():
        dnnlx.conv(x, w, groups=3, padding="same", post_ops=[post.sum()], out=guarded(np.ones_like(x)))
    assert taken[0] == "fft" and len(taken) == 2


def test_a_huge_box_is_redone_in_short_tasks(isa, monkeypatch):
    choose, boxes = plan.choose, []
    monkeypatch.setattr(plan, "choose", lambda r, algorithm: boxes.append(r.box) or choose(r, algorithm))
    x = np.full(61000, np.nan, F32)
    dnnlx.conv(x[:, None].repeat(2, 1), np.full((1, 2, 60000), 0.3, F32), layout="wc", padding=[(20000, 0)])
    assert boxes[0] is None and boxes[1][3] * 2 * 60000 <= request.LONGEST_REDO


@pytest.mark.parametrize("height", [26, 30, 34, 42])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("algorithm", ["auto", "winograd"])
def test_depthwise_plans_redo_boxes_of_any_height(taken, rng, height, adds, algorithm):
    x, w = (
        normal(rng, (1, height + 70, 60, 20), "f4"),
        normal(rng, (20, 1, *[5 if algorithm == "winograd" else 11] * 2), "f4"),
    )
    x[0, -1, 30, [0, 1, 7, 19]] = x[0, 20, 5, 3] = np.nan
    options = {"groups": 20, "padding": "same", "layout": "nhwc", "post_ops": [post.sum()] * adds}
    with dnnlx.verify():
        dnnlx.conv(x, Weights(w), algorithm=algorithm, out=guarded(np.ones_like(x)), **options)
    assert taken[0].startswith(algorithm.replace("auto", "fft")) and len(taken) == 2


@pytest.mark.parametrize("valid", [1, 3, 12])
def test_a_causal_filter_spares_the_samples_before_a_fill_value(taken, rng, valid):
    x, w = np.full((1, 1, 3000), -9999, F32), normal(rng, (1, 1, 200), "f4")
    x[..., :valid] = normal(rng, valid, "f4")
    results = (module.conv(x, w, padding=[(199, 0)])[..., :valid] for module in (dnnlx, reference))
    assert_accurate(*results)
    assert taken[0] == "fft"


@pytest.mark.parametrize(("x_shape", "w_shape"), FILTERS)
@pytest.mark.parametrize("density", [0, 0.002, 0.08, 0.6])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_zeros_stay_exact_and_signs_right(taken, rng, x_shape, w_shape, density, dtype):
    x = (rng.random(x_shape) < density).astype(dtype)
    w = (rng.random(w_shape) ** 20 * (rng.random(w_shape) < 0.7)).astype(dtype)
    assert_same(np.sign(dnnlx.conv(x, w, padding="same")), np.sign(reference.conv(x, w, padding="same")))
    assert taken[0] == "fft"


@pytest.mark.parametrize(("x_shape", "w_shape"), FILTERS)
def test_whole_numbers_are_summed_exactly(taken, rng, x_shape, w_shape):
    x, w = small_integers(rng, x_shape, "f4"), small_integers(rng, w_shape, "f4")
    noise = normal(rng, x_shape, "f4")
    assert_accurate(dnnlx.conv(noise, w), reference.conv(noise, w))
    assert taken == ["fft"]
    assert_same(dnnlx.conv(x, w), reference.conv(x, w))
    assert_same(dnnlx.conv(x, w / 256), reference.conv(x, w / 256))
    x.flat[0] = 0.5
    assert_same(dnnlx.conv(x, w), reference.conv(x, w))


@pytest.mark.parametrize(
    ("x_size", "w_size"), [(1e-41, 1e20), (1e20, 1e-41), (1e-20, 1e-19), (1e35, 1e-30), (1e-30, 1e35), (1e-9, 1e-24)]
)
def test_the_ends_of_the_range(taken, rng, x_size, w_size):
    x, w = normal(rng, (1, 1, 900), "f4") * F32.type(x_size), normal(rng, (1, 1, 100), "f4") * F32.type(w_size)
    exact = np.correlate(x.ravel().astype("f8"), w.ravel().astype("f8"))
    assert np.abs(dnnlx.conv(x, w) - exact).max() < 2e-6 * np.abs(exact).max()
    assert taken[0] == "fft"


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("kept", [False, True])
def test_weights_that_are_not_finite_never_meet_the_padding(taken, rng, value, kept):
    x, w = normal(rng, (1, 1, 900), "f4"), normal(rng, (2, 1, 101), "f4")
    w[1, 0, 0] = value
    with dnnlx.verify():
        result = dnnlx.conv(x, Weights(w) if kept else w, padding="same")
    assert np.isfinite(result[0, 0]).all() and np.isfinite(result[0, 1]).sum() == 50 and taken[0] == "fft"


@pytest.mark.parametrize("layout", ["ncw", "nwc"])
@pytest.mark.parametrize("multiplier", [1, 20])
@pytest.mark.parametrize("adds", [False, True])
def test_one_refused_channel_among_others(taken, rng, layout, multiplier, adds):
    x, w = small_integers(rng, (1, 3, 1500), "f4"), normal(rng, (3 * multiplier, 1, 100), "f4")
    w[2 * multiplier - 1] = small_integers(rng, 100, "f4")
    x, out = (a.swapaxes(1, 2).copy() if layout == "nwc" else a for a in (x, normal(rng, (1, len(w), 1401), "f4")))
    with dnnlx.verify():
        dnnlx.conv(x, w, groups=3, layout=layout, post_ops=[post.sum()] * adds, out=out)
    assert taken[0] == "fft" and len(taken) == 2


def test_the_bits_depend_on_neither_threads_nor_earlier_boxes(taken, rng):
    x, w = normal(rng, (3, 2, 157, 131), "f4"), Weights(normal(rng, (6, 1, 11, 11), "f4"))
    x[1, 0, 100, 7] = 1e9
    threads, results = dnnlx.get_num_threads(), []
    try:
        for count in (1, 2, 3, 5):
            dnnlx.set_num_threads(count)
            dnnlx.conv(np.full_like(x, np.nan), w, groups=2)
            results.append(dnnlx.conv(x, w, groups=2))
    finally:
        dnnlx.set_num_threads(threads)
    for result in (*results[1:], dnnlx.conv(x[::-1], w, groups=2)[::-1]):
        assert_same(result, results[0])
    assert taken[0] == "fft"


def test_weights_keep_the_longest_spectra_of_both_directions(isa, force, rng):
    taken = force(lambda offered: offered[-1])
    x, w = normal(rng, (1, 24, 70, 70), "f4"), Weights(normal(rng, (24, 24, 11, 11), "f4"))
    dnnlx.conv(x, w, padding=5)
    dnnlx.conv_backward_data(x, w, x.shape, padding=5)
    assert len(w.packed) == 2 and (taken == ["fft"] * 2 or isa == "portable")


def test_weights_serve_images_of_any_size_in_both_directions(taken, rng):
    w = Weights(normal(rng, (2, 2, 10, 11), "f4"))
    for size in ((40, 41), (41, 40), (40, 41), (12, 90)):
        x = normal(rng, (1, 2, *size), "f4")
        assert_accurate(dnnlx.conv(x, w), reference.conv(x, w))
        assert_accurate(dnnlx.conv_transpose(x, w), reference.conv_transpose(x, w))
    assert taken.count("fft") == 6
