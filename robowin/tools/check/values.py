"""Checks of a table's numbers, and of what its metadata says about them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from robowin.datasets.stats.measuring import compute_stats
from robowin.errors import abridged
from robowin.tables.lerobot.description import Description
from robowin.tables.table import Table
from robowin.tools.check.findings import Finding, by_file
from robowin.tools.roles import array_columns, dimension_labels, measurements
from robowin.transforms.statistics import ColumnStats, Statistics
from robowin.windows.offsets import DEFAULT_TOLERANCE_S
from robowin.windows.planner import Ints, Mask

VALUES_AT_ONCE = 1 << 22
STATS_REMEDY = "Measure them with `robowin stats --lerobot`, or write a tidy copy with `robowin convert`."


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
        yield from _drift(table, table.fps, path)
    if description:
        yield from _stale_totals(table, description)
        yield from _stale_stats(table, description, stats)


def _non_finite(table: Table, name: str) -> Iterator[Finding]:
    column, rows = table.open([name])[name], table.episodes.rows()
    pieces = np.array_split(rows, len(rows) * np.size(column.take(rows[:1])) // VALUES_AT_ONCE + 1)
    is_bad = np.concatenate([~np.isfinite(column.take(own)).reshape(len(own), -1).all(1) for own in pieces if len(own)])
    for file, row, episodes in by_file(table, name, _first_of_each_episode(table, rows[is_bad])):
        cell = np.asarray(column.take(np.array([row])))[0]
        where = _dimensions(table, name, ~np.isfinite(cell))
        value = "NaN" if np.isnan(cell).any() else "infinite"
        cause = f"{name!r} is {value}{where}, first at {table.episodes.describe(row)}"
        remedy = "Repair the values, or leave those episodes out with `episodes`."
        yield Finding("damage", "not_finite", file, episodes, cause, remedy)


def _constant(table: Table, name: str, stats: ColumnStats, path: str) -> Iterator[Finding]:
    if len(table) > 1 and (is_constant := stats.min == stats.max).any():
        cause = f"{name!r} is constant{_dimensions(table, name, is_constant)}"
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


def _stale_totals(table: Table, description: Description) -> Iterator[Finding]:
    for name, actual in (("total_episodes", len(description.catalog)), ("total_frames", len(table))):
        if (said := description.info[name]) != actual:
            cause, remedy = f"{name} is {said}, but there are {actual}", "Correct it; robowin does not rely on it."
            yield Finding("warning", "stale_totals", description.info_file.path, (), cause, remedy)


def _stale_stats(table: Table, description: Description, measured: Statistics) -> Iterator[Finding]:
    if description.stats is None:
        cause = "there are no stored statistics, which LeRobot's policies need"
        yield Finding("warning", "statistics", f"{description.folder.path}/meta", (), cause, STATS_REMEDY)
        return
    for name in measured:
        if problem := _disagreement(table, name, description.stats.get(name), measured[name]):
            yield Finding("warning", "statistics", description.stats_files[0].path, (), problem, STATS_REMEDY)


def _disagreement(table: Table, name: str, stored: Any, measured: ColumnStats) -> str | None:
    for statistic in ("mean", "std", "min", "max"):
        if not isinstance(stored, dict) or statistic not in stored:
            continue
        said, actual = np.asarray(stored[statistic]), measured[statistic]
        if said.size != actual.size or said.dtype.kind not in "biuf":
            return f"the stored statistics of {name!r} are not {actual.size} numbers each, as its cells are"
        # A std from float32 sums of squares, as LeRobot's, is this far off for values far from zero.
        rounding = (1e-3 if statistic == "std" else 1e-5) * np.abs(measured.mean) + 1e-6
        if (is_off := ~(np.abs(said.reshape(actual.shape) - actual) <= 0.02 * measured.std + rounding)).any():
            at = is_off.argmax()
            return (
                f"the stored statistics of {name!r} disagree with the data{_dimensions(table, name, is_off)}: "
                f"a {statistic} of {said.flat[at]:.6g} is really {actual.flat[at]:.6g}"
            )
    return None


def _first_of_each_episode(table: Table, rows: Ints) -> list[int]:
    return rows[np.unique(table.episodes.owning(rows), return_index=True)[1]].tolist()


def _dimensions(table: Table, name: str, chosen: Mask) -> str:
    """Such as ` in dimensions 2, 5 (gripper)`; nothing for a scalar."""
    labels, places = dimension_labels(table, name, np.shape(chosen)), np.flatnonzero(chosen).tolist()
    named = [labels[at] if labels[at] == str(at) else f"{at} ({labels[at]})" for at in places]
    return f" in dimension{'s' * (len(named) > 1)} {abridged(named, 8)}" if np.ndim(chosen) else ""
