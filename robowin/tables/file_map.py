"""The map from a table's rows to the rows of its files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from typing_extensions import Self

from robowin.errors import Problem
from robowin.io.files import SourceFile
from robowin.tables.damage import get_rows
from robowin.types import Ints
from robowin.windows import Rows, as_array, compact, concatenate_ranges, find_runs


@dataclass(frozen=True, eq=False)
class FileMap:
    """A table as runs of rows, each of which is consecutive both in the table and in one of `files`.

    Run `r` is `counts[r]` table rows from `starts[r]`, and lies in `files[owners[r]]` from its row `sources[r]`.
    """

    files: Sequence[SourceFile]
    owners: Ints
    sources: Ints
    counts: Ints

    @classmethod
    def from_runs(cls, files: Sequence[SourceFile], owners: Ints, sources: Ints, counts: Ints) -> Self:
        """Map a table that is these runs, one after another. Neighbours merge, and files without a run are dropped."""
        heads, _ = find_runs(owners, sources - (counts.cumsum() - counts))
        used, numbers = np.unique(owners[heads], return_inverse=True)
        return cls([files[file] for file in used], numbers, sources[heads], np.add.reduceat(counts, heads))

    @classmethod
    def from_order(cls, files: Sequence[SourceFile], sizes: Sequence[int], order: Rows) -> Self:
        """Map a table whose row `r` is row `order[r]` of all `files` end to end, which have `sizes` rows."""
        ends = np.cumsum(sizes, dtype=np.int64)
        if isinstance(order, range) and order == range(sum(sizes)):
            filled = np.flatnonzero(sizes)
            return cls.from_runs(files, filled, np.zeros_like(filled), np.diff(ends[filled], prepend=0))
        order = as_array(order)
        owners = ends.searchsorted(order, side="right")
        heads, counts = find_runs(owners, order - np.arange(len(order)))
        owners = owners[heads]
        return cls.from_runs(files, owners, order[heads] - (ends - sizes)[owners], counts)

    @cached_property
    def starts(self) -> Ints:
        return self.counts.cumsum() - self.counts

    @property
    def num_rows(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def identity(self) -> str:
        """Text that changes with the files, and with which of their rows are which of the table's."""
        digest = xxhash.xxh3_128()
        for file, *both_rows in self.iter_files():
            digest.update(file.identity.encode(errors="surrogateescape"))
            for rows in both_rows:
                digest.update(repr(rows).encode() if isinstance(rows, range) else rows.tobytes())
        return digest.hexdigest()

    def iter_files(self) -> Iterator[tuple[SourceFile, Rows, Rows]]:
        """Yield each file, its rows that are used, ascending, and the table's rows that they are."""
        if not self.files:
            return
        order = np.lexsort((self.sources, self.owners))
        heads, _ = find_runs(self.owners[order])
        for file, runs in zip(self.files, np.split(order, heads[1:]), strict=True):
            yield file, self._list_rows(self.sources, runs), self._list_rows(self.starts, runs)

    def origin(self, row: int) -> tuple[str, str, int]:
        """Return the path of the file that holds `row`, the file's identity, and the row's number there."""
        run = self._find_runs(row)
        file = self.files[self.owners[run]]
        return file.path, file.identity, int(self.sources[run] + row - self.starts[run])

    def verify(self, row: int) -> None:
        """Raise `DatasetError` if the file that holds `row` has changed."""
        self.files[self.owners[self._find_runs(row)]].verify()

    def split_by_file(self, problems: Iterable[Problem]) -> Iterator[Problem]:
        """Restate problems that have only rows as one problem for each file that holds some of them."""
        for problem in problems:
            rows = get_rows(problem)
            owners = self.owners[self._find_runs(rows)]
            for owner in np.unique(owners):
                yield replace(problem, file=self.files[owner].path, rows=rows[owners == owner])

    def _find_runs(self, rows: Any) -> Any:
        return self.starts.searchsorted(rows, side="right") - 1

    def _list_rows(self, firsts: Ints, runs: Ints) -> Rows:
        if len(runs) > 1:
            return compact(concatenate_ranges(firsts[runs], self.counts[runs]))
        first = firsts.item(runs[0])
        return range(first, first + self.counts.item(runs[0]))
