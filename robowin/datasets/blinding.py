"""A copy of a dataset whose pictures have no pixels, to learn its other outputs without decoding."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.batched import BatchedDataset
from robowin.datasets.mixture import Mixture
from robowin.datasets.reader import WindowReader
from robowin.transforms.batching import run_as_batch
from robowin.windows.planner import Ints, Mask


class NeedsPixels(Exception):
    """A transform failed on pictures without pixels."""

    def __str__(self) -> str:
        return (
            f"compute_stats has to decode every picture, as a transform needs pixels: {self.args[0]!r}. "
            "To spare that, measure a dataset whose columns leave the cameras out."
        )


def blinded(dataset: BatchedDataset) -> BatchedDataset:
    """`dataset` with every camera frame `[C, 0, 0]`."""
    if isinstance(dataset, Mixture):
        return dataset.with_datasets([_blinded_member(part.dataset) for part in dataset.parts])
    blind = copy.copy(dataset)
    if isinstance(blind, AnchoredDataset):
        fields = [
            replace(field, gather=_no_pixels) if field.column in blind.cameras else field
            for field in blind.reader.fields
        ]
        blind.reader = WindowReader(blind.table, fields)
    return blind


def first_outputs(blind: BatchedDataset) -> dict[str, torch.Tensor]:
    """The tensors of a blinded dataset's first batch. Those made from a camera are on the meta device."""
    read = blind.read(np.zeros(1, np.int64))
    # Whatever is computed from a meta tensor is one too, so even a user's adapter shows what it depends on.
    traced = {key: values.to("meta") for key, values in read.items() if _has_no_pixels(values)}
    try:
        batch = run_as_batch(blind.steps, read | traced)
    except Exception as error:
        if traced:
            raise NeedsPixels(error) from error
        raise
    return outputs_of(batch)


def outputs_of(batch: Any) -> dict[str, torch.Tensor]:
    """The numeric entries of a batch, as tensors."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"To be measured, a dataset must give dicts, and this gives a {type(batch).__name__}."
        )
    return {
        key: values if isinstance(values, torch.Tensor) else torch.from_numpy(np.stack(values))
        for key, values in batch.items()
        if isinstance(values, torch.Tensor) or _holds_numbers(values)
    }


def _holds_numbers(values: Any) -> bool:
    first = values[0]
    return isinstance(first, int | float) or (
        isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biuf"
    )


def _blinded_member(dataset: BatchedDataset) -> BatchedDataset:
    blind = blinded(dataset)
    if derived := [key for key, found in first_outputs(blind).items() if found.is_meta and found.numel()]:
        raise NeedsPixels(ValueError(f"{derived} are computed from a camera"))
    return blind


def _no_pixels(camera: Any, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    return torch.empty(*rows.shape, 1 if camera.is_depth else 3, 0, 0)


def _has_no_pixels(values: Any) -> bool:
    return isinstance(values, torch.Tensor) and values.ndim >= 4 and not values.numel()
