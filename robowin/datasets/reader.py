"""The one read path: plan a batch of windows, then gather each column."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from robowin.datasets.gathers import Gather, as_stored
from robowin.media.camera import Camera
from robowin.storage.processes import own_cores
from robowin.tables.columns import Column
from robowin.tables.table import Table
from robowin.transforms.batching import Batch
from robowin.windows.planner import Ints, Window, plan

# The share of the time that may go to looking at all of a batch's files.
VERIFYING_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Field:
    """One column of a batch.

    With `offsets [T]`, `gather` gets rows `[B, T]` and their padding, which is also output under `mask`, if
    that is given. Without, it gets the anchors' rows `[B]`. It must pickle.
    """

    column: str
    offsets: Ints | None = None
    mask: str | None = None
    gather: Gather = as_stored


class WindowReader:
    """Reads `fields` around anchors. No result depends on an earlier read, so threads share it."""

    _next_full_look = 0.0

    def __init__(self, table: Table, fields: Sequence[Field]) -> None:
        self.table, self.fields = table, tuple(fields)
        # Opened now, so that damage shows at once and workers inherit the columns.
        self.columns = self._open()

    @cached_property
    def columns(self) -> dict[str, Column]:
        return self._open()

    @cached_property
    def cameras(self) -> dict[str, Camera]:
        return {name: column for name, column in self.columns.items() if isinstance(column, Camera)}

    def read(self, episodes: Ints, positions: Ints) -> Batch:
        """The batch around the anchors at `positions [B]` of the table's `episodes [B]`, also by position."""
        starts, lengths = self.table.episodes.starts[episodes], self.table.episodes.lengths[episodes]
        anchor_rows = starts + positions
        if len(anchor_rows):
            self._verify(anchor_rows)
        threads = self._camera_threads(anchor_rows) if len(self.cameras) > 1 else 1
        batch: Batch = {}
        windows: dict[bytes, Window] = {}
        put_off: dict[str, Callable[[], Any]] = {}
        for field in self.fields:
            name, rows, is_pad = field.column, anchor_rows, None
            if field.offsets is not None:
                key = field.offsets.tobytes()
                rows, is_pad = windows[key] = windows.get(key) or plan(positions, lengths, starts, field.offsets)
            if threads > 1 and name in self.cameras:
                batch[name] = put_off[name] = partial(field.gather, self.columns[name], rows, is_pad)
            else:
                batch[name] = field.gather(self.columns[name], rows, is_pad)
            if field.mask and is_pad is not None:
                batch[field.mask] = torch.from_numpy(is_pad.copy())
        return batch | _side_by_side(put_off, threads) if put_off else batch

    def _verify(self, rows: Ints) -> None:
        """Loaded columns cannot mix versions, so this only reports a change, and need not look at every file."""
        if len(rows) == 1 or (began := time.perf_counter()) < self._next_full_look:
            return self.table.storage.verify(rows.item(0))
        self.table.verify(rows)
        self._next_full_look = began + (time.perf_counter() - began) / VERIFYING_SHARE

    def _camera_threads(self, rows: Ints) -> int:
        """Cameras decode side by side where cores would otherwise idle, as under `dataset[i]`."""
        if threading.current_thread() is not threading.main_thread():
            return 1
        if all(camera.cache.holds(rows) for camera in self.cameras.values()):
            return 1
        worker = get_worker_info()
        return min(own_cores() // (worker.num_workers if worker else 1), len(self.cameras))

    def _open(self) -> dict[str, Column]:
        return self.table.open(field.column for field in self.fields)

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "fields": self.fields}


def _side_by_side(reads: dict[str, Callable[[], Any]], threads: int) -> Batch:
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(reads, pool.map(lambda read: read(), reads.values()), strict=True))
