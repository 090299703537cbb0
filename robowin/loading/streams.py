"""Batching, shuffling and resuming a stream: data that can only be read from start to end."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from typing_extensions import Protocol, runtime_checkable

from robowin.loading.sampling import Batching, BatchRequest, EpochRelay, chunks, make_rng
from robowin.loading.state import Position


@runtime_checkable
class SeededStream(Protocol):
    """A stream that augments its samples as it makes them, before they are in a batch, as `WindowStream` does."""

    @property
    def is_one_shot(self) -> bool: ...

    def iter_seeded(self, key: tuple[int, ...] | None) -> Iterator[Any]:
        """Iterate over the samples, with the augmentations that `key` seeds."""


def is_stream(data: Any) -> bool:
    """Whether `data` is read by iteration, and not by index."""
    return isinstance(data, IterableDataset) or not hasattr(data, "__getitem__")


def is_one_shot(stream: Any) -> bool:
    """Whether a new loop over `stream` goes on where the last one stopped, rather than starting again."""
    if isinstance(stream, SeededStream):
        return stream.is_one_shot
    is_dataset = isinstance(stream, IterableDataset) or not is_stream(stream)
    return isinstance(stream, Iterator) and not is_dataset


class StreamOrder:
    """The `Order` of a stream: its items as they come, or through a shuffle buffer.

    There is one reader, so that each item comes once. Every rank reads the whole stream and keeps its share.
    """

    def __init__(self, stream: Any, shuffle_size: int, seed: int) -> None:
        self._stream = stream
        self._shuffle_size = shuffle_size
        self._seed = seed
        self._relay = EpochRelay(stream)
        self._passes = Passes("data")
        self._one_shot: _OneShotEpoch | None = None

    @property
    def name(self) -> str:
        return f"stream_shuffle_size={self._shuffle_size}"

    def steps(self, batching: Batching) -> int:
        return batching.steps(len(self._stream))

    def requests(self, batching: Batching, start: Position) -> Iterator[BatchRequest]:
        if not is_one_shot(self._stream):
            return islice(self._read_epoch(batching, start.epoch), start.step, None)
        if self._one_shot is None or self._one_shot.epoch != start.epoch:
            self._one_shot = _OneShotEpoch(self._read_epoch(batching, start.epoch), start.epoch)
        return self._one_shot.requests(start)

    def _read_epoch(self, batching: Batching, epoch: int) -> Iterator[BatchRequest]:
        if isinstance(self._stream, SeededStream):
            items = self._stream.iter_seeded((self._seed, epoch))
        else:
            items = self._relay.begin(epoch)
        items = self._passes.over(items)
        if self._shuffle_size > 1:
            items = _shuffle(items, self._shuffle_size, make_rng(self._seed, epoch))
        return _make_requests(items, batching)


class _OneShotEpoch:
    """An epoch that cannot be read again. It keeps what workers prefetched, for the loop after a `break`."""

    def __init__(self, requests: Iterator[BatchRequest], epoch: int) -> None:
        self.epoch = epoch
        self._unread = requests
        self._prefetched: deque[BatchRequest] = deque()
        self._steps_read = 0

    @property
    def _oldest_step(self) -> int:
        return self._steps_read - len(self._prefetched)

    def requests(self, position: Position) -> Iterator[BatchRequest]:
        """Yield the requests from `position` on, and drop each once the loader has moved `position` past it."""
        if position.step < self._oldest_step:
            raise ValueError(
                "The state is from an earlier batch, and data is an iterator, which cannot go back. Load it into a "
                "new Loader over a stream that starts again."
            )
        for step in count(position.step):
            while self._steps_read <= step:
                if (request := next(self._unread, None)) is None:
                    return
                self._prefetched.append(request)
                self._steps_read += 1
                while self._oldest_step < position.step and self._prefetched:
                    self._prefetched.popleft()
            yield self._prefetched[step - self._steps_read]


class Passes:
    """Watches the passes over the stream called `name`, so that an exhausted iterator is not an empty epoch."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._exhausted: Iterator[Any] | None = None

    def over(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield `items`. Raise if there are none because an earlier pass exhausted the same iterator."""
        is_exhausted = items is self._exhausted
        # Not `yield from`, which would close the user's generator when a loop ends early.
        for item in items:
            is_exhausted = False
            self._exhausted = None
            yield item
        if is_exhausted:
            raise ValueError(
                f"{self._name} is an iterator ({type(items).__name__}) that an earlier epoch used up. For more "
                "epochs, pass an object whose __iter__ starts again."
            )
        self._exhausted = items


def _make_requests(items: Iterable[Any], batching: Batching) -> Iterator[BatchRequest]:
    """Group `items` into steps, and yield this rank's share of each."""
    per_step = batching.size * batching.world_size
    for step, chunk in enumerate(chunks(items, per_step)):
        if len(positions := batching.share(np.arange(len(chunk)))):
            yield BatchRequest(positions + step * per_step, [chunk[at] for at in positions.tolist()])


def _shuffle(items: Iterator[Any], size: int, rng: np.random.RandomState) -> Iterator[Any]:
    """Shuffle `items` through a buffer of `size`, which gives up one at random for each that it takes."""
    buffer = list(islice(items, size))
    while buffer:
        at = int(rng.random_sample() * len(buffer))
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        yield buffer.pop()
        buffer.extend(islice(items, 1))
