"""Files and folders behind an fsspec URI, fetched block by block as they are read."""

import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import groupby, product
from typing import Any, BinaryIO, cast

from xxhash import xxh3_64_intdigest

from robowin.io.block_cache import BLOCK_BYTES, BlockStore, shared_store
from robowin.io.files import SourceFile, Stream, changed, refuse_lfs_pointers
from robowin.io.remote import S3Service, Service, Stat, requests
from robowin.io.system import after_fork

# No request spans two regions. Once one block in DENSITY of a region is in demand, the rest is worth one request,
# unless the store would evict it before it is used.
REGION_BLOCKS = 32
DENSITY = 8
SMALL_FILE_BYTES = 1 << 20
FOOTER_BYTES = 1 << 16
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")

Blocks = dict[int, bytes]

FILES_AT_ONCE = 256


class _Pending:
    """The requests under way in this process, by file and block, so that threads share them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.futures: dict[tuple[RemoteFile, int], Future[Blocks]] = {}


_pending = _Pending()
after_fork(_pending.reset)


class RemoteFile:
    """Only bytes of the pinned version are ever served. A request that finds another raises `DatasetError`."""

    def __init__(self, service: Service, store: BlockStore, name: str, stat: Stat) -> None:
        self._service, self._store, self._name, self._stat = service, store, name, stat
        # Where nothing tells versions apart, no two are taken for the same.
        version = service.path, name, stat.size, stat.version or uuid.uuid4()
        self._key = xxh3_64_intdigest(ascii(version).encode()) >> 2
        self._address = store.allot(stat.size, self._key if service.has_exact_versions else None)
        self._has_changed = False

    @property
    def path(self) -> str:
        return self._service.path_of(self._name)

    @property
    def size(self) -> int:
        return self._stat.size

    @property
    def identity(self) -> str:
        return f"{self.path}:{self._key:x}"

    def open(self) -> BinaryIO:
        return cast(BinaryIO, Stream(self))

    def read(self, offset: int, size: int) -> bytes:
        self.verify()
        numbers, blocks = self._numbers(offset, size), Blocks()
        while missing := [number for number in numbers if number not in blocks]:
            blocks |= self._stored(missing)
            for future in self._request(number for number in missing if number not in blocks):
                blocks |= future.result()
        start = offset % BLOCK_BYTES
        return b"".join([blocks[number] for number in numbers])[start : start + size]

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """It does not wait. A failure is reported by the read that needs those bytes."""
        self._request(number for offset, size in ranges for number in self._numbers(offset, size))

    def verify(self) -> None:
        if self._has_changed:
            raise changed(self.path, "changed or removed")

    def request_opening(self) -> set[Future[Blocks]]:
        """Ask for what opening a table will read first. Videos wait until one of their frames is wanted."""
        footer = self._numbers(self.size - FOOTER_BYTES, FOOTER_BYTES)
        if self.path.endswith(HDF5_SUFFIXES):
            return self._request([*self._numbers(0, 1), *footer])
        if self.path.endswith((*PARQUET_SUFFIXES, ".json", ".jsonl")):
            return self._request(self._numbers(0, self.size) if self.size <= SMALL_FILE_BYTES else footer)
        return set()

    def _request(self, numbers: Iterable[int]) -> set[Future[Blocks]]:
        """The requests, old or new, for those of the blocks `numbers` that are not stored."""
        if not (absent := {number for number in numbers if not self._holds(number)}):
            return set()
        with _pending.lock:
            for run in list(self._runs(sorted(number for number in absent if not self._expects(number)))):
                fetching = requests().submit(self._fetch, run, self._service.last_failure)
                _pending.futures |= dict.fromkeys(product([self], run), fetching)
            return {future for number in absent if (future := _pending.futures.get((self, number)))}

    def _runs(self, numbers: list[int]) -> Iterator[range]:
        """The stretches of blocks to request for `numbers`, which ascend."""
        for region, group in groupby(numbers, lambda number: number // REGION_BLOCKS):
            whole = self._numbers(region * REGION_BLOCKS * BLOCK_BYTES, REGION_BLOCKS * BLOCK_BYTES)
            absent = [number for number in whole if not self._expects(number)]
            in_demand = 1 + (len(whole) - len(absent) if self._store.fits_all else 0)
            if absent and in_demand * DENSITY >= len(whole):
                yield range(absent[0], absent[-1] + 1)
                continue
            for _, pairs in groupby(enumerate(group), lambda pair: pair[1] - pair[0]):
                run = [number for _, number in pairs]
                yield range(run[0], run[-1] + 1)

    def _fetch(self, run: range, known_failure: ConnectionError | None) -> Blocks:
        try:
            # In an outage, each request in the queue would otherwise use up its own attempts.
            if (failure := self._service.last_failure) is not known_failure:
                raise ConnectionError(str(failure))
            start, stop = run.start * BLOCK_BYTES, min(run.stop * BLOCK_BYTES, self.size)
            data = self._service.read(self._name, self._stat, start, stop)
            if data is None:
                self._has_changed = True
                raise changed(self.path, "changed or removed")
            received = self._numbers(0 if len(data) == self.size else start, len(data))
            blocks = {number: data[at * BLOCK_BYTES : (at + 1) * BLOCK_BYTES] for at, number in enumerate(received)}
            for number, block in blocks.items():
                self._store.put(self._key, self._address + number, block)
            return blocks
        finally:
            with _pending.lock:
                for number in run:
                    _pending.futures.pop((self, number), None)

    def _stored(self, numbers: list[int]) -> Blocks:
        sizes = {number: min(BLOCK_BYTES, self.size - number * BLOCK_BYTES) for number in numbers}
        found = {number: self._store.get(self._key, self._address + number, size) for number, size in sizes.items()}
        return {number: block for number, block in found.items() if block}

    def _holds(self, number: int) -> bool:
        return self._store.holds(self._key, self._address + number)

    def _expects(self, number: int) -> bool:
        return self._holds(number) or (self, number) in _pending.futures

    def _numbers(self, offset: int, size: int) -> range:
        return range(max(offset, 0) // BLOCK_BYTES, -(-min(offset + size, self.size) // BLOCK_BYTES))


class RemoteFolder:
    """Object stores have no true folders, so this may hold nothing. A file keeps the version first seen."""

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        self._service = (S3Service if uri.startswith(("s3://", "s3a://")) else Service)(uri, options)
        self._store = shared_store()
        self._files: dict[str, RemoteFile | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_files": {}}

    @property
    def path(self) -> str:
        return self._service.path

    def names(self, prefix: str) -> list[str]:
        return sorted(self._service.names(prefix))

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        unknown = [name for name in names if name not in self._files]
        for name, stat in zip(unknown, self._service.stats(unknown), strict=True):
            self._files[name] = stat and RemoteFile(self._service, self._store, name, stat)
        files = [file for name in names if (file := self._files[name])]
        if len(files) < len(names):
            absent = next(name for name in names if not self._files[name])
            raise FileNotFoundError(f"There is no file {self._service.path_of(absent)}.")
        _request_openings(files)
        refuse_lfs_pointers(files)
        return list(files)


def _request_openings(files: Sequence[RemoteFile]) -> None:
    """Many at a time, so that thousands of files neither wait in turn nor queue up behind a failure."""
    futures: list[Future[Blocks]] = []
    for start in range(0, len(files), FILES_AT_ONCE):
        for future in futures:
            future.result()
        futures = [future for file in files[start : start + FILES_AT_ONCE] for future in file.request_opening()]
