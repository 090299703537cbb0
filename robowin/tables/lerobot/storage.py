"""The columns of a LeRobot dataset, loaded from the files that opening it found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from robowin.errors import Damage, DatasetError
from robowin.media.camera import Camera, CameraOptions
from robowin.media.image_source import ImageSource
from robowin.media.source import FrameSource
from robowin.media.video.source import VideoSource
from robowin.tables.columns import Column, Kind
from robowin.tables.flawed import Flaw, as_damage
from robowin.tables.keys import RisingColumn
from robowin.tables.lerobot.depth import depth_adjustment, is_depth
from robowin.tables.lerobot.derived import Texts, as_declared, row_blocks
from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.footage import Footage
from robowin.tables.lerobot.metafiles import MEND_REMEDY, unusable
from robowin.tables.lerobot.schema import ID_FEATURES
from robowin.tables.lerobot.tasks import episode_tasks
from robowin.tables.parquet.columns import load_columns
from robowin.tables.parquet.placement import Placement
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints, Mask


@dataclass(frozen=True, eq=False)
class LeRobotStorage:
    """Those of `kinds` that are neither `stored` in the data files nor `videos` are derived."""

    description: Description
    episodes: Episodes
    placement: Placement
    kinds: Mapping[str, Kind]
    stored: frozenset[str]
    videos: Mapping[str, Footage]
    cameras: CameraOptions
    tolerance_s: float
    depth_output_unit: str

    @cached_property
    def identity(self) -> str:
        meta = self.description
        videos = (file for footage in self.videos.values() for file in footage.files.values())
        files = (meta.info_file, *meta.episode_files, *meta.task_files, *self.placement.files, *videos)
        return xxhash.xxh3_128_hexdigest(ascii([file.identity for file in files]).encode())

    def verify(self, row: int) -> None:
        self.placement.verify(row)

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.placement.origin(row)

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        loaded, flaws = self.load([source for name in names for source in self._sources(name)])
        damage = [as_damage(flaw, self.episodes) for flaw in flaws]
        damage += [found for name in names if name in self.videos for found in self.videos[name].damage(self._chosen)]
        if "task" in names and not damage:
            damage += self._unknown_tasks(loaded["task_index"]) if self._has_task_numbers else self._unclear_tasks()
        if damage:
            raise DatasetError(*damage)
        return {name: self._column(name, loaded) for name in names}

    def load(self, names: Sequence[str]) -> tuple[dict[str, Column], list[Flaw]]:
        """Those of the columns `names` that the data files hold, as they are there, and their flaws."""
        kinds = {name: self.kinds[name] for name in names if name in self.stored}
        features = self.description.features
        # Timestamps keep their stored precision, which finding a frame in a long video needs.
        narrowed = [name for name in features if features[name]["dtype"] == "float32" and name != "timestamp"]
        parts = list(self.placement.parts())
        return load_columns(parts, self.episodes.num_frames, kinds, dict.fromkeys(narrowed, np.float32))

    @property
    def _chosen(self) -> Ints:
        return self.description.catalog.ids.searchsorted(self.episodes.ids)

    @property
    def _has_task_numbers(self) -> bool:
        return "task_index" in self.stored and bool(self.description.stored_tasks)

    def _sources(self, name: str) -> list[str]:
        if name == "task" and self._has_task_numbers:
            return ["task_index"]
        return ["timestamp"] if name in self.videos else [name]

    def _column(self, name: str, loaded: Mapping[str, Column]) -> Column:
        if name in self.videos:
            return self._camera(name, self._video_source(name, loaded.get("timestamp")))
        if name == "task" and self._has_task_numbers:
            return Texts.of(loaded["task_index"], self.description.tasks)
        if name not in self.stored:
            return self._derived(name)
        if self.kinds[name] == "camera":
            return self._camera(name, ImageSource(name, loaded[name], self.placement, self.episodes))
        if self.kinds[name] == "numeric" and (feature := self.description.features.get(name, ID_FEATURES.get(name))):
            return as_declared(name, loaded[name], feature, self.episodes.num_frames)
        return loaded[name]

    def _derived(self, name: str) -> Column:
        catalog = self.description.catalog
        if name == "frame_index":
            return RisingColumn(self.episodes, self.episodes.first_steps, 1)
        if name == "index":
            return RisingColumn(self.episodes, catalog.bounds[self._chosen], 1)
        numbers, tasks = episode_tasks(catalog, self.description.tasks)
        indices = RisingColumn(self.episodes, numbers[self._chosen], 0)
        return Texts.of(indices, tasks) if name == "task" else indices

    def _video_source(self, name: str, timestamps: Column | None) -> VideoSource:
        return VideoSource(
            *self.videos[name].clips(self.episodes),
            fps=self.description.fps,
            tolerance_s=self.tolerance_s,
            timestamps=timestamps,
            is_depth=is_depth(self.description.features[name]),
        )

    def _camera(self, name: str, source: FrameSource) -> Camera:
        feature = self.description.features.get(name, {})
        if not is_depth(feature):
            return self.cameras.camera(name, source)
        try:
            adjustment = depth_adjustment(feature, self.depth_output_unit)
        except (TypeError, ValueError) as error:
            cause = f"the depth settings of {name!r} are unusable ({error})"
            raise unusable(self.description.info_file.path, cause) from None
        return self.cameras.camera(name, source, is_depth=True, adjustments=[adjustment])

    def _unknown_tasks(self, indices: Column) -> Iterator[Damage]:
        known, blocks = np.array(list(self.description.tasks)), row_blocks(self.episodes.num_frames)
        rows = np.concatenate([rows[~_is_one_of(known, indices.take(rows))] for rows in blocks])
        if len(rows):
            cause = f"there is no task for task_index {indices.cells(rows[:1])[0]}"
            flaw = Flaw("task_index", self.description.task_files[0].path, rows, cause)
            yield replace(as_damage(flaw, self.episodes), remedy=MEND_REMEDY)

    def _unclear_tasks(self) -> Iterator[Damage]:
        """Rows that number their tasks, or are said to, may change between those that their episode lists."""
        if "task" not in self.stored and "task_index" in {*self.stored, *self.description.features}:
            catalog = self.description.catalog
            has_several = np.array([len(set(tasks)) > 1 for tasks in catalog.tasks()])
            if unclear := self.episodes.ids[has_several[self._chosen]].tolist():
                cause = "they list several tasks, and it takes a task_index column and a list of tasks to tell which"
                yield Damage(f"{self.description.folder.path}/meta", tuple(unclear), cause)


def _is_one_of(known: Ints, cells: Any) -> Mask:
    """Whether each cell is a single number, and a `known` one."""
    numbers = np.reshape(cells, (len(cells), -1))
    return np.isin(numbers, known).all(axis=1) & (numbers.shape[1] == 1)
