"""A camera stored as video files."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Protocol

import av
import numpy as np
import xxhash
from typing_extensions import Self

from robowin.errors import SKIP_REMEDY, DatasetError, Problem
from robowin.io.files import LocalFile, SourceFile
from robowin.media.color import VideoPicture, YuvPacking
from robowin.media.frames import RESIZE_REMEDY, DecodeJob, FrameSource, Layout, Packing
from robowin.media.video_alignment import Clips, Misaligned, Seconds, align
from robowin.media.video_decoder import byte_range, decode
from robowin.media.video_index import BadVideo, VideoFormat, VideoIndex, announce_index, read_index
from robowin.types import Ints

FORMAT_VOTES = 3
ANNOUNCED_FILES = 64
MAX_INDEXED_FILES = 8192
MAX_NEIGHBORS_AHEAD = 1000
# Up to these sizes, every file's index is read to find the GOPs of a pooled shuffle.
MAX_EXACT_FILES = 256
MAX_EXACT_ROWS = 500_000
HASHED_ROWS = 1 << 20
DECODING_REMEDY = "Restore the file, or leave the episode out with `episodes`; `robowin check --deep` finds all such."


class Timestamps(Protocol):
    def take(self, rows: Ints) -> Any: ...


class IndexedVideo:
    """A verified file: for each sound episode of the table in it, by first row, the frame of each row."""

    def __init__(self, file: int, index: VideoIndex, frames: dict[int, Sequence[int]], damage: list[Problem]) -> None:
        self.file, self.index, self.frames, self.damage = file, index, frames, damage
        firsts = sorted((own[0] if isinstance(own, range) else min(own), row) for row, own in frames.items())
        self._first_frames = [frame for frame, _ in firsts]
        self._first_rows = [row for _, row in firsts]

    def opening(self, frame: int) -> int:
        """The first frame of the episode that shows `frame`."""
        return self._first_frames[bisect_right(self._first_frames, frame) - 1]

    def map_rows(self, frames: range) -> dict[int, int]:
        """The frame of each row that shows one of `frames`."""
        found: dict[int, int] = {}
        first = max(bisect_right(self._first_frames, frames.start) - 1, 0)
        for first_row in self._first_rows[first : bisect_left(self._first_frames, frames.stop)]:
            own = self.frames[first_row]
            if isinstance(own, range):
                shared = range(max(own.start, frames.start), min(own.stop, frames.stop))
                found.update(enumerate(shared, first_row + shared.start - own.start))
            else:
                numbers = np.asarray(own)
                inside = np.flatnonzero((frames.start <= numbers) & (numbers < frames.stop))
                found.update(zip((first_row + inside).tolist(), numbers[inside].tolist(), strict=True))
        return found


class VideoSource(FrameSource):
    """Frames are uint8 `[3, H, W]`, or uint16 codes `[1, H, W]` for depth.

    A file is indexed, and its episodes aligned with its frames, before the first of them is served.
    """

    def __init__(
        self,
        files: Sequence[SourceFile],
        clips: Clips,
        *,
        fps: float,
        tolerance_s: float,
        timestamps: Timestamps | None,
        is_depth: bool = False,
    ) -> None:
        self.files, self.is_depth = files, is_depth
        self._fps, self._tolerance_s, self._timestamps = fps, tolerance_s, timestamps
        filmed = np.flatnonzero(clips.lengths > 0)
        self._clips = clips.take(filmed[clips.files[filmed].argsort(kind="stable")])
        chosen = np.flatnonzero(self._clips.first_rows >= 0)
        self._by_row = self._clips.take(chosen[self._clips.first_rows[chosen].argsort()])
        self._reels: dict[int, IndexedVideo] = {}
        self._allows_any_size = False

    def allow_any_size(self) -> Self:
        source = copy(self)
        source._allows_any_size = True
        return source

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reels": {}}

    def __len__(self) -> int:
        return int((self._by_row.first_rows + self._by_row.lengths).max(initial=0))

    @cached_property
    def format(self) -> VideoFormat:
        """That of the first readable files; of two in three, if they differ in size."""
        formats = [index.format for index in islice(self._readable_indexes(), FORMAT_VOTES)]
        usual_size = Counter(format.shown_size for format in formats).most_common(1)[0][0]
        return next(format for format in formats if format.shown_size == usual_size)

    @property
    def layout(self) -> Layout:
        channels, dtype = (1, np.dtype(np.uint16)) if self.is_depth else (3, np.dtype(np.uint8))
        return Layout((channels, *self.format.shown_size), dtype)

    @property
    def packing(self) -> Packing:
        if not self.is_depth and YuvPacking.suits(self.format):
            return YuvPacking(self.format.height, self.format.width)
        return super().packing

    @cached_property
    def identity(self) -> str:
        clips = self._clips
        settings = [file.identity for file in self.files], self._fps, self._tolerance_s, self.is_depth
        digest = xxhash.xxh3_128(ascii((settings, self._allows_any_size)).encode())
        for values in (clips.files, clips.starts_s, clips.ends_s, clips.lengths, clips.first_rows):
            digest.update(values.tobytes())
        if self._timestamps is not None:
            for start in range(0, len(self), HASHED_ROWS):
                rows = np.arange(start, min(start + HASHED_ROWS, len(self)))
                digest.update(np.asarray(self._timestamps.take(rows)).tobytes())
        return digest.hexdigest()

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    @property
    def is_remote(self) -> bool:
        return bool(self.files) and not isinstance(self.files[0], LocalFile)

    def path_of(self, row: int) -> str:
        clip = self._by_row.first_rows.searchsorted(row, "right") - 1
        return self.files[self._by_row.files[clip]].path

    def describe(self) -> dict[str, Any]:
        file, frame = self.locate(self._by_row.first_rows.item(0))
        return {
            "storage": "video",
            "codec": self.format.codec,
            "pixel_format": self.format.pixel_format,
            "keyframe_interval": len(self.index(file).group(frame)),
        }

    def jobs(self, rows: list[int]) -> list[DecodeJob]:
        return [
            DecodeJob(
                [row for same in wanted.values() for row in same],
                partial(self._run, video, gop, wanted),
                partial(self._list_neighbors, video, gop, wanted),
            )
            for (video, gop), wanted in self._sort_into_gops(rows).items()
        ]

    def prefetch(self, rows: list[int]) -> None:
        if not self.is_remote:
            return
        ranges: dict[int, list[tuple[int, int]]] = {}
        for video, gop in self._sort_into_gops(rows):
            ranges.setdefault(video.file, []).append(byte_range(video.index, video.index.packets(gop)))
        for file, own in ranges.items():
            self.files[file].prefetch(own)

    def find_gop_starts(self, rows: Ints) -> Ints:
        """Exact for a camera of few files and rows. Otherwise every episode is taken to have the first one's GOPs."""
        clips = self._by_row
        if len(self.files) <= MAX_EXACT_FILES and len(self) <= MAX_EXACT_ROWS:
            return self._keyframe_rows[self._keyframe_rows.searchsorted(rows, "right") - 1]
        lengths = np.diff(self._list_keyframe_rows(0), append=clips.first_rows[0] + clips.lengths[0])
        first_rows = clips.first_rows[clips.first_rows.searchsorted(rows, "right") - 1]
        return rows - (rows - first_rows) % lengths.max()

    @cached_property
    def _keyframe_rows(self) -> Ints:
        """The rows that begin an episode or a GOP."""
        files = self._announced(self._by_row.files.tolist())
        return np.concatenate([self._list_keyframe_rows(clip) for clip, _ in enumerate(files)])

    def _list_keyframe_rows(self, clip: int) -> Ints:
        first_row = self._by_row.first_rows.item(clip)
        starts = [0]
        with suppress(DatasetError):  # Reading the episode reports it.
            video, _ = next(self._locate([first_row]))
            frames = video.frames[first_row]
            while (end := bisect_left(frames, video.index.group(frames[starts[-1]]).stop, starts[-1] + 1)) < len(
                frames
            ):
                starts.append(end)
        return first_row + np.array(starts)

    def _sort_into_gops(self, rows: list[int]) -> dict[tuple[IndexedVideo, range], dict[int, list[int]]]:
        """For each GOP that holds some of `rows`, those rows by their frames."""
        gops: dict[tuple[IndexedVideo, range], dict[int, list[int]]] = {}
        for row, (video, frame) in zip(rows, self._locate(rows), strict=True):
            try:
                gop = video.index.group(frame)
            except BadVideo as error:
                raise self._error(video.file, str(error), [row]) from error
            gops.setdefault((video, gop), {}).setdefault(frame, []).append(row)
        return gops

    def _list_neighbors(self, video: IndexedVideo, gop: range, wanted: dict[int, list[int]]) -> list[int]:
        nearby = range(gop.start, min(gop.stop, max(wanted) + MAX_NEIGHBORS_AHEAD))
        return [row for row, frame in video.map_rows(nearby).items() if row not in wanted.get(frame, ())]

    def origin(self, row: int) -> tuple[str, int]:
        file, frame = self.locate(row)
        return f"{self.files[file].identity} av {av.__version__} depth={self.is_depth}", frame

    def locate(self, row: int) -> tuple[int, int]:
        """The position in `files` of the row's file, and the number of its frame there."""
        reel, frame = next(self._locate([row]))
        return reel.file, frame

    def index(self, file: int) -> VideoIndex:
        """The file's index, with keyframes that a copy of its packets can rely on."""
        index = self._reel(file).index
        index.find_keyframes(self.files[file])
        return index

    def damage(self) -> list[Problem]:
        """Verify every file, short of decoding it."""
        found: list[Problem] = []
        for file in self._announced(self._used_files()):
            try:
                found.extend(self._reel(file).damage)
            except DatasetError as error:
                found.extend(error.damage)
        return found

    def _locate(self, rows: list[int]) -> Iterator[tuple[IndexedVideo, int]]:
        clips = self._by_row
        owners = clips.first_rows.searchsorted(rows, "right") - 1
        for row, clip, file in zip(rows, owners.tolist(), self._announced(clips.files[owners].tolist()), strict=True):
            reel, first_row = self._reel(file), clips.first_rows.item(clip)
            if first_row not in reel.frames:
                raise DatasetError(*(found for found in reel.damage if clips.episodes.item(clip) in found.episodes))
            yield reel, reel.frames[first_row][row - first_row]

    def _announced(self, files: list[int], together: int = ANNOUNCED_FILES) -> Iterator[int]:
        """`files`, with the headers of the next few on their way, so that remote ones load side by side."""
        for start in range(0, len(files), together):
            for file in set(files[start : start + together]).difference(self._reels):
                announce_index(self.files[file])
            yield from files[start : start + together]

    def _run(
        self, reel: IndexedVideo, group: range, wanted: dict[int, list[int]], neighbors: Collection[int]
    ) -> Iterator[tuple[int, VideoPicture]]:
        file, format, opening = reel.file, reel.index.format, reel.opening(min(wanted))
        extra: dict[int, list[int]] = {}
        if neighbors:
            frames = reel.map_rows(group)
            for row in neighbors:
                extra.setdefault(frames[row], []).append(row)
        try:
            for number, frame in decode(self.files[file], reel.index, group, wanted, opening, extra):
                if (frame.width, frame.height) != (format.width, format.height) and not self._allows_any_size:
                    cause = f"frame {number} is {frame.width}x{frame.height}, unlike the rest of the video"
                    raise self._error(file, cause, [same[0] for same in wanted.values()], RESIZE_REMEDY)
                picture = VideoPicture(frame, self.is_depth, format.quarter_turns)
                for row in chain(wanted.get(number, ()), extra.get(number, ())):
                    yield row, picture
        except BadVideo as error:
            raise self._error(file, str(error), [same[0] for same in wanted.values()]) from error

    def _reel(self, file: int) -> IndexedVideo:
        if (reel := self._reels.get(file)) is None:
            index = self._read_index(file)
            if index.format.shown_size != self.format.shown_size and not self._allows_any_size:
                sizes = ["{1}x{0}".format(*each.shown_size) for each in (index.format, self.format)]
                cause = f"the video is {sizes[0]}, and the camera's others are {sizes[1]}"
                raise self._error(file, cause, remedy=RESIZE_REMEDY)
            if len(self._reels) >= MAX_INDEXED_FILES:
                self._reels.popitem()  # The newest goes: under a shuffle, none is worth more than another.
            reel = self._reels[file] = self._aligned(file, index)
        return reel

    def _aligned(self, file: int, index: VideoIndex) -> IndexedVideo:
        clips = self._clips_in(file)
        found = align(index.times, clips, partial(self._row_times, clips), self._fps, self._tolerance_s)
        frames: dict[int, Sequence[int]] = {}
        spoiled: dict[Misaligned, list[int]] = {}
        for clip, own in sorted(found.items()):
            if isinstance(own, Misaligned):
                spoiled.setdefault(own, []).append(clips.episodes.item(clip))
            else:
                frames[clips.first_rows.item(clip)] = own if index.shown is None else index.shown[np.asarray(own)].data
        return IndexedVideo(file, index, frames, [self._describe(file, why, ids) for why, ids in spoiled.items()])

    def _describe(self, file: int, why: Misaligned, episodes: list[int]) -> Problem:
        path = self.files[file].path
        if why.blames_metadata and self._clips.listed_in:
            return Problem(self._clips.listed_in, tuple(episodes), f"for {path}, {why.cause}", why.remedy)
        return Problem(path, tuple(episodes), why.cause, why.remedy)

    def _row_times(self, clips: Clips, clip: int) -> Seconds:
        positions = np.arange(clips.lengths[clip])
        if self._timestamps is None:
            return positions / self._fps
        return np.asarray(self._timestamps.take(clips.first_rows[clip] + positions), dtype=np.float64).ravel()

    def _readable_indexes(self) -> Iterator[VideoIndex]:
        files, damage = self._used_files(), []
        for file in self._announced(files, FORMAT_VOTES):
            try:
                yield self._read_index(file)
            except DatasetError as error:
                damage.append(error.args[0])
        if len(damage) == len(files):
            raise DatasetError(*damage or ["The camera has no episodes, so its frames have no size."])

    def _read_index(self, file: int) -> VideoIndex:
        try:
            return read_index(self.files[file])
        except BadVideo as error:
            raise self._error(file, str(error)) from error

    def _used_files(self) -> list[int]:
        return np.unique(self._by_row.files).tolist()

    def _clips_in(self, file: int) -> Clips:
        return self._clips.take(np.arange(*self._clips.files.searchsorted([file, file + 1])))

    def _error(self, file: int, cause: str, rows: list[int] | None = None, remedy: str = "") -> DatasetError:
        """Damage to the episodes of `rows`, or else to all of the table's in `file`."""
        clips, path = self._by_row, self.files[file].path
        if rows is None:
            return DatasetError(
                Problem(path, tuple(clips.episodes[clips.files == file].tolist()), cause, remedy or SKIP_REMEDY)
            )
        episodes = np.unique(clips.episodes[clips.first_rows.searchsorted(rows, "right") - 1]).tolist()
        return DatasetError(Problem(path, tuple(episodes), cause, remedy or DECODING_REMEDY))
