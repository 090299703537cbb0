"""Arithmetic for steps that take tensors and arrays alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from robowin.media.buffers import empty
from robowin.transforms.batching import fits_numpy

# Found once, and never on a worker: the search holds the dynamic linker's lock while it waits for the GIL, which
# deadlocks with any thread that imports an extension module meanwhile.
_OPENMP = ThreadpoolController().select(user_api="openmp")


def computed(function: Callable[..., Any], *values: Any) -> Any:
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
