"""Decoding one GOP at a time, with decoders that are kept between reads.

Packets go from the file straight to the codec, so there is no demuxer to open, seek or share.
"""

from collections.abc import Collection, Iterator
from itertools import chain, starmap
from typing import Any

import av
from av.video.frame import PictureType

from robowin.errors import DatasetError
from robowin.io.files import SourceFile
from robowin.io.system import after_fork
from robowin.media import nal
from robowin.media.video_index import SELF_CONTAINED_KEYFRAMES, VideoFormat, VideoIndex, make_packet, make_video_error

MAX_IDLE_DECODERS = 32
MAX_IDLE_BYTES = 512 << 20
# About how many frames' worth of memory a codec context holds, in reference frames and tables.
FRAMES_PER_CONTEXT = 7
# Below this, each camera of a sample keeps a decoder of its own, and with it its place in the file.
MIN_IDLE_TO_SHARE = 4
READ_BYTES = 1 << 18


def decode(
    file: SourceFile, index: VideoIndex, gop: range, wanted: Collection[int], episode_start: int, extra: Collection[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield `(number, frame)` for the `wanted` frames of one GOP, in order, and for those of `extra` that decode.

    `episode_start` is the first frame of their episode. Raises `DatasetError` if a wanted frame is damaged.
    """
    decoder = _pool.take(file, index.format)
    first = min(chain(wanted, extra))
    last = max(chain(wanted, extra))
    missing = set(wanted)
    try:
        for number, frame in decoder.decode(file, index, gop, first, episode_start):
            if number in missing or number in extra:
                missing.discard(number)
                yield number, frame
            if number >= last:
                break
    except _FalseKeyframe:
        index.find_keyframes(file)
        yield from decode(file, index, index.find_gop(gop.start), wanted, episode_start, ())
        return
    except (av.FFmpegError, _IncompleteFrame) as error:
        # Damage past the wanted frames is reported when those frames are wanted.
        if missing:
            reason = error.strerror if isinstance(error, av.FFmpegError) else "a frame is incomplete or absent"
            raise decoder.describe_failure(min(missing), reason) from error
        return
    if missing:
        raise decoder.describe_failure(min(missing), "it decodes to nothing")
    _pool.give_back(decoder)


def release_decoders(file: SourceFile) -> None:
    """Free the idle decoders that last read `file`."""
    _pool.release(file)


def find_byte_range(index: VideoIndex, packets: range) -> tuple[int, int]:
    """The `(offset, size)` in the file that spans `packets`."""
    start = index.offsets[packets[0]]
    return start, index.offsets[packets[-1]] + index.sizes[packets[-1]] - start


class _FalseKeyframe(Exception):
    """A file claims that every frame is a keyframe, and this one is not."""


class _IncompleteFrame(Exception):
    """The codec raised nothing, but it left out a frame or marked one as corrupt."""


class _Decoder:
    """A codec context that remembers where it is, so that reading onwards does not start again."""

    def __init__(self, format: VideoFormat) -> None:
        self.format = format
        self.file: SourceFile | None = None
        self._is_strict = True
        # By whether a context is strict, and whether it has been given parameter sets in a packet.
        self._contexts: dict[tuple[bool, bool], Any] = {}
        self._context: Any = None
        self._frame_bytes = 0
        self._frames_ahead = range(0)
        self._packets: Iterator[av.Packet | None] = iter(())
        self._decoded: list[av.VideoFrame] = []

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that it holds."""
        return len(self._contexts) * FRAMES_PER_CONTEXT * self._frame_bytes

    def decode(
        self, file: SourceFile, index: VideoIndex, gop: range, first: int, episode_start: int
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield the frames of `gop` from `first` on. Raises if one before them is absent, as they would be wrong."""
        if file is not self.file or first not in self._frames_ahead:
            self._seek(file, index, gop, episode_start)
        codec = self.format.codec
        if codec == "h264":
            self._frames_ahead = range(first, gop.stop)  # Some of those before it are skipped on purpose.
        # HEVC often has B-frames that need no reordering, so there they prove nothing unless the codec's delay changes.
        forbids_reordering = isinstance(index.frame_of_packet, range) and (
            codec == "h264" or (codec == "hevc" and not index.format.may_reorder)
        )
        while frame := self._decode_next(first):
            number = frame.pts or 0
            if forbids_reordering and frame.pict_type == PictureType.B and self._context.has_b_frames:
                raise make_video_error("the video has B-frames but does not state their order, and needs re-encoding")
            if frame.is_corrupt or number > self._frames_ahead.start:
                raise _IncompleteFrame
            if not self._frame_bytes:
                self._frame_bytes = sum(plane.buffer_size for plane in frame.planes)
            if number == self._frames_ahead.start:
                self._frames_ahead = self._frames_ahead[1:]
                if number >= first:
                    yield number, frame

    def describe_failure(self, frame: int, reason: object) -> DatasetError:
        other_cause = "" if self._is_strict else ", or it has intra refresh in place of keyframes and needs re-encoding"
        return make_video_error(f"a corrupt packet spoils frame {frame} of the video ({reason}){other_cause}")

    def _seek(self, file: SourceFile, index: VideoIndex, gop: range, episode_start: int) -> None:
        """Flush the codec and queue the packets of `gop`, with the parameter sets that they need."""
        payloads = _read_payloads(file, index, gop)
        number, keyframe = next(payloads, (gop.start, memoryview(b"")))
        own_sets = b""
        inherited_sets = b""
        is_closed = False
        if nal.is_length_prefixed(self.format):
            own_sets, is_closed = nal.parse_keyframe(self.format.codec, keyframe)
            if self.format.parameter_set_changes:
                inherited_sets = self.format.find_parameter_sets(index.offsets[index.packets(gop)[0]])
            elif not own_sets:
                inherited_sets = index.read_parameter_sets(file, episode_start)
        if index.claims_all_keyframes and not is_closed and not nal.may_be_keyframe(self.format, bytes(keyframe)):
            raise _FalseKeyframe
        # After an open keyframe, H.264 refers to frames that were never decoded, which is no damage.
        self._is_strict = is_closed or self.format.codec != "h264"
        # A context that has met parameter sets in a packet never goes back to those of the header.
        kind = (self._is_strict, bool(own_sets or inherited_sets))
        if kind not in self._contexts:
            self._contexts[kind] = _create_context(self.format, self._is_strict)
        self._context = self._contexts[kind]
        self._context.flush_buffers()
        head = make_packet(number, inherited_sets + keyframe if inherited_sets else keyframe)
        head.is_keyframe = True
        self._packets = chain([head], starmap(make_packet, payloads), [None])  # None drains a decoder.
        self.file = file
        self._frames_ahead = gop
        self._decoded = []

    def _decode_next(self, first: int) -> av.VideoFrame | None:
        if not self._decoded:
            for packet in self._packets:
                if self.format.codec == "h264" and packet is not None:
                    # Frames that nothing refers to, before the wanted one, need no decoding.
                    self._context.skip_frame = "NONREF" if (packet.pts or 0) < first else "DEFAULT"
                self._decoded = self._context.decode(packet)
                if self._decoded:
                    break
        return self._decoded.pop(0) if self._decoded else None


def _create_context(format: VideoFormat, is_strict: bool) -> Any:
    # Without "explode", H.264 and HEVC paint over most damage and report little of it.
    options = {"err_detect": "explode" if is_strict else "crccheck"}
    if format.decoder == "libdav1d":
        options["max_frame_delay"] = "1"
    context = format.create_context(options)
    context.width = format.width
    context.height = format.height
    context.colorspace = format.colorspace
    context.color_range = format.color_range
    return context


def _read_payloads(file: SourceFile, index: VideoIndex, gop: range) -> Iterator[tuple[int, memoryview]]:
    """Yield the frame number and bytes of each packet of `gop`, reading several packets at a time."""
    packets = index.packets(gop)
    end = sum(find_byte_range(index, packets))
    start = 0
    data = memoryview(b"")
    for position in packets:
        number = index.frame_of_packet[position]
        offset = index.offsets[position]
        size = index.sizes[position]
        # In an open GOP, the frames shown before the keyframe belong to the GOP before.
        if number < gop.start or not size:
            continue
        if not start <= offset <= start + len(data) - size:
            start = offset
            data = memoryview(file.read(offset, max(size, min(end - offset, READ_BYTES))))
            file.verify()
        yield number, data[offset - start : offset - start + size]


class _DecoderPool:
    """Idle decoders with their sizes, the most recently used last.

    It has no lock, because the garbage collector may call `release` in the middle of any method. A decoder belongs to
    whoever pops it, which is atomic.
    """

    def __init__(self) -> None:
        self.idle: dict[_Decoder, int] = {}

    def take(self, file: SourceFile, format: VideoFormat) -> _Decoder:
        """Remove the decoder that last read `file`, or else the stalest that can be shared, or else make one."""
        idle = self.idle.copy()
        fitting = [decoder for decoder in reversed(idle) if decoder.file is file]
        if not fitting and format.codec in SELF_CONTAINED_KEYFRAMES and len(idle) >= MIN_IDLE_TO_SHARE:
            fitting = [decoder for decoder in idle if decoder.format == format]
        for decoder in fitting:
            if self.idle.pop(decoder, None) is not None:
                return decoder
        return _Decoder(format)

    def give_back(self, decoder: _Decoder) -> None:
        """Keep `decoder`, and drop as many of the stalest others as the limits require."""
        idle = self.idle.copy()
        excess_count = len(idle) + 1 - MAX_IDLE_DECODERS
        excess_bytes = sum(idle.values()) + decoder.nbytes - MAX_IDLE_BYTES
        self.idle[decoder] = decoder.nbytes
        for stale, nbytes in idle.items():
            if excess_count <= 0 and excess_bytes <= 0:
                break
            self.idle.pop(stale, None)
            excess_count -= 1
            excess_bytes -= nbytes

    def release(self, file: SourceFile) -> None:
        for decoder in self.idle.copy():
            if decoder.file is file:
                self.idle.pop(decoder, None)


_pool = _DecoderPool()
after_fork(_pool.idle.clear)
