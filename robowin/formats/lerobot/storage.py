"""The columns of a LeRobot dataset, loaded from the files that opening it found."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from robowin.errors import DatasetError, Message, Option, Problem, Remedy
from robowin.formats.lerobot.columns import (
    ID_FEATURES,
    ImageFiles,
    RaggedColumn,
    TextColumn,
    cast_to_declared,
    iter_row_blocks,
)
from robowin.formats.lerobot.depth import is_depth, make_depth_adjustments
from robowin.formats.lerobot.file_index import VideoFiles
from robowin.formats.lerobot.info import get_declared_dtype
from robowin.formats.lerobot.metadata import Metadata, number_first_tasks
from robowin.formats.lerobot.modality import ModalityColumn, slice_column
from robowin.formats.lerobot.source_columns import load_source_columns
from robowin.formats.metadata_files import CORRECT_REMEDY
from robowin.formats.parquet_columns import defer_columns, load_columns
from robowin.io.files import LocalFolder, SourceFile, hash_identity
from robowin.media.camera import Camera, CameraOptions
from robowin.media.frames import FrameSource
from robowin.media.images import ImageSource
from robowin.media.video_source import VideoSource
from robowin.tables.column_builder import CellColumn, find_misfits
from robowin.tables.columns import NO_ROWS, Column, Kind, is_dense
from robowin.tables.damage import NULL_IMAGE, RAGGED, describe_cells, has_complaint, name_episodes
from robowin.tables.deferred import make_image_source
from robowin.tables.file_map import FileMap
from robowin.tables.keys import RisingColumn
from robowin.types import Ints, Mask
from robowin.windows import Episodes


@dataclass(frozen=True, eq=False)
class LeRobotStorage:
    """The `Storage` of a LeRobot dataset.

    Each of `kinds` is `stored` in the data files, is one of the `videos`, is defined by GR00T's `modality`, or else is
    derived from the metadata. `unread_features` describes, by name, the declared features that are left out. With
    `defers_images`, those in the data files are loaded as they are read, and not when their column is opened.
    """

    metadata: Metadata
    episodes: Episodes
    file_map: FileMap
    kinds: Mapping[str, Kind]
    stored: Mapping[str, Kind]
    videos: Mapping[str, VideoFiles]
    camera_options: CameraOptions
    tolerance_s: float
    depth_output_unit: str
    unread_features: Mapping[str, str]
    modality: Mapping[str, ModalityColumn]
    defers_images: bool

    @property
    def format_name(self) -> str:
        return f"LeRobot {self.metadata.version}" + (" on Lance" if self.metadata.is_lance else "")

    @property
    def files(self) -> Sequence[SourceFile]:
        return self.file_map.files

    @property
    def unread(self) -> Sequence[str]:
        """What the dataset holds and the table lacks, such as "the feature 'mic', of type audio"."""
        return list(self.unread_features.values())

    @cached_property
    def identity(self) -> str:
        meta = self.metadata
        videos = (file for each in self.videos.values() for file in each.files.values())
        files = (meta.info_file, *meta.episode_files, *meta.task_files, *self.file_map.files, *videos)
        versions = [*(file.identity for file in files), *sorted(self.modality.items())]
        return hash_identity(versions)

    def verify(self, row: int) -> None:
        self.file_map.verify(row)

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.file_map.origin(row)

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        sources = [self.modality[name].source if name in self.modality else name for name in names]
        columns = self._open_sources(list(dict.fromkeys(sources)))
        return {
            name: self._apply_modality(name, columns[source]) if name in self.modality else columns[name]
            for name, source in zip(names, sources, strict=True)
        }

    def _apply_modality(self, name: str, source: Column) -> Column:
        """Make a column of `modality.json` from its opened `source`."""
        column = self.modality[name]
        if not column.is_annotation:
            return slice_column(self.metadata.folder, name, column, source)
        if not is_dense(source):
            return source
        if damage := list(self._find_unknown_tasks(source, column.source)):
            raise DatasetError(*damage)
        return TextColumn.from_texts(source, self.metadata.tasks)

    def _open_sources(self, names: Sequence[str]) -> dict[str, Column]:
        sources = [source for name in names for source in self._list_sources(name)]
        deferrable = {name: self.stored[name] for name in sources if name in self.stored and self.defers_images}
        # A null may stand for an image in a file of its own, or else is damage that opening reports.
        deferred = defer_columns(self.file_map, deferrable, self.episodes, allows_null_images=False)
        loaded, problems = self.load([source for source in sources if source not in deferred])
        loaded |= deferred
        damage = [name_episodes(problem, self.episodes) for problem in problems]
        damage += [
            found for name in names if name in self.videos for found in self.videos[name].find_damage(self._chosen)
        ]
        if "task" in names and not damage:
            damage += (
                self._find_unknown_tasks(loaded["task_index"])
                if self._has_task_numbers
                else self._find_ambiguous_tasks()
            )
        if damage:
            raise DatasetError(*damage)
        return {name: self._make_column(name, loaded) for name in names}

    def load(self, names: Sequence[str]) -> tuple[dict[str, Column], list[Problem]]:
        """Load those of the columns `names` that the data files hold, as they are there, and list their problems."""
        kinds = {name: self.stored[name] for name in names if name in self.stored}
        columns, problems = self._load(kinds)
        for name, kind in kinds.items():
            own = [problem for problem in problems if problem.column == name]
            has_null_image = any(has_complaint(problem, NULL_IMAGE) for problem in own)
            is_ragged = any(has_complaint(problem, RAGGED) for problem in own)
            if kind == "camera" and (has_null_image or (not own and _holds_text(columns[name]))):
                columns[name], found = self._load_image_files(name)
                explained = NULL_IMAGE
            elif is_ragged and -1 in self.metadata.features.get(name, {}).get("shape", ()):
                columns[name], found = self._load_ragged(name, columns[name])
                explained = RAGGED
            else:
                continue
            problems = [each for each in problems if not (each.column == name and has_complaint(each, explained))]
            problems += found
        return columns, problems

    def _load(self, kinds: Mapping[str, Kind]) -> tuple[dict[str, Column], list[Problem]]:
        features = self.metadata.features
        # Timestamps keep their stored precision, which finding a frame in a long video needs.
        single_precision = [name for name in features if features[name]["dtype"] == "float32" and name != "timestamp"]
        return load_columns(self.file_map, kinds, dict.fromkeys(single_precision, np.float32))

    def _load_cells(self, name: str) -> CellColumn:
        return cast(CellColumn, self._load({name: "cells"})[0][name])

    def _load_image_files(self, name: str) -> tuple[Column, list[Problem]]:
        images = ImageFiles(self._load_cells(name), self.metadata.folder, self.file_map)
        # Blocks are small, since other cells of the column may hold whole images.
        return images, self._group_by_file(name, images.find_problems(iter_row_blocks(self.episodes.num_frames, 256)))

    def _load_ragged(self, name: str, numbers: Column) -> tuple[Column, list[Problem]]:
        feature = self.metadata.features[name]
        cells = self._load_cells(name)
        dtype = np.asarray(numbers.take(NO_ROWS)).dtype
        if (declared := get_declared_dtype(feature)) is not None and declared.kind == "f":
            dtype = declared
        wrong = cells.find_rows(lambda chunk: find_misfits(chunk, feature["shape"]))
        complaint = f"has a cell that does not fit its shape {list(feature['shape'])}"
        problems = self._group_by_file(name, ((row, complaint) for row in wrong.tolist()))
        return RaggedColumn(cells, dtype, feature["shape"]), problems

    def _group_by_file(self, name: str, complaints: Iterable[tuple[int, str]]) -> list[Problem]:
        """Make one problem for each data file that has any of these ascending rows, from its first complaint."""
        by_file: dict[str, tuple[str, list[int]]] = {}
        for row, complaint in complaints:
            by_file.setdefault(self.origin(row)[0], (complaint, []))[1].append(row)
        return [describe_cells(name, np.array(rows), complaint, path) for path, (complaint, rows) in by_file.items()]

    @property
    def _chosen(self) -> Ints:
        """The positions of the table's episodes in the list of episodes."""
        return self.metadata.episode_list.ids.searchsorted(self.episodes.ids)

    @property
    def _has_task_numbers(self) -> bool:
        return "task_index" in self.stored and bool(self.metadata.stored_tasks)

    def _list_sources(self, name: str) -> list[str]:
        """List the stored columns that the column `name` is made from."""
        if name == "task" and self._has_task_numbers:
            return ["task_index"]
        return ["timestamp"] if name in self.videos else [name]

    def _make_column(self, name: str, loaded: Mapping[str, Column]) -> Column:
        if name in self.videos:
            return self._make_camera(name, self._make_video_source(name, loaded.get("timestamp")))
        if name == "task" and self._has_task_numbers:
            return TextColumn.from_texts(loaded["task_index"], self.metadata.tasks)
        if name not in self.stored:
            return self._derive_column(name)
        if self.stored[name] == "camera":
            cells = loaded[name]
            if not isinstance(cells, ImageFiles):
                return self._make_camera(name, make_image_source(name, cells, self.file_map, self.episodes))
            fetch_ahead = None if isinstance(self.metadata.folder, LocalFolder) else cells.prefetch
            return self._make_camera(name, ImageSource(name, cells, cells, self.episodes, fetch_ahead=fetch_ahead))
        if isinstance(loaded[name], RaggedColumn):
            return loaded[name]
        if self.stored[name] == "numeric" and (feature := self.metadata.features.get(name, ID_FEATURES.get(name))):
            return cast_to_declared(name, loaded[name], feature, self.episodes.num_frames)
        return loaded[name]

    def _derive_column(self, name: str) -> Column:
        episode_list = self.metadata.episode_list
        if name in self.metadata.source_kinds:
            file = self.metadata.source_column_files[0]
            firsts = episode_list.bounds[self._chosen]
            return load_source_columns(file, {name: self.kinds[name]}, firsts, self.episodes.lengths)[name]
        if name == "frame_index":
            return RisingColumn(self.episodes, self.episodes.first_steps, 1)
        if name == "index":
            return RisingColumn(self.episodes, episode_list.bounds[self._chosen], 1)
        numbers, tasks = number_first_tasks(episode_list, self.metadata.tasks)
        indices = RisingColumn(self.episodes, numbers[self._chosen], 0)
        return TextColumn.from_texts(indices, tasks) if name == "task" else indices

    def _make_video_source(self, name: str, timestamps: Column | None) -> VideoSource:
        return VideoSource(
            *self.videos[name].make_clips(self.episodes),
            fps=self.metadata.fps,
            tolerance_s=self.tolerance_s,
            timestamps=timestamps,
            is_depth=is_depth(self.metadata.features[name]),
        )

    def _make_camera(self, name: str, source: FrameSource) -> Camera:
        feature = self.metadata.features.get(name, {})
        if not is_depth(feature):
            return self.camera_options.camera(name, source)
        try:
            adjustments = make_depth_adjustments(feature, source, self.depth_output_unit)
        except DatasetError:
            raise
        except ValueError as error:
            # The data may be undamaged, and only of a kind that is not read.
            cause = f"{self.metadata.info_file.path}: the depth camera {name!r} cannot be read: {error}. "
            remedy = Remedy("correct its entry", Message("leave the camera out with `", Option("columns"), "`"))
            raise DatasetError(Message(cause, remedy)) from None
        return self.camera_options.camera(name, source, is_depth=True, adjustments=adjustments)

    def _find_unknown_tasks(self, indices: Column, name: str = "task_index") -> Iterator[Problem]:
        known = np.array(list(self.metadata.tasks))
        blocks = iter_row_blocks(self.episodes.num_frames)
        rows = np.concatenate([rows[~_is_one_of(known, indices.take(rows))] for rows in blocks])
        if len(rows):
            cause = f"there is no task for {name} {indices.cells(rows[:1])[0]}"
            path = self.metadata.task_files[0].path if self.metadata.task_files else self.metadata.episode_list.path
            problem = Problem(path, (), cause, CORRECT_REMEDY, rows=rows)
            yield name_episodes(problem, self.episodes)

    def _find_ambiguous_tasks(self) -> Iterator[Problem]:
        """Report the episodes that list several tasks, if their rows should tell which is meant and cannot."""
        if "task" not in self.stored and "task_index" in {*self.stored, *self.metadata.features}:
            episode_list = self.metadata.episode_list
            has_several = np.array([len(set(tasks)) > 1 for tasks in episode_list.list_tasks()])
            if unclear := self.episodes.ids[has_several[self._chosen]].tolist():
                cause = "they list several tasks, and it takes a task_index column and a list of tasks to tell which"
                yield Problem(f"{self.metadata.folder.path}/meta", tuple(unclear), cause)


def _holds_text(column: Column) -> bool:
    return isinstance(column.cells(np.zeros(1, np.int64))[0], str)


def _is_one_of(known: Ints, cells: Any) -> Mask:
    """Tell whether each cell is a single number, and a `known` one."""
    numbers = np.reshape(cells, (len(cells), -1))
    return np.isin(numbers, known).all(axis=1) & (numbers.shape[1] == 1)
