"""A frame table written as LeRobot v3.0: everything but the statistics."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robowin.media.camera import Camera
from robowin.storage.locations import INFO_NAME
from robowin.tables.columns import Column, is_dense
from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.info import Feature, Info, declared_dtype, feature_info
from robowin.tables.lerobot.writing.bookkeeping import Bookkeeping, task_texts
from robowin.tables.lerobot.writing.cameras import CameraPlanner, Filmed
from robowin.tables.lerobot.writing.carryover import MODALITY_NAME, Carryover, Changes, is_resized
from robowin.tables.lerobot.writing.columns import LANGUAGE, Stored, as_language, as_numbers, as_ragged, as_text
from robowin.tables.lerobot.writing.files import Advance, FileSeries, write_data
from robowin.tables.lerobot.writing.names import check_distinct
from robowin.tables.table import Table
from robowin.windows.planner import Ints

MEGABYTE = 1 << 20
EPISODES_NAME = "meta/episodes/chunk-000/file-000.parquet"
# The keys of a feature's `info` that tell how it is stored.
_STORAGE_KEYS = re.compile(r"(video|audio)\..*|has_audio|is_depth_map|depth_unit")
# What pandas must find in a Parquet file's metadata to make the column `task` its index.
_TASK_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


class DatasetWriter:
    """The plan for writing the columns `names` of `table`, each under its new name. A `task` replaces the table's."""

    def __init__(self, table: Table, names: Mapping[str, str], cameras: CameraPlanner, task: str) -> None:
        self._table = table
        self._cameras = cameras
        self._rate = cameras.rate
        self._rows = table.episodes.rows()
        self._source = description_of(table)
        self._carryover = self._source and Carryover(self._source, table.episodes)
        opened = table.open(old for old, new in names.items() if not (task and new == "task"))
        names = {old: names[old] for old in opened}
        known_tasks = self._source.tasks.values() if self._source and names.get("task") == "task" else ()
        tasks = self._tasks({new: opened[old] for old, new in names.items()}, task)
        self._books = Bookkeeping(table.episodes, self._rate, tasks, known_tasks)
        made = self._books.columns
        kept = {old: new for old, new in names.items() if not self._is_replaced(old, new, opened[old])}
        kept = {old: f"source_{new}" if new in made else new for old, new in kept.items()}
        check_distinct(kept)
        self._names = kept | {name: name for name in made}
        self._annotations = self._carryover.annotation_columns() if self._carryover else set()
        self._columns = {new: self._planned(old, new, opened[old]) for old, new in kept.items()} | made
        cameras.check_used(self.features.values())

    @property
    def left_behind(self) -> list[str]:
        """After `write`, descriptions of what a LeRobot source holds and the written dataset does not."""
        return self._carryover.left_behind if self._carryover else []

    @property
    def features(self) -> dict[str, Feature]:
        return {name: column.feature for name, column in self._columns.items()}

    @property
    def num_steps(self) -> int:
        """What `write` reports in all: each frame once for the data, and once for each video."""
        return len(self._table) * (1 + sum(isinstance(column, Filmed) for column in self._columns.values()))

    def write(self, folder: Path, info: Info, advance: Advance) -> None:
        """Fill the empty `folder`. `info` gives the file sizes and names; the totals are added to it."""
        series = FileSeries(folder, info.data_path, info.data_files_size_in_mb * MEGABYTE)
        stored = {name: column for name, column in self._columns.items() if isinstance(column, Stored)}
        write_data(stored, self._table.episodes, series, advance)
        listing = self._episode_listing() | series.pointers("data")
        for name, column in self._columns.items():
            if isinstance(column, Filmed):
                series = FileSeries(folder, str(info.video_path), info.video_files_size_in_mb * MEGABYTE, name)
                listing |= self._write_videos(column, series, advance)
        entries = {}
        if self._carryover:
            changes = Changes(self._names, self.features, dict(enumerate(self._books.tasks)), info.fps)
            listing |= self._carryover.episode_columns(changes)
            entries = self._carryover.info_entries()
            self._carryover.copy_files(folder, changes)
        self._write_meta(folder, info, pa.table(listing), entries)
        if self._carryover and (modality := self._carryover.rewrite_modality(self._names)) is not None:
            write_json(folder / MODALITY_NAME, modality)

    def _tasks(self, columns: Mapping[str, Column], task: str) -> Iterable[str]:
        if "task" in columns:
            return task_texts(columns["task"], self._rows)
        if "task_index" in columns and not task:
            return task_texts(columns["task_index"], self._rows)
        return repeat(task, len(self._rows))

    def _is_replaced(self, old: str, new: str, column: Column) -> bool:
        """Whether the bookkeeping says all that the column does. Numbering it afresh loses nothing."""
        numbering = {self._table.group_key, self._table.order_key, *(("index", "task_index") if self._source else ())}
        return new == "task" or (new in self._books.columns and (old in numbering or self._books.equals(new, column)))

    def _planned(self, old: str, new: str, column: Column) -> Stored | Filmed:
        declared = self._source.features.get(old, {}) if self._source else {}
        if isinstance(column, Camera):
            plan = self._cameras.plan(new, column)
        elif new in LANGUAGE:
            plan = as_language(new, column, self._rows)
        elif self._source and old in self._annotations and _has_whole_numbers(column, self._rows):
            plan = self._plan_annotation(column, self._source.tasks)
        elif self._is_ragged(old, column) and (dtype := declared_dtype(declared)) is not None:
            plan = as_ragged(column, dtype, declared["shape"])
        else:
            plan = (as_numbers if is_dense(column) else as_text)(new, column, self._rows)
        plan.feature.update(_carried_over(declared, plan.feature))
        return plan

    def _is_ragged(self, name: str, column: Column) -> bool:
        """Whether the source declares an open side, and the cells do vary."""
        declared = self._source.features.get(name, {}) if self._source else {}
        return -1 in declared.get("shape", ()) and not is_dense(column)

    def _plan_annotation(self, column: Column, texts: Mapping[int, str]) -> Stored:
        """A column of numbers in the list of tasks keeps its texts. One that repeats the tasks follows them."""
        tasks = self._table.open(["task_index"])["task_index"]
        if np.array_equal(np.ravel(column.take(self._rows)), np.ravel(tasks.take(self._rows))):
            ours = self._books.columns["task_index"]
            return replace(ours, feature=dict(ours.feature))
        return self._books.renumber(column, texts)

    def _episode_listing(self) -> dict[str, Any]:
        episodes = self._table.episodes
        zeros = np.zeros(len(episodes), np.int64)
        return {
            "episode_index": np.arange(len(episodes)),
            "tasks": self._books.episode_tasks(),
            "length": episodes.lengths,
            "dataset_from_index": self._books.starts,
            "dataset_to_index": self._books.ends,
            "meta/episodes/chunk_index": zeros,
            "meta/episodes/file_index": zeros,
            "source_episode": list(map(str, episodes.ids.tolist())),
        }

    def _write_videos(self, camera: Filmed, series: FileSeries, advance: Advance) -> dict[str, Any]:
        firsts, prefix = np.array(list(camera.write(series, advance))), f"videos/{series.video_key}"
        return series.pointers(prefix) | {
            f"{prefix}/from_timestamp": firsts / float(self._rate),
            f"{prefix}/to_timestamp": (firsts + self._table.episodes.lengths) / float(self._rate),
        }

    def _write_meta(self, folder: Path, info: Info, listing: pa.Table, entries: Mapping[str, Any]) -> None:
        tasks = self._books.tasks
        totals = {"total_episodes": len(listing), "total_frames": len(self._table), "total_tasks": len(tasks)}
        (folder / EPISODES_NAME).parent.mkdir(parents=True)
        pq.write_table(listing, folder / EPISODES_NAME)
        numbered = {"task_index": np.arange(len(tasks)), "task": tasks}
        pq.write_table(pa.table(numbered, metadata={"pandas": json.dumps(_TASK_INDEX)}), folder / "meta/tasks.parquet")
        write_json(
            folder / INFO_NAME, {**info.to_dict(), **totals, "splits": {"train": f"0:{len(listing)}"}, **entries}
        )


def description_of(table: Table) -> Description | None:
    """The metadata, if the table is a LeRobot dataset."""
    return getattr(table.storage, "description", None)


def add_episode_columns(folder: Path, columns: Mapping[str, pa.Array]) -> None:
    """Add `columns` to the list of episodes that a `DatasetWriter` wrote."""
    with (folder / EPISODES_NAME).open("rb") as file:
        listing = pq.read_table(file)
    stored = dict(zip(listing.column_names, listing.columns, strict=True))
    pq.write_table(pa.table({**stored, **columns}), folder / EPISODES_NAME)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")


def _has_whole_numbers(column: Column, rows: Ints) -> bool:
    first = column.take(rows[:1])
    return isinstance(first, np.ndarray) and first.size == 1 and first.dtype.kind in "iu"


def _carried_over(source: Feature, new: Feature) -> Feature:
    """What the source says of a feature besides its form, such as the names of its dimensions."""
    form = {"dtype", "shape", "fps", "info", "video_info"}
    sides = [-1 if side is None else side for side in new["shape"]]
    is_reshaped = math.prod(source.get("shape", ())) != math.prod(sides)
    if new["dtype"] in ("video", "image") or (is_reshaped and -1 not in source.get("shape", ())):
        form.add("names")
    carried = {key: value for key, value in source.items() if key not in form}
    notes = {key: value for key, value in feature_info(source).items() if not _STORAGE_KEYS.fullmatch(key)}
    if notes and not is_resized(source, new):
        carried["info"] = notes | new.get("info", {})
    return carried
