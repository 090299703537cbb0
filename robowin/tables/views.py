"""A table whose columns of bytes are seen as cameras."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robowin.media.camera import CameraOptions
from robowin.media.image_source import ImageSource
from robowin.media.images import are_like_images
from robowin.tables.columns import Column, Kind
from robowin.tables.table import Table

IMAGE_PROBES = 32


def with_cameras(table: Table, names: Iterable[str]) -> Table:
    """`table`, with those of `names` that hold plain cells decoded, resized and cached as its cameras are."""
    if not (plain := [name for name in names if table.kinds[name] == "cells"]):
        return table
    view = _CameraView(table, tuple(plain))
    return Table(table.episodes, view, table.fps, table.group_key, table.order_key, table.damage)


def with_named_images(table: Table, names: Iterable[str]) -> Table:
    """The same, for `names` that may also be unknown or hold text. A column's first cell shows which."""
    cells = table.open(name for name in names if table.kinds.get(name) == "cells")
    first = table.episodes.starts[:1]
    return with_cameras(table, [name for name in cells if bytes in map(type, cells[name].cells(first))])


def unnamed_images(table: Table, names: Iterable[str]) -> list[str]:
    """Those of the columns `names` that are no cameras, though a spread of their cells are like encoded images."""
    if not len(table) or not (cells := table.open(name for name in names if table.kinds[name] == "cells")):
        return []
    # Neighbours too, as a picture on the first frame of each episode could pass an even spread.
    places = np.linspace(0, len(table) - 1, IMAGE_PROBES).astype(np.int64)
    rows = table.episodes.rows().take([*places, *(places + 1)], mode="clip")
    return [name for name, column in cells.items() if are_like_images(column.cells(rows))]


@dataclass(frozen=True, eq=False)
class _CameraView:
    table: Table
    names: tuple[str, ...]

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        return {name: "camera" if name in self.names else kind for name, kind in self.table.kinds.items()}

    @property
    def identity(self) -> str:
        return self.table.storage.identity

    @property
    def cameras(self) -> CameraOptions:
        return getattr(self.table.storage, "cameras", None) or CameraOptions()

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        columns = self.table.open(names)
        for name in set(names).intersection(self.names):
            columns[name] = ImageSource(name, columns[name], self, self.table.episodes).camera(self.cameras)
        return columns

    def verify(self, row: int) -> None:
        self.table.storage.verify(row)

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.table.storage.origin(row)
