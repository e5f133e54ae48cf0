"""Convolution into a few channels: multiply first, and shift afterwards.

Each input pixel is multiplied by the weights of all taps at once, so that a load of it serves many products. An output
is then the sum of one product from each pixel of its window. Neighbouring boxes both multiply the pixels they share.

Vectors run across a pixel's products or, for a planar source, along its rows, which are staged with their padding.
"""

import math
from collections.abc import Iterator

from .._core import staging
from .._core.dtypes import S32
from .._core.kernels import Dot
from .._core.layout import Box
from .._core.products import choose_dot
from .._core.sizes import ceil_div, even_part
from .._core.staging import Window
from . import results
from .costs import CALL, FAR_PLANE, gemm_cycles, in_parts, packing_cycles, with_moves
from .direct_specs import LONGEST_SUM
from .request import MANY_CHANNELS, Plan, Request
from .shifted_specs import Detail, column_count, make_core, products_window

MOST_COLUMNS = 256  # products of one pixel
MARGIN = 1.1  # the direct plans measure better than is estimated
HEIGHTS = (4, 8, 16)  # of a box, in units of the rows that it shares


def _box(r: Request, base: Window, height: int) -> Box:
    """A plane of its products stays in L2."""
    p, columns = r.problem, column_count(r)
    depth, rows = (even_part(p.extent[1 + axis], height * (base.reach[axis] - 1)) for axis in (0, 1))
    fitting = r.machine.l2_bytes // 2 // (columns * r.sums.itemsize)
    shared_out = r.task_pixels(columns * p.ic / r.lanes / 2)
    least = rows * min(p.extent[3], 16 * height * base.reach[2])
    return r.fit(depth * min(max(shared_out, least), fitting), (1, depth, rows, 1))


def _piece(r: Request, dot: Dot, spanned: Box, least: int) -> Box:
    pixels = max(r.machine.l2_bytes // 8 // (r.problem.ic * dot.a_dtype.itemsize), least)
    width = min(even_part(spanned[3], pixels, r.lanes), spanned[3])
    return (1, 1, even_part(spanned[2], pixels // width), width)


def _across_products(r: Request, dot: Dot, spanned: Box) -> tuple[Detail, float]:
    """With a pixel's cycles. A last short vector is folded if the others make whole tiles, and else shared by rows."""
    p, piece, reading = r.problem, _piece(r, dot, spanned, 48), staging.pointwise(r.problem.src)
    if not p.src.channels_last or p.src.dtype != dot.a_dtype:
        reading = staging.staged(reading, piece, dot.a_dtype, p.ic)
    whole, rest = divmod(column_count(r), r.lanes)
    widths = range(2, 4 if r.machine.needs_l1 else 5)
    vectors = next((v for v in reversed(widths) if whole % v == 0 < whole), 1 + (column_count(r) > 1.5 * r.lanes))
    row = in_parts(whole + (rest > 0), vectors, lambda v: gemm_cycles(r, dot, piece[3], v, p.ic // dot.group, 1))
    saving = (0.5 if whole % vectors == 0 else 0.3) * (0 < rest <= r.lanes // 2) / (whole + 1)
    return Detail(dot, False, vectors, piece, reading), row * (1 - saving) / piece[3]


def _along_rows(r: Request, dot: Dot, spanned: Box) -> tuple[Detail, float]:
    p, piece, vectors = r.problem, _piece(r, dot, spanned, 18 * r.lanes), 2 if r.machine.needs_l1 else 4
    image, pixels = staging.buffer(dot.a_dtype, p.ic, piece, planar=True), math.prod(piece)
    reading = staging.pointwise(p.src)._replace(image=image, staged=True, padded=True)
    cycles = in_parts(
        ceil_div(pixels, r.lanes), vectors, lambda v: gemm_cycles(r, dot, column_count(r), v, p.ic) - CALL
    )
    runs = p.ic * (1 if piece[3] >= p.src.size[2] else piece[2])
    return Detail(dot, True, vectors, piece, reading), (cycles + CALL + runs * FAR_PLANE) / pixels


def _plan(r: Request, base: Window, box: Box, along_rows: bool) -> Plan:
    p, columns = r.problem, column_count(r)
    dot = choose_dot(r.machine, p.src.dtype, r.w_dtype, r.sums, 1 if along_rows else p.ic, r.fpmath)
    shared = (0, *(reach - 1 for reach in base.reach))
    sizes = [p.src.n, *p.src.size]
    if along_rows:  # the padding of a plane is multiplied too
        sizes[2:] = (p.extent[axis] + shared[axis] for axis in (2, 3))
    n, z, y, x = (min(count + more, size) for count, more, size in zip(box, shared, sizes, strict=True))
    detail, cycles = (_along_rows if along_rows else _across_products)(r, dot, (n, z, y, x))
    seams = (ceil_div(extent, count) - 1 for extent, count in zip(p.extent, box, strict=True))
    multiplied = math.prod(size + count * more for size, count, more in zip(sizes, seams, shared, strict=True))
    adding = (p.taps + 4 * len(p.phases)) * (1.5 * p.oc / r.lanes if along_rows else 1)
    cycles = MARGIN * multiplied * (cycles + columns / r.lanes) + p.pixels * (adding + len(p.phases) * CALL / box[3])
    weight_bytes = columns * p.ic * dot.b_dtype.itemsize
    cycles += packing_cycles(r, weight_bytes) + r.fresh_weights * (10 * columns * p.ic + 10000)  # NumPy permutes them
    tile = results.tile(r, box, p.oc, planar=along_rows)
    plan = Plan("direct_shifted", cycles, box, detail.reading, tile, p.oc, 1, make_core, detail)
    plan = with_moves(r, plan, multiplied / math.prod(detail.piece) / r.boxes(box), fetches_itself=True)
    return plan._replace(window=base, flushes=r.flushes(dot), packing=r.packing(weight_bytes, box))


def _applies(r: Request) -> bool:
    p = r.problem
    plain = p.groups == 1 and p.stride == (1, 1, 1) and (p.padding_mode == "zeros" or not p.pads())
    return plain and r.sums != S32 and p.taps > 0 and column_count(r) <= MOST_COLUMNS and p.ic <= LONGEST_SUM


def _is_promising(r: Request) -> bool:
    p = r.problem
    return p.oc <= r.lanes and p.ic >= MANY_CHANNELS and p.taps > 1


def candidates(r: Request) -> Iterator[Plan]:
    p = r.problem
    if r.box or not (_is_promising(r) and _applies(r)):
        return
    base, along_rows = p.in_place(), p.src.planar and not r.skip_padding
    for box in dict.fromkeys(_box(r, base, height) for height in HEIGHTS):
        plan = _plan(r, base, box, along_rows)
        if staging.staged_bytes(products_window(r, plan)) <= staging.MOST_SCRATCH // 2:
            yield plan
