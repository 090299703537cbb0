"""Any table as the samples that ACT trains on."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from robowin.act.forms import form_steps
from robowin.act.images import EachCamera, check_alike, leave_unread, stacked
from robowin.act.statistics import joined_stats
from robowin.checks import FixedArguments, check_callable, check_count, check_flag
from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.reader import Field, WindowReader
from robowin.datasets.window_spec import consecutive
from robowin.tables.columns import NO_ROWS, Column, is_dense
from robowin.tables.table import FrameTable, Table, as_table
from robowin.tables.views import unnamed_images, with_cameras, with_named_images
from robowin.transforms.batching import Batch, Step
from robowin.transforms.names import Names, as_names
from robowin.transforms.normalize import Normalize
from robowin.windows.anchors import Anchors
from robowin.windows.planner import Ints, Mask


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
            table = with_cameras(table, unnamed_images(table, table.kinds.keys() - {"task"}))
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
