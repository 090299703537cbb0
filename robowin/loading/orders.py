"""Which samples make up each batch of an epoch."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from robowin.loading.batching import Batching
from robowin.loading.state import Position


@dataclass(slots=True)
class Request:
    """One batch to make: its `indices [B]`, a stream's `samples` at them, and `extras` to add to it."""

    indices: Any
    samples: list[Any] | None = None
    extras: Mapping[str, torch.Tensor] | None = None


class Order(Protocol):
    @property
    def name(self) -> str:
        """What must be the same for a saved position to mean the same batch."""

    def steps(self, batching: Batching) -> int:
        """The number of batches in an epoch."""

    def requests(self, batching: Batching, start: Position) -> Iterator[Request]:
        """The batches from `start` to the end of its epoch."""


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
class OwnOrder:
    """Every index once an epoch, as a pure function of seed, epoch, step and rank."""

    data: Sized
    shuffle: bool
    seed: int

    @property
    def name(self) -> str:
        return f"shuffle={self.shuffle}"

    def steps(self, batching: Batching) -> int:
        return batching.steps(len(self.data))

    def requests(self, batching: Batching, start: Position) -> Iterator[Request]:
        indices, size = np.arange(len(self.data)), batching.size
        if self.shuffle:
            frozen_random(self.seed, start.epoch).shuffle(indices)
        indices = batching.share(indices)
        return (Request(indices[at : at + size]) for at in range(start.step * size, len(indices), size))


@dataclass(frozen=True)
class SourceOrder:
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

    def requests(self, batching: Batching, start: Position) -> Iterator[Request]:
        steps = self.steps(batching)
        batches = map(self.source.batch_at, range(start.epoch * steps + start.step, (start.epoch + 1) * steps))
        return (Request(torch.as_tensor(indices).numpy(force=True), extras=extras) for indices, extras in batches)


class EpochRelay:
    """Passes the epoch to a sampler or stream that has `set_epoch`, unless its owner just did."""

    def __init__(self, target: Any) -> None:
        self._target, self._last_seen = target, 0

    def begin(self, epoch: int) -> Iterator[Any]:
        if hasattr(self._target, "set_epoch") and self._seen() == self._last_seen:
            self._target.set_epoch(epoch)
        items = iter(self._target)  # LeRobot's sampler moves its `_epoch` on here, by itself.
        self._last_seen = self._seen()
        return items

    def _seen(self) -> int:
        return getattr(self._target, "epoch", None) or getattr(self._target, "_epoch", None) or 0


def frozen_random(*key: int) -> np.random.RandomState:
    """A private generator whose stream, unlike `default_rng`'s, no NumPy upgrade will change."""
    return np.random.RandomState(np.random.PCG64(key))


def torch_generator(*key: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(frozen_random(*key).randint(2**31)))


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Lists of `size` items, of which the last may be shorter."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
