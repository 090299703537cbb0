"""The one read path: `WindowReader` plans a batch of windows, and each field's gather reads its column."""

import copy
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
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

# Makes a batch's values from a column, the rows to read, and which of those are padding. It must pickle.
Gather = Callable[[Column, Ints, Mask | None], Any]

# The share of the time that may go to checking all of a batch's files.
VERIFYING_SHARE = 0.01


def as_stored(column: Column, rows: Ints, is_pad: Mask | None) -> Any:
    """Gather a tensor of the stored dtype, or lists."""
    values = column.take(rows)
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


@dataclass(frozen=True, eq=False)
class Field:
    """One column of a batch.

    With `offsets [T]`, `gather` gets rows `[B, T]` and their padding, which is also output under `mask`, if
    that is given. Without, it gets the anchors' rows `[B]`.
    """

    column: str
    offsets: Ints | None = None
    mask: str | None = None
    gather: Gather = as_stored


class WindowReader:
    """Reads `fields` around anchors. No result depends on an earlier read, so threads share it."""

    _next_full_check = 0.0

    def __init__(self, table: Table, fields: Sequence[Field]) -> None:
        self.table = table
        self.fields = tuple(fields)
        # Opened now, so that damage shows at once and workers inherit the columns.
        self.columns = self._open()

    @cached_property
    def columns(self) -> dict[str, Column]:
        return self._open()

    @cached_property
    def cameras(self) -> dict[str, Camera]:
        """The cameras among the columns, but for those that are read as placeholders."""
        names = [field.column for field in self.fields if field.gather is not no_pixels]
        return {name: column for name, column in self.columns.items() if isinstance(column, Camera) and name in names}

    def read(self, episodes: Ints, positions: Ints, out: Iterable[NDArray[Any]] | None = None) -> Batch:
        """Read the batch around the anchors at `positions [B]` of the table's `episodes [B]`, also by position.

        `out` has a buffer `[B, 3, H, W]` for each camera's field, in order. The anchors' frames are then written
        there as RGB, in place of what the field gathers.
        """
        starts = self.table.episodes.starts[episodes]
        lengths = self.table.episodes.lengths[episodes]
        anchor_rows = starts + positions
        if len(anchor_rows):
            self._verify(anchor_rows)
        threads = self._count_camera_threads(anchor_rows) if len(self.cameras) > 1 else 1
        buffers = None if out is None else iter(out)

        batch: Batch = {}
        windows: dict[bytes, Window] = {}
        deferred: list[tuple[str, Callable[[], Any]]] = []
        for field in self.fields:
            name = field.column
            if field.offsets is None:
                rows = anchor_rows
                is_pad = None
            else:
                key = field.offsets.tobytes()
                if key not in windows:
                    windows[key] = plan_windows(positions, lengths, starts, field.offsets)
                rows, is_pad = windows[key]
            gather = field.gather
            if buffers is not None and name in self.cameras:
                gather = partial(_read_rgb, out=next(buffers))
            if threads > 1 and name in self.cameras:
                batch[name] = None  # Keeps the keys in the order of the fields.
                deferred.append((name, partial(gather, self.columns[name], rows, is_pad)))
            else:
                batch[name] = gather(self.columns[name], rows, is_pad)
            if field.mask and is_pad is not None:
                batch[field.mask] = torch.from_numpy(is_pad.copy())

        if deferred:
            with ThreadPoolExecutor(threads) as pool:
                futures = [(name, pool.submit(read)) for name, read in deferred]
            for name, future in futures:
                batch[name] = future.result()
        return batch

    def plan_cameras(self, episodes: Ints, positions: Ints) -> Iterator[tuple[Camera, Ints]]:
        """Yield each camera that `read` would decode for these anchors, with its rows `[B, T]`."""
        for field in self.fields:
            camera = self.cameras.get(field.column)
            if camera is not None and _decodes(field.gather, camera):
                offsets = ANCHOR_ONLY if field.offsets is None else field.offsets
                yield camera, self.table.episodes.plan(episodes, positions, offsets).rows

    def _verify(self, rows: Ints) -> None:
        """Raise if a file has changed: the first row's, and now and then those of all `rows`.

        Loaded columns cannot mix versions, so this only reports a change, and need not check every file each time.
        """
        if len(rows) == 1 or (began := time.perf_counter()) < self._next_full_check:
            return self.table.storage.verify(rows.item(0))
        self.table.verify(rows)
        self._next_full_check = began + (time.perf_counter() - began) / VERIFYING_SHARE

    def _count_camera_threads(self, rows: Ints) -> int:
        """Count the threads for decoding cameras side by side: more than one only where cores would idle."""
        if threading.current_thread() is not threading.main_thread():
            return 1
        # Ctrl-C could not end a thread that waits out an outage.
        if any(camera.source.is_remote for camera in self.cameras.values()):
            return 1
        if all(camera.cache.holds(rows) for camera in self.cameras.values()):
            return 1
        worker = get_worker_info()
        return min(count_cores() // (worker.num_workers if worker else 1), len(self.cameras))

    def _open(self) -> dict[str, Column]:
        return self.table.open(field.column for field in self.fields)

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "fields": self.fields}


def as_float_pixels(column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Gather camera frames as float32: eight-bit pixels in [0, 1], deeper ones in their own units."""
    return torch.from_numpy(to_float(np.asarray(column.take(rows))))


def as_cells(column: Column, rows: Ints, is_pad: Mask | None) -> list[Any]:
    """Gather raw cells, in lists nested like `rows`."""
    return nest_like(rows, column.cells(rows.ravel()))


def no_values(column: Column, rows: Ints, is_pad: Mask | None) -> None:
    """Gather nothing, for a field that is wanted only for its mask."""


def no_pixels(camera: Any, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Gather a placeholder `[C, 0, 0]` for each frame, without decoding."""
    return torch.empty(*rows.shape, 1 if camera.is_depth else 3, 0, 0)


def as_uint8_pixels(column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Gather camera frames: eight-bit pixels as they are, deeper ones as float32."""
    frames = np.asarray(column.take(rows))
    return torch.from_numpy(frames if frames.dtype == np.uint8 else to_float(frames))


@dataclass(frozen=True)
class AsDtype:
    """Gathers numbers as a tensor of `dtype`."""

    dtype: torch.dtype

    def __call__(self, column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
        return torch.from_numpy(np.asarray(column.take(rows))).to(self.dtype)


@dataclass(frozen=True, eq=False)
class PaddedCells:
    """Gathers raw cells, with a copy of `cell` for each frame outside the episode."""

    cell: Any

    def __call__(self, column: Column, rows: Ints, is_pad: Any) -> list[Any]:
        stored = iter(column.cells(rows[~is_pad]))
        return [[copy.deepcopy(self.cell) if pad else next(stored) for pad in window] for window in is_pad.tolist()]


@dataclass(frozen=True, eq=False)
class PaddedTensor:
    """Runs `gather`, and puts `value`, of the same dtype, in each frame outside the episode."""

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
    """Runs `batched`. If the camera refuses an odd frame, runs `transform` on each window's `cells` instead."""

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
        are_alike = len({(window.shape, window.dtype) for window in windows}) == 1
        return torch.stack(windows) if are_alike else windows


def _decodes(gather: Gather, camera: Camera) -> bool:
    """Whether `gather` decodes the frames of `camera`. Raw cells stay encoded where they are stored that way."""
    is_raw = gather is as_cells or isinstance(gather, PaddedCells)
    return not is_raw or camera.source.cells(NO_ROWS) is None


def _read_rgb(camera: Any, rows: Ints, is_pad: Mask | None, *, out: NDArray[Any]) -> NDArray[Any]:
    """Write frames into `out [B, 3, H, W]`, uint8 or float32. Alpha is left out, and grey fills all three channels."""
    channels = camera.layout.shape[0]
    colour = np.s_[:, : 1 if channels < 3 else 3]
    if out.dtype != np.uint8:
        to_float(camera.take(rows)[colour], out=out)
    elif channels == 3:
        camera.take(rows, out=out)
    else:
        out[...] = camera.take(rows)[colour]
    return out
