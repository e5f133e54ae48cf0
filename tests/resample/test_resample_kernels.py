"""The fast path against the reference: every route, tile, type, layout and tail."""

import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, poisoned

import dnnlx
from dnnlx import post, reference
from dnnlx._core import cpu
from dnnlx._core.dtypes import BF16, F32, NATIVE, S16, S32, U8
from dnnlx._resample import bands, geometry, plan, problem

OPTIONS = [{"mode": "nearest"}] + [
    {"mode": mode, "align_corners": align, "antialias": antialias}
    for mode in ("linear", "cubic")
    for align in (False, True)
    for antialias in (False, True)
]
FUNCTIONS = (dnnlx.resample, dnnlx.resample_backward)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def data(rng, shape, dtype):
    return full_range(rng, shape, dtype) if np.dtype(dtype).kind in "iu" else rng.standard_normal(shape).astype(dtype)


def random_problem(rng):
    """A layout, and the shapes of a source and a result in it."""
    axes = pick(rng, (1, 2, 2, 3))
    longest = (150, 30, 10)[axes - 1]
    sizes = [[int(rng.integers(1, longest)) for _ in range(axes)] for _ in range(2)]
    sizes[1] = [old if rng.random() < 0.15 else new for old, new in zip(*sizes, strict=True)]
    n, c, spatial = pick(rng, (1, 2)), pick(rng, (1, 2, 3, 4, 9, 16, 17, 40, 150 // axes)), "dhw"[-axes:]
    layout, before, after = pick(
        rng,
        [(f"nc{spatial}", (n, min(c, 9)), ()), (f"n{spatial}c", (n,), (c,))] * 2
        + [(f"nC{spatial}{block}c", (n, 2), (block,)) for block in (8, 16)],
    )
    return layout, tuple(sizes[1]), *((*before, *size, *after) for size in sizes)


@pytest.fixture
def any_plan(monkeypatch):
    """Makes the planner choose at random, since small problems would leave most plans untried."""
    rng = np.random.default_rng(5)

    def choose(planner):
        tile = tuple(int(rng.integers(1, whole + 1)) if rng.random() < 0.5 else whole for whole in planner.whole)
        monkeypatch.setattr(geometry, "MOST_KEPT_BYTES", pick(rng, (0, 1 << 20, 1 << 20)))
        planner.costs.far = planner.costs.streams = rng.random() < 0.4
        if isinstance(planner.p.bands[geometry.W], bands.Joint):
            tile = (*tile[:2], planner.whole[2])
        return 1e5 + rng.random(), tile, pick(rng, list(planner.routes()))

    def best_parts(planner, window):
        most = 1 if planner.p.sum_type == S16 or not planner.p.weighted else planner.costs.lanes
        return geometry.Pass((geometry.W,), window, min(pick(rng, (1, 1, 2, 4, 8, 16)), most))

    monkeypatch.setattr(plan.Planner, "choose", choose)
    monkeypatch.setattr(plan.Planner, "best_parts", best_parts)


def check_random_problems(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        layout, size, src_shape, dst_shape = random_problem(rng)
        src_type = pick(rng, (*NATIVE, F32, F32, U8, U8))
        dst_type = pick(rng, NATIVE) if rng.random() < 0.25 else src_type
        side = pick(rng, ("start", "end"))
        x, out = guarded(data(rng, src_shape, src_type), side), poisoned(dst_shape, dst_type, side)
        with dnnlx.verify():
            assert pick(rng, FUNCTIONS)(x, size, layout=layout, out=out, **pick(rng, OPTIONS + OPTIONS[:2])) is out


def test_chosen_plans(isa):
    check_random_problems(1, 60)


def test_all_plans(isa, any_plan):
    check_random_problems(2, 200)


def test_a_few_plans_on_every_instruction_set(any_isa, any_plan):
    check_random_problems(3, 15)


def test_epilogue(isa, any_plan):
    rng = np.random.default_rng(4)
    for _ in range(40):
        layout, size, src_shape, dst_shape = random_problem(rng)
        x = data(rng, src_shape, pick(rng, (np.float32, np.uint8, np.float64, BF16)))
        channels = dnnlx.ResampleDesc(x, size, layout=layout).epilogue.result.channels
        operands = data(rng, channels, pick(rng, (np.float32, np.float16))), data(rng, dst_shape, np.float32), 0.5
        post_ops = [post.add(guarded(operand) if np.ndim(operand) else operand) for operand in operands]
        post_ops = [op for op in (*post_ops, post.sum(0.5), post.relu(0.1)) if rng.random() < 0.6]
        function = pick(rng, FUNCTIONS)
        zero_point = rng.integers(0, 9, channels) if function is dnnlx.resample else None
        quant = dnnlx.Quant(0.5, zero_point, dst_scale=rng.uniform(0.5, 2, channels), dst_zero_point=3)
        out = guarded(data(rng, dst_shape, pick(rng, (np.float32, np.int8))))
        options = pick(rng, OPTIONS[:2]) | {"post_ops": post_ops, "quant": pick(rng, (None, quant))}
        with dnnlx.verify():
            assert function(x, size, layout=layout, out=out, **options) is out


@pytest.mark.parametrize("channels", [1, 3, 9, 17])
def test_arrays_that_touch_an_inaccessible_page(any_isa, channels):
    rng = np.random.default_rng(channels)
    for dtype, side in ((np.float32, "end"), (np.uint8, "end"), (np.uint8, "start")):
        for before, after in (((3, 5), (4, 11)), ((4, 35), (3, 7))):
            x, out = guarded(data(rng, (*before, channels), dtype), side), poisoned((*after, channels), dtype, side)
            with dnnlx.verify():
                assert dnnlx.resample(x, after, layout="hwc", out=out) is out


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_non_finite_value_spoils_only_its_own_windows(isa, any_plan, spoiler):
    rng = np.random.default_rng(6)
    for options in OPTIONS:
        for name, size in (("resample", (5, 63)), ("resample_backward", (45, 7))):
            x = data(rng, (15, 21, pick(rng, (1, 3, 16))), np.float32)
            x[pick(rng, (0, 6, 7)), pick(rng, (9, 10, 20))] = spoiler
            got, expected = (getattr(m, name)(x, size, layout="hwc", **options) for m in (dnnlx, reference))
            np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16, np.int32])
def test_a_constant_image_stays_constant(isa, dtype):
    for options in OPTIONS[1::3]:
        for value in (np.iinfo(dtype).max - 1, np.iinfo(dtype).min + 1):
            y = dnnlx.resample(np.full((61, 7, 3), value, dtype), (4, 23), layout="hwc", **options)
            assert_same(y, np.full((4, 23, 3), value, dtype))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_8_bit_images_are_within_0_6(isa, any_plan, dtype):
    rng = np.random.default_rng(11)
    for options in OPTIONS[1:]:
        x = rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max], (23, 41, 3)).astype(dtype)
        size = pick(rng, ((59, 97), (13, 23), (31, 30)))
        exact = reference.resample(x, size, layout="hwc", dtype=np.float64, **options).clip(x.min(), x.max())
        assert np.abs(dnnlx.resample(x, size, layout="hwc", **options) - exact).max() <= 0.6


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_doubling_and_halving_are_exact_at_ties(any_isa, dtype):
    x = full_range(np.random.default_rng(12), (4, 50, 3), dtype)
    for size in ((8, 100), (2, 25)):
        assert_same(dnnlx.resample(x, size, layout="hwc"), reference.resample(x, size, layout="hwc"))


@pytest.mark.parametrize("dtype", [F32, BF16, U8, S16, S32])
def test_streamed_results_at_any_alignment(isa, monkeypatch, dtype):
    monkeypatch.setattr(cpu, "LAST_CACHE_BYTES", 0)
    x = data(np.random.default_rng(13), (3, 900), dtype)
    for start, width in ((0, 2112), (1, 2112), (7, 2101)):
        memory = poisoned(start + 8 * width + 64, dtype, "start")
        with dnnlx.verify():
            dnnlx.resample(x, (8, width), out=memory[start:-64].reshape(8, width))
        assert_same(np.concatenate([memory[:start], memory[-64:]]), poisoned(start + 64, dtype))


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", BF16, "f4", "u4", "i8", "f8", np.longdouble])
def test_nearest_copies_bits(isa, dtype):
    rng = np.random.default_rng(7)
    rows, columns = (2 * np.arange(4) + 1) * 9 // 8, (2 * np.arange(50) + 1) * 21 // 100
    for channels in (1, 3, 34):
        bits = rng.integers(0, 2 if dtype == "?" else 256, (9, 21, channels * np.dtype(dtype).itemsize), np.uint8)
        y = dnnlx.resample(bits.view(dtype), (4, 50), mode="nearest", layout="hwc")
        assert y.dtype == dtype
        assert_same(y.view(np.uint8), bits[rows][:, columns])


@pytest.mark.parametrize("channels", [1, 40, 150])
def test_nearest_repeats_rows_any_number_of_times(isa, any_plan, channels):
    x = data(np.random.default_rng(14), (3, 4, 5, channels), np.float32)
    for size in ((3, 8, 10), (6, 5, 7), (7, 13, 5), (10, 4, 5), (4, 9, 3)):
        for dtype in (F32, U8):
            options = {"mode": "nearest", "layout": "dhwc", "dtype": dtype}
            assert_same(dnnlx.resample(x, size, **options), reference.resample(x, size, **options))


@pytest.mark.parametrize(("before", "after"), [(3000, 6000), (4410, 4800), (6000, 1000), (4001, 3000)])
def test_tiles_that_share_a_table(isa, monkeypatch, before, after):
    monkeypatch.setattr(plan.Planner, "best_tile", lambda *_: (1e5, (1, 1, 480)))
    x = data(np.random.default_rng(8), before, np.float32)
    for function in FUNCTIONS:
        with dnnlx.verify():
            assert function(x, (after,), mode="cubic", antialias=True).shape == (after,)


def test_very_long_sums_are_accurate(isa):
    x = np.random.default_rng(9).uniform(1, 2, 40_000).astype(np.float32)
    exact = x.sum(dtype=np.float64)
    assert dnnlx.resample_backward(x, (1,)) == pytest.approx([exact], rel=1e-6)
    assert dnnlx.resample(np.full_like(x, 0.1), (2,), antialias=True) == pytest.approx([0.1, 0.1], rel=1e-6)


def test_any_thread_count_gives_the_same_bits(isa):
    x = data(np.random.default_rng(10), (2, 5, 90, 130), np.float32)
    threads, results = dnnlx.get_num_threads(), []
    try:
        for count in (1, 3):
            dnnlx.set_num_threads(count)
            dnnlx.cache_clear()
            results.append([function(x, (201, 77), mode="cubic") for function in FUNCTIONS])
    finally:
        dnnlx.set_num_threads(threads)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("direction", [dnnlx.Resample, dnnlx.ResampleBackward])
def test_huge_rows_get_generated_code(isa, direction):
    primitive = direction(dnnlx.ResampleDesc(dnnlx.TensorDesc((1, 8, 300_000_000), np.float32), (100_000_000,)))
    assert all(kernel.code_bytes or isa == "portable" for kernel in primitive.kernels)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, BF16, np.int64])
@pytest.mark.parametrize("layout", ["chw", "hwc"])
def test_axes_of_very_many_taps_go_in_chunks(monkeypatch, layout, dtype):
    monkeypatch.setattr(problem, "MOST_TAPS", 1024)
    dnnlx.cache_clear()
    x = np.random.default_rng(0).integers(0, 200, (2, 3, 150_001)).astype(dtype)
    x = x if layout == "chw" else np.moveaxis(x, 0, -1).copy()
    assert dnnlx.Resample(dnnlx.ResampleDesc(x, (5, 2), antialias=True, layout=layout)).scratch_bytes < 1 << 16
    with dnnlx.verify():
        dnnlx.resample(x, (5, 2), mode="cubic", antialias=True, layout=layout)
        dnnlx.resample(x, (3, 2), antialias=True, layout=layout, post_ops=[post.mul([1, 0.5])])
        dnnlx.resample_backward(x, (2, 3), layout=layout, dtype=np.float32)
    dnnlx.cache_clear()
