"""Looking through any nesting of `Mixture`, `Subset` and `ConcatDataset` to the datasets and cameras inside."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from robowin.datasets.base import AnchoredDataset
from robowin.datasets.mixture import Mixture
from robowin.media.camera import Camera
from robowin.types import Ints


def list_datasets(data: Any) -> list[Any]:
    """The datasets inside any nesting of `Mixture`, `Subset` and `ConcatDataset`."""
    if isinstance(data, Subset):
        return list_datasets(data.dataset)
    if isinstance(data, ConcatDataset):
        return [dataset for part in data.datasets for dataset in list_datasets(part)]
    if isinstance(data, Mixture):
        return [dataset for part in data.parts for dataset in list_datasets(part.dataset)]
    return [data]


def route_indices(data: Any, indices: Ints) -> Iterator[tuple[Any, Ints, Ints]]:
    """For each of `list_datasets(data)` that serves some of `indices [N]`: it, their places, and its own indices."""
    indices = indices % max(len(data), 1)  # A wrong index is for the read to report.
    if isinstance(data, Subset):
        is_few = len(indices) < len(data.indices) // 16
        own = [data.indices[index] for index in indices.tolist()] if is_few else np.asarray(data.indices)[indices]
        yield from route_indices(data.dataset, np.asarray(own, np.int64))
        return
    if isinstance(data, ConcatDataset):
        parts = data.datasets
        starts = np.array([0, *data.cumulative_sizes])
        numbers = starts.searchsorted(indices, side="right") - 1
        within = indices - starts[numbers]
    elif isinstance(data, Mixture):
        parts = [part.dataset for part in data.parts]
        numbers, within = data.locate(indices)
    else:
        yield data, np.arange(len(indices)), indices
        return
    order = numbers.argsort(kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
        for dataset, inner_places, inner_indices in route_indices(parts[numbers[places[0]]], within[places]):
            yield dataset, places[inner_places], inner_indices


def plan_cameras(data: Any, indices: Ints) -> Iterator[tuple[Camera, Ints, Ints]]:
    """Each camera that the samples at `indices` read, the places `[B]` of those samples, and their rows `[B, T]`."""
    for dataset, places, own in route_indices(data, indices):
        if isinstance(dataset, AnchoredDataset):
            # A subclass may have a length of its own.
            for camera, rows in dataset.camera_rows(own % min(len(dataset), len(dataset.anchors))):
                yield camera, places, rows


def select_epoch(data: Any, epoch: int) -> Any:
    """Return `data` as it is in `epoch`. Only a mixture differs from one epoch to the next."""
    return data.at_epoch(epoch) if isinstance(data, Mixture) else data
