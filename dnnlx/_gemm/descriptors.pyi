from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from .._core.primitive import Descriptor
from .._core.values import PostOp, Quant
from .problem import BrgemmHints, Problem

PostOps = PostOp | list[PostOp] | tuple[PostOp, ...]

class ProductDesc(Descriptor):
    problem: Problem

class MatmulDesc(ProductDesc):
    def __init__(
        self,
        a: Any,
        b: Any,
        bias: Any = None,
        *,
        fpmath: str = "strict",
        post_ops: PostOps = (),
        quant: Quant | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
    ) -> None: ...

class BrgemmDesc(ProductDesc):
    def __init__(
        self,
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
        epilogue: bool = True,
        hints: BrgemmHints | None = None,
        post_ops: PostOps = (),
        quant: Quant | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
    ) -> None: ...

class BrdgmmDesc(ProductDesc):
    def __init__(
        self,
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
    ) -> None: ...
