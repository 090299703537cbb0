"""The resize that runs before the frame cache, and on the robot.

Torch is imported on use, so that opening a table does not wait for it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from robowin.checks import check_count
from robowin.media.frames import PICTURE_CHANNELS

if TYPE_CHECKING:
    import torch

MAX_SIDE = 16_384

Pictures = TypeVar("Pictures", "torch.Tensor", NDArray[Any])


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
        import torch

        # An array straight from a camera would otherwise be resized along its width and its colours.
        if pictures.ndim < 3 or (pictures.shape[-1] in PICTURE_CHANNELS and pictures.shape[-3] > max(PICTURE_CHANNELS)):
            raise ValueError(f"Resize takes [..., C, H, W], with channels first, not shape {list(pictures.shape)}.")
        if isinstance(pictures, np.ndarray):
            suits_torch = pictures.flags.writeable and min(pictures.strides) >= 0
            tensor = torch.from_numpy(pictures if suits_torch else pictures.copy("K"))
            return self._resize(tensor).numpy()
        return self._resize(pictures)

    def _resize(self, pictures: "torch.Tensor") -> "torch.Tensor":
        import torch

        frames = pictures.reshape(-1, *pictures.shape[-3:])
        if frames.stride(1) == 1:
            frames = frames.contiguous(memory_format=torch.channels_last)
        height, width = self._fit(*frames.shape[-2:])
        interpolate = _interpolate_nearest if self.depth else _interpolate_antialiased
        resized = interpolate(frames, height, width)
        rows = self.height - height
        columns = self.width - width
        if rows or columns:
            margins = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
            resized = torch.nn.functional.pad(resized, margins)
        return resized.to(pictures.dtype).reshape(*pictures.shape[:-2], self.height, self.width)

    def _fit(self, height: int, width: int) -> tuple[int, int]:
        """The size that a picture of `height` by `width` has before it is padded."""
        if not self.pad:
            return self.height, self.width
        scale = min(self.height / height, self.width / width)
        return max(round(height * scale), 1), max(round(width * scale), 1)


def _interpolate_nearest(frames: "torch.Tensor", height: int, width: int) -> "torch.Tensor":
    import torch

    exact = frames if frames.is_floating_point() else frames.double()
    return torch.nn.functional.interpolate(exact, (height, width), mode="nearest-exact")


def _interpolate_antialiased(frames: "torch.Tensor", height: int, width: int) -> "torch.Tensor":
    """Resize `[N, C, H, W]`, as float32 where torch has no kernel for the dtype on that device."""
    import torch

    if frames.is_cpu:
        has_kernel = frames.dtype in (torch.uint8, torch.float32, torch.float64)
    else:
        has_kernel = frames.is_floating_point()
    if has_kernel:
        return torch.nn.functional.interpolate(frames, (height, width), mode="bilinear", antialias=True)
    resized = _interpolate_antialiased(frames.float(), height, width)
    return resized if frames.is_floating_point() else resized.round_()
