"""Reading one Parquet file, with its faults told as damage."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from robowin.errors import RESTORE_REMEDY, Damage, DatasetError
from robowin.storage.files import SourceFile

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
        raise DatasetError(Damage(file.path, (), "the file is empty", RESTORE_REMEDY))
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
            Damage(file.path, (), f"the file cannot be read as Parquet ({reason})", RESTORE_REMEDY)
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
