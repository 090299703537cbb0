"""Reading columns from Parquet files, for plain tables and LeRobot datasets alike."""

import threading
from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from robowin.errors import RESTORE_REMEDY, DatasetError, Problem, is_system_failure
from robowin.io.files import SourceFile, is_local
from robowin.io.system import choose_num_workers
from robowin.tables.arrow_types import classify_type, get_image_bytes, is_binary, unwrap_type, without_views
from robowin.tables.column_builder import BATCH_BYTES, BATCH_ROWS, Piece, build_columns
from robowin.tables.columns import Column, Kind
from robowin.tables.damage import CELL_REMEDY, name_episodes
from robowin.tables.deferred import CAN_DEFER, DeferredCells
from robowin.tables.file_map import FileMap
from robowin.types import Ints
from robowin.windows import Episodes, Rows, as_array

READ_BUFFER_BYTES = 1 << 20
# A column of bytes up to this size is loaded at once, which needs no temporary file.
MAX_EAGER_BYTES = 1 << 20
# The footer of a file with more row groups than this is kept, and not parsed again for each of them.
MAX_REREAD_GROUPS = 16

# The columns that a file does not store, with the one value that each has in it.
Constants = Mapping[str, pa.Scalar]


def load_columns(
    file_map: FileMap,
    kinds: Mapping[str, Kind],
    dtypes: Mapping[str, DTypeLike] | None = None,
    constants: Mapping[str, Constants] | None = None,
) -> tuple[dict[str, Column], list[Problem]]:
    """Load the columns `kinds`, and describe their unusable cells by file. Only a file that has changed raises.

    A numeric column is an `ArrayColumn`, cast to its entry in `dtypes`, with zeros for unusable cells. The
    others hold Python cells, with None for those. A camera's cells are its encoded bytes.
    """
    stop = threading.Event()
    load = partial(_load_together, file_map, dtypes or {}, constants or {}, stop)
    # Each thread opens every file, which only long ones are worth. Ctrl-C could not end one that waits out an outage.
    is_long = file_map.num_rows > BATCH_ROWS * len(file_map.files)
    if not is_long or min(choose_num_workers(), len(kinds)) < 2 or not all(map(is_local, file_map.files)):
        return load(kinds)
    with ThreadPoolExecutor(choose_num_workers()) as pool:
        try:
            loaded = list(pool.map(load, [{name: kind} for name, kind in kinds.items()]))
        finally:
            stop.set()
    columns = {name: column for own, _ in loaded for name, column in own.items()}
    return columns, [problem for _, problems in loaded for problem in problems]


def _load_together(
    file_map: FileMap,
    dtypes: Mapping[str, DTypeLike],
    constants: Mapping[str, Constants],
    stop: threading.Event,
    kinds: Mapping[str, Kind],
) -> tuple[dict[str, Column], list[Problem]]:
    """Load columns in one pass over the files, which ends early once `stop` is set."""
    unread: dict[tuple[str, str], Problem] = {}

    def stream(names: Sequence[str]) -> Iterator[Piece]:
        for file, source_rows, table_rows in file_map.iter_files():
            causes = yield from _read_file(file, source_rows, table_rows, names, constants.get(file.path, {}))
            for name, cause in causes.items():
                rows = np.sort(as_array(table_rows))
                unread[name, file.path] = Problem(file.path, (), cause, CELL_REMEDY, column=name, rows=rows)

    def stream_until_stopped(names: Sequence[str]) -> Iterator[Piece]:
        return takewhile(lambda _: not stop.is_set(), stream(names))

    columns, problems = build_columns(stream_until_stopped, file_map.num_rows, kinds, dtypes)
    return columns, [*unread.values(), *file_map.split_by_file(problems)]


def _read_file(
    file: SourceFile, source_rows: Rows, table_rows: Rows, names: Sequence[str], constants: Constants
) -> Generator[Piece, None, dict[str, str]]:
    """Yield the cells at the file's `source_rows`, and return why any column could not be read."""
    try:
        with open_parquet(file) as parquet:
            held = set(parquet.schema_arrow.names)
            if source_rows[-1] >= parquet.metadata.num_rows:
                return dict.fromkeys(names, f"the file has only {parquet.metadata.num_rows} rows")
            if stored := [name for name in names if name in held]:
                for places, batch in _read_rows(file, parquet, source_rows, stored):
                    yield Piece(as_array(table_rows[places]), batch)
    except DatasetError as error:
        file.verify()
        return dict.fromkeys(names, error.damage[0].cause)
    absent = [name for name in names if name not in held]
    if repeated := {name: pa.repeat(constants[name], len(table_rows)) for name in absent if name in constants}:
        yield Piece(as_array(table_rows), pa.record_batch(repeated))
    return {name: f"column {name!r} is absent" for name in absent if name not in repeated}


def _read_rows(
    file: SourceFile, parquet: pq.ParquetFile, rows: Rows, names: Sequence[str]
) -> Iterator[tuple[slice, pa.RecordBatch]]:
    """Yield the file's ascending `rows` in batches, each with its place among them. Other row groups are skipped."""
    for number, start, places in _find_row_groups(parquet.metadata, rows):
        prefetch_columns(file, [parquet.metadata.row_group(number)], names)
        yield from _read_row_group(parquet, number, start, rows, places, names, BATCH_BYTES)


def _find_row_groups(footer: pq.FileMetaData, rows: Rows) -> Iterator[tuple[int, int, slice]]:
    """Yield the number and first row of each row group that has any of the ascending `rows`, and their places."""
    start = 0
    for number in range(footer.num_row_groups):
        end = start + footer.row_group(number).num_rows
        places = slice(bisect_left(rows, start), bisect_left(rows, end))
        if places.start < places.stop:
            yield number, start, places
        start = end


def _read_row_group(
    parquet: pq.ParquetFile, number: int, start: int, rows: Rows, places: slice, names: Sequence[str], batch_bytes: int
) -> Iterator[tuple[slice, pa.RecordBatch]]:
    """Yield `rows[places]` in batches, from the row group that begins at the file's row `start`."""
    group = parquet.metadata.row_group(number)
    size = min(max(batch_bytes * group.num_rows // max(group.total_byte_size, 1), 1), BATCH_ROWS)
    done = places.start
    for batch in parquet.iter_batches(size, [number], names, use_threads=False):
        reached = bisect_left(rows, start + len(batch), done, places.stop)
        if reached > done:
            yield slice(done, reached), _take_rows(_keep_only(batch, names), rows[done:reached], start)
        start += len(batch)
        done = reached
        if done == places.stop:
            break


def _take_rows(batch: pa.RecordBatch, rows: Rows, start: int) -> pa.RecordBatch:
    """Take the file's `rows` from a batch that begins at its row `start`."""
    return batch if len(rows) == len(batch) else without_views(batch).take(as_array(rows) - start)


def defer_columns(
    file_map: FileMap, kinds: Mapping[str, Kind], episodes: Episodes, allows_null_images: bool = True
) -> dict[str, Column]:
    """Open the columns among `kinds` that hold many bytes, such as images, to be loaded by row group as they are read.

    Only footers are read. A column in which they show something amiss is left for `load_columns` to describe.
    """
    groups: dict[str, list[_RowGroup]] = {name: [] for name in kinds if kinds[name] != "numeric" and CAN_DEFER}
    for file, source_rows, table_rows in file_map.iter_files() if groups else ():
        try:
            with open_parquet(file) as parquet:
                footer = parquet.metadata
                schema = parquet.schema_arrow
        except DatasetError:
            return {}
        leaves = {footer.schema.column(position).path: position for position in range(footer.num_columns)}
        kept_footer = footer if footer.num_row_groups > MAX_REREAD_GROUPS else None
        for name in list(groups):
            leaf = leaves.get(_name_bytes_leaf(schema, name, kinds[name]))
            if leaf is None or source_rows[-1] >= footer.num_rows:
                del groups[name]
                continue
            for number, start, places in _find_row_groups(footer, source_rows):
                chunk = footer.row_group(number).column(leaf)
                if kinds[name] == "camera" and not allows_null_images and _may_have_nulls(chunk):
                    del groups[name]
                    break
                where = (number, start, source_rows[places], table_rows[places], _locate_chunk(chunk))
                groups[name].append(_RowGroup(file, kept_footer, name, episodes, *where))
        if not groups:
            break
    is_remote = not all(map(is_local, file_map.files))
    large = [name for name in groups if sum(group.nbytes for group in groups[name]) > MAX_EAGER_BYTES]
    return {name: DeferredCells(groups[name], file_map.num_rows, is_remote) for name in large}


@dataclass(frozen=True, eq=False)
class _RowGroup:
    """A `Part` of the column `name`. The group begins at the file's row `start`, and `span` locates its bytes."""

    file: SourceFile
    footer: pq.FileMetaData | None
    name: str
    episodes: Episodes
    number: int
    start: int
    source_rows: Rows
    table_rows: Rows
    span: tuple[int, int]

    @property
    def nbytes(self) -> int:
        return self.span[1]

    def prefetch(self) -> None:
        self.file.prefetch([self.span])

    def read(self) -> Iterator[tuple[Ints, pa.Array]]:
        rows = self.source_rows
        try:
            with open_parquet(self.file, self.footer) as parquet:
                batches = _read_row_group(
                    parquet, self.number, self.start, rows, slice(0, len(rows)), [self.name], READ_BUFFER_BYTES
                )
                for places, batch in batches:
                    yield as_array(self.table_rows[places]), get_image_bytes(batch.column(0))
        except DatasetError as error:
            self.file.verify()
            problem = replace(error.damage[0], remedy=CELL_REMEDY, rows=as_array(self.table_rows))
            raise DatasetError(name_episodes(problem, self.episodes)) from error


def _name_bytes_leaf(schema: pa.Schema, name: str, kind: Kind) -> str:
    """Give the path in Parquet of a column's bytes, or "" if its cells are something else."""
    if (position := schema.get_field_index(name)) < 0:
        return ""
    stored = schema.field(position).type
    if kind == classify_type(stored) == "camera":
        return f"{name}.bytes" if is_binary(unwrap_type(stored)["bytes"].type) else ""
    return name if is_binary(stored) else ""


def _may_have_nulls(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.statistics is None or chunk.statistics.null_count != 0


def _locate_chunk(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Return the offset and the size of a column's bytes in one row group."""
    return chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size


def read_schema(file: SourceFile) -> pa.Schema:
    with open_parquet(file) as parquet:
        return parquet.schema_arrow


def read_small(file: SourceFile, names: Sequence[str] | None = None) -> pa.Table:
    """Read whole those of the columns `names` that the file has, or all."""
    with open_parquet(file) as parquet:
        return _keep_only(parquet.read(names, use_threads=False), names)


@contextmanager
def open_parquet(file: SourceFile, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    """Open the file. A failure to read it, or a change in it meanwhile, raises `DatasetError`."""
    if not file.size:
        raise DatasetError(Problem(file.path, (), "the file is empty", RESTORE_REMEDY))
    try:
        with file.open() as handle:
            yield pq.ParquetFile(
                handle,
                metadata=footer,
                buffer_size=READ_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError, UnicodeDecodeError) as error:
        if is_system_failure(error):
            raise
        file.verify()
        reason = " ".join(str(error).split()).rstrip(".")
        raise DatasetError(
            Problem(file.path, (), f"the file cannot be read as Parquet ({reason})", RESTORE_REMEDY)
        ) from error
    file.verify()


def prefetch_columns(file: SourceFile, groups: Iterable[pq.RowGroupMetaData], names: Sequence[str]) -> None:
    """Let a remote `file` fetch these columns of these row groups together. A small one comes whole anyway."""
    if file.size > READ_BUFFER_BYTES:
        prefixes = tuple(f"{name}." for name in names)
        chunks = (group.column(position) for group in groups for position in range(group.num_columns))
        wanted = (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
        file.prefetch(list(map(_locate_chunk, wanted)))


def _keep_only(read: pa.Table, names: Sequence[str] | None) -> pa.Table:
    # Arrow takes a name as a prefix too, so asking for "a.b" also brings a struct "a".
    found = read.schema.names
    return read if names is None or set(found) <= set(names) else read.select([n for n in found if n in names])
