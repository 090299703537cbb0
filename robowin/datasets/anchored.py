"""What every dataset of windows over one table has in common."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from robowin.checks import check_count
from robowin.datasets.batched import BatchedDataset
from robowin.datasets.reader import Field, WindowReader
from robowin.media.caching.cache import CacheInfo
from robowin.media.camera import Camera
from robowin.tables.table import Table
from robowin.transforms.batching import Batch
from robowin.windows.anchors import Anchors
from robowin.windows.planner import Ints


class AnchoredDataset(BatchedDataset):
    """Sample `i` is `fields` read around anchor `i`."""

    def __init__(self, table: Table, fields: Sequence[Field], anchors: Anchors) -> None:
        self.table, self.anchors = table, anchors
        self.reader = WindowReader(table, fields)

    def __len__(self) -> int:
        return len(self.anchors)

    def read(self, indices: Ints) -> Batch:
        return self.reader.read(*self.anchors.locate(indices))

    @property
    def cameras(self) -> dict[str, Camera]:
        return self.reader.cameras

    @property
    def decodes(self) -> bool:
        return bool(self.cameras)

    @property
    def skipped_episodes(self) -> list[int | str]:
        """The ids of the episodes that `on_damage="skip"` left out. `table.damage` says why."""
        return self.table.skipped_episodes

    def cache_info(self) -> CacheInfo:
        """The size and hit rate of the cameras' decoded-frame cache, over all threads and workers."""
        return sum((camera.cache_info() for camera in self.cameras.values()), CacheInfo())

    def filter_anchors(
        self,
        *,
        skip_first: int = 0,
        skip_last: int = 0,
        keep: ArrayLike | Callable[[Table], ArrayLike] | None = None,
    ) -> Self:
        """This dataset with fewer anchors. Windows stay whole, and still reach the frames left out.

        `skip_first` and `skip_last` count frames at each episode's ends. `keep` is one bool for each frame of
        the table, in order, or a function from the table to that.
        """
        check_count("skip_first", skip_first, least=0)
        check_count("skip_last", skip_last, least=0)
        lengths = self.table.episodes.lengths
        episodes, positions = self.anchors.locate(np.arange(len(self)))
        kept = (positions >= skip_first) & (positions < lengths[episodes] - skip_last)
        if keep is not None:
            mask = np.asarray(keep(self.table) if callable(keep) else keep)
            if mask.dtype != bool or mask.shape != (len(self.table),):
                raise ValueError(
                    f"keep must be {len(self.table)} bools, one a frame, not {mask.dtype} of shape {mask.shape}."
                )
            kept &= mask[(lengths.cumsum() - lengths)[episodes] + positions]
        filtered = copy.copy(self)
        filtered.anchors = self.anchors.kept(kept)
        return filtered
