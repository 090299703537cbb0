"""What a dataset's `meta/` folder says about it: its episodes, its tasks and its statistics."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.errors import RESTORE_REMEDY, DatasetError, Message, Option, abridge
from robowin.formats.lerobot.info import LIMITS, Feature, Info, read_info
from robowin.formats.lerobot.lance_folder import LanceFolder
from robowin.formats.lerobot.source_columns import SOURCE_COLUMNS_NAME, read_source_kinds
from robowin.formats.metadata_files import (
    get_counts,
    make_metadata_error,
    pin_present,
    read_entries,
    read_json,
    read_json_lines,
)
from robowin.io.files import Folder, SourceFile
from robowin.io.locations import INFO_NAME
from robowin.tables.columns import Kind
from robowin.tables.table import Table, choose_episodes
from robowin.types import Ints

FeatureStats = dict[str, NDArray[Any]]
StoredStats = dict[str, FeatureStats]

# Where each part may be, the newest format first. A converted dataset can still hold the older files.
EPISODES = (r"meta/episodes(/[^.][^/]*)+\.parquet", r"meta/episodes\.parquet", r"meta/episodes\.jsonl")
TASKS = (r"meta/tasks\.parquet", r"meta/tasks(/[^.][^/]*)+\.parquet", r"meta/tasks\.jsonl")
STATS = (r"meta/stats\.json", r"meta/episodes_stats\.jsonl")
# How LeRobot names the parts of a list. Where there are such files, any other beside them is a stray.
NUMBERED_FILE = r"meta/\w+/chunk[-_]\d+/file[-_]\d+\.parquet"


@dataclass(frozen=True, eq=False)
class Metadata:
    """The parsed metadata. All but `info` is read on first use, and stays out of pickles."""

    folder: Folder
    info: Info
    info_file: SourceFile
    episode_files: list[SourceFile]
    task_files: list[SourceFile]
    stats_files: list[SourceFile]
    stray_episode_names: list[str]
    source_column_files: list[SourceFile]

    @property
    def version(self) -> str:
        return self.info.codebase_version

    @property
    def fps(self) -> float:
        return self.info.fps

    @property
    def features(self) -> dict[str, Feature]:
        return self.info.features

    @property
    def robot_type(self) -> str | None:
        return self.info.robot_type

    @property
    def is_lance(self) -> bool:
        return self.info.storage_format == "lance"

    @cached_property
    def data_folder(self) -> Folder:
        """Where the data and video files are pinned."""
        return LanceFolder(self.folder, self.features) if self.is_lance else self.folder

    @cached_property
    def episode_list(self) -> "EpisodeList":
        """The list of episodes. Stray files count only if they agree with it, and complete it to the declared total."""
        first = self.episode_files[0]
        if not first.size and self.info.total_episodes:
            raise make_metadata_error(first.path, "the file is empty, so it lists no frames", RESTORE_REMEDY)
        episode_list = read_episode_list(self.episode_files)
        if self.stray_episode_names and len(episode_list) != self.info.total_episodes:
            with suppress(DatasetError):
                completed = read_episode_list([*self.episode_files, *self.folder.pin(self.stray_episode_names)])
                if len(completed) == self.info.total_episodes:
                    return completed
        return episode_list

    @cached_property
    def episodes(self) -> pa.Table:
        """One row an episode, by ascending id, without the statistics of single episodes."""
        return self.episode_list.to_table()

    @cached_property
    def source_kinds(self) -> dict[str, Kind]:
        """The columns in which a dataset that robowin wrote keeps its source's bookkeeping."""
        files = self.source_column_files
        return read_source_kinds(files[0], self.episode_list.bounds.item(-1)) if files else {}

    @cached_property
    def stored_tasks(self) -> dict[int, str]:
        return read_tasks(self.task_files) if self.task_files else {}

    @cached_property
    def tasks(self) -> dict[int, str]:
        """Text by ascending `task_index`. Without a file of tasks, those that the episodes list."""
        return self.stored_tasks or number_listed_tasks(self.episode_list)

    @cached_property
    def stats(self) -> StoredStats | None:
        """Arrays by feature and then by statistic, such as `stats["action"]["mean"]`."""
        if not self.stats_files:
            return None
        lengths = dict(zip(self.episode_list.ids.tolist(), self.episode_list.lengths.tolist(), strict=True))
        return read_stats(self.stats_files[0], lengths)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def is_lerobot(folder: Folder) -> bool:
    return bool(pin_present(folder, [INFO_NAME]))


def read_metadata(folder: Folder) -> Metadata:
    """Parse `meta/info.json`, and pin the files beside it."""
    info_file = pin_present(folder, [INFO_NAME]).get(INFO_NAME)
    if info_file is None:
        raise FileNotFoundError(f"{folder.path} is not a LeRobot dataset: it has no {INFO_NAME}.")
    info = read_info(info_file)
    names = folder.names("meta")
    newest_first = 1 if info.codebase_version == "v3.0" else -1
    episodes, strays = _pin_first_match(folder, names, EPISODES[::newest_first])
    tasks, _ = _pin_first_match(folder, names, TASKS[::newest_first])
    stats, _ = _pin_first_match(folder, names, STATS[::-1] if info.codebase_version == "v2.1" else STATS)
    if not episodes:
        cause = "the list of episodes (episodes.jsonl, or Parquet files under episodes/) is missing"
        raise make_metadata_error(f"{folder.path}/meta", cause, RESTORE_REMEDY)
    source_columns, _ = _pin_first_match(folder, names, (re.escape(SOURCE_COLUMNS_NAME),))
    return Metadata(folder, info, info_file, episodes, tasks, stats, strays, source_columns)


def get_metadata(table: Table) -> Metadata | None:
    """Return the table's metadata, if it is a LeRobot dataset."""
    metadata: Metadata | None = table.storage.metadata
    return metadata


def _pin_first_match(folder: Folder, names: list[str], patterns: tuple[str, ...]) -> tuple[list[SourceFile], list[str]]:
    """Pin the files of the first pattern that matches any. Return them, and the names of the strays among them."""
    for pattern in patterns:
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            kept = [name for name in found if re.fullmatch(NUMBERED_FILE, name)] or found
            return folder.pin(kept), sorted(set(found).difference(kept))
    return [], []


@dataclass(frozen=True, eq=False)
class EpisodeList:
    """The list of episodes: one row each, by ascending id. A length that is missing or absurd is negative."""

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
        """Find where the episodes with these ids are, ascending and without repeats."""
        return np.flatnonzero(choose_episodes(self.ids, as_episode_ids(episodes)))

    def list_tasks(self) -> list[list[str]]:
        """List the task texts that each episode names."""
        column = next((name for name in ("tasks", "task") if name in self.rows.column_names), None)
        listed = self.rows[column].to_pylist() if column else [[]] * len(self)
        as_lists = (tasks if isinstance(tasks, list) else [tasks] for tasks in listed)
        return [[task for task in tasks if isinstance(task, str)] for tasks in as_lists]

    def to_table(self) -> pa.Table:
        """Return the rows, with lists of tasks and with frame ranges that count the frames of the whole dataset."""
        stored = dict(zip(self.rows.column_names, self.rows.columns, strict=True))
        ranges = {"dataset_from_index": self.bounds[:-1], "dataset_to_index": self.bounds[1:]}
        tasks = pa.array(self.list_tasks(), pa.list_(pa.string()))
        return pa.table(stored | ranges | {"episode_index": self.ids, "length": self.lengths, "tasks": tasks})


def as_episode_ids(episodes: Any) -> list[int]:
    """Turn the argument `episodes`, which may be any iterable, array or tensor, into a list of integers."""
    ids = np.asarray(list(episodes) if isinstance(episodes, Iterable) else episodes)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise ValueError(
            Message(Option("episodes"), f" must be a list of one or more episode numbers, not {episodes!r:.200}.")
        )
    return ids.tolist()


def read_episode_list(files: Sequence[SourceFile]) -> EpisodeList:
    """Read the list of episodes, and drop the entries that only repeat another."""
    path = files[0].path
    rows = read_entries(files)
    ids = get_counts(rows, "episode_index")
    if (ids < 0).any():
        raise make_metadata_error(path, f"entry {np.argmax(ids < 0) + 1} has no whole number as its episode_index")
    _, firsts, owners = np.unique(ids, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[owners] != np.arange(len(ids)))
    if not rows.take(repeats).equals(rows.take(firsts[owners[repeats]])):
        listed = abridge(np.unique(ids[repeats]).tolist())
        raise make_metadata_error(path, f"episodes {listed} are listed more than once, with entries that differ")
    rows = rows.take(firsts)
    return EpisodeList(path, rows, ids[firsts], _get_lengths(rows))


def _get_lengths(rows: pa.Table) -> Ints:
    """Return each episode's stated length, or else that of its frame range."""
    lengths = get_counts(rows, "length")
    starts = get_counts(rows, "dataset_from_index")
    stops = get_counts(rows, "dataset_to_index")
    lengths = np.where((lengths < 0) & (starts >= 0), stops - starts, lengths)
    return np.where(lengths > LIMITS["total_frames"], -1, lengths)


def read_tasks(files: Sequence[SourceFile]) -> dict[int, str]:
    """Read the tasks' texts by ascending `task_index`."""
    rows = read_entries(files)
    path = files[0].path
    # pandas stores a plain range as no column at all.
    is_numbered = "task_index" in rows.column_names
    numbers = get_counts(rows, "task_index") if is_numbered else np.arange(len(rows))
    entries = (rows.drop_columns("task_index") if is_numbered else rows).to_pylist()
    tasks: dict[int, str] = {}
    for place, (number, text) in enumerate(zip(numbers.tolist(), map(_find_task_text, entries), strict=True), start=1):
        if number < 0 or text is None:
            raise make_metadata_error(path, f"entry {place} lacks a whole task_index or the text of its task")
        if tasks.setdefault(number, text) != text:
            raise make_metadata_error(path, f"task_index {number} has two different texts")
    return dict(sorted(tasks.items()))


def number_listed_tasks(episode_list: EpisodeList) -> dict[int, str]:
    """Number the episodes' own tasks as they first appear."""
    return dict(enumerate(dict.fromkeys(task for tasks in episode_list.list_tasks() for task in tasks)))


def number_first_tasks(episode_list: EpisodeList, tasks: dict[int, str]) -> tuple[Ints, dict[int, str]]:
    """Return the number of the first task that each episode lists, and `tasks` with any text that they lacked."""
    numbers = {text: number for number, text in reversed(tasks.items())}
    firsts = [listed[0] if listed else _get_only_task(tasks) for listed in episode_list.list_tasks()]
    unknown = dict.fromkeys(text for text in firsts if text not in numbers)
    added = dict(enumerate(unknown, start=max(tasks, default=-1) + 1))
    numbers |= {text: number for number, text in added.items()}
    return np.array([numbers[text] for text in firsts], dtype=np.int64), tasks | added


def _get_only_task(tasks: dict[int, str]) -> str:
    return next(iter(tasks.values())) if len(tasks) == 1 else ""


def _find_task_text(entry: dict[str, Any]) -> str | None:
    candidates = (entry.get("task"), entry.get("__index_level_0__"), *entry.values())
    return next((value for value in candidates if isinstance(value, str)), None)


def read_stats(file: SourceFile, lengths: dict[int, int]) -> StoredStats:
    """Read the statistics by feature and then by name. Those of single episodes are pooled over those in `lengths`."""
    content = read_json_lines(file) if file.path.endswith(".jsonl") else read_json(file)
    try:
        return pool_episodes(content, lengths) if isinstance(content, list) else as_arrays(content)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise make_metadata_error(file.path, f"the statistics are malformed ({error!r})") from None


def as_arrays(stats: dict[str, Any]) -> dict[str, Any]:
    return {name: as_arrays(value) if isinstance(value, dict) else _as_array(value) for name, value in stats.items()}


def _as_array(value: Any) -> NDArray[Any]:
    """Convert a statistic to an array. Numbers written as text become floats, nulls NaN, and notes stay text."""
    array = np.array(value, ndmin=1)
    with suppress(TypeError, ValueError):
        return array.astype(np.float64) if array.dtype.kind in "OU" else array
    return array


def pool_episodes(entries: list[dict[str, Any]], lengths: dict[int, int]) -> StoredStats:
    by_episode = {int(entry["episode_index"]): entry["stats"] for entry in entries}
    by_feature: dict[str, list[dict[str, Any]]] = {}
    for episode in sorted(by_episode.keys() & lengths.keys()):
        for feature, stats in by_episode[episode].items():
            by_feature.setdefault(feature, []).append({"count": [lengths[episode]], **stats})
    return {feature: _pool_feature(parts) for feature, parts in by_feature.items()}


def _pool_feature(parts: Sequence[dict[str, Any]]) -> FeatureStats:
    """Combine one feature's statistics of single episodes, weighted by their counts."""
    shared = [name for name in parts[0] if all(name in part for part in parts)]
    stacked = {name: np.array([_as_array(part[name]) for part in parts]) for name in shared}
    # Quantiles cannot be pooled, so each takes its outermost value among the episodes, as in LeRobot.
    pooled = {
        name: values.min(axis=0) if re.fullmatch(r"min|q[0-4]\d|q50", name) else values.max(axis=0)
        for name, values in stacked.items()
        if re.fullmatch(r"min|max|q\d+", name)
    }
    pooled["count"] = stacked["count"].sum(axis=0)
    if "mean" in stacked:
        means = stacked["mean"]
        weights = stacked["count"].reshape(-1, *[1] * (means.ndim - 1))
        pooled["mean"] = (means * weights).sum(axis=0) / weights.sum()
        if "std" in stacked:
            variances = stacked["std"] ** 2 + (means - pooled["mean"]) ** 2
            pooled["std"] = np.sqrt((variances * weights).sum(axis=0) / weights.sum())
    return pooled
