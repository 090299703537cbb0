"""Tables in memory: a `pyarrow.Table`, or a dict of arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from robowin.tables.arrow.assembly import assemble, index_columns
from robowin.tables.arrow.building import BATCH_ROWS, Piece, build_columns
from robowin.tables.arrow.kinds import from_numpy, without_views
from robowin.tables.arrow.numbers import dense
from robowin.tables.columns import ArrayColumn, Column, Kind
from robowin.tables.flawed import Flaw
from robowin.tables.request import Request
from robowin.tables.table import Table
from robowin.windows.runs import Rows, as_array, compact

PATH = "the table in memory"


def open_in_memory(source: pa.Table | Mapping[str, Any], request: Request) -> Table:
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
