from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike, DTypeLike
from typing_extensions import Unpack

from .._core.arrays import TensorDesc
from .._core.primitive import Descriptor
from .._core.values import PostOp, Quant
from .geometry import Geometry

Tensor = ArrayLike | TensorDesc
PaddingMode = Literal["zeros", "reflect", "symmetric", "edge", "wrap"]

class GeometryOptions(TypedDict, total=False):
    stride: int | Sequence[int]
    padding: int | Sequence[int | Sequence[int]] | Literal["valid", "same"]
    dilation: int | Sequence[int]
    groups: int
    algorithm: Literal["auto", "direct", "winograd"]
    layout: str | None

class Options(GeometryOptions, total=False):
    post_ops: Sequence[PostOp]
    quant: Quant | None
    dtype: DTypeLike | None
    out: Any
    fpmath: Literal["strict", "bf16"]

class ConvolutionDesc(Descriptor):
    geometry: Geometry
    src: TensorDesc
    w: TensorDesc
    algorithm: str
    fpmath: str
    backward: bool

class ConvDesc(ConvolutionDesc):
    def __init__(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        padding_mode: PaddingMode = "zeros",
        **options: Unpack[Options],
    ) -> None: ...

class ConvBackwardDataDesc(ConvolutionDesc):
    def __init__(
        self, dy: Tensor, w: Tensor, x_shape: Sequence[int], bias: Tensor | None = None, **options: Unpack[Options]
    ) -> None: ...
    @staticmethod
    def of(forward: ConvDesc) -> ConvBackwardDataDesc: ...

class ConvTransposeDesc(ConvolutionDesc):
    def __init__(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        output_padding: int | Sequence[int] = 0,
        **options: Unpack[Options],
    ) -> None: ...
