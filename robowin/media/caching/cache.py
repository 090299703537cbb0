"""What every cache of decoded frames does."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import cached_property
from operator import add
from typing import Any

from numpy.typing import NDArray

from robowin.media.caching.packing import Bytes, Packing, packing_for
from robowin.media.source import FrameSource, Planes
from robowin.storage.shared import SharedCounters
from robowin.windows.planner import Ints

HITS, MISSES, FRAMES, BYTES = range(4)


@dataclass(frozen=True)
class CacheInfo:
    """How many requested frames were found or had to be decoded, and the frames and bytes stored."""

    hits: int = 0
    misses: int = 0
    frames: int = 0
    size_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    def __add__(self, other: "CacheInfo") -> "CacheInfo":
        return CacheInfo(*map(add, astuple(self), astuple(other)))


class FrameCache:
    """Holds nothing itself. Subclasses keep one slot of bytes for each row, through `slot` and `store`."""

    def __init__(self, source: FrameSource) -> None:
        self.source = source
        self._counters = SharedCounters(4)

    @cached_property
    def packing(self) -> Packing:
        return packing_for(self.source)

    def has_room(self) -> bool:
        return False

    def holds(self, rows: Ints) -> bool:
        """Whether all of `rows` are known, at a glance, to be there."""
        return False

    def slot(self, row: int) -> Bytes | None:
        """The row's bytes, if they are there and whole."""
        return None

    def store(self, row: int, parts: list[NDArray[Any]]) -> bool:
        """Try to write a slot from contiguous `parts`."""
        return False

    def fetch(self, rows: Ints, frames: NDArray[Any]) -> Iterable[int]:
        """Copy each cached row into its place in `frames`, and return the other places."""
        return [place for place, row in enumerate(rows.tolist()) if not self.copy(row, frames[place])]

    def copy(self, row: int, frame: NDArray[Any]) -> bool:
        if (slot := self.slot(row)) is not None:
            self.packing.unpack(slot, frame)
        return slot is not None

    def put(self, row: int, planes: Planes) -> None:
        if self.has_room() and (parts := self.packing.pack(planes)) and self.store(row, parts):
            self._counters.values[FRAMES] += 1
            self._counters.values[BYTES] += self.packing.nbytes

    def count(self, hits: int, misses: int) -> None:
        self._counters.values[HITS] += hits
        self._counters.values[MISSES] += misses

    def info(self) -> CacheInfo:
        return CacheInfo(*self._counters.values)
