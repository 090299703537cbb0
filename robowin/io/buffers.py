"""Memory for large batches, reused once nothing refers to it.

Fresh memory must be faulted in and zeroed by the system, which takes longer than copying a cached frame.
"""

import math
import os
import weakref
from collections import deque
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self

from robowin.io.shared_memory import SharedFile
from robowin.io.system import after_fork

MIN_POOLED_BYTES = 1 << 20
MAX_IDLE_BYTES = 1 << 30
MAX_IDLE_BLOCKS = 16

# Finalizers run on any thread at any moment, so this uses only the deque's atomic operations, and no lock.
_idle: deque[NDArray[np.uint8]] = deque(maxlen=MAX_IDLE_BLOCKS)

REMEMBERED_LOANS = 32


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.empty`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    block = _idle_block(size)
    # Made through a memoryview, `lease` is the base of every later view, and so outlives them all.
    lease = np.frombuffer(block.data, dtype, math.prod(shape))
    weakref.finalize(lease, _release, block).atexit = False
    return lease.reshape(shape)


def _idle_block(size: int) -> NDArray[np.uint8]:
    for _ in range(len(_idle)):
        try:
            block = _idle.pop()
        except IndexError:
            break
        if size <= len(block) <= 2 * size:  # A mixture's datasets take another share of each batch.
            return block
        _idle.appendleft(block)
    return np.empty(size, np.uint8)


def _release(block: NDArray[np.uint8]) -> None:
    if sum(map(len, _idle.copy())) + len(block) > MAX_IDLE_BYTES:
        _idle.clear()
    if len(block) <= MAX_IDLE_BYTES:
        _idle.append(block)


# Arrays that a worker lends to its parent, in shared memory that it fills again once they are dropped.
#
# Fresh shared memory, which torch takes for every batch, costs several times as much as reading cached frames.
#
# A loan is a lock on a nameless file. The kernel holds it until the last descriptor and mapping of that opening are
# gone, in any process, so no message has to come back and a killed process blocks nothing.


class _Block(NamedTuple):
    file: SharedFile
    memory: memoryview

    @classmethod
    def of(cls, size: int) -> Self:
        file = SharedFile.in_memory()
        os.ftruncate(file.descriptor, size)
        return cls(file, memoryview(file.map(writable=True)))

    def lock(self) -> SharedFile | None:
        """A new opening of the file, unless an earlier one still exists."""
        import fcntl

        opening = SharedFile(os.open(f"/proc/self/fd/{self.file.descriptor}", os.O_RDWR))
        try:
            fcntl.flock(opening.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return opening


# The block of each recent loan, so that one which is no longer needed drops out and is freed.
_blocks: deque[_Block] = deque(maxlen=REMEMBERED_LOANS)
# The lock of each array from `lendable` that this process still uses, by the array's address.
_locks: dict[int, SharedFile] = {}

after_fork(_blocks.clear)


@cache
def can_lend() -> bool:
    """Whether locks work as on Linux. A sandbox that imitates it might otherwise let a batch be overwritten."""
    if not hasattr(os, "memfd_create"):
        return False
    try:
        block = _Block.of(1)
        loan = block.lock()
        return loan is not None and block.lock() is None
    except OSError:
        return False


def lendable(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.empty`, for an array that `Loan` need not copy."""
    count = math.prod(shape)
    block, lock = _free_block(count * np.dtype(dtype).itemsize)
    _blocks.append(block)
    flat = np.frombuffer(block.memory, dtype, count)
    _locks[flat.ctypes.data] = lock
    weakref.finalize(flat, _locks.pop, flat.ctypes.data).atexit = False
    return flat.reshape(shape)


class Loan:
    """Another process, which must be related to this one, unpickles it as `array`."""

    def __init__(self, array: NDArray[Any]) -> None:
        if array.ctypes.data not in _locks or not array.flags.c_contiguous:
            array, original = lendable(array.shape, array.dtype), array
            np.copyto(array, original)
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _borrowed, (_locks[self._array.ctypes.data], self._array.shape, self._array.dtype)


def _borrowed(lock: SharedFile, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    return np.ndarray(shape, dtype, lock.map(writable=True))


def _free_block(size: int) -> tuple[_Block, SharedFile]:
    for block in reversed(_blocks.copy()):
        if size <= len(block.memory) <= 2 * size and (lock := block.lock()):
            return block, lock
    block = _Block.of(size)
    return block, cast(SharedFile, block.lock())
