"""What the steps on pictures share, and the cast from uint8 to float."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from robowin.media.frames import to_float
from robowin.transforms.base import fits_numpy
from robowin.types import Names, as_names, get_value


@dataclass(frozen=True, kw_only=True)
class PictureStep(ABC):
    """Takes pictures `[..., C, H, W]`, either bare or at the keys `cameras` of a sample."""

    cameras: Names | None = None

    def __call__(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return self.apply_batch(torch.as_tensor(sample)[None])[0]
        batch = self.apply_batch({key: pictures[None] for key, pictures in self._find_pictures(sample).items()})
        return {**sample, **{key: pictures[0] for key, pictures in batch.items()}}

    def apply_batch(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return {**batch, **self._change_cameras(self._find_pictures(batch))}
        if given := self._list_camera_arguments():
            raise ValueError(
                f"{type(self).__name__} got one camera's bare pictures, as image_transforms passes them, so "
                f"{' and '.join(given)} cannot apply. Leave that out, or use the step as an adapter."
            )
        return self._change_cameras({"pictures": torch.as_tensor(batch)})["pictures"]

    @abstractmethod
    def _change_cameras(self, cameras: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the new pictures of each camera's batch."""

    def _list_camera_arguments(self) -> list[str]:
        """List the given arguments that have a meaning only for a whole sample."""
        return [] if self.cameras is None else ["cameras="]

    def _find_pictures(self, sample: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if self.cameras is None:
            raise ValueError(f"{type(self).__name__} needs cameras=, to choose among {list(sample)}.")
        return {key: torch.as_tensor(get_value(sample, key, self)) for key in as_names("cameras", self.cameras)}


@dataclass(frozen=True)
class ToFloat(PictureStep):
    """Cast uint8 pictures to float32 in [0, 1], on any device, to the very values that a dataset gives by default.

    Floats pass through.
    """

    def _change_cameras(self, cameras: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for key, pictures in cameras.items():
            if pictures.dtype != torch.uint8 and not pictures.is_floating_point():
                raise ValueError(f"ToFloat takes uint8 pictures, and {key} is {pictures.dtype}.")
        return {key: cast_to_float(pictures) for key, pictures in cameras.items()}


def cast_to_float(pictures: torch.Tensor) -> torch.Tensor:
    """Divide uint8 `pictures` by 255, with correct rounding. Any others are returned as they are."""
    if pictures.dtype != torch.uint8:
        return pictures
    if fits_numpy(pictures):
        return torch.from_numpy(to_float(pictures.numpy()))
    # Given a plain number, CUDA multiplies by its reciprocal, which is a bit off for half of the levels.
    return pictures / pictures.new_full((), 255, dtype=torch.float32)
