"""What is in a video file: its format, and where each frame's packet lies."""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray

from robowin.errors import DatasetError
from robowin.media.pixels import MAX_PIXELS
from robowin.media.video import mp4
from robowin.storage.files import SourceFile
from robowin.windows.planner import Ints

# Other formats, such as playlists, would have FFmpeg open whatever they name.
CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi"}
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless told otherwise. Then the option went.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
MAX_BLOCK_HEADER_BYTES = 32
MAX_KNOWN_FORMATS = 1024
TAIL_BYTES = 1 << 14


class BadVideo(Exception):
    """Why a video cannot be read. Whoever knows its episodes turns this into a `Damage`."""


@dataclass(frozen=True)
class VideoFormat:
    """All that a decoder must know before the first packet."""

    codec: str
    width: int
    height: int
    pixel_format: str
    decoder: str
    extradata: bytes | None
    colorspace: int
    color_range: int
    quarter_turns: int = 0

    @property
    def shown_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.quarter_turns % 2 else (self.height, self.width)


class VideoIndex:
    """Frames are numbered from 0 in presentation order. Those that an edit list hides at the start are below 0.

    The sequences are ranges or narrow arrays, as the indexes of millions of frames stay in memory.
    """

    def __init__(self, format: VideoFormat, packets: mp4.Packets) -> None:
        order = packets.pts.argsort(kind="stable")
        shown = np.flatnonzero(packets.is_shown[order])
        if not len(shown):
            raise BadVideo("the video has no frames")
        if shown[-1] - shown[0] >= len(shown):
            raise BadVideo("the video's edit list hides frames in its middle")
        self.format, self._hidden, self._tick_s = format, int(shown[0]), packets.tick_s
        frames = order.argsort() - self._hidden
        self.offsets, self.sizes = _compact(packets.offsets), _compact(packets.sizes)
        self.frame_of_packet, self._packet_of_rank = _compact(frames), _compact(order)
        self._keyframes = _compact(np.sort(frames[packets.is_key]))
        self._pts = _compact(packets.pts[order[shown]] - packets.pts[order[shown[0]]])
        self.opening_sets: dict[int, bytes] = {}  # The decoder's notes: parameter sets by an episode's first frame.

    def __len__(self) -> int:
        return len(self._pts)

    @property
    def times(self) -> NDArray[np.float64]:
        """Each frame's seconds since the first."""
        return np.asarray(self._pts, dtype=np.float64) * self._tick_s

    def group(self, frame: int) -> range:
        """The frames from the keyframe that `frame` needs up to the next one."""
        after = bisect_right(self._keyframes, frame)
        if not after:
            raise BadVideo(f"no keyframe comes before frame {frame} of the video")
        return range(self._keyframes[after - 1], self._keyframes[after] if after < len(self._keyframes) else len(self))

    def packets(self, frames: range) -> range:
        """The packets that decode `frames`, which begin at a keyframe."""
        own = self._packet_of_rank[frames.start + self._hidden : frames.stop + self._hidden]
        return range(own[0], max(own) + 1)


def announce_index(file: SourceFile) -> None:
    """Have a remote file start fetching the two ends, one of which holds its header."""
    file.prefetch([(0, 16), (max(file.size - TAIL_BYTES, 0), TAIL_BYTES)])


def read_index(file: SourceFile) -> VideoIndex:
    """Raises `BadVideo` for a file that is no whole video."""
    try:
        format, packets = _read(file)
    except DatasetError:
        raise
    except (av.FFmpegError, ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise BadVideo(f"the file is truncated, or is no MP4, Matroska or AVI video ({reason})") from error
    finally:
        file.verify()
    if lost := np.count_nonzero((packets.offsets < 0) | (packets.offsets + packets.sizes > file.size)):
        raise BadVideo(f"the video is truncated: {lost} of its {len(packets.sizes)} frames lie past its end")
    return VideoIndex(format, packets)


@contextmanager
def open_stream(file: SourceFile) -> Iterator[VideoStream]:
    """The file's video stream, through FFmpeg's demuxer."""
    with (
        file.open() as handle,
        av.open(handle, "r", container_options=CONTAINER_OPTIONS, **LENIENT_TAGS) as container,
    ):
        if not container.streams.video:
            raise BadVideo("the file has no video stream")
        yield container.streams.video[0]


# Opening a file in FFmpeg takes milliseconds, and a camera's thousands of files share one description.
_known_formats: dict[bytes, VideoFormat] = {}


def _read(file: SourceFile) -> tuple[VideoFormat, mp4.Packets]:
    if not file.size:
        raise BadVideo("the video file is empty")
    track = mp4.video_track(file)
    if track is None:
        return _probed_format(file), _demuxed_packets(file)
    description = track.description
    format = _known_formats.get(description) or _probed_format(file)
    if len(_known_formats) < MAX_KNOWN_FORMATS:
        _known_formats[description] = format
    return replace(format, quarter_turns=track.quarter_turns), track.packets() or _demuxed_packets(file)


def _probed_format(file: SourceFile) -> VideoFormat:
    with open_stream(file) as stream:
        context = stream.codec_context
        if context is None:
            raise BadVideo("PyAV has no decoder for the video's codec")
        if not 0 < context.width * context.height <= MAX_PIXELS:
            raise BadVideo(f"the video is {context.width}x{context.height}, and the limit is {MAX_PIXELS:,} pixels")
        return VideoFormat(
            context.codec.canonical_name,
            context.width,
            context.height,
            context.pix_fmt or "unknown",
            context.name,
            context.extradata,
            context.colorspace,
            context.color_range,
        )


def _demuxed_packets(file: SourceFile) -> mp4.Packets:
    with open_stream(file) as stream:
        container = cast(InputContainer, stream.container)
        found = [
            (_payload_offset(file, packet), packet.size, packet.pts, packet.is_keyframe, not packet.is_discard)
            for packet in container.demux(stream)
            if packet.size
        ]
        tick_s = float(stream.time_base or 0)
    if any(pts is None for _, _, pts, _, _ in found):
        raise BadVideo("the video's frames have no presentation times")
    offsets, sizes, pts, is_key, is_shown = np.array(found, dtype=np.int64).reshape(-1, 5).T
    return mp4.Packets(offsets, sizes, pts, is_key > 0, is_shown > 0, tick_s)


def _payload_offset(file: SourceFile, packet: av.Packet) -> int:
    # In Matroska, a packet's position is that of a short header before its bytes.
    start = packet.pos or 0
    skipped = file.read(start, min(packet.size + MAX_BLOCK_HEADER_BYTES, file.size - start)).find(bytes(packet))
    if skipped < 0 or packet.is_corrupt:
        raise BadVideo("the video is truncated, or its packets are not stored whole")
    return start + skipped


def _compact(values: Ints) -> Sequence[int]:
    steps = np.diff(values)
    if len(steps) and steps[0] > 0 and (steps == steps[0]).all():
        return range(values[0], values[-1] + 1, steps[0])
    narrowest = np.result_type(np.min_scalar_type(values.min(initial=0)), np.min_scalar_type(values.max(initial=0)))
    return values.astype(narrowest).data
