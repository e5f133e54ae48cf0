from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike, NDArray
from typing_extensions import Unpack

from ..._core.primitive import Primitive
from ..descriptors import GeometryOptions

Gradients = tuple[NDArray[Any], NDArray[Any]]

class ConvBackwardWeights(Primitive):
    @property
    def sums_bytes(self) -> int: ...
    def __call__(self, x: ArrayLike, dy: ArrayLike, *, out: Sequence[Any] | None = None) -> Gradients: ...

def conv_backward_weights(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    out: Sequence[Any] | None = None,
    **options: Unpack[GeometryOptions],
) -> Gradients: ...
