"""From a path, a URI, a glob, a Hub id or a list of them to the files of a table."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from robowin.errors import DatasetError
from robowin.storage.files import Folder, SourceFile
from robowin.storage.locations import (
    DATA_SUFFIXES,
    INFO_NAME,
    Location,
    is_hub_id,
    is_uri,
    open_folder,
    open_repository,
    split_chain,
)
from robowin.storage.remote.network import redacted
from robowin.tables.formats import describe_nested_datasets, describe_other_formats

# A query can hold slashes, and nothing can follow it.
SIGNED_URL = re.compile(r"(https?://[^?]*)/([^/?]*\?.*)")

Options = Mapping[str, Any] | None


def find_files(locations: Sequence[Location], storage_options: Options) -> dict[str, SourceFile]:
    """The pinned files, in the order of `locations` and then of their names' numbers.

    Each is under its path below the folder that was named or searched, after its position in `locations`.
    """
    found: dict[str, tuple[str, SourceFile]] = {}
    for position, location in enumerate(locations):
        for name, file in _find(location, storage_options).items():
            found.setdefault(file.identity, (f"{position}/{name}", file))
    return dict(found.values())


def as_folder(location: Location, storage_options: Options) -> Folder | None:
    """The folder that `location` may be. For a Hub id, `storage_options` may give `revision` and `token`."""
    if is_hub_id(location) and not os.path.exists(location):
        options = dict(storage_options or {})
        if unknown := sorted(options.keys() - {"revision", "token"}):
            raise ValueError(
                f"For the Hub dataset {location}, storage_options takes revision and token, not {unknown}."
            )
        return open_repository(str(location), **options)
    text, _ = split_chain(os.fspath(location))
    # A server may refuse to say what lies below a file.
    if is_uri(text) and (text.lower().endswith(DATA_SUFFIXES) or SIGNED_URL.fullmatch(text)):
        return None
    try:
        return open_folder(location, storage_options)
    except FileNotFoundError:
        return None


def describe_contents(folder: Folder) -> str | None:
    """A message that says what a folder holds in place of a LeRobot dataset, if that can be told."""
    names = folder.names("")
    if nested := describe_nested_datasets(folder, _visible(names)):
        return nested
    if any(name.lower().endswith(DATA_SUFFIXES) for name in _visible(names)):
        return f"{folder.path} holds Parquet or HDF5 files, which open_table reads."
    return describe_other_formats(folder, names)


def numeric_order(name: str) -> list[Any]:
    """A sort key that puts `episode_2` before `episode_10`."""
    return [int(piece) if position % 2 else piece for position, piece in enumerate(re.split(r"(\d+)", name))]


def _find(location: Location, storage_options: Options) -> dict[str, SourceFile]:
    text = os.fspath(location)
    if not is_uri(text) and (folder := as_folder(location, storage_options)):
        return _data_files(folder, folder.names(""))
    if found := _single_file(text, storage_options):
        return found
    # An object store has a folder wherever it has files below a name.
    if is_uri(text) and (names := (remote := open_folder(text, storage_options)).names("")):
        return _data_files(remote, names)
    return _matching(text, storage_options)


def _data_files(folder: Folder, names: list[str]) -> dict[str, SourceFile]:
    visible = _visible(names)
    if INFO_NAME in visible:
        raise DatasetError(
            f"{folder.path} is a LeRobot dataset, which cannot be one of a list. Open it alone. "
            "To train on several, join them in a Mixture."
        )
    if nested := describe_nested_datasets(folder, visible):
        raise DatasetError(nested)
    wanted = [name for name in visible if name.lower().endswith(DATA_SUFFIXES)]
    if not wanted and (other := describe_other_formats(folder, names)):
        raise DatasetError(other)
    return _pinned(folder, wanted, f"{folder.path} holds no LeRobot dataset, Parquet files or HDF5 files.")


def _single_file(location: str, storage_options: Options) -> dict[str, SourceFile]:
    path, holder = split_chain(location)
    signed = SIGNED_URL.fullmatch(path)
    parent, name = signed.groups() if signed else posixpath.split(path)
    if holder:  # The file may lie at the archive's root.
        parent = path.removesuffix(name) + holder
    if name and is_uri(parent) == is_uri(location):
        with suppress(FileNotFoundError):
            return _pinned(open_folder(parent or ".", storage_options), [name], "")
    return {}


def _matching(glob: str, storage_options: Options) -> dict[str, SourceFile]:
    from fsspec.utils import glob_translate

    path, holder = split_chain(glob)
    if not (magic := re.search(r"[*?[]", path)) or path.startswith(("http://", "https://")):
        raise FileNotFoundError(f"There is no file or folder {redacted(glob)}.")
    base = path[: path.rfind("/", 0, magic.start()) + 1]
    folder, pattern = open_folder(base + holder or ".", storage_options), re.compile(glob_translate(path[len(base) :]))
    names = _visible(folder.names(""))
    return _pinned(folder, list(filter(pattern.match, names)), f"No file matches {redacted(glob)}.")


def _visible(names: Sequence[str]) -> list[str]:
    """Without what writers leave beside the data, such as `_SUCCESS`, `.crc` files and `_temporary/`."""
    return [name for name in names if not re.search(r"(^|/)[._]", name)]


def _pinned(folder: Folder, names: Sequence[str], if_none: str) -> dict[str, SourceFile]:
    if not names:
        raise FileNotFoundError(if_none)
    ordered = sorted(names, key=numeric_order)
    return dict(zip(ordered, folder.pin(ordered), strict=True))
