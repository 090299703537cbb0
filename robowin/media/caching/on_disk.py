"""Decoded frames in a folder that later runs and other ranks share.

A file is named after a version of a source file and the decode options, and holds slots at fixed offsets. Each
slot starts with a checksum of its bytes, file and number, so whatever else is found there is simply a miss.
"""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from robowin.media.caching.cache import FrameCache
from robowin.media.caching.packing import Bytes
from robowin.media.source import FrameSource

VERSION = 1
SLOTS_A_FILE = 1024
HEADER_BYTES = 64
RESERVE_SHARE = 0.02
MAX_RESERVE_BYTES = 2 << 30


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
    return max(free - int(min(total * RESERVE_SHARE, MAX_RESERVE_BYTES)), 0)


def _header(name: str, offset: int, parts: list[NDArray[Any]]) -> bytes:
    checksum = xxhash.xxh3_128(f"{name} {offset}".encode())
    for part in parts:
        checksum.update(part.data)
    return checksum.digest().ljust(HEADER_BYTES, b"\0")
