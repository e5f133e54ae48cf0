from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

def pool(x: ArrayLike, size: int | Sequence[int], *, out: Any = None, **options: Any) -> NDArray[Any]: ...
def pool_backward(
    x: ArrayLike, dy: ArrayLike, size: int | Sequence[int], *, out: Any = None, **options: Any
) -> NDArray[Any]: ...
