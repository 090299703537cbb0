"""A camera stored as video files."""

import weakref
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Protocol

import av
import numpy as np
import xxhash
from typing_extensions import Self

from robowin.errors import SKIP_REMEDY, DatasetError, Message, Option, Problem, Remedy
from robowin.io.files import SourceFile, is_local
from robowin.media.color import VideoPicture, YuvPacking
from robowin.media.frames import RESIZE_REMEDY, DecodeJob, FrameSource, Layout, Packing
from robowin.media.video_alignment import Clips, Placement, Seconds, align, find_overruled_offsets
from robowin.media.video_decoder import decode, find_byte_range, release_decoders
from robowin.media.video_index import VideoFormat, VideoIndex, prefetch_index, read_index
from robowin.types import Ints

FORMAT_VOTES = 3
PREFETCHED_INDEXES = 64
MAX_INDEXED_FILES = 8192
MAX_NEIGHBORS_AHEAD = 1000
# Up to these sizes, every file's index is read to find the GOPs of a pooled shuffle.
MAX_EXACT_FILES = 256
MAX_EXACT_ROWS = 500_000
HASHED_ROWS = 1 << 20
DECODING_REMEDY = Remedy(
    "restore the file",
    Message("leave the episode out with `", Option("episodes"), "`; `robowin check --deep` finds all such"),
)


class Timestamps(Protocol):
    def take(self, rows: Ints) -> Any: ...


class VideoSource(FrameSource):
    """The `FrameSource` of video `files`. Frames are uint8 `[3, H, W]`, or uint16 codes `[1, H, W]` for depth.

    A file is indexed, and its episodes aligned with its frames, before the first of them is served. Methods name a
    file by its position in `files`.

    Args:
        clips: Where the metadata says that each episode is.
        fps: The frame rate that the dataset declares.
        tolerance_s: How far a frame may be from a row's time, where rows are matched by time.
        timestamps: Each row's seconds since its episode began. Without them, rows come at `fps`.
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
        self.files = files
        self.is_depth = is_depth
        self.fps = fps
        self._tolerance_s = tolerance_s
        self._timestamps = timestamps
        nonempty = np.flatnonzero(clips.lengths > 0)
        self._clips_by_file = clips.take(nonempty[clips.files[nonempty].argsort(kind="stable")])
        chosen = np.flatnonzero(self._clips_by_file.first_rows >= 0)
        self._clips_by_row = self._clips_by_file.take(chosen[self._clips_by_file.first_rows[chosen].argsort()])
        self._videos: dict[int, IndexedVideo] = {}
        self._allows_any_size = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_videos": {}}

    def __len__(self) -> int:
        return int((self._clips_by_row.first_rows + self._clips_by_row.lengths).max(initial=0))

    def allow_any_size(self) -> Self:
        source = copy(self)
        source._allows_any_size = True
        return source

    @cached_property
    def format(self) -> VideoFormat:
        """That of the first readable files; of two in three, if they differ in size."""
        formats = [index.format for index in islice(self._read_indexes(), FORMAT_VOTES)]
        usual_size = Counter(format.shown_size for format in formats).most_common(1)[0][0]
        return next(format for format in formats if format.shown_size == usual_size)

    @property
    def layout(self) -> Layout:
        if self.is_depth:
            return Layout((1, *self.format.shown_size), np.dtype(np.uint16))
        return Layout((3, *self.format.shown_size), np.dtype(np.uint8))

    @property
    def packing(self) -> Packing:
        if not self.is_depth and YuvPacking.suits(self.format):
            return YuvPacking(self.format.height, self.format.width)
        return super().packing

    @cached_property
    def identity(self) -> str:
        clips = self._clips_by_file
        settings = ([file.identity for file in self.files], self.fps, self._tolerance_s, self.is_depth)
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
        return bool(self.files) and not is_local(self.files[0])

    def path_of(self, row: int) -> str:
        clip = self._clips_by_row.first_rows.searchsorted(row, "right") - 1
        return self.files[self._clips_by_row.files[clip]].path

    def describe(self) -> dict[str, Any]:
        file, frame = self.locate(self._clips_by_row.first_rows.item(0))
        return {
            "storage": "video",
            "codec": self.format.codec,
            "pixel_format": self.format.pixel_format,
            "keyframe_interval": len(self.index(file).find_gop(frame)),
        }

    def jobs(self, rows: list[int]) -> list[DecodeJob]:
        return [
            DecodeJob(
                [row for same in wanted.values() for row in same],
                partial(self._decode, video, gop, wanted),
                partial(self._list_neighbors, video, gop, wanted),
            )
            for (video, gop), wanted in self._sort_into_gops(rows).items()
        ]

    def prefetch(self, rows: list[int]) -> None:
        if not self.is_remote:
            return
        ranges: dict[int, list[tuple[int, int]]] = {}
        for video, gop in self._sort_into_gops(rows):
            ranges.setdefault(video.file, []).append(find_byte_range(video.index, video.index.packets(gop)))
        for file, own in ranges.items():
            self.files[file].prefetch(own)

    def find_gop_starts(self, rows: Ints) -> Ints:
        """Find them exactly for few files and rows, and otherwise take every episode to have the first one's GOPs."""
        clips = self._clips_by_row
        if len(self.files) <= MAX_EXACT_FILES and len(self) <= MAX_EXACT_ROWS:
            return self._keyframe_rows[self._keyframe_rows.searchsorted(rows, "right") - 1]
        lengths = np.diff(self._list_keyframe_rows(0), append=clips.first_rows[0] + clips.lengths[0])
        first_rows = clips.first_rows[clips.first_rows.searchsorted(rows, "right") - 1]
        return rows - (rows - first_rows) % lengths.max()

    def origin(self, row: int) -> tuple[str, int]:
        file, frame = self.locate(row)
        return f"{self.files[file].identity} av {av.__version__} depth={self.is_depth}", frame

    def locate(self, row: int) -> tuple[int, int]:
        """Return the row's file, and the number of its frame there."""
        video, frame = next(self._locate_rows([row]))
        return video.file, frame

    def locate_run(self, row: int, length: int) -> tuple[int, Sequence[int]]:
        """Return the file of `length` rows of one episode from `row` on, and the numbers of their frames there."""
        video, _ = next(self._locate_rows([row]))
        first_rows = self._clips_by_row.first_rows
        first_row = first_rows.item(first_rows.searchsorted(row, "right") - 1)
        return video.file, video.frames[first_row][row - first_row : row - first_row + length]

    def find_episode_start(self, file: int, frame: int) -> int:
        """Return the first frame of the episode that shows `frame` of `file`."""
        return self._open(file).find_episode_start(frame)

    def index(self, file: int) -> VideoIndex:
        """Return the file's index, with keyframes that a copy of its packets can rely on."""
        index = self._open(file).index
        index.find_keyframes(self.files[file])
        return index

    def place_clips(self, times: Seconds, clips: Clips) -> dict[int, Placement]:
        """Match the rows of one file's `clips` with its frames, as `align` does. A subclass may have its own rule."""
        return align(times, clips, partial(self._read_row_times, clips), self.fps, self._tolerance_s)

    def damage(self) -> list[Problem]:
        """Verify every file, short of decoding it."""
        problems: list[Problem] = []
        for file in self._prefetch_indexes(self._list_used_files()):
            try:
                problems += self._open(file).damage
            except DatasetError as error:
                problems += error.require_damage()
        return problems

    def warnings(self) -> list[Problem]:
        """List the offsets that the videos overrule, and that LeRobot would believe. Damaged files are passed over."""
        problems = []
        for file in self._prefetch_indexes(self._list_used_files()):
            try:
                times = self._open(file).index.times
            except DatasetError as error:
                if not error.damage:
                    raise
                continue
            if problem := find_overruled_offsets(times, self._take_clips(file), self.fps, self._tolerance_s):
                problems.append(self._name_file(problem, file))
        return problems

    @cached_property
    def _keyframe_rows(self) -> Ints:
        """The rows that begin an episode or a GOP."""
        files = self._prefetch_indexes(self._clips_by_row.files.tolist())
        return np.concatenate([self._list_keyframe_rows(clip) for clip, _ in enumerate(files)])

    def _list_keyframe_rows(self, clip: int) -> Ints:
        first_row = self._clips_by_row.first_rows.item(clip)
        starts = [0]
        with suppress(DatasetError):  # Reading the episode reports it.
            video, _ = next(self._locate_rows([first_row]))
            frames = video.frames[first_row]
            while True:
                gop = video.index.find_gop(frames[starts[-1]])
                start = bisect_left(frames, gop.stop, starts[-1] + 1)
                if start == len(frames):
                    break
                starts.append(start)
        return first_row + np.array(starts)

    def _sort_into_gops(self, rows: list[int]) -> dict[tuple["IndexedVideo", range], dict[int, list[int]]]:
        """Sort `rows` by the GOP that holds them, and then by their frames."""
        gops: dict[tuple[IndexedVideo, range], dict[int, list[int]]] = {}
        for row, (video, frame) in zip(rows, self._locate_rows(rows), strict=True):
            try:
                gop = video.index.find_gop(frame)
            except DatasetError as error:
                raise self._complete_error(error, video.file, [row]) from None
            gops.setdefault((video, gop), {}).setdefault(frame, []).append(row)
        return gops

    def _list_neighbors(self, video: "IndexedVideo", gop: range, wanted: dict[int, list[int]]) -> list[int]:
        nearby = range(gop.start, min(gop.stop, max(wanted) + MAX_NEIGHBORS_AHEAD))
        return [row for row, frame in video.map_rows(nearby).items() if row not in wanted.get(frame, ())]

    def _locate_rows(self, rows: list[int]) -> Iterator[tuple["IndexedVideo", int]]:
        clips = self._clips_by_row
        owners = clips.first_rows.searchsorted(rows, "right") - 1
        files = self._prefetch_indexes(clips.files[owners].tolist())
        for row, clip, file in zip(rows, owners.tolist(), files, strict=True):
            video = self._open(file)
            first_row = clips.first_rows.item(clip)
            if first_row not in video.frames:
                episode = clips.episodes.item(clip)
                raise DatasetError(*(problem for problem in video.damage if episode in problem.episodes))
            yield video, video.frames[first_row][row - first_row]

    def _prefetch_indexes(self, files: list[int], together: int = PREFETCHED_INDEXES) -> Iterator[int]:
        """Yield `files`, with the headers of the next few on their way, so that remote ones load side by side."""
        for start in range(0, len(files), together):
            for file in set(files[start : start + together]).difference(self._videos):
                prefetch_index(self.files[file])
            yield from files[start : start + together]

    def _decode(
        self, video: "IndexedVideo", gop: range, wanted: dict[int, list[int]], neighbors: Collection[int]
    ) -> Iterator[tuple[int, VideoPicture]]:
        """Run the job of one GOP. `wanted` has the rows of each frame that is asked for."""
        format = video.index.format
        episode_start = video.find_episode_start(min(wanted))
        rows = [same[0] for same in wanted.values()]
        extra: dict[int, list[int]] = {}
        if neighbors:
            frames = video.map_rows(gop)
            for row in neighbors:
                extra.setdefault(frames[row], []).append(row)
        try:
            for number, frame in decode(self.files[video.file], video.index, gop, wanted, episode_start, extra):
                if (frame.width, frame.height) != (format.width, format.height) and not self._allows_any_size:
                    cause = f"frame {number} is {frame.width}x{frame.height}, unlike the rest of the video"
                    raise self._make_error(video.file, cause, rows, RESIZE_REMEDY)
                picture = VideoPicture(frame, self.is_depth, format.quarter_turns)
                for row in chain(wanted.get(number, ()), extra.get(number, ())):
                    yield row, picture
        except DatasetError as error:
            raise self._complete_error(error, video.file, rows) from error.__cause__

    def _open(self, file: int) -> "IndexedVideo":
        """Index and align `file`, unless that is remembered."""
        if (video := self._videos.get(file)) is None:
            index = self._read_index(file)
            self._check_format(file, index.format)
            if len(self._videos) >= MAX_INDEXED_FILES:
                self._videos.popitem()  # The newest goes: under a shuffle, none is worth more than another.
            video = self._videos[file] = self._align_episodes(file, index)
            weakref.finalize(video, release_decoders, self.files[file])
        return video

    def _check_format(self, file: int, found: VideoFormat) -> None:
        """Refuse a file of another size than the camera's, or whose depth values would mean something else."""
        usual = self.format
        if found.shown_size != usual.shown_size and not self._allows_any_size:
            sizes = ["{1}x{0}".format(*each.shown_size) for each in (found, usual)]
            cause = f"the video is {sizes[0]}, and the camera's others are {sizes[1]}"
            raise self._make_error(file, cause, remedy=RESIZE_REMEDY)
        if self.is_depth and found.pixel_type != usual.pixel_type:
            formats = f"{found.pixel_format}, and the camera's first {usual.pixel_format}"
            raise self._make_error(file, f"the depth video has the pixel format {formats}")

    def _align_episodes(self, file: int, index: VideoIndex) -> "IndexedVideo":
        clips = self._take_clips(file)
        placements = self.place_clips(index.times, clips)
        frames: dict[int, Sequence[int]] = {}
        damaged: dict[Problem, list[int]] = {}
        for clip, placement in sorted(placements.items()):
            if isinstance(placement, Problem):
                damaged.setdefault(placement, []).append(clips.episodes.item(clip))
            elif index.shown is None:
                frames[clips.first_rows.item(clip)] = placement
            else:
                frames[clips.first_rows.item(clip)] = index.shown[np.asarray(placement)].data
        damage = [self._name_file(replace(problem, episodes=tuple(ids)), file) for problem, ids in damaged.items()]
        return IndexedVideo(file, index, frames, damage)

    def _read_row_times(self, clips: Clips, clip: int) -> Seconds:
        positions = np.arange(clips.lengths[clip])
        if self._timestamps is None:
            return positions / self.fps
        return np.asarray(self._timestamps.take(clips.first_rows[clip] + positions), dtype=np.float64).ravel()

    def _read_indexes(self) -> Iterator[VideoIndex]:
        """Yield the indexes of the readable files, and raise if there is none."""
        files = self._list_used_files()
        failures = []
        for file in self._prefetch_indexes(files, FORMAT_VOTES):
            try:
                yield self._read_index(file)
            except DatasetError as error:
                failures.append(error.args[0])
        if len(failures) == len(files):
            raise DatasetError(*failures or ["The camera has no episodes, so its frames have no size."])

    def _read_index(self, file: int) -> VideoIndex:
        try:
            return read_index(self.files[file])
        except DatasetError as error:
            raise self._complete_error(error, file) from error.__cause__

    def _list_used_files(self) -> list[int]:
        return np.unique(self._clips_by_row.files).tolist()

    def _take_clips(self, file: int) -> Clips:
        start, stop = self._clips_by_file.files.searchsorted([file, file + 1])
        return self._clips_by_file.take(np.arange(start, stop))

    def _name_file(self, problem: Problem, file: int) -> Problem:
        """Name the video in a problem of alignment: as its file, or in its cause if the metadata is at fault."""
        path = self.files[file].path
        if problem.file:
            return replace(problem, cause=Message(f"for {path}, ", problem.cause))
        return replace(problem, file=path)

    def _complete_error(self, error: DatasetError, file: int, rows: list[int] | None = None) -> DatasetError:
        """Give an error from `make_video_error` its file and episodes. Any other error is complete already."""
        if error.damage and not error.damage[0].file:
            return self._make_error(file, error.damage[0].cause, rows)
        return error

    def _make_error(self, file: int, cause: str, rows: list[int] | None = None, remedy: str = "") -> DatasetError:
        """Make the error for damage to the episodes of `rows`, or else to all of the table's in `file`."""
        clips = self._clips_by_row
        if rows is None:
            episodes = clips.episodes[clips.files == file]
            remedy = remedy or SKIP_REMEDY
        else:
            episodes = np.unique(clips.episodes[clips.first_rows.searchsorted(rows, "right") - 1])
            remedy = remedy or DECODING_REMEDY
        return DatasetError(Problem(self.files[file].path, tuple(episodes.tolist()), cause, remedy))


class IndexedVideo:
    """A verified file. `frames` has the frame of each row, for each undamaged episode of the table by its first row."""

    def __init__(self, file: int, index: VideoIndex, frames: dict[int, Sequence[int]], damage: list[Problem]) -> None:
        self.file = file
        self.index = index
        self.frames = frames
        self.damage = damage
        firsts = sorted((own[0] if isinstance(own, range) else min(own), row) for row, own in frames.items())
        self._first_frames = [frame for frame, _ in firsts]
        self._first_rows = [row for _, row in firsts]

    def find_episode_start(self, frame: int) -> int:
        """Return the first frame of the episode that shows `frame`."""
        return self._first_frames[bisect_right(self._first_frames, frame) - 1]

    def map_rows(self, frames: range) -> dict[int, int]:
        """Return the frame of each row that shows one of `frames`."""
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
