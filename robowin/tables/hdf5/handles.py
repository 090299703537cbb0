"""HDF5 files, read through their pinned `SourceFile` so that they hold no descriptor of their own."""

import atexit
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import h5py

from robowin.errors import Damage, DatasetError
from robowin.storage.files import SourceFile
from robowin.storage.processes import after_fork

MAX_HANDLES = 64


class _Stream(io.RawIOBase):
    def __init__(self, file: SourceFile) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._file.size - self._position)
        data = self._file.read(self._position, size) if size > 0 else b""
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def reading(file: SourceFile) -> Iterator[None]:
    """Raises a failure to read `file`, or a change in it meanwhile, as `DatasetError`."""
    try:
        yield
    except (OSError, RuntimeError, KeyError) as error:
        file.verify()
        raise DatasetError(Damage(file.path, (), f"the file cannot be read as HDF5 ({error})")) from error
    file.verify()


@contextmanager
def opened(file: SourceFile) -> Iterator[h5py.File]:
    with reading(file), h5py.File(_Stream(file), "r") as root:
        yield root


@lru_cache(MAX_HANDLES)
def kept_open(file: SourceFile, path: str) -> h5py.Dataset:
    """A dataset of this process. Its file closes with its last user."""
    return h5py.File(_Stream(file), "r")[path]


after_fork(kept_open.cache_clear)
# HDF5 closes what is still open at exit, by which time it can no longer call back into Python.
atexit.register(kept_open.cache_clear)
