from typing import Any

from numpy.typing import ArrayLike, NDArray

from .._core.primitive import Primitive

class Lrn(Primitive):
    def __call__(self, x: ArrayLike, *, out: Any = None) -> NDArray[Any]: ...

class LrnBackward(Primitive):
    def __call__(self, x: ArrayLike, dy: ArrayLike, *, out: Any = None) -> NDArray[Any]: ...

def lrn(
    x: ArrayLike,
    size: int = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
    layout: str | None = None,
    out: Any = None,
) -> NDArray[Any]: ...
def lrn_backward(
    x: ArrayLike,
    dy: ArrayLike,
    size: int = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
    layout: str | None = None,
    out: Any = None,
) -> NDArray[Any]: ...
