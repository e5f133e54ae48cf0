"""Windows that overlap so much that visiting each one's cells is too slow. Here time does not depend on their size."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NANOSECONDS = 25  # for each cell and axis
OVERHEAD = 100_000  # nanoseconds
BAND = 1 << 20  # cells
SLAB = 1 << 16  # cells that are reduced together, unless the windows' axes have more


def slide(combine: np.ufunc, values: Array, axis: int, before: int, after: int, nothing: complex = 0) -> Array:
    """Combines each value with its neighbours along an axis, subtracting nothing, so that NaN and Inf stay local.

    With the axis cut into blocks of a window's length, each window is the end of one block and the start of the next.
    """
    values = np.moveaxis(values, axis, -1)
    *others, length = values.shape
    before, after = min(before, length), min(after, length)
    window = before + 1 + after
    blocks = np.full((*others, (length - 1) // window + 2, window), nothing, values.dtype)
    blocks.reshape(*others, -1)[..., before : before + length] = values
    ends = combine.accumulate(blocks[..., :-1, ::-1], -1)[..., ::-1]
    combine(ends[..., 1:], combine.accumulate(blocks[..., 1:, :-1], -1), out=ends[..., 1:])
    return np.moveaxis(ends.reshape(*others, -1)[..., :length], -1, axis)


def slabs(axes: tuple[int, ...], *tensors: Array) -> Iterator[list[Array]]:
    """Matching views of each tensor, whole along `axes`, which follow one other axis."""
    count = len(axes)
    views = [np.moveaxis(tensor, axes, range(-count, 0))[None] for tensor in tensors]
    *outer, inner = views[0].shape[:-count]
    step = max(SLAB // math.prod(views[0].shape[-count:]), 1)
    for index in np.ndindex(*outer):
        for first in range(0, inner, step):
            yield [view[index][first : first + step] for view in views]


def bands(length: int, inner: int, window: int) -> list[tuple[int, int]]:
    """Cuts an axis whose steps hold `inner` cells, so that memory and the wait for Ctrl-C follow the window's size."""
    step = max(BAND // inner, 2 * window)
    return [(low, min(low + step, length)) for low in range(0, length, step)]


def nanoseconds(cells: int, slides: int) -> float:
    return OVERHEAD + NANOSECONDS * cells * slides
