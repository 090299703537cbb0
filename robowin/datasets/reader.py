"""The one read path: plan a batch of windows, then gather each column."""

import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from robowin.errors import DatasetError
from robowin.io.buffers import empty
from robowin.io.system import count_cores
from robowin.media.camera import Camera
from robowin.media.frames import to_float
from robowin.tables.columns import NO_ROWS, Column, nest_like
from robowin.tables.table import Table
from robowin.transforms.base import Batch
from robowin.types import Ints, Mask
from robowin.windows import ANCHOR_ONLY, Window, plan_windows

Gather = Callable[[Column, Ints, Mask | None], Any]

# The share of the time that may go to looking at all of a batch's files.
VERIFYING_SHARE = 0.01


def as_stored(column: Column, rows: Ints, is_pad: Mask | None) -> Any:
    """A tensor of the stored dtype, or lists."""
    values = column.take(rows)
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def as_float_pixels(column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Camera frames as float32: eight-bit pixels in [0, 1], deeper ones in their own units."""
    return torch.from_numpy(to_float(np.asarray(column.take(rows))))


def as_cells(column: Column, rows: Ints, is_pad: Mask | None) -> list[Any]:
    return nest_like(rows, column.cells(rows.ravel()))


def no_values(column: Column, rows: Ints, is_pad: Mask | None) -> None:
    """For a field that is wanted only for its mask."""


def as_uint8_pixels(column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Camera frames: eight-bit pixels as they are, deeper ones as float32."""
    frames = np.asarray(column.take(rows))
    return torch.from_numpy(frames if frames.dtype == np.uint8 else to_float(frames))


@dataclass(frozen=True)
class AsDtype:
    dtype: torch.dtype

    def __call__(self, column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
        return torch.from_numpy(np.asarray(column.take(rows))).to(self.dtype)


@dataclass(frozen=True, eq=False)
class PaddedCells:
    """Raw cells, with a copy of `cell` for each frame outside the episode."""

    cell: Any

    def __call__(self, column: Column, rows: Ints, is_pad: Any) -> list[Any]:
        stored = iter(column.cells(rows[~is_pad]))
        return [[copy.deepcopy(self.cell) if pad else next(stored) for pad in window] for window in is_pad.tolist()]


@dataclass(frozen=True, eq=False)
class PaddedTensor:
    """What `gather` gives, with `value`, of the same dtype, for each frame outside the episode."""

    gather: Gather
    value: np.ndarray

    def __call__(self, column: Column, rows: Ints, is_pad: Any) -> torch.Tensor:
        if not is_pad.any():
            return self.gather(column, rows, None)
        values = empty((*rows.shape, *self.value.shape), self.value.dtype)
        values[~is_pad] = self.gather(column, rows[~is_pad], None).numpy()
        values[is_pad] = self.value
        return torch.from_numpy(values)


@dataclass(frozen=True)
class WithPlainFallback:
    """What `batched` gives. A camera refuses any odd frame, so then `transform` judges each window's `cells`."""

    batched: Gather
    cells: Gather
    transform: Callable[[list[Any]], torch.Tensor]

    def __call__(self, column: Column, rows: Ints, is_pad: Mask | None) -> Any:
        try:
            return self.batched(column, rows, is_pad)
        except DatasetError as damage:
            try:
                windows = [self.transform(cells) for cells in self.cells(column, rows, is_pad)]
            except (OSError, ValueError) as error:
                raise error from damage
        return torch.stack(windows) if len({(w.shape, w.dtype) for w in windows}) == 1 else windows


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
                rows, is_pad = windows[key] = windows.get(key) or plan_windows(
                    positions, lengths, starts, field.offsets
                )
            if threads > 1 and name in self.cameras:
                batch[name] = put_off[name] = partial(field.gather, self.columns[name], rows, is_pad)
            else:
                batch[name] = field.gather(self.columns[name], rows, is_pad)
            if field.mask and is_pad is not None:
                batch[field.mask] = torch.from_numpy(is_pad.copy())
        return batch | _side_by_side(put_off, threads) if put_off else batch

    def plan_cameras(self, episodes: Ints, positions: Ints) -> Iterator[tuple[Camera, Ints]]:
        """Yield each camera that `read` would decode for these anchors, with its rows `[B, T]`."""
        for field in self.fields:
            camera = self.cameras.get(field.column)
            if camera is not None and _decodes(field.gather, camera):
                offsets = ANCHOR_ONLY if field.offsets is None else field.offsets
                yield camera, self.table.episodes.plan(episodes, positions, offsets).rows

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
        return min(count_cores() // (worker.num_workers if worker else 1), len(self.cameras))

    def _open(self) -> dict[str, Column]:
        return self.table.open(field.column for field in self.fields)

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "fields": self.fields}


def _decodes(gather: Gather, camera: Camera) -> bool:
    """Whether `gather` decodes the frames of `camera`. Raw cells stay encoded where they are stored that way."""
    is_raw = gather is as_cells or isinstance(gather, PaddedCells)
    return not is_raw or camera.source.cells(NO_ROWS) is None


def _side_by_side(reads: dict[str, Callable[[], Any]], threads: int) -> Batch:
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(reads, pool.map(lambda read: read(), reads.values()), strict=True))
