"""A drop-in for the read side of LeRobot's `LeRobotDataset`."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from robowin.checks import check_flag
from robowin.datasets.base import AnchoredDataset, check_indices
from robowin.datasets.reader import WindowReader
from robowin.formats.lerobot.columns import refuse_unread
from robowin.formats.lerobot.format import list_readable_features, open_lerobot
from robowin.formats.lerobot.info import Feature
from robowin.formats.lerobot.metadata import as_episode_ids
from robowin.formats.lerobot.modality import describe_columns, slice_stats
from robowin.formats.lerobot.storage import LeRobotStorage
from robowin.io.hub import HubFolder
from robowin.io.locations import Location
from robowin.lerobot.items import add_image_transforms, describe_served_features, list_ragged_names, make_item_fields
from robowin.lerobot.metadata import LeRobotDatasetMetadata
from robowin.lerobot.read_only import V2_REMEDY, AbsentName, FrozenDict, FrozenList, RefusedMethod, refuse_assignment
from robowin.media.camera import CameraOptions, ImageSize
from robowin.media.frame_cache import CacheOption
from robowin.tables.table import Table
from robowin.transforms.base import Step, run_as_batch
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S, Anchors, concatenate_ranges, parse_offsets

if TYPE_CHECKING:
    import datasets

ImageTransform = Callable[[torch.Tensor], Any]

# Arguments that only take effect on opening: those that are also attributes, and those that are not.
FIXED_ATTRIBUTES = ("root", "revision", "episodes", "tolerance_s", "depth_output_unit")
FIXED_ARGUMENTS = ("episode_filter", "return_uint8", "frame_offsets", "columns", "image_size", "cache", "on_damage")
HF_DATASET_REMEDY = (
    "To choose frames, use `episodes` or dataset.filter_anchors(keep=mask). To choose features, use `columns`. "
    "To change or add values, override __getitem__ in a subclass."
)


class LeRobotDataset(AnchoredDataset):
    """One item for each frame of a LeRobot dataset of format v2.0, v2.1 or v3.0, equal to LeRobot's own.

    Numbers are float32, int64 or bool tensors of their feature's shape, and 0-d for shape `[1]`. Cameras are
    float32 `[C, H, W]`, with RGB in [0, 1]. `task` is text. A window of T frames adds a first axis, and
    `<key>_is_pad`, bool `[T]`; only a video's window of one frame stays `[C, H, W]`.

    LeRobot's arguments that choose a decoder or an encoder are accepted, and have no effect.

    Args:
        repo_id: A local folder, a URI, a name under `$HF_LEROBOT_HOME`, or a Hub id.
        root: The folder to read, or to download into.
        episodes: The ids of the episodes to read, by default all.
        episode_filter: Keeps the episodes whose row of `meta.episodes` it accepts.
        image_transforms: Runs once for each sample and RGB camera, on the whole window.
        delta_timestamps: Windows in seconds, by key. Each offset must be a whole number of frames.
        tolerance_s: How far an offset, or a row's timestamp, may be from a frame.
        revision: A branch, tag or commit on the Hub.
        force_cache_sync: Whether to go to the Hub even though a local copy exists.
        download_videos: False leaves out the video cameras of a Hub dataset, unless `columns` names them.
        return_uint8: Whether RGB videos come as uint8. Images stay float32.
        depth_output_unit: "mm" or "m", for depth maps and their statistics.
        token: For a private or gated dataset on the Hub.
        storage_options: For the fsspec filesystem of a URI.
        subfolder: The dataset's folder inside the repository or `root`.
        frame_offsets: Windows in frames, by key.
        columns: The features to read, by default all.
        image_size: `(height, width)` to resize cameras to, or that by camera.
        cache: Where decoded frames are kept.
        on_damage: "error", or "skip" to leave damaged episodes out.
    """

    writer = None
    create = RefusedMethod()
    resume = RefusedMethod()
    push_to_hub = RefusedMethod()
    add_frame = RefusedMethod()
    save_episode = RefusedMethod()
    clear_episode_buffer = RefusedMethod()
    episode_data_index: Any = AbsentName()
    hf_features: Any = AbsentName()
    get_episodes_file_paths: Any = AbsentName()
    _metadata_class: type[LeRobotDatasetMetadata] = LeRobotDatasetMetadata
    _image_transforms: ImageTransform | None

    def __init__(
        self,
        repo_id: Location,
        root: Location | None = None,
        episodes: Iterable[int] | None = None,
        episode_filter: Callable[[dict[str, Any]], bool] | None = None,
        image_transforms: ImageTransform | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        tolerance_s: float = DEFAULT_TOLERANCE_S,
        revision: str | None = None,
        force_cache_sync: bool = False,
        download_videos: bool = True,
        video_backend: str | None = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        batch_encoding_size: int = 1,
        rgb_encoder: Any = None,
        depth_encoder: Any = None,
        encoder_threads: int | None = None,
        streaming_encoding: bool = False,
        encoder_queue_maxsize: int = 30,
        *,
        repo_type: str = "dataset",
        token: str | bool | None = None,
        video_decoder_cache_size: int | None = None,
        storage_options: dict[str, Any] | None = None,
        subfolder: str | None = None,
        frame_offsets: Mapping[str, Iterable[int]] | None = None,
        columns: Sequence[str] | None = None,
        image_size: ImageSize = None,
        cache: CacheOption = "auto",
        on_damage: str = "error",
    ) -> None:
        check_flag("return_uint8", return_uint8)
        check_flag("download_videos", download_videos)
        if isinstance(image_transforms, Mapping) and not callable(image_transforms):
            raise TypeError(f"image_transforms must be callable. Is this dict meant as delta_timestamps? {V2_REMEDY}")
        camera_options = CameraOptions(image_size, cache)
        meta = self._metadata_class(
            repo_id,
            root,
            revision,
            force_cache_sync,
            repo_type=repo_type,
            token=token,
            subfolder=subfolder,
            storage_options=storage_options,
        )
        meta.rescale_depth_stats(depth_output_unit)
        self.meta = meta
        self.repo_id = meta.repo_id
        self.root = meta.root
        self.revision = meta.revision
        self.tolerance_s = tolerance_s
        self._return_uint8 = return_uint8
        self.depth_output_unit = depth_output_unit
        self._seconds = _copy_windows(delta_timestamps)
        self._windows = parse_offsets(frame_offsets or None, self._seconds or None, meta.fps, tolerance_s)
        self._episodes = _select_episodes(meta, episodes, episode_filter)
        if columns is None:
            columns = self._choose_columns(download_videos)
        table = open_lerobot(
            meta.metadata,
            episodes=self._episodes,
            columns=columns,
            cameras=camera_options,
            on_damage=on_damage,
            tolerance_s=tolerance_s,
            depth_output_unit=depth_output_unit,
            windowed=list(self._windows),
        )
        _check_windows(table, "frame_offsets", frame_offsets or {})
        _check_windows(table, "delta_timestamps", self._seconds or {})
        if columns is None and (unread := table.storage.unread):
            warnings.warn(f"robowin does not read {' or '.join(unread)}. Items hold the rest.", stacklevel=2)
        fields = make_item_fields(table, meta.features, self._windows, return_uint8)
        super().__init__(table, fields, self._place_anchors(table))
        modality = cast(LeRobotStorage, table.storage).modality
        declared = meta.features | describe_columns(modality, meta.features)
        meta.info["features"] = describe_served_features(declared, table, camera_options)
        if modality and meta.stats is not None:
            meta.stats |= slice_stats(modality, meta.metadata.stats or {})
        if table.damage:
            self._episodes = table.episodes.ids[self._order_episodes(table)].tolist()
        self.image_transforms = image_transforms
        self._ragged = list_ragged_names(self.reader.columns)
        self._is_open = True

    def _choose_columns(self, download_videos: bool) -> list[str] | None:
        """Choose the features to read when the caller names none. None means all."""
        meta = self.meta
        if download_videos or not isinstance(meta.metadata.folder, HubFolder):
            return None
        return [name for name in list_readable_features(meta.metadata) if name not in meta.video_keys]

    def _order_episodes(self, table: Table) -> Ints:
        """Return the positions of the table's episodes, in the order of the items."""
        return np.arange(len(table.episodes))

    def _place_anchors(self, table: Table) -> Anchors:
        order = self._order_episodes(table)
        return Anchors(order, np.zeros_like(order), table.episodes.lengths[order], stride=1)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "hf_dataset":
            refuse_assignment(self, name, HF_DATASET_REMEDY)
        if vars(self).get("_is_open"):
            # A subclass may store the arguments that it passed on, and has its own use for other names.
            is_changed = name in FIXED_ATTRIBUTES and not _repeats_value(name, value, getattr(self, name))
            if is_changed or (name in FIXED_ARGUMENTS and type(self) is LeRobotDataset):
                refuse_assignment(self, name, f"Open the dataset again with {name}=.")
        if name != "episodes":
            super().__setattr__(name, value)
        elif not vars(self).get("_is_open"):
            self._episodes = value

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.repo_id!r}, {self.num_episodes} episodes, "
            f"{self.num_frames} frames, features={list(self.features)})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "hf_dataset"}

    def get_batch(self, indices: Iterable[int]) -> Any:
        if not self._ragged:
            return super().get_batch(indices)
        # Cells of different shapes cannot be stacked again after a step that runs once a sample.
        batch = self.read(check_indices(indices, len(self)))
        ragged = {name: batch.pop(name) for name in self._ragged}
        return run_as_batch(self.steps, batch) | ragged

    @property
    def episodes(self) -> list[int] | None:
        """The ids of the selected episodes. None without a selection."""
        return None if self._episodes is None else FrozenList(self._episodes)

    @property
    def delta_indices(self) -> dict[str, list[int]] | None:
        """Every window, in frames. Assigning replaces them all."""
        return _freeze_windows({name: offsets.tolist() for name, offsets in self._windows.items()} or None)

    @delta_indices.setter
    def delta_indices(self, frames: Mapping[str, Iterable[int]] | None) -> None:
        self._set_windows("delta_indices", parse_offsets(frames or None, None, self.fps))
        self._seconds = {name: (offsets / self.fps).tolist() for name, offsets in self._windows.items()} or None

    @property
    def delta_timestamps(self) -> dict[str, list[float]] | None:
        """The windows in seconds. Assigning replaces them, and keeps those of `frame_offsets` for other keys."""
        return _freeze_windows(self._seconds)

    @delta_timestamps.setter
    def delta_timestamps(self, seconds: Mapping[str, Iterable[float]] | None) -> None:
        listed = _copy_windows(seconds)
        if vars(self).get("_is_open"):  # A subclass may store its argument before it passes that on.
            kept = {name: offsets for name, offsets in self._windows.items() if name not in (self._seconds or ())}
            self._set_windows("delta_timestamps", kept | parse_offsets(None, listed, self.fps, self.tolerance_s))
        self._seconds = listed

    def _set_windows(self, attribute: str, windows: dict[str, Ints]) -> None:
        _check_windows(self.table, attribute, windows)
        reader = WindowReader(self.table, make_item_fields(self.table, self.features, windows, self._return_uint8))
        self.reader, self._steps = add_image_transforms(reader, self._image_transforms)
        self._windows = windows

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps

    @property
    def image_transforms(self) -> ImageTransform | None:
        """Runs once for each sample and RGB camera, on the whole window."""
        return self._image_transforms

    @image_transforms.setter
    def image_transforms(self, transform: ImageTransform | None) -> None:
        self.reader, self._steps = add_image_transforms(self.reader, transform)
        self._image_transforms = transform

    def set_image_transforms(self, image_transforms: ImageTransform | None) -> None:
        self.image_transforms = image_transforms

    def clear_image_transforms(self) -> None:
        self.image_transforms = None

    @property
    def fps(self) -> float:
        return self.meta.fps

    @property
    def features(self) -> dict[str, Feature]:
        return self.meta.features

    @property
    def num_frames(self) -> int:
        return len(self.table)

    @property
    def num_episodes(self) -> int:
        return len(self.table.episodes)

    @cached_property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        """From frame numbers, as `meta.episodes` counts them, to indices here. None without a selection."""
        if self._episodes is None:
            return None
        episode_list = self.meta.metadata.episode_list
        selected = self.table.episodes
        return RelativeIndices(episode_list.bounds[episode_list.ids.searchsorted(selected.ids)], selected.lengths)

    @cached_property
    def hf_dataset(self) -> "datasets.Dataset":
        """The selected frames without their videos, copied into a `datasets.Dataset` on first use."""
        from robowin.lerobot.hf_dataset import to_hf_dataset

        left_out = ("task", *self.meta.video_keys)
        names = [name for name in self.table.column_names if name not in left_out]
        episodes = self.table.episodes
        order = self._order_episodes(self.table)
        return to_hf_dataset(self.table, names, concatenate_ranges(episodes.starts[order], episodes.lengths[order]))

    def select_columns(self, column_names: str | list[str]) -> "datasets.Dataset":
        return self.hf_dataset.select_columns(column_names)

    def get_raw_item(self, idx: int) -> dict[str, Any]:
        """Return one row of `hf_dataset`, without windows, videos or transforms."""
        return self.hf_dataset[idx]

    def has_pending_frames(self) -> bool:
        return False

    def finalize(self) -> None:
        """Do nothing, as there is never anything to flush."""


class RelativeIndices(Mapping[int, int]):
    """Maps frame numbers in the whole dataset to indices in a selection of episodes, with memory per episode.

    The episodes have `lengths` frames, and start at the ascending `first_frames`.
    """

    def __init__(self, first_frames: Ints, lengths: Ints) -> None:
        self._first_frames = first_frames
        self._lengths = lengths
        self._starts = lengths.cumsum() - lengths

    def __getitem__(self, absolute: int) -> int:
        episode = self._first_frames.searchsorted(absolute, side="right") - 1
        position = int(absolute) - self._first_frames.item(episode)
        if not 0 <= position < self._lengths.item(episode):
            raise KeyError(absolute)
        return self._starts.item(episode) + position

    def __iter__(self) -> Iterator[int]:
        return iter(concatenate_ranges(self._first_frames, self._lengths).tolist())

    def __len__(self) -> int:
        return int(self._lengths.sum())


def _repeats_value(name: str, given: Any, held: Any) -> bool:
    """Whether assigning `given` to a fixed attribute only repeats what the dataset was opened with."""
    if name == "episodes":
        if given is None or held is None:
            return given is held
        return set(as_episode_ids(given)) == set(held)
    if name == "root" and given is not None:
        return Path(given).expanduser().resolve() == Path(held).resolve()
    return given is None or bool(given == held)


def _copy_windows(seconds: Mapping[str, Iterable[float]] | None) -> dict[str, Any] | None:
    """Copy the windows, out of reach of later changes. What is no list is left for the checks to name."""
    if seconds is None:
        return None
    return {name: list(times) if isinstance(times, Iterable) else times for name, times in seconds.items()}


def _freeze_windows(windows: Mapping[str, list[Any]] | None) -> FrozenDict | None:
    return None if windows is None else FrozenDict({name: FrozenList(each) for name, each in windows.items()})


def _check_windows(table: Table, argument: str, names: Iterable[str]) -> None:
    refuse_unread(argument, names, cast(LeRobotStorage, table.storage).unread_features)
    table.check_names(argument, names)


def _select_episodes(
    meta: LeRobotDatasetMetadata,
    episodes: Iterable[int] | None,
    keep: Callable[[dict[str, Any]], bool] | None,
) -> list[int] | None:
    """Return the ids of those `episodes` that `keep` accepts, or None if neither is given."""
    chosen = None if episodes is None else as_episode_ids(episodes)
    if keep is None:
        return chosen
    if matched := meta.filter_episodes(keep, chosen):
        return matched
    raise ValueError("episode_filter did not match any episode. It is called with a row of meta.episodes.")
