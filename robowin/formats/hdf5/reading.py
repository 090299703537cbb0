"""Reading HDF5 files and their camera frames, from any thread."""

import atexit
import gc
import math
import threading
import time
import traceback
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
from robowin.media.images import JPEG_START, BgrEncoded, exchange_red_and_blue
from robowin.tables.pictures import channels_first
from robowin.types import Ints
from robowin.windows import Episodes

COLLECTION_TIMEOUT_S = 10.0

MAX_HANDLES = 64

PNG_START = b"\x89PNG"
# Some RoboMIND files hold raw pixels where a JPEG belongs, and only the size tells their shape.
RAW_SHAPES = {480 * 640 * 3: (480, 640, 3), 720 * 1280 * 3: (720, 1280, 3)}
MAX_MAPPED_DATASETS = 16_384


@contextmanager
def open_hdf5(file: SourceFile) -> Iterator[h5py.File]:
    """Open `file` with h5py for the length of the block."""
    with report_damage(file), guard_h5py(file), h5py.File(FileStream(file), "r") as root:
        yield root


@contextmanager
def report_damage(file: SourceFile) -> Iterator[None]:
    """Raise a failure to read `file`, or a change in it meanwhile, as `DatasetError`."""
    try:
        yield
    except (OSError, RuntimeError, KeyError) as error:
        # An error that is kept until exit would keep h5py's objects, which HDF5 then frees after Python has ended.
        traceback.clear_frames(error.__traceback__)
        if is_system_failure(error):
            raise
        file.verify()
        raise DatasetError(Problem(file.path, (), f"the file cannot be read as HDF5 ({error})")) from error
    file.verify()


@lru_cache(MAX_HANDLES)
def open_dataset(file: SourceFile, path: str) -> h5py.Dataset:
    """Open a dataset and keep it for this process. Call and use it under `guard_h5py`."""
    return h5py.File(FileStream(file), "r")[path]


class FrameRange(NamedTuple):
    """One episode's frames: the dataset at `path`, from row `start`. With `swapped`, red and blue are exchanged."""

    file: SourceFile
    path: str
    form: Form
    swapped: bool
    start: int


@dataclass(frozen=True, eq=False)
class Hdf5Frames:
    """The cells and origins of an `ImageSource`, with a range of frames for each of the `episodes`."""

    frame_ranges: Sequence[FrameRange]
    episodes: Episodes

    def cells(self, rows: Ints) -> list[Any]:
        return [_read_frame(*self._locate(row)) for row in rows.tolist()]

    @property
    def identity(self) -> str:
        places = [(each.file.identity, each.path, each.swapped, each.start) for each in self.frame_ranges]
        return ascii((places, self.episodes.lengths.tolist()))

    def prefetch(self, rows: Sequence[int]) -> None:
        """Let remote files fetch a batch's raw frames together."""
        for frame_range, number in map(self._locate, rows):
            with report_damage(frame_range.file):
                _prefetch_cell(frame_range.file, frame_range.path, number)

    def origin(self, row: int) -> tuple[str, str, int]:
        frame_range, number = self._locate(row)
        file = frame_range.file
        return file.path, f"{file.identity}:{frame_range.path}:{frame_range.swapped}", number

    def _locate(self, row: int) -> tuple[FrameRange, int]:
        episode = int(self.episodes.find_owners(row))
        frame_range = self.frame_ranges[episode]
        return frame_range, frame_range.start + row - self.episodes.starts.item(episode)


def _read_frame(frame_range: FrameRange, number: int) -> Any:
    """Read a frame as encoded bytes or as pixels `[C, H, W]`, with its colours in RGB order."""
    with report_damage(frame_range.file):
        stored = _read_cell(frame_range.file, frame_range.path, number)
    if frame_range.form == "encoded":
        data = stored.tobytes()
        if data.startswith((JPEG_START, PNG_START)) or len(data) not in RAW_SHAPES or "depth" in frame_range.path:
            # ALOHA pads every JPEG with zeros to the length of the longest.
            data = data.rstrip(b"\0") if data.startswith(JPEG_START) else data
            return BgrEncoded(data) if frame_range.swapped else data
        # OpenCV never touched these, so what exchanges an encoded frame leaves them alone, and the reverse.
        frame = channels_first(stored.reshape(RAW_SHAPES[len(data)]))
        return frame if frame_range.swapped else exchange_red_and_blue(frame)
    frame = channels_first(stored.astype(stored.dtype.newbyteorder("="), copy=False))
    return exchange_red_and_blue(frame) if frame_range.swapped else frame


def _read_cell(file: Any, path: str, number: int) -> Any:
    """Read a cell, straight from the file if it lies raw, since h5py lets one thread at a time into the library."""
    extents = _get_extents(file, path)
    if span := extents.find_span(number):
        return np.frombuffer(file.read(*span), extents.dtype).reshape(extents.shape)
    with guard_h5py(file):
        return open_dataset(file, path)[number]


def _prefetch_cell(file: Any, path: str, number: int) -> None:
    if span := _get_extents(file, path).find_span(number):
        file.prefetch([span])


class _Extents(NamedTuple):
    """Where a dataset's cells are: each `per_chunk` lie raw in the file from their entry in `offsets`, unless -1."""

    offsets: Ints
    per_chunk: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def find_span(self, number: int) -> tuple[int, int] | None:
        """Find the offset and size of a cell, if it lies raw."""
        chunk, place = divmod(number, self.per_chunk)
        offset = self.offsets.item(chunk)
        size = math.prod(self.shape) * self.dtype.itemsize
        return None if offset < 0 else (offset + place * size, size)


@lru_cache(MAX_MAPPED_DATASETS)
def _get_extents(file: Any, path: str) -> _Extents:
    with guard_h5py(file):
        return _find_extents(open_dataset(file, path))


def _find_extents(dataset: h5py.Dataset) -> _Extents:
    is_raw = _is_raw(dataset)
    per_chunk = dataset.chunks[0] if is_raw and dataset.chunks else len(dataset)
    offsets = np.full(-(-len(dataset) // per_chunk), -1)
    if is_raw and dataset.chunks:
        dataset.id.chunk_iter(lambda chunk: offsets.put(chunk.chunk_offset[0] // per_chunk, chunk.byte_offset))
    elif is_raw:
        offsets[0] = dataset.id.get_offset() or -1
    return _Extents(offsets, per_chunk, dataset.shape[1:], dataset.dtype)


def _is_raw(dataset: h5py.Dataset) -> bool:
    """Tell whether whole cells lie in the file as they would in memory, with no filter."""
    holds_whole_frames = dataset.chunks is None or dataset.chunks[1:] == dataset.shape[1:]
    is_filtered = dataset.id.get_create_plist().get_nfilters() > 0
    return holds_whole_frames and not (is_filtered or dataset.dtype.hasobject or dataset.file.userblock_size)


def guard_h5py(file: SourceFile) -> AbstractContextManager[None]:
    """Return the guard to hold around every call of h5py that may read `file`."""
    return nullcontext() if isinstance(file, LocalFile) else _gc_guard.hold()


class _GcGuard:
    """Pauses the garbage collector while h5py waits for the network.

    h5py holds one global lock during a read, and takes it again to free any of its objects. A collection that frees
    one on a thread that is fetching for that read would leave the two waiting for each other forever. One thread
    holds the guard at a time, as h5py admits only one, so that the collector runs between them.
    """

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
        """Wait out another thread's collection, amid which `collect` does nothing. One cut off by a fork never ends."""
        before = _count_collections()
        deadline = time.monotonic() + COLLECTION_TIMEOUT_S
        gc.collect(0)
        while _count_collections() == before != self._stuck_at:
            time.sleep(0.001)
            gc.collect(0)
            if time.monotonic() > deadline:
                self._stuck_at = before

    def _resume(self) -> None:
        if self._has_paused:
            gc.enable()
        self._has_paused = False


def _count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


_gc_guard = _GcGuard()
after_fork(_gc_guard.reset)
after_fork(open_dataset.cache_clear)
# HDF5 closes what is still open at exit, by which time it can no longer call back into Python.
atexit.register(open_dataset.cache_clear)
