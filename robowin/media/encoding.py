"""Encoding frames as MP4 video, or as lossless images."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange
from numpy.typing import NDArray
from PIL import Image
from typing_extensions import Self

from robowin.checks import check_count
from robowin.io.system import keep_priority


class _Encoder(NamedTuple):
    name: str
    options: dict[str, str]
    default_crf: int
    worst_crf: int


_SVT_AV1 = _Encoder("libsvtav1", {"preset": "12"}, 30, 63)
# The wheels of PyAV 14.0 have only this slower one. Only in realtime mode does it put keyframes where it is told.
_AOM_AV1 = _Encoder("libaom-av1", {"usage": "realtime", "cpu-used": "8", "lag-in-frames": "0"}, 30, 63)
_X265_PARAMETERS = "bframes=0:open-gop=0:cutree=0:log-level=none:frame-threads=1:pools=none"
_ENCODERS = {
    "av1": _SVT_AV1 if _SVT_AV1.name in av.codecs_available else _AOM_AV1,
    # Otherwise its bytes depend on the processor, and at some sizes on memory that it never set.
    "h264": _Encoder("libx264", {"bf": "0", "x264-params": "cpu-independent=1"}, 23, 51),
    "hevc": _Encoder("libx265", {"x265-params": _X265_PARAMETERS}, 23, 51),
}
CODECS = tuple(_ENCODERS)
# Both AV1 encoders can crash the process on smaller pictures, and x265 refuses them.
MIN_SIDE = 64
_MAX_AV1_FPS = 240
_BT601 = 6  # FFmpeg's AVCOL_SPC_SMPTE170M


@dataclass(frozen=True)
class Encoding:
    """How to encode video. The defaults are LeRobot's.

    `codec` is "av1", "h264" or "hevc". A lower `crf` gives a better picture and a larger file; it defaults
    to 30 for AV1 and 23 for the others. Random reads slow down as `keyframe_every` grows.
    """

    codec: str = "av1"
    keyframe_every: int = 2
    crf: int | None = None

    def __post_init__(self) -> None:
        if self.codec not in _ENCODERS:
            raise ValueError(f"codec is {self.codec!r}. Choose from {list(_ENCODERS)}.")
        check_count("keyframe_every", self.keyframe_every)
        if self.crf is not None:
            check_count("crf", self.crf, least=1)
            if self.crf > (worst := _ENCODERS[self.codec].worst_crf):
                raise ValueError(f"crf is {self.crf}, and {self.codec} takes 1 to {worst}.")

    @property
    def is_thread_safe(self) -> bool:
        """Whether a process may run several such encoders at once. SVT-AV1's share tables that each one rewrites."""
        return _ENCODERS[self.codec] is not _SVT_AV1

    def fit_to(self, height: int, width: int, rate: Fraction) -> Self:
        """Return this encoding, or H.264 for the odd or tiny sizes and high rates that its encoder does not take."""
        is_too_fast = self.codec == "av1" and rate > _MAX_AV1_FPS
        if min(height, width) >= MIN_SIDE and height % 2 == width % 2 == 0 and not is_too_fast:
            return self
        return replace(self, codec="h264", crf=self.crf and min(self.crf, _ENCODERS["h264"].worst_crf))


class VideoEncoder:
    """One MP4 file being written at a constant frame rate. Use it in a `with` block.

    Only SVT-AV1 gives the same bytes on any number of threads, so only it uses them, and only if it `may_use_threads`.
    """

    def __init__(
        self, path: Path, height: int, width: int, rate: Fraction, encoding: Encoding, may_use_threads: bool = True
    ) -> None:
        encoding = encoding.fit_to(height, width, rate)
        encoder = _ENCODERS[encoding.codec]
        options = encoder.options | {"g": str(encoding.keyframe_every), "crf": str(encoding.crf or encoder.default_crf)}
        if encoder is _SVT_AV1 and not may_use_threads:
            options["svtav1-params"] = "lp=1"
        self._container = av.open(str(path), "w", options={"movflags": "faststart"})
        stream: Any = self._container.add_stream(encoder.name, rate, options=options)
        context = stream.codec_context
        context.height = height
        context.width = width
        context.pix_fmt = choose_pixel_format(height, width)
        # What PyAV's conversion from RGB produces. Untagged, players guess BT.709 for large pictures.
        context.colorspace = _BT601
        context.color_range = ColorRange.MPEG
        context.bit_rate = 0  # PyAV before 14.2 sets one, which SVT-AV1 refuses beside a CRF.
        context.thread_count = 1
        self._stream = stream
        self._time_base = 1 / rate
        self.num_frames = 0
        self.size_bytes = 0
        with start_quietly():
            self._container.start_encoding()

    def add(self, pixels: NDArray[np.uint8], keyframe: bool = False) -> None:
        """Append a uint8 frame `[3, H, W]`."""
        frame = av.VideoFrame.from_ndarray(_move_channels_last(pixels), format="rgb24")
        frame.pts = self.num_frames
        frame.time_base = self._time_base
        if keyframe:
            frame.pict_type = PictureType.I
        self.num_frames += 1
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            self.size_bytes += packet.size
            self._container.mux(packet)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._container:
            self._encode(None)


@contextmanager
def start_quietly() -> Iterator[None]:
    """Keep an encoder that opens in this block from printing its settings and from raising its threads' priority."""
    os.environ.setdefault("SVT_LOG", "1")
    with keep_priority():
        yield


def choose_pixel_format(height: int, width: int) -> str:
    """Choose YUV 4:2:0, or 4:4:4 for an odd size, which cannot be halved."""
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def encode_image(pixels: NDArray[Any]) -> bytes:
    """Encode a frame `[C, H, W]` without loss: eight bits as PNG, and a deeper single channel as TIFF."""
    file = io.BytesIO()
    if pixels.dtype == np.uint8:
        Image.fromarray(_move_channels_last(pixels)).save(file, "PNG", compress_level=1)
    else:
        plane = pixels[0] if pixels.dtype == np.uint16 else pixels[0].astype(np.float32)
        Image.fromarray(plane).save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def _move_channels_last(pixels: NDArray[Any]) -> NDArray[Any]:
    # Stacking planes is several times quicker than copying a transposed view.
    return pixels[0] if len(pixels) == 1 else np.stack(list(pixels), axis=-1)
