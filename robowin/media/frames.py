"""What a camera's frames look like, and the `FrameSource` that decodes them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import Message, Option, Problem, Remedy
from robowin.io.buffers import empty
from robowin.types import Ints

MAX_PIXELS = 8192 * 8192
PICTURE_CHANNELS = (1, 3, 4)
# NumPy casts through a buffer, and its default one spills out of the processor's first cache.
CAST_BUFFER_VALUES = 1024
RESIZE_REMEDY = Remedy(
    Message("pass ", Option("image_size"), " to read all frames at one size"), "leave those episodes out"
)

# A frame, as an array [C, H, W] or an array-like that yields its C planes. They may be strided views.
Planes = Iterable[NDArray[Any]]
Bytes = NDArray[np.uint8]


class Layout(NamedTuple):
    """The `(C, H, W)` and dtype of every frame of a camera."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Packing(Protocol):
    """Turns a frame into the bytes of one cache slot and back, exactly. Its repr is part of the cache's key."""

    @property
    def nbytes(self) -> int: ...

    def pack(self, planes: Planes) -> list[NDArray[Any]] | None:
        """Contiguous arrays that make up the slot, or None for a frame that does not fit this packing."""

    def unpack(self, slot: Bytes, frame: NDArray[Any]) -> None:
        """Write the slot's pixels into `frame [C, H, W]`."""


@dataclass(frozen=True)
class PlainPacking:
    """Keeps the frame as it is served."""

    layout: Layout

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def pack(self, planes: Planes) -> list[NDArray[Any]]:
        return [np.ascontiguousarray(plane, self.layout.dtype) for plane in planes]

    def unpack(self, slot: Bytes, frame: NDArray[Any]) -> None:
        frame[...] = slot.view(frame.dtype).reshape(frame.shape)


class DecodeJob(NamedTuple):
    """Wanted `rows` that decode together, such as those in one GOP.

    `list_neighbors()` gives the GOP's other rows, which cost little more to decode. `run(neighbors)` yields
    `(row, frame)` for each of `rows`, and for those of the given neighbors that decode without an error.
    """

    rows: list[int]
    run: Callable[[Collection[int]], Iterator[tuple[int, Planes]]]
    list_neighbors: Callable[[], list[int]] = list


class FrameSource(ABC):
    """One camera's stored frames, by table row. Any thread may read it, and it pickles for workers."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """Found from the data on first use. A frame of another layout raises `DatasetError` when decoded."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """Text that is equal in two processes only if every row has the same frame in both."""

    @abstractmethod
    def jobs(self, rows: list[int]) -> Iterable[DecodeJob]:
        """Divide distinct `rows` among jobs. No frame is fetched until a job runs."""

    @abstractmethod
    def origin(self, row: int) -> tuple[str, int]:
        """The frame's key in a cache: a name for its file's version and how that decodes, and its number there.

        It must not depend on which episodes were chosen.
        """

    @abstractmethod
    def path_of(self, row: int) -> str:
        """The file that holds the row's frame, for messages."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """How the first frame is stored: its `storage` ("video", "image" or "raw"), and details such as `codec`."""

    @property
    def paths(self) -> Sequence[str]:
        """The files that hold nothing but this camera's frames, such as its videos."""
        return ()

    @property
    def packing(self) -> Packing:
        """The form in which a cache keeps the frames."""
        return PlainPacking(self.layout)

    @property
    def is_remote(self) -> bool:
        """Whether `prefetch` does anything."""
        return False

    def prefetch(self, rows: list[int]) -> None:
        """Start fetching the bytes of `rows`, without waiting for them."""
        return None

    def find_gop_starts(self, rows: Ints) -> Ints:
        """For each of `rows`, the first row that decodes together with it. No frame is read, and it may estimate."""
        return rows

    def cells(self, rows: Ints) -> list[Any] | None:
        """The encoded cells at `rows`, or None where frames are not stored one by one."""
        return None

    def damage(self) -> list[Problem]:
        """What is wrong with the stored frames, as far as it shows without decoding them."""
        return []

    def warnings(self) -> list[Problem]:
        """What is odd about the stored frames, though they read right."""
        return []

    def allow_any_size(self) -> Self:
        """This source for a camera that resizes its frames, which may then differ in size from `layout`."""
        return self


def copy_planes(frame: NDArray[Any], planes: Planes) -> None:
    """Copy `planes` into `frame [C, H, W]`."""
    for channel, plane in enumerate(planes):
        frame[channel] = plane


def to_float(pixels: NDArray[Any], out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
    """Eight-bit pixels as float32 in [0, 1]; deeper ones as float32 in their own units."""
    if out is None and pixels.dtype == np.float32:
        return pixels
    out = empty(pixels.shape, np.float32) if out is None else out
    usual_size = np.setbufsize(CAST_BUFFER_VALUES)
    try:
        return np.divide(pixels, np.float32(255 if pixels.dtype == np.uint8 else 1), out=out)
    finally:
        np.setbufsize(usual_size)
