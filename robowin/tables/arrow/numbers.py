"""Numeric columns: Arrow's scalars and nested lists as one dense array."""

from collections import Counter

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
        array = plain(array)
        shapes, null, uneven = _measure(array)
        self.shapes.update(_counted(shapes[:, ~(null | uneven)] if null.any() or uneven.any() else shapes))
        if self.shape is None and self.shapes:
            self.shape = self.shapes.most_common(1)[0][0]
        fits = _matching(shapes, self.shape) & ~(null | uneven)
        if not fits.all():
            self.faults += [(rows[null], NULL), (rows[~(fits | null)], RAGGED)]
            rows, array = rows[fits], array.filter(fits)
        if len(rows):
            self._store(rows, _leaves(array).reshape(len(rows), *self.shape or ()))

    def finish(self) -> ArrayColumn:
        return self._column or spill.zeroed_column((self._num_rows,), self._dtype or np.float32)

    def _store(self, rows: Ints, values: NDArray[np.generic]) -> None:
        held = self._column
        dtype = self._dtype or (np.result_type(held.values, values) if held else values.dtype)
        if held is None or held.values.dtype != dtype:
            self._column = spill.zeroed_column((self._num_rows, *values.shape[1:]), dtype)
            if held:  # A later file stores a wider type.
                self._column.values[:] = held.values
        consecutive = (np.diff(rows) == 1).all()
        self.finish().values[slice(rows[0], rows[-1] + 1) if consecutive else rows] = values


def _measure(array: pa.Array) -> tuple[Ints, Mask, Mask]:
    """Each cell's shape, `[depth, N]`; whether it holds a null; whether its inner lists differ in length."""
    count = len(array)
    null, uneven, shapes = np.zeros(count, bool), np.zeros(count, bool), []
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
        if array.null_count or is_list(array.type):
            owners = owners.repeat(lengths)


def _counted(shapes: Ints) -> dict[Shape, int]:
    if shapes.shape[1] and (shapes == shapes[:, :1]).all():
        return {tuple(shapes[:, 0].tolist()): shapes.shape[1]}
    return Counter(map(tuple, shapes.T.tolist()))


def _matching(shapes: Ints, shape: Shape | None) -> Mask:
    # Writers store one number either bare or in a list, so those two match.
    if shape is not None and len(shape) != len(shapes) and set(shape) <= {1}:
        return np.asarray((shapes == 1).all(axis=0))
    if shape is None or len(shape) != len(shapes):
        return np.zeros(shapes.shape[1], bool)
    return np.asarray((shapes == np.array(shape)[:, None]).all(axis=0))


def _leaves(array: pa.Array) -> NDArray[np.generic]:
    while is_list(array.type):
        array = plain(array.flatten())
    return array.to_numpy(zero_copy_only=False)
