"""Where cores put their sums, and how they store them."""

import math
from collections.abc import Callable
from operator import mul

from .._core import staging
from .._core.dtypes import S32
from .._core.kernels import EpilogueSpec, Operand, Spread, carrier, plain_store
from .._core.layout import Box
from .._core.program import Value, lower, read
from .._core.sizes import ceil_div, round_up
from .._core.staging import Tile
from .request import SHALLOW, Request

LIGHT_WINDOW = 160  # bytes
CLOSE_RUNS = 4  # in a pixel


def _stores_blocks(r: Request) -> bool:
    """Whether an epilogue can step from one block of the result to the next."""
    dst = r.problem.dst
    return dst.blocked and dst.block % r.lanes == dst.block_stride % dst.block == 0 and dst.block.bit_count() == 1


def redoes_apart(r: Request) -> bool:
    """Whether a task that redoes several groups may store only the refused ones: `out` could be an operand."""
    return r.box is not None and r.epilogue.reads_result_sized_operand


def tile(r: Request, box: Box, channels: int, *, planar: bool = False, apart: bool = False, panel: int = 0) -> Tile:
    """The result itself if cores can write it as it lies, unless they are to work `apart` from it.

    Cores that tell their `panel` can write several blocks of a blocked result at a time.
    """
    p = r.problem
    apart |= redoes_apart(r) and channels > p.oc
    fits = p.dst.planar and p.interleave[2] == 1 and not p.dst.blocked if planar else p.dst.channels_last
    if p.dst.blocked and not planar:
        own_block = channels == p.dst.block and (p.groups == 1 or channels % p.oc == 0)
        starts = (panel or 1, p.oc * (p.groups > 1))
        fits = own_block or (_stores_blocks(r) and all(at % p.dst.block == 0 for at in starts))
    if fits and not (apart or p.has_gaps or r.outgrows_lanes):
        return Tile(p.dst, False, p.interleave)
    # Finished results move as bits, and narrow ones take less room.
    raw = apart or p.has_gaps or r.epilogue.reads_result_sized_operand or p.dst.dtype.itemsize > r.sums.itemsize
    depth, height, width = map(min, map(mul, box[1:], p.interleave), p.dst.size)
    x_phases, dtype = p.interleave[2] if planar else 1, r.sums if raw else p.dst.dtype
    image = staging.buffer(
        dtype, channels, (box[0], depth, height, width), planar=planar, pitch=round_up(width, x_phases)
    )
    return Tile(image, True, p.interleave, x_phases, raw)


def streams(r: Request, tile: Tile, run: int) -> bool:
    """Whether to store past the caches: for light sums over tensors that no cache would hold.

    Only whole cache lines can be, which a `run` of channels must fill.
    """
    p, size = r.problem, r.problem.dst.dtype.itemsize
    pitch = math.gcd(p.dst.block, p.dst.block_stride, p.dst.n_stride, *p.dst.strides)
    whole_lines = run * size % 64 == pitch * size % 64 == 0
    written, products = p.dst.n * p.dst.n_stride * size, p.taps * p.ic
    light = products <= 64 and (len(p.phases) == 1 or written > r.machine.l3_bytes)  # phases stream more slowly
    # Streaming is slower than storing to L3, which only a sum that keeps the core busy meanwhile does not notice.
    busy = products * p.src.dtype.itemsize >= 24 * size
    large = r.machine.streams(r.nbytes * 3 // 2 if busy else (3 * r.nbytes - written) * 3 // 8)
    return large and whole_lines and light and not tile.staged and not r.epilogue.needs_out


def is_close(r: Request, tile: Tile, run: int) -> bool:
    """Whether runs of so many channels, pixel after pixel, can stream: memory is slow to take lone lines far apart."""
    size = r.problem.dst.dtype.itemsize
    return run * size > (128 if r.machine.needs_l1 else 64) or tile.steps[3] <= CLOSE_RUNS * max(run, 64 // size)


def streams_panels(r: Request, tile: Tile, panel: int) -> bool:
    run = math.gcd(panel, r.problem.oc)
    return streams(r, tile, run) and is_close(r, tile, run)


def store(r: Request, tile: Tile, row_stride: int, channel: Spread, compensated: bool = False) -> EpilogueSpec:
    """A core's epilogue: all of it, or into a raw tile only the compensation for the source's zero point."""
    operands = (Operand(S32, channel), Operand(S32, Spread.SCALAR)) if compensated else ()
    prologue: Callable[[Value], Value] = (lambda x: x - read(1, True) * read(2, True)) if compensated else lambda x: x
    if not tile.raw:
        spec = r.epilogue.spec(row_stride, channel=channel, prologue=prologue, driver_operands=operands)
        dst, in_blocks = tile.image, _stores_blocks(r) and not tile.staged
        return spec._replace(block=dst.block, block_stride=dst.block_stride) if in_blocks else spec
    sums = read(0, r.sums == S32)
    return EpilogueSpec(lower([prologue(sums)], sums), operands, r.sums, r.sums, row_stride)


def moved(r: Request, tile: Tile, row_stride: int, channel: Spread) -> EpilogueSpec:
    """What is left of the epilogue for the move out of a tile."""
    dtype = tile.image.dtype
    return (
        r.epilogue.spec(row_stride, channel=channel)
        if tile.raw
        else plain_store(carrier(dtype, dtype), dtype, row_stride)
    )


def may_store_twice(r: Request) -> bool:
    """Whether a box that a later phase refuses could already have overwritten what its epilogue reads."""
    return len(r.problem.phases) > 1 and r.epilogue.reads_result_sized_operand


def panels_per_task(r: Request, box: Box, panel: int) -> int:
    """Where the sum is short, a task writes whole pixels of a channels-last result, so its stores leave no gaps.

    Few boxes are better shared out by panels, unless the sum is so light that threads would fight for a pixel's lines.
    """
    p = r.problem
    short = p.dst.c_stride == 1 and p.groups == 1 and p.ic * p.oc * p.taps * 4 < r.machine.l2_bytes // 4
    light = p.taps * p.ic * p.src.dtype.itemsize <= LIGHT_WINDOW
    return ceil_div(p.oc, panel) if short and (light or r.boxes(box) >= max(16, r.machine.cores)) else 1


def prefetches(r: Request, tile: Tile) -> bool:
    """Whether brgemm should fetch each tile of the result: the CPU foresees no second tensor, nor many planes."""
    p = r.problem
    planes = tile.image.c_stride > 1 and (p.ic * p.taps > SHALLOW or not r.machine.needs_l1)
    scattered = not tile.staged and (planes or r.epilogue.reads_result_sized_operand)
    return scattered and p.pixels * p.dst.channels * p.dst.dtype.itemsize > r.machine.l2_bytes
