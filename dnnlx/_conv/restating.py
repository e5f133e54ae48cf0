"""Other forms of a problem, which make the same sums."""

from itertools import pairwise

from .._core.layout import Image, Triple, replaced, triple
from .._core.sizes import ceil_div
from .problem import Phase, Problem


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
        return replaced(replaced(values, axis - 1, along_q), axis, along_r)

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
        image._replace(n=1, size=replaced(image.size, 0, image.n), strides=replaced(image.strides, 0, image.n_stride))
        for image in (p.src, p.dst)
    )
    phases = tuple(phase._replace(size=replaced(phase.size, 0, p.dst.n)) for phase in p.phases)
    p = p._replace(
        src=src, dst=dst, phases=phases, stride=replaced(p.stride, 0, 1), interleave=replaced(p.interleave, 0, 1)
    )
    return [permuted(p, 1, 2, 0)]


def channels_as_planes(p: Problem) -> Problem:
    """The same sums over one channel of a volume, with the weights as they lie; `p` if its planes cannot be that."""
    phase, src = p.phases[0], p.src
    flat = src.size[0] == p.dst.size[0] == 1 and _is_pointwise(p, 0) and phase.taps == tuple(range(p.stored_taps))
    if not (flat and p.groups == 1 and src.planar and not src.blocked and not p.transposed):
        return p
    src = src._replace(
        size=replaced(src.size, 0, p.ic), strides=replaced(src.strides, 0, src.c_stride), channels=1, block=1
    )
    taps = p.ic * p.stored_taps
    phase = phase._replace(kernel=replaced(phase.kernel, 0, p.ic), taps=tuple(range(taps)))
    p = p._replace(stride=replaced(p.stride, 0, 1), dilation=replaced(p.dilation, 0, 1))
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


def permuted(p: Problem, *axes: int) -> Problem:
    """The axes that have taps must keep their order."""

    def take(values: Triple) -> Triple:
        return triple(tuple(values[axis] for axis in axes))

    src, dst = (image._replace(size=take(image.size), strides=take(image.strides)) for image in (p.src, p.dst))
    phases = tuple(Phase(take(f.offset), take(f.size), take(f.kernel), take(f.before), f.taps) for f in p.phases)
    stride, dilation, interleave = map(take, (p.stride, p.dilation, p.interleave))
    return p._replace(src=src, dst=dst, phases=phases, stride=stride, dilation=dilation, interleave=interleave)


def _subsampled(p: Problem, axis: int) -> Problem:
    strides = replaced(p.src.strides, axis, p.src.strides[axis] * p.stride[axis])
    src = p.src._replace(size=replaced(p.src.size, axis, p.dst.size[axis]), strides=strides)
    return p._replace(src=src, stride=replaced(p.stride, axis, 1))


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
