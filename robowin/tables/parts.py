"""Which rows of which files make up a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robowin.storage.files import SourceFile
from robowin.windows.planner import Ints

Rows = range | Ints


@dataclass(frozen=True, eq=False)
class Part:
    """The file's `source_rows`, which ascend, are the table's `table_rows`.

    `constants` are columns that the file does not store, with their one value in it.
    """

    file: SourceFile
    source_rows: Rows
    table_rows: Rows
    constants: Mapping[str, Any] = field(default_factory=dict)


class RowMap:
    """Finds the file behind a table's row. Its memory grows with the runs of consecutive rows."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.files = [part.file for part in parts]
        runs = np.hstack([np.empty((3, 0), np.int64), *(_runs(*numbered) for numbered in enumerate(parts))])
        self._starts, self._parts, self._sources = runs.take(runs[0].argsort(), axis=1)

    def parts_of(self, rows: Ints) -> Ints:
        """The position among the parts of the one behind each row."""
        return self._parts[self._starts.searchsorted(rows, side="right") - 1]

    def origin(self, row: int) -> tuple[str, str, int]:
        run = self._starts.searchsorted(row, side="right") - 1
        file = self.files[self._parts[run]]
        return file.path, file.identity, int(self._sources[run] + row - self._starts[run])

    def verify(self, row: int) -> None:
        self.files[self._parts[self._starts.searchsorted(row, side="right") - 1]].verify()


def as_array(rows: Rows) -> Ints:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def compact(rows: Ints) -> Rows:
    """`rows` as a range, if they are consecutive."""
    return range(int(rows[0]), int(rows[-1]) + 1) if len(rows) and (np.diff(rows) == 1).all() else rows


def _runs(position: int, part: Part) -> Ints:
    """`[3, runs]`: each run's first row in the table, the part's position, and its first row in the file."""
    table, source = part.table_rows, part.source_rows
    if isinstance(table, range) and isinstance(source, range) and table.step == source.step == 1:
        table, source = table[:1], source[:1]
    table, source = as_array(table), as_array(source)
    heads = np.ones(len(table), bool)
    heads[1:] = (np.diff(table) != 1) | (np.diff(source) != 1)
    return np.array([table[heads], np.full(heads.sum(), position), source[heads]], np.int64)
