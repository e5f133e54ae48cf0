from typing import Any

from .._core.values import PostOp, Quant

def cache_clear() -> None: ...
def call(
    key: bytes,
    descriptor: type,
    names: tuple[str, ...],
    options: tuple[Any, ...],
    arrays: list[Any],
    post_ops: tuple[PostOp, ...],
    quant: Quant | None,
    device: Any,
    stream: Any,
) -> Any: ...
