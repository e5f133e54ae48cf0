from typing import Any

from .._core.values import PostOp, Quant
from .arrays import Form
from .engine import Bounded, Engine, Memory

constants: Bounded[Memory]

def operand_steps(post_ops: tuple[PostOp, ...]) -> list[int]: ...
def look(arrays: list[Any], post_ops: tuple[PostOp, ...]) -> tuple[tuple[Any, ...], list[Any]]: ...

class GpuPrimitive:
    engine: Engine
    def __init__(self, desc: Any, engine: Engine, forms: dict[int, Form], places: dict[int, int]) -> None: ...
    def stream(self, given: Any, arrays: list[Any]) -> Any: ...
    def run(
        self, arrays: list[Any], pointers: list[Any], post_ops: tuple[PostOp, ...], quant: Quant | None, stream: Any
    ) -> Any: ...
