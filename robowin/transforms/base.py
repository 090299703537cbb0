"""Steps, the ways to run them over samples and batches, and the tensor helpers that they share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from typing_extensions import Protocol, runtime_checkable

from robowin.io.buffers import empty
from robowin.transforms import rng

Sample = dict[str, Any]
Batch = dict[str, Any]
# A step takes one sample, and returns it changed.
Step = Callable[[Any], Any]

_NUMPY_DTYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64}

# Found once, and never on a worker: the search holds the dynamic linker's lock while it waits for the GIL, which
# deadlocks with any thread that imports an extension module meanwhile.
_OPENMP = ThreadpoolController().select(user_api="openmp")


@runtime_checkable
class BatchStep(Protocol):
    """A step that can also take a whole batch, with the same result as on each of its samples."""

    def apply_batch(self, batch: Any) -> Any: ...


@runtime_checkable
class InvertibleStep(Protocol):
    """A step that can be undone."""

    def inverse(self, sample: Any) -> Any: ...


class Chain:
    """A step made of other steps, which run as if they stood in its place."""

    steps: Sequence[Step]


class Compose(Chain):
    """Apply `steps` in order. Ours run once a batch, up to the first callable that takes only a sample."""

    def __init__(self, steps: Iterable[Step]) -> None:
        if not isinstance(steps, Iterable):
            raise TypeError(f"Compose takes a list of callables, not {steps!r}.")
        self.steps: Sequence[Any] = tuple(flatten_steps(steps))
        if not_callable := [step for step in self.steps if not callable(step)]:
            raise TypeError(f"Compose takes a list of callables, and this one holds {not_callable[0]!r}.")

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
        if irreversible := [step for step in self.steps if not isinstance(step, InvertibleStep)]:
            raise TypeError(f"{irreversible[0]!r} has no inverse. Compose the steps to be undone without it.")
        for step in reversed(self.steps):
            sample = step.inverse(sample)
        return sample


def flatten_steps(steps: Iterable[Step]) -> list[Step]:
    """`steps` with each `Chain` replaced by its own steps."""
    return [inner for step in steps for inner in (step.steps if isinstance(step, Chain) else [step])]


def run_as_batch(steps: Sequence[Step], batch: Any) -> Any:
    """Run `steps` on `batch`: once, up to the first that is no `BatchStep`, and from there once a sample."""
    batch, rest = _run_batch_steps(steps, batch)
    return collate(run_each(rest, uncollate(batch))) if rest else batch


def run_as_samples(steps: Sequence[Step], batch: Any) -> list[Any]:
    """Run `steps` as `run_as_batch` does, and return the samples, which need not be alike."""
    batch, rest = _run_batch_steps(steps, batch)
    return run_each(rest, uncollate(batch)) if rest else uncollate(batch)


def run_each(steps: Sequence[Step], samples: list[Any]) -> list[Any]:
    """Replace each of `samples` by its result, running `steps` with that sample's random generator."""
    for position in range(len(samples)):
        with rng.only([position]):
            for step in steps:
                samples[position] = step(samples[position])
    return samples


def _run_batch_steps(steps: Sequence[Step], batch: Any) -> tuple[Any, Sequence[Step]]:
    """Run the leading steps that take a whole batch. Return the batch and the remaining steps."""
    steps = flatten_steps(steps)
    for done, step in enumerate(steps):
        if not isinstance(step, BatchStep):
            return batch, steps[done:]
        batch = step.apply_batch(batch)
    return batch, ()


def collate(samples: Sequence[Any]) -> Any:
    """Join samples, which are mappings, tuples or single values, into a batch.

    Tensors of one shape are stacked on a new first axis. Other values become a list with an entry for each sample.
    """
    if not samples:
        return {}
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _stack([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack(list(values)) for values in zip(*samples, strict=True))
    return _stack(list(samples))


def uncollate(batch: Any) -> list[Any]:
    """Split a batch into its samples: the inverse of `collate`."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, values, strict=True)) for values in _transpose(batch.values())]
    return _transpose(batch) if isinstance(batch, tuple) else _unstack(batch)


def _stack(values: list[Any]) -> Any:
    """Stack tensors of one shape. Ragged ones, and any other values, stay a list."""
    first = values[0]
    if not isinstance(first, torch.Tensor):
        return values
    try:
        return torch.stack(values)
    except (RuntimeError, TypeError):
        # The shapes are compared only now, so that the usual batch does not pay for it.
        if all(isinstance(value, torch.Tensor) and value.shape == first.shape for value in values):
            raise
        return values


def _transpose(columns: Any) -> list[tuple[Any, ...]]:
    """Turn a batch's columns into a tuple of values for each sample."""
    return list(zip(*map(_unstack, columns), strict=True))


def _unstack(values: Any) -> list[Any]:
    if not isinstance(values, torch.Tensor):
        return list(values)
    if not fits_numpy(values):
        return [value.clone() for value in values]
    # Unlike a torch view, each of these has a storage of its own, so saving one does not save the batch.
    array = values.numpy()
    return [torch.from_numpy(array[position, ...]) for position in range(len(array))]


def fits_numpy(value: Any) -> bool:
    """Whether `value` is a tensor that a trip through NumPy leaves as it is."""
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    return is_plain and value.dtype in _NUMPY_DTYPES and not value.requires_grad


def apply_numeric(function: Callable[..., Any], *values: Any) -> Any:
    """Call `function(*values)`, where it works on arrays and tensors alike. The first value sets the result's type.

    Plain CPU tensors go through NumPy. On a batch of joints it is quicker than torch, and starts no threads
    to compete with the loader's.
    """
    if all(map(fits_numpy, values)):
        return torch.from_numpy(np.asarray(function(*map(torch.Tensor.numpy, values))))
    if isinstance(values[0], np.ndarray | np.generic):
        return function(*map(np.asarray, values))
    first = torch.as_tensor(values[0])
    return function(*(torch.as_tensor(value, device=first.device) for value in (first, *values[1:])))


def stack_lazily(tensors: Iterator[torch.Tensor], count: int) -> torch.Tensor:
    """Stack `count` tensors into reused memory, taking one at a time so that the others need not exist yet."""
    first = next(tensors)
    if not fits_numpy(first):
        return torch.stack([first, *tensors])
    result = empty((count, *first.shape), first.numpy().dtype)
    for position, tensor in enumerate(chain([first], tensors)):
        result[position] = tensor.numpy()
    return torch.from_numpy(result)


@contextmanager
def on_one_core() -> Iterator[None]:
    """Keep torch's operations on this thread from starting a team of threads. Other threads are not affected.

    MKL's matrix products follow this too, unless `torch.set_num_threads` has given MKL a count of its own.
    """
    # Unlike torch.set_num_threads, which would also change every thread that starts later.
    torch.get_num_threads()  # A thread's first call sets its count, which would undo the limit.
    with _OPENMP.limit(limits=1):
        yield
