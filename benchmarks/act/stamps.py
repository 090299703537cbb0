"""A number drawn along the top of each picture, so that a wrong frame shows even through a lossy codec."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GRID = 16


def stamp(picture: NDArray[np.uint8], number: int) -> None:
    """Paint the low bits of `number` as black and white cells over the top of `picture [H, W, 3]`."""
    height, width, _ = picture.shape
    bits = (number >> (np.arange(width) * GRID // width)) & 1
    picture[: -(-height // GRID)] = bits[:, None] * 255


def thumbnails(pictures: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """`[..., 3, GRID, GRID]`: the pixels of `pictures [..., 3, H, W]` at the centres of the grid's cells."""
    rows, columns = ((2 * np.arange(GRID) + 1) * side // (2 * GRID) for side in pictures.shape[-2:])
    return pictures[..., rows[:, None], columns]


def stamped_numbers(small: NDArray[np.uint8]) -> NDArray[Any]:
    return (small[..., 1, 0, :] > 127) @ (1 << np.arange(GRID))
