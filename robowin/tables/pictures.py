"""Raw pictures among columns of numbers: which columns are cameras, and their cells as frames."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.errors import Message, Option
from robowin.media.camera import CameraOptions
from robowin.media.frames import PICTURE_CHANNELS

CAMERA_NAME = re.compile(r"image|rgb|depth", re.IGNORECASE)
CALIBRATION_NAME = re.compile(r"intrinsic|extrinsic|cam2world|matrix", re.IGNORECASE)
# Anything smaller is more likely a matrix, such as a pose or a camera's intrinsics.
MIN_SIDE = 5
# Without a camera's name, anything smaller is more likely poses or keypoints.
MIN_UNNAMED_SIDE = 16


def is_camera(
    name: str, shape: Sequence[int], options: CameraOptions, named: Collection[str] = (), is_uint8: bool = False
) -> bool:
    """Tell whether a column of numbers with cells of this `shape` is a camera.

    A depth map always is, and so is a picture that is `named` or a key of `image_size`. One `image_size` for all
    cameras also takes in every column that looks like pictures, and refuses one with several pictures a frame.
    """
    if name in named or name in list_sized_by_name(options):
        return len(shape) == 2 or is_picture(shape)
    if _is_depth_map(name, shape):
        return True
    if options.resize(name) is None or not _looks_like_picture(name, shape[-3:], is_uint8):
        return False
    if len(shape) > 3:
        size = Option("image_size")
        rule = f" resizes one picture a frame, [H, W, C] or [C, H, W], and {name!r} is {list(shape)}"
        advice = ", which is several pictures a frame. Remove its leading axes, leave it out, or give "
        raise ValueError(Message(size, rule, advice, size, " by camera."))
    return True


def may_be_camera(name: str, options: CameraOptions, named: Collection[str] = ()) -> bool:
    """Tell whether `is_camera` holds for any shape. Only then is a column's shape worth a read."""
    return name in named or "depth" in name or options.resize(name) is not None


def is_picture(cell_shape: Sequence[int]) -> bool:
    """Tell whether a uint8 cell of this shape is a raw frame, `[H, W, C]` or `[C, H, W]`."""
    return len(cell_shape) == 3 and (cell_shape[2] in PICTURE_CHANNELS or cell_shape[0] in PICTURE_CHANNELS)


def list_sized_by_name(options: CameraOptions) -> Collection[str]:
    """Return the columns that `image_size` names, if it is given by camera."""
    return options.image_size if isinstance(options.image_size, Mapping) else ()


def check_resizes(options: CameraOptions, pictures: Collection[str], columns: Collection[str]) -> None:
    """Refuse an `image_size` that applies to none of `pictures`, which are those of `columns` that may hold any."""
    if options.image_size and not any(map(options.resize, pictures)):
        complaint = f" would resize nothing: it applies to no picture among the columns {list(columns)}. "
        advice = "Leave it out, or name a column of pictures, as in {name: (height, width)}."
        raise ValueError(Message(Option("image_size"), complaint, advice))


def channels_first(frame: NDArray[Any]) -> NDArray[Any]:
    """View a raw frame `[H, W]`, `[H, W, C]` or `[C, H, W]` as `[C, H, W]`."""
    if frame.ndim == 3 and frame.shape[2] not in PICTURE_CHANNELS:
        return frame
    return np.atleast_3d(frame).transpose(2, 0, 1)


def as_frame(cell: NDArray[Any]) -> NDArray[Any]:
    """Convert a raw picture to `[C, H, W]`, in a dtype that can be resized."""
    frame = channels_first(cell)
    if frame.dtype.kind == "f":
        return frame.astype(np.float32, copy=False)
    return frame.astype(frame.dtype.newbyteorder("="), copy=False)


def _is_depth_map(name: str, shape: Sequence[int]) -> bool:
    channels, shorter_side = _measure(shape)
    return "depth" in name and channels == 1 and shorter_side >= MIN_SIDE and not CALIBRATION_NAME.search(name)


def _looks_like_picture(name: str, shape: Sequence[int], is_uint8: bool) -> bool:
    channels, shorter_side = _measure(shape)
    if not channels or CALIBRATION_NAME.search(name):
        return False
    if CAMERA_NAME.search(name):
        return shorter_side >= MIN_SIDE or len(shape) == 3
    return shorter_side >= MIN_UNNAMED_SIDE and (len(shape) == 3 or is_uint8)


def _measure(shape: Sequence[int]) -> tuple[int, int]:
    """Return the channels and the shorter side of a picture of this shape, or zeros if it can be none."""
    if len(shape) == 2:
        return 1, min(shape)
    if not is_picture(shape):
        return 0, 0
    return (shape[2], min(shape[:2])) if shape[2] in PICTURE_CHANNELS else (shape[0], min(shape[1:]))
