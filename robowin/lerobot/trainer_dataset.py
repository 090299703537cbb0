"""The datasets that LeRobot's trainer sees: renumbered episodes, the chosen features, and complete statistics."""

import copy
import logging
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from lerobot.processor import RelativeActionsProcessorStep
from lerobot.utils.constants import ACTION, OBS_STATE
from lerobot.utils.feature_utils import dataset_to_policy_features
from typing_extensions import Self

from robowin.datasets.base import AnchoredDataset
from robowin.datasets.mixture import Mixture
from robowin.datasets.motion import mark_moving
from robowin.datasets.reader import Field
from robowin.errors import abridge
from robowin.flags import find_camera
from robowin.formats.lerobot.format import list_readable_features
from robowin.lerobot.dataset import ImageTransform, LeRobotDataset, RelativeIndices
from robowin.lerobot.items import add_image_transforms, list_ragged_names, make_item_fields
from robowin.lerobot.metadata import LeRobotDatasetMetadata
from robowin.lerobot.mixture_metadata import MixtureMetadata, describe_camera, find_anchor_rows
from robowin.lerobot.trainer_options import ReadingOptions
from robowin.media.frame_cache import CacheOption
from robowin.stats.compute import compute_stats
from robowin.tables.table import Table
from robowin.transforms.base import Batch, Step
from robowin.types import Ints
from robowin.windows import Anchors, parse_offsets

LOCATION_FLAGS = ("repo_id", "root", "revision", "repo_type", "subfolder")

NEEDED_BY_MODE = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


@dataclass(frozen=True, eq=False)
class Numbering:
    """The trainer's episode `n` is the stored episode `ids[n]`. Its frames are numbered on from `firsts[n]`."""

    ids: Ints
    lengths: Ints

    @cached_property
    def firsts(self) -> Ints:
        return self.lengths.cumsum() - self.lengths

    def renumber(self, ids: Ints) -> Ints:
        """The trainer's numbers for stored episode `ids`."""
        return self.ids.searchsorted(ids)


class TrainerDataset(AnchoredDataset):
    """LeRobot's items, whose `episode_index` and `index` follow `numbering`, as `meta` and `episodes` do."""

    def __init__(
        self,
        table: Table,
        fields: Sequence[Field],
        meta: LeRobotDatasetMetadata,
        numbering: Numbering,
        episodes: list[int],
        image_transforms: ImageTransform | None,
    ) -> None:
        super().__init__(table, fields, Anchors.scheduled(table.episodes.lengths))
        self.meta = meta
        self.episodes = episodes
        self.image_transforms = image_transforms
        self.repo_id = meta.repo_id
        self.root = meta.root
        self.revision = meta.revision
        self.num_episodes = len(table.episodes)
        self._numbers = numbering.renumber(table.episodes.ids)
        self._firsts = numbering.firsts[self._numbers]
        self.reader, self._steps = add_image_transforms(self.reader, image_transforms)
        self.absolute_to_relative_idx = RelativeIndices(self._firsts, table.episodes.lengths)

    @property
    def num_frames(self) -> int:
        return len(self)

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps

    def read(self, indices: Ints) -> Batch:
        episodes, positions = self.anchors.locate(indices)
        return self.reader.read(episodes, positions) | {
            "episode_index": torch.from_numpy(self._numbers[episodes]),
            "index": torch.from_numpy(self._firsts[episodes] + positions),
        }

    @property
    def hf_dataset(self) -> Any:
        """Only `task_index`, by which the trainer shares out `max_eval_samples`."""
        return datasets.Dataset(pa.table({"task_index": self.list_task_indices()}))

    def list_task_indices(self) -> Ints:
        """List the `task_index` of every sample."""
        return np.ravel(self.table.open(["task_index"])["task_index"].take(find_anchor_rows(self)))

    def skip_idle(self) -> Self:
        """Return this dataset without the samples at which the robot stands still."""
        moving = self.filter_anchors(keep=mark_moving)
        if not len(moving):
            raise ValueError("--skip-idle leaves no frames, as the robot never moves in the training episodes.")
        logging.info("Skipping %d idle frames of the %d in %s", len(self) - len(moving), len(self), self.repo_id)
        return moving

    def drop_frames(self, first: int, last: int) -> Self:
        """Return this dataset without the samples at the `first` and `last` frames of each episode."""
        shorter = self.filter_anchors(skip_first=first, skip_last=last)
        if not len(shorter):
            raise ValueError(
                f"The policy's drop_n_first_frames={first} and drop_n_last_frames={last} leave no frames of "
                f"{self.repo_id}."
            )
        return shorter


class TrainingSource:
    """Stands in for the two names that LeRobot's factory reads with. Its datasets share one table and one cache.

    It reads only metadata until `open` is called.
    """

    def __init__(self, config: Any, options: ReadingOptions, storage_options: dict[str, Any] | None) -> None:
        self.config = config
        self._options = options
        self._location = {name: getattr(config.dataset, name) for name in LOCATION_FLAGS}
        self._location["storage_options"] = storage_options
        self._stored = LeRobotDatasetMetadata(**self._location)
        episode_list = self._stored.metadata.episode_list
        self._chosen = _choose_episodes(config.dataset, episode_list.ids.tolist())
        self.num_frames = int(episode_list.lengths[np.isin(episode_list.ids, self._chosen)].clip(min=0).sum())

    def open(self, cache: CacheOption) -> None:
        """Open the chosen episodes and features as `opened`, and renumber its metadata."""
        config = self.config
        opened = LeRobotDataset(
            **self._location,
            episodes=self._chosen,
            tolerance_s=config.tolerance_s,
            depth_output_unit=config.dataset.depth_output_unit,
            columns=_choose_columns(self._stored, self._options),
            image_size=self._options.image_size,
            cache=cache,
            on_damage=self._options.on_damage,
        )
        self.opened = opened
        episode_list = self._stored.metadata.episode_list
        is_undamaged = ~np.isin(episode_list.ids, opened.skipped_episodes)
        self._numbering = Numbering(episode_list.ids[is_undamaged], episode_list.lengths[is_undamaged].clip(min=0))
        _check_action(config, self._stored, opened.meta)
        _check_scores(config, self._numbering)
        _check_shapes(opened)
        _renumber_metadata(opened.meta, opened.meta.metadata.episodes.filter(is_undamaged), self._numbering)
        for name in opened.meta.camera_keys:
            opened.features[name].update(describe_camera(opened.cameras[name]))
        opened.meta.stats = opened.meta.stats or {}
        self._declared = set(opened.features)

    def update_policy_cameras(self, given: Collection[str]) -> None:
        """Make a policy's config state the cameras that it is trained on. `given` names the flags of this run.

        LeRobot fills in the inputs of a new policy, but leaves those of a loaded one as they were.
        """
        from lerobot.configs.types import FeatureType, PolicyFeature

        inputs = self.config.trainable_config.input_features
        if not inputs:
            return
        is_chosen = "cameras" in given or "columns" in given
        for name in self._stored.camera_keys:
            key = self.config.rename_map.get(name, name)
            if name not in self.opened.cameras:
                if is_chosen:
                    inputs.pop(key, None)
            elif key in inputs or "cameras" in given:
                shape = self.opened.cameras[name].layout.shape
                if key in inputs and tuple(inputs[key].shape) != shape and "image_size" not in given:
                    warnings.warn(
                        f"The policy states the shape {list(inputs[key].shape)} for {key!r}, and is trained on "
                        f"{list(shape)}, which its new config will state. To resize the frames, give --image-size.",
                        stacklevel=2,
                    )
                inputs[key] = PolicyFeature(FeatureType.VISUAL, shape)

    def renumber_config(self) -> Any:
        """Copy the config for the factory, with the trainer's episode numbers. Checkpoints keep the user's own."""
        config = copy.copy(self.config)
        config.dataset = copy.copy(config.dataset)
        # The order stays the user's, since the evaluation split takes the last episodes of the list.
        kept = np.array(self._chosen)[np.isin(self._chosen, self.opened.table.episodes.ids)]
        config.dataset.episodes = self._numbering.renumber(kept).tolist()
        config.dataset.exclude_episodes = None
        return config

    def metadata(self, repo_id: str, **_location: Any) -> LeRobotDatasetMetadata:
        """Stand in for `load_dataset_metadata`."""
        return self.opened.meta

    def dataset(
        self,
        repo_id: str,
        *,
        episodes: Sequence[int],
        delta_timestamps: Mapping[str, Sequence[float]] | None,
        image_transforms: ImageTransform | None,
        return_uint8: bool,
        **_applied_on_opening: Any,
    ) -> TrainerDataset:
        """Stand in for `LeRobotDataset`. `episodes` are the trainer's numbers."""
        meta = self.opened.meta
        tolerance_s = self.config.tolerance_s
        table = self.opened.table.select(self._numbering.ids[list(episodes)])
        windows = parse_offsets(None, delta_timestamps, meta.fps, tolerance_s)
        # A mixture takes out of the metadata the features that its datasets do not share.
        left_out = self._declared - meta.features.keys()
        fields = make_item_fields(table, meta.features, windows, return_uint8)
        fields = [field for field in fields if field.column not in left_out]
        return TrainerDataset(table, fields, meta, self._numbering, list(episodes), image_transforms)


def _choose_episodes(flags: Any, ids: list[int]) -> list[int]:
    """Apply `--dataset.episodes` and `--dataset.exclude_episodes` to the stored `ids`."""
    known = set(ids)
    excluded = set(flags.exclude_episodes or ())
    if absent := sorted(excluded - known):
        warnings.warn(f"--dataset.exclude_episodes names episodes that do not exist: {abridge(absent)}.", stacklevel=2)
    wanted = ids if flags.episodes is None else flags.episodes
    chosen = [id_ for id_ in dict.fromkeys(wanted) if id_ not in excluded]
    if absent := [id_ for id_ in chosen if id_ not in known]:
        raise ValueError(f"--dataset.episodes names unknown episodes [{abridge(absent)}]. Choose from {abridge(ids)}.")
    if not chosen:
        raise ValueError(f"--dataset.episodes and --dataset.exclude_episodes leave none of {abridge(ids)}.")
    return chosen


def _choose_columns(meta: LeRobotDatasetMetadata, options: ReadingOptions) -> list[str] | None:
    """Combine `--cameras` and `--columns` into the columns to read. None means all."""
    if options.cameras is None:
        return options.columns
    others = [name for name in options.columns or list_readable_features(meta.metadata) if name not in meta.camera_keys]
    return others + [find_camera(camera, meta.camera_keys, "--cameras") for camera in options.cameras]


def _check_action(config: Any, stored: LeRobotDatasetMetadata, served: LeRobotDatasetMetadata) -> None:
    for name in stored.features.keys() - served.features.keys():
        if config.policy and config.rename_map.get(name, name) == "action":
            raise ValueError(f"--columns leaves out {name!r}, which the policy learns from. Add it to the list.")


def _check_shapes(dataset: LeRobotDataset) -> None:
    if ragged := list_ragged_names(dataset.reader.columns):
        raise ValueError(
            f"The cells of {ragged} differ in shape, and LeRobot's trainer stacks every feature. "
            "Name the other features with --columns."
        )


def _check_scores(config: Any, numbering: Numbering) -> None:
    is_renumbered = not np.array_equal(numbering.ids, np.arange(len(numbering.ids)))
    if is_renumbered and getattr(config.sample_weighting, "type", None) == "rabc":
        raise ValueError(
            "--sample_weighting.type=rabc finds scores by episode number, and this dataset has gaps or skipped "
            "episodes. Renumber it with robowin convert, and score the result."
        )


def _renumber_metadata(meta: LeRobotDatasetMetadata, rows: pa.Table, numbering: Numbering) -> None:
    """Make `meta` list the episodes `rows` by the trainer's numbers."""
    renumbered = {
        "episode_index": np.arange(len(rows)),
        "dataset_from_index": numbering.firsts,
        "dataset_to_index": numbering.firsts + numbering.lengths,
    }
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    vars(meta)["episodes"] = datasets.Dataset(pa.table(columns | renumbered))
    meta.info.total_episodes = len(rows)
    meta.info.total_frames = int(numbering.lengths.sum())


def complete_stats(train: TrainerDataset, config: Any) -> None:
    """Add what is lacking to `train.meta.stats`, from the training episodes alone.

    Without statistics for a feature, LeRobot leaves it unnormalized and says nothing.
    """
    stats = train.meta.stats
    assert stats is not None
    lacking = find_lacking_stats(train, stats, config.trainable_config)
    if not lacking:
        return
    logging.info("Measuring %s on the training episodes, as the dataset has no usable statistics for them", lacking)
    for name, measured in compute_stats(train.table, columns=lacking).to_lerobot().items():
        arrays = {statistic: np.array(values) for statistic, values in measured.items()}
        stats[name] = arrays | _keep_usable(stats.get(name, {}), arrays["mean"].size)
    if find_relative_action(train.meta, config) in lacking:
        stats.update(measure_relative_action(Mixture([train]).meta, config))


def find_relative_action(meta: Any, config: Any) -> str | None:
    """Find the action's name in the dataset, if the policy subtracts the state from it before it normalizes."""
    if getattr(config.trainable_config, "use_relative_actions", False) and _find_feature(meta, config, OBS_STATE):
        return _find_feature(meta, config, ACTION)
    return None


def measure_relative_action(meta: MixtureMetadata, config: Any) -> dict[str, Any]:
    """Measure the action as a policy with `use_relative_actions` normalizes it. For any other, the result is empty."""
    action = find_relative_action(meta, config)
    state = _find_feature(meta, config, OBS_STATE)
    if action is None or state is None:
        return {}
    names = meta.names[action]
    if isinstance(names, Mapping):  # As LeRobot reads them.
        is_grouped = all(isinstance(group, list | tuple) for group in names.values())
        names = [name for group in names.values() for name in group] if is_grouped else list(names)
    excluded = getattr(config.trainable_config, "relative_exclude_joints", [])
    width = meta.shapes[action][-1]
    is_relative = RelativeActionsProcessorStep(exclude_joints=excluded, action_names=names)._build_mask(width)
    if any(is_relative[meta.shapes[state][-1] :]):
        raise ValueError(f"--policy.use_relative_actions needs a value in {state!r} for each one in {action!r}.")
    logging.info("Measuring %r relative to %r, as --policy.use_relative_actions asks", action, state)
    return {action: meta.measure_relative_stats(action, state, is_relative)}


def _find_feature(meta: Any, config: Any, key: str) -> str | None:
    """Find the feature that the policy sees as `key`."""
    return next((name for name in meta.features if config.rename_map.get(name, name) == key), None)


def find_lacking_stats(train: TrainerDataset, stats: Mapping[str, Any], policy_config: Any) -> list[str]:
    """List the features whose normalization mode needs a statistic that is absent or unusable."""
    modes = getattr(policy_config, "normalization_mapping", {})
    lacking = []
    for name, feature in dataset_to_policy_features(train.meta.features).items():
        size = feature.shape[0] if name in train.cameras else int(np.prod(feature.shape))
        needed = NEEDED_BY_MODE.get(modes.get(feature.type, "IDENTITY"), ())
        if train.table.kinds[name] != "cells" and set(needed) - set(_keep_usable(stats.get(name, {}), size)):
            lacking.append(name)
    return lacking


def _keep_usable(stored: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Keep the statistics that have `size` values, all finite."""
    arrays = {statistic: np.asarray(values, np.float64) for statistic, values in stored.items()}
    return {name: stored[name] for name, values in arrays.items() if values.size == size and np.isfinite(values).all()}
