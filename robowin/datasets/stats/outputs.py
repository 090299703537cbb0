"""The numbers that a dataset puts out for a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from robowin.datasets.batched import BatchedDataset
from robowin.transforms.batching import Batch, run_as_batch
from robowin.windows.planner import Ints


def has_own_samples(dataset: BatchedDataset) -> bool:
    """Whether a user's subclass changes the samples, so that `read` and `steps` are not all that makes them."""
    methods = {"__getitem__", "__getitems__", "get_batch"}
    foreign = [base for base in type(dataset).__mro__ if not base.__module__.startswith(("robowin.", "torch."))]
    return any(methods & vars(base).keys() for base in foreign)


def outputs(dataset: BatchedDataset, indices: Ints, read: Batch) -> dict[str, torch.Tensor]:
    """The numeric entries of the batch at `indices`, as tensors. `read` is that batch before the dataset's steps."""
    batch = dataset.get_batch(indices) if has_own_samples(dataset) else _run_steps(dataset, read)
    if not isinstance(batch, Mapping):
        raise TypeError(f"To be measured, a dataset must give dicts, and this gives a {type(batch).__name__}.")
    return {
        key: values if isinstance(values, torch.Tensor) else torch.from_numpy(np.stack(values))
        for key, values in batch.items()
        if isinstance(values, torch.Tensor) or _is_numeric(values[0])
    }


def _run_steps(dataset: BatchedDataset, read: Batch) -> Any:
    """The batch after the steps. Lists of tensors, whose shapes vary, can be neither stacked nor measured."""
    ragged = [key for key, values in read.items() if isinstance(values, list) and _differ_in_shape(values)]
    return run_as_batch(dataset.steps, {key: values for key, values in read.items() if key not in ragged})


def _differ_in_shape(values: list[Any]) -> bool:
    return len({value.shape for value in values if isinstance(value, torch.Tensor)}) > 1


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf")
