"""Files and folders, pinned at the version that a table was opened on: the protocols, and their local forms."""

import errno
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

import pyarrow as pa
import xxhash
from typing_extensions import Self

from robowin.errors import DatasetError, Problem, Remedy
from robowin.io.system import after_fork, explain_descriptor_limit

MAX_OPEN_FILES = 64
REOPEN_REMEDY = Remedy("open it again")
# A Git LFS pointer holds a version line and a SHA-256, and by its specification is under 1,024 bytes.
LFS_POINTER_SIZES = range(100, 1024)
LFS_SIGNATURES = (b"version https://git-lfs.github.com/spec/", b"version https://hawser.github.com/spec/")


class SourceFile(Protocol):
    """One version of a file. It pickles, and any thread may read it."""

    @property
    def path(self) -> str:
        """Its path or URI, for messages."""

    @property
    def size(self) -> int: ...

    @property
    def identity(self) -> str:
        """Text that differs between any two versions of any two files."""

    def open(self) -> BinaryIO:
        """Open a seekable handle, for the caller to close."""

    def read(self, offset: int, size: int) -> bytes: ...

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Start fetching the `(offset, size)` ranges that are about to be read."""

    def verify(self) -> None:
        """Raise `DatasetError` if the file has changed. Call it after reading, before using the bytes."""


class Folder(Protocol):
    """A dataset's files, by POSIX paths relative to it. It pickles."""

    @property
    def path(self) -> str: ...

    def names(self, prefix: str) -> list[str]:
        """List the sorted paths of all files below the subfolder `prefix`, which may be absent."""

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        """Pin the files as they are now. Ask only for those needed, and together: this may download them.

        A Git LFS pointer among them raises `DatasetError`.
        """


@dataclass(frozen=True, slots=True)
class LocalFile:
    """A `SourceFile` on a local disk, whose version is told by its size and dates."""

    path: str
    size: int
    modified_ns: int
    # Only the identity uses this: it tells a rewrite that kept size and date, but a chmod moves it too.
    changed_ns: int

    @classmethod
    def pin(cls, path: str | os.PathLike[str]) -> Self:
        status = os.stat(path)
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def identity(self) -> str:
        return f"{self.path}:{self.size}:{self.modified_ns}:{self.changed_ns}"

    def open(self) -> BinaryIO:
        self.verify()
        with explain_descriptor_limit():
            return Path(self.path).open("rb")

    def read(self, offset: int, size: int) -> bytes:
        return _open_handle(self).read_at(size, offset)

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Do nothing, as local reads are quick enough."""

    def verify(self) -> None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise make_changed_error(self.path, "removed") from None
        if status.st_size != self.size or status.st_mtime_ns != self.modified_ns:
            raise make_changed_error(self.path)


@dataclass(frozen=True, slots=True)
class FileSlice:
    """A `SourceFile` that is `size` bytes of `file`, from `offset`. Messages call it `path`."""

    file: SourceFile
    offset: int
    size: int
    path: str

    @classmethod
    def cut(cls, file: SourceFile, offset: int, size: int, path: str) -> Self:
        """Make the slice, cut short where `file` ends."""
        return cls(file, offset, max(min(size, file.size - offset), 0), path)

    @property
    def identity(self) -> str:
        return f"{self.file.identity}:{self.offset}:{self.size}"

    def open(self) -> BinaryIO:
        self.verify()
        return cast(BinaryIO, FileStream(self))

    def read(self, offset: int, size: int) -> bytes:
        return self.file.read(self.offset + offset, min(size, self.size - offset)) if offset < self.size else b""

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        self.file.prefetch([(self.offset + offset, size) for offset, size in ranges])

    def verify(self) -> None:
        self.file.verify()


def is_local(file: SourceFile) -> bool:
    """Tell whether the bytes of `file` are on a local disk."""
    return isinstance(file.file if isinstance(file, FileSlice) else file, LocalFile)


@dataclass(frozen=True)
class LocalFolder:
    """A `Folder` on a local disk."""

    path: str

    def names(self, prefix: str) -> list[str]:
        found: list[str] = []
        for folder, _, files in os.walk(
            Path(self.path, prefix), onerror=_raise_if_out_of_descriptors, followlinks=True
        ):
            inside = Path(folder).relative_to(self.path).as_posix()
            found.extend(f"{inside}/{name}".removeprefix("./") for name in files)
        return sorted(found)

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        files: list[SourceFile] = [LocalFile.pin(f"{self.path}/{name}") for name in names]
        refuse_lfs_pointers(files)
        return files


class FileStream(io.RawIOBase):
    """A seekable file object over a `SourceFile`. It holds no descriptor of its own."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(self._file.size) or b""

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._file.size - self._position)
        data = self._file.read(self._position, size) if size > 0 else b""
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)


def refuse_lfs_pointers(files: Sequence[SourceFile]) -> None:
    """Raise if Git LFS left a pointer in place of a file. Only files small enough to be one are read."""
    for file in files:
        if file.size in LFS_POINTER_SIZES:
            with suppress(IsADirectoryError), file.open() as handle:
                if handle.read().startswith(LFS_SIGNATURES):
                    raise DatasetError(
                        f"{file.path} is a Git LFS pointer, and not the file itself. "
                        "Run `git lfs install` and `git lfs pull` in the clone that it comes from."
                    )


def hash_identity(values: object) -> str:
    """Hash plain `values`, such as the identities of files, into text that is the same in every process."""
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def make_changed_error(path: str, how: str = "changed") -> DatasetError:
    """Make the error for a file that is no longer the pinned version."""
    return DatasetError(Problem(path, (), f"the file was {how} after the dataset was opened", REOPEN_REMEDY))


def _raise_if_out_of_descriptors(error: OSError) -> None:
    """Stop `os.walk`, which would otherwise pass over the folder as if it were empty."""
    if error.errno == errno.EMFILE:
        with explain_descriptor_limit():
            raise error


@lru_cache(MAX_OPEN_FILES)
def _open_handle(file: LocalFile) -> pa.NativeFile:
    """Open a handle that threads share, as Arrow's `read_at` has no file position. It closes with its last user."""
    file.verify()
    with explain_descriptor_limit():
        return pa.OSFile(file.path)


after_fork(_open_handle.cache_clear)
