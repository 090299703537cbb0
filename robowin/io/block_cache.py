"""A cache of blocks of remote files, in one bounded temporary file that threads and workers share."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from xxhash import xxh3_64_intdigest

from robowin.io.shared_memory import SharedCounters, SharedFile
from robowin.io.system import count_local_ranks, is_pickling_for_worker

BLOCK_BYTES = 32 << 10
LIMIT_VARIABLE = "ROBOWIN_REMOTE_CACHE_MB"
DEFAULT_LIMIT_BYTES = 32 << 30
FREE_DISK_SHARE = 1 / 4


class BlockCache:
    """Keeps blocks by address. Addresses are consecutive and wrap around, so nothing is evicted while all files fit.

    No lock guards it. A block's checksum depends on its file's `key`, so a torn or replaced block reads as absent.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._slots = max(limit_bytes // BLOCK_BYTES, 1)
        self._file = SharedFile.on_disk()
        self._next_address = 0
        self._addresses: dict[int, int] = {}
        self._tags = SharedCounters(self._slots)
        self._checksums = SharedCounters(self._slots)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if is_pickling_for_worker() else (get_block_cache, ())

    @property
    def fits_all(self) -> bool:
        return self._next_address <= self._slots

    def reserve(self, size: int, key: int | None) -> int:
        """Reserve addresses for a file of `size` bytes, and return the first. Files with one `key` share them."""
        if key in self._addresses:
            return self._addresses[key]
        address = self._next_address
        self._next_address += -(-size // BLOCK_BYTES)
        if key is not None:
            self._addresses[key] = address
        return address

    def may_hold(self, key: int, address: int) -> bool:
        """Guess quickly whether the block is cached. Only `get` confirms it."""
        return self._tags.values[address % self._slots] == key + address

    def get(self, key: int, address: int, size: int) -> bytes | None:
        """Read the block of `size` bytes, or return None if it is absent or torn."""
        if not self.may_hold(key, address):
            return None
        slot = address % self._slots
        block = os.pread(self._file.descriptor, size, slot * BLOCK_BYTES)
        if _compute_checksum(block, key + address) == self._checksums.values[slot]:
            return block
        self._tags.values[slot] = 0
        return None

    def put(self, key: int, address: int, block: bytes) -> None:
        slot = address % self._slots
        # With a full disk, or on Windows, which has no pwrite, blocks are fetched each time.
        with suppress(OSError, AttributeError):
            os.pwrite(self._file.descriptor, block, slot * BLOCK_BYTES)
            self._checksums.values[slot] = _compute_checksum(block, key + address)
            self._tags.values[slot] = key + address


_caches: weakref.WeakValueDictionary[int, BlockCache] = weakref.WeakValueDictionary()


def get_block_cache() -> BlockCache:
    """Return the one cache of all remote datasets in this process. It is freed with the last of them."""
    setting = os.environ.get(LIMIT_VARIABLE, "")
    if setting and not setting.isdecimal():
        raise ValueError(f"{LIMIT_VARIABLE} must be a whole number of megabytes, not {setting!r}.")
    megabytes = int(setting or -1)
    cache = _caches.get(megabytes)
    if cache is None:
        cache = BlockCache(megabytes * 10**6 if setting else _choose_default_limit())
        _caches[megabytes] = cache
    return cache


def _choose_default_limit() -> int:
    free = shutil.disk_usage(tempfile.gettempdir()).free
    return min(int(free * FREE_DISK_SHARE / count_local_ranks()), DEFAULT_LIMIT_BYTES)


def _compute_checksum(block: bytes, seed: int) -> int:
    return xxh3_64_intdigest(block, seed) >> 1
