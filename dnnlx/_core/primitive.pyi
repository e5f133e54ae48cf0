from collections.abc import Callable
from typing import Any

from .arrays import TensorDesc
from .dtypes import DType
from .epilogue import Epilogue
from .values import PostOp, Quant

observers: list[Callable[..., Any]]

class Descriptor:
    arguments: dict[str, Any]
    epilogue: Epilogue
    post_ops: tuple[PostOp, ...]
    quant: Quant | None
    dst_shape: tuple[int, ...]
    dst_dtype: DType
    def _begin(self, post_ops: Any = (), quant: Quant | None = None) -> None: ...
    def _end(self, epilogue: Epilogue, **arguments: Any) -> None: ...

class Primitive:
    desc: Descriptor
    impl: str
    scratch_bytes: int
    result: TensorDesc
    def __init__(self, desc: Descriptor) -> None: ...
