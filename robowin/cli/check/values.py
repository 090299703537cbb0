"""Checks of the metadata and of the numbers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.cli.check.report import Finding, by_file, describe_dimensions
from robowin.cli.source import array_columns, measurements
from robowin.formats.lerobot.file_index import pointers
from robowin.formats.lerobot.metadata import Metadata
from robowin.formats.lerobot.storage import LeRobotStorage
from robowin.io.files import SourceFile
from robowin.media.camera import Camera
from robowin.media.video_source import VideoSource
from robowin.stats.compute import compute_stats
from robowin.stats.values import ColumnStats, Statistics
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S

STATS_REMEDY = "Measure them with `robowin stats --lerobot`."
UNLISTED_REMEDY = "robowin does not read it. If it holds episodes that you want, add them to the list of episodes."
CAMERA_SAMPLES = 64
VIDEO_SUFFIXES = (".mp4", ".mkv", ".avi", ".mov", ".webm")

VALUES_AT_ONCE = 1 << 22
MAX_RATE_ERROR = 0.01


def check_row_metadata(table: Table, description: Metadata, measured: Statistics) -> Iterator[Finding]:
    """`table` has all the episodes, and `measured` its statistics."""
    yield from _check_totals(table, description)
    assert isinstance(table.storage, LeRobotStorage)
    stored = [name for name in description.folder.names("data") if name.endswith(".parquet")]
    yield from _find_unlisted(description, None, stored, table.storage.placement.files)
    if description.stats is None:
        cause = "there are no stored statistics, which LeRobot's policies need"
        yield Finding("warning", "statistics", f"{description.folder.path}/meta", (), cause, STATS_REMEDY)
        return
    for name in measured:
        if problem := _compare_stats(table, name, description.stats.get(name), measured[name]):
            yield Finding("warning", "statistics", description.stats_files[0].path, (), problem, STATS_REMEDY)


def check_camera_metadata(table: Table, name: str, description: Metadata) -> Iterator[Finding]:
    """`table` has all the episodes, with no damage found."""
    camera = table.open([name])[name]
    assert isinstance(camera, Camera)
    if isinstance(camera.source, VideoSource):
        videos = (file for file in description.folder.names("videos") if file.endswith(VIDEO_SUFFIXES))
        own = [file for file in videos if f"/{name}/" in file]
        yield from _find_unlisted(description, name, own, camera.source.files)
    stored = (description.stats or {}).get(name)
    # Depth statistics are stored in a unit of their own.
    if isinstance(stored, dict) and not camera.is_depth:
        measured = compute_stats(table, columns=[name], quantiles=(), camera_samples=CAMERA_SAMPLES)[name]
        if problem := _compare_camera_stats(name, stored, measured):
            remedy = "Measure them with `robowin stats --lerobot`, naming the camera in --columns."
            yield Finding("warning", "statistics", description.stats_files[0].path, (), problem, remedy)


def _check_totals(table: Table, description: Metadata) -> Iterator[Finding]:
    for name, actual in (("total_episodes", len(description.catalog)), ("total_frames", len(table))):
        if (said := description.info[name]) != actual:
            cause = f"{name} is {said}, but there are {actual}"
            remedy = "Correct it; robowin does not rely on it."
            yield Finding("warning", "stale_totals", description.info_file.path, (), cause, remedy)


def _find_unlisted(
    description: Metadata, camera: str | None, names: list[str], used: Iterable[SourceFile]
) -> Iterator[Finding]:
    """Those of the files `names` that no episode points to, nor was found in."""
    root = description.folder.path
    known = {file.path for file in used} | {f"{root}/{name}" for name in pointers(description, camera).names}
    cause = f"no episode lists this {'video' if camera else 'data file'}"
    for name in names:
        if f"{root}/{name}" not in known and "/." not in name:
            yield Finding("warning", "unlisted_file", f"{root}/{name}", (), cause, UNLISTED_REMEDY)


def _compare_stats(table: Table, name: str, stored: Any, measured: ColumnStats) -> str | None:
    dtype = np.asarray(table.open([name])[name].take(table.episodes.starts[:1])).dtype
    for statistic in ("mean", "std", "min", "max"):
        if not isinstance(stored, dict) or statistic not in stored:
            continue
        said = np.asarray(stored[statistic])
        # LeRobot keeps only the last axis of a cell that has several.
        is_pooled = measured.mean.ndim > 1 and said.size == measured.mean.shape[-1] != measured.mean.size
        truth = _pool_leading_axes(measured) if is_pooled else measured
        actual = truth[statistic]
        if said.size != actual.size or said.dtype.kind not in "biuf":
            return f"the stored statistics of {name!r} are not {actual.size} numbers each, as its cells are"
        is_off = ~(np.abs(said.reshape(actual.shape) - actual) <= _tolerance(statistic, truth, dtype))
        if is_off.any():
            at = is_off.argmax()
            return (
                f"the stored statistics of {name!r} disagree with the data{describe_dimensions(table, name, is_off)}: "
                f"a {statistic} of {said.flat[at]:.6g} is really {actual.flat[at]:.6g}"
            )
    return None


def _tolerance(statistic: str, truth: Mapping[str, NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
    share: Any = 1e-5
    if statistic == "std":
        # Sums of squares in float32 give a constant a std of up to 1e-3 of its value, which does no harm. For values
        # that vary, only their own precision is allowed: a wrong std scales them wrongly, however large they are.
        precision = float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0
        share = np.where(truth["min"] == truth["max"], 1e-3, precision)
    return 0.02 * truth["std"] + share * np.abs(truth["mean"]) + 1e-6


def _pool_leading_axes(stats: ColumnStats) -> dict[str, NDArray[Any]]:
    axes = tuple(range(stats.mean.ndim - 1))
    mean = stats.mean.mean(axes)
    std = np.sqrt((stats.std**2 + (stats.mean - mean) ** 2).mean(axes))
    return {"mean": mean, "std": std, "min": stats.min.min(axes), "max": stats.max.max(axes)}


def _compare_camera_stats(name: str, stored: Mapping[str, Any], measured: ColumnStats) -> str | None:
    """Both sides come from samples, and the stored one from before compression, so only gross errors count."""
    for statistic in ("mean", "std"):
        said = np.ravel(stored.get(statistic, []))
        actual = np.ravel(measured[statistic])
        if said.size not in (1, actual.size) or said.dtype.kind not in "iuf":
            continue
        if (is_off := ~(np.abs(said - actual) <= 0.5 * np.ravel(measured.std) + 0.02)).any():
            at = is_off.argmax()
            return (
                f"the stored statistics of {name!r} disagree with a sample of its frames: "
                f"a {statistic} of {said[at % said.size]:.3g} is really about {actual[at]:.3g}"
            )
    return None


def check_values(table: Table, path: str, description: Metadata | None) -> Iterator[Finding]:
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
    return rows[np.unique(table.episodes.find_owners(rows), return_index=True)[1]].tolist()
