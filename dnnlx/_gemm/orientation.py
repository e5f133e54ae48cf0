"""Reads a problem's strides, and turns it the way that suits the kernels."""

import math
from typing import NamedTuple

from .._core.arrays import TensorDesc
from .._core.dtypes import NATIVE, S32, DType, readable
from .._core.epilogue import Reach
from .problem import Along, Problem


class Matrix(NamedTuple):
    """An operand as lines (rows of A, columns of B) that run along k, stored in `blocks` of `extent` lines.

    Strides are in elements.
    """

    dtype: DType
    extent: int
    line_stride: int
    k_stride: int
    zero_point: Along
    blocks: int = 1
    block_stride: int = 0
    batch_stride: int = 0


class Axis(NamedTuple):
    """Of the stack, with its strides in elements."""

    extent: int
    a: int
    b: int
    dst: int


def _stored(desc: TensorDesc, sums: DType) -> TensorDesc:
    """The form in which the driver gets an operand: as it is, unless no kernel reads its type."""
    dtype = desc.dtype if desc.dtype in NATIVE else readable(desc.dtype, sums)
    return desc if dtype == desc.dtype else desc.stored_as(dtype)


def _matrix(form: TensorDesc, line_axes: range, k_axis: int | None, zero_point: Along, batched: bool) -> Matrix:
    axes = [(form.shape[axis], form.strides[axis]) for axis in line_axes if form.shape[axis] != 1] or [(1, 1)]
    (blocks, block_stride), (extent, line_stride) = axes if len(axes) == 2 else ((1, 0), axes[0])
    if block_stride == extent * line_stride:
        blocks, extent = 1, blocks * extent
    k_stride = 1 if k_axis is None or form.shape[k_axis] == 1 else form.strides[k_axis]
    batch_stride = form.strides[0] if batched else 0
    return Matrix(form.dtype, extent, line_stride, k_stride, zero_point, blocks, block_stride, batch_stride)


def _matrices(p: Problem, a: TensorDesc, b: TensorDesc) -> tuple[Matrix, Matrix]:
    if p.batch is None:
        rows, columns = range(a.ndim)[-2:-1], range(1, b.ndim)[-1:]
        b_k: int | None = max(b.ndim - 2, 0)
    else:
        rows, columns = range(1, a.ndim - 1), range(2 - p.diagonal, b.ndim)
        b_k = None if p.diagonal else 1
    batched = p.batch is not None
    return _matrix(a, rows, a.ndim - 1, p.a_zero_point, batched), _matrix(b, columns, b_k, p.b_zero_point, batched)


def _stack(p: Problem, a: TensorDesc, b: TensorDesc, dst: TensorDesc) -> list[Axis]:
    """The innermost axis comes first, and axes that continue one another are merged."""

    def stride(form: TensorDesc, back: int) -> int:
        axis = form.ndim - 3 - back
        return form.strides[axis] if axis >= 0 and form.shape[axis] > 1 else 0

    axes: list[Axis] = []
    for back, extent in enumerate(reversed(p.stack)):
        axis = Axis(extent, stride(a, back), stride(b, back), dst.strides[len(p.stack) - 1 - back])
        if axes and axis[1:] == tuple(axes[-1].extent * inner for inner in axes[-1][1:]):
            axes[-1] = axes[-1]._replace(extent=axes[-1].extent * extent)
        elif extent != 1:
            axes.append(axis)
    return axes


class Orientation:
    """A and B are as kernels see them: if `swapped`, they compute the transposed product, from b and a.

    Kernels store rows and fill their vectors along them, so `dst` is the given `out` only if its rows are contiguous.
    """

    def __init__(self, problem: Problem, lanes: int, weights: bool) -> None:
        self.problem, self.lanes, self.weights = problem, lanes, weights
        p, result = problem, problem.epilogue.dst
        self.a_form = _stored(p.a, p.sums)
        self.b_form = _stored(p.b.stored_as(order=range(p.b.ndim)) if weights else p.b, p.sums)
        self.a, self.b = _matrices(p, self.a_form, self.b_form)
        has_rows, has_columns = p.a.ndim > 1, p.b.ndim > 1
        row_axis = len(p.stack) if has_rows and p.m > 1 else None
        column_axis = result.ndim - 1 if has_columns and p.n > 1 else None
        self.dst = p.out if p.out and not p.out.repeats and column_axis is not None else result
        by_columns = row_axis is not None and column_axis is not None and self.dst.strides[row_axis] == 1
        self.swapped = self._should_swap(by_columns)
        if self.swapped:
            self.a, self.b, row_axis, column_axis = self.b, self.a, column_axis, row_axis
        if column_axis is not None and self.dst.strides[column_axis] != 1:
            others = (axis for axis in range(result.ndim) if axis != column_axis)
            self.dst = TensorDesc(result.shape, result.dtype, (*others, column_axis))
        self.row_stride = 0 if row_axis is None else self.dst.strides[row_axis]
        self.channels_are_rows = self.swapped != (has_rows and not has_columns)
        stack = _stack(p, self.a_form, self.b_form, self.dst)
        self.stack = [axis._replace(a=axis.b, b=axis.a) for axis in stack] if self.swapped else stack
        self._join_stack_to_rows()

    def _should_swap(self, out_is_column_major: bool) -> bool:
        p = self.problem
        if p.sums == S32 or p.diagonal or p.skips_rows or p.masks_rows or self.weights:
            return False
        small, large = (self.a, self.b) if p.m < p.n else (self.b, self.a)
        if p.batch is None and small.extent <= self.lanes and min(large.extent, p.k) >= 4 * self.lanes:
            # Transposing a small result costs less than transposing a large operand, or than leaving lanes idle.
            return (large.line_stride == 1) == (large is self.a)
        return out_is_column_major

    def _join_stack_to_rows(self) -> None:
        """Matrices of A that meet the same B and follow one another are the rows of one."""
        by_row = Reach.CHANNEL if self.channels_are_rows else Reach.ROW
        varies = self.a.zero_point == Along.LINES or any(s.reach == by_row for s in self.problem.epilogue.slots)
        if not self.stack or self.stack[0].b or varies or not self.dst.size:
            return
        axis, m = self.stack[0], self.a.extent
        if m == 1 or (axis.a, axis.dst) == (m * self.a.line_stride, m * self.row_stride):
            self.a = self.a._replace(extent=m * axis.extent, line_stride=axis.a // m)
            self.row_stride, self.stack = axis.dst // m, self.stack[1:]

    @property
    def copies(self) -> int:
        return math.prod(axis.extent for axis in self.stack)
