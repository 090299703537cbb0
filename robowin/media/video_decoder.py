"""Decoding one group of pictures at a time, with decoders that are kept between reads.

Packets go from the file straight to the codec, so there is no demuxer to open, seek or share.
"""

import threading
from collections.abc import Collection, Iterator
from itertools import chain, starmap
from typing import Any

import av
from av.video.frame import PictureType

from robowin.io.files import SourceFile
from robowin.io.system import after_fork
from robowin.media.nal import has_units, may_be_keyframe, read_keyframe
from robowin.media.video_index import SELF_CONTAINED_KEYFRAMES, BadVideo, VideoFormat, VideoIndex, make_packet

MAX_IDLE_DECODERS = 32
# Below this, each camera of a sample keeps a decoder of its own, and with it its place in the file.
MIN_IDLE_TO_SHARE = 4
READ_BYTES = 1 << 18


class _FalseKeyframe(Exception):
    """A file claims that every frame is a keyframe, and this one is not."""


class _UnstatedOrder(BadVideo):
    """The codec reorders frames, where neither the file's tables nor its first packets said so."""


def decode(
    file: SourceFile, index: VideoIndex, group: range, wanted: Collection[int], opening: int, extra: Collection[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """`(number, frame)` for the `wanted` frames of one group, in order, and for those of `extra` that decode.

    `opening` is the first frame of their episode.
    """
    decoder = _pool.take(file, index.format)
    first = min(chain(wanted, extra))
    last = max(chain(wanted, extra))
    missing = set(wanted)
    try:
        for number, frame in decoder.frames(file, index, group, first, opening):
            if number in missing or number in extra:
                missing.discard(number)
                yield number, frame
            if number >= last:
                break
    except _FalseKeyframe:
        index.find_keyframes(file)
        yield from decode(file, index, index.group(group.start), wanted, opening, ())
        return
    except _UnstatedOrder:
        raise
    except (av.FFmpegError, BadVideo) as error:
        # Damage past the wanted frames is reported when those frames are wanted.
        if missing:
            reason = error.strerror if isinstance(error, av.FFmpegError) else error
            raise decoder.failure(min(missing), reason) from error
        return
    if missing:
        raise decoder.failure(min(missing), "it decodes to nothing")
    _pool.give_back(decoder)


def byte_range(index: VideoIndex, packets: range) -> tuple[int, int]:
    """The `(offset, size)` in the file that spans `packets`."""
    start = index.offsets[packets[0]]
    return start, index.offsets[packets[-1]] + index.sizes[packets[-1]] - start


class _Decoder:
    """A codec context that remembers where it is, so that reading onwards does not start again."""

    def __init__(self, format: VideoFormat) -> None:
        self.format = format
        self.file: SourceFile | None = None
        self._is_strict = True
        self._contexts: dict[tuple[bool, bool], Any] = {}
        self._context: Any = None
        self._ahead = range(0)
        self._packets: Iterator[av.Packet | None] = iter(())
        self._decoded: list[av.VideoFrame] = []

    def frames(
        self, file: SourceFile, index: VideoIndex, group: range, first: int, opening: int
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """The frames of `group` from `first` on. An absent one before them would leave them wrong, so it raises."""
        if file is not self.file or first not in self._ahead:
            self._start(file, index, group, opening)
        if self.format.codec == "h264":
            self._ahead = range(first, group.stop)  # Some of those before it are skipped on purpose.
        # HEVC often has B-frames that need no reordering, so there they prove nothing unless the codec's delay changes.
        forbids_reordering = isinstance(index.frame_of_packet, range) and (
            self.format.codec == "h264" or (self.format.codec == "hevc" and not index.format.may_reorder)
        )
        while frame := self._next_frame(first):
            number = frame.pts or 0
            if forbids_reordering and frame.pict_type == PictureType.B and self._context.has_b_frames:
                raise _UnstatedOrder("the video has B-frames but does not state their order, and needs re-encoding")
            if frame.is_corrupt or number > self._ahead.start:
                raise BadVideo("a frame is incomplete or absent")
            if number == self._ahead.start:
                self._ahead = self._ahead[1:]
                if number >= first:
                    yield number, frame

    def failure(self, frame: int, reason: object) -> BadVideo:
        other_cause = "" if self._is_strict else ", or it has intra refresh in place of keyframes and needs re-encoding"
        return BadVideo(f"a corrupt packet spoils frame {frame} of the video ({reason}){other_cause}")

    def _start(self, file: SourceFile, index: VideoIndex, group: range, opening: int) -> None:
        payloads = _read_payloads(file, index, group)
        number, keyframe = next(payloads, (group.start, memoryview(b"")))
        own_sets = inherited_sets = b""
        is_closed = False
        if has_units(self.format):
            own_sets, is_closed = read_keyframe(self.format.codec, keyframe)
            if self.format.header_sets:
                inherited_sets = self.format.header_sets_at(index.offsets[index.packets(group)[0]])
            elif not own_sets:
                inherited_sets = _opening_sets(file, index, opening)
        if index.claims_all_keyframes and not is_closed and not may_be_keyframe(self.format, bytes(keyframe)):
            raise _FalseKeyframe
        # After an open keyframe, H.264 refers to frames that were never decoded, which is no damage.
        self._is_strict = is_closed or self.format.codec != "h264"
        # A context that has met parameter sets in a packet never goes back to those of the header.
        kind = self._is_strict, bool(own_sets or inherited_sets)
        if kind not in self._contexts:
            self._contexts[kind] = _new_context(self.format, self._is_strict)
        self._context = self._contexts[kind]
        self._context.flush_buffers()
        head = make_packet(number, inherited_sets + keyframe if inherited_sets else keyframe)
        head.is_keyframe = True
        self._packets = chain([head], starmap(make_packet, payloads), [None])  # None drains a decoder.
        self.file, self._ahead, self._decoded = file, group, []

    def _next_frame(self, first: int) -> av.VideoFrame | None:
        if not self._decoded:
            for packet in self._packets:
                if self.format.codec == "h264" and packet is not None:
                    # Frames that nothing refers to, before the wanted one, need no decoding.
                    self._context.skip_frame = "NONREF" if (packet.pts or 0) < first else "DEFAULT"
                self._decoded = self._context.decode(packet)
                if self._decoded:
                    break
        return self._decoded.pop(0) if self._decoded else None


def _new_context(format: VideoFormat, is_strict: bool) -> Any:
    context: Any = av.CodecContext.create(format.decoder, "r")
    # Without "explode", H.264 and HEVC paint over most damage and report little of it.
    options = {"err_detect": "explode" if is_strict else "crccheck"}
    context.options = options | {"max_frame_delay": "1"} if format.decoder == "libdav1d" else options
    context.thread_count = 1
    context.width, context.height = format.width, format.height
    context.colorspace, context.color_range = format.colorspace, format.color_range
    if format.extradata:
        context.extradata = format.extradata
    return context


def _opening_sets(file: SourceFile, index: VideoIndex, opening: int) -> bytes:
    """Where episodes of different settings were joined, only an episode's first keyframe may state its own."""
    if opening not in index.opening_sets:
        first = index.packets(index.group(opening))[0]
        packet = file.read(index.offsets[first], index.sizes[first]) if first else b""
        index.opening_sets[opening] = read_keyframe(index.format.codec, memoryview(packet))[0]
    return index.opening_sets[opening]


def _read_payloads(file: SourceFile, index: VideoIndex, group: range) -> Iterator[tuple[int, memoryview]]:
    """The bytes of the group's packets, with their frames' numbers."""
    packets = index.packets(group)
    end, start, data = sum(byte_range(index, packets)), 0, memoryview(b"")
    for position in packets:
        number, offset, size = index.frame_of_packet[position], index.offsets[position], index.sizes[position]
        # In an open group, the frames shown before the keyframe belong to the group before.
        if number < group.start or not size:
            continue
        if not start <= offset <= start + len(data) - size:
            start, data = offset, memoryview(file.read(offset, max(size, min(end - offset, READ_BYTES))))
            file.verify()
        yield number, data[offset - start : offset - start + size]


class _Pool:
    """Idle decoders, the most recently used last."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Decoder] = []

    def take(self, file: SourceFile, format: VideoFormat) -> _Decoder:
        with self._lock:
            fitting = [decoder for decoder in self._idle if decoder.file is file]
            if not fitting and format.codec in SELF_CONTAINED_KEYFRAMES and len(self._idle) >= MIN_IDLE_TO_SHARE:
                fitting = [decoder for decoder in reversed(self._idle) if decoder.format == format]
            if fitting:
                self._idle.remove(fitting[-1])
                return fitting[-1]
        return _Decoder(format)

    def give_back(self, decoder: _Decoder) -> None:
        with self._lock:
            self._idle.append(decoder)
            del self._idle[:-MAX_IDLE_DECODERS]


_pool = _Pool()
after_fork(_pool.reset)
