"""A quicker way out of a `DataLoader` worker for small tensors."""

from typing import Any

import torch

from robowin.transforms.batching import fits_numpy

MAX_PIPED_BYTES = 1 << 19


class Parcel(dict[str, Any]):
    """A sample or batch inside a worker. It arrives as a plain dict, and torch's collate keeps its type.

    Torch hands over each tensor through a socket connection of its own, which takes longer than reading a whole
    batch of numbers. Small tensors travel inside this pickle instead.
    """

    def __copy__(self) -> "Parcel":
        return Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([(key, _Piped(value) if _is_small(value) else value) for key, value in self.items()],)


def as_parcel(value: Any) -> Any:
    return Parcel(value) if type(value) is dict else value


class _Piped:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _is_small(value: Any) -> bool:
    return fits_numpy(value) and value.nbytes <= MAX_PIPED_BYTES
