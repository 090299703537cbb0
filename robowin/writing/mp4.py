"""Joins segments of MP4 videos by writing new sample tables, and copying the packets' bytes in bulk.

FFmpeg's muxer takes each packet through Python, and then moves the whole file to put its header first. It still joins
other containers and codecs, whose packets may need rewriting.
"""

import struct
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from robowin.media.mp4 import NORMAL_RATE, read_video_track
from robowin.media.remux import Segment, choose_timescale, remux
from robowin.parallel.parts import stop_if_cancelled
from robowin.types import Ints
from robowin.windows import find_runs

SAMPLE_ENTRIES = (b"av01", b"avc1", b"hev1", b"hvc1")
PACKETS_IN_A_CHUNK = 32
COPIED_AT_ONCE = 4 << 20
MAX_TICKS = 2**31
UNIT_MATRIX = struct.pack(">9I", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
UNDETERMINED_LANGUAGE = 0x55C4


def join_videos(segments: Sequence[Segment], path: Path, rate: Fraction) -> None:
    """Write an MP4 of `segments`, each able to follow the one before, with frame `k` at `k / rate` seconds."""
    descriptions = [_read_description(segment) for segment in {each.file.path: each for each in segments}.values()]
    offsets = np.concatenate([segment.composition_offsets for segment in segments])
    timescale = choose_timescale(rate)
    period = int(timescale / rate)
    if not all(descriptions) or (np.ptp(offsets) + 1) * period >= MAX_TICKS:
        remux(segments, path, rate)
        return
    sizes = np.concatenate([segment.sizes for segment in segments])
    keyframes = np.flatnonzero(np.concatenate([segment.is_seekable for segment in segments]))
    # No packet may be shown before it is decoded, so with B-frames the showing starts late, and an edit hides that.
    delay = -int(offsets.min())
    tables = _make_box(b"stsd", descriptions[0])
    tables += _make_sample_tables(sizes, (offsets + delay) * period, keyframes, period)
    chunk_offsets = (sizes.cumsum() - sizes)[::PACKETS_IN_A_CHUNK]

    def make_header(header_size: int) -> bytes:
        places = _make_table(b"co64", header_size + chunk_offsets, ">u8")
        movie = _make_movie(segments[0], tables + places, timescale, len(sizes) * period, delay * period)
        brands = _make_box(b"ftyp", b"isom", struct.pack(">I", 512), b"isom", b"iso2", b"mp41")
        return brands + movie + struct.pack(">I4sQ", 1, b"mdat", 16 + int(sizes.sum()))

    with path.open("wb") as output:
        output.write(make_header(len(make_header(0))))
        for segment in segments:
            for offset, size in _list_byte_ranges(segment):
                stop_if_cancelled()
                output.write(segment.file.read(offset, size))
            segment.file.verify()


def _read_description(segment: Segment) -> bytes:
    """Read the box that describes the codec, if the segment is in an MP4 whose packets can be copied as they are."""
    track = read_video_track(segment.file)
    is_plain = track and len(track.sample_entries) == 1 and track.sample_entries[0].startswith(SAMPLE_ENTRIES)
    return bytes(track.boxes[b"stsd"]) if track and is_plain else b""


def _list_byte_ranges(segment: Segment) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each stretch of packets. Sound may lie between two."""
    sizes = segment.sizes
    heads, _ = find_runs(segment.offsets - (sizes.cumsum() - sizes))
    for start, size in zip(segment.offsets[heads].tolist(), np.add.reduceat(sizes, heads).tolist(), strict=True):
        for done in range(0, size, COPIED_AT_ONCE):
            yield start + done, min(COPIED_AT_ONCE, size - done)


def _make_sample_tables(sizes: Ints, delays: Ints, keyframes: Ints, period: int) -> bytes:
    """Describe packets that each last `period` ticks, and are shown `delays` ticks after they are decoded."""
    full_chunks, rest = divmod(len(sizes), PACKETS_IN_A_CHUNK)
    chunks = [(1, PACKETS_IN_A_CHUNK, 1)] * bool(full_chunks) + [(full_chunks + 1, rest, 1)] * bool(rest)
    heads, counts = find_runs(delays)
    tables = [
        _make_table(b"stts", [(len(sizes), period)]),
        _make_table(b"stss", keyframes + 1),
        _make_table(b"ctts", np.stack([counts, delays[heads]], axis=1)) if delays.any() else b"",
        _make_table(b"stsc", chunks),
        _make_box(b"stsz", struct.pack(">8xI", len(sizes)), sizes.astype(">u4").tobytes()),
    ]
    return b"".join(tables)


def _make_movie(first: Segment, tables: bytes, timescale: int, duration: int, start: int) -> bytes:
    """Make the `moov` box of one track, which is shown for `duration` ticks from `start`. Its times have 64 bits."""
    size = (first.index.format.width << 16, first.index.format.height << 16)
    own_file = _make_box(b"dref", struct.pack(">4xI", 1), _make_box(b"url ", struct.pack(">I", 1)))
    media = _make_box(
        b"mdia",
        _make_box(b"mdhd", struct.pack(">B19xIQH2x", 1, timescale, duration, UNDETERMINED_LANGUAGE)),
        _make_box(b"hdlr", struct.pack(">8x4s13x", b"vide")),
        _make_box(
            b"minf",
            _make_box(b"vmhd", struct.pack(">I8x", 1)),
            _make_box(b"dinf", own_file),
            _make_box(b"stbl", tables),
        ),
    )
    track = _make_box(
        b"trak",
        _make_box(b"tkhd", struct.pack(">B2xB16xI4xQ16x36s2I", 1, 3, 1, duration, UNIT_MATRIX, *size)),
        _make_box(b"edts", _make_box(b"elst", struct.pack(">B3xIQqI", 1, 1, duration, start, NORMAL_RATE))),
        media,
    )
    header = struct.pack(">B19xIQIH10x36s24xI", 1, timescale, duration, NORMAL_RATE, 1 << 8, UNIT_MATRIX, 2)
    return _make_box(b"moov", _make_box(b"mvhd", header), track)


def _make_table(name: bytes, entries: ArrayLike, dtype: str = ">u4") -> bytes:
    table = np.asarray(entries).astype(dtype)
    return _make_box(name, struct.pack(">4xI", len(table)), table.tobytes())


def _make_box(name: bytes, *content: bytes) -> bytes:
    return b"".join([struct.pack(">I4s", 8 + sum(map(len, content)), name), *content])
