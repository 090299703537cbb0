"""Decoded pixels as the floats that policies take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.media.buffers import empty


def to_float(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Eight-bit pixels as float32 in [0, 1]; deeper ones as float32 in their own units."""
    if pixels.dtype != np.uint8:
        return pixels.astype(np.float32, copy=False)
    return np.divide(pixels, np.float32(255), out=empty(pixels.shape, np.float32))
