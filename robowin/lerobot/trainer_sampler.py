"""The order of `robowin train`: LeRobot's own or the pooled one, with a cache that knows what comes next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from robowin.datasets.base import BatchedDataset
from robowin.lerobot.trainer_options import ReadingOptions
from robowin.loading.nesting import select_epoch
from robowin.loading.pool import PoolOrder
from robowin.loading.sampler import IndexFeed
from robowin.loading.sampling import Batching, BatchRequest
from robowin.loading.state import Position
from robowin.transforms import rng
from robowin.types import Ints


@dataclass(frozen=True, eq=False)
class SeededDataset:
    """Reads `dataset` at pairs `(epoch, index)`, on which a mixture's samples and, with `seed`, augmentation depend.

    The epoch travels with the index, since a `DataLoader`'s workers outlast it.
    """

    dataset: BatchedDataset
    seed: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, pair: tuple[int, int]) -> Any:
        return self.__getitems__([pair])[0]

    def __getitems__(self, pairs: Sequence[tuple[int, int]]) -> list[Any]:
        indices = [index for _, index in pairs]
        epoch = pairs[0][0]
        with rng.seeded((self.seed, epoch), indices):
            return select_epoch(self.dataset, epoch).__getitems__(indices)

    def __getattr__(self, name: str) -> Any:
        # Pickle looks for special methods, and does so before there is a dataset.
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


class TrainerSampler:
    """Stands in for LeRobot's shuffling `EpisodeAwareSampler`, which is `stock` and still keeps the position.

    Like that, it yields the indices of all ranks, whose batches accelerate then deals out in turn. The cache is told
    only of this rank's.

    Args:
        batching: The batch size, and this rank among those that read different data.
    """

    def __init__(
        self, stock: Any, data: BatchedDataset | SeededDataset, batching: Batching, options: ReadingOptions
    ) -> None:
        self._stock = stock
        self._batching = batching
        self._adds_epoch = isinstance(data, SeededDataset)
        dataset = data.dataset if isinstance(data, SeededDataset) else data
        self._pool = PoolOrder(dataset, stock.seed, options.pool_size) if options.shuffle == "pool" else None
        self._feed = IndexFeed(dataset)

    def __len__(self) -> int:
        return len(self._stock)

    def __iter__(self) -> Iterator[Any]:
        state = self._stock.state_dict()
        epoch = state["epoch"]
        self._stock.load_state_dict({"epoch": epoch + 1, "start_index": 0})
        batches = self._run_uniform if self._pool is None else self._run_pool
        indices = (index for batch in batches(epoch, state["start_index"]) for index in batch.tolist())
        return ((epoch, index) for index in indices) if self._adds_epoch else indices

    def set_epoch(self, epoch: int) -> None:
        self._stock.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        return self._stock.state_dict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._stock.load_state_dict(state)

    def _run_uniform(self, epoch: int, start: int) -> Iterator[Ints]:
        """Yield every rank's batches in LeRobot's order."""
        size = self._batching.size
        order = self._shuffle(epoch)[start:]
        own = self._feed.follow(self._deal(order), lambda: self._deal(self._shuffle(epoch + 1)), len(self), epoch)
        for number, first in enumerate(range(0, len(order), size)):
            if number % self._batching.world_size == self._batching.rank:
                yield np.fromiter(islice(own, size), np.int64)
            else:
                yield order[first : first + size]

    def _shuffle(self, epoch: int) -> Ints:
        # Iterating over the stock sampler gives the same, but takes seconds for each million frames that are planned.
        return torch.randperm(len(self), generator=self._stock._epoch_generator(epoch)).numpy()

    def _deal(self, order: Ints) -> Iterator[BatchRequest]:
        size = self._batching.size
        firsts = range(self._batching.rank * size, len(order), self._batching.world_size * size)
        return (BatchRequest(order[first : first + size]) for first in firsts)

    def _run_pool(self, epoch: int, start: int) -> Iterator[Ints]:
        """Yield each of this rank's batches once for every rank. accelerate keeps just one of those."""
        pool = self._pool
        assert pool is not None
        size = self._batching.size
        world_size = self._batching.world_size
        requests = pool.requests(self._batching, Position(epoch, start // (size * world_size)))
        own = self._feed.follow(requests, lambda: pool.peek(self._batching, epoch + 1), len(self), epoch)
        while batch := list(islice(own, size)):
            # With several ranks, accelerate needs whole batches, and would itself fill the last with repeats.
            yield from [np.resize(batch, size)] * world_size if world_size > 1 else [np.array(batch)]
