"""Reading batches on threads or in processes."""

import atexit
import multiprocessing
import pickle
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

from robowin.checks import check_count
from robowin.datasets.base import BatchedDataset, reads_batches
from robowin.datasets.mixture import Mixture
from robowin.datasets.worker_transfer import wrap_for_transfer
from robowin.io.system import choose_num_workers
from robowin.loading.sampling import BatchRequest, make_torch_generator
from robowin.loading.streams import is_stream
from robowin.transforms import rng
from robowin.transforms.base import on_one_core

Collate = Callable[[list[Any]], Any]

# A thread cannot be interrupted. One that is stuck, say on a silent stream, is left to end by itself.
STOP_TIMEOUT_S = 5.0

_END = object()

WorkerKind = Literal["thread", "process"]


@dataclass(frozen=True)
class BatchReader:
    """Reads one epoch's requests, on any thread or process. `key` seeds the samples' augmentations."""

    data: Any
    collate_fn: Collate | None
    key: tuple[int, int]

    def read(self, request: BatchRequest) -> Any:
        try:
            with rng.seeded(self.key, request.indices):
                if request.samples is None:
                    batch = _read(self.data, request.indices, self.collate_fn)
                else:
                    batch = (self.collate_fn or getattr(self.data, "collate", default_collate))(request.samples)
        except StopIteration as error:  # It would pass for the end of the epoch.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error
        return with_extras(batch, request.extras) if request.extras else batch


def _read(data: Any, indices: Any, collate_fn: Collate | None) -> Any:
    if collate_fn is None and isinstance(data, BatchedDataset) and reads_batches(data.__class__):
        return data.get_batch(indices)
    indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
    # A subclass of Subset may change the samples, so it is read like any other dataset.
    if type(data) is Subset:
        return _read(data.dataset, [data.indices[index] for index in indices], collate_fn)
    return (collate_fn or default_collate)(_samples(data, indices))


def _samples(data: Any, indices: list[Any]) -> list[Any]:
    if reads_batches(data.__class__):
        return data.__getitems__(indices)
    samples = []
    for position, index in enumerate(indices):
        with rng.only([position]):
            samples.append(data[index])
    return samples


def with_extras(batch: Any, extras: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"sampler adds {list(extras)} to each batch, which must be a dict, not a {type(batch).__name__}."
        )
    if taken := [key for key in extras if key in batch]:
        raise ValueError(f"sampler adds {taken} to each batch, but the data has those keys. Rename them.")
    return {**batch, **extras}


def at_epoch(data: Any, epoch: int) -> Any:
    return data.at_epoch(epoch) if isinstance(data, Mixture) else data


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


@contextmanager
def read_in_processes(
    reader: BatchReader, requests: Iterator[BatchRequest], count: int, rank: int, context: Any
) -> Iterator[Iterator[Any]]:
    """The batches of `requests`, in order, from `count` processes that end with the block."""
    # Extras wait here, as they may be on a GPU, which a forked worker cannot use.
    waiting: deque[BatchRequest] = deque()

    def send(request: BatchRequest) -> Any:
        waiting.append(request)
        return request.indices

    def receive(outcome: Any) -> Any:
        batch, extras = _unpacked(unwrap(outcome)), waiting.popleft().extras
        return with_extras(batch, extras) if extras else batch

    outcomes = iter(
        DataLoader(
            _Batches(reader),
            batch_size=None,
            sampler=map(send, requests),
            num_workers=count,
            collate_fn=_unchanged,
            # It seeds the workers. Given none, DataLoader would draw from the global generator.
            generator=make_torch_generator(*reader.key, rank),
            multiprocessing_context=context,
        )
    )
    # A loop left unfinished is closed only once Python has begun to take its modules apart.
    stop = weakref.finalize(outcomes, _stop, outcomes)
    try:
        yield map(receive, outcomes)
    finally:
        stop()


def _stop(outcomes: Any) -> None:
    """End a DataLoader's workers, which a traceback would keep alive. torch has no public way to."""
    try:
        outcomes._shutdown_workers()
    finally:  # torch's signal handler interrupts that, to report a killed worker.
        for queue in outcomes._index_queues:
            queue.close()


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    reader: BatchReader

    def __getitem__(self, indices: Any) -> Any:
        try:
            # Pickled here, since a failure on the queue's own thread would leave the caller waiting forever.
            return _packed(self.reader.read(BatchRequest(indices)))
        except Exception as error:
            # Left to torch, an exception keeps only its type and text, and a DatasetError loses its damage.
            if not _pickles(error):
                raise
            cause = error.__cause__ if _pickles(error.__cause__) else None
            return Failure(error, cause, traceback.format_exc())


def _packed(batch: Any) -> bytes:
    """A handle to the batch's pickle. A worker killed amid a longer message would block the pipe's reader for good."""
    pickled = ForkingPickler.dumps(wrap_for_transfer(batch))
    return bytes(ForkingPickler.dumps(torch.frombuffer(pickled, dtype=torch.uint8).clone()))


def _unpacked(packed: bytes) -> Any:
    try:
        return pickle.loads(pickle.loads(packed).numpy())
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        raise RuntimeError(
            "A worker process died while handing over a batch. If memory ran out, lower num_workers."
        ) from error


def _pickles(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _unchanged(batch: Any) -> Any:
    return batch


def choose_workers(data: Any, kind: WorkerKind | None, count: int | None, to_gpu: bool) -> tuple[WorkerKind, int]:
    """`kind` and `count`, or what suits `data` where they are None."""
    if kind not in ("thread", "process", None):
        raise ValueError(f'workers must be "thread" or "process", not {kind!r}.')
    if count is not None:
        check_count("num_workers", count, least=0)
    datasets = _datasets_in(data)
    decodes = any(getattr(dataset, "decodes", False) for dataset in datasets)
    if is_stream(data):
        kind = "thread"
    elif kind is None:
        # Decoding threads take the GIL several times a frame, which holds up the launch of a step's kernels.
        is_ours = all(isinstance(dataset, BatchedDataset) for dataset in datasets)
        kind = "process" if to_gpu and decodes and is_ours and _can_fork() else "thread"
    if count is None:
        count = choose_num_workers() if decodes or kind == "process" else int(to_gpu)
    return kind, count


def _datasets_in(data: Any) -> list[Any]:
    if isinstance(data, Subset):
        return _datasets_in(data.dataset)
    if isinstance(data, ConcatDataset):
        return [dataset for part in data.datasets for dataset in _datasets_in(part)]
    return [data]


def _can_fork() -> bool:
    """Any other start takes seconds each epoch, and needs the script to guard its main code."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon
