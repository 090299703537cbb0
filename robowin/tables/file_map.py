"""Which rows of which files make up a table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from typing_extensions import Self

from robowin.io.files import SourceFile
from robowin.types import Ints
from robowin.windows import Rows, as_array, concatenate_ranges, find_runs


@dataclass(frozen=True, eq=False)
class Part:
    """The file's `source_rows`, which ascend, are the table's `table_rows`.

    `constants` are columns that the file does not store, with their one value in it.
    """

    file: SourceFile
    source_rows: Rows
    table_rows: Rows
    constants: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class FileMap:
    """`counts[r]` table rows from `starts[r]`, which ascend, are the rows from `sources[r]` of `files[owners[r]]`."""

    files: Sequence[SourceFile]
    owners: Ints
    sources: Ints
    starts: Ints
    counts: Ints

    @classmethod
    def of(cls, parts: Sequence[Part]) -> Self:
        runs = np.hstack([np.empty((4, 0), np.int64), *(_runs(*numbered) for numbered in enumerate(parts))])
        return cls([part.file for part in parts], *runs.take(runs[2].argsort(), axis=1))

    @property
    def identity(self) -> str:
        digest = xxhash.xxh3_128(ascii([file.identity for file in self.files]).encode())
        for values in (self.owners, self.sources, self.starts, self.counts):
            digest.update(values.tobytes())
        return digest.hexdigest()

    def parts(self) -> Iterator[Part]:
        order = np.lexsort((self.sources, self.owners))
        for file, runs in zip(self.files, np.split(order, find_runs(self.owners[order])[0][1:]), strict=True):
            yield Part(file, self._rows(self.sources, runs), self._rows(self.starts, runs))

    def find_owners(self, rows: Any) -> Any:
        """The position among `files` of the one behind a row, or behind each of several."""
        return self.owners[self._run_at(rows)]

    def origin(self, row: int) -> tuple[str, str, int]:
        run = self._run_at(row)
        file = self.files[self.owners[run]]
        return file.path, file.identity, int(self.sources[run] + row - self.starts[run])

    def verify(self, row: int) -> None:
        self.files[self.find_owners(row)].verify()

    def _run_at(self, rows: Any) -> Any:
        return self.starts.searchsorted(rows, side="right") - 1

    def _rows(self, firsts: Ints, runs: Ints) -> Rows:
        if len(runs) > 1:
            return concatenate_ranges(firsts[runs], self.counts[runs])
        first = firsts.item(runs[0])
        return range(first, first + self.counts.item(runs[0]))


def _runs(owner: int, part: Part) -> Ints:
    """`[4, runs]`, in the order of `FileMap`'s fields."""
    source, table = part.source_rows, part.table_rows
    if isinstance(table, range) and isinstance(source, range) and table and table.step == source.step == 1:
        return np.array([[owner], [source.start], [table.start], [len(table)]])
    source, table, steady = as_array(source), as_array(table), np.arange(len(table))
    heads, counts = find_runs(source - steady, table - steady)
    return np.array([np.full(len(heads), owner), source[heads], table[heads], counts], np.int64)
