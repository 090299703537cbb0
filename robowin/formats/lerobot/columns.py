"""Which columns a dataset has, be they declared, stored or derived, and the `Column` types that serve them."""

import posixpath
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import DatasetError, Message, Option, Problem
from robowin.formats.arrow import PANDAS_LABELS
from robowin.formats.lerobot.info import Feature, get_declared_dtype
from robowin.formats.metadata_files import is_inside, pin_present
from robowin.io.files import Folder, SourceFile
from robowin.tables.arrow_types import classify_type
from robowin.tables.columns import Column, Kind, copy_into, nest_like, select_names
from robowin.tables.damage import NULL_IMAGE
from robowin.tables.file_map import FileMap
from robowin.types import Ints

DERIVABLE: dict[str, Kind] = {
    "frame_index": "numeric",
    "index": "numeric",
    "task_index": "numeric",
    "task": "cells",
}
# These say which frame a row is, so every table has them whatever `columns` names.
BOOKKEEPING = ("timestamp", "episode_index", *DERIVABLE)
# What a written dataset remembers of its source's bookkeeping.
SOURCE_COLUMNS = tuple(f"source_{name}" for name in BOOKKEEPING)
ID_FEATURES: dict[str, Feature] = {
    name: {"dtype": "int64", "shape": (1,)} for name in ("episode_index", "frame_index", "index", "task_index")
}
DECLARED_KINDS: dict[str, Kind] = {"video": "camera", "image": "camera", "language": "cells"}
# Other names that writers give to what a column of a data file holds, and to encoded images there.
PLAIN_TYPES = ("string", "str", "text", "large_string", "binary", "bytes", "large_binary", "double", "list", "object")
IMAGE_TYPES = ("image", "depth", "rgb", "png", "jpg", "jpeg")


def merge_kinds(features: Mapping[str, Feature], stored: Mapping[str, Kind]) -> dict[str, Kind]:
    """List every column, the declared ones first. The data decides all kinds but cameras and language."""
    kinds = {
        name: DECLARED_KINDS.get(feature["dtype"]) or stored.get(name, "numeric") for name, feature in features.items()
    }
    return kinds | {name: kind for name, kind in stored.items() if name not in kinds} | DERIVABLE


def choose_kinds(kinds: Mapping[str, Kind], columns: Sequence[str] | None) -> dict[str, Kind]:
    """Keep the `columns` that are asked for, and those that number the frames."""
    if columns is None:
        return dict(kinds)
    if isinstance(columns, str):
        raise ValueError(Message(Option("columns"), f" must be a list of names, such as [{columns!r}]."))
    select_names("columns", columns, kinds)
    return {name: kind for name, kind in kinds.items() if name in columns or name in BOOKKEEPING}


def find_stored_kinds(schemas: Iterable[pa.Schema], features: Mapping[str, Feature]) -> dict[str, Kind]:
    """Find the columns that all of these data files have, but for the index that pandas adds."""
    files = [{field.name: _find_kind(field, features.get(field.name)) for field in schema} for schema in schemas]
    shared = [name for name in files[0] if all(name in kinds for kinds in files)] if files else []
    # A file in which a column is all null, or is text by mistake, must not hide that the others have numbers.
    return {
        name: next((kinds[name] for kinds in files if kinds[name] != "cells"), "cells")
        for name in shared
        if not name.startswith(PANDAS_LABELS)
    }


def _find_kind(field: pa.Field, feature: Feature | None) -> Kind:
    """Tell a stored column's kind. Nothing but nulls is no evidence against declared numbers."""
    is_number = feature is not None and get_declared_dtype(feature) is not None
    return "numeric" if is_number and pa.types.is_null(field.type) else classify_type(field.type)


def is_known_type(feature: Feature) -> bool:
    return feature["dtype"] in (*DECLARED_KINDS, *PLAIN_TYPES) or get_declared_dtype(feature) is not None


def find_unread(features: Mapping[str, Feature], stored: Mapping[str, Kind]) -> list[str]:
    """Find the features of other types, such as audio, but for those that the data files hold as plain values."""
    return [
        name
        for name, feature in features.items()
        if not is_known_type(feature)
        and name not in BOOKKEEPING
        and (name not in stored or (stored[name] == "camera" and feature["dtype"].lower() not in IMAGE_TYPES))
    ]


def describe_feature(name: str, feature: Feature) -> str:
    return f"the feature {name!r}, of type {feature['dtype']}"


def refuse_unread(argument: str, names: Iterable[str], unread: Mapping[str, str]) -> None:
    """Raise if `argument` names a feature that is not read. `unread` describes those by name."""
    if asked := [unread[name] for name in names if name in unread]:
        raise ValueError(
            Message(Option(argument), f" names {' and '.join(asked)}, which robowin does not read. Leave it out.")
        )


def cast_to_declared(name: str, column: Column, feature: Feature, num_rows: int) -> Column:
    """Give a numeric column its feature's dtype and shape, where its values allow. If not, the data wins."""
    cell = np.asarray(column.take(np.zeros(1, np.int64)))[0, ...]
    dtype = get_declared_dtype(feature)
    shape = () if feature["shape"] == (1,) else feature["shape"]
    if -1 in shape and len(shape) == max(cell.ndim, 1):
        found = cell.shape or (1,)
        shape = tuple(stored if side < 0 else side for side, stored in zip(shape, found, strict=True))
    if np.prod(shape) != cell.size or min(shape, default=0) < 0 or cell.ndim > max(len(shape), 1):
        _warn_of_mismatch(name, f"shape {list(feature['shape'])}", f"shape {list(cell.shape) or [1]}")
        shape = cell.shape
    elif cell.ndim > 1:
        shape = cell.shape
    if dtype is None or dtype == cell.dtype or dtype.kind == cell.dtype.kind == "f":
        dtype = cell.dtype
    elif dtype.kind != "f" and not _fits(column, dtype, num_rows):
        _warn_of_mismatch(name, str(dtype), f"{cell.dtype} values that do not fit it")
        dtype = cell.dtype
    return column if (dtype, shape) == (cell.dtype, cell.shape) else CastColumn(column, dtype, shape)


def _fits(column: Column, dtype: np.dtype[Any], num_rows: int) -> bool:
    blocks = map(np.asarray, map(column.take, iter_row_blocks(num_rows)))
    with np.errstate(invalid="ignore"):
        return all(np.array_equal(values.astype(dtype), values) for values in blocks)


def iter_row_blocks(num_rows: int, size: int = 1 << 16) -> Iterator[Ints]:
    """Yield every row, a block at a time, for going over a column in bounded memory."""
    return (np.arange(start, min(start + size, num_rows)) for start in range(0, num_rows, size))


def _warn_of_mismatch(name: str, declared: str, found: str) -> None:
    message = f"meta/info.json declares {declared} for {name!r}, but the data has {found}. The data is used."
    warnings.warn(message, stacklevel=2)


@dataclass(frozen=True, eq=False)
class CastColumn:
    """A numeric column whose cells are given another dtype or shape."""

    stored: Column
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        return copy_into(out, np.asarray(self.stored.take(rows), self.dtype).reshape(*rows.shape, *self.shape))

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


@dataclass(frozen=True, eq=False)
class TextColumn:
    """Texts looked up by the column `indices`. `texts[i]` goes with `numbers[i]`, which ascend."""

    indices: Column
    numbers: Ints
    texts: NDArray[np.object_]

    @classmethod
    def from_texts(cls, indices: Column, texts: dict[int, str]) -> Self:
        return cls(indices, np.array(list(texts)), np.array(list(texts.values()), dtype=object))

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> list[Any]:
        return self.texts.take(self.numbers.searchsorted(self.indices.take(rows)).reshape(rows.shape)).tolist()

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows)


@dataclass(frozen=True, eq=False)
class RaggedColumn:
    """Numbers whose cells differ in the open sides of `shape`, which are -1. They are taken as lists."""

    stored: Column
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any] | list[Any]:
        return self.stored.take(rows)

    def cells(self, rows: Ints) -> list[Any]:
        return self.stored.cells(rows)

    def arrays(self, rows: Ints) -> list[NDArray[Any]]:
        """Return the cells at `rows [N]` as arrays. An empty one keeps its declared inner sides."""
        arrays = [np.array(cell, self.dtype) for cell in self.cells(rows)]
        sides = [max(side, 0) for side in self.shape]
        return [array if array.size else array.reshape(*array.shape, *sides[array.ndim :]) for array in arrays]


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Encoded images. A `stored` cell is a path, or a struct of `bytes` and `path` in which the bytes win.

    A file is pinned when it is read: there is one for each frame, and pinning a remote one is a request.
    """

    stored: Column
    folder: Folder
    file_map: FileMap

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> list[Any]:
        return nest_like(rows, self.cells(rows.ravel()))

    def cells(self, rows: Ints) -> list[Any]:
        cells = self.stored.cells(rows)
        files = self._pin(cells)
        return [_read_image(file) if file else _get_bytes(cell) for cell, file in zip(cells, files, strict=True)]

    @property
    def identity(self) -> str:
        return self.file_map.identity

    def prefetch(self, rows: list[int]) -> None:
        """Pin the files of a batch together, so that remote ones load side by side."""
        self._pin(self.stored.cells(np.array(rows, np.int64)))

    def origin(self, row: int) -> tuple[str, str, int]:
        (file,) = self._pin(self.stored.cells(np.array([row])))
        return (file.path, file.identity, 0) if file else self.file_map.origin(row)

    def find_problems(self, blocks: Iterable[Ints]) -> Iterator[tuple[int, str]]:
        """Yield each row that has no image, and why. Folders are listed, and no image is read."""
        listings: dict[str, set[str]] = {}
        for rows in blocks:
            for row, cell in zip(rows.tolist(), self.stored.cells(rows), strict=True):
                if _get_bytes(cell) is not None:
                    continue
                path = _get_path(cell)
                if not path:
                    yield row, NULL_IMAGE
                elif (name := self._find_name(cell)) is None:
                    yield row, f"{NULL_IMAGE}, and its path {path!r:.200} is not inside the dataset's folder"
                elif not self._exists(name, listings):
                    yield row, f"{NULL_IMAGE}, and the file at its path {path!r:.200} is missing"

    def _exists(self, name: str, listings: dict[str, set[str]]) -> bool:
        top = name.partition("/")[0] if "/" in name else ""
        if top not in listings:
            listings[top] = set(self.folder.names(top))
        return name in listings[top]

    def _find_name(self, cell: Any) -> str | None:
        """Find the name in the folder of the file that the cell needs, if it needs one and that is inside."""
        if _get_bytes(cell) is not None or not (path := _get_path(cell)):
            return None
        name = posixpath.normpath(path.removeprefix(f"{self.folder.path}/").replace("\\", "/"))
        return name if name != "." and is_inside(name) else None

    def _pin(self, cells: list[Any]) -> list[SourceFile | None]:
        names = list(map(self._find_name, cells))
        wanted = [name for name in dict.fromkeys(names) if name]
        files = pin_present(self.folder, wanted)
        if lost := [name for name in wanted if name not in files]:
            raise DatasetError(Problem(f"{self.folder.path}/{lost[0]}", (), "the image is missing", "Restore it."))
        return [files[name] if name else None for name in names]


def _get_bytes(cell: Any) -> bytes | None:
    image = cell.get("bytes") if isinstance(cell, dict) else cell
    return image if isinstance(image, bytes) else None


def _get_path(cell: Any) -> str | None:
    path = cell.get("path") if isinstance(cell, dict) else cell
    return path if isinstance(path, str) else None


def _read_image(file: SourceFile) -> bytes:
    with file.open() as handle:
        image = handle.read()
    file.verify()
    return image
