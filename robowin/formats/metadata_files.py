"""Reading the small JSON and Parquet files that describe a dataset, and checking the paths that they name."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from robowin.errors import RESTORE_REMEDY, DatasetError, Problem, Remedy
from robowin.formats.parquet_columns import read_schema, read_small
from robowin.io.files import Folder, SourceFile
from robowin.types import Ints

CORRECT_REMEDY = Remedy("correct the file", "restore it from a good copy")
INVALID = -1
MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255


def make_metadata_error(path: str, cause: str, remedy: str = CORRECT_REMEDY) -> DatasetError:
    """Make the error for a fault in the metadata that no choice of episodes avoids."""
    return DatasetError(Problem(path, (), cause, remedy))


def pin_present(folder: Folder, names: Sequence[str]) -> dict[str, SourceFile]:
    """Pin those of the named files that exist, and return them by name."""
    try:
        return dict(zip(names, folder.pin(names), strict=True))
    except (FileNotFoundError, NotADirectoryError):
        if len(names) == 1:
            return {}
        half = len(names) // 2
        return pin_present(folder, names[:half]) | pin_present(folder, names[half:])


def is_inside(name: str) -> bool:
    """Tell whether `name` is a usable path that stays inside the dataset's folder."""
    if not name.isprintable() or len(name.encode()) > MAX_PATH_BYTES or re.match(r"[/\\]|\w+:", name):
        return False
    return all(part != ".." and len(part.encode()) <= MAX_NAME_BYTES for part in re.split(r"[/\\]", name))


def read_json(file: SourceFile) -> dict[str, Any]:
    """Parse a file that holds one JSON object."""
    content = _read_bytes(file)
    if not content.strip():
        raise make_metadata_error(file.path, "the file is empty", RESTORE_REMEDY)
    return _parse_object(file, content, "the file")


def read_json_lines(file: SourceFile) -> list[dict[str, Any]]:
    """Parse a file that holds a JSON object on each line."""
    lines = enumerate(_read_bytes(file).removeprefix(b"\xef\xbb\xbf").splitlines(), start=1)
    return [_parse_object(file, line, f"line {number}") for number, line in lines if line.strip()]


def read_entries(files: Sequence[SourceFile]) -> pa.Table:
    """Read Parquet or JSON Lines files as one table, without the statistics of single episodes."""
    try:
        return pa.concat_tables(map(_read_entry_file, files), promote_options="permissive")
    except pa.ArrowException as error:
        raise make_metadata_error(
            files[0].path, f"it and the files beside it disagree on a column's type ({error})"
        ) from None


def _read_entry_file(file: SourceFile) -> pa.Table:
    if file.path.endswith(".jsonl"):
        return _as_table(read_json_lines(file))
    return read_small(file, [name for name in read_schema(file).names if not name.startswith("stats/")])


def _as_table(entries: list[dict[str, Any]]) -> pa.Table:
    for entry in entries:
        if isinstance(entry.get("tasks"), str):
            entry["tasks"] = [entry["tasks"]]
    columns = {
        name: pa.nulls(len(entries)) for name in dict.fromkeys(chain.from_iterable(entries)) if name.isprintable()
    }
    for name in columns:
        # People add notes of mixed types. A needed column that stays null is reported as absent.
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            columns[name] = pa.array([entry.get(name) for entry in entries])
    # Without a column, the table would forget how many entries there are.
    return pa.table(columns or {"": pa.nulls(len(entries))})


def _read_bytes(file: SourceFile) -> bytes:
    with file.open() as handle:
        return handle.read()


def _parse_object(file: SourceFile, text: bytes, part: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise make_metadata_error(file.path, f"{part} is not JSON in UTF-8 ({error})") from None
    if not isinstance(value, dict):
        raise make_metadata_error(file.path, f"{part} is not a JSON object")
    return value


def get_floats(table: pa.Table, name: str) -> NDArray[np.float64]:
    """Return the column as float64 `[rows]`, with NaN wherever there is no number."""
    try:
        return _unwrap_lists(table[name]).cast(pa.float64(), safe=False).to_numpy()
    except (KeyError, pa.ArrowException):
        return np.full(len(table), np.nan)


def get_counts(table: pa.Table, name: str) -> Ints:
    """Return the column as int64 `[rows]`, negative wherever there is no whole number of 0 or more."""
    if name in table.schema.names and table[name].type == pa.int64() and not table[name].null_count:
        return table[name].to_numpy()
    values = get_floats(table, name)
    is_count = (values >= 0) & (values < 2**62) & (values == np.floor(values))
    return np.where(is_count, values, INVALID).astype(np.int64)


def _unwrap_lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.list_element(column, 0) if pa.types.is_nested(column.type) else column
