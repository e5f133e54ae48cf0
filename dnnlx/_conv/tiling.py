"""Winograd's tiles: which sizes are accurate enough, their filters, and how many a box has."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product

from .._core.dnnlx_jit import CROSS_SPAN
from .._core.dtypes import S32
from .._core.kernels import Dot
from .._core.layout import Box
from .._core.sizes import ceil_div, even_part
from . import exact
from .problem import Phase
from .request import Request
from .toom_cook import Filter, minimal_filter, most_products, shares

MOST_PRODUCTS = 256  # along one axis, which has no more inputs: see LONGEST_SIDE in tiles.pxd
MOST_POINTS = 512  # in a tile
NEEDS = (
    "an axis with several outputs, more taps than its stride, and not both a stride and a dilation; a kernel so small "
    f"that a tile has at most {MOST_POINTS} products, and {MOST_PRODUCTS} along one axis"
)
# On random data the largest error over the largest result is about 2e-8 * Filter.error * sqrt(24 + channels summed in
# one accumulator), so this budget keeps it near half of the 2e-5 that is promised.
ERROR_BUDGET = 460
LARGE_SUMS = (2**27, 2**29)  # what F(4,3) recovers beside F(3,3), and what that does on two axes
SLICES = (256, 128, 64)  # input channels in one accumulator

Sizes = tuple[int, ...]


def algorithm_name(sizes: Sizes) -> str:
    return "winograd_f" + "x".join(map(str, dict.fromkeys(size for size in sizes if size > 1)))


def product_dot(r: Request) -> Dot:
    return Dot.S16 if r.sums == S32 else Dot.F32


def product_steps(r: Request) -> int:
    """The lanes that a pixel's channels take. An odd last integer is paired with a zero."""
    return ceil_div(r.problem.ic, product_dot(r).group)


def axis_filters(r: Request, phase: Phase, sizes: Sizes) -> list[Filter]:
    axes = zip(sizes, phase.kernel, r.problem.stride, strict=True)
    if r.sums != S32:
        return [minimal_filter(*axis) for axis in axes]
    return [exact.integer_filter(*axis, i < 2) for i, axis in enumerate(axes)]


def _fits_int16(r: Request, sizes: Sizes, crossed: bool = False) -> bool:
    return all(exact.fits_int16(axis_filters(r, phase, sizes), crossed) for phase in r.problem.phases)


def _result_limit(r: Request, sizes: Sizes) -> int:
    return min(exact.result_limit(axis_filters(r, phase, sizes)) for phase in r.problem.phases)


def _largest_sum(r: Request) -> int:
    return 255 * 128 * r.problem.ic * r.problem.taps


def _is_exact(r: Request, sizes: Sizes) -> bool:
    """Once the weights have proved too large for some tiles, others must recover half of the largest possible sum."""
    least, most = LARGE_SUMS
    wanted = min(max(_largest_sum(r) // 2, least), most) * r.large_sums
    return _fits_int16(r, sizes) and _result_limit(r, sizes) >= wanted


def crosses(r: Request, sizes: Sizes) -> bool:
    """Whether the products are crossed (balance.hpp), which for integers is exact."""
    deep = r.sums == S32 and product_steps(r) >= CROSS_SPAN * (2 if r.machine.weaves else 1)
    return deep and r.machine.adds_beside_dots and _fits_int16(r, sizes, crossed=True)


def _tiles_along(extent: int, size: int, dilation: int) -> int:
    blocks, rest = divmod(extent, size * dilation)
    return blocks * dilation + min(rest, dilation)


def tile_count(r: Request, box: Box, sizes: Sizes) -> int:
    return box[0] * math.prod(map(_tiles_along, box[1:], sizes, r.problem.dilation))


def trimmed_sizes(r: Request, sizes: Sizes) -> list[int]:
    """Along y and x: the tile's size if a short last tile leaves out the points that it does not need, or else 1."""
    return [sizes[a] if r.problem.dilation[a] == summed_planes(r, sizes) == 1 else 1 for a in (1, 2)]


def needed_share(r: Request, box: Box, sizes: Sizes, filters: list[Filter]) -> float:
    """Of all the tiles' products."""
    share = 1.0
    for extent, count, size, f in zip(r.problem.extent[2:], box[2:], trimmed_sizes(r, sizes), filters[1:], strict=True):
        if rest := extent % size:
            wanted = (1 << rest) - 1 << (rest < size - 1 and (extent - 1) % count >= size)
            share *= 1 - sum(not bits & wanted for bits in f.feeds) / (f.products * ceil_div(extent, size))
    return share


@cache
def axis_options(
    integer: bool, extent: int, taps: int, stride: int, dilation: int
) -> list[tuple[int, int, int, float]]:
    """(size, tiles, products, error) of each tile size that needs fewer products than all smaller ones."""
    longest, options = ceil_div(taps, stride), [(1, extent, taps, 1.0)]
    if longest < 2 or taps >= MOST_PRODUCTS or (stride > 1 and dilation > 1):
        return options
    for size in range(2, most_products(integer) + 2 - min(longest, 3)):
        tiles = _tiles_along(extent, size, dilation)
        products = taps + (size - 1) * len(shares(size, taps, stride, integer))
        if products <= MOST_PRODUCTS and tiles * products < options[-1][1] * options[-1][2]:
            options.append((size, tiles, products, minimal_filter(size, taps, stride, integer).error))
    return options


def _error_budget(r: Request, longest_slice: int) -> float:
    least = 15 + 32 // (r.problem.ic or 1)  # the error of few channels varies more from one set of weights to the next
    steps = max(even_part(r.problem.ic, longest_slice), least)
    rounded_anyway = r.problem.src.dtype.itemsize == r.problem.dst.dtype.itemsize == 2
    return ERROR_BUDGET * (4 if rounded_anyway else 1) / math.sqrt(24 + steps + r.problem.ic / steps)


def summed_channels(r: Request, filters: list[Filter]) -> int:
    error = math.prod(f.error for f in filters)
    return even_part(r.problem.ic, next((s for s in SLICES if error <= _error_budget(r, s)), SLICES[-1]))


def tile_sizes(r: Request) -> Iterator[Sizes]:
    """The tile sizes that are accurate enough, or for integers exact; roughly the fastest first."""
    p, integer, ranked = r.problem, r.sums == S32, []
    kernel = (max(phase.kernel[axis] for phase in p.phases) for axis in range(3))
    budget = math.inf if integer else _error_budget(r, SLICES[-1])
    streaming = 16 if r.fresh_weights else 9  # tiles whose arithmetic takes as long as their weights
    for z, y, x in product(*map(axis_options, [integer] * 3, p.extent[1:], kernel, p.stride, p.dilation)):
        points = z[2] * y[2] * x[2]
        if z[3] * y[3] * x[3] > budget or z[0] * y[0] * x[0] == 1 or points > MOST_POINTS:
            continue
        ranked.append((points * (p.dst.n * z[1] * y[1] * x[1] + streaming), (z[0], y[0], x[0])))
    yield from (sizes for _, sizes in sorted(ranked) if not integer or _is_exact(r, sizes))


def sum_check(r: Request, sizes: Sizes) -> exact.SmallSums | None:
    """For integer layers so deep that some weights would make results too large to recover."""
    p, limit = r.problem, _result_limit(r, sizes) if r.sums == S32 else None
    if limit is None or _largest_sum(r) < limit:
        return None
    shape = (p.groups, *((p.ic, p.oc) if p.transposed else (p.oc, p.ic)), p.stored_taps)
    return exact.SmallSums(shape, 1 if p.transposed else 2, limit)


def summed_planes(r: Request, sizes: Sizes) -> int:
    """Integers cannot afford a third transformed axis. Each plane is then transformed alone, once for all the outputs
    of a box, and the taps along z are the batch of each product. All phases must have as many.
    """
    depths = {phase.kernel[0] for phase in r.problem.phases}
    return min(depths) if r.sums == S32 and sizes[0] == r.problem.stride[0] == len(depths) == 1 else 1


def transformed_tiles(r: Request, box: Box, sizes: Sizes) -> int:
    depth = box[1] + (summed_planes(r, sizes) - 1) * r.problem.dilation[0]
    return tile_count(r, (box[0], depth, box[2], box[3]), sizes)


def data_filters(r: Request, phase: Phase, sizes: Sizes) -> list[Filter]:
    """The filters as the input and output transforms see them."""
    filters = axis_filters(r, phase, sizes)
    return [minimal_filter(1, 1, 1), *filters[1:]] if summed_planes(r, sizes) > 1 else filters
