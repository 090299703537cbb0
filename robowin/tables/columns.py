"""What a table's columns can do, and the plainest one."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from robowin.windows.planner import Ints

Kind = Literal["numeric", "camera", "cells"]

NO_ROWS: Ints = np.empty(0, np.int64)


class Column(Protocol):
    """Random access to one column, from any thread. No result shares memory with storage."""

    def take(self, rows: Ints) -> NDArray[Any] | list[Any]:
        """The values at `rows`, which is `[B]` or `[B, T]`.

        Numbers and cameras give an array `[*rows.shape, *cell shape]`. Other cells give lists nested like `rows`.
        """

    def cells(self, rows: Ints) -> list[Any]:
        """The Python cells as stored, such as numbers, lists or encoded bytes, at `rows [N]`."""


@dataclass(frozen=True, eq=False)
class ArrayColumn:
    """A column held as one array `[rows, *cell shape]`."""

    values: NDArray[Any]

    def take(self, rows: Ints) -> NDArray[Any]:
        return self.values.take(rows, axis=0)

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


def is_dense(column: Column) -> bool:
    """Whether it gives arrays. A numeric column does not, if its cells differ in length."""
    return isinstance(column.take(NO_ROWS), np.ndarray)


def chosen_names(argument: str, names: Iterable[str], columns: Collection[str]) -> list[str]:
    """`names` as a list, all of them among `columns`."""
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in columns]:
        raise ValueError(f"{argument} names unknown columns {unknown}. Choose from {list(columns)}.")
    return chosen


def nested_like(rows: Ints, cells: Sequence[Any]) -> list[Any]:
    """The `cells` of `rows.ravel()`, as one list entry for each entry of `rows [B]` or `[B, T]`."""
    if rows.ndim == 1:
        return list(cells)
    width = rows.shape[1]
    return [list(cells[start : start + width]) for start in range(0, len(cells), width)]
