"""Samples and batches, and running a chain of callables over either."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from robowin.transforms import draws

Sample = dict[str, Any]
Batch = dict[str, Any]
# A step takes one sample. One that also has `apply_batch` takes a whole batch there, with the same result.
Step = Callable[[Any], Any]

_NUMPY_DTYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64}


class Chain:
    """A step made of other steps, which run as if they stood in its place."""

    steps: Sequence[Step]


def flattened(steps: Iterable[Step]) -> list[Step]:
    return [inner for step in steps for inner in (step.steps if isinstance(step, Chain) else [step])]


def collate(samples: Sequence[Any]) -> Any:
    """Stack the tensors of mappings or tuples. Any other value becomes one list entry a sample."""
    if not samples:
        return {}
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _stacked([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stacked(list(values)) for values in zip(*samples, strict=True))
    return _stacked(list(samples))


def uncollate(batch: Any) -> list[Any]:
    """The inverse of `collate`."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, values, strict=True)) for values in _by_sample(batch.values())]
    return _by_sample(batch) if isinstance(batch, tuple) else _unstacked(batch)


def run_as_batch(steps: Sequence[Step], batch: Any) -> Any:
    """`batch` after `steps`. They run once, up to the first without `apply_batch`, and then once a sample."""
    batch, rest = _run_leading(steps, batch)
    return collate(run_each(rest, uncollate(batch))) if rest else batch


def run_as_samples(steps: Sequence[Step], batch: Any) -> list[Any]:
    """The same as `run_as_batch`, as samples, which need not be alike."""
    batch, rest = _run_leading(steps, batch)
    return run_each(rest, uncollate(batch)) if rest else uncollate(batch)


def fits_numpy(value: Any) -> bool:
    """Whether `value` is a tensor that a trip through NumPy leaves as it is."""
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    return is_plain and value.dtype in _NUMPY_DTYPES and not value.requires_grad


def _run_leading(steps: Sequence[Any], batch: Any) -> tuple[Any, Sequence[Step]]:
    steps = flattened(steps)
    for done, step in enumerate(steps):
        if not hasattr(step, "apply_batch"):
            return batch, steps[done:]
        batch = step.apply_batch(batch)
    return batch, ()


def run_each(steps: Sequence[Step], samples: list[Any]) -> list[Any]:
    """Replace each of `samples` by its result, with its own random stream in view."""
    for position in range(len(samples)):
        with draws.only([position]):
            for step in steps:
                samples[position] = step(samples[position])
    return samples


def _stacked(values: list[Any]) -> Any:
    return torch.stack(values) if isinstance(values[0], torch.Tensor) else values


def _by_sample(columns: Any) -> list[tuple[Any, ...]]:
    return list(zip(*map(_unstacked, columns), strict=True))


def _unstacked(values: Any) -> list[Any]:
    if not isinstance(values, torch.Tensor):
        return list(values)
    if not fits_numpy(values):
        return [value.clone() for value in values]
    # Unlike a torch view, each of these has a storage of its own, so saving one does not save the batch.
    array = values.numpy()
    return [torch.from_numpy(array[position, ...]) for position in range(len(array))]
