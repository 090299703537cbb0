"""The `cache` option, and what every decoded-frame cache can do."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from robowin.media.source import FrameSource, Layout
from robowin.windows.planner import Ints

CacheOption = bool | int | str | Path | None


@dataclass(frozen=True)
class CacheInfo:
    """The bytes and frames held, and how many requested frames were found or had to be decoded."""

    size_bytes: int = 0
    frames: int = 0
    hits: int = 0
    misses: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    def __add__(self, other: "CacheInfo") -> "CacheInfo":
        return CacheInfo(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values())))


class NoCache:
    def fetch(self, rows: Ints, frames: NDArray[Any]) -> Iterable[int]:
        return range(len(rows))

    def copy(self, row: int, frame: NDArray[Any]) -> bool:
        return False

    def has_room(self, layout: Layout) -> bool:
        return False

    def put(self, row: int, frame: NDArray[Any]) -> None: ...

    def info(self) -> CacheInfo:
        return CacheInfo()


def parse_cache(option: CacheOption) -> CacheOption:
    return option


def open_cache(option: CacheOption, source: FrameSource, recipe: str) -> NoCache:
    return NoCache()
