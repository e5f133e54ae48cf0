"""The estimates, in cycles, that all algorithms share."""

from collections.abc import Callable

from .._core import staging
from .._core.dnnlx_jit import CROSS_SPAN
from .._core.kernels import Dot
from .._core.layout import Image
from .._core.products import AMX_CALL_CYCLES, amx_step_cycles, tile_rows, uses_amx
from .._core.sizes import ceil_div
from . import lookahead
from .request import Plan, Request

CALL = 40  # from a core's loop into a kernel and back
FAR_PLANE = 25  # to start on a run from memory
CUT_ROW = 10  # and on one from the last cache
HIDING = 2  # products that take as long as a byte from memory


def in_parts(total: int, part: int, cycles: Callable[[int], float]) -> float:
    """For `total` vectors or steps, `part` at a time and then the rest."""
    whole, rest = divmod(total, part)
    return whole * cycles(part) + (cycles(rest) if rest else 0)


def packing_cycles(r: Request, packed_bytes: float, balanced: bool = False, late: bool = False) -> float:
    """Making the weights, if each call must, and the wait for large ones, which a network finds in no cache."""
    making = (0.03 if late else 0.06 + 1.7 * balanced) * r.fresh_weights
    waiting = 0.11 if r.machine.prefetches(int(packed_bytes)) else 0.06 * (packed_bytes > r.machine.l2_bytes)
    return packed_bytes * (making + waiting)


def _byte_cycles(r: Request, far: bool) -> float:
    """To read a byte from memory, the last cache or L2. Writing one takes twice as long."""
    return 1 / (16 if far else 28 if r.nbytes > 4 * r.machine.l2_bytes and not r.is_large else 48)


def _plane_cycles(r: Request, staged: Image, far: bool) -> float:
    """To start on each run of a plane. Where a box cuts the rows, each is one."""
    if staged.size[2] < r.problem.src.size[2] and r.nbytes > 4 * r.machine.l2_bytes:
        return CUT_ROW * (1 + far) * staged.n * staged.size[0] * staged.size[1]
    return FAR_PLANE * far


def with_moves(r: Request, plan: Plan, stagings: float, fetches_itself: bool = False) -> Plan:
    """Adds the moves, if each box's input is staged `stagings` times. Only products can hide a wait for memory."""
    p, window, tile, cycles = r.problem, plan.window, plan.tile, 0.0
    hides = p.pixels * p.dst.channels * p.ic * p.taps > HIDING * r.nbytes
    far_result, far_source = (r.is_large and not (hides and nbytes) for nbytes in lookahead.fetched(r, plan))
    far_source &= not fetches_itself
    if window.staged:
        image, phases = window.image, window.x_phases
        row = staging.source_move(p.src, window).cycles(r.lanes, image.channels, ceil_div(image.size[2], phases))
        row += image.channels * image.size[2] * p.src.dtype.itemsize * _byte_cycles(r, far_source) / phases
        planes = image.channels * _plane_cycles(r, image, far_source) * (p.src.c_stride > 1)
        cycles += stagings * (image.n * image.size[0] * (image.size[1] * phases * row + CALL) + 2 * CALL + planes)
    if tile.staged:
        image, phases = tile.image, tile.x_phases
        row = staging.sink_move(tile, p.dst).cycles(r.lanes, image.channels, ceil_div(image.size[2], phases))
        row += image.channels * image.size[2] * p.dst.dtype.itemsize * 2 * _byte_cycles(r, far_result) / phases
        rows = image.n * image.size[0] * image.size[1] * phases
        cycles += p.dst.channels / image.channels * (rows * row + 3 * CALL)
    return plan._replace(cycles=plan.cycles + cycles * r.boxes(plan.box))


def gemm_cycles(r: Request, dot: Dot, rows: int, vectors: int, k: float, b_load: float = 0.5) -> float:
    """For a brgemm call on one panel. `b_load` is the cost of a vector of B, which may be unaligned or in L2."""
    if uses_amx(r.machine, dot, rows):
        return k * amx_step_cycles(rows, vectors) + 1.2 * rows * vectors + AMX_CALL_CYCLES
    tiles = ceil_div(rows, tile_rows(r.machine, dot, vectors))
    sums = rows / tiles * vectors
    product = 0.75 if dot == Dot.S16 and not r.machine.vnni else 0.5
    broadcast = 0.65 if r.machine.needs_l1 else 0.5  # which AVX2 cannot fold into a product
    step = max(sums * product, rows / tiles * broadcast + vectors * min(b_load, 1), vectors * b_load, 4)
    return tiles * (k * (step + 0.03 * vectors * b_load + 0.05 * rows / tiles) + 1.2 * sums + 15) + CALL


def crossed_cycles(r: Request, rows: int, vectors: int, k: float) -> float:
    """As `gemm_cycles`, for one slice of crossed products."""
    tiles = ceil_div(rows, tile_rows(r.machine, Dot.F32, vectors, crossed=True))
    sums, loads, plain = rows / tiles * vectors, rows / tiles + vectors, k % CROSS_SPAN
    if r.machine.weaves:  # each product loads its own element of A, and a whole vector loads in two halves
        step, ending = max(0.35 * sums, 0.25 * (sums + 2 * vectors), 3), 2 * sums + 10
    else:
        step, ending = max(0.33 * sums + 0.1 * loads, 0.6 * loads, 3), 2.5 * sums + 20
    return tiles * ((k - plain) * step + plain * max(sums, loads, 8) / 2 + ending) + CALL
