"""Cuts a problem into tasks.

A tensor is seen as (slices, depth, height, width, channels): a slice is an image, a plane or a block of channels. A
task is some slices, a group of channels and a box of windows.
"""

import math
from collections.abc import Callable
from typing import Any

from .._core.cpu import Machine
from .._core.sizes import ceil_div
from .descriptor import Axis
from .specs import Kind, Row

TASKS_PER_CORE = 4  # enough to share out evenly
SMALLEST_TASK = 48 << 10  # bytes
MOST_ROWS = 4096  # of a slice that is not cut although it is over the budget
SHORTEST_ROW, FEWEST_WINDOWS = 1024, 6  # of a row that is cut; the first in elements


def _is_whole(axis: Axis) -> bool:
    return axis.outputs == 1 and axis.window == axis.cells and not axis.before


class Tiling:
    """Until `cut`, a task is one slice."""

    def __init__(self, axes: list[Axis], slices: int, pitch: int, kind: Kind, lanes: int, machine: Machine) -> None:
        self.axes, self.slices, self.pitch = axes, slices, pitch
        self.kind, self.lanes, self.machine = kind, lanes, machine
        self.repeats = 1  # if not 1, so many windows along the height stand for one, and have its dy
        self.split_window()
        if self.repeats == 1:  # within a row, each window has its own dy
            self.reshape()
        self.cells = math.prod(axis.cells for axis in self.axes)
        self.outputs, self.overlaps = [axis.outputs for axis in self.axes], any(axis.halo for axis in self.axes)
        self.group, self.task_slices, self.tiles = pitch, 1, list(self.outputs)

    def split_window(self) -> None:
        """The gradient of a global average could otherwise be cut only by channels, which cores would fight for."""
        depth, column, row = self.axes
        few = self.slices < 2 * self.machine.cores and self.pitch > 4 * self.lanes
        if self.kind == Kind.SHARES and few and all(map(_is_whole, self.axes)):
            self.repeats = depth.cells * column.cells
            self.axes = [Axis(), Axis(self.repeats, self.repeats), row]

    def reshape(self) -> None:
        """A window that spans a short row goes on into the next, and one too wide to unroll is folded into rows."""
        widest = (self.machine.registers // 2 - 4) * self.lanes // self.pitch
        while _is_whole(row := self.axes[2]) and (column := self.axes[1]) != Axis():
            if row.cells * column.window > widest and not (self.kind == Kind.SHARES and column.outputs == 1):
                break
            joined = Axis(*(n * row.cells for n in column))._replace(outputs=column.outputs)
            self.axes = [Axis(), self.axes[0], joined]
        if row.window > widest > self.lanes and self.axes[0] == Axis() and self.kind != Kind.SHARES:
            common = math.gcd(row.cells, row.window, row.stride * (row.outputs > 1), row.before, row.after)
            if (width := max(n for n in range(1, min(widest, 4 * self.lanes) + 1) if common % n == 0)) > 1:
                folded = Axis(*(ceil_div(n, width) for n in row))._replace(outputs=row.outputs)
                self.axes = [self.axes[1], folded, Axis(width, 1, width, width)]

    def elements(self, nbytes: int) -> int:
        return nbytes * self.lanes // self.machine.vector_bytes

    def budget(self) -> int:
        """For the cells of a task, in elements. L2 also holds its results and what it fetches ahead."""
        share = self.slices * self.cells * self.pitch // (TASKS_PER_CORE * self.machine.cores)
        return max(min(share, self.elements(self.machine.l2_bytes // 4)), self.elements(SMALLEST_TASK))

    def task_size(self) -> int:
        pairs = zip(self.axes, self.tiles, strict=True)
        return self.group * math.prod(max(min(n * axis.stride, axis.cells), axis.taps()) for axis, n in pairs)

    def halve(self, number: int, windows_per_halo: int, too_large: Callable[[], bool]) -> None:
        """Cuts the tile along one axis, but not so far that it shares too many of its cells with its neighbours."""
        axis = self.axes[number]
        least = max(windows_per_halo * axis.halo, 1)
        if number == 2:  # only the tiles at the ends of a row may meet its padding
            clear = ceil_div(axis.window, axis.stride) + axis.halo * self.kind.backward
            shortest = SHORTEST_ROW // (2 if self.kind == Kind.ROUTES else 1)
            least = max(least, clear, FEWEST_WINDOWS, shortest // (axis.stride * self.group))
        while too_large() and ceil_div(self.tiles[number], 2) >= least < self.tiles[number]:
            self.tiles[number] = ceil_div(self.tiles[number], 2)

    def shrink(self, room: int, windows_per_halo: int, room_for_rows: int) -> None:
        """Whole rows are read fastest, so they may have more room."""
        whole = self.tiles[2] == self.outputs[2] and self.group == self.pitch
        for number in range(2):
            self.halve(number, windows_per_halo, lambda: self.task_size() > room)
        self.halve(2, windows_per_halo, lambda: self.task_size() > max(room, room_for_rows * whole))

    def cut(self, far: bool) -> None:
        """Channels are cut last: whole pixels are read faster, and cores that write one pixel fight for its lines."""
        budget, l1, l2 = self.budget(), self.elements(self.machine.l1_bytes), self.elements(self.machine.l2_bytes)
        share = max(self.slices * self.cells * self.pitch * 5 // (4 * self.machine.cores), budget)
        row = self.axes[2].cells * self.pitch
        small = self.axes[0].cells * self.axes[1].cells <= MOST_ROWS and self.task_size() <= 2 * l2
        if small and 2 * row < SHORTEST_ROW and self.axes[2].window <= 16 and self.slices >= 2 * self.machine.cores:
            return self.gather_slices()  # listing short rows costs as much as pooling them, and slices share one list
        searches = self.kind == Kind.ROUTES  # neighbours then repeat each other's work, and not only their reading
        column, flat, most = self.axes[1], not self.axes[0].halo, min(share, 4 * l2)
        if searches and column.halo > 1:  # the rows in use should stay in L2, and cutting channels repeats no work
            pixels = (2 * column.taps() + 4) * self.axes[2].cells
            while self.group % (32 * self.lanes) == 0 and pixels * self.group > l2 // 2:
                self.group //= 2
        elif not searches and column.halo > far and self.axes[0].taps() == 1:
            # The rows that lines share should stay in L1. From far memory, short rows pay only if most are shared.
            pixel = (column.window + 1) * self.axes[2].stride * self.group
            self.halve(2, 2, lambda: self.tiles[2] * pixel > l1 // 2)
        rooms = [(budget, 12 if far else 24), (most, 8), (most, 2), (4 * l2, 1)]
        for room, windows_per_halo in rooms if searches else [(budget, 4), (budget, 0)]:
            self.shrink(room, windows_per_halo, most * (row <= l2 // 4 and (flat or searches)))
        least, most = 4 * self.lanes, most if self.overlaps else min(share, 64 * l2)  # nothing is read again
        while self.task_size() > most and self.group > least:
            self.group = ceil_div(self.group, 2 * least) * least
        if self.tiles == self.outputs:
            self.gather_slices()

    def gather_slices(self) -> None:
        self.task_slices = max(self.budget() // (self.cells * self.group), 1)

    def tasks(self) -> int:
        boxes = math.prod(map(ceil_div, self.outputs, self.tiles))
        return ceil_div(self.slices, self.task_slices) * ceil_div(self.pitch, self.group) * boxes

    def lines(self) -> int:
        """Of all tasks, if each row of a tile is one."""
        rows = math.prod(axis.cells if self.kind == Kind.SHARES else axis.outputs for axis in self.axes[:2])
        return self.slices * ceil_div(self.pitch, self.group) * ceil_div(self.outputs[2], self.tiles[2]) * rows

    def windows(self) -> list[int]:
        """The extents of the windows that a task visits."""
        return [min(n + a.halo * self.kind.backward, a.outputs) for a, n in zip(self.axes, self.tiles, strict=True)]

    def spans(self) -> list[int]:
        """Bounds on the extents of their cells."""
        return [min(n * a.stride + a.window, a.cells) for a, n in zip(self.axes, self.windows(), strict=True)]

    def row(self, number: int, count_padding: bool) -> Row:
        """That of a tile. Backward, it owns the cells from the start of its first window to that of the next tile's."""
        axis, tile = self.axes[2], self.tiles[2]
        own, end = number * tile, min((number + 1) * tile, axis.outputs)
        first = max(own - axis.halo, 0) if self.kind.backward else own
        start, own_start, own_end = (n * axis.stride - axis.before for n in (first, own, end))
        origin, reach = max(start, 0), own_end - axis.stride + axis.window
        cells, padded_cells = (min(n, reach) - origin for n in (axis.cells, axis.cells + axis.after))
        owned = (max(own_start, 0) - origin, (axis.cells if end == axis.outputs else own_end) - origin)
        results = owned if self.kind.backward else (0, end - first)
        return Row(cells, padded_cells, axis.window, axis.stride, start - origin, end - first, *results, count_padding)

    def fields(self) -> dict[str, Any]:
        """Its part of the driver's Geometry."""
        pairs = zip(self.axes, self.tiles, strict=True)
        axes = [a._asdict() | {"tile": n, "tiles": ceil_div(a.outputs, n), "halo": a.halo} for a, n in pairs]
        counts = {name: getattr(self, name) for name in ("slices", "task_slices", "pitch", "group", "repeats")}
        return counts | {"axes": axes, "tasks": self.tasks()}
