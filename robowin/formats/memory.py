"""Tables in memory: Arrow tables, data frames, Hugging Face datasets and dicts of arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from robowin.errors import Problem
from robowin.formats.arrow import ArrowFormat, list_index_columns
from robowin.formats.base import OpenOptions
from robowin.formats.discovery import Source
from robowin.tables.arrow_types import from_numpy, without_views
from robowin.tables.column_builder import BATCH_ROWS, Piece, build_columns, view_as_dense
from robowin.tables.columns import ArrayColumn, Column, Kind
from robowin.windows import Episodes, Rows, as_array, compact

PATH = "the table in memory"


class MemoryFormat(ArrowFormat):
    name = "tables in memory"

    def __init__(self, source: Source, options: OpenOptions) -> None:
        super().__init__(source, options)
        frames = _as_arrow_table(source.given)
        self._frames = frames
        index = frames.select(list_index_columns(PATH, frames.column_names, options))
        self.arrange_rows(index, [len(frames)], frames.schema)

    @staticmethod
    def detect(source: Source) -> bool:
        given = source.given
        return isinstance(given, Mapping) or hasattr(given, "__arrow_c_stream__") or hasattr(given, "with_format")

    def select_rows(self, order: Rows) -> "MemoryRows":
        targets = np.full(len(self._frames), -1)
        targets[as_array(order)] = np.arange(len(order))
        return MemoryRows(self._frames, compact(targets))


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

    def load(self, kinds: Mapping[str, Kind]) -> tuple[dict[str, Column], list[Problem]]:
        views = {name: self._view(name) for name in kinds if kinds[name] == "numeric"}
        rest = {name: kind for name, kind in kinds.items() if views.get(name) is None}
        num_rows = int(as_array(self.targets).max(initial=-1)) + 1 if rest else 0
        columns, problems = build_columns(self._stream, num_rows, rest, {}, spills=False)
        columns.update({name: ArrayColumn(view) for name, view in views.items() if view is not None})
        return columns, [replace(problem, file=PATH) for problem in problems]

    def defer(self, kinds: Mapping[str, Kind], episodes: Episodes) -> dict[str, Column]:
        return {}

    def origin(self, row: int) -> tuple[str, str, int]:
        return PATH, self.identity, row

    def verify(self, row: int) -> None:
        """Do nothing, as Arrow's arrays do not change."""

    def _view(self, name: str) -> Any:
        """Return the column's own memory, if that is already one dense array in the table's order."""
        is_in_order = isinstance(self.targets, range) and self.targets.start == 0
        column = self.frames[name]
        return view_as_dense(column.chunk(0)) if is_in_order and column.num_chunks == 1 else None

    def _stream(self, names: Sequence[str]) -> Iterator[Piece]:
        start = 0
        for batch in self.frames.select(names).to_batches(BATCH_ROWS):
            rows = as_array(self.targets[start : start + len(batch)])
            start += len(batch)
            if (kept := rows >= 0).any():
                yield Piece(rows, batch) if kept.all() else Piece(rows[kept], without_views(batch).filter(kept))


class _Digest:
    """A file that keeps only the hash of what is written to it."""

    closed = False

    def __init__(self, start: bytes) -> None:
        self.hash = xxhash.xxh3_128(start)

    def write(self, data: bytes) -> None:
        self.hash.update(data)


def _as_arrow_table(given: Any) -> pa.Table:
    if isinstance(given, Mapping):
        return _copy_arrays(given)
    if hasattr(given, "with_format"):  # A Hugging Face dataset.
        given = given.with_format("arrow")[:]
    # `pa.table` would export a Table and import it again, and pyarrow 20 crashes on exporting some views.
    return given if isinstance(given, pa.Table) else pa.table(given)


def _copy_arrays(arrays: Mapping[str, Any]) -> pa.Table:
    """Copy `arrays`, each an array, a tensor or a list with one cell a frame, into an Arrow table."""
    columns = {}
    for name, values in arrays.items():
        try:
            columns[name] = copy_to_arrow(values)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"Column {name!r} must be an array or a list of like cells, one a frame: {error}."
            ) from None
    if len({len(column) for column in columns.values()}) > 1:
        lengths = {name: len(column) for name, column in columns.items()}
        raise ValueError(f"Every column must have one cell a frame, and their lengths are {lengths}.")
    return pa.table(columns)


def copy_to_arrow(values: Any) -> pa.Array:
    """Copy an array, a tensor or a list with one cell a frame."""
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
