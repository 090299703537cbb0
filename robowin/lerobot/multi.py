"""A drop-in for LeRobot's `MultiLeRobotDataset`."""

import os
import posixpath
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from robowin.datasets.mixture import Mixture, MixturePart
from robowin.formats.lerobot.episode_stats import pool_stats
from robowin.formats.lerobot.info import Feature
from robowin.formats.lerobot.metadata import StoredStats
from robowin.io.hub import get_lerobot_home
from robowin.io.locations import Location
from robowin.lerobot.dataset import ImageTransform, LeRobotDataset
from robowin.lerobot.read_only import refuse_assignment
from robowin.windows import DEFAULT_TOLERANCE_S

FIXED_ATTRIBUTES = ("repo_ids", "root", "episodes", "delta_timestamps", "tolerances_s", "disabled_features")


class MultiLeRobotDataset(Mixture):
    """LeRobot datasets end to end. An item has the features that all of them have, and `dataset_index`, int64.

    As in LeRobot, vectors are joined by position. For weights, or datasets of different robots, use a `Mixture`.

    Args:
        repo_ids: Each as `LeRobotDataset` takes it.
        root: The folder that holds each dataset as `root/repo_id`.
        episodes: The episodes to read, by `repo_id`. A dataset that is not named is read whole.
        tolerances_s: `tolerance_s` by `repo_id`.
        options: Further keyword arguments for each `LeRobotDataset`, such as `image_size` or `token`.
    """

    _dataset_class: type[LeRobotDataset] = LeRobotDataset

    def __init__(
        self,
        repo_ids: Sequence[str],
        root: Location | None = None,
        episodes: Mapping[str, Iterable[int] | None] | None = None,
        image_transforms: ImageTransform | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        tolerances_s: Mapping[str, float] | None = None,
        download_videos: bool = True,
        video_backend: str | None = None,
        **options: Any,
    ) -> None:
        if isinstance(repo_ids, str | os.PathLike) or not (repo_ids := list(repo_ids)):
            raise ValueError(f"repo_ids must be a list of one or more datasets, not {repo_ids!r}.")
        episodes = _check_by_repo_id("episodes", episodes, repo_ids)
        self.repo_ids = repo_ids
        self.root = root or get_lerobot_home()
        self.delta_timestamps = delta_timestamps
        self.tolerances_s = dict.fromkeys(repo_ids, DEFAULT_TOLERANCE_S)
        self.tolerances_s.update(_check_by_repo_id("tolerances_s", tolerances_s, repo_ids))
        openers = [
            partial(
                self._dataset_class,
                repo_id,
                posixpath.join(root, repo_id) if root else None,
                episodes=episodes.get(repo_id),
                delta_timestamps=delta_timestamps,
                tolerance_s=self.tolerances_s[repo_id],
                download_videos=download_videos,
                video_backend=video_backend,
                **options,
            )
            for repo_id in repo_ids
        ]
        self._datasets = [open_dataset() for open_dataset in openers]
        names = [set(dataset.table.column_names) for dataset in self._datasets]
        self.disabled_features = set.union(*names) - set.intersection(*names)
        if self.disabled_features:
            left_out = sorted(self.disabled_features)
            warnings.warn(f"Items leave out {left_out}, which some of the datasets lack.", stacklevel=2)
        # Opened again, so that a camera which is left out is not decoded.
        for number, dataset in enumerate(self._datasets):
            if names[number] & self.disabled_features:
                common = [name for name in dataset.table.column_names if name not in self.disabled_features]
                self._datasets[number] = openers[number](columns=common)
        self._check_shapes()
        self.image_transforms = image_transforms
        self._is_open = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED_ATTRIBUTES and vars(self).get("_is_open") and value is not vars(self).get(name, value):
            refuse_assignment(self, name, "Open the datasets again.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.repo_ids}, {self.num_episodes} episodes, "
            f"{self.num_frames} frames, features={list(self.features)})"
        )

    @property
    def image_transforms(self) -> ImageTransform | None:
        """Runs once for each sample and RGB camera, on the whole window."""
        return self._datasets[0].image_transforms

    @image_transforms.setter
    def image_transforms(self, transform: ImageTransform | None) -> None:
        for dataset in self._datasets:
            dataset.image_transforms = transform
        # A transform may change the shapes, which a mixture learns as it is built.
        by_position = {name: None for name, kind in self._datasets[0].table.kinds.items() if kind == "numeric"}
        parts = [MixturePart(dataset, dimension_names=by_position) for dataset in self._datasets]
        Mixture.__init__(self, parts, same_times=False)

    def set_image_transforms(self, image_transforms: ImageTransform | None) -> None:
        self.image_transforms = image_transforms

    def clear_image_transforms(self) -> None:
        self.image_transforms = None

    @cached_property
    def stats(self) -> StoredStats:
        """The stored statistics of the whole datasets, pooled by count, for the features that all of them cover."""
        metas = [dataset.meta for dataset in self._datasets]
        return pool_stats([meta.stats or {} for meta in metas], [meta.total_frames for meta in metas])

    @property
    def repo_id_to_index(self) -> dict[str, int]:
        return {repo_id: number for number, repo_id in enumerate(self.repo_ids)}

    @property
    def repo_index_to_id(self) -> dict[int, str]:
        return dict(enumerate(self.repo_ids))

    @property
    def fps(self) -> float:
        """The frame rate of the first dataset."""
        return self._datasets[0].fps

    @property
    def tolerance_s(self) -> float:
        return 1 / self.fps - DEFAULT_TOLERANCE_S

    @property
    def features(self) -> dict[str, Feature]:
        """The common features, as the first dataset declares them."""
        return self._datasets[0].features

    @property
    def camera_keys(self) -> list[str]:
        return self._datasets[0].meta.camera_keys

    @property
    def video_frame_keys(self) -> list[str]:
        return self._datasets[0].meta.video_keys

    @property
    def video(self) -> bool:
        return bool(self.video_frame_keys)

    @property
    def num_frames(self) -> int:
        return sum(dataset.num_frames for dataset in self._datasets)

    @property
    def num_episodes(self) -> int:
        return sum(dataset.num_episodes for dataset in self._datasets)

    def _check_shapes(self) -> None:
        """Refuse vectors of different widths, which a mixture would pad."""
        for name in self.features.keys() - set(self.camera_keys):
            shapes = [dataset.features[name]["shape"] for dataset in self._datasets if name in dataset.features]
            if len(set(shapes)) > 1:
                raise ValueError(
                    f"{name!r} has the shapes {shapes} in {self.repo_ids}. To pad vectors to one width, use "
                    "robowin.Mixture; to leave it out, name the other features in columns."
                )


def _check_by_repo_id(argument: str, given: Mapping[str, Any] | None, repo_ids: Sequence[str]) -> Mapping[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and set(given) <= set(repo_ids)):
        raise ValueError(f"{argument} must be a dict whose keys are among {repo_ids}, not {given!r:.200}.")
    return given or {}
