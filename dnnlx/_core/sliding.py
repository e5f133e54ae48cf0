"""Windows that overlap so much that visiting each one's cells is too slow. Here time does not depend on their size."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Box = tuple[slice, ...]

NANOSECONDS = 25  # for each cell and axis
OVERHEAD = 100_000  # nanoseconds
BOX = 1 << 20  # cells
WINDOWS_PER_BOX = (3, 8, 8)  # at least, along each axis: boxes repeat their neighbours' work
SLAB = 1 << 16  # cells that are reduced together, unless the windows' axes have more


def _cut(shape: Sequence[int], least: Sequence[int], cells: int) -> Iterator[Box]:
    """Boxes of about so many cells, if their `least` extents allow. The outer axes are cut first."""
    steps = list(shape)
    for axis, length in enumerate(shape):
        steps[axis] = min(max(cells * length // math.prod(steps), least[axis], 1), length)
    cuts = zip(shape, steps, strict=True)
    return product(*([slice(low, min(low + step, n)) for low in range(0, n, step)] for n, step in cuts))


def boxes(shape: Sequence[int], windows: Sequence[int], cells_each: float = 1) -> Iterator[Box]:
    """Cuts the results along the windows' axes, so that memory follows the window's size and not the tensor's."""
    least = [count * n for count, n in zip(WINDOWS_PER_BOX, windows, strict=False)]
    return _cut(shape, least, int(BOX / cells_each))


def at(box: Sequence[slice]) -> Box:
    """The index of a box in a slab."""
    return (slice(None), *box)


def within(box: Sequence[slice], outer: Sequence[slice]) -> Box:
    """The index of a box in the part of a slab that a larger one holds."""
    return at([slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)])


def slide(combine: np.ufunc, values: Array, axis: int, before: int, after: int, nothing: complex = 0) -> Array:
    """Combines each value with its neighbours along an axis, subtracting nothing, so that NaN and Inf stay local.

    With the axis cut into blocks of a window's length, each window is the end of one block and the start of the next.
    """
    result, length = np.empty_like(values), values.shape[axis]
    before, after = min(before, length), min(after, length)
    window = before + 1 + after
    for slab in _cut(values.shape, [length * (n == axis) for n in range(values.ndim)], SLAB) if values.size else ():
        lines, out = (np.moveaxis(each[slab], axis, -1) for each in (values, result))
        others = lines.shape[:-1]
        blocks = np.full((*others, (length - 1) // window + 2, window), nothing, values.dtype)
        blocks.reshape(*others, -1)[..., before : before + length] = lines
        ends = combine.accumulate(blocks[..., :-1, ::-1], -1)[..., ::-1]
        combine(ends[..., 1:], combine.accumulate(blocks[..., 1:, :-1], -1), out=ends[..., 1:])
        out[...] = ends.reshape(*others, -1)[..., :length]
    return result


def slabs(axes: tuple[int, ...], *tensors: Array) -> Iterator[list[Array]]:
    """Matching views of each tensor, whole along `axes`, which follow one other axis."""
    count = len(axes)
    views = [np.moveaxis(tensor, axes, range(-count, 0))[None] for tensor in tensors]
    *outer, inner = views[0].shape[:-count]
    step = max(SLAB // math.prod(views[0].shape[-count:]), 1)
    for index in np.ndindex(*outer):
        for first in range(0, inner, step):
            yield [view[index][first : first + step] for view in views]


def store(out: Array, values: Array) -> None:
    """As kernels do: integers round half to even and saturate, and NaN becomes 0."""
    if out.dtype.kind in "iu":
        values = np.clip(np.rint(np.nan_to_num(values)), np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
    out[...] = values


def nanoseconds(cells: int, slides: int) -> float:
    return OVERHEAD + NANOSECONDS * cells * slides
