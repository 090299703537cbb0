"""A short name for a dataset's contents, which stays the same when the dataset is copied or moved."""

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.mixture import Mixture
from robowin.windows.planner import Ints

PROBES = 64
NESTED_PROBES = 8
MAX_DEPTH = 4


def fingerprint(data: Any) -> str | None:
    """None for a dataset that could only be known by reading samples, which may be slow or random."""
    summary = _summary(data)
    return None if summary is None else digest(summary)


def digest(values: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(repr([_plain(value, MAX_DEPTH) for value in values]).encode())


def _summary(data: Any) -> list[Any] | None:
    if isinstance(data, AnchoredDataset):
        return list(_describe_windows(data))
    if isinstance(data, Mixture):
        return [*(fingerprint(part.dataset) for part in data.parts), *data.counts]
    if isinstance(data, Subset):
        return [fingerprint(data.dataset), fingerprint(data.indices)]
    if isinstance(data, ConcatDataset):
        return [*map(fingerprint, data.datasets), *data.cumulative_sizes]
    if isinstance(data, TensorDataset):
        return list(map(fingerprint, data.tensors))
    if type(data) in (list, tuple, range) or isinstance(data, np.ndarray | torch.Tensor):
        return [data[at] for at in _spread(len(data), PROBES).tolist()]
    return None


def _describe_windows(data: AnchoredDataset) -> Iterator[Any]:
    episodes = data.table.episodes
    chosen, positions = data.anchors.locate(_spread(len(data), PROBES))
    yield repr([episodes.ids.tolist(), episodes.lengths.tolist(), chosen.tolist(), positions.tolist()])
    for field in sorted(data.reader.fields, key=lambda field: field.column):
        yield repr([field.column, None if field.offsets is None else field.offsets.tolist()])
        if data.table.kinds[field.column] == "numeric":
            yield from data.reader.columns[field.column].take(episodes.starts[chosen] + positions)


def _plain(value: Any, depth: int) -> Any:
    """A few of the numbers and texts in `value`. Another object's repr might hold an address."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        flat = value.reshape(-1)
        value = flat[_spread(len(flat), NESTED_PROBES)].tolist() if value.ndim else value.item()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple) and depth:
        return [_plain(value[at], depth - 1) for at in _spread(len(value), NESTED_PROBES)]
    return value if isinstance(value, str | bytes | Number) else None


def _spread(length: int, most: int) -> Ints:
    """Up to `most` positions, evenly spaced from the first to the last."""
    count = min(length, most)
    return np.arange(count) * (length - 1) // max(count - 1, 1)
