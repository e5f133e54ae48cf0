"""Unpadded layers of many channels and few taps on crossed products (balance.hpp). Each box balances x and dy."""

import math
from collections.abc import Iterator
from functools import partial

from ..._core import kernels
from ..._core.dnnlx_jit import CROSS_SPAN
from ..._core.dtypes import F32
from ..._core.kernels import BalanceColumnsSpec, BrgemmSpec, Dot
from ..._core.sizes import ceil_div, odd_lines, part_sizes
from ..._core.staging import Window
from ..costs import crossed_cycles
from ..lookahead import run_lines
from ..request import Request
from . import reading, split
from .crossed_core import CrossedCore
from .reading import Reader, dy_problem
from .split import Plan, Sums

BLOCK, VECTORS = 16, 2  # the rows of a call, and its columns
FEWEST_CHANNELS, MOST_CHANNELS = 64, 256  # in a part
MOST_ROWS = 512  # a part's channels of x, over all taps
BALANCING, FAR_BALANCING = 4.5, 7  # cycles for a vector; nothing is fetched from memory meanwhile


def candidates(r: Request) -> Iterator[Plan]:
    p = r.problem
    if not (r.machine.crosses and r.sums == F32 and min(p.ic, p.oc) >= FEWEST_CHANNELS) or p.pads():
        return
    readers = [reading.channels_last(r, q, F32) for q in (p, dy_problem(p))]
    sums, windows = Sums(F32, p.groups, p.ic, p.oc, p.taps, VECTORS * r.lanes), partial(reading.windows, readers)
    room = r.machine.l1_bytes * (5 if r.machine.needs_l1 else 7) // 8
    most = room // (4 * (sums.panel + BLOCK))  # a panel of dy must stay in L1
    box = r.fit(most) if p.extent[3] <= most else r.fit(most * 2 // 3 if r.lanes > 8 else most, (1, 1, 1, CROSS_SPAN))
    pixels = math.prod(box)
    for part in split.parts(sums, r.lanes, FEWEST_CHANNELS, MOST_CHANNELS):
        ic, oc = part.channels(sums)
        if p.taps * ic > MOST_ROWS or readers[0].buffer_bytes(box, ic) > reading.LARGEST_WINDOW:
            continue
        cycles = p.taps * ceil_div(ic, BLOCK) * part.panels * crossed_cycles(r, BLOCK, VECTORS, pixels)
        cycles += pixels * (FAR_BALANCING if r.is_large else BALANCING) * ((p.taps * ic + oc) / r.lanes + p.taps + 1)
        cycles += readers[0].cycles(box, ic, fetches=True) + readers[1].cycles(box, oc, fetches=True)
        cycles *= p.pixels / pixels * part.count(sums)
        yield Plan("crossed", r, sums, part, box, cycles, windows, partial(_core, readers))


def _balancing(window: Window, channels: int, total: int, width: int, pixels: int) -> list[BalanceColumnsSpec]:
    """For a whole part and for the last. An odd number of cache lines between blocks spreads a pixel over L1."""
    stride = 4 * odd_lines((pixels + 2) * width, 16)
    return [BalanceColumnsSpec(window.image.dtype, n, width, stride) for n in part_sizes(total, channels)]


def _core(readers: list[Reader], plan: Plan) -> CrossedCore:
    sums, (ic, oc), pixels = plan.sums, plan.part.channels(plan.sums), math.prod(plan.box)
    tall, panel = plan.request.machine.registers // 4, sums.panel
    tiles = sums.taps * ceil_div(ic, tall) * plan.part.panels
    ahead = 0 if plan.request.machine.needs_l1 else reading.ahead(readers, plan)  # on Zen 3, it costs 5%
    lines = run_lines(ahead, tiles * pixels)
    multiply = BrgemmSpec(
        Dot.F32,
        m=0,
        n=0,
        k=0,
        tile_rows=tall,
        tile_columns=panel,
        a_row_stride=4,
        a_k_stride=4 * BLOCK,
        b_k_stride=4 * panel,
        b_tile_stride=0,
        epilogue=plan.store,
        b_padded=True,
        crossed=True,
    )
    specs = [
        *_balancing(plan.x, ic, sums.ic, BLOCK, pixels),
        *_balancing(plan.dy, oc, sums.oc, panel, pixels),
        *(multiply._replace(n=n, run_lines=lines, woven=plan.request.machine.weaves) for n in sums.widths),
    ]
    _, offsets = plan.request.problem.phases[0].batch(plan.x)
    return CrossedCore(plan, offsets, specs, list(map(kernels.make, specs)))
