"""A copy of a dataset whose pictures have no pixels, to learn its other outputs without decoding."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.batched import BatchedDataset
from robowin.datasets.mixture import Mixture
from robowin.datasets.presentation import TransformColumns
from robowin.datasets.reader import WindowReader
from robowin.transforms.batching import Batch, Step, run_as_batch
from robowin.windows.planner import Ints, Mask


class NeedsPixels(Exception):
    """A transform failed on pictures without pixels."""

    def __str__(self) -> str:
        return (
            f"compute_stats has to decode every picture, as a transform needs pixels: {self.args[0]!r}. "
            "To spare that, measure a dataset whose columns leave the cameras out."
        )


class _Blind(BatchedDataset):
    decodes = False

    def __init__(self, dataset: AnchoredDataset) -> None:
        cameras = dataset.cameras
        fields = [
            replace(each, gather=_no_pixels) if each.column in cameras else each for each in dataset.reader.fields
        ]
        self._dataset = copy.copy(dataset)
        self._dataset.reader = WindowReader(dataset.table, fields)
        self._steps = [step for step in (_without(cameras, step) for step in dataset.steps) if step is not None]

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, indices: Ints) -> Batch:
        return self._dataset.read(indices)

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps


def blinded(dataset: BatchedDataset) -> BatchedDataset:
    """`dataset` with every camera frame `[C, 0, 0]`."""
    if isinstance(dataset, Mixture):
        return dataset.with_datasets([_blinded_member(part.dataset) for part in dataset.parts])
    return _Blind(dataset) if isinstance(dataset, AnchoredDataset) else dataset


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
        raise TypeError(f"To be measured, a dataset must give dicts, and this gives a {type(batch).__name__}.")
    return {
        key: values if isinstance(values, torch.Tensor) else torch.from_numpy(np.stack(values))
        for key, values in batch.items()
        if isinstance(values, torch.Tensor) or _holds_numbers(values)
    }


def _holds_numbers(values: Any) -> bool:
    first = values[0]
    return isinstance(first, int | float) or (isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biuf")


def _blinded_member(dataset: BatchedDataset) -> BatchedDataset:
    blind = blinded(dataset)
    if derived := [key for key, found in first_outputs(blind).items() if found.is_meta and found.numel()]:
        raise NeedsPixels(ValueError(f"{derived} are computed from a camera"))
    return blind


def _without(cameras: Collection[str], step: Step) -> Step | None:
    """A camera's own column transform takes encoded cells, so the blank pictures stand in for its result."""
    if not isinstance(step, TransformColumns):
        return step
    kept = {name: transform for name, transform in step.transforms.items() if name not in cameras}
    return TransformColumns(kept) if kept else None


def _no_pixels(camera: Any, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    return torch.empty(*rows.shape, 1 if camera.is_depth else 3, 0, 0)


def _has_no_pixels(values: Any) -> bool:
    return isinstance(values, torch.Tensor) and values.ndim >= 4 and not values.numel()
