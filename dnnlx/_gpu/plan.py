"""A kernel and its tiles for a problem on a device, with all that follows from them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod

from .._core.sizes import ceil_div, round_up
from .problem import Problem
from .strip import Strip


@dataclass(frozen=True)
class Target:
    """What plans and kernels need to know of a device."""

    units: int  # multiprocessors, or compute units
    shared_bytes: int  # the most that a block can have
    max_threads: int = 1024
    capability: int = 0  # NVIDIA's compute capability times ten; 0 for other makers
    cuda: bool = False

    @property
    def multipliers(self) -> tuple[str, ...]:
        if not self.cuda or self.capability < 80:
            return ("dot",)
        return ("mma", "wgmma") if self.capability == 90 else ("mma",)

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can be scheduled while the one before it runs."""
        return self.cuda and self.capability >= 90


@dataclass(frozen=True)
class Plan:
    """A kernel and its tiles. The matrix product has `points` rows, `columns` in each group, and `terms` to a sum."""

    problem: Problem
    target: Target
    kernel: str  # "gemm", "first" or "depthwise"
    unit: str = "dot"  # what multiplies: "dot", "mma" or "wgmma"
    merge: int = 1  # groups that are treated as one
    warps_m: int = 4  # warps that share a tile's rows
    warps_k: int = 1  # and its terms
    pieces: int = 1  # of 16 rows, in a warp
    bn: int = 16  # columns in a tile
    bk: int = 32  # terms in a step
    stages: int = 2  # steps in shared memory
    resident: bool = False  # whether a block keeps all of its weights in shared memory
    tile: tuple[int, int] = (1, 1)  # grid points of a block ("first") or a thread ("depthwise")
    images: int = 1  # of the batch, in which it has that tile
    in_strips: bool = False  # whether "gemm" copies the input once for a tile, rather than once for each tap

    @property
    def name(self) -> str:
        return f"{self.kernel}:{self.unit}"

    @property
    def groups(self) -> int:
        return self.problem.groups // self.merge

    @property
    def ic(self) -> int:
        return self.problem.ic * self.merge

    @property
    def oc(self) -> int:
        return self.problem.oc * self.merge

    @cached_property
    def run(self) -> int:
        """The neighbouring channels that a thread stores at once."""
        widest = min(self.bn // 4, 8 if self.bn * self.pieces > 128 and self.threads > 256 else 16)
        return max(4, self.problem.y.vector(self.oc, widest))

    @property
    def y_vector(self) -> bool:
        """Whether a run is one store."""
        return self.problem.y.vector(self.oc) >= self.run

    @cached_property
    def exchanges(self) -> bool:
        """Whether a block's results go through shared memory, for long stores along the points of a channel."""
        y = self.problem.y
        return self.kernel != "depthwise" and self.warps_k == 1 and 1 in y.strides[2:5] and y.vector() == 1

    @cached_property
    def y_points(self) -> int:
        """The neighbouring points of a channel that a thread stores at once."""
        axes, y = self.problem.axes, self.problem.y
        along = 0 if axes[2].step > 1 else 3 if self.kernel == "gemm" and all(a.step == 1 for a in axes) else 1
        points = gcd(y.points([axis.out for axis in axes], along), 0 if self.kernel == "gemm" else self.tile[1])
        if self.kernel == "depthwise":
            return points
        return gcd(points, ceil_div(4, y.dtype.itemsize)) if self.exchanges else 1

    @property
    def ic_padded(self) -> int:
        return {"gemm": round_up(self.ic, 16), "first": 4, "depthwise": 1}[self.kernel]

    @property
    def oc_padded(self) -> int:
        return round_up(self.oc, self.run)

    @property
    def taps_w_padded(self) -> int:
        return round_up(self.problem.axes[2].taps, 1 if self.kernel == "gemm" else 4)

    @cached_property
    def points(self) -> int:
        return self.problem.batch * prod(axis.grid for axis in self.problem.axes)

    @cached_property
    def columns(self) -> int:
        return prod(axis.phases for axis in self.problem.axes) * self.oc_padded

    @cached_property
    def terms(self) -> int:
        d, h, _ = self.problem.axes
        return round_up(self.problem.parts * d.taps * h.taps * self.taps_w_padded * self.ic_padded, self.bk)

    @property
    def bm(self) -> int:
        return 16 * self.pieces * self.warps_m

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_k

    @property
    def column_tiles(self) -> int:
        return self.groups * ceil_div(self.columns, self.bn)

    @property
    def slots(self) -> int:
        """Columns of the packed weights."""
        return self.columns if self.kernel == "depthwise" else self.column_tiles * self.bn

    @property
    def packing(self) -> Hashable:
        """Equal for plans that pack weights alike."""
        problem = self.problem
        axes = tuple(replace(axis, size=min(axis.size, 1), out=axis.phases, stride=1) for axis in problem.axes)
        weights = problem.groups, problem.ic, problem.oc, problem.w, problem.parts
        return self.kernel, self.merge, self.bn, self.bk, self.run, axes, weights

    @property
    def packed_bytes(self) -> int:
        return self.slots * (self.terms + 4)

    @property
    def skips_steps(self) -> bool:
        """Whether each tile lies in one phase and each step in one tap, so that absent taps can be left out."""
        sparse = any(axis.taps * axis.phases > axis.kernel for axis in self.problem.axes)
        aligned = self.oc_padded % self.bn == 0 and self.ic_padded % self.bk == 0
        return self.kernel == "gemm" and sparse and aligned and not self.resident

    @property
    def channel_words(self) -> int:
        problem = self.problem
        return max(1, problem.epilogue.channel_words + (problem.source_zero is not None) + problem.wide_zero)

    @cached_property
    def x_vector(self) -> int:
        """The channels of input that one load fetches."""
        vector = self.problem.x.vector(self.ic)
        return 1 if vector < 4 or (self.kernel == "depthwise" and self.problem.oc > 1) else vector

    @cached_property
    def x_points(self) -> int:
        """The points of input that one load fetches."""
        problem, w = self.problem, self.problem.axes[2]
        size = [axis.size for axis in problem.axes]
        if self.kernel == "depthwise" and w.adjacent and problem.padding_mode == "zeros":
            return gcd(problem.x.points(size, 1), self.tile[1] * w.stride if self.tile[1] < w.grid else 0)
        pointwise = all((a.taps, a.stride, a.origin, a.grid) == (1, 1, 0, a.size) for a in problem.axes)
        return problem.x.points(size, 3) if self.in_strips or (self.staged and pointwise) else 1

    @cached_property
    def strip(self) -> Strip:
        return Strip.under(self.bm, self.problem.axes, self.x_points) if self.in_strips else Strip()

    @property
    def strip_loads(self) -> int:
        """How many times 16 registers, those of its sums, a thread fills at once as it copies a strip."""
        return max(1, min(4, self.pieces * self.bn // 32))

    @property
    def staged(self) -> bool:
        """Whether each step copies its own rows of the matrix."""
        return self.kernel == "gemm" and not self.in_strips

    @property
    def point_words(self) -> int:
        """The words of four channels that lie together at a point of the depthwise kernel's input."""
        x, words = self.problem.x, self.columns // 4
        return gcd(words, x.block // 4) if x.block > 1 else words if x.strides[1] == 1 else 1

    @property
    def band(self) -> int:
        """The rows of taps that the depthwise kernel unrolls."""
        taps = self.problem.axes[1].taps
        return taps if self.tile[0] > 1 or taps < 4 else 1

    @property
    def window(self) -> tuple[int, int]:
        """The rows and columns of input under a band of a depthwise tile."""
        _, h, w = self.problem.axes
        return (self.tile[0] - 1) * h.stride + self.band, (self.tile[1] - 1) * w.stride + w.taps

    @property
    def patch(self) -> int:
        """The input points under a tile of the first-layer kernel."""
        d, *plane = self.problem.axes
        sides = ((length - 1) * axis.stride + axis.span for length, axis in zip(self.tile, plane, strict=True))
        return self.images * d.taps * prod(sides)

    @cached_property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        if self.kernel == "depthwise":
            return 0
        weights = self.bn * (self.terms if self.resident else self.stages * self.bk)
        partial = 4 * (self.warps_k - 1) * self.bm * self.bn + 4
        inputs = (self.strip.length + 1) * self.ic_padded if self.in_strips else self.stages * self.bm * self.bk
        rest = 4 * self.patch if self.kernel == "first" else inputs + partial
        runs = 32 * (self.bm + 8) * self.problem.y.dtype.itemsize if self.exchanges else 0
        return round_up(weights + 4 * self.channel_words * self.bn + runs + rest, 16)

    @cached_property
    def registers(self) -> int:
        """An estimate for one thread."""
        if self.kernel == "depthwise":
            weights = min(self.tile[0], self.problem.axes[1].taps) * self.taps_w_padded
            return 4 * self.images * prod(self.tile) + weights + 4 * self.channel_words + 32
        if self.in_strips:
            rows = self.pieces * (12 if self.unit == "wgmma" else 8) + 4
        elif self.staged:
            rows = 3 * ceil_div(self.bm * self.bk, 16 * self.x_points * self.threads) + 12 * (self.x_points > 1)
        else:
            rows = self.pieces * (self.terms // 8 if self.unit == "wgmma" else 4)
        operands = 0 if self.unit == "wgmma" else 8 + 8 * self.pieces
        return self.pieces * self.bn // 2 + rows + operands + self.run + 20

    @cached_property
    def blocks_per_unit(self) -> int:
        by_memory = (self.target.shared_bytes + 1024) // (self.shared_bytes + 1024)
        by_registers = 512 // round_up(self.registers, 8) // ceil_div(self.threads, 128)
        return min(by_memory, by_registers, 1024 // self.threads, 8)

    @property
    def row_tiles(self) -> int:
        if self.kernel == "gemm":
            return ceil_div(self.points, self.bm)
        d, h, w = self.problem.axes
        return d.grid * prod(map(ceil_div, (self.problem.batch, h.grid, w.grid), (self.images, *self.tile)))

    @cached_property
    def walkers(self) -> int:
        """The blocks that share a tile of columns. Tiles of unequal work get a block each, for the device to deal."""
        if self.kernel != "gemm" or self.skips_steps:
            return self.row_tiles
        return min(self.row_tiles, max(1, self.target.units * self.blocks_per_unit // self.column_tiles))

    @property
    def walks(self) -> int:
        """The most tiles that a block computes."""
        return ceil_div(self.row_tiles, self.walkers)

    @property
    def blocks(self) -> int:
        if self.kernel == "depthwise":
            return ceil_div(self.row_tiles * self.columns // 4, self.threads)
        return self.walkers * self.column_tiles

    @property
    def fits(self) -> bool:
        return self.threads <= self.target.max_threads and self.blocks_per_unit > 0 and self.registers <= 240
