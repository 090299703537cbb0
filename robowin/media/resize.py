"""The resize that runs before the cache, and on the robot."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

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
        from robowin.media.resampling import resampled

        # An array straight from a camera would otherwise be resized along its width and its colours.
        if pictures.ndim < 3 or (pictures.shape[-1] in PICTURE_CHANNELS and pictures.shape[-3] > max(PICTURE_CHANNELS)):
            raise ValueError(f"Resize takes [..., C, H, W], with channels first, not shape {list(pictures.shape)}.")
        return resampled(pictures, self._fitted(*pictures.shape[-2:]), (self.height, self.width), self.depth)

    def _fitted(self, height: int, width: int) -> tuple[int, int]:
        if not self.pad:
            return self.height, self.width
        scale = min(self.height / height, self.width / width)
        return max(round(height * scale), 1), max(round(width * scale), 1)
