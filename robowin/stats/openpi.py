"""The statistics in openpi's `norm_stats.json`, measured on a table's numbers without decoding a picture.

Unlike `compute_stats` on a dataset, they count the padded steps of each chunk of actions, since openpi does.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from robowin.stats.compute import VALUES_AT_ONCE, Tally, compute_stats, split_chunks
from robowin.stats.values import Statistics
from robowin.tables.table import Table
from robowin.types import Ints, Mask
from robowin.windows import Anchors, offsets_from_size

QUANTILES = (0.01, 0.99)
MAX_MASK_WIDTH = 1 << 16


def compute_norm_stats(
    table: Table, state: Sequence[str], action: Sequence[str], action_horizon: int, mask: Mask | None
) -> Statistics:
    """Measure `state` over every frame, and `actions` over every step of every frame's chunk. Each is `[D]`.

    Args:
        state, action: The columns that are joined, in this order, to make each vector.
        mask: The leading action dimensions from which the state at the start of the chunk is subtracted.
    """
    offsets = offsets_from_size("action_horizon", action_horizon)
    # This also refuses values that are not finite, and says where they are.
    stored = compute_stats(table, columns=[*state, *action], quantiles=QUANTILES)
    state_stats = stored.joined(state)
    width = stored.joined(action).mean.size
    if mask is not None and len(mask) > min(width, state_stats.mean.size):
        raise ValueError(
            f"The mask of relative actions covers {len(mask)} dimensions, but the action has {width} and the "
            f"state has {state_stats.mean.size}. Give one that fits both."
        )
    with closing(Tally("actions", (width,), np.dtype(np.float32))) as tally:
        for rows in _plan_chunks(table, offsets, width):
            actions = _read_vectors(table, action, rows)
            if mask is not None:
                states = _read_vectors(table, state, rows[:, :1])
                actions[..., : len(mask)] -= np.where(mask, states[..., : len(mask)], 0)
            tally.add(actions.reshape(rows.size, width), rows.size)
        return Statistics(state=state_stats, actions=tally.summary(QUANTILES, ddof=0))


def parse_mask(text: str) -> Mask:
    """Read the arguments of openpi's `make_bool_mask`: `6,-1` is six relative dimensions, and then an absolute one."""
    try:
        runs = [int(run) for run in text.split(",")]
    except ValueError:
        runs = []
    if not 0 < sum(map(abs, runs)) <= MAX_MASK_WIDTH:
        raise ValueError(f"{text!r} is not a mask such as 6,-1, for six relative dimensions and an absolute one.")
    return np.repeat(np.greater(runs, 0), np.abs(runs))


def _plan_chunks(table: Table, offsets: Ints, width: int) -> Iterator[Ints]:
    """Yield the rows `[B, T]` of every frame's chunk, in which the episode's last frame repeats beyond its end."""
    anchors = Anchors.scheduled(table.episodes.lengths)
    for indices in split_chunks(np.arange(len(anchors)), VALUES_AT_ONCE // (len(offsets) * max(width, 1))):
        yield table.episodes.plan(*anchors.locate(indices), offsets).rows


def _read_vectors(table: Table, names: Sequence[str], rows: Ints) -> NDArray[np.float32]:
    """Read the columns at `rows [B, T]`, joined as `[B, T, D]`, in the float32 that LeRobot's items have."""
    columns = table.open(names)
    parts = [np.reshape(columns[name].take(rows), (*rows.shape, -1)) for name in names]
    return np.concatenate(parts, axis=-1, dtype=np.float32)
