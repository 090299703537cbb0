"""Checks of a table's numbers."""

from collections.abc import Iterator

import numpy as np

from robowin.datasets.stats.measuring import compute_stats
from robowin.tables.lerobot.description import Description
from robowin.tables.table import Table
from robowin.tools.check.findings import Finding, by_file, describe_dimensions
from robowin.tools.check.metadata import check_row_metadata
from robowin.tools.roles import array_columns, measurements
from robowin.transforms.statistics import ColumnStats, Statistics
from robowin.windows.offsets import DEFAULT_TOLERANCE_S
from robowin.windows.planner import Ints

VALUES_AT_ONCE = 1 << 22
MAX_RATE_ERROR = 0.01


def check_values(table: Table, path: str, description: Description | None) -> Iterator[Finding]:
    """`description` is given if the table is all that it describes."""
    numeric = array_columns(table)
    spoiled = {name: found for name in numeric if (found := list(_non_finite(table, name)))}
    for found in spoiled.values():
        yield from found
    finite = [name for name in measurements(table) if name not in spoiled]
    stats = compute_stats(table, columns=finite, quantiles=()) if finite else Statistics()
    for name in stats:
        yield from _constant(table, name, stats[name], path)
    if table.fps and "timestamp" in numeric and "timestamp" not in spoiled:
        yield from _frame_rate(table, table.fps, path)
        yield from _drift(table, table.fps, path)
    if description:
        yield from check_row_metadata(table, description, stats)


def _non_finite(table: Table, name: str) -> Iterator[Finding]:
    column, rows = table.open([name])[name], table.episodes.rows()
    pieces = np.array_split(rows, len(rows) * np.size(column.take(rows[:1])) // VALUES_AT_ONCE + 1)
    is_bad = np.concatenate([~np.isfinite(column.take(own)).reshape(len(own), -1).all(1) for own in pieces if len(own)])
    for file, row, episodes in by_file(table, name, _first_of_each_episode(table, rows[is_bad])):
        cell = np.asarray(column.take(np.array([row])))[0]
        where = describe_dimensions(table, name, ~np.isfinite(cell))
        value = "NaN" if np.isnan(cell).any() else "infinite"
        cause = f"{name!r} is {value}{where}, first at {table.episodes.describe(row)}"
        remedy = "Repair the values, or leave those episodes out with `episodes`."
        yield Finding("damage", "not_finite", file, episodes, cause, remedy)


def _constant(table: Table, name: str, stats: ColumnStats, path: str) -> Iterator[Finding]:
    if len(table) > 1 and (is_constant := stats.min == stats.max).any():
        cause = f"{name!r} is constant{describe_dimensions(table, name, is_constant)}"
        remedy = "Check the sensor if it should move. robowin's Normalize centres it; dividing by its std of 0 fails."
        yield Finding("warning", "constant", path, (), cause, remedy)


def _drift(table: Table, fps: float, path: str) -> Iterator[Finding]:
    episodes, rows = table.episodes, table.episodes.rows()
    stored = np.ravel(table.open(["timestamp"])["timestamp"].take(rows)).astype(np.float64)
    if len(stored) != len(rows):
        return
    due = (rows + np.repeat(episodes.first_steps - episodes.starts, episodes.lengths)) / fps
    drift = np.abs(stored - due)
    if len(late := rows[drift > DEFAULT_TOLERANCE_S + due * 2**-23]):
        places = list(by_file(table, "timestamp", _first_of_each_episode(table, late)))
        file = places[0][0] if len(places) == 1 else path
        cause = (
            f"timestamps drift from frame_index / {fps:g} fps by up to {drift.max():.4g} s, "
            f"at {episodes.describe(rows[drift.argmax()])}"
        )
        remedy = "robowin counts frames and is unaffected. For other readers, `robowin convert` writes even ones."
        yield Finding("warning", "timestamp_drift", file, sum((ids for *_, ids in places), ()), cause, remedy)


def _frame_rate(table: Table, fps: float, path: str) -> Iterator[Finding]:
    """Compares `fps` with the median of the episodes' rates, which a pause in a few of them does not move."""
    episodes = table.episodes
    column = table.open(["timestamp"])["timestamp"]
    firsts = np.ravel(column.take(episodes.starts)).astype(np.float64)
    durations = np.ravel(column.take(episodes.starts + episodes.lengths - 1)) - firsts
    if len(durations) != len(episodes) or not (is_timed := durations > 0).any():
        return
    rate = np.median((episodes.lengths[is_timed] - 1) / durations[is_timed])
    if abs(rate / fps - 1) > MAX_RATE_ERROR:
        cause = f"the timestamps, taken as seconds, give {rate:.4g} fps, where {fps:g} fps is declared"
        remedy = "Windows given in seconds go by the declared rate. Run a trained policy at the measured one."
        yield Finding("warning", "frame_rate", path, (), cause, remedy)


def _first_of_each_episode(table: Table, rows: Ints) -> list[int]:
    return rows[np.unique(table.episodes.owning(rows), return_index=True)[1]].tolist()
