"""Frames changed between the decoder and the cache, such as by a resize."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.media.source import FrameSource, Job, Layout, Planes
from robowin.windows.planner import Ints

# A frozen dataclass from one frame [C, H, W] to another. Its repr is part of the disk cache's key.
Adjustment = Callable[[NDArray[Any]], NDArray[Any]]

RESIZE_REMEDY = "Pass image_size=(height, width) to read all frames at one size, or leave those episodes out."


@dataclass(frozen=True)
class AdjustedSource:
    source: FrameSource
    adjustments: tuple[Adjustment, ...]

    def __len__(self) -> int:
        return len(self.source)

    @property
    def layout(self) -> Layout:
        blank = self._adjusted(np.zeros(*self.source.layout))
        return Layout(blank.shape, blank.dtype)

    def jobs(self, rows: list[int]) -> Iterator[Job]:
        return (Job(job.rows, partial(self._run, job)) for job in self.source.jobs(rows))

    def origin(self, row: int) -> tuple[str, int]:
        name, number = self.source.origin(row)
        return f"{name} {self.adjustments}", number

    def cells(self, rows: Ints) -> None:
        return None

    def _run(self, job: Job, neighbours: bool) -> Iterator[tuple[int, Planes]]:
        return ((row, self._adjusted(planes)) for row, planes in job.run(neighbours))

    def _adjusted(self, planes: Planes) -> NDArray[Any]:
        frame = np.asarray(planes)
        for adjust in self.adjustments:
            frame = adjust(frame)
        return np.ascontiguousarray(frame)
