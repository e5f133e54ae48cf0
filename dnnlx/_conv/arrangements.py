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
    """The weights of a data gradient, with each of `width` taps along x as a set of result channels."""

    width: int

    def __call__(self, w: Any) -> Any:
        return np.ascontiguousarray(np.moveaxis(w.reshape(*w.shape[:2], -1, self.width), -1, 1))
