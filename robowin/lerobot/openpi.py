"""For programs such as openpi, which pass the dataset no options and hide it inside wrappers of their own.

Options come from the environment, and `follow_order` tells the frame cache a stock `DataLoader`'s order.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Sampler, SequentialSampler, Subset

from robowin.datasets.base import BatchedDataset
from robowin.flags import find_camera, parse_cache, parse_image_size
from robowin.loading.nesting import list_datasets
from robowin.loading.sampler import CHUNK_SIZE, IndexFeed
from robowin.loading.sampling import Batching, BatchRequest, SamplerOrder, chunks
from robowin.media.resize import Resize

CACHE_VARIABLE = "ROBOWIN_CACHE"
CAMERAS_VARIABLE = "ROBOWIN_CAMERAS"
IMAGE_SIZE_VARIABLE = "ROBOWIN_IMAGE_SIZE"
# How many wrappers deep a dataset is looked for.
MAX_WRAPPERS = 16


@dataclass(frozen=True)
class OpenpiResize(Resize):
    """Resize with padding to the very pixels of openpi's `ResizeImages`, which then has nothing left to do.

    That is Pillow's bilinear filter, from which torch's differs by a level here and there, with sides rounded down.
    """

    pad: bool = True

    def _resize(self, pictures: torch.Tensor) -> torch.Tensor:
        if self.depth or pictures.dtype != torch.uint8 or pictures.shape[:-2] != (3,):
            return super()._resize(pictures)
        height, width = self._fit(*pictures.shape[-2:])
        top = (self.height - height) // 2
        left = (self.width - width) // 2
        resized = _to_image(pictures.numpy()).resize((width, height), Image.Resampling.BILINEAR)
        padded = np.zeros((3, self.height, self.width), np.uint8)
        padded[:, top : top + height, left : left + width] = np.asarray(resized).transpose(2, 0, 1)
        return torch.from_numpy(padded)

    def _fit(self, height: int, width: int) -> tuple[int, int]:
        if not self.pad:
            return self.height, self.width
        shrink = max(height / self.height, width / self.width)
        return max(int(height / shrink), 1), max(int(width / shrink), 1)


def _to_image(pixels: np.ndarray) -> Image.Image:
    """Turn `pixels [3, H, W]` into an image. Pillow interleaves planes several times as fast as NumPy."""
    if pixels.strides[0] == 1:
        return Image.fromarray(pixels.transpose(1, 2, 0))
    return Image.merge("RGB", [Image.fromarray(plane) for plane in pixels])


def add_environment_options(options: dict[str, Any]) -> dict[str, Any]:
    """Add the `cache` and `image_size` that the environment sets to `options`, unless those have their own."""
    added = {}
    if "cache" not in options and os.environ.get(CACHE_VARIABLE):
        added["cache"] = _parse_variable(CACHE_VARIABLE, parse_cache)
    if "image_size" not in options and os.environ.get(IMAGE_SIZE_VARIABLE):
        added["image_size"] = OpenpiResize(*_parse_variable(IMAGE_SIZE_VARIABLE, parse_image_size))
    return options | added


def list_unwanted_cameras(cameras: Sequence[str]) -> list[str]:
    """List those of `cameras` that the environment leaves out. It may name one by the end of its name."""
    text = os.environ.get(CAMERAS_VARIABLE)
    if not text:
        return []
    names = [] if text == "none" else text.split(",")
    wanted = [find_camera(name.strip(), cameras, CAMERAS_VARIABLE) for name in names]
    return [camera for camera in cameras if camera not in wanted]


def _parse_variable(name: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(os.environ[name])
    except ValueError as error:
        raise ValueError(f"In {name}, {error}") from None


def follow_order(loader: DataLoader[Any]) -> None:
    """Let the frame cache know what a stock `DataLoader` reads next. The loader's order and batches stay the same.

    Call it before the first loop. The dataset may lie inside `Subset`, `ConcatDataset`, and any wrapper that holds it
    as an attribute and has the same length.
    """
    if not isinstance(loader, DataLoader) or type(loader.batch_sampler) is not BatchSampler:
        raise TypeError("follow_order takes a torch DataLoader that has a batch_size, and no batch_sampler of its own.")
    batches = loader.batch_sampler
    dataset = _unwrap(loader.dataset, MAX_WRAPPERS)
    if not _holds_ours(dataset):
        # Not an error, as openpi sends its fake data for debugging through the same loader.
        warnings.warn(f"follow_order finds no robowin dataset in the {type(dataset).__name__}.", stacklevel=2)
    elif not isinstance(batches.sampler, _FollowedSampler):
        batches.sampler = _FollowedSampler(batches.sampler, dataset)


class _FollowedSampler(Sampler[int]):
    """Yields the indices of `sampler`, having drawn them ahead for the cache of `dataset`."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self._sampler = sampler
        self._feed = IndexFeed(dataset)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        requests = map(BatchRequest, chunks(self._sampler, CHUNK_SIZE))
        weight = 0 if isinstance(self._sampler, SequentialSampler) else len(self)
        yield from self._feed.follow(requests, self._peek, weight)

    def _peek(self) -> Iterator[BatchRequest] | None:
        return SamplerOrder(self._sampler, seed=0).peek(Batching(CHUNK_SIZE, drop_last=False), epoch=0)


def _unwrap(data: Any, depth: int) -> Any:
    """Return `data` without users' wrappers. One that moves indices only misleads the cache, and changes no item."""
    if isinstance(data, BatchedDataset) or not depth:
        return data
    if isinstance(data, Subset):
        return Subset(_unwrap(data.dataset, depth - 1), data.indices)
    if isinstance(data, ConcatDataset):
        return ConcatDataset([_unwrap(part, depth - 1) for part in data.datasets])
    for held in getattr(data, "__dict__", {}).values():
        if isinstance(held, Sized) and hasattr(held, "__dict__") and _has_length(held, len(data)):
            inner = _unwrap(held, depth - 1)
            if _holds_ours(inner):
                return inner
    return data


def _has_length(value: Sized, length: int) -> bool:
    try:
        return len(value) == length
    except TypeError:  # A tensor with no axes.
        return False


def _holds_ours(data: Any) -> bool:
    return any(isinstance(dataset, BatchedDataset) for dataset in list_datasets(data))
