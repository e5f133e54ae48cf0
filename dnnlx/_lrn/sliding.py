"""Normalization in float64 by sliding windows, for those of thousands of cells."""

import numpy as np

from .._core import sliding
from .._core.sliding import Array, slabs, slide
from .descriptor import LrnDesc


def nanoseconds(desc: LrnDesc, backward: bool) -> float:
    axes = len(desc.layout.spatial_axes) if desc.within_channel else 1
    return sliding.nanoseconds(desc.x.size, axes * (1 + backward))


def _sums(terms: Array, before: int, after: int) -> Array:
    for axis in range(1, terms.ndim):
        terms = slide(np.add, terms, axis, before, after)
    return terms


@np.errstate(all="ignore")
def normalize(desc: LrnDesc, inputs: list[Array], result: Array) -> None:
    layout, before, after = desc.layout, (desc.size - 1) // 2, desc.size // 2
    axes = layout.spatial_axes
    if not desc.within_channel:
        assert layout.channel_axis is not None
        axes = (layout.channel_axis, -1) if layout.block else (layout.channel_axis,)
    for *given, out in slabs(axes, *inputs, result):
        x, *dy = (each.astype(float).reshape(out.shape if desc.within_channel else (len(out), -1)) for each in given)
        u = desc.k + desc.scale * _sums(x * x, before, after)
        y = (dy[0] if dy else x) * u**-desc.beta
        if dy:
            y -= 2 * desc.scale * desc.beta * x * _sums(y * x / u, after, before)
        if out.dtype.kind in "iu":
            y = np.clip(np.rint(np.nan_to_num(y)), np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
        out[...] = y.reshape(out.shape)
