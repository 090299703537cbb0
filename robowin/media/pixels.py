"""What a picture may be, and pixels as the floats that policies take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.media.buffers import empty

MAX_PIXELS = 8192 * 8192
PICTURE_CHANNELS = (1, 3, 4)
# NumPy casts through a buffer, and its default one spills out of the processor's first cache.
CAST_BUFFER_VALUES = 1024


def to_float(pixels: NDArray[Any], out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
    """Eight-bit pixels as float32 in [0, 1]; deeper ones as float32 in their own units."""
    if out is None and pixels.dtype == np.float32:
        return pixels
    out = empty(pixels.shape, np.float32) if out is None else out
    with np.errstate():  # It also bounds the effect of setbufsize.
        np.setbufsize(CAST_BUFFER_VALUES)
        return np.divide(pixels, np.float32(255 if pixels.dtype == np.uint8 else 1), out=out)
