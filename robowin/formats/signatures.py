"""Recognising files by their first bytes, so that an error can name a format that is not read."""

import codecs
import posixpath
import re
from collections.abc import Sequence

from robowin.errors import DatasetError
from robowin.io.files import Folder, SourceFile
from robowin.io.locations import DATA_SUFFIXES, INFO_NAME
from robowin.io.remote_files import HDF5_SUFFIXES

HEAD_BYTES = 1 << 14
MAX_KINDS_SAMPLED = 8

PARQUET = "a Parquet file"
HDF5 = "an HDF5 file"
READABLE = "robowin reads LeRobot datasets, Parquet, HDF5, Zarr and RLDS."
CONVERT = f"{READABLE} Convert it to one of those."
UNPACK = f"{READABLE} Unpack it first, if it holds one of those."
LOAD = f"{READABLE} Load it yourself, and give open_table a dict of arrays or a data frame."
RLDS_FOLDER = "If it is a shard of RLDS, name its folder, which must have features.json and dataset_info.json."
NO_EPISODES = f"{READABLE} Name the dataset that it belongs to."
ZIPPED_ZARR = "a Zarr store in a zip archive"
NAME_ALONE = "Name that file alone. If you did, it is cut short: restore it from a good copy."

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
    (rb"PK\x03\x04.{26}[^\0]{0,200}?(\.zgroup|\.zattrs|\.zarray|zarr\.json)", ZIPPED_ZARR, NAME_ALONE),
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
    (rb".{4}\0{4}.{4}\x0a", "a TFRecord file", RLDS_FOLDER),
    (rb"\x80[\x04\x05]\x95|\x80[\x02\x03][}\](c]", "a pickle", LOAD),
    (rb"(?i)\s*<(!doctype html|html)", "a web page (HTML)", "If it was meant to be data, download it again."),
)
ZARR_NAMES = (".zgroup", ".zarray", "zarr.json")


def identify_table_file(file: SourceFile) -> str:
    """Return `PARQUET` or `HDF5`. Any other file is refused by name.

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


def describe_other_formats(folder: Folder, names: Sequence[str]) -> str | None:
    """Say what the files `names` of `folder` are, if they are recognised. A few are read."""
    if any(posixpath.basename(name) in ZARR_NAMES for name in names):
        return f"{folder.path} holds a Zarr store. If it is a replay buffer, open_table reads it."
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
    """Name the file's format, and say what to do with such a file."""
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
