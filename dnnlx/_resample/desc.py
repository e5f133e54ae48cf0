"""Checks the arguments of resampling and of its gradient."""

import math
from typing import Any

from .._core.arrays import TensorDesc
from .._core.checks import choice, flag, is_sequence, per_axis, real
from .._core.dtypes import F32, F64, NATIVE, S32, promoted
from .._core.epilogue import Epilogue, Result
from .._core.layout import Layout, parse_layout
from .._core.primitive import Descriptor
from .._core.values import Quant
from .bands import Band, band

MODES = ("nearest", "linear", "cubic")
LONGEST_SINGLE_SUM = 1024  # taps; a longer sum would lose too much in float32


def _layout(layout: Any, shape: tuple[int, ...], name: str, target: Any, argument: str) -> Layout:
    """`target` is the size or the scale, whose length may tell which axes are spatial."""
    if layout is not None:
        return parse_layout(layout, shape, name)
    rank = len(shape)
    if not is_sequence(target):
        if rank == 3:
            raise ValueError(
                f"one {argument} for {name} of shape {shape} is ambiguous; give one for each spatial axis, "
                "or name the axes with layout='ncw', 'hwc', 'chw' or 'dhw'"
            )
        return parse_layout("hw"[-rank:] if 0 < rank < 3 else None, shape, name)
    if not 1 <= len(target) <= 3:
        raise ValueError(f"{argument} must have one to three entries, one for each spatial axis; got {target!r}")
    spatial = "dhw"[-len(target) :]
    if rank == len(target) + 1:
        raise ValueError(
            f"{argument} {target!r} for {name} of shape {shape} is ambiguous; "
            f"name the axes with layout='{spatial}c' or layout='c{spatial}'"
        )
    return parse_layout(spatial if rank == len(target) else None, shape, name)


def _scaled(size: tuple[int, ...], scale: Any) -> tuple[int, ...]:
    factors = [real(factor, "scale") for factor in (scale if is_sequence(scale) else [scale] * len(size))]
    if len(factors) != len(size):
        raise ValueError(f"scale must be one number, or one for each of the {len(size)} spatial axes; got {scale!r}")
    exact = [extent * factor + 1e-6 if 0 < factor < 2**31 else 0 for extent, factor in zip(size, factors, strict=True)]
    if not all(1 <= extent < 2**31 for extent in exact):
        raise ValueError(f"scale must turn each of the sizes {size} into one from 1 to 2**31 - 1, got {scale!r}")
    return tuple(map(math.floor, exact))


class ResampleDesc(Descriptor):
    """A resampling problem, from the arguments of `resample`; a tensor may be an array or a `TensorDesc`."""

    adjoint = False
    src: TensorDesc
    axes: Layout
    bands: tuple[Band, ...]  # one for each spatial axis

    def __init__(
        self,
        x: Any,
        size: Any = None,
        *,
        scale: Any = None,
        mode: str = "linear",
        align_corners: bool = False,
        antialias: bool = False,
        layout: str | None = None,
        post_ops: Any = (),
        quant: Quant | None = None,
        dtype: Any = None,
        out: Any = None,
    ) -> None:
        self._begin(post_ops, quant)
        name = "dy" if self.adjoint else "x"
        src = TensorDesc.of(x, name)
        if (size is None) == (scale is None):
            raise ValueError(f"give either size or scale; got size={size!r} and scale={scale!r}")
        mode = choice(mode, "mode", MODES)
        align_corners, antialias = flag(align_corners, "align_corners"), flag(antialias, "antialias")
        if mode == "nearest" and (align_corners or antialias):
            raise ValueError(f"{'antialias' if antialias else 'align_corners'} needs mode 'linear' or 'cubic'")
        axes = _layout(layout, src.shape, name, *((scale, "scale") if size is None else (size, "size")))
        n, channels, src_size = axes.split(src.shape)
        if 0 in src_size:
            raise ValueError(f"{name} must have at least one cell on each spatial axis, got shape {src.shape}")
        size = _scaled(src_size, scale) if size is None else per_axis(size, len(src_size), "size")
        options = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
        bands = tuple(
            band(reads, writes, mode, align_corners, antialias, self.adjoint)
            for reads, writes in zip(src_size, size, strict=True)
        )

        copies = mode == "nearest" and not self.adjoint and not self.post_ops and quant is None
        default = src.dtype if copies or src.dtype in NATIVE else promoted(src.dtype)
        long_sums = any(axis.most_taps > LONGEST_SINGLE_SUM for axis in bands)
        sums = F64 if long_sums or src.dtype == S32 or promoted(src.dtype) == F64 else F32
        result = Result(axes.shape(n, channels, size), src.order, channels, axes.whole_channel_axis)
        epilogue = Epilogue(result, sums, default, post_ops=self.post_ops, quant=quant, dtype=dtype, out=out)
        if self.adjoint and "src_zero_point" in epilogue.given:
            raise ValueError("quant cannot have a src_zero_point in resample_backward; subtract it from dy first")
        vars(self).update(src=src, axes=axes, bands=bands)
        tensors = {name: src, "out": epilogue.out}
        self._end(epilogue, **tensors, size=size, **options, layout=axes.name, dtype=epilogue.dst.dtype)

    def gradient(self) -> "ResampleDesc":
        """The problem that takes the gradient of this one's result to that of its input."""
        if self.adjoint:
            return self
        if self.post_ops or self.quant is not None:
            raise ValueError(
                "the descriptor of a ResampleBackward cannot have post_ops or quant, which belong to the forward "
                "result; give those of the gradient to resample_backward"
            )
        options = {name: self.arguments[name] for name in ("mode", "align_corners", "antialias", "layout")}
        out = self.src if self.src.dtype in NATIVE else None
        return GradientDesc(self.epilogue.dst, self.axes.split(self.src.shape)[2], **options, out=out)


class GradientDesc(ResampleDesc):
    """From the arguments of `resample_backward`: the result, and so the epilogue, is the input's gradient."""

    adjoint = True

    def __init__(self, dy: Any, size: Any, **options: Any) -> None:
        if size is None:
            raise TypeError("size must be the spatial size of the forward call's input, got None")
        super().__init__(dy, size, **options)
