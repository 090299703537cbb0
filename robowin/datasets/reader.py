"""The one read path: plan a batch of windows, then gather each column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from robowin.media.pixels import to_float
from robowin.tables.columns import Column
from robowin.tables.table import Table
from robowin.transforms.batching import Batch
from robowin.windows.planner import Ints, Mask, Window, plan

Gather = Callable[[Column, Ints, Mask | None], Any]


def as_stored(column: Column, rows: Ints, is_pad: Mask | None) -> Any:
    """A tensor of the stored dtype, or lists."""
    values = column.take(rows)
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def as_float_pixels(column: Column, rows: Ints, is_pad: Mask | None) -> torch.Tensor:
    """Camera frames as float32: eight-bit pixels in [0, 1], deeper ones in their own units."""
    return torch.from_numpy(to_float(np.asarray(column.take(rows))))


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
    """Reads `fields` around anchors. It has no state that reading changes, so threads share it."""

    def __init__(self, table: Table, fields: Sequence[Field]) -> None:
        self.table, self.fields = table, tuple(fields)
        # Opened now, so that damage shows at once and workers inherit the columns.
        self.columns = self._open()

    @cached_property
    def columns(self) -> dict[str, Column]:
        return self._open()

    def read(self, episodes: Ints, positions: Ints) -> Batch:
        """The batch around the anchors at `positions [B]` of the table's `episodes [B]`, also by position."""
        starts, lengths = self.table.episodes.starts[episodes], self.table.episodes.lengths[episodes]
        anchor_rows = starts + positions
        if len(anchor_rows):
            # Columns in memory cannot mix versions, so one look a batch is enough to report a change.
            self.table.storage.verify(anchor_rows.item(0))
        batch: Batch = {}
        windows: dict[bytes, Window] = {}
        for field in self.fields:
            column = self.columns[field.column]
            if field.offsets is None:
                batch[field.column] = field.gather(column, anchor_rows, None)
                continue
            key = field.offsets.tobytes()
            if key not in windows:
                windows[key] = plan(positions, lengths, starts, field.offsets)
            rows, is_pad = windows[key]
            batch[field.column] = field.gather(column, rows, is_pad)
            if field.mask:
                batch[field.mask] = torch.from_numpy(is_pad.copy())
        return batch

    def _open(self) -> dict[str, Column]:
        return self.table.open(field.column for field in self.fields)

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "fields": self.fields}
