from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack

from .._core.primitive import Primitive
from .._core.values import PostOp, Quant
from .descriptors import Options, PaddingMode

class Conv(Primitive):
    def __call__(
        self,
        x: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        post_ops: Sequence[PostOp] | None = None,
        quant: Quant | None = None,
        out: Any = None,
    ) -> NDArray[Any]: ...

class ConvBackwardData(Primitive):
    def __call__(
        self,
        dy: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        post_ops: Sequence[PostOp] | None = None,
        quant: Quant | None = None,
        out: Any = None,
    ) -> NDArray[Any]: ...

class CallOptions(Options, total=False):
    device: Any
    stream: Any

def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    padding_mode: PaddingMode = "zeros",
    **options: Unpack[CallOptions],
) -> NDArray[Any]: ...
def conv_backward_data(
    dy: ArrayLike, w: ArrayLike, x_shape: Sequence[int], bias: ArrayLike | None = None, **options: Unpack[CallOptions]
) -> NDArray[Any]: ...
def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_padding: int | Sequence[int] = 0,
    **options: Unpack[CallOptions],
) -> NDArray[Any]: ...
