"""The checks of a normalization problem."""

from typing import Any

from .._core.arrays import TensorDesc
from .._core.checks import flag, integer, real
from .._core.dtypes import gradient_types
from .._core.epilogue import Epilogue, Result
from .._core.layout import Layout, parse_layout
from .._core.primitive import Descriptor


def _finite(value: Any, name: str) -> float:
    if not abs(number := real(value, name)) < 2**127:
        raise ValueError(f"{name} must be finite and within float32's range, got {value!r}")
    return number


class LrnDesc(Descriptor):
    """A checked normalization problem, with the arguments of `lrn`. `dy` is needed only if its type is not x's."""

    x: TensorDesc
    dy: TensorDesc
    layout: Layout
    size: int
    within_channel: bool
    scale: float  # alpha over the full size of a window
    beta: float
    k: float

    def __init__(
        self,
        x: Any,
        size: int = 5,
        *,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        within_channel: bool = False,
        layout: str | None = None,
        out: Any = None,
        dy: Any = None,
    ) -> None:
        self._begin()
        x = TensorDesc.of(x, "x")
        dy = x if dy is None else TensorDesc.of(dy, "dy")
        if dy.shape != x.shape:
            raise ValueError(f"dy must have the shape of x, {x.shape}; got {dy.shape}")
        parsed = parse_layout(layout, x.shape)
        size, within_channel = integer(size, "size"), flag(within_channel, "within_channel")
        alpha, beta, k = _finite(alpha, "alpha"), _finite(beta, "beta"), _finite(k, "k")
        if parsed.channel_axis is None and not within_channel:
            raise ValueError(f"layout {layout!r} has no channels to sum across; add 'c', or pass within_channel=True")
        _, channels, extents = parsed.split(x.shape)
        sums, default = gradient_types(x.dtype, dy.dtype)
        result = Result(x.shape, x.order, channels, parsed.whole_channel_axis)
        epilogue = Epilogue(result, sums, default, out=out)
        shared = {"x": x, "dy": dy, "size": size, "beta": beta, "k": k, "within_channel": within_channel}
        vars(self).update(shared, layout=parsed, scale=alpha / size ** (len(extents) if within_channel else 1))
        self._end(epilogue, **shared, alpha=alpha, layout=parsed.name, out=epilogue.out)
