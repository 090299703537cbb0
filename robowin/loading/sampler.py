"""robowin's orders for a stock `DataLoader`, with a cache that knows what comes next."""

from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, Literal

import numpy as np
import torch.utils.data

from robowin.checks import FixedArguments, check_count
from robowin.datasets.base import EpochIndex
from robowin.datasets.mixture import Mixture
from robowin.loading.lookahead import Epoch, Lookahead
from robowin.loading.nesting import select_epoch
from robowin.loading.pool import PoolOrder
from robowin.loading.sampling import Batching, BatchRequest, PlainOrder, find_rank
from robowin.loading.state import Position, check_state, fingerprint

Shuffle = bool | Literal["pool"]

STATE_VERSION = 1
# The schedule moves on once for this many indices.
CHUNK_SIZE = 32


class Sampler(FixedArguments, torch.utils.data.Sampler[int]):
    """The indices of `Loader(dataset, shuffle=shuffle, seed=seed)`, for `DataLoader(dataset, sampler=...)`.

    As it yields them it tells the dataset's frame cache what comes next, and prefetches remote bytes. Each loop over it
    is one epoch, and the next loop is the next epoch unless `set_epoch` says otherwise. A `Mixture` follows that epoch.

    Args:
        dataset: What the `DataLoader` reads, or the robowin dataset inside a wrapper that keeps its indices.
        shuffle: True for a uniform shuffle, False for storage order, or "pool".
        rank, world_size: This process's share. By default, those of `torch.distributed`.
        pool_size: With "pool", the number of samples over which each run of frames is spread.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        shuffle: Shuffle = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        pool_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"dataset must have a length and indices, and this is a {type(dataset).__name__}.")
        check_count("seed", seed, least=0)
        find_rank(rank, world_size)  # To refuse bad ones now.
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = int(seed)
        self._order = make_order(dataset, shuffle, self.seed, pool_size)
        self._ranks = rank, world_size
        self._feed = IndexFeed(dataset)
        # `step` counts indices here, and not batches.
        self._position = Position()
        self._fix_arguments(Sampler)

    def __len__(self) -> int:
        return self._get_batching().count_share(len(self.dataset))

    def __iter__(self) -> Iterator[int]:
        # A generator, since a DataLoader makes some iterators that it never starts.
        if self._position.in_use:
            self._position = Position(self._position.epoch + 1)
        position = self._position
        position.in_use = True
        batching = self._get_batching()
        chunks_done, skipped = divmod(position.step, CHUNK_SIZE)
        requests = self._order.requests(batching, Position(position.epoch, chunks_done))
        weight = len(self) if self.shuffle else 0
        is_mixture = isinstance(self.dataset, Mixture)
        peek = partial(self._order.peek, batching, position.epoch + 1)
        for index in self._feed.follow(requests, peek, weight, position.epoch):
            if skipped:
                skipped -= 1
                continue
            position.step += 1
            yield EpochIndex.at(index, position.epoch) if is_mixture else index
        if self._position is position:
            self._position = Position(position.epoch + 1)

    @property
    def epoch(self) -> int:
        """The epoch of the next index."""
        return self._position.epoch

    @property
    def pool_size(self) -> int | None:
        """The pool's size in samples, or None without `shuffle="pool"`."""
        return self._order.pool_size if isinstance(self._order, PoolOrder) else None

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop that epoch. A state just loaded for the same epoch keeps its place."""
        check_count("epoch", epoch, least=0)
        if self._position.in_use or self._position.epoch != epoch:
            self._position = Position(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and as `index` how many of its indices were yielded. A `DataLoader` draws a few batches ahead."""
        return {"version": STATE_VERSION, "epoch": self.epoch, "index": self._position.step, **self._list_settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from `state`. One from other data or another order is a `ValueError`."""
        check_state(state, STATE_VERSION, self._list_settings(), ["epoch", "index"])
        self._position = Position(state["epoch"], state["index"])

    def _get_batching(self) -> Batching:
        # Looked up on use, since a sampler may be made before the process group.
        return Batching(CHUNK_SIZE, False, *find_rank(*self._ranks))

    def _list_settings(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "world_size": self._get_batching().world_size,
            "order": self._order.name,
            "data_length": len(self.dataset),
            "data_fingerprint": fingerprint(self.dataset),
        }


class IndexFeed:
    """Yields single indices to a `DataLoader`, through a `Lookahead`.

    A `DataLoader` does not say when it has read an index. But it always stays as far ahead as it got at its start,
    before the first frame was read, so that is measured.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._lookahead = Lookahead(dataset)
        self._chunks_ahead = 0

    def follow(
        self,
        requests: Iterator[BatchRequest],
        peek: Callable[[], Iterator[BatchRequest] | None],
        weight: int,
        epoch: int | None = None,
    ) -> Iterator[int]:
        """The indices of one epoch's `requests`. `peek` gives those of the next, and `weight` is `Lookahead`'s.

        `epoch` is given where the dataset is read as it is in that epoch.
        """
        if self._lookahead.is_useful:
            data = self._dataset if epoch is None else select_epoch(self._dataset, epoch)
            following = self._dataset if epoch is None else select_epoch(self._dataset, epoch + 1)

            def make_next_epoch() -> Epoch | None:
                coming = peek()
                return None if coming is None else Epoch(following, coming)

            requests = self._lookahead.follow(Epoch(data, requests), make_next_epoch, self._start_counting(), weight)
        for request in requests:
            yield from np.asarray(request.indices).tolist()

    def _start_counting(self) -> Callable[[int], int]:
        reads_before = self._count_reads()
        is_measured = False

        def count_unfinished(num_yielded: int) -> int:
            nonlocal is_measured
            if not is_measured and self._count_reads() == reads_before:
                return num_yielded
            if not is_measured:
                # Half as much again allows for the batch that is being drawn.
                self._chunks_ahead = max(self._chunks_ahead, num_yielded + num_yielded // 2)
                is_measured = True
            return self._chunks_ahead

        return count_unfinished

    def _count_reads(self) -> int:
        return sum(camera.cache.count_reads() for camera in self._lookahead.cameras)


def make_order(data: Any, shuffle: Shuffle, seed: int, pool_size: int | None) -> PlainOrder | PoolOrder:
    """The order that the arguments `shuffle` and `pool_size` ask for."""
    check_shuffle(shuffle, pool_size)
    return PoolOrder(data, seed, pool_size) if shuffle == "pool" else PlainOrder(data, bool(shuffle), seed)


def check_shuffle(shuffle: Shuffle, pool_size: int | None) -> None:
    if not isinstance(shuffle, bool | np.bool_ | str) or (isinstance(shuffle, str) and shuffle != "pool"):
        raise TypeError(f'shuffle must be a bool, True or False, or "pool", not {shuffle!r}.')
    if pool_size is not None:
        check_count("pool_size", pool_size)
        if shuffle != "pool":
            raise ValueError(f'pool_size={pool_size} applies only to shuffle="pool".')
