"""Moving batches to pinned memory or to a device, ahead of their use, and running steps on them there."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch

from robowin.loading.sampling import BatchRequest
from robowin.transforms import rng
from robowin.transforms.base import BatchStep, Step, fits_numpy, flatten_steps

# Added to the key of the random generators, so that steps on the device do not repeat the dataset's draws.
DEVICE_STREAM = 2**32 - 1


class Transfer(Protocol):
    """A way to move batches, in two halves."""

    def send(self, batch: Any) -> Any:
        """Start to move `batch`. A worker calls this."""

    def receive(self, sent: Any) -> Any:
        """The batch, ready for use, from what `send` returned. The training thread calls this."""


def check_device(device: torch.device | str | int | None) -> torch.device | None:
    """Resolve `device`, with its index, or raise if no tensor can be made there."""
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f'device={device!r} cannot be used here: {error}. Choose another, such as "cpu".') from error


def open_transfer(device: torch.device | None, pin_memory: bool) -> Transfer | None:
    """Choose the transfer, or None if batches stay as they are. Without CUDA, nothing is pinned."""
    if device is not None and device.type != "cpu":
        return _CudaCopy(device) if device.type == "cuda" else _PlainCopy(device)
    return _Pinning(torch.cuda.current_device()) if pin_memory and torch.cuda.is_available() else None


class DeviceSteps:
    """Runs `transform` on one epoch's batches as they are delivered. `key` seeds the samples' draws.

    The training thread runs it, so its kernels are queued on that thread's stream, and need no synchronization.
    """

    def __init__(self, transform: Step | None, key: tuple[int, ...]) -> None:
        self._steps = [] if transform is None else flatten_steps([transform])
        self._key = (*key, DEVICE_STREAM)
        self._pending_indices: deque[Any] = deque()

    def follow(self, requests: Iterator[BatchRequest]) -> Iterator[BatchRequest]:
        """Pass `requests` on, and keep their indices for `run`."""
        return map(self._keep_indices, requests) if self._steps else requests

    def run(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Transform `batches`, which are those of the followed requests, in order."""
        return map(self._transform, batches) if self._steps else batches

    def _keep_indices(self, request: BatchRequest) -> BatchRequest:
        self._pending_indices.append(request.indices)
        return request

    def _transform(self, batch: Any) -> Any:
        try:
            with rng.seeded(self._key, self._pending_indices.popleft()):
                for step in self._steps:
                    batch = step.apply_batch(batch) if isinstance(step, BatchStep) else step(batch)
        except StopIteration as error:  # It would pass for the end of the epoch.
            raise RuntimeError("device_transform raised StopIteration.") from error
        return batch


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested dicts, lists, tuples and dataclasses, with `change` applied to all that they hold."""
    if isinstance(value, torch.Tensor | str):
        return change(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({key: map_leaves(change, item) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([map_leaves(change, item) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: map_leaves(change, getattr(value, name)) for name in names})
    return change(value)


@dataclasses.dataclass(frozen=True)
class _Pinning:
    """Pins batches on the worker, and leaves them on the CPU."""

    gpu: int | torch.device

    def send(self, batch: Any) -> Any:
        # A new thread would otherwise make a context on GPU 0, whichever GPU this rank has.
        with torch.cuda.device(self.gpu):
            return map_leaves(_pin, batch)

    def receive(self, sent: Any) -> Any:
        return sent


@dataclasses.dataclass(frozen=True)
class _PlainCopy:
    """Copies on the training thread, since backends such as MPS do not promise to be thread-safe."""

    device: torch.device

    def send(self, batch: Any) -> Any:
        return batch

    def receive(self, sent: Any) -> Any:
        return map_leaves(lambda leaf: leaf.to(self.device) if hasattr(leaf, "to") else leaf, sent)


class _CudaCopy:
    """Pins batches and copies them on a CUDA stream of its own, beside the training step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _get_copy_stream(device)
        self._training_stream = torch.cuda.current_stream(device)

    def send(self, batch: Any) -> tuple[Any, torch.cuda.Event]:
        pinned = _Pinning(self._device).send(batch)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            batch = map_leaves(self._start_copy, pinned)
            copied = self._stream.record_event()
            with torch.cuda.stream(self._training_stream):
                return map_leaves(self._record_use, batch), copied

    def receive(self, sent: tuple[Any, torch.cuda.Event]) -> Any:
        batch, copied = sent
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        return batch if stream == self._training_stream else map_leaves(self._record_use, batch)

    def _start_copy(self, leaf: Any) -> Any:
        on_host = isinstance(leaf, torch.Tensor) and leaf.is_cpu
        return leaf.to(self._device, non_blocking=True) if on_host else leaf

    def _record_use(self, leaf: Any) -> Any:
        """Mark a tensor as used by the current stream. Any other object with a `to` is moved by that."""
        if isinstance(leaf, torch.Tensor) and leaf.device == self._device:
            # Otherwise the next copy could reuse this memory while queued kernels still read it.
            leaf.record_stream(torch.cuda.current_stream(self._device))
            return leaf
        return leaf.to(self._device) if hasattr(leaf, "to") else leaf


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for each device. torch keeps freed memory by stream, so a new one each epoch would hoard it."""
    return torch.cuda.Stream(device)


def _pin(leaf: Any) -> Any:
    """`leaf` in pinned memory, if it can be pinned."""
    if fits_numpy(leaf) and not leaf.is_pinned():
        # `pin_memory` would copy on a team of intra-op threads, which then spin beside the training thread. It also
        # keeps the gaps of a view, such as one camera of several, whose copy to the GPU is then not asynchronous.
        pinned = torch.empty_like(leaf, pin_memory=True)
        np.copyto(pinned.numpy(), leaf.numpy())
        return pinned
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") and getattr(leaf, "is_cpu", True) else leaf
