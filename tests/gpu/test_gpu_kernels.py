"""The kernels against the reference, under any plan. DNNLX_GPU_CASES sets the number of cases for each kernel."""

import os
from dataclasses import replace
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
from dnnlx._gpu.strip import Strip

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


@pytest.mark.parametrize(
    ("size", "taps", "stride", "padding", "skips"),
    [
        ((2, 3, 40), 3, 1, 1, True),  # long rows
        ((3, 8, 6), 3, 1, 1, True),  # large planes
        ((2, 2, 2), 3, 1, 2, False),  # more outputs than inputs, so that the first tap moves back
        ((5, 5, 6), 1, 3, 0, False),
    ],
)
def test_strips_of_channels_first_input(device, size, taps, stride, padding, skips, monkeypatch):
    def in_strips(problem, target):
        plans = candidates(problem, replace(target, units=1))
        plan = min((p for p in plans if p.in_strips), key=lambda p: (p.bm, p.bn, p.threads))
        assert plan.x_points > 1
        assert not skips or plan.strip.slab < size[1] * size[2] or plan.strip.line < size[2]
        return plan

    rng = np.random.default_rng(0)
    x, w = full_range(rng, (3, 32, *size), "u1"), full_range(rng, (8, 32, *[taps] * 3), "i1")
    monkeypatch.setattr(primitive, "choose", in_strips)
    with dnnlx.verify():
        dnnlx.conv(x, w, stride=stride, padding=padding, quant=dnnlx.Quant(src_zero_point=9), device=device)


def test_strips_of_channels_last_input(device, monkeypatch):
    rng = np.random.default_rng(0)
    x, w = full_range(rng, (3, 9, 7, 48), "u1"), full_range(rng, (8, 24, 3, 3), "i1")
    quant = dnnlx.Quant(src_zero_point=np.arange(48))
    monkeypatch.setattr(primitive, "choose", lambda *problem: next(p for p in candidates(*problem) if p.in_strips))
    with dnnlx.verify():
        dnnlx.conv(x, w, padding=1, groups=2, layout="nhwc", quant=quant, device=device)


def test_a_strip_holds_every_point_that_its_tile_reads():
    rng = np.random.default_rng(0)
    for _ in range(300):
        makers = rng.choice([Axis.forward, Axis.transposed], 3)
        axes = [
            make(*rng.integers(1, (most, most, 4, 3, 3, 3)).tolist())
            for make, most in zip(makers, (4, 9, 60), strict=True)
        ]
        sizes, together = [axis.size for axis in axes], np.gcd(4, axes[2].size)
        strip, grid = Strip.under(16, axes, together), np.indices((3, *(axis.grid for axis in axes))).reshape(4, -1)
        first = grid[0]
        for axis, index in zip(axes, grid[1:], strict=True):
            first = first * axis.size + index * axis.stride + axis.origin
        start = (first[np.arange(first.size) // 16 * 16] - strip.lead) // together * together
        for d, h, w in product(*((0, axis.span - 1) for axis in axes)):
            i = first - start + d * strip.slab + h * strip.line + w
            assert 0 <= i.min() <= i.max() < strip.length
            skipped = i // strip.slab * (sizes[1] * sizes[2] - strip.slab)
            skipped += i % strip.slab // strip.line * (sizes[2] - strip.line)
            assert np.array_equal(start + i + skipped, first + (d * sizes[1] + h) * sizes[2] + w)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (6, 6)])
def test_small_images_are_blocked_along_the_batch(device, channels, groups, monkeypatch):
    rng = np.random.default_rng(0)
    x, w = full_range(rng, (7, channels, 2, 2), "u1"), full_range(rng, (6, channels // groups, 3, 3), "i1")
    monkeypatch.setattr(primitive, "choose", lambda *problem: next(p for p in candidates(*problem) if p.images > 1))
    assert_same(dnnlx.conv(x, w, padding=1, groups=groups, device=device), dnnlx.conv(x, w, padding=1, groups=groups))


@pytest.mark.parametrize(("channels", "groups", "weight_zero"), [(3, 1, 700), (6, 6, -32512), (10, 2, -300)])
def test_zero_points_reach_as_far_as_on_the_cpu(device, channels, groups, weight_zero):
    rng = np.random.default_rng(0)
    x, w = full_range(rng, (2, channels, 7), "u1"), full_range(rng, (6, channels // groups, 3), "i1")
    quant = dnnlx.Quant(src_zero_point=np.linspace(-32512, 32512, channels).round(), weight_zero_point=weight_zero)
    conv = partial(dnnlx.conv, x, w, padding=2, groups=groups, quant=quant)
    assert_same(conv(device=device), conv())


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

    layout, shape = ("nchw", (8, ic, 20, 20)) if capability in (80, 120) else ("nhwc", (8, 20, 20, ic))
    x, w = dnnlx.TensorDesc(shape, "u1"), dnnlx.TensorDesc((64, ic // groups, 3, 3), "i1")
    quant, ops = dnnlx.Quant(0.5, 3, dst_scale=2), [post.gelu(), post.clip(0, 6)]
    desc = dnnlx.ConvDesc(x, w, padding=1, groups=groups, layout=layout, quant=quant, post_ops=ops, dtype="i1")
    forms = (Form(HOST, None, tensor) for tensor in (x, w, desc.epilogue.dst))
    target = Target(100, 64 << 10, 1024, capability, cuda=True)
    problem = describe(desc, *forms, [None] * len(desc.epilogue.slots))
    plans = {(plan.unit, plan.in_strips): plan for plan in candidates(problem, target)}
    assert {unit for unit, _ in plans} == ({"dot"} if groups > 1 else set(target.multipliers))
    for plan in plans.values():
        assert compile_plan(plan).code.startswith(b"\x7fELF")
