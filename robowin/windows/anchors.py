"""The frames that windows are cut around, numbered as a dataset's indices."""

import numpy as np
from typing_extensions import Self

from robowin.windows.planner import Ints, Mask
from robowin.windows.runs import runs_of


class Anchors:
    """Runs of anchors: run `r` has `counts[r]` of them in `episodes[r]`, `stride` apart from `firsts[r]`.

    An unfiltered episode is one run, so memory grows with episodes and not with windows.
    """

    def __init__(self, episodes: Ints, firsts: Ints, counts: Ints, stride: int) -> None:
        used = counts > 0
        self.episodes, self.stride = episodes[used], stride
        self._ends = counts[used].cumsum()
        self._shifts = firsts[used] - (self._ends - counts[used]) * stride
        self._total = int(counts[used].sum())

    @classmethod
    def scheduled(cls, lengths: Ints, stride: int = 1, before: int = 0, after: int = 0) -> Self:
        """Every `stride`-th frame from each episode's first, where `before` and `after` frames fit beside it."""
        stride = min(stride, int(lengths.max(initial=1)))  # A longer one gives the same anchors, or overflows.
        first = -(-before // stride) * stride
        counts = -((first + after - lengths) // stride)
        return cls(np.arange(len(lengths)), np.full_like(lengths, first), counts, stride)

    def __len__(self) -> int:
        return self._total

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """For indices in `[0, len)`: each anchor's episode, and its position in that episode."""
        runs = self._ends.searchsorted(indices, side="right")
        return self.episodes[runs], indices * self.stride + self._shifts[runs]

    def kept(self, keep: Mask) -> Self:
        """The anchors whose entry in `keep [len]` is true."""
        episodes, positions = self.locate(np.flatnonzero(keep))
        heads, counts = runs_of(episodes, positions - np.arange(len(positions)) * self.stride)
        return type(self)(episodes[heads], positions[heads], counts, self.stride)
