"""How boxes read x and dy: where the taps lie, and what fetching and staging cost."""

import math
from collections.abc import Sequence
from functools import lru_cache

from ..._core import staging
from ..._core.dtypes import DType, is_integer
from ..._core.kernels import CorrelateTap
from ..._core.layout import Box
from ..._core.sizes import ceil_div
from ..._core.staging import Window
from ..costs import CALL
from ..lookahead import RUN_BYTES, Footprint
from ..problem import Phase, Problem
from ..request import Request
from .split import Plan

LARGEST_WINDOW = 4 << 20  # bytes
FAR_BYTE = 0.035  # cycles to wait for a byte from beyond the L2 cache
TURNED = 4  # times more a new run costs if planes become pixels, since no product hides the wait
SPREAD_CHANNELS = 48  # fewer lie close enough together


class Reader(Footprint):
    """The source of `p`: in place, or if there is a `dtype`, through a buffer of that type."""

    def __init__(
        self,
        r: Request,
        p: Problem,
        dtype: DType | None = None,
        planar: bool = False,
        padded: bool = False,
        spread: bool = False,
    ) -> None:
        super().__init__(p.in_place())
        self.p, self.lanes, self.dtype = p, r.lanes, dtype
        self.planar, self.padded, self.spread = planar, padded, spread
        self.move = None if dtype is None else staging.source_move(p.src, self.window(p.extent, p.src.channels))

    def window(self, box: Box, channels: int) -> Window:
        if self.dtype is None:
            return self.base
        window = staging.staged(
            self.base, box, self.dtype, channels, planar=self.planar, padded=self.padded, strips=self.padded
        )
        return staging.spread(window) if self.spread and channels > SPREAD_CHANNELS else window

    def buffer_bytes(self, box: Box, channels: int) -> int:
        return 0 if self.dtype is None else math.prod(self.extent(box)) * channels * self.dtype.itemsize

    def cycles(self, box: Box, channels: int, fetches: bool = False) -> float:
        """To bring one box within reach of a core. Short runs defeat the CPU's own prefetcher."""
        wait = (0.3 if fetches and self.ahead(box, channels) else 1) + RUN_BYTES / self.run(box, channels)
        cycles = self.nbytes(box, channels) * FAR_BYTE * wait
        if self.move:
            rows, width = self.extent(box)
            cycles += rows * self.move.cycles(self.lanes, channels, width) + (2 + box[0] * box[1]) * CALL
        if self.move and not self.p.src.channels_last and not self.planar:
            cycles += self.buffer_bytes(box, channels) * FAR_BYTE * (1 + TURNED * RUN_BYTES / self.run(box, channels))
        return cycles


def dy_problem(p: Problem) -> Problem:
    """Reads dy as `p` reads x. The dilation stays, since it shapes Winograd's tiles."""
    phase = Phase((0, 0, 0), p.dst.size, (1, 1, 1), (0, 0, 0), (0,))
    return p._replace(src=p.dst, stride=(1, 1, 1), phases=(phase,))


def channels_last(r: Request, p: Problem, dtype: DType) -> Reader:
    """For kernels that convert floats as they load. Winograd's guard reads no integers, so those become `dtype`."""
    if is_integer(p.src.dtype):
        return Reader(r, p, dtype)
    return Reader(r, p, None if p.src.channels_last else p.src.dtype)


def windows(readers: Sequence[Reader], plan: Plan) -> list[Window]:
    return [reader.window(plan.box, c) for reader, c in zip(readers, plan.part.channels(plan.sums), strict=True)]


def ahead(readers: Sequence[Reader], plan: Plan, held: int = 0) -> int:
    """The bytes of the next box to fetch, unless the whole job stays near or they would push out what is `held`."""
    l2, channels = plan.request.machine.l2_bytes, plan.part.channels(plan.sums)
    nbytes = sum(reader.ahead(plan.box, c) for reader, c in zip(readers, channels, strict=True))
    return 0 if plan.request.nbytes < l2 or (held and held + nbytes >= 1.5 * l2) else nbytes


def reached(p: Problem, axis: int, tap: int) -> tuple[int, int]:
    low, high = p.outputs_reached(p.phases[0], axis, tap)
    return max(low, 0), max(high, 0)


@lru_cache(8)
def present_share(p: Problem, axis: int) -> float:
    """Of the products, if taps skip the padding on this axis."""
    size, kernel = p.dst.size[axis], p.phases[0].kernel[axis]
    ranges = [reached(p, axis, tap) for tap in range(0, kernel, ceil_div(kernel, 15))]
    return sum(max(min(high, size) - low, 0) for low, high in ranges) / size / len(ranges)


def taps(p: Problem, x: Window, skips: Sequence[bool]) -> list[list[CorrelateTap]]:
    """For each axis, where its taps lie in the window, in bytes. They skip the padding where `skips` says."""
    return [
        [
            CorrelateTap(offset * x.image.dtype.itemsize, *(reached(p, axis, tap) if skips[axis] else (0, 2**62)))
            for tap, offset in enumerate(p.phases[0].tap_offsets(x, axis))
        ]
        for axis in range(3)
    ]
