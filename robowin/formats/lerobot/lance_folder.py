"""LeRobot's Lance storage, presented as the Parquet and video files that the rest of the format reads.

The frames table is exported to a temporary Parquet file. A video is a range of bytes in one of the videos table's
files, and is read from there like any other, so no batch ever goes through Lance.
"""

import json
import mmap
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, cast

import pyarrow.parquet as pq

from robowin.errors import RESTORE_REMEDY, DatasetError, Message, Problem, abridge
from robowin.formats.lerobot import lance_export
from robowin.formats.lerobot.info import Feature
from robowin.formats.lerobot.lance_export import FRAMES_TABLE, VIDEOS_TABLE
from robowin.formats.metadata_files import is_inside
from robowin.io.files import FileSlice, FileStream, Folder, LocalFile, SourceFile, hash_identity
from robowin.io.shared_memory import SharedFile

# In place of the templates in `meta/info.json`, which still describe the dataset that was converted.
LANCE_PATHS = {
    "data_path": FRAMES_TABLE,
    "video_path": VIDEOS_TABLE + "/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
MANIFEST = re.compile(r"_versions/(\d+)\.manifest")
ROW_FILE = re.compile(r"data/[^/]+\.lance|_deletions/[^/]+")
# A command opens its dataset several times.
MAX_KEPT_EXPORTS = 4
DOWNLOAD_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class LanceFolder:
    """A `Folder` over the Lance tables in `folder`, whose files are named by `LANCE_PATHS`."""

    folder: Folder
    features: dict[str, Feature]

    @property
    def path(self) -> str:
        return self.folder.path

    def names(self, prefix: str) -> list[str]:
        """List nothing, as no rows or videos can be anywhere but in their table."""
        return []

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        if not names:
            return []
        if list(names) == [FRAMES_TABLE]:
            return [self._frames]
        if absent := [name for name in names if name not in self._blobs]:
            raise FileNotFoundError(f"There is no video {self.path}/{absent[0]}.")
        blobs = [self._blobs[name] for name in names]
        holders = list(dict.fromkeys(blob["file"] for blob in blobs))
        files = dict(zip(holders, self.folder.pin([f"{VIDEOS_TABLE}/{name}" for name in holders]), strict=True))
        return [
            FileSlice.cut(files[blob["file"]], blob["offset"], blob["size"], f"{self.path}/{name}")
            for name, blob in zip(names, blobs, strict=True)
        ]

    def explain(self, problem: Problem) -> Problem:
        """Add to a problem with a table's rows or videos why Lance could not read a part of that table, if so."""
        if problem.file.startswith(f"{self.path}/{VIDEOS_TABLE}/") and self._has_videos:
            faults = self._videos.faults
        else:
            faults = self._frames.faults if problem.file == self._frames.path else []
        return replace(problem, cause=Message(problem.cause, f" ({abridge(faults, 3, '; ')})")) if faults else problem

    @cached_property
    def _has_videos(self) -> bool:
        return bool(self.folder.names(f"{VIDEOS_TABLE}/_versions"))

    @cached_property
    def _frames(self) -> "ExportedTable":
        # Lance takes a dot for a path into a struct, so LeRobot stores names with underscores.
        stored = [name for name, feature in self.features.items() if feature["dtype"] != "video"]
        names = {name.replace(".", "_"): name for name in stored}
        if clashes := [name for name in stored if name not in names.values()]:
            cause = f"the features {clashes[0]!r} and {names[clashes[0].replace('.', '_')]!r} would be the same column"
            raise DatasetError(f"{self.path}/{FRAMES_TABLE} cannot be read: {cause}.")
        return self._pin_table(FRAMES_TABLE, names)

    @cached_property
    def _videos(self) -> "ExportedTable":
        return self._pin_table(VIDEOS_TABLE, {})

    @cached_property
    def _blobs(self) -> dict[str, dict[str, Any]]:
        """Each video's file, offset and size, by its name."""
        if not self._has_videos:
            return {}
        rows = pq.ParquetFile(self._videos.open()).read(use_threads=False).to_pylist()
        return {LANCE_PATHS["video_path"].format_map(row): row for row in rows if is_inside(row["file"])}

    def _pin_table(self, table: str, names: dict[str, str]) -> "ExportedTable":
        """Pin the newest manifest of `table`, and the files that hold its rows. Blob files are not among them."""
        found = [name.removeprefix(f"{table}/") for name in self.folder.names(table)]
        versions = {name: _parse_version(match[1]) for name in found if (match := MANIFEST.fullmatch(name))}
        if not versions:
            cause = "meta/info.json declares Lance storage, and this table is missing"
            raise DatasetError(Problem(f"{self.path}/{table}", (), cause, RESTORE_REMEDY))
        kept = [max(versions, key=versions.__getitem__), *filter(ROW_FILE.fullmatch, found)]
        files = self.folder.pin([f"{table}/{name}" for name in kept])
        return ExportedTable(f"{self.path}/{table}", tuple(zip(kept, files, strict=True)), json.dumps(names))


def _parse_version(digits: str) -> int:
    """Read a manifest's version from its name. Names of twenty digits count down, to list the newest first."""
    return 2**64 - 1 - int(digits) if len(digits) == 20 else int(digits)


@dataclass(frozen=True)
class ExportedTable:
    """A `SourceFile` that is one version of a Lance table as Parquet. It is exported when it is first read.

    `files` are the table's by name, the manifest first. `renames` is JSON, from stored column names to the exported.
    """

    path: str
    files: tuple[tuple[str, SourceFile], ...]
    renames: str

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_content"}

    @property
    def size(self) -> int:
        return len(self._content)

    @cached_property
    def identity(self) -> str:
        versions = [self.renames, *(file.identity for _, file in self.files)]
        return f"{self.path}:{hash_identity(versions)}"

    @property
    def faults(self) -> list[str]:
        """Why some of the table's rows could not be read, if any could not."""
        return json.loads(pq.read_metadata(self.open()).metadata[lance_export.FAULTS_KEY.encode()])

    def open(self) -> BinaryIO:
        return cast(BinaryIO, FileStream(self))

    def read(self, offset: int, size: int) -> bytes:
        return self._content[offset : offset + size]

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Do nothing, as the export is local."""

    def verify(self) -> None:
        """Check the manifest. Lance writes new files for a new version, and changes none."""
        _, manifest = self.files[0]
        manifest.verify()

    @cached_property
    def _content(self) -> mmap.mmap:
        return _export(self.path, cast(Any, self.files), self.renames)


@lru_cache(MAX_KEPT_EXPORTS)
def _export(path: str, files: tuple[tuple[str, SourceFile], ...], renames: str) -> mmap.mmap:
    """Run `lance_export` on the pinned `files` of the table at `path`, and map what it writes."""
    if find_spec("lance") is None:
        raise ImportError(f'Reading {path} needs Lance. Run: pip install "robowin[lance]"')
    table = path.rpartition("/")[2]
    output = SharedFile.on_disk()
    with tempfile.TemporaryDirectory(prefix="robowin-") as folder:
        for name, file in files:
            _stage_file(file, Path(folder, table, name))
        finished = subprocess.run(
            [sys.executable, "-m", lance_export.__name__, table, renames],
            stdin=subprocess.DEVNULL,
            stdout=output.descriptor,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    for _, file in files:
        file.verify()
    reason = finished.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if finished.returncode == lance_export.DAMAGED:
        raise DatasetError(Problem(path, (), f"the table cannot be read by Lance ({reason})", RESTORE_REMEDY))
    if finished.returncode == lance_export.UNSUPPORTED:
        raise DatasetError(f"{path} cannot be read: {reason}. Convert the dataset again with lerobot-lance-convert.")
    if finished.returncode:
        raise RuntimeError(
            f"The process that reads {path} with Lance ended with status {finished.returncode}: {reason}"
        )
    return output.map()


def _stage_file(file: SourceFile, target: Path) -> None:
    """Link a local file to `target`, or download a remote one. Lance then sees only the pinned version."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Opening it here also keeps a lack of permission from passing for damage.
    with file.open() as handle:
        # Some versions of Lance take the size of a link for that of the manifest.
        if isinstance(file, LocalFile) and target.suffix != ".manifest":
            target.symlink_to(file.path)
            return
        with target.open("wb") as copy:
            shutil.copyfileobj(handle, copy, DOWNLOAD_BYTES)
