"""The kernels behind `Resize`. They are apart from it because opening a table should not wait for torch."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional


def resampled(pictures: Any, size: tuple[int, int], canvas: tuple[int, int], is_depth: bool) -> Any:
    """A tensor or array `[..., C, H, W]` at `size`, centred on zeros of the size `canvas`."""
    if isinstance(pictures, np.ndarray):
        suits_torch = pictures.flags.writeable and min(pictures.strides) >= 0
        tensor = torch.from_numpy(pictures if suits_torch else pictures.copy("K"))
        return resampled(tensor, size, canvas, is_depth).numpy()
    frames = pictures.reshape(-1, *pictures.shape[-3:])
    if frames.stride(1) == 1:
        frames = frames.contiguous(memory_format=torch.channels_last)
    resized = (_nearest if is_depth else _antialiased)(frames, *size)
    if size != canvas:
        rows, columns = canvas[0] - size[0], canvas[1] - size[1]
        resized = functional.pad(resized, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
    return resized.to(pictures.dtype).reshape(*pictures.shape[:-2], *canvas)


def _nearest(frames: torch.Tensor, height: int, width: int) -> torch.Tensor:
    exact = frames if frames.is_floating_point() else frames.double()
    return functional.interpolate(exact, (height, width), mode="nearest-exact")


def _antialiased(frames: torch.Tensor, height: int, width: int) -> torch.Tensor:
    if frames.is_floating_point() or (frames.dtype == torch.uint8 and frames.is_cpu):
        return functional.interpolate(frames, (height, width), mode="bilinear", antialias=True)
    return _antialiased(frames.float(), height, width).round_()
