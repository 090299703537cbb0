"""Which of a batch's values are padding, even after an adapter has left their masks behind."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.batched import BatchedDataset
from robowin.datasets.mixture import Mixture
from robowin.transforms.batching import Batch
from robowin.transforms.names import ABSENT_SUFFIX, MASK_SUFFIX, SHARED_MASK, WIDTH_SUFFIX
from robowin.windows.planner import Mask


def is_mask(key: str) -> bool:
    return key == SHARED_MASK or key.endswith((MASK_SUFFIX, ABSENT_SUFFIX))


def windowed_keys(dataset: BatchedDataset) -> set[str]:
    """The keys that have a time axis as they are read."""
    if isinstance(dataset, Mixture):
        return {part.rename.get(key, key) for part in dataset.parts for key in windowed_keys(part.dataset)}
    fields = dataset.reader.fields if isinstance(dataset, AnchoredDataset) else ()
    return {field.column for field in fields if field.offsets is not None}


@dataclass(frozen=True)
class Padding:
    """The padding in `outputs`, which a dataset's steps made from the batch `read`."""

    read: Batch
    outputs: Mapping[str, torch.Tensor]
    windowed: set[str]

    def of_steps(self, key: str, is_camera: bool) -> Mask:
        """`[B, T]` if the output `key` has a time axis, or else `[B]`."""
        shape = tuple(self.outputs[key].shape)
        mask = self._in_time(key, shape[:-3] if is_camera and len(shape) >= 4 else shape)
        absent = self._mask(key + ABSENT_SUFFIX)
        return mask if absent is None else (mask.T | absent).T

    def of_dimensions(self, key: str, kept: Mask) -> Mask | None:
        """For the steps that are `kept`, the dimensions that a mixture added to fill out the width."""
        mask, values = self._mask(key + WIDTH_SUFFIX), self.outputs[key]
        if mask is None or values.shape[-1] != mask.shape[-1] or values.ndim != kept.ndim + 1:
            return None
        return mask[kept.nonzero()[0]]

    def _in_time(self, key: str, shape: tuple[int, ...]) -> Mask:
        read_as = next((name for name, values in self.read.items() if values is self.outputs[key]), key)
        read_axes = getattr(self.read.get(read_as), "ndim", 0)
        no_time_axis = np.zeros(shape[:1], bool)
        if self.outputs[key].ndim < read_axes:
            own = self._mask(key + MASK_SUFFIX)
            return own if own is not None and own.ndim == 1 else no_time_axis
        is_window = read_as in self.windowed and (read_axes > 0 or self._has_length_of(read_as, shape))
        names = [key + MASK_SUFFIX, read_as + MASK_SUFFIX, *([SHARED_MASK] if is_window or len(shape) > 2 else [])]
        masks = [mask for mask in map(self._mask, names) if mask is not None]
        if fitting := [mask for mask in masks if mask.shape == shape[: mask.ndim]]:
            return fitting[0]
        if not is_window:
            return self._by_length(key, shape) if len(shape) > 2 and not read_axes else no_time_axis
        as_read = self.read[read_as].shape[:2] if read_axes else None
        if shape[1:2] > (1,) and any(mask.shape == as_read and mask.any() for mask in masks):
            raise _unknown_padding(key, "a transform changed its length and not its mask's")
        return np.zeros(shape[:2], bool)

    def _has_length_of(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether a user's transform kept the length of the raw cells that were read as `name`."""
        cells = self.read.get(name)
        return isinstance(cells, list) and isinstance(cells[0], list) and shape[1:2] == (len(cells[0]),)

    def _by_length(self, key: str, shape: tuple[int, ...]) -> Mask:
        """A new key without a mask is padded like the windows of its length."""
        names = [name for name in self.read if name.endswith(MASK_SUFFIX) and not name.endswith(WIDTH_SUFFIX)]
        fitting = [self.read[name].numpy() for name in names if self.read[name].shape == shape[:2]]
        if any((mask != fitting[0]).any() for mask in fitting):
            raise _unknown_padding(key, "several windows have its length")
        return fitting[0] if fitting else np.zeros(shape[: 2 if shape[1] == 1 else 1], bool)

    def _mask(self, name: str) -> Any:
        mask = self.outputs.get(name, self.read.get(name))
        return None if mask is None else mask.cpu().numpy().astype(bool, copy=False)


def _unknown_padding(key: str, reason: str) -> ValueError:
    return ValueError(
        f"Which steps of {key!r} are padding cannot be told, as {reason}. "
        f"Have the adapter put out a {key + MASK_SUFFIX!r} of that length beside it."
    )
