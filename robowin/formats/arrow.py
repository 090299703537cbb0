"""Tables of Arrow data: the part that Parquet shares, and tables in memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from robowin.errors import DatasetError, Problem
from robowin.formats.base import GROUP_KEY, ORDER_KEY, OpenOptions
from robowin.io.files import SourceFile
from robowin.media.camera import CameraOptions
from robowin.media.images import ImageSource
from robowin.tables.arrow_types import (
    as_frame,
    cell_layout,
    check_resizes,
    from_numpy,
    holds_pictures,
    is_binary,
    is_camera,
    kind_of,
    may_be_camera,
    sized_by_name,
    without_views,
)
from robowin.tables.column_builder import BATCH_ROWS, NULL, NULL_IMAGE, RAGGED, Piece, build_columns, dense
from robowin.tables.columns import NO_ROWS, ArrayColumn, Column, Kind
from robowin.tables.damage import Flaw, FlawedColumn, as_damage, without_damage
from robowin.tables.filters import GAP_REMEDY, filtered_columns, matching_rows
from robowin.tables.keys import WITHOUT_FRAME_NUMBERS, Break, arrange, key_columns, numbered
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import Episodes, Rows, as_array, compact

# Pandas saves its row labels beside the columns.
PANDAS_LABELS = "__index_level_"

PATH = "the table in memory"


class ArrowRows(Protocol):
    """Stored rows, in a table's order."""

    @property
    def identity(self) -> str: ...

    @property
    def format_name(self) -> str: ...

    @property
    def files(self) -> Sequence[SourceFile]: ...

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
    camera_options: CameraOptions

    unread = ()
    description = None

    @property
    def format_name(self) -> str:
        return self.rows.format_name

    @property
    def files(self) -> Sequence[SourceFile]:
        return self.rows.files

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

    def damage(self) -> list[Problem]:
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
        return ImageSource(name, stored, self.rows, self.episodes, is_encoded).camera(self.camera_options)


@dataclass(frozen=True)
class RawFrames:
    """The cells of an `ImageSource`, from anything whose `take(rows)` gives raw frames."""

    column: Any

    def cells(self, rows: Ints) -> list[Any]:
        return [as_frame(frame) for frame in self.column.take(rows)]


# Given each stored row's row in the table, or -1 if it has none, the rows in that order.
Place = Callable[[Ints], ArrowRows]


def index_columns(path: str, names: Sequence[str], request: OpenOptions) -> list[str]:
    """Those of a source's columns `names` that opening must read: its keys, and what the filter needs."""
    if len(set(names)) < len(names):
        raise DatasetError(Problem(path, (), f"two columns share a name, among {list(names)}", "Rename one."))
    choices = [name for name in names if not name.startswith(PANDAS_LABELS)]
    for argument, key, otherwise in (
        ("group_key", request.group_key, ", or pass group_key=None if each file is one episode"),
        ("order_key", request.order_key, f". {WITHOUT_FRAME_NUMBERS}"),
        ("sort_by", request.sort_by, ""),
    ):
        if key is not None and key not in names:
            remedy = f"Choose {argument} from {choices}{otherwise}."
            raise DatasetError(Problem(path, (), f"there is no column {key!r}", remedy))
    wanted = {request.group_key, request.order_key, request.sort_by, *filtered_columns(request.where, names)}
    return [name for name in names if name in wanted]


def assemble(
    index: pa.Table, sizes: Sequence[int], fields: Iterable[pa.Field], place: Place, request: OpenOptions
) -> Table:
    """The table of sources with these `sizes` and `fields`, whose `index_columns` are joined in `index`."""
    fields = [field for field in fields if not field.name.startswith(PANDAS_LABELS)]
    pictures = {field.name for field in fields if holds_pictures(field)}
    stored: dict[str, Kind] = {each.name: "camera" if each.name in pictures else kind_of(each.type) for each in fields}
    index, keys = _with_keys(without_views(index), sizes, stored, request)
    key_kinds: dict[str, Kind] = {key: kind_of(index[key].type) for key in keys}
    kept = None if request.where is None else matching_rows(index, request.where, stored)
    order, episodes, breaks = arrange(index if kept is None else index.select(keys).take(kept), *keys)
    order = order if kept is None else kept[order]

    def rows_of(order: Ints) -> ArrowRows:
        targets = np.full(len(index), -1)
        targets[order] = np.arange(len(order))
        return place(targets)

    numeric = [field for field in fields if stored[field.name] == "numeric"]
    pictures.update(_other_pictures(numeric, lambda: rows_of(order[:1]), request))
    stored.update(dict.fromkeys(pictures, "camera"))
    kinds = key_kinds | request.chosen(key_kinds | stored)
    # A dataset may yet decode any binary column.
    resizable = [field.name for field in fields if stored[field.name] == "camera" or is_binary(field.type)]
    check_resizes(request.cameras, kinds.keys() & resizable, kinds)

    def storage_of(order: Ints, episodes: Episodes) -> ArrowStorage:
        return ArrowStorage(rows_of(order), episodes, keys, kinds, pictures, request.cameras)

    storage = storage_of(order, episodes)
    table = Table(episodes, storage, None, *keys)
    if request.episodes is not None:
        filtered_out = set(pc.unique(index[keys[0]]).to_pylist()).difference(episodes.ids.tolist())
        table = table.select(id_ for id_ in request.episodes if id_ not in filtered_out)

    def packed(table: Table) -> tuple[Table, ArrowStorage]:
        """`table` over a storage of its own episodes alone, so that no other is ever loaded."""
        if len(table.episodes) == len(episodes):
            return table, storage
        rows = episodes.take(episodes.ids.searchsorted(table.episodes.ids)).rows()
        own = storage_of(
            order[rows], Episodes.packed(table.episodes.ids, table.episodes.lengths, table.episodes.first_steps)
        )
        return Table(own.episodes, own, None, *keys, table.damage), own

    if request.sort_by is not None:
        breaks = [_in_times(found, request.sort_by, index[request.sort_by][order[found.row]]) for found in breaks]
    chosen = set(table.episodes.ids.tolist()) if breaks else set()
    damage = [Problem(storage.origin(row)[0], (id_,), cause, GAP_REMEDY) for id_, row, cause in breaks if id_ in chosen]
    if request.on_damage == "skip":
        damage += packed(table)[1].damage()
    return packed(without_damage(table, damage, request.on_damage))[0]


def _other_pictures(
    numeric: Iterable[pa.Field], first_row: Callable[[], ArrowRows], request: OpenOptions
) -> Iterator[str]:
    """The `numeric` columns that `is_camera` takes. Where lists have no fixed size, the first row shows the shape."""
    for field in numeric:
        name = field.name
        shape = cell_layout(field)[0]
        is_wanted = request.columns is None or name in request.columns or name in sized_by_name(request.cameras)
        if len(shape) < 2 or not is_wanted or not may_be_camera(name, request.cameras, request.camera_names):
            continue
        if None in shape:
            columns, _ = first_row().load({name: "numeric"})
            shape = np.shape(columns[name].take(NO_ROWS))[1:]
        if is_camera(name, shape, request.cameras, request.camera_names):
            yield name


def _in_times(found: Break, sort_by: str, time: pa.Scalar) -> Break:
    """A break in numbers that the user never saw, told by the column that they came from."""
    is_unknown = pc.is_null(time, nan_is_null=True).as_py()
    fault = "is null or NaN" if is_unknown else f"is {time} twice, or rows before that were filtered out"
    return found._replace(cause=f"group {found.episode!r} has no clear order: its {sort_by!r} {fault}")


def _with_keys(
    index: pa.Table, sizes: Sequence[int], names: Collection[str], request: OpenOptions
) -> tuple[pa.Table, tuple[str, str]]:
    """`index` with the keys that the sources do not store, and the two keys' names."""
    group_key = request.group_key or ("file_index" if GROUP_KEY in names else GROUP_KEY)
    order_key = request.order_key or ("row_index" if ORDER_KEY in names else ORDER_KEY)
    columns = dict(zip(index.column_names, index.columns, strict=True))
    if request.group_key is None:
        columns[group_key] = np.arange(len(sizes)).repeat(sizes)
    if request.order_key is None:
        columns[order_key] = numbered(pa.table(columns), group_key, request.sort_by)
    return pa.table(columns), (group_key, order_key)


def open_in_memory(source: pa.Table | Mapping[str, Any], request: OpenOptions) -> Table:
    if isinstance(source, Mapping):
        frames = _from_arrays(source)
    else:
        # `pa.table` would export a Table and import it again, and pyarrow 20 crashes on exporting some views.
        frames = source if isinstance(source, pa.Table) else pa.table(source)
    index = frames.select(index_columns(PATH, frames.column_names, request))
    return assemble(index, [len(frames)], frames.schema, lambda targets: MemoryRows(frames, compact(targets)), request)


@dataclass(frozen=True, eq=False)
class MemoryRows:
    """Row `r` of `frames` is the table's row `targets[r]`, or none if that is -1."""

    frames: pa.Table
    targets: Rows

    format_name = "Arrow"
    files = ()

    @cached_property
    def identity(self) -> str:
        digest = _Digest(as_array(self.targets).tobytes())
        with pa.ipc.new_stream(pa.PythonFile(digest, "w"), self.frames.schema) as writer:
            writer.write_table(self.frames)
        return digest.hash.hexdigest()

    def load(self, kinds: Mapping[str, Kind]) -> tuple[dict[str, Column], list[Flaw]]:
        views = {name: self._view(name) for name in kinds if kinds[name] == "numeric"}
        rest = {name: kind for name, kind in kinds.items() if views.get(name) is None}
        num_rows = int(as_array(self.targets).max(initial=-1)) + 1 if rest else 0
        columns, faults = build_columns(self._stream, num_rows, rest, {}, spills=False)
        columns.update({name: ArrayColumn(view) for name, view in views.items() if view is not None})
        return columns, [Flaw.of(fault._replace(rows=np.sort(fault.rows)), PATH) for fault in faults]

    def origin(self, row: int) -> tuple[str, str, int]:
        return PATH, self.identity, row

    def verify(self, row: int) -> None:
        """Arrow's arrays do not change."""

    def _view(self, name: str) -> Any:
        """The column's own memory, where that is already one dense array in the table's order."""
        in_order = isinstance(self.targets, range) and self.targets.start == 0
        return dense(self.frames[name].chunk(0)) if in_order and self.frames[name].num_chunks == 1 else None

    def _stream(self, names: Sequence[str]) -> Iterator[Piece]:
        start = 0
        for batch in self.frames.select(names).to_batches(BATCH_ROWS):
            rows, start = as_array(self.targets[start : start + len(batch)]), start + len(batch)
            if (kept := rows >= 0).any():
                yield Piece(rows, batch) if kept.all() else Piece(rows[kept], without_views(batch).filter(kept))


class _Digest:
    """A file that keeps only the hash of what is written to it."""

    closed = False

    def __init__(self, start: bytes) -> None:
        self.hash = xxhash.xxh3_128(start)

    def write(self, data: bytes) -> None:
        self.hash.update(data)


def _from_arrays(arrays: Mapping[str, Any]) -> pa.Table:
    """A copy of `arrays`, each an array, a tensor or a list with one cell a frame."""
    columns = {}
    for name, values in arrays.items():
        try:
            columns[name] = _as_arrow(values)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"Column {name!r} must be an array or a list of like cells, one a frame: {error}."
            ) from None
    if len({len(column) for column in columns.values()}) > 1:
        lengths = {name: len(column) for name, column in columns.items()}
        raise ValueError(f"Every column must have one cell a frame, and their lengths are {lengths}.")
    return pa.table(columns)


def _as_arrow(values: Any) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(f"it is a {type(values).__name__}")
    if np.ma.isMaskedArray(values):
        return pa.array(values.tolist())
    if hasattr(values, "__array__") and (array := np.asarray(values)).dtype != object:
        # Copied, so that a later change to the caller's array is not seen. A read-only map stays on disk.
        is_fixed = isinstance(values, np.memmap) and not array.flags.writeable
        return from_numpy(array if is_fixed else array.copy())
    cells = list(values)
    if cells and all(hasattr(cell, "__array__") for cell in cells) and len({np.shape(cell) for cell in cells}) == 1:
        return from_numpy(np.stack(cells))
    return pa.array([cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells])
