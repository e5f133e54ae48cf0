from typing import Any

from numpy.typing import ArrayLike, NDArray

def apply(name: str, x: NDArray[Any], a: ArrayLike = 0.0, b: float = 0.0) -> NDArray[Any]: ...
