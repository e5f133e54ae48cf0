"""The plain sum on channels-first planes where they lie, with the vectors along the rows (row_dots.hpp)."""

import math
from collections.abc import Iterator
from functools import partial

from ..._core.dtypes import F32
from ..._core.kernels import RowDotsSpec
from ..._core.panels import ceil_div, even_part, part_sizes
from ..costs import CALL
from ..request import Request
from . import reading, split
from .cores import DirectCore, byte_steps
from .direct import Calls
from .reading import Reader, dy_problem
from .split import Plan, Sums

COLUMNS, PANEL = 4, 64  # of a tile and of a call


def candidates(r: Request) -> Iterator[Plan]:
    p, tall = r.problem, (r.machine.registers - 1) // (COLUMNS + 1)
    planar = all(image.planar and not image.blocked for image in (p.src, p.dst))
    if not (planar and p.stride[2] == 1 and r.sums == F32 and r.machine.has("avx2")) or p.ic == p.oc == 1:
        return
    readers = [Reader(r, q) for q in (p, dy_problem(p))]
    sums = Sums(F32, p.groups, p.ic, p.oc, p.taps, even_part(p.oc, PANEL, r.lanes))
    box = r.fit(r.machine.l1_bytes // (4 * (tall + COLUMNS + 1)), (1, 1, 1, r.lanes))  # a tile's rows stay in L1
    rows, vectors = math.prod(box[:3]), ceil_div(box[3], r.lanes)
    load = 0.5 if p.taps == 1 and p.extent[3] % r.lanes == 0 else 1.3  # others straddle cache lines
    for part in split.parts(sums, r.lanes, 16, 128):
        tiles, (ic, oc) = ceil_div(part.ic, tall), part.channels(sums)
        products, loads = part.ic / tiles * COLUMNS, part.ic / tiles + COLUMNS
        step = max(0.56 * products, load * loads, 4) + 0.25 * loads * (p.src.dtype != F32)
        columns = part.groups * ceil_div(part.oc(sums), COLUMNS)
        cycles = p.taps * (columns * tiles * (rows * (vectors * step + 4) + 2 * products) + part.panels * CALL)
        cycles += columns * rows * vectors * 3 + readers[0].cycles(box, ic) + readers[1].cycles(box, oc)
        cycles *= r.boxes(box) * part.count(sums)
        yield Plan("direct_rows", r, sums, part, box, cycles, partial(reading.windows, readers), _core)


def _core(plan: Plan) -> DirectCore:
    p, sums = plan.request.problem, plan.sums
    spec = RowDotsSpec(p.src.dtype, p.dst.dtype, 0, byte_steps(p.src)[4], byte_steps(p.dst)[4], 4 * sums.panel)
    totals = [spec._replace(n=n, c_stride=0) for n in part_sizes(sums.oc, plan.part.oc(sums))]
    calls = Calls([spec._replace(n=n) for n in sums.widths], totals)
    return DirectCore(plan, plan.x, plan.dy, reading.taps(p, plan.x, (True, True, True)), calls)
