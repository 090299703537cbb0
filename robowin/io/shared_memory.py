"""Nameless files that worker processes share, and that vanish with the last of them, however it ends."""

import mmap
import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

from typing_extensions import Self


class SharedFile:
    """Forked workers inherit it, and spawned ones receive its descriptor.

    It belongs in no other pickle: its owner leaves it out unless `pickling_for_worker()`, and rebuilds it.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def on_disk(cls) -> Self:
        """An empty file in the temporary folder (`TMPDIR`), which may grow past the size of memory."""
        with tempfile.TemporaryFile(prefix="robowin-") as file:
            return cls(os.dup(file.fileno()))

    @classmethod
    def in_memory(cls) -> Self:
        """An empty file in memory, outside `/dev/shm` and its limit; on disk where the system has none."""
        return cls(os.memfd_create("robowin")) if hasattr(os, "memfd_create") else cls.on_disk()

    def map(self, writable: bool = False) -> mmap.mmap:
        """The whole file, which must not be empty, as a buffer."""
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (reduction.DupFd(self.descriptor),)


def _adopt(duplicate: Any) -> SharedFile:
    return SharedFile(duplicate.detach())


class SharedCounters:
    """Integers that workers add to. No lock guards them: one addition in very many is lost, and none can hang."""

    def __init__(self, count: int, file: SharedFile | None = None) -> None:
        self._file = file or SharedFile.in_memory()
        os.ftruncate(self._file.descriptor, count * 8)
        self.values = memoryview(self._file.map(writable=True)).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCounters, (len(self.values), self._file)
