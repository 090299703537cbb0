"""torchvision's colour adjustments, to the bit, chained in one reused buffer.

Called one by one, each casts the picture to float and back through fresh memory, which takes longer than its sums.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torchvision.transforms.v2 import functional

from robowin.media.buffers import empty
from robowin.transforms.arithmetic import on_one_core
from robowin.transforms.batching import fits_numpy


def adjusted(pictures: torch.Tensor, amounts: Mapping[str, float]) -> torch.Tensor:
    """`pictures [..., C, H, W]` after `adjust_<name>(pictures, amount)` for each of `amounts` in turn."""
    if (channels := pictures.shape[-3]) not in (1, 3):
        raise ValueError(f"Colours can be adjusted in pictures of 1 or 3 channels, and these have {channels}.")
    is_whole = not pictures.is_floating_point()
    white = torch.iinfo(pictures.dtype).max if is_whole else 1
    levels = _float_copy(pictures)
    for name, amount in amounts.items():
        if name == "hue":
            levels.copy_(functional.adjust_hue(levels.to(pictures.dtype), amount))
        elif name != "saturation" or channels == 3:
            _stretch(levels, name, amount, is_whole).clamp_(0, white)
            if is_whole:
                levels.floor_()
    return levels.to(pictures.dtype)


def _stretch(levels: torch.Tensor, name: str, amount: float, is_whole: bool) -> torch.Tensor:
    """Scale the distance from black, from each pixel's grey or from the picture's mean grey, in place."""
    if name == "brightness":
        return levels.mul_(amount)
    grey = functional.rgb_to_grayscale(levels)
    if is_whole:
        grey.floor_()
    if name == "contrast":
        with on_one_core():  # A sum is rounded by how it is divided among threads.
            grey = grey.mean((-3, -2, -1), keepdim=True)
    return levels.mul_(amount).add_(grey, alpha=1 - amount)


def _float_copy(pictures: torch.Tensor) -> torch.Tensor:
    dtype = pictures.dtype if pictures.is_floating_point() else torch.float32
    if dtype == torch.float32 and fits_numpy(pictures):
        return torch.from_numpy(empty(pictures.shape, np.float32)).copy_(pictures)
    return pictures.to(dtype, copy=True)
