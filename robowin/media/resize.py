"""The resize that runs before the cache, and on the robot."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from robowin.checks import check_count

MAX_SIDE = 16_384

Pictures = TypeVar("Pictures", torch.Tensor, NDArray[Any])


@dataclass(frozen=True)
class Resize:
    """Resize a tensor or array `[..., C, H, W]` to `height` by `width`, keeping its dtype.

    Colour is antialiased bilinear. With `depth`, each pixel copies the nearest one, so that no distance is
    invented at an edge. With `pad`, the picture keeps its aspect ratio and is centred on zeros.
    """

    height: int
    width: int
    pad: bool = False
    depth: bool = False

    def __post_init__(self) -> None:
        for name, side in (("height", self.height), ("width", self.width)):
            check_count(f"The image {name}", side)
            if side > MAX_SIDE:
                raise ValueError(f"The image {name} is {side}, and the limit is {MAX_SIDE}.")

    def __call__(self, pictures: Pictures) -> Pictures:
        if isinstance(pictures, np.ndarray):
            suits_torch = pictures.flags.writeable and min(pictures.strides, default=0) >= 0
            return self(torch.from_numpy(pictures if suits_torch else pictures.copy("K"))).numpy()
        if pictures.ndim < 3:
            raise ValueError(f"Resize takes [..., C, H, W], not shape {list(pictures.shape)}.")
        height, width = self._fitted(*pictures.shape[-2:])
        frames = pictures.reshape(-1, *pictures.shape[-3:])
        if frames.stride(1) == 1:
            frames = frames.contiguous(memory_format=torch.channels_last)
        resized = (_nearest if self.depth else _antialiased)(frames, height, width)
        if (height, width) != (self.height, self.width):
            top, left = (self.height - height) // 2, (self.width - width) // 2
            resized = functional.pad(resized, (left, self.width - width - left, top, self.height - height - top))
        return resized.to(pictures.dtype).reshape(*pictures.shape[:-2], self.height, self.width)

    def _fitted(self, height: int, width: int) -> tuple[int, int]:
        if not self.pad:
            return self.height, self.width
        scale = min(self.height / height, self.width / width)
        return max(round(height * scale), 1), max(round(width * scale), 1)


def _nearest(frames: torch.Tensor, height: int, width: int) -> torch.Tensor:
    exact = frames if frames.is_floating_point() else frames.double()
    return functional.interpolate(exact, (height, width), mode="nearest-exact")


def _antialiased(frames: torch.Tensor, height: int, width: int) -> torch.Tensor:
    if frames.is_floating_point() or (frames.dtype == torch.uint8 and frames.is_cpu):
        return functional.interpolate(frames, (height, width), mode="bilinear", antialias=True)
    return _antialiased(frames.float(), height, width).round_()
