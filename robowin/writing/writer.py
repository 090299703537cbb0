"""Writes any table as a LeRobot v3.0 dataset."""

import json
import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from robowin.checks import check_flag
from robowin.errors import Message, Option, abridge
from robowin.formats.lerobot.columns import SOURCE_COLUMNS
from robowin.formats.lerobot.info import Feature, Info, get_declared_dtype
from robowin.formats.lerobot.metadata import get_metadata
from robowin.formats.lerobot.modality import MODALITY_NAME
from robowin.formats.merge import get_features
from robowin.io.locations import INFO_NAME, check_local, open_folder
from robowin.media.camera import Camera
from robowin.media.encoding import Encoding
from robowin.tables.columns import Column, is_dense, select_names
from robowin.tables.table import FrameTable, find_image_columns, with_cameras
from robowin.types import Ints
from robowin.windows import check_fps
from robowin.writing.carryover import Changes, make_carryover
from robowin.writing.columns import (
    LANGUAGE_TYPES,
    ColumnPlan,
    IndexColumns,
    plan_language,
    plan_numbers,
    plan_ragged,
    plan_text,
    read_task_texts,
    write_source_columns,
)
from robowin.writing.episode_stats import measure_dataset
from robowin.writing.features import check_distinct, choose_names, select_inherited_entries, set_dimension_names
from robowin.writing.files import FileWriter
from robowin.writing.fingerprint import compute_fingerprint
from robowin.writing.selection import Selection, select_frames
from robowin.writing.staging import CONTENT, Stage, resolve_target, stage_dataset
from robowin.writing.videos import CameraFormat, CameraPlanner, VideoPlan, simplify_fps

if TYPE_CHECKING:
    from robowin.datasets.base import AnchoredDataset

EPISODES_NAME = "meta/episodes/chunk-000/file-000.parquet"
# What pandas must find in a Parquet file's metadata to make the column `task` its index.
_PANDAS_TASK_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


@dataclass(frozen=True)
class WriteOptions:
    """The arguments of `write_lerobot` that say how the frames are written."""

    fps: float | None = None
    columns: Iterable[str] | None = None
    rename: Mapping[str, str] | None = None
    cameras: CameraFormat = "auto"
    encoding: Encoding | None = None
    task: str | Mapping[str, str] = ""
    robot_type: str | None = None
    dimension_names: Mapping[str, Sequence[str]] | None = None
    data_file_mb: float = 100
    video_file_mb: float = 200

    def __post_init__(self) -> None:
        texts = [*self.task, *self.task.values()] if isinstance(self.task, Mapping) else [self.task]
        if not all(isinstance(text, str) for text in texts) or not isinstance(self.robot_type, str | None):
            raise TypeError(f"task and robot_type must be text, not {self.task!r} and {self.robot_type!r}.")
        if not (0 < self.data_file_mb < math.inf and 0 < self.video_file_mb < math.inf):
            sizes = Message(Option("data_file_mb"), " and ", Option("video_file_mb"))
            given = f"{self.data_file_mb} and {self.video_file_mb}"
            raise ValueError(Message(sizes, f" must be finite and above 0, not {given}."))


def write_lerobot(
    table: "FrameTable | AnchoredDataset",
    target: str | os.PathLike[str],
    *,
    fps: float | None = None,
    columns: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    cameras: CameraFormat = "auto",
    encoding: Encoding | None = None,
    task: str | Mapping[str, str] = "",
    drop_episodes: Iterable[int | str] = (),
    trim_idle: bool = False,
    robot_type: str | None = None,
    dimension_names: Mapping[str, Sequence[str]] | None = None,
    data_file_mb: float = 100,
    video_file_mb: float = 200,
    progress: bool = False,
) -> Path:
    """Write `table` to a new folder as LeRobot v3.0, with its statistics, and return the folder.

    Episodes are numbered from 0, and frame `k` is at `k / fps` seconds. The other files and metadata of a LeRobot
    source are carried over where they still hold. A warning names whatever is left behind.

    Args:
        table: A table, a split, a replay buffer, or a dataset of windows. A dataset gives its stored frames, without
            transforms, and without those that `filter_anchors` left out.
        target: A local folder, new or empty. It appears whole or not at all.
        fps: The frame rate, by default the table's.
        columns: The columns to write, by default all that the table or dataset has.
        rename: New names by old ones.
        cameras: With "auto", videos are copied without loss, images keep their bytes, and raw frames are encoded
            as video. "video" also encodes the images, and "image" stores every frame losslessly.
        encoding: How to encode every colour camera, in place of copying it.
        task: The task of every frame, in place of the table's own; or new texts by old ones, for some tasks only.
        drop_episodes: The ids of episodes to leave out.
        trim_idle: Whether to cut off the frames before the robot starts to move, and after it has stopped.
        robot_type: The robot, by default the source's.
        dimension_names: By new column name, the name of each value.
        data_file_mb: A data file ends with the episode that takes it past about this size, before compression.
        video_file_mb: A video file ends with the episode that takes it past this size.
        progress: Whether to show a progress bar on a terminal.
    """
    selection = select_frames(table, drop_episodes, trim_idle)
    options = WriteOptions(
        fps=fps,
        columns=columns,
        rename=rename,
        cameras=cameras,
        encoding=encoding,
        task=task,
        robot_type=robot_type,
        dimension_names=dimension_names,
        data_file_mb=data_file_mb,
        video_file_mb=video_file_mb,
    )
    check_flag("progress", progress)
    check_local(Path(target))
    folder = Path(resolve_target(target))
    write_selection(selection, folder, options, progress)
    return folder


def write_selection(
    selection: Selection, target: Path | str, options: WriteOptions, progress: bool, opened_by: str | None = None
) -> int:
    """Write `selection` to a `target` from `resolve_target`, and count the files that an earlier run had finished.

    An interrupted run can be resumed only with `opened_by`, which describes the options that opened the table.
    """
    table = selection.table
    unread = list(table.storage.unread)
    rate = _to_frame_rate(table.fps if options.fps is None else options.fps)
    planner = CameraPlanner(table.episodes, rate, options.cameras, options.encoding)
    chosen = select_names("columns", selection.columns if options.columns is None else options.columns, table.kinds)
    if not get_metadata(table):
        table = with_cameras(table, find_image_columns(table, chosen))
    names = choose_names(table, chosen, options.rename or {})
    renamed_to_task = [old for old, new in names.items() if new == "task" != old]
    if options.task and isinstance(options.task, str) and renamed_to_task:
        cause = f" and the renamed column {renamed_to_task[0]!r} would be the task. "
        raise ValueError(Message("Both ", Option("task"), cause, "Leave out one of them."))
    writer = _DatasetWriter(replace(selection, table=table), names, options.rename or {}, planner, options.task)
    info = writer.make_info(options)
    job = None if opened_by is None else compute_fingerprint(table, names, [opened_by, options, info.to_dict()])
    with stage_dataset(target, job) as stage:
        num_reused = writer.write(stage, info, progress)
    if left_behind := [*unread, *writer.left_behind]:
        warnings.warn(f"Not carried over from the source: {'; '.join(left_behind)}.", stacklevel=3)
    return num_reused


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")


class _DatasetWriter:
    """Plans and writes the selected frames of the columns `names`, each under its new name.

    `rename` and `task` are those of `write_lerobot`.
    """

    def __init__(
        self,
        selection: Selection,
        names: Mapping[str, str],
        rename: Mapping[str, str],
        planner: CameraPlanner,
        task: str | Mapping[str, str],
    ) -> None:
        table = selection.table
        self._selection = selection
        self._table = table
        self._camera_planner = planner
        self._rate = planner.rate
        self._rows = table.episodes.rows()
        self._source = get_metadata(table)
        self.carryover = make_carryover(table)
        self._new_texts = task if isinstance(task, Mapping) else {}
        only_task = task if isinstance(task, str) else ""
        opened = table.open(old for old, new in names.items() if not (only_task and new == "task"))
        names = {old: names[old] for old in opened}
        known_tasks = self.carryover.tasks.values() if self.carryover and names.get("task") == "task" else ()
        tasks = self._read_tasks({new: opened[old] for old, new in names.items()}, only_task)
        if self._new_texts:
            tasks = self._replace_texts(list(tasks))
        known_texts = [self._new_texts.get(text, text) for text in known_tasks]
        self._index_columns = IndexColumns(table.episodes, self._rate, tasks, known_texts)
        generated = self._index_columns.columns
        kept = {old: new for old, new in names.items() if not self._is_replaced(old, new, opened[old], names)}
        kept = {old: f"source_{new}" if new in generated else new for old, new in kept.items()}
        check_distinct(kept)
        self._annotations = self.carryover.find_annotation_columns() if self.carryover else set()
        plans = {new: self._plan_column(old, new, opened[old]) for old, new in kept.items()}
        # A name like ours is a feature all the same if the user chose it, here or in a table of their own.
        is_ours = {new: rename.get(old) != new and (old != new or bool(self.carryover)) for old, new in kept.items()}
        self._source_plans = {
            name: plan
            for name, plan in plans.items()
            if name in SOURCE_COLUMNS and is_ours[name] and isinstance(plan, ColumnPlan)
        }
        self._plans = {name: plan for name, plan in plans.items() if name not in self._source_plans} | generated
        self._names = kept | {name: name for name in generated}
        planner.check_used(self.features.values())

    @property
    def left_behind(self) -> list[str]:
        """After `write`, descriptions of what a LeRobot source holds and the written dataset does not."""
        return self.carryover.left_behind if self.carryover else []

    @property
    def features(self) -> dict[str, Feature]:
        return {name: column.feature for name, column in self._plans.items()}

    def make_info(self, options: WriteOptions) -> Info:
        """Make the content of `info.json`, but for the totals."""
        set_dimension_names(self.features, options.dimension_names or {})
        info = Info("v3.0", simplify_fps(self._rate), self.features)
        info.data_files_size_in_mb = options.data_file_mb  # type: ignore[assignment]
        info.video_files_size_in_mb = options.video_file_mb  # type: ignore[assignment]
        info.robot_type = options.robot_type
        if self.carryover:
            info.tools = self.carryover.find_tools()
        if self.carryover and options.robot_type is None:
            info.robot_type = self.carryover.find_robot_type()
        return info

    def write(self, stage: Stage, info: Info, progress: bool) -> int:
        """Fill `stage`, and count the files that it had already."""
        old_names = {new: old for old, new in self._names.items()}
        files = FileWriter(self._table, old_names, stage, info, self._rate, progress)
        pointers = files.write_data({name: plan for name, plan in self._plans.items() if isinstance(plan, ColumnPlan)})
        pointers |= files.write_videos(
            {name: plan for name, plan in self._plans.items() if isinstance(plan, VideoPlan)}
        )
        with stage.add_files(CONTENT) as folder:
            listing = self._write_metadata(folder, info, self._list_episodes() | pointers)
        # Measuring what was written also proves that it can be read.
        stats, by_episode = measure_dataset(open_folder(f"{stage.root}/{CONTENT}"), info.features)
        with stage.add_files(CONTENT) as folder:
            _write_listing(folder, listing | by_episode)
            write_json(folder / "meta/stats.json", stats)
        return files.num_reused

    def _write_metadata(self, folder: Path, info: Info, listing: dict[str, Any]) -> dict[str, Any]:
        """Write all but the frames and their statistics, and return `listing` with the source's own columns."""
        tasks = self._index_columns.tasks
        entries = {}
        if self.carryover:
            changes = Changes(self._names, self.features, dict(enumerate(tasks)), info.fps)
            listing = listing | self.carryover.collect_episode_columns(changes)
            entries = self.carryover.collect_info_entries()
            self.carryover.copy_files(folder, changes)
        _write_listing(folder, listing)
        numbered = {"task_index": np.arange(len(tasks)), "task": tasks}
        pq.write_table(
            pa.table(numbered, metadata={"pandas": json.dumps(_PANDAS_TASK_INDEX)}), folder / "meta/tasks.parquet"
        )
        num_episodes = len(self._table.episodes)
        totals = {"total_episodes": num_episodes, "total_frames": len(self._table), "total_tasks": len(tasks)}
        splits = {"train": f"0:{num_episodes}"}
        write_json(folder / INFO_NAME, {**info.to_dict(), **totals, "splits": splits, **entries})
        if self._source_plans:
            write_source_columns(self._source_plans, self._rows, folder)
        if self.carryover and (modality := self.carryover.rewrite_modality(self._names)) is not None:
            write_json(folder / MODALITY_NAME, modality)
        return listing

    def _read_tasks(self, columns: Mapping[str, Column], task: str) -> Iterable[str]:
        if "task" in columns:
            return read_task_texts(columns["task"], self._rows)
        if "task_index" in columns and not task:
            return read_task_texts(columns["task_index"], self._rows)
        return repeat(task, len(self._rows))

    def _replace_texts(self, tasks: list[str]) -> list[str]:
        known = dict.fromkeys(tasks)
        if unknown := [text for text in self._new_texts if text not in known]:
            choices = abridge(list(map(repr, known)))
            raise ValueError(f"No frame that is written has the task {unknown[0]!r}. The tasks are {choices}.")
        return [self._new_texts.get(text, text) for text in tasks]

    def _measure_cut(self, rows: Ints) -> NDArray[np.float64]:
        return self._selection.count_cut_frames(rows) / float(self._rate)

    def _is_replaced(self, old: str, new: str, column: Column, names: Mapping[str, str]) -> bool:
        """Whether the index columns say all that the column does, so that numbering afresh loses nothing."""
        if new not in self._index_columns.columns:
            return new == "task"
        numbering = {self._table.group_key, self._table.order_key}
        if self._source:
            numbering |= {"index", "task_index"}
        # What an earlier conversion kept of its own source goes back further.
        is_kept_already = bool(self.carryover) and f"source_{new}" in names
        return old in numbering or is_kept_already or self._index_columns.equals(new, column, self._measure_cut)

    def _plan_column(self, old: str, new: str, column: Column) -> ColumnPlan | VideoPlan:
        declared = get_features(self._table).get(old, {})
        if isinstance(column, Camera):
            plan = self._camera_planner.plan(new, column)
        elif new in LANGUAGE_TYPES:
            plan = plan_language(new, column, self._rows, self._measure_cut)
        elif self.carryover and old in self._annotations and _has_whole_numbers(column, self._rows):
            plan = self._plan_annotation(self.carryover.number_annotation(column), self.carryover.tasks)
        elif self._is_ragged(old, column) and (dtype := get_declared_dtype(declared)) is not None:
            plan = plan_ragged(column, dtype, declared["shape"])
        elif is_dense(column):
            plan = plan_numbers(new, self._selection.keep_markers(new, column), self._rows)
        else:
            plan = plan_text(new, column, self._rows)
        plan.feature.update(select_inherited_entries(declared, plan.feature))
        return plan

    def _is_ragged(self, name: str, column: Column) -> bool:
        """Whether the source declares an open side, and the cells do vary."""
        declared = get_features(self._table).get(name, {})
        return -1 in declared.get("shape", ()) and not is_dense(column)

    def _plan_annotation(self, column: Column, texts: Mapping[int, str]) -> ColumnPlan:
        """Plan a column of task numbers so that it keeps its texts. One that repeats the tasks follows them."""
        annotations = map(texts.get, np.ravel(column.take(self._rows)).tolist())
        if list(annotations) == list(read_task_texts(self._table.open(["task"])["task"], self._rows)):
            plan = self._index_columns.columns["task_index"]
            return replace(plan, feature=dict(plan.feature))
        return self._index_columns.renumber(
            column, {old: self._new_texts.get(text, text) for old, text in texts.items()}
        )

    def _list_episodes(self) -> dict[str, Any]:
        episodes = self._table.episodes
        zeros = np.zeros(len(episodes), np.int64)
        return {
            "episode_index": np.arange(len(episodes)),
            "tasks": self._index_columns.list_episode_tasks(),
            "length": episodes.lengths,
            "dataset_from_index": self._index_columns.starts,
            "dataset_to_index": self._index_columns.ends,
            "meta/episodes/chunk_index": zeros,
            "meta/episodes/file_index": zeros,
            "source_episode": list(map(str, episodes.ids.tolist())),
        }


def _write_listing(folder: Path, columns: Mapping[str, Any]) -> None:
    (folder / EPISODES_NAME).parent.mkdir(parents=True)
    pq.write_table(pa.table(columns), folder / EPISODES_NAME)


def _has_whole_numbers(column: Column, rows: Ints) -> bool:
    first = column.take(rows[:1])
    return isinstance(first, np.ndarray) and first.size == 1 and first.dtype.kind in "iu"


def _to_frame_rate(fps: float | None) -> Fraction:
    if fps is None:
        raise ValueError(
            Message("LeRobot needs a frame rate, and the table has none. Give it with ", Option("fps"), ".")
        )
    check_fps(fps)
    # Video clocks count in whole ticks. This finds 30000/1001 behind 29.97002997.
    return Fraction(float(fps)).limit_denominator(10_000)
