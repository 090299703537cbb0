"""An MP4's packets, rotation and codec settings, read from its header (the `moov` box) alone.

FFmpeg lists packets only by reading all of them, which for a remote file is a download.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from robowin.io.files import SourceFile
from robowin.types import Ints, Mask

MAX_HEADER_BYTES = 1 << 28
MAX_FRAMES = 20_000_000
MAX_TOP_BOXES = 16
PARENT_BOXES = {b"edts", b"mdia", b"minf", b"stbl"}
VISUAL_ENTRY_BYTES = 78
EMPTY_EDIT = -1
NORMAL_RATE = 1 << 16
MAX_EDITS = 10_000


def read_video_track(file: SourceFile) -> "Track | None":
    """Read the first video track, or None if the file has no MP4 header."""
    movie = list(_iter_children(_read_movie_box(file)))
    header = dict(movie)
    for boxes in (dict(_iter_descendants(box)) for name, box in movie if name == b"trak"):
        if any(name == b"hdlr" and box[8:12] == b"vide" for name, box in _iter_children(boxes[b"mdia"])):
            return Track(boxes, header[b"mvhd"], b"mvex" in header)
    return None


class Edit(NamedTuple):
    """An entry of an edit list. `duration` counts the movie's ticks, and `start` the track's."""

    duration: int
    start: int
    rate: int


class Timeline(NamedTuple):
    """The packets whose frames a list of several edits shows, in that order, and the tick at which it shows each."""

    packets: Ints
    pts: Ints


class Packets(NamedTuple):
    """A stream's packets in decoding order. `pts` counts ticks of `tick_s`; an edit list may hide some.

    `states_order` is whether the file has presentation times apart from decoding times.
    """

    offsets: Ints
    sizes: Ints
    pts: Ints
    is_key: Mask
    is_shown: Mask
    tick_s: float
    states_order: bool
    timeline: Timeline | None = None


@dataclass(frozen=True)
class Track:
    """The boxes of a video track, by name, and the header of its movie."""

    boxes: dict[bytes, memoryview]
    movie_header: memoryview
    is_fragmented: bool

    @property
    def sample_entries(self) -> list[bytes]:
        """For each sample entry, bytes that are equal where the same decoder settings serve."""
        found = []
        for codec, entry in _iter_children(self.boxes[b"stsd"][8:]):
            settings = (bytes(box) for name, box in _iter_children(entry[VISUAL_ENTRY_BYTES:]) if name != b"btrt")
            found.append(b"".join([codec, entry[:VISUAL_ENTRY_BYTES], *settings]))
        return found

    def list_header_changes(self) -> list[tuple[int, bytes]]:
        """List the offsets in the file from which another sample entry applies, with its `avcC` or `hvcC` box."""
        entries = list(_iter_children(self.boxes[b"stsd"][8:]))
        if self.is_fragmented or len({codec for codec, _ in entries}) > 1:
            raise ValueError("it changes codec settings midway")
        settings = [dict(_iter_children(entry[VISUAL_ENTRY_BYTES:])) for _, entry in entries]
        headers = [bytes(boxes.get(b"avcC") or boxes.get(b"hvcC") or b"") for boxes in settings]
        first_chunks, _, numbers = self._parse_table(b"stsc", 3).T
        offsets = self._parse_chunk_offsets()[first_chunks - 1]
        return sorted((offset, headers[number - 1]) for offset, number in zip(offsets.tolist(), numbers, strict=True))

    @property
    def quarter_turns(self) -> int:
        """How often a player turns the picture anticlockwise, by the track's matrix and then the movie's."""
        cosine, sine = struct.unpack_from(">2i", self.boxes[b"tkhd"][-44:])
        a, b, _, c, d = struct.unpack_from(">5i", self.movie_header, 48 if self.movie_header[0] else 36)
        return round(math.atan2(-(cosine * b + sine * d), cosine * a + sine * c) / (math.pi / 2)) % 4

    def parse_packets(self) -> Packets | None:
        """Parse the sample tables. Return None if fragments, or a single edit that trims, need FFmpeg's demuxer."""
        if self.is_fragmented or b"stsz" not in self.boxes:
            return None
        sizes = self._parse_sizes()
        count = len(sizes)
        if not count:
            return None
        durations = self._parse_runs(b"stts", count)
        states_order = b"ctts" in self.boxes
        pts = durations.cumsum() - durations
        if states_order:
            pts += self._parse_runs(b"ctts", count)
        scale = _parse_timescale(self.boxes[b"mdhd"])
        timeline = None
        if (edits := self._parse_edits()) is not None:
            shown = [edit for edit in edits if edit.start != EMPTY_EDIT]
            if len(shown) > 1:
                timeline = self._follow_edits(edits, pts, scale)
            elif not shown or not self._shows_all(shown[0], pts, scale):
                return None
        is_key = np.full(count, b"stss" not in self.boxes)
        if b"stss" in self.boxes:
            is_key[self._parse_table(b"stss", 1)[:, 0] - 1] = True
        is_shown = np.ones(count, dtype=bool)
        return Packets(self._compute_offsets(sizes), sizes, pts, is_key, is_shown, 1 / scale, states_order, timeline)

    def _parse_table(self, name: bytes, width: int, dtype: str = ">i4") -> Ints:
        (count,) = struct.unpack_from(">I", self.boxes[name], 4)
        return np.frombuffer(self.boxes[name], dtype, count * width, 8).astype(np.int64).reshape(-1, width)

    def _parse_sizes(self) -> Ints:
        shared_size, count = struct.unpack_from(">2I", self.boxes[b"stsz"], 4)
        if count > MAX_FRAMES:
            raise ValueError(f"it claims {count:,} frames, and the limit for a file is {MAX_FRAMES:,}")
        if shared_size:
            return np.full(count, shared_size)
        return np.frombuffer(self.boxes[b"stsz"], ">u4", count, 12).astype(np.int64)

    def _parse_runs(self, name: bytes, count: int) -> Ints:
        """Expand a run-length table to a value for each of `count` packets."""
        repeats, values = self._parse_table(name, 2).T
        return _repeat(values, repeats, count)

    def _parse_chunk_offsets(self) -> Ints:
        if b"co64" in self.boxes:
            return self._parse_table(b"co64", 1, ">i8")[:, 0]
        return self._parse_table(b"stco", 1, ">u4")[:, 0]

    def _compute_offsets(self, sizes: Ints) -> Ints:
        chunk_offsets = self._parse_chunk_offsets()
        first_chunks, packets_each, _ = self._parse_table(b"stsc", 3).T
        chunks = len(chunk_offsets)
        counts = _repeat(packets_each, np.diff(first_chunks, append=chunks + 1), chunks)
        before = np.concatenate([[0], sizes.cumsum()])
        first_packets = counts.cumsum() - counts
        return before[:-1] + _repeat(chunk_offsets - before[first_packets], counts, len(sizes))

    def _parse_edits(self) -> list[Edit] | None:
        box = self.boxes.get(b"elst")
        if box is None:
            return None
        return [Edit(*fields) for fields in struct.iter_unpack(">Qqi" if box[0] else ">Iii", box[8:])]

    def _shows_all(self, edit: Edit, pts: Ints, scale: int) -> bool:
        end = edit.start + edit.duration * scale // _parse_timescale(self.movie_header)
        return bool(edit.start <= pts.min() and pts.max() < end)

    def _follow_edits(self, edits: list[Edit], pts: Ints, scale: int) -> Timeline:
        if len(edits) > MAX_EDITS:
            raise ValueError(f"it has {len(edits):,} edits, and the limit is {MAX_EDITS:,}")
        order = pts.argsort(kind="stable")
        times = pts[order]
        period = int(np.median(np.diff(times))) if len(times) > 1 else 1
        movie_tick = scale / _parse_timescale(self.movie_header)
        # A duration that was rounded up to the movie's ticks must not take in the next frame.
        rounding = min(movie_tick, period / 2)
        packets = [order[:0]]
        shown_at = [times[:0]]
        elapsed = 0
        count = 0
        for duration, start, rate in edits:
            if start == EMPTY_EDIT:
                elapsed += round(duration * movie_tick)
                continue
            if rate != NORMAL_RATE:
                raise ValueError("its edit list changes the speed")
            first, stop = times.searchsorted([start, math.ceil(start + duration * movie_tick - rounding)])
            if first < stop:
                count += stop - first
                if count > MAX_FRAMES:
                    raise ValueError(f"its edits show more than {MAX_FRAMES:,} frames, the limit for a file")
                packets.append(order[first:stop])
                shown_at.append(times[first:stop] - times[first] + elapsed)
                elapsed = int(shown_at[-1][-1]) + period
        return Timeline(np.concatenate(packets), np.concatenate(shown_at))


def _read_movie_box(file: SourceFile) -> memoryview:
    offset = 0
    for _ in range(MAX_TOP_BOXES):
        if offset + 16 > file.size:
            break
        name, header_size, size = _parse_box_header(file.read(offset, 16), file.size - offset)
        if not header_size <= size <= file.size - offset:
            break
        if name == b"moov":
            if size > MAX_HEADER_BYTES:
                raise ValueError(f"its header has {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
            return memoryview(file.read(offset + header_size, size - header_size))
        offset += size
    return memoryview(b"")


def _parse_box_header(data: bytes | memoryview, remaining: int) -> tuple[bytes, int, int]:
    """Return a box's name, the size of its header, and its whole size."""
    size, name = struct.unpack_from(">I4s", data)
    if size == 1:
        return name, 16, struct.unpack_from(">Q", data, 8)[0]
    return name, 8, size or remaining


def _iter_children(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        name, header_size, size = _parse_box_header(data, len(data))
        yield name, data[header_size:size]
        data = data[max(size, header_size) :]


def _iter_descendants(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    for name, box in _iter_children(data):
        yield name, box
        if name in PARENT_BOXES:
            yield from _iter_descendants(box)


def _parse_timescale(header: memoryview) -> int:
    return struct.unpack_from(">I", header, 20 if header[0] else 12)[0]


def _repeat(values: Ints, repeats: Ints, total: int) -> Ints:
    if repeats.sum() != total:
        raise ValueError("the tables in its header disagree")
    return np.repeat(values, repeats)
