"""What a dataset's `meta/` folder says about it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from robowin.errors import DatasetError
from robowin.storage.files import Folder, SourceFile
from robowin.storage.locations import INFO_NAME
from robowin.tables.lerobot.catalog import Catalog, read_catalog
from robowin.tables.lerobot.info import Feature, Info, read_info
from robowin.tables.lerobot.metafiles import pin_present, unusable
from robowin.tables.lerobot.stats import StoredStats, read_stats
from robowin.tables.lerobot.tasks import listed_tasks, read_tasks

# Where each part may be, the newest format first. A converted dataset can still hold the older files.
EPISODES = (r"meta/episodes(/[^.][^/]*)+\.parquet", r"meta/episodes\.parquet", r"meta/episodes\.jsonl")
TASKS = (r"meta/tasks\.parquet", r"meta/tasks(/[^.][^/]*)+\.parquet", r"meta/tasks\.jsonl")
STATS = (r"meta/stats\.json", r"meta/episodes_stats\.jsonl")
# How LeRobot names the parts of a list. Where there are such files, any other beside them is a stray.
NUMBERED_FILE = r"meta/\w+/chunk[-_]\d+/file[-_]\d+\.parquet"


@dataclass(frozen=True, eq=False)
class Description:
    """The parsed metadata. All but `info` is read on first use, and stays out of pickles."""

    folder: Folder
    info: Info
    info_file: SourceFile
    episode_files: list[SourceFile]
    task_files: list[SourceFile]
    stats_files: list[SourceFile]
    stray_episode_names: list[str]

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

    @cached_property
    def catalog(self) -> Catalog:
        """Strays count only if they agree with the list, and complete it to the declared number of episodes."""
        catalog = read_catalog(self.episode_files)
        if self.stray_episode_names and len(catalog) != self.info.total_episodes:
            with suppress(DatasetError):
                completed = read_catalog([*self.episode_files, *self.folder.pin(self.stray_episode_names)])
                if len(completed) == self.info.total_episodes:
                    return completed
        return catalog

    @cached_property
    def episodes(self) -> pa.Table:
        """One row an episode, by ascending id, without the statistics of single episodes."""
        return self.catalog.table()

    @cached_property
    def stored_tasks(self) -> dict[int, str]:
        return read_tasks(self.task_files) if self.task_files else {}

    @cached_property
    def tasks(self) -> dict[int, str]:
        """Text by ascending `task_index`. Without a file of tasks, those that the episodes list."""
        return self.stored_tasks or listed_tasks(self.catalog)

    @cached_property
    def stats(self) -> StoredStats | None:
        """Arrays by feature and then by statistic, such as `stats["action"]["mean"]`."""
        if not self.stats_files:
            return None
        lengths = dict(zip(self.catalog.ids.tolist(), self.catalog.lengths.tolist(), strict=True))
        return read_stats(self.stats_files[0], lengths)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def is_lerobot(folder: Folder) -> bool:
    return bool(pin_present(folder, [INFO_NAME]))


def describe(folder: Folder) -> Description:
    info_file = pin_present(folder, [INFO_NAME]).get(INFO_NAME)
    if info_file is None:
        raise FileNotFoundError(f"{folder.path} is not a LeRobot dataset: it has no {INFO_NAME}.")
    info, names = read_info(info_file), folder.names("meta")
    newest_first = 1 if info.codebase_version == "v3.0" else -1
    episodes, strays = _first_found(folder, names, EPISODES[::newest_first])
    tasks, _ = _first_found(folder, names, TASKS[::newest_first])
    stats, _ = _first_found(folder, names, STATS[::-1] if info.codebase_version == "v2.1" else STATS)
    if not episodes:
        cause = "the list of episodes (episodes.jsonl, or Parquet files under episodes/) is missing"
        raise unusable(f"{folder.path}/meta", cause, "Restore it from a good copy.")
    return Description(folder, info, info_file, episodes, tasks, stats, strays)


def _first_found(folder: Folder, names: list[str], patterns: tuple[str, ...]) -> tuple[list[SourceFile], list[str]]:
    """The files of the first pattern that matches any, and the names of the strays among them."""
    for pattern in patterns:
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            kept = [name for name in found if re.fullmatch(NUMBERED_FILE, name)] or found
            return folder.pin(kept), sorted(set(found).difference(kept))
    return [], []
