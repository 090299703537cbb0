"""Decoded video frames as RGB planes, by the frame's own colour range and matrix."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import DTypeLike, NDArray

from robowin.media.frames import Planes
from robowin.media.video_index import PYAV_VERSION

Conversion = Callable[[av.VideoFrame], av.VideoFrame]
# Pixel format, width, height, colour matrix and colour range.
Kind = tuple[str, int, int, int, int]

FAST_PATH_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
MIN_PLANAR_PIXELS = 128 * 128
# FFmpeg's numbers for an untagged matrix and for the two names of BT.601, which it then assumes.
DEFAULT_MATRICES = (2, 5, 6)
# From version 17, PyAV starts threads for each conversion, and those do not survive a fork.
ONE_THREAD: dict[str, Any] = {"threads": 1} if PYAV_VERSION >= (17, 0) else {}


def rgb_planes(frame: av.VideoFrame, interleaved: bool = False) -> Planes:
    """uint8 `[3, H, W]`, exactly as FFmpeg's conversion to `rgb24` gives it; on request, a view of just that."""
    kind = (frame.format.name, frame.width, frame.height, frame.colorspace, frame.color_range)
    planar = not interleaved and frame.width * frame.height >= MIN_PLANAR_PIXELS and _planar_is_exact(kind)
    idle = _idle_conversions(kind, planar)
    try:
        convert = idle.pop()
    except IndexError:
        convert = _conversion(kind, planar)
    converted = convert(frame if _ignores_chroma_siting(frame) else _without_chroma_siting(frame))
    idle.append(convert)
    return _planes(converted, planar)


def depth_codes(frame: av.VideoFrame) -> Planes:
    """uint16 `[1, H, W]`: the values of a 16-bit grey frame, or else twelve-bit codes as LeRobot converts them."""
    if frame.format.name in ("gray16le", "gray16be"):
        stored = ">u2" if frame.format.is_big_endian else "<u2"
        return plane_view(frame.planes[0], stored).astype(np.uint16, copy=False)[None]
    return plane_view(frame.reformat(format="gray12le", **ONE_THREAD).planes[0], "<u2")[None]


def plane_view(plane: Any, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """A frame's plane as `[H, W]`, without the padding of its lines."""
    shape, strides = (plane.height, plane.width), (plane.line_size, np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, plane, 0, strides)


def _ignores_chroma_siting(frame: av.VideoFrame) -> bool:
    """Whether the frame has no chroma of half size, or takes FFmpeg's fast path, which repeats each sample."""
    if frame.format.chroma_width(2) == 2 == frame.format.chroma_height(2):
        return True
    return frame.format.name in FAST_PATH_FORMATS and frame.height % 2 == 0 and not frame.interlaced_frame


def _without_chroma_siting(frame: av.VideoFrame) -> av.VideoFrame:
    """A copy of the pixels. From version 17 PyAV shifts chroma by the frame's tags, and torchcodec does not."""
    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace = frame.colorspace
    copy.color_range = frame.color_range
    for target, source in zip(copy.planes, frame.planes, strict=True):
        # The padding of their lines may differ.
        target_lines = np.frombuffer(target, np.uint8).reshape(target.height, -1)
        source_lines = np.frombuffer(source, np.uint8).reshape(source.height, -1)
        width = min(target_lines.shape[1], source_lines.shape[1])
        target_lines[:, :width] = source_lines[:, :width]
    return copy


def _planes(converted: av.VideoFrame, planar: bool) -> Planes:
    if planar:
        green, blue, red = converted.planes
        return [plane_view(red), plane_view(green), plane_view(blue)]
    plane: Any = converted.planes[0]
    return np.ndarray((3, plane.height, plane.width), np.uint8, plane, 0, (1, plane.line_size, 3))


@lru_cache(64)
def _idle_conversions(kind: Kind, planar: bool) -> list[Conversion]:
    """A conversion is slow to set up, and serves one thread at a time."""
    return []


def _conversion(kind: Kind, planar: bool) -> Conversion:
    *_, matrix, color_range = kind
    options = {"format": "gbrp" if planar else "rgb24", "interpolation": Interpolation.BICUBIC, **ONE_THREAD}
    if matrix not in DEFAULT_MATRICES or color_range == ColorRange.JPEG:
        # RGB has no matrix, but PyAV 15 applies the frame's own only when this one differs from it.
        options["dst_colorspace"] = Colorspace.ITU709 if matrix == Colorspace.FCC else Colorspace.FCC
        options["src_color_range"], options["dst_color_range"] = color_range, ColorRange.JPEG
    return partial(VideoReformatter().reformat, **options)


@lru_cache(256)
def _planar_is_exact(kind: Kind) -> bool:
    """Converting straight to planes is five times quicker, but FFmpeg gets it wrong at some widths and depths."""
    pixel_format, width, height, matrix, color_range = kind
    noise, random = av.VideoFrame(width, height, pixel_format), np.random.default_rng(0)
    noise.colorspace, noise.color_range = matrix, color_range
    for plane in noise.planes:
        plane.update(random.bytes(plane.buffer_size))
    quick, sure = (_planes(_conversion(kind, planar)(noise), planar) for planar in (True, False))
    return all(map(np.array_equal, quick, sure))
