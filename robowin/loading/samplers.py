"""Batches in the order that a user's sampler gives."""

import copy
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from robowin.loading.batching import Batching
from robowin.loading.fingerprint import digest
from robowin.loading.orders import EpochRelay, Request, chunks, torch_generator
from robowin.loading.state import Position

OPENING_LENGTH = 64
RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


class SamplerOrder:
    """A user's indices, as given: they are this rank's share already."""

    name = "sampler"

    def __init__(self, sampler: Any, seed: int) -> None:
        self._sampler, self._seed, self._relay = sampler, seed, EpochRelay(sampler)
        self._loops = 0

    def steps(self, batching: Batching) -> int:
        return Batching(batching.size, batching.drop_last).steps(len(self._sampler))

    def requests(self, batching: Batching, start: Position) -> Iterator[Request]:
        indices = self._indices(start, batching.rank)
        # Drawn on the caller's thread, as a sampler may take its seed from global state at this point.
        opening = list(islice(indices, OPENING_LENGTH))
        _check_opening(start, digest(opening), batching.rank)
        remaining = islice(chain(opening, indices), start.step * batching.size, None)
        least = batching.size if batching.drop_last else 1
        return (Request(chunk) for chunk in chunks(remaining, batching.size) if len(chunk) >= least)

    def _indices(self, start: Position, rank: int) -> Iterator[Any]:
        sampler = self._sampler
        if hasattr(sampler, "tolist"):
            return iter(sampler.tolist())
        if type(sampler) not in RANDOM_SAMPLERS:
            return self._relay.begin(start.epoch)
        if sampler.generator is not None:
            self._catch_up(start.loops)
            return iter(sampler)
        # It would draw from the global generator, in an order that no resumed run could repeat.
        seeded = copy.copy(sampler)
        seeded.generator = torch_generator(self._seed, start.epoch, rank)
        return iter(seeded)

    def _catch_up(self, loops: int) -> None:
        """Advance the sampler's own generator past the loops that the saved run had made."""
        for _ in range(self._loops, loops):
            deque(self._sampler, maxlen=0)
        self._loops = loops + 1


def _check_opening(start: Position, opening: str, rank: int) -> None:
    if start.step and start.opened_on == rank and start.opening != opening:
        raise ValueError(
            f"sampler gives other indices for epoch {start.epoch} than when the state was saved, so it "
            "cannot resume. Give it a set_epoch that fixes its order, or move on with the loader's "
            f"set_epoch({start.epoch + 1})."
        )
    start.opening, start.opened_on = opening, rank
