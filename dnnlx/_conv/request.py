"""What a plan is asked for and what it answers, with the estimates that all algorithms share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core import kernels
from .._core.cpu import Machine
from .._core.dtypes import F64, S8, S32, DType
from .._core.epilogue import Epilogue, Reach
from .._core.kernels import Dot, EpilogueSpec, Operand, Spread, tile_rows
from .._core.panels import Panels, ceil_div, even_part
from .._core.program import Value, lower, read
from . import staging
from .arrangements import JoinPhases
from .problem import Box, Phase, Problem
from .staging import Tile, Window

MANY_CHANNELS = 16  # in and out; below this "auto" keeps the direct sum and its exact zeros
WANTED_TASKS = 128  # enough for many threads, and for few to finish together
SMALLEST_TASK = 12000  # cycles
LARGER_THAN_CACHE = 20 << 20  # bytes read and written
MANY_PHASES = 16  # beyond which each picks its taps out before packing, which would read them all
FAR_PLANE = 25  # cycles to start on a run from memory
CALL = 40  # cycles from a core's loop into a kernel and back


class Request(NamedTuple):
    problem: Problem
    machine: Machine
    epilogue: Epilogue
    w_dtype: DType
    fpmath: str = "strict"
    fresh_weights: bool = False  # they are packed on every call
    src_zero_point: Spread | None = None
    weight_zero_point: Spread | None = None
    skip_padding: bool = False  # a weight is not finite, so it must never meet a padding zero
    aligned: bool = True  # the result starts on a cache line
    box: Box | None = None  # these boxes, and one group at a time, to redo what Winograd's guard refused
    most_pixels: int = 1 << 62  # in a box, and
    most_vectors: int = 1 << 62  # in a panel: they cut a job finer for a machine with many cores

    @property
    def sums(self) -> DType:
        return self.epilogue.sums

    @property
    def lanes(self) -> int:
        return self.machine.lanes(self.sums)

    @property
    def offsets_bytes(self) -> bool:
        """Whether products of unsigned bytes need a correction, because some other byte stands for zero."""
        return self.src_zero_point is not None or self.problem.src.dtype == S8

    @property
    def reads_result_sized_operand(self) -> bool:
        return any(slot.reach in (Reach.FULL, Reach.PREVIOUS) for slot in self.epilogue.slots)

    def panels(self, phase: Phase, dtype: DType, group: int, width: int, **more: Any) -> Panels:
        p, taps, arrange = self.problem, phase.taps, None
        many_phases = len(p.phases) > MANY_PHASES and p.groups == 1 < p.ic * p.oc
        if taps and (p.joined > 1 or many_phases):
            arrange = JoinPhases(taps, p.joined, p.dst.blocked)
            p, taps = p._replace(stored_taps=len(taps)), tuple(range(len(taps)))
        form: dict[str, Any] = {"columns": p.oc, "depth": p.ic, "matrices": p.groups, **p.weight_strides()}
        form |= {"arrange": arrange, "stored_taps": p.stored_taps, "taps": taps, **more}
        return Panels(self.w_dtype, dtype, group, width=width, zero_point=self.weight_zero_point, **form)

    def multiplies_padding(self, window: Window) -> bool:
        """Whether float weights meet zeros of padding, which only finite ones may."""
        return self.sums != S32 and window.padded and self.problem.padding_mode == "zeros"

    def packing_cycles(self, packed_bytes: float, balanced: bool = False) -> float:
        """Making the weights, if each call must, and the wait for large ones, which a network finds in no cache."""
        return packed_bytes * (
            (0.06 + 1.1 * balanced) * self.fresh_weights + 0.06 * (packed_bytes > self.machine.l2_bytes)
        )

    def task_pixels(self, cycles_per_pixel: float) -> int:
        """The pixels of a task that is small enough to share the job out well, and large enough to be worth it."""
        task = max(self.problem.pixels * cycles_per_pixel / WANTED_TASKS, SMALLEST_TASK)
        return max(int(task / cycles_per_pixel), 1)

    def fit(self, pixels: int, unit: Box = (1, 1, 1, 1)) -> Box:
        """A box of about `pixels`, in whole units, that cuts the output evenly and takes whole rows first."""
        if self.box:
            return self.box
        box, room = [], max(min(pixels, self.most_pixels) // math.prod(unit), 1)
        for extent, step in zip(self.problem.extent[::-1], unit[::-1], strict=True):
            size = even_part(extent, room * step, step)
            box.append(min(size, extent))
            room = max(room // (size // step), 1)
        return (box[3], box[2], box[1], box[0])

    def boxes(self, box: Box) -> int:
        return math.prod(map(ceil_div, self.problem.extent, box))

    def widest(self, vectors: int) -> int:
        """The most vectors in a panel, given what 32 registers would allow."""
        fitting = vectors if self.machine.registers > 16 else 3
        return min(ceil_div(self.problem.oc, self.lanes), fitting, self.most_vectors)

    def tasks(self, plan: "Plan") -> int:
        panels = self.problem.groups * ceil_div(self.problem.oc, plan.panel)
        return self.boxes(plan.box) * ceil_div(panels, plan.per_task)

    def readers(self, box: Box, parts: int) -> int:
        """How many cores prepare the same input, if each box and group has so many tasks."""
        return min(ceil_div(self.machine.cores, self.boxes(box) * self.problem.groups), parts)

    def tile(self, box: Box, channels: int, planar: bool, apart: bool = False, panel: int = 0) -> Tile:
        """The result itself if cores can write it as it lies, unless they are to work `apart` from it.

        Cores that tell their `panel` can write several blocks of a blocked result at a time.
        """
        p = self.problem
        fits = p.dst.planar and p.interleave[2] == 1 and not p.dst.blocked if planar else p.dst.channels_last
        if p.dst.blocked and not planar:
            own_block = channels == p.dst.block and (p.groups == 1 or channels % p.oc == 0)
            starts = (panel or 1, p.oc * (p.groups > 1))
            fits = own_block or (self._stores_blocks and all(at % p.dst.block == 0 for at in starts))
        if fits and not apart and not p.has_gaps and (p.dst.dtype == F64) <= (self.sums == F64):
            return Tile(p.dst, False, p.interleave)
        return staging.tile(p, box, self.sums, channels, planar)

    @property
    def _stores_blocks(self) -> bool:
        """Whether an epilogue can step from one block of the result to the next."""
        dst = self.problem.dst
        return dst.blocked and dst.block % self.lanes == 0 and dst.block.bit_count() == 1

    @property
    def nbytes(self) -> int:
        """Read and written, without the weights."""
        images = (self.problem.src, self.problem.dst)
        return sum(i.n * i.channels * math.prod(i.size) * i.dtype.itemsize for i in images)

    @property
    def is_large(self) -> bool:
        return self.nbytes > LARGER_THAN_CACHE

    def streams(self, tile: Tile) -> bool:
        """Whether to store past the caches: for light sums over tensors that no cache would hold."""
        p = self.problem
        whole_lines = p.dst.dtype == self.sums and p.dst.block * self.sums.itemsize % 64 == 0 and self.aligned
        beyond_l3 = p.dst.n * p.dst.n_stride * p.dst.dtype.itemsize > self.machine.l3_bytes
        light = p.taps * p.ic <= 64 and (len(p.phases) == 1 or beyond_l3)  # phases stream more slowly
        return self.is_large and whole_lines and light and not tile.staged and not self.epilogue.needs_out

    @property
    def _bytes_per_cycle(self) -> int:
        """At which a move reads; it writes at half that."""
        return 16 if self.is_large else 28 if self.nbytes > 4 * self.machine.l2_bytes else 48

    def moving_cycles(self, box: Box, window: Window, tile: Tile, stagings: float) -> float:
        """For the whole job, if each box's input is staged `stagings` times. No arithmetic hides a move's bytes."""
        p, cycles = self.problem, 0.0
        if window.staged:
            image, phases = window.image, window.x_phases
            row = staging.source_move(p.src, window).cycles(self.lanes, image.channels, ceil_div(image.size[2], phases))
            row += image.channels * image.size[2] * p.src.dtype.itemsize / self._bytes_per_cycle / phases
            planes = FAR_PLANE * image.channels * (p.src.c_stride > 1 and self.is_large)
            cycles += stagings * (image.n * image.size[0] * (image.size[1] * phases * row + CALL) + 2 * CALL + planes)
        if tile.staged:
            image, phases = tile.image, tile.x_phases
            row = staging.sink_move(tile, p.dst).cycles(self.lanes, image.channels, ceil_div(image.size[2], phases))
            row += image.channels * image.size[2] * p.dst.dtype.itemsize * 2 / self._bytes_per_cycle / phases
            rows = image.n * image.size[0] * image.size[1] * phases
            cycles += p.dst.channels / image.channels * (rows * row + 3 * CALL)
        return cycles * self.boxes(box)

    def gemm_cycles(self, dot: Dot, rows: int, vectors: int, k: float, b_load: float = 0.5) -> float:
        """For a brgemm call on one panel. `b_load` is the cost of a vector of B, which may be unaligned or in L2."""
        if kernels.uses_amx(self.machine, dot, rows):
            return k * kernels.amx_step_cycles(rows, vectors) + 1.2 * rows * vectors + kernels.AMX_CALL_CYCLES
        tiles = ceil_div(rows, tile_rows(self.machine, dot, vectors))
        sums = rows / tiles * vectors
        product = 0.75 if dot == Dot.S16 and not self.machine.vnni else 0.5
        step = max(sums * product, rows / tiles / 2 + vectors * min(b_load, 1), vectors * b_load, 4)
        return tiles * (k * (step + 0.03 * vectors * b_load + 0.05 * rows / tiles) + 1.2 * sums + 15) + CALL

    def store(self, tile: Tile, row_stride: int, channel: Spread, compensated: bool = False) -> EpilogueSpec:
        """A core's epilogue: all of it, or into a tile only the compensation for the source's zero point."""
        operands = (Operand(S32, channel), Operand(S32, Spread.SCALAR)) if compensated else ()
        prologue: Callable[[Value], Value] = (
            (lambda x: x - read(1, True) * read(2, True)) if compensated else lambda x: x
        )
        if not tile.staged:
            spec = self.epilogue.spec(row_stride, channel=channel, prologue=prologue, driver_operands=operands)
            dst = tile.image
            return spec._replace(block=dst.block, block_stride=dst.block_stride) if self._stores_blocks else spec
        sums = read(0, self.sums == S32)
        return EpilogueSpec(lower([prologue(sums)], sums), operands, self.sums, self.sums, row_stride)


class Plan(NamedTuple):
    """A task is one box and `per_task` panels: each group's output channels are cut into panels of `panel`."""

    name: str
    cycles: float
    box: Box
    window: Window
    tile: Tile
    panel: int
    per_task: int
    core: Callable[["Request", "Plan", Phase], Any]  # makes the core of a phase
    detail: Any  # for `core`
    compensated: bool = False  # cores multiply unsigned bytes and correct for the zero point afterwards
    streams: bool = False  # needs an aligned result
    repeats_channels: int = 0  # kernels see a row of this many pixels as one, so per-channel operands must repeat
    guarded: bool = False  # a core may refuse a box
    flushes: bool = False  # its products would lose denormals, so a call must look for them
