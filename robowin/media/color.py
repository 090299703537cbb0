"""Decoded video frames as RGB planes, by each frame's own color range and matrix, and as YUV in a cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import DTypeLike, NDArray

from robowin.media.frames import Bytes, Planes, copy_planes
from robowin.media.video_index import PYAV_VERSION, VideoFormat

YUV420_FORMATS = ("yuv420p", "yuvj420p")
FAST_PATH_FORMATS = (*YUV420_FORMATS, "yuv422p", "yuvj422p")
MIN_PLANAR_PIXELS = 128 * 128
# For smaller frames, the Python around each conversion costs far more than copying RGB.
MIN_YUV_PIXELS = 300 * 300
TAG_BYTES = 64
# FFmpeg's numbers for an untagged matrix and for the two names of BT.601, which it then assumes.
DEFAULT_MATRICES = (2, 5, 6)
# From version 17, PyAV starts threads for each conversion, and those do not survive a fork.
ONE_THREAD: dict[str, Any] = {"threads": 1} if PYAV_VERSION >= (17, 0) else {}

Converter = Callable[[av.VideoFrame], av.VideoFrame]


@dataclass(slots=True)
class VideoPicture:
    """A decoded frame, which is converted and turned upright only when its planes are asked for."""

    frame: av.VideoFrame
    is_depth: bool
    quarter_turns: int

    def __iter__(self) -> Iterator[Any]:
        if self.is_depth or self.quarter_turns:
            return iter(np.asarray(self))
        return iter(convert_to_rgb(self.frame))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        # Interleaved pixels need no stacking, and resize three times quicker than planes.
        pixels = convert_to_depth(self.frame) if self.is_depth else convert_to_rgb(self.frame, interleaved=True)
        upright = np.asarray(np.rot90(np.asarray(pixels), self.quarter_turns, (1, 2)), dtype)
        return upright.copy() if copy else upright


@dataclass(frozen=True)
class YuvPacking:
    """Caches the codec's own planes, which are half the size of RGB, followed by their color matrix and range."""

    height: int
    width: int

    @staticmethod
    def suits(format: VideoFormat) -> bool:
        is_even = format.height % 2 == format.width % 2 == 0
        is_large = format.height * format.width >= MIN_YUV_PIXELS
        return format.pixel_format in YUV420_FORMATS and is_even and is_large and not format.quarter_turns

    @property
    def nbytes(self) -> int:
        return self._stored_height * self.width * 3 // 2 + TAG_BYTES

    @property
    def _stored_height(self) -> int:
        """PyAV finds the planes in a buffer only if the height is a multiple of 4, so blank lines fill it out."""
        return -(-self.height // 4) * 4

    def pack(self, planes: Planes) -> list[NDArray[Any]] | None:
        if not isinstance(planes, VideoPicture) or planes.quarter_turns:
            return None
        frame = planes.frame
        if frame.format.name not in YUV420_FORMATS:
            return None
        parts = []
        for plane, subsampling in zip(frame.planes, (1, 2, 2), strict=True):
            parts.append(np.ascontiguousarray(_view_plane(plane)))
            if blank_lines := self._stored_height // subsampling - plane.height:
                parts.append(np.zeros((blank_lines, plane.width), np.uint8))
        tags = np.zeros(TAG_BYTES, np.uint8)
        tags[:2] = frame.colorspace, frame.color_range
        return [*parts, tags]

    def unpack(self, slot: Bytes, frame: NDArray[Any]) -> None:
        yuv = av.VideoFrame.from_numpy_buffer(slot[:-TAG_BYTES].reshape(-1, self.width), "yuv420p")
        yuv.colorspace = slot.item(-TAG_BYTES)
        yuv.color_range = slot.item(1 - TAG_BYTES)
        copy_planes(frame, (plane[: self.height] for plane in convert_to_rgb(yuv)))


def convert_to_rgb(frame: av.VideoFrame, interleaved: bool = False) -> Planes:
    """uint8 `[3, H, W]`, exactly as FFmpeg's conversion to `rgb24` gives it; with `interleaved`, a view of that."""
    kind = _FrameKind(frame.format.name, frame.width, frame.height, frame.colorspace, frame.color_range)
    planar = not interleaved and kind.width * kind.height >= MIN_PLANAR_PIXELS and _is_planar_exact(kind)
    takes_fast_path = kind.pixel_format in FAST_PATH_FORMATS and kind.height % 2 == 0 and not frame.interlaced_frame
    if not takes_fast_path and _has_subsampled_chroma(frame):
        frame = _strip_tags(frame)
    idle = _get_idle_converters(kind, planar)
    try:
        convert = idle.pop()
    except IndexError:
        convert = _make_converter(kind, planar)
    converted = convert(frame)
    idle.append(convert)
    return _view_rgb(converted, planar)


def convert_to_depth(frame: av.VideoFrame) -> Planes:
    """uint16 `[1, H, W]`: the values of a 16-bit grey frame, or else twelve-bit codes as LeRobot converts them."""
    if frame.format.name in ("gray16le", "gray16be"):
        stored = ">u2" if frame.format.is_big_endian else "<u2"
        return _view_plane(frame.planes[0], stored).astype(np.uint16, copy=False)[None]
    return _view_plane(frame.reformat(format="gray12le", **ONE_THREAD).planes[0], "<u2")[None]


class _FrameKind(NamedTuple):
    """What a converter is set up for."""

    pixel_format: str
    width: int
    height: int
    matrix: int
    color_range: int


def _view_plane(plane: Any, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """A frame's plane as `[H, W]`, without the padding of its lines."""
    strides = (plane.line_size, np.dtype(dtype).itemsize)
    return np.ndarray((plane.height, plane.width), dtype, plane, 0, strides)


def _view_rgb(converted: av.VideoFrame, planar: bool) -> Planes:
    if planar:
        green, blue, red = converted.planes
        return [_view_plane(red), _view_plane(green), _view_plane(blue)]
    plane: Any = converted.planes[0]
    return np.ndarray((3, plane.height, plane.width), np.uint8, plane, 0, (1, plane.line_size, 3))


def _has_subsampled_chroma(frame: av.VideoFrame) -> bool:
    return frame.format.chroma_width(2) < 2 or frame.format.chroma_height(2) < 2


def _strip_tags(frame: av.VideoFrame) -> av.VideoFrame:
    """Copy the pixels, matrix and range alone. From version 17 PyAV shifts chroma by other tags, unlike torchcodec."""
    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace = frame.colorspace
    copy.color_range = frame.color_range
    planes: Any = zip(copy.planes, frame.planes, strict=True)
    for target, source in planes:
        target_lines = np.frombuffer(target, np.uint8).reshape(target.height, -1)
        source_lines = np.frombuffer(source, np.uint8).reshape(source.height, -1)
        width = min(target_lines.shape[1], source_lines.shape[1])  # Their padding may differ.
        target_lines[:, :width] = source_lines[:, :width]
    return copy


@lru_cache(64)
def _get_idle_converters(kind: _FrameKind, planar: bool) -> list[Converter]:
    """The converters that no thread is using. They are kept, as one is slow to set up."""
    return []


def _make_converter(kind: _FrameKind, planar: bool) -> Converter:
    options = {"format": "gbrp" if planar else "rgb24", "interpolation": Interpolation.BICUBIC, **ONE_THREAD}
    if kind.matrix not in DEFAULT_MATRICES or kind.color_range == ColorRange.JPEG:
        # RGB has no matrix, but PyAV 15 applies the frame's own only when this one differs from it.
        options["dst_colorspace"] = Colorspace.ITU709 if kind.matrix == Colorspace.FCC else Colorspace.FCC
        options["src_color_range"] = kind.color_range
        options["dst_color_range"] = ColorRange.JPEG
    return partial(VideoReformatter().reformat, **options)


@lru_cache(256)
def _is_planar_exact(kind: _FrameKind) -> bool:
    """Try converting straight to planes, on noise. That is five times quicker, but wrong at some widths and depths."""
    noise = av.VideoFrame(kind.width, kind.height, kind.pixel_format)
    noise.colorspace = kind.matrix
    noise.color_range = kind.color_range
    rng = np.random.default_rng(0)
    for plane in noise.planes:
        plane.update(rng.bytes(plane.buffer_size))
    quick, exact = (_view_rgb(_make_converter(kind, planar)(noise), planar) for planar in (True, False))
    return all(map(np.array_equal, quick, exact))
