"""Reading HDF5 files and their camera frames, from any thread."""

import atexit
import gc
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import h5py
import numpy as np

from robowin.errors import DatasetError, Problem, is_system_failure
from robowin.formats.hdf5.arrays import Form
from robowin.io.files import FileStream, LocalFile, SourceFile
from robowin.io.system import after_fork
from robowin.media.images import BgrEncoded, exchange_red_and_blue
from robowin.tables.pictures import channels_first
from robowin.types import Ints
from robowin.windows import Episodes

PATIENCE_S = 10.0

MAX_HANDLES = 64

JPEG_START = b"\xff\xd8\xff"
PNG_START = b"\x89PNG"
# Some RoboMIND files hold bare pixels where a JPEG belongs, and only the size tells their shape.
BARE_SHAPES = {480 * 640 * 3: (480, 640, 3), 720 * 1280 * 3: (720, 1280, 3)}
MAX_MAPPED_DATASETS = 16_384


# Keeping the garbage collector away while h5py waits for the network.
#
# h5py holds one global lock during a read, and takes it again to free any of its objects. A collection that frees one
# on a thread that is fetching for that read would leave the two waiting for each other forever.


class _GcGuard:
    """Pauses the collector for one thread at a time, as h5py admits only one, so that it runs between them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._has_paused = False
        self._stuck_at = -1

    @contextmanager
    def hold(self) -> Iterator[None]:
        with self._lock:
            if not gc.isenabled():
                yield
                return
            try:
                self._has_paused = True
                gc.disable()
                self._finish_collecting()
                yield
            finally:
                self._resume()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._resume()

    def _finish_collecting(self) -> None:
        """While another thread is amid a collection, `collect` does nothing. One that a fork cut off never ends."""
        before = _collections()
        deadline = time.monotonic() + PATIENCE_S
        gc.collect(0)
        while _collections() == before != self._stuck_at:
            time.sleep(0.001)
            gc.collect(0)
            if time.monotonic() > deadline:
                self._stuck_at = before

    def _resume(self) -> None:
        if self._has_paused:
            gc.enable()
        self._has_paused = False


_gc_guard = _GcGuard()
after_fork(_gc_guard.reset)


def guard_h5py(file: SourceFile) -> AbstractContextManager[None]:
    """To be held around every call of h5py that may read `file`."""
    return nullcontext() if isinstance(file, LocalFile) else _gc_guard.hold()


def _collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


@contextmanager
def reading(file: SourceFile) -> Iterator[None]:
    """Raises a failure to read `file`, or a change in it meanwhile, as `DatasetError`."""
    try:
        yield
    except (OSError, RuntimeError, KeyError) as error:
        if is_system_failure(error):
            raise
        file.verify()
        raise DatasetError(Problem(file.path, (), f"the file cannot be read as HDF5 ({error})")) from error
    file.verify()


@contextmanager
def open_hdf5(file: SourceFile) -> Iterator[h5py.File]:
    with reading(file), guard_h5py(file), h5py.File(FileStream(file), "r") as root:
        yield root


@lru_cache(MAX_HANDLES)
def kept_open(file: SourceFile, path: str) -> h5py.Dataset:
    """A dataset of this process, to be opened and used `guard_h5py`. Its file closes with its last user."""
    return h5py.File(FileStream(file), "r")[path]


after_fork(kept_open.cache_clear)
# HDF5 closes what is still open at exit, by which time it can no longer call back into Python.
atexit.register(kept_open.cache_clear)


class Stretch(NamedTuple):
    """One episode's frames: the dataset at `path`, from row `start`. With `swapped`, red and blue are exchanged."""

    file: SourceFile
    path: str
    form: Form
    swapped: bool
    start: int


class _Extents(NamedTuple):
    """Each `per_chunk` cells lie bare in the file, from their entry in `offsets`, or -1 if they do not."""

    offsets: Ints
    per_chunk: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def span(self, number: int) -> tuple[int, int] | None:
        """The offset and size of a cell, if it lies bare."""
        chunk, place = divmod(number, self.per_chunk)
        offset = self.offsets.item(chunk)
        size = math.prod(self.shape) * self.dtype.itemsize
        return None if offset < 0 else (offset + place * size, size)


@dataclass(frozen=True, eq=False)
class Hdf5Frames:
    """The cells and origins of an `ImageSource`, with a stretch for each of the `episodes`."""

    stretches: Sequence[Stretch]
    episodes: Episodes

    def cells(self, rows: Ints) -> list[Any]:
        return [_cell(*self._locate(row)) for row in rows.tolist()]

    @property
    def identity(self) -> str:
        places = [(each.file.identity, each.path, each.swapped, each.start) for each in self.stretches]
        return ascii((places, self.episodes.lengths.tolist()))

    def prefetch(self, rows: Sequence[int]) -> None:
        """Let remote files fetch a batch's bare frames together."""
        for (file, path, *_), number in map(self._locate, rows):
            with reading(file):
                _prefetch(file, path, number)

    def origin(self, row: int) -> tuple[str, str, int]:
        (file, path, _, swapped, _), number = self._locate(row)
        return file.path, f"{file.identity}:{path}:{swapped}", number

    def _locate(self, row: int) -> tuple[Stretch, int]:
        episode = int(self.episodes.find_owners(row))
        stretch = self.stretches[episode]
        return stretch, stretch.start + row - self.episodes.starts.item(episode)


def _cell(stretch: Stretch, number: int) -> Any:
    with reading(stretch.file):
        stored = _read(stretch.file, stretch.path, number)
    if stretch.form == "encoded":
        data = stored.tobytes()
        if data.startswith((JPEG_START, PNG_START)) or len(data) not in BARE_SHAPES or "depth" in stretch.path:
            # ALOHA pads every JPEG with zeros to the length of the longest.
            data = data.rstrip(b"\0") if data.startswith(JPEG_START) else data
            return BgrEncoded(data) if stretch.swapped else data
        # OpenCV never touched these, so what exchanges an encoded frame leaves them alone, and the reverse.
        frame = channels_first(stored.reshape(BARE_SHAPES[len(data)]))
        return frame if stretch.swapped else exchange_red_and_blue(frame)
    frame = channels_first(stored.astype(stored.dtype.newbyteorder("="), copy=False))
    return exchange_red_and_blue(frame) if stretch.swapped else frame


def _prefetch(file: Any, path: str, number: int) -> None:
    if span := _extents(file, path).span(number):
        file.prefetch([span])


def _read(file: Any, path: str, number: int) -> Any:
    """Straight from the file where it can, since h5py lets one thread at a time into the library."""
    extents = _extents(file, path)
    if span := extents.span(number):
        return np.frombuffer(file.read(*span), extents.dtype).reshape(extents.shape)
    with guard_h5py(file):
        return kept_open(file, path)[number]


@lru_cache(MAX_MAPPED_DATASETS)
def _extents(file: Any, path: str) -> _Extents:
    with guard_h5py(file):
        return _extents_of(kept_open(file, path))


def _extents_of(dataset: h5py.Dataset) -> _Extents:
    is_bare = _is_bare(dataset)
    per_chunk = dataset.chunks[0] if is_bare and dataset.chunks else len(dataset)
    offsets = np.full(-(-len(dataset) // per_chunk), -1)
    if is_bare and dataset.chunks:
        dataset.id.chunk_iter(lambda chunk: offsets.put(chunk.chunk_offset[0] // per_chunk, chunk.byte_offset))
    elif is_bare:
        offsets[0] = dataset.id.get_offset() or -1
    return _Extents(offsets, per_chunk, dataset.shape[1:], dataset.dtype)


def _is_bare(dataset: h5py.Dataset) -> bool:
    holds_whole_frames = dataset.chunks is None or dataset.chunks[1:] == dataset.shape[1:]
    is_filtered = dataset.id.get_create_plist().get_nfilters() > 0
    return holds_whole_frames and not (is_filtered or dataset.dtype.hasobject or dataset.file.userblock_size)
