"""Columns that are worked out from others: task texts, and numbers in their declared form."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.tables.columns import Column
from robowin.tables.lerobot.info import Feature, declared_dtype
from robowin.windows.planner import Ints


@dataclass(frozen=True, eq=False)
class Texts:
    """The entry of `texts` whose entry in the ascending `numbers` a row has in the column `indices`."""

    indices: Column
    numbers: Ints
    texts: NDArray[np.object_]

    @classmethod
    def of(cls, indices: Column, texts: dict[int, str]) -> Self:
        return cls(indices, np.array(list(texts)), np.array(list(texts.values()), dtype=object))

    def take(self, rows: Ints) -> list[Any]:
        return self.texts.take(self.numbers.searchsorted(self.indices.take(rows)).reshape(rows.shape)).tolist()

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows)


@dataclass(frozen=True, eq=False)
class Recast:
    """A numeric column whose cells are given another dtype or shape."""

    stored: Column
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def take(self, rows: Ints) -> NDArray[Any]:
        return np.asarray(self.stored.take(rows), self.dtype).reshape(*rows.shape, *self.shape)

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


@dataclass(frozen=True, eq=False)
class RaggedColumn:
    """Numbers whose cells differ in the open sides of `shape`, which are -1. They are taken as lists."""

    stored: Column
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def take(self, rows: Ints) -> NDArray[Any] | list[Any]:
        return self.stored.take(rows)

    def cells(self, rows: Ints) -> list[Any]:
        return self.stored.cells(rows)

    def arrays(self, rows: Ints) -> list[NDArray[Any]]:
        """The cells at `rows [N]`. An empty one keeps its declared inner sides."""
        arrays = [np.array(cell, self.dtype) for cell in self.cells(rows)]
        sides = [max(side, 0) for side in self.shape]
        return [array if array.size else array.reshape(*array.shape, *sides[array.ndim :]) for array in arrays]


def as_declared(name: str, column: Column, feature: Feature, num_rows: int) -> Column:
    """A numeric column in its feature's dtype and shape, where its values allow. If not, the data wins."""
    cell = np.asarray(column.take(np.zeros(1, np.int64)))[0, ...]
    dtype, shape = declared_dtype(feature), () if feature["shape"] == (1,) else feature["shape"]
    if -1 in shape and len(shape) == max(cell.ndim, 1):
        found = cell.shape or (1,)
        shape = tuple(stored if side < 0 else side for side, stored in zip(shape, found, strict=True))
    if np.prod(shape) != cell.size or min(shape, default=0) < 0 or cell.ndim > max(len(shape), 1):
        _warn(name, f"shape {list(feature['shape'])}", f"shape {list(cell.shape) or [1]}")
        shape = cell.shape
    elif cell.ndim > 1:
        shape = cell.shape
    if dtype is None or dtype == cell.dtype or dtype.kind == cell.dtype.kind == "f":
        dtype = cell.dtype
    elif dtype.kind != "f" and not _fits(column, dtype, num_rows):
        _warn(name, str(dtype), f"{cell.dtype} values that do not fit it")
        dtype = cell.dtype
    return column if (dtype, shape) == (cell.dtype, cell.shape) else Recast(column, dtype, shape)


def _fits(column: Column, dtype: np.dtype[Any], num_rows: int) -> bool:
    blocks = map(np.asarray, map(column.take, row_blocks(num_rows)))
    with np.errstate(invalid="ignore"):
        return all(np.array_equal(values.astype(dtype), values) for values in blocks)


def row_blocks(num_rows: int, size: int = 1 << 16) -> Iterator[Ints]:
    """Every row, a block at a time, for going over a column in bounded memory."""
    return (np.arange(start, min(start + size, num_rows)) for start in range(0, num_rows, size))


def _warn(name: str, declared: str, found: str) -> None:
    message = f"meta/info.json declares {declared} for {name!r}, but the data has {found}. The data is used."
    warnings.warn(message, stacklevel=2)
