"""Finding the frames in which a robot stands still."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robowin.checks import check_count
from robowin.tables.columns import Column
from robowin.tables.table import Table
from robowin.windows.planner import Ints, Mask, plan
from robowin.windows.runs import runs_of

ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class NotIdle:
    """A `keep` for `filter_anchors` that leaves out pauses: `min_frames` or more still frames in a row.

    A frame is still if no dimension of `column` changes by more than `threshold` on the way to the next one.
    `threshold` is in the column's units: one number, or one a dimension. If the column `is_velocity`, its
    values are taken as that change.
    """

    column: str
    threshold: float | Sequence[float] = 1e-3
    min_frames: int = 5
    is_velocity: bool = False

    def __post_init__(self) -> None:
        check_count("min_frames", self.min_frames)
        threshold = np.asarray(self.threshold)
        if threshold.dtype.kind not in "iuf" or not (threshold >= 0).all():
            raise ValueError(f"threshold must be a number, 0 or more, or a list of them, not {self.threshold!r}.")

    def __call__(self, table: Table) -> Mask:
        """One bool for each frame of `table`, in order: false in a pause."""
        column, episodes = self._open(table), table.episodes
        rows = episodes.rows()
        owners = episodes.owning(rows)
        still = np.empty(len(rows), dtype=bool)
        for start in range(0, len(rows), ROWS_AT_ONCE):
            at = slice(start, start + ROWS_AT_ONCE)
            starts, lengths = episodes.starts[owners[at]], episodes.lengths[owners[at]]
            # An episode's last frame has no next one, and is judged by the step that led to it.
            steps = plan(np.minimum(rows[at] - starts, lengths - 2), lengths, starts, np.arange(2)).rows
            still[at] = self._still(column, rows[at], *steps.T)
        _, run_lengths = runs_of(owners, still)
        return ~still | (run_lengths.repeat(run_lengths) < self.min_frames)

    def _open(self, table: Table) -> Column:
        table.check_names("column", [self.column])
        if table.kinds[self.column] != "numeric":
            raise ValueError(f"column must hold numbers, such as the state or action; {self.column!r} does not.")
        return table.open([self.column])[self.column]

    def _still(self, column: Column, rows: Ints, before: Ints, after: Ints) -> Mask:
        if self.is_velocity:
            change = np.asarray(column.take(rows), dtype=np.float64)
        else:
            change = np.subtract(column.take(after), column.take(before), dtype=np.float64)
        change, threshold = change.reshape(len(rows), -1), np.ravel(self.threshold)
        if len(threshold) not in (1, change.shape[1]):
            raise ValueError(
                f"{self.column!r} has {change.shape[1]} dimensions, and threshold is {self.threshold}. "
                "Give one number, or one for each."
            )
        return (np.abs(change) <= threshold).all(axis=1)
