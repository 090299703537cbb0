"""LeRobot's features and items, as fields of the one read path."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from robowin.datasets.reader import Field, Gather, as_float_pixels, as_stored
from robowin.formats.lerobot.columns import RaggedColumn
from robowin.formats.lerobot.info import Feature
from robowin.lerobot.metadata import LANGUAGE_COLUMNS
from robowin.media.camera import Camera, CameraOptions
from robowin.media.frames import PICTURE_CHANNELS
from robowin.media.resize import Resize
from robowin.tables.columns import Column, is_dense, nest_like
from robowin.tables.table import Table
from robowin.transforms.base import Batch, Sample, Step
from robowin.types import Ints, Mask

ITEM_DTYPES = {"f": "float32", "i": "int64", "u": "int64", "b": "bool"}


def served_features(declared: Mapping[str, Feature], table: Table, cameras: CameraOptions) -> dict[str, Feature]:
    """Those that the table has, with the shapes of its vectors and the sizes of its resized cameras."""
    features = {name: dict(feature) for name, feature in declared.items() if name in table.kinds}
    for name, column in table.open(features).items():
        if table.kinds[name] == "numeric" and is_dense(column):
            _reshape(features[name], np.shape(column.take(np.zeros(1, np.int64)))[1:] or (1,))
        elif table.kinds[name] == "camera" and (resize := cameras.resize(name)):
            _resize(features[name], resize)
    return features


def _reshape(feature: Feature, shape: tuple[int, ...]) -> None:
    if shape != (feature["shape"] or (1,)):
        feature["names"] = None
    feature["shape"] = shape


def _resize(feature: Feature, resize: Resize) -> None:
    shape, size = list(feature["shape"] or [3]), (resize.height, resize.width)
    channels_first = shape[0] in PICTURE_CHANNELS and shape[-1] not in PICTURE_CHANNELS
    feature["shape"] = (shape[0], *size) if channels_first else (*size, shape[2] if len(shape) > 2 else 3)
    if isinstance(info := feature.get("info"), dict):
        sides = {"video.height": resize.height, "video.width": resize.width}
        feature["info"] = {key: sides.get(key, value) for key, value in info.items()}


def item_fields(
    table: Table, features: Mapping[str, Feature], windows: Mapping[str, Ints], return_uint8: bool
) -> list[Field]:
    fields = []
    for name, column in table.open(table.column_names).items():
        is_video = features.get(name, {}).get("dtype") == "video"
        gather = _gather(name, column, table.kinds[name], return_uint8 and is_video)
        offsets = windows.get(name)
        if is_video and offsets is not None and len(offsets) == 1:
            gather = WithoutTimeAxis(gather)
        fields.append(Field(name, offsets, None if offsets is None else f"{name}_is_pad", gather))
    return fields


def as_item_numbers(column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Floats as float32 and integers as int64."""
    values = np.asarray(column.take(rows))
    return torch.from_numpy(values.astype(ITEM_DTYPES[values.dtype.kind], copy=False))


def as_ragged_numbers(column: Any, rows: Ints, is_pad: Mask | None) -> list[Any]:
    """A tensor for each sample. A window whose cells differ in shape is a list of tensors."""
    dtype = ITEM_DTYPES[column.dtype.kind]
    cells = [torch.from_numpy(array.astype(dtype, copy=False)) for array in column.arrays(rows.ravel())]
    if rows.ndim == 1:
        return cells
    windows = nest_like(rows, cells)
    return [torch.stack(window) if len({cell.shape for cell in window}) == 1 else window for window in windows]


def ragged_names(columns: Mapping[str, Column]) -> list[str]:
    return [name for name, column in columns.items() if isinstance(column, RaggedColumn)]


def as_language(column: Column, rows: Ints, is_pad: Mask | None) -> list[Any]:
    return nest_like(rows, list(map(with_parsed_calls, column.cells(rows.ravel()))))


def with_parsed_calls(utterances: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """A language cell with its tool calls, which are stored as JSON text, as values."""
    for utterance in utterances or ():
        if calls := utterance.get("tool_calls"):
            utterance["tool_calls"] = list(map(_parsed, calls))
    return utterances


@dataclass(frozen=True)
class WithoutTimeAxis:
    """LeRobot gives a video window of one frame as `[C, H, W]`."""

    gather: Gather

    def __call__(self, column: Column, rows: Ints, is_pad: Mask | None) -> Any:
        return self.gather(column, rows[:, 0], None)


@dataclass(frozen=True)
class OnCameras:
    """Runs `transform` on each camera of a sample in turn, on its whole window."""

    transform: Callable[[torch.Tensor], Any]
    cameras: tuple[str, ...]

    def __call__(self, sample: Sample) -> Sample:
        return self._applied(self.transform, sample)

    def _applied(self, transform: Callable[[torch.Tensor], Any], values: dict[str, Any]) -> dict[str, Any]:
        # An empty batch has no pixels, and nor does one that is read only to measure its numbers.
        return values | {name: transform(values[name]) for name in self.cameras if values[name].numel()}


class OnBatchedCameras(OnCameras):
    """The same for a transform that can take a whole batch."""

    def apply_batch(self, batch: Batch) -> Batch:
        return self._applied(self.transform.apply_batch, batch)  # type: ignore[attr-defined]


def camera_steps(transform: Callable[[torch.Tensor], Any] | None, cameras: Mapping[str, Camera]) -> tuple[Step, ...]:
    """The step, if any is needed, that runs `transform` on every camera but those of depth."""
    if transform is not None and not callable(transform):
        raise TypeError(f"image_transforms must be callable or None, not {transform!r}.")
    names = tuple(name for name, camera in cameras.items() if not camera.is_depth)
    if transform is None or not names:
        return ()
    return ((OnBatchedCameras if hasattr(transform, "apply_batch") else OnCameras)(transform, names),)


def _gather(name: str, column: Column, kind: str, keeps_uint8: bool) -> Gather:
    if isinstance(column, Camera):
        return as_stored if keeps_uint8 else as_float_pixels
    if isinstance(column, RaggedColumn):
        return as_ragged_numbers
    if kind == "cells":
        return as_language if name in LANGUAGE_COLUMNS else as_stored
    stored = np.asarray(column.take(np.zeros(1, np.int64))).dtype
    return as_stored if stored.name in ITEM_DTYPES.values() else as_item_numbers


def _parsed(call: Any) -> Any:
    try:
        return json.loads(call)
    except (TypeError, ValueError):
        return call
