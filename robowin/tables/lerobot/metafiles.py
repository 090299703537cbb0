"""Finding a dataset's files, and parsing the JSON ones."""

import json
from collections.abc import Sequence
from typing import Any

from robowin.errors import Damage, DatasetError
from robowin.storage.files import Folder, SourceFile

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
