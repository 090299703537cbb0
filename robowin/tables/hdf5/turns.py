"""Keeping the garbage collector away while h5py waits for the network.

h5py holds one global lock during a read, and takes it again to free any of its objects. A collection that frees one
on a thread that is fetching for that read would leave the two waiting for each other forever.
"""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from robowin.storage.files import LocalFile, SourceFile
from robowin.storage.processes import after_fork

PATIENCE_S = 10.0


class _Turns:
    """Threads take turns, as they do inside h5py anyway, so that collections go on between them."""

    def __init__(self) -> None:
        self._lock, self._has_paused, self._stuck_at = threading.RLock(), False, -1

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._lock:
            if not gc.isenabled():
                yield
                return
            try:
                self._has_paused = True
                gc.disable()
                self._finish_collecting()
                yield
            finally:
                self._resume()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._resume()

    def _finish_collecting(self) -> None:
        """While another thread is amid a collection, `collect` does nothing. One that a fork cut off never ends."""
        before, deadline = _collections(), time.monotonic() + PATIENCE_S
        gc.collect(0)
        while _collections() == before != self._stuck_at:
            time.sleep(0.001)
            gc.collect(0)
            if time.monotonic() > deadline:
                self._stuck_at = before

    def _resume(self) -> None:
        if self._has_paused:
            gc.enable()
        self._has_paused = False


_turns = _Turns()
after_fork(_turns.reset)


def inside_h5py(file: SourceFile) -> AbstractContextManager[None]:
    """To be held around every call of h5py that may read `file`."""
    return nullcontext() if isinstance(file, LocalFile) else _turns.take()


def _collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())
