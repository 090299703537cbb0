"""A camera column: stored frames, decoded, adjusted and cached."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.io.buffers import empty
from robowin.media.frame_cache import CacheInfo, CacheOption, CachePlace, cache_place, open_cache
from robowin.media.frames import DecodeJob, FrameSource, Layout, Planes, copy_planes
from robowin.media.resize import Resize
from robowin.types import Ints

# A frozen dataclass from one frame [C, H, W] to another. Its repr is part of the disk cache's key.
Adjustment = Callable[[NDArray[Any]], NDArray[Any]]


Size = Sequence[int] | Resize
ImageSize = Size | Mapping[str, Size] | None


@dataclass(frozen=True)
class AdjustedSource(FrameSource):
    """The frames of `source` after `adjustments`, such as a resize."""

    source: FrameSource
    adjustments: tuple[Adjustment, ...]

    def __len__(self) -> int:
        return len(self.source)

    @property
    def layout(self) -> Layout:
        blank = self._adjusted(np.zeros(*self.source.layout))
        return Layout(blank.shape, blank.dtype)

    def jobs(self, rows: list[int]) -> Iterator[DecodeJob]:
        return (job._replace(run=partial(self._run, job)) for job in self.source.jobs(rows))

    def origin(self, row: int) -> tuple[str, int]:
        name, number = self.source.origin(row)
        return f"{name} {self.adjustments}", number

    @property
    def identity(self) -> str:
        return f"{self.source.identity} {self.adjustments}"

    def path_of(self, row: int) -> str:
        return self.source.path_of(row)

    def describe(self) -> dict[str, Any]:
        return self.source.describe()

    def _run(self, job: DecodeJob, neighbors: Collection[int]) -> Iterator[tuple[int, Planes]]:
        return ((row, self._adjusted(planes)) for row, planes in job.run(neighbors))

    def _adjusted(self, planes: Planes) -> NDArray[Any]:
        frame = np.asarray(planes)
        for adjust in self.adjustments:
            frame = adjust(frame)
        return np.ascontiguousarray(frame)


class Camera:
    """A column whose cells are frames `[C, H, W]`: those of `source`, after `adjustments`."""

    def __init__(
        self, source: FrameSource, adjustments: Sequence[Adjustment], place: CachePlace, is_depth: bool
    ) -> None:
        self.source, self.adjustments, self.is_depth = source, tuple(adjustments), is_depth
        self._frames = AdjustedSource(source, self.adjustments) if adjustments else source
        self.cache = open_cache(place, self._frames)

    @cached_property
    def layout(self) -> Layout:
        return self._frames.layout

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Frames `[*rows.shape, C, H, W]`. A row that is asked for twice is decoded once.

        They are written into `out [rows.size, C, H, W]`, if that is given.
        """
        frames = empty((rows.size, *self.layout.shape), self.layout.dtype) if out is None else out
        wanted = rows.ravel()
        places: dict[int, list[int]] = {}
        for place in self.cache.fetch(wanted, frames):
            places.setdefault(wanted.item(place), []).append(place)
        if places:
            self.source.prefetch(list(places))
        jobs = self._frames.jobs(list(places)) if places else ()
        decoded = sum(self._decode(job, places, frames) for job in jobs)
        self.cache.count(hits=rows.size - decoded, misses=decoded)
        return frames.reshape(*rows.shape, *self.layout.shape)

    def cells(self, rows: Ints) -> list[Any]:
        """Encoded bytes where they are stored; otherwise decoded arrays `[C, H, W]`."""
        encoded = self.source.cells(rows)
        return list(self.take(rows)) if encoded is None else encoded

    def cache_info(self) -> CacheInfo:
        return self.cache.info()

    def fill_cache(self, rows: Ints) -> None:
        """Decode those of the distinct `rows` that are not cached yet, while there is room."""
        cache = self.cache
        if cache.has_room() and (absent := [row for row in rows.tolist() if cache.slot(row) is None]):
            self.source.prefetch(absent)
            for job in self._frames.jobs(absent):
                for row, planes in job.run(()):
                    cache.put(row, planes)

    def _decode(self, job: DecodeJob, places: dict[int, list[int]], frames: NDArray[Any]) -> int:
        """Fill and remove the `places` of the job's rows. Returns how many of them it had to decode."""
        cache, decoded = self.cache, 0
        # Another worker may have decoded this group of pictures since the batch began.
        if all(cache.copy(row, frames[place]) for row in job.rows for place in places.get(row, ())):
            return decoded
        keeping = cache.has_room()
        for row, planes in job.run(job.list_neighbors() if keeping else ()):
            if own := places.pop(row, None):
                decoded += len(own)
                copy_planes(frames[own[0]], planes)
                for place in own[1:]:
                    frames[place] = frames[own[0]]
            if keeping:
                cache.put(row, planes)
        return decoded


@dataclass(frozen=True)
class CameraOptions:
    """A user's `image_size` and `cache`, checked, from which a storage makes its cameras."""

    image_size: ImageSize = None
    cache: CacheOption = "auto"

    def __post_init__(self) -> None:
        cache_place(self.cache)
        for size in self.image_size.values() if isinstance(self.image_size, Mapping) else [self.image_size]:
            _as_resize(size)

    @cached_property
    def _place(self) -> CachePlace:
        """Made once, so that the cameras share one budget."""
        return cache_place(self.cache)

    def __reduce__(self) -> tuple[Any, ...]:
        return CameraOptions, (self.image_size, self.cache)

    def check_names(self, cameras: Collection[str]) -> None:
        if isinstance(self.image_size, Mapping) and (unknown := set(self.image_size) - set(cameras)):
            raise ValueError(f"image_size names unknown cameras {sorted(unknown)}. Choose from {list(cameras)}.")

    def resize(self, name: str, is_depth: bool = False) -> Resize | None:
        resize = _as_resize(self.image_size.get(name) if isinstance(self.image_size, Mapping) else self.image_size)
        return replace(resize, depth=True) if resize and is_depth else resize

    def camera(
        self,
        name: str,
        source: FrameSource,
        *,
        is_depth: bool = False,
        adjustments: Sequence[Adjustment] = (),
    ) -> Camera:
        """The camera `name`, whose frames pass through `adjustments`, the resize, and then the cache."""
        if resize := self.resize(name, is_depth):
            adjustments = [*adjustments, resize]
            source = source.allow_any_size()
        return Camera(source, adjustments, self._place, is_depth)


def looks_like_depth(name: str, shape: Callable[[], Sequence[int]]) -> bool:
    """For a source that does not say so itself. Its frames' `shape` may take some decoding, and is seldom asked."""
    return "depth" in name and shape()[0] == 1


def _as_resize(size: Any) -> Resize | None:
    if size is None or isinstance(size, Resize):
        return size
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ValueError(f"image_size takes (height, width), a Resize, or those by camera, not {size!r}.")
    return Resize(*size)
