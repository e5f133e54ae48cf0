"""How the sums are laid out and shared among tasks, whichever algorithm fills them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ..._core.dtypes import DType
from ..._core.kernels import Dot, EpilogueSpec, Operand, Spread, carrier, plain_store
from ..._core.layout import Box
from ..._core.program import lower, read
from ..._core.sizes import ceil_div, part_sizes
from ..._core.staging import Window
from ..._core.threads import MACHINE_CPUS
from ..costs import gemm_cycles, in_parts
from ..problem import Problem
from ..request import Request

SLICE_COUNTS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
SLICES_BYTES = 32 << 20  # for all copies of the sums, unless one is larger
# A plan must not depend on the number of threads, so it is judged on a blend of what the machine can run.
CROWDS = Counter(min(threads, MACHINE_CPUS) for threads in (2, 2, 2, 2, 4, 4, 4, 16, 16, 64))
JITTER = 0.04  # of the last task, for which the other threads wait
# Cycles for a vector of sums: to clear and store it, more if dw outgrows L2, and for each slice that threads share.
FINISH, FAR_FINISH, SHARED = 7, 8, 14
SECOND_JOB, CONTENDED = 12000, 300  # cycles of one thread


def converting(src: DType, dst: DType, row_stride: int) -> EpilogueSpec:
    return plain_store(carrier(src, dst), dst, row_stride)


class Sums(NamedTuple):
    """Groups too narrow to fill a vector count as one, `merge` at a time. The products between them are never used."""

    dtype: DType
    groups: int
    ic: int
    oc: int
    taps: int
    panel: int  # output channels, in whole vectors if those run across them
    merge: int = 1
    depthwise: bool = False  # all groups count as one, and each column has its own group's input channels

    @property
    def whole(self) -> "Part":
        return Part(self.groups, self.ic, ceil_div(self.oc, self.panel))

    @property
    def widths(self) -> tuple[int, int]:
        """Of the first panel and the last."""
        return part_sizes(self.oc, self.panel)

    def adding(self, row_stride: int) -> EpilogueSpec:
        """Adds rows to the sums, which must be the epilogue's one operand too."""
        x, previous = read(0), Operand(self.dtype, Spread.FULL)
        return EpilogueSpec(lower([x + read(1)], x), (previous,), self.dtype, self.dtype, row_stride)


class Part(NamedTuple):
    """What one task computes: several whole groups, or a block of one.

    A group's sums lie as [panel][tap][ic][column], followed by the totals of dy as [panel][column].
    """

    groups: int
    ic: int
    panels: int

    def count(self, sums: Sums) -> int:
        groups, ic, panels = self
        return ceil_div(sums.groups, groups) * ceil_div(sums.ic, ic) * ceil_div(sums.oc, panels * sums.panel)

    def nbytes(self, sums: Sums) -> int:
        return self.groups * self.panels * sums.panel * (sums.taps * self.ic + 1) * sums.dtype.itemsize

    def oc(self, sums: Sums) -> int:
        """Of one group."""
        return min(self.panels * sums.panel, sums.oc)

    def channels(self, sums: Sums) -> tuple[int, int]:
        """Of x and of dy."""
        return self.groups * (self.oc(sums) if sums.depthwise else self.ic), self.groups * self.oc(sums)


@dataclass
class Plan:
    """Candidates are many, so their windows and cores are made only on demand."""

    name: str
    request: Request
    sums: Sums
    part: Part
    box: Box
    cycles: float  # for all boxes and parts; `sliced` adds the rest
    windows: Callable[["Plan"], list[Window]]
    core: Callable[["Plan"], Any]
    swapped: bool = False  # x and dy have changed places
    slices: int = 1
    rating: float = 0  # the cycles of all threads of a blend, idle ones included

    @cached_property
    def _windows(self) -> list[Window]:
        return self.windows(self)

    @property
    def x(self) -> Window:
        return self._windows[0]

    @property
    def dy(self) -> Window:
        return self._windows[1]

    @property
    def slice_bytes(self) -> int:
        return self.part.count(self.sums) * self.part.nbytes(self.sums)

    @property
    def stores(self) -> bool:
        """Whether the core's products are dw itself: they are in its order and type, and one box is all."""
        r = self.request
        return self.swapped and self.sums.taps == r.boxes(self.box) == 1 and r.epilogue.dst.dtype == r.sums

    @property
    def store(self) -> EpilogueSpec:
        """For a panel of products."""
        sums = self.sums
        return plain_store(sums.dtype, sums.dtype, sums.oc) if self.stores else sums.adding(sums.panel)

    @property
    def keeps_sums(self) -> bool:
        """Whether a task's sums are final, and fit its cache until it has stored them."""
        return self.stores or (self.slices == 1 and self.part.nbytes(self.sums) <= self.request.machine.l2_bytes)


def halvings(total: int, unit: int, least: int, most: int) -> list[int]:
    """Sizes of at most `most`, in whole units, that cut `total` evenly into 1, 2, 4 or 8 times the fewest blocks."""
    first = ceil_div(total, most)
    sizes = [min(ceil_div(total, first * cuts * unit) * unit, total) for cuts in (1, 2, 4, 8)]
    return [size for size in dict.fromkeys(sizes) if size >= min(least, sizes[0])]


def parts(sums: Sums, lanes: int, least: int, most: int) -> Iterator[Part]:
    """With about `least` to `most` channels of x, and at most as many of dy."""
    panels = sums.whole.panels
    if sums.groups > 1 and max(sums.ic, sums.oc) < 4 * lanes:
        together = halvings(sums.groups, 1, 1, max(most // max(sums.ic, sums.oc), 1))
        yield from (Part(groups, sums.ic, panels) for groups in together)
        return
    widths = halvings(panels, 1, 1, max(most // sums.panel, 1))
    unit = sums.ic // sums.merge if sums.merge > 1 else lanes  # merged groups are reduced one by one
    yield from (Part(1, ic, width) for ic in halvings(sums.ic, unit, least, most) for width in widths)


def merges(p: Problem, lanes: int) -> list[int]:
    """The numbers of groups that are worth treating as one."""
    fitting = [merge for merge in range(1, max(lanes // p.oc, 1) + 1) if p.groups % merge == 0]
    return fitting[-2:]


def panel_vectors(r: Request, rows: int, oc: int, b_load: float = 0.5) -> int:
    """The width of panel that multiplies fastest. `b_load` is as for Request.gemm_cycles."""
    total = ceil_div(oc, r.lanes)

    def cycles(vectors: int) -> float:
        uneven = 1.05 if total > 7 and (total % vectors or total // vectors in (3, 5)) else 1  # parts would differ
        return uneven * in_parts(total, vectors, lambda width: gemm_cycles(r, Dot.F32, rows, width, 128, b_load))

    return min(range(min(total, 4 if r.machine.registers > 16 else 3), 0, -1), key=cycles)


def _finishing_cycles(plan: Plan, vectors: float) -> float:
    """If parts cut only across dw's rows, threads contend for a cache line in each."""
    sums, (ic, oc) = plan.sums, plan.part.channels(plan.sums)
    rows, columns = ((ic, sums.ic), (oc, sums.oc))[:: 1 if plan.swapped else -1]
    contended = rows[1] * CONTENDED * (rows[0] == rows[1] and columns[0] < columns[1])
    is_far = plan.slice_bytes > plan.request.machine.l2_bytes
    return contended + (0 if plan.stores else vectors * (FINISH + FAR_FINISH * is_far))


def sliced(plan: Plan) -> Plan:
    """`plan` with its best number of slices."""
    r, nbytes = plan.request, plan.slice_bytes
    boxes, count, vectors = r.boxes(plan.box), plan.part.count(plan.sums), nbytes / r.machine.vector_bytes
    most, best = min(boxes, max(SLICES_BYTES // nbytes, 1)), (math.inf, 1, 0.0)
    share = math.prod(plan.box) / r.problem.pixels  # of a whole box
    finish = _finishing_cycles(plan, vectors)
    for slices in dict.fromkeys(min(slices, most) for slices in SLICE_COUNTS):
        tasks, shares = slices * count, slices > 1 or not plan.keeps_sums
        cycles = plan.cycles + finish + tasks * 300 + shares * (slices * SHARED * vectors + SECOND_JOB)
        if cycles > best[0]:
            break
        longest = cycles / count * min(ceil_div(boxes, slices) * share, 1)
        times = (n * (max(ceil_div(tasks, n) * cycles / tasks, longest) + JITTER * longest) for n in CROWDS)
        rating = sum(map(math.prod, zip(times, CROWDS.values(), strict=True))) / CROWDS.total()
        # The rounding error of a slice grows with its boxes.
        best = min(best, (rating * (1 + boxes / slices * 1e-4), slices, cycles))
    return replace(plan, rating=best[0], slices=best[1], cycles=best[2])
