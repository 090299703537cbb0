"""Going through the values to be measured, each with a way to say where it came from."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from robowin.tables.columns import is_dense
from robowin.tables.table import Table
from robowin.tables.views import with_named_images
from robowin.windows.planner import Ints, Mask

VALUES_AT_ONCE = 1 << 20


class Cells(NamedTuple):
    """`values [N, ...]` of a column, which stand for `frames` frames. `describe(n)` says where one is from.

    `absent`, if given, broadcasts to `values` and marks the dimensions that only fill out a width.
    """

    column: str
    values: NDArray[Any]
    frames: int
    describe: Callable[[int], str]
    absent: Mask | None = None


class Survey(Protocol):
    """`numeric` can be read without decoding a picture, and `cameras` cannot."""

    numeric: list[str]
    cameras: list[str]

    def __len__(self) -> int: ...

    def every(self, names: Sequence[str]) -> Iterator[Cells]:
        """All values of these numeric columns."""

    def some(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        """The values of these cameras in the `chosen` samples, one sample at a time."""


class TableSurvey:
    """Opens only the `wanted` columns, if those are given."""

    def __init__(self, table: Table, wanted: Sequence[str] | None) -> None:
        table.verify(table.episodes.starts)
        self.table = table = with_named_images(table, wanted or ())
        self.rows = table.episodes.rows()
        numeric = [name for name, kind in table.kinds.items() if kind == "numeric"]
        opened = table.open(name for name in numeric if wanted is None or name in wanted)
        ragged = [name for name, column in opened.items() if not is_dense(column)]
        self.numeric = [name for name in numeric if name not in ragged]
        self.cameras = [name for name, kind in table.kinds.items() if kind == "camera"]

    def __len__(self) -> int:
        return len(self.rows)

    def every(self, names: Sequence[str]) -> Iterator[Cells]:
        for name, column in self.table.open(names).items():
            width = np.size(column.take(self.rows[:1]))
            for rows in chunks(self.rows, VALUES_AT_ONCE // max(width, 1)):
                yield Cells(name, np.asarray(column.take(rows)), len(rows), partial(self._describe, rows))

    def some(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        for name, column in self.table.open(names).items():
            for rows in chunks(self.rows[chosen], 1):
                yield Cells(name, np.asarray(column.take(rows)), 1, partial(self._describe, rows))

    def _describe(self, rows: Ints, place: int) -> str:
        return self.table.episodes.describe(rows[place])


def chunks(items: Ints, size: int) -> list[Ints]:
    return np.split(items, range(max(size, 1), len(items), max(size, 1)))
