"""Indexing a video file: its format, its GOPs, and where each frame's packet lies."""

import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray

from robowin.errors import DatasetError, Problem
from robowin.io.files import SourceFile
from robowin.media import mp4, nal
from robowin.media.frames import MAX_PIXELS
from robowin.types import Ints, Mask

PYAV_VERSION = tuple(map(int, av.__version__.split(".")[:2]))
# Other formats, such as playlists, would have FFmpeg open whatever they name.
CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi"}
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless told otherwise. Then the option went.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if PYAV_VERSION < (19, 0) else {}
# FFmpeg's own decoders are named after their codecs.
CODEC_OF_DECODER = {"libdav1d": "av1", "libaom-av1": "av1", "libvpx": "vp8", "libvpx-vp9": "vp9"}
MAX_BLOCK_HEADER_BYTES = 32
MAX_KNOWN_FORMATS = 1024
TAIL_BYTES = 1 << 14
# Other codecs may remember settings from one file's packets, and apply them to the next file's.
SELF_CONTAINED_KEYFRAMES = {"av1", "vp8", "vp9", "mjpeg"}
ORDER_PROBE_PACKETS = 32
USUAL_REORDER_DELAY = 2
MATROSKA_HEADER_BYTES = 1 << 16
MATROSKA_CLUSTER = b"\x1f\x43\xb6\x75"
# The id of the element ProjectionPoseRoll, and the size of its float.
MATROSKA_POSE_ROLL = re.compile(b"\x76\x75[\x84\x88]")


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
    # Whether the codec may show frames in another order than it decodes them. It makes no difference to a decoder.
    may_reorder: bool = field(default=False, compare=False)
    # Where the header's parameter sets change: the offset in the file from which each applies, and the sets.
    parameter_set_changes: tuple[tuple[int, bytes], ...] = ()

    @property
    def shown_size(self) -> tuple[int, int]:
        """The `(height, width)` after rotation."""
        return (self.width, self.height) if self.quarter_turns % 2 else (self.height, self.width)

    @property
    def pixel_type(self) -> str:
        """The pixel format without its byte order, such as `gray12`."""
        return re.sub(r"[lb]e$", "", self.pixel_format)

    def find_parameter_sets(self, offset: int) -> bytes:
        """Return the parameter sets for the packet at `offset`, in a file whose header has several."""
        after = bisect_right(self.parameter_set_changes, offset, key=lambda change: change[0])
        return self.parameter_set_changes[after - 1][1] if after else b""

    def create_context(self, options: dict[str, str]) -> Any:
        """Create a codec context that decodes this format on the calling thread, with FFmpeg's `options`."""
        context: Any = av.CodecContext.create(self.decoder, "r")
        context.thread_count = 1
        context.options = options
        if self.extradata:
            context.extradata = self.extradata
        return context


class VideoIndex:
    """The packets and keyframes of one file. `offsets`, `sizes` and `frame_of_packet` are in decoding order.

    Frames are numbered from 0 in presentation order. Those that an edit list hides at the start are below 0.
    A list of several edits leaves the numbers alone, and `shown` then has those of the frames that it shows.
    The sequences are ranges or narrow arrays, as the indexes of millions of frames stay in memory.
    """

    def __init__(self, format: VideoFormat, packets: mp4.Packets) -> None:
        order = packets.pts.argsort(kind="stable")
        shown = np.flatnonzero(packets.is_shown[order])
        if not len(shown):
            raise make_video_error("the video has no frames")
        if shown[-1] - shown[0] >= len(shown):
            raise make_video_error("the video's edit list hides frames in its middle")
        self.format = format
        self._hidden = int(shown[0])
        self._tick_s = packets.tick_s
        frames = order.argsort() - self._hidden
        self.offsets = _compact(packets.offsets)
        self.sizes = _compact(packets.sizes)
        self.frame_of_packet = _compact(frames)
        self._packet_of_rank = _compact(order)
        self._keyframes = _compact(np.sort(frames[packets.is_key]))
        self._num_frames = len(shown)
        self.shown = None if packets.timeline is None else frames[packets.timeline.packets]
        pts = packets.pts[order[shown]] if packets.timeline is None else packets.timeline.pts
        if not len(pts):
            raise make_video_error("the video's edit list shows no frames")
        self._pts = _compact(pts - pts[0])
        # An MP4 claims this by having no table of keyframes, which is also how a careless writer leaves it.
        self.claims_all_keyframes = bool(packets.is_key.all())
        self._is_scanned = False
        self._parameter_sets: dict[int, bytes] = {}

    def __len__(self) -> int:
        return self._num_frames

    @property
    def times(self) -> NDArray[np.float64]:
        """Each shown frame's seconds since the first."""
        return np.asarray(self._pts, dtype=np.float64) * self._tick_s

    def find_gop(self, frame: int) -> range:
        """Find the GOP of `frame`: the frames from the keyframe that it needs up to the next one."""
        after = bisect_right(self._keyframes, frame)
        if not after:
            raise make_video_error(f"no keyframe comes before frame {frame} of the video")
        stop = self._keyframes[after] if after < len(self._keyframes) else len(self)
        return range(self._keyframes[after - 1], stop)

    def list_keyframes(self, frames: range) -> Sequence[int]:
        return self._keyframes[bisect_left(self._keyframes, frames.start) : bisect_left(self._keyframes, frames.stop)]

    def packets(self, frames: range) -> range:
        """Find the positions of the packets that decode `frames`, which begin at a keyframe."""
        own = self._packet_of_rank[frames.start + self._hidden : frames.stop + self._hidden]
        return range(own[0], max(own) + 1)

    def read_parameter_sets(self, file: SourceFile, frame: int) -> bytes:
        """Return the parameter sets in the keyframe of `frame`, unless the file's header already has them.

        Where episodes of different settings were joined, only an episode's first keyframe may state its own.
        """
        if frame not in self._parameter_sets:
            first = self.packets(self.find_gop(frame))[0]
            packet = file.read(self.offsets[first], self.sizes[first]) if first else b""
            self._parameter_sets[frame], _ = nal.parse_keyframe(self.format.codec, memoryview(packet))
        return self._parameter_sets[frame]

    def find_keyframes(self, file: SourceFile) -> None:
        """Where the file claims that every frame is a keyframe, keep only those whose packets bear that out."""
        if not self.claims_all_keyframes or self._is_scanned:
            return
        is_key = _scan_keyframes(file, self.format, self.offsets, self.sizes)
        file.verify()
        self._keyframes = _compact(np.sort(np.asarray(self.frame_of_packet)[is_key]))
        self._is_scanned = True


def prefetch_index(file: SourceFile) -> None:
    """Have a remote file start fetching the two ends, one of which holds its header."""
    file.prefetch([(0, 16), (max(file.size - TAIL_BYTES, 0), TAIL_BYTES)])


def read_index(file: SourceFile) -> VideoIndex:
    """Index `file`. Raises `DatasetError` if it is no whole video."""
    try:
        format, packets = _read_tables(file)
        if lost := np.count_nonzero((packets.offsets < 0) | (packets.offsets + packets.sizes > file.size)):
            raise make_video_error(
                f"the video is truncated: {lost} of its {len(packets.sizes)} frames lie past its end"
            )
        packets = _complete_tables(file, format, packets)
    except DatasetError:
        raise
    except (av.FFmpegError, ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise make_video_error(f"the file is truncated, or is no MP4, Matroska or AVI video ({reason})") from error
    finally:
        file.verify()
    return VideoIndex(format, packets)


def make_video_error(cause: str) -> DatasetError:
    """Make the error for a damaged video. The caller that knows the file and its episodes fills them in."""
    return DatasetError(Problem("", (), cause))


def make_packet(number: int, payload: bytes | memoryview) -> Any:
    """Make a packet whose frame will have `number` as its `pts`."""
    packet: Any = av.Packet(len(payload))
    packet.update(payload)
    packet.pts = number
    return packet


@contextmanager
def open_stream(file: SourceFile) -> Iterator[VideoStream]:
    """Open the file's video stream through FFmpeg's demuxer."""
    with (
        file.open() as handle,
        av.open(handle, "r", container_options=CONTAINER_OPTIONS, **LENIENT_TAGS) as container,
    ):
        if not container.streams.video:
            raise make_video_error("the file has no video stream")
        yield container.streams.video[0]


# Opening a file in FFmpeg takes milliseconds, and a camera's thousands of files share one sample entry.
_known_formats: dict[bytes, VideoFormat] = {}


def _read_tables(file: SourceFile) -> tuple[VideoFormat, mp4.Packets]:
    if not file.size:
        raise make_video_error("the video file is empty")
    track = mp4.read_video_track(file)
    if track is None:
        format = replace(_probe_format(file), quarter_turns=_read_matroska_turns(file))
        return format, _demux_packets(file, is_mp4=False)
    entry, *others = track.sample_entries
    format = _known_formats.get(entry) or _probe_format(file)
    if any(other != entry for other in others):
        format = replace(format, parameter_set_changes=_list_parameter_set_changes(format, track))
    elif len(_known_formats) < MAX_KNOWN_FORMATS:
        _known_formats[entry] = format
    packets = track.parse_packets() or _demux_packets(file, is_mp4=True)
    return replace(format, quarter_turns=track.quarter_turns), packets


def _read_matroska_turns(file: SourceFile) -> int:
    """Read a Matroska file's rotation. That takes decoding a frame, so the header is first searched for one."""
    header = file.read(0, min(file.size, MATROSKA_HEADER_BYTES)).partition(MATROSKA_CLUSTER)[0]
    if not MATROSKA_POSE_ROLL.search(header):
        return 0
    if not hasattr(av.VideoFrame, "rotation"):
        raise DatasetError(f"{file.path} is a rotated Matroska video, which needs PyAV 14.2 or newer. Upgrade av.")
    with open_stream(file) as stream:
        stream.codec_context.thread_count = 1
        frame = next(cast(InputContainer, stream.container).decode(stream), None)
        return 0 if frame is None else round(frame.rotation / 90) % 4


def _list_parameter_set_changes(format: VideoFormat, track: mp4.Track) -> tuple[tuple[int, bytes], ...]:
    changes = track.list_header_changes()
    if nal.is_length_prefixed(format):
        return tuple((offset, nal.parse_parameter_sets(format.codec, header)) for offset, header in changes)
    if format.codec not in SELF_CONTAINED_KEYFRAMES:
        raise make_video_error(f"the video changes its {format.codec} settings midway, and needs re-encoding")
    return ()


def _complete_tables(file: SourceFile, format: VideoFormat, packets: mp4.Packets) -> mp4.Packets:
    """Take from the packets themselves what the container leaves out: the keyframes, or the order of B-frames."""
    if not len(packets.pts) or not (format.may_reorder or not packets.is_key.any()):
        return packets
    if packets.is_key.all() or not packets.is_key.any():
        packets = packets._replace(is_key=_scan_keyframes(file, format, packets.offsets, packets.sizes))
    if not format.may_reorder or packets.states_order or (np.diff(packets.pts) < 0).any():
        return packets
    if np.diff(np.flatnonzero(packets.is_key), append=len(packets.pts)).max(initial=0) <= 2:
        # LeRobot's usual GOP of two has no room for a B-frame, unless its keyframes are open.
        last = np.flatnonzero(packets.is_key)[-1:].sum()
        keyframe = file.read(int(packets.offsets[last]), int(packets.sizes[last]))
        if nal.is_length_prefixed(format) and nal.is_closed_keyframe(format.codec, keyframe):
            return packets
        if (np.diff(_find_presentation_order(file, format, packets, ORDER_PROBE_PACKETS)) > 0).all():
            return packets
    return _restore_order(packets, _find_presentation_order(file, format, packets, len(packets.pts)))


def _scan_keyframes(file: SourceFile, format: VideoFormat, offsets: Iterable[int], sizes: Iterable[int]) -> Mask:
    spans = zip(offsets, sizes, strict=True)
    return np.array([nal.may_be_keyframe(format, file.read(int(offset), int(size))) for offset, size in spans])


def _find_presentation_order(file: SourceFile, format: VideoFormat, packets: mp4.Packets, count: int) -> Ints:
    """Decode the first `count` packets, and return their positions in the order in which the frames come out."""
    context = format.create_context({"skip_loop_filter": "all", "skip_idct": "all"})  # The pixels do not matter here.
    order = []
    for position, (offset, size) in enumerate(islice(zip(packets.offsets, packets.sizes, strict=True), count)):
        sets = format.find_parameter_sets(offset) if packets.is_key[position] else b""
        packet = make_packet(position, sets + file.read(int(offset), int(size)))
        order += [frame.pts for frame in context.decode(packet)]
    return np.array(order + [frame.pts for frame in context.decode(None)], dtype=np.int64)


def _restore_order(packets: mp4.Packets, order: Ints) -> mp4.Packets:
    """Reassign the decoding times to the packets in presentation `order`."""
    positions = np.arange(len(packets.pts))
    if np.array_equal(order, positions):
        return packets
    if not np.array_equal(np.sort(order), positions):
        raise make_video_error(
            "the video has B-frames but does not state their order, and not all of its frames decode"
        )
    # FFmpeg starts such a file's clock early by the decoder's delay, and its edit list then hides that many packets.
    delay = max(int((order - positions).max()), USUAL_REORDER_DELAY)
    if packets.timeline is not None or not packets.is_shown[delay:].all():
        raise make_video_error(
            "the video has B-frames but does not state their order, so its edit list cannot be followed"
        )
    return packets._replace(pts=packets.pts[order.argsort()], is_shown=np.ones_like(packets.is_shown))


def _probe_format(file: SourceFile) -> VideoFormat:
    with open_stream(file) as stream:
        context = stream.codec_context
        if context is None:
            raise make_video_error("PyAV has no decoder for the video's codec")
        if not 0 < context.width * context.height <= MAX_PIXELS:
            raise make_video_error(
                f"the video is {context.width}x{context.height}, and the limit is {MAX_PIXELS:,} pixels"
            )
        return VideoFormat(
            CODEC_OF_DECODER.get(context.name, context.name),
            context.width,
            context.height,
            context.pix_fmt or "unknown",
            context.name,
            context.extradata,
            context.colorspace,
            context.color_range,
            may_reorder=bool(context.has_b_frames),
        )


def _demux_packets(file: SourceFile, is_mp4: bool) -> mp4.Packets:
    with open_stream(file) as stream:
        container = cast(InputContainer, stream.container)
        found = []
        pts = []
        dts = []
        for packet in container.demux(stream):
            if packet.size:
                found.append((_find_payload(file, packet), packet.size, packet.is_keyframe, not packet.is_discard))
                pts.append(packet.pts)
                dts.append(packet.dts)
        tick_s = float(stream.time_base or 0)
    # AVI stores only the order of decoding. In Matroska, the times of decoding are FFmpeg's own.
    times = dts if None in pts else pts
    if None in times:
        raise make_video_error("the video's frames have no presentation times")
    offsets, sizes, is_key, is_shown = np.array(found, dtype=np.int64).reshape(-1, 4).T
    states_order = is_mp4 and times != dts
    return mp4.Packets(offsets, sizes, np.array(times, np.int64), is_key > 0, is_shown > 0, tick_s, states_order)


def _find_payload(file: SourceFile, packet: av.Packet) -> int:
    """Find where a packet's bytes start. In Matroska, its position is that of a short header before them."""
    start = packet.pos or 0
    block = file.read(start, min(packet.size + MAX_BLOCK_HEADER_BYTES, file.size - start))
    skipped = block.find(bytes(packet))
    if skipped < 0 or packet.is_corrupt:
        raise make_video_error("the video is truncated, or its packets are not stored whole")
    return start + skipped


def _compact(values: Ints) -> Sequence[int]:
    """Store `values` as a range if they are evenly spaced, or else in the narrowest dtype."""
    steps = np.diff(values)
    if len(steps) and steps[0] > 0 and (steps == steps[0]).all():
        return range(values[0], values[-1] + 1, steps[0])
    narrowest = np.result_type(np.min_scalar_type(values.min(initial=0)), np.min_scalar_type(values.max(initial=0)))
    return values.astype(narrowest).data
