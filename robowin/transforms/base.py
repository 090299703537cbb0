"""Samples and batches, and running a chain of callables over either."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from robowin.io.buffers import empty
from robowin.transforms import rng

Sample = dict[str, Any]
Batch = dict[str, Any]
# A step takes one sample. One that also has `apply_batch` takes a whole batch there, with the same result.
Step = Callable[[Any], Any]

_NUMPY_DTYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64}

# Found once, and never on a worker: the search holds the dynamic linker's lock while it waits for the GIL, which
# deadlocks with any thread that imports an extension module meanwhile.
_OPENMP = ThreadpoolController().select(user_api="openmp")


class Chain:
    """A step made of other steps, which run as if they stood in its place."""

    steps: Sequence[Step]


def flatten_steps(steps: Iterable[Step]) -> list[Step]:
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
    steps = flatten_steps(steps)
    for done, step in enumerate(steps):
        if not hasattr(step, "apply_batch"):
            return batch, steps[done:]
        batch = step.apply_batch(batch)
    return batch, ()


def run_each(steps: Sequence[Step], samples: list[Any]) -> list[Any]:
    """Replace each of `samples` by its result, with its own random stream in view."""
    for position in range(len(samples)):
        with rng.only([position]):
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


class Compose(Chain):
    """Apply `steps` in order. Ours run once a batch, up to the first callable that takes only a sample."""

    def __init__(self, steps: Iterable[Step]) -> None:
        if not isinstance(steps, Iterable):
            raise TypeError(f"Compose takes a list of callables, not {steps!r}.")
        self.steps: Sequence[Any] = tuple(flatten_steps(steps))
        if strays := [step for step in self.steps if not callable(step)]:
            raise TypeError(f"Compose takes a list of callables, and this one holds {strays[0]!r}.")

    def __repr__(self) -> str:
        return f"Compose({list(self.steps)})"

    def __call__(self, sample: Any) -> Any:
        for step in self.steps:
            sample = step(sample)
        return sample

    def apply_batch(self, batch: Any) -> Any:
        return run_as_batch(self.steps, batch)

    def inverse(self, sample: Any) -> Any:
        """Undo the steps, last first. Each must have an `inverse`."""
        if final := [step for step in self.steps if not hasattr(step, "inverse")]:
            raise TypeError(f"{final[0]!r} has no inverse. Compose the steps to be undone without it.")
        for step in reversed(self.steps):
            sample = step.inverse(sample)
        return sample


def compute(function: Callable[..., Any], *values: Any) -> Any:
    """`function(*values)`, for a function that works on arrays and tensors. The first value sets the type.

    Plain CPU tensors go through NumPy. On a batch of joints it is quicker than torch, and starts no threads
    to compete with the loader's.
    """
    if all(map(fits_numpy, values)):
        return torch.from_numpy(np.asarray(function(*map(torch.Tensor.numpy, values))))
    if isinstance(values[0], np.ndarray | np.generic):
        return function(*map(np.asarray, values))
    first = torch.as_tensor(values[0])
    return function(*(torch.as_tensor(value, device=first.device) for value in (first, *values[1:])))


def stacked(tensors: Iterator[torch.Tensor], count: int) -> torch.Tensor:
    """`torch.stack` of `count` tensors, taken one at a time into reused memory."""
    first = next(tensors)
    if not fits_numpy(first):
        return torch.stack([first, *tensors])
    result = empty((count, *first.shape), first.numpy().dtype)
    for position, tensor in enumerate(chain([first], tensors)):
        result[position] = tensor.numpy()
    return torch.from_numpy(result)


@contextmanager
def on_one_core() -> Iterator[None]:
    """Keep torch's operations on this thread from starting a team of threads. Other threads are not affected."""
    # Unlike torch.set_num_threads, which would also change every thread that starts later.
    torch.get_num_threads()  # A thread's first call sets its count, which would undo the limit.
    with _OPENMP.limit(limits=1):
        yield
