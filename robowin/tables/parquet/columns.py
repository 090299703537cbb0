"""Columns loaded from Parquet files, in one pass and in bounded memory."""

from bisect import bisect_left
from collections.abc import Generator, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from robowin.errors import DatasetError
from robowin.tables.arrow.building import BATCH_BYTES, BATCH_ROWS, Fault, Piece, build_columns
from robowin.tables.arrow.kinds import without_views
from robowin.tables.columns import Column, Kind
from robowin.tables.flawed import Flaw
from robowin.tables.parquet.files import announce, only_columns, opened
from robowin.tables.parquet.placement import Part, Placement
from robowin.windows.planner import Ints
from robowin.windows.runs import Rows, as_array


def load_columns(
    parts: Sequence[Part],
    num_rows: int,
    kinds: Mapping[str, Kind],
    dtypes: Mapping[str, DTypeLike] | None = None,
) -> tuple[dict[str, Column], list[Flaw]]:
    """The columns `kinds`, of `num_rows` each, and their flaws. Only a file that has changed raises.

    A numeric column is an `ArrayColumn`, cast to its entry in `dtypes`, with zeros where it is flawed. The
    others hold Python cells, with None there. A camera's cells are its encoded bytes.
    """
    unread: dict[tuple[str, int], Flaw] = {}

    def stream(names: Sequence[str]) -> Iterator[Piece]:
        for position, part in enumerate(parts):
            causes = yield from _read_part(part, names)
            for name, cause in causes.items():
                unread[name, position] = Flaw(name, part.file.path, np.sort(as_array(part.table_rows)), cause)

    columns, faults = build_columns(stream, num_rows, kinds, dtypes or {})
    return columns, [*unread.values(), *_by_file(faults, parts)]


def _read_part(part: Part, names: Sequence[str]) -> Generator[Piece, None, dict[str, str]]:
    """Yields the part's cells, and returns why any column could not be read."""
    if not len(part.source_rows):
        return {}
    try:
        with opened(part.file) as parquet:
            held = set(parquet.schema_arrow.names)
            stored = [name for name in names if name in held]
            if part.source_rows[-1] >= parquet.metadata.num_rows:
                return dict.fromkeys(names, f"the file has only {parquet.metadata.num_rows} rows")
            yield from _pieces(parquet, part, stored) if stored else ()
    except DatasetError as error:
        part.file.verify()
        return dict.fromkeys(names, error.damage[0].cause)
    rows, absent = part.table_rows, [name for name in names if name not in held]
    if constants := {name: pa.repeat(part.constants[name], len(rows)) for name in absent if name in part.constants}:
        yield Piece(as_array(rows), pa.record_batch(constants))
    return {name: f"column {name!r} is absent" for name in absent if name not in constants}


def _pieces(parquet: pq.ParquetFile, part: Part, names: Sequence[str]) -> Iterator[Piece]:
    end = 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        start, end = end, end + group.num_rows
        stop = bisect_left(part.source_rows, end)
        done = bisect_left(part.source_rows, start, hi=stop)
        if done == stop:
            continue
        announce(part.file, [group], names)
        size = min(max(BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), BATCH_ROWS)
        for batch in parquet.iter_batches(size, [number], names, use_threads=False):
            reached = bisect_left(part.source_rows, start + len(batch), done, stop)
            if reached > done:
                wanted = _taken(only_columns(batch, names), part.source_rows[done:reached], start)
                yield Piece(as_array(part.table_rows[done:reached]), wanted)
            start, done = start + len(batch), reached
            if done == stop:
                break


def _taken(batch: pa.RecordBatch, rows: Rows, start: int) -> pa.RecordBatch:
    """The file's `rows`, from a batch that begins at its row `start`."""
    return batch if len(rows) == len(batch) else without_views(batch).take(as_array(rows) - start)


def _by_file(faults: Sequence[Fault], parts: Sequence[Part]) -> Iterator[Flaw]:
    grouped: dict[tuple[str, str], list[Ints]] = {}
    for column, rows, problem in faults:
        grouped.setdefault((column, problem), []).append(rows)
    placement = Placement.of(parts if faults else ())
    for (column, problem), pieces in grouped.items():
        rows = np.sort(np.concatenate(pieces))
        owners = placement.owning(rows)
        for owner in np.unique(owners):
            yield Flaw.of(Fault(column, rows[owners == owner], problem), parts[owner].file.path)
