"""Kernel specs, which mirror the structs under include/dnnlx, and the factory that shares kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from . import cpu
from .dnnlx_jit import Kernel
from .dtypes import BF16, F32, F64, NATIVE, S8, S16, S32, U8, DType, is_integer
from .program import Program, lower, read


class Spread(IntEnum):
    SCALAR = 0
    PER_COLUMN = 1
    PER_ROW = 2
    PER_CALL = 3
    FULL = 4


class Dot(IntEnum):
    F32 = 0
    F64 = 1
    BF16 = 2
    U8S8 = 3
    S16 = 4

    @property
    def a_dtype(self) -> DType:
        return (F32, F64, BF16, U8, S16)[self]

    @property
    def b_dtype(self) -> DType:
        return (F32, F64, BF16, S8, S16)[self]

    @property
    def sum_dtype(self) -> DType:
        return (F32, F64, F32, S32, S32)[self]

    @property
    def group(self) -> int:
        """How many steps of k one lane holds."""
        return self.sum_dtype.itemsize // self.a_dtype.itemsize


class Operand(NamedTuple):
    type: DType
    spread: Spread


class EpilogueSpec(NamedTuple):
    program: Program
    operands: tuple[Operand, ...]
    sum_type: DType
    dst_type: DType
    row_stride: int
    stream: bool = False
    block: int = 0
    block_stride: int = 0


class RowRange(NamedTuple):
    first: int
    end: int


class BrgemmSpec(NamedTuple):
    dot: Dot
    m: int
    n: int
    k: int
    tile_rows: int
    tile_columns: int
    a_row_stride: int
    a_k_stride: int
    b_k_stride: int
    b_tile_stride: int
    epilogue: EpilogueSpec
    b_padded: bool = False
    offsets: bool = False
    a_batch_stride: int = 0
    b_batch_stride: int = 0
    partial_stride: int = 0
    prefetch_bytes: int = 0
    run_lines: int = 0
    a_band: int = 0
    a_band_stride: int = 0
    prefetch_dst: bool = False
    batch_unroll: int = 1
    fold: int = 1
    a_stack_stride: int = 0
    b_stack_stride: int = 0
    dst_stack_stride: int = 0
    present: tuple[RowRange, ...] = ()
    last_bytes: int = 0
    a_type: DType = F32
    b_type: DType = F32
    crossed: bool = False
    woven: bool = False
    lags: bool = False


class BalanceSpec(NamedTuple):
    src_type: DType
    run: int
    runs: tuple[int, ...]
    slice: int
    src_stride: int
    dst_stride: int
    dst_slice_stride: int


class BalanceColumnsSpec(NamedTuple):
    src_type: DType
    n: int
    width: int
    block_stride: int


class BrdgmmLines(NamedTuple):
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    present: int = 0
    a_step: int = 0
    b_step: int = 0
    dst_step: int = 0


class BrdgmmSpec(NamedTuple):
    a_type: DType
    b_type: DType
    m: int
    n: int
    a_row_stride: int
    epilogue: EpilogueSpec
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    a_rows: int = 0
    a_columns: int = 0
    b_tap_stride: int = 0
    b_period: int = 0
    group: int = 1
    zero_points: bool = False
    byte_taps: bool = False
    word_groups: bool = False
    short_terms: int = 0
    column_step: int = 1
    phases: int = 1
    absent_taps: int = 0
    woven: bool = False
    odd_terms: int = 0
    lines: BrdgmmLines = BrdgmmLines()
    strips: int = 1
    partial_stride: int = 0
    a_ahead: int = 0
    dst_ahead: int = 0
    fetches_in_terms: bool = False
    run_bytes: int = 0


class CorrelateTap(NamedTuple):
    offset: int
    low: int
    high: int


class CorrelateSpec(NamedTuple):
    a_type: DType
    b_type: DType
    sum_type: DType
    pixels: int
    bands: int
    taps: tuple[CorrelateTap, ...]
    a_row_stride: int
    a_band_stride: int
    a_pixel_stride: int
    b_row_stride: int
    b_pixel_stride: int
    sum_band_stride: int
    sum_tap_stride: int
    ragged: bool
    a_prefetch: int
    b_prefetch: int
    a_prefetch_bands: int
    group: int
    b_repeat: int
    lines: int = 1
    run_bytes: int = 0


class PairSpec(NamedTuple):
    has_first: bool
    has_second: bool


class RowDotsSpec(NamedTuple):
    a_type: DType
    b_type: DType
    n: int
    a_stride: int
    b_stride: int
    c_stride: int


class ReorderSpec(NamedTuple):
    src_type: DType
    row_stride: int
    column_stride: int
    epilogue: EpilogueSpec


class ResampleSpec(NamedTuple):
    src_type: DType
    weighted: bool
    row_taps: int
    pixel_taps: int
    src_row_stride: int
    src_pixel_stride: int
    dst_pixel_stride: int
    n: int
    rows: int
    lanes: int
    window: int
    parts: int
    carried: int
    pace: int
    paced_by_taps: bool
    epilogue: EpilogueSpec


class PackSpec(NamedTuple):
    src_type: DType
    dst_type: DType
    group: int
    n: int
    width: int
    src_stride: int
    dst_stride: int


class LeastSpec(NamedTuple):
    ahead: int


class TinyGemmSpec(NamedTuple):
    a_type: DType
    b_type: DType
    m: int
    n: int
    k: int
    a_row_stride: int
    a_k_stride: int
    b_k_stride: int
    b_column_stride: int
    rows: int
    epilogue: EpilogueSpec
    a_stack_stride: int
    b_stack_stride: int
    dst_stack_stride: int


class TransformAxis(NamedTuple):
    inputs: int
    outputs: int
    program: Program


class TransformSpec(NamedTuple):
    src_type: DType
    axes: tuple[TransformAxis, ...]
    src_point_stride: int
    dst_point_stride: int
    epilogue: EpilogueSpec
    tail: int = 0
    measure: bool = False
    src_ahead: int = 0
    dst_ahead: int = 0
    halves: bool = False


class Points(NamedTuple):
    offsets: tuple[int, ...]
    block_stride: int


class ButterflySpec(NamedTuple):
    type: DType
    program: Program
    src: Points
    factors: Points
    dst: Points
    blocks: int
    columns: int
    shared_factors: bool


@cache
def _identity(integer: bool) -> Program:
    sums = read(0, integer)
    return lower([sums], sums)


def plain_store(sums: DType, dst: DType, row_stride: int) -> EpilogueSpec:
    """The epilogue that only converts."""
    return EpilogueSpec(_identity(sums == S32), (), sums, dst, row_stride)


def carrier(src: DType, dst: DType) -> DType:
    """The lanes through which a copy from `src` to `dst` loses nothing that `dst` could hold."""
    return F64 if F64 in (src, dst) else S32 if is_integer(src) and is_integer(dst) else F32


def _fields(value: Any) -> Any:
    if type(value) is Program:
        return {"code": value.code, "slots": value.slots}
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):
            return {
                name: v if isinstance(v, (int, float)) else _fields(v)
                for name, v in zip(value._fields, value, strict=True)
            }
        return list(map(_fields, value))
    return NATIVE.index(value) if isinstance(value, np.dtype) else value


_living: WeakValueDictionary[tuple[Any, ...], Kernel] = WeakValueDictionary()
_recorded: ContextVar[set[Kernel] | None] = ContextVar("recorded", default=None)


def make(spec: tuple[Any, ...]) -> Kernel:
    """The kernel for a spec, shared with every living primitive that needs the same."""
    isa = cpu.ISAS.index(cpu.machine().isa)
    key = (isa, type(spec), spec)
    if (kernel := _living.get(key)) is None:
        kernel = _living[key] = Kernel(isa, type(spec).__name__, _fields(spec))
    if (kernels := _recorded.get()) is not None:
        kernels.add(kernel)
    return kernel


@contextmanager
def recording(kernels: set[Kernel]) -> Iterator[None]:
    """Adds to `kernels` all that `make` returns within the block."""
    token = _recorded.set(kernels)
    try:
        yield
    finally:
        _recorded.reset(token)


def isa() -> str:
    """The instruction set of the kernels: "portable" if the CPU lacks AVX2 or the system refuses generated code."""
    return cpu.machine().isa if make(ReorderSpec(F32, 1, 1, plain_store(F32, F32, 1))).code_bytes else "portable"
