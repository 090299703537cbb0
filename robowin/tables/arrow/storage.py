"""The storage of a table whose rows are Arrow data, in Parquet files or in memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from robowin.errors import Damage, DatasetError
from robowin.media.camera import CameraOptions
from robowin.media.image_source import ImageSource
from robowin.tables.arrow.cells import NULL_IMAGE
from robowin.tables.arrow.numbers import NULL, RAGGED
from robowin.tables.columns import Column, Kind
from robowin.tables.flawed import Flaw, FlawedColumn, as_damage
from robowin.tables.keys import key_columns
from robowin.tables.pictures import as_frame
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints


class ArrowRows(Protocol):
    """Stored rows, in a table's order."""

    @property
    def identity(self) -> str: ...

    def load(self, kinds: Mapping[str, Kind]) -> tuple[dict[str, Column], list[Flaw]]: ...

    def origin(self, row: int) -> tuple[str, str, int]: ...

    def verify(self, row: int) -> None: ...


@dataclass(frozen=True, eq=False)
class ArrowStorage:
    """`pictures` are the cameras whose cells are raw pixels."""

    rows: ArrowRows
    episodes: Episodes
    keys: tuple[str, str]
    kinds: Mapping[str, Kind]
    pictures: Collection[str]
    cameras: CameraOptions

    @property
    def identity(self) -> str:
        return f"{self.rows.identity} {self.keys}"

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        columns, flaws = self._load([name for name in names if name not in self.keys])
        if fatal := [flaw for flaw in flaws if flaw.problem not in (NULL, NULL_IMAGE, RAGGED)]:
            raise DatasetError(*(as_damage(flaw, self.episodes) for flaw in fatal))
        opened = key_columns(self.episodes, *self.keys)
        for name, column in columns.items():
            opened[name] = self._finished(name, column, [flaw for flaw in flaws if flaw.column == name])
        return {name: opened[name] for name in names}

    def damage(self) -> list[Damage]:
        """Every null number, bad image header, and column that a file lacks."""
        columns, flaws = self._load([name for name in self.kinds if name not in self.keys])
        damage = [as_damage(flaw, self.episodes) for flaw in flaws if not self._is_ragged(flaw)]
        for name in filter(self._is_encoded, columns):
            damage += ImageSource(name, columns[name], self.rows, self.episodes).damage()
        return damage

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.rows.origin(row)

    def verify(self, row: int) -> None:
        self.rows.verify(row)

    def _load(self, names: Sequence[str]) -> tuple[dict[str, Column], list[Flaw]]:
        return self.rows.load({name: "numeric" if name in self.pictures else self.kinds[name] for name in names})

    def _is_encoded(self, name: str) -> bool:
        return self.kinds[name] == "camera" and name not in self.pictures

    def _is_ragged(self, flaw: Flaw) -> bool:
        """Lists of different lengths are no damage: they come as lists."""
        return flaw.problem == RAGGED and flaw.column not in self.pictures

    def _finished(self, name: str, column: Column, flaws: Sequence[Flaw]) -> Column:
        is_encoded = self._is_encoded(name)
        if flaws and not is_encoded:
            cells = self.rows.load({name: "cells"})[0][name]
            if any(map(self._is_ragged, flaws)):
                return cells
            column = FlawedColumn(column, cells, flaws, self.episodes)
        if self.kinds[name] != "camera":
            return column
        stored = column if is_encoded else RawFrames(column)
        return ImageSource(name, stored, self.rows, self.episodes, is_encoded).camera(self.cameras)


@dataclass(frozen=True)
class RawFrames:
    """The cells of an `ImageSource`, from anything whose `take(rows)` gives raw frames."""

    column: Any

    def cells(self, rows: Ints) -> list[Any]:
        return [as_frame(frame) for frame in self.column.take(rows)]
