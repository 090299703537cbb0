"""ACT's `images`: the frames of several cameras in one tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from robowin.media.buffers import empty
from robowin.media.camera import Camera
from robowin.media.pixels import to_float
from robowin.transforms.batching import Batch, Sample, Step, run_as_batch
from robowin.windows.planner import Ints, Mask


class Unread(NamedTuple):
    """Frames that are yet to be read, so that they can go straight to their place among `images`."""

    camera: Camera
    rows: Ints


def leave_unread(camera: Any, rows: Ints, is_pad: Mask | None) -> Unread:
    return Unread(camera, rows)


def stacked(parts: Sequence[Any], return_uint8: bool) -> torch.Tensor:
    """`[B, K, 3, H, W]` from each camera's `Unread`, or from tensors that stand in for them."""
    if not isinstance(parts[0], Unread):
        return torch.stack(list(parts), dim=1)
    (_, *size), dtype = parts[0].camera.layout
    as_stored = return_uint8 and dtype == np.uint8
    images = empty((len(parts[0].rows), len(parts), 3, *size), dtype if as_stored else np.float32)
    for position, (camera, rows) in enumerate(parts):
        channels, place = camera.layout.shape[0], images[:, position]
        # Alpha is left out, and grey fills all three channels.
        colour = np.s_[:, : 1 if channels < 3 else 3]
        if not as_stored:
            to_float(camera.take(rows)[colour], out=place)
        elif channels == 3:
            camera.take(rows, out=place)
        else:
            place[...] = camera.take(rows)[colour]
    return torch.from_numpy(images)


def check_alike(cameras: Mapping[str, Camera]) -> None:
    if len(cameras) > 1 and len({(each.layout.shape[1:], each.layout.dtype) for each in cameras.values()}) > 1:
        forms = {name: f"{each.layout.dtype} {list(each.layout.shape)}" for name, each in cameras.items()}
        raise ValueError(
            f"ACT stacks its cameras, and these differ: {forms}. "
            "Open the table with one image_size, or choose other cameras."
        )


@dataclass(frozen=True)
class EachCamera:
    """Apply `transform` to each camera's picture `[C, H, W]` among `images`."""

    transform: Step

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        return {**sample, "images": self.apply_batch({"images": sample["images"][None]})["images"][0]}

    def apply_batch(self, batch: Batch) -> Batch:
        if not batch["images"].numel():
            return batch
        cameras = [run_as_batch([self.transform], pictures) for pictures in batch["images"].unbind(1)]
        return {**batch, "images": cameras[0][:, None] if len(cameras) == 1 else torch.stack(cameras, dim=1)}
