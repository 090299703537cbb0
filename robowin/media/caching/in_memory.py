"""Decoded frames in memory that all threads and workers share.

The cache is one sparse, nameless file: a state byte for each row, then a slot for each row. It takes memory only
where it is written, and needs no lock, since a slot has one possible content and is marked once it is whole.
"""

import mmap
import os
import warnings
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robowin.media.caching.budget import Budget
from robowin.media.caching.cache import BYTES, FrameCache
from robowin.media.caching.packing import Bytes, PlainPacking
from robowin.media.source import FrameSource
from robowin.storage.shared import SharedCounters, SharedFile
from robowin.windows.planner import Ints

EMPTY, CLAIMED, WHOLE = range(3)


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
