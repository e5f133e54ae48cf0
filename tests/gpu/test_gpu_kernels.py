"""The kernels against the reference, under any plan. DNNLX_GPU_CASES sets the number of cases for each kernel."""

import os
from functools import partial
from itertools import product

import numpy as np
import pytest
from helpers import assert_same, full_range

import dnnlx
from dnnlx import post
from dnnlx._gpu import primitive
from dnnlx._gpu.arrays import HOST, Form
from dnnlx._gpu.choose import candidates
from dnnlx._gpu.describe import describe
from dnnlx._gpu.plan import Target
from dnnlx._gpu.problem import Axis

from .cases import KERNELS, any_plan, random_call


@pytest.mark.parametrize("seed", range(int(os.environ.get("DNNLX_GPU_CASES", 8))))
@pytest.mark.parametrize("kernel", KERNELS)
def test_random_calls_match_the_reference(device, kernel, seed, monkeypatch):
    rng = np.random.default_rng([KERNELS.index(kernel), seed])
    call = random_call(rng, kernel)
    monkeypatch.setattr(primitive, "choose", partial(any_plan, rng))
    with dnnlx.verify():
        call(device=device)


@pytest.mark.parametrize("zero_point", [None, 131])
def test_a_strided_gradient_leaves_out_absent_taps(device, zero_point, monkeypatch):
    def skipping(problem, target):
        return next(plan for plan in candidates(problem, target) if plan.skips_steps)

    rng = np.random.default_rng(0)
    dy, w = full_range(rng, (3, 5, 4, 128), "u1"), full_range(rng, (128, 64, 3, 1), "i1")
    options = {"stride": 2, "padding": (1, 0), "layout": "nhwc", "quant": dnnlx.Quant(src_zero_point=zero_point)}
    monkeypatch.setattr(primitive, "choose", skipping)
    got = dnnlx.conv_backward_data(dy, w, (3, 10, 8, 64), **options, device=device)
    assert_same(got, dnnlx.reference.conv_backward_data(dy, w, (3, 10, 8, 64), **options))


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(1, 1, 2), (2, 2, 3), (3, 3, 2)])
def test_a_dilated_depthwise_gradient_on_the_largest_tile(device, taps, stride, dilation, monkeypatch):
    rng = np.random.default_rng(0)
    x, w = full_range(rng, (1, 6, 4), "u1"), full_range(rng, (4, 1, taps), "i1")
    monkeypatch.setattr(primitive, "choose", lambda *problem: candidates(*problem)[-1])
    with dnnlx.verify():
        dnnlx.conv_transpose(x, w, stride=stride, dilation=dilation, groups=4, layout="nwc", device=device)


UNARY = ("abs", "square", "sqrt", "exp", "log", "tanh", "sigmoid", "softplus", "elu", "gelu", "silu", "mish")
UNARY += ("hardsigmoid", "hardswish", "round")
BINARY = ("add", "sub", "mul", "div", "minimum", "maximum", "prelu", "relu_backward")
BINARY += ("gt", "ge", "lt", "le", "eq", "ne")


# Between them, the short list's post-ops use every primitive.
POST_OPS = (*UNARY, *BINARY, "pow", "relu") if "DNNLX_GPU_CASES" in os.environ else ("sqrt", "mish", "pow", "minimum")


@pytest.mark.parametrize("name", POST_OPS)
def test_each_post_op(device, name):
    x = np.arange(-128, 128, dtype="i1").reshape(1, 1, -1)
    bias = np.array([0, 0.01, np.nan, np.inf, -np.inf, 70, -70, 1e-3], "f4")
    operand = np.linspace(-2, 2, 256, dtype="f4").round(1).reshape(x.shape)
    op = getattr(post, name)(*([operand] if name in BINARY else [1.7] if name == "pow" else []))
    conv = partial(dnnlx.conv, x, np.ones((8, 1, 1), "i1"), bias, quant=dnnlx.Quant(1 / 16), device=device)
    with dnnlx.verify():
        conv(post_ops=op)
        if device == "cuda":  # the assembler can fold a ReLU into what follows
            conv(post_ops=[post.relu(), op], dtype="u1")


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_relu_into_bytes(device, dtype):
    x = np.array([[[-9, 0, 3, 127]]], "i1")
    y = dnnlx.conv(
        x, np.ones((4, 1, 1), "i1"), quant=dnnlx.Quant(2.5), post_ops=post.relu(), dtype=dtype, device=device
    )
    assert y[0].tolist() == [[0, 0, 8, np.iinfo(dtype).max]] * 4


def test_a_transposed_axis_pairs_each_output_with_its_inputs_and_weights():
    for kernel, stride, dilation, before, out in product(range(1, 6), range(1, 6), (1, 2, 3, 7), range(5), (1, 3, 11)):
        axis = Axis.transposed(12, out, kernel, stride, dilation, before)
        wanted = {(o * stride + k * dilation - before, o, k) for o in range(12) for k in range(kernel)}
        got = []
        for point, phase, tap in product(range(axis.grid), range(axis.phases), range(axis.taps)):
            offset = axis.origin + (axis.lead + tap * max(dilation, stride)) // stride
            cell, rest = divmod(offset * stride - axis.start - phase, dilation)
            if not rest and 0 <= cell < kernel and 0 <= point + offset < 12:
                got.append((point * stride + phase - axis.shift, point + offset, kernel - 1 - cell))
        assert sorted(t for t in got if 0 <= t[0] < out) == sorted(t for t in wanted if 0 <= t[0] < out)


@pytest.mark.parametrize("capability", [75, 80, 90, 120])
@pytest.mark.parametrize(("ic", "groups"), [(64, 1), (3, 1), (64, 64)])
def test_nvrtc_compiles_every_kernel(capability, ic, groups):
    if "nvrtc" not in os.environ.get("DNNLX_TEST_DEVICES", ""):
        pytest.importorskip("cuda.core")
    from dnnlx._gpu.cuda import compile_plan

    x, w = dnnlx.TensorDesc((8, 20, 20, ic), "u1"), dnnlx.TensorDesc((64, ic // groups, 3, 3), "i1")
    quant, ops = dnnlx.Quant(0.5, 3, dst_scale=2), [post.gelu(), post.clip(0, 6)]
    desc = dnnlx.ConvDesc(x, w, padding=1, groups=groups, layout="nhwc", quant=quant, post_ops=ops, dtype="i1")
    forms = (Form(HOST, None, tensor) for tensor in (x, w, desc.epilogue.dst))
    target = Target(100, 64 << 10, 1024, capability, cuda=True)
    plans = {plan.unit: plan for plan in candidates(describe(desc, *forms, [None] * len(desc.epilogue.slots)), target)}
    assert set(plans) == ({"dot"} if groups > 1 else set(target.multipliers))
    for plan in plans.values():
        assert compile_plan(plan).code.startswith(b"\x7fELF")
