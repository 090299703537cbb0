"""Reading a batch, choosing the workers that do so, and worker threads. Worker processes are in `processes`."""

import atexit
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from robowin.datasets.base import BatchedDataset, reads_batches
from robowin.io.system import choose_num_workers
from robowin.loading.device import map_leaves
from robowin.loading.nesting import list_datasets, select_epoch
from robowin.loading.sampling import BatchRequest
from robowin.loading.streams import is_stream
from robowin.transforms import rng
from robowin.transforms.base import on_one_core

Collate = Callable[[list[Any]], Any]
WorkerKind = Literal["thread", "process"]

# A thread cannot be interrupted. One that is stuck, say on a silent stream, is left to end by itself.
STOP_TIMEOUT_S = 3.0

_END = object()


def choose_worker_kind(data: Any, kind: WorkerKind | None, to_gpu: bool) -> WorkerKind:
    """Return `kind`, or what suits `data` if that is None. A stream always gets threads."""
    if kind not in ("thread", "process", None):
        raise ValueError(f'workers must be "thread" or "process", not {kind!r}.')
    if is_stream(data):
        return "thread"
    if kind is not None:
        return kind
    # Decoding threads take the GIL several times a frame, which holds up the launch of a step's kernels.
    is_ours = all(isinstance(dataset, BatchedDataset) for dataset in list_datasets(data))
    return "process" if to_gpu and is_ours and _decodes(data) and _can_fork() else "thread"


def choose_worker_count(data: Any, kind: WorkerKind, to_gpu: bool) -> int:
    """Choose the number of workers for a loader that was given none."""
    return choose_num_workers() if kind == "process" or _decodes(data) else int(to_gpu)


def _decodes(data: Any) -> bool:
    """Whether `data` decodes pictures. Any dataset may say so, with a documented attribute."""
    return any(getattr(dataset, "decodes", False) for dataset in list_datasets(data))


def _can_fork() -> bool:
    """Whether workers would start by fork. Spawning them takes seconds, and needs the script to guard its main code."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon


class BatchReader:
    """Makes the batches of one epoch, on any thread or process. `seed` and `epoch` fix their augmentations."""

    def __init__(self, data: Any, collate_fn: Collate | None, seed: int, epoch: int) -> None:
        self._data = select_epoch(data, epoch)
        self._collate_fn = collate_fn
        self._key = (seed, epoch)

    def read(self, request: BatchRequest) -> Any:
        try:
            with rng.seeded(self._key, request.indices):
                if request.samples is None:
                    batch = _read_batch(self._data, request.indices, self._collate_fn)
                else:
                    collate = self._collate_fn or getattr(self._data, "collate", default_collate)
                    batch = collate(request.samples)
        except StopIteration as error:  # It would pass for the end of the epoch.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error
        return add_extras(batch, request.extras)


def add_extras(batch: Any, extras: Mapping[str, Any] | None) -> Any:
    """Return `batch` with the tensors that a sampler adds to it, if there are any."""
    if not extras:
        return batch
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"sampler adds {list(extras)} to each batch, which must be a dict, not a {type(batch).__name__}."
        )
    if taken := [key for key in extras if key in batch]:
        raise ValueError(f"sampler adds {taken} to each batch, but the data has those keys. Rename them.")
    return {**batch, **extras}


def _read_batch(data: Any, indices: Any, collate_fn: Collate | None) -> Any:
    if collate_fn is None and isinstance(data, BatchedDataset) and reads_batches(data.__class__):
        return data.get_batch(indices)
    indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
    # A subclass of Subset may change the samples, so it is read like any other dataset.
    if type(data) is Subset:
        return _read_batch(data.dataset, [data.indices[index] for index in indices], collate_fn)
    return (collate_fn or default_collate)(_read_samples(data, indices))


def _read_samples(data: Any, indices: list[Any]) -> list[Any]:
    if reads_batches(data.__class__):
        return data.__getitems__(indices)
    samples = []
    for position, index in enumerate(indices):
        with rng.only([position]):
            samples.append(data[index])
    return samples


class ThreadMap:
    """Inside `with`, an iterator of `work(item)` in the order of `items`, which threads compute ahead.

    Each thread runs inside a `thread_context()` of its own.
    """

    def __init__(
        self,
        work: Callable[[Any], Any],
        items: Iterator[Any],
        num_threads: int,
        thread_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._work = work
        self._items = items
        self._thread_context = thread_context
        self._items_lock = threading.Lock()
        self._is_stopping = False
        # A thread needs a permit for each item, and the caller returns one for each result.
        self._permits: SimpleQueue[None] = SimpleQueue()
        # One slot for each item, in order, which its result will fill.
        self._slots: SimpleQueue[SimpleQueue[Any]] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"robowin-loader-{number}", daemon=True)
            for number in range(num_threads)
        ]

    def __enter__(self) -> Iterator[Any]:
        # The spare permits keep the threads busy while one slow item holds up the line.
        self._add_permits(len(self._threads) + max(2, len(self._threads) // 2))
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
        if self._is_stopping:
            return
        self._is_stopping = True
        self._add_permits(len(self._threads))
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(deadline - time.monotonic())
        atexit.unregister(self.__exit__)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        result = self._slots.get().get()
        if result is _END:
            raise StopIteration
        self._permits.put(None)
        return raise_if_failed(result)

    def _add_permits(self, count: int) -> None:
        for _ in range(count):
            self._permits.put(None)

    def _serve(self) -> None:
        try:
            # Several threads fill the cores already, and teams of torch's would only wait for each other.
            with on_one_core() if len(self._threads) > 1 else nullcontext(), self._thread_context():
                while self._serve_one():
                    pass
        except BaseException as error:  # From a context. The caller would otherwise wait forever.
            slot: SimpleQueue[Any] = SimpleQueue()
            slot.put(Failure(error, error.__cause__))
            self._slots.put(slot)

    def _serve_one(self) -> bool:
        """Work on the next item. Return False once there is none, or it failed."""
        self._permits.get()
        slot: SimpleQueue[Any] = SimpleQueue()
        try:
            with self._items_lock:
                self._slots.put(slot)
                item = _END if self._is_stopping else next(self._items, _END)
            slot.put(_END if item is _END else self._work(item))
        except BaseException as error:
            slot.put(Failure(error, error.__cause__))
            return False
        return item is not _END


class TrainingStream:
    """The CUDA stream that is current as a loop starts, on which worker threads queue their transforms' kernels.

    A new thread would otherwise use the default stream of GPU 0, whichever GPU and stream this rank trains on.
    """

    def __init__(self, device: torch.device | None) -> None:
        # Until CUDA has started, every thread has the same device and stream, and asking for them would start it.
        gpu = device if device is not None and device.type == "cuda" else None
        self._stream = torch.cuda.current_stream(gpu) if torch.cuda.is_initialized() else None

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Make the stream and its device current on this thread."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield

    def synchronize(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Pass `batches` on, safe to use even where the loop has moved to another stream."""
        return batches if self._stream is None else map(self._hand_over, batches)

    def _hand_over(self, batch: Any) -> Any:
        assert self._stream is not None
        current = torch.cuda.current_stream(self._stream.device)

        def record_use(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and leaf.device == current.device:
                leaf.record_stream(current)
            return leaf

        if current != self._stream:
            current.wait_stream(self._stream)
            map_leaves(record_use, batch)
        return batch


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


def raise_if_failed(result: Any) -> Any:
    """Return a worker's `result`, or raise its exception if it is a `Failure`."""
    if not isinstance(result, Failure):
        return result
    if result.traceback:
        (result.cause or result.error).__cause__ = WorkerTraceback(f"In a worker process:\n{result.traceback}")
    if result.cause:
        raise result.error from result.cause
    raise result.error
