"""A copy of a dataset whose pictures have no pixels, to learn its other outputs without decoding."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.batched import BatchedDataset
from robowin.datasets.mixture import Mixture
from robowin.datasets.presentation import TransformColumns
from robowin.datasets.reader import WindowReader
from robowin.datasets.stats.outputs import has_own_samples, outputs
from robowin.transforms import draws
from robowin.transforms.batching import Batch, Step
from robowin.windows.planner import Ints, Mask

LARGE_SIDE = 4096
SIZE_TRIALS = 16


class NeedsPixels(Exception):
    """The dataset's outputs cannot be learnt from blank pictures. The message says why."""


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
    if not dataset.decodes:
        return dataset
    if has_own_samples(dataset):
        raise NeedsPixels(f"{type(dataset).__name__} makes its own samples")
    if isinstance(dataset, Mixture):
        blind: BatchedDataset = dataset.with_datasets([_blinded_member(part.dataset) for part in dataset.parts])
    else:
        blind = _Blind(dataset) if isinstance(dataset, AnchoredDataset) else dataset
    _check_size_is_unused(blind)
    return blind


def first_outputs(dataset: BatchedDataset, side: int = 0) -> dict[str, torch.Tensor]:
    """Those of sample 0, with blank pictures of `side` by `side`. What is made from one is on the meta device."""
    first = np.zeros(1, np.int64)
    with draws.seeded((0,), [0]):
        read = dataset.read(first)
        # Whatever is computed from a meta tensor is one too, so even a user's adapter shows what it depends on.
        traced = {
            key: values.new_empty((*values.shape[:-2], side, side), device="meta")
            for key, values in read.items()
            if _has_no_pixels(values)
        }
        try:
            return outputs(dataset, first, read | traced)
        except Exception as error:
            if traced:
                raise NeedsPixels(f"a transform fails without pixels: {error!r}") from error
            raise


def _check_size_is_unused(blind: BatchedDataset) -> None:
    """A number taken from a picture's shape leaves no trace, but follows the size. Noise does not, in every trial."""
    first = first_outputs(blind)
    sized = list(first)
    for side in (LARGE_SIDE, 0) * SIZE_TRIALS:
        try:
            other = first | first_outputs(blind, side)
        except NeedsPixels:  # What fails at a made-up size tells nothing.
            return
        if not (sized := [key for key in sized if _are_same(first[key], other[key]) == (side == 0)]):
            return
    raise NeedsPixels(f"{sized} depend on a picture's size")


def _are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.is_meta or (one.shape == other.shape and bool(torch.isclose(one, other, 0, 0, equal_nan=True).all()))


def _blinded_member(dataset: BatchedDataset) -> BatchedDataset:
    blind = blinded(dataset)
    if derived := [key for key, found in first_outputs(blind).items() if found.is_meta and found.numel()]:
        raise NeedsPixels(f"{derived} are computed from a camera")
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
