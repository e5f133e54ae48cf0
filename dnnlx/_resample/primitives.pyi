from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._core.primitive import Primitive
from .._core.values import PostOp, Quant

_Mode = Literal["nearest", "linear", "cubic"]

class Resample(Primitive):
    def __call__(
        self, x: ArrayLike, *, post_ops: Sequence[PostOp] | None = None, quant: Quant | None = None, out: Any = None
    ) -> NDArray[Any]: ...

class ResampleBackward(Primitive):
    def __call__(
        self, dy: ArrayLike, *, post_ops: Sequence[PostOp] | None = None, quant: Quant | None = None, out: Any = None
    ) -> NDArray[Any]: ...

def resample(
    x: ArrayLike,
    size: int | Sequence[int] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: _Mode = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    layout: str | None = None,
    post_ops: Sequence[PostOp] = (),
    quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> NDArray[Any]: ...
def resample_backward(
    dy: ArrayLike,
    size: int | Sequence[int],
    *,
    mode: _Mode = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    layout: str | None = None,
    post_ops: Sequence[PostOp] = (),
    quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> NDArray[Any]: ...
