import pickle

import numpy as np
import pytest
from helpers import assert_same, small_integers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from threads import REUSING_MEMORY

import dnnlx
from dnnlx import Quant, post

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
import dnnlx.dask

QUICK = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@st.composite
def chunked(draw, dtype):
    """(N, 2, *spatial), in memory and in uneven chunks."""
    axes = draw(st.integers(1, 3))
    pieces = st.lists(st.integers(1, 9 if axes == 1 else 5), min_size=1, max_size=5 - axes)
    chunks = [(1,) * draw(st.integers(1, 2)), (1, 1), *(tuple(draw(pieces)) for _ in range(axes))]
    x = small_integers(np.random.default_rng(0), tuple(map(sum, chunks)), dtype, 50)
    return x, da.from_array(x, tuple(chunks))


def computed(lazy):
    """Checks each chunk against the shape and type that were promised for it."""
    blocks = da.compute(*lazy.blocks.ravel(), scheduler="sync")
    assert [(b.shape, b.dtype) for b in blocks] == [(b.shape, lazy.dtype) for b in lazy.blocks.ravel()]
    return lazy.compute(scheduler="sync")


@QUICK
@given(st.data(), st.sampled_from(["zeros", "reflect", "symmetric", "edge", "wrap"]), st.booleans())
def test_conv_has_no_seams(data, padding_mode, quantized):
    x, lazy = data.draw(chunked("u1" if quantized else "f4"))
    kernel, stride, dilation, padding = (
        data.draw(st.tuples(*[each] * (x.ndim - 2)))
        for each in (st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.tuples(*[st.integers(0, 6)] * 2))
    )
    assume(all(i + sum(p) > (k - 1) * d for i, p, k, d in zip(x.shape[2:], padding, kernel, dilation, strict=True)))
    w = small_integers(np.random.default_rng(1), (3, 2, *kernel), "i1" if quantized else "f4")
    options = dict(stride=stride, dilation=dilation, padding=padding, padding_mode=padding_mode)
    options |= dict(post_ops=[post.mul([1, 2, -1]), post.relu()], quant=Quant(src_zero_point=7) if quantized else None)
    assert_same(computed(dnnlx.dask.conv(lazy, w, [1, 2, 3], **options)), dnnlx.conv(x, w, [1, 2, 3], **options))


@QUICK
@given(st.data(), st.sampled_from(["nearest", "linear", "cubic"]), st.booleans(), st.booleans())
def test_resample_has_no_seams(data, mode, align_corners, antialias):
    x, lazy = data.draw(chunked(data.draw(st.sampled_from(["f8", "f4", "i2", "u1"]))))
    size = data.draw(st.tuples(*(st.integers(1, 2 * extent) for extent in x.shape[2:])))
    options = {"mode": mode} | ({} if mode == "nearest" else {"align_corners": align_corners, "antialias": antialias})
    actual, expected = computed(dnnlx.dask.resample(lazy, size, **options)), dnnlx.resample(x, size, **options)
    assert actual.dtype == expected.dtype
    rounding = 0 if mode == "nearest" else {"d": 1e-12, "f": 1e-4}.get(x.dtype.char, 1)
    assert np.abs(actual.astype("f8") - expected).max() <= rounding


@pytest.mark.parametrize("layout", ["hwc", "nChw8c"])
def test_layouts_scales_and_post_ops(layout):
    rng = np.random.default_rng(2)
    x, w = (
        small_integers(rng, (9, 10, 8) if layout == "hwc" else (2, 1, 9, 10, 8), "f4"),
        small_integers(rng, (16, 8, 3, 3), "f4"),
    )
    lazy, options = da.from_array(x, 4), {"layout": layout, "post_ops": [post.add(np.arange(8))], "dtype": "f8"}
    assert_same(computed(dnnlx.dask.resample(lazy, scale=2, **options)), dnnlx.resample(x, scale=2, **options))
    options = {"layout": layout, "padding": "same", "stride": 2}
    assert_same(computed(dnnlx.dask.conv(lazy, w, **options)), dnnlx.conv(x, w, **options))


def test_an_empty_batch():
    assert dnnlx.dask.conv(da.ones((0, 1, 8)), np.ones((2, 1, 3))).compute().shape == (0, 2, 6)


def test_the_graph_holds_the_weights_once():
    w = np.ones((64, 64, 9), "f4")
    lazy = dnnlx.dask.conv(da.ones((1, 64, 200), chunks=(1, 64, 10), dtype="f4"), w)
    assert len(pickle.dumps(dict(lazy.dask))) < 2 * w.nbytes


def test_bad_arguments_raise_before_anything_runs():
    x, w = da.ones((1, 2, 8), chunks=4), np.ones((2, 2, 1))
    for error, message, call in [
        (ValueError, "channels", lambda: dnnlx.dask.conv(x[:, :1], w)),
        (TypeError, "out", lambda: dnnlx.dask.conv(x, w, out=np.empty(x.shape))),
        (ValueError, "post_ops", lambda: dnnlx.dask.conv(x, w, post_ops=[post.add(np.ones(x.shape))])),
        (ValueError, "post_ops", lambda: dnnlx.dask.resample(x, (4,), post_ops=[post.sum()])),
        (ValueError, "chunk sizes", lambda: dnnlx.dask.resample(x[x > 0], (4,))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_volume_larger_than_the_workers_memory(monkeypatch):
    """A ramp is its own blur and resamples to a ramp, so the answer is known without holding it."""
    for name, value in REUSING_MEMORY.items():
        monkeypatch.setenv(name, value)
    side, limit = 256, 400 * 2**20
    depth = da.arange(3584, chunks=32, dtype="f4")[:, None, None]
    volume = depth + da.zeros((len(depth), side, side), chunks=(32, side, side), dtype="f4")
    assert volume.nbytes > 2 * limit
    blurred = dnnlx.dask.conv(volume, np.float32([0.25, 0.5, 0.25]).reshape(1, 1, 3, 1, 1), layout="dhw")
    smaller = dnnlx.dask.resample(blurred, (1001, 100, 100))
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, memory_limit=limit, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, distributed.Client(cluster):
        least, most = da.compute(smaller.min(axis=(1, 2)), smaller.max(axis=(1, 2)))
    expected = (np.arange(1001) + 0.5) * len(blurred) / 1001 + 0.5
    np.testing.assert_allclose([least, most], [expected, expected], rtol=1e-6)
