"""Decoded frames in memory that threads, workers and the ranks of one machine share.

A cache is one sparse memfd, which takes memory only where it is written. It gains slots while its budget lasts. After
that, a frame takes the slot of one whose next read is later, if a loader has said when that is (Belady's rule).

Each slot has a tag: its row, whether it is being written, and how often it has been reused. Slots are handed out under
a lock and then written without one. Readers take no lock, and count a copy as a miss if the tag changed meanwhile.
"""

import math
import mmap
import os
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from robowin.io.shared_memory import SharedCounters, SharedFile, can_share_among_ranks
from robowin.io.system import count_local_ranks, measure_memory
from robowin.media.frame_cache import FrameCache
from robowin.media.frames import Bytes, FrameSource, PlainPacking, Planes
from robowin.media.next_use import MAX_ENTRIES, MAX_SCHEDULES, NextUses, Schedule
from robowin.types import Ints, Mask

AUTO_SHARE = 1 / 3
RESERVE_SHARE = 0.1
MAX_RESERVE_BYTES = 4 << 30
RECHECK_S = 0.05
SPENT, NUM_CACHES = range(2)

# A tag's low bits hold the row plus 1, or 0 in a free slot.
WRITING = 1 << 36
STATE_MASK = 2 * WRITING - 1
REUSE_COUNT_UNIT = 2 * WRITING
TAG_MASK = (1 << 62) - 1
USED_SLOTS, FREE_SLOTS, IS_FULL, SLOT_BYTES, NUM_OWNERS = range(5)
# A slot that has been claimed for this long is not waited for, as its writer may have been killed.
PATIENCE_S = 3.0
POLL_S = 0.0005
# The slots to evict are the worst of a sample of at least this many.
MIN_SAMPLED_SLOTS = 4096


class Budget:
    """Bytes that several caches draw on. Without a `limit`, that is a share of the free memory."""

    def __init__(self, limit: int | None, file: SharedFile | None = None) -> None:
        self.limit = limit
        self.is_shared_by_ranks = file is not None
        self.counters = SharedCounters(2, file)
        self._ceiling = 0
        self._checked_at = -RECHECK_S

    @property
    def spent(self) -> int:
        return self.counters.values[SPENT]

    def measure_room(self) -> int:
        """The bytes that may still be spent."""
        now = time.monotonic()
        if now - self._checked_at >= RECHECK_S:
            self._ceiling = self.ceiling()
            self._checked_at = now
        return max(self._ceiling - self.spent, 0)

    def ceiling(self) -> int:
        """The most that may be spent in all, as memory stands now."""
        available, total = measure_memory()
        available += self.spent
        num_budgets = 1 if self.is_shared_by_ranks else count_local_ranks()
        share = available * AUTO_SHARE / num_budgets if self.limit is None else self.limit
        return int(min(share, available - min(total * RESERVE_SHARE, MAX_RESERVE_BYTES)))


# Closing any descriptor of a file drops a process's lock on it, so each shared file has one Budget here.
_shared_budgets: weakref.WeakValueDictionary[str, Budget] = weakref.WeakValueDictionary()


@cache
def get_auto_budget() -> Budget:
    """The one budget of all datasets that have `cache="auto"`, in this process and in this machine's other ranks."""
    return Budget(None, SharedFile.among_ranks("auto") if can_share_among_ranks() else None)


def open_budget(limit: int, first_source: FrameSource) -> Budget:
    """A dataset's own budget. Ranks share it, and know it by the dataset's first camera."""
    if not can_share_among_ranks():
        return Budget(limit)
    key = f"{limit} {first_source.identity}"
    if (budget := _shared_budgets.get(key)) is None:
        budget = _shared_budgets[key] = Budget(limit, SharedFile.among_ranks(key))
    return budget


class _Tables(NamedTuple):
    """The mapped file. Slots are numbered from 1, so that 0 in `slot_of_row` leads to a tag that matches no row."""

    header: Ints
    slot_of_row: NDArray[np.uint32]
    tags: Ints
    claimed_at: NDArray[np.float64]
    claimed_by: NDArray[np.uint32]
    next_uses: NextUses
    slots: Bytes
    slots_offset: int


class MemoryCache(FrameCache):
    """One camera's frames, within `budget`."""

    def __init__(self, source: FrameSource, budget: Budget) -> None:
        super().__init__(source)
        self._budget = budget
        if budget.is_shared_by_ranks:
            # Ranks may share a cache only if they share the lock, which is on the budget's file.
            lock_file = os.fstat(budget.counters.file.descriptor).st_ino
            self._file = SharedFile.among_ranks(f"{lock_file} {source.identity}")
        else:
            self._file = SharedFile.in_memory()
        self._sampling_phase = 0
        with budget.counters.file.lock():
            budget.counters.values[NUM_CACHES] += 1
            _add_owners(self._file, 1)
        weakref.finalize(self, _leave, budget, self._file, os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tables"}

    @property
    def is_full(self) -> bool:
        """Whether any reader has had a frame that the budget had no room for."""
        return bool(_read_header(self._file)[IS_FULL])

    @property
    def num_slots(self) -> int:
        return int(_read_header(self._file)[USED_SLOTS])

    def open_schedule(self) -> Schedule | None:
        """A place for a loader to publish its coming reads, if one is free."""
        if self._tables is None:
            return None
        with self._budget.counters.file.lock():
            return self._tables.next_uses.claim_schedule()

    def free_abandoned_slots(self) -> None:
        """Take back the slots that a killed process was writing. No other reader may ever reuse those."""
        if (tables := self._tables) is None:
            return
        with self._budget.counters.file.lock():
            used = slice(1, tables.header.item(USED_SLOTS) + 1)
            tags = tables.tags[used]
            writers = tables.claimed_by[used]
            for writer in set(writers[tags & WRITING != 0].tolist()):
                if not psutil.pid_exists(writer):
                    tags[(writers == writer) & (tags & WRITING != 0)] &= ~STATE_MASK
            tables.header[FREE_SLOTS] = np.count_nonzero(tags & STATE_MASK == 0)

    def fetch(self, rows: Ints, frames: NDArray[Any]) -> list[int]:
        if (tables := self._tables) is None:
            return super().fetch(rows, frames)
        slots = tables.slot_of_row.take(rows)
        tags = tables.tags.take(slots)
        is_missing = tags & STATE_MASK != rows + 1
        places = (~is_missing).nonzero()[0]
        if len(places) == len(rows) and isinstance(self.packing, PlainPacking) and frames.flags.c_contiguous:
            stored = tables.slots.view(frames.dtype).reshape(-1, *frames.shape[1:])
            # Only a mode other than "raise" writes straight into `out`.
            stored.take(slots, axis=0, out=frames, mode="clip")
        else:
            for place in places.tolist():
                self.packing.unpack(tables.slots[slots.item(place)], frames[place])
        is_missing |= tables.tags.take(slots) != tags
        return is_missing.nonzero()[0].tolist()

    def holds(self, rows: Ints) -> bool:
        if (tables := self._tables) is None:
            return False
        return bool((tables.tags.take(tables.slot_of_row.take(rows)) & STATE_MASK == rows + 1).all())

    def expects(self, rows: Ints) -> Mask:
        if self._tables is None:
            return super().expects(rows)
        is_whole, is_claimed = _look_up(self._tables, rows)
        return is_whole | is_claimed

    def wait_for(self, rows: Ints) -> None:
        while self._tables is not None and _look_up(self._tables, rows)[1].any():
            time.sleep(POLL_S)

    def takes_frames(self) -> bool:
        if (tables := self._tables) is None:
            return False
        if self._budget.measure_room() >= self.packing.nbytes or tables.header[FREE_SLOTS]:
            return True
        tables.header[IS_FULL] = 1
        return tables.next_uses.has_schedules()

    def measure_allowance(self) -> int:
        """All the budget's room, unless that would leave too little for other cameras.

        One batch of long GOPs can decode more frames than the budget holds.
        """
        room = self._budget.measure_room() // self.packing.nbytes
        num_caches = self._budget.counters.values[NUM_CACHES]
        if num_caches <= 1 or self._tables is None or len(self.source) - self._tables.header[USED_SLOTS] <= room:
            return room
        return -(-room // (4 * num_caches))

    @contextmanager
    def reserve(self, wanted: list[int], neighbors: list[int], allowance: int) -> Iterator[Mapping[int, int]]:
        tables = self._tables
        assert tables is not None
        with self._budget.counters.file.lock():
            rows, slots = self._choose_slots(tables, np.array(wanted + neighbors, np.int64), len(wanted), allowance)
            tables.claimed_at[slots] = time.monotonic()
            tables.claimed_by[slots] = os.getpid()
            reuse_counts = (tables.tags[slots] & ~STATE_MASK) + REUSE_COUNT_UNIT
            claims = (reuse_counts & TAG_MASK) | WRITING | (rows + 1)
            tables.tags[slots] = claims
            tables.slot_of_row[rows] = slots
        try:
            yield dict(zip(rows.tolist(), slots.tolist(), strict=True))
        finally:
            if len(unfilled := slots[tables.tags[slots] == claims]):
                with self._budget.counters.file.lock():
                    tables.tags[unfilled] &= ~STATE_MASK
                    tables.header[FREE_SLOTS] += len(unfilled)

    def put(self, row: int, slot: int, planes: Planes) -> None:
        tables = self._tables
        assert tables is not None
        is_still_reserved = tables.tags.item(slot) & STATE_MASK == WRITING | (row + 1)
        if not is_still_reserved or not (parts := self.packing.pack(planes)):
            return
        size = self.packing.nbytes
        # Writing through the mapping would fault once a page, and crash where this call merely fails.
        with suppress(OSError):
            if os.pwritev(self._file.descriptor, parts, tables.slots_offset + slot * size) == size:
                tables.tags[slot] = tables.tags.item(slot) & ~WRITING

    def _count_frames(self) -> int:
        header = _read_header(self._file)
        return int(header[USED_SLOTS] - header[FREE_SLOTS])

    def _choose_slots(self, tables: _Tables, rows: Ints, num_wanted: int, allowance: int) -> tuple[Ints, Ints]:
        """The rows to keep, and a slot for each. The first `num_wanted` of `rows` are being read now."""
        is_whole, is_claimed = _look_up(tables, rows)
        is_new = ~(is_whole | is_claimed)
        num_wanted = int(is_new[:num_wanted].sum())
        rows = rows[is_new]
        slots = self._take_vacant_slots(tables, len(rows), allowance)
        if len(slots) == len(rows):
            return rows, slots
        tables.header[IS_FULL] = 1
        distances = tables.next_uses.measure_distances(rows, num_wanted)
        soonest = distances.argsort(kind="stable")
        victims = self._choose_victims(tables, distances[soonest[len(slots) :]])
        slots = np.concatenate([slots, victims])
        return rows[soonest[: len(slots)]], slots

    def _take_vacant_slots(self, tables: _Tables, count: int, allowance: int) -> Ints:
        """Up to `count` slots that were given back or are new. New ones are paid for."""
        used = tables.header.item(USED_SLOTS)
        freed = np.empty(0, np.int64)
        if tables.header[FREE_SLOTS]:
            free = 1 + np.flatnonzero(tables.tags[1 : used + 1] & STATE_MASK == 0)
            freed = free[:count]
            tables.header[FREE_SLOTS] = len(free) - len(freed)
        room = self._budget.measure_room() // self.packing.nbytes
        added = max(min(count - len(freed), allowance, room, len(tables.tags) - 1 - used), 0)
        tables.header[USED_SLOTS] += added
        self._budget.counters.values[SPENT] += added * self.packing.nbytes
        return np.concatenate([freed, np.arange(used + 1, used + 1 + added)])

    def _choose_victims(self, tables: _Tables, distances: NDArray[Any]) -> Ints:
        """A slot to evict for each of the ascending `distances`, for as long as its frame is needed later."""
        used = tables.header.item(USED_SLOTS)
        stride = max(used // max(MIN_SAMPLED_SLOTS, 16 * len(distances)), 1)
        self._sampling_phase = (self._sampling_phase + 1) % stride
        slots = np.arange(1 + self._sampling_phase, used + 1, stride)
        states = tables.tags.take(slots) & STATE_MASK
        is_whole = (states > 0) & (states < WRITING)
        slots = slots[is_whole]
        if not (count := min(len(distances), len(slots))):
            return slots[:0]
        held = tables.next_uses.measure_distances(states[is_whole] - 1)
        latest = held.argpartition(-count)[-count:]
        latest = latest[held[latest].argsort()[::-1]]
        return slots[latest[held[latest] > distances[:count]]]

    @cached_property
    def _tables(self) -> _Tables | None:
        """Map the file. That waits for first use, since the size of a slot is found by looking at the data."""
        num_rows = len(self.source)
        entries = (MAX_SCHEDULES, max(min(num_rows, MAX_ENTRIES), 1))
        parts: list[tuple[tuple[int, ...], DTypeLike]] = [
            ((NUM_OWNERS + 1,), np.int64),
            ((num_rows,), np.uint32),
            ((num_rows + 1,), np.int64),
            ((num_rows + 1,), np.float64),
            ((num_rows + 1,), np.uint32),
            ((MAX_SCHEDULES, 3), np.int64),
            (entries, np.uint32),
            (entries, np.uint32),
            ((num_rows + 1, self.packing.nbytes), np.uint8),
        ]
        offsets = [0]
        for shape, dtype in parts:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            offsets.append(offsets[-1] + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
        try:
            os.ftruncate(self._file.descriptor, offsets[-1])
            whole = self._file.map(writable=True)
        except OSError as error:
            warnings.warn(f"No address space for a frame cache ({error}); reading without one.", stacklevel=2)
            return None
        arrays = [
            np.ndarray(shape, dtype, whole, offset) for (shape, dtype), offset in zip(parts, offsets, strict=False)
        ]
        header, slot_of_row, tags, claimed_at, claimed_by, *schedules, slots = arrays
        header[SLOT_BYTES] = self.packing.nbytes
        return _Tables(header, slot_of_row, tags, claimed_at, claimed_by, NextUses(*schedules), slots, offsets[-2])


def _look_up(tables: _Tables, rows: Ints) -> tuple[Mask, Mask]:
    """Which of `rows` are whole, and which another reader is writing."""
    slots = tables.slot_of_row.take(rows)
    states = (tables.tags.take(slots) & STATE_MASK) - (rows + 1)
    is_claimed = (states == WRITING) & (tables.claimed_at.take(slots) > time.monotonic() - PATIENCE_S)
    return states == 0, is_claimed


def _read_header(file: SharedFile) -> Ints:
    """Read the header without mapping the file."""
    size = (NUM_OWNERS + 1) * 8
    return np.frombuffer(os.pread(file.descriptor, size, 0).ljust(size, b"\0"), np.int64)


def _add_owners(file: SharedFile, change: int) -> int:
    """Count a rank in or out, and return how many have the cache now."""
    owners = _read_header(file)[NUM_OWNERS] + change
    os.pwrite(file.descriptor, owners.tobytes(), NUM_OWNERS * 8)
    return int(owners)


def _leave(budget: Budget, file: SharedFile, owner: int) -> None:
    """Refund the budget when the last rank drops the cache. A finalizer may run under the lock, so it takes none."""
    if os.getpid() == owner:
        budget.counters.values[NUM_CACHES] -= 1
        if not _add_owners(file, -1):
            header = _read_header(file)
            budget.counters.values[SPENT] -= int(header[USED_SLOTS] * header[SLOT_BYTES])
