"""Which arrays of numbers are a camera's frames. Tables and live frames follow the same rules."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.media.camera import CameraOptions
from robowin.media.pixels import PICTURE_CHANNELS
from robowin.tables.arrow.kinds import channels_first, is_picture

# Anything smaller is more likely matrices, such as a camera's intrinsics or a stack of poses.
MIN_SIDE = 6


def is_camera(name: str, shape: Sequence[int], options: CameraOptions, named: Collection[str] = ()) -> bool:
    """Whether a column of numbers with cells of this `shape` is a camera, whatever its dtype.

    A depth map always is, and so is a picture that is `named` or a key of `image_size`. One `image_size` for all
    cameras also takes in every array that is shaped like a picture.
    """
    if name in named or name in sized_by_name(options):
        return len(shape) == 2 or is_picture(shape)
    if "depth" in name and _count_channels([*shape, 1] if len(shape) == 2 else shape) == 1:
        return True
    if options.resize(name) is None or not _count_channels(shape[-3:]):
        return False
    if len(shape) > 3:
        raise ValueError(
            f"image_size resizes one picture a frame, [H, W, C] or [C, H, W], and {name!r} is {list(shape)}. "
            "Remove its leading axes, or give image_size by camera, as in {name: (height, width)}."
        )
    return True


def may_be_camera(name: str, options: CameraOptions, named: Collection[str] = ()) -> bool:
    """Whether `is_camera` holds for any shape. Only then is a column's shape worth a read."""
    return name in named or "depth" in name or options.resize(name) is not None


def sized_by_name(options: CameraOptions) -> Collection[str]:
    return options.image_size if isinstance(options.image_size, Mapping) else ()


def check_resizes(options: CameraOptions, pictures: Collection[str], columns: Collection[str]) -> None:
    """Refuse an `image_size` that applies to none of `pictures`, which are those of `columns` that may hold any."""
    if options.image_size and not any(map(options.resize, pictures)):
        raise ValueError(
            f"image_size would resize nothing: it applies to no picture among the columns {list(columns)}. "
            "Leave it out, or name a column of pictures, as in {name: (height, width)}."
        )


def as_frame(cell: NDArray[Any]) -> NDArray[Any]:
    """A raw picture as `[C, H, W]`, in a dtype that can be resized."""
    frame = channels_first(cell)
    if frame.dtype.kind == "f":
        return frame.astype(np.float32, copy=False)
    return frame.astype(frame.dtype.newbyteorder("="), copy=False)


def _count_channels(shape: Sequence[int]) -> int:
    """The channels of a picture of this shape, or 0 if it is none or is too small to tell."""
    if not is_picture(shape):
        return 0
    channels, *sides = (shape[2], *shape[:2]) if shape[2] in PICTURE_CHANNELS else shape
    return channels if min(sides) >= MIN_SIDE else 0
