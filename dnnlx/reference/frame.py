"""What a family's reference is written against."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import as_array, writable
from .._core.epilogue import Epilogue
from .._core.layout import Layout, triple
from .._core.values import PostOp, Quant
from .epilogue import Step, rounded, run, steps_of

Array = NDArray[Any]


class Call(NamedTuple):
    """The arguments of one call, as `Primitive.run` takes them. An input may be any array-like, or `Weights`."""

    desc: Any
    inputs: tuple[Any, ...]
    bias: Any
    post_ops: tuple[PostOp, ...]
    quant: Quant
    out: Any


class Sums(NamedTuple):
    """What an oracle returns; it returns a list of them if the call has several results."""

    values: Array  # float64 or int64; with `exact`, any type. Where there are weights, less both zero points
    layout: Layout | None = None  # if given, `values` is (n, c, d, h, w); otherwise it has the result's shape
    epilogue: Epilogue | None = None  # if it is not the descriptor's
    written: Array | None = None  # broadcasts to the result; where it is False, `out` keeps its value
    exact: bool = False  # the values are copied, not computed, so the fast path may make no error in them
    magnitude: float = 0  # of the terms, where they can cancel: errors are judged against no less than this
    error: float = 0  # that the family allows itself beyond the usual


Oracle = Callable[[Call], Sums | list[Sums]]
AnyOracle = TypeVar("AnyOracle", bound=Oracle)
ORACLES: dict[type, Oracle] = {}


def oracle(primitive: type) -> Callable[[AnyOracle], AnyOracle]:
    """Marks the function by which `verify` judges a class of primitives."""

    def register(function: AnyOracle) -> AnyOracle:
        ORACLES[primitive] = function
        return function

    return register


def widened(value: Any, dtype: Any = np.float64) -> Array:
    """A C-ordered copy of any array-like or `Weights`."""
    return np.array(as_array(value, "an input"), dtype, order="C")


def planes(value: Any, layout: Layout, channels: int | None = None, dtype: Any = np.float64) -> Array:
    """A C-ordered (n, c, d, h, w) copy of an array in `layout`. `channels` is the true count in a blocked one."""
    array = as_array(value, "an input")
    n, stored, size = layout.split(array.shape)
    return widened(array.transpose(_plane_order(layout)).reshape(n, stored, *triple(size))[:, :channels], dtype)


def _plane_order(layout: Layout) -> list[int]:
    axes = (layout.batch_axis, layout.channel_axis, layout.ndim - 1 if layout.block else None, *layout.spatial_axes)
    return [axis for axis in axes if axis is not None]


def arranged(values: Array, layout: Layout, shape: tuple[int, ...]) -> Array:
    """The inverse of `planes`; lanes beyond the last channel hold zero."""
    order, spare = _plane_order(layout), layout.split(shape)[1] - values.shape[1]
    padded = np.concatenate([values, np.zeros((len(values), spare, *values.shape[2:]), values.dtype)], axis=1)
    return padded.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def largest(value: Array) -> float:
    """The largest finite magnitude."""
    return float(np.max(np.abs(value), where=np.isfinite(value), initial=0))


class Pending:
    """One result of a call, before its epilogue."""

    def __init__(self, call: Call, sums: Sums, out: Any) -> None:
        self.sums, self.epilogue = sums, sums.epilogue or call.desc.epilogue
        self.dst = self.epilogue.dst
        if out is None and (self.epilogue.needs_out or sums.written is not None):
            raise ValueError("out must be given: post.sum and row_mask keep what it holds")
        self.previous = None if out is None else widened(writable(out, "out"), self.dst.dtype)
        values = np.asarray(sums.values)
        self.values = arranged(values, sums.layout, self.dst.shape) if sums.layout else values.reshape(self.dst.shape)
        self.steps: list[Step] = steps_of(
            self.epilogue, call.bias, call.post_ops, call.quant, self.previous, self.per_channel
        )

    def per_channel(self, values: Array) -> Array:
        """One value for each channel, shaped to broadcast to the result."""
        layout, shape, axis = self.sums.layout, self.dst.shape, self.epilogue.result.channel_axis
        if layout and layout.block:
            ones = (1,) * len(layout.spatial_axes)
            return arranged(values.reshape(1, -1, 1, 1, 1), layout, (1, shape[1], *ones, layout.block))
        return values.reshape([-1 if other == axis else 1 for other in range(len(shape))])

    def stored(self, values: Array) -> Array:
        """What the result holds if the epilogue ends with `values`."""
        result = values if values.dtype == self.dst.dtype else rounded(values, self.dst.dtype)
        if self.sums.layout and self.sums.layout.block:
            used = self.per_channel(np.ones(self.epilogue.result.channels, bool))
            result = np.where(used, result, np.zeros((), result.dtype))
        if self.sums.written is not None and self.previous is not None:
            result = np.where(self.sums.written, result, self.previous)
        return result

    def result(self) -> Array:
        return self.stored(run(self.steps, self.values, self.epilogue))


def pending(function: Oracle, call: Call) -> list[Pending]:
    sums = function(call)
    if not isinstance(sums, list):
        return [Pending(call, sums, call.out)]
    return [Pending(call, one, out) for one, out in zip(sums, call.out or [None] * len(sums), strict=True)]


def answer(function: Oracle, desc: Any, *inputs: Any, bias: Any = None, out: Any = None) -> Any:
    """The result of a reference function, given its oracle and the descriptor that has checked its arguments."""
    with np.errstate(all="ignore"):
        parts = pending(function, Call(desc, inputs, bias, desc.post_ops, desc.quant or Quant(), out))
        values = [part.result() for part in parts]
    outs = [out] if len(parts) == 1 else out or [None] * len(parts)
    results = [part.dst.empty() if given is None else given for part, given in zip(parts, outs, strict=True)]
    for result, value in zip(results, values, strict=True):
        np.copyto(as_array(result, "out"), value)
    return results[0] if len(parts) == 1 else tuple(results)
