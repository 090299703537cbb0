"""A cache of byte ranges of remote files, in one bounded temporary file that threads and workers share."""

import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from robowin.io.shared_memory import SharedCounters, SharedFile
from robowin.io.system import count_local_ranks, is_pickling_for_worker, read_setting

BLOCK_BYTES = 32 << 10
# Extents are looked up by the region of the file that they lie in, so none spans two.
REGION_BYTES = 1 << 20
LIMIT_VARIABLE = "ROBOWIN_REMOTE_CACHE_MB"
DEFAULT_LIMIT_BYTES = 32 << 30
FREE_DISK_SHARE = 1 / 4
# There is a record for each block of the capacity, and these besides, for extents that are shorter.
SPARE_RECORDS = 1 << 15

# A file's key, an extent's three fields, and the number of the previous record in the same bucket.
_RECORD = struct.Struct("5q")
_BYTES_WRITTEN = 0
_RECORDS_WRITTEN = 1

# The offsets at which a range of bytes starts and stops.
Span = tuple[int, int]


class Extent(NamedTuple):
    """The bytes from `start` to `stop` of a file, which were written after `position` others."""

    start: int
    stop: int
    position: int


class BlockCache:
    """A ring buffer of extents, so the first in is the first out, and nothing is evicted while all files fit.

    A hash table leads to the newest record of each region, and each record to the one before. Writers take a lock, move
    the counters, write, and link the record last, so one that is killed leaves only unused space. Readers take no lock:
    they read first, and then see from the counters whether that was overwritten.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._capacity = limit_bytes
        self._num_records = limit_bytes // BLOCK_BYTES + SPARE_RECORDS
        self._file = SharedFile.on_disk()
        self._counters = SharedCounters(2)
        self._buckets = SharedCounters(self._num_records)
        self._records = SharedCounters(self._num_records * _RECORD.size // 8)
        self._keys: set[int] = set()
        self._total_bytes = 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if is_pickling_for_worker() else (get_block_cache, ())

    @property
    def fits_all(self) -> bool:
        return self._total_bytes <= self._capacity

    def register(self, key: int, size: int) -> None:
        """Count the file `key` among those that will be read."""
        if key not in self._keys:
            self._keys.add(key)
            self._total_bytes += -(-size // BLOCK_BYTES) * BLOCK_BYTES

    def find_missing(self, key: int, start: int, stop: int) -> list[Span]:
        """List the parts of that range that are not cached."""
        return subtract_spans((start, stop), self._find_extents(key, start, stop))

    def get(self, key: int, start: int, stop: int) -> dict[int, bytes]:
        """Read the parts of that range that are cached, by their offsets."""
        pieces = {}
        for extent in self._find_extents(key, start, stop):
            if extent.stop > start and (data := self._read(extent, max(extent.start, start), min(extent.stop, stop))):
                pieces[max(extent.start, start)] = data
                start = max(extent.start, start) + len(data)
        return pieces

    def put(self, key: int, start: int, data: bytes) -> None:
        """Keep those bytes of `data`, which is from offset `start`, that are not here yet."""
        # With a full disk, or on Windows, which has no such lock, bytes are fetched each time.
        with suppress(OSError, ImportError), self._file.lock():
            for gap in self.find_missing(key, start, start + len(data)):
                for low, high in split_by_region(*gap):
                    self._append(key, low, memoryview(data)[low - start : high - start])

    def renew(self, key: int, start: int, stop: int, share: float) -> None:
        """Make the cached parts of that range outlast `share` of the capacity, by writing the older ones again."""
        extents = self._find_extents(key, start, stop)
        fresh_from = self._counters.values[_BYTES_WRITTEN] - (1 - share) * self._capacity
        fresh = [extent for extent in extents if extent.position >= fresh_from]
        for stale in subtract_spans((start, stop), fresh) if len(fresh) < len(extents) else ():
            for offset, data in self.get(key, *stale).items():
                with suppress(OSError), self._file.lock():
                    self._append(key, offset, memoryview(data))

    def _find_extents(self, key: int, start: int, stop: int) -> list[Extent]:
        """List the extents that overlap that range, in the order of their starts."""
        counters = self._counters.values
        records = self._records.values
        extents = []
        for region in range(start // REGION_BYTES, -(-stop // REGION_BYTES)):
            number = self._buckets.values[(key + region) % self._num_records]
            while number:
                at = number % self._num_records * _RECORD.size
                owner, low, high, position, previous = _RECORD.unpack_from(records, at)
                if counters[_RECORDS_WRITTEN] - number >= self._num_records or self._is_overwritten(position):
                    break
                if owner == key and low < stop and high > start:
                    extents.append(Extent(low, high, position))
                    if low <= start and high >= stop:
                        return extents[-1:]
                number = previous
        return sorted(extents)

    def _read(self, extent: Extent, start: int, stop: int) -> bytes | None:
        data = os.pread(self._file.descriptor, stop - start, extent.position % self._capacity + start - extent.start)
        return None if self._is_overwritten(extent.position) else data

    def _is_overwritten(self, position: int) -> bool:
        return self._counters.values[_BYTES_WRITTEN] - position > self._capacity

    def _append(self, key: int, start: int, data: memoryview) -> None:
        """Write an extent that lies in one region. The caller holds the lock."""
        if len(data) > self._capacity:
            return
        counters = self._counters.values
        position = counters[_BYTES_WRITTEN]
        if position % self._capacity + len(data) > self._capacity:
            position += -position % self._capacity
        number = counters[_RECORDS_WRITTEN] + 1
        counters[_BYTES_WRITTEN] = position + len(data)
        counters[_RECORDS_WRITTEN] = number
        bucket = (key + start // REGION_BYTES) % self._num_records
        record = (key, start, start + len(data), position, self._buckets.values[bucket])
        _RECORD.pack_into(self._records.values, number % self._num_records * _RECORD.size, *record)
        if os.pwrite(self._file.descriptor, data, position % self._capacity) == len(data):
            self._buckets.values[bucket] = number


def subtract_spans(span: Span, others: Iterable[tuple[int, ...]]) -> list[Span]:
    """List the parts of `span` that lie in none of `others`, which come in the order of their starts."""
    start, stop = span
    gaps = []
    for other in others:
        if start < min(other[0], stop):
            gaps.append((start, min(other[0], stop)))
        start = max(start, other[1])
    return [*gaps, (start, stop)] if start < stop else gaps


def split_by_region(start: int, stop: int) -> Iterator[Span]:
    for first in range(start - start % REGION_BYTES, stop, REGION_BYTES):
        yield max(first, start), min(first + REGION_BYTES, stop)


_caches: weakref.WeakValueDictionary[int | None, BlockCache] = weakref.WeakValueDictionary()


def get_block_cache() -> BlockCache:
    """Return the one cache of all remote datasets in this process. It is freed with the last of them."""
    megabytes = read_setting(LIMIT_VARIABLE, "megabytes")
    cache = _caches.get(megabytes)
    if cache is None:
        cache = BlockCache(_choose_default_limit() if megabytes is None else megabytes * 10**6)
        _caches[megabytes] = cache
    return cache


def _choose_default_limit() -> int:
    free = shutil.disk_usage(tempfile.gettempdir()).free
    return min(int(free * FREE_DISK_SHARE / count_local_ranks()), DEFAULT_LIMIT_BYTES)
