"""From what a user names to the folders and files behind it, which formats are detected in."""

import os
import posixpath
import re
import reprlib
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from robowin.errors import DatasetError, abridge
from robowin.formats.signatures import describe_other_formats, identify_table_file
from robowin.io.files import Folder, SourceFile
from robowin.io.locations import (
    DATA_SUFFIXES,
    INFO_NAME,
    SIGNED_URL,
    find_folder,
    is_uri,
    open_folder,
    split_chain,
)
from robowin.io.remote import redact
from robowin.io.zip_folder import ZIP_SIGNATURE, ZipFolder

StorageOptions = Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class Listing:
    """The files of one location, by their `names` in `folder`: all below a folder, a glob's matches, or one file."""

    folder: Folder
    names: Sequence[str]
    is_whole_folder: bool = False
    # A location that is one file was pinned to find that out.
    file: SourceFile | None = None

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        """Pin some of `names`. This may download them."""
        return [self.file] if self.file and names else self.folder.pin(names)


@dataclass(frozen=True, eq=False)
class Source:
    """What was `given` to `open_table`. Each property is worked out once, when a format first asks for it."""

    given: Any
    storage_options: StorageOptions = None

    @cached_property
    def folder(self) -> Folder | None:
        """The folder, if one location was given and it may be one. It is not listed, so a remote one may be absent."""
        return find_folder(self.given, self.storage_options) if isinstance(self.given, str | os.PathLike) else None

    @cached_property
    def listings(self) -> list[Listing]:
        """The files of each location that was given. One that does not exist raises `FileNotFoundError`."""
        given = self.given
        if isinstance(given, str | os.PathLike):
            return [_list_files(os.fspath(given), self.folder, self.storage_options)]
        locations = list(given) if isinstance(given, Iterable) else [given]
        if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
            raise TypeError(
                "open_table takes a path, a glob, a list of paths, a pyarrow.Table or a dict of arrays, "
                f"not {reprlib.repr(given)}."
            )
        options = self.storage_options
        return [
            _list_files(os.fspath(location), None if is_uri(location) else find_folder(location, options), options)
            for location in locations
        ]

    @cached_property
    def names(self) -> list[str]:
        """The names in all `listings`, hidden files among them."""
        return [name for listing in self.listings for name in listing.names]

    @cached_property
    def archive(self) -> ZipFolder | None:
        """The members, if one file was given and it is a whole zip archive."""
        file = self.listings[0].file if len(self.listings) == 1 else None
        if file is None or file.path.lower().endswith(DATA_SUFFIXES):
            return None
        with suppress(zipfile.BadZipFile):
            return ZipFolder(file) if file.read(0, len(ZIP_SIGNATURE)) == ZIP_SIGNATURE else None
        return None

    @cached_property
    def table_files(self) -> dict[str, SourceFile]:
        """The Parquet and HDF5 files of folders, and all files that were named. Other folders raise.

        They are pinned, and in the order of the locations and then of their names' numbers. Each is under its name
        in its listing, after the listing's position.
        """
        found: dict[str, tuple[str, SourceFile]] = {}
        for position, listing in enumerate(self.listings):
            names = sorted(_choose_table_files(listing), key=numeric_order)
            for name, file in zip(names, listing.pin(names), strict=True):
                found.setdefault(file.identity, (f"{position}/{name}", file))
        return dict(found.values())

    @cached_property
    def table_format(self) -> str:
        """`PARQUET` or `HDF5`, whichever the `table_files` are. Anything else raises an error that names it."""
        formats = {identify_table_file(file) for file in self.table_files.values()}
        if len(formats) > 1:
            named = redact(str(self.given))
            raise ValueError(f'{named} holds both HDF5 and other files. Choose with a glob, such as "*.parquet".')
        return formats.pop()


def describe_contents(folder: Folder) -> str | None:
    """Say what a folder holds in place of a LeRobot dataset, if that can be told."""
    names = folder.names("")
    visible = drop_hidden(names)
    if nested := _describe_nested_datasets(folder, visible):
        return nested
    if any(name.lower().endswith(DATA_SUFFIXES) for name in visible):
        return f"{folder.path} holds Parquet or HDF5 files, which open_table reads."
    return describe_other_formats(folder, names)


def numeric_order(name: str) -> list[Any]:
    """Make a sort key that puts `episode_2` before `episode_10`."""
    return [int(piece) if position % 2 else piece for position, piece in enumerate(re.split(r"(\d+)", name))]


def drop_hidden(names: Sequence[str]) -> list[str]:
    """Drop what writers leave beside the data, such as `_SUCCESS`, `.crc` files and `_temporary/`."""
    return [name for name in names if not re.search(r"(^|/)[._]", name)]


def _list_files(location: str, folder: Folder | None, storage_options: StorageOptions) -> Listing:
    """List a folder, a file or a glob. `folder` is what `find_folder` made of the location."""
    if folder and not is_uri(location):
        return Listing(folder, folder.names(""), is_whole_folder=True)
    if single := _list_single_file(location, storage_options):
        return single
    if is_uri(location):
        folder = folder or open_folder(location, storage_options)
        # An object store has a folder wherever it has files below a name.
        if names := folder.names(""):
            return Listing(folder, names, is_whole_folder=True)
    return _list_matches(location, storage_options)


def _list_single_file(location: str, storage_options: StorageOptions) -> Listing | None:
    path, holder = split_chain(location)
    signed = SIGNED_URL.fullmatch(path)
    parent, name = signed.groups() if signed else posixpath.split(path)
    if holder:  # The file may lie at the archive's root.
        parent = path.removesuffix(name) + holder
    if name and is_uri(parent) == is_uri(location):
        with suppress(FileNotFoundError):
            folder = open_folder(parent or ".", storage_options)
            return Listing(folder, [name], file=folder.pin([name])[0])
    return None


def _list_matches(glob: str, storage_options: StorageOptions) -> Listing:
    from fsspec.utils import glob_translate

    path, holder = split_chain(glob)
    if not (magic := re.search(r"[*?[]", path)) or path.startswith(("http://", "https://")):
        raise FileNotFoundError(f"There is no file or folder {redact(glob)}.")
    base = path[: path.rfind("/", 0, magic.start()) + 1]
    folder = open_folder(base + holder or ".", storage_options)
    pattern = re.compile(glob_translate(path[len(base) :]))
    if not (names := list(filter(pattern.match, drop_hidden(folder.names(""))))):
        raise FileNotFoundError(f"No file matches {redact(glob)}.")
    return Listing(folder, names)


def _choose_table_files(listing: Listing) -> Sequence[str]:
    if not listing.is_whole_folder:
        return listing.names
    folder = listing.folder
    visible = drop_hidden(listing.names)
    if nested := _describe_nested_datasets(folder, visible):
        raise DatasetError(nested)
    if wanted := [name for name in visible if name.lower().endswith(DATA_SUFFIXES)]:
        return wanted
    if other := describe_other_formats(folder, listing.names):
        raise DatasetError(other)
    raise FileNotFoundError(f"{folder.path} holds no LeRobot dataset, Parquet files or HDF5 files.")


def _describe_nested_datasets(folder: Folder, names: Sequence[str]) -> str | None:
    """List the LeRobot datasets below `folder`, if its files `names` include any."""
    roots = [name.removesuffix(f"/{INFO_NAME}") for name in names if name.endswith(f"/{INFO_NAME}")]
    if not roots:
        return None
    if len(roots) == 1:
        return f"{folder.path} is not itself a dataset, but holds a LeRobot dataset. Name {folder.path}/{roots[0]}."
    return (
        f"{folder.path} holds {len(roots)} LeRobot datasets: {abridge(list(map(repr, roots)))}. "
        "Name one of them, or list several to merge them."
    )
