"""Sees a tensor as (outer, rows, width), and chooses how the taps along each axis of a window are summed."""

import math
from typing import NamedTuple

from .._core.cpu import Machine
from .._core.dtypes import readable
from .._core.sizes import ceil_div
from .descriptor import LrnDesc
from .specs import Taps

LONGEST_SHIFTED = 4096  # elements in a period; it bounds the table of positions
LONGEST_DOUBLED = 32768  # elements in a period, whose sums should stay in L2
WIDEST_DOUBLED = 8192  # elements in a window, which the kernel keeps on its stack
NARROWEST_ROW = 128  # elements that repay a call of their own
PASS_OPERATIONS = 4  # for a vector that goes through a buffer
LONGEST_UNROLLED = 30  # vectors in a period; longer code is slow to fetch while data streams through L2
MOST_STRANDS = 16  # that prefetching keeps up with
LARGEST_STRANDED = 2**28  # elements in an image: a kernel reaches its strands by 32-bit displacements


class Axis(NamedTuple):
    """`length` cells of `inner` elements; a window runs from `before` cells earlier to `after` cells later.

    With a length of 0, it has no ends at which to clip a window.
    """

    length: int
    inner: int
    before: int = 0
    after: int = 0

    @property
    def period(self) -> int:
        return self.length * self.inner

    @property
    def halo(self) -> int:
        return self.before + self.after

    @property
    def reach(self) -> int:
        """In elements."""
        return max(self.before, self.after) * self.inner

    def mirrored(self) -> "Axis":
        return self._replace(before=self.after, after=self.before)


class Arrangement:
    """`arrange` sets `rows`, the axis that the driver walks, and `others`, the windows' axes within a row."""

    def __init__(self, desc: LrnDesc, machine: Machine, backward: bool) -> None:
        self.desc, self.machine, self.backward = desc, machine, backward
        self.real = desc.epilogue.sums
        self.lanes = machine.lanes(self.real)
        self.x = desc.layout.served(desc.x, readable(desc.x.dtype, self.real))
        self.dy = desc.dy.stored_as(readable(desc.dy.dtype, self.real), self.x.order)
        self.dst = desc.epilogue.dst.stored_as(order=self.x.order)
        self.image = desc.layout.image(self.x)

    def arrange(self, unrolls: bool) -> None:
        desc = self.desc
        self.block = 0 if desc.within_channel else desc.layout.block
        self.stack, self.strands, self.unrolls = 0, 1, unrolls
        axes, size = self.window_axes(), max(self.x.size, 1)
        self.across_blocks: Axis | None = None
        if 0 < self.block < self.image.channels and axes and self.makes_strands(axes[0]):
            self.strands = self.image.channels // self.block
            self.rows, self.block = Axis(math.prod(self.image.size), self.block), 0
        elif self.block and axes and axes[0].reach < min(self.lanes, self.block):
            self.across_blocks = window = axes.pop()._replace(length=self.block)
            blocks, self.block = self.image.channels // self.block, 0
            self.rows = Axis(blocks, size // self.image.n // blocks, min(window.before, 1), min(window.after, 1))
        elif self.block:
            self.rows = Axis(max(math.prod(self.image.size), 1), max(self.image.channels, 1))
        elif axes and self.makes_rows(axes[0], len(axes)):
            self.rows = axes.pop(0)
        else:
            period = axes[0].period if axes else 1
            self.rows = Axis(size // period, period)
        self.others, self.outer = axes, size // self.rows.period // self.strands

    def window_axes(self) -> list[Axis]:
        """Outermost first, without those along which a window holds one cell."""
        image, size = self.image, self.desc.size
        found = zip(image.size, image.strides, strict=True) if self.desc.within_channel else None
        axes = (
            Axis(length, inner, min((size - 1) // 2, length - 1), min(size // 2, length - 1))
            for length, inner in found or [(image.channels, image.c_stride)]
        )
        return [axis for axis in axes if axis.halo and self.x.size]

    def doubling_operations(self, axis: Axis) -> float:
        """For one vector of results. Each period is rounded up to vectors, and followed by a gap."""
        size = axis.halo + 1
        vectors = ceil_div(axis.period, self.lanes) + ceil_div(axis.reach, self.lanes)
        return 2 * (size.bit_length() + size.bit_count() - 1) * vectors * self.lanes / axis.period

    def can_unroll(self, axis: Axis, group: int) -> bool:
        longest = LONGEST_UNROLLED * (1 if axis.reach < group else 2)  # a wide window has no other way as quick
        return self.unrolls and axis.period % group == 0 and axis.period <= longest * group

    def makes_strands(self, window: Axis) -> bool:
        """Whether to take all the blocks of a pixel at once. Narrow windows can also take a block at a time."""
        group, far = min(self.lanes, self.block), self.machine.prefetches(2 * self.x.nbytes)
        suits_memory = window.length <= MOST_STRANDS * self.block and (self.block >= self.lanes or not far)
        possible = self.can_unroll(window, group) and self.x.size // self.image.n < LARGEST_STRANDED
        return possible and (suits_memory or window.reach >= group)

    def taps_for(self, axis: Axis) -> Taps:
        """The cheapest way along an axis within the rows."""
        if self.strands > 1 or self.can_unroll(axis, self.lanes):
            return Taps.UNROLLED
        doubles = axis.period <= LONGEST_DOUBLED and axis.halo * axis.inner <= WIDEST_DOUBLED
        costs = {Taps.DOUBLED: self.doubling_operations(axis) + PASS_OPERATIONS if doubles else math.inf}
        if axis.period > LONGEST_SHIFTED or self.has_margins(axis):
            costs[Taps.GIVEN] = axis.halo * (2 if axis.inner % self.lanes else 1.25)  # loads may straddle lines
        if axis.period <= LONGEST_SHIFTED and axis.reach < self.lanes:
            costs[Taps.SHIFTED] = 2.4 * axis.halo if axis.period % self.lanes else 4 * math.sqrt(axis.halo)
        return min(costs, key=lambda taps: (costs[taps], -taps))

    def makes_rows(self, axis: Axis, passes: int) -> bool:
        """Whether to go down the outermost axis row by row, which takes a call for each pass."""
        narrowest = NARROWEST_ROW * (passes if axis.period <= LONGEST_SHIFTED else 1)
        return axis.inner >= narrowest or self.taps_for(axis) == Taps.GIVEN

    def has_margins(self, axis: Axis) -> bool:
        """Whether zeros lie beyond the ends of the axis: the rows that a stack leaves are set apart."""
        return bool(self.stack) and axis.period == self.rows.inner
