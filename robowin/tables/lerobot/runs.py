"""Stretches of consecutive frames in data files: a map of the rows that costs memory per episode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.storage.files import SourceFile
from robowin.tables.lerobot.numbers import counts
from robowin.tables.parquet import Part
from robowin.windows.episodes import concatenated_ranges
from robowin.windows.planner import Ints

# Which episode a row belongs to, and what may tell its place there, the better first.
EPISODE_KEY, ORDER_KEYS = "episode_index", ("frame_index", "index")

# `count` frames of `episode`, numbered from `step`, lie in data file `file` from its row `source`.
RUN = np.dtype([(name, np.int64) for name in ("episode", "file", "step", "source", "count")])
Runs = NDArray[np.void]


def key_columns(schema: pa.Schema) -> list[str]:
    return [name for name in (EPISODE_KEY, *ORDER_KEYS) if name in schema.names][:2]


def runs_in(keys: pa.Table, file: int) -> Runs:
    """The runs in one file's `key_columns`. Rows whose keys are no whole numbers belong to none."""
    episodes = counts(keys, EPISODE_KEY)
    steps = counts(keys, keys.column_names[1]) if keys.num_columns > 1 else np.arange(len(keys))
    is_head = np.ones(len(keys), dtype=bool)
    is_head[1:] = (episodes[1:] != episodes[:-1]) | (steps[1:] != steps[:-1] + 1) | (steps[:-1] < 0)
    heads = np.flatnonzero(is_head)
    runs = np.empty(len(heads), RUN)
    runs["episode"], runs["file"], runs["step"], runs["source"] = episodes[heads], file, steps[heads], heads
    runs["count"] = np.diff(heads, append=len(keys))
    return runs[(runs["episode"] >= 0) & (runs["step"] >= 0)]


def group_heads(*keys: NDArray[Any]) -> Ints:
    """The positions at which any of the equally long `keys` changes, from 0."""
    is_head = np.ones(len(keys[0]), dtype=bool)
    is_head[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return np.flatnonzero(is_head)


@dataclass(frozen=True, eq=False)
class Placement:
    """`counts[s]` table rows from `starts[s]` are the rows from `sources[s]` of `files[owners[s]]`."""

    files: Sequence[SourceFile]
    owners: Ints
    sources: Ints
    starts: Ints
    counts: Ints

    @classmethod
    def of(cls, files: Sequence[SourceFile], runs: Runs) -> Self:
        """The table that `runs` make one after another. Those that also follow each other in a file merge."""
        starts = runs["count"].cumsum() - runs["count"]
        heads = group_heads(runs["file"], runs["source"] - starts)
        used, owners = np.unique(runs["file"][heads], return_inverse=True)
        sizes = np.add.reduceat(runs["count"], heads)
        return cls([files[file] for file in used], owners, runs["source"][heads], starts[heads], sizes)

    def file_of(self, row: int) -> SourceFile:
        return self.files[self.owners.item(self.starts.searchsorted(row, side="right") - 1)]

    def parts(self) -> Iterator[Part]:
        order = np.lexsort((self.sources, self.owners))
        for file, spans in zip(self.files, np.split(order, group_heads(self.owners[order])[1:]), strict=True):
            yield Part(file, self._rows(self.sources, spans), self._rows(self.starts, spans))

    def _rows(self, firsts: Ints, spans: Ints) -> range | Ints:
        if len(spans) > 1:
            return concatenated_ranges(firsts[spans], self.counts[spans])
        first = firsts.item(spans[0])
        return range(first, first + self.counts.item(spans[0]))
