"""How far caches in memory may grow."""

import time
from functools import cache

from robowin.storage.memory import memory
from robowin.storage.processes import local_ranks
from robowin.storage.shared import SharedCounters

AUTO_SHARE = 1 / 3
RESERVE_SHARE = 0.1
MAX_RESERVE_BYTES = 4 << 30
RECHECK_S = 0.05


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
        available, total = memory()
        share = (available + spent) * AUTO_SHARE / local_ranks() if self.limit is None else self.limit
        return int(min(share, available + spent - min(total * RESERVE_SHARE, MAX_RESERVE_BYTES)))


@cache
def auto_budget() -> Budget:
    """The one budget of all datasets in this process that have `cache="auto"`."""
    return Budget(None)
