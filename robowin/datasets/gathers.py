"""The forms that a column can take in a batch. A `Gather` makes one from the column, its rows and their padding."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from robowin.errors import DatasetError
from robowin.media.buffers import empty
from robowin.media.pixels import to_float
from robowin.tables.columns import Column, nested_like
from robowin.windows.planner import Ints, Mask

Gather = Callable[[Column, Ints, Mask | None], Any]


def as_stored(column: Column, rows: Ints, is_pad: Mask | None) -> Any:
    """A tensor of the stored dtype, or lists."""
    values = column.take(rows)
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def as_float_pixels(column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Camera frames as float32: eight-bit pixels in [0, 1], deeper ones in their own units."""
    return torch.from_numpy(to_float(np.asarray(column.take(rows))))


def as_cells(column: Column, rows: Ints, is_pad: Mask | None) -> list[Any]:
    return nested_like(rows, column.cells(rows.ravel()))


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
