"""Batches from data that can only be read from start to end."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from robowin.loading.sampling import Batching, BatchRequest, EpochRelay, chunks, make_rng
from robowin.loading.state import Position


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not hasattr(data, "__getitem__")


def is_one_shot(stream: Any) -> bool:
    """Whether a new loop over `stream` goes on where the last one stopped, rather than starting again."""
    is_dataset = isinstance(stream, IterableDataset) or not is_stream(stream)
    return getattr(stream, "is_one_shot", isinstance(stream, Iterator) and not is_dataset)


class Passes:
    """Passes over the stream called `name`. One that comes up empty because its iterator is spent is an error."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._spent: Iterator[Any] | None = None

    def over(self, items: Iterator[Any]) -> Iterator[Any]:
        is_spent = items is self._spent
        # Not `yield from`, which would close the user's generator when a loop ends early.
        for item in items:
            is_spent, self._spent = False, None
            yield item
        if is_spent:
            raise ValueError(
                f"{self._name} is an iterator ({type(items).__name__}) that an earlier epoch used up. For more "
                "epochs, pass an object whose __iter__ starts again."
            )
        self._spent = items


class StreamOrder:
    """One reader, so that each item comes once. Every rank reads the whole stream and keeps its share."""

    def __init__(self, stream: Any, shuffle_size: int, seed: int) -> None:
        self._stream, self._shuffle_size, self._seed = stream, shuffle_size, seed
        self._relay, self._passes = EpochRelay(stream), Passes("data")
        self._backlog: _Backlog | None = None

    @property
    def name(self) -> str:
        return f"stream_shuffle_size={self._shuffle_size}"

    def steps(self, batching: Batching) -> int:
        return batching.steps(len(self._stream))

    def requests(self, batching: Batching, start: Position) -> Iterator[BatchRequest]:
        if not is_one_shot(self._stream):
            return islice(self._whole_epoch(batching, start.epoch), start.step, None)
        if self._backlog is None or self._backlog.epoch != start.epoch:
            self._backlog = _Backlog(self._whole_epoch(batching, start.epoch), start.epoch)
        return self._backlog.requests(start)

    def _whole_epoch(self, batching: Batching, epoch: int) -> Iterator[BatchRequest]:
        # A WindowStream augments its samples as it makes them, before they are in a batch.
        iter_seeded = getattr(self._stream, "iter_seeded", None)
        items = self._passes.over(iter_seeded((self._seed, epoch)) if iter_seeded else self._relay.begin(epoch))
        if self._shuffle_size > 1:
            items = _shuffled(items, self._shuffle_size, make_rng(self._seed, epoch))
        return _dealt(items, batching)


class _Backlog:
    """An epoch that cannot be read again. It keeps what workers read ahead, for the loop after a `break`."""

    def __init__(self, requests: Iterator[BatchRequest], epoch: int) -> None:
        self.epoch, self._unread = epoch, requests
        self._held: deque[BatchRequest] = deque()
        self._read = 0

    def requests(self, position: Position) -> Iterator[BatchRequest]:
        if position.step < self._read - len(self._held):
            raise ValueError(
                "The state is from an earlier batch, and data is an iterator, which cannot go back. Load it into a "
                "new Loader over a stream that starts again."
            )
        for step in count(position.step):
            while self._read <= step:
                if (request := next(self._unread, None)) is None:
                    return
                self._held.append(request)
                self._read += 1
                while self._read - len(self._held) < position.step and self._held:
                    self._held.popleft()
            yield self._held[step - self._read]


def _dealt(items: Iterable[Any], batching: Batching) -> Iterator[BatchRequest]:
    per_step = batching.size * batching.world_size
    for step, chunk in enumerate(chunks(items, per_step)):
        if len(positions := batching.share(np.arange(len(chunk)))):
            yield BatchRequest(positions + step * per_step, [chunk[at] for at in positions.tolist()])


def _shuffled(items: Iterator[Any], size: int, random: np.random.RandomState) -> Iterator[Any]:
    """`items` through a buffer of `size`, which gives up one at random for each that it takes."""
    buffer = list(islice(items, size))
    while buffer:
        at = int(random.random_sample() * len(buffer))
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        yield buffer.pop()
        buffer.extend(islice(items, 1))
