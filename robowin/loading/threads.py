"""An ordered map on threads, a bounded number of results ahead of the caller."""

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from robowin.transforms.arithmetic import on_one_core

# A thread cannot be interrupted. One that is stuck, say on a silent stream, is left to end by itself.
STOP_TIMEOUT_S = 5.0

_END = object()


@dataclass(frozen=True)
class Failure:
    """An exception on its way from a worker to the caller.

    Pickling drops an exception's cause and traceback, so from a process they travel beside it.
    """

    error: BaseException
    cause: BaseException | None
    traceback: str | None = None


class WorkerTraceback(Exception):
    """Shows where in a worker process an exception was raised, as the root of its chain of causes."""


def unwrap(outcome: Any) -> Any:
    if not isinstance(outcome, Failure):
        return outcome
    if outcome.traceback:
        (outcome.cause or outcome.error).__cause__ = WorkerTraceback(f"In a worker process:\n{outcome.traceback}")
    if outcome.cause:
        raise outcome.error from outcome.cause
    raise outcome.error


class ThreadMap:
    """Inside `with`, an iterator of `work(item)`. The threads take turns to advance `items`."""

    def __init__(self, work: Callable[[Any], Any], items: Iterator[Any], threads: int) -> None:
        self._work, self._items = work, items
        self._turn, self._stopping = threading.Lock(), False
        # A thread needs a permit for each item, and the caller returns one for each result.
        self._permits: SimpleQueue[None] = SimpleQueue()
        # One slot for each item, in order, which its result will fill.
        self._slots: SimpleQueue[SimpleQueue[Any]] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"robowin-loader-{number}", daemon=True)
            for number in range(threads)
        ]

    def __enter__(self) -> Iterator[Any]:
        # The spare permits keep the threads busy while one slow item holds up the line.
        self._permit(len(self._threads) + max(2, len(self._threads) // 2))
        # A daemon thread that is still inside a decoder as Python exits can crash the process.
        atexit.register(self.__exit__)
        try:
            for thread in self._threads:
                thread.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._stopping:
            return
        self._stopping = True
        self._permit(len(self._threads))
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(deadline - time.monotonic())
        atexit.unregister(self.__exit__)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        outcome = self._slots.get().get()
        if outcome is _END:
            raise StopIteration
        self._permits.put(None)
        return unwrap(outcome)

    def _permit(self, count: int) -> None:
        for _ in range(count):
            self._permits.put(None)

    def _serve(self) -> None:
        # Several threads fill the cores already, and teams of torch's would only wait for each other.
        with on_one_core() if len(self._threads) > 1 else nullcontext():
            while self._serve_one():
                pass

    def _serve_one(self) -> bool:
        self._permits.get()
        slot: SimpleQueue[Any] = SimpleQueue()
        try:
            with self._turn:
                self._slots.put(slot)
                item = _END if self._stopping else next(self._items, _END)
            slot.put(_END if item is _END else self._work(item))
        except BaseException as error:
            slot.put(Failure(error, error.__cause__))
            return False
        return item is not _END
