from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._core.arrays import TensorDesc
from .._core.layout import Layout
from .._core.primitive import Descriptor, Primitive
from .._core.values import PostOp, Quant

class ReorderDesc(Descriptor):
    src: TensorDesc
    src_layout: Layout
    dst_layout: Layout
    channels: int
    def __init__(
        self,
        x: ArrayLike | TensorDesc,
        src_layout: str,
        dst_layout: str,
        *,
        channels: int | None = None,
        post_ops: Sequence[PostOp] = (),
        quant: Quant | None = None,
        dtype: DTypeLike | None = None,
        out: ArrayLike | TensorDesc | None = None,
    ) -> None: ...

class Reorder(Primitive):
    def __call__(
        self,
        x: ArrayLike,
        *,
        post_ops: Sequence[PostOp] | None = None,
        quant: Quant | None = None,
        out: ArrayLike | None = None,
    ) -> NDArray[Any]: ...

def reorder(
    x: ArrayLike,
    src_layout: str,
    dst_layout: str,
    *,
    channels: int | None = None,
    post_ops: Sequence[PostOp] = (),
    quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: ArrayLike | None = None,
) -> NDArray[Any]: ...
