"""The cameras of a replay buffer: arrays of pictures, whose chunks decode as GOPs do, and videos beside the store."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robowin.errors import DatasetError, Problem, Remedy
from robowin.formats.zarr.arrays import ZarrArray
from robowin.io.files import SourceFile, hash_identity
from robowin.media.frames import DecodeJob, FrameSource, Layout
from robowin.media.images import GOLDEN_RATIO
from robowin.media.video_alignment import Clips, Placement, Seconds
from robowin.media.video_source import VideoSource
from robowin.tables.pictures import as_frame, channels_first
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S, Episodes

PICTURE_NAME = re.compile(r"img|image|rgb|cam", re.IGNORECASE)
# Rows are decoded and converted in runs of this size, which stay in the processor's cache.
RUN_BYTES = 2 << 20
# Reading this many unwanted rows costs less than starting another run.
MAX_SKIPPED_ROWS = 2
RANGE_VOTES = 5
MAX_RANGE_PROBES = 64
# Resizing may take pictures in [0, 1] a little past 1, but not this far.
MIN_BRIGHTEST_OF_255 = 2
# diffusion_policy shows a video's last frame for up to this many rows after it.
MAX_REPEATED_ROWS = 10
# Of a row's period. A frame this much before a row still counts as at its time.
TIME_SLACK = 1e-5


class PixelRange(NamedTuple):
    """How stored floats become frames. `white` is the value of a full channel, or None to keep them as they are."""

    white: int | None = None
    is_eight_bit: bool = False


@dataclass(frozen=True, eq=False)
class ChunkSource(FrameSource):
    """The camera `name`, stored in `array`, for `episodes` that begin at its rows `stored_starts`, which ascend."""

    name: str
    array: ZarrArray
    episodes: Episodes
    stored_starts: Ints
    store_identity: str

    def __len__(self) -> int:
        return self.episodes.num_frames

    @cached_property
    def layout(self) -> Layout:
        dtype = np.dtype(np.uint8) if self._range.is_eight_bit else as_frame(np.empty((1, 1), self.array.dtype)).dtype
        return Layout(measure_picture(self.array), dtype)

    @cached_property
    def identity(self) -> str:
        rows = hash_identity((self.stored_starts.tolist(), self.episodes.lengths.tolist()))
        return f"{self.store_identity} {self.array.prefix!r} {rows}"

    @property
    def is_remote(self) -> bool:
        return self.array.store.is_remote

    def jobs(self, rows: list[int]) -> list[DecodeJob]:
        numbers = self._to_stored(np.array(rows, np.int64)) // self.array.chunk_rows
        chunks: dict[int, list[int]] = {}
        for row, number in zip(rows, numbers.tolist(), strict=True):
            chunks.setdefault(number, []).append(row)
        return [
            DecodeJob(own, partial(self._run, number, own), partial(self._list_neighbors, number, own))
            for number, own in chunks.items()
        ]

    def find_gop_starts(self, rows: Ints) -> Ints:
        stored = self._to_stored(rows)
        return self._count_rows_before(stored - stored % self.array.chunk_rows)

    def prefetch(self, rows: list[int]) -> None:
        if self.is_remote:
            self.array.prefetch(np.unique(self._to_stored(np.array(rows, np.int64)) // self.array.chunk_rows).tolist())

    def origin(self, row: int) -> tuple[str, int]:
        stored = int(self._to_stored(row))
        if version := self.array.store.version:
            return f"{version}:{self.array.prefix}", stored
        number, position = divmod(stored, self.array.chunk_rows)
        files = hash_identity([file.identity for file in self.array.pin_chunks([number])])
        return f"{self.store_identity}:{self.array.prefix}:{number}:{files}:{self._range}", position

    def path_of(self, row: int) -> str:
        return self.array.name_chunk(int(self._to_stored(row)) // self.array.chunk_rows)

    def describe(self) -> dict[str, Any]:
        codecs = " and ".join(codec.name for codec in self.array.codec.codecs) or "raw"
        form = f"{self.array.dtype.name}, {codecs}, {self.array.chunk_rows} a chunk"
        return {"storage": "image" if self.array.codec.image_format else "raw", "format": form}

    def damage(self) -> list[Problem]:
        """Decode every chunk. Image codecs are too slow for that, so of their chunks only empty ones are found."""
        problems: list[Problem] = []
        for number in self.list_chunks():
            if self.array.codec.image_format and all(file.size for file in self.array.pin_chunks([number])):
                continue
            try:
                for _ in self._run(number, list(self._find_rows(number)), ()):
                    pass
            except DatasetError as error:
                problems += error.require_damage()
        return problems

    def list_chunks(self) -> list[int]:
        """List the numbers of the chunks that hold the episodes."""
        extents = zip(self.stored_starts.tolist(), self.episodes.lengths.tolist(), strict=True)
        numbers = (number for start, length in extents for number in self.array.find_chunks(start, start + length))
        return list(dict.fromkeys(numbers))

    @cached_property
    def _range(self) -> PixelRange:
        """Judge float pictures by a few from all over the array, so that the choice of episodes does not matter."""
        if self.array.dtype.kind != "f" or "depth" in self.name:
            return PixelRange()
        samples = list(islice(self._sample_pictures(), RANGE_VOTES)) or [np.zeros(1, self.array.dtype)]
        pixels = np.concatenate([sample.ravel() for sample in samples])
        for white in (255, 1):
            if (white == 1 or pixels.max() > 1) and _to_eight_bit(pixels, white) is not None:
                return PixelRange(white, is_eight_bit=True)
        is_named = PICTURE_NAME.search(self.name)
        return PixelRange(
            255 if is_named and pixels.min() >= 0 and MIN_BRIGHTEST_OF_255 < pixels.max() <= 255 else None
        )

    def _sample_pictures(self) -> Iterator[NDArray[Any]]:
        """Yield readable pictures that are not black, as black is the same in every range."""
        steps = np.arange(MAX_RANGE_PROBES if len(self.array) else 0)
        for row in dict.fromkeys((steps * GOLDEN_RATIO % 1 * len(self.array)).astype(np.int64).tolist()):
            number, position = divmod(row, self.array.chunk_rows)
            with suppress(DatasetError):  # Reading the row reports it.
                if (picture := self.array.open_chunk(number)(position, position + 1)).any():
                    yield picture.copy()

    def _to_stored(self, rows: Any) -> Any:
        owners = self.episodes.find_owners(rows)
        return rows - self.episodes.starts[owners] + self.stored_starts[owners]

    def _count_rows_before(self, stored: Ints) -> Ints:
        """Count the table's rows that lie before each of these rows of the array."""
        owners = np.maximum(self.stored_starts.searchsorted(stored, "right") - 1, 0)
        inside = np.minimum(np.maximum(stored - self.stored_starts[owners], 0), self.episodes.lengths[owners])
        return self.episodes.starts[owners] + inside

    def _find_rows(self, number: int) -> range:
        return range(*self._count_rows_before(np.array([number, number + 1]) * self.array.chunk_rows))

    def _list_neighbors(self, number: int, rows: list[int]) -> list[int]:
        if self.array.chunk_rows == 1:
            return []
        wanted = set(rows)
        return [row for row in self._find_rows(number) if row not in wanted]

    def _run(self, number: int, rows: list[int], neighbors: Collection[int]) -> Iterator[tuple[int, NDArray[Any]]]:
        remaining = set(rows)
        if neighbors:
            with suppress(DatasetError):  # It may be only a neighbor's damage.
                for row, frame in self._decode(number, sorted([*rows, *neighbors])):
                    remaining.discard(row)
                    yield row, frame
        try:
            yield from self._decode(number, sorted(remaining)) if remaining else ()
        except DatasetError as error:
            if not error.damage:
                raise
            episodes = self.episodes.ids[np.unique(self.episodes.find_owners(self._find_rows(number)))].tolist()
            raise DatasetError(replace(error.damage[0], episodes=tuple(episodes))) from error.__cause__

    def _decode(self, number: int, rows: list[int]) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield the frames of `rows`, which ascend within one chunk."""
        read_rows = self.array.open_chunk(number)
        positions = (self._to_stored(np.array(rows)) - number * self.array.chunk_rows).tolist()
        for run in _split_into_runs(positions, max(RUN_BYTES // self.array.row_bytes, 1)):
            first = positions[run.start]
            pictures = read_rows(first, positions[run.stop - 1] + 1)
            if len(pictures) > len(run):
                pictures = pictures[np.array(positions[run.start : run.stop]) - first]
            yield from zip(rows[run.start : run.stop], map(as_frame, self._convert(pictures, number)), strict=True)

    def _convert(self, pictures: NDArray[Any], number: int) -> NDArray[Any]:
        white, is_eight_bit = self._range
        if white is None:
            return pictures
        if not is_eight_bit:
            return pictures.astype(np.float32) / np.float32(white)
        if (pixels := _to_eight_bit(pictures, white)) is None:
            cause = f"the array's pictures have 256 levels from 0 to {white}, and one in this chunk has other values"
            remedy = Remedy("store all pictures in one range", "leave those episodes out")
            raise DatasetError(Problem(self.array.name_chunk(number), (), cause, remedy))
        return pixels


class EpisodeVideos(VideoSource):
    """One video for each of `episodes`, which starts with it, and may have a higher rate and go on for longer.

    A row shows the first frame at or after its time. Without the rows' `fps`, each must have exactly one frame.
    """

    def __init__(self, files: Sequence[SourceFile], episodes: Episodes, fps: float | None) -> None:
        count = len(episodes)
        clips = Clips(
            episodes.ids, np.arange(count), np.zeros(count), np.full(count, np.nan), episodes.lengths, episodes.starts
        )
        super().__init__(files, clips, fps=fps or 0, tolerance_s=DEFAULT_TOLERANCE_S, timestamps=None)

    def warnings(self) -> list[Problem]:
        return []

    def place_clips(self, times: Seconds, clips: Clips) -> dict[int, Placement]:
        rows = np.arange(clips.lengths.item(0))
        if self.fps:
            frames = np.floor(times * self.fps + TIME_SLACK).searchsorted(rows)
            fits = (frames == len(times)).sum() <= MAX_REPEATED_ROWS
            cause = f"the video ends at {times[-1]:.2f} s, and its episode at {rows[-1] / self.fps:.2f} s"
        else:
            frames = rows
            fits = len(times) == len(rows)
            cause = f"the video has {len(times)} frames for {len(rows)} rows, and no even 'timestamp' matches them"
        return {0: np.minimum(frames, len(times) - 1).data if fits else Problem("", (), cause)}


def measure_picture(array: ZarrArray) -> tuple[int, ...]:
    """Give the `(C, H, W)` of an array of pictures."""
    return channels_first(np.broadcast_to(0, array.shape[1:])).shape


def _to_eight_bit(pictures: NDArray[Any], white: int) -> NDArray[np.uint8] | None:
    """Convert floats from 0 to `white`. Return None unless each is one of 256 even levels."""
    with np.errstate(invalid="ignore", over="ignore"):
        if white == 255:
            pixels = pictures.astype(np.uint8)
            return pixels if np.array_equal(pixels, pictures) else None
        levels = pictures * np.float32(255) if pictures.itemsize > 2 else pictures.astype(np.float32) * 255
        pixels = np.rint(levels).astype(np.uint8)
        # A level divided by 255 was rounded to the stored dtype, and perhaps to float32 before that.
        tolerance = 255 * max(np.finfo(pictures.dtype).eps, np.finfo(np.float32).eps)
        return pixels if np.abs(levels - pixels).max() <= tolerance else None


def _split_into_runs(positions: list[int], max_span: int) -> Iterator[range]:
    """Divide the places of ascending `positions` into runs that are worth one read."""
    start = 0
    for place, position in enumerate(positions[1:], 1):
        if position - positions[place - 1] > MAX_SKIPPED_ROWS + 1 or position - positions[start] >= max_span:
            yield range(start, place)
            start = place
    yield range(start, len(positions))
