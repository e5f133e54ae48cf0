"""Calls on a device as users make them."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import assert_same, full_range, run_python

import dnnlx
from dnnlx import Quant, post, reference
from dnnlx.__main__ import main
from dnnlx._gpu import engine, primitive, source, to_host

from .libraries import LIBRARIES, need

rng = np.random.default_rng(0)
X, W = full_range(rng, (2, 6, 5, 16), "u1"), full_range(rng, (16, 16, 3, 3), "i1")
SAME = {"padding": 1, "layout": "nhwc"}
ONE = np.ones((1, 1, 1), "i1")


def test_sums_are_exact(device):
    x, w = np.full((1, 1041, 1), 127, "i1"), np.full((1, 1041, 1), 127, "i1")
    assert dnnlx.conv(x, w, device=device).item() == 16790289
    assert dnnlx.conv(np.full((1, 2, 1), 255, "u1"), w[:, :2], device=device).item() == 64770


def test_padding_adds_nothing_beside_a_zero_point(device):
    x, w = np.full((1, 1, 3, 3), 130, "u1"), np.ones((1, 1, 3, 3), "i1")
    y = dnnlx.conv(x, w, padding=1, quant=Quant(src_zero_point=128), device=device)
    assert y[0, 0].tolist() == [[8, 12, 8], [12, 18, 12], [8, 12, 8]]


def test_ties_go_to_even_and_only_the_end_saturates(device):
    x = np.array([[[1, 3, 5, -1, -3, -5]]], "i1")
    assert dnnlx.conv(x, ONE, quant=Quant(dst_scale=2), dtype="i1", device=device).tolist() == [[[0, 2, 2, 0, -2, -2]]]
    assert dnnlx.conv(x, ONE, quant=Quant(dst_scale=1e-12), dtype="i1", device=device)[0, 0, 2:4].tolist() == [
        127,
        -128,
    ]
    assert dnnlx.conv(100 * ONE, 2 * ONE, post_ops=post.sum(), out=-100 * ONE, device=device).item() == 100


def test_transpose(device):
    options = {"stride": 2, "output_padding": 1, **SAME}
    assert_same(dnnlx.conv_transpose(X, W, **options, device=device), reference.conv_transpose(X, W, **options))


def test_empty_arrays(device):
    assert dnnlx.conv(X[:0], W, **SAME, device=device).shape == (0, 6, 5, 16)
    bias = np.arange(16, dtype="f4")
    assert_same(dnnlx.conv(X[..., :0], W[:, :0], bias, **SAME, device=device), np.broadcast_to(bias, X.shape))


def test_host_arrays_may_have_any_strides_and_byte_order(device):
    out = np.zeros((2, 6, 10, 16), ">i4")
    assert dnnlx.conv(X[::-1], W[..., ::-1], **SAME, out=(view := out[:, :, ::2]), device=device) is view
    assert np.array_equal(view, reference.conv(X[::-1], W[..., ::-1], **SAME))
    assert not out[:, :, 1::2].any()


def test_new_values_compile_nothing_and_are_read_afresh(device, monkeypatch):
    weights, bias = dnnlx.Weights(W), np.zeros(16, "f4")
    with dnnlx.verify():
        for i in range(3):
            bias += 1000
            quant = Quant(0.5 + i, np.arange(16) * i, np.arange(1, 17) / (i + 1), 1 + i)
            dnnlx.conv(X, weights, bias, **SAME, quant=quant, post_ops=post.relu(0.1 + i), device=device)
            monkeypatch.setattr(engine.engine_module(device), "source", None)
    assert len(weights.packed) == 1


def test_verify_sees_a_wrong_result(device, monkeypatch):
    right = source.kernel_file
    monkeypatch.setattr(source, "kernel_file", lambda name: right(name).replace("sums[j] -= ", "sums[j] += "))
    dnnlx.cache_clear()
    with pytest.raises(AssertionError, match="differ from the reference"), dnnlx.verify():
        dnnlx.conv(ONE, ONE, quant=Quant(src_zero_point=7), device=device)
    dnnlx.cache_clear()


def test_threads_share_a_primitive(device):
    weights, start = dnnlx.Weights(W), threading.Barrier(4)

    def work(i):
        start.wait()
        return [dnnlx.conv(X + i, weights, **SAME, device=device) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for i, results in enumerate(pool.map(work, range(4))):
            assert_same(np.array(results), np.array([reference.conv(X + i, W, **SAME)] * 10))


def test_caches_are_bounded_and_cleared(device):
    for i in range(primitive.constants.most + 5):
        assert dnnlx.conv(ONE, ONE, np.array([i], "f4"), device=device).item() == i + 1
    assert len(primitive.constants) == primitive.constants.most
    dnnlx.cache_clear()
    assert not primitive.constants
    assert not primitive.primitives


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X.astype("f4")}, TypeError, "must be uint8 or int8, got float32"),
        ({"w": W[:, :3]}, ValueError, "must have 3 channels"),
        ({"algorithm": "winograd"}, ValueError, "algorithm must be"),
        ({"quant": Quant(src_zero_point=-32513)}, ValueError, "src_zero_point must be from -32512 to 32512"),
        ({"quant": Quant(weight_zero_point=[32513] * 16)}, ValueError, "weight_zero_point must be from -32512 to"),
        ({"post_ops": post.sum(), "out": None}, ValueError, "out must be given"),
        ({"stream": "fast"}, TypeError, "stream must be"),
        ({"device": "tpu"}, ValueError, "device must be 'cuda[:i]' or 'opencl[:i]'"),
        ({"device": "{}:99"}, ValueError, "`dnnlx info` lists them"),
    ],
)
def test_bad_arguments_leave_out_alone(device, change, error, message):
    out = np.full(X.shape, 7, "i4")
    arguments = {"x": X, "w": W, "out": out, "device": "{}", **SAME} | change
    with pytest.raises(error, match=re.escape(message)):
        dnnlx.conv(**arguments | {"device": arguments["device"].format(device)})
    assert (out == 7).all()


def test_a_failed_build_and_exhausted_memory_are_explained(device, monkeypatch):
    one = engine.engine_module(device).engine(0)
    with pytest.raises(MemoryError, match="smaller batch"), one:
        one.allocate(2**50)
    monkeypatch.setattr(engine.engine_module(device), "source", lambda plan: "not a program")
    with pytest.raises(RuntimeError, match="could not build first:"):
        dnnlx.conv(np.ones((1, 1, 77), "i1"), ONE, device=device)


@pytest.mark.parametrize(("kind", "package"), [("cuda", "cuda"), ("opencl", "pyopencl")])
def test_a_missing_extra_is_named_and_cpu_calls_import_none(kind, package):
    printed = run_python(f"""
        import sys, numpy as np, dnnlx
        sys.modules["{package}"] = None
        x = np.ones((1, 1, 1), "i1")
        dnnlx.conv(x, x, device="cpu")
        assert "dnnlx._gpu" not in sys.modules
        try:
            dnnlx.conv(x, x, device="{kind}")
        except ImportError as error:
            print(error)
    """)
    assert f"pip install 'dnnlx[{kind}]'" in printed


def test_a_missing_device_is_explained(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    printed = run_python("from dnnlx import _gpu; print(_gpu.devices())", **hidden)
    assert re.search(f"'{device}': .no [^;]* device was found; install .* driver", printed), printed


def test_info_lists_the_device(device, capsys):
    assert main(["info"]) == 0
    assert re.search(rf"(?m)^{device}:0 +\w", capsys.readouterr().out)


def test_device_arrays_give_their_own_kind_in_their_memory_order(library):
    x, skip = (library.transposed(library.put(a), (0, 3, 1, 2)) for a in (X, X[::-1]))
    bias, slopes = library.put(np.arange(16, dtype="f2")), library.put(np.arange(16.0) / 9)
    ops = [post.add(skip, scale=0.1), post.prelu(slopes)]
    with dnnlx.verify():
        for w in (W, library.put(W), dnnlx.Weights(library.put(W))):
            y = dnnlx.conv(x, w, bias, padding=1, quant=Quant(1e-3, 128), post_ops=ops, dtype="i1")
            assert type(y) is type(x)
            assert np.argmin(y.stride() if hasattr(y, "stride") else y.strides) == 1


def test_device_views_are_read_and_written_in_place(library):
    wide, out = full_range(rng, (2, 6, 5, 21), "u1"), library.put(np.zeros((2, 6, 5, 19), "i4"))
    view = out[..., 1:17]
    assert dnnlx.conv(library.put(wide)[..., 3:19], library.put(W), **SAME, out=view) is view
    assert_same(to_host(out), np.pad(reference.conv(wide[..., 3:19], W, **SAME), [(0, 0)] * 3 + [(1, 2)]))


def test_out_may_overlap_what_is_read(library):
    data = full_range(rng, (5, 40, 40, 16), "u1")
    for x, skip, out in [(0, 0, 0), (1, 0, 0), (0, 0, 1)]:
        shared = library.put(data)
        x, skip, out = (shared[start : start + 4] for start in (x, skip, out))
        with dnnlx.verify():
            dnnlx.conv(x, W, **SAME, quant=Quant(1e-3), post_ops=post.add(skip, scale=0.5), out=out)


def test_work_goes_to_the_given_stream(library):
    x, stream = library.put(X), library.new_stream()
    y = dnnlx.conv(x, library.put(W), **SAME, stream=stream)
    library.wait(stream)
    assert_same(to_host(y), reference.conv(X, W, **SAME))


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_call_waits_for_the_events_of_its_arrays(overlaps):
    need("opencl")
    library = LIBRARIES["pyopencl"](cl := pytest.importorskip("pyopencl"))
    x, weights, other = library.put(np.zeros_like(X)), dnnlx.Weights(W), library.new_stream()
    conv = partial(dnnlx.conv, x, weights, **SAME, quant=Quant(1e-3), out=x if overlaps else library.put(X))
    conv().finish()
    gate = cl.UserEvent(library.context)
    x.add_event(cl.enqueue_copy(other, x.data, library.put(X).data, wait_for=[gate]))
    other.flush()
    y = conv()
    library.queue.flush()
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert_same(to_host(y), dnnlx.conv(X, W, **SAME, quant=Quant(1e-3), dtype="u1", device="opencl"))


def test_arrays_that_differ_only_in_type_or_alignment_get_their_own_kernels(library):
    flat, weights = full_range(rng, 2 * X.size, "u1"), dnnlx.Weights(W)
    for start, dtype in ((0, "u1"), (1, "u1"), (0, "i1")):
        x = library.put(flat.view(dtype))[start : start + X.size].reshape(X.shape)
        expected = reference.conv(flat.view(dtype)[start : start + X.size].reshape(X.shape), W, **SAME)
        assert_same(to_host(dnnlx.conv(x, weights, **SAME)), expected)


def test_gpu_arrays_are_refused_elsewhere(library):
    x, other = library.put(X), {"cuda": "opencl", "opencl": "cuda"}[library.device]
    with pytest.raises(ValueError, match=f"x is on {library.device}:0"):
        dnnlx.conv(x, W, **SAME, device=other)
    with pytest.raises(TypeError, match="x is on a GPU"):
        dnnlx.conv(x, W, **SAME, device="cpu")
    with pytest.raises(TypeError, match=r"post_ops\[0\] is on a GPU"):
        dnnlx.conv(X, W, **SAME, post_ops=post.add(x))


def test_a_graph_of_dependent_calls_outlives_the_caches(torch):
    options = {**SAME, "quant": Quant(1e-3, 128, np.linspace(0.5, 1, 16), dst_zero_point=100)}
    data = full_range(rng, (8, 40, 40, 16), "u1")
    a, b = torch.zeros((2, *data.shape), dtype=torch.uint8, device="cuda")
    weights, plain, graph = dnnlx.Weights(W), torch.from_numpy(W).cuda(), torch.cuda.CUDAGraph()

    def layers():
        for w in (weights, weights, weights, plain):
            dnnlx.conv(a, w, **options, out=b)
            dnnlx.conv(b, weights, **options, out=a)

    a.copy_(torch.from_numpy(data))
    with dnnlx.verify():  # which also waits for each call
        layers()
    expected = to_host(a)
    with torch.cuda.graph(graph):
        layers()
    dnnlx.cache_clear()
    a.copy_(torch.from_numpy(data))
    graph.replay()
    assert_same(to_host(a), expected)


@pytest.mark.parametrize(("channels", "groups"), [(32, 1), (32, 32), (4, 1)])
def test_offsets_pass_32_bits(torch, channels, groups):
    x = torch.zeros((1, 513, 512, 8192 // channels * 2, channels), dtype=torch.uint8, device="cuda")
    x[0, -1, -1, -1, -1] = 7
    y = dnnlx.conv(x, np.ones((channels, channels // groups, 1, 1, 1), "i1"), groups=groups, layout="ndhwc", dtype="u1")
    assert y[0, -1, -1, -1, -1] == 7
    assert not y.view(-1)[:-channels].any()
