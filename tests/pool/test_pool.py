"""Pooling against the reference, at every instruction set, in every layout and type."""

import tracemalloc
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from helpers import assert_same, channels_last, full_range, guarded, guarded_like, small_integers
from ml_dtypes import bfloat16

import dnnlx
from dnnlx import post
from dnnlx._core import cpu, sliding
from dnnlx._pool import specs

FLOATS = [np.float32, np.float64, bfloat16, np.float16]
INTEGERS = [np.uint8, np.int8, np.int16, np.uint16, np.int32]
MODES = ["max", "avg"]


@pytest.fixture
def always_sliding(monkeypatch):
    monkeypatch.setattr(sliding, "nanoseconds", lambda *_: -1)
    dnnlx.cache_clear()
    yield
    dnnlx.cache_clear()


def random_problem(rng, dtype):
    """A tensor that touches an inaccessible page, and the options of a window that fits it."""
    axes = rng.integers(1, 4)
    extents = rng.integers(1, (90, 24, 9)[axes - 1], axes)
    size = [int(rng.integers(1, min(extent + 2, rng.choice([4, 4, 12])))) for extent in extents]
    padding = [
        (int(rng.integers(k)), int(rng.integers(k > extent, k))) for k, extent in zip(size, extents, strict=True)
    ]
    shape, layout = (rng.integers(1, 3), rng.choice([1, 2, 3, 4, 9, 17, 32, 70]), *extents), None
    order = rng.choice(["first", "last", "blocked"], p=[0.4, 0.45, 0.15])
    if order == "blocked":
        block = rng.choice([8, 16])
        shape, layout = (shape[0], rng.integers(1, 4), *extents, block), f"nC{'dhw'[-axes:]}{block}c"
    x = full_range(rng, shape, dtype) if dtype in INTEGERS else (rng.integers(-40, 40, shape) / 7).astype(dtype)
    options = {
        "size": size,
        "stride": rng.integers(1, 5, axes).tolist() if rng.random() < 0.8 else None,
        "padding": padding,
        "ceil_mode": rng.random() < 0.5,
        "count_include_pad": rng.random() < 0.5,
        "layout": layout,
    }
    return guarded(channels_last(x) if order == "last" else x, rng.choice(["start", "end"])), options


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_forward_on_random_problems(isa, dtype, mode):
    rng = np.random.default_rng(list(f"{isa}{dtype}{mode}".encode()))
    for _ in range(30 if dtype == np.float32 else 8):
        x, options = random_problem(rng, dtype)
        expected = dnnlx.reference.pool(x, mode=mode, **options)
        if dtype in INTEGERS:
            assert_same(dnnlx.pool(x, mode=mode, out=guarded_like(expected), **options), expected)
        else:
            with dnnlx.verify():
                dnnlx.pool(x, mode=mode, out=guarded_like(expected), **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [*FLOATS, np.uint8])
def test_backward_on_random_problems(isa, dtype, mode):
    rng = np.random.default_rng(list(f"{isa}{dtype}{mode}".encode()))
    for _ in range(30 if dtype == np.float32 else 6):
        x, options = random_problem(rng, dtype)
        dy = guarded(np.empty_like(dnnlx.reference.pool(x, **options), dtype if dtype in FLOATS else np.float32))
        dy[...] = rng.standard_normal(dy.shape)
        with dnnlx.verify():
            dnnlx.pool_backward(x, dy, mode=mode, out=guarded_like(x.astype(dy.dtype)), **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
@pytest.mark.parametrize("channels", [1, 3, 16, 21])
@pytest.mark.parametrize(("size", "stride", "risk"), [(3, 2, 1), (3, 1, 1), (5, 3, 1), (3, 4, 0), (3, 4, 1e9)])
def test_maxima_that_tie_in_each_way_of_routing(any_isa, monkeypatch, size, stride, risk, channels, dtype):
    monkeypatch.setattr(specs, "STATE_RISK", risk)
    rng = np.random.default_rng([size, stride, channels])
    x = rng.choice([-np.inf, -1, -0.0, 0, 2, np.nan], (1, 6, 9 + 70 // channels, channels), p=[0.196] * 5 + [0.02])
    x, options = guarded(x.astype(dtype)), {"size": size, "stride": stride, "padding": 1, "layout": "nhwc"}
    dy = guarded(small_integers(rng, dnnlx.PoolDesc(x, **options).dst_shape, dtype))
    primitive = dnnlx.PoolBackward(dnnlx.PoolDesc(x, dy=dy, **options))
    assert primitive.impl.endswith(any_isa)
    assert np.array_equal(primitive(x, dy, out=guarded_like(x)), dnnlx.reference.pool_backward(x, dy, **options))


@pytest.mark.parametrize("shape", [(1, 2, 2, 80), (1, 49, 1, 128), (1, 3, 9, 70)])
def test_gradient_of_a_global_average_on_narrow_rows(any_isa, shape):
    dy = guarded(np.arange(shape[3], dtype=np.float32).reshape(1, 1, 1, -1))
    dx = dnnlx.pool_backward(np.zeros(shape, np.float32), dy, shape[1:3], mode="avg", layout="nhwc")
    np.testing.assert_allclose(dx, np.broadcast_to(dy / (shape[1] * shape[2]), shape), rtol=1e-6)


LARGE = {
    "overlapping": ((1, 20, 70, 66), {"size": 3, "stride": 2, "padding": 1}),
    "abutting": ((1, 20, 69, 66), {"size": 2, "ceil_mode": True}),
    "signal": ((1, 2, 30011), {"size": 5, "stride": 3, "padding": [(4, 2)], "ceil_mode": True}),
    "gaps": ((1, 3, 12, 40, 41), {"size": 2, "stride": (5, 3, 4)}),
    "global": ((1, 300, 7, 7), {"size": 7}),
    "global_volume": ((1, 70, 5, 9, 30), {"size": (5, 9, 30)}),
    "global_planes": ((2, 3, 150, 131), {"size": (150, 131)}),
    "whole_lines_of_planes": ((1, 2, 40, 256), {"size": 3, "stride": 2, "padding": 1}),
    "whole_lines": ((2, 32, 40, 64), {"size": 3, "stride": 2, "padding": 1}),
    "channel_groups": ((1, 1030, 9, 9), {"size": 8, "stride": 1}),
    "small_planes": ((9, 50, 6, 6), {"size": 3, "stride": 1, "padding": 1}),
    "long_windows": ((1, 17, 3000), {"size": 700, "stride": 450, "padding": 99, "ceil_mode": True}),
    "folded": ((2, 1, 3, 2400), {"size": (2, 600), "stride": (1, 480), "padding": [0, (120, 240)], "ceil_mode": True}),
    "wide": ((1, 5, 9, 700), {"size": (2, 300), "stride": (1, 50), "padding": "same"}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize("name", LARGE)
def test_problems_of_many_tiles(isa, monkeypatch, name, arrange, mode):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0))  # so that kernels fetch and stream
    shape, options = LARGE[name]
    x = guarded(arrange(np.random.default_rng(0).standard_normal(shape, np.float32)))
    with dnnlx.verify():
        y = dnnlx.pool(x, mode=mode, **options)
        dx = dnnlx.pool_backward(x, y, mode=mode, **options)
        dnnlx.pool_backward(x.round().astype(np.int8), y.astype(np.float64), mode=mode, **options)  # portable
        dnnlx.pool_backward(x.astype(bfloat16), y.astype(bfloat16), mode=mode, **options)
    unaligned = np.empty(dx.size + 1, np.float32)[1:]
    out = np.lib.stride_tricks.as_strided(unaligned, dx.shape, dx.strides)
    assert_same(dnnlx.pool_backward(x, y, mode=mode, out=out, **options), dx)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16, np.int8, np.int32])
def test_sliding_on_random_problems(always_sliding, monkeypatch, dtype, mode):
    monkeypatch.setattr(sliding, "SLAB", 500)
    monkeypatch.setattr(sliding, "BOX", 60)
    monkeypatch.setattr(sliding, "WINDOWS_PER_BOX", (2, 2, 2))
    rng = np.random.default_rng(list(f"{dtype}{mode}".encode()))
    for _ in range(12):
        x, options = random_problem(rng, dtype)
        for special in (np.nan, np.inf, -np.inf) * (dtype in FLOATS):
            x[rng.random(x.shape) < 0.01] = special
        channels = x.shape[1] * (x.shape[-1] if options["layout"] else 1)
        quant = dnnlx.Quant(0.5, rng.integers(0, 99, channels)) if dtype == np.int8 else None
        with dnnlx.verify():
            y = dnnlx.pool(x, mode=mode, quant=quant, **options)
            dnnlx.pool_backward(x, y, mode=mode, post_ops=[post.mul(rng.random(channels))], **options)


@pytest.mark.parametrize(("dtype", "steps"), [(np.float16, []), (np.uint8, []), (np.float32, [post.relu()])])
@pytest.mark.parametrize("shape", [(2, 200_000), (600, 600)])
def test_sliding_holds_no_whole_tensor(always_sliding, monkeypatch, shape, dtype, steps):
    monkeypatch.setattr(sliding, "BOX", 1 << 12)
    x, out = np.ones(shape, dtype), np.empty(shape, dtype)
    options = {"size": 3, "stride": 1, "padding": 1, "layout": "hw", "post_ops": steps, "out": out}
    for call in (partial(dnnlx.pool, x, mode="avg", **options), partial(dnnlx.pool_backward, x, x, **options)):
        call()
        tracemalloc.start()
        try:
            call()
            assert tracemalloc.get_traced_memory()[1] < 3 * x.size
        finally:
            tracemalloc.stop()


def test_sliding_keeps_what_the_epilogue_reads_from_out(always_sliding):
    x = np.float32([1, 3, 2, 0])
    for step in (lambda _: post.sum(), post.add):
        out = np.float32([10, 20, 30])
        assert dnnlx.pool(x, 2, stride=1, layout="w", post_ops=[step(out)], out=out).tolist() == [13, 23, 32]


def test_windows_of_100_000_cells_slide():
    x, size = np.arange(300_000.0), 100_001
    assert dnnlx.Pool(dnnlx.PoolDesc(x, size, stride=1, layout="w")).impl.startswith(("sliding", "separable"))
    y = dnnlx.pool(x, size, stride=1, layout="w")
    assert_same(y, x[size - 1 :])
    assert_same(dnnlx.pool(x, size, mode="avg", stride=1, layout="w"), y - size // 2)
    assert_same(dnnlx.pool_backward(x, y, size, stride=1, layout="w"), np.where(x < size - 1, 0, x))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8, np.int32])
def test_whole_planes(isa, dtype, mode):
    rng = np.random.default_rng(3)
    for shape in [(3, 1, 4, 4), (2, 19, 7, 7), (1, 40, 3, 3, 23), (1, 2, 9000)]:
        x = guarded(full_range(rng, shape, dtype) if dtype in INTEGERS else (rng.random(shape) - 2).astype(dtype))
        if dtype not in INTEGERS:
            x[0, 0].flat[-2] = np.nan
        with dnnlx.verify():
            y = dnnlx.pool(x, shape[2:], mode=mode)
            dnnlx.pool(x, shape[2:], mode=mode, post_ops=[post.mul(rng.random(shape[1]))], out=guarded_like(y))
            dnnlx.pool_backward(guarded(channels_last(x)), y, shape[2:], mode=mode)
            steps = [post.add(rng.random(shape[1])), post.sum()]
            dnnlx.pool_backward(x // 4, y, shape[2:], mode=mode, post_ops=steps, out=guarded(x.astype(np.float32)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [*FLOATS, np.uint8, np.int16])
def test_small_planes_are_transposed(isa, dtype, mode):
    rng, impls = np.random.default_rng(4), set()
    options = {"size": 3, "stride": (1, 2), "padding": 1, "mode": mode}
    for shape in [(3, 67, 7, 5), (1, 64, 9, 3), (2, 11, 2, 2)]:
        x = guarded(full_range(rng, shape, dtype) if dtype in INTEGERS else small_integers(rng, shape, dtype))
        dy = guarded(rng.standard_normal(dnnlx.PoolDesc(x, **options).dst_shape, np.float32))
        with dnnlx.verify():
            dnnlx.pool(x, out=guarded_like(dy.astype(dtype)), **options)
            dnnlx.pool_backward(x, dy, post_ops=[post.relu()], out=guarded_like(x), **options)
        impls.add(dnnlx.PoolBackward(dnnlx.PoolDesc(x, dy=dy, **options)).impl.split(":")[0])
    assert "transposed" in impls or isa == "portable"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "channels"), [("f4", 1024), ("f8", 512), (bfloat16, 2048), ("u1", 4096)])
def test_crowded_pixels_are_gathered(isa, dtype, channels, mode):
    x = guarded(small_integers(np.random.default_rng(6), (2, 7, 9, channels), dtype, 99))
    options = {"size": 5, "stride": 1, "padding": 2, "mode": mode, "layout": "nhwc"}
    with dnnlx.verify():
        y = dnnlx.pool(x, out=guarded_like(x), **options)
        dnnlx.pool_backward(x, y, post_ops=[post.relu()], out=guarded_like(x), **options)
    assert dnnlx.Pool(dnnlx.PoolDesc(x, **options)).impl.startswith("gathered") == isa.startswith("avx2")


def test_cells_that_are_read_once_are_not_gathered(isa):
    desc = dnnlx.PoolDesc(np.empty((8, 7, 7, 2048), np.float32), 7, stride=1, mode="avg", layout="nhwc")
    assert not dnnlx.Pool(desc).impl.startswith("gathered")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [2, 5, 40])
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize(("images", "channels"), [(0, 1), (0, 16), (0, 1024), (2, 0)])
def test_empty_tensors_whatever_the_method(isa, images, channels, layout, size, mode):
    def shape(side):
        return tuple({"n": images, "c": channels}.get(axis, side) for axis in layout)

    x, options = np.ones(shape(40), np.float32), {"size": size, "stride": 1, "mode": mode, "layout": layout}
    y = dnnlx.pool(x, **options)
    assert y.shape == shape(41 - size)
    assert dnnlx.pool_backward(x, y, **options).shape == x.shape


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("layout", ["chw", "hwc"])
def test_equal_maxima_tie_whatever_their_bits(isa, layout, flush):
    nans = np.uint32([0x7FC00001, 0xFFC00000, 0x7F800001, 0x7FC00002]).view(np.float32)
    windows = [[-0.0, 0, 0, -0.0], [-1, -0.0, 0, 0], [0, -0.0, -1, 0], nans, [np.inf, *nans[1:]], [1e-40, -1, 0, 0]]
    x = np.float32(windows).reshape(-1, 2, 2)
    x = x if layout == "chw" else x.transpose(1, 2, 0).copy()
    with dnnlx.flush_denormals() if flush else nullcontext():
        dx = dnnlx.pool_backward(x, np.ones_like(dnnlx.pool(x, 2, layout=layout)), 2, layout=layout)
    dx = dx.reshape(-1, 4) if layout == "chw" else dx.reshape(4, -1).T
    assert_same(dx, np.eye(4, dtype=np.float32)[[0, 1, 0, 0, 1, 0]])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_epilogue(isa, dtype, mode):
    rng = np.random.default_rng(1)
    for _ in range(10):
        x, options = random_problem(rng, dtype)
        y = dnnlx.pool(x, **options)
        channels = x.shape[1] * (x.shape[-1] if options["layout"] else 1)
        each = channels if rng.random() < 0.6 else ()
        quant = dnnlx.Quant(0.5, rng.integers(0, 200, each), dst_scale=rng.uniform(1, 2, each), dst_zero_point=3)
        steps = [post.add(small_integers(rng, y.shape, np.float32)), post.sum(), post.relu(0.5)]
        with dnnlx.verify():
            dnnlx.pool(x, mode=mode, post_ops=steps, quant=quant, out=y.astype(np.int8), **options)
            steps = [post.add(rng.random(each, np.float32)), post.sum()]
            dnnlx.pool_backward(x, y, mode=mode, post_ops=steps, out=x.astype(np.float32), **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_inf_spoil_only_their_windows(isa, dtype, mode):
    rng = np.random.default_rng(2)
    for _ in range(5):
        x, options = random_problem(rng, dtype)
        for special in (np.nan, np.inf, -np.inf):
            x[rng.random(x.shape) < 0.04] = special
        with dnnlx.verify():
            dnnlx.pool_backward(x, dnnlx.pool(x, mode=mode, **options), mode=mode, **options)


def test_averages_do_not_overflow(isa):
    rng, dtype, top = np.random.default_rng(5), np.float32, np.finfo(np.float32).max
    planes = [(np.empty((2, 19, 7, 7), dtype), {"size": 7}), (np.empty((1, 2, 9000), dtype), {"size": 9000})]
    for x, options in planes + [random_problem(rng, dtype) for _ in range(12)]:
        x[...] = top
        options["count_include_pad"] = False
        np.testing.assert_allclose(dnnlx.pool(x, mode="avg", **options), top, rtol=2e-6)
        x[...] = rng.uniform(0.5, 1, x.shape) * top
        x[:, ::2] = 1e-36  # these must not lose bits to their neighbours' rescue
        expected = dnnlx.reference.pool(x, mode="avg", **options)
        found = dnnlx.pool(x, mode="avg", **options)
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_shares_may_round_among_the_denormals(isa):
    dy = np.full((1, 2, 12, 12), 12 * 5e-324)  # a 25th of it rounds to 0
    with dnnlx.verify():
        dnnlx.pool_backward(dy, dy, 5, mode="avg", stride=1, padding=2, post_ops=[post.mul(2.0**100)])


def test_max_ignores_padding(isa):
    for lowest in (np.float32(-np.inf), np.int8(-128), np.int32(-(2**31))):
        for shape in ((1, 1, 40), (1, 20, 3)):
            x = channels_last(np.full(shape, lowest))
            assert_same(dnnlx.pool(x, 3, stride=1, padding=1), x)


def test_first_maximum_takes_the_gradient(isa):
    x = np.float32([[1, 7, 7], [-np.inf, -np.inf, -np.inf], [9, np.nan, np.nan]])
    dx = dnnlx.pool_backward(x, np.float32([[np.inf], [2], [3]]), 3, layout="cw")
    assert_same(dx, np.float32([[0, np.inf, 0], [2, 0, 0], [0, 3, 0]]))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("options", [{"size": 3, "padding": 2}, {"size": 2, "stride": 3, "padding": 1}, {"size": 7}])
def test_windows_of_the_lowest_value_give_their_gradient_to_a_cell(isa, layout, options):
    x = np.full([300 if axis == "c" else 7 for axis in layout], -np.inf, np.float32)
    dy = np.ones(dnnlx.PoolDesc(x, layout=layout, **options).dst_shape, np.float32)
    with dnnlx.verify():
        assert dnnlx.pool_backward(x, dy, layout=layout, **options).sum() == dy.size


def test_integer_averages_round_half_to_even(isa):
    x = np.zeros((6, 6), np.int8)
    x[:, 0] = [3, 9, 15, -3, -9, -15]
    assert dnnlx.pool(x, 6, mode="avg", layout="cw").ravel().tolist() == [0, 2, 2, 0, -2, -2]


def test_int32_is_not_rounded_through_float32(isa):
    x = np.int32([2**31 - 1, 2**31 - 3])
    assert [dnnlx.pool(x, 2, mode=mode, layout="w").item() for mode in MODES] == [2**31 - 1, 2**31 - 2]


def test_padding_holds_the_zero_point(isa):
    x, quant = np.full((3, 3), 137, np.uint8), dnnlx.Quant(src_zero_point=128)
    y = dnnlx.pool(x, 3, mode="avg", stride=1, padding=1, count_include_pad=True, layout="hw", quant=quant)
    assert y.tolist() == [[4, 6, 4], [6, 9, 6], [4, 6, 4]]


@pytest.mark.parametrize("layout", ["cw", "wc"])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_long_averages_stay_accurate(isa, dtype, layout):
    x = np.full((2, 500_000) if layout == "cw" else (500_000, 2), 1.1, dtype)
    y = dnnlx.pool(x, 500_000, mode="avg", layout=layout)
    np.testing.assert_allclose(y.astype(float), float(x[0, 0]), rtol=2e-5)


def test_offsets_beyond_32_bits():
    x = np.zeros((1, 513, 512, 256, 32), np.uint8)  # pages that are never touched take no memory
    x[0, -1, -1, -1, -1] = 7
    y = dnnlx.pool(x, 1, stride=(512, 511, 255), layout="ndhwc")
    assert y.ravel().tolist() == [0] * 255 + [7]


@pytest.mark.parametrize("shape", [(1, 243, 1224, 16), (1, 161, 99, 58, 1)])
def test_scratch_of_a_gradient_does_not_grow_with_the_overlap(isa, shape):
    x, size = dnnlx.TensorDesc(shape, np.float32), [min(n, 200) for n in shape[1:-1]]
    desc = dnnlx.PoolDesc(x, size, mode="avg", stride=2, layout=f"n{'dhw'[-len(size) :]}c")
    assert dnnlx.PoolBackward(desc).scratch_bytes < x.nbytes
