"""Batches from data that can only be read from start to end."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from robowin.loading.batching import Batching
from robowin.loading.orders import EpochRelay, Request, chunks, frozen_random
from robowin.loading.state import Position


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not hasattr(data, "__getitem__")


class StreamOrder:
    """One reader, so that each item comes once. Every rank reads the whole stream and keeps its share."""

    def __init__(self, stream: Any, shuffle_size: int, seed: int) -> None:
        self._stream, self._shuffle_size, self._seed = stream, shuffle_size, seed
        self._relay, self._used_up = EpochRelay(stream), False

    @property
    def name(self) -> str:
        return f"stream_shuffle_size={self._shuffle_size}"

    def steps(self, batching: Batching) -> int:
        return batching.steps(len(self._stream))

    def requests(self, batching: Batching, start: Position) -> Iterator[Request]:
        if self._used_up:
            raise ValueError(
                f"data is an iterator ({type(self._stream).__name__}) that an earlier epoch used up. For "
                "more epochs, pass an object whose __iter__ starts again."
            )
        self._relay.announce(start.epoch)
        items = self._items()
        if self._shuffle_size > 1:
            items = _shuffled(items, self._shuffle_size, frozen_random(self._seed, start.epoch))
        return islice(_dealt(items, batching), start.step, None)

    def _items(self) -> Iterator[Any]:
        # Not `yield from`, which would close the user's generator when a loop ends early.
        for item in self._stream:  # noqa: UP028
            yield item
        self._used_up = isinstance(self._stream, Iterator) and iter(self._stream) is self._stream


def _dealt(items: Iterable[Any], batching: Batching) -> Iterator[Request]:
    per_step = batching.size * batching.world_size
    for step, chunk in enumerate(chunks(items, per_step)):
        if len(positions := batching.share(np.arange(len(chunk)))):
            yield Request(positions + step * per_step, [chunk[at] for at in positions.tolist()])


def _shuffled(items: Iterator[Any], size: int, random: np.random.RandomState) -> Iterator[Any]:
    """`items` through a buffer of `size`, which gives up one at random for each that it takes."""
    buffer = list(islice(items, size))
    while buffer:
        at = int(random.random_sample() * len(buffer))
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        yield buffer.pop()
        buffer.extend(islice(items, 1))
