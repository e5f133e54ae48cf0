"""Chooses the dot instruction, what is read in place and what is staged, and the blocks."""

from enum import IntEnum

from .._core.cpu import Machine, l1_sets
from .._core.dnnlx_jit import PAGE
from .._core.dtypes import BF16, F16, F64, NATIVE, S8, S32, DType, is_integer, readable
from .._core.epilogue import Reach
from .._core.kernels import Dot
from .._core.panels import STREAMS, can_pack
from .._core.products import choose_dot, tile_rows
from .._core.sizes import ceil_div, round_up
from .blocking import (
    FAR_ROW_CYCLES,
    LONGEST_RUN,
    NEAR_ROW_CYCLES,
    WIDEST_TILE,
    Blocks,
    Tile,
    Work,
    choose_blocks,
    choose_tile,
)
from .orientation import Orientation
from .problem import Along, BrgemmHints, Problem

SHIFT = 128  # makes s8 data u8
PACK_AHEAD_ROWS = 512  # from this many rows of A on, a plain B is packed once rather than by each task
PAIRING_ROWS = 5  # of A, that repay interleaving the rows of a plain bfloat16 B
FEW_ROWS = 2  # tiles of A, which repay no copy of B: kernels read it as it is, and widen narrow types
STACK_CYCLES = 20000  # of small matrices in one task
PACK_CYCLES, COPY_CYCLES, TRANSPOSE_CYCLES = 3, 2, 5  # to stage a vector, or if it is not packed each of its group
LAST_CACHE_SHARE = 12  # times L2: what weights can expect to keep of the last cache
FEW_TILES = 48  # of rows, whose work does not hide the fetching of their weights from main memory
STREAMING_ROWS = 6  # so few leave the core time to ask for the weights ahead by itself
TINY_TEMPORARIES = 5  # registers


class Source(IntEnum):
    """Where kernels find B."""

    IN_PLACE = 0
    STAGED = 1  # each task packs its block
    PACKED = 2  # all of it, before the tasks start


class Plan(Orientation):
    """An operand is "far" if its rows lie pages apart and outside L2."""

    stages_a = far_b_rows = far_panels = far_dst = False
    source = Source.IN_PLACE
    shift = 0
    compensates = False  # the epilogue subtracts A's zero point and shift, times the sums of B's columns

    def __init__(self, machine: Machine, problem: Problem, weights: bool) -> None:
        super().__init__(problem, machine.lanes(problem.sums), weights)
        self.machine, self.dot = machine, self._dot(machine)
        self.b_type = self.dot.b_dtype  # as kernels read it
        self.group = 1 if problem.diagonal else self.dot.group
        self.steps = ceil_div(problem.k, self.group)
        self.tiny_rows = self._tiny_rows()
        if self.tiny_rows:
            m, cycles = self.a.extent, self.copies * (ceil_div(self.a.extent, self.tiny_rows) + 1) * problem.k
            self.tile, self.blocks = Tile(m, self.lanes), Blocks(m, self.b.extent, 1, self.steps, 1, cycles)
        elif self.dst.size:
            self._choose_blocks(self._read_diagonals() if problem.diagonal else self._read_matrices(True))
            if self.last_bytes and self.blocks.depth < self.steps:
                self._choose_blocks(self._read_matrices(False))
            self._follow_hints()

    def _dot(self, machine: Machine) -> Dot:
        p, a, b = self.problem, self.a, self.b
        if p.diagonal:
            return Dot.S16 if p.sums == S32 else Dot.F64 if p.sums == F64 else Dot.F32
        offset = a.zero_point != Along.ABSENT or a.dtype == S8
        wide = b.zero_point != Along.ABSENT or a.zero_point == Along.K or (offset and p.skips_rows)
        staged_k = p.k + p.k % 2 * (p.k > 1)  # staging pads an odd k
        dot = choose_dot(machine, a.dtype, b.dtype, p.sums, staged_k, p.fpmath, wide)
        if dot == Dot.BF16 and (a.zero_point or b.zero_point or (a.extent < PAIRING_ROWS and not self.weights)):
            return Dot.F32
        return dot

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
            or p.k + p.epilogue.spec(0).program.slots + TINY_TEMPORARIES > self.machine.registers
        ):
            return 0
        adjacent = self.row_stride == b.extent and not any(
            slot.reach in (Reach.CHANNEL, Reach.ROW) for slot in p.epilogue.slots
        )
        rows = min(lanes // b.extent, (lanes - a_span) // a.line_stride + 1, a.extent) if adjacent else 1
        brgemm_reads_them = a.dtype == b.dtype == p.sums and b.line_stride == 1
        return 0 if rows == 1 and brgemm_reads_them else rows

    def _read_diagonals(self) -> int:
        """As `_read_matrices`; the brdgmm kernel widens every type itself."""
        self.tile = Tile(8, WIDEST_TILE * self.lanes)
        self.stages_a = bool(self.a.zero_point) or self.a.k_stride != 1
        self.source = Source.STAGED if self.b.zero_point or self.b.line_stride != 1 else Source.IN_PLACE
        return LONGEST_RUN // 8

    def _read_matrices(self, may_mask: bool) -> int:
        """Chooses the tile and where A and B are read. Returns the most steps that a kernel call should take."""
        p, a, b, size = self.problem, self.a, self.b, self.problem.sums.itemsize
        if self.dot == Dot.U8S8:
            self.shift = SHIFT * (a.dtype == S8)
            self.compensates = bool(p.k and (self.shift or a.zero_point))
        self.stages_a = (
            a.dtype != self.dot.a_dtype
            or (bool(a.zero_point) and not self.compensates)
            or (self.group > 1 and a.k_stride != 1)
        )
        self.tile = self._tile()
        one_column = b.extent == 1 and self.tile.fold == self.lanes <= p.k // 4 and self.machine.isa != "portable"
        if one_column and self.dot == Dot.F32 and a.dtype in (F16, BF16):  # kernels widen it
            self.stages_a = bool(a.zero_point) or a.k_stride != 1
        few_rows = a.extent <= FEW_ROWS * self.tile.rows and self.tile.fold == 1 and self.machine.isa != "portable"
        far_bytes = self.dot == Dot.S16 and b.dtype == S8 and self.b_form.nbytes > self.machine.l2_bytes // 2
        if (far_bytes or (self.dot == Dot.F32 and b.dtype in (F16, BF16))) and not b.zero_point and few_rows:
            self.b_type = b.dtype
        if p.k % self.group:
            masks = may_mask and self.machine.has("avx512") and self.tile.fold == 1 and not self.tile.is_amx
            self.stages_a |= not masks
        room = self.machine.l2_bytes // 4
        deepest = min(
            room // (self.panel_width * size), LONGEST_RUN * (self.tile.fold if b.extent <= self.lanes else 1)
        )
        depth = min(self.steps, deepest) * self.group
        far_a, far_b = (abs(m.k_stride) * depth * m.dtype.itemsize > room for m in (a, b))
        self.stages_a |= far_a and b.extent > 2 * self.tile.columns
        far_b &= abs(b.k_stride) > self.tile.columns
        step = b.k_stride * b.dtype.itemsize
        crowded_b = self.machine.needs_l1 and l1_sets(step) <= 16 and depth > self.machine.lines_held(step)
        self.source = self._source(far_b or crowded_b)
        self.far_b_rows = far_b and b.line_stride == 1 and self.source != Source.PACKED
        if not self.far_b_rows:
            return deepest
        if self.source == Source.IN_PLACE:
            return min(STREAMS, self.machine.lines_held(step))
        return min(deepest, max(STREAMS, 4 * a.extent))  # and so wide

    def _tile(self) -> Tile:
        a, b = self.a, self.b
        one_cache_set = not self.stages_a and l1_sets(a.line_stride * a.dtype.itemsize) == 1
        most_rows, may_fold = 8 if one_cache_set else a.extent, self.stages_a or a.k_stride == 1
        batch = self.problem.batch or 1
        return choose_tile(
            self.machine, self.dot, a.extent, b.extent, self.steps, batch, most_rows, may_fold, self.weights
        )

    def _source(self, far: bool) -> Source:
        b = self.b
        readable = self.group == 1 and b.dtype == self.b_type and b.line_stride == 1 and not b.zero_point
        one_b = self.problem.batch is None and not any(axis.b for axis in self.stack)
        if readable and not far and not (self.weights and b.extent > self.tile.columns):
            return Source.IN_PLACE
        if self.weights or (one_b and self.a.extent * self.copies >= PACK_AHEAD_ROWS):
            return Source.PACKED
        return Source.IN_PLACE if readable and self.a.extent <= FEW_ROWS * self.tile.rows else Source.STAGED

    def _choose_blocks(self, deepest: int) -> None:
        p, a, b, l2_bytes = self.problem, self.a, self.b, self.machine.l2_bytes
        a_cycles = PACK_CYCLES if self.packs_a else self.group * (COPY_CYCLES if a.k_stride == 1 else TRANSPOSE_CYCLES)
        b_cycles = PACK_CYCLES
        if b.line_stride != 1 or b.zero_point or not can_pack(b.dtype, self.b_type):
            b_cycles += self.group * (COPY_CYCLES if b.line_stride == 1 else TRANSPOSE_CYCLES)
        self.far_dst = self.dst.nbytes > l2_bytes and b.extent > 4 * self.tile.columns
        # With AVX2 a tile may end within a cache line, which must stay in L1 until the next panel.
        row_bytes = self.row_stride * self.dst.dtype.itemsize * self.machine.needs_l1
        crowded_dst = row_bytes > 0 and l1_sets(row_bytes) == 1
        open_rows = self.tile.rows if crowded_dst else STREAMS // 2 if row_bytes >= PAGE // 2 else STREAMS
        if self.source == Source.STAGED:  # low blocks stage B often, which pays only if L2 would lose those lines too
            held = self.machine.lines_held_in_l2(row_bytes or 64)
            open_rows = held if held <= 8 and self.tile.columns * self.dst.dtype.itemsize % 64 else a.extent
        large_b = self.source != Source.PACKED and b.line_stride == 1 and self.b_form.nbytes > l2_bytes // 2
        work = Work(
            m=a.extent,
            n=b.extent,
            steps=max(self.steps, 1),
            batch=p.batch or 1,
            copies=self.copies * a.blocks * b.blocks,
            lanes=self.lanes,
            tile=self.tile,
            deepest=deepest,
            a_staging=self.stages_a * a_cycles,
            b_staging=(self.source == Source.STAGED) * b_cycles,
            b_row_cycles=self.group * (FAR_ROW_CYCLES if self.far_b_rows else large_b * NEAR_ROW_CYCLES),
            dst_row_cycles=(self.far_dst or crowded_dst) * FAR_ROW_CYCLES,
            open_rows=open_rows,
            diagonal=p.diagonal,
        )
        self.blocks = choose_blocks(self.machine, work)
        long_rows = p.diagonal and not self.stages_a and b.extent * a.dtype.itemsize >= PAGE // 4
        if long_rows and self.source == Source.IN_PLACE and self.blocks.slices == 1:
            # brdgmm's tiles are one vector wide, so a tall one opens more streams than prefetchers follow.
            self.blocks = self.blocks._replace(rows=min(a.extent, 2), columns=min(b.extent, PAGE))
        tiles = ceil_div(a.extent, self.tile.rows)
        overflow = self.b_form.size * self.b_type.itemsize / (LAST_CACHE_SHARE * l2_bytes)
        self.far_panels = (
            self.source == Source.PACKED
            and p.batch is None
            and not self.stages_a
            and (overflow > 1 if tiles > 1 else overflow > 1.5 and a.extent > STREAMING_ROWS)
            and tiles <= FEW_TILES
        )
        if self.far_panels:  # tasks then read B from start to end, which kernels can prefetch
            self.blocks = self.blocks._replace(rows=a.extent, columns=min(self.tile.columns, b.extent))

    def _follow_hints(self) -> None:
        """They come last, and leave the order of the sum, and so its bits, as it is."""
        hints, (rows, columns), blocks = self.problem.hints, self.tile[:2], self.blocks
        if self.machine.has("amx") and self.dot == Dot.BF16:
            hints = BrgemmHints()  # sizes decide between tiles and vectors, which round differently
        if hints.tile_columns:
            columns = min(ceil_div(hints.tile_columns, self.lanes), WIDEST_TILE) * self.lanes
        rows = min(hints.tile_rows or rows, tile_rows(self.machine, self.dot, columns // self.lanes))
        self.tile = self.tile._replace(rows=rows, columns=columns)
        self.blocks = Blocks(
            min(hints.block_rows or blocks.rows, self.a.extent),
            min(round_up(hints.block_columns or blocks.columns, columns), self.b.extent),
            *blocks[2:],
        )

    @property
    def a_type(self) -> DType:
        """As kernels read it."""
        return self.dot.a_dtype if self.stages_a else self.a.dtype

    @property
    def last_bytes(self) -> int:
        """Of a partial group of k that kernels read in place; staging would fill it up."""
        return 0 if self.stages_a else self.problem.k % self.group * self.a.dtype.itemsize

    @property
    def packs_a(self) -> bool:
        """Whether the pack kernel can stage A."""
        a = self.a
        as_is = self.compensates or (not a.zero_point and can_pack(a.dtype, self.dot.a_dtype))
        return self.stages_a and as_is and a.k_stride == 1 and not self.problem.diagonal

    @property
    def sums_columns(self) -> bool:
        """Whether tasks add up B's columns themselves; a packed matrix brings its own sums."""
        return self.compensates and not (self.source == Source.PACKED and self.problem.batch is None)

    @property
    def panel_width(self) -> int:
        """A fold reads a B of few columns fastest if its rows are adjacent."""
        return self.b.extent if self.tile.fold > 1 and self.b.extent < self.lanes else self.tile.columns

    @property
    def suspends(self) -> bool:
        """Whether a sum can take more than one kernel call. A batch can grow from call to call."""
        return self.problem.batch is not None or self.blocks.depth < self.steps or self.blocks.slices > 1

    @property
    def run(self) -> int:
        """How many matrices of the stack a task takes."""
        whole = self.blocks[:3] == (self.a.extent, self.b.extent, 1)
        return ceil_div(STACK_CYCLES * self.copies, int(self.blocks.cycles)) if whole and self.stack else 1

    @property
    def stacked(self) -> bool:
        """Whether one kernel call can take them all."""
        in_place = not self.stages_a and self.source != Source.STAGED and self.group == 1
        return self.run > 1 and in_place and not self.suspends

    @property
    def algorithm(self) -> str:
        if self.tiny_rows:
            return "tiny_gemm"
        return f"{'brdgmm' if self.problem.diagonal else 'brgemm'}_{self.dot.name.lower()}"

    @property
    def c_type(self) -> DType:
        assert self.problem.c
        dtype = self.problem.c.dtype
        if self.problem.exact_factors:
            return dtype if dtype in NATIVE and is_integer(dtype) else S32
        return readable(dtype, self.problem.epilogue.real)
