"""Carries over what a LeRobot source holds besides its frames: other files, and extra entries of its metadata."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robowin.errors import DatasetError, Message, Option, abridge
from robowin.formats.lerobot.info import Feature, Info, get_feature_info
from robowin.formats.lerobot.metadata import Metadata, get_metadata
from robowin.formats.lerobot.modality import MODALITY_NAME, get_source_name, is_section, read_modality
from robowin.formats.metadata_files import pin_present, read_json
from robowin.io.files import LocalFile, SourceFile
from robowin.tables.columns import ArrayColumn, Column
from robowin.tables.merged import Part, get_merged, make_merge_error
from robowin.tables.table import Table
from robowin.windows import Episodes
from robowin.writing.features import is_resized

_REWRITTEN_FILES = re.compile(
    r"meta/(info|stats|modality|tasks|episodes|episodes_stats|source_columns)(\.(jsonl?|parquet)|/.*)"
)
# These hold however the frames are chosen and numbered.
_ALWAYS_COPIED_FILES = re.compile(
    r"meta/subtasks\.\w+|(.*/)?(readme|licen[cs]e|copying|notice|citation)[^/]*", re.IGNORECASE
)
_REWRITTEN_COLUMNS = re.compile(
    r"episode_index|tasks|length|dataset_(from|to)_index|source_episode|(data|videos|meta/episodes|stats)/.*"
)
_EPISODE_KEYS = re.compile("episode|^total_|^num_frames")
_REWRITTEN_KEYS = {*(entry.name for entry in fields(Info)), "total_videos", "total_chunks"}


@dataclass(frozen=True)
class Changes:
    """How the written dataset differs from its source. `names` gives each written column's new name by its old."""

    names: Mapping[str, str]
    features: Mapping[str, Feature]
    tasks: Mapping[int, str]
    fps: float


@dataclass
class Carryover:
    """Takes along what still holds once `episodes` of `source` are written. `left_behind` describes the rest."""

    source: Metadata
    episodes: Episodes
    left_behind: list[str] = field(default_factory=list)

    def find_annotation_columns(self) -> set[str]:
        """Find the columns that `modality.json` declares to be numbers in the list of tasks."""
        entries = (self._modality or {}).get("annotation", {})
        return {get_source_name("annotation", key, entry) for key, entry in entries.items()}

    @property
    def tasks(self) -> Mapping[int, str]:
        return self.source.tasks

    def find_robot_type(self) -> str | None:
        return self.source.robot_type

    def find_tools(self) -> Any:
        return self.source.info.tools

    def number_annotation(self, column: Column) -> Column:
        """Return an annotation's `column` as keys of `tasks`."""
        return column

    def copy_files(self, folder: Path, changes: Changes) -> None:
        """Copy the source's other files. After any change, those of unknown meaning may be stale, and stay."""
        for name, file in self.choose_files(changes, self._find_change(changes)).items():
            _copy_file(file, folder / name)

    def choose_files(self, changes: Changes, change: str | None) -> dict[str, SourceFile]:
        """Pin the other files that still hold after the `change` that is described, if there is one."""
        names = [name for name in self.source.folder.names("") if not self._is_rewritten(name)]
        beside_frames = [name for name in names if name.partition("/")[0] in self._frame_folders]
        self._leave_behind(beside_frames, "among the data and video files, but of no column")
        names = sorted(set(names).difference(beside_frames))
        if change:
            stale = [name for name in names if not _ALWAYS_COPIED_FILES.fullmatch(name)]
            self._leave_behind(stale, f"may not hold, as {change}")
            names = list(filter(_ALWAYS_COPIED_FILES.fullmatch, names))
        files = pin_present(self.source.folder, names) if names else {}
        files = {name: file for name, file in files.items() if self._belongs_to_source(file)}
        self._leave_behind([name for name in names if name not in files], "no file inside the dataset")
        with_audio = [name for name in changes.names if get_feature_info(self._features.get(name, {})).get("has_audio")]
        self._leave_behind(with_audio, "the sound track only")
        return files

    def rewrite_modality(self, names: Mapping[str, str]) -> dict[str, Any] | None:
        """Return the content of `modality.json` for the written columns, under their new `names`."""
        if self._modality is None:
            return None
        rewritten = dict(self._modality)
        for section, entries in self._modality.items():
            if not is_section(entries):
                continue
            rewritten[section] = {}
            for key, entry in entries.items():
                column = get_source_name(section, key, entry)
                if not column or names.get(column) == column:
                    rewritten[section][key] = entry
                elif column in names:
                    rewritten[section][key] = entry | {"original_key": names[column]}
                else:
                    self._leave_behind([f"{section}.{key} of {MODALITY_NAME}"], f"{column!r} is not written")
        return rewritten

    def collect_episode_columns(self, changes: Changes) -> dict[str, pa.ChunkedArray]:
        """Collect the extra columns of the source's list of episodes, for the written episodes."""
        episode_list = self.source.episode_list
        rows = episode_list.rows.take(episode_list.ids.searchsorted(self.episodes.ids))
        is_json = episode_list.path.endswith(".jsonl")
        columns = {}
        for name in rows.column_names:
            if _REWRITTEN_COLUMNS.fullmatch(name):
                continue
            label = f"{name!r} of the list of episodes"
            if name in ("task", "task_index") and changes.tasks != self.source.tasks:
                self._leave_behind([label], "the tasks have changed")
            elif (is_json and pa.types.is_null(rows[name].type)) or not _fits_parquet(rows.select([name])):
                self._leave_behind([label], "its values have no Parquet type in common")
            else:
                columns[name] = rows[name]
        return columns

    def collect_info_entries(self) -> dict[str, Any]:
        """Collect the extra keys of `info.json`, and its splits in the new numbering."""
        entries = {key: value for key, value in self._info.items() if key not in _REWRITTEN_KEYS}
        if not self._has_all_episodes:
            stale = [key for key in entries if _EPISODE_KEYS.search(key)]
            self._leave_behind([f"{key!r} of info.json" for key in stale], "may not hold, as the episodes have changed")
            entries = {key: value for key, value in entries.items() if key not in stale}
        splits = self._renumber_splits()
        return entries | {"splits": splits} if splits else entries

    def _renumber_splits(self) -> dict[str, str]:
        given = self._info.get("splits")
        # A lone training split means all episodes, and its range is often stale.
        if not isinstance(given, dict) or list(given) == ["train"]:
            return {}
        splits = {}
        for name, text in given.items():
            if not (bounds := re.fullmatch(r"(\d{1,18}):(\d{1,18})", str(text))):
                self._leave_behind([f"the split {name!r}"], "it is no range of episodes")
                continue
            start, stop = self.episodes.ids.searchsorted(list(map(int, bounds.groups())))
            if start < stop:
                splits[name] = f"{start}:{stop}"
        return splits

    @cached_property
    def _info(self) -> dict[str, Any]:
        return read_json(self.source.info_file)

    @property
    def _features(self) -> dict[str, Feature]:
        """The features as they are in the file. A `LeRobotDataset` changes those in `source` to what it serves."""
        return self._info["features"]

    @cached_property
    def _modality(self) -> dict[str, Any] | None:
        try:
            return read_modality(self.source.folder)
        except DatasetError:
            self._leave_behind([MODALITY_NAME], "it is not JSON in GR00T's form")
            return None

    @cached_property
    def _has_all_episodes(self) -> bool:
        """Whether every episode is written whole, and under its old number."""
        episode_list = self.source.episode_list
        is_in_order = np.array_equal(self.episodes.ids, np.arange(len(episode_list)))
        return is_in_order and np.array_equal(self.episodes.lengths, episode_list.lengths)

    @cached_property
    def _frame_folders(self) -> set[str]:
        templates = (self.source.info.data_path, self.source.info.video_path or "")
        return {"data", "videos", "images", *(template.partition("/")[0] for template in templates)}

    def _find_change(self, changes: Changes) -> str | None:
        """Describe the first difference from the source that could make another file stale."""
        if not self._has_all_episodes:
            return "the episodes have changed"
        if changes.fps != self.source.fps:
            return "the frame rate has changed"
        if changes.tasks != self.source.tasks:
            return "the tasks have changed"
        for old, new in changes.names.items():
            if old != new:
                return f"{old!r} is renamed"
            if new in changes.features and is_resized(self._features.get(old, {}), changes.features[new]):
                return f"{old!r} is resized"
        return None

    def _is_rewritten(self, name: str) -> bool:
        """Whether the file is written afresh, or is hidden, as those of Git and of the Hub's cache are."""
        path = PurePosixPath(name)
        if _REWRITTEN_FILES.fullmatch(name) or any(part.startswith((".", "/")) for part in path.parts):
            return True
        if self.source.is_lance and path.parts[0] in ("frames.lance", "videos.lance", "meta.lance"):
            return True
        if path.suffix == ".parquet":
            pattern = re.sub(r"\\\{.*?\\\}", ".*", re.escape(self.source.info.data_path))
            return path.parts[0] == "data" or bool(re.fullmatch(pattern, name))
        cameras = [key for key, feature in self._features.items() if feature["dtype"] in ("video", "image")]
        return path.parts[0] in self._frame_folders and any(key in name for key in cameras)

    def _belongs_to_source(self, file: SourceFile) -> bool:
        """Whether the file lies in the dataset, or among its blobs in the Hub's cache.

        A link must not bring a private file into the written dataset.
        """
        if not isinstance(file, LocalFile):
            return True
        path = Path(file.path).resolve()
        is_inside = path.is_relative_to(Path(self.source.folder.path).resolve())
        is_blob = path.parent.name == "blobs" and path.parent == Path(self.source.info_file.path).resolve().parent
        return path.is_file() and (is_inside or is_blob)

    def _leave_behind(self, what: Iterable[str], reason: str) -> None:
        if listed := list(what):
            self.left_behind.append(f"{abridge(listed)} ({reason})")


class MergedCarryover:
    """The same for `episodes` of a merged table. What its LeRobot datasets agree on is taken along."""

    def __init__(self, parts: Sequence[Part], episodes: Episodes) -> None:
        self._parts = [part for part in parts if len(part.select(episodes))]
        self._episodes = episodes
        self._own = {
            part: Carryover(source, part.select(episodes))
            for part in self._parts
            if (source := get_metadata(part.table))
        }
        texts = dict.fromkeys(text for own in self._own.values() for text in own.tasks.values())
        self.tasks: Mapping[int, str] = dict(enumerate(texts))
        self._disagreed: list[str] = []

    @property
    def left_behind(self) -> list[str]:
        own = (f"of {part.label}, {each}" for part, own in self._own.items() for each in own.left_behind)
        return [*own, *(f"{what} (the datasets differ in it)" for what in self._disagreed)]

    def find_annotation_columns(self) -> set[str]:
        return {
            name
            for part, own in self._own.items()
            for name, stored in part.names.items()
            if stored in own.find_annotation_columns()
        }

    def find_robot_type(self) -> str | None:
        return self._agree("the robot type", [found for own in self._own.values() if (found := own.find_robot_type())])

    def find_tools(self) -> Any:
        return self._agree("the list of tools", [found for own in self._own.values() if (found := own.find_tools())])

    def number_annotation(self, column: Column) -> Column:
        joined = {text: number for number, text in self.tasks.items()}
        values = np.zeros(self._episodes.num_rows, np.asarray(column.take(self._episodes.starts[:1])).dtype)
        for part in self._parts:
            rows = part.first_row + part.select(self._episodes).rows()
            texts = self._own[part].tasks if part in self._own else {}
            used, places = np.unique(np.ravel(column.take(rows)), return_inverse=True)
            values[rows] = np.array([joined[texts[old]] if old in texts else old for old in used.tolist()])[places]
        return ArrayColumn(values)

    def copy_files(self, folder: Path, changes: Changes) -> None:
        found: dict[str, list[SourceFile]] = {}
        for own in self._own.values():
            for name, file in own.choose_files(changes, "the datasets are merged").items():
                found.setdefault(name, []).append(file)
        for name, files in found.items():
            if self._agree(name, [file.read(0, file.size) for file in files]) is not None:
                _copy_file(files[0], folder / name)
            elif name.startswith("meta/subtasks") and "subtask_index" in changes.names:
                remedy = Message("leave 'subtask_index' out with ", Option("columns"))
                raise make_merge_error(f"they number their subtasks differently, in {name}", remedy)

    def rewrite_modality(self, names: Mapping[str, str]) -> dict[str, Any] | None:
        contents = [own.rewrite_modality(_translate(part, names)) for part, own in self._own.items()]
        if any(contents) and any(part.orders for part in self._parts):
            self._disagreed.append(MODALITY_NAME)
            return None
        return self._agree(MODALITY_NAME, [content for content in contents if content])

    def collect_episode_columns(self, changes: Changes) -> dict[str, pa.ChunkedArray]:
        """Collect those of every dataset, with nulls for the episodes of the others."""
        # Numbers of tasks never hold after a merge.
        found = {part: own.collect_episode_columns(replace(changes, tasks={})) for part, own in self._own.items()}
        columns = {}
        for name in dict.fromkeys(name for own in found.values() for name in own):
            pieces = [
                pa.table({name: found.get(part, {}).get(name, pa.nulls(len(part.select(self._episodes))))})
                for part in self._parts
            ]
            try:
                columns[name] = pa.concat_tables(pieces, promote_options="permissive")[name]
            except pa.ArrowException:
                self._disagreed.append(f"the type of {name!r} in the list of episodes")
        return columns

    def collect_info_entries(self) -> dict[str, Any]:
        """Collect the extra keys of `info.json` that the datasets agree on, and that are not about their episodes."""
        found = [own.collect_info_entries() for own in self._own.values()]
        entries = {}
        for key in dict.fromkeys(key for own in found for key in own):
            if key == "splits" or _EPISODE_KEYS.search(key):
                self._disagreed.append(f"{key!r} of info.json")
            elif (value := self._agree(f"{key!r} of info.json", [own[key] for own in found if key in own])) is not None:
                entries[key] = value
        return entries

    def _agree(self, what: str, values: Sequence[Any]) -> Any:
        """Return the one value among `values`. Where there are several, note `what` and return None."""
        if any(value != values[0] for value in values):
            self._disagreed.append(what)
            return None
        return values[0] if values else None


def make_carryover(table: Table) -> Carryover | MergedCarryover | None:
    """Make what takes along the metadata of `table`, if it may have any."""
    if merged := get_merged(table):
        return MergedCarryover(merged.parts, table.episodes)
    source = get_metadata(table)
    return Carryover(source, table.episodes) if source else None


def _translate(part: Part, names: Mapping[str, str]) -> dict[str, str]:
    """Restate `names`, which has new names by merged ones, by the part's own."""
    return {part.names.get(merged, merged): new for merged, new in names.items()}


def _copy_file(file: SourceFile, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with file.open() as original, path.open("xb") as copy:
        shutil.copyfileobj(original, copy)


def _fits_parquet(rows: pa.Table) -> bool:
    try:
        pq.write_table(rows, pa.BufferOutputStream())
    except pa.ArrowException:
        return False
    return True
