"""HDF5 files, read through their pinned `SourceFile` so that they hold no descriptor of their own."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import h5py

from robowin.errors import Damage, DatasetError
from robowin.storage.files import SourceFile
from robowin.storage.processes import after_fork
from robowin.storage.streams import Stream
from robowin.tables.hdf5.turns import inside_h5py

MAX_HANDLES = 64


@contextmanager
def reading(file: SourceFile) -> Iterator[None]:
    """Raises a failure to read `file`, or a change in it meanwhile, as `DatasetError`."""
    try:
        yield
    except ConnectionError:  # A network failure is no damage, and must never be skipped.
        raise
    except (OSError, RuntimeError, KeyError) as error:
        file.verify()
        raise DatasetError(Damage(file.path, (), f"the file cannot be read as HDF5 ({error})")) from error
    file.verify()


@contextmanager
def opened(file: SourceFile) -> Iterator[h5py.File]:
    with reading(file), inside_h5py(file), h5py.File(Stream(file), "r") as root:
        yield root


@lru_cache(MAX_HANDLES)
def kept_open(file: SourceFile, path: str) -> h5py.Dataset:
    """A dataset of this process, to be opened and used `inside_h5py`. Its file closes with its last user."""
    return h5py.File(Stream(file), "r")[path]


after_fork(kept_open.cache_clear)
# HDF5 closes what is still open at exit, by which time it can no longer call back into Python.
atexit.register(kept_open.cache_clear)
