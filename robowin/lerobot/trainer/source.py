"""A dataset opened once for a training run, and shown with its episodes numbered from 0."""

import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from robowin.errors import abridged
from robowin.lerobot.dataset import ImageTransform, LeRobotDataset
from robowin.lerobot.items import item_fields, ragged_names
from robowin.lerobot.metadata import LeRobotDatasetMetadata
from robowin.lerobot.trainer.dataset import Numbering, TrainerDataset
from robowin.lerobot.trainer.options import ReadingOptions
from robowin.tables.lerobot.inventory import readable_features
from robowin.windows.offsets import offsets_from_seconds

LOCATION_FLAGS = ("repo_id", "root", "revision", "repo_type", "subfolder", "storage_options")


class TrainingSource:
    """Stands in for the two names that LeRobot's factory reads with. Its datasets share one table and one cache."""

    def __init__(self, config: Any, options: ReadingOptions) -> None:
        location = {name: getattr(config.dataset, name) for name in LOCATION_FLAGS}
        stored = LeRobotDatasetMetadata(**location)
        catalog = stored.description.catalog
        self._config, self._chosen = config, _chosen_episodes(config.dataset, catalog.ids.tolist())
        self._opened = opened = LeRobotDataset(
            **location,
            episodes=self._chosen,
            tolerance_s=config.tolerance_s,
            depth_output_unit=config.dataset.depth_output_unit,
            columns=_chosen_columns(stored, options),
            image_size=options.image_size,
            cache=options.cache_option,
            on_damage=options.on_damage,
        )
        is_sound = ~np.isin(catalog.ids, opened.skipped_episodes)
        self._numbering = Numbering(catalog.ids[is_sound], catalog.lengths[is_sound].clip(min=0))
        _check_action(config, stored, opened.meta)
        _check_scores(config, self._numbering)
        _check_shapes(opened)
        _show_episodes(opened.meta, opened.meta.description.episodes.filter(is_sound), self._numbering)
        _show_cameras(opened)
        opened.meta.stats = opened.meta.stats or {}
        self._stored_cameras = stored.camera_keys

    def update_policy_cameras(self, given: Collection[str]) -> None:
        """Make a policy's config state the cameras that it is trained on. `given` names the flags of this run.

        LeRobot fills in the inputs of a new policy, but leaves those of a loaded one as they were.
        """
        from lerobot.configs.types import FeatureType, PolicyFeature

        inputs = self._config.trainable_config.input_features
        if not inputs:
            return
        is_chosen = "cameras" in given or "columns" in given
        for name in self._stored_cameras:
            key = self._config.rename_map.get(name, name)
            if name not in self._opened.cameras:
                if is_chosen:
                    inputs.pop(key, None)
            elif key in inputs or "cameras" in given:
                shape = self._opened.cameras[name].layout.shape
                if key in inputs and tuple(inputs[key].shape) != shape and "image_size" not in given:
                    warnings.warn(
                        f"The policy states the shape {list(inputs[key].shape)} for {key!r}, and is trained on "
                        f"{list(shape)}, which its new config will state. To resize the frames, give --image-size.",
                        stacklevel=2,
                    )
                inputs[key] = PolicyFeature(FeatureType.VISUAL, shape)

    def renumbered_config(self) -> Any:
        """A copy for the factory alone, so that checkpoints keep the user's own episode numbers."""
        config = copy.copy(self._config)
        config.dataset = copy.copy(config.dataset)
        # The order stays the user's, since the evaluation split takes the last episodes of the list.
        kept = np.array(self._chosen)[np.isin(self._chosen, self._opened.table.episodes.ids)]
        config.dataset.episodes, config.dataset.exclude_episodes = self._numbering.numbers(kept).tolist(), None
        return config

    def metadata(self, repo_id: str, **_location: Any) -> LeRobotDatasetMetadata:
        return self._opened.meta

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
        meta, tolerance_s = self._opened.meta, self._config.tolerance_s
        table = self._opened.table.select(self._numbering.ids[list(episodes)])
        windows = {
            name: offsets_from_seconds(name, times, meta.fps, tolerance_s)
            for name, times in (delta_timestamps or {}).items()
        }
        fields = item_fields(table, meta.features, windows, return_uint8)
        return TrainerDataset(table, fields, meta, self._numbering, list(episodes), image_transforms)


def _chosen_episodes(flags: Any, ids: list[int]) -> list[int]:
    known, excluded = set(ids), set(flags.exclude_episodes or ())
    if absent := sorted(excluded - known):
        warnings.warn(f"--dataset.exclude_episodes names episodes that do not exist: {abridged(absent)}.", stacklevel=2)
    chosen = [id_ for id_ in dict.fromkeys(ids if flags.episodes is None else flags.episodes) if id_ not in excluded]
    if absent := [id_ for id_ in chosen if id_ not in known]:
        raise ValueError(
            f"--dataset.episodes names unknown episodes [{abridged(absent)}]. Choose from {abridged(ids)}."
        )
    if not chosen:
        raise ValueError(f"--dataset.episodes and --dataset.exclude_episodes leave none of {abridged(ids)}.")
    return chosen


def _chosen_columns(meta: LeRobotDatasetMetadata, options: ReadingOptions) -> list[str] | None:
    if options.cameras is None:
        return options.columns
    others = [name for name in options.columns or readable_features(meta.description) if name not in meta.camera_keys]
    return others + [_full_name(camera, meta.camera_keys) for camera in options.cameras]


def _full_name(camera: str, cameras: list[str]) -> str:
    matches = [camera] if camera in cameras else [name for name in cameras if name.endswith(f".{camera}")]
    if len(matches) != 1:
        raise ValueError(f"--cameras names {camera!r}, which matches {len(matches)} cameras. Choose from {cameras}.")
    return matches[0]


def _check_action(config: Any, stored: LeRobotDatasetMetadata, served: LeRobotDatasetMetadata) -> None:
    for name in stored.features.keys() - served.features.keys():
        if config.policy and config.rename_map.get(name, name) == "action":
            raise ValueError(f"--columns leaves out {name!r}, which the policy learns from. Add it to the list.")


def _check_shapes(dataset: LeRobotDataset) -> None:
    if ragged := ragged_names(dataset.reader.columns):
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


def _show_episodes(meta: LeRobotDatasetMetadata, rows: pa.Table, numbering: Numbering) -> None:
    renumbered = {
        "episode_index": np.arange(len(rows)),
        "dataset_from_index": numbering.firsts,
        "dataset_to_index": numbering.firsts + numbering.lengths,
    }
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    vars(meta)["episodes"] = datasets.Dataset(pa.table(columns | renumbered))
    meta.info.total_episodes, meta.info.total_frames = len(rows), int(numbering.lengths.sum())


def _show_cameras(dataset: LeRobotDataset) -> None:
    """Policies size their layers by these entries, and tell the channel axis by a name that datasets often lack."""
    for name in dataset.meta.camera_keys:
        channels, height, width = dataset.cameras[name].layout.shape
        dataset.meta.features[name].update(shape=(height, width, channels), names=["height", "width", "channels"])
