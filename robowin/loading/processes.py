"""Whole batches read in torch's worker processes."""

import pickle
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from robowin.datasets.parcel import as_parcel
from robowin.loading.orders import Request, torch_generator
from robowin.loading.reading import BatchReader, with_extras
from robowin.loading.threads import Failure, unwrap


@contextmanager
def read_in_processes(
    reader: BatchReader, requests: Iterator[Request], count: int, rank: int, context: Any
) -> Iterator[Iterator[Any]]:
    """The batches of `requests`, in order, from `count` processes that end with the block."""
    # Extras wait here, as they may be on a GPU, which a forked worker cannot use.
    waiting: deque[Request] = deque()

    def send(request: Request) -> Any:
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
            generator=torch_generator(*reader.key, rank),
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
            return _packed(self.reader.read(Request(indices)))
        except Exception as error:
            # Left to torch, an exception keeps only its type and text, and a DatasetError loses its damage.
            if not _pickles(error):
                raise
            cause = error.__cause__ if _pickles(error.__cause__) else None
            return Failure(error, cause, traceback.format_exc())


def _packed(batch: Any) -> bytes:
    """A handle to the batch's pickle. A worker killed amid a longer message would block the pipe's reader for good."""
    pickled = ForkingPickler.dumps(as_parcel(batch))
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
