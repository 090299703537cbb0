"""A camera column: stored frames, decoded, adjusted and cached."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.errors import Message, Option
from robowin.io.buffers import empty
from robowin.media.frame_cache import CacheInfo, CacheOption, DiskCache, FrameCache, parse_cache_option
from robowin.media.frames import DecodeJob, FrameSource, Layout, Planes, copy_planes
from robowin.media.memory_cache import Budget, MemoryCache, get_auto_budget, open_budget
from robowin.media.resize import Resize
from robowin.types import Ints

# Short GOPs get their slots together, which spares trips through the cache's lock. Long ones get theirs one at a
# time, so that other readers do not wait for frames whose decoding has not begun.
ROWS_PER_RESERVATION = 128
# A camera's first read leaves out the rest of a longer GOP, since keeping it would delay the first batch by seconds.
MAX_FIRST_NEIGHBORS = 64
LABEL_NAME = re.compile(r"segmentation|mask|(?<![a-z])seg(?![a-z])", re.IGNORECASE)

# A frozen dataclass from one frame [C, H, W] to another. Its repr is part of the cache's key.
Adjustment = Callable[[NDArray[Any]], NDArray[Any]]
Size = Sequence[int] | Resize
ImageSize = Size | Mapping[str, Size] | None
# For each row that a read still lacks, its places among the frames asked for.
Places = dict[int, list[int]]


class Camera:
    """A column whose cells are frames `[C, H, W]`: those of `source`, after `adjustments`.

    They are cached within a `Budget` of memory, in a folder, or with None not at all.
    """

    def __init__(
        self, source: FrameSource, adjustments: Sequence[Adjustment], cache: Budget | Path | None, is_depth: bool
    ) -> None:
        self.source = source
        self.adjustments = tuple(adjustments)
        self.is_depth = is_depth
        self._adjusted = AdjustedSource(source, self.adjustments) if adjustments else source
        self.cache = _open_cache(cache, self._adjusted)

    @cached_property
    def layout(self) -> Layout:
        return self._adjusted.layout

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Frames `[*rows.shape, C, H, W]`. A row that is asked for twice is decoded once.

        They are written into `out [rows.size, C, H, W]`, if that is given.
        """
        frames = empty((rows.size, *self.layout.shape), self.layout.dtype) if out is None else out
        wanted = rows.ravel()
        places: Places = {}
        for place in self.cache.fetch(wanted, frames):
            places.setdefault(wanted.item(place), []).append(place)
        misses = self._decode_missing(places, frames) if places else 0
        self.cache.count(hits=rows.size - misses, misses=misses)
        return frames.reshape(*rows.shape, *self.layout.shape)

    def cells(self, rows: Ints) -> list[Any]:
        """Encoded bytes where they are stored; otherwise decoded arrays `[C, H, W]`."""
        encoded = self.source.cells(rows)
        return list(self.take(rows)) if encoded is None else encoded

    def prefetch(self, rows: Ints) -> None:
        """Start fetching the bytes of those of `rows [N]` that are not cached."""
        if absent := np.unique(rows[~self.cache.expects(rows)]).tolist():
            self.source.prefetch(absent)

    def cache_info(self) -> CacheInfo:
        return self.cache.info()

    def fill_cache(self, rows: Ints) -> int:
        """Decode those of the distinct `rows` that a cache on disk lacks, while it has room, and count them."""
        cache = self.cache
        if not isinstance(cache, DiskCache) or not cache.takes_frames():
            return 0
        if absent := [row for row in rows.tolist() if cache.read_slot(row) is None]:
            self.source.prefetch(absent)
            for job in self._adjusted.jobs(absent):
                for row, planes in job.run(()):
                    cache.put(row, 0, planes)
        return len(absent)

    def _decode_missing(self, places: Places, frames: NDArray[Any]) -> int:
        """Fill all `places` of `frames`, and return how many of them took decoding."""
        self.source.prefetch(list(places))
        jobs = self._adjusted.jobs(list(places))
        if not self.cache.takes_frames():
            return sum(self._run(job, (), {}, places, frames) for job in jobs)
        allowance = self.cache.measure_allowance()
        left_to_others = []
        misses = 0
        for bundle in _bundle_jobs(jobs, is_first_read=not self.cache.count_reads()):
            wanted = [row for job, _ in bundle for row in job.rows]
            expected = set(compress(wanted, self.cache.expects(np.array(wanted)).tolist()))
            left_to_others += [job for job, _ in bundle if expected.issuperset(job.rows)]
            own = [(job, neighbors) for job, neighbors in bundle if not expected.issuperset(job.rows)]
            wanted = [row for job, _ in own for row in job.rows]
            with self.cache.reserve(wanted, [row for _, neighbors in own for row in neighbors], allowance) as slots:
                allowance -= len(slots)
                for job, neighbors in own:
                    misses += self._run(job, [row for row in neighbors if row in slots], slots, places, frames)
        # Waiting comes last, when this reader holds no slot that another could be waiting for.
        for job in left_to_others:
            if not self._copy_when_written(job.rows, places, frames):
                misses += self._run(job, (), {}, places, frames)
        return misses

    def _run(
        self, job: DecodeJob, neighbors: Collection[int], slots: Mapping[int, int], places: Places, frames: NDArray[Any]
    ) -> int:
        """Decode a job's rows into their `places`. Those of them and of `neighbors` that have `slots` are cached."""
        for row, planes in job.run(neighbors):
            if row in slots:
                self.cache.put(row, slots[row], planes)
            if row in places:
                first, *repeats = places[row]
                copy_planes(frames[first], planes)
                for place in repeats:
                    frames[place] = frames[first]
        return sum(len(places[row]) for row in job.rows)

    def _copy_when_written(self, rows: list[int], places: Places, frames: NDArray[Any]) -> bool:
        """Wait for another reader to cache `rows`, and copy them. False if any is not there after all."""
        self.cache.wait_for(np.array(rows))
        return not any(
            self.cache.fetch(np.array([row]), frames[place : place + 1]) for row in rows for place in places[row]
        )


@dataclass(frozen=True)
class AdjustedSource(FrameSource):
    """The frames of `source` after `adjustments`, such as a resize."""

    source: FrameSource
    adjustments: tuple[Adjustment, ...]

    def __len__(self) -> int:
        return len(self.source)

    @property
    def layout(self) -> Layout:
        blank = self._adjust(np.zeros(*self.source.layout))
        return Layout(blank.shape, blank.dtype)

    @property
    def identity(self) -> str:
        return f"{self.source.identity} {self.adjustments}"

    def jobs(self, rows: list[int]) -> Iterator[DecodeJob]:
        return (job._replace(run=partial(self._run, job)) for job in self.source.jobs(rows))

    def origin(self, row: int) -> tuple[str, int]:
        name, number = self.source.origin(row)
        return f"{name} {self.adjustments}", number

    def path_of(self, row: int) -> str:
        return self.source.path_of(row)

    def describe(self) -> dict[str, Any]:
        return self.source.describe()

    def _run(self, job: DecodeJob, neighbors: Collection[int]) -> Iterator[tuple[int, Planes]]:
        return ((row, self._adjust(planes)) for row, planes in job.run(neighbors))

    def _adjust(self, planes: Planes) -> NDArray[Any]:
        frame = np.asarray(planes)
        for adjust in self.adjustments:
            frame = adjust(frame)
        return np.ascontiguousarray(frame)


@dataclass(frozen=True)
class CameraOptions:
    """A user's `image_size` and `cache`, checked, from which a storage makes its cameras."""

    image_size: ImageSize = None
    cache: CacheOption = "auto"
    # The budget of a `cache` that is a size, once there is a camera. All the cameras share it.
    _budgets: list[Budget] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        parse_cache_option(self.cache)
        for size in self.image_size.values() if isinstance(self.image_size, Mapping) else [self.image_size]:
            _as_resize(size)

    def __reduce__(self) -> tuple[Any, ...]:
        return CameraOptions, (self.image_size, self.cache)

    def check_names(self, cameras: Collection[str]) -> None:
        """Refuse an `image_size` that names anything but `cameras`."""
        if isinstance(self.image_size, Mapping) and (unknown := set(self.image_size) - set(cameras)):
            choices = f" names unknown cameras {sorted(unknown)}. Choose from {list(cameras)}."
            raise ValueError(Message(Option("image_size"), choices))

    def resize(self, name: str, is_depth: bool = False) -> Resize | None:
        """The resize of the camera `name`, if it has one."""
        resize = _as_resize(self.image_size.get(name) if isinstance(self.image_size, Mapping) else self.image_size)
        return replace(resize, depth=True) if resize and is_depth else resize

    def camera(
        self, name: str, source: FrameSource, *, is_depth: bool = False, adjustments: Sequence[Adjustment] = ()
    ) -> Camera:
        """The camera `name`, whose frames pass through `adjustments`, the resize, and then the cache."""
        if resize := self.resize(name, is_depth):
            adjustments = [*adjustments, resize]
            source = source.allow_any_size()
        return Camera(source, adjustments, self._choose_cache(source), is_depth)

    def infer_camera(self, name: str, source: FrameSource) -> Camera:
        """Make a camera of a format that declares neither depth nor labels, so that its name must tell."""
        if (resize := self.resize(name)) and looks_like_labels(name, lambda: source.layout.shape):
            return self.camera(name, source, adjustments=[replace(resize, depth=True)])
        return self.camera(name, source, is_depth=looks_like_depth(name, lambda: source.layout.shape))

    def _choose_cache(self, source: FrameSource) -> Budget | Path | None:
        setting = parse_cache_option(self.cache)
        if setting is None or isinstance(setting, Path):
            return setting
        if setting == "auto":
            return get_auto_budget()
        if not self._budgets:
            self._budgets.append(open_budget(setting, source))
        return self._budgets[0]


def looks_like_depth(name: str, shape: Callable[[], Sequence[int]]) -> bool:
    """Whether a source that does not say so itself holds depth. `shape` may take decoding, so it is seldom called."""
    return "depth" in name and shape()[0] == 1


def looks_like_labels(name: str, shape: Callable[[], Sequence[int]]) -> bool:
    """Whether a source holds a segmentation. It is resized as depth is, since a blend of two labels is a third."""
    return bool(LABEL_NAME.search(name)) and shape()[0] == 1


def _open_cache(place: Budget | Path | None, source: FrameSource) -> FrameCache:
    # Both kinds write at offsets into sparse files, which Windows lacks.
    if place is None or not hasattr(os, "pwritev"):
        return FrameCache(source)
    return DiskCache(source, place) if isinstance(place, Path) else MemoryCache(source, place)


def _bundle_jobs(jobs: Iterable[DecodeJob], is_first_read: bool) -> Iterator[list[tuple[DecodeJob, list[int]]]]:
    """The jobs with their neighbors, in lists that each cover about `ROWS_PER_RESERVATION` rows, or one long GOP."""
    bundle = []
    num_rows = 0
    for job in jobs:
        neighbors = job.list_neighbors()
        if is_first_read and len(neighbors) > MAX_FIRST_NEIGHBORS:
            neighbors = []
        bundle.append((job, neighbors))
        num_rows += len(job.rows) + len(neighbors)
        if num_rows >= ROWS_PER_RESERVATION:
            yield bundle
            bundle = []
            num_rows = 0
    if bundle:
        yield bundle


def _as_resize(size: Any) -> Resize | None:
    if size is None or isinstance(size, Resize):
        return size
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ValueError(f"image_size takes (height, width), a Resize, or those by camera, not {size!r}.")
    return Resize(*size)
