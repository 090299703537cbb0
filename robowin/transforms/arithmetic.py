"""Arithmetic for steps that take tensors and arrays alike."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from robowin.media.buffers import empty


def computed(function: Callable[..., Any], *values: Any) -> Any:
    """`function(*values)`, for a function that works on arrays and tensors. The first value sets the type.

    Plain CPU tensors go through NumPy. On a batch of joints it is quicker than torch, and starts no threads
    to compete with the loader's.
    """
    if isinstance(values[0], np.ndarray | np.generic):
        return function(*map(np.asarray, values))
    first = torch.as_tensor(values[0])
    tensors = [first, *(torch.as_tensor(value, device=first.device) for value in values[1:])]
    if all(map(_is_plain, tensors)):
        return torch.from_numpy(np.asarray(function(*(tensor.numpy() for tensor in tensors))))
    return function(*tensors)


def empty_tensor(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """A tensor with the dtype and device of `like`, in reused memory where that is possible."""
    return torch.from_numpy(empty(shape, like.numpy().dtype)) if _is_plain(like) else like.new_empty(shape)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.requires_grad and tensor.dtype != torch.bfloat16
