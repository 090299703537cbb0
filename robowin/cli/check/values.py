"""Checks of the numeric columns: values that are not finite or never change, and uneven timestamps."""

from collections.abc import Generator, Iterator

import numpy as np

from robowin.cli.check.report import LEAVE_EPISODES_OUT, describe_dimensions, make_warning, split_by_file
from robowin.cli.source import list_arrays, list_measurements
from robowin.errors import Problem, Remedy
from robowin.parallel.parts import use_workers
from robowin.stats.compute import compute_stats
from robowin.stats.values import ColumnStats, Statistics
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S

VALUES_AT_ONCE = 1 << 22
MAX_RATE_ERROR = 0.01
FLOAT32_EPSILON = 2**-23


def check_values(table: Table, path: str) -> Generator[Problem, None, Statistics]:
    """Yield the problems of the dataset at `path`, and return the statistics of its finite measurements."""
    finite = []
    for name in list_arrays(table):
        problems = list(_check_finite(table, name))
        yield from problems
        if not problems:
            finite.append(name)
    names = [name for name in list_measurements(table) if name in finite]
    with use_workers("threads"):  # Any other process would have to load the columns again.
        stats = compute_stats(table, columns=names, quantiles=()) if names else Statistics()
    for name in stats:
        yield from _check_constant(table, name, stats[name], path)
    if table.fps and "timestamp" in finite:
        yield from _check_frame_rate(table, table.fps, path)
        yield from _check_drift(table, table.fps, path)
    return stats


def _check_finite(table: Table, name: str) -> Iterator[Problem]:
    column = table.open([name])[name]
    rows = table.episodes.rows()
    value_count = len(rows) * np.size(column.take(rows[:1]))
    pieces = [piece for piece in np.array_split(rows, value_count // VALUES_AT_ONCE + 1) if len(piece)]
    is_finite = np.concatenate([np.isfinite(column.take(piece)).reshape(len(piece), -1).all(1) for piece in pieces])
    for file, row, episodes in split_by_file(table, name, _keep_first_of_each_episode(table, rows[~is_finite])):
        cell = np.asarray(column.take(np.array([row])))[0]
        where = describe_dimensions(table, name, ~np.isfinite(cell))
        value = "NaN" if np.isnan(cell).any() else "infinite"
        cause = f"{name!r} is {value}{where}, first at {table.episodes.describe(row)}"
        yield Problem(file, episodes, cause, Remedy("repair the values", LEAVE_EPISODES_OUT), kind="not_finite")


def _check_constant(table: Table, name: str, stats: ColumnStats, path: str) -> Iterator[Problem]:
    is_constant = stats.min == stats.max
    if len(table) > 1 and is_constant.any():
        cause = f"{name!r} is constant{describe_dimensions(table, name, is_constant)}"
        remedy = "Check the sensor if it should move. robowin's Normalize centres it; dividing by its std of 0 fails."
        yield make_warning("constant", path, cause, remedy)


def _check_frame_rate(table: Table, fps: float, path: str) -> Iterator[Problem]:
    """Compare `fps` with the median of the episodes' rates, which a pause in a few of them does not move."""
    episodes = table.episodes
    column = table.open(["timestamp"])["timestamp"]
    firsts = np.ravel(column.take(episodes.starts)).astype(np.float64)
    durations = np.ravel(column.take(episodes.starts + episodes.lengths - 1)) - firsts
    is_timed = durations > 0
    if len(durations) != len(episodes) or not is_timed.any():
        return
    rate = np.median((episodes.lengths[is_timed] - 1) / durations[is_timed])
    if abs(rate / fps - 1) > MAX_RATE_ERROR:
        cause = f"the timestamps, taken as seconds, give {rate:.4g} fps, where {fps:g} fps is declared"
        remedy = "Windows given in seconds go by the declared rate. Run a trained policy at the measured one."
        yield make_warning("frame_rate", path, cause, remedy)


def _check_drift(table: Table, fps: float, path: str) -> Iterator[Problem]:
    """Compare each timestamp with `frame_index / fps`."""
    episodes = table.episodes
    rows = episodes.rows()
    stored = np.ravel(table.open(["timestamp"])["timestamp"].take(rows)).astype(np.float64)
    if len(stored) != len(rows):
        return
    due = (rows + np.repeat(episodes.first_steps - episodes.starts, episodes.lengths)) / fps
    drift = np.abs(stored - due)
    drifted = rows[drift > DEFAULT_TOLERANCE_S + due * FLOAT32_EPSILON]
    if not len(drifted):
        return
    places = list(split_by_file(table, "timestamp", _keep_first_of_each_episode(table, drifted)))
    file = places[0].file if len(places) == 1 else path
    ids = tuple(id_ for place in places for id_ in place.episodes)
    cause = (
        f"timestamps drift from frame_index / {fps:g} fps by up to {drift.max():.4g} s, "
        f"at {episodes.describe(rows[drift.argmax()])}"
    )
    remedy = "robowin counts frames and is unaffected. For other readers, `robowin convert` writes even ones."
    yield make_warning("timestamp_drift", file, cause, remedy, ids)


def _keep_first_of_each_episode(table: Table, rows: Ints) -> list[int]:
    _, firsts = np.unique(table.episodes.find_owners(rows), return_index=True)
    return rows[firsts].tolist()
