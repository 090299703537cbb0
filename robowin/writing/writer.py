"""Any table written as a LeRobot v3.0 dataset."""

import json
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from robowin.errors import DatasetError
from robowin.formats.lerobot.depth import stored_unit
from robowin.formats.lerobot.format import open_lerobot
from robowin.formats.lerobot.info import Feature, Info, declared_dtype, feature_info
from robowin.formats.lerobot.metadata import description_of
from robowin.io.files import staging_folder
from robowin.io.locations import INFO_NAME, check_target, open_folder
from robowin.media.camera import Camera, CameraOptions
from robowin.media.encoding import Encoding
from robowin.stats.compute import compute_stats
from robowin.stats.values import Statistics
from robowin.tables.columns import Column, is_dense, select_names
from robowin.tables.table import FrameTable, Table, as_table, find_image_columns, with_cameras
from robowin.types import Ints
from robowin.windows import check_fps
from robowin.writing.carryover import MODALITY_NAME, Carryover, Changes, is_resized
from robowin.writing.columns import (
    LANGUAGE,
    Advance,
    Bookkeeping,
    FileSeries,
    Stored,
    as_language,
    as_numbers,
    as_ragged,
    as_text,
    task_texts,
    write_data,
)
from robowin.writing.episode_stats import measure_episodes
from robowin.writing.videos import CameraForm, CameraPlanner, Filmed, plain_fps

_USUAL_NAMES = {"actions": "action", "observations/qpos": "observation.state"}
_OBSERVATIONS = re.compile(r"^(obs|observations?)/")
_IMAGES = re.compile(r"^(images|rgb_images)/")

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

CAMERA_SAMPLES = 100
NO_CACHE = CameraOptions(cache=False)


def feature_names(table: Table, columns: Sequence[str], rename: Mapping[str, str]) -> dict[str, str]:
    """The new name of each of `columns`. Nested names, as in HDF5, become the ones that policies look for."""
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must map old names to new ones, not be {rename!r}.")
    table.check_names("rename", rename)
    if unused := [old for old, new in rename.items() if old not in columns and "task" not in (old, new)]:
        raise ValueError(f"rename names {unused}, which are not among the columns to write. Add them, or leave it out.")
    if "task" in rename.values():
        rename = {"task": "source_task", **rename}
    # A choice of columns does not cost a frame its task.
    tasks = [old for old, new in rename.items() if new == "task"] or table.kinds.keys() & {"task"}
    is_nested = any("/" in name for name in table.kinds)
    names = {
        name: rename.get(name, _flattened(name, table.kinds[name] == "camera") if is_nested else name)
        for name in (*columns, *tasks)
    }
    for old, new in names.items():
        if not isinstance(new, str) or not new.strip(". ") or re.search(r"[/\\\0]", new):
            raise ValueError(f"LeRobot cannot call column {old!r} {new!r}. Give it a plain name with rename.")
    check_distinct(names)
    return names


def check_distinct(names: Mapping[str, str]) -> None:
    for new, count in Counter(names.values()).items():
        if count > 1:
            clashing = [old for old in names if names[old] == new]
            raise ValueError(f"Columns {clashing} would all be called {new!r}. Part them with rename.")


def _flattened(name: str, is_camera: bool) -> str:
    if name in _USUAL_NAMES:
        return _USUAL_NAMES[name]
    inner, is_observation = _OBSERVATIONS.subn("", name)
    if is_camera:
        name = f"observation/images/{_IMAGES.sub('', inner)}"
    elif is_observation:
        name = f"observation/{inner}"
    return name.replace("/", ".")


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


def write_lerobot(
    table: FrameTable,
    target: str | os.PathLike[str],
    *,
    fps: float | None = None,
    columns: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    cameras: CameraForm = "auto",
    encoding: Encoding | None = None,
    task: str = "",
    robot_type: str | None = None,
    dimension_names: Mapping[str, Sequence[str]] | None = None,
    data_file_mb: float = 100,
    video_file_mb: float = 200,
    progress: bool = False,
) -> Path:
    """Write `table` to the new folder `target` as LeRobot v3.0, with its statistics, and return the folder.

    Episodes are numbered from 0, and frame `k` is at `k / fps` seconds. `columns` chooses what to write, and
    `rename` maps old names to new. `task` becomes the task of every frame, in place of the table's own.

    With `cameras="auto"`, videos are copied without loss, images keep their bytes, and raw frames are encoded
    as video. `"video"` also encodes the images, and `"image"` stores every frame losslessly. Given an
    `encoding`, every colour camera is encoded by it.

    The other files and metadata of a LeRobot source are carried over where they still hold. A warning names
    whatever is left behind.
    """
    if not len(table := as_table(table, "write_lerobot")):
        raise ValueError("There is nothing to write: the table has no frames.")
    if not isinstance(task, str) or not isinstance(robot_type, str | None):
        raise TypeError(f"task and robot_type must be text, not {task!r} and {robot_type!r}.")
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, not {progress!r}.")
    unread = list(getattr(table.storage, "unread", ()))
    check_target(Path(target))
    target = Path(target).expanduser().resolve()
    rate = _frame_rate(table.fps if fps is None else fps)
    planner = CameraPlanner(table.episodes, rate, cameras, encoding)
    chosen = select_names("columns", table.kinds if columns is None else columns, table.kinds)
    if not (source := description_of(table)):
        table = with_cameras(table, find_image_columns(table, chosen))
    names = feature_names(table, chosen, rename or {})
    if task and (spoken := [old for old, new in names.items() if new == "task" != old]):
        raise ValueError(f"Both task and the renamed column {spoken[0]!r} would be the task. Leave out one of them.")
    if not (0 < data_file_mb < math.inf and 0 < video_file_mb < math.inf):
        raise ValueError(
            f"data_file_mb and video_file_mb must be finite and above 0, not {data_file_mb} and {video_file_mb}."
        )
    with staging_folder(target) as folder:
        writer = DatasetWriter(table, names, planner, task)
        info = Info("v3.0", plain_fps(rate), _named(writer.features, dimension_names or {}))
        info.data_files_size_in_mb, info.video_files_size_in_mb = data_file_mb, video_file_mb  # type: ignore[assignment]
        if source:
            info.robot_type, info.tools = source.robot_type, source.info.tools
        info.robot_type = info.robot_type if robot_type is None else robot_type
        with tqdm(total=writer.num_steps, desc="Writing", unit="frame", disable=not progress or None) as bar:
            writer.write(folder, info, bar.update)
        _write_stats(folder, info.features)
    if left_behind := [*unread, *writer.left_behind]:
        warnings.warn(f"Not carried over from the source: {'; '.join(left_behind)}.", stacklevel=2)
    return target


def _frame_rate(fps: float | None) -> Fraction:
    if fps is None:
        raise ValueError("LeRobot needs a frame rate, and the table has none. Give it with fps.")
    check_fps(fps)
    # Video clocks count in whole ticks. This finds 30000/1001 behind 29.97002997.
    return Fraction(float(fps)).limit_denominator(10_000)


def _named(features: dict[str, Feature], names: Mapping[str, Sequence[str]]) -> dict[str, Feature]:
    for column, given in names.items():
        if isinstance(given, str | Mapping) or not all(isinstance(name, str) for name in given):
            raise TypeError(f"dimension_names[{column!r}] must be a list of names, not {given!r}.")
        if column not in features or len(given) != math.prod(side or -1 for side in features[column]["shape"]):
            shapes = {name: feature["shape"] for name, feature in features.items()}
            raise ValueError(f"dimension_names has {len(given)} names for {column!r}. The shapes are {shapes}.")
        features[column]["names"] = list(given)
    return features


def _write_stats(folder: Path, features: Mapping[str, Feature]) -> None:
    """Measuring what was written, and not the source, also proves that it can be read."""
    opened = cache(lambda unit: open_lerobot(open_folder(folder), cameras=NO_CACHE, depth_output_unit=unit))
    stats = Statistics()
    by_episode: dict[str, pa.Array] = {}
    for name, feature in features.items():
        if feature["dtype"] in ("string", "language") or {-1, None} & set(feature["shape"]):
            continue
        try:
            table = opened(stored_unit(feature) or "mm")
            stats |= compute_stats(table, columns=[name], camera_samples=CAMERA_SAMPLES)
            by_episode |= measure_episodes(name, table.open([name])[name], table.episodes)
        except DatasetError as error:
            if error.damage:
                raise
            warnings.warn(f"stats.json leaves out {name!r}. {error}", stacklevel=3)
    add_episode_columns(folder, by_episode)
    write_json(folder / "meta/stats.json", stats.to_lerobot())
