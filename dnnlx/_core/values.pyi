from typing import Any

from numpy.typing import ArrayLike

from .dtypes import DType

BOTH_SCALES: int
INVERSE_HIGH: int
INVERSE_LOW: int
QUANT_FIELDS: tuple[str, ...]

class PostOp:
    name: str
    values: tuple[Any, ...]
    has_operand: bool
    read_as: DType | None
    def __init__(
        self, name: str, values: tuple[Any, ...] = (), has_operand: bool = False, read_as: DType | None = None
    ) -> None: ...

class Quant:
    values: tuple[Any, ...]
    src_scale: Any
    src_zero_point: Any
    weight_scale: Any
    weight_zero_point: Any
    dst_scale: Any
    dst_zero_point: Any
    def __init__(
        self,
        src_scale: ArrayLike | None = 1,
        src_zero_point: ArrayLike | None = 0,
        weight_scale: ArrayLike | None = 1,
        weight_zero_point: ArrayLike | None = 0,
        dst_scale: ArrayLike | None = 1,
        dst_zero_point: ArrayLike | None = 0,
    ) -> None: ...

def checked_scale(value: Any, name: str) -> Any: ...
def checked_zero_point(value: Any, name: str) -> Any: ...
def binary(name: str, operand: ArrayLike, scale: ArrayLike | None, zero_point: ArrayLike | None) -> PostOp: ...
