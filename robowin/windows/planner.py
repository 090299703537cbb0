"""The one place where offsets become rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Window(NamedTuple):
    """The rows to read, `[B, T]`, and which of them stand in for a frame outside the episode."""

    rows: Ints
    is_pad: Mask


def plan(positions: Ints, lengths: Ints, starts: Ints, offsets: Ints) -> Window:
    """Windows of `offsets [T]` around anchors at `positions [B]` in their episodes.

    Each anchor's episode has `lengths [B]` rows from row `starts [B]`. Outside it, the nearest end repeats.
    """
    first = starts[:, None]
    wanted = (starts + positions)[:, None] + offsets
    rows = np.maximum(wanted, first)
    np.minimum(rows, first + (lengths[:, None] - 1), out=rows)
    return Window(rows, rows != wanted)
