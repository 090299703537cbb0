"""Stands in, for reading, for `lerobot.common.datasets.lerobot_dataset` of LeRobot up to 0.3.3, which openpi uses.

These are robowin's own classes under the older names and forms, so they read v3.0 too.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from robowin.formats.lerobot.episode_stats import pool_stats, read_episode_stats
from robowin.formats.lerobot.format import list_readable_features
from robowin.formats.lerobot.metadata import StoredStats, as_episode_ids
from robowin.formats.metadata_files import read_json
from robowin.io.hub import get_lerobot_home
from robowin.io.locations import Location
from robowin.lerobot import dataset, metadata, multi
from robowin.lerobot.openpi import add_environment_options, follow_order, list_unwanted_cameras
from robowin.lerobot.read_only import AbsentName, FrozenDict, RefusedMethod, refuse_assignment
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S

__all__ = [
    "CODEBASE_VERSION",
    "HF_LEROBOT_HOME",
    "LeRobotDataset",
    "LeRobotDatasetMetadata",
    "MultiLeRobotDataset",
    "follow_order",
]

CODEBASE_VERSION = "v2.1"
HF_LEROBOT_HOME = get_lerobot_home()

# The fields of `info.json` that the older interface does not have, unless the file does.
NEWER_FIELDS = ("data_files_size_in_mb", "video_files_size_in_mb", "storage_format", "tools")
# The methods by which LeRobot builds an item, and which forks replace. robowin would never call them.
QUERY_METHODS = (
    "load_hf_dataset",
    "_get_query_indices",
    "_get_query_timestamps",
    "_query_hf_dataset",
    "_query_videos",
    "_add_padding_keys",
)
QUERY_REMEDY = "To change items, override __getitem__. To leave cameras out, pass columns= or set ROBOWIN_CAMERAS."


class LeRobotDatasetMetadata(metadata.LeRobotDatasetMetadata):
    """What `meta/` says about a dataset of any format, with `info`, `tasks` and `episodes` as dicts."""

    info: Any
    add_task = RefusedMethod()

    def __init__(
        self,
        repo_id: Location,
        root: Location | None = None,
        revision: str | None = None,
        force_cache_sync: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(repo_id, root, revision, force_cache_sync, **options)
        checked = {name: value for name, value in vars(self.info).items() if name not in NEWER_FIELDS}
        self.info = read_json(self.metadata.info_file) | checked

    @cached_property
    def tasks(self) -> dict[int, str]:
        """Text by task index."""
        return FrozenDict(self.metadata.tasks)

    @cached_property
    def task_to_task_index(self) -> dict[str, int]:
        return {text: number for number, text in self.tasks.items()}

    @cached_property
    def episodes(self) -> dict[int, dict[str, Any]]:
        """By ascending id: each episode's `episode_index`, `tasks` and `length`, and whatever else is stored."""
        kept = {"episode_index", "tasks", "length", *self.metadata.episode_list.rows.column_names}
        rows = self.metadata.episodes
        entries = rows.select([name for name in rows.column_names if name in kept]).to_pylist()
        return FrozenDict({entry["episode_index"]: entry for entry in entries})

    @cached_property
    def episodes_stats(self) -> dict[int, StoredStats]:
        """Each episode's stored statistics, by id. In v2.0, which has none, those of the whole dataset."""
        if self.metadata.version == "v2.0":
            return dict.fromkeys(self.episodes, self.stats) if self.stats else {}
        by_episode = {}
        for episode, stored in read_episode_stats(self.metadata).items():
            by_episode[episode] = {name: values for name, values in stored.items() if name in self.features}
            self._rescale_depth(by_episode[episode], None, self._depth_unit)
        return by_episode

    @property
    def total_chunks(self) -> int:
        return self.get_episode_chunk(max(self.episodes, default=-1)) + 1

    def get_episode_chunk(self, ep_index: int) -> int:
        return ep_index // self.chunks_size


class LeRobotDataset(dataset.LeRobotDataset):
    """`robowin.LeRobotDataset` with the older order of arguments. `episodes` come in the order given.

    `options` are the keyword arguments that robowin adds. Without `cache`, `columns` or `image_size`, it reads the
    environment variables `ROBOWIN_CACHE`, `ROBOWIN_CAMERAS` and `ROBOWIN_IMAGE_SIZE`.
    """

    meta: LeRobotDatasetMetadata
    absolute_to_relative_idx = AbsentName("episode_data_index says where each episode's items are.")
    _metadata_class = LeRobotDatasetMetadata

    def __init__(
        self,
        repo_id: Location,
        root: Location | None = None,
        episodes: Iterable[int] | None = None,
        image_transforms: dataset.ImageTransform | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        tolerance_s: float = DEFAULT_TOLERANCE_S,
        revision: str | None = None,
        force_cache_sync: bool = False,
        download_videos: bool = True,
        video_backend: str | None = None,
        batch_encoding_size: int = 1,
        **options: Any,
    ) -> None:
        if replaced := [name for name in QUERY_METHODS if hasattr(self, name)]:
            raise TypeError(f"{type(self).__name__} defines {replaced}, which robowin never calls. {QUERY_REMEDY}")
        self.video_backend = video_backend
        super().__init__(
            repo_id,
            root,
            episodes,
            image_transforms=image_transforms,
            delta_timestamps=delta_timestamps,
            tolerance_s=tolerance_s,
            revision=revision,
            force_cache_sync=force_cache_sync,
            download_videos=download_videos,
            **add_environment_options(options),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in QUERY_METHODS:
            refuse_assignment(self, name, QUERY_REMEDY)
        if name == "episode_data_index":
            refuse_assignment(self, name, "It already counts within the selection that episodes= made.")
        is_selection = name == "episodes" and vars(self).get("_is_open") and value is not None
        if is_selection and as_episode_ids(value) != self.episodes:
            refuse_assignment(self, name, "Open the dataset again with episodes=.")
        super().__setattr__(name, value)

    @cached_property
    def episode_data_index(self) -> dict[str, torch.Tensor]:
        """`from` and `to`, int64 `[episodes]`: the range of items of each selected episode, in their order."""
        starts = self.anchors.find_episode_starts()
        ends = np.append(starts, len(self.anchors))[1:]
        return FrozenDict({"from": torch.from_numpy(starts), "to": torch.from_numpy(ends)})

    @cached_property
    def stats(self) -> StoredStats:
        """The stored statistics of the selected episodes, pooled by count."""
        ids = self.table.episodes.ids.tolist()
        stored = self.meta.episodes_stats
        if lacking := [episode for episode in ids if episode not in stored]:
            raise AttributeError(f"Episode {lacking[0]} has no stored statistics. Use robowin.compute_stats.")
        return pool_stats([stored[episode] for episode in ids], self.table.episodes.lengths.tolist())

    @property
    def hf_features(self) -> Any:
        return self.hf_dataset.features

    def get_episodes_file_paths(self) -> list[str]:
        """List the data files and then the videos of the selected episodes, relative to `root`."""
        meta = self.meta
        ids = self.episodes or list(meta.episodes)
        paths = [meta.get_data_file_path(episode) for episode in ids]
        paths += [meta.get_video_file_path(episode, camera) for camera in meta.video_keys for episode in ids]
        return list(dict.fromkeys(map(str, paths)))

    def filter_anchors(self, **conditions: Any) -> Self:
        filtered = super().filter_anchors(**conditions)
        vars(filtered).pop("episode_data_index", None)
        return filtered

    def _choose_columns(self, download_videos: bool) -> list[str] | None:
        columns = super()._choose_columns(download_videos)
        if unwanted := list_unwanted_cameras(self.meta.camera_keys):
            return [name for name in columns or list_readable_features(self.meta.metadata) if name not in unwanted]
        return columns

    def _order_episodes(self, table: Table) -> Ints:
        if self._episodes is None:
            return super()._order_episodes(table)
        given = np.array(self._episodes)
        if len(np.unique(given)) < len(given):
            raise ValueError(f"episodes names an episode twice: {self._episodes!r:.200}. For weights, use a Mixture.")
        ids = table.episodes.ids
        return ids.searchsorted(given[np.isin(given, ids)])


class MultiLeRobotDataset(multi.MultiLeRobotDataset):
    """`robowin.MultiLeRobotDataset` over this module's `LeRobotDataset`."""

    _dataset_class = LeRobotDataset
