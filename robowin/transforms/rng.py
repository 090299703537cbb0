"""A random generator for each sample, so that augmentation does not depend on workers, threads or batching.

Whoever reads a batch does so inside `seeded`, and a random step asks for its samples' generators.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import numpy as np


class seeded:
    """A context in which the generator of a batch's sample `i` is seeded by `(*key, indices[i])`."""

    def __init__(self, key: tuple[int, ...], indices: Sequence[int]) -> None:
        self._batch = _BatchRng(key, indices, range(len(indices)))

    def __enter__(self) -> None:
        self._token = _current.set(self._batch)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


@contextmanager
def only(positions: Iterable[int]) -> Iterator[None]:
    """Select the samples at `positions` among those selected now, while they are worked on alone."""
    batch = _current.get()
    if batch:
        # A wrapper may read a whole batch to make one sample. That batch shares the sample's generator.
        selected = [batch.selected[position % len(batch.selected)] for position in positions]
        batch = replace(batch, selected=selected)
    token = _current.set(batch)
    try:
        yield
    finally:
        _current.reset(token)


def get_generators(count: int) -> list[np.random.Generator]:
    """A generator for each of the `count` selected samples. Outside `seeded`, they differ on every call."""
    batch = _current.get()
    if batch is None:
        return np.random.default_rng().spawn(count)
    if len(batch.selected) != count:
        return batch.get_generator(batch.selected[0]).spawn(count)
    return [batch.get_generator(position) for position in batch.selected]


@dataclass(slots=True)
class _BatchRng:
    """The generators of a batch, made on first use. `selected` has the positions of the samples being worked on."""

    key: tuple[int, ...]
    indices: Sequence[int]
    selected: Sequence[int]
    by_position: dict[int, np.random.Generator] = field(default_factory=dict)

    def get_generator(self, position: int) -> np.random.Generator:
        if position not in self.by_position:
            self.by_position[position] = np.random.default_rng([*self.key, int(self.indices[position])])
        return self.by_position[position]


_current: ContextVar[_BatchRng | None] = ContextVar("robowin_rng", default=None)
