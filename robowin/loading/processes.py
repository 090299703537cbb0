"""Worker processes, which last from epoch to epoch while the dataset that they copied stays the same."""

import gc
import os
import pickle
import random
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from operator import length_hint
from types import MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from robowin.datasets.worker_transfer import pack_batch, register_tensor_collate, unpack_batch
from robowin.loading.sampling import BatchRequest, make_torch_generator
from robowin.loading.state import Position
from robowin.loading.workers import BatchReader, Collate, Failure, add_extras, raise_if_failed

# A snapshot has at most this many values, and only the length of a container with more items than this.
MAX_SNAPSHOT_VALUES = 50_000
MAX_SNAPSHOT_ITEMS = 5_000
# Besides datasets, the objects of ours that users can change. The others change only as they fill their caches.
CHANGEABLE_MODULES = ("robowin.datasets.mixture", "robowin.online", "robowin.transforms")


class WorkerSetup(NamedTuple):
    """What worker processes are started with. `context` is a `multiprocessing` context, its name, or None."""

    data: Any
    collate_fn: Collate | None
    seed: int
    num_workers: int
    context: Any


class ProcessWorkers:
    """One loader's worker processes. If `is_persistent`, those of a finished loop are kept for the next."""

    def __init__(self, is_persistent: bool) -> None:
        self.is_persistent = is_persistent
        self._idle: _Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessWorkers, (self.is_persistent,)

    def read(
        self, setup: WorkerSetup, requests: Iterator[BatchRequest], position: Position, rank: int, stack: ExitStack
    ) -> Iterator[Any]:
        """Give the batches of `requests`, which start at `position`, in order, until `stack` is closed."""
        pool = self._take_pool(setup)
        # Not a `contextmanager`, which on Python 3.10 leaves the loader in a reference cycle after a `break`.
        stack.push(partial(self._release_pool, pool))
        return pool.read(requests, position.epoch, position.step, rank)

    def stop(self) -> None:
        """Stop the workers that wait for the next loop."""
        if pool := self._idle:
            self._idle = None
            pool.stop()

    def _take_pool(self, setup: WorkerSetup) -> "_Pool":
        snapshot = _Snapshot(setup.data, setup.collate_fn, setup.num_workers) if self.is_persistent else None
        pool = self._idle
        if pool and pool.is_alive and pool.snapshot == snapshot:
            self._idle = None
            return pool
        self.stop()
        return _Pool(setup, snapshot)

    def _release_pool(self, pool: "_Pool", error_type: type[BaseException] | None, *_: object) -> None:
        """Keep `pool` for the next loop, unless its own failed or left batches unread."""
        pool.drop_requests()
        # Trainers count the batches, and close the loop without asking for one after the last.
        is_finished = error_type in (None, GeneratorExit) and pool.is_drained
        # A nested loop has workers of its own, and only one set is kept.
        if is_finished and self.is_persistent and self._idle is None:
            self._idle = pool
        else:
            pool.stop()


class _Task(NamedTuple):
    """What a worker is sent for one batch."""

    indices: Any
    epoch: int
    step: int
    rank: int


class _Pool:
    """The processes of a persistent `DataLoader`. They stop when this is dropped, or as Python exits."""

    def __init__(self, setup: WorkerSetup, snapshot: "_Snapshot | None") -> None:
        self.snapshot = snapshot
        self._parent = os.getpid()
        self._feed = _TaskFeed()
        # Extras wait here, as they may be on a GPU, which a forked worker cannot use.
        self._in_flight: deque[BatchRequest] = deque()
        batches = _WorkerBatches(setup.data, setup.collate_fn, setup.seed)
        self._loader = DataLoader(
            batches,
            batch_size=None,
            sampler=self._feed,
            num_workers=setup.num_workers,
            collate_fn=_leave_unchanged,
            worker_init_fn=partial(_prepare_worker, gc.isenabled()),
            # Given none, DataLoader would draw from the global generator.
            generator=make_torch_generator(setup.seed),
            multiprocessing_context=setup.context,
            persistent_workers=True,
        )
        with _pause_gc():
            self._results: Any = iter(self._loader)
        self.stop = weakref.finalize(self, _stop_processes, self._results, self._parent)
        # The workers have their copies. This one would let the finalizer keep alive a dataset that holds its loader.
        vars(batches).clear()

    @property
    def is_alive(self) -> bool:
        """Whether the workers belong to this process and all still run. Ctrl-C ends idle ones too."""
        return os.getpid() == self._parent and all(worker.is_alive() for worker in self._results._workers)

    @property
    def is_drained(self) -> bool:
        """Whether every batch that the workers were asked for has been received."""
        return not self._in_flight

    def read(self, requests: Iterator[BatchRequest], epoch: int, first_step: int, rank: int) -> Iterator[Any]:
        def make_task(request: BatchRequest, step: int) -> _Task:
            self._in_flight.append(request)
            return _Task(request.indices, epoch, step, rank)

        self._feed.tasks = map(make_task, requests, count(first_step))
        return map(self._receive, iter(self._loader))

    def drop_requests(self) -> None:
        """Let go of the last loop's requests, which refer to the loader."""
        self._feed.tasks = iter(())

    def _receive(self, result: Any) -> Any:
        batch = _fetch_batch(raise_if_failed(result))
        return add_extras(batch, self._in_flight.popleft().extras)


class _TaskFeed:
    """A `DataLoader`'s sampler, which gives whatever `tasks` it has at the moment."""

    def __init__(self) -> None:
        self.tasks: Iterator[_Task] = iter(())

    def __iter__(self) -> Iterator[_Task]:
        return self

    def __next__(self) -> _Task:
        return next(self.tasks)


def _stop_processes(results: Any, parent: int) -> None:
    """End the workers of a `DataLoader`'s iterator, which a traceback would keep alive. torch has no public way to."""
    if os.getpid() != parent:
        results._shutdown = True  # A forked copy must not signal the parent's workers.
        return
    try:
        results._shutdown_workers()
    finally:  # torch's signal handler interrupts that, to report a killed worker.
        for queue in results._index_queues:
            queue.close()


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Disable the garbage collector, so that a forked worker collects nothing before `_prepare_worker`."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _prepare_worker(enable_gc: bool, _worker_id: int) -> None:
    # The parent's garbage may hold GPU tensors, and freeing one would abort a forked process.
    gc.freeze()
    if enable_gc:
        gc.enable()
    register_tensor_collate()


class _WorkerBatches(Dataset[Any]):
    """The dataset inside a worker: from a `_Task` to a packed batch, or to a `Failure`."""

    def __init__(self, data: Any, collate_fn: Collate | None, seed: int) -> None:
        self._data = data
        self._collate_fn = collate_fn
        self._seed = seed

    def __getitem__(self, task: _Task) -> Any:
        try:
            _seed_global_generators(self._seed, task.epoch, task.step, task.rank)
            reader = BatchReader(self._data, self._collate_fn, self._seed, task.epoch)
            # Pickled here, since a failure on the queue's own thread would leave the caller waiting forever.
            return pack_batch(reader.read(BatchRequest(task.indices)))
        except Exception as error:
            # Left to torch, an exception keeps only its type and text, and a DatasetError loses its damage.
            if not _can_pickle(error):
                raise
            cause = error.__cause__ if _can_pickle(error.__cause__) else None
            return Failure(error, cause, traceback.format_exc())


def _seed_global_generators(*key: int) -> None:
    """Seed Python, NumPy and torch for one batch, so that its draws depend neither on the worker nor on its past."""
    digest = xxhash.xxh3_128_digest(repr(key).encode())
    python_seed, numpy_seed, torch_seed, cuda_seed = np.frombuffer(digest, "<u4").tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    # `torch.manual_seed` would queue a call, with its traceback, for each kind of device that has not started.
    torch.default_generator.manual_seed(torch_seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(cuda_seed)


def _fetch_batch(packed: bytes) -> Any:
    try:
        return unpack_batch(packed)
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        raise RuntimeError(
            "A worker process died while handing over a batch. If memory ran out, lower num_workers."
        ) from error


def _can_pickle(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _leave_unchanged(batch: Any) -> Any:
    return batch


class _Snapshot:
    """The objects that `roots` refer to, through attributes and containers. It tells when workers' copies are stale.

    Two snapshots are equal if nothing was assigned, added or removed between them. Arrays are not looked into.
    """

    def __init__(self, *roots: Any) -> None:
        self._values = list(roots)
        self._lengths = [length_hint(root) for root in roots]
        visited = set()
        # The list grows as it is read, so the walk is breadth first.
        for value in self._values:
            if len(self._values) < MAX_SNAPSHOT_VALUES and id(value) not in visited:
                visited.add(id(value))
                with suppress(ReferenceError):  # From a weak proxy whose object is gone.
                    self._add_contents(value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Snapshot):
            return NotImplemented
        is_same_size = self._lengths == other._lengths and len(self._values) == len(other._values)
        return is_same_size and all(map(_is_same, self._values, other._values))

    def _add_contents(self, value: Any) -> None:
        if isinstance(value, dict | list | tuple | set | deque):
            self._lengths.append(len(value))
            if len(value) <= MAX_SNAPSHOT_ITEMS:
                self._values.extend([*value, *value.values()] if isinstance(value, dict) else value)
        elif isinstance(value, MethodType):
            self._values.append(value.__self__)
        elif isinstance(value, partial):
            self._values.extend([value.func, value.args, value.keywords])
        if _is_changeable(value):
            self._values.extend(_list_attributes(value))


def _is_changeable(value: Any) -> bool:
    module = str(type(value).__module__)
    if module.startswith("robowin."):
        return isinstance(value, Dataset) or module.startswith(CHANGEABLE_MODULES)
    return not isinstance(value, type | ModuleType | str | int | float)


def _list_attributes(value: Any) -> list[Any]:
    """List the values in an object's `__dict__` and slots, without running any `__getattr__` of its own."""
    values = []
    with suppress(AttributeError):
        values.extend(object.__getattribute__(value, "__dict__").values())
    for kind in type(value).__mro__:
        slots = vars(kind).values() if "__slots__" in vars(kind) else ()
        for slot in slots:
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    values.append(slot.__get__(value))
    return values


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)
