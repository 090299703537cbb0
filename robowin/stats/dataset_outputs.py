"""Reads what a dataset puts out, for `compute_stats`.

Padding is left out, and placeholders without pixels stand in for the cameras unless a transform needs them.
"""

import copy
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from robowin.datasets.base import AnchoredDataset, BatchedDataset, has_own_samples
from robowin.datasets.fields import TransformColumns
from robowin.datasets.mixture import Mixture
from robowin.datasets.reader import WindowReader, no_pixels
from robowin.stats.compute import VALUES_AT_ONCE, Cells, split_chunks
from robowin.transforms import rng
from robowin.transforms.base import Batch, Step, run_as_batch
from robowin.types import ABSENT_SUFFIX, MASK_SUFFIX, SHARED_MASK, WIDTH_SUFFIX, Ints, Mask

# The side of the second placeholder size, and how often both sizes are tried.
LARGE_SIDE = 4096
SIZE_TRIALS = 16

SAMPLES_AT_ONCE = 4096
DECODED_AT_ONCE = 16


class DatasetCells:
    """The `CellSource` of a dataset's outputs. Numbers are read with placeholder images, where that is possible."""

    def __init__(self, dataset: BatchedDataset, seed: int) -> None:
        self.dataset = dataset
        self.seed = seed
        self.windowed = find_windowed_keys(dataset)
        try:
            self._for_numbers = use_placeholders(dataset)
            first = trace_first_sample(self._for_numbers)
            cameras = {key for key, values in first.items() if values.is_meta}
        except NeedsPixels as error:
            self._for_numbers = dataset
            first = trace_first_sample(dataset)
            cameras = {key for key, values in first.items() if values.ndim >= 4}
            warnings.warn(
                f"compute_stats has to decode every picture, as {error}. "
                "To spare that, measure a dataset whose columns leave the cameras out.",
                stacklevel=4,
            )
        self.cameras = [key for key in first if key in cameras]
        self.numeric = [key for key in first if key not in cameras and not is_mask(key)]
        widest = max([1, *(values.numel() for values in first.values())])
        self._at_once = min(VALUES_AT_ONCE // widest, DECODED_AT_ONCE if self._for_numbers.decodes else SAMPLES_AT_ONCE)

    def __len__(self) -> int:
        return len(self.dataset)

    def read_all(self, names: Sequence[str]) -> Iterator[Cells]:
        for indices in split_chunks(np.arange(len(self)), self._at_once):
            yield from self._read_cells(self._for_numbers, names, indices)

    def read_chosen(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        for indices in split_chunks(chosen, 1):
            yield from self._read_cells(self.dataset, names, indices)

    def _read_cells(self, dataset: BatchedDataset, names: Sequence[str], indices: Ints) -> Iterator[Cells]:
        with rng.seeded((self.seed,), indices.tolist()):
            read = dataset.read(indices)
            padding = Padding(read, compute_outputs(dataset, indices, read), self.windowed)
        for name in names:
            kept = ~padding.mark_steps(name, is_camera=name in self.cameras)
            tensor = padding.outputs[name].detach().cpu()
            values = (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
            cells = values.reshape(kept.size, *values.shape[kept.ndim :]).compress(kept.ravel(), axis=0)
            describe = partial(self._describe, name, indices, kept)
            yield Cells(name, cells, len(cells), describe, padding.mark_dimensions(name, kept))

    def _describe(self, name: str, indices: Ints, kept: Mask, place: int) -> str:
        sample, *step = np.argwhere(kept)[place]
        return _describe_frame(self.dataset, indices[sample : sample + 1], name, *step)


def compute_outputs(dataset: BatchedDataset, indices: Ints, read: Batch) -> dict[str, torch.Tensor]:
    """Return the numeric entries of the batch at `indices`, as tensors. `read` is that batch before the steps."""
    batch = dataset.get_batch(indices) if has_own_samples(dataset) else _run_steps(dataset, read)
    if not isinstance(batch, Mapping):
        raise TypeError(f"To be measured, a dataset must give dicts, and this gives a {type(batch).__name__}.")
    return {
        key: values if isinstance(values, torch.Tensor) else torch.from_numpy(np.stack(values))
        for key, values in batch.items()
        if isinstance(values, torch.Tensor) or _is_numeric(values[0])
    }


def _run_steps(dataset: BatchedDataset, read: Batch) -> Any:
    """Run the steps on `read`, less its ragged tensors, which can be neither stacked nor measured."""
    ragged = [key for key, values in read.items() if isinstance(values, list) and _differ_in_shape(values)]
    return run_as_batch(dataset.steps, {key: values for key, values in read.items() if key not in ragged})


def _differ_in_shape(values: list[Any]) -> bool:
    return len({value.shape for value in values if isinstance(value, torch.Tensor)}) > 1


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf")


def is_mask(key: str) -> bool:
    return key == SHARED_MASK or key.endswith((MASK_SUFFIX, ABSENT_SUFFIX))


def find_windowed_keys(dataset: BatchedDataset) -> set[str]:
    """Find the keys that have a time axis as they are read."""
    if isinstance(dataset, Mixture):
        return {part.rename.get(key, key) for part in dataset.parts for key in find_windowed_keys(part.dataset)}
    fields = dataset.reader.fields if isinstance(dataset, AnchoredDataset) else ()
    return {field.column for field in fields if field.offsets is not None}


@dataclass(frozen=True)
class Padding:
    """The padding in `outputs`, which a dataset's steps made from the batch `read`."""

    read: Batch
    outputs: Mapping[str, torch.Tensor]
    windowed: set[str]

    def mark_steps(self, key: str, is_camera: bool) -> Mask:
        """Mark the padding of the output `key`: `[B, T]` if it has a time axis, or else `[B]`."""
        shape = tuple(self.outputs[key].shape)
        mask = self._find_time_mask(key, shape[:-3] if is_camera and len(shape) >= 4 else shape)
        absent = self._get_mask(key + ABSENT_SUFFIX)
        return mask if absent is None else (mask.T | absent).T

    def mark_dimensions(self, key: str, kept: Mask) -> Mask | None:
        """Mark the dimensions that a mixture added to fill out the width, for each step that is `kept`."""
        mask = self._get_mask(key + WIDTH_SUFFIX)
        values = self.outputs[key]
        if mask is None or values.shape[-1] != mask.shape[-1] or values.ndim != kept.ndim + 1:
            return None
        return mask[kept.nonzero()[0]]

    def _find_time_mask(self, key: str, shape: tuple[int, ...]) -> Mask:
        """Find the mask that fits `key`: its own, that of the column it was read as, or the shared one."""
        read_as = next((name for name, values in self.read.items() if values is self.outputs[key]), key)
        read_axes = getattr(self.read.get(read_as), "ndim", 0)
        no_time_axis = np.zeros(shape[:1], bool)
        if self.outputs[key].ndim < read_axes:
            own = self._get_mask(key + MASK_SUFFIX)
            return own if own is not None and own.ndim == 1 else no_time_axis
        is_window = read_as in self.windowed and (read_axes > 0 or self._has_length_of(read_as, shape))
        names = [key + MASK_SUFFIX, read_as + MASK_SUFFIX, *([SHARED_MASK] if is_window or len(shape) > 2 else [])]
        masks = [mask for mask in map(self._get_mask, names) if mask is not None]
        if fitting := [mask for mask in masks if mask.shape == shape[: mask.ndim]]:
            return fitting[0]
        if not is_window:
            return self._match_by_length(key, shape) if len(shape) > 2 and not read_axes else no_time_axis
        as_read = self.read[read_as].shape[:2] if read_axes else None
        if shape[1:2] > (1,) and any(mask.shape == as_read and mask.any() for mask in masks):
            raise _make_padding_error(key, "a transform changed its length and not its mask's")
        return np.zeros(shape[:2], bool)

    def _has_length_of(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether a user's transform kept the length of the raw cells that were read as `name`."""
        cells = self.read.get(name)
        return isinstance(cells, list) and isinstance(cells[0], list) and shape[1:2] == (len(cells[0]),)

    def _match_by_length(self, key: str, shape: tuple[int, ...]) -> Mask:
        """Give a new key without a mask the padding of the windows that have its length."""
        names = [name for name in self.read if name.endswith(MASK_SUFFIX) and not name.endswith(WIDTH_SUFFIX)]
        fitting = [self.read[name].numpy() for name in names if self.read[name].shape == shape[:2]]
        if any((mask != fitting[0]).any() for mask in fitting):
            raise _make_padding_error(key, "several windows have its length")
        return fitting[0] if fitting else np.zeros(shape[: 2 if shape[1] == 1 else 1], bool)

    def _get_mask(self, name: str) -> Any:
        mask = self.outputs.get(name, self.read.get(name))
        return None if mask is None else mask.cpu().numpy().astype(bool, copy=False)


def _make_padding_error(key: str, reason: str) -> ValueError:
    return ValueError(
        f"Which steps of {key!r} are padding cannot be told, as {reason}. "
        f"Have the adapter put out a {key + MASK_SUFFIX!r} of that length beside it."
    )


class NeedsPixels(Exception):
    """The dataset's outputs cannot be learnt from placeholder images. The message says why."""


def use_placeholders(dataset: BatchedDataset) -> BatchedDataset:
    """Return `dataset` with every camera frame `[C, 0, 0]`, or raise `NeedsPixels` if that changes its numbers."""
    if not dataset.decodes:
        return dataset
    if has_own_samples(dataset):
        raise NeedsPixels(f"{type(dataset).__name__} makes its own samples")
    if isinstance(dataset, Mixture):
        stand_in: BatchedDataset = dataset.with_datasets(
            [_use_placeholders_in_part(part.dataset) for part in dataset.parts]
        )
    else:
        stand_in = _PlaceholderDataset(dataset) if isinstance(dataset, AnchoredDataset) else dataset
    _check_size_is_unused(stand_in)
    return stand_in


class _PlaceholderDataset(BatchedDataset):
    """An `AnchoredDataset` whose cameras give placeholders."""

    decodes = False

    def __init__(self, dataset: AnchoredDataset) -> None:
        cameras = dataset.cameras
        fields = [replace(each, gather=no_pixels) if each.column in cameras else each for each in dataset.reader.fields]
        self._dataset = copy.copy(dataset)
        self._dataset.reader = WindowReader(dataset.table, fields)
        self._steps = [
            step for step in (_drop_camera_transforms(cameras, step) for step in dataset.steps) if step is not None
        ]

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, indices: Ints) -> Batch:
        return self._dataset.read(indices)

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps


def trace_first_sample(dataset: BatchedDataset, side: int = 0) -> dict[str, torch.Tensor]:
    """Return sample 0's outputs, with placeholders of `side` by `side`. What comes of one is on the meta device."""
    first = np.zeros(1, np.int64)
    with rng.seeded((0,), [0]):
        read = dataset.read(first)
        # Whatever is computed from a meta tensor is one too, so even a user's adapter shows what it depends on.
        traced = {
            key: values.new_empty((*values.shape[:-2], side, side), device="meta")
            for key, values in read.items()
            if _has_no_pixels(values)
        }
        try:
            return compute_outputs(dataset, first, read | traced)
        except Exception as error:
            if traced:
                raise NeedsPixels(f"a transform fails without pixels: {error!r}") from error
            raise


def _check_size_is_unused(stand_in: BatchedDataset) -> None:
    """Raise if an output depends on the image size, which the meta device does not trace.

    Two sizes are tried several times, to tell that from random augmentation.
    """
    first = trace_first_sample(stand_in)
    sized = list(first)
    for side in (LARGE_SIDE, 0) * SIZE_TRIALS:
        try:
            other = first | trace_first_sample(stand_in, side)
        except NeedsPixels:  # What fails at a made-up size tells nothing.
            return
        if not (sized := [key for key in sized if _are_same(first[key], other[key]) == (side == 0)]):
            return
    raise NeedsPixels(f"{sized} depend on a picture's size")


def _are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.is_meta or (one.shape == other.shape and bool(torch.isclose(one, other, 0, 0, equal_nan=True).all()))


def _use_placeholders_in_part(dataset: BatchedDataset) -> BatchedDataset:
    stand_in = use_placeholders(dataset)
    if derived := [key for key, found in trace_first_sample(stand_in).items() if found.is_meta and found.numel()]:
        raise NeedsPixels(f"{derived} are computed from a camera")
    return stand_in


def _drop_camera_transforms(cameras: Collection[str], step: Step) -> Step | None:
    """Remove the cameras' column transforms from `step`. They take encoded cells, which placeholders are not."""
    if not isinstance(step, TransformColumns):
        return step
    kept = {name: transform for name, transform in step.transforms.items() if name not in cameras}
    return TransformColumns(kept) if kept else None


def _has_no_pixels(values: Any) -> bool:
    return isinstance(values, torch.Tensor) and values.ndim >= 4 and not values.numel()


def _describe_frame(dataset: BatchedDataset, index: Ints, name: str, step: int = 0) -> str:
    """Name the frame behind one step of the output `name`, or the anchor if that is no column's window."""
    if isinstance(dataset, Mixture):
        (number,), within = dataset.locate(index)
        part = dataset.parts[number]
        own = {shared: own for own, shared in part.rename.items()}.get(name, name)
        return f"{_describe_frame(part.dataset, within, own, step)} of dataset {number}"
    if not isinstance(dataset, AnchoredDataset):
        return f"sample {index[0]}"
    episodes = dataset.table.episodes
    episode, position = dataset.anchors.locate(index)
    offsets = next((field.offsets for field in dataset.reader.fields if field.column == name), None)
    if offsets is None or step >= len(offsets):
        return f"the sample of {episodes.describe((episodes.starts[episode] + position)[0])}"
    return episodes.describe(episodes.plan(episode, position, offsets).rows[0, step])
