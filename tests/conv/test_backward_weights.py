"""The weight gradient on random geometry. Every array touches an inaccessible page."""

import signal
import time
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same, channels_last, guarded, poisoned, small_integers

import dnnlx
from dnnlx import reference
from dnnlx._conv.gradient import depthwise, plan
from dnnlx._core import cpu

from .cases import BF16, FLOAT_PAIRS, MIXED_PAIRS, normal, pick, random_case

PAIRS = [*FLOAT_PAIRS, (BF16, BF16), (BF16, BF16)]


@pytest.fixture
def any_plan(isa, seed, rng, monkeypatch):
    """For odd seeds, any candidate may win with any number of slices, on a CPU whose caches may be tiny."""
    if seed % 2 == 0:
        return

    def best(plans):
        candidate = plans[rng.integers(len(plans))]
        slices = min(pick(rng, [1, 1, 2, 3, 5]), candidate.request.boxes(candidate.box))
        return replace(candidate, slices=slices, cycles=pick(rng, [1e6, 1e6, 1e10]))  # a long job goes in rounds

    monkeypatch.setattr(plan, "best", best)
    l2_bytes = pick(rng, [16 << 10, 256 << 10, 2 << 20])
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l2_bytes=l2_bytes, l3_bytes=l2_bytes))


def inputs(rng, case, types, draw):
    """x and dy, from a case of the data gradient. Unused lanes of a blocked one hold rubbish."""
    return [
        case.arrange(draw(rng, shape, dtype), 77 if np.dtype(dtype).kind in "iub" else np.nan)
        for shape, dtype in zip((case.dst_shape, case.src_shape), types, strict=True)
    ]


def gradients(module, case, x, dy, **options):
    print(case, x.dtype, dy.dtype, options)
    return module.conv_backward_weights(x, dy, case.w_shape, layout=case.layout, **case.options, **options)


def assert_exact(case, x, dy, dtype=None, algorithm="direct"):
    expected = gradients(reference, case, x, dy, dtype=dtype)
    out = [poisoned(array.shape, array.dtype, case.side) for array in expected]
    for actual, wanted in zip(gradients(dnnlx, case, x, dy, algorithm=algorithm, out=out), expected, strict=True):
        assert_same(actual, wanted)


def winograd_case(rng, **options):
    while True:
        case = random_case(rng, "conv_backward_data", kernels=(1, 2, 3, 3, 3, 3, 4, 5, 7), **options)
        axes = zip(case.w_shape[2:], case.options["stride"], case.options["dilation"], case.src_shape[2:], strict=True)
        if any(taps > stride and 1 in (stride, step) and size >= 2 * step for taps, stride, step, size in axes):
            return case


@pytest.mark.parametrize("seed", range(50))
def test_small_integers_are_exact(any_plan, rng):
    case, types = random_case(rng, "conv_backward_data"), pick(rng, PAIRS * 3 + MIXED_PAIRS + [("u1", "i1")])
    assert_exact(case, *inputs(rng, case, types, small_integers), pick(rng, [None, None, "f4", "f8", "f2", BF16]))


@pytest.mark.parametrize("seed", range(6))
def test_large_problems_are_exact(any_plan, rng):
    case = random_case(rng, "conv_backward_data", channels=600, work=4e7)
    assert_exact(case, *inputs(rng, case, pick(rng, PAIRS), small_integers))


@pytest.mark.parametrize("seed", range(20))
def test_winograd_keeps_the_promised_accuracy(any_plan, rng):
    case = winograd_case(rng, channels=pick(rng, [40, 40, 150]), work=1e7)
    x, dy = inputs(rng, case, pick(rng, [("f4", "f4"), ("f4", "f4"), ("f2", "f2"), (BF16, BF16)]), normal)
    with dnnlx.verify():
        dw, _ = gradients(dnnlx, case, x, dy, algorithm="winograd")
    assert np.isfinite(dw).all()


@pytest.mark.parametrize("seed", range(24))
def test_values_that_are_not_finite_reach_only_their_own_sums(any_plan, rng):
    algorithm = pick(rng, ["direct", "direct", "winograd"])
    case = winograd_case(rng, layouts=False, work=5e5)
    x, dy = inputs(rng, case, pick(rng, [("f4", "f4"), (BF16, BF16)]), small_integers)
    spoiled = pick(rng, [x, dy])
    spoiled[tuple(pick(rng, [0, extent - 1]) for extent in spoiled.shape)] = pick(rng, [np.nan, np.inf, -np.inf])
    with dnnlx.verify():
        dw, _ = gradients(dnnlx, case, x, dy, algorithm=algorithm)
    assert_same(np.isfinite(dw), np.isfinite(gradients(reference, case, x, dy)[0]))


@pytest.mark.parametrize("seed", range(24))
def test_a_fill_value_spoils_only_its_own_sums(any_plan, rng):
    """One pixel, or a whole face, on the border: some taps never meet it."""
    case = winograd_case(rng, layouts=False, work=1e6)
    x, dy = inputs(rng, case, ("f4", "f4"), normal)
    before = gradients(reference, case, x, dy)[0]
    filled = pick(rng, [x, dy])
    place = [pick(rng, [0, -1, slice(None)]) for _ in filled.shape]
    place[rng.integers(2, filled.ndim)] = pick(rng, [0, -1])
    filled[tuple(place)] = 1e8
    untouched = gradients(reference, case, x, dy)[0] == before
    dw, _ = gradients(dnnlx, case, x, dy, algorithm="winograd")
    np.testing.assert_allclose(dw[untouched], before[untouched], rtol=0, atol=2e-5 * max(np.abs(before).max(), 10))


@pytest.mark.parametrize("taps", [3, 4, 5])
@pytest.mark.parametrize("length", range(30, 38))
def test_a_fill_value_in_a_tile_that_is_cut_short(rng, length, taps):
    x, dy = normal(rng, (3, 6, length), "f4"), normal(rng, (3, 8, length), "f4")
    x[..., -1] = 1e8
    dw, _ = dnnlx.conv_backward_weights(x, dy, (8, 6, taps), padding="same", algorithm="winograd")
    first_tap = reference.conv_backward_weights(x, dy, (8, 6, taps), padding="same")[0][..., 0]
    np.testing.assert_allclose(dw[..., 0], first_tap, rtol=0, atol=2e-5 * np.abs(first_tap).max())


def force(monkeypatch, wanted):
    """The cheapest of the `wanted` candidates wins. The pass for a swapped plan's bias has none."""
    best, chosen = plan.best, []

    def among_wanted(plans):
        chosen.extend(some := list(filter(wanted, plans)))
        return best(some or plans)

    monkeypatch.setattr(plan, "best", among_wanted)
    return chosen


def assert_as_reference(*arguments, **options):
    results = (module.conv_backward_weights(*arguments, **options) for module in (dnnlx, reference))
    for actual, wanted in zip(*results, strict=True):
        assert_same(actual, wanted)


def gradient_for(rng, x, w_shape, draw, **options):
    return draw(rng, dnnlx.ConvDesc(x, dnnlx.TensorDesc(w_shape, x.dtype), **options).dst_shape, x.dtype)


def random_padding(rng, kernel):
    return [tuple(rng.integers(0, taps, 2).tolist()) for taps in kernel]


@pytest.mark.parametrize("seed", range(24))
def test_planes_at_a_stride_of_two_share_vectors_between_taps(isa, rng, seed, monkeypatch):
    """The first and last planes keep to their rows, and an infinite dy must not meet the zeros beyond them."""
    chosen = force(monkeypatch, lambda candidate: candidate.core is depthwise._planar_core)
    kernel, size = (
        rng.integers(1, 8, 2).tolist(),
        [rng.integers(8, 20), pick(rng, [rng.integers(8, 70), rng.integers(8, 70), 2101])],
    )
    channels, dtype = pick(rng, [2, 3, 17]), pick(rng, ["f4", "f4", "f8", "f2", BF16])
    options = {"padding": random_padding(rng, kernel), "stride": (pick(rng, [1, 2]), 2), "groups": channels}
    x = np.abs(small_integers(rng, (2, channels, *size), dtype)) + np.ones((), dtype)
    dy = gradient_for(rng, x, w_shape := (channels, 1, *kernel), small_integers, **options)
    pick(rng, [x, dy, dy])[0, pick(rng, [0, 1]), 3 % dy.shape[2], pick(rng, [0, 1 % dy.shape[3], -1])] = np.inf
    x, dy = (guarded(array, ("start", "end")[seed % 2]) for array in (x, dy))
    assert_as_reference(x, dy, w_shape, **options)
    conv = dnnlx.ConvBackwardWeights(dnnlx.ConvDesc(x, dnnlx.TensorDesc(w_shape, dtype), **options))
    assert chosen and (isa == "portable" or all(kernel.code_bytes for kernel in conv.kernels))


@pytest.mark.parametrize("seed", range(16))
def test_planes_are_read_within_the_arrays_and_their_rows(isa, rng, seed, monkeypatch):
    chosen = force(monkeypatch, lambda candidate: candidate.core is depthwise._planar_core)
    kernel, size = rng.integers(1, 8, 2).tolist(), [pick(rng, [14, 19, 33, 300]), pick(rng, [14, 19, 33, 1100])]
    channels, dtype = pick(rng, [2, 3, 17]), pick(rng, ["f4", "f4", "f8", "f2", BF16])
    options = {"padding": random_padding(rng, kernel), "stride": (pick(rng, [1, 2]), 1), "groups": channels}
    options["dilation"] = pick(rng, [1, 1, 2])
    x = small_integers(rng, (2, channels, *size), dtype)
    dy = gradient_for(rng, x, w_shape := (channels, 1, *kernel), small_integers, **options)
    pick(rng, [x, dy])[0, 1, 0, pick(rng, [0, -1])] = np.inf
    x, dy = (guarded(array, ("start", "end")[seed % 2]) for array in (x, dy))
    assert_as_reference(x, dy, w_shape, **options)
    assert chosen


@pytest.mark.parametrize("seed", range(16))
def test_vectors_along_rows_keep_to_their_pixels(isa, rng, seed, monkeypatch):
    if not cpu.machine().has("avx2"):
        pytest.skip("portable kernels take other plans")
    chosen = force(monkeypatch, lambda candidate: candidate.name == "direct_rows")
    kernel, groups = rng.integers(1, pick(rng, [2, 4]), 2).tolist(), pick(rng, [1, 1, 3])
    options = {"padding": random_padding(rng, kernel), "stride": (pick(rng, [1, 2]), 1), "groups": groups}
    ic, oc, dtype = rng.integers(2, 21), pick(rng, [1, 2, 7, 16, 70]), pick(rng, ["f4", "f4", "f2", BF16])
    x = small_integers(rng, (2, groups * ic, 5, pick(rng, [3, 16, 37, 300])), dtype)
    dy = gradient_for(rng, x, w_shape := (groups * oc, ic, *kernel), small_integers, **options)
    pick(rng, [x, dy])[0, 0, 1, pick(rng, [0, -1])] = np.inf
    assert_as_reference(*(guarded(array, ("start", "end")[seed % 2]) for array in (x, dy)), w_shape, **options)
    assert chosen


@pytest.mark.parametrize("seed", range(16))
def test_x_and_dy_may_change_places(isa, rng, seed, monkeypatch):
    chosen = force(monkeypatch, lambda candidate: candidate.swapped)
    kernel, hold = rng.integers(1, 4, rng.integers(1, 4)).tolist(), pick(rng, [channels_last, np.asarray])
    options = {"padding": random_padding(rng, kernel), "dilation": pick(rng, [1, 2])}
    x = small_integers(rng, (2, pick(rng, [15, 32, 70]), *rng.integers(5, 12, len(kernel))), pick(rng, PAIRS)[0])
    w_shape = (pick(rng, [1, 2, 3]), x.shape[1], *kernel)
    x, dy = hold(x), hold(gradient_for(rng, x, w_shape, small_integers, **options))
    assert_as_reference(x, dy, w_shape, **options)
    assert chosen


def test_winograd_may_cut_merged_groups_within_a_vector(isa, rng, monkeypatch):
    chosen = force(monkeypatch, lambda candidate: candidate.part.ic % 8 and candidate.part.ic < candidate.sums.ic)
    x, dy = (channels_last(normal(rng, (2, channels, 9, 9), "f4")) for channels in (4 * 35, 4 * 2))
    with dnnlx.verify():
        dnnlx.conv_backward_weights(x, dy, (8, 35, 3, 3), padding=1, groups=4, algorithm="winograd")
    assert chosen


@pytest.mark.parametrize("seed", range(16))
def test_a_few_planes_may_count_as_taps(isa, rng, seed, monkeypatch):
    chosen = force(monkeypatch, lambda candidate: candidate.request.problem.ic == 1)
    kernel, channels = rng.integers(2, 9, rng.integers(1, 3)).tolist(), rng.integers(2, 5)
    options = {"padding": random_padding(rng, kernel), "stride": pick(rng, [1, 2, kernel])}
    x = small_integers(rng, (2, channels, *rng.integers(9, 30, len(kernel))), pick(rng, PAIRS)[0])
    dy = gradient_for(rng, x, w_shape := (pick(rng, [5, 32]), channels, *kernel), small_integers, **options)
    pick(rng, [x, dy])[0, 1, ..., -1] = pick(rng, [0, np.inf])
    assert_as_reference(guarded(x), guarded(dy), w_shape, **options)
    assert chosen


@pytest.mark.parametrize("seed", range(16))
def test_taps_in_bands_spread_no_infinity(isa, rng, seed, monkeypatch):
    chosen = force(monkeypatch, lambda candidate: candidate.name == "direct" and candidate.core.__self__.bands > 1)
    channels, *kernel = pick(rng, [(1, 2, 2), (1, 3, 2), (1, 2, 3), (3, 7, 1), (2, 5, 1), (1, 11, 3)])
    options = {"padding": random_padding(rng, kernel), "stride": pick(rng, [1, 2]), "dilation": pick(rng, [1, (5, 1)])}
    x = channels_last(small_integers(rng, (2, channels, 54, 19), pick(rng, ["f4", "f4", BF16])))
    dy = gradient_for(rng, x, w_shape := (pick(rng, [3, 40]), channels, *kernel), small_integers, **options)
    dy[1, 0, 0, 5] = pick(rng, [1, np.inf])
    assert_as_reference(guarded(x), guarded(dy), w_shape, **options)
    assert chosen


@pytest.mark.parametrize("seed", range(9))
def test_small_groups_keep_to_themselves(isa, rng, seed, monkeypatch):
    chosen = force(monkeypatch, lambda candidate: candidate.name == "depthwise")
    size, groups, kernel = 2 << seed % 3, pick(rng, [2, 5, 19]), rng.integers(1, 6, rng.integers(1, 4)).tolist()
    options = {"padding": random_padding(rng, kernel), "stride": pick(rng, [1, 2]), "groups": groups}
    x = small_integers(rng, (2, size * groups, *rng.integers(5, 12, len(kernel))), pick(rng, ["f4", "f2", BF16]))
    dy = gradient_for(rng, x, w_shape := (size * groups, size, *kernel), small_integers, **options)
    x[1, size + 1].flat[0] = np.inf
    x, dy = map(guarded, map(pick(rng, [channels_last, np.asarray]), (x, dy)))
    assert_as_reference(x, dy, w_shape, **options)
    assert chosen


@pytest.mark.parametrize("ic", [20, 37, 600])
def test_parts_hold_whole_merged_groups(isa, rng, ic, monkeypatch):
    chosen = force(monkeypatch, lambda candidate: candidate.sums.merge > 1 and candidate.part.ic < candidate.sums.ic)
    x, dy = small_integers(rng, (2, 4 * ic, 9), "f4"), small_integers(rng, (2, 8, 7), "f4")
    assert_as_reference(x, dy, (8, ic, 3), groups=4)
    assert chosen


@pytest.mark.parametrize("seed", range(16))
def test_phases_as_channels_spread_no_fill_value(isa, rng, seed, monkeypatch):
    chosen = force(monkeypatch, lambda candidate: candidate.x.padded)
    stride = [pick(rng, [2, 2, 3])] + [pick(rng, [1, 2]) for _ in range(rng.integers(3))]
    kernel = [int(rng.integers(step + 1, 4 * step)) for step in stride]
    options = {"padding": random_padding(rng, kernel), "stride": stride}
    x = normal(rng, (2, pick(rng, [1, 3, 4]), *rng.integers(12, 60 // len(stride), len(stride))), "f4")
    dy = gradient_for(rng, x, w_shape := (pick(rng, [5, 32]), x.shape[1], *kernel), normal, **options)
    x, dy = map(pick(rng, [channels_last, np.asarray]), (x, dy))
    before = reference.conv_backward_weights(x, dy, w_shape, **options)[0]
    for _ in range(2):  # without a fill value, and with one
        untouched = reference.conv_backward_weights(x, dy, w_shape, **options)[0] == before
        dw, _ = dnnlx.conv_backward_weights(x, dy, w_shape, algorithm="winograd", **options)
        np.testing.assert_allclose(dw[untouched], before[untouched], rtol=0, atol=2e-5 * np.abs(before).max())
        np.moveaxis(pick(rng, [x, x, dy]), rng.integers(2, x.ndim), 0)[pick(rng, [0, 1, -2, -1])] = 1e8
    assert chosen


@pytest.mark.parametrize("hold", [channels_last, np.asarray])
@pytest.mark.parametrize(("x_value", "dy_value"), [(2.0**-130, 1), (1, 2.0**-130), (2.0**-70, 2.0**-70)])
def test_a_denormal_counts_wherever_it_lies(isa, rng, hold, x_value, dy_value):
    for _ in range(8):
        x, dy = hold(np.zeros((3, 45, 9, 11), BF16)), hold(np.zeros((3, 50, 9, 11), BF16))
        n, c, *pixel = rng.integers(x.shape)
        x[(n, c, *pixel)], dy[(n, c, *pixel)] = x_value, dy_value
        dw, dbias = dnnlx.conv_backward_weights(x, dy, (50, 45, 3, 3), padding=1, algorithm="direct")
        assert (dw[c, c, 1, 1], dbias[c]) == (x_value * dy_value, dy_value)


def test_the_bias_keeps_a_denormal_sum_beside_large_inputs(isa):
    x, dy = np.full((1, 32, 64), 2.0**40, BF16), np.zeros((1, 32, 64), BF16)
    dy[..., :2] = 2.0**-125 * (1 + 2**-7), -(2.0**-125)
    assert_same(dnnlx.conv_backward_weights(x, dy, (32, 32, 1))[1], np.full(32, 2.0**-132, "f4"))


def test_ctrl_c_stops_a_long_sum():
    x = np.ones((1, 1, 4 << 20), np.float32)
    primitive = dnnlx.ConvBackwardWeights(dnnlx.ConvDesc(x, dnnlx.TensorDesc((1, 1, 1 << 15), "f4"), dilation=2))
    dy, previous = (
        x[..., : primitive.desc.geometry.y_size[0]],
        signal.signal(signal.SIGPROF, signal.default_int_handler),
    )
    start = time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, 0.1)
            primitive(x, dy)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert time.process_time() - start < dnnlx.get_num_threads()  # CPU time, which other processes cannot stretch


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_pytorch_in_float64(rng, seed):
    torch = pytest.importorskip("torch")
    case = random_case(rng, "conv_backward_data", layouts=False, work=3e5)
    least = np.array(case.w_shape[2:]) // 2 * case.options["dilation"]  # PyTorch pads both ends alike
    options = case.options | {"padding": (least + rng.integers(0, 3, len(least))).tolist()}
    x = normal(rng, case.dst_shape, "f8")
    w, bias = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in (case.w_shape, case.w_shape[0]))
    y = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")(torch.from_numpy(x), w, bias, **options)
    dy = normal(rng, y.shape, "f8")
    expected = torch.autograd.grad(y, (w, bias), torch.from_numpy(dy))
    for module in (dnnlx, reference):
        for actual, wanted in zip(module.conv_backward_weights(x, dy, case.w_shape, **options), expected, strict=True):
            np.testing.assert_allclose(actual, wanted.numpy(), rtol=0, atol=1e-11)


@pytest.mark.parametrize("seed", range(8))
def test_both_gradients_are_adjoints_of_the_forward_pass(isa, rng, seed):
    case = random_case(rng, "conv_backward_data", layouts=False, work=3e5)
    (x, dy), w = inputs(rng, case, ("f4", "f4"), small_integers), small_integers(rng, case.w_shape, "f4")
    bias, options = small_integers(rng, len(w), "f4"), case.options | {"algorithm": "direct"}
    dx = dnnlx.conv_backward_data(dy, w, x.shape, **options)
    dw, dbias = dnnlx.conv_backward_weights(x, dy, w.shape, **options)

    def inner(a, b):
        return np.sum(a * b, dtype=np.float64)

    assert inner(x, dx) == inner(w, dw) == inner(dnnlx.conv(x, w, bias, **options), dy) - inner(bias, dbias)


# x's shape, w's shape, and the options of one layer for each kind of core.
LAYERS = {
    "winograd": ((2, 20, 9, 10), (24, 20, 3, 3), {"padding": 1, "algorithm": "winograd"}),
    "direct": ((2, 40, 6, 35), (37, 40, 2, 3), {"padding": 1, "stride": (1, 2), "algorithm": "direct"}),
    "pointwise": ((3, 48, 7, 9), (32, 48, 1, 1), {}),
    "first layer": ((2, 3, 13, 12), (20, 3, 5, 5), {"padding": 2, "stride": 2}),
    "phases": ((2, 3, 21, 30), (20, 3, 7, 5), {"padding": 3, "stride": 2, "algorithm": "winograd"}),
    "one channel": ((2, 1, 5, 9, 10), (20, 1, 2, 2, 3), {"padding": 1}),
    "few pixels": ((2, 170, 1, 2), (150, 170, 1, 1), {}),
    "patches": ((1, 3, 16, 32), (70, 3, 8, 8), {"stride": 8}),
    "swapped": ((2, 35, 9, 12), (3, 35, 2, 3), {"padding": ((1, 0), (0, 2))}),
    "depthwise": ((2, 19, 9, 21), (19, 1, 3, 3), {"padding": 1, "groups": 19}),
    "merged groups": ((2, 24, 6, 6), (32, 3, 3, 3), {"padding": 1, "groups": 8}),
    "grouped": ((2, 32, 6, 6), (32, 4, 3, 3), {"padding": 1, "groups": 8}),
}


def layer(rng, name, dtype, draw, batch=1, hold=channels_last):
    (n, *x_shape), w_shape, options = LAYERS[name]
    x = hold(draw(rng, (n * batch, *x_shape), dtype))
    y_shape = dnnlx.ConvDesc(x, dnnlx.TensorDesc(w_shape, dtype), **options).dst_shape
    return (x, hold(draw(rng, y_shape, dtype)), w_shape), options


@pytest.mark.parametrize(("dtype", "hold"), [("f4", channels_last), (BF16, channels_last), (BF16, np.asarray)])
@pytest.mark.parametrize("name", LAYERS)
def test_each_core_at_every_instruction_set(any_isa, rng, name, dtype, hold):
    arguments, options = layer(rng, name, dtype, small_integers, hold=hold)
    error = 2e-5 * (options.get("algorithm") == "winograd")
    expected = reference.conv_backward_weights(*arguments, **options)
    for actual, wanted in zip(dnnlx.conv_backward_weights(*arguments, **options), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=error * np.abs(wanted).max())


@pytest.mark.parametrize("dtype", ["f4", BF16])
@pytest.mark.parametrize("name", LAYERS)
def test_bits_do_not_depend_on_the_threads(rng, name, dtype):
    (x, dy, w_shape), options = layer(rng, name, dtype, normal, batch=64)
    x[5, :, 0, 0] = 1e8  # so that the guard refuses one box
    threads, results = dnnlx.get_num_threads(), set()
    try:
        for count in (1, 2, 3, 5):
            dnnlx.set_num_threads(count)
            dnnlx.cache_clear()
            results.add(b"".join(map(bytes, dnnlx.conv_backward_weights(x, dy, w_shape, **options))))
    finally:
        dnnlx.set_num_threads(threads)
    assert len(results) == 1


@pytest.mark.parametrize(("groups", "algorithm"), [(1, "direct"), (1, "winograd"), (16, "auto")])
def test_accuracy_at_batch_256(rng, groups, algorithm):
    """Positive data make the rounding errors of a long sum add up. The batch repeats, so the reference need not."""
    x, dy = (rng.random((4, 56, 56, 16), np.float32) - offset for offset in (0, 0.25))
    w_shape, options = (16, 16 // groups, 3, 3), {"padding": 1, "groups": groups, "layout": "nhwc"}
    exact = reference.conv_backward_weights(x, dy, w_shape, dtype="f8", **options)
    x, dy = (np.tile(array, (64, 1, 1, 1)) for array in (x, dy))
    results = dnnlx.conv_backward_weights(x, dy, w_shape, algorithm=algorithm, **options)
    for actual, wanted in zip(results, exact, strict=True):
        assert np.abs(actual - 64 * wanted).max() <= 2e-5 * 64 * np.abs(wanted).max()


@pytest.mark.parametrize(
    ("size", "kernel"), [((56, 56), (3, 3)), ((42, 42), (3, 3)), ((28, 28), (5, 5)), ((20, 20, 28), (3, 3, 3))]
)
def test_winograd_is_accurate_for_a_constant_gradient(rng, size, kernel):
    """That of a summed loss. Its transform is larger than a random one's."""
    x, dy, w_shape = normal(rng, (8, 32, *size), "f4"), np.ones((8, 32, *size), "f4"), (32, 32, *kernel)
    exact, _ = reference.conv_backward_weights(x, dy[:, :1], (1, 32, *kernel), padding="same")
    dw, _ = dnnlx.conv_backward_weights(x, dy, w_shape, padding="same", algorithm="winograd")
    assert np.abs(dw - exact).max() <= 2e-5 * np.abs(exact).max()


@pytest.mark.parametrize("dy_mean", [0, 10])
@pytest.mark.parametrize("x_mean", [0, 1])
@pytest.mark.parametrize("taps", [6, 7])
def test_phases_as_channels_keep_the_promised_accuracy(rng, taps, x_mean, dy_mean):
    x, dy = normal(rng, (2, 3, 224, 224), "f4") + x_mean, normal(rng, (2, 1, 112, 112), "f4") + dy_mean
    exact, _ = reference.conv_backward_weights(x, dy, (1, 3, taps, taps), stride=2, padding="same")
    desc = dnnlx.ConvDesc(
        x, dnnlx.TensorDesc((64, 3, taps, taps), "f4"), stride=2, padding="same", algorithm="winograd"
    )
    dw, _ = dnnlx.ConvBackwardWeights(desc)(x, np.repeat(dy, 64, axis=1))
    assert np.abs(dw - exact).max() <= 2e-5 * np.abs(exact).max()
