"""From a request to a collated batch, by the quickest way that the data offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch.utils.data import Subset, default_collate

from robowin.datasets.batched import BatchedDataset
from robowin.datasets.mixture import Mixture
from robowin.loading.orders import Request
from robowin.transforms import draws

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class BatchReader:
    """Reads one epoch's requests, on any thread or process. `key` seeds the samples' augmentations."""

    data: Any
    collate_fn: Collate | None
    key: tuple[int, int]

    def read(self, request: Request) -> Any:
        try:
            with draws.seeded(self.key, request.indices):
                if request.samples is None:
                    batch = _read(self.data, request.indices, self.collate_fn)
                else:
                    batch = (self.collate_fn or getattr(self.data, "collate", default_collate))(request.samples)
        except StopIteration as error:  # It would pass for the end of the epoch.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error
        return with_extras(batch, request.extras) if request.extras else batch


def _read(data: Any, indices: Any, collate_fn: Collate | None) -> Any:
    if collate_fn is None and isinstance(data, BatchedDataset) and _reads_batches(data.__class__):
        return data.get_batch(indices)
    indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
    # A subclass of Subset may change the samples, so it is read like any other dataset.
    if type(data) is Subset:
        return _read(data.dataset, [data.indices[index] for index in indices], collate_fn)
    return (collate_fn or default_collate)(_samples(data, indices))


def _samples(data: Any, indices: list[Any]) -> list[Any]:
    if _reads_batches(data.__class__):
        return data.__getitems__(indices)
    samples = []
    for position, index in enumerate(indices):
        with draws.only([position]):
            samples.append(data[index])
    return samples


@lru_cache
def _reads_batches(kind: type) -> bool:
    """Whether `kind` has a `__getitems__`, and that bypasses no subclass's `__getitem__`."""
    nearest = next((vars(base) for base in kind.__mro__ if vars(base).keys() & {"__getitem__", "__getitems__"}), None)
    return bool(nearest and nearest.get("__getitems__"))


def with_extras(batch: Any, extras: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"sampler adds {list(extras)} to each batch, which must be a dict, not a {type(batch).__name__}."
        )
    if taken := [key for key in extras if key in batch]:
        raise ValueError(f"sampler adds {taken} to each batch, but the data has those keys. Rename them.")
    return {**batch, **extras}


def at_epoch(data: Any, epoch: int) -> Any:
    return data.at_epoch(epoch) if isinstance(data, Mixture) else data
