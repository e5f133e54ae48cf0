"""The input points under a tile of the general kernel, which takes consecutive points of the grid."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .._core.sizes import ceil_div, round_up
from .problem import Axis


class Strip(NamedTuple):
    """Input points in row-major order, through the batch, from `lead` before the first tap of a tile's first point.

    Rows of the input lie `line` apart in the strip, and its planes `slab` apart. That is less than in the input where
    no tap reads the points between, which are then left out.
    """

    length: int = 0
    lead: int = 0
    line: int = 0
    slab: int = 0

    @classmethod
    def under(cls, points: int, axes: Sequence[Axis], together: int) -> "Strip":
        """For a tile of so many points. It starts, and skips, at multiples of `together`."""
        d, h, w = axes
        plane = h.size * w.size
        # From one grid point to the next, the first tap moves by a stride, and by a jump more where an axis ends.
        moves = [d.size * plane, d.stride * plane, h.stride * w.size, w.stride]
        jumps = [
            (moves[i] - axis.grid * moves[i + 1]) * ceil_div(points - 1, prod(inner.grid for inner in axes[i:]))
            for i, axis in enumerate(axes)
        ]
        lead = -sum(jump for jump in jumps if jump < 0)
        line = round_up((points - 1) * w.stride + sum(map(abs, jumps)) + w.span + together - 1, 8)
        if line < w.size and w.size % together == 0:
            return cls(d.span * h.span * line, lead, line, h.span * line)
        slab = round_up((h.span - 1) * w.size + line, 8)
        if slab < plane and plane % together == 0:
            return cls(d.span * slab, lead, w.size, slab)
        return cls(round_up((d.span - 1) * plane + slab, 8), lead, w.size, plane)
