"""Column transforms that turn a window's raw cells into a tensor."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from robowin.checks import check_flag
from robowin.media.frames import to_float
from robowin.media.images import decode_image


def to_tensor(values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A window of numbers, nested lists, arrays or tensors, as a tensor `[T, ...]`.

    Without `dtype`, it is what `torch.as_tensor` infers: float32, int64 or bool for a list.
    """
    tensor = torch.as_tensor(_stack_cells(values), dtype=dtype)
    if tensor.ndim == 0:
        raise ValueError(f"to_tensor takes a window with a time axis, not the scalar {values!r}. Wrap it in a list.")
    return tensor


def images_to_tensor(values: Iterable[bytes], return_uint8: bool = False) -> torch.Tensor:
    """A window of encoded images as an upright tensor `[T, C, H, W]`.

    Eight-bit pixels become float32 in [0, 1], or stay uint8 under `return_uint8`. Deeper ones always become
    float32 in their own units. Grey has one channel, stored alpha is kept, and palette and CMYK become RGB.
    Raises `OSError` for undecodable bytes, and `ValueError` for a window that is empty or uneven.
    """
    check_flag("return_uint8", return_uint8)
    if isinstance(values, bytes) or not isinstance(values, Iterable):
        raise ValueError(f"images_to_tensor takes a list of image bytes, not a lone {type(values).__name__}.")
    frames = [decode_image(_as_bytes(value)) for value in values]
    if not frames:
        raise ValueError("The image window is empty; it must hold at least one frame.")
    shapes = sorted({frame.shape for frame in frames})
    if len(shapes) > 1:
        raise ValueError(f"The frames of a window must have the same shape, and these have {shapes}.")
    keeps_uint8 = return_uint8 and all(frame.dtype == np.uint8 for frame in frames)
    return torch.from_numpy(np.array(frames if keeps_uint8 else [to_float(frame) for frame in frames]))


def _stack_cells(values: Any) -> Any:
    """Stack a list of like arrays or tensors. `as_tensor` converts the first slowly, and refuses the second."""
    if isinstance(values, list | tuple) and len({getattr(value, "shape", None) for value in values}) == 1:
        if all(isinstance(value, torch.Tensor) for value in values):
            return torch.stack(tuple(values))
        if all(isinstance(value, np.ndarray) for value in values):
            return np.stack(values)
    return values


def _as_bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise ValueError(f"An image window must hold encoded image bytes, not {type(value).__name__}.")
    return value if isinstance(value, bytes) else bytes(value)
