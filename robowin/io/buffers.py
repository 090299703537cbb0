"""A pool of memory for large arrays, which reuses a buffer once nothing refers to it.

The system must fault in and zero fresh memory, which takes longer than copying a cached frame. Fresh shared memory,
which torch takes for every batch that leaves a worker, costs several times as much.
"""

import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from robowin.io.shared_memory import SharedFile
from robowin.io.system import after_fork, call_when_freed, explain_descriptor_limit

MIN_POOLED_BYTES = 1 << 20
MAX_IDLE_BYTES = 1 << 30
MAX_IDLE_BUFFERS = 16
MAX_SHARED_BUFFERS = 32


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate like `np.empty`, from the pool if the array is large."""
    if math.prod(shape) * np.dtype(dtype).itemsize < MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    return _allocate(_HeapBuffer, shape, dtype)


def empty_shared(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate like `np.empty`, in shared memory, so that `SharedArray` need not copy. Check `can_share` first."""
    with explain_descriptor_limit():
        return _allocate(_SharedBuffer, shape, dtype)


@cache
def can_share() -> bool:
    """Whether memfds and their locks work as on Linux. A sandbox that imitates it might let a batch be overwritten."""
    if not hasattr(os, "memfd_create"):
        return False
    try:
        buffer = _SharedBuffer(1)
        first = buffer.try_lock()
        return first is not None and buffer.try_lock() is None
    except OSError:
        return False


class SharedArray:
    """Wraps `array` so that a related process unpickles it as an array on the same shared memory.

    An array that does not come from `empty_shared` is first copied into one that does.
    """

    def __init__(self, array: NDArray[Any]) -> None:
        if array.ctypes.data in _SharedBuffer.locks and array.flags.c_contiguous:
            self._array = array
        else:
            self._array = empty_shared(array.shape, array.dtype)
            np.copyto(self._array, array)

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_array, (_SharedBuffer.locks[self._array.ctypes.data], self._array.shape, self._array.dtype)


def _map_array(lock: SharedFile, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    with explain_descriptor_limit():
        return np.ndarray(shape, dtype, lock.map(writable=True))


def _allocate(kind: "type[_Buffer]", shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Make an array on the latest released buffer of that `kind` which fits and is free, or else on a new one."""
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    for buffer in reversed(kind.list_released()):
        # Sizes need not be equal: a mixture's datasets take another share of each batch.
        if size <= len(buffer.memory) <= 2 * size and buffer.claim():
            break
    else:
        buffer = kind(size)
        buffer.claim()
    # Made through a memoryview, `flat` is the base of every later view, and so outlives them all.
    flat = np.frombuffer(buffer.memory, dtype, count)
    buffer.release_with(flat)
    return flat.reshape(shape)


class _Buffer(ABC):
    """Memory for one array at a time. Each subclass keeps its own released buffers."""

    # Finalizers run on any thread at any moment, so the pool uses only a deque's atomic operations, and no mutex.
    memory: memoryview

    @abstractmethod
    def __init__(self, size: int) -> None: ...

    @classmethod
    @abstractmethod
    def list_released(cls) -> Sequence["_Buffer"]:
        """List the buffers that may be free, the latest last."""

    @abstractmethod
    def claim(self) -> bool:
        """Take the buffer for an array. Return False if somebody else has it."""

    @abstractmethod
    def release_with(self, array: NDArray[Any]) -> None:
        """Arrange to give the buffer back once this process no longer refers to `array`."""


class _HeapBuffer(_Buffer):
    """Private memory, which is free while it is in one of the `released` queues."""

    # A release can only append to a queue, so a buffer has the queue whose length lets its size fit MAX_IDLE_BYTES.
    released: ClassVar[list[deque[_Buffer]]] = [deque(maxlen=length) for length in range(MAX_IDLE_BUFFERS + 1)]

    def __init__(self, size: int) -> None:
        # No idle buffer was of use, and those of several sizes may add up to too much.
        if sum(len(idle.memory) for idle in self.list_released()) > MAX_IDLE_BYTES:
            for queue in self.released:
                queue.clear()
        self.memory = np.empty(size, np.uint8).data
        self._queue = self.released[min(MAX_IDLE_BYTES // size, MAX_IDLE_BUFFERS)]

    @classmethod
    def list_released(cls) -> Sequence[_Buffer]:
        return [buffer for queue in cls.released if queue for buffer in queue.copy()]

    def claim(self) -> bool:
        try:
            self._queue.remove(self)
        except ValueError:
            return False
        return True

    def release_with(self, array: NDArray[Any]) -> None:
        call_when_freed(array, self._queue.append, self)


class _SharedBuffer(_Buffer):
    """A memfd, which is free while no process holds a lock on it.

    The kernel keeps a lock until the last descriptor and mapping that came from the same `open` are gone, in any
    process. So no message has to come back from the receiver, and a killed process blocks nothing.
    """

    # A buffer is listed again at every release, so one that is no longer needed drops out and is freed.
    released: ClassVar[deque[_Buffer]] = deque(maxlen=MAX_SHARED_BUFFERS)
    # The locks of the buffers that this process uses, by their addresses.
    locks: ClassVar[dict[int, SharedFile]] = {}

    def __init__(self, size: int) -> None:
        self._file = SharedFile.in_memory()
        os.ftruncate(self._file.descriptor, size)
        self.memory = memoryview(self._file.map(writable=True))
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data

    @classmethod
    def list_released(cls) -> Sequence[_Buffer]:
        return cls.released.copy()

    def try_lock(self) -> SharedFile | None:
        """Open the memfd anew and lock it. Return None if it is locked already."""
        import fcntl

        lock = SharedFile(os.open(f"/proc/self/fd/{self._file.descriptor}", os.O_RDWR))
        try:
            fcntl.flock(lock.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return lock

    def claim(self) -> bool:
        if lock := self.try_lock():
            self.locks[self._address] = lock
        return lock is not None

    def release_with(self, array: NDArray[Any]) -> None:
        call_when_freed(array, self.locks.pop, self._address)
        call_when_freed(array, self.released.append, self)


after_fork(_SharedBuffer.released.clear)
