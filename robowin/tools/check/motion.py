"""Whether the robot moves in a stretch of frames, which tells a frozen camera from a scene at rest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.tables.table import Table
from robowin.tools.roles import action_columns, array_columns, state_columns
from robowin.windows.episodes import Episodes

# Of the most that the dimension travels in any episode.
MIN_TRAVEL_SHARE = 0.1
# Of the most that any dimension of the column travels. Less is a joint that only settles.
MIN_COLUMN_SHARE = 1e-3
# An encoder at rest flickers between fewer values.
MIN_DISTINCT_VALUES = 4
# The mean squared step over the variance. It is 2 for noise, and near 0 for a movement.
MAX_ROUGHNESS = 0.5


class Motion:
    """Judged by the table's state columns, or else by its actions."""

    def __init__(self, table: Table) -> None:
        dense = array_columns(table)
        kinds = {name: table.kinds[name] for name in dense}
        self._columns = table.open(state_columns(kinds) or action_columns(kinds))
        self._episodes: Episodes = table.episodes
        self._starts = dict(zip(table.episodes.ids.tolist(), table.episodes.starts.tolist(), strict=True))
        self._min_travels = {name: self._measure_min_travel(name) for name in self._columns}

    def is_known(self, episode: int | str) -> bool:
        return bool(self._columns) and episode in self._starts

    def is_moving(self, episode: int | str, position: int, count: int) -> bool:
        """Whether any dimension clearly moves in the `count` frames from `position` of the episode."""
        for name, min_travel in self._min_travels.items():
            values = self._read(name, self._starts[episode] + position, count)
            is_far = np.ptp(values, axis=0) > min_travel
            is_smooth = np.mean(np.diff(values, axis=0) ** 2, axis=0) < MAX_ROUGHNESS * values.var(axis=0)
            if any(len(np.unique(own)) >= MIN_DISTINCT_VALUES for own in values.T[is_far & is_smooth]):
                return True
        return False

    def _measure_min_travel(self, name: str) -> NDArray[Any]:
        spans = zip(self._episodes.starts.tolist(), self._episodes.lengths.tolist(), strict=True)
        travel = np.max([np.ptp(self._read(name, start, length), axis=0) for start, length in spans], axis=0)
        return np.maximum(MIN_TRAVEL_SHARE * travel, MIN_COLUMN_SHARE * travel.max(initial=0))

    def _read(self, name: str, start: int, count: int) -> NDArray[np.float64]:
        """`[count, dimensions]`, with zeros for values that are not finite, which are reported elsewhere."""
        cells = np.asarray(self._columns[name].take(np.arange(start, start + count)), np.float64)
        return np.where(np.isfinite(cells), cells, 0).reshape(count, -1)
