"""Memory for large batches, reused once nothing refers to it.

Fresh memory must be faulted in and zeroed by the system, which takes longer than copying a cached frame.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

MIN_POOLED_BYTES = 1 << 20
MAX_IDLE_BYTES = 1 << 30
MAX_IDLE_BLOCKS = 16

# Finalizers run on any thread at any moment, so this uses only the deque's atomic operations, and no lock.
_idle: deque[NDArray[np.uint8]] = deque(maxlen=MAX_IDLE_BLOCKS)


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
