"""Normalization in float64 by sliding windows, for those of thousands of cells and those that overflow float32."""

import math

import numpy as np

from .._core import sliding
from .._core.sizes import ceil_div
from .._core.sliding import Array, at, boxes, slabs, slide, store, within
from .descriptor import LrnDesc

LARGEST_SAFE = 0.99 * float(np.finfo(np.float32).max)  # sum, allowing for its rounding


def nanoseconds(desc: LrnDesc, backward: bool) -> float:
    axes = len(desc.layout.spatial_axes) if desc.within_channel else 1
    return sliding.nanoseconds(desc.x.size, axes * (1 + backward))


def _normalized(desc: LrnDesc, x: Array, dy: Array | None = None, *, mends: bool) -> tuple[Array, Array | bool]:
    """The results, and which of them to store."""

    def sums(terms: Array, before: int, after: int) -> Array:
        terms = terms if desc.within_channel else terms.reshape(len(x), -1)  # joins blocks of channels
        for axis in range(1, terms.ndim):
            terms = slide(np.add, terms, axis, before, after)
        return terms.reshape(x.shape)

    before, after = (desc.size - 1) // 2, desc.size // 2
    squares = sums(x * x, before, after)
    u = desc.k + desc.scale * squares
    wanted = np.maximum(squares, abs(u)) > LARGEST_SAFE if mends else True
    g = (x if dy is None else dy) * u**-desc.beta
    if dy is None:
        return g, wanted
    dx = g - 2 * desc.scale * desc.beta * x * sums(g * x / u, after, before)
    return dx, sums(np.asarray(wanted, float), after, before) > 0 if mends else True


@np.errstate(all="ignore")
def normalize(desc: LrnDesc, inputs: list[Array], result: Array, mends: bool) -> None:
    """If it `mends`, it stores only the results that a sum too large for float32 reaches."""
    layout, axes = desc.layout, desc.layout.spatial_axes
    if not desc.within_channel:
        assert layout.channel_axis is not None
        axes = (layout.channel_axis, -1) if layout.block else (layout.channel_axis,)
    gain = max(abs(desc.scale), 1) * math.prod(min(desc.size, result.shape[axis]) for axis in axes)
    reach = desc.size // 2 * len(inputs)
    reaches = [reach] * len(axes)
    if not desc.within_channel and layout.block:
        reaches = [ceil_div(reach, layout.block), layout.block]
    for *given, out in slabs(axes, *inputs, result):
        for box in boxes(out.shape[1:], [2 * n for n in reaches]):
            read = [slice(max(own.start - n, 0), own.stop + n) for own, n in zip(box, reaches, strict=True)]
            x, *dy = (each[at(read)].astype(float) for each in given)
            if mends and np.nanmax(abs(x), initial=0) ** 2 * gain + abs(desc.k) <= LARGEST_SAFE:
                continue
            y, wanted = _normalized(desc, x, *dy, mends=mends)
            store(out[at(box)], (np.where(wanted, y, out[at(read)].astype(float)) if mends else y)[within(box, read)])
