"""An MP4's table of packets, read from its header alone.

FFmpeg lists packets only by reading all of them, which for a remote file is a download.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from robowin.storage.files import SourceFile
from robowin.windows.planner import Ints, Mask

MAX_HEADER_BYTES = 1 << 28
MAX_FRAMES = 20_000_000
MAX_TOP_BOXES = 16
CONTAINERS = {b"edts", b"mdia", b"minf", b"stbl"}
VISUAL_ENTRY_BYTES = 78


class Packets(NamedTuple):
    """A stream's packets in decoding order. `pts` counts ticks of `tick_s`; an edit list may hide some."""

    offsets: Ints
    sizes: Ints
    pts: Ints
    is_key: Mask
    is_shown: Mask
    tick_s: float


@dataclass(frozen=True)
class Track:
    """The boxes of a video track, by name, and the movie's ticks a second."""

    boxes: dict[bytes, memoryview]
    movie_scale: int
    is_fragmented: bool

    @property
    def description(self) -> bytes:
        """Equal for files that the same decoder settings serve."""
        entries = list(_children(self.boxes[b"stsd"][8:]))
        if len(entries) != 1:
            raise ValueError("it changes codec settings midway")
        codec, entry = entries[0]
        settings = (bytes(box) for name, box in _children(entry[VISUAL_ENTRY_BYTES:]) if name != b"btrt")
        return b"".join([codec, entry[:VISUAL_ENTRY_BYTES], *settings])

    @property
    def quarter_turns(self) -> int:
        """How often a player turns the picture anticlockwise."""
        cosine, sine = struct.unpack_from(">2i", self.boxes[b"tkhd"][-44:])
        return round(math.atan2(-sine, cosine) / (math.pi / 2)) % 4

    def packets(self) -> Packets | None:
        """None where fragments or edits make the table less than the whole story."""
        if self.is_fragmented or b"stsz" not in self.boxes:
            return None
        sizes = self._sizes()
        count, scale = len(sizes), _time_scale(self.boxes[b"mdhd"])
        durations = self._runs(b"stts", count)
        pts = durations.cumsum() - durations + (self._runs(b"ctts", count) if b"ctts" in self.boxes else 0)
        if not count or not self._shows_all(pts, scale):
            return None
        is_key = np.full(count, b"stss" not in self.boxes)
        if b"stss" in self.boxes:
            is_key[self._table(b"stss", 1)[:, 0] - 1] = True
        return Packets(self._offsets(sizes), sizes, pts, is_key, np.ones(count, dtype=bool), 1 / scale)

    def _table(self, name: bytes, width: int, dtype: str = ">i4") -> Ints:
        (count,) = struct.unpack_from(">I", self.boxes[name], 4)
        return np.frombuffer(self.boxes[name], dtype, count * width, 8).astype(np.int64).reshape(-1, width)

    def _sizes(self) -> Ints:
        shared_size, count = struct.unpack_from(">2I", self.boxes[b"stsz"], 4)
        if count > MAX_FRAMES:
            raise ValueError(f"it claims {count:,} frames, and the limit for a file is {MAX_FRAMES:,}")
        if shared_size:
            return np.full(count, shared_size)
        return np.frombuffer(self.boxes[b"stsz"], ">u4", count, 12).astype(np.int64)

    def _runs(self, name: bytes, count: int) -> Ints:
        repeats, values = self._table(name, 2).T
        return _repeated(values, repeats, count)

    def _offsets(self, sizes: Ints) -> Ints:
        wide = b"co64" in self.boxes
        chunk_offsets = (self._table(b"co64", 1, ">i8") if wide else self._table(b"stco", 1, ">u4"))[:, 0]
        first_chunks, packets_each, _ = self._table(b"stsc", 3).T
        chunks = len(chunk_offsets)
        counts = _repeated(packets_each, np.diff(first_chunks, append=chunks + 1), chunks)
        before = np.concatenate([[0], sizes.cumsum()])
        return before[:-1] + _repeated(chunk_offsets - before[counts.cumsum() - counts], counts, len(sizes))

    def _shows_all(self, pts: Ints, scale: int) -> bool:
        if b"elst" not in self.boxes:
            return True
        box = self.boxes[b"elst"]
        edits = [edit for edit in struct.iter_unpack(">Qqi" if box[0] else ">Iii", box[8:]) if edit[1] != -1]
        if len(edits) != 1:
            return False
        duration, start, _ = edits[0]
        return bool(start <= pts.min() and pts.max() < start + duration * scale // self.movie_scale)


def video_track(file: SourceFile) -> Track | None:
    """The first video track, or None if the file has no MP4 header."""
    movie = list(_children(_movie_box(file)))
    header = dict(movie)
    for boxes in (dict(_leaves(box)) for name, box in movie if name == b"trak"):
        if any(name == b"hdlr" and box[8:12] == b"vide" for name, box in _children(boxes[b"mdia"])):
            return Track(boxes, _time_scale(header[b"mvhd"]), b"mvex" in header)
    return None


def _movie_box(file: SourceFile) -> memoryview:
    offset = 0
    for _ in range(MAX_TOP_BOXES):
        if offset + 16 > file.size:
            break
        name, header_size, size = _box_header(file.read(offset, 16), file.size - offset)
        if not header_size <= size <= file.size - offset:
            break
        if name == b"moov":
            if size > MAX_HEADER_BYTES:
                raise ValueError(f"its header has {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
            return memoryview(file.read(offset + header_size, size - header_size))
        offset += size
    return memoryview(b"")


def _box_header(data: bytes | memoryview, remaining: int) -> tuple[bytes, int, int]:
    size, name = struct.unpack_from(">I4s", data)
    return (name, 16, struct.unpack_from(">Q", data, 8)[0]) if size == 1 else (name, 8, size or remaining)


def _children(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        name, header_size, size = _box_header(data, len(data))
        yield name, data[header_size:size]
        data = data[max(size, header_size) :]


def _leaves(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    for name, box in _children(data):
        yield name, box
        if name in CONTAINERS:
            yield from _leaves(box)


def _time_scale(header: memoryview) -> int:
    return struct.unpack_from(">I", header, 20 if header[0] else 12)[0]


def _repeated(values: Ints, repeats: Ints, total: int) -> Ints:
    if repeats.sum() != total:
        raise ValueError("the tables in its header disagree")
    return np.repeat(values, repeats)
