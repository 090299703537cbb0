"""Files and folders behind an fsspec URI, fetched block by block as they are read."""

import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import groupby, product
from typing import Any, BinaryIO, cast

from xxhash import xxh3_64_intdigest

from robowin.io.block_cache import BLOCK_BYTES, BlockCache, get_block_cache
from robowin.io.files import FileStream, SourceFile, make_changed_error, refuse_lfs_pointers
from robowin.io.remote import RemoteStore, S3Store, Stat, get_request_pool
from robowin.io.system import after_fork

# No request spans two regions. Once one block in DENSITY of a region is in demand, the rest is worth one request,
# unless the cache would evict it before it is used.
REGION_BLOCKS = 32
DENSITY = 8
SMALL_FILE_BYTES = 1 << 20
FOOTER_BYTES = 1 << 16
FILES_AT_ONCE = 256
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")

Blocks = dict[int, bytes]


class RemoteFolder:
    """A `Folder` at a URI. Object stores have no true folders, so it may hold nothing.

    A file keeps the version that was first seen.
    """

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        store_type = S3Store if uri.startswith(("s3://", "s3a://")) else RemoteStore
        self._store = store_type(uri, options)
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
        futures: list[Future[Blocks]] = []
        for start in range(0, len(files), FILES_AT_ONCE):
            for future in futures:
                _wait_for_blocks(future, self._store, started_at)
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
        self._address = cache.reserve(stat.size, self._key if store.has_exact_versions else None)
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
        numbers = self._locate_blocks(offset, size)
        blocks = Blocks()
        started_at = time.monotonic()
        while missing := [number for number in numbers if number not in blocks]:
            blocks |= self._read_cached(missing)
            for future in self._request(number for number in missing if number not in blocks):
                blocks |= _wait_for_blocks(future, self._store, started_at)
        start = offset % BLOCK_BYTES
        return b"".join([blocks[number] for number in numbers])[start : start + size]

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Request the ranges without waiting. A failure is reported by the read that needs those bytes."""
        self._request(number for offset, size in ranges for number in self._locate_blocks(offset, size))

    def verify(self) -> None:
        if self._has_changed:
            raise make_changed_error(self.path, "changed or removed")

    def prefetch_metadata(self) -> set[Future[Blocks]]:
        """Request what opening a table will read first. Videos wait until one of their frames is wanted."""
        footer = self._locate_blocks(self.size - FOOTER_BYTES, FOOTER_BYTES)
        if self.path.endswith(HDF5_SUFFIXES):
            return self._request([*self._locate_blocks(0, 1), *footer])
        if self.path.endswith((*PARQUET_SUFFIXES, ".json", ".jsonl")):
            return self._request(self._locate_blocks(0, self.size) if self.size <= SMALL_FILE_BYTES else footer)
        return set()

    def _request(self, numbers: Iterable[int]) -> set[Future[Blocks]]:
        """Request those of the blocks `numbers` that are not cached, and return their futures, old or new."""
        if not (absent := {number for number in numbers if not self._is_cached(number)}):
            return set()
        with _pending.lock:
            unrequested = sorted(number for number in absent if not self._is_cached_or_pending(number))
            for run in list(self._plan_requests(unrequested)):
                fetching = get_request_pool().submit(self._fetch, run, time.monotonic())
                _pending.futures |= dict.fromkeys(product([self], run), fetching)
            return {future for number in absent if (future := _pending.futures.get((self, number)))}

    def _plan_requests(self, numbers: list[int]) -> Iterator[range]:
        """Yield the runs of blocks to request for `numbers`, which ascend."""
        for region, wanted in groupby(numbers, lambda number: number // REGION_BLOCKS):
            whole = self._locate_blocks(region * REGION_BLOCKS * BLOCK_BYTES, REGION_BLOCKS * BLOCK_BYTES)
            absent = [number for number in whole if not self._is_cached_or_pending(number)]
            in_demand = 1 + (len(whole) - len(absent) if self._cache.fits_all else 0)
            if absent and in_demand * DENSITY >= len(whole):
                yield range(absent[0], absent[-1] + 1)
                continue
            for _, pairs in groupby(enumerate(wanted), lambda pair: pair[1] - pair[0]):
                run = [number for _, number in pairs]
                yield range(run[0], run[-1] + 1)

    def _fetch(self, run: range, queued_at: float) -> Blocks:
        """Read a run of blocks from the store into the cache. It runs on a thread of the request pool."""
        try:
            # In an outage, each request in the queue would otherwise use up its own attempts.
            if failure := self._store.find_failure(since=queued_at):
                raise ConnectionError(failure)
            start = run.start * BLOCK_BYTES
            stop = min(run.stop * BLOCK_BYTES, self.size)
            data = self._store.read(self._name, self._stat, start, stop)
            if data is None:
                self._has_changed = True
                raise make_changed_error(self.path, "changed or removed")
            received = self._locate_blocks(0 if len(data) == self.size else start, len(data))
            blocks = {number: data[at * BLOCK_BYTES : (at + 1) * BLOCK_BYTES] for at, number in enumerate(received)}
            for number, block in blocks.items():
                self._cache.put(self._key, self._address + number, block)
            return blocks
        finally:
            with _pending.lock:
                for number in run:
                    _pending.futures.pop((self, number), None)

    def _read_cached(self, numbers: list[int]) -> Blocks:
        sizes = {number: min(BLOCK_BYTES, self.size - number * BLOCK_BYTES) for number in numbers}
        found = {number: self._cache.get(self._key, self._address + number, size) for number, size in sizes.items()}
        return {number: block for number, block in found.items() if block}

    def _is_cached(self, number: int) -> bool:
        return self._cache.may_hold(self._key, self._address + number)

    def _is_cached_or_pending(self, number: int) -> bool:
        return self._is_cached(number) or (self, number) in _pending.futures

    def _locate_blocks(self, offset: int, size: int) -> range:
        """Give the numbers of the blocks that hold those bytes."""
        return range(max(offset, 0) // BLOCK_BYTES, -(-min(offset + size, self.size) // BLOCK_BYTES))


def _wait_for_blocks(future: Future[Blocks], store: RemoteStore, started_at: float) -> Blocks:
    """Return a request's blocks, or none if it failed in an outage that may have ended before `started_at`."""
    try:
        return future.result()
    except ConnectionError:
        if store.find_failure(since=started_at):
            raise
        return {}


class _PendingRequests:
    """The requests under way in this process, by file and block, so that threads share them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.futures: dict[tuple[RemoteFile, int], Future[Blocks]] = {}


_pending = _PendingRequests()
after_fork(_pending.reset)
