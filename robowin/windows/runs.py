"""Runs of equal or consecutive integers, which let an index cost memory for each run and not for each row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.windows.planner import Ints

Rows = range | Ints


def runs_of(*keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """The first positions and the lengths of the runs in which none of the equally long `keys` changes."""
    is_head = np.zeros(len(keys[0]), dtype=bool)
    is_head[:1] = True
    for key in keys:
        is_head[1:] |= key[1:] != key[:-1]
    heads = np.flatnonzero(is_head)
    return heads, np.diff(heads, append=len(is_head))


def concatenated_ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, as one array."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def as_array(rows: Rows) -> Ints:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def compact(rows: Ints) -> Rows:
    """`rows` as a range, if they are consecutive."""
    return range(int(rows[0]), int(rows[-1]) + 1) if len(rows) and (np.diff(rows) == 1).all() else rows
