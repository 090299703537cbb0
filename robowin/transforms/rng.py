"""Private random streams for augmentation, one a sample, that no worker or thread can disturb."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(slots=True)
class _Streams:
    key: tuple[int, ...]
    indices: Sequence[int]
    in_view: Sequence[int]
    started: dict[int, np.random.Generator] = field(default_factory=dict)

    def stream(self, position: int) -> np.random.Generator:
        if position not in self.started:
            self.started[position] = np.random.default_rng([*self.key, int(self.indices[position])])
        return self.started[position]


_current: ContextVar[_Streams | None] = ContextVar("robowin_draws", default=None)


class seeded:
    """While a batch is read inside this context, sample `i` draws from the stream of `(*key, indices[i])`."""

    def __init__(self, key: tuple[int, ...], indices: Sequence[int]) -> None:
        self._streams = _Streams(key, indices, range(len(indices)))

    def __enter__(self) -> None:
        self._token = _current.set(self._streams)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


@contextmanager
def only(positions: Iterable[int]) -> Iterator[None]:
    """Narrow the batch in view to the samples at `positions`, while they are worked on alone."""
    streams = _current.get()
    if streams:
        # A wrapper may read a whole batch to make one sample. That batch shares the sample's stream.
        streams = replace(streams, in_view=[streams.in_view[at % len(streams.in_view)] for at in positions])
    token = _current.set(streams)
    try:
        yield
    finally:
        _current.reset(token)


def generators(count: int) -> list[np.random.Generator]:
    """A generator for each of the `count` samples in view. Outside `seeded`, they differ on every call."""
    streams = _current.get()
    if streams is None:
        return np.random.default_rng().spawn(count)
    if len(streams.in_view) != count:
        return streams.stream(streams.in_view[0]).spawn(count)
    return [streams.stream(position) for position in streams.in_view]
