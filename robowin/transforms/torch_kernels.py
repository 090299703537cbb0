"""The edits of `opencv_kernels` in torch, for any device and dtype, on a whole batch with an amount for each sample.

The edits are known on the host, so nothing here waits for the device. No kernel is a matrix product or a
convolution, whose precision would depend on autocast and TF32.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from robowin.transforms.opencv_kernels import BOX_SHARE, GREY_WEIGHTS, Edit, Warp, split_hue_shift


def edit_batch(batch: torch.Tensor, edits: Sequence[Sequence[Edit]]) -> torch.Tensor:
    """Return `batch [B, T, C, H, W]` with `edits[i]` applied in turn to sample `i`. Integers are rounded once."""
    levels = batch.to(torch.float64 if batch.dtype == torch.float64 else torch.float32, copy=True)
    white = 1 if batch.is_floating_point() else torch.iinfo(batch.dtype).max
    for name, positions, amounts in _group_edits(edits):
        if len(positions) == len(batch):
            levels = KERNELS[name](levels, amounts, white)
        else:
            chosen = _upload(positions, batch, torch.int64)
            levels.index_copy_(0, chosen, KERNELS[name](levels[chosen], amounts, white))
    return (levels if batch.is_floating_point() else levels.round_()).to(batch.dtype)


def _group_edits(edits: Sequence[Sequence[Edit]]) -> Iterator[tuple[str, list[int], list[Any]]]:
    """Yield a kernel's name, with the samples whose next edit it is and their amounts, until none is left."""
    queues = [deque(own) for own in edits]
    while any(queues):
        # Those with most left to do go first, so that the others join them.
        longest = max(map(len, queues))
        name = Counter(queue[0].name for queue in queues if len(queue) == longest).most_common(1)[0][0]
        positions = [position for position, queue in enumerate(queues) if queue and queue[0].name == name]
        yield name, positions, [queues[position].popleft().amount for position in positions]


def _adjust_brightness(levels: torch.Tensor, factors: list[float], white: int) -> torch.Tensor:
    return (levels * _per_sample(factors, levels)).clamp_(0, white)


def _adjust_contrast(levels: torch.Tensor, factors: list[float], white: int) -> torch.Tensor:
    return _blend(levels, _to_grey(levels.mean((-2, -1), keepdim=True)), factors, white)


def _adjust_saturation(levels: torch.Tensor, factors: list[float], white: int) -> torch.Tensor:
    grey = _to_grey(levels)
    # torchvision rounds the grey of integer pictures down.
    return _blend(levels, grey if white == 1 else grey.floor_(), factors, white)


def _adjust_hue(levels: torch.Tensor, shifts: list[float], white: int) -> torch.Tensor:
    orders, directions, sixths = zip(*map(split_hue_shift, shifts), strict=True)
    samples = torch.arange(len(levels), device=levels.device)[:, None]

    def take_channels(steps: int) -> torch.Tensor:
        channels = (np.array(orders) + steps * np.array(directions)[:, None]) % 3
        return levels.transpose(1, 2)[samples, _upload(channels, levels, torch.int64)].transpose(1, 2)

    own = take_channels(0)
    lead = own - take_channels(1)
    travel = (levels.amax(2, keepdim=True) - levels.amin(2, keepdim=True)) * _per_sample(sixths, levels)
    lowest = own - (travel - lead.relu()).relu()
    highest = own + (travel - (-lead).relu()).relu()
    return take_channels(-1).clamp(lowest, highest).clamp(0, white)


def _adjust_sharpness(levels: torch.Tensor, factors: list[float], white: int) -> torch.Tensor:
    if min(levels.shape[-2:]) <= 2:
        return levels
    inner = levels[..., 1:-1, 1:-1]
    box = torch.nn.functional.avg_pool2d(levels.flatten(0, 1), 3, stride=1).view(inner.shape)
    result = levels.clone()
    result[..., 1:-1, 1:-1] = _blend(inner, box, [1 - (1 - factor) * BOX_SHARE for factor in factors], white)
    return result


def _warp(levels: torch.Tensor, warps: list[Warp], white: int) -> torch.Tensor:
    height, width = levels.shape[-2:]
    matrices = _upload(np.array([warp.find_inverse(height, width) for warp in warps]), levels, levels.dtype)
    per_column, per_row, offset = matrices[..., None, None].unbind(2)
    columns = torch.arange(width, device=levels.device)
    rows = torch.arange(height, device=levels.device)[:, None]
    x, y = (per_column * columns + (per_row * rows + offset)).round_().int().unbind(1)
    is_outside = (x < 0) | (x >= width) | (y < 0) | (y >= height)
    sources = (y * width + x).masked_fill_(is_outside, 0).long().view(len(levels), 1, 1, -1)
    flat = levels.flatten(-2)
    return flat.gather(-1, sources.expand_as(flat)).view(levels.shape).masked_fill(is_outside[:, None, None], 0)


KERNELS: dict[str, Callable[[torch.Tensor, Any, int], torch.Tensor]] = {
    "brightness": _adjust_brightness,
    "contrast": _adjust_contrast,
    "saturation": _adjust_saturation,
    "hue": _adjust_hue,
    "sharpness": _adjust_sharpness,
    "affine": _warp,
}


def _blend(levels: torch.Tensor, other: torch.Tensor, factors: Sequence[float], white: int) -> torch.Tensor:
    return torch.lerp(other, levels, _per_sample(factors, levels)).clamp_(0, white)


def _to_grey(levels: torch.Tensor) -> torch.Tensor:
    if levels.shape[2] == 1:
        return levels
    red, green, blue = levels.split(1, dim=2)
    return (red * GREY_WEIGHTS[0]).add_(green, alpha=GREY_WEIGHTS[1]).add_(blue, alpha=GREY_WEIGHTS[2])


def _per_sample(values: Sequence[float], levels: torch.Tensor) -> torch.Tensor:
    return _upload(values, levels, levels.dtype).view(-1, 1, 1, 1, 1)


def _upload(values: Any, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # A blocking copy would wait for every kernel that is queued, the last training step's among them.
    return torch.tensor(values, dtype=dtype, device="cpu").to(like.device, non_blocking=like.is_cuda)
