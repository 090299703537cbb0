"""From a dataset's options to its fields: each column's offsets, and the gather that reads it."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from robowin.checks import as_column_dict, check_callable, check_flag
from robowin.datasets import reader
from robowin.datasets.deferred_cast import defer_casts
from robowin.datasets.reader import Field, Gather
from robowin.errors import Message, Option
from robowin.media.camera import Camera
from robowin.media.frames import to_float
from robowin.media.images import decode_image
from robowin.tables.columns import NO_ROWS, Column, is_dense, select_names
from robowin.tables.damage import NullableColumn
from robowin.tables.pictures import channels_first
from robowin.tables.table import Table, with_cameras
from robowin.transforms.base import Sample, Step
from robowin.transforms.tensors import images_to_tensor, to_tensor
from robowin.types import MASK_SUFFIX, SHARED_MASK, Ints
from robowin.windows import ANCHOR_ONLY, BOUNDARIES, DEFAULT_TOLERANCE_S, Bounds, offsets_from_size, parse_offsets

Transform = Callable[[list[Any]], Any]

# Casts to these cannot overflow or be refused, so they give the same from an array as from a list.
SAFE_DTYPES = (torch.float16, torch.float32, torch.float64)


class WindowOptions:
    """The options of `WindowDataset`, checked against a table's column names. `open_fields` makes fields of them.

    No column is opened before that, so a stream can size its buffers by `bounds` first.
    """

    def __init__(
        self,
        table: Table,
        *,
        columns: Iterable[str] | None = None,
        frame_offsets: Mapping[str, Iterable[int]] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        fps: float | None = None,
        tolerance_s: float | None = None,
        window_size: int | None = None,
        anchor_columns: Iterable[str] | None = None,
        tail: str | None = None,
        boundary: str | None = None,
        pad_values: Mapping[str, Any] | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Callable[[dict[str, Any]], Any] | None = None,
        return_uint8: bool = False,
    ) -> None:
        self._keys = (table.group_key, table.order_key)
        self._columns = _select_value_columns(table, columns)

        named = parse_windows(frame_offsets, delta_timestamps, fps, tolerance_s, window_size, table.fps)
        select_names("frame_offsets" if delta_timestamps is None else "delta_timestamps", named, self._columns)
        # With window_size, the columns share one window and one mask.
        self._shared_offsets = None if window_size is None else offsets_from_size("window_size", window_size)
        if self._shared_offsets is not None:
            unwindowed = select_names("anchor_columns", anchor_columns or (), self._columns)
            named = {name: self._shared_offsets for name in self._columns if name not in unwindowed}
        elif anchor_columns is not None or tail is not None:
            raise ValueError("anchor_columns and tail need window_size. Use frame_offsets and boundary without it.")
        self._offsets = {name: named.get(name, ANCHOR_ONLY) for name in self._columns}
        self.bounds = Bounds.of(self._offsets.values() if self._shared_offsets is None else [self._shared_offsets])
        self.boundary = _choose_boundary(boundary, tail)
        self._check_mask_names()

        self._pad_values = copy.deepcopy(_check_by_column("pad_values", pad_values, self._columns))
        if self._pad_values and self.boundary != "pad":
            raise ValueError(
                f'pad_values applies only with boundary="pad", and this is {self.boundary!r}. '
                "Give that, or leave pad_values out."
            )

        self._transforms = _check_by_column("column_transforms", column_transforms, self._columns)
        for name, transform in self._transforms.items():
            if not callable(transform):
                raise TypeError(f"column_transforms[{name!r}] must be callable, not {transform!r}.")
        check_callable("adapter", adapter)
        check_flag("return_uint8", return_uint8)
        self._adapter = adapter
        self._return_uint8 = return_uint8

    def open_fields(self, table: Table) -> tuple[Table, list[Field], list[Step]]:
        """Open the columns. Return the view of `table` to read, its fields, and the steps that follow a read."""
        decoded = [name for name, transform in self._transforms.items() if _find_keywords(transform, images_to_tensor)]
        table = with_cameras(table, decoded)
        if self._return_uint8:
            self._check_uint8_applies(table)

        fields = [Field(key) for key in self._keys]
        if self._shared_offsets is not None:
            # The shared mask needs a window even if every column is an anchor column, so it rides on a key.
            fields.insert(0, Field(self._keys[0], self._shared_offsets, SHARED_MASK, reader.no_values))
        per_sample = {}
        for name, column in table.open(self._columns).items():
            transform = self._transforms.get(name)
            if isinstance(column, NullableColumn) and (transform is None or _find_keywords(transform, to_tensor)):
                column.check(table.episodes.rows())
            if transform is None:
                gather: Gather | None = self._gather_default(name, column, self._return_uint8)
            else:
                gather = self._gather_transformed(name, column, transform)
            if gather is None:
                gather = self._gather_cells(name)
                per_sample[name] = self._transforms[name]
            fields.append(Field(name, self._offsets[name], self._name_mask(name), gather))

        steps = [TransformColumns(per_sample) if per_sample else None, self._adapter]
        return table, *defer_casts(fields, [step for step in steps if step is not None], table.open(self._columns))

    def _name_mask(self, column: str) -> str | None:
        return column + MASK_SUFFIX if self._shared_offsets is None else None

    def _check_mask_names(self) -> None:
        masks = {self._name_mask(column) or SHARED_MASK for column in self._columns}
        if clashes := sorted(masks.intersection([*self._keys, *self._columns])):
            cause = f"The padding masks {clashes} collide with columns."
            raise ValueError(Message(cause, " Leave those out of ", Option("columns"), "."))

    def _check_uint8_applies(self, table: Table) -> None:
        """Refuse `return_uint8` if `images_to_tensor` makes floats of every camera."""
        cameras = [name for name in self._columns if table.kinds[name] == "camera"]
        if not cameras or not self._transforms.keys() >= set(cameras):
            return
        calls = [_find_keywords(self._transforms[name], images_to_tensor) for name in cameras]
        if all(call and not call["return_uint8"] for call in calls):
            raise ValueError(
                f"return_uint8 does not reach {cameras}, which column_transforms decodes. "
                "Use partial(images_to_tensor, return_uint8=True) there."
            )

    def _gather_cells(self, name: str) -> Gather:
        return reader.PaddedCells(self._pad_values[name]) if name in self._pad_values else reader.as_cells

    def _gather_default(self, name: str, column: Column, return_uint8: bool) -> Gather:
        """Choose the gather for a column without a transform: pixels, a tensor of the stored dtype, or raw cells."""
        if isinstance(column, Camera):
            return self._add_padding(name, column, reader.as_uint8_pixels if return_uint8 else reader.as_float_pixels)
        if is_dense(column):
            return self._add_padding(name, column, reader.as_stored)
        return self._gather_cells(name)

    def _gather_transformed(self, name: str, column: Column, transform: Transform) -> Gather | None:
        """Choose a gather that does a whole batch's `images_to_tensor` or `to_tensor`.

        Returns None if `transform` must see each sample. It also judges a pad value that does not fit the column.
        """
        if (keywords := _find_keywords(transform, images_to_tensor)) is not None:
            check_flag("return_uint8", keywords["return_uint8"])
            with suppress(OSError, ValueError):
                return self._gather_images(name, column, transform, keywords["return_uint8"])
        elif (keywords := _find_keywords(transform, to_tensor)) is not None:
            with suppress(ValueError):
                return self._gather_numbers(name, column, keywords["dtype"])
        return None

    def _gather_images(self, name: str, column: Column, transform: Transform, return_uint8: bool) -> Gather | None:
        if not isinstance(column, Camera):
            return None
        pixels = self._gather_default(name, column, return_uint8)
        if column.adjustments or column.source.cells(NO_ROWS) is None:
            return pixels
        return reader.WithPlainFallback(pixels, self._gather_cells(name), transform)

    def _gather_numbers(self, name: str, column: Column, dtype: torch.dtype | None) -> Gather | None:
        stored = None if isinstance(column, Camera) else column.take(NO_ROWS)
        if not isinstance(stored, np.ndarray) or stored.dtype == np.uint64:
            return None
        inferred = torch.as_tensor(stored.dtype.type(0).item()).dtype
        if dtype not in (None, inferred, *SAFE_DTYPES):
            return None
        return self._add_padding(name, column, reader.AsDtype(dtype or inferred))

    def _add_padding(self, name: str, column: Column, gather: Gather) -> Gather:
        """Wrap a gather of tensors so that it pads with the column's pad value, if it has one."""
        if name not in self._pad_values:
            return gather
        cell = self._pad_values[name]
        like = gather(column, NO_ROWS, None).numpy()
        try:
            value = _make_pad_frame(cell, column, like.dtype) if isinstance(column, Camera) else cell
            return reader.PaddedTensor(gather, _fit_cell(value, like.shape[1:], like.dtype))
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"pad_values[{name!r}] does not fit that column's {like.dtype} cells of shape "
                f"{list(like.shape[1:])}: {error}. Give a cell like the stored ones."
            ) from error


@dataclass(frozen=True)
class TransformColumns:
    """The step that runs each column's callable on one sample's list of cells."""

    transforms: Mapping[str, Transform]

    def __call__(self, sample: Sample) -> Sample:
        return sample | {name: transform(sample[name]) for name, transform in self.transforms.items()}


def parse_windows(
    frame_offsets: Mapping[str, Iterable[int]] | None,
    delta_timestamps: Mapping[str, Iterable[float]] | None,
    fps: float | None,
    tolerance_s: float | None,
    window_size: int | None = None,
    table_fps: float | None = None,
) -> dict[str, Ints]:
    """Check that windows are given in one form only, and return the offsets of the columns that it names."""
    if sum(form is not None for form in (frame_offsets, delta_timestamps, window_size)) > 1:
        raise ValueError("Give only one of frame_offsets, delta_timestamps and window_size.")
    if delta_timestamps is None and (fps is not None or tolerance_s is not None):
        arguments = Message(Option("fps"), " and ", Option("tolerance_s"))
        raise ValueError(Message(arguments, " apply only to delta_timestamps. Give that, or leave them out."))
    return parse_offsets(
        frame_offsets,
        delta_timestamps,
        table_fps if fps is None else fps,
        DEFAULT_TOLERANCE_S if tolerance_s is None else tolerance_s,
    )


def _select_value_columns(table: Table, columns: Iterable[str] | None) -> list[str]:
    names = table.column_names if columns is None else select_names("columns", columns, table.column_names)
    keys = (table.group_key, table.order_key)
    values = [name for name in dict.fromkeys(names) if name not in keys]
    if not values:
        raise ValueError(Message(Option("columns"), f" must name at least one column besides the keys {keys}."))
    return values


def _check_by_column(argument: str, given: Mapping[str, Any] | None, columns: Sequence[str]) -> dict[str, Any]:
    """Copy a mapping, whose keys must be among `columns`."""
    values = as_column_dict(argument, given)
    select_names(argument, values, columns)
    return values


def _choose_boundary(boundary: str | None, tail: str | None) -> str:
    if boundary is not None and tail is not None:
        raise ValueError("tail is another name for boundary. Give one of them, not both.")
    policy = boundary if tail is None else tail
    if policy is not None and policy not in BOUNDARIES:
        raise ValueError(f"{'boundary' if tail is None else 'tail'} must be one of {BOUNDARIES}, not {policy!r}.")
    return policy or "drop"


def _find_keywords(transform: Any, function: Callable[..., Any]) -> dict[str, Any] | None:
    """Return the arguments with which `transform` calls `function`, bare or in a `partial`. None if it is another."""
    bound = transform if type(transform) is partial else partial(transform)
    if bound.func is not function or bound.args:
        return None
    call = inspect.signature(function).bind([], **bound.keywords)
    call.apply_defaults()
    return call.arguments


def _make_pad_frame(cell: Any, camera: Camera, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Turn an encoded image, an array or one stored pixel value into a frame of `camera`, for a batch of `dtype`."""
    frame = decode_image(bytes(cell)) if isinstance(cell, bytes | bytearray | memoryview) else np.asarray(cell)
    stored = camera.source.layout
    if frame.shape not in (stored.shape, ()):
        frame = channels_first(frame)
    frame = _fit_cell(frame, stored.shape, stored.dtype)
    for adjust in camera.adjustments:
        frame = adjust(frame)
    return frame if dtype == np.uint8 else to_float(frame)


def _fit_cell(cell: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Broadcast `cell` to `shape` and cast it to `dtype`. Raises if that would change a whole number."""
    given = np.asarray(cell)
    if given.dtype.kind not in "biuf" or given.shape not in (shape, ()):
        raise ValueError(f"it is {given.dtype} of shape {list(given.shape)}")
    with np.errstate(invalid="ignore"):
        value = np.broadcast_to(given, shape).astype(dtype, order="C")
    if dtype.kind != "f" and (value != given).any():
        raise ValueError(f"{cell!r} would be changed by the cast")
    return value
