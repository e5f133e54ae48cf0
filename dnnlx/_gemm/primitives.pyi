from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from .._core.arrays import Weights
from .._core.primitive import Primitive
from .._core.values import Quant
from .descriptors import PostOps
from .microkernel import Microkernel

class Matmul(Primitive):
    def __call__(
        self,
        a: Any,
        b: Any,
        bias: Any = None,
        *,
        post_ops: PostOps | None = None,
        quant: Quant | None = None,
        out: Any = None,
    ) -> Any: ...

class Brdgmm(Primitive):
    def __call__(
        self,
        a: Any,
        b: Any,
        bias: Any = None,
        *,
        c: Any = None,
        skip_rows: ArrayLike | None = None,
        post_ops: PostOps | None = None,
        quant: Quant | None = None,
        out: Any = None,
    ) -> Any: ...

class Brgemm(Primitive):
    address: int
    handle: int
    def __call__(
        self,
        a: Any,
        b: Any,
        bias: Any = None,
        *,
        c: Any = None,
        skip_rows: ArrayLike | None = None,
        row_mask: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        epilogue: bool | None = None,
        post_ops: PostOps | None = None,
        quant: Quant | None = None,
        out: Any = None,
    ) -> Any: ...
    def with_weights(self, weights: Weights) -> Microkernel: ...

def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    fpmath: str = "strict",
    post_ops: PostOps = (),
    quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any: ...
def brgemm(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    c: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    skip_rows: ArrayLike | None = None,
    row_mask: ArrayLike | None = None,
    fpmath: str = "strict",
    post_ops: PostOps = (),
    quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any: ...
def brdgmm(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    c: Any = None,
    skip_rows: ArrayLike | None = None,
    fpmath: str = "strict",
    post_ops: PostOps = (),
    quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any: ...
