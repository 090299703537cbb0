"""The cache of decoded frames, in memory or on disk."""

import mmap
import os
import re
import shutil
import time
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from numbers import Integral
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from robowin.io.shared_memory import SharedCounters, SharedFile
from robowin.io.system import allow_descriptors, count_local_ranks, measure_memory
from robowin.media.frames import Bytes, FrameSource, Packing, PlainPacking, Planes
from robowin.types import Ints

HITS, MISSES, FRAMES, BYTES = range(4)

AUTO_SHARE = 1 / 3
RESERVE_SHARE = 0.1
MAX_RESERVE_BYTES = 4 << 30
RECHECK_S = 0.05

EMPTY, CLAIMED, WHOLE = range(3)

VERSION = 1
SLOTS_A_FILE = 1024
HEADER_BYTES = 64
DISK_RESERVE_SHARE = 0.02
MAX_DISK_RESERVE_BYTES = 2 << 30

CacheOption = bool | float | str | os.PathLike[str] | None


@dataclass(frozen=True)
class CacheInfo:
    """How many requested frames were found or had to be decoded, and the frames and bytes stored."""

    hits: int = 0
    misses: int = 0
    frames: int = 0
    size_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    def __add__(self, other: "CacheInfo") -> "CacheInfo":
        return CacheInfo(*map(add, astuple(self), astuple(other)))


class FrameCache:
    """Holds nothing itself. Subclasses keep one slot of bytes for each row, through `slot` and `store`."""

    def __init__(self, source: FrameSource) -> None:
        self.source = source
        file = SharedFile.in_memory()
        # Each cache holds a few descriptors, and the usual soft limit would refuse a mixture of hundreds of cameras.
        allow_descriptors(2 * file.descriptor)
        self._counters = SharedCounters(4, file)

    @cached_property
    def packing(self) -> Packing:
        return self.source.packing

    def has_room(self) -> bool:
        return False

    def holds(self, rows: Ints) -> bool:
        """Whether all of `rows` are known, at a glance, to be there."""
        return False

    def slot(self, row: int) -> Bytes | None:
        """The row's bytes, if they are there and whole."""
        return None

    def store(self, row: int, parts: list[NDArray[Any]]) -> bool:
        """Try to write a slot from contiguous `parts`."""
        return False

    def fetch(self, rows: Ints, frames: NDArray[Any]) -> Iterable[int]:
        """Copy each cached row into its place in `frames`, and return the other places."""
        return [place for place, row in enumerate(rows.tolist()) if not self.copy(row, frames[place])]

    def copy(self, row: int, frame: NDArray[Any]) -> bool:
        if (slot := self.slot(row)) is not None:
            self.packing.unpack(slot, frame)
        return slot is not None

    def put(self, row: int, planes: Planes) -> None:
        if self.has_room() and (parts := self.packing.pack(planes)) and self.store(row, parts):
            self._counters.values[FRAMES] += 1
            self._counters.values[BYTES] += self.packing.nbytes

    def count(self, hits: int, misses: int) -> None:
        self._counters.values[HITS] += hits
        self._counters.values[MISSES] += misses

    def info(self) -> CacheInfo:
        return CacheInfo(*self._counters.values)


class Budget:
    """Bytes that several caches draw on, from any thread or worker. Without a `limit`, a share of what is free."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._spent = SharedCounters(1)
        self._ceiling, self._checked_at = 0, -RECHECK_S

    @property
    def spent(self) -> int:
        return self._spent.values[0]

    def allows(self, size: int) -> bool:
        now = time.monotonic()
        if now - self._checked_at >= RECHECK_S:
            self._ceiling, self._checked_at = self.ceiling(), now
        return self.spent + size <= self._ceiling

    def spend(self, size: int) -> None:
        self._spent.values[0] += size

    def ceiling(self) -> int:
        """The most that may be spent in all, as memory stands now."""
        spent = self.spent
        available, total = measure_memory()
        share = (available + spent) * AUTO_SHARE / count_local_ranks() if self.limit is None else self.limit
        return int(min(share, available + spent - min(total * RESERVE_SHARE, MAX_RESERVE_BYTES)))


@cache
def auto_budget() -> Budget:
    """The one budget of all datasets in this process that have `cache="auto"`."""
    return Budget(None)


# Decoded frames in memory that all threads and workers share.
#
# The cache is one sparse, nameless file: a state byte for each row, then a slot for each row. It takes memory only
# where it is written, and needs no lock, since a slot has one possible content and is marked once it is whole.


class _Mapped(NamedTuple):
    states: Bytes
    slots: Bytes
    slots_offset: int


class MemoryCache(FrameCache):
    """Nothing is evicted: under a uniform shuffle, no frame is worth more than one already held."""

    def __init__(self, source: FrameSource, budget: Budget) -> None:
        super().__init__(source)
        self._budget, self._file = budget, SharedFile.in_memory()
        weakref.finalize(self, _refund, budget, self._counters, os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    @cached_property
    def _mapped(self) -> _Mapped | None:
        rows, size = len(self.source), self.packing.nbytes
        offset = (rows // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        try:
            os.ftruncate(self._file.descriptor, offset + rows * size)
            whole = np.frombuffer(self._file.map(writable=True), np.uint8)
        except OSError as error:
            warnings.warn(f"No address space for a frame cache ({error}); reading without one.", stacklevel=2)
            return None
        return _Mapped(whole[:rows], whole[offset:].reshape(rows, size), offset)

    def has_room(self) -> bool:
        return self._mapped is not None and self._budget.allows(self.packing.nbytes)

    def holds(self, rows: Ints) -> bool:
        return self._mapped is not None and bool((self._mapped.states[rows] == WHOLE).all())

    def slot(self, row: int) -> Bytes | None:
        mapped = self._mapped
        return mapped.slots[row] if mapped and mapped.states.item(row) == WHOLE else None

    def store(self, row: int, parts: list[NDArray[Any]]) -> bool:
        mapped, size = self._mapped, self.packing.nbytes
        if not mapped or mapped.states.item(row) != EMPTY:
            return False
        mapped.states[row] = CLAIMED
        self._budget.spend(size)
        # Writing through the mapping would fault once a page, and crash where this call merely fails.
        try:
            is_whole = os.pwritev(self._file.descriptor, parts, mapped.slots_offset + row * size) == size
        except OSError:
            is_whole = False
        if is_whole:
            mapped.states[row] = WHOLE
        else:
            self._budget.spend(-size)
        return is_whole

    def fetch(self, rows: Ints, frames: NDArray[Any]) -> Iterable[int]:
        mapped = self._mapped
        if not (mapped and isinstance(self.packing, PlainPacking) and self.holds(rows)):
            return super().fetch(rows, frames)
        stored = mapped.slots.view(frames.dtype).reshape(-1, *frames.shape[1:])
        if frames.flags.c_contiguous:
            # Only a mode other than "raise" writes straight into `out`.
            stored.take(rows, axis=0, out=frames, mode="clip")
        else:
            for place, row in enumerate(rows.tolist()):
                frames[place] = stored[row]
        return ()


def _refund(budget: Budget, counters: SharedCounters, owner: int) -> None:
    if os.getpid() == owner:
        budget.spend(-counters.values[BYTES])


# Decoded frames in a folder that later runs and other ranks share.
#
# A file is named after a version of a source file and the decode options, and holds slots at fixed offsets. Each
# slot starts with a checksum of its bytes, file and number, so whatever else is found there is simply a miss.


class DiskCache(FrameCache):
    def __init__(self, source: FrameSource, folder: Path) -> None:
        super().__init__(source)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._is_writable = folder, True

    def has_room(self) -> bool:
        return self._is_writable

    def slot(self, row: int) -> Bytes | None:
        name, offset = self._address(row)
        try:
            with open(f"{self.folder}/{name}", "rb", buffering=0) as file:
                header = os.pread(file.fileno(), HEADER_BYTES, offset)
                if not any(header):
                    return None
                slot = np.empty(self.packing.nbytes, np.uint8)
                is_whole = os.preadv(file.fileno(), [slot], offset + HEADER_BYTES) == len(slot)
        except OSError:
            return None
        return slot if is_whole and header == _header(name, offset, [slot]) else None

    def store(self, row: int, parts: list[NDArray[Any]]) -> bool:
        name, offset = self._address(row)
        try:
            self._write(name, offset, [_header(name, offset, parts), *parts])
        except OSError as error:
            self._is_writable = False
            warnings.warn(f"The cache in {self.folder} stops growing: {error}", stacklevel=2)
        return self._is_writable

    def _write(self, name: str, offset: int, parts: list[Any]) -> None:
        size = HEADER_BYTES + self.packing.nbytes
        if room_for_cache(self.folder) < size:
            raise OSError("the disk is nearly full.")
        descriptor = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            if os.pwritev(descriptor, parts, offset) != size:
                raise OSError("the disk is full.")
        finally:
            os.close(descriptor)

    def _address(self, row: int) -> tuple[str, int]:
        origin, number = self.source.origin(row)
        part, position = divmod(number, SLOTS_A_FILE)
        key = xxhash.xxh3_128_hexdigest(os.fsencode(f"{origin} {self.packing}"))
        return f"{key}-{part}.v{VERSION}.frames", position * (HEADER_BYTES + self.packing.nbytes)


def room_for_cache(folder: Path) -> int:
    """The free bytes on the folder's disk, less some that are left for checkpoints and logs."""
    total, _, free = shutil.disk_usage(folder)
    return max(free - int(min(total * DISK_RESERVE_SHARE, MAX_DISK_RESERVE_BYTES)), 0)


def _header(name: str, offset: int, parts: list[NDArray[Any]]) -> bytes:
    checksum = xxhash.xxh3_128(f"{name} {offset}".encode())
    for part in parts:
        checksum.update(part.data)
    return checksum.digest().ljust(HEADER_BYTES, b"\0")


CachePlace = Budget | Path | None

SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def cache_place(option: CacheOption) -> CachePlace:
    """A budget of memory, a folder, or None for no cache."""
    if isinstance(option, os.PathLike):
        return Path(option).expanduser().absolute()
    if option is True or option == "auto":
        return auto_budget()
    size = parse_size(option) if isinstance(option, str) else option or 0
    if not isinstance(size, Integral | float) or size < 0 or size % 1:
        raise ValueError(
            f'cache takes "auto", False, a byte count, a size such as "8GB", or a pathlib.Path for a cache on '
            f"disk, not {option!r}."
        )
    return Budget(int(size)) if size else None


def parse_size(text: str) -> int | None:
    """The bytes in `"8GB"` or `"512 MiB"`, or None if it is no size."""
    if not (match := SIZE.fullmatch(text)):
        return None
    number, prefix, binary = match.groups("")
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower()))


def open_cache(place: CachePlace, source: FrameSource) -> FrameCache:
    # Both kinds write at offsets into sparse files, which Windows lacks.
    if place is None or not hasattr(os, "pwritev"):
        return FrameCache(source)
    return DiskCache(source, place) if isinstance(place, Path) else MemoryCache(source, place)
