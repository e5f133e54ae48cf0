"""A convolution in either direction, as forward phases between two images."""

import math
from functools import lru_cache
from itertools import product
from operator import mul
from typing import NamedTuple

from .._core.layout import Box, Image, Triple, replaced, triple
from .._core.sizes import ceil_div
from .._core.staging import Tile, Window
from .geometry import Geometry

FEW_CHANNELS = 32
SHORTEST_BLOCK = 4  # pixels of a plane that are worth moving as one
MOST_PHASES = 64  # of a data gradient, beyond which those that no tap reaches are left out


class Phase(NamedTuple):
    """dst[offset + j * interleave] = sum over k of src[j * stride + k * dilation - before] * w[taps[k]], j < size."""

    offset: Triple
    size: Triple
    kernel: Triple  # 0 on some axis if no tap reaches these outputs
    before: Triple  # may be negative
    taps: tuple[int, ...]  # for each k in row-major order, its index among the stored taps of w

    def tap_offsets(self, window: Window, axis: int) -> list[int]:
        """In elements from the window's origin."""
        first, step = window.before[axis] - self.before[axis], window.strip[axis] or window.dilation[axis]
        places = [first + k * step for k in range(self.kernel[axis])]
        if axis == 2 and window.x_phases > 1:
            return [place % window.x_phases * window.phase_stride + place // window.x_phases for place in places]
        return [place * window.image.strides[axis] for place in places]

    def batch(self, window: Window, every: Triple = (1, 1, 1)) -> tuple[list[Triple], list[int]]:
        """The taps (z, y, x) that open an entry of a kernel's batch, and their inputs' offsets in bytes."""
        depth, height, width = map(range, (0, 0, 0), self.kernel, every)
        places = list(product(depth, height, width))
        z, y, x = (self.tap_offsets(window, axis) for axis in range(3))
        return places, [(z[k] + y[j] + x[i]) * window.image.dtype.itemsize for k, j, i in places]

    def origin(self, tile: Tile) -> int:
        """Of its first output, in elements."""
        z, y, x = tile.image.strides
        return sum(map(mul, self.offset, (z, y, tile.phase_stride if tile.x_phases > 1 else x)))


class Problem(NamedTuple):
    src: Image
    dst: Image
    groups: int
    stride: Triple
    dilation: Triple
    interleave: Triple
    phases: tuple[Phase, ...]
    padding_mode: str
    stored_taps: int
    transposed: bool  # w is (src channel, dst channel in group, taps), not (dst channel, src channel in group, taps)
    joined: int = 1  # pixels of the result that stand as one, with their channels side by side or, of planes, as blocks

    @property
    def ic(self) -> int:
        """Of one group."""
        return self.src.channels // self.groups

    @property
    def oc(self) -> int:
        """Of one group."""
        return self.dst.channels // self.groups

    @property
    def extent(self) -> Box:
        """Of the largest phase."""
        z, y, x = map(ceil_div, self.dst.size, self.interleave)
        return (self.dst.n, z, y, x)

    @property
    def has_gaps(self) -> bool:
        """Whether some outputs, whose sums are zero, belong to no phase."""
        return len(self.phases) < math.prod(map(min, self.interleave, self.dst.size))

    @property
    def pixels(self) -> int:
        return math.prod(self.extent)

    @property
    def taps(self) -> int:
        return sum(len(phase.taps) for phase in self.phases)

    @property
    def reads_whole_blocks(self) -> bool:
        return self.src.blocked and self.groups == 1 and self.taps > 0 and self.ic % self.src.block == 0

    def has_adjacent_taps(self, window: Window) -> bool:
        """Whether those along x form one run with their channels."""
        return self.dilation[2] == 1 and window.image.strides[2] == self.ic and not window.image.blocked

    def in_place(self) -> Window:
        """Onto the source as it lies."""
        phases, dilation = [phase for phase in self.phases if phase.taps], self.dilation
        before = tuple(max((f.before[a] for f in phases), default=0) for a in range(3))
        last = (max(((f.kernel[a] - 1) * dilation[a] - f.before[a] for f in phases), default=0) for a in range(3))
        reach = tuple(b + e + 1 for b, e in zip(before, last, strict=True))
        return Window(
            self.src,
            staged=False,
            padded=False,
            stride=self.stride,
            dilation=dilation,
            before=triple(before),
            reach=triple(reach),
        )

    def weight_strides(self) -> dict[str, int]:
        """As `Panels` takes them."""
        inner, outer = self.stored_taps, self.stored_taps * (self.oc if self.transposed else self.ic)
        column, k = (inner, outer) if self.transposed else (outer, inner)
        return {"column_stride": column, "k_stride": k, "matrix_stride": self.ic * self.oc * self.stored_taps}

    def overhang(self, phase: Phase, axis: int) -> tuple[int, int]:
        """How far the phase reads before and after the source."""
        last = (phase.size[axis] - 1) * self.stride[axis] + (phase.kernel[axis] - 1) * self.dilation[axis]
        return max(phase.before[axis], 0), max(last - phase.before[axis] + 1 - self.src.size[axis], 0)

    def outputs_reached(self, phase: Phase, axis: int, tap: int) -> tuple[int, int]:
        """The range for which the tap reads the source and not its padding. It may extend beyond the outputs."""
        start, stride = phase.before[axis] - tap * self.dilation[axis], self.stride[axis]
        return ceil_div(start, stride), ceil_div(start + self.src.size[axis], stride)

    def pads(self, *axes: int) -> bool:
        return any(any(self.overhang(phase, axis)) for phase in self.phases if phase.taps for axis in axes or range(3))

    def useful_share(self, *axes: int) -> float:
        """Of the largest phase's products, if padding is skipped on these axes."""
        f = max(self.phases, key=lambda phase: len(phase.taps))
        return math.prod(
            _present_share(self.src.size[a], f.size[a], f.kernel[a], self.stride[a], self.dilation[a], f.before[a])
            for a in axes
        )


@lru_cache(256)
def _present_share(cells: int, outputs: int, kernel: int, stride: int, dilation: int, before: int) -> float:
    """A long kernel is judged by some of its taps."""
    starts = [before - tap * dilation for tap in range(kernel // 64, kernel, kernel // 32 + 1)]
    present = (min(ceil_div(at + cells, stride), outputs) - max(ceil_div(at, stride), 0) for at in starts)
    return max(sum(max(count, 0) for count in present), 1) / (outputs * len(starts) or 1)


def forward(g: Geometry, x: Image, y: Image) -> Problem:
    taps = math.prod(g.kernel)
    before = triple(tuple(pair[0] for pair in g.padding), 0)
    phase = Phase((0, 0, 0), y.size, triple(g.kernel), before, tuple(range(taps)))
    return Problem(
        x, y, g.groups, triple(g.stride), triple(g.dilation), (1, 1, 1), (phase,), g.padding_mode, taps, False
    )


def _axis_phases(
    size: int, kernel: int, stride: int, dilation: int, before: int, every: bool
) -> list[tuple[int, int, int, list[int]]]:
    """(offset, size, before, taps) for `every` position within a stride, or else for those that a tap reaches.

    No tap ever meets an inserted zero.
    """
    taps: dict[int, list[int]] = {offset: [] for offset in range(min(stride, size) * every)}
    for k in reversed(range(kernel)):
        if (offset := (k * dilation - before) % stride) < size:
            taps.setdefault(offset, []).append(k)
    return [
        (offset, -((offset - size) // stride), (ks[0] * dilation - before - offset) // stride if ks else 0, ks)
        for offset, ks in sorted(taps.items()) or [(0, [])]
    ]


def _joins_phases(g: Geometry, dx: Image) -> bool:
    """Whether all phases along x read the same pixels of dy, and their channels alone would fill no vectors."""
    stride = g.stride[-1]
    alike = g.kernel[-1] % stride == g.padding[-1][0] % stride == g.x_size[-1] % stride == 0 and g.dilation[-1] == 1
    dense = dx.channels_last and dx.strides[2] == dx.channels
    dense |= dx.planar and not dx.blocked and stride >= SHORTEST_BLOCK
    return alike and g.groups == 1 and g.oc > 0 and dense and dx.channels < FEW_CHANNELS


def backward(g: Geometry, dy: Image, dx: Image, may_join: bool) -> Problem:
    joined = g.stride[-1] if may_join and _joins_phases(g, dx) else 1
    if joined > 1:
        kernel, padding = (*g.kernel[:-1], g.kernel[-1] // joined), (*g.padding[:-1], (g.padding[-1][0] // joined, 0))
        g = g._replace(kernel=kernel, stride=(*g.stride[:-1], 1), padding=padding)
        block, block_stride = (dx.channels * joined, 0) if dx.channels_last else (joined, dx.c_stride)
        dx = dx._replace(size=replaced(dx.size, 2, dx.size[2] // joined), strides=replaced(dx.strides, 2, block))
        dx = dx._replace(channels=dx.channels * joined, c_stride=1, block=block, block_stride=block_stride)
    kernel, stride, dilation = triple(g.kernel), triple(g.stride), triple(g.dilation)
    before = triple(tuple(pair[0] for pair in g.padding), 0)
    phases = []
    every = math.prod(map(min, stride, dx.size)) <= MOST_PHASES
    for axes in product(*map(_axis_phases, dx.size, kernel, stride, dilation, before, [every] * 3)):
        offset, size, pad, ks = zip(*axes, strict=True)
        taps = tuple((z * kernel[1] + y) * kernel[2] + x for z, y, x in product(*ks))
        phases.append(Phase(offset, size, triple(tuple(map(len, ks))), pad, taps))
    dilation = tuple(d // math.gcd(d, s) for d, s in zip(dilation, stride, strict=True))
    return Problem(
        dy, dx, g.groups, (1, 1, 1), dilation, stride, tuple(phases), "zeros", math.prod(kernel), True, joined
    )


def reached(g: Geometry, dy: Image, dx: Image) -> Problem:
    """The data gradient without the far ends of dx, which no window holds."""
    axes = zip(g.x_size, g.y_size, g.kernel, g.stride, g.dilation, g.padding, strict=True)
    size = tuple(max(min(x, (y - 1) * s + (k - 1) * d + 1 - before), 1) for x, y, k, s, d, (before, _) in axes)
    return backward(g._replace(x_size=size), dy, dx._replace(size=triple(size)), True)


def without_sums(p: Problem) -> Problem:
    """The epilogue alone, on all of the result."""
    nothing = Phase((0, 0, 0), p.dst.size, (0, 0, 0), (0, 0, 0), ())
    return p._replace(interleave=(1, 1, 1), phases=(nothing,))
