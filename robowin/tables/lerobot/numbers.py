"""Ids and times from Arrow columns, whichever type a writer chose for them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from robowin.windows.planner import Ints

INVALID = -1


def floats(table: pa.Table, name: str) -> NDArray[np.float64]:
    """The column as float64 `[rows]`, with NaN wherever there is no number."""
    try:
        return _scalars(table[name]).cast(pa.float64(), safe=False).to_numpy()
    except (KeyError, pa.ArrowException):
        return np.full(len(table), np.nan)


def counts(table: pa.Table, name: str) -> Ints:
    """The column as int64 `[rows]`, negative wherever there is no whole number of 0 or more."""
    if name in table.schema.names and table[name].type == pa.int64() and not table[name].null_count:
        return table[name].to_numpy()
    values = floats(table, name)
    is_count = (values >= 0) & (values < 2**62) & (values == np.floor(values))
    return np.where(is_count, values, INVALID).astype(np.int64)


def grouped(keys: NDArray[Any], values: Ints) -> dict[Any, list[int]]:
    """The `values` that go with each of the distinct `keys`."""
    groups: dict[Any, list[int]] = {}
    for key, value in zip(keys.tolist(), values.tolist(), strict=True):
        groups.setdefault(key, []).append(value)
    return groups


def _scalars(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.list_element(column, 0) if pa.types.is_nested(column.type) else column
