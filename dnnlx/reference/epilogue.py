"""The epilogue in float64, as a list of steps. Float operands are first rounded to the call's float type."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._core.arrays import as_array
from .._core.dtypes import F64, S32, DType, is_integer
from .._core.epilogue import Epilogue
from .._core.values import PostOp, Quant
from .post_ops import apply

Array = NDArray[Any]


class Step(NamedTuple):
    name: str
    a: Any = 0.0  # an operand that broadcasts to the result, or the first parameter
    b: float = 0.0
    wraps: bool = False  # it belongs to the int32 sum, which is exact modulo 2**32

    def __call__(self, x: Array) -> Array:
        result = apply(self.name, x, self.a, self.b)
        return wrapped(result) if self.wraps else result


def wrapped(sums: Array) -> Array:
    return sums.astype(np.int64).astype(S32).astype(F64)


def steps_of(
    epilogue: Epilogue,
    bias: Any,
    post_ops: tuple[PostOp, ...],
    quant: Quant,
    previous: Array | None,
    per_channel: Callable[[Array], Array],
) -> list[Step]:
    def operand(value: Any) -> Any:
        array = as_array(value, "an operand")
        array = (array if is_integer(array.dtype) else array.astype(epilogue.real)).astype(F64)
        if array.size == 1:
            return array.item()
        return per_channel(array) if array.shape == (epilogue.result.channels,) else array

    steps, given, exact = [], epilogue.given, epilogue.sums == S32
    if "src_zero_point" in given and not epilogue.products:
        steps.append(Step("sub", operand(quant.src_zero_point)))
    if given & {"src_scale", "weight_scale"}:
        steps.append(Step("mul", operand(quant.src_scale) * operand(quant.weight_scale)))
    if epilogue.bias is not None:
        steps.append(Step("add", operand(bias), wraps=exact and is_integer(epilogue.bias.dtype)))
    for op in post_ops[: len(epilogue.steps)]:
        if not op.has_operand:
            steps.append(Step(op.name, *map(operand, op.values)))
            continue
        y, scale, zero_point = op.values
        if op.name == "sum" and previous is not None:
            y = previous.view(op.read_as or previous.dtype)
        y = operand(y) - (0 if zero_point is None else operand(zero_point))
        steps.append(Step(op.name, y * (1 if scale is None else operand(scale))))
    if "dst_scale" in given:
        steps.append(Step("div", operand(quant.dst_scale)))
    if "dst_zero_point" in given:
        steps.append(Step("add", operand(quant.dst_zero_point)))
    return steps


def first_value(sums: Array, epilogue: Epilogue) -> Array:
    return wrapped(sums) if epilogue.sums == S32 else sums.astype(F64)


def run(steps: list[Step], sums: Array, epilogue: Epilogue) -> Array:
    """The result before rounding."""
    if not steps and sums.dtype == epilogue.dst.dtype:
        return sums
    x = first_value(sums, epilogue)
    for step in steps:
        x = step(x)
    return x


def rounded(x: Array, dtype: DType) -> Array:
    """Rounds float64 once, half to even. Integers saturate, and NaN becomes their zero."""
    if is_integer(dtype):
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(np.rint(np.where(np.isnan(x), 0, x)), limits.min, limits.max)).astype(dtype)
    if dtype.itemsize < 4 and dtype.kind != "b":  # a cast may round twice, through float32
        info = ml_dtypes.finfo(dtype)
        last_place = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
        x = np.ldexp(np.rint(np.ldexp(x, -last_place)), last_place)
    return np.asarray(x).astype(dtype)
