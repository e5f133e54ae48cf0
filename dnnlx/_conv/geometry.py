"""Checks the shapes and options of a convolution, in either direction."""

from typing import Any, NamedTuple

from .._core import checks
from .._core.arrays import TensorDesc
from .._core.epilogue import Result
from .._core.layout import Layout, parse_layout
from .._core.staging import PADDING_MODES

ALGORITHMS = ("auto", "direct", "winograd")
FPMATH = ("strict", "bf16")

Sizes = tuple[int, ...]


class Geometry(NamedTuple):
    """The forward convolution from x (n, ic, *x_size) to y (n, oc, *y_size), whichever direction is computed."""

    layout: Layout
    n: int
    ic: int
    oc: int
    groups: int
    x_size: Sizes
    y_size: Sizes
    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    padding: checks.Padding  # conv_transpose's output_padding can make the second of a pair negative
    padding_mode: str = "zeros"

    @property
    def x_shape(self) -> Sizes:
        return self.layout.shape(self.n, self.ic, self.x_size)

    @property
    def y_shape(self) -> Sizes:
        return self.layout.shape(self.n, self.oc, self.y_size)

    @property
    def w_shape(self) -> Sizes:
        return (self.oc, self.ic // self.groups, *self.kernel)

    def result(self, like: TensorDesc, backward: bool) -> Result:
        """y, or x if `backward`, in the memory order of `like`."""
        shape, channels = (self.x_shape, self.ic) if backward else (self.y_shape, self.oc)
        if self.layout.block:
            return Result(shape, self.layout.order(False), channels, None)
        return Result(shape, like.order, channels, self.layout.channel_axis)

    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "dilation": self.dilation, "groups": self.groups, "layout": self.layout.name}


def _filter(w_shape: Sizes, layout: Layout, stride: Any, dilation: Any, groups: Any) -> tuple[Sizes, Sizes, Sizes, int]:
    """Stride, dilation, the extent of the dilated kernel, and groups."""
    axes = len(layout.spatial_axes)
    if len(w_shape) != axes + 2 or 0 in w_shape[2:]:
        raise ValueError(f"w must have two channel axes and then {axes} non-empty spatial axes, got shape {w_shape}")
    stride, dilation = checks.per_axis(stride, axes, "stride"), checks.per_axis(dilation, axes, "dilation")
    groups = checks.integer(groups, "groups")
    if w_shape[0] % groups:
        raise ValueError(f"groups must divide the first axis of w, {w_shape[0]}; got {groups}")
    return stride, dilation, tuple((k - 1) * d + 1 for k, d in zip(w_shape[2:], dilation, strict=True)), groups


def _check_channels(name: str, shape: Sizes, layout: Layout, wanted: int, why: str) -> None:
    stored = layout.split(shape)[1]
    if not wanted <= stored < wanted + (layout.block or 1):
        raise ValueError(
            f"{name} must have {wanted} channels ({why}), but has {stored}: shape {shape} as {layout.name}"
        )


def forward_geometry(
    x_shape: Sizes,
    w_shape: Sizes,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    layout: Any,
    padding_mode: Any = "zeros",
    name: str = "x",
) -> Geometry:
    layout = parse_layout(layout, x_shape, name)
    stride, dilation, window, groups = _filter(w_shape, layout, stride, dilation, groups)
    n, _, size = layout.split(x_shape)
    ic = w_shape[1] * groups
    _check_channels(name, x_shape, layout, ic, f"w has shape {w_shape} and groups is {groups}")
    padding = checks.padding_pairs(padding, size, window, stride)
    padded = tuple(i + before + after for i, (before, after) in zip(size, padding, strict=True))
    if any(i < k for i, k in zip(padded, window, strict=True)):
        raise ValueError(
            f"w spans {window}, but {name} spans only {padded} with its padding; pad more or use a smaller w"
        )
    if checks.choice(padding_mode, "padding_mode", PADDING_MODES) != "zeros" and 0 in size:
        raise ValueError(f"padding_mode {padding_mode!r} cannot extend {name}'s empty spatial axes {size}; use 'zeros'")
    out = tuple((i - k) // s + 1 for i, k, s in zip(padded, window, stride, strict=True))
    return Geometry(layout, n, ic, w_shape[0], groups, size, out, w_shape[2:], stride, dilation, padding, padding_mode)


def check_gradient(geometry: Geometry, dy: TensorDesc) -> None:
    if dy.shape != geometry.y_shape:
        raise ValueError(
            f"dy must have shape {geometry.y_shape}, the result of x {geometry.x_shape} and w {geometry.w_shape} with "
            f"this stride, padding and dilation; got {dy.shape}"
        )


def transposed_geometry(
    y_shape: Sizes, w_shape: Sizes, stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any, extra: Any
) -> Geometry:
    """The convolution whose data gradient conv_transpose computes. "same" multiplies each size by its stride."""
    layout = parse_layout(layout, y_shape)
    stride, dilation, window, groups = _filter(w_shape, layout, stride, dilation, groups)
    n, _, size = layout.split(y_shape)
    _check_channels("x", y_shape, layout, w_shape[0], f"the first axis of w {w_shape}")
    extra = checks.per_axis(extra, len(size), "output_padding", 0)
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"output_padding must be below stride {stride} or dilation {dilation}, got {extra}")
    pairs = checks.padding_pairs(padding, [i * s for i, s in zip(size, stride, strict=True)], window, stride)
    if isinstance(padding, str) and padding == "same":
        extra = tuple(e + max(s - k, 0) for e, s, k in zip(extra, stride, window, strict=True))
    pairs = tuple((before, after - e) for (before, after), e in zip(pairs, extra, strict=True))
    out = tuple((i - 1) * s + k - sum(pair) for i, s, k, pair in zip(size, stride, window, pairs, strict=True))
    if min(out) < 1 or 0 in size:
        raise ValueError(
            f"x of spatial size {size} with padding {padding!r} gives size {out}; each axis needs 1 or more"
        )
    return Geometry(layout, n, w_shape[1] * groups, w_shape[0], groups, out, size, w_shape[2:], stride, dilation, pairs)


def check_zero_points(quant_values: dict[str, Any], integer: bool, src_channels: int, dst_channels: int) -> None:
    for name, channels in (("src_zero_point", src_channels), ("weight_zero_point", dst_channels)):
        if (value := quant_values[name]) is None:
            continue
        if not integer:
            raise TypeError(f"quant has a {name}, which needs uint8 or int8 data and weights")
        shape = getattr(value, "shape", (channels,))
        if [extent for extent in shape if extent != 1] != [channels][channels == 1 :]:
            raise ValueError(f"{name} must be a scalar or have shape ({channels},), got shape {shape}")
