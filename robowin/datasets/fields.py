"""From a dataset's options to the fields that it reads."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.checks import check_callable, check_count, check_flag
from robowin.datasets import reader
from robowin.datasets.reader import Field, Gather, no_values
from robowin.media.camera import Camera
from robowin.media.frames import to_float
from robowin.media.images import decode_image
from robowin.tables.arrow_types import channels_first
from robowin.tables.columns import NO_ROWS, Column, is_dense, select_names
from robowin.tables.damage import FlawedColumn
from robowin.tables.table import Table, with_cameras
from robowin.transforms.base import Sample, Step
from robowin.transforms.tensors import images_to_tensor, to_tensor
from robowin.types import MASK_SUFFIX, SHARED_MASK, Ints
from robowin.windows import (
    DEFAULT_TOLERANCE_S,
    MAX_WINDOW,
    Anchors,
    Episodes,
    check_fps,
    check_tolerance,
    offsets_from_frames,
    offsets_from_seconds,
)

BOUNDARIES = ("drop", "pad", "error")

Transform = Callable[[list[Any]], Any]

# Casts to these cannot overflow or be refused, so they give the same from an array as from a list.
SAFE_DTYPES = (torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True, eq=False)
class WindowSpec:
    """Each column's `offsets`, and the `boundary` policy. `horizon` is set when they share one mask."""

    offsets: dict[str, Ints]
    boundary: str
    horizon: Ints | None = None

    @classmethod
    def parse(
        cls,
        columns: Sequence[str],
        table_fps: float | None,
        *,
        frame_offsets: Mapping[str, Iterable[int]] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        fps: float | None = None,
        tolerance_s: float | None = None,
        window_size: int | None = None,
        anchor_columns: Iterable[str] | None = None,
        tail: str | None = None,
        boundary: str | None = None,
    ) -> Self:
        if sum(form is not None for form in (frame_offsets, delta_timestamps, window_size)) > 1:
            raise ValueError("Give only one of frame_offsets, delta_timestamps and window_size.")
        if delta_timestamps is None and (fps is not None or tolerance_s is not None):
            raise ValueError("fps and tolerance_s apply only to delta_timestamps. Give that, or leave them out.")
        if window_size is None and (anchor_columns is not None or tail is not None):
            raise ValueError("anchor_columns and tail need window_size. Use frame_offsets and boundary without it.")
        horizon = None if window_size is None else consecutive("window_size", window_size)
        if horizon is not None:
            still = select_names("anchor_columns", anchor_columns or (), columns)
            named = {name: horizon for name in columns if name not in still}
        elif delta_timestamps is not None:
            seconds = by_column("delta_timestamps", delta_timestamps, columns)
            named = _from_seconds(seconds, table_fps if fps is None else fps, tolerance_s)
        else:
            frames = by_column("frame_offsets", frame_offsets, columns)
            named = {name: offsets_from_frames(name, given) for name, given in frames.items()}
        offsets = {name: named.get(name, np.zeros(1, np.int64)) for name in columns}
        return cls(offsets, _boundary(boundary, tail), horizon)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest offset and the highest."""
        reach = np.concatenate([*self.offsets.values()]) if self.horizon is None else self.horizon
        return int(reach.min()), int(reach.max())

    def mask(self, column: str) -> str | None:
        return column + MASK_SUFFIX if self.horizon is None else None

    def check_masks(self, outputs: Sequence[str]) -> None:
        masks = {self.mask(column) or SHARED_MASK for column in self.offsets}
        if clashes := sorted(masks.intersection(outputs)):
            raise ValueError(f"The padding masks {clashes} collide with columns. Leave those out of columns.")

    def anchors(self, episodes: Episodes, stride: int) -> Anchors:
        check_count("stride", stride)
        low, high = self.bounds
        if self.boundary == "error":
            _refuse_incomplete(episodes, stride, low, high)
        before, after = (max(-low, 0), max(high, 0)) if self.boundary == "drop" else (0, 0)
        anchors = Anchors.scheduled(episodes.lengths, stride, before, after)
        if not len(anchors):
            reason = f'no anchor has room for offsets [{low}, {high}]. boundary="pad" keeps every anchor'
            warnings.warn(
                f"The dataset is empty: {reason if len(episodes) else 'the table has no rows'}.", stacklevel=3
            )
        return anchors


def by_column(argument: str, given: Mapping[str, Any] | None, columns: Sequence[str]) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a mapping from column names, not {given!r}.")
    select_names(argument, given or (), columns)
    return dict(given or {})


def consecutive(argument: str, length: int) -> Ints:
    """The offsets 0 to `length - 1`."""
    check_count(argument, length)
    if length > MAX_WINDOW:
        raise ValueError(f"{argument} is {length:,}, and the limit is {MAX_WINDOW:,}.")
    return np.arange(length)


def _from_seconds(seconds: Mapping[str, Any], fps: float | None, tolerance_s: float | None) -> dict[str, Ints]:
    if fps is None:
        raise ValueError("delta_timestamps needs a frame rate, and the table knows none. Pass fps.")
    tolerance_s = DEFAULT_TOLERANCE_S if tolerance_s is None else tolerance_s
    check_fps(fps)
    check_tolerance(tolerance_s)
    return {name: offsets_from_seconds(name, given, fps, tolerance_s) for name, given in seconds.items()}


def _boundary(boundary: str | None, tail: str | None) -> str:
    if boundary is not None and tail is not None:
        raise ValueError("tail is another name for boundary. Give one of them, not both.")
    argument, policy = ("boundary", boundary) if tail is None else ("tail", tail)
    if policy is not None and policy not in BOUNDARIES:
        raise ValueError(f"{argument} must be one of {BOUNDARIES}, not {policy!r}.")
    return policy or "drop"


def _refuse_incomplete(episodes: Episodes, stride: int, low: int, high: int) -> None:
    # Each episode's first scheduled position whose window would leave it.
    firsts = -(-np.maximum(episodes.lengths - high, 0) // stride) * stride * (low >= 0)
    for episode in np.flatnonzero(firsts < episodes.lengths)[:1]:
        raise ValueError(
            f"Group {episodes.ids[episode]} has an incomplete window at anchor "
            f"{episodes.first_steps[episode] + firsts[episode]}: offsets [{low}, {high}] leave its "
            f'{episodes.lengths[episode]} frames. Use boundary="pad" or "drop".'
        )


@dataclass(frozen=True)
class TransformColumns:
    """Runs each column's callable on one sample's list of cells."""

    transforms: Mapping[str, Transform]

    def __call__(self, sample: Sample) -> Sample:
        return sample | {name: transform(sample[name]) for name, transform in self.transforms.items()}


@dataclass(frozen=True, eq=False)
class Presentation:
    """How to read the `column` called `name`. `padding` holds its constant cell, if it has one."""

    name: str
    column: Column
    padding: tuple[Any, ...]

    def raw(self) -> Gather:
        return reader.PaddedCells(*self.padding) if self.padding else reader.as_cells

    def default(self, return_uint8: bool) -> Gather:
        if isinstance(self.column, Camera):
            return self._padded(reader.as_uint8_pixels if return_uint8 else reader.as_float_pixels)
        return self._padded(reader.as_stored) if is_dense(self.column) else self.raw()

    def batched(self, transform: Transform) -> Gather | None:
        """A gather that gives what one of our two transforms would, or None if it must see each sample."""
        if (options := keywords_of(transform, images_to_tensor)) is not None:
            check_flag("return_uint8", options["return_uint8"])
            with suppress(OSError, ValueError):  # An odd pad value is for the transform to judge.
                return self._images(transform, options["return_uint8"])
        elif (options := keywords_of(transform, to_tensor)) is not None:
            with suppress(ValueError):
                return self._numbers(options["dtype"])
        return None

    def _images(self, transform: Transform, return_uint8: bool) -> Gather | None:
        if not isinstance(self.column, Camera):
            return None
        pixels = self.default(return_uint8)
        if self.column.adjustments or self.column.source.cells(NO_ROWS) is None:
            return pixels
        return reader.WithPlainFallback(pixels, self.raw(), transform)

    def _numbers(self, dtype: torch.dtype | None) -> Gather | None:
        stored = None if isinstance(self.column, Camera) else self.column.take(NO_ROWS)
        if not isinstance(stored, np.ndarray) or stored.dtype == np.uint64:
            return None
        inferred = torch.as_tensor(stored.dtype.type(0).item()).dtype
        return self._padded(reader.AsDtype(dtype or inferred)) if dtype in (None, inferred, *SAFE_DTYPES) else None

    def _padded(self, gather: Gather) -> Gather:
        if not self.padding:
            return gather
        (cell,), like = self.padding, gather(self.column, NO_ROWS, None).numpy()
        try:
            value = _pad_frame(cell, self.column, like) if isinstance(self.column, Camera) else cell
            return reader.PaddedTensor(gather, _fitted(value, like.shape[1:], like.dtype))
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"pad_values[{self.name!r}] does not fit that column's {like.dtype} cells of shape "
                f"{list(like.shape[1:])}: {error}. Give a cell like the stored ones."
            ) from error


def keywords_of(transform: Any, function: Callable[..., Any]) -> dict[str, Any] | None:
    """The options with which `transform` calls `function`, bare or in a `partial`. None if it is another."""
    bound = transform if type(transform) is partial else partial(transform)
    if bound.func is not function or bound.args:
        return None
    call = inspect.signature(function).bind([], **bound.keywords)
    call.apply_defaults()
    return call.arguments


def _pad_frame(cell: Any, camera: Camera, like: NDArray[Any]) -> NDArray[Any]:
    """An encoded image, an array or one stored pixel value, as `camera` would give it in a batch `like` this."""
    frame = decode_image(bytes(cell)) if isinstance(cell, bytes | bytearray | memoryview) else np.asarray(cell)
    shape, dtype = camera.source.layout
    frame = _fitted(frame if frame.shape in (shape, ()) else channels_first(frame), shape, dtype)
    for adjust in camera.adjustments:
        frame = adjust(frame)
    return frame if like.dtype == np.uint8 else to_float(frame)


def _fitted(cell: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    given = np.asarray(cell)
    if given.dtype.kind not in "biuf" or given.shape not in (shape, ()):
        raise ValueError(f"it is {given.dtype} of shape {list(given.shape)}")
    with np.errstate(invalid="ignore"):
        value = np.broadcast_to(given, shape).astype(dtype, order="C")
    if dtype.kind != "f" and (value != given).any():
        raise ValueError(f"{cell!r} would be changed by the cast")
    return value


class Recipe:
    """`WindowDataset`'s options, checked against a table's column names. `windows` go to `WindowSpec.parse`."""

    def __init__(
        self,
        table: Table,
        *,
        columns: Iterable[str] | None = None,
        pad_values: Mapping[str, Any] | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Callable[[dict[str, Any]], Any] | None = None,
        return_uint8: bool = False,
        **windows: Any,
    ) -> None:
        self.keys = (table.group_key, table.order_key)
        self.columns = _value_columns(table, columns)
        self.spec = WindowSpec.parse(self.columns, table.fps, **windows)
        self.spec.check_masks([*self.keys, *self.columns])
        self._pads = copy.deepcopy(by_column("pad_values", pad_values, self.columns))
        if self._pads and self.spec.boundary != "pad":
            raise ValueError(
                f'pad_values applies only with boundary="pad", and this is {self.spec.boundary!r}. '
                "Give that, or leave pad_values out."
            )
        self._transforms = by_column("column_transforms", column_transforms, self.columns)
        _check_callables(self._transforms, adapter)
        check_flag("return_uint8", return_uint8)
        self._adapter, self._return_uint8 = adapter, return_uint8

    def bind(self, table: Table) -> tuple[Table, list[Field], list[Step]]:
        """Opens the columns. Gives the view of `table` to read, the fields, and the steps that follow the read."""
        decoded = [name for name, transform in self._transforms.items() if keywords_of(transform, images_to_tensor)]
        table = with_cameras(table, decoded)
        if self._return_uint8:
            self._check_uint8_applies(table)
        fields, by_sample = self._key_fields(), {}
        for name, column in table.open(self.columns).items():
            transform = self._transforms.get(name)
            if isinstance(column, FlawedColumn) and (transform is None or keywords_of(transform, to_tensor)):
                column.check(table.episodes.rows())
            forms = Presentation(name, column, (self._pads[name],) if name in self._pads else ())
            gather = forms.default(self._return_uint8) if transform is None else forms.batched(transform)
            if gather is None:
                gather, by_sample[name] = forms.raw(), self._transforms[name]
            fields.append(Field(name, self.spec.offsets[name], self.spec.mask(name), gather))
        steps = [TransformColumns(by_sample) if by_sample else None, self._adapter]
        return table, fields, [step for step in steps if step is not None]

    def _check_uint8_applies(self, table: Table) -> None:
        """Refuse `return_uint8` if `images_to_tensor` makes floats of every camera."""
        cameras = [name for name in self.columns if table.kinds[name] == "camera"]
        calls = [name in self._transforms and keywords_of(self._transforms[name], images_to_tensor) for name in cameras]
        if cameras and all(call and not call["return_uint8"] for call in calls):
            raise ValueError(
                f"return_uint8 does not reach {cameras}, which column_transforms decodes. "
                "Use partial(images_to_tensor, return_uint8=True) there."
            )

    def _key_fields(self) -> list[Field]:
        # The shared mask needs a window even if every column is an anchor column, so it rides on a key.
        shared = [] if self.spec.horizon is None else [Field(self.keys[0], self.spec.horizon, SHARED_MASK, no_values)]
        return [*shared, *map(Field, self.keys)]


def _value_columns(table: Table, columns: Iterable[str] | None) -> list[str]:
    names = table.column_names if columns is None else select_names("columns", columns, table.column_names)
    keys = (table.group_key, table.order_key)
    if not (values := [name for name in dict.fromkeys(names) if name not in keys]):
        raise ValueError(f"columns must name at least one column besides the keys {keys}.")
    return values


def _check_callables(transforms: Mapping[str, Any], adapter: Any) -> None:
    for name, transform in transforms.items():
        if not callable(transform):
            raise TypeError(f"column_transforms[{name!r}] must be callable, not {transform!r}.")
    check_callable("adapter", adapter)
