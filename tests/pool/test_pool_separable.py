"""The separable way, forced on small problems, with boxes of any shape."""

import math

import numpy as np
import pytest
from helpers import assert_same, channels_last, full_range, guarded, guarded_like
from ml_dtypes import bfloat16

import dnnlx
from dnnlx import post
from dnnlx._core import cpu
from dnnlx._pool import plan as other_ways
from dnnlx._pool.separable import plan


@pytest.fixture
def chosen(monkeypatch):
    monkeypatch.setattr(plan, "MARGIN", -math.inf)
    monkeypatch.setattr(plan, "FIXED_CYCLES", -math.inf)
    yield
    dnnlx.cache_clear()


@pytest.fixture
def rng(isa, chosen, monkeypatch, request):
    rng = np.random.default_rng(list(request.node.name.encode()))

    def any_plan(planner):
        box = [rng.choice([n, rng.integers(1, n + 1)]) for n in planner.dst.size]
        channels = int(rng.integers(1, planner.dst.channels + 1))
        planar = planner.dst.planar and not planner.dst.blocked and rng.random() < 0.5
        return [planner.plan((1, *map(int, box)), channels, planar)._replace(cycles=rng.choice([1, 1e7]))]

    monkeypatch.setattr(plan.Planner, "candidates", any_plan)
    if rng.random() < 0.5:  # passes then run in stretches, between prefetches
        monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0))
    return rng


@pytest.fixture
def never_gives_up(monkeypatch):
    """The way that would take over has no tasks."""
    fields = other_ways.Tiling.fields
    monkeypatch.setattr(other_ways.Tiling, "fields", lambda tiling: fields(tiling) | {"tasks": 0})


def random_problem(rng, dtype):
    axes = rng.integers(1, 4)
    extents = rng.integers(1, (200, 30, 10)[axes - 1], axes)
    size = [int(rng.integers(1 + (axis == 0), extent + 2)) for axis, extent in enumerate(extents)]
    padding = [(int(rng.integers(k)), int(rng.integers(k > n, k))) for k, n in zip(size, extents, strict=True)]
    shape, layout = (rng.integers(1, 3), rng.choice([1, 2, 3, 17]), *extents), None
    if rng.random() < 0.15:
        shape, layout = (shape[0], 2, *extents, 8), f"nC{'dhw'[-axes:]}8c"
    x = (
        full_range(rng, shape, dtype)
        if np.dtype(dtype).kind in "iu"
        else (rng.integers(-9, 9, shape) / 7).astype(dtype)
    )
    options = {"size": size, "stride": 1, "padding": padding, "count_include_pad": rng.random() < 0.5, "layout": layout}
    return guarded(channels_last(x) if not layout and rng.random() < 0.5 else x, rng.choice(["start", "end"])), options


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("dtype", ["f4", "f8", bfloat16, "u1", "i2"])
def test_random_problems(rng, never_gives_up, dtype, mode):
    for _ in range(12 if dtype == "f4" else 4):
        x, options = random_problem(rng, dtype)
        expected = dnnlx.reference.pool(x, mode=mode, **options)
        dy = guarded(np.empty_like(expected, "f4"))
        dy[...] = rng.standard_normal(dy.shape)
        steps = [post.mul(rng.random(x.shape[1] * (8 if options["layout"] else 1)))] * rng.integers(2)
        with dnnlx.verify():
            y = dnnlx.pool(x, mode=mode, out=guarded_like(expected), **options)
            dnnlx.pool_backward(x, dy, mode=mode, post_ops=steps, out=guarded_like(x.astype("f4")), **options)
        if mode == "max" or x.dtype.kind in "iu":
            assert_same(y, expected)


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_cells_that_it_cannot_serve_go_another_way(rng, dtype, mode):
    padding, top = np.frombuffer(bytes([plan.LOWEST] * 8), dtype)[0], np.finfo(dtype).max
    for special in (np.nan, np.inf, -np.inf, *[padding, -top, top] * (mode == "max" or dtype == "f4")):
        x, options = random_problem(rng, dtype)
        x[rng.random(x.shape) < rng.choice([0.01, 0.9])] = special
        with dnnlx.verify():
            y = dnnlx.pool(x, mode=mode, **options)
            dnnlx.pool_backward(x, np.where(np.isnan(y), y, np.sign(y)), mode=mode, **options)


def test_an_epilogue_may_read_the_result(rng):
    x, out = np.ones((40, 40), "f4"), np.ones((40, 40), "f4")
    x[-1, -1] = np.inf
    dnnlx.pool(x, 3, stride=1, padding=1, layout="hw", post_ops=[post.sum()], out=out)
    assert set(out.ravel()) == {2, np.inf}


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_wide_windows_take_it_by_themselves(isa, mode):
    x = dnnlx.TensorDesc((3000, 4000), "f4")
    desc = dnnlx.PoolDesc(x, (9, 301), stride=1, padding=(4, 150), mode=mode, layout="hw")
    for primitive in (dnnlx.Pool, dnnlx.PoolBackward):
        assert primitive(desc).impl.startswith("separable") or isa == "portable"


@pytest.mark.parametrize(("mode", "dtype"), [("max", "f4"), ("max", "f8"), ("avg", "f4")])
def test_every_instruction_set(any_isa, chosen, never_gives_up, mode, dtype):
    x = np.random.default_rng(0).standard_normal(300).astype(dtype)
    options = {"size": 61, "stride": 1, "padding": 30, "mode": mode, "layout": "w"}
    with dnnlx.verify():
        dnnlx.pool_backward(x, dnnlx.pool(x, **options), **options)
