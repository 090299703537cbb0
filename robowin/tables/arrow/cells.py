"""Columns of Python cells, such as text, structs or encoded images, kept as Arrow arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from robowin.storage.shared import SharedFile
from robowin.tables import spill
from robowin.tables.arrow.kinds import plain
from robowin.tables.columns import ArrayColumn, nested_like
from robowin.windows.planner import Ints, Mask

NULL_IMAGE = "has a null image"


class CellColumn:
    """Row `r` is the cell at `places[r]` among the `chunks`, counted from 1. Place 0 is a missing cell.

    The chunks are in memory, or are Arrow streams in a file.
    """

    def __init__(self, chunks: Sequence[pa.Array] | SharedFile, places: ArrayColumn) -> None:
        self._stored, self._places = chunks, places
        self._chunks = [pa.nulls(1), *(_mapped(chunks) if isinstance(chunks, SharedFile) else chunks)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def take(self, rows: Ints) -> list[Any]:
        return nested_like(rows, self.cells(rows.ravel()))

    def cells(self, rows: Ints) -> list[Any]:
        places = self._places.take(rows)
        chunks = self._starts.searchsorted(places, side="right") - 1
        found = zip(chunks.tolist(), (places - self._starts[chunks]).tolist(), strict=True)
        return [self._chunks[chunk][position].as_py() for chunk, position in found]

    def rows_where(self, test: Callable[[pa.Array], Mask]) -> Ints:
        """The rows whose cells pass `test`, which is given whole chunks."""
        return np.flatnonzero(np.concatenate([test(chunk) for chunk in self._chunks])[self._places.values])

    def __reduce__(self) -> tuple[Any, ...]:
        return CellColumn, (self._stored, self._places)


class CellBuilder:
    """Collects a `CellColumn`. A camera's cells are its encoded bytes, and its nulls are `faults`."""

    def __init__(self, num_rows: int, is_camera: bool = False, spills: bool = True) -> None:
        self.faults: list[tuple[Ints, str]] = []
        self._is_camera, self._spills = is_camera, spills
        self._places = spill.zeroed_column((num_rows,), np.int64)
        self._chunks: list[pa.Array] = []
        self._file: SharedFile | None = None
        self._count = self._bytes = 0

    def add(self, rows: Ints, array: pa.Array) -> None:
        array = plain(array)
        if self._is_camera and pa.types.is_struct(array.type):
            array = array.flatten()[array.type.get_field_index("bytes")]
        if self._is_camera and array.null_count:
            self.faults.append((rows[array.is_null().to_numpy(zero_copy_only=False)], NULL_IMAGE))
        self._places.values[rows] = np.arange(len(rows)) + (self._count + 1)
        self._count, self._bytes = self._count + len(rows), self._bytes + array.nbytes
        self._chunks.append(array)
        if self._spills and self._bytes > spill.MAX_HEAP_BYTES:
            self._file = self._file or SharedFile.on_disk()
            while self._chunks:
                spill.append(self._file, _as_stream(self._chunks.pop(0)))

    def finish(self) -> CellColumn:
        return CellColumn(self._file or self._chunks, self._places)


def _as_stream(array: pa.Array) -> pa.Buffer:
    batch, sink = pa.record_batch([array], ["cells"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _mapped(file: SharedFile) -> list[pa.Array]:
    source = pa.BufferReader(pa.py_buffer(file.map()))
    chunks: list[pa.Array] = []
    while source.tell() < source.size():
        chunks.extend(batch.column(0) for batch in pa.ipc.open_stream(source))
    return chunks
