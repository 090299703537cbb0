"""A drop-in for the read side of LeRobot's `LeRobotDataset`."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from robowin.checks import check_flag
from robowin.datasets.base import AnchoredDataset, checked_indices
from robowin.datasets.reader import WindowReader
from robowin.formats.lerobot.columns import refuse_unread
from robowin.formats.lerobot.format import open_lerobot, readable_features
from robowin.formats.lerobot.info import Feature
from robowin.formats.lerobot.metadata import listed_ids
from robowin.formats.lerobot.storage import LeRobotStorage
from robowin.io.hub import HubFolder
from robowin.io.locations import Location
from robowin.lerobot.items import camera_steps, item_fields, ragged_names, served_features
from robowin.lerobot.metadata import FrozenDict, FrozenList, LeRobotDatasetMetadata, Refused, refuse_assignment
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


class RelativeIndices(Mapping[int, int]):
    """For episodes of `lengths` frames that start at the ascending `firsts`. It costs memory per episode."""

    def __init__(self, firsts: Ints, lengths: Ints) -> None:
        self._firsts, self._lengths, self._starts = firsts, lengths, lengths.cumsum() - lengths

    def __getitem__(self, absolute: int) -> int:
        episode = self._firsts.searchsorted(absolute, side="right") - 1
        position = int(absolute) - self._firsts.item(episode)
        if not 0 <= position < self._lengths.item(episode):
            raise KeyError(absolute)
        return self._starts.item(episode) + position

    def __iter__(self) -> Iterator[int]:
        return iter(concatenate_ranges(self._firsts, self._lengths).tolist())

    def __len__(self) -> int:
        return int(self._lengths.sum())


class LeRobotDataset(AnchoredDataset):
    """One item for each frame of a LeRobot dataset of format v2.0, v2.1 or v3.0, equal to LeRobot's own.

    Numbers are float32, int64 or bool tensors of their feature's shape, and 0-d for shape `[1]`. Cameras are
    float32 `[C, H, W]`: RGB in [0, 1], or uint8 for videos with `return_uint8`, and depth in
    `depth_output_unit`. `task` is text. A window of T frames adds a first axis, and `<key>_is_pad`, bool
    `[T]`; only a video's window of one frame stays `[C, H, W]`.

    Beyond LeRobot's arguments: `repo_id` may be a folder; `frame_offsets` gives windows in frames; `columns`
    names the features to read; `image_size` resizes cameras; `cache` keeps decoded frames; and
    `on_damage="skip"` leaves damaged episodes out. LeRobot's arguments that choose a decoder or an encoder
    have no effect.
    """

    writer = None
    create, resume, push_to_hub = Refused(), Refused(), Refused()
    add_frame, save_episode, clear_episode_buffer = Refused(), Refused(), Refused()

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
        cameras = CameraOptions(image_size, cache)
        self.meta = meta = LeRobotDatasetMetadata(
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
        self.repo_id, self.root, self.revision = meta.repo_id, meta.root, meta.revision
        self.tolerance_s = tolerance_s
        self._return_uint8 = return_uint8
        self.depth_output_unit = depth_output_unit
        self._seconds = _listed(delta_timestamps)
        self._windows = parse_offsets(frame_offsets or None, self._seconds or None, meta.fps, tolerance_s)
        self._episodes = _selected(meta, episodes, episode_filter)
        if columns is None and not download_videos and isinstance(meta.description.folder, HubFolder):
            columns = [name for name in readable_features(meta.description) if name not in meta.video_keys]
        table = open_lerobot(
            meta.description,
            episodes=self._episodes,
            columns=columns,
            cameras=cameras,
            on_damage=on_damage,
            tolerance_s=tolerance_s,
            depth_output_unit=depth_output_unit,
        )
        _check_windows(table, "frame_offsets", frame_offsets or {})
        _check_windows(table, "delta_timestamps", self._seconds or {})
        if image_size and not meta.camera_keys and "camera" not in table.kinds.values():
            raise ValueError("image_size resizes cameras, and this dataset has none. Leave it out.")
        if columns is None and (unread := cast(LeRobotStorage, table.storage).unread):
            warnings.warn(f"robowin does not read {' or '.join(unread)}. Items hold the rest.", stacklevel=2)
        fields = item_fields(table, meta.features, self._windows, return_uint8)
        super().__init__(table, fields, Anchors.scheduled(table.episodes.lengths))
        meta.info.features = served_features(meta.features, table, cameras)
        if table.damage:
            self._episodes = table.episodes.ids.tolist()
        self.image_transforms = image_transforms
        self._ragged = ragged_names(self.reader.columns)
        self._is_open = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "hf_dataset":
            refuse_assignment(self, name, HF_DATASET_REMEDY)
        if vars(self).get("_is_open"):
            # A subclass may store the arguments that it passed on, and has its own use for other names.
            is_changed = name in FIXED_ATTRIBUTES and not _is_same(name, value, getattr(self, name))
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
        batch = self.read(checked_indices(indices, len(self)))
        ragged = {name: batch.pop(name) for name in self._ragged}
        return run_as_batch(self.steps, batch) | ragged

    @property
    def episodes(self) -> list[int] | None:
        """The ids of the selected episodes. None without a selection."""
        return None if self._episodes is None else FrozenList(self._episodes)

    @property
    def delta_indices(self) -> dict[str, list[int]] | None:
        """Every window, in frames. Assigning replaces them all."""
        return _frozen({name: offsets.tolist() for name, offsets in self._windows.items()} or None)

    @delta_indices.setter
    def delta_indices(self, frames: Mapping[str, Iterable[int]] | None) -> None:
        self._set_windows("delta_indices", parse_offsets(frames or None, None, self.fps))
        self._seconds = {name: (offsets / self.fps).tolist() for name, offsets in self._windows.items()} or None

    @property
    def delta_timestamps(self) -> dict[str, list[float]] | None:
        """The windows in seconds. Assigning replaces them, and keeps those of `frame_offsets` for other keys."""
        return _frozen(self._seconds)

    @delta_timestamps.setter
    def delta_timestamps(self, seconds: Mapping[str, Iterable[float]] | None) -> None:
        listed = _listed(seconds)
        if vars(self).get("_is_open"):  # A subclass may store its argument before it passes that on.
            kept = {name: offsets for name, offsets in self._windows.items() if name not in (self._seconds or ())}
            self._set_windows("delta_timestamps", kept | parse_offsets(None, listed, self.fps, self.tolerance_s))
        self._seconds = listed

    def _set_windows(self, attribute: str, windows: dict[str, Ints]) -> None:
        _check_windows(self.table, attribute, windows)
        self.reader = WindowReader(self.table, item_fields(self.table, self.features, windows, self._return_uint8))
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
        self._steps, self._image_transforms = camera_steps(transform, self.cameras), transform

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
        catalog, selected = self.meta.description.catalog, self.table.episodes
        return RelativeIndices(catalog.bounds[catalog.ids.searchsorted(selected.ids)], selected.lengths)

    @cached_property
    def hf_dataset(self) -> "datasets.Dataset":
        """The selected frames without their videos, copied into a `datasets.Dataset` on first use."""
        from robowin.lerobot.hf_dataset import as_hf_dataset

        left_out = ("task", *self.meta.video_keys)
        return as_hf_dataset(self.table, [name for name in self.table.column_names if name not in left_out])

    def select_columns(self, column_names: str | list[str]) -> "datasets.Dataset":
        return self.hf_dataset.select_columns(column_names)

    def get_raw_item(self, idx: int) -> dict[str, Any]:
        """One row of `hf_dataset`: no windows, videos or transforms."""
        return self.hf_dataset[idx]

    def has_pending_frames(self) -> bool:
        return False

    def finalize(self) -> None:
        """There is never anything to flush."""


def _is_same(name: str, given: Any, held: Any) -> bool:
    """Whether assigning `given` to a fixed attribute only repeats what the dataset was opened with."""
    if name == "episodes":
        return given is held if given is None or held is None else set(listed_ids(given)) == set(held)
    if name == "root" and given is not None:
        return Path(given).expanduser().resolve() == Path(held).resolve()
    return given is None or bool(given == held)


def _listed(seconds: Mapping[str, Iterable[float]] | None) -> dict[str, Any] | None:
    """A copy that the caller's later changes do not reach. What is no list is left for the checks to name."""
    if seconds is None:
        return None
    return {name: list(times) if isinstance(times, Iterable) else times for name, times in seconds.items()}


def _frozen(windows: Mapping[str, list[Any]] | None) -> FrozenDict | None:
    return None if windows is None else FrozenDict({name: FrozenList(each) for name, each in windows.items()})


def _check_windows(table: Table, argument: str, names: Iterable[str]) -> None:
    refuse_unread(argument, names, cast(LeRobotStorage, table.storage).unread_features)
    table.check_names(argument, names)


def _selected(
    meta: LeRobotDatasetMetadata,
    episodes: Iterable[int] | None,
    keep: Callable[[dict[str, Any]], bool] | None,
) -> list[int] | None:
    chosen = None if episodes is None else listed_ids(episodes)
    if keep is None:
        return chosen
    if matched := meta.filter_episodes(keep, chosen):
        return matched
    raise ValueError("episode_filter did not match any episode. It is called with a row of meta.episodes.")
