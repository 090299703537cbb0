"""A camera column: stored frames, decoded, adjusted and cached."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.media.buffers import empty
from robowin.media.cache import CacheInfo, CacheOption, open_cache, parse_cache
from robowin.media.resize import Resize
from robowin.media.source import FrameSource, Job, Layout, Planes
from robowin.windows.planner import Ints

# A frozen dataclass from one frame [C, H, W] to another. Its repr is part of the disk cache's key.
Adjustment = Callable[[NDArray[Any]], NDArray[Any]]
Size = Sequence[int] | Resize
ImageSize = Size | Mapping[str, Size] | None


class Camera:
    """A column whose cells are frames `[C, H, W]`."""

    def __init__(
        self, source: FrameSource, adjustments: Sequence[Adjustment], cache: CacheOption, is_depth: bool
    ) -> None:
        self.source, self.adjustments, self.is_depth = source, tuple(adjustments), is_depth
        self._cache = open_cache(cache, source, repr(self.adjustments))

    @cached_property
    def layout(self) -> Layout:
        blank = self._adjusted(np.zeros(*self.source.layout))
        return Layout(np.shape(blank), blank[0].dtype)

    def take(self, rows: Ints) -> NDArray[Any]:
        """Frames `[*rows.shape, C, H, W]`. A row that is asked for twice is decoded once."""
        frames = empty((rows.size, *self.layout.shape), self.layout.dtype)
        wanted = rows.ravel()
        places: dict[int, list[int]] = {}
        for place in self._cache.fetch(wanted, frames):
            places.setdefault(wanted.item(place), []).append(place)
        if places:
            for job in self.source.jobs(list(places)):
                self._decode(job, places, frames)
        return frames.reshape(*rows.shape, *self.layout.shape)

    def cells(self, rows: Ints) -> list[Any]:
        """Encoded bytes where they are stored; otherwise decoded arrays `[C, H, W]`."""
        encoded = self.source.cells(rows)
        return list(self.take(rows)) if encoded is None else encoded

    def cache_info(self) -> CacheInfo:
        return self._cache.info()

    def _decode(self, job: Job, places: dict[int, list[int]], frames: NDArray[Any]) -> None:
        cache = self._cache
        # Another worker may have decoded this group of pictures since the batch began.
        if all(cache.copy(row, frames[place]) for row in job.rows for place in places.get(row, ())):
            return
        keeping = cache.has_room(self.layout)
        for row, planes in job.run(keeping):
            first, *repeats = places.pop(row, (None,))
            frame = empty(*self.layout) if first is None else frames[first]
            for channel, plane in enumerate(self._adjusted(planes)):
                frame[channel] = plane
            for place in repeats:
                frames[place] = frame
            if keeping:
                cache.put(row, frame)

    def _adjusted(self, planes: Planes) -> Planes:
        for adjust in self.adjustments:
            planes = adjust(np.asarray(planes))
        return planes


@dataclass(frozen=True)
class CameraOptions:
    """A user's `image_size` and `cache`, checked, from which a storage makes its cameras."""

    image_size: ImageSize = None
    cache: CacheOption = "auto"

    def __post_init__(self) -> None:
        parse_cache(self.cache)
        for size in self.image_size.values() if isinstance(self.image_size, Mapping) else [self.image_size]:
            _as_resize(size)

    def check_names(self, cameras: Collection[str]) -> None:
        if isinstance(self.image_size, Mapping) and (unknown := set(self.image_size) - set(cameras)):
            raise ValueError(
                f"image_size names unknown cameras {sorted(unknown)}. Choose from {list(cameras)}."
            )

    def resize(self, name: str) -> Resize | None:
        return _as_resize(
            self.image_size.get(name) if isinstance(self.image_size, Mapping) else self.image_size
        )

    def camera(
        self,
        name: str,
        source: FrameSource,
        *,
        is_depth: bool = False,
        adjustments: Sequence[Adjustment] = (),
    ) -> Camera:
        """The camera `name`, whose frames pass through `adjustments`, the resize, and then the cache."""
        if resize := self.resize(name):
            adjustments = [*adjustments, replace(resize, depth=is_depth or resize.depth)]
        return Camera(source, adjustments, self.cache, is_depth)


def _as_resize(size: Any) -> Resize | None:
    if size is None or isinstance(size, Resize):
        return size
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ValueError(f"image_size takes (height, width), a Resize, or those by camera, not {size!r}.")
    return Resize(*size)
