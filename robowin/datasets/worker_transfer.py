"""A quicker way out of a `DataLoader` worker for samples and batches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import get_sharing_strategy

from robowin.io.buffers import Loan, can_lend, lendable
from robowin.transforms.base import fits_numpy

MAX_PIPED_BYTES = 1 << 19

Collators = Mapping[Any, Callable[..., Any]]


class Parcel(dict[str, Any]):
    """A sample or batch inside a worker. It arrives as a plain dict.

    Torch hands over each tensor in new shared memory and through a socket connection of its own, which takes
    longer than reading it. Here small tensors travel inside the pickle, and large ones are lent.
    """

    def __copy__(self) -> "Parcel":
        """A `DataLoader` that makes no batches copies each sample."""
        return Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a user's own pickles. A worker's queue takes `_sent`."""
        return dict, (dict(self),)


def as_parcel(value: Any) -> Any:
    """A dict as a `Parcel`, and anything else as it is. Call it only inside a worker."""
    _register()
    return Parcel(value) if type(value) is dict else value


@cache
def _register() -> None:
    """Teach this worker's queue and its `default_collate` about parcels. The parent process is left alone."""
    ForkingPickler.register(Parcel, _sent)
    # torch documents this table, but keeps it in a private module. Without it, collating is only slower.
    with suppress(ImportError):
        from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

        default_collate_fn_map[Parcel] = partial(_collated, collate, collate_tensor_fn)


def _collated(
    collate: Callable[..., Any],
    stock_stack: Callable[..., Any],
    samples: Sequence[Parcel],
    *,
    collate_fn_map: Collators,
) -> Parcel:
    collators = dict(collate_fn_map)
    if collators[torch.Tensor] is stock_stack:
        collators[torch.Tensor] = partial(_stacked, stock_stack)
    return Parcel({key: collate([each[key] for each in samples], collate_fn_map=collators) for key in samples[0]})


def _stacked(
    stock_stack: Callable[..., Any], tensors: list[torch.Tensor], *, collate_fn_map: Collators
) -> torch.Tensor:
    first = tensors[0]
    if fits_numpy(first) and first.nbytes * len(tensors) <= MAX_PIPED_BYTES:
        return torch.stack(tensors)
    if fits_numpy(first) and _lends():
        return torch.stack(tensors, out=torch.from_numpy(lendable((len(tensors), *first.shape), first.numpy().dtype)))
    return stock_stack(tensors)


def _sent(parcel: Parcel) -> tuple[Any, ...]:
    return dict, ([(key, _for_sending(value)) for key, value in parcel.items()],)


def _for_sending(value: Any) -> Any:
    if not fits_numpy(value):
        return value
    if value.nbytes <= MAX_PIPED_BYTES:
        return _Tensor(value.numpy())
    # A loan is contiguous, and a layout such as channels last was someone's choice.
    is_reordered = value.ndim > 1 and value.stride(-1) != 1 and not value.is_contiguous()
    return _Tensor(Loan(value.numpy())) if _lends() and not is_reordered else value


class _Tensor:
    """Unpickles as a tensor, from what unpickles as an array."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _lends() -> bool:
    """People choose torch's other strategy to spare descriptors, and a loan takes one."""
    return can_lend() and get_sharing_strategy() == "file_descriptor"
