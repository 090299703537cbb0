"""Files and folders behind an fsspec URI, fetched range by range as they are read."""

import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, BinaryIO, cast

from xxhash import xxh3_64_intdigest

from robowin.io.block_cache import (
    BLOCK_BYTES,
    REGION_BYTES,
    BlockCache,
    Span,
    get_block_cache,
    split_by_region,
    subtract_spans,
)
from robowin.io.files import FileStream, SourceFile, make_changed_error, refuse_lfs_pointers
from robowin.io.remote import get_request_pool
from robowin.io.stores import RemoteStore, Stat, open_store
from robowin.io.system import after_fork

# While all files fit the cache, a region is fetched whole once one part in DENSITY of it is in demand.
DENSITY = 8
# Otherwise a prefetch takes just what it asks for, but at least this much, and joins ranges that are this close.
MIN_REQUEST_BYTES = 4 << 10
SMALL_FILE_BYTES = 1 << 20
FOOTER_BYTES = 1 << 16
FILES_AT_ONCE = 256
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")

# Bytes of a file, by their offsets.
Pieces = dict[int, bytes]

# The shares of the cache that may be written before prefetched bytes are read: a few batches on, or a whole pool on.
NEAR_AHEAD = 1 / 3
FAR_AHEAD = 7 / 8
_distance = ContextVar("distance", default=0.0)


@contextmanager
def prefetching_ahead(distance: float) -> Iterator[None]:
    """Say that the block's prefetches are not read at once, so that what is cached already must be kept until then."""
    token = _distance.set(distance)
    try:
        yield
    finally:
        _distance.reset(token)


class RemoteFolder:
    """A `Folder` at a URI. Object stores have no true folders, so it may hold nothing.

    A file keeps the version that was first seen.
    """

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        self._store = open_store(uri, options)
        self._cache = get_block_cache()
        self._files: dict[str, RemoteFile | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_files": {}}

    @property
    def path(self) -> str:
        return self._store.path

    def names(self, prefix: str) -> list[str]:
        return sorted(self._store.list_files(prefix))

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        unknown = [name for name in names if name not in self._files]
        for name, stat in zip(unknown, self._store.stat_files(unknown), strict=True):
            self._files[name] = stat and RemoteFile(self._store, self._cache, name, stat)
        files = [file for name in names if (file := self._files[name])]
        if len(files) < len(names):
            absent = next(name for name in names if not self._files[name])
            raise FileNotFoundError(f"There is no file {self._store.format_path(absent)}.")
        self._prefetch_metadata(files)
        refuse_lfs_pointers(files)
        return list(files)

    def _prefetch_metadata(self, files: Sequence["RemoteFile"]) -> None:
        """Prefetch in batches, so that thousands of files neither wait in turn nor queue up behind a failure."""
        started_at = time.monotonic()
        futures: list[Future[Pieces]] = []
        for start in range(0, len(files), FILES_AT_ONCE):
            for future in futures:
                _wait_for_pieces(future, self._store, started_at)
            futures = [future for file in files[start : start + FILES_AT_ONCE] for future in file.prefetch_metadata()]


class RemoteFile:
    """A `SourceFile` that serves only the pinned version. A request that finds another raises `DatasetError`."""

    def __init__(self, store: RemoteStore, cache: BlockCache, name: str, stat: Stat) -> None:
        self._store = store
        self._cache = cache
        self._name = name
        self._stat = stat
        # Where nothing tells versions apart, no two are taken for the same.
        version = (store.path, name, stat.size, stat.version or uuid.uuid4())
        self._key = xxh3_64_intdigest(ascii(version).encode()) >> 2
        self._cache_key = self._key if store.has_exact_versions else uuid.uuid4().int >> 66
        cache.register(self._cache_key, stat.size)
        self._has_changed = False

    @property
    def path(self) -> str:
        return self._store.format_path(self._name)

    @property
    def size(self) -> int:
        return self._stat.size

    @property
    def identity(self) -> str:
        return f"{self.path}:{self._key:x}"

    def open(self) -> BinaryIO:
        return cast(BinaryIO, FileStream(self))

    def read(self, offset: int, size: int) -> bytes:
        self.verify()
        start, stop = self._clip(offset, size)
        pieces = self._cache.get(self._cache_key, start, stop)
        if len(pieces.get(start, b"")) == stop - start:
            return pieces.get(start, b"")
        data = bytearray(stop - start)
        missing = _fill(data, start, [(start, stop)], pieces)
        started_at = time.monotonic()
        while missing:
            for future in self._request(missing, whole_blocks=True):
                missing = _fill(data, start, missing, _wait_for_pieces(future, self._store, started_at))
            for gap in missing.copy():
                missing = _fill(data, start, missing, self._cache.get(self._cache_key, *gap))
        return bytes(data)

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Request the ranges without waiting. A failure is reported by the read that needs those bytes."""
        spans = _merge_spans((self._clip(offset, size) for offset, size in ranges), 0)
        if (distance := _distance.get()) and not self._cache.fits_all:
            for span in spans:
                self._cache.renew(self._cache_key, *span, distance)
        self._request(spans, whole_blocks=self._cache.fits_all)

    def verify(self) -> None:
        if self._has_changed:
            raise make_changed_error(self.path, "changed or removed")

    def prefetch_metadata(self) -> set[Future[Pieces]]:
        """Request what opening a table will read first. Videos wait until one of their frames is wanted."""
        footer = self._clip(self.size - FOOTER_BYTES, FOOTER_BYTES)
        if self.path.endswith(HDF5_SUFFIXES):
            return self._request([self._clip(0, 1), footer], whole_blocks=True)
        if self.path.endswith((*PARQUET_SUFFIXES, ".json", ".jsonl")):
            return self._request([(0, self.size) if self.size <= SMALL_FILE_BYTES else footer], whole_blocks=True)
        return set()

    def _request(self, spans: list[Span], whole_blocks: bool) -> set[Future[Pieces]]:
        """Request those parts of `spans` that are not cached, and return their futures, old or new."""
        if not (absent := [gap for span in spans for gap in self._cache.find_missing(self._cache_key, *span)]):
            return set()
        with _pending.lock:
            unrequested = [gap for span in absent for gap in self._find_unrequested(span)]
            for span in self._plan_blocks(unrequested) if whole_blocks else self._plan_exactly(unrequested):
                future = get_request_pool().submit(self._fetch, span, time.monotonic())
                _pending.add(self, span, future)
            return {future for span in absent for future in _pending.find(self, span).values()}

    def _plan_exactly(self, gaps: list[Span]) -> list[Span]:
        """Choose the requests for `gaps`, with as few other bytes as is worthwhile."""
        requests: list[Span] = []
        for start, stop in _merge_spans(gaps, MIN_REQUEST_BYTES):
            span = self._clip(start, max(stop - start, MIN_REQUEST_BYTES))
            requests += split_by_region(*span) if stop - start > REGION_BYTES else [span]
        return requests

    def _plan_blocks(self, gaps: list[Span]) -> list[Span]:
        """Choose the requests for the blocks that hold `gaps`, or for their regions where those are in demand."""
        regions: dict[int, list[Span]] = {}
        for span in _merge_spans((self._round_out(gap, BLOCK_BYTES) for gap in gaps), 0):
            for part in split_by_region(*span):
                regions.setdefault(part[0] // REGION_BYTES, []).append(part)
        requests = []
        for parts in regions.values():
            start, stop = self._round_out(parts[0], REGION_BYTES)
            absent = self._find_unrequested((start, stop))
            present = stop - start - sum(high - low for low, high in absent) if self._cache.fits_all else 0
            is_in_demand = (present + BLOCK_BYTES) * DENSITY >= stop - start
            requests += [(absent[0][0], absent[-1][1])] if absent and is_in_demand else parts
        return requests

    def _find_unrequested(self, span: Span) -> list[Span]:
        """List the parts of `span` that are neither cached nor on their way. The caller holds the lock."""
        gaps = subtract_spans(span, sorted(_pending.find(self, span)))
        return [missing for gap in gaps for missing in self._cache.find_missing(self._cache_key, *gap)]

    def _fetch(self, span: Span, queued_at: float) -> Pieces:
        """Read `span` from the store into the cache. It runs on a thread of the request pool."""
        try:
            # In an outage, each request in the queue would otherwise use up its own attempts.
            if failure := self._store.find_failure(since=queued_at):
                raise ConnectionError(failure)
            data = self._store.read(self._name, self._stat, *span)
            if data is None:
                self._has_changed = True
                raise make_changed_error(self.path, "changed or removed")
            start = 0 if len(data) == self.size else span[0]
            self._cache.put(self._cache_key, start, data)
            return {start: data}
        finally:
            with _pending.lock:
                _pending.remove(self, span)

    def _clip(self, offset: int, size: int) -> Span:
        start = min(max(offset, 0), self.size)
        return start, min(max(offset + size, start), self.size)

    def _round_out(self, span: Span, unit: int) -> Span:
        start, stop = span
        return start - start % unit, min(stop + -stop % unit, self.size)


def _merge_spans(spans: Iterable[Span], max_distance: int) -> list[Span]:
    """Sort `spans`, drop the empty ones, and join those that are at most `max_distance` apart."""
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] <= max_distance:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        elif start < stop:
            merged.append((start, stop))
    return merged


def _fill(data: bytearray, start: int, missing: list[Span], pieces: Pieces) -> list[Span]:
    """Copy `pieces` into `data`, which is from offset `start`, and return what is then left of `missing`."""
    for offset, piece in pieces.items():
        low = max(offset, start)
        high = min(offset + len(piece), start + len(data))
        if low < high:
            data[low - start : high - start] = memoryview(piece)[low - offset : high - offset]
            missing = [gap for span in missing for gap in subtract_spans(span, [(low, high)])]
    return missing


def _wait_for_pieces(future: Future[Pieces], store: RemoteStore, started_at: float) -> Pieces:
    """Return a request's bytes, or none if it failed in an outage that may have ended before `started_at`."""
    try:
        return future.result()
    except ConnectionError:
        if store.find_failure(since=started_at):
            raise
        return {}


class _PendingRequests:
    """The requests under way in this process, by file and region, so that threads share them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self._futures: dict[tuple[RemoteFile, int], dict[Span, Future[Pieces]]] = {}

    def add(self, file: RemoteFile, span: Span, future: Future[Pieces]) -> None:
        for key in _list_regions(file, span):
            self._futures.setdefault(key, {})[span] = future

    def remove(self, file: RemoteFile, span: Span) -> None:
        for key in _list_regions(file, span):
            self._futures.get(key, {}).pop(span, None)
            if not self._futures.get(key):
                self._futures.pop(key, None)

    def find(self, file: RemoteFile, span: Span) -> dict[Span, Future[Pieces]]:
        """Find the requests that overlap `span`."""
        return {
            other: future
            for key in _list_regions(file, span)
            for other, future in self._futures.get(key, {}).items()
            if other[0] < span[1] and other[1] > span[0]
        }


def _list_regions(file: RemoteFile, span: Span) -> list[tuple[RemoteFile, int]]:
    return [(file, start // REGION_BYTES) for start, _ in split_by_region(*span)]


_pending = _PendingRequests()
after_fork(_pending.reset)
