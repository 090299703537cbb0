"""Any table as the samples that ACT trains on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from robowin.checks import FixedArguments, check_callable, check_count, check_flag
from robowin.datasets.base import AnchoredDataset
from robowin.datasets.fields import consecutive
from robowin.datasets.reader import Field, WindowReader
from robowin.io.buffers import empty
from robowin.media.camera import Camera
from robowin.media.frames import to_float
from robowin.stats.compute import compute_stats
from robowin.stats.values import ColumnStats, Statistics, as_statistics
from robowin.tables.columns import NO_ROWS, Column, is_dense
from robowin.tables.table import FrameTable, Table, as_table, find_image_columns, with_cameras, with_named_images
from robowin.transforms.base import Batch, Sample, Step, run_as_batch
from robowin.transforms.normalize import Normalize
from robowin.types import Ints, Mask, Names, as_names
from robowin.windows import Anchors

POLICY_NAMES = {"qpos": "observation.state", "is_pad": "action_is_pad"}

MIN_STD = 0.01


class OriginalTuple:
    """`(images, qpos, action, is_pad)`, which the original ACT code trains on."""

    def __call__(self, sample: Mapping[str, Any]) -> tuple[Any, ...]:
        return sample["images"], sample["qpos"], sample["action"], sample["is_pad"]

    apply_batch = __call__


@dataclass(frozen=True)
class PolicyFeatures:
    """The names that LeRobot's `ACTPolicy` takes, with each of `images` under one of `image_keys`."""

    image_keys: Sequence[str]

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        features = {POLICY_NAMES.get(key, key): value for key, value in sample.items() if key != "images"}
        return features | dict(zip(self.image_keys, sample["images"].unbind(-4), strict=True))

    apply_batch = __call__


def form_steps(form: str, cameras: Sequence[str]) -> list[Step]:
    forms: dict[str, list[Step]] = {
        "dict": [],
        "tuple": [OriginalTuple()],
        "lerobot": [PolicyFeatures(_image_keys(cameras))],
    }
    if form not in list(forms):
        raise ValueError(f"form is {form!r}. Choose from {list(forms)}.")
    return forms[form]


def _image_keys(cameras: Sequence[str]) -> list[str]:
    """`observation.images.top` for a camera of that name, or `top`, or `observations/images/top`."""
    short = [name.rpartition("/")[2] for name in cameras]
    names = short if len(set(short)) == len(short) else [name.replace("/", ".") for name in cameras]
    return [name if name.startswith("observation.image") else f"observation.images.{name}" for name in names]


class Unread(NamedTuple):
    """Frames that are yet to be read, so that they can go straight to their place among `images`."""

    camera: Camera
    rows: Ints


def leave_unread(camera: Any, rows: Ints, is_pad: Mask | None) -> Unread:
    return Unread(camera, rows)


def stacked(parts: Sequence[Any], return_uint8: bool) -> torch.Tensor:
    """`[B, K, 3, H, W]` from each camera's `Unread`, or from tensors that stand in for them."""
    if not isinstance(parts[0], Unread):
        return torch.stack(list(parts), dim=1)
    (_, *size), dtype = parts[0].camera.layout
    as_stored = return_uint8 and dtype == np.uint8
    images = empty((len(parts[0].rows), len(parts), 3, *size), dtype if as_stored else np.float32)
    for position, (camera, rows) in enumerate(parts):
        channels, place = camera.layout.shape[0], images[:, position]
        # Alpha is left out, and grey fills all three channels.
        colour = np.s_[:, : 1 if channels < 3 else 3]
        if not as_stored:
            to_float(camera.take(rows)[colour], out=place)
        elif channels == 3:
            camera.take(rows, out=place)
        else:
            place[...] = camera.take(rows)[colour]
    return torch.from_numpy(images)


def check_alike(cameras: Mapping[str, Camera]) -> None:
    if len(cameras) > 1 and len({(each.layout.shape[1:], each.layout.dtype) for each in cameras.values()}) > 1:
        forms = {name: f"{each.layout.dtype} {list(each.layout.shape)}" for name, each in cameras.items()}
        raise ValueError(
            f"ACT stacks its cameras, and these differ: {forms}. "
            "Open the table with one image_size, or choose other cameras."
        )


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


def compute_act_stats(table: FrameTable, *, state: Names, action: Names) -> Statistics:
    """The mean and std `[D]` of `qpos` and `action`, as the original ACT code has them.

    That is the sample standard deviation, raised to at least 0.01.
    """
    columns = [*as_names("state", state), *as_names("action", action)]
    measured = joined_stats(compute_stats(table, columns=columns, quantiles=(), ddof=1), state, action)
    return Statistics(
        {
            key: ColumnStats(stats.count, mean=stats.mean, std=np.maximum(stats.std, MIN_STD))
            for key, stats in measured.items()
        }
    )


def joined_stats(stats: Mapping[str, Any], state: Names, action: Names) -> Statistics:
    """Statistics of `qpos` and `action`, from those of their columns, of themselves, or ACT's four arrays."""
    known = Statistics.from_act(stats) if "qpos_mean" in stats else as_statistics(stats)
    joined = Statistics()
    for key, columns in (("qpos", as_names("state", state)), ("action", as_names("action", action))):
        by_column = key not in known or all(column in known for column in columns)
        joined[key] = known.joined(columns if by_column else key)
    return joined


class ActDataset(AnchoredDataset, FixedArguments):
    """One sample a frame: what the robot saw there, and its next `horizon` actions.

    A sample has `qpos [D]` and `action [H, D]`, float32, joined from the columns `state` and `action`;
    `is_pad [H]`, bool; `images [K, 3, h, w]` of `cameras`, float32 in [0, 1] or uint8; `episode_id` and
    `frame_index`; and both as the text `sample_id`. `cameras` defaults to all but depth, sorted by name.

    `stats` normalizes by `mode`, and None leaves the units as stored. Past an episode's end the last action
    repeats, or with `zero_padding` is zero before normalization. With `real_robot`, actions start at frame
    `max(0, t - 1)`. `image_transforms` then sees each camera's picture, and `adapter` the whole sample.
    Last, `form` may turn it into the original code's `"tuple"` or the features of `"lerobot"`.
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
        table, self.camera_names = _chosen_cameras(as_table(table, "ActDataset"), cameras)
        if image_transforms is not None and not self.camera_names:
            raise ValueError("image_transforms needs a camera, and there is none. Name cameras, or leave it out.")
        check_count("stride", stride)
        self.state = _vector_names(table, "state", state)
        self.action = _vector_names(table, "action", action)
        self.zero_padding, self.real_robot, self.return_uint8 = zero_padding, real_robot, return_uint8
        fields = [Field(name, gather=_as_vectors) for name in self.state]
        fields += [Field(name, gather=leave_unread) for name in self.camera_names]
        super().__init__(table, fields, Anchors.scheduled(table.episodes.lengths, stride))
        check_alike(self.cameras)
        self._actions = WindowReader(table, _action_fields(self.action, horizon))
        self.normalize = None
        if stats is not None:
            self.normalize = Normalize(joined_stats(stats, state, action), {"qpos": mode, "action": mode})
            # Statistics of another width are refused now, and not by the first read.
            self.normalize(self._vectors(self.reader.read(NO_ROWS, NO_ROWS), NO_ROWS, NO_ROWS))
        steps = (self.normalize, None if image_transforms is None else EachCamera(image_transforms), adapter)
        self._steps = (*(step for step in steps if step is not None), *form_steps(form, self.camera_names))
        self._fix_arguments(ActDataset, also=["normalize", "camera_names"])

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps

    def read(self, indices: Ints) -> Batch:
        episodes, positions = self.anchors.locate(indices)
        seen = self.reader.read(episodes, positions)
        pictures = [seen[name] for name in self.camera_names]
        images = stacked(pictures, self.return_uint8) if pictures else torch.empty(len(indices), 0, 3, 0, 0)
        return self._ids(episodes, positions) | self._vectors(seen, episodes, positions) | {"images": images}

    def _ids(self, episodes: Ints, positions: Ints) -> Batch:
        ids, frames = self.table.episodes.ids[episodes], self.table.episodes.first_steps[episodes] + positions
        return {
            "sample_id": [f"{id_}#{frame}" for id_, frame in zip(ids.tolist(), frames.tolist(), strict=True)],
            "episode_id": ids.tolist() if ids.dtype == object else torch.from_numpy(ids),
            "frame_index": torch.from_numpy(frames),
        }

    def _vectors(self, seen: Batch, episodes: Ints, positions: Ints) -> Batch:
        done = self._actions.read(episodes, np.maximum(positions - 1, 0) if self.real_robot else positions)
        action, is_pad = _joined(done, self.action), done["is_pad"]
        if self.zero_padding:
            action.numpy()[is_pad.numpy()] = 0
        return {"qpos": _joined(seen, self.state), "action": action, "is_pad": is_pad}


def _names_of_kind(table: Table, argument: str, given: Names, kind: str) -> tuple[str, ...]:
    names, fitting = as_names(argument, given), [name for name, found in table.kinds.items() if found == kind]
    if unfit := [name for name in names if name not in fitting]:
        raise ValueError(f"{argument} names {unfit}, which are not {kind} columns. Choose from {fitting}.")
    return names


def _vector_names(table: Table, argument: str, given: Names) -> tuple[str, ...]:
    names = _names_of_kind(table, argument, given, "numeric")
    if ragged := [name for name, column in table.open(names).items() if not is_dense(column)]:
        raise ValueError(f"{argument} names {ragged}, whose cells differ in length. Choose columns of one width.")
    return names


def _chosen_cameras(table: Table, given: Names | None) -> tuple[Table, tuple[str, ...]]:
    """Their names, and a view of `table` in which those that are plain binary are cameras too."""
    if given is None:
        if "camera" not in table.kinds.values():
            table = with_cameras(table, find_image_columns(table, table.kinds.keys() - {"task"}))
        every = table.open(sorted(name for name, kind in table.kinds.items() if kind == "camera"))
        return table, tuple(name for name, camera in every.items() if not getattr(camera, "is_depth", False))
    if not len(given):
        return table, ()
    table = with_named_images(table, as_names("cameras", given))
    return table, _names_of_kind(table, "cameras", given, "camera")


def _action_fields(names: Sequence[str], horizon: int) -> list[Field]:
    offsets = consecutive("horizon", horizon)
    return [Field(name, offsets, None if at else "is_pad", _as_vectors) for at, name in enumerate(names)]


def _as_vectors(column: Column, rows: Ints, is_pad: Mask | None) -> NDArray[np.float32]:
    values = np.asarray(column.take(rows), np.float32)
    return values.reshape(*rows.shape, math.prod(values.shape[rows.ndim :]))


def _joined(batch: Batch, names: Sequence[str]) -> torch.Tensor:
    parts = [batch[name] for name in names]
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1))
