"""A frame table written as LeRobot v3.0: everything but the statistics."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robowin.media.camera import Camera
from robowin.tables.columns import Column
from robowin.tables.lerobot.description import INFO_NAME, Description
from robowin.tables.lerobot.info import Feature, Info
from robowin.tables.lerobot.writer_bookkeeping import Bookkeeping, task_texts
from robowin.tables.lerobot.writer_cameras import CameraPlanner, Filmed
from robowin.tables.lerobot.writer_columns import LANGUAGE, Stored, as_language, as_numbers, as_text
from robowin.tables.lerobot.writer_files import Advance, FileSeries, write_data
from robowin.tables.table import Table

MEGABYTE = 1 << 20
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
    """The plan for writing the columns `names` of `table`, each under its new name. `task` is the default."""

    def __init__(self, table: Table, names: Mapping[str, str], cameras: CameraPlanner, task: str) -> None:
        self._table, self._rate = table, cameras.rate
        self._rows = table.episodes.rows()
        source = description_of(table)
        opened = table.open(names)
        olds = {new: old for old, new in names.items()}
        columns = {new: opened[old] for new, old in olds.items()}
        known_tasks = source.tasks.values() if source and olds.get("task") == "task" else ()
        self._books = Bookkeeping(table.episodes, self._rate, self._tasks(columns, task), known_tasks)
        self._columns: dict[str, Stored | Filmed] = {}
        for name, column in columns.items():
            if kept_as := self._kept_name(olds[name], name, column):
                if kept_as != name and kept_as in columns:
                    raise ValueError(f"Column {name!r} would be kept as {kept_as!r}, which exists. Use rename.")
                plan = self._columns[kept_as] = self._planned(kept_as, column, cameras)
                plan.feature.update(_carried_over(source.features.get(olds[name], {}) if source else {}, plan.feature))
        self._columns |= self._books.columns()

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
        self._write_meta(folder, info, pa.table(listing))

    def _tasks(self, columns: Mapping[str, Column], default: str) -> Iterable[str]:
        if "task" in columns:
            return task_texts(columns["task"], self._rows)
        if "task_index" in columns and not default:
            return task_texts(columns["task_index"], self._rows)
        return repeat(default, len(self._rows))

    def _kept_name(self, old: str, name: str, column: Column) -> str | None:
        """None for a column that the bookkeeping replaces. One that says more than that is kept beside it."""
        is_key = old in (self._table.group_key, self._table.order_key)
        if name in ("task", "task_index", "index") or (is_key and name in ("episode_index", "frame_index")):
            return None
        if name == "timestamp" and self._table.kinds[old] == "numeric" and self._books.is_on_the_clock(column):
            return None
        return f"source_{name}" if name in ("timestamp", "episode_index", "frame_index") else name

    def _planned(self, name: str, column: Column, cameras: CameraPlanner) -> Stored | Filmed:
        if isinstance(column, Camera):
            return cameras.plan(name, column)
        if name in LANGUAGE:
            return as_language(name, column)
        return (as_numbers if isinstance(column.take(self._rows[:1]), np.ndarray) else as_text)(
            name, column, self._rows
        )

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

    def _write_meta(self, folder: Path, info: Info, listing: pa.Table) -> None:
        tasks = self._books.tasks
        totals = {"total_episodes": len(listing), "total_frames": len(self._table), "total_tasks": len(tasks)}
        (folder / "meta/episodes/chunk-000").mkdir(parents=True)
        pq.write_table(listing, folder / "meta/episodes/chunk-000/file-000.parquet")
        numbered = {"task_index": np.arange(len(tasks)), "task": tasks}
        pq.write_table(pa.table(numbered, metadata={"pandas": json.dumps(_TASK_INDEX)}), folder / "meta/tasks.parquet")
        write_json(folder / INFO_NAME, info.to_dict() | totals | {"splits": {"train": f"0:{len(listing)}"}})


def description_of(table: Table) -> Description | None:
    """The metadata, if the table is a LeRobot dataset."""
    return getattr(table.storage, "description", None)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")


def _carried_over(source: Feature, new: Feature) -> Feature:
    """What the source says of a feature besides its form, such as the names of its dimensions."""
    form = {"dtype", "shape", "fps", "info", "video_info"}
    is_reshaped = math.prod(source.get("shape", ())) != math.prod(new["shape"])
    if new["dtype"] in ("video", "image") or is_reshaped:
        form.add("names")
    return {key: value for key, value in source.items() if key not in form}
