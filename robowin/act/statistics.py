"""The statistics of ACT's two vectors, `qpos` and `action`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from robowin.datasets.stats.measuring import compute_stats
from robowin.tables.table import FrameTable
from robowin.transforms.names import Names, as_names
from robowin.transforms.statistics import ColumnStats, Statistics, as_statistics

MIN_STD = 0.01


def compute_act_stats(table: FrameTable, *, state: Names, action: Names) -> Statistics:
    """The mean and std `[D]` of `qpos` and `action`, as the original ACT code has them.

    That is the sample standard deviation, raised to at least 0.01.
    """
    columns = [*as_names("state", state), *as_names("action", action)]
    measured = joined_stats(compute_stats(table, columns=columns, quantiles=(), ddof=1), state, action)
    return Statistics(
        {
            key: ColumnStats(stats.count, mean=stats.mean, std=np.maximum(stats.std, MIN_STD))
            for key, stats in measured.items()
        }
    )


def joined_stats(stats: Mapping[str, Any], state: Names, action: Names) -> Statistics:
    """Statistics of `qpos` and `action`, from those of their columns, of themselves, or ACT's four arrays."""
    known = Statistics.from_act(stats) if "qpos_mean" in stats else as_statistics(stats)
    joined = Statistics()
    for key, columns in (("qpos", as_names("state", state)), ("action", as_names("action", action))):
        by_column = key not in known or all(column in known for column in columns)
        joined[key] = known.joined(columns if by_column else key)
    return joined
