"""Dividing the work on a table into parts, and mapping a function over them on threads, processes or a cluster."""

import ctypes
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from robowin.io.system import MAX_DEFAULT_WORKERS, count_cores
from robowin.media.camera import Camera
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import Episodes

Part = TypeVar("Part")
Result = TypeVar("Result")

BYTES_AT_ONCE = 32 << 20
# A part takes a few seconds at most, unless one episode does, and little work still has parts for every core.
MAX_PART_BYTES = 512 << 20
MIN_PARTS = 64
# How often the part of a lost worker is done again.
MAX_RETRIES = 3
# The decoded bytes from which processes are worth starting: in place of many threads, and in place of one.
MIN_BYTES_TO_REPLACE_THREADS = 32 << 30
MIN_BYTES_TO_REPLACE_ONE_THREAD = 1 << 30

# Given a function and its table, it opens a block in which parts can be submitted. Leaving it cancels the rest.
Pool = Callable[[Callable[[Table, Any], Any], Table], AbstractContextManager[Callable[[Any], Future[Any]]]]
# "cores" allows processes as well. Only a command may start those, as they import the main script again.
Workers = Pool | Literal["threads", "cores"]

_workers: ContextVar[Workers] = ContextVar("workers", default="threads")
_is_cancelled: ContextVar[ctypes.c_bool | None] = ContextVar("is_cancelled", default=None)
# In a worker process, the function with its table.
_task: Callable[[Any], Any] | None = None


class EpisodeRows(NamedTuple):
    """The table rows of one episode."""

    start: int
    length: int

    def iter_chunks(self, row_bytes: int) -> Iterator[Ints]:
        """Yield the rows in chunks that take little memory. A part that is cancelled stops between two of them."""
        step = max(BYTES_AT_ONCE // row_bytes, 1)
        stop = self.start + self.length
        for first in range(self.start, stop, step):
            stop_if_cancelled()
            yield np.arange(first, min(first + step, stop))


class _Warned(NamedTuple):
    """The result of a part in another process, with the warnings that it gave."""

    result: Any
    warnings: list[Warning]


def list_episode_rows(episodes: Episodes) -> list[EpisodeRows]:
    return list(map(EpisodeRows, episodes.starts.tolist(), episodes.lengths.tolist()))


def get_camera(table: Table, name: str) -> Camera:
    """Return the camera `name` of `table`, and open it if this process has not yet."""
    camera = table.open([name])[name]
    assert isinstance(camera, Camera)
    return camera


def divide(sizes: Ints, limit: float | None = None) -> list[Ints]:
    """Divide the positions of `sizes`, in bytes, into runs. Each ends with the item that takes it to `limit`.

    The result does not depend on the machine, so neither does anything that is made from it.
    """
    ends = np.cumsum(sizes, dtype=np.float64)
    if limit is None:
        limit = min(MAX_PART_BYTES, sizes.sum() / MIN_PARTS)
    runs = []
    start = 0
    while start < len(sizes):
        last = int(ends.searchsorted(ends[start] - sizes[start] + limit))
        stop = min(max(last, start) + 1, len(sizes))
        runs.append(np.arange(start, stop))
        start = stop
    return runs


def divide_episodes(episodes: Episodes, row_bytes: int, limit: float | None = None) -> list[Episodes]:
    """Divide `episodes`, each of whose rows takes `row_bytes`, into parts of whole episodes."""
    return [episodes.take(run) for run in divide(episodes.lengths * row_bytes, limit)]


@contextmanager
def use_workers(workers: Workers) -> Iterator[None]:
    """Run this thread's calls of `map_parts` on `workers`, in place of threads."""
    token = _workers.set(workers)
    try:
        yield
    finally:
        _workers.reset(token)


def map_parts(
    function: Callable[[Table, Part], Result],
    table: Table,
    parts: Sequence[Part],
    *,
    on_done: Callable[[Part], object] = lambda _: None,
    decoded_bytes: int = 0,
    is_thread_safe: bool = True,
) -> list[Result]:
    """Return `function(table, part)` for each of `parts`, in order, or raise the error of the first that fails.

    The function, the parts and the results must pickle, and doing a part twice must do no harm. Another process gets
    the table once, and opens the columns that it needs.

    Args:
        on_done: Is called here with each part that is done, in order.
        decoded_bytes: The size of all the frames that the parts decode, which tells whether processes would pay.
        is_thread_safe: Whether one process may work on several parts at once.
    """
    results: list[Result] = []
    pool = _choose_pool(len(parts), decoded_bytes, is_thread_safe)
    losses = 0
    while len(results) < len(parts):
        remaining = parts[len(results) :]
        try:
            with pool(function, table) as submit:
                for part, future in [(part, submit(part)) for part in remaining]:
                    results.append(_pass_on_warnings(future.result()))
                    on_done(part)
                    losses = 0
        except BrokenExecutor:  # Ray retries by itself.
            losses += 1
            if losses > MAX_RETRIES:
                cause = f"A worker process died {losses} times in a row. It may have run out of memory."
                raise ChildProcessError(cause) from None
    return results


def stop_if_cancelled() -> None:
    """Raise in a part whose result is no longer wanted, as after Ctrl-C or another part's error."""
    if _is_cancelled.get():
        raise CancelledError


def is_worker_process() -> bool:
    """Whether this process is one of many that work on parts, so that it should start no threads of its own."""
    return _task is not None


def install_task(function: Callable[[Table, Any], Any], table: Table) -> None:
    """Make this process a worker, in which `run_task(part)` calls `function(table, part)`."""
    global _task
    _task = partial(function, table)


def run_task(part: Any) -> _Warned:
    assert _task is not None
    with warnings.catch_warnings(record=True) as caught:
        result = _task(part)
    return _Warned(result, [each.message for each in caught if isinstance(each.message, UserWarning)])


def _pass_on_warnings(outcome: Any) -> Any:
    if not isinstance(outcome, _Warned):
        return outcome
    for warning in outcome.warnings:
        warnings.warn(warning, stacklevel=3)
    return outcome.result


def _choose_pool(num_parts: int, decoded_bytes: int, is_thread_safe: bool) -> Pool:
    workers = _workers.get()
    if callable(workers):
        return workers
    cores = min(count_cores(), num_parts)
    if is_thread_safe:  # Past a few threads, they mostly wait for the GIL.
        needs_processes = cores > MAX_DEFAULT_WORKERS and decoded_bytes >= MIN_BYTES_TO_REPLACE_THREADS
    else:
        needs_processes = cores > 1 and decoded_bytes >= MIN_BYTES_TO_REPLACE_ONE_THREAD
    if needs_processes and workers == "cores":
        return partial(_open_processes, cores)
    return partial(_open_threads, cores if is_thread_safe else 1)


@contextmanager
def _open_threads(count: int, function: Callable[[Table, Any], Any], table: Table) -> Iterator[Any]:
    is_cancelled = ctypes.c_bool()
    executor = ThreadPoolExecutor(count, initializer=_is_cancelled.set, initargs=(is_cancelled,))

    def submit(part: Any) -> Future[Any]:
        try:
            return executor.submit(function, table, part)
        except RuntimeError:  # No pool takes work once the main thread has ended, as in an `atexit` handler.
            executor.shutdown()
        done: Future[Any] = Future()
        done.set_result(function(table, part))
        return done

    try:
        yield submit
    finally:
        is_cancelled.value = True
        executor.shutdown(cancel_futures=True)


@contextmanager
def _open_processes(count: int, function: Callable[[Table, Any], Any], table: Table) -> Iterator[Any]:
    from concurrent.futures import ProcessPoolExecutor  # This fails once the main thread has ended.

    # This process has threads, so it must not fork. A server that has done the imports forks in its place.
    has_server = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if has_server else "spawn")
    if has_server:
        context.set_forkserver_preload(["robowin.writing.writer"])
    is_cancelled = context.RawValue(ctypes.c_bool)
    executor = ProcessPoolExecutor(count, context, _start_process, (function, table, is_cancelled))
    try:
        yield lambda part: executor.submit(run_task, part)
    finally:
        is_cancelled.value = True
        executor.shutdown(cancel_futures=True)


def _start_process(function: Callable[[Table, Any], Any], table: Table, is_cancelled: ctypes.c_bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent cancels the work.
    os.environ["OMP_NUM_THREADS"] = "1"
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _is_cancelled.set(is_cancelled)
    install_task(function, table)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
