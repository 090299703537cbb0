"""Stretches of videos joined into a new file by copying their packets, so that no pixel changes."""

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
from robowin.media.nal import starts_afresh
from robowin.media.video_index import PYAV_VERSION, VideoFormat, VideoIndex, open_stream
from robowin.types import Ints, Mask

MP4_CODECS = ("av1", "h264", "hevc", "mpeg4", "vp9")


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
        keyframe = self.index.group(self.frames.start).start
        span = self.index.packets(range(keyframe, self.frames.stop))
        numbers = np.asarray(self.index.frame_of_packet[span.start : span.stop])
        # In an open group, the frames shown before the keyframe need the group before.
        return span.start + np.flatnonzero(numbers >= keyframe)

    @cached_property
    def earliness(self) -> Ints:
        """How many places sooner each of `packets` is decoded than shown."""
        return np.argsort(np.argsort(self._numbers)) - np.arange(len(self.packets))

    @property
    def is_seekable(self) -> Mask:
        """Which of `packets` to mark as keyframes.

        FFmpeg seeks in decoding order, and so overshoots the frames that an open group shows before its
        keyframe. Without the mark, it starts from an earlier one and finds them.
        """
        return self._is_key & (self.earliness <= self.seek_margin)

    @property
    def loses_keyframes(self) -> bool:
        return bool((self._is_key & ~self.is_seekable).any())

    @cached_property
    def _numbers(self) -> list[int]:
        return [self.index.frame_of_packet[at] for at in self.packets.tolist()]

    @cached_property
    def _is_key(self) -> Mask:
        return np.array([self.index.group(frame).start == frame for frame in self._numbers])

    @property
    def lead_in(self) -> int:
        """How many copied frames come before the wanted ones."""
        return self.frames.start - self.index.group(self.frames.start).start

    @property
    def size_bytes(self) -> int:
        return sum(self.index.sizes[at] for at in self.packets.tolist())

    def can_follow(self, other: "Segment") -> bool:
        """Whether a decoder can go straight on from the end of `other`."""
        format = self.index.format
        return format == other.index.format and starts_afresh(format.codec, self.read(self.packets[0]))

    def read(self, packet: int) -> bytes:
        return self.file.read(self.index.offsets[packet], self.index.sizes[packet])


def can_copy(format: VideoFormat) -> bool:
    """Not every reader turns a video that is tagged as rotated, so those must be encoded upright.

    A copy has one header, so it cannot be made of a file that needs several.
    """
    return format.codec in MP4_CODECS and not format.quarter_turns and not format.header_sets


def remux(stretches: Sequence[Segment], path: Path, rate: Fraction) -> None:
    """Write an MP4 of `stretches`, each able to follow the one before, with frame `k` at `k / rate` seconds."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as output:
        with open_stream(stretches[0].file) as template:
            stream = add_stream_like(output, template)
        stream.time_base = 1 / rate
        for packet in _restamped(stretches):
            packet.stream, packet.time_base, packet.duration = stream, 1 / rate, 1
            output.mux(packet)


def add_stream_like(output: Any, template: VideoStream) -> Any:
    """Add a stream for packets that are copied from `template`."""
    # Without `opaque`, PyAV looks for an encoder by the decoder's name, which dav1d does not have.
    return output.add_stream_from_template(template, **{"opaque": True} if PYAV_VERSION >= (14, 2) else {})


def _restamped(stretches: Sequence[Segment]) -> Iterator[av.Packet]:
    # No packet may be shown before it is decoded, so with B-frames the decoding clock starts early.
    delay = max(-int(stretch.earliness.min()) for stretch in stretches)
    order = 0
    for stretch in stretches:
        for at, earliness, is_key in zip(stretch.packets, stretch.earliness, stretch.is_seekable, strict=True):
            data = stretch.read(int(at))
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts, packet.dts, packet.is_keyframe = order + int(earliness), order - delay, bool(is_key)
            order += 1
            yield packet
        stretch.file.verify()
