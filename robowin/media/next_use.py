"""When each frame of a camera will next be read: loaders publish it in shared memory, and the cache evicts by it.

Time is counted in a loader's samples. All of this only steers eviction, so a race or a stale entry costs a decode, and
never gives a wrong frame.
"""

import os
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from robowin.types import Ints

MAX_SCHEDULES = 32
# Rows past this many share entries with earlier ones, which bounds a schedule's memory.
MAX_ENTRIES = 1 << 24
NEVER = 1 << 31
OWNER, NOW, IN_FLIGHT = range(3)

Times = NDArray[np.uint32]


class NextUses(NamedTuple):
    """The schedules of up to `MAX_SCHEDULES` loaders, in any process.

    `headers [S, 3]` has each one's process id (0 if it is free), its clock, and how many samples its workers may be
    reading. `first [S, entries]` has the time of each row's next read and `second` that of the one after, plus 1, or 0
    for none.
    """

    headers: Ints
    first: Times
    second: Times

    def has_schedules(self) -> bool:
        return bool(self.headers[:, OWNER].any())

    def measure_distances(self, rows: Ints, being_read: int = 0) -> Times:
        """How many samples away each row's next read is, or `NEVER`.

        The first `being_read` rows are being read at this moment, so for them that read does not count.
        """
        entries = rows % self.first.shape[1]
        distances = np.full(len(rows), NEVER, np.uint32)
        for number in np.flatnonzero(self.headers[:, OWNER]).tolist():
            _, now, in_flight = self.headers[number].tolist()
            # Unsigned subtraction turns the 0 of a row with no read into a distance past NEVER.
            own = self.first[number].take(entries) - np.uint32(now + 1)
            current = np.flatnonzero(own[:being_read] < in_flight)
            own[current] = self.second[number].take(entries[current]) - np.uint32(now + 1)
            np.minimum(distances, own, out=distances)
        return distances

    def claim_schedule(self) -> "Schedule | None":
        """Take a free schedule, if there is one. Call it under the cache's lock."""
        for number, owner in enumerate(self.headers[:, OWNER].tolist()):
            if owner and not psutil.pid_exists(owner):
                self.first[number] = 0
                self.headers[number] = 0
        free = np.flatnonzero(self.headers[:, OWNER] == 0)
        return Schedule(self.headers[free[0]], self.first[free[0]], self.second[free[0]]) if len(free) else None


class Schedule:
    """One loader's coming reads of one camera, which it keeps up to date in its part of `NextUses`."""

    def __init__(self, header: Ints, first: Times, second: Times) -> None:
        self._header = header
        self._first = first
        self._second = second
        self._header[:] = os.getpid(), 0, 0
        # The planned reads in order of time: each one's entry and time, and what the entry becomes once it is done.
        self._entries = self._times = self._firsts_after = self._seconds_after = np.empty(0, np.uint32)
        self._done = 0

    def publish(self, rows: Ints, times: Ints, in_flight: int) -> None:
        """Replace the plan with reads of `rows [N]` at `times [N]`, and set the clock to 0."""
        reads = np.sort((rows % len(self._first) << 32) | (times + 1))
        reads = reads[np.diff(reads, prepend=-1) != 0]
        entries = (reads >> 32).astype(np.uint32)
        stamps = reads.astype(np.uint32)
        has_next = np.append(entries[1:] == entries[:-1], False)[: len(reads)]
        next_stamps = np.roll(stamps, -1) * has_next
        later_stamps = np.roll(next_stamps, -1) * has_next
        is_first = ~np.roll(has_next, 1)
        by_time = np.sort((stamps.astype(np.int64) << 32) | np.arange(len(reads))).astype(np.uint32)

        self._first[self._entries] = 0
        self._header[NOW] = 0
        self._header[IN_FLIGHT] = in_flight
        self._first[entries[is_first]] = stamps[is_first]
        self._second[entries[is_first]] = next_stamps[is_first]
        self._entries = entries[by_time]
        self._times = stamps[by_time] - np.uint32(1)
        self._firsts_after = next_stamps[by_time]
        self._seconds_after = later_stamps[by_time]
        self._done = 0

    def advance(self, now: int) -> None:
        """Mark the reads before the time `now` as done."""
        done = slice(self._done, int(self._times.searchsorted(np.uint32(now))))
        self._first[self._entries[done]] = self._firsts_after[done]
        self._second[self._entries[done]] = self._seconds_after[done]
        self._done = done.stop
        self._header[NOW] = now

    def close(self) -> None:
        """Withdraw the plan. A forked worker's copy leaves it alone."""
        if self._header[OWNER] == os.getpid():
            self._first[self._entries] = 0
            self._header[OWNER] = 0
