"""The packed form of weights: panels of columns that a kernel reads from start to end."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .dnnlx_jit import CROSS_SPAN, PAGE
from .dtypes import BF16, F16, F32, S8, S16, S32, U8, DType
from .kernels import (
    BrgemmSpec,
    Dot,
    EpilogueSpec,
    Operand,
    PackSpec,
    ReorderSpec,
    Spread,
    TransformAxis,
    TransformSpec,
    carrier,
    plain_store,
)
from .program import lower, read
from .sizes import ceil_div, even_part, round_up

FETCH_BYTES = 24 << 10  # of weights at a time, so that they stay in L1 between the two steps of packing
STREAMS = 16  # rows that hardware prefetchers follow at once
SQUARE = 16  # steps of k that make whole squares for a transposition


def kept_bytes(weights: int) -> int:
    """For the transformed forms of so many `Weights`: room for both directions of the largest tiles."""
    return (4 << 20) + 80 * weights


def can_pack(src: DType, dst: DType) -> bool:
    """Whether the pack kernel turns one type into the other with no change of value."""
    return src == dst or (src, dst) in ((F16, F32), (BF16, F32), (U8, S16), (S8, S16))


class Panels(NamedTuple):
    """Packs w[matrix][column][k][tap] as [matrix][panel][point][k // group][column in panel][k % group], zero-padded.

    A plain matrix has one tap and one point. A convolution's points are its `taps` in the order given, `merge` at a
    time joined along k, or else the Winograd `transform` of those taps, whose first axis joins a group.
    """

    src_type: DType
    dtype: DType
    group: int
    columns: int
    depth: int
    column_stride: int  # in elements of w, whose taps are adjacent
    k_stride: int
    width: int
    matrices: int = 1
    matrix_stride: int = 0
    stored_taps: int = 1
    taps: tuple[int, ...] = (0,)
    merge: int = 1
    transform: tuple[TransformAxis, ...] = ()
    zero_point: Spread | None = None  # int32, subtracted: SCALAR, PER_COLUMN (across matrices) or PER_ROW (of k)
    shared_zero_point: bool = False  # PER_COLUMN starts again in each matrix
    # Finds whether floats are finite. For U8S8 it appends each column's int32 sum; for S16 it puts the corrections of
    # crossed products (balance.hpp) in the extra step of each point.
    survey: Dot | None = None
    admits: Callable[[Any], bool] | None = None  # weights that it refuses count as not finite
    arrange: Callable[[Any], Any] | None = None  # rewrites w first, where no strides describe it
    crossed_slice: int = 0  # if not 0, the weights are balanced, and the terms of a panel's slices follow it

    @property
    def panels(self) -> int:
        """In each matrix."""
        return ceil_div(self.columns, self.width)

    @property
    def points(self) -> int:
        points = 1
        for axis in self.transform:
            points *= axis.outputs
        return points if self.transform else len(self.taps) // self.merge

    @property
    def steps(self) -> int:
        """Groups of k in each point."""
        return ceil_div(self.depth * self.merge, self.group)

    @property
    def step_bytes(self) -> int:
        return self.width * self.group * self.dtype.itemsize

    @property
    def slices(self) -> int:
        return ceil_div(self.points * self.steps, self.crossed_slice) if self.crossed_slice else 0

    @property
    def point_bytes(self) -> int:
        """Winograd's points are written side by side, so an odd count of steps keeps them out of one cache set.

        Integer ones have an extra step for their corrections.
        """
        steps = self.steps if not self.transform else self.steps + 1 if self.group > 1 else self.steps | 1
        return steps * self.step_bytes

    @property
    def panel_bytes(self) -> int:
        return self.points * self.point_bytes + 2 * self.slices * self.step_bytes

    @property
    def sums_at(self) -> int:
        """The offset of the column sums [matrix][column], a transform's masks [matrix][panel][k], or the gains."""
        return round_up(self.matrices * self.panels * self.panel_bytes, 64)

    @property
    def nbytes(self) -> int:
        """Unless they are crossed, with room for a vector that starts at the last step."""
        if self.crossed_slice:
            return self.sums_at + 4 * self.matrices * round_up(self.points * self.steps, CROSS_SPAN)
        return self.sums_at + 4 * (self.matrices * (self.panels * self.depth if self.transform else self.columns) + 16)

    @property
    def is_matrix(self) -> bool:
        return self.stored_taps == 1 and self.taps == (0,) and not self.transform

    @property
    def reads_rows(self) -> bool:
        """Whether the pack kernel can read w itself; otherwise its rows are first fetched into scratch memory."""
        adjacent = self.column_stride == 1 or self.columns == 1
        return self.is_matrix and adjacent and self.zero_point is None and can_pack(self.src_type, self.dtype)

    @property
    def fetches_to_points(self) -> bool:
        """Whether each k has enough taps to transpose alone, straight to where they belong."""
        in_order = self.stored_taps >= SQUARE and self.taps == tuple(range(self.stored_taps))
        return in_order and self.group == 1 and not self.transform

    @property
    def word(self) -> int:
        """The steps of k that are fetched as one: a group, if it lies in w as it will in the panel."""
        whole_groups = self.k_stride == 1 and not (self.depth % self.group or self.column_stride % self.group)
        as_is = self.is_matrix and self.zero_point is None and self.src_type == self.dtype
        fills = self.group * self.dtype.itemsize == 4
        return self.group if whole_groups and fills and as_is and not self.reads_rows else 1

    @property
    def band(self) -> int:
        """The panels that are packed side by side, so that long rows of w are read along their length."""
        if not self.is_matrix or self.column_stride != 1:
            return 1
        return even_part(self.panels, 2 * PAGE // (self.width * self.src_type.itemsize))

    @property
    def fetch_depth(self) -> int:
        if self.merge > 1 or self.fetches_to_points:
            return self.depth
        if self.band > 1 and self.depth * abs(self.k_stride) * self.src_type.itemsize > FETCH_BYTES:
            return STREAMS
        most = FETCH_BYTES // (self.stored_taps * self.width * self.dtype.itemsize)
        return even_part(self.depth, most, SQUARE if most >= SQUARE // 2 and self.depth > SQUARE else self.group)

    @property
    def fetches_rows_of_k(self) -> bool:
        """Whether one call can fetch many k; otherwise it fetches the taps of one."""
        return self.stored_taps == 1 or (self.k_stride == self.stored_taps and not self.fetches_to_points)

    def fetch_spec(self) -> ReorderSpec | None:
        """From w to rows of [k][tap], in the packed type."""
        if self.reads_rows:
            return None
        if self.word > 1:
            return ReorderSpec(S32, 1, self.column_stride // self.word, plain_store(S32, S32, self.width))
        lanes = carrier(self.src_type, self.dtype)
        row_stride = self.width * (self.depth if self.fetches_to_points else 1)
        store = plain_store(lanes, self.dtype, row_stride)
        if self.zero_point is not None:
            w, zero_point = read(0, lanes == S32), read(1, lanes == S32)
            operands = (Operand(S32, self.zero_point),)
            store = EpilogueSpec(lower([w - zero_point], w), operands, lanes, self.dtype, row_stride)
        return ReorderSpec(self.src_type, self.k_stride if self.stored_taps == 1 else 1, self.column_stride, store)

    def finish_spec(self, last: bool) -> PackSpec | TransformSpec | None:
        """From rows to points, of a whole panel or of a matrix's last; None if fetching leaves nothing to do."""
        if self.transform:
            lanes = carrier(self.dtype, self.dtype)
            stride, store = self.point_bytes // lanes.itemsize, plain_store(lanes, lanes, 0)
            ahead = 2 * self.step_bytes  # the CPU cannot follow so many streams itself
            return TransformSpec(self.dtype, self.transform, 0, stride, store, measure=lanes != S32, dst_ahead=ahead)
        if self.reads_rows:
            n = (self.columns - 1) % self.width + 1 if last or self.panels == 1 else self.width
            stride = self.k_stride * self.src_type.itemsize
            return PackSpec(self.src_type, self.dtype, self.group, n, self.width, stride, self.step_bytes)
        if self.fetches_to_points or (self.is_matrix and self.group == self.word):
            return None
        stride = (self.stored_taps if self.merge == 1 else 1) * self.width * self.dtype.itemsize
        return PackSpec(self.dtype, self.dtype, self.group, self.width, self.width, stride, self.step_bytes)

    def survey_spec(self) -> BrgemmSpec | None:
        """One row of A, the same at every k, times a panel or a point."""
        if (dot := self.survey) is None:
            return None
        if dot == Dot.S16:
            sums = read(0, True)
            negated = EpilogueSpec(lower([0 - sums], sums), (), S32, S32, 0)
            return BrgemmSpec(
                dot,
                m=1,
                n=self.width,
                k=self.steps,
                tile_rows=1,
                tile_columns=self.width,
                a_row_stride=0,
                a_k_stride=4,
                b_k_stride=self.step_bytes,
                b_tile_stride=0,
                epilogue=negated,
                crossed=True,
            )
        store = plain_store(dot.sum_dtype, dot.sum_dtype, 0)
        steps, tile = self.points * self.steps, 128 // dot.sum_dtype.itemsize
        return BrgemmSpec(
            dot,
            m=1,
            n=self.width,
            k=steps,
            tile_rows=1,
            tile_columns=tile,
            a_row_stride=0,
            a_k_stride=0,
            b_k_stride=self.step_bytes,
            b_tile_stride=128,
            epilogue=store,
        )
