"""Finding a table's files, and naming what is found that is no table."""

import codecs
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from robowin.errors import DatasetError, abridge
from robowin.io.files import Folder, SourceFile
from robowin.io.locations import (
    DATA_SUFFIXES,
    INFO_NAME,
    SIGNED_URL,
    Location,
    find_folder,
    is_uri,
    open_folder,
    split_chain,
)
from robowin.io.remote import redact
from robowin.io.remote_files import HDF5_SUFFIXES

HEAD_BYTES = 1 << 14
MAX_KINDS_SAMPLED = 8

PARQUET = "a Parquet file"
HDF5 = "an HDF5 file"
READABLE = "robowin reads LeRobot datasets, Parquet and HDF5."
CONVERT = f"{READABLE} Convert it to one of those."
UNPACK = f"{READABLE} Unpack it first, if it holds one of those."
LOAD = f"{READABLE} Load it yourself, and give open_table a dict of arrays or a data frame."
NO_EPISODES = f"{READABLE} Name the dataset that it belongs to."

# How a file starts, what that makes it, and what to do with it. The first match counts.
SIGNATURES = (
    (rb"PAR1", PARQUET, "End its name in .parquet."),
    (rb"\x89HDF\r\n\x1a\n", HDF5, "End its name in .hdf5."),
    (rb"PARE", "an encrypted Parquet file", "Decrypt it first."),
    (rb"\x89MCAP", "an MCAP recording", CONVERT),
    (rb"#ROSBAG V", "a ROS bag", CONVERT),
    (rb"SQLite format 3\0", "an SQLite database, such as a ROS 2 bag", CONVERT),
    (rb"RRF\d", "a Rerun recording", CONVERT),
    (rb"ARROW1|\xff{4}..\0\0\x10\0\0\0", "an Arrow file", LOAD),
    (rb"\x93NUMPY", "a NumPy array (npy)", LOAD),
    (rb"PK\x03\x04.{26}[^\0]{1,200}?\.npy", "a NumPy archive (npz)", LOAD),
    (rb"PK\x03\x04.{26}[^\0]{1,200}?/data\.pkl", "a PyTorch file, which holds a pickle", LOAD),
    (rb"PK\x03\x04.{26}[^\0]{0,200}?(\.zgroup|\.zattrs|\.zarray|zarr\.json)", "a Zarr store in a zip archive", LOAD),
    (rb"PK\x03\x04", "a zip archive", UNPACK),
    (rb".{257}ustar", "a tar archive", UNPACK),
    (rb"\x1f\x8b\x08", "a gzip archive", UNPACK),
    (rb"BZh[1-9]1AY", "a bzip2 archive", UNPACK),
    (rb"\xfd7zXZ\0", "an xz archive", UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", UNPACK),
    (rb".{4}ftyp|\x1a\x45\xdf\xa3|RIFF.{4}AVI ", "a video", NO_EPISODES),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", "an image", NO_EPISODES),
    (rb"RIFF.{4}WAVE|fLaC|OggS", "an audio file", NO_EPISODES),
    (rb'.{4}\0{4}\{"', "a safetensors file", LOAD),
    # A record's length and checksum, and then the first field of a tf.Example.
    (rb".{4}\0{4}.{4}\x0a", "a TFRecord file, as in RLDS", CONVERT),
    (rb"\x80[\x04\x05]\x95|\x80[\x02\x03][}\](c]", "a pickle", LOAD),
    (rb"(?i)\s*<(!doctype html|html)", "a web page (HTML)", "If it was meant to be data, download it again."),
)
ZARR_NAMES = (".zgroup", ".zarray", "zarr.json")


Options = Mapping[str, Any] | None


def identify_table_file(file: SourceFile) -> str:
    """`PARQUET` or `HDF5`. Any other file is refused by name.

    A file named as Parquet is believed, as its head would cost a remote one a request. See `refuse_misnamed`.
    """
    if not file.size:
        raise DatasetError(f"{file.path} is empty (0 bytes). Restore it from a good copy, or delete it.")
    name = file.path.lower()
    if name.endswith(HDF5_SUFFIXES):
        refuse_misnamed(file, HDF5)
        return HDF5
    if name.endswith(DATA_SUFFIXES):
        return PARQUET
    if name.endswith(f"/{INFO_NAME}"):
        root = file.path[: -len(INFO_NAME) - 1]
        raise DatasetError(f"{file.path} is the metadata of a LeRobot dataset. Name its folder, {root}.")
    format, remedy = _identify(file) or ("neither Parquet nor HDF5", READABLE)
    if format not in (PARQUET, HDF5):
        raise DatasetError(f"{file.path} is {format}. {remedy}")
    return format


def refuse_misnamed(file: SourceFile, expected: str) -> None:
    """Raise if the file is recognisably of another format than `expected`."""
    format, remedy = _identify(file) or (expected, "")
    if format != expected:
        raise DatasetError(f"{file.path} is {format}, despite its name. {remedy}") from None


def describe_nested_datasets(folder: Folder, names: Sequence[str]) -> str | None:
    """A message that lists the LeRobot datasets below `folder`, if its files `names` include any."""
    roots = [name.removesuffix(f"/{INFO_NAME}") for name in names if name.endswith(f"/{INFO_NAME}")]
    if not roots:
        return None
    if len(roots) == 1:
        return f"{folder.path} is not itself a dataset, but holds a LeRobot dataset. Name {folder.path}/{roots[0]}."
    return (
        f"{folder.path} holds {len(roots)} LeRobot datasets: {abridge(list(map(repr, roots)))}. "
        "Name one of them. To train on several, open each and join them in a Mixture."
    )


def describe_other_formats(folder: Folder, names: Sequence[str]) -> str | None:
    """A message that says what the files `names` of `folder` are, if they are recognised. A few are read."""
    if any(posixpath.basename(name) in ZARR_NAMES for name in names):
        return f"{folder.path} holds a Zarr store. {LOAD}"
    examples: dict[str, str] = {}
    for name in names:
        if not re.search(r"(^|/)\.", name):
            examples.setdefault(re.sub(r"\d+", "", posixpath.splitext(name)[1]), name)
    # Notes and settings lie beside data of every format, so they are looked at last.
    ordered = sorted(examples.values(), key=lambda name: name.endswith((".json", ".txt", ".md", ".yaml", ".png")))
    for name in ordered[:MAX_KINDS_SAMPLED]:
        if found := _identify(folder.pin([name])[0]):
            format, remedy = found
            remedy = READABLE if remedy == NO_EPISODES else remedy
            return f"{folder.path} holds no dataset that robowin finds: {name!r} is {format}. {remedy}"
    return None


def _identify(file: SourceFile) -> tuple[str, str] | None:
    """The file's format, and what to do with such a file."""
    head = file.read(0, min(file.size, HEAD_BYTES))
    for pattern, format, remedy in SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return format, remedy
    if b"\0" in head:
        return None
    text = head.removeprefix(codecs.BOM_UTF8).strip()
    if re.match(rb'\{\s*"|\[\s*[\[{"\d-]', text):
        return "JSON text", LOAD
    lines = re.sub(rb'"[^"]*"', b"", text).splitlines()[:3]
    for separator in (b",", b";", b"\t"):
        counts = {line.count(separator) for line in lines}
        if len(lines) > 1 and len(counts) == 1 and 0 not in counts:
            return "CSV text", LOAD
    return None


def find_files(locations: Sequence[Location], storage_options: Options) -> dict[str, SourceFile]:
    """The pinned files, in the order of `locations` and then of their names' numbers.

    Each is under its path below the folder that was named or searched, after its position in `locations`.
    """
    found: dict[str, tuple[str, SourceFile]] = {}
    for position, location in enumerate(locations):
        for name, file in _find(location, storage_options).items():
            found.setdefault(file.identity, (f"{position}/{name}", file))
    return dict(found.values())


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
    if not is_uri(text) and (folder := find_folder(location, storage_options)):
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
        raise FileNotFoundError(f"There is no file or folder {redact(glob)}.")
    base = path[: path.rfind("/", 0, magic.start()) + 1]
    folder, pattern = open_folder(base + holder or ".", storage_options), re.compile(glob_translate(path[len(base) :]))
    names = _visible(folder.names(""))
    return _pinned(folder, list(filter(pattern.match, names)), f"No file matches {redact(glob)}.")


def _visible(names: Sequence[str]) -> list[str]:
    """Without what writers leave beside the data, such as `_SUCCESS`, `.crc` files and `_temporary/`."""
    return [name for name in names if not re.search(r"(^|/)[._]", name)]


def _pinned(folder: Folder, names: Sequence[str], if_none: str) -> dict[str, SourceFile]:
    if not names:
        raise FileNotFoundError(if_none)
    ordered = sorted(names, key=numeric_order)
    return dict(zip(ordered, folder.pin(ordered), strict=True))
