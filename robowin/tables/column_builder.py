"""Columns built from a stream of Arrow batches, in one pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from robowin.errors import Problem
from robowin.io.shared_memory import SharedFile
from robowin.tables import columns
from robowin.tables.arrow_types import classify_type, get_image_bytes, is_list, unwrap_array
from robowin.tables.columns import ArrayColumn, Column, Kind, nest_like
from robowin.tables.damage import NULL, NULL_IMAGE, RAGGED, describe_cells
from robowin.types import Ints, Mask

Shape = tuple[int, ...]

BATCH_ROWS = 65_536
BATCH_BYTES = 8 << 20
JOINED_BYTES = 512 << 10


class Piece(NamedTuple):
    """Some columns' cells, and the table's rows that they belong in."""

    rows: Ints
    batch: pa.RecordBatch


def build_columns(
    stream: Callable[[Sequence[str]], Iterable[Piece]],
    num_rows: int,
    kinds: Mapping[str, Kind],
    dtypes: Mapping[str, DTypeLike],
    spills: bool = True,
) -> tuple[dict[str, Column], list[Problem]]:
    """Build columns of `num_rows` cells, and describe the unusable cells by their column and rows.

    Args:
        stream: Yields the cells of the named columns. It is called again if a column's first cells had a rare shape.
        num_rows: The length of each column.
        kinds: The columns to build. A camera's cells are its encoded bytes.
        dtypes: What to cast some numeric columns to.
        spills: Whether large columns of cells move to a file. If not, they stay in the batches that bring them.
    """
    numbers = {name: NumberBuilder(num_rows, dtypes.get(name)) for name in kinds if kinds[name] == "numeric"}
    builders = {name: numbers.get(name) or CellBuilder(num_rows, kinds[name] == "camera", spills) for name in kinds}
    _fill(builders, stream)
    rebuilders = {
        name: NumberBuilder(num_rows, dtypes.get(name), shape)
        for name, builder in numbers.items()
        for shape, _ in builder.shapes.most_common(1)
        if shape != builder.shape
    }
    _fill(rebuilders, stream)
    builders.update(rebuilders)
    problems = [problem for name in kinds for problem in _describe_complaints(name, builders[name].complaints)]
    return {name: builder.finish() for name, builder in builders.items()}, problems


class CellColumn:
    """Row `r` is the cell at `places[r]` among the `chunks`, counted from 1. Place 0 is a missing cell.

    The chunks are in memory, or are Arrow streams in a file.
    """

    def __init__(self, chunks: Sequence[pa.Array] | SharedFile, places: ArrayColumn) -> None:
        self._stored = chunks
        self._places = places
        self._chunks = [pa.nulls(1), *(_map_chunks(chunks) if isinstance(chunks, SharedFile) else chunks)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> list[Any]:
        return nest_like(rows, self.cells(rows.ravel()))

    def cells(self, rows: Ints) -> list[Any]:
        places = self._places.take(rows)
        chunks = self._starts.searchsorted(places, side="right") - 1
        found = zip(chunks.tolist(), (places - self._starts[chunks]).tolist(), strict=True)
        return [self._chunks[chunk][position].as_py() for chunk, position in found]

    def find_rows(self, test: Callable[[pa.Array], Mask]) -> Ints:
        """Find the rows whose cells pass `test`, which is given whole chunks."""
        return np.flatnonzero(np.concatenate([test(chunk) for chunk in self._chunks])[self._places.values])

    def __reduce__(self) -> tuple[Any, ...]:
        return CellColumn, (self._stored, self._places)


class CellBuilder:
    """Collects a `CellColumn`. A camera's cells are its encoded bytes, and its nulls are `complaints`."""

    def __init__(self, num_rows: int, is_camera: bool = False, spills: bool = True) -> None:
        self.complaints: list[tuple[Ints, str]] = []
        self._is_camera = is_camera
        self._spills = spills
        self._places = columns.allocate_column((num_rows,), np.int64)
        self._chunks: list[pa.Array] = []
        self._file: SharedFile | None = None
        self._count = self._bytes = 0

    def add(self, rows: Ints, array: pa.Array) -> None:
        array = get_image_bytes(array) if self._is_camera else unwrap_array(array)
        if self._is_camera and array.null_count:
            self.complaints.append((rows[array.is_null().to_numpy(zero_copy_only=False)], NULL_IMAGE))
        self._places.values[rows] = np.arange(len(rows)) + (self._count + 1)
        self._count = self._count + len(rows)
        self._bytes = self._bytes + array.nbytes
        self._chunks.append(array)
        if self._spills and self._bytes > columns.MAX_HEAP_BYTES:
            self._file = self._file or SharedFile.on_disk()
            while self._chunks:
                columns.append(self._file, _serialize(self._chunks.pop(0)))

    def finish(self) -> CellColumn:
        return CellColumn(self._file or self._chunks, self._places)


def _serialize(array: pa.Array) -> pa.Buffer:
    batch = pa.record_batch([array], ["cells"])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _map_chunks(file: SharedFile) -> list[pa.Array]:
    source = pa.BufferReader(pa.py_buffer(file.map()))
    chunks: list[pa.Array] = []
    while source.tell() < source.size():
        chunks.extend(batch.column(0) for batch in pa.ipc.open_stream(source))
    return chunks


class NumberBuilder:
    """Collects a column of cells of one `shape`, by default the commonest among the first that it sees.

    Any other cell is left zero and noted in `complaints`. `shapes` counts them all, to show if that guess was right.
    """

    def __init__(self, num_rows: int, dtype: DTypeLike | None = None, shape: Shape | None = None) -> None:
        self.complaints: list[tuple[Ints, str]] = []
        self.shapes: Counter[Shape] = Counter()
        self.shape = shape
        self._num_rows = num_rows
        self._dtype = dtype
        self._column: ArrayColumn | None = None

    def add(self, rows: Ints, array: pa.Array) -> None:
        if classify_type(array.type) != "numeric":
            all_null = array.null_count == len(array)
            self.complaints.append((rows, NULL if all_null else f"holds {array.type}, not numbers"))
            return
        values = view_as_dense(array)
        if values is None or self.shape not in (None, values.shape[1:]):
            rows, values = self._keep_fitting(rows, unwrap_array(array))
        else:
            self.shape = values.shape[1:]
            self.shapes[self.shape] += len(rows)
        if len(rows):
            self._store(rows, values)

    def finish(self) -> ArrayColumn:
        return self._column or columns.allocate_column((self._num_rows,), self._dtype or np.float32)

    def _keep_fitting(self, rows: Ints, array: pa.Array) -> tuple[Ints, Any]:
        """Return the rows and values of the cells that fit, and note the rest in `complaints`."""
        shapes, null, uneven = _measure(array)
        self.shapes.update(map(tuple, shapes[:, ~(null | uneven)].T.tolist()))
        if self.shape is None and self.shapes:
            self.shape = self.shapes.most_common(1)[0][0]
        fits = _match_shape(shapes, self.shape) & ~(null | uneven)
        self.complaints += [(rows[null], NULL), (rows[~(fits | null)], RAGGED)]
        values = view_as_dense(array.filter(fits)) if fits.any() else None
        return rows[fits], values if values is None else values.reshape(len(values), *self.shape or ())

    def _store(self, rows: Ints, values: Any) -> None:
        held = self._column
        dtype = self._dtype or (np.result_type(held.values, values) if held else values.dtype)
        if held is None or held.values.dtype != dtype:
            self._column = columns.allocate_column((self._num_rows, *values.shape[1:]), dtype)
            if held:  # A later file stores a wider type.
                self._column.values[:] = held.values
        consecutive = (np.diff(rows) == 1).all()
        self.finish().values[slice(rows[0], rows[-1] + 1) if consecutive else rows] = values


def view_as_dense(array: pa.Array) -> NDArray[Any] | None:
    """View the cells as one array `[N, ...]`, without a copy where Arrow allows. None if any is null or uneven."""
    shape = [len(array)]
    array = unwrap_array(array)
    while is_list(array.type) and not array.null_count:
        fixed = pa.types.is_fixed_size_list(array.type)
        widths = np.array([array.type.list_size]) if fixed else np.diff(array.offsets.to_numpy())
        if (widths != widths[:1]).any():
            return None
        shape.append(int(widths.max(initial=0)))
        array = unwrap_array(array.flatten())
    return None if array.null_count else array.to_numpy(zero_copy_only=False).reshape(shape)


def find_misfits(array: pa.Array, shape: Shape) -> Mask:
    """Mark the cells that are no arrays, or differ from `shape` in a side that is not -1. Nulls are not judged."""
    shapes, null, wrong = _measure(array)
    if len(shapes) == len(shape):
        is_filled = np.ones(len(array), bool)
        for found, side in zip(shapes, shape, strict=True):
            wrong |= is_filled & (side >= 0) & (found != side)
            is_filled &= found > 0
    return wrong & ~null


def _measure(array: pa.Array) -> tuple[Ints, Mask, Mask]:
    """Find each cell's shape, `[depth, N]`; whether it holds a null; whether its inner lists differ in length."""
    count = len(array)
    null = np.zeros(count, bool)
    uneven = np.zeros(count, bool)
    shapes: list[Ints] = []
    owners = np.arange(count)
    while True:
        if array.null_count:
            null[owners[array.is_null().to_numpy(zero_copy_only=False)]] = True
        if not is_list(array.type):
            return np.array(shapes, np.int64).reshape(len(shapes), count), null, uneven
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        widths = np.zeros(count, np.int64)
        widths[owners] = lengths
        uneven[owners[widths[owners] != lengths]] = True
        shapes.append(widths)
        array = unwrap_array(array.flatten())
        owners = owners.repeat(lengths)


def _match_shape(shapes: Ints, shape: Shape | None) -> Mask:
    # Writers store one number either bare or in a list, so those two match.
    if shape is not None and len(shape) != len(shapes) and set(shape) <= {1}:
        return np.asarray((shapes == 1).all(axis=0))
    if shape is None or len(shape) != len(shapes):
        return np.zeros(shapes.shape[1], bool)
    return np.asarray((shapes == np.array(shape)[:, None]).all(axis=0))


def _describe_complaints(name: str, complaints: Iterable[tuple[Ints, str]]) -> list[Problem]:
    """Make one problem of all the rows that share a complaint."""
    grouped: dict[str, list[Ints]] = {}
    for rows, complaint in complaints:
        if len(rows):
            grouped.setdefault(complaint, []).append(rows)
    return [describe_cells(name, np.sort(np.concatenate(rows)), complaint) for complaint, rows in grouped.items()]


def _fill(
    builders: Mapping[str, NumberBuilder | CellBuilder], stream: Callable[[Sequence[str]], Iterable[Piece]]
) -> None:
    for rows, batch in _join_pieces(stream(list(builders))) if builders else ():
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            builders[name].add(rows, array)


def _join_pieces(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Join small pieces, so that thousands of tiny files cost the builders no more than one large one."""
    held: list[Piece] = []
    size = 0
    for piece in pieces:
        added = piece.batch.get_total_buffer_size()
        if held and (size + added > JOINED_BYTES or piece.batch.schema != held[0].batch.schema):
            yield _concatenate(held)
            held = []
            size = 0
        held.append(piece)
        size += added
    if held:
        yield _concatenate(held)


def _concatenate(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    rows, batches = zip(*pieces, strict=True)
    return Piece(np.concatenate(rows), pa.concat_batches(batches))
