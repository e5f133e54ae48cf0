"""Normalization against the reference, at every instruction set, in every layout and type."""

import numpy as np
import pytest
from helpers import assert_same, channels_last, guarded, guarded_like
from ml_dtypes import bfloat16

import dnnlx
from dnnlx._core import cpu, sliding

FLOATS = [np.float32, np.float64, bfloat16, np.float16]
BETAS = [0.75, 0.5, 0.25, 0.6, 1, 1.25, 1.5, 2, 0, -0.4, 3.3, 11, 0.999, -0.999, 1.75]


def check_both_directions(rng, x, **options):
    side = rng.choice(["start", "end"])
    x, dy = guarded(x, side), guarded(np.empty_like(x), side)
    dy[...] = rng.standard_normal(x.shape)
    with dnnlx.verify():
        dnnlx.lrn(x, out=guarded_like(x, side), **options)
        dnnlx.lrn_backward(x, dy, out=guarded_like(x, side), **options)


def random_problem(rng, dtype):
    axes = rng.integers(1, 4)
    extents = rng.integers(1, (70, 14, 7)[axes - 1], axes)
    shape, layout = (rng.integers(1, 3), rng.choice([1, 2, 3, 9, 16, 17, 32, 48, 70, 192]), *extents), None
    order = rng.choice(["first", "last", "blocked"], p=[0.35, 0.45, 0.2])
    if order == "blocked":
        block = rng.choice([8, 16])
        shape, layout = (shape[0], rng.integers(1, 4), *extents, block), f"nC{'dhw'[-axes:]}{block}c"
    x = rng.standard_normal(shape).astype(dtype)
    options = {
        "size": rng.choice([1, 2, 3, 4, 5, 5, 8, 15, 31, 40]),
        "alpha": 2.0,
        "beta": rng.choice(BETAS[:8]),
        "within_channel": rng.random() < 0.4,
        "layout": layout,
    }
    return channels_last(x) if order == "last" else x, options


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_problems(isa, dtype):
    rng = np.random.default_rng(list(f"{isa}{dtype}".encode()))
    for _ in range(40 if dtype == np.float32 else 12):
        x, options = random_problem(rng, dtype)
        check_both_directions(rng, x, **options)


LARGE = {
    "planes": ((2, 21, 31, 29), False),
    "aligned_planes": ((1, 9, 32, 32), False),
    "strips": ((1, 6, 130, 161), False),
    "thin_planes": ((1, 500, 5, 5), False),
    "many_channels": ((2, 4500, 2), False),
    "image": ((1, 5, 70, 90), True),
    "signal": ((1, 2, 13001), True),
    "wide_rows": ((1, 48, 6, 100), True),
    "volume": ((1, 3, 7, 70, 65), True),
}


@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize("name", LARGE)
def test_problems_of_many_tasks(isa, name, arrange):
    rng, (shape, within) = np.random.default_rng(0), LARGE[name]
    x = arrange(rng.standard_normal(shape).astype(bfloat16 if isa.endswith("vnni") else np.float32))
    check_both_directions(rng, x, size=4, alpha=3.0, within_channel=within)


@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize("name", LARGE)
def test_streaming_and_fetching_ahead_change_nothing(isa, monkeypatch, name, arrange):
    shape, within = LARGE[name]
    x = guarded(arrange(np.random.default_rng(0).standard_normal(shape, np.float32)))
    options = {"alpha": 3.0, "within_channel": within}
    y, dx = dnnlx.lrn(x, **options), dnnlx.lrn_backward(x, x, **options)
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0))
    dnnlx.cache_clear()
    for side in ("start", "end"):
        assert_same(dnnlx.lrn(x, out=guarded_like(x, side), **options), y)
        assert_same(dnnlx.lrn_backward(x, x, out=guarded_like(x, side), **options), dx)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("layout", "shape"),
    [("ncw", (2, 13, 1111)), ("nwc", (1, 300, 96)), ("nCw16c", (1, 3, 140, 16)), ("nCw16c", (1, 17, 140, 16))],
)
def test_streamed_results_at_any_alignment(isa, monkeypatch, dtype, layout, shape):
    x = np.random.default_rng(8).standard_normal(shape).astype(dtype)
    y, dx = dnnlx.lrn(x, alpha=3.0, layout=layout), dnnlx.lrn_backward(x, x, alpha=3.0, layout=layout)
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0))
    dnnlx.cache_clear()
    for start in (0, 1, 7, 16):
        memory = guarded(np.zeros(x.size + 32, dtype), "start")
        out = memory[start : start + x.size].reshape(shape)
        assert_same(dnnlx.lrn(x, alpha=3.0, layout=layout, out=out), y)
        assert_same(dnnlx.lrn_backward(x, x, alpha=3.0, layout=layout, out=out), dx)
        assert not memory[:start].any() and not memory[start + x.size :].any()


@pytest.mark.parametrize("channels", [16, 32, 77, 96, 256, 560])
def test_windows_that_are_shifted_in_registers(isa, channels):
    rng = np.random.default_rng(list(f"{isa}{channels}".encode()))
    for size in rng.permutation([*range(2, 34), 41, 64, 101, 600])[:12]:
        check_both_directions(rng, rng.standard_normal((15, channels), np.float32), size=size, alpha=9.0, layout="wc")


@pytest.mark.parametrize(("dtype", "out"), [*zip(FLOATS, FLOATS, strict=True), (np.float32, np.float64)])
def test_unrolled_periods(any_isa, dtype, out):
    """The last pair of types takes the portable kernel."""
    rng = np.random.default_rng(9)
    for layout, shape, size in (("nwc", (1, 19, 48), 6), ("nCw16c", (2, 3, 19, 16), 21), ("nCw8c", (2, 3, 37, 8), 5)):
        x, dy = (guarded(rng.standard_normal(shape).astype(dtype)) for _ in range(2))
        x[0, 1, 2], x[-1, -1, -1] = np.nan, np.inf
        desc = dnnlx.LrnDesc(x, size, alpha=9.0, layout=layout, out=np.empty(shape, out))
        for primitive, inputs in (dnnlx.Lrn(desc), [x]), (dnnlx.LrnBackward(desc), [x, dy]):
            assert primitive.impl.startswith("unrolled") or not cpu.machine().has("avx512")
            with dnnlx.verify():
                primitive(*inputs, out=guarded(np.empty(shape, out)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_windows_that_are_summed_by_doubling(isa, dtype):
    rng = np.random.default_rng(list(f"{isa}{dtype}".encode()))
    for length, inner, size in ((1056, 1, 41), (101, 1, 64), (333, 1, 255), (5000, 1, 130), (30, 21, 6), (50, 48, 15)):
        x = rng.standard_normal((3, length, inner)).astype(dtype)
        x[0, -1, 0], x[2, 0, -1] = np.nan, np.inf
        check_both_directions(rng, x, size=size, alpha=9.0)
        assert isa == "portable" or dnnlx.Lrn(dnnlx.LrnDesc(x, size)).impl.startswith("doubled")


@pytest.mark.parametrize("size", [3, 6, 20])
def test_volumes_whose_planes_are_stacked(isa, size):
    rng = np.random.default_rng(size)
    x = channels_last(rng.standard_normal((2, 9, 14, 5, 11), np.float32))
    check_both_directions(rng, x, size=size, alpha=50.0, within_channel=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_stacks_of_rows(isa, dtype):
    rng = np.random.default_rng(list(f"{isa}{dtype}".encode()))
    for size in (2, 3, 4, 5, 6, 9, 14, 41):
        x = rng.standard_normal((1, rng.choice([7, 18, 45, 90]), 5, rng.integers(128, 140))).astype(dtype)
        x[0, -3:, :, :2], x[0, -1, 0, 1], x[0, -2, 1, 5], x[0, 0, 2, 9] = 0, 1, np.nan, np.inf
        beta, k = rng.choice(BETAS[:5]), rng.choice([1, 1, 0])
        check_both_directions(rng, x, size=size, alpha=2.0, beta=beta, k=k)


@pytest.mark.parametrize("dtype", FLOATS)
def test_sliding_on_random_problems(monkeypatch, dtype):
    monkeypatch.setattr(sliding, "nanoseconds", lambda *_: -1)
    monkeypatch.setattr(sliding, "SLAB", 500)
    monkeypatch.setattr(sliding, "BOX", 200)
    monkeypatch.setattr(sliding, "WINDOWS_PER_BOX", (1, 1, 1))
    dnnlx.cache_clear()
    rng = np.random.default_rng(5)
    for _ in range(15):
        x, options = random_problem(rng, dtype)
        x[rng.random(x.shape) < 0.002] = np.nan
        check_both_directions(rng, x, **options)
        with dnnlx.verify():
            dnnlx.lrn(x * 500, out=np.empty(x.shape, np.int8), **options | {"alpha": 1e-6})
    dnnlx.cache_clear()


def test_windows_of_100_000_cells_slide():
    x, size = np.ones((300_000, 1)), 100_001
    assert dnnlx.Lrn(dnnlx.LrnDesc(x, size, layout="cw")).impl.startswith("sliding")
    cells = np.minimum(np.arange(x.size) + size // 2 + 1, size)
    np.testing.assert_allclose(
        dnnlx.lrn(x, size, alpha=size, beta=1, k=0, layout="cw").ravel(), 1 / np.minimum(cells, cells[::-1])
    )


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize("size", [2, 5, 15, 33])
def test_blocked_channels_in_many_tasks(isa, monkeypatch, block, size):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l2_bytes=0, l3_bytes=0))
    rng = np.random.default_rng(4)
    for shape in ((1, 5, 331, block), (1, 70, 3, block)):
        check_both_directions(rng, rng.standard_normal(shape, np.float32), size=size, alpha=3.0, layout=f"nCw{block}c")


@pytest.mark.parametrize("k", [1.0, 1e-30, 0.0])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_power_is_accurate_element_by_element(isa, dtype, k):
    x = (2.0 ** np.random.default_rng(1).uniform(-40, 63.9, (1, 1, 500))).astype(dtype)
    x[..., 0] = 2.0**63.9
    for beta in BETAS:
        with np.errstate(all="ignore"):
            factor = (k + x.astype(np.longdouble) ** 2) ** -beta
        usable = (factor > 1e-37) & (factor < 1e37) & (factor * x > 1e-37) & (factor * x < 1e37)
        y = dnnlx.lrn(x, 1, alpha=1.0, beta=beta, k=k)
        np.testing.assert_allclose(y[usable], (x * factor)[usable], rtol=2e-5 if dtype == np.float32 else 1e-13)
        assert not np.isnan(y).any()


@pytest.mark.parametrize("beta", [0.25, 0.5, 0.75, 1.75])
def test_bfloat16_results_are_rounded_once(isa, beta):
    x = (2.0 ** np.random.default_rng(1).uniform(-20, 20, (1, 1, 5000))).astype(bfloat16)
    exact = x.astype(float) * (1 + x.astype(float) ** 2) ** -beta
    errors = abs(dnnlx.lrn(x, 1, alpha=1.0, beta=beta).astype(float) - exact)
    assert (errors <= 0.501 * 2.0 ** (np.floor(np.log2(exact)) - 7)).all()


def test_negative_bases_follow_pow(isa):
    rng = np.random.default_rng(2)
    for beta in (2, 3, 0.75):
        check_both_directions(rng, rng.random((1, 9, 5), np.float32), alpha=1.0, beta=beta, k=-3.0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_inf_spoil_only_their_windows(isa, dtype):
    rng = np.random.default_rng(3)
    for _ in range(8):
        x, options = random_problem(rng, dtype)
        for special in (np.nan, np.inf, -np.inf):
            x[rng.random(x.shape) < 0.004] = special
        check_both_directions(rng, x, **options)


@pytest.mark.parametrize("layout", ["cw", "wc"])
@pytest.mark.parametrize("size", [5, 41])
def test_a_fill_value_leaves_its_distant_neighbours_alone(isa, layout, size):
    x = np.ones((80, 80), np.float32)
    clean = dnnlx.lrn(x, size, alpha=1.0, layout=layout)
    x[40, 40] = 1e8
    assert np.count_nonzero(dnnlx.lrn(x, size, alpha=1.0, layout=layout) != clean) == size


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_squares_beyond_float32_give_right_results_and_leave_the_rest_alone(isa, dtype):
    rng = np.random.default_rng(10)
    for _ in range(8):
        x, options = random_problem(rng, dtype)
        options |= {"beta": rng.choice([0.5, 0.6, 0.75]), "alpha": rng.choice([1e-4, 1e4])}
        huge, dy, place = x.copy("K"), np.ones_like(x), tuple(rng.integers(x.shape))
        huge[place], x[place] = rng.choice([1e20, -1e25]), np.nan
        for name, more in ("lrn", ()), ("lrn_backward", (dy,)):
            found, spoilt = (getattr(dnnlx, name)(each, *more, **options).astype(float) for each in (huge, x))
            exact, reached = getattr(dnnlx.reference, name)(huge, *more, **options).astype(float), np.isnan(spoilt)
            np.testing.assert_allclose(found[reached], exact[reached], rtol=1e-6 if dtype == np.float32 else 2**-7)
            assert_same(found[~reached], spoilt[~reached])


def test_ordinary_data_and_infinities_are_not_worked_out_again(isa, monkeypatch):
    monkeypatch.delattr("dnnlx._lrn.sliding.normalize")
    rng = np.random.default_rng(11)
    for _ in range(10):
        x, options = random_problem(rng, np.float32)
        x.flat[0], x.flat[-1] = np.inf, np.nan
        check_both_directions(rng, x, **options)


@pytest.mark.parametrize("within", [False, True])
def test_an_even_window_leans_forward_and_its_gradient_back(any_isa, within):
    x = np.float32([1, 2, 3, 4]).reshape((1, 4) if within else (4, 1))
    options = {"alpha": 2, "beta": 1, "k": 1, "within_channel": within, "layout": "cw"}
    np.testing.assert_allclose(dnnlx.lrn(x, 2, **options).ravel(), [1 / 6, 2 / 14, 3 / 26, 4 / 17], rtol=1e-6)
    dx = dnnlx.lrn_backward(x, np.float32(x == 2), 2, **options)
    np.testing.assert_allclose(dx.ravel(), [0, 1 / 14 - 8 / 14**2, -12 / 14**2, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("alpha", "beta", "k"), [(1e30, 0.75, 1e30), (1e-30, 0.6, 1e-30), (1e-20, 1, 1e-20), (1e34, 1e-10 - 1, 1)]
)
def test_extreme_constants_keep_the_accuracy(isa, alpha, beta, k):
    rng = np.random.default_rng(6)
    check_both_directions(rng, rng.uniform(1, 2, (1, 9, 130)).astype(np.float32), alpha=alpha, beta=beta, k=k)


def test_a_tiny_k_spoils_no_gradient_beside_zeros_at_the_edge(isa):
    x = np.ones((1, 9, 130), np.float32)
    x[:, [0, -1]] = 0
    check_both_directions(np.random.default_rng(7), x, alpha=1, beta=2, k=1e-20)


def test_huge_planes_get_generated_code(isa):
    primitive = dnnlx.Lrn(dnnlx.LrnDesc(dnnlx.TensorDesc((1, 3, 30000, 30000), np.float32)))
    assert all(kernel.code_bytes or isa == "portable" for kernel in primitive.kernels)
