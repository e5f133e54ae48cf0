"""A convolution in any direction, as one forward pass over three spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple, TypeAlias

from .._core.dtypes import BF16, DType
from .._core.sizes import ceil_div

# 16-bit floats are held as their bits.
C_TYPES = {"b1": "uchar", "u1": "uchar", "i1": "schar", "u2": "ushort", "i2": "short", "u4": "uint", "i4": "int"}
C_TYPES |= {"u8": "ulong", "i8": "int64", "f2": "ushort", "f4": "float", "f8": "double"}


@dataclass(frozen=True)
class Axis:
    """One spatial axis, walked by a grid.

    Tap t of grid point q reads input ``q * stride + offset(t)``, and phase r of that point is output
    ``q * step + r - shift``. In that phase the tap applies weight ``(offset(t) * step - start - r) / dilation``,
    if there is one. A convolution has step 1. Its transpose has stride 1 and its phases become more output channels,
    so that it too is a single launch.
    """

    size: int = 1
    out: int = 1
    kernel: int = 1
    dilation: int = 1
    start: int = 0
    stride: int = 1
    step: int = 1
    shift: int = 0

    @classmethod
    def forward(cls, size: int, out: int, kernel: int, stride: int, dilation: int, before: int) -> "Axis":
        return cls(size, out, kernel, dilation, -before, stride if out > 1 else 1)

    @classmethod
    def transposed(cls, size: int, out: int, kernel: int, stride: int, dilation: int, before: int) -> "Axis":
        """For reversed weights. Shifting the phases can save a tap at the price of a grid point."""
        start = before - (kernel - 1) * dilation
        axes = (cls(size, out, kernel, dilation, start - shift, 1, stride, shift) for shift in (0, before % stride))
        return min(axes, key=lambda axis: axis.taps * axis.grid * axis.phases)

    @property
    def grid(self) -> int:
        return ceil_div(self.out + self.shift, self.step)

    @property
    def phases(self) -> int:
        return min(self.step, self.out + self.shift)

    def offset(self, tap: int) -> int:
        return ceil_div(self.start + tap * max(self.dilation, self.step), self.step)

    @property
    def origin(self) -> int:
        return self.offset(0)

    @property
    def lead(self) -> int:
        """``offset(t)`` is ``origin + (lead + t * max(dilation, step)) // step``, which C can compute."""
        return (self.start - 1) % self.step

    @property
    def span(self) -> int:
        """The length of input under one grid point."""
        return ceil_div(self.start + (self.kernel - 1) * self.dilation, self.step) - self.origin + 1

    @property
    def adjacent(self) -> bool:
        """Whether ``offset(t)`` is ``origin + t``, beyond the last tap too."""
        return self.dilation <= self.step

    @property
    def taps(self) -> int:
        return min(self.kernel, self.span)


@dataclass(frozen=True)
class Tensor:
    """Where the elements of a device array lie. Strides count elements and are 0 on axes of length 1."""

    dtype: DType
    strides: tuple[int, ...]  # (n, channel block, d, h, w, channel in a block); of weights (group, oc, d, h, w, ic)
    block: int = 1
    alignment: int = 16  # of the first element in bytes, up to 16
    reach: int = 0  # the elements that it spans
    first: int = 0  # the offset of the element at (0, ..., 0)

    def vector(self, *counts: int) -> int:
        """How many neighbouring channels, a power of two that divides `counts`, one aligned access can move."""
        *outer, inner = self.strides
        if self.block == 1:
            inner = outer.pop(1)
        sizes = [max(self.alignment // self.dtype.itemsize, 1), self.block if self.block > 1 else 0, *outer, *counts]
        return gcd(*sizes) if inner == 1 else 1

    def points(self, size: Sequence[int], axes: int) -> int:
        """How many neighbouring points of a channel, up to 4, one aligned access can move along the last `axes`."""
        outer, length = list(self.strides), 1
        for axis in (4, 3, 2)[:axes]:
            if size[axis - 2] > 1 and outer[axis] != length:
                break
            outer[axis], length = 0, length * size[axis - 2]
        return gcd(4, self.alignment // self.dtype.itemsize, length, *outer)

    @property
    def per_channel(self) -> bool:
        """Whether it is the same at every point."""
        return not self.strides[0] and not any(self.strides[2:5])


#: A run-time value: an array, or the type of a scalar that is passed to the kernel by value.
Operand: TypeAlias = Tensor | DType


def c_type(dtype: DType) -> str:
    return "ushort" if dtype == BF16 else C_TYPES[dtype.str[1:]]


def offset(tensor: Tensor, *coordinates: str) -> str:
    """An element's offset, in C."""
    terms = (f"(INDEX)({c}) * {stride}" for c, stride in zip(coordinates, tensor.strides, strict=True) if stride)
    return f"({' + '.join((*terms, str(tensor.first)))})"


def at(tensor: Tensor, channel: str = "c") -> str:
    """The offset of a channel of point p, in C."""
    return offset(tensor, "p.n", f"({channel}) / {tensor.block}", "p.d", "p.h", "p.w", f"({channel}) % {tensor.block}")


def element(name: str, operand: Operand | None, channel: str = "c") -> str:
    """The value of a kernel's parameter for a channel of point p, in C."""
    if isinstance(operand, Tensor):
        return f"((GLOBAL const {c_type(operand.dtype)}*)a.{name})[{at(operand, channel)}]"
    return "0" if operand is None else f"a.{name}"


class Code(NamedTuple):
    """An epilogue in C."""

    text: str
    channel_words: int  # the values that it keeps for each channel
    length: int  # its operations for each result


@dataclass(frozen=True)
class Problem:
    """Everything that a pair of kernels is compiled for."""

    batch: int
    groups: int
    ic: int  # in a group
    oc: int
    axes: tuple[Axis, ...]  # d, h, w
    x: Tensor
    w: Tensor
    y: Tensor
    epilogue: Code
    operands: tuple[Operand, ...] = ()
    source_zero: Operand | None = None
    weight_zero: Operand | None = None
    padding_mode: str = "zeros"
    parts: int = 1  # a weight less its zero point is the sum of this many signed bytes
    wide_zero: bool = False  # whether a zero point of the source lies outside its type, so that padding cannot hold it

    @property
    def values(self) -> dict[str, Operand]:
        """The kernels' parameters after the three arrays."""
        zeros = {"source_zero": self.source_zero, "weight_zero": self.weight_zero}
        named = {f"operand{i}": operand for i, operand in enumerate(self.operands, 1)}
        return {name: value for name, value in (zeros | named).items() if value is not None}
