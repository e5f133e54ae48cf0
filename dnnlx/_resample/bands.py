"""The banded matrix of one axis, in exact integers."""

import math
from enum import IntEnum
from typing import NamedTuple


class Curve(IntEnum):
    """As Curve in matrix.pxd. For the smooth ones, the value is also their reach in units."""

    NEAREST = 0
    LINEAR = 1
    CUBIC = 2


class Band(NamedTuple):
    """Forward, output o lies `e = pitch * o + start - spacing * i` past input i, which is a tap if low <= e <= high.

    Its weight is `curve(e / unit)`. An `adjoint` band is the transpose: it reads the o and writes the i.
    """

    reads: int
    writes: int
    adjoint: bool = False
    curve: Curve = Curve.NEAREST
    antialias: bool = False
    pitch: int = 1
    start: int = 0
    spacing: int = 1
    unit: int = 1
    low: int = 0
    high: int = 0

    @property
    def changes(self) -> bool:
        return self.reads != self.writes

    @property
    def steps(self) -> tuple[int, int]:
        """The distances between two cells that are read, and between two that are written."""
        return (self.pitch, self.spacing) if self.adjoint else (self.spacing, self.pitch)

    def span(self, count: int) -> int:
        """The most cells that `count` adjacent results read."""
        read, written = self.steps
        return min(self.reads, ((count - 1) * written + self.high - self.low) // read + 1) if read else self.reads

    @property
    def most_taps(self) -> int:
        return self.span(1)

    @property
    def mean_taps(self) -> float:
        inputs, outputs = (self.writes, self.reads) if self.adjoint else (self.reads, self.writes)
        return min(inputs, (self.high - self.low + 1) / self.spacing) * outputs / self.writes

    @property
    def period(self) -> int:
        """Away from the edges, weights repeat after this many results."""
        read, written = self.steps
        return read // math.gcd(read, written) if read and written else self.writes


class Joint(NamedTuple):
    """The height and width of a small plane as one axis, whose matrix is their Kronecker product. It is never cut."""

    height: Band
    width: Band
    reads: int
    writes: int
    most_taps: int
    mean_taps: float
    period: int
    changes: bool = True

    @classmethod
    def of(cls, h: Band, w: Band) -> "Joint":
        writes = h.writes * w.writes
        return cls(h, w, h.reads * w.reads, writes, h.most_taps * w.most_taps, h.mean_taps * w.mean_taps, writes)

    def span(self, count: int) -> int:
        return self.height.span(1 + math.ceil((count - 1) / self.width.writes)) * self.width.reads


def band(reads: int, writes: int, mode: str, align_corners: bool, antialias: bool, adjoint: bool) -> Band:
    if reads == writes:
        return Band(reads, writes)
    inputs, outputs = (writes, reads) if adjoint else (reads, writes)
    if align_corners:
        inputs, outputs = (inputs - 1, outputs - 1) if outputs > 1 else (0, 1)
    pitch, spacing = 2 * inputs, 2 * outputs
    start = 0 if align_corners and not antialias else inputs - outputs  # as in PyTorch, antialias keeps the half cell
    unit = max(pitch, spacing) if antialias else spacing
    curve = Curve[mode.upper()]
    low, high = (-outputs, outputs - 1) if curve == Curve.NEAREST else (1 - curve * unit, curve * unit - 1)
    return Band(reads, writes, adjoint, curve, antialias, pitch, start, spacing, unit, low, high)
