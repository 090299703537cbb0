"""From a frame's number in the whole dataset to its index in a selection of episodes."""

from collections.abc import Iterator, Mapping

from robowin.windows.planner import Ints
from robowin.windows.runs import concatenated_ranges


class RelativeIndices(Mapping[int, int]):
    """For episodes of `lengths` frames that start at the ascending `firsts`. It costs memory per episode."""

    def __init__(self, firsts: Ints, lengths: Ints) -> None:
        self._firsts, self._lengths, self._starts = firsts, lengths, lengths.cumsum() - lengths

    def __getitem__(self, absolute: int) -> int:
        episode = self._firsts.searchsorted(absolute, side="right") - 1
        position = int(absolute) - self._firsts.item(episode)
        if not 0 <= position < self._lengths.item(episode):
            raise KeyError(absolute)
        return self._starts.item(episode) + position

    def __iter__(self) -> Iterator[int]:
        return iter(concatenated_ranges(self._firsts, self._lengths).tolist())

    def __len__(self) -> int:
        return int(self._lengths.sum())
