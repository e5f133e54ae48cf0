from collections.abc import Callable
from typing import TypeAlias

from .._core.kernels import TransformAxis
from .._core.program import Value
from .toom_cook import Matrix

Step: TypeAlias = Callable[[Value], Value] | None

def transform_axis(matrix: Matrix, integer: bool = False, after: Step = None) -> TransformAxis: ...
