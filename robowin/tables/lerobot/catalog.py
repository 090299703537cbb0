"""The list of episodes, from `meta/episodes.jsonl` or `meta/episodes/`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from robowin.errors import abridged
from robowin.storage.files import SourceFile
from robowin.tables.lerobot.info import LIMITS
from robowin.tables.lerobot.metafiles import read_list, unusable
from robowin.tables.lerobot.numbers import counts
from robowin.windows.planner import Ints


@dataclass(frozen=True, eq=False)
class Catalog:
    """One row an episode, by ascending id. A length that is missing or absurd is negative."""

    path: str
    rows: pa.Table
    ids: Ints
    lengths: Ints

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def bounds(self) -> Ints:
        """`[episodes + 1]`: each episode's first frame, counted through the dataset, and then the total."""
        return np.append(0, self.lengths.clip(min=0).cumsum())

    def positions(self, episodes: Iterable[int]) -> Ints:
        """Where the episodes with these ids are, ascending and without repeats."""
        wanted = listed_ids(episodes)
        if unknown := np.setdiff1d(wanted, self.ids).tolist():
            raise ValueError(
                f"episodes names unknown episodes [{abridged(unknown)}]. Choose from {abridged(self.ids.tolist())}."
            )
        return np.flatnonzero(np.isin(self.ids, wanted))

    def tasks(self) -> list[list[str]]:
        """The task texts that each episode lists."""
        column = next((name for name in ("tasks", "task") if name in self.rows.column_names), None)
        listed = self.rows[column].to_pylist() if column else [[]] * len(self)
        as_lists = (tasks if isinstance(tasks, list) else [tasks] for tasks in listed)
        return [[task for task in tasks if isinstance(task, str)] for tasks in as_lists]

    def table(self) -> pa.Table:
        """The rows, with lists of tasks and with frame ranges that count the frames of the whole dataset."""
        stored = dict(zip(self.rows.column_names, self.rows.columns, strict=True))
        ranges = {"dataset_from_index": self.bounds[:-1], "dataset_to_index": self.bounds[1:]}
        tasks = pa.array(self.tasks(), pa.list_(pa.string()))
        return pa.table(stored | ranges | {"episode_index": self.ids, "length": self.lengths, "tasks": tasks})


def listed_ids(episodes: Any) -> list[int]:
    """The argument `episodes`, which may be any iterable, array or tensor, as a list of integers."""
    ids = np.asarray(list(episodes) if isinstance(episodes, Iterable) else episodes)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise ValueError(f"episodes must be a list of one or more episode numbers, not {episodes!r:.200}.")
    return ids.tolist()


def read_catalog(files: Sequence[SourceFile]) -> Catalog:
    path, rows = files[0].path, read_list(files)
    ids = counts(rows, "episode_index")
    if (ids < 0).any():
        raise unusable(path, f"entry {np.argmax(ids < 0) + 1} has no whole number as its episode_index")
    _, firsts, owners = np.unique(ids, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[owners] != np.arange(len(ids)))
    if not rows.take(repeats).equals(rows.take(firsts[owners[repeats]])):
        listed = abridged(np.unique(ids[repeats]).tolist())
        raise unusable(path, f"episodes {listed} are listed more than once, with entries that differ")
    rows = rows.take(firsts)
    return Catalog(path, rows, ids[firsts], _lengths(rows))


def _lengths(rows: pa.Table) -> Ints:
    lengths, starts, stops = (counts(rows, name) for name in ("length", "dataset_from_index", "dataset_to_index"))
    lengths = np.where((lengths < 0) & (starts >= 0), stops - starts, lengths)
    return np.where(lengths > LIMITS["total_frames"], -1, lengths)
