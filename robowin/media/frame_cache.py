"""What every cache of decoded frames does, the cache on disk, and the `cache` option."""

import errno
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cached_property
from numbers import Integral
from operator import add
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from robowin.io.shared_memory import SharedCounters, SharedFile
from robowin.io.system import allow_descriptors
from robowin.media.frames import Bytes, FrameSource, Packing, Planes
from robowin.types import Ints, Mask

CacheOption = bool | float | str | os.PathLike[str] | None
# A folder, a limit in bytes of memory, a share of the free memory, or no cache.
CacheSetting = Path | int | Literal["auto"] | None

SIZE_PATTERN = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
HITS, MISSES, FRAMES = range(3)

DISK_FORMAT_VERSION = 2
SLOTS_PER_FILE = 1024
CHECKSUM_BYTES = 64
DISK_RESERVE_SHARE = 0.02
MAX_DISK_RESERVE_BYTES = 2 << 30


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
    """Decoded frames by row, each in a slot of `packing.nbytes`. This base class keeps none, and only counts.

    A reader copies what it can with `fetch`. For the rest it asks to `reserve` slots, decodes, and fills them by `put`.
    """

    def __init__(self, source: FrameSource) -> None:
        self.source = source
        file = SharedFile.in_memory()
        # Each cache holds a few descriptors, and the usual soft limit would refuse a mixture of hundreds of cameras.
        allow_descriptors(2 * file.descriptor)
        self._counters = SharedCounters(3, file)

    @cached_property
    def packing(self) -> Packing:
        return self.source.packing

    def fetch(self, rows: Ints, frames: NDArray[Any]) -> list[int]:
        """Copy each cached one of `rows [N]` into its place in `frames [N, C, H, W]`, and return the other places."""
        return list(range(len(rows)))

    def holds(self, rows: Ints) -> bool:
        """Whether all of `rows` are known, at a glance, to be there."""
        return False

    def expects(self, rows: Ints) -> Mask:
        """Which of `rows` are there, or are being written by another reader, as far as a glance shows."""
        return np.zeros(len(rows), bool)

    def wait_for(self, rows: Ints) -> None:
        """Block while another reader is writing any of `rows`."""

    def takes_frames(self) -> bool:
        """Whether `reserve` may give any slot."""
        return False

    def measure_allowance(self) -> int:
        """By how many slots one read may make the cache grow."""
        return 0

    @contextmanager
    def reserve(self, wanted: list[int], neighbors: list[int], allowance: int) -> Iterator[Mapping[int, int]]:
        """Give a slot for each row that is worth keeping, of those `wanted` now and their `neighbors` in a GOP."""
        yield {}

    def put(self, row: int, slot: int, planes: Planes) -> None:
        """Fill a reserved slot."""

    def count(self, hits: int, misses: int) -> None:
        self._counters.values[HITS] += hits
        self._counters.values[MISSES] += misses

    def count_reads(self) -> int:
        """How many frames this process and its workers have asked for."""
        return self._counters.values[HITS] + self._counters.values[MISSES]

    def info(self) -> CacheInfo:
        frames = self._count_frames()
        size_bytes = frames and frames * self.packing.nbytes
        return CacheInfo(self._counters.values[HITS], self._counters.values[MISSES], frames, size_bytes)

    def _count_frames(self) -> int:
        return self._counters.values[FRAMES]


class DiskCache(FrameCache):
    """Frames in a folder that later runs and other ranks share.

    A file is named after a version of a source file and the decode options, and holds slots at fixed offsets. Each
    slot starts with a checksum of its bytes, file and offset, so whatever else is found there is simply a miss.
    """

    def __init__(self, source: FrameSource, folder: Path) -> None:
        super().__init__(source)
        self.folder = folder
        self._is_writable = True
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._stop_growing(error)

    def fetch(self, rows: Ints, frames: NDArray[Any]) -> list[int]:
        missing = []
        for place, row in enumerate(rows.tolist()):
            if (slot := self.read_slot(row)) is None:
                missing.append(place)
            else:
                self.packing.unpack(slot, frames[place])
        return missing

    def read_slot(self, row: int) -> Bytes | None:
        """The row's bytes, if they are there and whole."""
        name, offset = self._locate(row)
        try:
            with open(f"{self.folder}/{name}", "rb", buffering=0) as file:
                checksum = os.pread(file.fileno(), CHECKSUM_BYTES, offset)
                if not any(checksum):
                    return None
                slot = np.empty(self.packing.nbytes, np.uint8)
                is_whole = os.preadv(file.fileno(), [slot], offset + CHECKSUM_BYTES) == len(slot)
        except OSError:
            return None
        return slot if is_whole and checksum == _compute_checksum(name, offset, [slot]) else None

    def takes_frames(self) -> bool:
        return self._is_writable

    @contextmanager
    def reserve(self, wanted: list[int], neighbors: list[int], allowance: int) -> Iterator[Mapping[int, int]]:
        yield dict.fromkeys([*wanted, *neighbors], 0)

    def put(self, row: int, slot: int, planes: Planes) -> None:
        if not self._is_writable or not (parts := self.packing.pack(planes)):
            return
        name, offset = self._locate(row)
        try:
            self._write(name, offset, [_compute_checksum(name, offset, parts), *parts])
        except OSError as error:
            self._stop_growing(error)
        else:
            self._counters.values[FRAMES] += 1

    def _write(self, name: str, offset: int, parts: list[Any]) -> None:
        size = CHECKSUM_BYTES + self.packing.nbytes
        if not self.folder.is_dir():  # Somebody has cleared the cache.
            self.folder.mkdir(parents=True, exist_ok=True)
        if measure_disk_room(self.folder) < size:
            raise OSError("the disk is nearly full.")
        descriptor = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            if os.pwritev(descriptor, parts, offset) != size:
                raise OSError("the disk is full.")
        finally:
            os.close(descriptor)

    def _stop_growing(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # The next write makes the folder again.
            self._is_writable = False
            warnings.warn(f"The cache in {self.folder} stops growing: {error}", stacklevel=2)

    def _locate(self, row: int) -> tuple[str, int]:
        """The name of the file with the row's slot, and its offset there."""
        origin, number = self.source.origin(row)
        part, position = divmod(number, SLOTS_PER_FILE)
        key = xxhash.xxh3_128_hexdigest(os.fsencode(f"{origin} {self.packing}"))
        return f"{key}-{part}.v{DISK_FORMAT_VERSION}.frames", position * (CHECKSUM_BYTES + self.packing.nbytes)


def parse_cache_option(option: CacheOption) -> CacheSetting:
    if isinstance(option, os.PathLike):
        return Path(option).expanduser().absolute()
    if option is True or option == "auto":
        return "auto"
    size = parse_size(option) if isinstance(option, str) else option or 0
    if not isinstance(size, Integral | float) or size < 0 or size % 1:
        raise ValueError(
            f'cache takes "auto", False, a byte count, a size such as "8GB", or a pathlib.Path for a cache on '
            f"disk, not {option!r}."
        )
    return int(size) or None


def parse_size(text: str) -> int | None:
    """The bytes in `"8GB"` or `"512 MiB"`, or None if it is no size."""
    if not (match := SIZE_PATTERN.fullmatch(text)):
        return None
    number, prefix, binary = match.groups("")
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower()))


def measure_disk_room(folder: Path) -> int:
    """The free bytes on the folder's disk, less some that are left for checkpoints and logs."""
    total, _, free = shutil.disk_usage(folder)
    return max(free - int(min(total * DISK_RESERVE_SHARE, MAX_DISK_RESERVE_BYTES)), 0)


def _compute_checksum(name: str, offset: int, parts: list[NDArray[Any]]) -> bytes:
    checksum = xxhash.xxh3_128(f"{name} {offset}".encode())
    for part in parts:
        checksum.update(part.data)
    return checksum.digest().ljust(CHECKSUM_BYTES, b"\0")
