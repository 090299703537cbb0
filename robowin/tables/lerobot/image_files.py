"""Cameras whose cells hold the path of an image inside the dataset's folder, in place of its bytes."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from robowin.errors import Damage, DatasetError
from robowin.storage.files import Folder, SourceFile
from robowin.tables.arrow.cells import NULL_IMAGE
from robowin.tables.columns import Column, nested_like
from robowin.tables.lerobot.metafiles import pin_present
from robowin.tables.lerobot.paths import is_inside
from robowin.tables.parquet.placement import Placement
from robowin.windows.planner import Ints


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Encoded images. A `stored` cell is a path, or a struct of `bytes` and `path` in which the bytes win.

    A file is pinned when it is read: there is one for each frame, and pinning a remote one is a request.
    """

    stored: Column
    folder: Folder
    placement: Placement

    def take(self, rows: Ints) -> list[Any]:
        return nested_like(rows, self.cells(rows.ravel()))

    def cells(self, rows: Ints) -> list[Any]:
        cells = self.stored.cells(rows)
        files = self._pin(cells)
        return [_read(file) if file else _embedded(cell) for cell, file in zip(cells, files, strict=True)]

    def announce(self, rows: list[int]) -> None:
        """Pin the files of a batch together, so that remote ones load side by side."""
        self._pin(self.stored.cells(np.array(rows, np.int64)))

    def origin(self, row: int) -> tuple[str, str, int]:
        (file,) = self._pin(self.stored.cells(np.array([row])))
        return (file.path, file.identity, 0) if file else self.placement.origin(row)

    def find_problems(self, blocks: Iterable[Ints]) -> Iterator[tuple[int, str]]:
        """Each row that has no image, and why. Folders are listed, and no image is read."""
        listings: dict[str, set[str]] = {}
        for rows in blocks:
            for row, cell in zip(rows.tolist(), self.stored.cells(rows), strict=True):
                if _embedded(cell) is not None:
                    continue
                path = _path(cell)
                if not path:
                    yield row, NULL_IMAGE
                elif (name := self._name(cell)) is None:
                    yield row, f"{NULL_IMAGE}, and its path {path!r:.200} is not inside the dataset's folder"
                elif not self._exists(name, listings):
                    yield row, f"{NULL_IMAGE}, and the file at its path {path!r:.200} is missing"

    def _exists(self, name: str, listings: dict[str, set[str]]) -> bool:
        top = name.partition("/")[0] if "/" in name else ""
        if top not in listings:
            listings[top] = set(self.folder.names(top))
        return name in listings[top]

    def _name(self, cell: Any) -> str | None:
        """The name in the folder of the file that the cell needs, if it needs one and that is inside."""
        if _embedded(cell) is not None or not (path := _path(cell)):
            return None
        name = posixpath.normpath(path.removeprefix(f"{self.folder.path}/").replace("\\", "/"))
        return name if name != "." and is_inside(name) else None

    def _pin(self, cells: list[Any]) -> list[SourceFile | None]:
        names = list(map(self._name, cells))
        wanted = [name for name in dict.fromkeys(names) if name]
        files = pin_present(self.folder, wanted)
        if lost := [name for name in wanted if name not in files]:
            raise DatasetError(Damage(f"{self.folder.path}/{lost[0]}", (), "the image is missing", "Restore it."))
        return [files[name] if name else None for name in names]


def _embedded(cell: Any) -> bytes | None:
    image = cell.get("bytes") if isinstance(cell, dict) else cell
    return image if isinstance(image, bytes) else None


def _path(cell: Any) -> str | None:
    path = cell.get("path") if isinstance(cell, dict) else cell
    return path if isinstance(path, str) else None


def _read(file: SourceFile) -> bytes:
    with file.open() as handle:
        image = handle.read()
    file.verify()
    return image
