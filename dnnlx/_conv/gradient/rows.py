"""The plain sum with the vectors along the rows (row_dots.hpp): on planes in place or, for few channels, on copies."""

import math
from collections.abc import Iterator
from functools import partial

from ..._core.dtypes import F32
from ..._core.kernels import RowDotsSpec
from ..._core.sizes import ceil_div, even_part, part_sizes
from ..costs import CALL
from ..problem import Problem
from ..request import Request
from . import reading, split
from .cores import DirectCore, byte_steps
from .direct import Calls
from .reading import Reader, dy_problem
from .split import Plan, Sums

COLUMNS, PANEL = 4, 64  # of a tile and of a call


def _needs_copy(p: Problem) -> bool:
    return not p.src.planar or p.src.blocked or p.stride[2] != 1


def candidates(r: Request) -> Iterator[Plan]:
    p, tall = r.problem, (r.machine.registers - 1) // (COLUMNS + 1)
    if r.sums != F32 or not r.machine.has("avx2") or p.ic == p.oc == 1:
        return
    sides = p, dy_problem(p)
    copies = any(map(_needs_copy, sides))
    if copies and not p.oc < r.lanes <= p.extent[3]:  # brgemm would fill its vectors as well
        return
    readers = [Reader(r, q, F32 if _needs_copy(q) else None, planar=True, padded=True) for q in sides]
    sums = Sums(F32, p.groups, p.ic, p.oc, p.taps, even_part(p.oc, PANEL, r.lanes))
    load = 0.5 if p.taps == 1 and p.extent[3] % r.lanes == 0 else 1.3  # others straddle cache lines
    for part in split.parts(sums, r.lanes, 16, 128):
        tiles, (ic, oc) = ceil_div(part.ic, tall), part.channels(sums)
        pixels = r.machine.l1_bytes // (4 * (tall + COLUMNS + 1))  # a tile's rows stay in L1
        if copies:
            pixels = min(pixels, r.machine.l2_bytes // 8 // (ic * math.prod(p.stride) + oc))
        box = r.fit(pixels, (1, 1, 1, r.lanes))
        rows, vectors = math.prod(box[:3]), ceil_div(box[3], r.lanes)
        products, loads = part.ic / tiles * COLUMNS, part.ic / tiles + min(p.oc, COLUMNS)
        step = max(0.56 * products * min(p.oc / COLUMNS, 1), load * loads, 4) + 0.25 * loads * (p.src.dtype != F32)
        columns = part.groups * ceil_div(part.oc(sums), COLUMNS)
        calls = part.groups * part.panels * CALL
        cycles = p.taps * (columns * tiles * (rows * (vectors * step + 4) + 2 * products) + calls)
        cycles += columns * rows * vectors * 3 + readers[0].cycles(box, ic) + readers[1].cycles(box, oc)
        cycles *= r.boxes(box) * part.count(sums)
        yield Plan("direct_rows", r, sums, part, box, cycles, partial(reading.windows, readers), _core)


def _core(plan: Plan) -> DirectCore:
    p, sums, x, dy = plan.request.problem, plan.sums, plan.x.image, plan.dy.image
    spec = RowDotsSpec(x.dtype, dy.dtype, 0, byte_steps(x)[4], byte_steps(dy)[4], 4 * sums.panel)
    totals = [spec._replace(n=n, c_stride=0) for n in part_sizes(sums.oc, plan.part.oc(sums))]
    calls = Calls([spec._replace(n=n) for n in sums.widths], totals)
    return DirectCore(plan, plan.x, plan.dy, reading.taps(p, plan.x, (True, True, True)), calls)
