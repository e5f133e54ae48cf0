"""From a problem to the loops that driver.pyx runs and the kernels that they call."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

from .._core.arrays import TensorDesc
from .._core.cpu import Machine
from .._core.dtypes import F64, NATIVE, S8, S16, S32, DType, is_integer, readable
from .._core.epilogue import Reach
from .._core.kernels import (
    BrdgmmSpec,
    BrgemmSpec,
    Dot,
    EpilogueSpec,
    Operand,
    ReorderSpec,
    Spread,
    TinyGemmSpec,
    carrier,
    choose_dot,
    plain_store,
    tile_rows,
)
from .._core.panels import Panels, ceil_div, round_up
from .._core.program import Value, lower, read
from .blocking import (
    FAR_ROW_CYCLES,
    LONGEST_RUN,
    STREAMS,
    WIDEST_TILE,
    Blocks,
    Tile,
    Work,
    choose_blocks,
    choose_tile,
    last_columns,
)
from .problem import Along, Problem

C, COLUMN_SUMS, ZERO_POINT = range(3)  # the driver's operands of the epilogue; as in driver.pxd
SHIFT = 128  # makes s8 data u8
PACK_AHEAD_ROWS = 512  # from this many rows of A on, a plain B is packed once rather than by each task
PAIRING_ROWS = 5  # of A, that repay interleaving the rows of a plain bfloat16 B
STACK_CYCLES = 20000  # of small matrices in one task
MOST_UNROLLED = 16
TINY_TEMPORARIES = 5  # registers
LAST_CACHE_SHARE = 12  # times L2: what weights can expect to keep of the last cache
FEW_TILES = 48
PAGE = 4096


class Source(IntEnum):
    """Where kernels find B."""

    IN_PLACE = 0
    STAGED = 1  # each task packs its block
    PACKED = 2  # all of it, before the tasks start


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


class Plan:
    """A and B are as the kernel sees them: if `swapped`, it computes the transposed product from b and a."""

    def __init__(self, machine: Machine, problem: Problem, weights: bool) -> None:
        self.machine, self.problem, self.weights = machine, problem, weights
        p = problem
        b = p.b.stored_as(order=range(p.b.ndim)) if weights else p.b
        self.a_form, self.b_form = _stored(p.a, p.sums), _stored(b, p.sums)
        self.lanes = machine.lanes(p.sums)
        self._orient()
        self._choose_arithmetic()
        self.tiny_rows, self.far_rows, self.far_dst = self._tiny_rows(), False, False
        if self.tiny_rows:
            self._choose_tiny()
        elif self.dst.size:
            self._choose_sources()
            self._choose_blocks()

    def _orient(self) -> None:
        """Kernels store rows, and fill their vectors along them."""
        p, result = self.problem, self.problem.epilogue.dst
        a, b = _matrices(p, self.a_form, self.b_form)
        has_rows = p.batch is not None or p.a.ndim > 1
        has_columns = p.batch is not None or p.b.ndim > 1
        row_axis = len(p.stack) if has_rows and p.m > 1 else None
        column_axis = result.ndim - 1 if has_columns and p.n > 1 else None
        given = p.out if p.out and not p.out.repeats and column_axis is not None else result
        may_swap = not (p.sums == S32 or p.diagonal or p.skips_rows or p.masks_rows or self.weights)
        by_columns = row_axis is not None and column_axis is not None and given.strides[row_axis] == 1
        small, large = (a, b) if p.m < p.n else (b, a)
        # Transposing a small result costs less than transposing a large operand, or than leaving lanes idle.
        skinny = p.batch is None and small.extent <= self.lanes and min(large.extent, p.k) >= 4 * self.lanes
        self.swapped = may_swap and (large.line_stride == 1) == (large is a) if skinny else may_swap and by_columns
        if self.swapped:
            a, b, row_axis, column_axis = b, a, column_axis, row_axis
        self.dst = given
        if column_axis is not None and given.strides[column_axis] != 1:
            others = (axis for axis in range(result.ndim) if axis != column_axis)
            self.dst = TensorDesc(result.shape, result.dtype, (*others, column_axis))
        self.row_stride = 0 if row_axis is None else self.dst.strides[row_axis]
        self.channels_are_rows = self.swapped != (has_rows and not has_columns)
        stack = _stack(p, self.a_form, self.b_form, self.dst)
        self.a, self.b, self.stack = a, b, [s._replace(a=s.b, b=s.a) for s in stack] if self.swapped else stack
        self._fold_stack()

    def _fold_stack(self) -> None:
        """Matrices of A that meet the same B and follow one another are the rows of one."""
        by_row = Reach.CHANNEL if self.channels_are_rows else Reach.ROW
        varies = self.a.zero_point == Along.LINES or any(s.reach == by_row for s in self.problem.epilogue.slots)
        if not self.stack or self.stack[0].b or varies or not self.dst.size:
            return
        axis, m = self.stack[0], self.a.extent
        if m == 1 or (axis.a, axis.dst) == (m * self.a.line_stride, m * self.row_stride):
            self.a = self.a._replace(extent=m * axis.extent, line_stride=axis.a // m)
            self.row_stride, self.stack = axis.dst // m, self.stack[1:]

    def _choose_arithmetic(self) -> None:
        p, a, b = self.problem, self.a, self.b
        if p.diagonal:
            self.dot = Dot.S16 if p.sums == S32 else Dot.F64 if p.sums == F64 else Dot.F32
        else:
            offset = a.zero_point != Along.ABSENT or a.dtype == S8
            wide = b.zero_point != Along.ABSENT or a.zero_point == Along.K or (offset and p.skips_rows)
            self.dot = choose_dot(self.machine, a.dtype, b.dtype, p.sums, p.k, p.fpmath, wide)
        if self.dot == Dot.BF16 and a.extent < PAIRING_ROWS and not self.weights:
            self.dot = Dot.F32
        self.group = 1 if p.diagonal else self.dot.group
        self.steps = ceil_div(p.k, self.group)
        self.shift = SHIFT if self.dot == Dot.U8S8 and a.dtype == S8 else 0
        self.compensates = self.dot == Dot.U8S8 and bool(p.k and (self.shift or a.zero_point))

    def _tiny_rows(self) -> int:
        """How many rows would share a vector in the kernel for stacks of tiny matrices; 0 where brgemm is better."""
        p, a, b, lanes = self.problem, self.a, self.b, self.lanes
        a_span, b_span = (p.k - 1) * a.k_stride + 1, (b.extent - 1) * b.line_stride + 1
        if (
            not (self.stack and self.dst.size and p.k and self.machine.isa != "portable")
            or (a.zero_point or b.zero_point)
            or min(a.line_stride, a.k_stride, b.line_stride, b.k_stride) < 1
            or max(a_span, b_span, a.extent) > lanes
            or readable(a.dtype, p.sums) != a.dtype
            or readable(b.dtype, p.sums) != b.dtype
            or p.k + self._bare_epilogue().program.slots + TINY_TEMPORARIES > self.machine.registers
        ):
            return 0
        adjacent = self.row_stride == b.extent and not any(
            slot.reach in (Reach.CHANNEL, Reach.ROW) for slot in p.epilogue.slots
        )
        rows = min(lanes // b.extent, (lanes - a_span) // a.line_stride + 1, a.extent) if adjacent else 1
        brgemm_reads_them = a.dtype == b.dtype == p.sums and b.line_stride == 1
        return 0 if rows == 1 and brgemm_reads_them else rows

    def _choose_tiny(self) -> None:
        m, k = self.a.extent, self.problem.k
        self.stages_a, self.source, self.compensates, self.shift = False, Source.IN_PLACE, False, 0
        self.tile = Tile(m, self.lanes)
        self.blocks = Blocks(m, self.b.extent, 1, self.steps, 1, self.copies * (ceil_div(m, self.tiny_rows) + 1) * k)

    def _choose_sources(self) -> None:
        p, a, b, size = self.problem, self.a, self.b, self.problem.sums.itemsize
        if p.diagonal:
            self.tile = Tile(8, WIDEST_TILE * self.lanes)
            self.stages_a = bool(a.zero_point) or a.k_stride != 1
            self.source = Source.STAGED if b.zero_point or b.line_stride != 1 else Source.IN_PLACE
            self.deepest = LONGEST_RUN // 8
            return
        self.stages_a = (
            a.dtype != self.dot.a_dtype
            or (bool(a.zero_point) and not self.compensates)
            or (self.group > 1 and (a.k_stride != 1 or p.k % self.group != 0))
        )
        one_cache_set = not self.stages_a and a.line_stride * a.dtype.itemsize % PAGE == 0
        self.tile = choose_tile(
            *(self.machine, self.dot, a.extent, b.extent, self.steps, p.batch or 1),
            most_rows=8 if one_cache_set else a.extent,
            may_fold=self.stages_a or a.k_stride == 1,
        )
        room = self.machine.l2_bytes // 4
        self.deepest = min(
            room // (self.panel_width * size), LONGEST_RUN * (self.tile.fold if b.extent <= self.lanes else 1)
        )
        depth = min(self.steps, self.deepest)
        if self.group == 1 and abs(a.k_stride) * depth * size > room and b.extent > 2 * self.tile.columns:
            self.stages_a = True
        readable_b = self.group == 1 and b.dtype == self.dot.b_dtype and b.line_stride == 1 and not b.zero_point
        scattered = (
            abs(b.k_stride) * depth * b.dtype.itemsize * self.group > room and abs(b.k_stride) > self.tile.columns
        )
        one_b = p.batch is None and not any(axis.b for axis in self.stack)
        if readable_b and not scattered and not (self.weights and b.extent > self.tile.columns):
            self.source = Source.IN_PLACE
        elif self.weights or (one_b and a.extent * self.copies >= PACK_AHEAD_ROWS):
            self.source = Source.PACKED
        elif readable_b and a.extent <= 2 * self.tile.rows:
            self.source, self.deepest = Source.IN_PLACE, STREAMS
        else:
            self.source = Source.STAGED
        self.far_rows = scattered and b.line_stride == 1 and self.source != Source.PACKED
        if self.far_rows:  # shallow blocks can be wide
            self.deepest = min(self.deepest, max(STREAMS, 4 * a.extent))

    @property
    def copies(self) -> int:
        return math.prod(axis.extent for axis in self.stack)

    @property
    def sums_columns(self) -> bool:
        """Whether tasks add up B's columns themselves; a packed matrix brings its own sums."""
        return self.compensates and not (self.source == Source.PACKED and self.problem.batch is None)

    def _choose_blocks(self) -> None:
        p, a, b = self.problem, self.a, self.b
        a_staging = self.stages_a * self.group * (2 if a.k_stride == 1 else 5)
        b_staging = (self.source == Source.STAGED) * self.group * ((2 if b.line_stride == 1 else 5) + (self.group > 1))
        self.far_dst = self.dst.nbytes > self.machine.l2_bytes and b.extent > 4 * self.tile.columns
        copies = self.copies * a.blocks * b.blocks
        work = Work(
            *(a.extent, b.extent, max(self.steps, 1), p.batch or 1, copies, self.lanes, self.tile, self.deepest),
            *(
                a_staging,
                b_staging,
                self.far_rows * self.group * FAR_ROW_CYCLES,
                self.far_dst * FAR_ROW_CYCLES,
                not self.sums_columns,
                p.diagonal,
            ),
        )
        self.blocks = choose_blocks(self.machine, work)
        if self._far_panels:
            self.blocks = self.blocks._replace(rows=a.extent, columns=min(self.tile.columns, b.extent))
        self._follow_hints()

    def _follow_hints(self) -> None:
        """They come last, and leave the order of the sum, and so its bits, as it is."""
        hints, (rows, columns, fold), blocks = self.problem.hints, self.tile, self.blocks
        if hints.tile_columns:
            columns = min(ceil_div(hints.tile_columns, self.lanes), WIDEST_TILE) * self.lanes
        rows = min(hints.tile_rows or rows, tile_rows(self.machine, self.dot, columns // self.lanes))
        self.tile = Tile(rows, columns, fold)
        self.blocks = Blocks(
            min(hints.block_rows or blocks.rows, self.a.extent),
            min(round_up(hints.block_columns or blocks.columns, columns), self.b.extent),
            *blocks[2:],
        )

    @property
    def run(self) -> int:
        """How many matrices of the stack a task takes."""
        whole = self.blocks[:3] == (self.a.extent, self.b.extent, 1)
        return ceil_div(STACK_CYCLES * self.copies, int(self.blocks.cycles)) if whole and self.stack else 1

    @property
    def stacked(self) -> bool:
        """Whether one kernel call can take them all."""
        in_place = not self.stages_a and self.source != Source.STAGED and self.group == 1
        return self.run > 1 and in_place and not self._suspends

    @property
    def algorithm(self) -> str:
        if self.tiny_rows:
            return "tiny_gemm"
        return f"{'brdgmm' if self.problem.diagonal else 'brgemm'}_{self.dot.name.lower()}"

    # Sizes in bytes of what a task keeps in its scratch memory.

    @property
    def staged_type(self) -> DType:
        return S16 if self.dot == Dot.S16 else self.dot.a_dtype

    @property
    def staged_row_bytes(self) -> int:
        """An odd number of cache lines, so that the rows of a tile fall into different sets."""
        steps = self.blocks.columns if self.problem.diagonal else self.blocks.depth * self.group
        return (ceil_div(steps * self.staged_type.itemsize, 64) | 1) * 64

    @property
    def panel_width(self) -> int:
        """A fold reads a B of few columns fastest if its rows are adjacent."""
        return self.b.extent if self.tile.fold > 1 and self.b.extent < self.lanes else self.tile.columns

    @property
    def staged_panel_bytes(self) -> int:
        return round_up(self.blocks.depth * self.panel_width * self.problem.sums.itemsize, self.machine.vector_bytes)

    @property
    def partial_row_bytes(self) -> int:
        return round_up(self.blocks.columns * self.problem.sums.itemsize, 64)

    @property
    def a_row_bytes(self) -> int:
        return self.staged_row_bytes if self.stages_a else self.a.line_stride * self.a.dtype.itemsize

    def panels(self) -> Panels | None:
        p, b = self.problem, self.b
        if self.source == Source.IN_PLACE:
            return None
        whole = self.source == Source.PACKED and self.weights
        spreads = {Along.NOTHING: Spread.SCALAR, Along.LINES: Spread.PER_COLUMN, Along.K: Spread.PER_ROW}
        return Panels(
            *(b.dtype, self.dot.b_dtype, self.group, b.extent, p.k, b.line_stride, b.k_stride, self.panel_width),
            matrices=self.b_form.size // max(p.k * b.extent, 1) if whole else b.blocks,
            matrix_stride=p.k * b.extent if whole else b.block_stride,
            zero_point=spreads.get(b.zero_point),
            shared_zero_point=whole,
            survey=Dot.U8S8 if self.compensates and not self.sums_columns else None,
        )

    def loops(self, packer_scratch_bytes: int) -> dict[str, Any]:
        """The fields of Loops in driver.pxd."""
        p, blocks, panels = self.problem, self.blocks, self.panels()
        a, b = self._side(self.a, blocks.rows), self._side(self.b, blocks.columns)
        a["staged_bytes"] = self.stages_a * blocks.rows * self.staged_row_bytes
        b["staged_bytes"] = (self.source == Source.STAGED) * ceil_div(blocks.columns, self.tile.columns)
        b["staged_bytes"] *= self.staged_panel_bytes
        if panels and self.source == Source.PACKED:
            b["line_stride"], b["k_stride"] = panels.panel_bytes // panels.width, panels.step_bytes // self.group
            b["batch_stride"] = panels.panels * panels.panel_bytes
        partial_bytes = blocks.rows * self.partial_row_bytes
        staged_b_at = blocks.terms * a["staged_bytes"]
        partial_at = staged_b_at + blocks.terms * b["staged_bytes"]
        sums_at = partial_at + partial_bytes * self._suspends
        packer_at = sums_at + self.partial_row_bytes * self.sums_columns
        order = p.hints.loop_order or ("nm" if blocks.columns >= blocks.rows else "mn")
        return {
            **dict(a=a, b=b, m=p.m, k=p.k, group=self.group, width=self.panel_width, row_stride=self.row_stride),
            **dict(depth=blocks.depth * self.group, pieces=ceil_div(self.steps, blocks.depth), terms=blocks.terms),
            **dict(
                slices=blocks.slices,
                run=self.run,
                rows_at_once=STREAMS if self.far_rows else panels.fetch_depth if panels else 0,
                stacked=self.stacked,
                tiny=bool(self.tiny_rows),
            ),
            **dict(rows_inside=order == "nm", swapped=self.swapped, diagonal=p.diagonal, a_row_bytes=self.a_row_bytes),
            **dict(compensates=self.compensates, sums_columns=self.sums_columns, staged_size=self.staged_type.itemsize),
            **dict(panel_bytes=self.staged_panel_bytes, partial_row_bytes=self.partial_row_bytes),
            **dict(staged_b_at=staged_b_at, partial_at=partial_at, sums_at=sums_at, packer_at=packer_at),
            **dict(scratch_bytes=round_up(packer_at + packer_scratch_bytes, 64), partial_bytes=partial_bytes),
            "term_nanoseconds": self.machine.nanoseconds(blocks.cycles) / (p.batch or 1),
        }

    @staticmethod
    def _side(matrix: Matrix, step: int) -> dict[str, int]:
        names, steps = ("line_stride", "k_stride", "block_stride", "batch_stride"), ceil_div(matrix.extent, step)
        strides = {name: getattr(matrix, name) * matrix.dtype.itemsize for name in names}
        return {"extent": matrix.extent, "step": step, "steps": steps, "count": steps * matrix.blocks, **strides}

    def axes(self) -> list[dict[str, int]]:
        """The fields of each Axis in driver.pxd; there is always one."""

        def b_bytes(stride: int) -> int:
            if (panels := self.panels()) and self.source == Source.PACKED:
                return stride // max(panels.matrix_stride, 1) * panels.panels * panels.panel_bytes
            return stride * self.b.dtype.itemsize

        stack = self.stack or [Axis(1, 0, 0, 0)]
        return [axis._replace(a=axis.a * self.a.dtype.itemsize, b=b_bytes(axis.b))._asdict() for axis in stack]

    @property
    def _suspends(self) -> bool:
        """Whether a sum can take more than one kernel call. A batch can grow from call to call."""
        return self.problem.batch is not None or self.blocks.depth < self.steps or self.blocks.slices > 1

    # Kernels.

    @property
    def c_type(self) -> DType:
        assert self.problem.c
        dtype = self.problem.c.dtype
        if self.problem.exact_factors:
            return dtype if dtype in NATIVE and is_integer(dtype) else S32
        return readable(dtype, self.problem.epilogue.real)

    def _prologue(self, x: Value) -> Value:
        p = self.problem
        if self.compensates:
            zero_point = read(1 + ZERO_POINT, True) + self.shift if self.a.zero_point else self.shift
            x = x - read(1 + COLUMN_SUMS, True) * zero_point
        alpha, beta = (int(p.alpha), int(p.beta)) if p.exact_factors else (float(p.alpha), float(p.beta))
        x = x if alpha == 1 else x * alpha
        if p.c:
            c = read(1 + C, p.exact_factors)
            x = x + (c if beta == 1 else c * beta)
        return x

    def _bare_epilogue(self) -> EpilogueSpec:
        """Where nothing comes before the user's steps."""
        return self.problem.epilogue.spec(self.row_stride, **self._spreads)

    @property
    def _spreads(self) -> dict[str, Any]:
        channel, row = (Spread.PER_COLUMN, Spread.PER_ROW)[:: -1 if self.channels_are_rows else 1]
        return {"channel": channel, "row": row}

    def _epilogue(self, stream: bool) -> EpilogueSpec:
        p = self.problem
        unused = Operand(S32, Spread.SCALAR)
        operands = (
            Operand(self.c_type, Spread.FULL) if p.c else unused,
            Operand(S32, Spread.PER_COLUMN) if self.compensates else unused,
            Operand(S32, Spread.PER_ROW) if self.compensates and self.a.zero_point == Along.LINES else unused,
        )
        return p.epilogue.spec(
            self.row_stride, **self._spreads, prologue=self._prologue, driver_operands=operands, stream=stream
        )

    @property
    def widths(self) -> tuple[int, int]:
        """Of a block of columns, and of the last."""
        return self.blocks.columns, self.b.extent % self.blocks.columns or self.blocks.columns

    @property
    def may_stream(self) -> bool:
        """Whether every vector of an aligned result is aligned, and it is wanted."""
        size = self.dst.dtype.itemsize
        starts = (self.row_stride, self.b.extent * (self.b.blocks > 1), *(axis.dst for axis in self.stack))
        return bool(self.problem.hints.non_temporal) and not any(start * size % 64 for start in starts)

    @property
    def _b_padded(self) -> bool:
        return self.source != Source.IN_PLACE and self.panel_width == self.tile.columns

    def _b_strides(self) -> tuple[int, int]:
        """Between steps of k, and between tiles."""
        size, panels = self.problem.sums.itemsize, self.panels()
        if not panels:
            return self.b.k_stride * size, self.tile.columns * size
        return panels.step_bytes, panels.panel_bytes if self.source == Source.PACKED else self.staged_panel_bytes

    def _prefetch_lines(self) -> int:
        """While a piece of a panel serves all row tiles, the next piece is fetched: these lines every four steps."""
        tiles = ceil_div(self.blocks.rows, self.tile.rows)
        return ceil_div(4 * self.tile.columns * self.problem.sums.itemsize // 64, tiles) if self._far_panels else 0

    @property
    def _far_panels(self) -> bool:
        """Whether packed weights come from main memory, and the rows that share them are too few to hide that."""
        tiles = ceil_div(self.a.extent, self.tile.rows)
        large = self.b_form.size * self.dot.b_dtype.itemsize > LAST_CACHE_SHARE * self.machine.l2_bytes
        plain = self.source == Source.PACKED and self.problem.batch is None and not self.stages_a
        return plain and large and 1 < tiles <= FEW_TILES

    def kernel(self, n: int, stream: bool = False) -> BrgemmSpec | BrdgmmSpec | TinyGemmSpec:
        p, blocks, size = self.problem, self.blocks, self.problem.sums.itemsize
        m = 0 if p.skips_rows or p.masks_rows or self.a.extent % blocks.rows else blocks.rows
        partial_stride, epilogue = self.partial_row_bytes * self._suspends, self._epilogue(stream)
        stack: dict[str, Any] = {f"{name}_stack_stride": self.axes()[0][name] for name in ("a", "b", "dst")}
        if self.tiny_rows:
            a, b = self.a, self.b
            strides = a.line_stride, a.k_stride, b.k_stride, b.line_stride
            return TinyGemmSpec(a.dtype, b.dtype, m, n, p.k, *strides, self.tiny_rows, epilogue, **stack)
        if p.diagonal:
            a_type = self.staged_type if self.stages_a else self.a.dtype
            b_type = self.dot.b_dtype if self.source == Source.STAGED else self.b.dtype
            return BrdgmmSpec(a_type, b_type, m, n, self.a_row_bytes, epilogue, partial_stride=partial_stride)
        k = 0 if self.steps % blocks.depth else min(blocks.depth, self.steps)
        a_k_stride = size if self.stages_a else self.a.k_stride * size
        return BrgemmSpec(
            *(self.dot, m, n, k, *self.tile[:2], self.a_row_bytes, a_k_stride, *self._b_strides(), epilogue),
            b_padded=self._b_padded,
            offsets=True,
            partial_stride=partial_stride,
            prefetch_dst=self.far_dst if p.hints.prefetch is None else p.hints.prefetch,
            prefetch_lines=self._prefetch_lines(),
            batch_unroll=min(p.hints.unroll_batch or 1, MOST_UNROLLED),
            fold=self.tile.fold if last_columns(n, self.lanes) == last_columns(self.b.extent, self.lanes) else 1,
            **(stack if self.stacked else {}),
        )

    def column_adder(self, n: int) -> BrgemmSpec | None:
        """A row of ones times B."""
        if not self.sums_columns:
            return None
        strides, store = self._b_strides(), plain_store(S32, S32, 0)
        return BrgemmSpec(
            self.dot, 1, n, 0, 1, self.tile.columns, 0, 0, *strides, store, self._b_padded, partial_stride=4
        )

    def a_stager(self) -> ReorderSpec | None:
        if not self.stages_a:
            return None
        a, dtype, lanes = self.a, self.staged_type, carrier(self.a.dtype, self.staged_type)
        x = value = read(0, lanes == S32)
        operands: tuple[Operand, ...] = ()
        if self.shift:
            value = x + self.shift
        elif a.zero_point and not self.compensates:
            spread = {Along.NOTHING: Spread.SCALAR, Along.LINES: Spread.PER_ROW, Along.K: Spread.PER_COLUMN}
            value, operands = x - read(1, lanes == S32), (Operand(S32, spread[a.zero_point]),)
        store = EpilogueSpec(lower([value], x), operands, lanes, dtype, self.staged_row_bytes // dtype.itemsize)
        return ReorderSpec(a.dtype, a.line_stride, a.k_stride, store)

    def slice_adder(self) -> ReorderSpec | None:
        """Adds one slice's sums to another's."""
        if self.blocks.slices == 1:
            return None
        sums, stride = self.problem.sums, self.partial_row_bytes // self.problem.sums.itemsize
        x = read(0, sums == S32)
        program = lower([x + read(1, sums == S32)], x)
        return ReorderSpec(sums, stride, 1, EpilogueSpec(program, (Operand(sums, Spread.FULL),), sums, sums, stride))
