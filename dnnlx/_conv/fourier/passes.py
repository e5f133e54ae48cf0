"""The passes of a transform of 2n reals.

The signal is a polynomial modulo X**2n + 1. With its second half as the imaginary parts, it is one modulo X**n - i.
A pass of radix R splits each block, a remainder modulo X**m - c, into those modulo the R factors X**(m/R) - c**(1/R):
it scales point r by c**(r/R) and takes a plain DFT. Once blocks are as short as a vector, they are transposed into the
lanes. The spectrum is left in whatever order this gives.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.cpu import Machine
from ..._core.dtypes import DType
from ..._core.kernels import ButterflySpec, Points, ReorderSpec, plain_store
from ..._core.program import Program, Value, fma, lower, maximum, minimum, read

SCANNED = 16  # vectors that a scan reduces to one
PORTABLE_RUN = 64  # numbers that a portable kernel takes through a program at a time
WIDE_RADIX = 4  # its points all share a set of the L1 cache

Complex = tuple[Value, Value]


class Radices(NamedTuple):
    """A leaf is a block that passes through L1 while the others wait."""

    wide: tuple[int, ...]  # cut the signal into leaves
    near: tuple[int, ...]  # cut a leaf into vectors
    inner: tuple[int, ...]  # cut those, transposed, into numbers

    @property
    def lanes(self) -> int:
        return math.prod(self.inner)

    @property
    def leaf(self) -> int:
        return math.prod(self.near) * self.lanes

    @property
    def n(self) -> int:
        return math.prod(self.wide) * self.leaf


class Pass(NamedTuple):
    forward: ButterflySpec
    inverse: ButterflySpec
    factors: NDArray[np.floating]  # [leaf][block][point][cosine or sine][column], all leaves as one if it is wide


def _split(n: int, largest: int) -> tuple[int, ...]:
    """A power of two as the fewest nearly equal radices."""
    bits = n.bit_length() - 1
    count = -(-bits // (largest.bit_length() - 1))
    return tuple(1 << (bits + i) // count for i in range(count))


def _vector_length(machine: Machine, dtype: DType) -> int:
    return PORTABLE_RUN if machine.isa == "portable" else machine.lanes(dtype)


def shortest_signal(machine: Machine, dtype: DType) -> int:
    """It has a square of vectors to transpose, and a whole run to scan."""
    lanes = _vector_length(machine, dtype)
    return max(2 * lanes, SCANNED) * lanes


def radices(machine: Machine, dtype: DType, n: int) -> Radices:
    """For 2n reals: `shortest_signal` times a power of two, or three times that."""
    lanes, largest = _vector_length(machine, dtype), 8 if machine.isa == "portable" else machine.registers // 4
    fitting, even = 1 << (machine.l1_bytes // (8 * dtype.itemsize)).bit_length() - 1, n & -n
    leaf = min(even, max(fitting, lanes**2))
    wide = (3,) * (n > even) + _split(even // leaf, WIDE_RADIX)
    return Radices(wide, _split(leaf // lanes, largest), _split(lanes, largest))


def _butterfly(a: Complex, b: Complex, eighths: int, scale: float = 1) -> tuple[Complex, Complex]:
    """a + b and a - b, with b scaled and turned by so many eighths of a circle."""
    if eighths % 2:
        b, scale = (b[0] - b[1], b[0] + b[1]), scale * math.sqrt(0.5)

    def both(x: Value, y: Value) -> tuple[Value, Value]:
        return (x + y, x - y) if scale == 1 else (fma(y, scale, x), fma(y, -scale, x))

    re, im = (both(a[0], b[1])[::-1], both(a[1], b[0])) if eighths >= 2 else (both(a[0], b[0]), both(a[1], b[1]))
    return (re[0], im[0]), (re[1], im[1])


def _dft(x: Sequence[Complex]) -> list[Complex]:
    if len(x) == 1:
        return list(x)
    if len(x) == 3:
        total, difference = _butterfly(x[1], x[2], 0)
        middle = fma(total[0], -0.5, x[0][0]), fma(total[1], -0.5, x[0][1])
        return [(x[0][0] + total[0], x[0][1] + total[1]), *_butterfly(middle, difference, 2, math.sqrt(0.75))]
    halves = enumerate(zip(_dft(x[::2]), _dft(x[1::2]), strict=True))
    sums, differences = zip(*(_butterfly(a, b, 8 * k // len(x)) for k, (a, b) in halves), strict=True)
    return [*sums, *differences]


def _inputs(first: int, count: int) -> list[Complex]:
    return [(read(2 * i), read(2 * i + 1)) for i in range(first, first + count)]


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], fma(a[0], b[1], a[1] * b[0])


@cache
def _program(radix: int, inverse: bool) -> Program:
    """The inverse reads and writes each number with its parts swapped, which conjugates every factor."""

    def scaled(x: list[Complex]) -> list[Complex]:
        return [x[0], *map(_times, x[1:], _inputs(radix, radix - 1))]

    x = _inputs(0, radix)
    return lower([part for y in (scaled(_dft(x)) if inverse else _dft(scaled(x))) for part in y])


def _pass(dtype: DType, angles: NDArray[np.floating], radix: int, stride: int, planes: tuple[int, int]) -> Pass:
    """`angles` are those of c, as [leaf][block][column]. `planes` is the distance of the imaginary parts from the real
    ones, before and after the pass. Blocks with the same angles in each column lie between a block's points.
    """
    _, blocks, columns = angles.shape
    turns = angles[:, :, None] * (np.arange(1, radix)[:, None] / radix)
    factors = np.stack([np.cos(turns), np.sin(turns)], 3).astype(dtype, "C")
    table = Points(tuple(range(0, 2 * (radix - 1) * columns, columns)), 2 * (radix - 1) * columns)
    loops, block_stride = (blocks, stride, True), radix * stride
    if columns > 1:
        loops = (blocks * stride // columns, columns, False)
    if stride > columns > 1:
        table, block_stride = table._replace(block_stride=0), columns

    def points(plane: int, order: int) -> Points:
        return Points(tuple(r * stride + part for r in range(radix) for part in (0, plane)[::order]), block_stride)

    return Pass(
        ButterflySpec(dtype, _program(radix, False), points(planes[0], 1), table, points(planes[1], 1), *loops),
        ButterflySpec(dtype, _program(radix, True), points(planes[1], -1), table, points(planes[0], -1), *loops),
        factors,
    )


def passes(dtype: DType, shape: Radices) -> list[Pass]:
    """A leaf is in the signal before the near passes and after the inner ones, and in between by itself."""
    n, leaf, every = shape.n, shape.leaf, [*shape.wide, *shape.near, *shape.inner]
    planes = [n] * (len(shape.wide) + 1) + [leaf] * (len(shape.near) + len(shape.inner) - 1) + [n]
    angles, made = np.full((1, 1, 1), np.pi / 2), []
    for i, radix in enumerate(every):
        if i == len(shape.wide):
            angles = angles.reshape(n // leaf, 1, 1)
        if i == len(every) - len(shape.inner):
            angles = angles.swapaxes(1, 2)
        stride = n // (radix * math.prod(angles.shape[:2]))
        made.append(_pass(dtype, angles, radix, stride, (planes[i], planes[i + 1])))
        angles = (angles[:, :, None] + 2 * np.pi * np.arange(radix)[:, None]) / radix
        angles = angles.reshape(len(angles), -1, angles.shape[3])
    return made


def transposition(dtype: DType, length: int, rows: int) -> ReorderSpec:
    """Of `length` numbers, which become `rows` rows."""
    return ReorderSpec(dtype, 1, rows, plain_store(dtype, dtype, length // rows))


def product(dtype: DType, shape: Radices, terms: int, strides: tuple[int, int], adds: bool) -> ButterflySpec:
    """Sums a leaf of some spectra, each times the conjugate of a filter's, since the taps correlate."""
    (held,) = _inputs(2 * terms, 1)
    re, im, minus = [held[0]] * adds, [held[1]] * adds, list[Value]()
    for x, w in zip(_inputs(0, terms), _inputs(terms, terms), strict=True):
        for sums, a, b in ((re, x[0], w[0]), (re, x[1], w[1]), (im, x[1], w[0]), (minus, x[0], w[1])):
            sums.append(fma(a, b, sums[-1]) if sums else a * b)
    src, filters = (Points(tuple(i * s + part for i in range(terms) for part in (0, shape.n)), 0) for s in strides)
    program = lower([re[-1], im[-1] - minus[-1]])
    return ButterflySpec(dtype, program, src, filters, Points((0, shape.n), 0), 1, shape.leaf, False)


def scan(dtype: DType, shape: Radices) -> ButterflySpec:
    """The largest magnitude in each lane of each run of vectors, or NaN unless all are finite; then the smallest."""
    (total, *rest), lanes = map(read, range(SCANNED)), shape.lanes
    largest = smallest = abs(total)
    for value in rest:
        size = abs(value)
        largest, smallest, total = maximum(largest, size), minimum(smallest, size), total + value
    src, count = Points(tuple(range(0, SCANNED * lanes, lanes)), SCANNED * lanes), 2 * shape.n // SCANNED
    program = lower([fma(total, 0, largest), smallest])
    return ButterflySpec(dtype, program, src, Points((), 0), Points((0, count), lanes), count // lanes, lanes, False)
