from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._core.primitive import Primitive
from .._core.values import PostOp, Quant

class Pool(Primitive):
    def __call__(
        self, x: ArrayLike, *, post_ops: Sequence[PostOp] | None = None, quant: Quant | None = None, out: Any = None
    ) -> NDArray[Any]: ...

class PoolBackward(Primitive):
    def __call__(
        self,
        x: ArrayLike,
        dy: ArrayLike,
        *,
        post_ops: Sequence[PostOp] | None = None,
        quant: Quant | None = None,
        out: Any = None,
    ) -> NDArray[Any]: ...

def pool(
    x: ArrayLike,
    size: int | Sequence[int],
    *,
    mode: str = "max",
    stride: int | Sequence[int] | None = None,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str | None = None,
    post_ops: Sequence[PostOp] = (),
    quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> NDArray[Any]: ...
def pool_backward(
    x: ArrayLike,
    dy: ArrayLike,
    size: int | Sequence[int],
    *,
    mode: str = "max",
    stride: int | Sequence[int] | None = None,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str | None = None,
    post_ops: Sequence[PostOp] = (),
    quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> NDArray[Any]: ...
