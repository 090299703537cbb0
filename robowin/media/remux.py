"""Remuxing: joining segments of videos into a new MP4 by copying their packets, so that no pixel changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.stream import VideoStream

from robowin.io.files import SourceFile
from robowin.media import nal
from robowin.media.encoding import MIN_SIDE, start_quietly
from robowin.media.video_index import CODEC_OF_DECODER, PYAV_VERSION, VideoFormat, VideoIndex, make_packet, open_stream
from robowin.types import Ints, Mask

MP4_CODECS = ("av1", "h264", "hevc", "mpeg4", "vp9")
# FFmpeg's MP4 muxer doubles a frame rate's numerator until a second has this many ticks.
MIN_TIMESCALE = 10_000
STREAM_PARAMETERS = ("width", "height", "pix_fmt", "colorspace", "color_range", "color_primaries", "color_trc")


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive `frames` of one file. Copying them also copies the few others that they are decoded from."""

    file: SourceFile
    index: VideoIndex
    frames: range
    # How many frames before its target the reader of the copy seeks.
    seek_margin: int = 0

    @cached_property
    def packets(self) -> Ints:
        """The positions of the packets to copy, from a keyframe on."""
        keyframe = self.frames.start - self.lead_in
        span = self.index.packets(range(keyframe, self.frames.stop))
        numbers = np.asarray(self.index.frame_of_packet[span.start : span.stop])
        # In an open GOP, the frames shown before the keyframe need the GOP before.
        return span.start + np.flatnonzero(numbers >= keyframe)

    @property
    def lead_in(self) -> int:
        """How many copied frames come before the wanted ones."""
        return self.frames.start - self.index.find_gop(self.frames.start).start

    @cached_property
    def offsets(self) -> Ints:
        return self._take(self.index.offsets)

    @cached_property
    def sizes(self) -> Ints:
        return self._take(self.index.sizes)

    @property
    def size_bytes(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def composition_offsets(self) -> Ints:
        """How many places later each of `packets` is shown than decoded."""
        return np.argsort(np.argsort(self._frame_numbers)) - np.arange(len(self.packets))

    @property
    def is_seekable(self) -> Mask:
        """Which of `packets` to mark as keyframes.

        FFmpeg seeks in decoding order, and so overshoots the frames that an open GOP shows before its
        keyframe. Without the mark, it starts from an earlier one and finds them.
        """
        return self._is_key & (self.composition_offsets <= self.seek_margin)

    @property
    def loses_keyframes(self) -> bool:
        return bool((self._is_key & ~self.is_seekable).any())

    def can_follow(self, other: "Segment") -> bool:
        """Whether a decoder can go straight on from the end of `other`."""
        format = self.index.format
        return format == other.index.format and nal.is_closed_keyframe(format.codec, self.read_packet(self.packets[0]))

    @cached_property
    def has_own_settings(self) -> bool:
        """Whether it starts with other parameter sets than its file's header, as after a join of unlike videos."""
        format = self.index.format
        sets = self._read_parameter_sets(self.packets[0])
        return bool(sets) and sets not in nal.parse_parameter_sets(format.codec, format.extradata or b"")

    @property
    def repeats_settings(self) -> bool:
        """Whether its last keyframe states parameter sets, which is taken to mean that every one does."""
        return bool(self._read_parameter_sets(self.packets[self._is_key][-1]))

    def read_packet(self, position: int) -> bytes:
        return self.file.read(self.index.offsets[position], self.index.sizes[position])

    def _read_parameter_sets(self, position: int) -> bytes:
        if not nal.is_length_prefixed(self.index.format):
            return b""
        return nal.parse_keyframe(self.index.format.codec, memoryview(self.read_packet(position)))[0]

    @cached_property
    def _frame_numbers(self) -> Ints:
        return self._take(self.index.frame_of_packet)

    @cached_property
    def _is_key(self) -> Mask:
        keyframes = self.index.list_keyframes(range(self._frame_numbers.min(), self._frame_numbers.max() + 1))
        return np.isin(self._frame_numbers, keyframes)

    def _take(self, by_packet: Sequence[int]) -> Ints:
        first = self.packets[0]
        return np.asarray(by_packet[first : self.packets[-1] + 1], np.int64)[self.packets - first]


def can_copy(format: VideoFormat) -> bool:
    """Whether a video of this format can be remuxed.

    Not every reader turns a video that is tagged as rotated, and a copy has room for only one header's parameter sets.
    """
    return format.codec in MP4_CODECS and not format.quarter_turns and not format.parameter_set_changes


def remux(segments: Sequence[Segment], path: Path, rate: Fraction) -> None:
    """Write an MP4 of `segments`, each able to follow the one before, with frame `k` at `k / rate` seconds."""
    # Not every PyAV lets the time base of a copied stream be set, but the muxer takes it as an option.
    options = {"movflags": "faststart", "video_track_timescale": str(choose_timescale(rate))}
    with av.open(str(path), "w", options=options) as output:
        with open_stream(segments[0].file) as template:
            stream = add_stream_like(output, template)
        time_base = 1 / rate
        for packet in _restamp_packets(segments):
            packet.stream = stream
            packet.time_base = time_base
            packet.duration = 1
            output.mux(packet)


def choose_timescale(rate: Fraction) -> int:
    """Choose the ticks in a second, so that a frame lasts a whole number of them."""
    timescale = rate.numerator
    while timescale < MIN_TIMESCALE:
        timescale *= 2
    return timescale


def add_stream_like(output: Any, template: VideoStream) -> Any:
    """Add a stream to the container `output` for packets that are copied from `template`."""
    if PYAV_VERSION >= (14, 2):
        # Without `opaque`, PyAV opens an encoder, whose parameter sets then replace those of the template.
        return output.add_stream_from_template(template, opaque=True)
    # Older versions always open one. So it is opened first, at a size that all take, and then its parameters replaced.
    source = template.codec_context
    stream = output.add_stream(CODEC_OF_DECODER.get(source.name, source.name))
    context = stream.codec_context
    context.width = MIN_SIDE
    context.height = MIN_SIDE
    context.options = {"x265-params": "log-level=none"}
    with start_quietly():
        context.open()
    for name in (*STREAM_PARAMETERS, "extradata"):
        setattr(context, name, getattr(source, name))
    return stream


def _restamp_packets(segments: Sequence[Segment]) -> Iterator[av.Packet]:
    """Yield the segments' packets with times that count frames from 0."""
    # No packet may be shown before it is decoded, so with B-frames the decoding clock starts early.
    delay = max(-int(segment.composition_offsets.min()) for segment in segments)
    count = 0
    for segment in segments:
        offsets = segment.composition_offsets.tolist()
        for position, offset, is_key in zip(segment.packets.tolist(), offsets, segment.is_seekable, strict=True):
            packet = make_packet(count + offset, segment.read_packet(position))
            packet.dts = count - delay
            packet.is_keyframe = bool(is_key)
            count += 1
            yield packet
        segment.file.verify()
