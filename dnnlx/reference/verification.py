"""`verify`: each element of a result must lie between bounds that carry the permitted error through the epilogue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .._core import dnnlx_jit
from .._core.arrays import as_array
from .._core.dtypes import F32, F64, S32, DType
from .._core.primitive import Primitive, observers
from .._core.values import PostOp, Quant
from .epilogue import Step, first_value
from .frame import ORACLES, Array, Call, Pending, largest, pending


class Tolerance(NamedTuple):
    sums: float  # of the largest sum
    step: float  # of each value, after each step of the epilogue


# By the type of the sums, or by fpmath where that narrows float32 products.
TOLERANCES: dict[DType | str, Tolerance] = {
    S32: Tolerance(0, 1e-6),
    F32: Tolerance(2e-5, 1e-6),
    F64: Tolerance(1e-13, 1e-12),
    "bf16": Tolerance(2e-2, 1e-6),
}


class MismatchError(AssertionError):
    """A result differs from the reference's by more than dnnlx promises."""


DIPS = {
    "silu": -1.27846454276,
    "gelu": -0.75179152469,
    "gelu_tanh": -0.75246142207,
    "mish": -1.19243121452,
    "hardswish": -1.5,
}


class Bounds(NamedTuple):
    """Where `low` is NaN, only NaN is right."""

    low: Array
    high: Array
    may_be_nan: Array

    def widened(self, relative: float, real: DType) -> "Bounds":
        """Allows for arithmetic in `real`, its overflow and underflow included."""
        flushing = dnnlx_jit.set_flushing(False)
        dnnlx_jit.set_flushing(flushing)
        least = float(np.finfo(real).smallest_normal if flushing else 4 * np.finfo(real).smallest_subnormal)
        low = self.low * (1 - relative * np.sign(self.low)) - least
        high = self.high * (1 + relative * np.sign(self.high)) + least
        return Bounds(low.astype(real).astype(F64), high.astype(real).astype(F64), self.may_be_nan)

    def after(self, step: Step, relative: float) -> "Bounds":
        """A step's extremes lie at the ends, at zero, where x meets the operand, or where an activation dips."""
        turns = (0.0, -0.0, step.a, DIPS.get(step.name, 0.0))
        inside = (np.where((self.low <= x) & (x <= self.high), x, self.low) for x in turns)
        results = [step(x) for x in (self.low, self.high, *inside)]
        if step.name != "pow" and not step.wraps:  # the operand's own rounding
            nearby = (step._replace(a=step.a * factor) for factor in (1 - relative, 1 + relative))
            results += [other(x) for other in nearby for x in (self.low, self.high)]
        results.append(np.where(self.may_be_nan, step(np.full_like(self.low, np.nan)), results[0]))
        return Bounds(np.fmin.reduce(results), np.fmax.reduce(results), np.logical_or.reduce(np.isnan(results)))


def permitted(part: Pending, fpmath: str | None) -> Bounds:
    epilogue = part.epilogue
    tolerance = TOLERANCES["bf16" if fpmath == "bf16" and epilogue.sums == F32 else epilogue.sums]
    sums = first_value(part.values, epilogue)
    error = 0 if part.sums.exact else tolerance.sums * max(largest(sums), part.sums.magnitude) + part.sums.error
    bounds = Bounds(sums - error, sums + error, np.isnan(sums))
    for step in part.steps:
        if not step.wraps:
            bounds = bounds.widened(tolerance.step, epilogue.real)
        bounds = bounds.after(step, tolerance.step)
    if error or not all(step.wraps for step in part.steps) or (epilogue.sums == S32 and part.dst.dtype != S32):
        bounds = bounds.widened(tolerance.step, epilogue.real)
    return bounds


def check(primitive: Primitive, result: Any, part: Pending, expected: Array, bounds: Bounds) -> None:
    got = as_array(result, "the result")
    if got.shape != expected.shape or got.dtype.newbyteorder("=") != expected.dtype:
        raise MismatchError(f"{primitive!r} gave {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}")
    value, low, high, for_nan = (
        array.astype(F64) for array in (got, *map(part.stored, (bounds.low, bounds.high, np.full(got.shape, np.nan))))
    )
    right = (got == expected) if part.sums.exact and not part.steps else (low <= value) & (value <= high)
    right |= (got == expected) | (np.isnan(value) & np.isnan(expected.astype(F64)))
    right |= bounds.may_be_nan & ((value == for_nan) | (np.isnan(value) & np.isnan(for_nan)))
    if not right.all():
        first = tuple(map(int, np.argwhere(~right)[0]))
        raise MismatchError(
            f"{np.count_nonzero(~right)} of {right.size} elements differ from the reference; the first, at {first}, is "
            f"{got[first]} and should be {expected[first]} (from {low[first]} to {high[first]}), "
            f"in {primitive!r} run as {primitive.impl}"
        )


def observe(
    primitive: Primitive,
    inputs: tuple[Any, ...],
    bias: Any,
    post_ops: tuple[PostOp, ...],
    quant: Quant | None,
    out: Any,
    proceed: Callable[[], Any],
) -> Any:
    """The reference goes first, since `out` may overlap anything that it reads."""
    kind = getattr(primitive, "counterpart", type(primitive))
    function = next((ORACLES[cls] for cls in kind.__mro__ if cls in ORACLES), None)
    if function is None:
        raise NotImplementedError(f"{type(primitive).__name__} has no reference to be verified against")
    fpmath = primitive.desc.arguments.get("fpmath")
    try:
        with np.errstate(all="ignore"):
            parts = pending(function, Call(primitive.desc, inputs, bias, post_ops, quant or Quant(), out))
            wanted = [(part, part.result().copy(), permitted(part, fpmath)) for part in parts]
    except (IndexError, TypeError, ValueError):
        proceed()  # for bad arguments, the primitive has the clearer message
        raise
    result = proceed()
    with np.errstate(all="ignore"):
        for one, expectation in zip(result if len(parts) > 1 else [result], wanted, strict=True):
            check(primitive, one, *expectation)
    return result


@contextmanager
def verify() -> Iterator[None]:
    """Within the block, each call, on any thread, is checked against the reference and may raise `MismatchError`."""
    observers.append(observe)
    try:
        yield
    finally:
        observers.remove(observe)
