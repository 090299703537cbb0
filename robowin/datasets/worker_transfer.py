"""Sends samples and batches from a `DataLoader` worker to its parent, more quickly than torch does."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import get_sharing_strategy

from robowin.io.buffers import SharedArray, can_share, empty_shared
from robowin.io.shared_memory import SharedFile
from robowin.transforms.base import fits_numpy

MAX_PIPED_BYTES = 1 << 19

Collators = Mapping[Any, Callable[..., Any]]


class WorkerDict(dict[str, Any]):
    """A sample or batch inside a worker. It arrives in the parent as a plain dict.

    Torch hands over each tensor in new shared memory and through a socket connection of its own, which takes
    longer than reading it. Here small tensors travel inside the pickle, and large ones in pooled shared memory.
    """

    def __copy__(self) -> "WorkerDict":
        """Keep the type, as a `DataLoader` that makes no batches copies each sample."""
        return WorkerDict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain dict in a user's own pickles. A worker's queue uses `_reduce_for_queue`."""
        return dict, (dict(self),)


def wrap_for_transfer(value: Any) -> Any:
    """Turn a plain dict into a `WorkerDict`, and leave anything else as it is. Call it only inside a worker."""
    _register_handlers()
    return WorkerDict(value) if type(value) is dict else value


def pack_batch(batch: Any) -> bytes:
    """Pickle a batch of any structure in a worker, and return a short message from which `unpack_batch` gets it.

    A worker killed amid a longer message would block the pipe's reader for good. On Linux nothing is put in
    `/dev/shm`, which has only 64 MB in a Docker container.
    """
    if not _uses_shared_pool():
        pickled = ForkingPickler.dumps(wrap_for_transfer(batch))
        return bytes(ForkingPickler.dumps(torch.frombuffer(pickled, dtype=torch.uint8).clone()))
    memfd = SharedFile.in_memory()
    with open(memfd.descriptor, "wb", closefd=False) as file:
        _BatchPickler(file).dump(batch)
    return bytes(ForkingPickler.dumps(memfd))


def unpack_batch(message: bytes) -> Any:
    """Get the batch that a worker, which must still be running, gave to `pack_batch`."""
    holder = pickle.loads(message)
    return pickle.loads(holder.map() if isinstance(holder, SharedFile) else holder.numpy())


def register_tensor_collate() -> None:
    """Make `default_collate` stack all tensors outside `/dev/shm`. Call it only in a worker that uses `pack_batch`."""
    with suppress(ImportError):
        from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

        if _uses_shared_pool() and default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = partial(_stack_tensors, torch.stack)


class _BatchPickler(ForkingPickler):
    """Sends every CPU tensor, wherever it is in the batch, inside the pickle or in pooled shared memory."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and (packed := _pack_value(value)) is not value:
            return packed.__reduce__()
        # torch reduces any other tensor, such as one in bfloat16 or with channels last, to its storage.
        if type(value) is torch.UntypedStorage and value.device.type == "cpu" and value.nbytes():
            return _get_storage, (torch.empty(0, dtype=torch.uint8).set_(value),)
        return NotImplemented


def _get_storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


@cache
def _register_handlers() -> None:
    """Teach this worker's queue and `default_collate` about `WorkerDict`. The parent process is left alone."""
    ForkingPickler.register(WorkerDict, _reduce_for_queue)
    # torch documents this table, but keeps it in a private module. Without it, collating is only slower.
    with suppress(ImportError):
        from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

        default_collate_fn_map[WorkerDict] = partial(_collate_dicts, collate, collate_tensor_fn)


def _collate_dicts(
    collate: Callable[..., Any],
    torch_stack: Callable[..., Any],
    samples: Sequence[WorkerDict],
    *,
    collate_fn_map: Collators,
) -> WorkerDict:
    """Collate as torch does, but stack tensors with `_stack_tensors`, unless the user has replaced torch's way."""
    collators = dict(collate_fn_map)
    if collators[torch.Tensor] is torch_stack:
        collators[torch.Tensor] = partial(_stack_tensors, torch_stack)
    return WorkerDict({key: collate([each[key] for each in samples], collate_fn_map=collators) for key in samples[0]})


def _stack_tensors(
    torch_stack: Callable[..., Any], tensors: list[torch.Tensor], *, collate_fn_map: Collators
) -> torch.Tensor:
    """Stack `tensors` straight into the memory from which they will be sent."""
    first = tensors[0]
    if fits_numpy(first) and first.nbytes * len(tensors) <= MAX_PIPED_BYTES:
        return torch.stack(tensors)
    if fits_numpy(first) and _uses_shared_pool():
        batch = empty_shared((len(tensors), *first.shape), first.numpy().dtype)
        return torch.stack(tensors, out=torch.from_numpy(batch))
    return torch_stack(tensors)


def _reduce_for_queue(values: WorkerDict) -> tuple[Any, ...]:
    return dict, ([(key, _pack_value(value)) for key, value in values.items()],)


def _pack_value(value: Any) -> Any:
    """Wrap a tensor for the quickest way to the parent. Other values are left to torch."""
    if not fits_numpy(value):
        return value
    if value.nbytes <= MAX_PIPED_BYTES:
        return _PickledTensor(value.numpy())
    # A SharedArray is contiguous, and a layout such as channels last was someone's choice.
    is_reordered = value.ndim > 1 and value.stride(-1) != 1 and not value.is_contiguous()
    return _PickledTensor(SharedArray(value.numpy())) if _uses_shared_pool() and not is_reordered else value


class _PickledTensor:
    """Unpickles as a tensor, from what unpickles as an array."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _uses_shared_pool() -> bool:
    """Whether to send through the pool. It takes descriptors, which torch's other strategy is chosen to spare."""
    return can_share() and get_sharing_strategy() == "file_descriptor"
