"""Layers with one channel in each group: vectors run across the groups, and a few rows of taps stay in registers."""

import math
from collections.abc import Iterator

from ..._core import kernels
from ..._core.kernels import CorrelateSpec, CorrelateTap
from ..._core.panels import ceil_div, even_part
from .. import staging
from ..problem import Box, Problem
from ..request import CALL, Request
from ..staging import Window
from . import split
from .cores import DepthwiseCore
from .split import Part, Plan, Sums, dy_problem

WIDEST_PANEL = 1024  # channels
STAGED_PANEL = 64
WIDEST_BOX = 256
MOST_TAP_RANGES = 4096  # over all kernels, which bounds their code


def _tap_block(r: Request) -> tuple[int, int]:
    """How many taps along y and x one kernel sums. The other registers hold a run of dy."""
    _, height, width = r.problem.phases[0].kernel
    room = r.machine.registers - (6 if r.machine.registers > 16 else 4)
    taps = even_part(width, room)
    return even_part(height, room // taps), taps


def _call_rows(r: Request, box: Box, panel: int) -> int:
    """Enough to pay for adding a call's sums to memory, and few enough for the next call's input to wait in L2."""
    pixels = min(max(r.machine.l2_bytes // 8 // (panel * r.sums.itemsize), 48), 2 * WIDEST_BOX)
    return min(max(pixels // box[3], 1), box[2])


def _window(r: Request, p: Problem, box: Box, channels: int) -> Window:
    base = staging.in_place(p)
    if p.src.channels_last:
        return base
    window = staging.staged(base, box, r.sums, channels, False, False, False)
    return window if split.fits(window) else staging.staged(base, box, r.sums, channels, False, True, True)


def candidates(r: Request) -> Iterator[Plan]:
    p = r.problem
    if p.ic != 1 or p.oc != 1:
        return
    in_place = p.src.channels_last and p.dst.channels_last
    for most in (WIDEST_PANEL,) if in_place else (STAGED_PANEL, r.lanes):
        panel = even_part(p.groups, most, r.lanes)
        sums, channels = Sums(r.sums, 1, 1, p.groups, p.taps, panel, depthwise=True), min(panel, p.groups)
        staged_pixels = r.machine.l2_bytes // 4 // (channels * (1 + math.prod(p.stride)) * r.sums.itemsize)
        pixels = min(4096 if in_place else staged_pixels, ceil_div(p.pixels * sums.panels, 16) + 128)
        box = r.fit(max(min(pixels, WIDEST_BOX) if p.extent[3] > WIDEST_BOX else pixels, 1))
        if len(_stretches(p, box[3])) * p.phases[0].kernel[2] > MOST_TAP_RANGES:
            continue
        x, dy = (_window(r, q, box, channels) for q in (p, dy_problem(p)))
        block = math.prod(_tap_block(r))
        call = _call_rows(r, box, panel) * box[3]
        per_pixel = (
            p.taps / block * (ceil_div(channels, r.lanes) * (max(0.6 * block, 4) + 2 * block / call) + CALL / call)
        )
        cycles = math.prod(box) * per_pixel + split.fetch_cycles(r, p, box, x, channels)
        cycles += split.fetch_cycles(r, dy_problem(p), box, dy, channels)
        cycles *= p.pixels / math.prod(box) * sums.panels
        yield Plan("depthwise", box, x, dy, sums, Part(1, 1, 1), _core, (), False, cycles)


def _stretches(p: Problem, width: int) -> list[int]:
    """The first outputs along x of the boxes whose length or taps may differ from those of the box before."""
    changes = [edge for tap in range(p.phases[0].kernel[2]) for edge in split.reached(p, 2, tap)]
    firsts = {(edge // width + after) * width for edge in (0, p.extent[3], *changes) for after in (0, 1)}
    return sorted(first for first in firsts if first < p.extent[3])


def _core(r: Request, plan: Plan) -> DepthwiseCore:
    p, sums, x, dy, width = r.problem, plan.sums, plan.x, plan.dy, plan.box[3]
    x_size, dy_size, row = x.image.dtype.itemsize, dy.image.dtype.itemsize, sums.panel * sums.dtype.itemsize
    taps, (bands, together) = split.taps(p, x, (True, True, True)), _tap_block(r)
    streams = not x.staged and not dy.staged and sums.panels == 1
    spec = CorrelateSpec(
        x.image.dtype,
        dy.image.dtype,
        sums.dtype,
        pixels=0,
        bands=0,
        taps=(),
        a_row_stride=x.steps[2] * x_size,
        a_band_stride=taps[1][1].offset - taps[1][0].offset if len(taps[1]) > 1 else 0,
        a_pixel_stride=x.steps[3] * x_size,
        b_row_stride=dy.steps[2] * dy_size,
        b_pixel_stride=dy.steps[3] * dy_size,
        sum_band_stride=len(taps[2]) * row,
        sum_tap_stride=row,
        ragged=p.groups % r.lanes != 0,
        a_prefetch=min(p.stride[1] * p.stride[2], 4) * streams,
        b_prefetch=streams,
    )
    stretches, table = _stretches(p, width), []
    for first in stretches:
        pixels = min(width, p.extent[3] - first)
        within = [
            CorrelateTap(offset, *(min(max(edge - first, 0), pixels) for edge in edges)) for offset, *edges in taps[2]
        ]
        for tap in range(0, len(within), together):
            some = spec._replace(pixels=pixels, taps=tuple(within[tap : tap + together]))
            table += [kernels.make(some._replace(bands=count)) for count in range(bands + 1)]
    return DepthwiseCore(sums, x, dy, taps, (bands, together, _call_rows(r, plan.box, sums.panel)), stretches, table)
