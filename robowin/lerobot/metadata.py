"""A drop-in for the read side of LeRobot's `LeRobotDatasetMetadata`."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from robowin.checks import check_flag
from robowin.formats.discovery import describe_contents
from robowin.formats.lerobot.depth import MM_PER_METRE, check_unit, get_stored_unit, is_depth
from robowin.formats.lerobot.file_index import EpisodePaths, resolve_paths
from robowin.formats.lerobot.info import Feature, Info
from robowin.formats.lerobot.metadata import StoredStats, read_metadata
from robowin.io.locations import INFO_NAME, Location, find_lerobot_folder, is_uri, open_folder
from robowin.io.remote import redact
from robowin.lerobot.read_only import AbsentName, RefusedMethod, refuse_assignment

if TYPE_CHECKING:
    import datasets
    import pandas

    from robowin.datasets.mixture import Mixture
    from robowin.lerobot.mixture_metadata import MixtureMetadata

LANGUAGE_COLUMNS = ("language_persistent", "language_events")


def _read_from_info(key: str) -> Any:
    return property(lambda meta: meta.info[key])


class FeatureViews:
    """What LeRobot's metadata derives from its `features`."""

    features: dict[str, Feature]

    @property
    def image_keys(self) -> list[str]:
        return self._select_keys("image")

    @property
    def video_keys(self) -> list[str]:
        return self._select_keys("video")

    @property
    def camera_keys(self) -> list[str]:
        return self._select_keys("image", "video")

    @property
    def depth_keys(self) -> list[str]:
        return [name for name, feature in self.features.items() if is_depth(feature)]

    @property
    def has_language_columns(self) -> bool:
        return any(name in self.features for name in LANGUAGE_COLUMNS)

    @property
    def names(self) -> dict[str, Any]:
        return {name: feature.get("names") for name, feature in self.features.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(feature["shape"]) for name, feature in self.features.items()}

    def _select_keys(self, *dtypes: str) -> list[str]:
        return [name for name, feature in self.features.items() if feature["dtype"] in dtypes]


class LeRobotDatasetMetadata(FeatureViews):
    """What `meta/` says about a dataset of format v2.0, v2.1 or v3.0. No data or video file is touched.

    Totals are counted from the lists of episodes and tasks, since those in `info.json` are often stale.
    """

    create = RefusedMethod()
    save_episode = RefusedMethod()
    save_episode_tasks = RefusedMethod()
    update_video_info = RefusedMethod()
    update_chunk_settings = RefusedMethod()
    task_to_task_index: Any = AbsentName()
    episodes_stats: Any = AbsentName()
    total_chunks: Any = AbsentName()
    get_episode_chunk: Any = AbsentName()

    def __init__(
        self,
        repo_id: Location,
        root: Location | None = None,
        revision: str | None = None,
        force_cache_sync: bool = False,
        metadata_buffer_size: int = 10,
        *,
        repo_type: str = "dataset",
        token: str | bool | None = None,
        subfolder: str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        check_flag("force_cache_sync", force_cache_sync)
        try:
            folder = find_lerobot_folder(
                repo_id,
                root,
                revision,
                force_cache_sync=force_cache_sync,
                repo_type=repo_type,
                token=token,
                storage_options=storage_options,
                subfolder=subfolder,
            )
        except FileNotFoundError as error:
            if contents := _describe_other_folder(Path(root or repo_id, subfolder or "").expanduser()):
                raise FileNotFoundError(f"{error} {contents}") from None
            raise
        metadata = read_metadata(folder)
        self.metadata = metadata
        self.repo_id = redact(str(repo_id))
        self.repo_type = repo_type
        self.subfolder = subfolder
        self.root = folder.path if is_uri(folder.path) else Path(folder.path)
        self.revision = revision or metadata.version
        self.info: Info = replace(
            copy.deepcopy(metadata.info),
            total_episodes=len(metadata.episode_list),
            total_frames=int(metadata.episode_list.bounds[-1]),
            total_tasks=len(metadata.tasks),
        )
        self._depth_unit: str | None = None
        self._paths: dict[str | None, EpisodePaths] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "tasks":
            refuse_assignment(self, name, 'To reword tasks, set item["task"] in a subclass\'s __getitem__.')
        if name == "episodes":
            refuse_assignment(self, name, "To choose episodes, open the dataset with episodes= or episode_filter=.")
        if name == "root" and value != vars(self).get(name, value):
            refuse_assignment(self, name, "Open the dataset again with root=.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.repo_id!r}, {self.total_episodes} episodes, "
            f"{self.total_frames} frames, features={list(self.features)})"
        )

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("episodes", "episodes_stats", "tasks")
        kept = {name: value for name, value in vars(self).items() if name not in rebuilt}
        return kept | {"_paths": {}}

    @cached_property
    def episodes(self) -> "datasets.Dataset":
        """One row an episode, by ascending `episode_index`, with its tasks, length and frames in every format."""
        import datasets

        identities = [file.identity for file in self.metadata.episode_files]
        fingerprint = xxhash.xxh3_64_hexdigest(ascii(identities).encode())
        return datasets.Dataset(self.metadata.episodes, fingerprint=fingerprint)

    @cached_property
    def tasks(self) -> "pandas.DataFrame | None":
        """The column `task_index`, ascending, indexed by the text. None if there are no tasks."""
        from robowin.lerobot.task_frame import make_task_frame

        return make_task_frame(self.metadata.tasks) if self.metadata.tasks else None

    @cached_property
    def stats(self) -> StoredStats | None:
        """Arrays by feature and then by statistic, the caller's to change. None if none are stored."""
        if (stored := self.metadata.stats) is None:
            return None
        left_out = self.metadata.features.keys() - self.features.keys()
        stats = copy.deepcopy({name: values for name, values in stored.items() if name not in left_out})
        self._rescale_depth(stats, None, self._depth_unit)
        return stats

    def rescale_depth_stats(self, output_unit: str) -> None:
        """Give the statistics of depth cameras in `output_unit`, "m" or "mm"."""
        check_unit(output_unit)
        self._rescale_depth(vars(self).get("stats") or {}, self._depth_unit, output_unit)
        self._depth_unit = output_unit

    def filter_episodes(
        self, predicate: Callable[[dict[str, Any]], bool], candidates: Iterable[int] | None = None
    ) -> list[int]:
        """Return the ascending ids of those `candidates` whose row of `episodes` satisfies `predicate`."""
        rows = self.metadata.episodes
        if candidates is not None:
            rows = rows.take(self.metadata.episode_list.positions(candidates))
        return [row["episode_index"] for row in rows.to_pylist() if predicate(row)]

    def get_task_index(self, task: str) -> int | None:
        return next((number for number, text in self.metadata.tasks.items() if text == task), None)

    def get_data_file_path(self, ep_index: int) -> Path:
        """Return the path of the episode's data file, relative to `root`."""
        return self._find_episode_file(ep_index, None)

    def get_video_file_path(self, ep_index: int, vid_key: str) -> Path:
        """Return the path of the episode's video file for the camera `vid_key`, relative to `root`."""
        return self._find_episode_file(ep_index, vid_key)

    def get_chunk_settings(self) -> dict[str, int]:
        return {name: self.info[name] for name in ("chunks_size", "data_files_size_in_mb", "video_files_size_in_mb")}

    @staticmethod
    def describe_mixture(mixture: "Mixture") -> "MixtureMetadata":
        """Make `mixture.meta`, for a mixture of datasets that have metadata like this."""
        from robowin.lerobot.mixture_metadata import MixtureMetadata

        return MixtureMetadata(mixture)

    def ensure_readable(self) -> None:
        """Do nothing, as the metadata is always readable."""

    def finalize(self) -> None:
        """Do nothing, as there is never anything to flush."""

    fps = _read_from_info("fps")
    features = _read_from_info("features")
    robot_type = _read_from_info("robot_type")
    data_path = _read_from_info("data_path")
    video_path = _read_from_info("video_path")
    total_episodes = _read_from_info("total_episodes")
    total_frames = _read_from_info("total_frames")
    total_tasks = _read_from_info("total_tasks")
    chunks_size = _read_from_info("chunks_size")
    data_files_size_in_mb = _read_from_info("data_files_size_in_mb")
    video_files_size_in_mb = _read_from_info("video_files_size_in_mb")

    @property
    def storage_format(self) -> str:
        return self.info.storage_format or "lerobot"

    @property
    def url_root(self) -> str:
        return "/".join(filter(None, ("hf://datasets", self.repo_id, self.subfolder)))

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The tool schemas that the dataset declares, or else LeRobot's defaults, which need `lerobot`."""
        if declared := self.info.get("tools"):
            return copy.deepcopy(declared)
        from lerobot.datasets.language import DEFAULT_TOOLS

        return copy.deepcopy(DEFAULT_TOOLS)

    def _find_episode_file(self, episode: int, camera: str | None) -> Path:
        if episode not in self.metadata.episode_list.ids:
            raise IndexError(f"The dataset has no episode {episode}.")
        if camera not in self._paths:
            self._paths[camera] = resolve_paths(self.metadata, camera)
        pointed = self._paths[camera]
        return Path(pointed.names[pointed.files[self.metadata.episode_list.ids.searchsorted(episode)]])

    def _rescale_depth(self, stats: StoredStats, unit: str | None, output_unit: str | None) -> None:
        """Convert depth statistics in place from `unit`, or else the recorded one. With none recorded, they stay."""
        for name in stats.keys() & self.depth_keys:
            recorded = get_stored_unit(self.features[name])
            if recorded and output_unit and (unit or recorded) != output_unit:
                factor = MM_PER_METRE if output_unit == "mm" else 1 / MM_PER_METRE
                stats[name] = {
                    stat: value if stat == "count" else value * factor for stat, value in stats[name].items()
                }


def _describe_other_folder(path: Path) -> str | None:
    """Say what `path` holds, if it is a readable folder that is no LeRobot dataset."""
    with suppress(OSError):
        if not (path / INFO_NAME).is_file():
            return describe_contents(open_folder(path))
    return None
