"""Which samples make up each batch of an epoch: a plain or shuffled order, or a user's sampler."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from robowin.checks import check_count
from robowin.loading.state import Position, digest
from robowin.types import Ints

# A saved state has a digest of this many of a sampler's first indices, to tell whether it gives the same order.
OPENING_LENGTH = 64
RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


@dataclass(frozen=True)
class Batching:
    """Samples are dealt to the ranks in turn, and each rank cuts its share into batches of `size`.

    Unless `is_even`, no sample repeats to make the shares equal, so the first ranks may have one more.
    """

    size: int
    drop_last: bool
    rank: int = 0
    world_size: int = 1
    is_even: bool = True

    def steps(self, length: int) -> int:
        """The number of batches that this rank makes of `length` samples."""
        if not self.is_even:
            return -(-self.count_share(length) // self.size)
        per_step = self.size * self.world_size
        return length // per_step if self.drop_last else -(-length // per_step)

    def count_share(self, length: int) -> int:
        """The number of samples that this rank gets of `length`."""
        if not self.is_even:
            return len(range(self.rank, length, self.world_size))
        return min(-(-length // self.world_size), self.steps(length) * self.size)

    def count_before(self, length: int) -> int:
        """The number of samples that the ranks before this one get of `length`."""
        if self.is_even:
            return self.rank * self.count_share(length)
        return self.rank * (length // self.world_size) + min(self.rank, length % self.world_size)

    def share(self, indices: Ints) -> Ints:
        """This rank's part of `indices`. The first few repeat, to make all parts equally long."""
        count = self.count_share(len(indices))
        own = indices[self.rank :: self.world_size][:count]
        if len(own) < count:
            return np.append(own, indices[(self.rank + len(own) * self.world_size) % len(indices)])
        return np.ascontiguousarray(own)


@dataclass(slots=True)
class BatchRequest:
    """One batch to make: its `indices [B]`, a stream's `samples` at them, and `extras` to add to it.

    `list_prefetches` gives the indices whose remote bytes are best fetched now, if those are not its own.
    """

    indices: Any
    samples: list[Any] | None = None
    extras: Mapping[str, torch.Tensor] | None = None
    list_prefetches: Callable[[], Ints] | None = None


class Order(Protocol):
    """The batches of each epoch."""

    @property
    def name(self) -> str:
        """What must be the same for a saved position to mean the same batch."""

    def steps(self, batching: Batching) -> int:
        """The number of batches in an epoch."""

    def requests(self, batching: Batching, start: Position) -> Iterator[BatchRequest]:
        """The batches from `start` to the end of its epoch."""


@runtime_checkable
class KnownOrder(Order, Protocol):
    """An order of indices alone, which is cheap and harmless to read ahead."""

    def peek(self, batching: Batching, epoch: int) -> Iterator[BatchRequest] | None:
        """The batches of a later epoch, without changing any state. None if they cannot be known."""


@runtime_checkable
class BatchSource(Protocol):
    """A sampler of whole batches: endless, already sharded, and a pure function of the step.

    It may also have a `world_size`, which shortens the epoch, a `data_length`, which the data must have, and
    a `state_dict()`, all of which but its `step` a loader's saved state must match.
    """

    @property
    def batch_size(self) -> int: ...

    def batch_at(self, step: int) -> tuple[Any, Mapping[str, torch.Tensor]]:
        """Indices `[B]`, and tensors `[B, ...]` to add to the batch read at them."""


@dataclass(frozen=True)
class PlainOrder:
    """Every index once an epoch, ascending or uniformly shuffled, as a pure function of seed, epoch and rank."""

    data: Sized
    shuffle: bool
    seed: int

    @property
    def name(self) -> str:
        return f"shuffle={self.shuffle}"

    def steps(self, batching: Batching) -> int:
        return batching.steps(len(self.data))

    def requests(self, batching: Batching, start: Position) -> Iterator[BatchRequest]:
        indices = np.arange(len(self.data))
        if self.shuffle:
            make_rng(self.seed, start.epoch).shuffle(indices)
        indices = batching.share(indices)
        size = batching.size
        return (BatchRequest(indices[at : at + size]) for at in range(start.step * size, len(indices), size))

    def peek(self, batching: Batching, epoch: int) -> Iterator[BatchRequest]:
        return self.requests(batching, Position(epoch))


@dataclass(frozen=True)
class BatchSourceOrder:
    """A `BatchSource`'s batches. An epoch is about as many samples as the data has, and steps run on."""

    data: Sized
    source: BatchSource

    def __post_init__(self) -> None:
        if (expected := getattr(self.source, "data_length", len(self.data))) != len(self.data):
            raise ValueError(
                f"sampler picks among {expected} samples, and the data has {len(self.data)}. Make the "
                "sampler from this data, one target a sample."
            )

    @property
    def name(self) -> str:
        state: Mapping[str, Any] = getattr(self.source, "state_dict", dict)()
        settings = ", ".join(f"{key}={value!r}" for key, value in state.items() if key != "step")
        return f"{type(self.source).__name__}({settings})"

    def steps(self, batching: Batching) -> int:
        world_size = getattr(self.source, "world_size", 1)
        return replace(batching, drop_last=False, world_size=world_size).steps(len(self.data))

    def requests(self, batching: Batching, start: Position) -> Iterator[BatchRequest]:
        steps = self.steps(batching)
        batches = map(self.source.batch_at, range(start.epoch * steps + start.step, (start.epoch + 1) * steps))
        return (BatchRequest(torch.as_tensor(indices).numpy(force=True), extras=extras) for indices, extras in batches)


class SamplerOrder:
    """A user's indices, as given: they are this rank's share already. `counts_epochs` is `EpochRelay`'s."""

    name = "sampler"

    def __init__(self, sampler: Any, seed: int, counts_epochs: bool = False) -> None:
        self._sampler = sampler
        self._seed = seed
        self._relay = EpochRelay(sampler, counts_epochs)
        self._loops = 0

    def steps(self, batching: Batching) -> int:
        return Batching(batching.size, batching.drop_last).steps(len(self._sampler))

    def requests(self, batching: Batching, start: Position) -> Iterator[BatchRequest]:
        indices = self._start_epoch(start, batching.rank)
        # Drawn on the caller's thread, as a sampler may take its seed from global state at this point.
        opening = list(islice(indices, OPENING_LENGTH))
        _check_opening(start, digest(opening), batching.rank)
        return _cut_into_batches(islice(chain(opening, indices), start.step * batching.size, None), batching)

    def peek(self, batching: Batching, epoch: int) -> Iterator[BatchRequest] | None:
        sampler = self._sampler
        if type(sampler) in RANDOM_SAMPLERS:
            sampler = self._copy_random_sampler(epoch, batching.rank)
        elif type(sampler) is DistributedSampler:
            sampler = copy.copy(sampler)
            sampler.set_epoch(sampler.epoch + 1)
        elif not isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor):
            return None
        return _cut_into_batches(_iterate(sampler), batching)

    def _start_epoch(self, start: Position, rank: int) -> Iterator[Any]:
        sampler = self._sampler
        if hasattr(sampler, "tolist"):
            return _iterate(sampler)
        if type(sampler) not in RANDOM_SAMPLERS:
            return self._relay.begin(start.epoch)
        if sampler.generator is None:
            return iter(self._copy_random_sampler(start.epoch, rank))
        self._catch_up(start.loops)
        return iter(sampler)

    def _copy_random_sampler(self, epoch: int, rank: int) -> Any:
        """A copy with a private generator. The global one would give an order that no resumed run could repeat."""
        sampler = copy.copy(self._sampler)
        if sampler.generator is None:
            sampler.generator = make_torch_generator(self._seed, epoch, rank)
        else:
            sampler.generator = sampler.generator.clone_state()
        return sampler

    def _catch_up(self, loops: int) -> None:
        """Advance the sampler's own generator past the loops that the saved run had made."""
        for _ in range(self._loops, loops):
            deque(self._sampler, maxlen=0)
        self._loops = loops + 1


class EpochRelay:
    """Passes the epoch to a sampler or stream that has `set_epoch`, unless its owner just did.

    A target that `counts_epochs` moves to its next epoch by itself as a loop ends, which is not its owner's doing.
    """

    def __init__(self, target: Any, counts_epochs: bool = False) -> None:
        self._target = target
        self._counts_epochs = counts_epochs
        self._last_seen = 0
        self._next_epoch: int | None = None

    def begin(self, epoch: int) -> Iterator[Any]:
        seen = self._read_epoch()
        is_out_of_step = self._counts_epochs and seen == self._last_seen + 1 and self._next_epoch not in (None, epoch)
        if hasattr(self._target, "set_epoch") and (seen == self._last_seen or is_out_of_step):
            self._target.set_epoch(epoch)
        self._next_epoch = epoch + 1
        items = iter(self._target)  # LeRobot's sampler moves its `_epoch` on here, by itself.
        self._last_seen = self._read_epoch()
        return items

    def _read_epoch(self) -> int:
        return getattr(self._target, "epoch", None) or getattr(self._target, "_epoch", None) or 0


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """`(rank, world_size)` as given, or else those of the distributed run that this process is part of."""
    own_rank, own_size = _read_launched_rank()
    world_size = own_size if world_size is None else world_size
    check_count("world_size", world_size)
    if rank is None and world_size not in (1, own_size):
        raise ValueError(f"world_size={world_size} needs a rank: torch.distributed has {own_size} process(es).")
    rank = own_rank % world_size if rank is None else rank
    check_count("rank", rank, least=0)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return int(rank), int(world_size)


def make_rng(*key: int) -> np.random.RandomState:
    """A private generator whose stream, unlike `default_rng`'s, no NumPy upgrade will change."""
    return np.random.RandomState(np.random.PCG64(key))


def make_torch_generator(*key: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(make_rng(*key).randint(2**31)))


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Lists of `size` items, of which the last may be shorter."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def _read_launched_rank() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # Under torchrun, before the process group is made.
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _iterate(indices: Any) -> Iterator[Any]:
    """Iterate over an array's or tensor's numbers as plain ones, or over anything else as it is."""
    return iter(indices.tolist() if hasattr(indices, "tolist") else indices)


def _cut_into_batches(indices: Iterator[Any], batching: Batching) -> Iterator[BatchRequest]:
    least = batching.size if batching.drop_last else 1
    return (BatchRequest(chunk) for chunk in chunks(indices, batching.size) if len(chunk) >= least)


def _check_opening(start: Position, opening: str, rank: int) -> None:
    if start.step and start.opened_on == rank and start.opening != opening:
        raise ValueError(
            f"sampler gives other indices for epoch {start.epoch} than when the state was saved, so it "
            "cannot resume. Give it a set_epoch that fixes its order, or move on with the loader's "
            f"set_epoch({start.epoch + 1})."
        )
    start.opening = opening
    start.opened_on = rank
