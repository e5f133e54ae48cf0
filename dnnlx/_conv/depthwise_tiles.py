"""The shape of the tile that a depthwise kernel keeps in registers."""

import math
from typing import NamedTuple

from .._core.dtypes import BF16, S16, S32
from .._core.sizes import ceil_div, even_part
from .._core.staging import Tile, Window
from . import results
from .depthwise_specs import Detail, staged_dtype, tallest
from .request import Request

MOST_IN_LINES = 64  # products for one sum in a tile of several lines, whose code holds them all
MOST_WOVEN = 4  # taps that the phases of one kernel span, as in brdgmm.hpp
WIDEST_STRIPS = 6  # with AVX2
FEW_PIXELS = 21  # under a tile, for which L2 is fast enough
LIGHT_TAPS = 9  # up to which a sum waits for its loads and stores


def _phases_together(r: Request) -> int:
    """Those of a stride of two along x, if they are alike: a row of the result is then written in order."""
    p = r.problem
    short = not p.has_gaps and all(phase.kernel[2] <= 3 and phase.taps for phase in p.phases)
    alike = p.interleave[2] == 2 and p.dst.size[2] % 2 == 0 and p.ic == p.dilation[2] == 1 and short
    # Phases of one tap each may lie a whole dilation apart.
    return 2 if alike and p.in_place().reach[2] <= MOST_WOVEN else 1


def _streams(r: Request) -> bool:
    return results.streams(r, Tile(r.problem.dst, False, r.problem.interleave), 2 * r.lanes)


def _needs_whole_lines(r: Request) -> bool:
    """Whether pixels share so few sets of L1 that half a line would not last until the next tile, even in a store."""
    p = r.problem
    if not _streams(r):
        return p.dst.pixel_sets <= 2
    return p.dst.pixel_sets <= (8 if p.taps > LIGHT_TAPS else 16)


def _strips(r: Request, together: int) -> int:
    """The vectors side by side in a tile across channels. Only the lightest sums can afford more than one."""
    p, halves = r.problem, r.machine.needs_l1
    if halves and p.dst.channels_last and _needs_whole_lines(r):
        return 2
    if p.ic > 1 or p.taps > LIGHT_TAPS or p.dst.blocked:
        return 1
    pairs = p.src.dtype == BF16 and p.dilation[2] == 1  # share the test for denormals as they are stored
    skips_pixels = len(p.phases) > 1 and together == 1 and not halves  # and so writes long runs of each
    wanted = 4 if skips_pixels else 2 if pairs else 1
    return min(wanted, ceil_div(p.dst.channels, r.lanes))


class _Shape(NamedTuple):
    loads: float  # for each sum. Lines come from beyond L1, which costs twice as much again
    pixels: int  # that the tile reads
    lines: int
    strips: int


def _shape(r: Request, phases: int, strips: int, lines: int) -> _Shape:
    p = r.problem
    height, width = (max(phase.kernel[axis] for phase in p.phases) for axis in (1, 2))
    read = [h * p.stride[1] + k * p.dilation[1] for h in range(lines) for k in range(height)]
    held = width * phases * max(map(read.count, read), default=0)
    free = r.machine.registers - max(held + 1 + (r.sums == S32) + (staged_dtype(r) == S16) + (p.ic > 1), 4)
    sums = phases * lines * strips  # for each row
    rows, fits = even_part(p.extent[3], min(free // sums, 16)), free > 3 * sums if lines > 1 else free >= 2 * sums
    across = len({m * p.stride[2] + t * p.dilation[2] for m in range(rows) for t in range(width)})
    loads = (len(set(read)) * (across + 2 * rows) + height * width) / (lines * rows)
    return _Shape(loads if fits else math.inf, len(set(read)) * across, lines, strips)


def is_wide_enough(r: Request, strips: int) -> bool:
    """Whether a tile that reads whole pixels in place may stream.

    With AVX2, a narrow one misses L1 in the sets of its own streaming stores, and then waits for them.
    """
    return not r.machine.needs_l1 or strips * r.problem.src.pixel_sets >= 2 * WIDEST_STRIPS


def _uncrowded(r: Request, phases: int, shape: _Shape) -> _Shape:
    """Pixels may share few sets of L1, and a wider tile reads fewer. Half a line must last until the next tile."""
    src, streams = r.problem.src, _streams(r) and is_wide_enough(r, WIDEST_STRIPS)
    held = r.machine.lines_held(src.strides[2] * src.dtype.itemsize)
    for strips in (2, 4, WIDEST_STRIPS):
        room = 0.9 * held if shape.strips == 1 else max(1.5 * held, FEW_PIXELS)
        if shape.pixels <= room and (not streams or is_wide_enough(r, shape.strips)):
            break
        if shape.strips < strips <= r.problem.dst.channels / r.lanes:
            shape = wider if (wider := _shape(r, phases, strips, 1)).loads < math.inf else shape
    return shape


def with_tile(r: Request, detail: Detail, in_place: bool) -> Detail:
    """Adds the tile that loads least for each sum. `in_place` says that it reads whole pixels of the source."""
    p, phases = r.problem, _phases_together(r)
    strips = _strips(r, phases)
    height, width = (max(phase.kernel[axis] for phase in p.phases) for axis in (1, 2))
    unrolls = height * width * p.ic <= MOST_IN_LINES and (r.machine.vnni or not detail.dot)
    if detail.byte_taps:
        return detail._replace(lines=even_part(p.extent[2], 3 if unrolls else 1))
    affordable = 4 if len(p.phases) == 1 else 2  # each phase has its own code
    most = affordable if unrolls and width <= 8 and strips < 4 else 1
    heights = {even_part(p.extent[2], n + 1) for n in range(most)}
    shapes = [_shape(r, phases, strips, lines) for lines in sorted(heights) if r.fits(2, lines)]
    shape = min(shapes, key=lambda shape: shape.loads)
    if in_place and r.machine.needs_l1 and p.ic == 1 and height * width <= LIGHT_TAPS:
        shape = _uncrowded(r, phases, shape)
    return detail._replace(lines=shape.lines, strips=shape.strips, phases=phases)


def row_strips(r: Request, rows: int, window: Window, tile: Tile, period: int) -> int:
    """A tile is tall if taps share its rows, unless those share cache sets: each term reads the same lines again."""
    whole, sets = ceil_div(period, r.lanes), window.image.row_sets
    shares_rows = rows > 1 and any(phase.kernel[1] > 1 for phase in r.problem.phases)
    usual = 1 if shares_rows else r.machine.registers // 2 // min(rows, 4) // whole * whole or 1
    crowded = sets <= 2 or (r.machine.needs_l1 and tile.image.row_sets <= 2)
    if not crowded or rows == 1 or r.sums == S32 or whole > 4:
        return usual
    return max(usual, (4 if sets == 1 else tallest(r) // 4) // whole * whole or whole)
