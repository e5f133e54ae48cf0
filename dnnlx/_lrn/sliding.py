"""Normalization in float64 by sliding windows, for those of thousands of cells."""

import numpy as np

from .._core import sliding
from .._core.panels import ceil_div
from .._core.sliding import Array, at, boxes, slabs, slide, store, within
from .descriptor import LrnDesc


def nanoseconds(desc: LrnDesc, backward: bool) -> float:
    axes = len(desc.layout.spatial_axes) if desc.within_channel else 1
    return sliding.nanoseconds(desc.x.size, axes * (1 + backward))


def _normalized(desc: LrnDesc, x: Array, dy: Array | None = None) -> Array:
    def sums(terms: Array, before: int, after: int) -> Array:
        terms = terms if desc.within_channel else terms.reshape(len(x), -1)  # joins blocks of channels
        for axis in range(1, terms.ndim):
            terms = slide(np.add, terms, axis, before, after)
        return terms.reshape(x.shape)

    before, after = (desc.size - 1) // 2, desc.size // 2
    u = desc.k + desc.scale * sums(x * x, before, after)
    g = (x if dy is None else dy) * u**-desc.beta
    return g if dy is None else g - 2 * desc.scale * desc.beta * x * sums(g * x / u, after, before)


@np.errstate(all="ignore")
def normalize(desc: LrnDesc, inputs: list[Array], result: Array) -> None:
    layout, axes = desc.layout, desc.layout.spatial_axes
    if not desc.within_channel:
        assert layout.channel_axis is not None
        axes = (layout.channel_axis, -1) if layout.block else (layout.channel_axis,)
    reach = desc.size // 2 * len(inputs)
    reaches = [reach] * len(axes)
    if not desc.within_channel and layout.block:
        reaches = [ceil_div(reach, layout.block), layout.block]
    for *given, out in slabs(axes, *inputs, result):
        for box in boxes(out.shape[1:], [2 * n for n in reaches]):
            read = [slice(max(own.start - n, 0), own.stop + n) for own, n in zip(box, reaches, strict=True)]
            y = _normalized(desc, *(each[at(read)].astype(float) for each in given))
            store(out[at(box)], y[within(box, read)])
