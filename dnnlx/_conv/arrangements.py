"""Rearrangements of small weights before they are packed. As tuples, they compare and print by value."""

from typing import Any, NamedTuple

import numpy as np

from .._core.dtypes import S8, S32


class SwapWithinGroups(NamedTuple):
    """The weights of a data gradient in the forward order."""

    group: int

    def __call__(self, w: Any) -> Any:
        return np.ascontiguousarray(w.reshape(len(w) // self.group, self.group, self.group, -1).swapaxes(1, 2))


class RepeatChannels(NamedTuple):
    times: int

    def __call__(self, w: Any) -> Any:
        return np.concatenate([w] * self.times)


class TapsInWords(NamedTuple):
    """Four int8 taps of a kernel row to an int32, as BrdgmmSpec describes."""

    taps: tuple[int, ...]
    width: int

    @property
    def words(self) -> int:
        return 2 * (self.width // 4 + 1)

    def __call__(self, w: Any) -> Any:
        rows = w.reshape(len(w), -1)[:, self.taps].reshape(-1, self.width)
        both = np.zeros((len(rows), 2, 2 * self.words), S8)
        both[:, 0, : self.width] = both[:, 1, 1 : self.width + 1] = rows
        return both.view(S32)


class JoinPhases(NamedTuple):
    """Some rows of a data gradient's kernel, with each of their `width` taps as a set of result channels."""

    rows: tuple[int, ...]
    width: int
    planar: bool  # a channel's taps are adjacent, and not a tap's channels

    def __call__(self, w: Any) -> Any:
        rows = w.view(f"u{w.itemsize}").reshape(*w.shape[:2], -1, self.width).take(self.rows, 2)
        return np.ascontiguousarray(rows.transpose((0, 1, 3, 2) if self.planar else (0, 3, 1, 2)))


class Permute(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...]

    def __call__(self, w: Any) -> Any:
        return np.ascontiguousarray(w.view(f"u{w.itemsize}").reshape(self.shape).transpose(self.order))
