from collections.abc import Iterable
from typing import Any

from numpy.typing import ArrayLike, DTypeLike, NDArray

from .dtypes import DType

class TensorDesc:
    shape: tuple[int, ...]
    order: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    ndim: int
    size: int
    nbytes: int
    lead_bytes: int
    dense: bool
    repeats: bool
    def __init__(
        self,
        shape: Iterable[int],
        dtype: DTypeLike,
        order: Iterable[int] | None = None,
        strides: Iterable[int] | None = None,
    ) -> None: ...
    @staticmethod
    def in_place(value: Any, name: str = ...) -> TensorDesc: ...
    @staticmethod
    def of(value: Any, name: str = ...) -> TensorDesc: ...
    def stored_as(self, dtype: DType | None = None, order: Iterable[int] | None = None) -> TensorDesc: ...
    def conform(self, value: Any, name: str) -> NDArray[Any]: ...
    def empty(self) -> NDArray[Any]: ...

class Weights:
    array: NDArray[Any]
    packed: dict[Any, Any]
    shape: tuple[int, ...]
    dtype: DType
    ndim: int
    def __init__(self, w: ArrayLike, dtype: DTypeLike | None = None) -> None: ...
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]: ...

def gpu_package() -> Any: ...
def on_gpu(value: Any) -> bool: ...
def as_array(value: Any, name: str) -> NDArray[Any]: ...
def writable(out: Any, name: str) -> NDArray[Any]: ...
