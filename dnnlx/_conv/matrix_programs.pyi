from collections.abc import Callable
from typing import TypeAlias

from .._core.program import Value

Step: TypeAlias = Callable[[Value], Value] | None
def transform_axis(matrix: Matrix, integer: bool = False, after: Step = None) -> TransformAxis: ...
