"""Offers a plan for each length of signal that holds a useful box."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._core import staging
from ..._core.dtypes import S32
from ..._core.layout import Box, Image
from ..._core.panels import kept_bytes
from ..._core.sizes import ceil_div, even_part
from ..._core.staging import Tile
from ..costs import CALL, with_moves
from ..problem import Phase, Problem
from ..request import Plan, Request
from .core import FourierCore
from .passes import Radices, radices, shortest_signal
from .transform import Spectra

FEWEST_TAPS = 100
FREE_STRIDE = 5  # inputs for each output; with more, only longer kernels could gain
MARGIN = 1.25  # by which it must win, since a box that it refuses costs more than before
PORTABLE_FACTOR = 2  # by which passes lose more than products do without generated code


class Axis(NamedTuple):
    outputs: int
    stride: int
    taps: int

    def window(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + self.taps

    def fitting(self, window: float) -> float:
        return (window - self.taps) / self.stride + 1


def _axes(p: Problem) -> list[Axis]:
    return list(map(Axis, p.extent[1:], p.stride, p.phases[0].kernel))


def _boxes(axes: list[Axis], room: int, unit: int) -> Iterator[tuple[int, ...]]:
    """Some whose windows have up to `room` cells. They lose least if their sides are in proportion to the kernel's."""
    axis, *rest = axes
    if not rest:
        if (most := math.floor(axis.fitting(room))) >= min(axis.outputs, unit):
            yield (axis.outputs if axis.outputs <= most else even_part(axis.outputs, most, unit),)
        return
    margins = [a.taps - 1 for a in axes if a.taps > 1]
    fair = (axis.taps - 1) * (room / math.prod(margins)) ** (1 / len(margins)) if axis.taps > 1 else 1
    parts = axis.outputs / max(axis.fitting(max(fair, room // math.prod(a.window(a.outputs) for a in rest))), 1)
    for side in {ceil_div(axis.outputs, max(count, 1)) for count in (math.floor(parts), math.ceil(parts))}:
        yield from ((side, *others) for others in _boxes(rest, room // axis.window(side), unit))


def _signals(r: Request, box: Box, channels: int, length: int) -> Image:
    """The box's window as a flat signal for each channel, a cache line apart."""
    z, y, x = map(Axis.window, _axes(r.problem), box[1:])
    return staging.buffer(r.sums, channels, (1, z, y, x), planar=True)._replace(c_stride=length + 64 // r.sums.itemsize)


def _transform_cycles(r: Request, shape: Radices) -> float:
    """With the guard's scan."""
    nbytes = 2 * shape.n * r.sums.itemsize
    wide = 3.5 * (1 + r.machine.spilled(3 * nbytes) + r.machine.spilled(nbytes))
    per_vector = wide * len(shape.wide) + 3.3 * (len(shape.near) + len(shape.inner)) + 10
    calls = shape.n // shape.leaf * (len(shape.near) + len(shape.inner) + 3)
    return (shape.n / r.lanes * per_vector + calls * CALL) * (PORTABLE_FACTOR if r.machine.isa == "portable" else 1)


def _plan(r: Request, box: Box, length: int) -> Plan:
    p, shape, base = r.problem, radices(r.machine, r.sums, length // 2), r.problem.in_place()
    # A task that stored its channels could not be redone if another of its group then refused the box.
    panel = p.oc if r.epilogue.reads_result_sized_operand else even_part(p.oc, r.lanes if p.dst.c_stride == 1 else 1)
    interleaved = p.src.c_stride == 1 or p.dst.c_stride == 1
    groups = even_part(p.groups, r.lanes // max(p.ic, p.oc)) if interleaved and panel == p.oc else 1
    window = base._replace(image=_signals(r, box, groups * p.ic, length), staged=True, padded=True)
    sums = _signals(r, box, groups * panel, length)._replace(size=box[1:], strides=window.steps[1:])
    tile = Tile(sums, True, p.interleave, raw=True)
    nbytes, readers = length * r.sums.itemsize, r.readers(box, ceil_div(p.oc, panel))
    spectra = nbytes * p.groups * p.ic * p.oc
    spilled = r.machine.spilled(staging.staged_bytes(window, tile) + nbytes * (1 + p.ic) + spectra)
    spectrum = nbytes * (0.03 + 0.04 * spilled + 0.07 * r.machine.prefetches(spectra)) + CALL  # to read a filter's
    transform = _transform_cycles(r, shape) + 0.06 * nbytes * spilled
    per_box = (readers * p.ic + p.oc) * (transform + 25 * length / p.taps + 3 * CALL) + p.ic * p.oc * spectrum
    cycles = p.groups * (
        r.boxes(box) * per_box + r.fresh_weights * p.ic * p.oc * (transform + 3 * spectrum + 4 * p.taps)
    )
    plan = Plan("fft", cycles, box, window, tile, panel, groups, _core, shape, guarded=True)
    plan = with_moves(r, plan, readers * p.groups / groups)
    return plan._replace(cycles=plan.cycles * MARGIN)


def candidates(r: Request) -> Iterator[Plan]:
    p, phase = r.problem, r.problem.phases[0]
    plain = p.dilation == p.interleave == (1, 1, 1) and p.joined == 1 and r.weight_zero_point is None
    if not plain or p.taps < FEWEST_TAPS * max(math.prod(p.stride) / FREE_STRIDE, 1) or r.sums == S32:
        return
    filters = p.groups * p.ic * p.oc
    spectrum_room = kept_bytes(filters * p.taps) // (2 * filters) - p.taps * r.sums.itemsize - 128  # beside its taps
    longest = min(spectrum_room, staging.MOST_SCRATCH // (p.ic + 1))
    shortest = shortest_signal(r.machine, r.sums)
    for length in sorted(odd * shortest << doublings for odd in (1, 3) for doublings in range(16)):
        if length * r.sums.itemsize > longest:
            return
        # A long row of taps is redone in whole vectors, and a long box in equal parts.
        unit = max(r.lanes, (length & -length) // 256) if p.taps == phase.kernel[2] else 1
        if boxes := [(1, z, y, x) for z, y, x in _boxes(_axes(p), length, unit)]:
            yield _plan(r, box := min(boxes, key=r.boxes), length)
            if box[1:] == p.extent[1:]:
                return


def _core(r: Request, plan: Plan, phase: Phase) -> FourierCore:
    p = r.problem
    packing = r.machine.nanoseconds(p.groups * p.ic * p.oc * _transform_cycles(r, plan.detail))
    spectra = Spectra(p, r.sums, plan.detail, plan.window.image.strides, packing)
    return FourierCore(r, plan, phase, spectra).finish(r, plan)
