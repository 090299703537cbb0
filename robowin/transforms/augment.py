"""Random changes to pictures: one draw for each sample and camera, shared by all frames of its window."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, groupby
from numbers import Real
from typing import Any, Protocol

import numpy as np
import torch
from typing_extensions import Self

from robowin.checks import check_count, check_flag
from robowin.io.buffers import empty
from robowin.transforms import opencv_kernels, rng, torch_kernels
from robowin.transforms.base import fits_numpy, stack_lazily
from robowin.transforms.opencv_kernels import Edit, Warp
from robowin.transforms.pictures import PictureStep
from robowin.types import Floats, Names

Range = float | Sequence[float]

# The least, neutral and greatest value of each amount, as torchvision has them.
LIMITS = {
    "brightness": (0.0, 1.0, math.inf),
    "contrast": (0.0, 1.0, math.inf),
    "saturation": (0.0, 1.0, math.inf),
    "hue": (-0.5, 0.0, 0.5),
    "sharpness": (0.0, 1.0, math.inf),
    "degrees": (-math.inf, 0.0, math.inf),
    "scale": (1e-3, 1.0, math.inf),
}
JITTERS = ("brightness", "contrast", "saturation", "hue")
# A transform's draw is this many numbers in [0, 1), so cameras of any size can share it.
DRAW_SIZE = 2 * len(JITTERS)
# The name of an edit whose amount is a function of one sample's pictures `[1, T, C, H, W]`.
CALL = "call"
GRID_STEP = 32
# A bicubic resize or added noise leaves pixels a little outside [0, 1].
OVERSHOOT = 0.5


@dataclass(frozen=True, kw_only=True)
class Augmentation(PictureStep):
    """A random change to pictures, uint8 or in [0, 1]. With `shared`, a sample's cameras all get the same draw."""

    shared: bool = False

    def __post_init__(self) -> None:
        check_flag("shared", self.shared)

    @property
    def can_precede_cast(self) -> bool:
        """Whether it does the same to uint8 pictures as to their floats, but for rounding."""
        return True

    @property
    def _draw_size(self) -> int:
        return DRAW_SIZE

    @abstractmethod
    def _change_batch(self, batch: torch.Tensor, draws: Floats) -> torch.Tensor:
        """Change one camera's `batch [B, ..., C, H, W]` by `draws [B, _draw_size]`, uniform numbers in [0, 1)."""

    def _list_camera_arguments(self) -> list[str]:
        return super()._list_camera_arguments() + (["shared="] if self.shared else [])

    def _change_cameras(self, cameras: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for key, pictures in cameras.items():
            if pictures.ndim < 4:
                raise ValueError(f"{key} must be [..., C, H, W] to be augmented, not {list(pictures.shape[1:])}.")
        first = next(iter(cameras.values()))
        if not first.numel():
            return cameras
        shape = (1 if self.shared else len(cameras), self._draw_size)
        drawn = np.stack([generator.random(shape) for generator in rng.get_generators(len(first))], axis=1)
        return {key: self._change_batch(batch, draws) for (key, batch), draws in zip(cameras.items(), cycle(drawn))}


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
        if self._enlarges:
            opencv_kernels.load_opencv()

    @property
    def _enlarges(self) -> bool:
        return self.resize_to is not None and self.resize_to[0] >= self.size[0] and self.resize_to[1] >= self.size[1]

    def _change_batch(self, batch: torch.Tensor, draws: Floats) -> torch.Tensor:
        height, width = self.size
        spare = np.subtract(batch.shape[-2:], self.size)
        if spare.min() < 0:
            raise ValueError(
                f"size is {tuple(self.size)}, and the pictures are only {tuple(batch.shape[-2:])}. "
                "Choose a smaller crop."
            )
        corners = (draws[:, :2] * (spare + 1)).astype(int).tolist()
        crops = [batch[at, ..., top : top + height, left : left + width] for at, (top, left) in enumerate(corners)]
        if self.resize_to is None:
            return stack_lazily(iter(crops), len(crops))
        if self._enlarges and _suits_opencv(batch):
            result = empty((*batch.shape[:-2], *self.resize_to), batch.numpy().dtype)
            for crop, out in zip(crops, result, strict=True):
                opencv_kernels.enlarge(crop.numpy(), out)
            return torch.from_numpy(result)
        from torchvision.transforms.v2 import functional  # It takes seconds to import.

        return stack_lazily(
            (functional.resize(crop, list(self.resize_to), antialias=True) for crop in crops), len(crops)
        )


class Transform(Protocol):
    """A distribution of edits."""

    def choose_edits(self, draw: Sequence[float]) -> list[Edit]:
        """Turn a draw into the edits of one sample."""


@dataclass(frozen=True, kw_only=True)
class Editing(Augmentation):
    """An augmentation that is a list of edits for each sample."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Now, so that workers inherit it, and no thread is importing it when another forks.
        opencv_kernels.load_opencv()

    @abstractmethod
    def choose_edits(self, draw: Sequence[float]) -> list[Edit]:
        """Turn a draw into the edits of one sample."""

    def _change_batch(self, batch: torch.Tensor, draws: Floats) -> torch.Tensor:
        _check_unit_range(batch, type(self).__name__)
        return apply_edits(batch, [self.choose_edits(draw) for draw in draws.tolist()])


@dataclass(frozen=True)
class ColorJitter(Editing):
    """Adjust brightness, contrast, saturation and hue by random amounts, in a random order.

    As in torchvision, each is `(low, high)`, or a number that says how far to stray from no change.
    """

    brightness: Range = 0.0
    contrast: Range = 0.0
    saturation: Range = 0.0
    hue: Range = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.choose_edits([0.0] * DRAW_SIZE)  # To refuse bad ranges now.

    @cached_property
    def _jitter(self) -> "Jitter":
        return Jitter.parse(**{name: getattr(self, name) for name in JITTERS})

    def choose_edits(self, draw: Sequence[float]) -> list[Edit]:
        return self._jitter.choose_edits(draw)


@dataclass(frozen=True, init=False)
class Augment(Editing):
    """Apply a random subset of six transforms. The defaults are those of LeRobot's `ImageTransforms`.

    Takes pictures `[..., C, H, W]` of 1 or 3 channels, uint8 or floats in [0, 1], on any device, and keeps their shape
    and dtype. A range is `(low, high)`, or a number that says how far to stray from no change.

    Args:
        brightness, contrast, saturation, sharpness: Ranges of factors, of which 1 changes nothing.
        hue: A range of shifts, in turns of the colour wheel, within -0.5 to 0.5.
        degrees, translate, scale: The transform "affine". `translate` is the greatest shift, as shares of the width
            and height. It copies the nearest pixel, and fills with black.
        weights: By name, how likely each transform is to be chosen. One that is not named has 1, and 0 leaves it out.
        max_num_transforms: How many each sample gets, chosen without replacement.
        random_order: Whether they run in the order in which they were chosen, and not in that of the arguments.
        cameras: The keys to change in a sample. Without them, it takes bare pictures.
        shared: Whether a sample's cameras all get the same draw.
    """

    transforms: Mapping[str, Transform]
    weights: Mapping[str, float]
    max_num_transforms: int
    random_order: bool

    def __init__(
        self,
        *,
        brightness: Range = (0.8, 1.2),
        contrast: Range = (0.8, 1.2),
        saturation: Range = (0.5, 1.5),
        hue: Range = (-0.05, 0.05),
        sharpness: Range = (0.5, 1.5),
        degrees: Range = (-5.0, 5.0),
        translate: Sequence[float] = (0.05, 0.05),
        scale: Range = 0.0,
        weights: Mapping[str, float] | None = None,
        max_num_transforms: int = 3,
        random_order: bool = False,
        cameras: Names | None = None,
        shared: bool = False,
    ) -> None:
        super().__init__(cameras=cameras, shared=shared)
        check_count("max_num_transforms", max_num_transforms, least=0)
        check_flag("random_order", random_order)
        vars(self).update(max_num_transforms=max_num_transforms, random_order=random_order)
        transforms: dict[str, Transform] = {
            "brightness": Jitter.parse(brightness=brightness),
            "contrast": Jitter.parse(contrast=contrast),
            "saturation": Jitter.parse(saturation=saturation),
            "hue": Jitter.parse(hue=hue),
            "sharpness": Jitter.parse(sharpness=sharpness),
            "affine": Affine.parse(degrees, translate, scale),
        }
        self._set_transforms(transforms, {} if weights is None else weights)

    @classmethod
    def from_lerobot(cls, config: Any, *, cameras: Names | None = None, shared: bool = False) -> Self:
        """Make the step that draws as `ImageTransforms(config)` does, from LeRobot's `ImageTransformsConfig`.

        LeRobot's own code runs any transform that robowin lacks. As there, nothing changes unless `config.enable`.
        """
        count = config.max_num_transforms if config.enable else 0
        step = cls(max_num_transforms=count, random_order=config.random_order, cameras=cameras, shared=shared)
        used = {name: entry for name, entry in config.tfs.items() if entry.weight > 0}
        transforms = {name: _convert_transform(config, name) for name in used}
        step._set_transforms(transforms, {name: entry.weight for name, entry in used.items()})
        return step

    @property
    def can_precede_cast(self) -> bool:
        # LeRobot's take some arguments, such as `fill`, in the scale of the pixels.
        return not any(isinstance(transform, LeRobotTransform) for transform in self.transforms.values())

    @property
    def _draw_size(self) -> int:
        return len(self.transforms) * (1 + DRAW_SIZE)

    def choose_edits(self, draw: Sequence[float]) -> list[Edit]:
        count = len(self.transforms)
        # Sorting by exponential waiting times is a weighted choice without replacement.
        waits = [-math.log1p(-share) / weight for share, weight in zip(draw, self.weights.values(), strict=False)]
        chosen = sorted(range(count), key=waits.__getitem__)[: self.max_num_transforms]
        transforms = list(self.transforms.values())
        edits = []
        for number in chosen if self.random_order else sorted(chosen):
            start = count + number * DRAW_SIZE
            edits += transforms[number].choose_edits(draw[start : start + DRAW_SIZE])
        return edits

    def _set_transforms(self, transforms: Mapping[str, Transform], weights: Mapping[str, float]) -> None:
        if not isinstance(weights, Mapping) or weights.keys() - transforms.keys():
            raise ValueError(f"weights must map some of {list(transforms)} to numbers, not be {weights!r}.")
        if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights.values()):
            raise ValueError(f"weights must be finite numbers, 0 or more, not {weights!r}.")
        kept = {name: float(weights.get(name, 1)) for name in transforms if weights.get(name, 1)}
        vars(self).update(transforms={name: transforms[name] for name in kept}, weights=kept)


@dataclass(frozen=True)
class Jitter:
    """Up to four adjustments, each by an amount from its range, in a random order."""

    ranges: Mapping[str, tuple[float, float]]

    @classmethod
    def parse(cls, **given: Range | None) -> Self:
        return cls({name: _parse_range(name, 0.0 if value is None else value) for name, value in given.items()})

    def choose_edits(self, draw: Sequence[float]) -> list[Edit]:
        edits = []
        for _, share, name in sorted(zip(draw, draw[len(JITTERS) :], self.ranges, strict=False)):
            low, high = self.ranges[name]
            if not low == high == LIMITS[name][1]:
                edits.append(Edit(name, low + share * (high - low)))
        return edits


@dataclass(frozen=True)
class Affine:
    """A warp, with a range for each of the fields of `Warp`."""

    ranges: Sequence[tuple[float, float]]

    @classmethod
    def parse(cls, degrees: Range, translate: Sequence[float] | None = None, scale: Range | None = None) -> Self:
        shares = (0.0, 0.0) if translate is None else translate
        if not _is_pair(shares) or not all(0 <= share <= 1 for share in shares):
            raise ValueError(f"translate is {translate!r}. Give shares of the width and height, within 0 to 1.")
        turn_and_scale = (_parse_range("degrees", degrees), _parse_range("scale", 0.0 if scale is None else scale))
        return cls((*turn_and_scale, *((-share, share) for share in shares)))

    def choose_edits(self, draw: Sequence[float]) -> list[Edit]:
        amounts = [low + share * (high - low) for share, (low, high) in zip(draw, self.ranges, strict=False)]
        return [Edit("affine", Warp(*amounts))]


@dataclass(frozen=True)
class LeRobotTransform:
    """One of LeRobot's transforms as a `BatchedImageTransforms`, with a generator that is seeded by our draw."""

    module: Any

    def choose_edits(self, draw: Sequence[float]) -> list[Edit]:
        return [Edit(CALL, partial(self._run, int(draw[0] * 2**53)))]

    def _run(self, seed: int, pictures: torch.Tensor) -> torch.Tensor:
        return self.module(pictures, generator=torch.Generator(pictures.device).manual_seed(seed))


def _convert_transform(config: Any, name: str) -> Transform:
    """Make the entry `name` of an `ImageTransformsConfig` into ours, or else wrap LeRobot's."""
    entry = config.tfs[name]
    given = set(entry.kwargs)
    if entry.type == "Identity" and not given:
        return Jitter({})
    if entry.type == "ColorJitter" and given <= set(JITTERS):
        return Jitter.parse(**entry.kwargs)
    if entry.type == "SharpnessJitter" and given == {"sharpness"}:
        return Jitter.parse(**entry.kwargs)
    if entry.type == "RandomAffine" and {"degrees"} <= given <= {"degrees", "translate", "scale"}:
        return Affine.parse(**entry.kwargs)
    from lerobot.transforms import BatchedImageTransforms

    alone = copy.copy(config)
    alone.tfs = {name: entry}
    return LeRobotTransform(BatchedImageTransforms(alone))


def apply_edits(batch: torch.Tensor, edits: Sequence[Sequence[Edit]]) -> torch.Tensor:
    """Return `batch [B, ..., C, H, W]` with `edits[i]` applied in turn to sample `i`."""
    if not any(edits):
        return batch
    if (channels := batch.shape[-3]) not in (1, 3):
        raise ValueError(f"Colours can be adjusted in pictures of 1 or 3 channels, and these have {channels}.")
    if channels == 1:
        edits = [[edit for edit in own if edit.name not in ("saturation", "hue")] for own in edits]
    windows = batch.reshape(len(batch), -1, *batch.shape[-3:])
    if any(edit.name == CALL for own in edits for edit in own):
        edited = stack_lazily(map(_edit_sample, windows, edits), len(batch))
    else:
        edited = _run_kernels(windows, edits)
    return edited.reshape(*batch.shape[:-3], *edited.shape[-3:])


def _edit_sample(window: torch.Tensor, edits: Sequence[Edit]) -> torch.Tensor:
    batch = window[None]
    for is_call, run in groupby(edits, lambda edit: edit.name == CALL):
        if is_call:
            for edit in run:
                batch = edit.amount(batch)
        else:
            batch = _run_kernels(batch, [list(run)])
    return batch[0]


def _run_kernels(windows: torch.Tensor, edits: Sequence[Sequence[Edit]]) -> torch.Tensor:
    if _suits_opencv(windows):
        return torch.from_numpy(opencv_kernels.edit_batch(windows.numpy(), edits))
    return torch_kernels.edit_batch(windows, edits)


def _suits_opencv(pictures: torch.Tensor) -> bool:
    return fits_numpy(pictures) and pictures.dtype in (torch.uint8, torch.float32)


def _parse_range(name: str, given: Any) -> tuple[float, float]:
    least, neutral, most = LIMITS[name]
    ends = (max(neutral - float(given), least), neutral + float(given)) if isinstance(given, Real) else given
    if not (_is_pair(ends) and least <= ends[0] <= ends[1] <= most):
        raise ValueError(f"{name} is {given!r}. Give a number, 0 or more, or (low, high), within {least} to {most}.")
    return float(ends[0]), float(ends[1])


def _is_pair(value: Any) -> bool:
    is_two = isinstance(value, Sequence) and len(value) == 2
    return is_two and all(isinstance(number, Real) and math.isfinite(number) for number in value)


def _check_unit_range(batch: torch.Tensor, step: str) -> None:
    """Refuse floats that the adjustments would clip away. A grid of pixels is looked at, and none on a GPU."""
    if batch.is_floating_point() and fits_numpy(batch):
        grid = batch.numpy()[..., ::GRID_STEP, ::GRID_STEP]
        if grid.min() < -OVERSHOOT or grid.max() > 1 + OVERSHOOT:
            raise ValueError(
                f"{step} takes floats in [0, 1], and these reach from {grid.min():.3g} to {grid.max():.3g}. "
                "Put it before Normalize, divide pixels by 255, and leave depth out of its cameras."
            )
