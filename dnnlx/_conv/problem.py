"""A convolution in either direction, as forward phases between two images."""

import math
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple

from .._core.layout import Image, Triple, triple
from .._core.panels import ceil_div
from .geometry import Geometry

FEW_CHANNELS = 32
SHORTEST_BLOCK = 4  # pixels of a plane that are worth moving as one
MOST_PHASES = 64  # of a data gradient, beyond which those that no tap reaches are left out

Box = tuple[int, int, int, int]  # extents along n, z, y and x


class Phase(NamedTuple):
    """dst[offset + j * interleave] = sum over k of src[j * stride + k * dilation - before] * w[taps[k]], j < size."""

    offset: Triple
    size: Triple
    kernel: Triple  # 0 on some axis if no tap reaches these outputs
    before: Triple  # may be negative
    taps: tuple[int, ...]  # for each k in row-major order, its index among the stored taps of w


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

    def weight_strides(self) -> dict[str, int]:
        """As `Panels` takes them."""
        inner, outer = self.stored_taps, self.stored_taps * (self.oc if self.transposed else self.ic)
        column, k = (inner, outer) if self.transposed else (outer, inner)
        return {"column_stride": column, "k_stride": k, "matrix_stride": self.ic * self.oc * self.stored_taps}

    def overhang(self, phase: Phase, axis: int) -> tuple[int, int]:
        """How far the phase reads before and after the source."""
        last = (phase.size[axis] - 1) * self.stride[axis] + (phase.kernel[axis] - 1) * self.dilation[axis]
        return max(phase.before[axis], 0), max(last - phase.before[axis] + 1 - self.src.size[axis], 0)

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
        dx = dx._replace(size=_with(dx.size, 2, dx.size[2] // joined), strides=_with(dx.strides, 2, block))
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


def undilated(p: Problem) -> list[Problem]:
    """The same sums with no dilation along the outermost axis of a row or plane; none if that cannot be.

    Position `q * dilation + r` becomes (q, r), with the taps along q. If the axis ends within a q, the r that have one
    more make a problem of their own.
    """
    phase, axis = p.phases[0], 1 if p.dilation[1] > 1 else 2
    step, sizes = p.dilation[axis], (p.src.size[axis], p.dst.size[axis])
    plain = p.interleave == (1, 1, 1) and p.stride[axis] == 1 and (p.padding_mode == "zeros" or not p.pads(axis))
    free = p.src.size[axis - 1] == p.dst.size[axis - 1] == 1 and _is_pointwise(p, axis - 1)
    if not (
        plain and free and 1 < step <= min(sizes) and phase.before[axis] % step == (sizes[0] - sizes[1]) % step == 0
    ):
        return []

    def split(values: Triple, along_q: int, along_r: int) -> Triple:
        return _with(_with(values, axis - 1, along_q), axis, along_r)

    def part(image: Image, first: int, end: int) -> Image:
        size, stride = split(image.size, ceil_div(image.size[axis] - first, step), end - first), image.strides[axis]
        return image._replace(size=size, strides=split(image.strides, step * stride, stride), start=first * stride)

    kernel, before = split(phase.kernel, phase.kernel[axis], 1), split(phase.before, phase.before[axis] // step, 0)
    p = p._replace(stride=split(p.stride, 1, 1), dilation=split(p.dilation, 1, 1))
    cuts = sorted({0, sizes[0] % step, step})
    images = [(part(p.src, *ends), part(p.dst, *ends)) for ends in pairwise(cuts)]
    return [
        p._replace(src=src, dst=dst, phases=(phase._replace(size=dst.size, kernel=kernel, before=before),))
        for src, dst in images
    ]


def across_images(p: Problem) -> list[Problem]:
    """The same sums with the batch as the last axis, which gives tiny images long rows; none if no axis is free."""
    if p.src.size[0] * p.dst.size[0] > 1 or not _is_pointwise(p, 0) or p.src.blocked or p.dst.blocked:
        return []
    src, dst = (
        image._replace(n=1, size=_with(image.size, 0, image.n), strides=_with(image.strides, 0, image.n_stride))
        for image in (p.src, p.dst)
    )
    phases = tuple(phase._replace(size=_with(phase.size, 0, p.dst.n)) for phase in p.phases)
    p = p._replace(src=src, dst=dst, phases=phases, stride=_with(p.stride, 0, 1), interleave=_with(p.interleave, 0, 1))
    return [permuted(p, 1, 2, 0)]


def channels_as_planes(p: Problem) -> Problem:
    """The same sums over one channel of a volume, with the weights as they lie; `p` if its planes cannot be that."""
    phase, src = p.phases[0], p.src
    flat = src.size[0] == p.dst.size[0] == 1 and _is_pointwise(p, 0) and phase.taps == tuple(range(p.stored_taps))
    if not (flat and p.groups == 1 and src.planar and not src.blocked and not p.transposed):
        return p
    src = src._replace(size=_with(src.size, 0, p.ic), strides=_with(src.strides, 0, src.c_stride), channels=1, block=1)
    taps = p.ic * p.stored_taps
    phase = phase._replace(kernel=_with(phase.kernel, 0, p.ic), taps=tuple(range(taps)))
    p = p._replace(stride=_with(p.stride, 0, 1), dilation=_with(p.dilation, 0, 1))
    return p._replace(src=src._replace(c_stride=1), phases=(phase,), stored_taps=taps)


def simplified(p: Problem) -> Problem:
    """The same sums with rows as long as they can be, and with no input that no tap reads."""
    if 0 in (p.src.channels, *p.src.size):
        return p._replace(phases=tuple(phase._replace(kernel=(0, 0, 0), taps=()) for phase in p.phases))
    p = p._replace(
        dilation=triple(tuple(d if any(f.kernel[a] > 1 for f in p.phases) else 1 for a, d in enumerate(p.dilation)))
    )
    for _ in range(2):
        if p.dst.size[2] == p.src.size[2] == 1 and _is_pointwise(p, 2):
            p = permuted(p, 2, 0, 1)
    if p.interleave != (1, 1, 1):
        return p
    for axis in range(3):
        # A kernel that gathers along a planar row needs to know the row's stride.
        if _is_pointwise(p, axis) and (axis < 2 or not p.src.planar):
            p = _subsampled(p, axis)
    plain = [_is_pointwise(p, axis) and p.stride[axis] == 1 for axis in range(3)]
    return _joined(p) if all(plain) else _planes_as_rows(p) if plain[1] and plain[2] else p


def _is_pointwise(p: Problem, axis: int) -> bool:
    return all(phase.kernel[axis] == 1 and phase.before[axis] == 0 for phase in p.phases) and not p.pads(axis)


def _with(values: Triple, axis: int, value: int) -> Triple:
    return triple((*values[:axis], value, *values[axis + 1 :]))


def permuted(p: Problem, *axes: int) -> Problem:
    """The axes that have taps must keep their order."""

    def take(values: Triple) -> Triple:
        return triple(tuple(values[axis] for axis in axes))

    src, dst = (image._replace(size=take(image.size), strides=take(image.strides)) for image in (p.src, p.dst))
    phases = tuple(Phase(take(f.offset), take(f.size), take(f.kernel), take(f.before), f.taps) for f in p.phases)
    stride, dilation, interleave = map(take, (p.stride, p.dilation, p.interleave))
    return p._replace(src=src, dst=dst, phases=phases, stride=stride, dilation=dilation, interleave=interleave)


def _subsampled(p: Problem, axis: int) -> Problem:
    strides = _with(p.src.strides, axis, p.src.strides[axis] * p.stride[axis])
    src = p.src._replace(size=_with(p.src.size, axis, p.dst.size[axis]), strides=strides)
    return p._replace(src=src, stride=_with(p.stride, axis, 1))


def _planes_as_rows(p: Problem) -> Problem:
    """For taps along z alone, which become taps along y: kernels can slide along that."""
    if any(image.strides[1] != p.dst.size[2] * image.strides[2] for image in (p.src, p.dst)):
        return p
    size = (p.dst.size[0], p.dst.size[1] * p.dst.size[2], 1)
    src, dst = (
        image._replace(size=(image.size[0], *size[1:]), strides=(image.strides[0], image.strides[2], 0))
        for image in (p.src, p.dst)
    )
    return permuted(p._replace(src=src, dst=dst, phases=(p.phases[0]._replace(size=size),)), 2, 0, 1)


def _joined(p: Problem) -> Problem:
    """Joins the outer axes to x for as long as both images run on without a gap."""
    if p.extent[1:] == (1, 1, 1):
        src, dst = (image._replace(strides=(0, 0, image.n_stride)) for image in (p.src, p.dst))
        p = p._replace(src=src, dst=dst)
    extents, row = list(p.extent), p.extent[3]
    for axis in (2, 1, 0):
        if extents[axis] > 1 and any((i.n_stride, *i.strides)[axis] != row * i.strides[2] for i in (p.src, p.dst)):
            break
        row, extents[axis] = row * extents[axis], 1
    size = (extents[1], extents[2], row)
    src, dst = (image._replace(n=extents[0], size=size) for image in (p.src, p.dst))
    return p._replace(src=src, dst=dst, phases=(p.phases[0]._replace(size=size),))
