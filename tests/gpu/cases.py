"""Seeded random calls for each kernel, and plans drawn from all that could be chosen."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
from helpers import full_range

import dnnlx
from dnnlx import post
from dnnlx._gpu.choose import candidates

KERNELS = ("gemm", "first", "depthwise")
RESULT_TYPES = ("u1", "i1", "u1", "i1", "i4", "f4", "f2", ml_dtypes.bfloat16, "i2", "f8")


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def any_plan(rng, problem, target):
    """Pretending to have few multiprocessors makes the blocks of small problems walk through several tiles."""
    plans = candidates(problem, replace(target, units=pick(rng, 1, 2, target.units)))
    if not target.capability:  # a CPU's driver takes long to compile large tiles
        plans = [p for p in plans if p.pieces * p.bn <= 32 and (p.kernel != "depthwise" or p.registers < 80)]
    for trait in (lambda p: p.unit, lambda p: p.in_strips, lambda p: p.images > 1, lambda p: p.x_points * p.y_points):
        chosen = pick(rng, *sorted(set(map(trait, plans))))
        plans = [plan for plan in plans if trait(plan) == chosen]
    return pick(rng, *plans)


def channels(rng, kernel):
    """Groups, and the channels that each reads and writes."""
    if kernel == "depthwise":
        return pick(rng, 2, 7, 12, 32, 50), 1, pick(rng, 1, 1, 1, 2, 3)
    if kernel == "first":
        return 1, pick(rng, 1, 2, 3, 4), pick(rng, 1, 6, 16, 40, 64, 72)
    groups = pick(rng, 1, 1, 1, 1, 2, 6)
    wide = (128, 160, 256) if groups == 1 else ()
    return groups, pick(rng, 5, 8, 12, 16, 17, 48, 64, *wide), pick(rng, 3, 8, 9, 16, 32, 64, *wide)


def geometry(rng):
    rank = pick(rng, 1, 2, 2, 2, 3)
    taps = [pick(rng, *(1, 2, 3, 3, 4, 5, 7)[: 4 if rank == 3 else 7]) for _ in range(rank)]
    stride, dilation = ([pick(rng, 1, 1, 1, 2, 2, 3) for _ in range(rank)] for _ in range(2))
    dilation = dilation if rng.random() < 0.4 else [1] * rank
    padding = [tuple(rng.integers(0, k + 1, 2).tolist()) for k in taps]
    extra = rng.integers(1, (200, 18, 6)[rank - 1], rank)
    size = [int(max((k - 1) * d - sum(p), 0) + e) for k, d, p, e in zip(taps, dilation, padding, extra, strict=True)]
    if rng.random() < 0.4:  # rows that loads and stores can take several points of
        size[-1] += -size[-1] % (4 * stride[-1])
        reach = (taps[-1] - 1) * dilation[-1]
        padding[-1] = reach // 2, reach - reach // 2
    return size, taps, {"stride": stride, "dilation": dilation, "padding": padding}


def epilogue(rng, shape, src_channels, dst_channels, x, w, terms):
    """Keyword arguments: half of the time only zero points, which leave the sums in int32."""

    def zero_point(count, dtype):
        values = full_range(rng, count, dtype).astype(int) + pick(rng, 0, 0, 0, 0, 0, -300, 300)
        return pick(rng, None, values[0], values)

    zeros = {"src_zero_point": zero_point(src_channels, x.dtype)}
    zeros["weight_zero_point"] = pick(rng, None, None, zero_point(dst_channels, w.dtype))
    if rng.random() < 0.5:
        return {"quant": dnnlx.Quant(**zeros)}
    scale = pick(rng, 1, rng.uniform(0.5, 2, dst_channels)) / (200 * terms**0.5)
    dst_scale, dst_zero = pick(rng, None, 0.7, rng.uniform(0.5, 2, dst_channels)), pick(rng, None, 3)
    out = np.asarray(rng.integers(0, 50, shape).astype(pick(rng, *RESULT_TYPES)), order=pick(rng, "C", "C", "F"))
    partial_shape = [pick(rng, 1, extent) for extent in shape]
    choices = (
        post.relu(),
        post.clip(-20, 60),
        post.hardswish(),
        post.gelu(),
        post.sum(0.5),
        post.add(full_range(rng, shape, "i1"), scale=0.25, zero_point=2),
        post.mul(rng.uniform(-2, 2, partial_shape).astype(pick(rng, "f4", "f2", "f8"))),
        post.prelu(rng.random(dst_channels)),
    )
    return {
        "bias": pick(rng, None, rng.normal(0, 9, dst_channels).astype("f4")),
        "quant": dnnlx.Quant(0.5, weight_scale=scale, dst_scale=dst_scale, dst_zero_point=dst_zero, **zeros),
        "post_ops": [pick(rng, *choices) for _ in range(rng.integers(3))],
        "out": out,
    }


def random_call(rng, kernel):
    """A function that makes one call, given `device`."""
    (groups, ic, oc), (size, taps, options) = channels(rng, kernel), geometry(rng)
    axes, n, backward = "dhw"[-len(size) :], pick(rng, 1, 2, 5), rng.random() < 0.4
    layout = pick(rng, *[f"n{axes}c", f"nc{axes}"] * 4, f"nc{axes}8c", f"nc{axes}16c")
    options |= {"groups": groups, "layout": layout}
    w_shape = (groups * ic, oc, *taps) if backward else (groups * oc, ic, *taps)
    x_shape = dnnlx._core.layout.named_layout(layout).shape(n, groups * w_shape[1], tuple(size))
    w = full_range(rng, w_shape, pick(rng, "i1", "i1", "i1", "u1"))
    y_shape = dnnlx.ConvDesc(dnnlx.TensorDesc(x_shape, "u1"), w, **options).dst_shape
    x = full_range(rng, y_shape if backward else x_shape, pick(rng, "u1", "i1"))
    options |= epilogue(rng, x_shape if backward else y_shape, groups * ic, groups * oc, x, w, ic * np.prod(taps))
    w = pick(rng, w, np.asfortranarray(w), dnnlx.Weights(w))
    if backward:
        return partial(dnnlx.conv_backward_data, x, w, x_shape, **options)
    mode = pick(rng, *["zeros"] * 8, "reflect", "symmetric", "edge", "wrap")
    return partial(dnnlx.conv, x, w, padding_mode=mode, **options)
