"""Finding a dataset's files, and parsing those under `meta/`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa

from robowin.errors import Damage, DatasetError
from robowin.storage.files import Folder, SourceFile
from robowin.tables.parquet.files import read_schema, read_small

MEND_REMEDY = "Correct the file, or restore it from a good copy."


def pin_present(folder: Folder, names: Sequence[str]) -> dict[str, SourceFile]:
    """Those of the named files that exist, by name."""
    try:
        return dict(zip(names, folder.pin(names), strict=True))
    except (FileNotFoundError, NotADirectoryError):
        if len(names) == 1:
            return {}
        half = len(names) // 2
        return pin_present(folder, names[:half]) | pin_present(folder, names[half:])


def unusable(path: str, cause: str, remedy: str = MEND_REMEDY) -> DatasetError:
    """The error for a fault in the metadata that no choice of episodes avoids."""
    return DatasetError(Damage(path, (), cause, remedy))


def read_json(file: SourceFile) -> dict[str, Any]:
    return _parsed(file, _content(file), "the file")


def read_json_lines(file: SourceFile) -> list[dict[str, Any]]:
    lines = enumerate(_content(file).removeprefix(b"\xef\xbb\xbf").splitlines(), start=1)
    return [_parsed(file, line, f"line {number}") for number, line in lines if line.strip()]


def read_list(files: Sequence[SourceFile]) -> pa.Table:
    """The entries of Parquet or JSON Lines files, without the statistics of single episodes."""
    try:
        return pa.concat_tables(map(_entries, files), promote_options="permissive")
    except pa.ArrowException as error:
        raise unusable(files[0].path, f"it and the files beside it disagree on a column's type ({error})") from None


def _entries(file: SourceFile) -> pa.Table:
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


def _content(file: SourceFile) -> bytes:
    with file.open() as handle:
        return handle.read()


def _parsed(file: SourceFile, text: bytes, part: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise unusable(file.path, f"{part} is not JSON in UTF-8 ({error})") from None
    if not isinstance(value, dict):
        raise unusable(file.path, f"{part} is not a JSON object")
    return value
