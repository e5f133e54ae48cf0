"""Each problem in PyTorch, which is both a peer and the judge of dnnlx's results."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from benchmarks.problems import Call, Conv, Gemm, Lrn, Pool, Problem, Reorder, Resample, relative_error
from torch.nn import functional

import dnnlx.reference

TYPES = {"f64": torch.float64, "f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "u8": torch.uint8}
TOLERANCES = {"f64": 1e-12, "f32": 2e-5, "f16": 1e-3, "bf16": 8e-3}  # of the largest exact value


def convolution(p: Conv, x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, bias: torch.Tensor) -> Call:
    axes = len(p.size)
    if p.last and axes > 1:
        w = w.contiguous(memory_format=torch.channels_last if axes == 2 else torch.channels_last_3d)
    geometry = ([p.stride] * axes, p.pad, [p.dilation] * axes, False, [0] * axes, p.groups)
    if p.step == "fwd":
        return partial(torch.convolution, x, w, bias, *geometry)
    weights = p.step == "bwd_w"
    wanted = [not weights, weights, weights]
    return lambda: torch.ops.aten.convolution_backward(y, x, w, [p.oc], *geometry, wanted)[weights]


def call(p: Problem, dtype: str) -> Call:
    """The inputs are converted to `dtype` beforehand."""
    carrier = {"f64": np.float64, "u8": np.uint8}.get(dtype, np.float32)
    tensors = [torch.from_numpy(array.astype(carrier, copy=False)).to(TYPES[dtype]) for array in p.arrays()]
    x, y = tensors[:2]
    match p:
        case Conv():
            return convolution(p, *tensors)
        case Gemm(step="matmul"):
            return partial(torch.matmul, x, y)
        case Gemm(step="brgemm"):
            return partial(torch.addbmm, torch.zeros(()).to(x), x, y)
        case Gemm():
            return lambda: (x * y[:, None]).sum(0)
        case Reorder():
            return partial(y.copy_, x)
        case Lrn():
            forward = partial(functional.local_response_norm, x, p.window, 1.0, p.beta, 1.0)
        case Resample():
            linear = ("linear", "bilinear", "trilinear")[len(p.size) - 1]
            mode = {"nearest": "nearest-exact", "linear": linear, "cubic": "bicubic"}[p.mode]
            forward = partial(functional.interpolate, x, p.out, mode=mode, antialias=p.antialias)
        case Pool():
            options = {"count_include_pad": False} if p.mode == "avg" else {}
            function = getattr(functional, f"{p.mode}_pool{len(p.size)}d")
            forward = partial(function, x, p.window, p.stride, p.pad, **options)
    if p.step == "fwd":
        return forward
    x.requires_grad_()
    result = forward()
    return lambda: torch.autograd.grad(result, x, y, retain_graph=True)[0]


def pytorch(p: Problem) -> Iterator[Call]:
    """Narrow types also run in float32, the conversion not counted: on many CPUs that is a user's best choice."""
    if p.dtype == "u8" and isinstance(p, Conv | Gemm):
        return
    if isinstance(p, Reorder):
        yield call(p, p.dtype)
        return
    yield call(p, "f64" if p.dtype == "f64" else "f32")
    match p:
        case Conv(dtype="bf16") | Gemm(dtype="bf16") if torch.cpu._is_avx512_bf16_supported():
            yield call(p, "bf16")
        case (
            Resample(dtype="u8", size=(_, _))
            | Resample(dtype="bf16", antialias=False)
            | Pool(dtype="bf16", size=(_, _))
        ):
            yield call(p, p.dtype)


def exact_resampling(p: Resample) -> np.ndarray:
    timed = p.call(dnnlx.reference)
    src, size = timed.args
    return timed.func(src.astype(np.float64), size, mode=p.mode, antialias=p.antialias)


def is_right(p: Problem) -> bool:
    """Judges a warm call, which must overwrite all that the one before it left."""
    ours = p.call()
    first = ours()
    (first[0] if p.step == "bwd_w" else first)[...] = 77
    result = ours()[0] if p.step == "bwd_w" else ours()
    if isinstance(p, Conv) and p.blocked:
        result = dnnlx.reorder(result, "nChw16c", "nchw", channels=p.oc)
    if isinstance(p, Reorder) and not p.last:
        result = np.moveaxis(result, -1, 1)
    short_sums = isinstance(p, Conv) and p.step != "bwd_w" and p.dtype != "f64"  # float64 would take minutes
    if isinstance(p, Resample) and (p.mode == "nearest" or max(p.size) * max(p.out) > 2**22):
        exact = exact_resampling(p)  # PyTorch floors each position in float32
    else:
        exact = call(p, "f32" if short_sums else "f64")().numpy().reshape(result.shape)
    if result.dtype.kind not in "iu":
        return relative_error(result, exact) <= TOLERANCES["f32" if p.step == "bwd_w" else p.dtype]
    limits = np.iinfo(result.dtype)
    exact = np.clip(exact / p.scale if isinstance(p, Conv) else exact, limits.min, limits.max)
    fixed_point = isinstance(p, Resample) and p.step == "fwd" and result.itemsize == 1
    return bool(np.abs(result - exact).max() <= (0.6 if fixed_point else 0.51))
