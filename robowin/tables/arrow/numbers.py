"""Numeric columns: Arrow's scalars and nested lists as one dense array."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from robowin.tables import spill
from robowin.tables.arrow.kinds import is_list, kind_of, plain
from robowin.tables.columns import ArrayColumn
from robowin.windows.planner import Ints, Mask

Shape = tuple[int, ...]

NULL = "has a null value"
RAGGED = "has a cell of another shape than most"


class NumberBuilder:
    """Collects a column of cells of one `shape`, by default the commonest among the first that it sees.

    Any other cell is left zero and noted in `faults`. `shapes` counts them all, to show if that guess was right.
    """

    def __init__(self, num_rows: int, dtype: DTypeLike | None = None, shape: Shape | None = None) -> None:
        self.faults: list[tuple[Ints, str]] = []
        self.shapes: Counter[Shape] = Counter()
        self.shape = shape
        self._num_rows, self._dtype = num_rows, dtype
        self._column: ArrayColumn | None = None

    def add(self, rows: Ints, array: pa.Array) -> None:
        if kind_of(array.type) != "numeric":
            all_null = array.null_count == len(array)
            self.faults.append((rows, NULL if all_null else f"holds {array.type}, not numbers"))
            return
        values = dense(array)
        if values is None or self.shape not in (None, values.shape[1:]):
            rows, values = self._sifted(rows, plain(array))
        else:
            self.shape = values.shape[1:]
            self.shapes[self.shape] += len(rows)
        if len(rows):
            self._store(rows, values)

    def finish(self) -> ArrayColumn:
        return self._column or spill.zeroed_column((self._num_rows,), self._dtype or np.float32)

    def _sifted(self, rows: Ints, array: pa.Array) -> tuple[Ints, Any]:
        """The rows and values of the cells that fit. The rest become faults."""
        shapes, null, uneven = _measure(array)
        self.shapes.update(map(tuple, shapes[:, ~(null | uneven)].T.tolist()))
        if self.shape is None and self.shapes:
            self.shape = self.shapes.most_common(1)[0][0]
        fits = _matching(shapes, self.shape) & ~(null | uneven)
        self.faults += [(rows[null], NULL), (rows[~(fits | null)], RAGGED)]
        values = dense(array.filter(fits)) if fits.any() else None
        return rows[fits], values if values is None else values.reshape(len(values), *self.shape or ())

    def _store(self, rows: Ints, values: Any) -> None:
        held = self._column
        dtype = self._dtype or (np.result_type(held.values, values) if held else values.dtype)
        if held is None or held.values.dtype != dtype:
            self._column = spill.zeroed_column((self._num_rows, *values.shape[1:]), dtype)
            if held:  # A later file stores a wider type.
                self._column.values[:] = held.values
        consecutive = (np.diff(rows) == 1).all()
        self.finish().values[slice(rows[0], rows[-1] + 1) if consecutive else rows] = values


def dense(array: pa.Array) -> NDArray[Any] | None:
    """The cells as one array `[N, ...]`, without a copy where Arrow allows. None if any is null or uneven."""
    array, shape = plain(array), [len(array)]
    while is_list(array.type) and not array.null_count:
        fixed = pa.types.is_fixed_size_list(array.type)
        widths = np.array([array.type.list_size]) if fixed else np.diff(array.offsets.to_numpy())
        if (widths != widths[:1]).any():
            return None
        shape.append(int(widths.max(initial=0)))
        array = plain(array.flatten())
    return None if array.null_count else array.to_numpy(zero_copy_only=False).reshape(shape)


def misfits(array: pa.Array, shape: Shape) -> Mask:
    """Which cells are no arrays, or differ from `shape` in a side that is not -1. Nulls are not judged."""
    shapes, null, wrong = _measure(array)
    if len(shapes) == len(shape):
        is_filled = np.ones(len(array), bool)
        for found, side in zip(shapes, shape, strict=True):
            wrong |= is_filled & (side >= 0) & (found != side)
            is_filled &= found > 0
    return wrong & ~null


def _measure(array: pa.Array) -> tuple[Ints, Mask, Mask]:
    """Each cell's shape, `[depth, N]`; whether it holds a null; whether its inner lists differ in length."""
    count = len(array)
    null, uneven = np.zeros(count, bool), np.zeros(count, bool)
    shapes: list[Ints] = []
    owners = np.arange(count)
    while True:
        if array.null_count:
            null[owners[array.is_null().to_numpy(zero_copy_only=False)]] = True
        if not is_list(array.type):
            return np.array(shapes, np.int64).reshape(len(shapes), count), null, uneven
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        widths = np.zeros(count, np.int64)
        widths[owners] = lengths
        uneven[owners[widths[owners] != lengths]] = True
        shapes.append(widths)
        array = plain(array.flatten())
        owners = owners.repeat(lengths)


def _matching(shapes: Ints, shape: Shape | None) -> Mask:
    # Writers store one number either bare or in a list, so those two match.
    if shape is not None and len(shape) != len(shapes) and set(shape) <= {1}:
        return np.asarray((shapes == 1).all(axis=0))
    if shape is None or len(shape) != len(shapes):
        return np.zeros(shapes.shape[1], bool)
    return np.asarray((shapes == np.array(shape)[:, None]).all(axis=0))
