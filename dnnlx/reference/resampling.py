"""The reference for resampling and its gradient."""

import math
from typing import Any

import numpy as np

from .._core.dtypes import BYTES
from .._core.layout import triple
from .._resample.desc import GradientDesc, ResampleDesc
from .._resample.primitives import Resample, ResampleBackward
from .frame import Call, Sums, answer, largest, oracle, planes
from .resample_loops import along


@oracle(Resample)
@oracle(ResampleBackward)
def resample_sums(call: Call) -> Sums:
    desc = call.desc
    size, mode, align_corners, antialias = map(desc.arguments.get, ("size", "mode", "align_corners", "antialias"))
    if mode == "nearest" and not desc.adjoint:
        x = planes(call.inputs[0], desc.axes, dtype=desc.src.dtype)
        for axis, outputs in enumerate(triple(size), 2):
            x = x.take((2 * np.arange(outputs) + 1) * x.shape[axis] // (2 * outputs), axis)
        return Sums(x, desc.axes, exact=True)
    x = planes(call.inputs[0], desc.axes)
    magnitude = largest(x)
    for axis, extent in sorted(enumerate(triple(size), 2), key=lambda pair: pair[1] / x.shape[pair[0]]):
        if extent != x.shape[axis]:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            lines = x.reshape(math.prod(before), x.shape[axis], math.prod(after))
            x = along(lines, extent, mode, align_corners, antialias, desc.adjoint).reshape(*before, extent, *after)
    image = desc.src.dtype == desc.dst_dtype and desc.dst_dtype in BYTES and not (desc.adjoint or desc.epilogue.slots)
    return Sums(x, desc.axes, magnitude=magnitude, error=0.1 if image else 0)  # fixed point


def resample(x: Any, size: Any = None, *, out: Any = None, **options: Any) -> Any:
    """As `dnnlx.resample`."""
    return answer(resample_sums, ResampleDesc(x, size, out=out, **options), x, out=out)


def resample_backward(dy: Any, size: Any, *, out: Any = None, **options: Any) -> Any:
    """As `dnnlx.resample_backward`."""
    return answer(resample_sums, GradientDesc(dy, size, out=out, **options), dy, out=out)
