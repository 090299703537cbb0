"""Columns that are written a row at a time, and a table's storage over them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.media.camera import CameraOptions
from robowin.media.image_source import ImageSource
from robowin.tables.columns import Column, Kind, nested_like
from robowin.tables.keys import key_columns
from robowin.tables.pictures import sized_by_name
from robowin.tables.table import Table
from robowin.tables.views import with_cameras
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints


class Track(ABC):
    """A column in memory."""

    @abstractmethod
    def __getitem__(self, row: int) -> Any:
        """The stored cell itself."""

    @abstractmethod
    def take(self, rows: Ints) -> NDArray[Any]: ...

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


class Ring(Track):
    """A fixed number of rows, each overwritten in turn."""

    def __init__(self, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._values = np.empty((size, *shape), dtype)

    def write(self, row: int, cell: Any) -> bool:
        """Returns whether the column's dtype had to widen."""
        if (wider := _widened(self._values.dtype, cell)) is not None:
            self._values = self._values.astype(wider)
        self._values[row] = cell
        return wider is not None

    def __getitem__(self, row: int) -> Any:
        return self._values[row]

    def take(self, rows: Ints) -> NDArray[Any]:
        return self._values.take(rows, axis=0)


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

    def written(self, row: int, cell: Any) -> Self:
        """With `cell` at `row`, which is at most one past the last."""
        if (wider := _widened(self.dtype, cell)) is not None:
            return replace(self, dtype=wider, pages=tuple(page.astype(wider) for page in self.pages)).written(row, cell)
        number, line = divmod(row, self.page_rows)
        if number - self.first == len(self.pages):
            blank = np.zeros((self.page_rows, *self.shape), self.dtype)
            return replace(self, pages=(*self.pages, blank)).written(row, cell)
        self.pages[number - self.first][line] = cell
        return self

    def starting_at(self, row: int) -> Self:
        """Without the pages that lie wholly before `row`."""
        number = row // self.page_rows
        return replace(self, pages=self.pages[number - self.first :], first=number)

    def __getitem__(self, row: int) -> Any:
        return self.pages[row // self.page_rows - self.first][row % self.page_rows]

    def take(self, rows: Ints) -> NDArray[Any]:
        rows = rows - self.first * self.page_rows
        if len(self.pages) == 1:
            return self.pages[0].take(rows, axis=0)
        numbers = rows // self.page_rows
        values = np.empty((*rows.shape, *self.shape), self.dtype)
        for number in np.bincount(numbers.ravel()).nonzero()[0].tolist():
            here = numbers == number
            values[here] = self.pages[number].take(rows[here] - number * self.page_rows, axis=0)
        return values


@dataclass(frozen=True, eq=False)
class TrackStorage:
    """The `Storage` of `tracks`. Those of the two `keys` that have no track come from `episodes`."""

    tracks: Mapping[str, Track]
    track_kinds: Mapping[str, Kind]
    episodes: Episodes
    keys: tuple[str, str]
    cameras: CameraOptions
    identity: str

    @property
    def kinds(self) -> dict[str, Kind]:
        return {self.keys[0]: "numeric", self.keys[1]: "numeric", **self.track_kinds}

    def as_table(self, fps: float | None = None) -> Table:
        """Their table. As in `open_table`, encoded images that `image_size` names are cameras."""
        named = [name for name in sized_by_name(self.cameras) if name in self.track_kinds]
        return with_cameras(Table(self.episodes, self, fps, *self.keys), named)

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        keys = key_columns(self.episodes, *self.keys)
        return {name: self._column(name) if name in self.tracks else keys[name] for name in names}

    def verify(self, row: int) -> None:
        """There is no file to change."""

    def origin(self, row: int) -> tuple[str, str, int]:
        return "the recording", self.identity, row

    def _column(self, name: str) -> Column:
        track, kind = self.tracks[name], self.track_kinds[name]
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

    def take(self, rows: Ints) -> list[Any]:
        return nested_like(rows, self.cells(rows.ravel()))

    def cells(self, rows: Ints) -> list[Any]:
        return [copy.deepcopy(cell) for cell in self.track.cells(rows)]


def _widened(dtype: np.dtype[Any], cell: Any) -> np.dtype[Any] | None:
    """The dtype that a column needs for `cell`, such as a reward of 0.5 after 0. None if `dtype` will do."""
    if dtype.kind in "fO" or cell.dtype == dtype:
        return None
    if cell.dtype.kind == dtype.kind and (cell.astype(dtype) == cell).all():
        return None
    wider = np.promote_types(dtype, cell.dtype)
    return None if wider == dtype else wider
