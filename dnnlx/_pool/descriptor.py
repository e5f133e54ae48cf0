"""The checks of a pooling problem."""

import math
from typing import Any, NamedTuple

from .._core.arrays import TensorDesc
from .._core.checks import choice, flag, padding_pairs, per_axis
from .._core.dtypes import F32, F64, NATIVE, S32, DType, gradient_types, is_integer, promoted
from .._core.epilogue import Epilogue, Result
from .._core.layout import Layout, parse_layout
from .._core.primitive import Descriptor
from .._core.values import Quant

EXACT_IN_FLOAT32 = 2**24


class Axis(NamedTuple):
    """The windows along one spatial axis."""

    cells: int = 1
    outputs: int = 1
    window: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0

    @property
    def halo(self) -> int:
        """How many earlier windows reach into a window's own cells."""
        return min((self.window - 1) // self.stride, self.outputs - 1)

    def taps(self, backward: bool = False) -> int:
        """The most cells in a window, or windows over a cell."""
        return self.halo + 1 if backward else min(self.window, self.cells)


def _axis(cells: int, window: int, stride: int, padding: tuple[int, int], ceil_mode: bool) -> Axis:
    before, after = padding
    if max(padding) >= window:
        raise ValueError(f"padding must be less than the size, {window}, or a window holds nothing; got {padding}")
    outputs = (cells + before + after - window + (stride - 1) * ceil_mode) // stride + 1
    if (outputs - 1) * stride >= cells + before:
        outputs -= 1
    if outputs < 1 or not cells:
        raise ValueError(
            f"size {window} does not fit an axis of x with {cells} cells and padding {padding}; "
            "use a smaller size or more padding"
        )
    return Axis(cells, outputs, window, stride, before, after)


def _lanes(dtype: DType, average: bool, cells: int) -> DType:
    """The type in which a window is reduced: one that decides every tie of an integer average rightly."""
    if not average:
        return S32 if is_integer(dtype) else promoted(dtype)
    largest = 2 ** (8 * dtype.itemsize + 1) if is_integer(dtype) else 1
    return F64 if dtype == F64 or largest * cells > EXACT_IN_FLOAT32 else F32


class PoolDesc(Descriptor):
    """A checked pooling problem, with the arguments of `pool`.

    With `dy`, it is the problem of `pool_backward`: `post_ops`, `quant`, `dtype` and `out` then concern `dx`.
    """

    x: TensorDesc
    dy: TensorDesc | None
    layout: Layout
    axes: tuple[Axis, ...]
    average: bool
    count_include_pad: bool
    src_dtype: DType  # in which kernels read x

    def __init__(
        self,
        x: Any,
        size: Any,
        *,
        mode: str = "max",
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        layout: str | None = None,
        post_ops: Any = (),
        quant: Quant | None = None,
        dtype: Any = None,
        out: Any = None,
        dy: Any = None,
    ) -> None:
        self._begin(post_ops, quant)
        x, dy = TensorDesc.of(x, "x"), None if dy is None else TensorDesc.of(dy, "dy")
        parsed = parse_layout(layout, x.shape)
        n, channels, extents = parsed.split(x.shape)
        average = choice(mode, "mode", ("max", "avg")) == "avg"
        ceil_mode, count_include_pad = flag(ceil_mode, "ceil_mode"), flag(count_include_pad, "count_include_pad")
        size = per_axis(size, len(extents), "size")
        stride = size if stride is None else per_axis(stride, len(extents), "stride")
        padding = padding_pairs(padding, extents, size, stride)
        axes = tuple(_axis(*geometry, ceil_mode) for geometry in zip(extents, size, stride, padding, strict=True))
        pooled_shape = parsed.shape(n, channels, tuple(axis.outputs for axis in axes))
        src_dtype = x.dtype if x.dtype in NATIVE else promoted(x.dtype)
        if dy is None:
            cells = math.prod(min(axis.window, axis.cells + axis.before + axis.after) for axis in axes)
            shape, sums, default = pooled_shape, _lanes(src_dtype, average, cells), src_dtype
        elif dy.shape != pooled_shape:
            raise ValueError(f"dy must have the shape of pool's result, {pooled_shape}; got {dy.shape}")
        else:
            shape, (sums, default) = x.shape, gradient_types(x.dtype, dy.dtype)
        result = Result(shape, x.order, channels, parsed.whole_channel_axis)
        epilogue = Epilogue(result, sums, default, post_ops=self.post_ops, quant=quant, dtype=dtype, out=out)
        vars(self).update(
            x=x,
            dy=dy,
            layout=parsed,
            axes=axes,
            average=average,
            count_include_pad=count_include_pad,
            src_dtype=src_dtype,
        )
        self._end(
            epilogue,
            x=x,
            size=size,
            mode=mode,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            layout=parsed.name,
            dtype=epilogue.dst.dtype,
            out=epilogue.out,
            dy=dy,
        )

    def backward(self) -> "PoolDesc":
        """The problem of the gradient. Unless `dy` was given, it is like the forward result."""
        if self.dy is not None:
            return self
        if self.post_ops or self.quant:
            raise ValueError("post_ops and quant concern the forward result; give dy too if they are meant for dx")
        arguments: dict[str, Any] = self.arguments | {"dy": self.epilogue.dst, "dtype": None, "out": None}
        return PoolDesc(**arguments)
