"""Stretches of videos joined into a new file by copying their packets, so that no pixel changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import av
import numpy as np

from robowin.media.video_index import VideoFormat, VideoIndex, open_stream
from robowin.storage.files import SourceFile
from robowin.windows.planner import Ints

MP4_CODECS = ("av1", "h264", "hevc", "mpeg4", "vp9")
# The first bytes, masked, of the units that hold an IDR picture, which refers to nothing before it.
_IDR_UNITS = {"h264": (0x1F, {5}), "hevc": (0x7E, {19 << 1, 20 << 1})}


@dataclass(frozen=True, eq=False)
class Stretch:
    """Consecutive `frames` of one file. Copying them also copies the few others that they are decoded from."""

    file: SourceFile
    index: VideoIndex
    frames: range

    @cached_property
    def packets(self) -> Ints:
        """The positions of the packets to copy, from a keyframe on."""
        keyframe = self.index.group(self.frames.start).start
        span = self.index.packets(range(keyframe, self.frames.stop))
        numbers = np.asarray(self.index.frame_of_packet[span.start : span.stop])
        # In an open group, the frames shown before the keyframe need the group before.
        return span.start + np.flatnonzero(numbers >= keyframe)

    @cached_property
    def places(self) -> Ints:
        """Where each of `packets` is shown among them."""
        return np.argsort(np.argsort([self.index.frame_of_packet[at] for at in self.packets.tolist()]))

    @property
    def lead_in(self) -> int:
        """How many copied frames come before the wanted ones."""
        return self.frames.start - self.index.group(self.frames.start).start

    @property
    def size_bytes(self) -> int:
        return sum(self.index.sizes[at] for at in self.packets.tolist())

    def can_follow(self, other: "Stretch") -> bool:
        """Whether a decoder can go straight on from the end of `other`."""
        format = self.index.format
        return format == other.index.format and _starts_afresh(format.codec, self.read(self.packets[0]))

    def read(self, packet: int) -> bytes:
        return self.file.read(self.index.offsets[packet], self.index.sizes[packet])


def can_copy(format: VideoFormat) -> bool:
    """Not every reader turns a video that is tagged as rotated, so those must be encoded upright."""
    return format.codec in MP4_CODECS and not format.quarter_turns


def splice(stretches: Sequence[Stretch], path: Path, rate: Fraction) -> None:
    """Write an MP4 of `stretches`, each able to follow the one before, with frame `k` at `k / rate` seconds."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as output:
        with open_stream(stretches[0].file) as template:
            stream = output.add_stream_from_template(template, opaque=True)
        stream.time_base = 1 / rate
        for packet in _restamped(stretches, 1 / rate):
            packet.stream = stream
            output.mux(packet)


def _restamped(stretches: Sequence[Stretch], tick: Fraction) -> Iterator[av.Packet]:
    # No packet may be shown before it is decoded, so with B-frames the decoding clock starts early.
    delay = max(int((np.arange(len(each.places)) - each.places).max()) for each in stretches)
    start = 0
    for stretch in stretches:
        for order, (at, place) in enumerate(zip(stretch.packets.tolist(), stretch.places.tolist(), strict=True)):
            frame, data = stretch.index.frame_of_packet[at], stretch.read(at)
            packet = av.Packet(len(data))
            packet.update(data)
            packet.time_base, packet.duration = tick, 1
            packet.pts, packet.dts = start + place, start + order - delay
            packet.is_keyframe = stretch.index.group(frame).start == frame
            yield packet
        stretch.file.verify()
        start += len(stretch.packets)


def _starts_afresh(codec: str, keyframe: bytes) -> bool:
    if codec not in _IDR_UNITS:
        return True
    (mask, wanted), at = _IDR_UNITS[codec], 0
    while at + 4 < len(keyframe):  # Each unit follows its length.
        if keyframe[at + 4] & mask in wanted:
            return True
        at += 4 + int.from_bytes(keyframe[at : at + 4])
    return False
