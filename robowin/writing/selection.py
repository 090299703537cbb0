"""Which frames are written: those of a table or dataset, less dropped episodes and idle frames."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from robowin.checks import check_flag
from robowin.datasets import motion
from robowin.errors import Message, Option, abridge
from robowin.tables.columns import Column
from robowin.tables.table import FrameTable, Table, as_table, choose_episodes
from robowin.types import Ints
from robowin.windows import Episodes

if TYPE_CHECKING:
    from robowin.datasets.base import AnchoredDataset

# Columns that mark an episode's first frame, and those that tell its outcome on its last.
START_MARKERS = re.compile(r"is_first")
END_MARKERS = re.compile(r"(next\.)?(dones?|success|rewards?|terminated|truncated|is_last|is_terminal|discount)")


@dataclass(frozen=True, eq=False)
class Selection:
    """The `table` of the frames to write, and the `columns` to write by default.

    `whole` has the same episodes before any frame was cut, and `with_idle` before the idle ones were.
    """

    table: Table
    columns: list[str]
    whole: Episodes
    with_idle: Episodes

    def count_cut_frames(self, rows: Ints) -> Ints:
        """Count the frames that were cut from the start of each row's episode."""
        episodes = self.table.episodes
        return (episodes.starts - self.whole.starts)[episodes.find_owners(rows)]

    def keep_markers(self, name: str, column: Column) -> Column:
        """If `column` marks an episode's start or end, move the cells of the idle ends onto the frames that remain."""
        kept = self.table.episodes
        before = self.with_idle
        if kept is not before and START_MARKERS.fullmatch(name):
            return _MovedCells(column, kept.starts, before.starts)
        if kept is not before and END_MARKERS.fullmatch(name):
            return _MovedCells(column, kept.starts + kept.lengths - 1, before.starts + before.lengths - 1)
        return column


def select_frames(
    source: "FrameTable | AnchoredDataset", drop_episodes: Iterable[int | str], trim_idle: bool
) -> Selection:
    """Take the frames of `source` that `write_lerobot` is to write. The other arguments are its own."""
    check_flag("trim_idle", trim_idle)
    if hasattr(source, "snapshot") or not hasattr(source, "__getitem__") or hasattr(source, "keys"):
        table = as_table(source, "write_lerobot")  # type: ignore[arg-type]
        columns = table.column_names
        dataset = None
    else:
        dataset = _check_dataset(source)
        table = dataset.table
        columns = [name for name in table.kinds if name in dataset.reader.columns or name == "timestamp"]
    is_dropped = choose_episodes(table.episodes.ids, drop_episodes, "drop_episodes")
    if is_dropped.any() and is_dropped.all():
        raise ValueError(Message("There is nothing to write: ", Option("drop_episodes"), " names every episode."))
    kept = table.episodes.take(~is_dropped) if dataset is None else _apply_filter(dataset, is_dropped)
    if not kept.num_frames:
        raise ValueError("There is nothing to write: the table has no frames.")
    whole = table.episodes.take(table.episodes.find_owners(kept.starts))
    table = replace(table, episodes=kept)
    return Selection(motion.trim_idle(table) if trim_idle else table, columns, whole, kept)


def _check_dataset(source: Any) -> "AnchoredDataset":
    from robowin.datasets.base import AnchoredDataset  # It imports torch, which writing a table does without.

    if isinstance(source, AnchoredDataset):
        return source
    kind = type(source).__name__
    raise TypeError(
        f"write_lerobot takes a robowin table or a dataset of one, not a {kind}. Pass your data through open_table "
        "first, which also merges a list of datasets. To choose frames, use filter_anchors."
    )


def _apply_filter(dataset: "AnchoredDataset", is_dropped: NDArray[np.bool_]) -> Episodes:
    """Cut the episodes that are not dropped down to the frames that `filter_anchors` kept, which must be unbroken."""
    episodes = dataset.table.episodes
    if (frames := dataset.kept_frames) is None:
        return episodes.take(~is_dropped)
    owners, firsts, counts = (each[~is_dropped[frames.episodes]] for each in frames.list_runs())
    if broken := episodes.ids[np.unique(owners[1:][owners[1:] == owners[:-1]])].tolist():
        raise ValueError(
            f"filter_anchors left out frames in the middle of episodes {abridge(broken)}, and a written episode has "
            "no gaps. To cut only idle starts and ends, write the unfiltered dataset with trim_idle=True."
        )
    return episodes.take(owners).trim(firsts, counts)


@dataclass(frozen=True, eq=False)
class _MovedCells:
    """`column`, with the cells of the rows `origins` at the ascending rows `targets`."""

    column: Column
    targets: Ints
    origins: Ints

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any] | list[Any]:
        return self.column.take(self._map(rows), out)

    def cells(self, rows: Ints) -> list[Any]:
        return self.column.cells(self._map(rows))

    def _map(self, rows: Ints) -> Ints:
        nearest = self.targets.searchsorted(rows).clip(max=len(self.targets) - 1)
        return np.where(self.targets[nearest] == rows, self.origins[nearest], rows)
