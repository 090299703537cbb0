"""A shard's index: made by one scan, and kept as a derived cache.

It has a row for each record. That holds the episode's length, any fault, and each feature's cells: small values
themselves, and the places of images and large tensors. Its file is a line of JSON, and then an Arrow IPC file.
"""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from robowin.formats.rlds.features import Feature
from robowin.formats.rlds.records import Example, MalformedRecord, Record, iter_records
from robowin.io.files import SourceFile, hash_identity

INDEX_VERSION = 1
FOLDER_VARIABLE = "ROBOWIN_INDEX_DIR"

# The index's own fields. No key of a feature begins with a slash.
LENGTH = "/length"
FAULT = "/fault"
# In its metadata: what is wrong with the shard after the last row.
END_FAULT = b"end_fault"


@dataclass(eq=False)
class ShardIndex:
    """The index of a `file` that should hold `num_episodes` records with these `features`."""

    file: SourceFile
    num_episodes: int
    features: Sequence[Feature]
    # The index itself, only where it could not be saved.
    _unsaved: pa.Buffer | None = field(default=None, repr=False)

    def read(self, fields: Sequence[str]) -> pa.Table:
        """Read `LENGTH`, `FAULT` or features by key. The shard is scanned if its index is absent, stale or torn."""
        content = self._load()
        if content is None:
            with self._lock(timeout_s=-1):
                content = self._load() or self._build()
        return _read_fields(content, fields)

    def try_read(self, fields: Sequence[str]) -> pa.Table | None:
        """Do as `read` does, but return None in place of waiting for another process's scan."""
        from filelock import Timeout

        content = self._load()
        if content is None:
            try:
                with self._lock(timeout_s=0):
                    content = self._load() or self._build()
            except Timeout:
                return None
        return _read_fields(content, fields)

    @cached_property
    def _path(self) -> Path:
        """One file for each shard's path, so that a new version of the shard replaces the old index."""
        return get_index_folder() / f"{hash_identity(self.file.path)}.index"

    def _make_header(self, content: pa.Buffer) -> bytes:
        header = {
            "version": INDEX_VERSION,
            "source": hash_identity((self.file.identity, self.num_episodes, self.features)),
            "checksum": xxh3_128_hexdigest(content),
        }
        return json.dumps(header).encode() + b"\n"

    def _load(self) -> pa.Buffer | None:
        if self._unsaved is not None:
            return self._unsaved
        try:
            with self._path.open("rb") as saved:
                header = saved.readline()
                content = pa.py_buffer(saved.read())
        except OSError:
            return None
        return content if header == self._make_header(content) else None

    def _build(self) -> pa.Buffer:
        table = scan_shard(self.file, self.num_episodes, self.features)
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_file(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        content = sink.getvalue()
        # The lock allows one name for the draft, so the next scan replaces what a killed one left.
        draft = self._path.with_suffix(".partial")
        try:
            with draft.open("wb") as saved:
                saved.write(self._make_header(content))
                saved.write(content)
            draft.replace(self._path)
        except OSError as error:
            self._unsaved = content
            warnings.warn(
                f"The RLDS index cannot be saved in {draft.parent} ({error.strerror}), so every open scans the "
                f"shards again. Point {FOLDER_VARIABLE} at a folder that you can write to.",
                stacklevel=1,
            )
        return content

    @contextmanager
    def _lock(self, timeout_s: float) -> Iterator[None]:
        """Keep other processes from repeating a scan. Without locks, the checksum still catches a torn index."""
        from filelock import FileLock, Timeout

        with ExitStack() as stack:
            try:
                # The index holds some of the dataset's values, so it is private.
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._path.with_suffix(".lock"), timeout_s))
            except Timeout:
                raise
            except (OSError, NotImplementedError):
                pass
            yield


def get_index_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(FOLDER_VARIABLE) or f"{cache}/robowin/rlds").expanduser().absolute()


def scan_shard(file: SourceFile, num_episodes: int, features: Sequence[Feature]) -> pa.Table:
    """Verify and index the first `num_episodes` records, one at a time. A faulty one has no cells."""
    lengths: list[int] = []
    faults: list[str | None] = []
    cells: dict[str, list[pa.Array | None]] = {feature.key: [] for feature in features}
    records = iter_records(file)
    end_fault = ""
    try:
        for record in islice(records, num_episodes):
            try:
                length, found = _extract_episode(record, features)
                faults.append(None)
            except MalformedRecord as error:
                length = 0
                found = {}
                faults.append(str(error))
            lengths.append(length)
            for key, arrays in cells.items():
                arrays.append(found.get(key))
        if len(lengths) < num_episodes:
            end_fault = f"the shard ends after {len(lengths):,} of the {num_episodes:,} episodes in dataset_info.json"
        elif next(records, None):
            end_fault = f"the shard has more than the {num_episodes:,} episodes in dataset_info.json"
    except MalformedRecord as error:
        end_fault = str(error)
    file.verify()
    columns = {LENGTH: pa.array(lengths, pa.int64()), FAULT: pa.array(faults, pa.string())}
    for feature in features:
        columns[feature.key] = _join_episodes(feature, cells.pop(feature.key))
    return pa.table(columns, metadata={END_FAULT: end_fault})


def _extract_episode(record: Record, features: Sequence[Feature]) -> tuple[int, Mapping[str, pa.Array]]:
    """Return a record's number of steps, and each feature's cells."""
    if not record.is_intact:
        raise MalformedRecord("the record does not match its checksum")
    try:
        example = Example(record.payload)
    except MalformedRecord as error:
        raise MalformedRecord(f"the record cannot be parsed: {error}") from None
    found: dict[str, pa.Array] = {}
    length = None
    for feature in features:
        try:
            cells = feature.extract(example, record.offset)
            if feature.is_per_step and length is None:
                length = len(cells)
            expected = length if feature.is_per_step else 1
            if len(cells) != expected:
                raise MalformedRecord(f"it has {len(cells):,} values, and not {expected:,}")
        except MalformedRecord as error:
            raise MalformedRecord(f"the feature {feature.key!r} is not as features.json says: {error}") from None
        found[feature.key] = cells
    return length or 0, found


def _join_episodes(feature: Feature, episodes: Sequence[pa.Array | None]) -> pa.Array:
    """Make one list of cells for each episode."""
    present = [cells for cells in episodes if cells is not None]
    values = pa.concat_arrays(present) if present else pa.nulls(0)
    if feature.dtype == "string":
        # Many datasets declare their text as a tensor of strings, which may also hold any other bytes.
        with suppress(pa.ArrowInvalid):
            values = values.cast(_as_text_type(values.type))
    offsets = np.cumsum([0, *(0 if cells is None else len(cells) for cells in episodes)])
    return pa.LargeListArray.from_arrays(offsets, values)


def _as_text_type(kind: pa.DataType) -> pa.DataType:
    return pa.list_(_as_text_type(kind.value_type)) if pa.types.is_list(kind) else pa.large_string()


def _read_fields(content: pa.Buffer, fields: Sequence[str]) -> pa.Table:
    schema = pa.ipc.open_file(content).schema
    options = pa.ipc.IpcReadOptions(included_fields=[*map(schema.get_field_index, fields)], use_threads=False)
    return pa.ipc.open_file(content, options=options).read_all()
