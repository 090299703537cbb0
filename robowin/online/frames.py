"""Frames that arrive from a robot: `Schema` checks each against the first, and tracks store them as a table."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.media.camera import CameraOptions, looks_like_depth, looks_like_labels
from robowin.media.images import ImageSource
from robowin.media.resize import Resize
from robowin.tables.columns import Column, Kind, copy_into, nest_like
from robowin.tables.keys import make_key_columns
from robowin.tables.pictures import as_frame, channels_first, check_resizes, is_camera, is_picture, list_sized_by_name
from robowin.tables.table import Table, with_cameras
from robowin.types import Ints
from robowin.windows import Episodes

Frame = Mapping[str, Any]
Cells = dict[str, Any]

_OBJECT = np.dtype(object)
_BYTES = bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class Form:
    """What every value of a column is like, by the rules of `open_table` for a dict of arrays."""

    name: str
    kind: Kind
    shape: tuple[int, ...] = ()
    resize: Resize | None = None

    @staticmethod
    def of(name: str, first: np.ndarray, camera_options: CameraOptions) -> "Form":
        kind = _find_kind(first)
        if kind != "camera" and not (kind == "numeric" and is_camera(name, first.shape, camera_options)):
            return Form(name, kind, first.shape)
        shape = channels_first(first).shape
        is_nearest = looks_like_depth(name, lambda: shape) or looks_like_labels(name, lambda: shape)
        resize = camera_options.resize(name, is_nearest)
        return (Form if first.dtype == np.uint8 else DeepPictureForm)(name, "camera", first.shape, resize)

    def make_cell(self, value: Any) -> Any:
        """Check `value`, and return an array, `[C, H, W]` for a camera, that may be a view. Other cells are copied."""
        if self.kind == "cells":
            return copy.deepcopy(value)
        array = _as_array(value)
        if array.shape != self.shape or not self._accepts(array):
            raise ValueError(
                f"Column {self.name!r} holds {self._describe_values()} of shape {list(self.shape)}, and this frame "
                f"has {array.dtype} of shape {list(array.shape)}. Every frame must be like the first."
            )
        if self.kind == "numeric":
            return array
        return self.resize(as_frame(array)) if self.resize else as_frame(array)

    def _accepts(self, array: np.ndarray) -> bool:
        return array.dtype == np.uint8 if self.kind == "camera" else _find_kind(array) == "numeric"

    def _describe_values(self) -> str:
        return "uint8 pixels" if self.kind == "camera" else "numbers"


class DeepPictureForm(Form):
    """A camera whose pixels keep their own units. A uint8 frame among them would be on another scale."""

    __slots__ = ()

    def _accepts(self, array: np.ndarray) -> bool:
        return array.dtype.kind in "biuf" and array.dtype != np.uint8

    def _describe_values(self) -> str:
        return "pixels other than uint8"


class Schema:
    """The forms of the columns of a `first` frame, but for those `ignored`; or only of those `chosen`."""

    def __init__(
        self,
        first: Frame,
        camera_options: CameraOptions,
        chosen: Collection[str] | None = None,
        ignored: Collection[str] = (),
    ) -> None:
        check_frame(first)
        names = [name for name in first if name not in ignored and (chosen is None or name in chosen)]
        arrays = {name: _as_array(first[name]) for name in names}
        self.forms = {name: Form.of(name, each, camera_options) for name, each in arrays.items()}
        self._allowed = None if chosen is not None else {*names, *ignored}
        pictures = [name for name in names if self.forms[name].kind == "camera" or isinstance(first[name], _BYTES)]
        camera_options.check_names([name for name in first if name not in names or name in pictures])
        check_resizes(camera_options, pictures, names)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {name: form.kind for name, form in self.forms.items()}

    def make_cells(self, frame: Frame) -> Cells:
        """Check `frame` against the first, and return its values ready to store."""
        check_frame(frame)
        if not self.forms.keys() <= frame.keys() or (self._allowed and not self._allowed.issuperset(frame)):
            raise ValueError(f"This frame has the columns {list(frame)}, and the first had {list(self.forms)}.")
        return {name: form.make_cell(frame[name]) for name, form in self.forms.items()}

    def layout(self, name: str, cell: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Return the shape and dtype of a row that holds `cell`."""
        return ((), _OBJECT) if self.forms[name].kind == "cells" else (cell.shape, cell.dtype.newbyteorder("="))


def check_frame(frame: Any) -> None:
    if not isinstance(frame, dict | Mapping):
        raise TypeError(f"A frame must be a dict from column names to values, not a {type(frame).__name__}.")


def read_key(frame: Frame, key: str) -> int | str | None:
    """Return the frame's episode id or frame number, if it has one."""
    value: Any = frame.get(key)
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if value is not None and not isinstance(value, int | str):
        raise ValueError(f"The key {key!r} must be an integer or a string, not {value!r}.")
    return value


def _find_kind(array: np.ndarray) -> Kind:
    if array.dtype.kind not in "biuf":
        return "cells"
    return "camera" if is_picture(array.shape) and array.dtype == np.uint8 else "numeric"


def _as_array(value: Any) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, _BYTES):
        with suppress(ValueError):  # A ragged list is a plain cell.
            return np.asarray(value)
    return np.empty((), _OBJECT)


class Track(ABC):
    """A column in memory."""

    @abstractmethod
    def __getitem__(self, row: int) -> Any:
        """Return the stored cell itself, without a copy."""

    @abstractmethod
    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]: ...

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


class Ring(Track):
    """A fixed number of rows, each overwritten in turn."""

    def __init__(self, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._values = np.empty((size, *shape), dtype)

    def write(self, row: int, cell: Any) -> bool:
        """Copy `cell` to `row`. Returns whether the column's dtype had to widen."""
        if (wider := _widen_dtype(self._values.dtype, cell)) is not None:
            self._values = self._values.astype(wider)
        self._values[row] = cell
        return wider is not None

    def __getitem__(self, row: int) -> Any:
        return self._values[row]

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        return copy_into(out, self._values.take(rows, axis=0))


@dataclass(frozen=True, eq=False)
class Pages(Track):
    """Rows numbered without end, in `pages` of `page_rows` each, of which the oldest is number `first`.

    Rows never move, and a change to the list of pages makes a new `Pages`. So an old one keeps the rows that it
    had, at no cost, however many are written or dropped later.
    """

    page_rows: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pages: tuple[NDArray[Any], ...] = ()
    first: int = 0

    def write(self, row: int, cell: Any) -> Self:
        """Copy `cell` to `row`, which is at most one past the last, and return the `Pages` that holds it."""
        if (wider := _widen_dtype(self.dtype, cell)) is not None:
            return replace(self, dtype=wider, pages=tuple(page.astype(wider) for page in self.pages)).write(row, cell)
        number, line = divmod(row, self.page_rows)
        if number - self.first == len(self.pages):
            blank = np.zeros((self.page_rows, *self.shape), self.dtype)
            return replace(self, pages=(*self.pages, blank)).write(row, cell)
        self.pages[number - self.first][line] = cell
        return self

    def drop_before(self, row: int) -> Self:
        """Return this track without the pages that lie wholly before `row`."""
        number = row // self.page_rows
        return replace(self, pages=self.pages[number - self.first :], first=number)

    def __getitem__(self, row: int) -> Any:
        return self.pages[row // self.page_rows - self.first][row % self.page_rows]

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        rows = rows - self.first * self.page_rows
        if len(self.pages) == 1:
            return copy_into(out, self.pages[0].take(rows, axis=0))
        numbers = rows // self.page_rows
        values = np.empty((*rows.shape, *self.shape), self.dtype)
        for number in np.bincount(numbers.ravel()).nonzero()[0].tolist():
            here = numbers == number
            values[here] = self.pages[number].take(rows[here] - number * self.page_rows, axis=0)
        return copy_into(out, values)


@dataclass(frozen=True, eq=False)
class TrackStorage:
    """The `Storage` of `tracks`. Those of the two `keys` that have no track come from `episodes`."""

    tracks: Mapping[str, Track]
    track_kinds: Mapping[str, Kind]
    episodes: Episodes
    keys: tuple[str, str]
    camera_options: CameraOptions
    identity: str

    format_name = "recorded frames"
    files = ()
    unread = ()
    metadata = None

    @property
    def kinds(self) -> dict[str, Kind]:
        return {self.keys[0]: "numeric", self.keys[1]: "numeric", **self.track_kinds}

    def as_table(self, fps: float | None = None) -> Table:
        """Make their table. As in `open_table`, encoded images that `image_size` names are cameras."""
        named = [name for name in list_sized_by_name(self.camera_options) if name in self.track_kinds]
        return with_cameras(Table(self.episodes, self, fps, *self.keys), named)

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        keys = make_key_columns(self.episodes, *self.keys)
        return {name: self._open_column(name) if name in self.tracks else keys[name] for name in names}

    def verify(self, row: int) -> None:
        """There is no file to change."""

    def origin(self, row: int) -> tuple[str, str, int]:
        return "the recording", self.identity, row

    def _open_column(self, name: str) -> Column:
        track = self.tracks[name]
        kind = self.track_kinds[name]
        if kind == "camera":
            # Its frames were resized as they were recorded.
            source = ImageSource(name, _Pictures(track), self, self.episodes, encoded=False)
            return CameraOptions(cache=False).camera(name, source)
        return track if kind == "numeric" else _Objects(track)


@dataclass(frozen=True)
class _Pictures:
    track: Track

    def cells(self, rows: Ints) -> list[Any]:
        return [self.track[row] for row in rows.tolist()]


@dataclass(frozen=True)
class _Objects:
    track: Track

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> list[Any]:
        return nest_like(rows, self.cells(rows.ravel()))

    def cells(self, rows: Ints) -> list[Any]:
        return [copy.deepcopy(cell) for cell in self.track.cells(rows)]


def _widen_dtype(dtype: np.dtype[Any], cell: Any) -> np.dtype[Any] | None:
    """Return the dtype that a column needs for `cell`, such as a reward of 0.5 after 0. None if `dtype` will do."""
    if dtype.kind in "fO" or cell.dtype == dtype:
        return None
    if cell.dtype.kind == dtype.kind and (cell.astype(dtype) == cell).all():
        return None
    wider = np.promote_types(dtype, cell.dtype)
    return None if wider == dtype else wider
