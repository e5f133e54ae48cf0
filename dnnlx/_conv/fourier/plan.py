"""Offers a plan for each length of signal that holds a useful box."""

import math
from collections.abc import Iterator

from ..._core.dtypes import S32
from ..._core.layout import Image, Triple, triple
from ..._core.panels import ceil_div, even_part
from .. import staging
from ..costs import CALL, moving_cycles
from ..problem import Box, Phase
from ..request import Plan, Request
from ..staging import Tile
from .core import FourierCore
from .passes import Radices, radices, vector_length
from .transform import Spectra

FEWEST_TAPS = 100
SPECTRA_BYTES, SPECTRA_BYTES_PER_WEIGHT = 8 << 20, 40  # at most
PORTABLE_FACTOR = 2  # by which passes lose more than products do without generated code


def _boxes(extent: tuple[int, ...], kernel: tuple[int, ...], room: int, unit: int) -> Iterator[tuple[int, ...]]:
    """Some whose windows have up to `room` cells. They lose least if their sides are in proportion to the kernel's."""
    size, margin = extent[0], kernel[0] - 1
    if len(extent) == 1:
        if room - margin >= min(size, unit):
            yield (size if size <= room - margin else even_part(size, room - margin, unit),)
        return
    margins = [k - 1 for k in kernel if k > 1]
    fair = margin * (room / math.prod(margins)) ** (1 / len(margins)) if margin else 1
    side = max(fair, room // math.prod(e + k - 1 for e, k in zip(extent[1:], kernel[1:], strict=True))) - margin
    parts = size / max(side, 1)
    for length in {ceil_div(size, max(count, 1)) for count in (math.floor(parts), math.ceil(parts))}:
        yield from ((length, *rest) for rest in _boxes(extent[1:], kernel[1:], room // (length + margin), unit))


def _signals(r: Request, size: Triple, window: Triple, channels: int, length: int) -> Image:
    """A flat signal for each channel, a cache line apart."""
    dense = staging.buffer(r.sums, channels, (1, *window), True)
    return dense._replace(size=size, c_stride=length + 64 // r.sums.itemsize)


def _transform_cycles(r: Request, shape: Radices) -> float:
    """With the guard's scan."""
    nbytes = 2 * shape.n * r.sums.itemsize
    wide = 3.5 * (1 + r.machine.spilled(3 * nbytes) + r.machine.spilled(nbytes))
    per_vector = wide * len(shape.wide) + 3.3 * (len(shape.near) + len(shape.inner)) + 10
    calls = shape.n // shape.leaf * (len(shape.near) + len(shape.inner) + 3)
    return (shape.n / r.lanes * per_vector + calls * CALL) * (PORTABLE_FACTOR if r.machine.isa == "portable" else 1)


def _plan(r: Request, box: Box, length: int) -> Plan:
    p, shape, base = r.problem, radices(r.machine, r.sums, length // 2), staging.in_place(r.problem)
    # A task that stored its channels could not be redone if another of its group then refused the box.
    panel = p.oc if r.reads_result_sized_operand else even_part(p.oc, r.lanes if p.dst.c_stride == 1 else 1)
    interleaved = p.src.c_stride == 1 or p.dst.c_stride == 1
    groups = even_part(p.groups, r.lanes // max(p.ic, p.oc)) if interleaved and panel == p.oc else 1
    size = triple(tuple(side + reach - 1 for side, reach in zip(box[1:], base.reach, strict=True)))
    window = base._replace(image=_signals(r, size, size, groups * p.ic, length), staged=True, padded=True)
    tile = Tile(_signals(r, box[1:], size, groups * panel, length), True, p.interleave, raw=True)
    nbytes, readers = length * r.sums.itemsize, r.readers(box, ceil_div(p.oc, panel))
    spectra = nbytes * p.groups * p.ic * p.oc
    spilled = r.machine.spilled(staging.staged_bytes(window, tile) + nbytes * (1 + p.ic) + spectra)
    spectrum = nbytes * (0.03 + 0.03 * spilled + 0.2 * r.machine.streams(spectra)) + CALL  # to read or write a filter's
    transform = _transform_cycles(r, shape) + 0.06 * nbytes * spilled
    per_box = (readers * p.ic + p.oc) * (transform + 25 * math.prod(box) / p.taps + 3 * CALL) + p.ic * p.oc * spectrum
    cycles = p.groups * (
        r.boxes(box) * per_box + r.fresh_weights * p.ic * p.oc * (transform + 2 * spectrum + 4 * p.taps)
    )
    cycles += moving_cycles(r, box, window, tile, readers * p.groups / groups)
    return Plan("fft", cycles, box, window, tile, panel, groups, _core, shape, guarded=True)


def candidates(r: Request) -> Iterator[Plan]:
    p, phase = r.problem, r.problem.phases[0]
    plain = p.stride == p.dilation == p.interleave == (1, 1, 1) and p.joined == 1 and r.weight_zero_point is None
    if not plain or p.taps < FEWEST_TAPS or r.sums == S32:
        return
    filters = p.groups * p.ic * p.oc
    longest = min(SPECTRA_BYTES // filters + SPECTRA_BYTES_PER_WEIGHT * p.taps, staging.MOST_SCRATCH // (p.ic + 1))
    length = max(2 * vector_length(r.machine, r.sums) ** 2, 1 << p.taps.bit_length())
    unit = r.lanes if p.taps == phase.kernel[2] else 1  # as the plan that redoes a long row of taps needs
    while length * r.sums.itemsize <= longest:
        boxes = [(1, z, y, x) for z, y, x in _boxes(p.extent[1:], phase.kernel, length, unit)]
        if boxes:
            yield _plan(r, box := min(boxes, key=r.boxes), length)
            if box[1:] == p.extent[1:]:
                return
        length *= 2


def _core(r: Request, plan: Plan, phase: Phase) -> FourierCore:
    p = r.problem
    packing = r.machine.nanoseconds(p.groups * p.ic * p.oc * _transform_cycles(r, plan.detail))
    spectra = Spectra(p, r.sums, plan.detail, plan.window.image.strides, packing)
    return FourierCore(r, plan, phase, spectra, [], [], skips=(False,) * 3, scratch_bytes=0).finish(r, plan)
