"""A frame as the bytes of one cache slot, and back, exactly."""

from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from robowin.media.color import plane_view, rgb_planes
from robowin.media.frames import FrameSource, Layout, Planes, copy_planes
from robowin.media.video_source import VideoPicture, VideoSource

Bytes = NDArray[np.uint8]

YUV420 = ("yuv420p", "yuvj420p")
# For smaller frames, the Python around each conversion costs far more than copying RGB.
MIN_YUV_PIXELS = 300 * 300
TAG_BYTES = 64


@dataclass(frozen=True)
class PlainPacking:
    """The frame as it is served."""

    layout: Layout

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def pack(self, planes: Planes) -> list[NDArray[Any]]:
        return [np.ascontiguousarray(plane, self.layout.dtype) for plane in planes]

    def unpack(self, slot: Bytes, frame: NDArray[Any]) -> None:
        frame[...] = slot.view(frame.dtype).reshape(frame.shape)


@dataclass(frozen=True)
class YuvPacking:
    """The codec's own planes, half the size of RGB, followed by their colour matrix and range."""

    height: int
    width: int

    @property
    def nbytes(self) -> int:
        return self._stored_height * self.width * 3 // 2 + TAG_BYTES

    @property
    def _stored_height(self) -> int:
        """PyAV finds the planes in a buffer only if the height is a multiple of 4, so blank lines fill it out."""
        return -(-self.height // 4) * 4

    def pack(self, planes: Planes) -> list[NDArray[Any]] | None:
        """None for a frame in another form than the camera's first, which then stays uncached."""
        if not isinstance(planes, VideoPicture) or planes.quarter_turns or planes.frame.format.name not in YUV420:
            return None
        tags = np.zeros(TAG_BYTES, np.uint8)
        tags[:2] = planes.frame.colorspace, planes.frame.color_range
        parts = []
        for plane, shrink in zip(planes.frame.planes, (1, 2, 2), strict=True):
            parts.append(np.ascontiguousarray(plane_view(plane)))
            if spare_lines := self._stored_height // shrink - plane.height:
                parts.append(np.zeros((spare_lines, plane.width), np.uint8))
        return [*parts, tags]

    def unpack(self, slot: Bytes, frame: NDArray[Any]) -> None:
        yuv = av.VideoFrame.from_numpy_buffer(slot[:-TAG_BYTES].reshape(-1, self.width), "yuv420p")
        yuv.colorspace, yuv.color_range = slot.item(-TAG_BYTES), slot.item(1 - TAG_BYTES)
        copy_planes(frame, (plane[: self.height] for plane in rgb_planes(yuv)))


Packing = PlainPacking | YuvPacking


def packing_for(source: FrameSource) -> Packing:
    if isinstance(source, VideoSource) and not source.is_depth:
        format = source.format
        is_even = format.height % 2 == format.width % 2 == 0
        is_large = format.height * format.width >= MIN_YUV_PIXELS
        if format.pixel_format in YUV420 and is_even and is_large and not format.quarter_turns:
            return YuvPacking(format.height, format.width)
    return PlainPacking(source.layout)
