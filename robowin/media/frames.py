"""What a camera's storage must offer: decoded frames for rows."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from robowin.io.buffers import empty
from robowin.types import Ints

# A frame, as an array [C, H, W] or an array-like that yields its C planes. They may be strided views.
Planes = Iterable[NDArray[Any]]

RESIZE_REMEDY = "Pass image_size=(height, width) to read all frames at one size, or leave those episodes out."
MAX_PIXELS = 8192 * 8192
PICTURE_CHANNELS = (1, 3, 4)
# NumPy casts through a buffer, and its default one spills out of the processor's first cache.
CAST_BUFFER_VALUES = 1024


class Layout(NamedTuple):
    """The `(C, H, W)` and dtype of every frame of a camera."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class DecodeJob(NamedTuple):
    """Rows that are cheapest to decode together.

    `run(neighbours)` yields `(row, frame)` for each; if asked, also for other rows that come at little cost.
    """

    rows: list[int]
    run: Callable[[bool], Iterator[tuple[int, Planes]]]


class FrameSource(Protocol):
    """One camera's stored frames. Any thread may read it, and it pickles for workers."""

    def __len__(self) -> int:
        """The number of rows."""

    @property
    def layout(self) -> Layout:
        """Found from the data on first use. A frame of another layout raises `DatasetError` when decoded."""

    def jobs(self, rows: list[int]) -> Iterable[DecodeJob]:
        """Divide distinct `rows` among jobs."""

    def origin(self, row: int) -> tuple[str, int]:
        """A name for the version of the file behind `row` and for how it decodes, and the frame's number there.

        It keys the disk cache, so it must not depend on which episodes were chosen.
        """

    def cells(self, rows: Ints) -> list[Any] | None:
        """The encoded cells at `rows`, or None where frames are not stored one by one."""


def copy_planes(frame: NDArray[Any], planes: Planes) -> None:
    """Copy `planes` into `frame [C, H, W]`."""
    for channel, plane in enumerate(planes):
        frame[channel] = plane


def to_float(pixels: NDArray[Any], out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
    """Eight-bit pixels as float32 in [0, 1]; deeper ones as float32 in their own units."""
    if out is None and pixels.dtype == np.float32:
        return pixels
    out = empty(pixels.shape, np.float32) if out is None else out
    with np.errstate():  # It also bounds the effect of setbufsize.
        np.setbufsize(CAST_BUFFER_VALUES)
        return np.divide(pixels, np.float32(255 if pixels.dtype == np.uint8 else 1), out=out)
