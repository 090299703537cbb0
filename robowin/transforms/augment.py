"""Random changes to pictures: one draw for each sample and camera, shared by all frames of its window."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from numbers import Real
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional

from robowin.checks import check_count, check_flag
from robowin.io.buffers import empty
from robowin.stats.values import Floats
from robowin.transforms import rng
from robowin.transforms.base import fits_numpy, on_one_core, stack_lazily
from robowin.types import Names, as_names, value_at

Range = float | Sequence[float]

# The least, neutral and greatest value that torchvision takes for each adjustment.
_JITTER_LIMITS = {
    "brightness": (0.0, 1.0, np.inf),
    "contrast": (0.0, 1.0, np.inf),
    "saturation": (0.0, 1.0, np.inf),
    "hue": (-0.5, 0.0, 0.5),
}
# A draw is this many numbers in [0, 1), so cameras of any size can share it.
_DRAW_SIZE = 2 * len(_JITTER_LIMITS)
_GRID_STEP = 32
# A bicubic resize or added noise leaves pixels a little outside [0, 1].
_OVERSHOOT = 0.5


# torchvision's colour adjustments, to the bit, chained in one reused buffer.
#
# Called one by one, each casts the picture to float and back through fresh memory, which takes longer than its sums.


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


@dataclass(frozen=True, kw_only=True)
class Augmentation(ABC):
    """Takes pictures `[..., C, H, W]`, uint8 or in [0, 1], either bare or at the keys `cameras` of a sample.

    With `shared`, a sample's cameras all get the same draw.
    """

    cameras: Names | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        check_flag("shared", self.shared)

    @abstractmethod
    def changed(self, pictures: torch.Tensor, draw: Floats) -> torch.Tensor:
        """One sample's pictures under `draw`, which holds uniform numbers in [0, 1)."""

    def __call__(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return self.apply_batch(torch.as_tensor(sample)[None])[0]
        batch = self.apply_batch({key: pictures[None] for key, pictures in self._pictures(sample).items()})
        return {**sample, **{key: pictures[0] for key, pictures in batch.items()}}

    def apply_batch(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            if self.cameras is not None or self.shared:
                raise ValueError(
                    f"{type(self).__name__} got one camera's bare pictures, as image_transforms passes them, so "
                    "cameras= and shared= cannot apply. Leave them out, or use it as an adapter."
                )
            return self._augmented({"pictures": batch})["pictures"]
        return {**batch, **self._augmented(self._pictures(batch))}

    def _pictures(self, sample: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if self.cameras is None:
            raise ValueError(f"{type(self).__name__} needs cameras=, to choose among {list(sample)}.")
        return {key: torch.as_tensor(value_at(sample, key, self)) for key in as_names("cameras", self.cameras)}

    def _augmented(self, cameras: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for key, pictures in cameras.items():
            if pictures.ndim < 4:
                raise ValueError(f"{key} must be [..., C, H, W] to be augmented, not {list(pictures.shape[1:])}.")
        first = next(iter(cameras.values()))
        if not first.numel():
            return cameras
        shape = (1 if self.shared else len(cameras), _DRAW_SIZE)
        drawn = np.stack([generator.random(shape) for generator in rng.get_generators(len(first))], axis=1)
        return {
            key: stack_lazily(map(self.changed, batch, draw), len(batch))
            for (key, batch), draw in zip(cameras.items(), cycle(drawn))
        }


@dataclass(frozen=True)
class RandomCrop(Augmentation):
    """Cut out `size`, as `(height, width)`, at a random place, and resize that to `resize_to` if given."""

    size: Sequence[int]
    resize_to: Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        final_size = self.size if self.resize_to is None else self.resize_to
        for argument, size in (("size", self.size), ("resize_to", final_size)):
            if not isinstance(size, Sequence) or len(size) != 2:
                raise ValueError(f"{argument} takes (height, width), not {size!r}.")
            for side in size:
                check_count(f"Each side of {argument}", side)

    def changed(self, pictures: torch.Tensor, draw: Floats) -> torch.Tensor:
        spare = [side - kept for side, kept in zip(pictures.shape[-2:], self.size, strict=True)]
        if min(spare) < 0:
            raise ValueError(
                f"size is {tuple(self.size)}, and the pictures are only {tuple(pictures.shape[-2:])}. "
                "Choose a smaller crop."
            )
        cut = functional.crop(pictures, int(draw[0] * (spare[0] + 1)), int(draw[1] * (spare[1] + 1)), *self.size)
        return cut if self.resize_to is None else functional.resize(cut, list(self.resize_to), antialias=True)


@dataclass(frozen=True)
class ColorJitter(Augmentation):
    """Adjust brightness, contrast, saturation and hue by random amounts, in a random order.

    As in torchvision, each is `(low, high)`, or a number that says how far to stray from no change.
    """

    brightness: Range = 0.0
    contrast: Range = 0.0
    saturation: Range = 0.0
    hue: Range = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _JITTER_LIMITS:
            self._range(name)

    def changed(self, pictures: torch.Tensor, draw: Floats) -> torch.Tensor:
        _check_unit_range(pictures)
        amounts = {}
        for _, share, name in sorted(zip(*draw.reshape(2, -1).tolist(), _JITTER_LIMITS, strict=True)):
            low, high = self._range(name)
            if not low == high == _JITTER_LIMITS[name][1]:
                amounts[name] = low + share * (high - low)
        return adjusted(pictures, amounts) if amounts else pictures

    def _range(self, name: str) -> Sequence[float]:
        given, (least, neutral, most) = getattr(self, name), _JITTER_LIMITS[name]
        ends = (max(neutral - float(given), least), neutral + float(given)) if isinstance(given, Real) else given
        if not (isinstance(ends, Sequence) and len(ends) == 2 and least <= ends[0] <= ends[1] <= most):
            raise ValueError(
                f"{name} is {given!r}. Give a number, 0 or more, or (low, high), within {least} to {most}."
            )
        return ends


def _check_unit_range(pictures: torch.Tensor) -> None:
    """Refuse floats that the adjustments would clip away. A grid of pixels is looked at, and none on a GPU."""
    if pictures.is_floating_point() and fits_numpy(pictures):
        grid = pictures.numpy()[..., ::_GRID_STEP, ::_GRID_STEP]
        if grid.min() < -_OVERSHOOT or grid.max() > 1 + _OVERSHOOT:
            raise ValueError(
                f"ColorJitter takes floats in [0, 1], and these reach from {grid.min():.3g} to {grid.max():.3g}. "
                "Put it before Normalize, divide pixels by 255, and leave depth out of its cameras."
            )
