"""Tables in Parquet files."""

import errno
import re
from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import DTypeLike

from robowin.errors import RESTORE_REMEDY, SKIP_REMEDY, DatasetError, Problem
from robowin.formats.arrow import assemble, index_columns
from robowin.formats.base import OpenOptions
from robowin.formats.discovery import PARQUET, refuse_misnamed
from robowin.io.files import SourceFile
from robowin.tables.arrow_types import plain_type, without_views
from robowin.tables.column_builder import BATCH_BYTES, BATCH_ROWS, Fault, Piece, build_columns
from robowin.tables.columns import Column, Kind
from robowin.tables.damage import Flaw, without_damage
from robowin.tables.file_map import FileMap, Part
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import Rows, as_array, compact

READ_BUFFER_BYTES = 1 << 20
EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def read_schema(file: SourceFile) -> pa.Schema:
    with opened(file) as parquet:
        return parquet.schema_arrow


def read_small(file: SourceFile, names: Sequence[str] | None = None) -> pa.Table:
    """Those of the columns `names` that the file has, or all, read whole."""
    with opened(file) as parquet:
        return only_columns(parquet.read(names, use_threads=False), names)


@contextmanager
def opened(file: SourceFile) -> Iterator[pq.ParquetFile]:
    """The file, with a failure to read it, or a change in it meanwhile, raised as `DatasetError`."""
    if not file.size:
        raise DatasetError(Problem(file.path, (), "the file is empty", RESTORE_REMEDY))
    try:
        with file.open() as handle:
            yield pq.ParquetFile(
                handle, buffer_size=READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
    except (ConnectionError, PermissionError):  # Neither is damage, and neither must ever be skipped.
        raise
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno in EXHAUSTED:
            raise
        file.verify()
        reason = " ".join(str(error).split()).rstrip(".")
        raise DatasetError(
            Problem(file.path, (), f"the file cannot be read as Parquet ({reason})", RESTORE_REMEDY)
        ) from error
    file.verify()


def announce(file: SourceFile, groups: Iterable[pq.RowGroupMetaData], names: Sequence[str]) -> None:
    """Let a remote `file` fetch these columns of these row groups together. A small one comes whole anyway."""
    if file.size > READ_BUFFER_BYTES:
        prefixes = tuple(f"{name}." for name in names)
        chunks = (group.column(position) for group in groups for position in range(group.num_columns))
        wanted = (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
        file.prefetch([(c.dictionary_page_offset or c.data_page_offset, c.total_compressed_size) for c in wanted])


def only_columns(read: pa.Table, names: Sequence[str] | None) -> pa.Table:
    # Arrow takes a name as a prefix too, so asking for "a.b" also brings a struct "a".
    found = read.schema.names
    return read if names is None or set(found) <= set(names) else read.select([n for n in found if n in names])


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
    placement = FileMap.of(parts if faults else ())
    for (column, problem), pieces in grouped.items():
        rows = np.sort(np.concatenate(pieces))
        owners = placement.find_owners(rows)
        for owner in np.unique(owners):
            yield Flaw.of(Fault(column, rows[owners == owner], problem), parts[owner].file.path)


class _Survey(NamedTuple):
    file: SourceFile
    size: int
    constants: Mapping[str, Any]
    schema: pa.Schema
    keys: pa.Table


def open_parquet(files: Mapping[str, SourceFile], request: OpenOptions) -> Table:
    """The table in `files`, by their paths below the folder that was named. Only keys and filters are read."""
    surveys, damage = [], []
    for file, constants in zip(files.values(), _partitions(list(files)), strict=True):
        try:
            surveys.append(_survey(file, constants, request))
        except DatasetError as error:
            if not error.damage:
                raise
            refuse_misnamed(file, PARQUET)
            damage += error.damage
            surveys.append(_Survey(file, 0, {}, pa.schema([]), pa.table({})))
    if len(damage) == len(files):
        raise DatasetError(*damage)
    damage = [replace(found, remedy=SKIP_REMEDY) for found in damage]
    if damage and request.on_damage == "error":
        raise DatasetError(*damage)
    filled = [survey for survey in surveys if survey.size] or surveys
    sizes = [survey.size for survey in surveys]
    table = assemble(_joined_keys(filled), sizes, _fields(filled), partial(_placed, surveys), request)
    return without_damage(table, damage, request.on_damage)


class ParquetRows:
    format_name = "Parquet"

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts, self._placement = parts, FileMap.of(parts)
        self.files = self._placement.files

    @property
    def identity(self) -> str:
        digest = xxhash.xxh3_128()
        for part in self._parts:
            digest.update(part.file.identity.encode(errors="surrogateescape"))
            for rows in (part.source_rows, part.table_rows):
                digest.update(repr(rows).encode() if isinstance(rows, range) else rows.tobytes())
        return digest.hexdigest()

    def load(self, kinds: Mapping[str, Kind]) -> tuple[dict[str, Column], list[Flaw]]:
        return load_columns(self._parts, sum(len(part.table_rows) for part in self._parts), kinds)

    def origin(self, row: int) -> tuple[str, str, int]:
        return self._placement.origin(row)

    def verify(self, row: int) -> None:
        self._placement.verify(row)


def _survey(file: SourceFile, constants: Mapping[str, Any], request: OpenOptions) -> _Survey:
    with opened(file) as parquet:
        schema, size = parquet.schema_arrow, parquet.metadata.num_rows
        constants = {name: value for name, value in constants.items() if name not in schema.names}
        try:
            wanted = index_columns(file.path, [*schema.names, *constants], request)
        except DatasetError as error:  # The file is sound. It is the keys that do not fit it.
            raise DatasetError(str(error)) from None
        announce(file, map(parquet.metadata.row_group, range(parquet.num_row_groups)), wanted)
        stored = parquet.read([name for name in wanted if name not in constants], use_threads=False)
    keys = {name: pa.repeat(constants[name], size) if name in constants else stored[name] for name in wanted}
    for name, value in constants.items():
        schema = schema.append(pa.field(name, value.type))
    # Files written apart differ in whether they keep text as a dictionary.
    plain = {
        name: key.cast(plain_type(key.type)) if pa.types.is_dictionary(key.type) else key for name, key in keys.items()
    }
    return _Survey(file, size, constants, schema, pa.table(plain))


def _partitions(names: Sequence[str]) -> list[dict[str, pa.Scalar]]:
    """The columns that Hive-style folders, such as `episode_index=3/`, give each file."""
    found = [{key: unquote(text) for key, text in re.findall(r"([^/=]+)=([^/]*)/", name)} for name in names]
    texts = {key for values in found for key, text in values.items() if not re.fullmatch(r"0|-?[1-9]\d{0,17}", text)}
    return [{key: pa.scalar(text if key in texts else int(text)) for key, text in values.items()} for values in found]


def _joined_keys(surveys: Sequence[_Survey]) -> pa.Table:
    try:
        return pa.concat_tables([survey.keys for survey in surveys], promote_options="permissive")
    except pa.ArrowException as error:
        cause = f"it and the files beside it disagree on a column's type ({error})"
        raise DatasetError(Problem(surveys[0].file.path, (), cause, "Open files of one schema.")) from None


def _fields(surveys: Sequence[_Survey]) -> list[pa.Field]:
    """Every column of any file, with the first type that says what it holds."""
    fields: dict[str, pa.Field] = {}
    for survey in surveys:
        for name in survey.schema.names:
            if name not in fields or pa.types.is_null(fields[name].type):
                fields[name] = survey.schema.field(name)
    return list(fields.values())


def _placed(surveys: Sequence[_Survey], targets: Ints) -> ParquetRows:
    parts = []
    for survey, own in zip(surveys, np.split(targets, np.cumsum([survey.size for survey in surveys])), strict=False):
        if len(rows := np.flatnonzero(own >= 0)):
            parts.append(Part(survey.file, compact(rows), compact(own[rows]), survey.constants))
    return ParquetRows(parts)
