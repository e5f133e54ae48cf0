"""The kernel's spec, which mirrors lrn.hpp."""

from enum import IntEnum
from typing import NamedTuple

from .._core.dtypes import DType
from .._core.program import Program


class Taps(IntEnum):
    GIVEN = 0
    DOUBLED = 1
    SHIFTED = 2
    BLOCKED = 3
    STACKED = 4
    UNROLLED = 5


class LrnSpec(NamedTuple):
    real: DType
    src_type: DType
    squares: bool
    taps: Taps
    length: int
    inner: int
    before: int
    after: int
    cycle: int
    arrays: tuple[DType, ...]
    inputs: int
    program: Program
    vectors: int
    interleaved: Program
    beta: float
    stream: bool = False
    ahead: tuple[int, ...] = ()
    row_bytes: tuple[int, ...] = ()
