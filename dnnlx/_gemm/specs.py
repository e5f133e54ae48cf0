"""Spells a plan out in bytes: the driver's loops and scratch memory, and the specs of its kernels."""

from typing import Any

from .._core.dtypes import F32, S32
from .._core.kernels import (
    BrdgmmSpec,
    BrgemmSpec,
    Dot,
    EpilogueSpec,
    Operand,
    PackSpec,
    ReorderSpec,
    Spread,
    TinyGemmSpec,
    carrier,
    plain_store,
)
from .._core.panels import Panels
from .._core.program import Value, lower, read
from .._core.sizes import ceil_div, odd_lines, part_sizes, round_up
from .orientation import Axis, Matrix
from .plan import Plan, Source
from .problem import Along

C, COLUMN_SUMS, ZERO_POINT = range(3)  # the driver's operands of the epilogue
MOST_UNROLLED = 16  # terms


def _panels(plan: Plan) -> Panels | None:
    b, k = plan.b, plan.problem.k
    if plan.source == Source.IN_PLACE:
        return None
    whole = plan.source == Source.PACKED and plan.weights  # every matrix of the stack or batch
    spreads = {Along.NOTHING: Spread.SCALAR, Along.LINES: Spread.PER_COLUMN, Along.K: Spread.PER_ROW}
    return Panels(
        *(b.dtype, plan.b_type, plan.group, b.extent, k, b.line_stride, b.k_stride, plan.panel_width),
        matrices=plan.b_form.size // max(k * b.extent, 1) if whole else b.blocks,
        matrix_stride=k * b.extent if whole else b.block_stride,
        zero_point=spreads.get(b.zero_point),
        shared_zero_point=whole,
        survey=Dot.U8S8 if plan.compensates and not plan.sums_columns else None,
    )


def _side(matrix: Matrix, step: int, staged_bytes: int) -> dict[str, int]:
    """The fields of Side in loops.pxd."""
    steps, names = ceil_div(matrix.extent, step), ("line_stride", "k_stride", "block_stride", "batch_stride")
    cut = {"extent": matrix.extent, "step": step, "steps": steps, "count": steps * matrix.blocks}
    strides = {name: getattr(matrix, name) * matrix.dtype.itemsize for name in names}
    return cut | strides | {"staged_bytes": staged_bytes}


class Specs:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.panels = plan, _panels(plan)
        blocks, self.size = plan.blocks, plan.problem.sums.itemsize
        self.packed = self.panels if plan.source == Source.PACKED else None
        staged_row = blocks.columns if plan.problem.diagonal else blocks.depth * plan.group
        staged_bytes = staged_row * plan.dot.a_dtype.itemsize
        # Long rows take an odd number of cache lines, so that those of a tile fall into different sets.
        staged_row_bytes = round_up(staged_bytes, 16) if staged_bytes <= 32 else odd_lines(staged_bytes, 64)
        self.a_row_bytes = staged_row_bytes if plan.stages_a else plan.a.line_stride * plan.a.dtype.itemsize
        self.b_size = plan.group * plan.b_type.itemsize  # of a lane
        self.staged_panel_bytes = round_up(blocks.depth * plan.panel_width * self.b_size, plan.machine.vector_bytes)
        self.partial_row_bytes = round_up(blocks.columns * self.size, 64)
        self.widths = part_sizes(plan.b.extent, blocks.columns)
        depth = min(blocks.depth * plan.group, plan.problem.k) or 1
        self.depths = depth, plan.problem.k % depth or depth  # of a piece of k, and of the last

    def loops(self, packer_scratch_bytes: int) -> dict[str, Any]:
        """The fields of Loops in loops.pxd."""
        plan, p, blocks, stages_b = self.plan, self.plan.problem, self.plan.blocks, self.plan.source == Source.STAGED
        a = _side(plan.a, blocks.rows, plan.stages_a * blocks.rows * self.a_row_bytes)
        panels = ceil_div(blocks.columns, plan.tile.columns)
        b = _side(plan.b, blocks.columns, stages_b * panels * self.staged_panel_bytes)
        if packed := self.packed:
            b["line_stride"], b["k_stride"] = packed.panel_bytes // packed.width, packed.step_bytes // plan.group
            b["batch_stride"] = packed.panels * packed.panel_bytes
        staged_b_at = round_up(blocks.terms * a["staged_bytes"], 64)
        partial_at = round_up(staged_b_at + blocks.terms * b["staged_bytes"], 64)
        partial_bytes = (plan.sums_columns + plan.suspends * blocks.rows) * self.partial_row_bytes
        packer_at = partial_at + partial_bytes
        order = p.hints.loop_order or ("nm" if blocks.columns > blocks.rows else "mn")
        return {
            "a": a,
            "b": b,
            "m": p.m,
            "k": p.k,
            "group": plan.group,
            "width": plan.panel_width,
            "row_stride": plan.row_stride,
            "depth": blocks.depth * plan.group,
            "pieces": ceil_div(plan.steps, blocks.depth),
            "terms": blocks.terms,
            "slices": blocks.slices,
            "run": plan.run,
            "stacked": plan.stacked,
            "tiny": bool(plan.tiny_rows),
            "rows_inside": order == "nm",
            "swapped": plan.swapped,
            "diagonal": p.diagonal,
            "packs_a": plan.packs_a,
            "compensates": plan.compensates,
            "sums_columns": plan.sums_columns,
            "a_row_bytes": self.a_row_bytes,
            "panel_bytes": plan.panel_width * plan.dot.b_dtype.itemsize if p.diagonal else self.staged_panel_bytes,
            "partial_row_bytes": self.partial_row_bytes,
            "partial_bytes": partial_bytes,
            "staged_b_at": staged_b_at,
            "partial_at": partial_at,
            "packer_at": packer_at,
            "scratch_bytes": round_up(packer_at + stages_b * packer_scratch_bytes, 64),
            "term_nanoseconds": plan.machine.nanoseconds(blocks.cycles, plan.dst.nbytes) / (p.batch or 1),
        }

    def axes(self) -> list[dict[str, int]]:
        """The fields of each Axis in loops.pxd; there is always one."""
        plan, packed = self.plan, self.packed

        def b_bytes(stride: int) -> int:
            if packed:
                return stride // max(packed.matrix_stride, 1) * packed.panels * packed.panel_bytes
            return stride * plan.b.dtype.itemsize

        stack = plan.stack or [Axis(1, 0, 0, 0)]
        return [axis._replace(a=axis.a * plan.a.dtype.itemsize, b=b_bytes(axis.b))._asdict() for axis in stack]

    @property
    def may_stream(self) -> bool:
        """Whether it is wanted, and every vector of an aligned result is aligned, as a narrow type's need not be."""
        plan, size = self.plan, self.plan.dst.dtype.itemsize
        starts = (plan.row_stride, plan.b.extent * (plan.b.blocks > 1))
        return bool(plan.problem.hints.non_temporal) and size >= 4 and not any(s * size % 64 for s in starts)

    def _prologue(self, x: Value) -> Value:
        plan, p = self.plan, self.plan.problem
        if plan.compensates:
            zero_point = read(1 + ZERO_POINT, True) + plan.shift if plan.a.zero_point else plan.shift
            x = x - read(1 + COLUMN_SUMS, True) * zero_point
        alpha, beta = (int(p.alpha), int(p.beta)) if p.exact_factors else (float(p.alpha), float(p.beta))
        x = x if alpha == 1 else x * alpha
        if p.c:
            c = read(1 + C, p.exact_factors)
            x = x + (c if beta == 1 else c * beta)
        return x

    def _epilogue(self, stream: bool) -> EpilogueSpec:
        plan, unused = self.plan, Operand(S32, Spread.SCALAR)
        channel, row = (Spread.PER_COLUMN, Spread.PER_ROW)[:: -1 if plan.channels_are_rows else 1]
        operands = (
            Operand(plan.c_type, Spread.FULL) if plan.problem.c else unused,
            Operand(S32, Spread.PER_COLUMN) if plan.compensates else unused,
            Operand(S32, Spread.PER_ROW) if plan.compensates and plan.a.zero_point == Along.LINES else unused,
        )
        return plan.problem.epilogue.spec(
            plan.row_stride, channel=channel, row=row, prologue=self._prologue, driver_operands=operands, stream=stream
        )

    def _b_fields(self) -> dict[str, Any]:
        plan = self.plan
        if not self.panels:
            return {"b_k_stride": plan.b.k_stride * self.b_size, "b_tile_stride": plan.tile.columns * self.b_size}
        return {
            "b_k_stride": self.panels.step_bytes,
            "b_tile_stride": self.packed.panel_bytes if self.packed else self.staged_panel_bytes,
            "b_padded": plan.panel_width == plan.tile.columns,
        }

    def kernel(self, n: int, stream: bool = False) -> BrgemmSpec | BrdgmmSpec | TinyGemmSpec:
        """For a block of n columns."""
        plan, p, a, b, blocks = self.plan, self.plan.problem, self.plan.a, self.plan.b, self.plan.blocks
        m = 0 if p.skips_rows or p.masks_rows or a.extent % blocks.rows else blocks.rows
        partial_stride, epilogue = plan.suspends * self.partial_row_bytes, self._epilogue(stream)
        stack: dict[str, Any] = {f"{name}_stack_stride": self.axes()[0][name] for name in ("a", "b", "dst")}
        if plan.tiny_rows:
            strides = a.line_stride, a.k_stride, b.k_stride, b.line_stride
            return TinyGemmSpec(a.dtype, b.dtype, m, n, p.k, *strides, plan.tiny_rows, epilogue, **stack)
        if p.diagonal:
            b_type = plan.dot.b_dtype if self.panels else b.dtype
            strips = plan.tile.columns // plan.lanes
            return BrdgmmSpec(
                plan.a_type, b_type, m, n, self.a_row_bytes, epilogue, strips=strips, partial_stride=partial_stride
            )
        k = 0 if plan.steps % blocks.depth else min(blocks.depth, plan.steps)
        # While a piece of a panel serves all the tiles of rows, the next piece is fetched.
        fetched = ceil_div(plan.tile.columns * self.b_size, ceil_div(blocks.rows, plan.tile.rows))
        return BrgemmSpec(
            dot=plan.dot,
            m=m,
            n=n,
            k=k,
            tile_rows=plan.tile.rows,
            tile_columns=plan.tile.columns,
            a_row_stride=self.a_row_bytes,
            a_k_stride=plan.group * plan.a_type.itemsize * (1 if plan.stages_a else a.k_stride),
            **self._b_fields(),
            epilogue=epilogue,
            offsets=True,
            partial_stride=partial_stride,
            prefetch_bytes=plan.far_panels * fetched,
            prefetch_dst=plan.far_dst if p.hints.prefetch is None else p.hints.prefetch,
            batch_unroll=min(p.hints.unroll_batch or 1, MOST_UNROLLED),
            fold=plan.tile.fold if plan.tile.folds(n, plan.lanes) else 1,
            last_bytes=plan.last_bytes,
            a_type=F32 if plan.a_type == plan.dot.a_dtype else plan.a_type,
            b_type=F32 if plan.b_type == plan.dot.b_dtype else plan.b_type,
            **(stack if plan.stacked else {}),
        )

    def column_adder(self, n: int) -> BrgemmSpec | None:
        """A row of ones times B."""
        if not self.plan.sums_columns:
            return None
        shape, store = (1, n, 0, 1, self.plan.tile.columns), plain_store(S32, S32, 0)
        return BrgemmSpec(self.plan.dot, *shape, 0, 0, **self._b_fields(), epilogue=store, partial_stride=4)

    def a_stager(self, depth: int) -> PackSpec | ReorderSpec | None:
        plan, a, dtype = self.plan, self.plan.a, self.plan.dot.a_dtype
        if not plan.stages_a:
            return None
        if plan.packs_a:
            width = round_up(depth, min(plan.machine.vector_bytes, self.a_row_bytes) // dtype.itemsize)
            return PackSpec(a.dtype, dtype, 1, depth, width, a.line_stride * a.dtype.itemsize, self.a_row_bytes)
        lanes = carrier(a.dtype, dtype)
        x = value = read(0, lanes == S32)
        operands: tuple[Operand, ...] = ()
        if plan.shift:
            value = x + plan.shift
        elif a.zero_point and not plan.compensates:
            spread = {Along.NOTHING: Spread.SCALAR, Along.LINES: Spread.PER_ROW, Along.K: Spread.PER_COLUMN}
            value, operands = x - read(1, lanes == S32), (Operand(S32, spread[a.zero_point]),)
        store = EpilogueSpec(lower([value], x), operands, lanes, dtype, self.a_row_bytes // dtype.itemsize)
        return ReorderSpec(a.dtype, a.line_stride, a.k_stride, store)

    def slice_adder(self) -> ReorderSpec:
        """Adds one slice's sums to another's."""
        sums, stride = self.plan.problem.sums, self.partial_row_bytes // self.size
        x = read(0, sums == S32)
        program = lower([x + read(1, sums == S32)], x)
        return ReorderSpec(sums, stride, 1, EpilogueSpec(program, (Operand(sums, Spread.FULL),), sums, sums, stride))
