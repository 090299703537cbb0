"""`ActDataset`, which presents any table as the samples that ACT trains on, and ACT's statistics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from robowin.checks import FixedArguments, check_callable, check_count, check_flag
from robowin.datasets.base import AnchoredDataset
from robowin.datasets.reader import Field
from robowin.errors import Message, Option, Remedy
from robowin.io.buffers import empty
from robowin.media.camera import Camera
from robowin.stats.compute import compute_stats
from robowin.stats.values import ColumnStats, Statistics, as_statistics
from robowin.tables.columns import NO_ROWS, Column, is_dense
from robowin.tables.table import FrameTable, Table, as_table, find_image_columns, with_cameras, with_named_images
from robowin.transforms.base import Batch, Sample, Step, run_as_batch
from robowin.transforms.normalize import Normalize
from robowin.types import Ints, Mask, Names, as_names
from robowin.windows import Anchors, offsets_from_size

POLICY_NAMES = {"qpos": "observation.state", "is_pad": "action_is_pad"}

MIN_STD = 0.01


class ActDataset(AnchoredDataset, FixedArguments):
    """One sample a frame: what the robot saw there, and its next `horizon` actions.

    A sample has `qpos [D]` and `action [H, D]`, float32, joined from the columns `state` and `action`;
    `is_pad [H]`, bool; `images [K, 3, h, w]` of `cameras`, float32 in [0, 1] or uint8; `episode_id` and
    `frame_index`; and both as the text `sample_id`.

    Args:
        table: The recorded frames.
        state: The numeric columns that are flattened and joined into `qpos`.
        action: The numeric columns that are flattened and joined into `action`.
        horizon: H, the number of actions in a sample. Past an episode's end the last action repeats.
        stats: The statistics to normalize by. None leaves the units as stored.
        cameras: The K cameras. The default is all but those of depth, sorted by name.
        mode: How `stats` normalize, as in `Normalize`.
        zero_padding: Make the actions past an episode's end zero, before normalization.
        real_robot: Start the actions at frame `max(0, t - 1)`.
        stride: The frames from one sample to the next.
        return_uint8: Keep eight-bit pixels as they are.
        image_transforms: Runs on each camera's picture `[3, h, w]`.
        adapter: Runs on the whole sample, after normalization and `image_transforms`.
        form: Last, turns the sample into the original code's `"tuple"` or the features of `"lerobot"`.
    """

    def __init__(
        self,
        table: FrameTable,
        *,
        state: Names,
        action: Names,
        horizon: int,
        stats: Mapping[str, Any] | None,
        cameras: Names | None = None,
        mode: str = "mean_std",
        zero_padding: bool = False,
        real_robot: bool = False,
        stride: int = 1,
        return_uint8: bool = False,
        image_transforms: Step | None = None,
        adapter: Step | None = None,
        form: Literal["dict", "tuple", "lerobot"] = "dict",
    ) -> None:
        check_flag("zero_padding", zero_padding)
        check_flag("real_robot", real_robot)
        check_flag("return_uint8", return_uint8)
        check_callable("image_transforms", image_transforms)
        check_callable("adapter", adapter)
        if stats is None and mode != "mean_std":
            raise ValueError(f"mode={mode!r} needs stats, and stats=None normalizes nothing. Leave out mode.")
        table, self.camera_names = _choose_cameras(as_table(table, "ActDataset"), cameras)
        if image_transforms is not None and not self.camera_names:
            raise ValueError("image_transforms needs a camera, and there is none. Name cameras, or leave it out.")
        check_count("stride", stride)
        self.state = _check_vector_names(table, "state", state)
        self.action = _check_vector_names(table, "action", action)
        self.zero_padding = zero_padding
        self.real_robot = real_robot
        self.return_uint8 = return_uint8
        self._action_offsets = offsets_from_size("horizon", horizon)

        # The fields are what is seen at the anchor, and identify the dataset in a loader's saved state.
        fields = [Field(name, gather=_gather_vectors) for name in self.state]
        fields += [Field(name) for name in self.camera_names]
        super().__init__(table, fields, Anchors.scheduled(table.episodes.lengths, stride))
        _check_cameras_alike(self.cameras)

        self.normalize = None
        if stats is not None:
            self.normalize = Normalize(_join_stats(stats, state, action), {"qpos": mode, "action": mode})
            # Statistics of another width are refused now, and not by the first read.
            qpos = [_gather_vectors(self.reader.columns[name], NO_ROWS) for name in self.state]
            self.normalize({"qpos": _join_vectors(qpos)} | self._read_actions(NO_ROWS, NO_ROWS))
        steps = (self.normalize, None if image_transforms is None else EachCamera(image_transforms), adapter)
        self._steps = (*(step for step in steps if step is not None), *_make_form_steps(form, self.camera_names))
        self._fix_arguments(ActDataset, also=["normalize", "camera_names"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_action_columns"}

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps

    def read(self, indices: Ints) -> Batch:
        episodes, positions = self.anchors.locate(indices)
        images = self._allocate_images(len(indices))
        observed = self.reader.read(episodes, positions, out=images.swapaxes(0, 1))
        return {
            **self._identify_samples(episodes, positions),
            "qpos": _join_vectors([observed[name] for name in self.state]),
            **self._read_actions(episodes, positions),
            "images": torch.from_numpy(images),
        }

    @cached_property
    def _action_columns(self) -> dict[str, Column]:
        return self.table.open(self.action)

    def _allocate_images(self, size: int) -> NDArray[Any]:
        """Allocate `[size, K, 3, h, w]` for the cameras to decode into. If none decodes, it has no pixels."""
        shape = (size, len(self.camera_names), 3)
        if not self.cameras:
            return np.empty((*shape, 0, 0), np.float32)
        layout = self.cameras[self.camera_names[0]].layout
        keeps_uint8 = self.return_uint8 and layout.dtype == np.uint8
        return empty((*shape, *layout.shape[1:]), np.uint8 if keeps_uint8 else np.float32)

    def _identify_samples(self, episodes: Ints, positions: Ints) -> Batch:
        ids = self.table.episodes.ids[episodes]
        frames = self.table.episodes.first_steps[episodes] + positions
        return {
            "sample_id": [f"{id_}#{frame}" for id_, frame in zip(ids.tolist(), frames.tolist(), strict=True)],
            "episode_id": ids.tolist() if ids.dtype == object else torch.from_numpy(ids),
            "frame_index": torch.from_numpy(frames),
        }

    def _read_actions(self, episodes: Ints, positions: Ints) -> Batch:
        if self.real_robot:
            positions = np.maximum(positions - 1, 0)
        rows, is_pad = self.table.episodes.plan(episodes, positions, self._action_offsets)
        action = _join_vectors([_gather_vectors(self._action_columns[name], rows) for name in self.action])
        if self.zero_padding:
            action.numpy()[is_pad] = 0
        return {"action": action, "is_pad": torch.from_numpy(is_pad)}


def compute_act_stats(table: FrameTable, *, state: Names, action: Names) -> Statistics:
    """Compute the mean and std `[D]` of `qpos` and `action`, as the original ACT code has them.

    That is the sample standard deviation, raised to at least 0.01.
    """
    columns = [*as_names("state", state), *as_names("action", action)]
    measured = _join_stats(compute_stats(table, columns=columns, quantiles=(), ddof=1), state, action)
    return Statistics(
        {
            key: ColumnStats(stats.count, mean=stats.mean, std=np.maximum(stats.std, MIN_STD))
            for key, stats in measured.items()
        }
    )


def _join_stats(stats: Mapping[str, Any], state: Names, action: Names) -> Statistics:
    """Make statistics of `qpos` and `action` from those of their columns, their own, or ACT's four arrays."""
    known = Statistics.from_act(stats) if "qpos_mean" in stats else as_statistics(stats)
    joined = Statistics()
    for key, columns in (("qpos", as_names("state", state)), ("action", as_names("action", action))):
        by_column = key not in known or all(column in known for column in columns)
        joined[key] = known.joined(columns if by_column else key)
    return joined


@dataclass(frozen=True)
class EachCamera:
    """Apply `transform` to each camera's picture `[C, H, W]` among `images`."""

    transform: Step

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        return {**sample, "images": self.apply_batch({"images": sample["images"][None]})["images"][0]}

    def apply_batch(self, batch: Batch) -> Batch:
        if not batch["images"].numel():
            return batch
        cameras = [run_as_batch([self.transform], pictures) for pictures in batch["images"].unbind(1)]
        return {**batch, "images": cameras[0][:, None] if len(cameras) == 1 else torch.stack(cameras, dim=1)}


class OriginalTuple:
    """Turns a sample into `(images, qpos, action, is_pad)`, which the original ACT code trains on."""

    def __call__(self, sample: Mapping[str, Any]) -> tuple[Any, ...]:
        return sample["images"], sample["qpos"], sample["action"], sample["is_pad"]

    apply_batch = __call__


@dataclass(frozen=True)
class PolicyFeatures:
    """Renames a sample's keys for LeRobot's `ACTPolicy`, and splits `images` among `image_keys`."""

    image_keys: Sequence[str]

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        features = {POLICY_NAMES.get(key, key): value for key, value in sample.items() if key != "images"}
        return features | dict(zip(self.image_keys, sample["images"].unbind(-4), strict=True))

    apply_batch = __call__


def _make_form_steps(form: str, cameras: Sequence[str]) -> list[Step]:
    forms: dict[str, list[Step]] = {
        "dict": [],
        "tuple": [OriginalTuple()],
        "lerobot": [PolicyFeatures(_name_image_keys(cameras))],
    }
    if form not in list(forms):
        raise ValueError(f"form is {form!r}. Choose from {list(forms)}.")
    return forms[form]


def _name_image_keys(cameras: Sequence[str]) -> list[str]:
    """Give `observation.images.top` for a camera of that name, or `top`, or `observations/images/top`."""
    short = [name.rpartition("/")[2] for name in cameras]
    names = short if len(set(short)) == len(short) else [name.replace("/", ".") for name in cameras]
    return [name if name.startswith("observation.image") else f"observation.images.{name}" for name in names]


def _check_kind(table: Table, argument: str, given: Names, kind: str) -> tuple[str, ...]:
    """Return the `given` names, which must be columns of this `kind`."""
    names = as_names(argument, given)
    fitting = [name for name, found in table.kinds.items() if found == kind]
    if unfit := [name for name in names if name not in fitting]:
        raise ValueError(
            Message(Option(argument), f" names {unfit}, which are not {kind} columns. Choose from {fitting}.")
        )
    return names


def _check_vector_names(table: Table, argument: str, given: Names) -> tuple[str, ...]:
    names = _check_kind(table, argument, given, "numeric")
    if ragged := [name for name, column in table.open(names).items() if not is_dense(column)]:
        raise ValueError(f"{argument} names {ragged}, whose cells differ in length. Choose columns of one width.")
    return names


def _choose_cameras(table: Table, given: Names | None) -> tuple[Table, tuple[str, ...]]:
    """Return a view of `table` in which the chosen columns are cameras even if plain binary, and their names."""
    if given is None:
        if "camera" not in table.kinds.values():
            table = with_cameras(table, find_image_columns(table, table.kinds.keys() - {"task"}))
        every = table.open(sorted(name for name, kind in table.kinds.items() if kind == "camera"))
        return table, tuple(
            name for name, camera in every.items() if not (isinstance(camera, Camera) and camera.is_depth)
        )
    if not len(given):
        return table, ()
    table = with_named_images(table, as_names("cameras", given))
    return table, _check_kind(table, "cameras", given, "camera")


def _check_cameras_alike(cameras: Mapping[str, Camera]) -> None:
    if len(cameras) > 1 and len({(each.layout.shape[1:], each.layout.dtype) for each in cameras.values()}) > 1:
        forms = {name: f"{each.layout.dtype} {list(each.layout.shape)}" for name, each in cameras.items()}
        raise ValueError(
            Message(
                f"ACT stacks its cameras, and these differ: {forms}. ",
                Remedy(Message("open the table with one ", Option("image_size")), "choose other cameras"),
            )
        )


def _gather_vectors(column: Column, rows: Ints, is_pad: Mask | None = None) -> NDArray[np.float32]:
    """Gather cells flattened to float32 `[*rows.shape, D]`."""
    values = np.asarray(column.take(rows), np.float32)
    return values.reshape(*rows.shape, math.prod(values.shape[rows.ndim :]))


def _join_vectors(parts: Sequence[NDArray[np.float32]]) -> torch.Tensor:
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1))
