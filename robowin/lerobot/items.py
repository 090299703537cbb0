"""Builds LeRobot's features and items from a table: the fields to read, and the step that transforms images."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from robowin.datasets.deferred_cast import insert_cast
from robowin.datasets.reader import Field, Gather, WindowReader, as_float_pixels, as_stored
from robowin.formats.lerobot.columns import RaggedColumn
from robowin.formats.lerobot.info import Feature
from robowin.lerobot.metadata import LANGUAGE_COLUMNS
from robowin.media.camera import Camera, CameraOptions
from robowin.media.frames import PICTURE_CHANNELS
from robowin.media.resize import Resize
from robowin.tables.columns import Column, is_dense, nest_like
from robowin.tables.table import Table
from robowin.transforms.base import Batch, BatchStep, Sample, Step
from robowin.types import MASK_SUFFIX, Ints, Mask

ITEM_DTYPES = {"f": "float32", "i": "int64", "u": "int64", "b": "bool"}


def describe_served_features(
    declared: Mapping[str, Feature], table: Table, camera_options: CameraOptions
) -> dict[str, Feature]:
    """Copy the features that the table has, with the shapes of its vectors and the sizes of its resized cameras."""
    features = {name: dict(feature) for name, feature in declared.items() if name in table.kinds}
    for name, column in table.open(features).items():
        if table.kinds[name] == "numeric" and is_dense(column):
            _set_shape(features[name], np.shape(column.take(np.zeros(1, np.int64)))[1:] or (1,))
        elif table.kinds[name] == "camera" and (resize := camera_options.resize(name)):
            _set_image_size(features[name], resize)
    return features


def make_item_fields(
    table: Table, features: Mapping[str, Feature], windows: Mapping[str, Ints], return_uint8: bool
) -> list[Field]:
    """Make a field for every column, with its window, that reads it in LeRobot's shape and dtype."""
    fields = []
    for name, column in table.open(table.column_names).items():
        is_video = features.get(name, {}).get("dtype") == "video"
        gather = _choose_gather(name, column, table.kinds[name], return_uint8 and is_video)
        if gather is _gather_numbers and table.storage.metadata.is_lance:
            gather = as_stored  # LeRobot's Lance reader keeps the stored dtypes.
        offsets = windows.get(name)
        if is_video and offsets is not None and len(offsets) == 1:
            gather = _GatherOneFrame(gather)
        fields.append(Field(name, offsets, None if offsets is None else name + MASK_SUFFIX, gather))
    return fields


def add_image_transforms(
    reader: WindowReader, transform: Callable[[torch.Tensor], Any] | None
) -> tuple[WindowReader, tuple[Step, ...]]:
    """Return the reader and the steps that run `transform` on every camera but those of depth.

    Where it begins with our augmentations, cameras that are served as floats are read as uint8, and cast after those.
    """
    if transform is not None and not callable(transform):
        raise TypeError(f"image_transforms must be callable or None, not {transform!r}.")
    with_cast = None if transform is None else insert_cast(transform)
    transforms = {}
    fields = []
    for field in reader.fields:
        gather = field.gather.usual if isinstance(field.gather, _GatherBeforeCast) else field.gather
        camera = reader.cameras.get(field.column)
        if transform is not None and camera is not None and not camera.is_depth:
            transforms[field.column] = transform
            if with_cast and camera.layout.dtype == np.uint8 and gather in _UINT8_GATHERS:
                transforms[field.column] = with_cast
                gather = _GatherBeforeCast(gather)
        fields.append(field if gather is field.gather else replace(field, gather=gather))
    if tuple(fields) != reader.fields:
        reader = WindowReader(reader.table, fields)
    step_type = _BatchedCameraStep if isinstance(transform, BatchStep) else _CameraStep
    return reader, (step_type(transforms),) if transforms else ()


def list_ragged_names(columns: Mapping[str, Column]) -> list[str]:
    """List the numeric columns whose cells differ in shape."""
    return [name for name, column in columns.items() if isinstance(column, RaggedColumn)]


def parse_tool_calls(utterances: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """Parse, in place, the tool calls of a language cell, which are stored as JSON text."""
    for utterance in utterances or ():
        if calls := utterance.get("tool_calls"):
            utterance["tool_calls"] = list(map(_parse_json, calls))
    return utterances


def _set_shape(feature: Feature, shape: tuple[int, ...]) -> None:
    if shape != (feature["shape"] or (1,)):
        feature["names"] = None
    feature["shape"] = shape


def _set_image_size(feature: Feature, resize: Resize) -> None:
    shape = list(feature["shape"] or [3])
    size = (resize.height, resize.width)
    channels_first = shape[0] in PICTURE_CHANNELS and shape[-1] not in PICTURE_CHANNELS
    if channels_first:
        feature["shape"] = (shape[0], *size)
    else:
        feature["shape"] = (*size, shape[2] if len(shape) > 2 else 3)
    if isinstance(info := feature.get("info"), dict):
        sides = {"video.height": resize.height, "video.width": resize.width}
        feature["info"] = {key: sides.get(key, value) for key, value in info.items()}


def _choose_gather(name: str, column: Column, kind: str, keeps_uint8: bool) -> Gather:
    if isinstance(column, Camera):
        return as_stored if keeps_uint8 else as_float_pixels
    if isinstance(column, RaggedColumn):
        return _gather_ragged
    if kind == "cells":
        return _gather_language if name in LANGUAGE_COLUMNS else as_stored
    stored = np.asarray(column.take(np.zeros(1, np.int64))).dtype
    return as_stored if stored.name in ITEM_DTYPES.values() else _gather_numbers


def _gather_numbers(column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Read floats as float32 and integers as int64."""
    values = np.asarray(column.take(rows))
    return torch.from_numpy(values.astype(ITEM_DTYPES[values.dtype.kind], copy=False))


def _gather_ragged(column: Any, rows: Ints, is_pad: Mask | None) -> list[Any]:
    """Read a tensor for each sample. A window whose cells differ in shape is a list of tensors."""
    dtype = ITEM_DTYPES[column.dtype.kind]
    cells = [torch.from_numpy(array.astype(dtype, copy=False)) for array in column.arrays(rows.ravel())]
    if rows.ndim == 1:
        return cells
    windows = nest_like(rows, cells)
    return [torch.stack(window) if len({cell.shape for cell in window}) == 1 else window for window in windows]


def _gather_language(column: Column, rows: Ints, is_pad: Mask | None) -> list[Any]:
    return nest_like(rows, list(map(parse_tool_calls, column.cells(rows.ravel()))))


def _parse_json(call: Any) -> Any:
    try:
        return json.loads(call)
    except (TypeError, ValueError):
        return call


@dataclass(frozen=True)
class _GatherOneFrame:
    """Reads a video window of one frame as `[C, H, W]`, without a time axis, as LeRobot does."""

    gather: Gather

    def __call__(self, column: Column, rows: Ints, is_pad: Mask | None) -> Any:
        return self.gather(column, rows[:, 0], None)


# For each gather of float pixels, the one that leaves out the cast.
_UINT8_GATHERS: dict[Gather, Gather] = {
    as_float_pixels: as_stored,
    _GatherOneFrame(as_float_pixels): _GatherOneFrame(as_stored),
}


@dataclass(frozen=True)
class _GatherBeforeCast:
    """Reads as uint8 what `usual` reads as floats, for a step that casts it later."""

    usual: Gather

    def __call__(self, column: Column, rows: Ints, is_pad: Mask | None) -> Any:
        # No step runs on an empty batch.
        gather = _UINT8_GATHERS[self.usual] if rows.size else self.usual
        return gather(column, rows, is_pad)


@dataclass(frozen=True)
class _CameraStep:
    """Runs each camera's transform in turn, on a sample's whole window."""

    transforms: Mapping[str, Any]

    def __call__(self, sample: Sample) -> Sample:
        return sample | {name: transform(sample[name]) for name, transform in self._list_applicable(sample)}

    def _list_applicable(self, values: dict[str, Any]) -> list[tuple[str, Any]]:
        # An empty batch has no pixels, and nor does one that is read only to measure its numbers.
        return [(name, transform) for name, transform in self.transforms.items() if values[name].numel()]


class _BatchedCameraStep(_CameraStep):
    """The same for transforms that can take a whole batch."""

    def apply_batch(self, batch: Batch) -> Batch:
        return batch | {name: transform.apply_batch(batch[name]) for name, transform in self._list_applicable(batch)}
