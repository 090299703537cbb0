"""Checks of a LeRobot dataset's metadata against its data: totals, lists of files and statistics."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.cli.check.report import describe_dimensions, make_warning
from robowin.errors import Problem
from robowin.formats.lerobot.file_index import resolve_paths
from robowin.formats.lerobot.metadata import Metadata
from robowin.parallel.parts import get_camera
from robowin.stats.compute import compute_stats
from robowin.stats.values import ColumnStats, Statistics
from robowin.tables.table import Table

STATS_REMEDY = "Measure them with `robowin stats --lerobot`."
UNLISTED_REMEDY = "robowin does not read it. If it holds episodes that you want, add them to the list of episodes."
CAMERA_SAMPLES = 64
VIDEO_SUFFIXES = (".mp4", ".mkv", ".avi", ".mov", ".webm")


def check_row_metadata(table: Table, metadata: Metadata, measured: Statistics) -> Iterator[Problem]:
    """Check the totals, the data files and the statistics. `table` has all the episodes, and `measured` is of it."""
    yield from _check_totals(table, metadata)
    stored = [name for name in metadata.folder.names("data") if name.endswith(".parquet")]
    yield from _find_unlisted(metadata, None, stored, (file.path for file in table.storage.files))
    if metadata.stats is None:
        absence = "there are no stored statistics, which LeRobot's policies need"
        yield make_warning("statistics", f"{metadata.folder.path}/meta", absence, STATS_REMEDY)
        return
    for name in measured:
        if cause := _compare_stats(table, name, metadata.stats.get(name), measured[name]):
            yield make_warning("statistics", metadata.stats_files[0].path, cause, STATS_REMEDY)


def check_camera_metadata(table: Table, name: str, metadata: Metadata) -> Iterator[Problem]:
    """Check the videos and the statistics of a camera. `table` has all the episodes, with no damage found."""
    camera = get_camera(table, name)
    if camera.source.paths:
        videos = [file for file in metadata.folder.names("videos") if file.endswith(VIDEO_SUFFIXES)]
        own = [file for file in videos if f"/{name}/" in file]
        yield from _find_unlisted(metadata, name, own, camera.source.paths)
    stored = (metadata.stats or {}).get(name)
    # Depth statistics are stored in a unit of their own.
    if isinstance(stored, dict) and not camera.is_depth:
        measured = compute_stats(table, columns=[name], quantiles=(), camera_samples=CAMERA_SAMPLES)[name]
        if cause := _compare_camera_stats(name, stored, measured):
            remedy = "Measure them with `robowin stats --lerobot`, naming the camera in --columns."
            yield make_warning("statistics", metadata.stats_files[0].path, cause, remedy)


def _check_totals(table: Table, metadata: Metadata) -> Iterator[Problem]:
    for name, actual in (("total_episodes", len(metadata.episode_list)), ("total_frames", len(table))):
        if (declared := metadata.info[name]) != actual:
            cause = f"{name} is {declared}, but there are {actual}"
            remedy = "Correct it; robowin does not rely on it."
            yield make_warning("stale_totals", metadata.info_file.path, cause, remedy)


def _find_unlisted(metadata: Metadata, camera: str | None, names: list[str], used: Iterable[str]) -> Iterator[Problem]:
    """Warn of the files `names` that no episode points to, and that are not among the `used` paths either."""
    root = metadata.folder.path
    known = set(used) | {f"{root}/{name}" for name in resolve_paths(metadata, camera).names}
    cause = f"no episode lists this {'video' if camera else 'data file'}"
    for name in names:
        if f"{root}/{name}" not in known and "/." not in name:
            yield make_warning("unlisted_file", f"{root}/{name}", cause, UNLISTED_REMEDY)


def _compare_stats(table: Table, name: str, stored: Any, measured: ColumnStats) -> str | None:
    """Say how the `stored` statistics of a column differ from the `measured` ones, if they do."""
    dtype = np.asarray(table.open([name])[name].take(table.episodes.starts[:1])).dtype
    for statistic in ("mean", "std", "min", "max"):
        if not isinstance(stored, dict) or statistic not in stored:
            continue
        declared = np.asarray(stored[statistic])
        # LeRobot keeps only the last axis of a cell that has several.
        is_pooled = measured.mean.ndim > 1 and declared.size == measured.mean.shape[-1] != measured.mean.size
        truth = _pool_leading_axes(measured) if is_pooled else measured
        actual = truth[statistic]
        if declared.size != actual.size or declared.dtype.kind not in "biuf":
            return f"the stored statistics of {name!r} are not {actual.size} numbers each, as its cells are"
        is_off = ~(np.abs(declared.reshape(actual.shape) - actual) <= _compute_tolerance(statistic, truth, dtype))
        if is_off.any():
            at = is_off.argmax()
            return (
                f"the stored statistics of {name!r} disagree with the data{describe_dimensions(table, name, is_off)}: "
                f"a {statistic} of {declared.flat[at]:.6g} is really {actual.flat[at]:.6g}"
            )
    return None


def _compute_tolerance(statistic: str, truth: Mapping[str, NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
    """How far a stored `statistic` may be from the truth, in each dimension."""
    share: Any = 1e-5
    if statistic == "std":
        # Sums of squares in float32 give a constant a std of up to 1e-3 of its value, which does no harm. For values
        # that vary, only their own precision is allowed: a wrong std scales them wrongly, however large they are.
        precision = float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0
        share = np.where(truth["min"] == truth["max"], 1e-3, precision)
    return 0.02 * truth["std"] + share * np.abs(truth["mean"]) + 1e-6


def _pool_leading_axes(stats: ColumnStats) -> dict[str, NDArray[Any]]:
    """Combine the statistics of a cell with several axes into those of its last axis."""
    axes = tuple(range(stats.mean.ndim - 1))
    mean = stats.mean.mean(axes)
    std = np.sqrt((stats.std**2 + (stats.mean - mean) ** 2).mean(axes))
    return {"mean": mean, "std": std, "min": stats.min.min(axes), "max": stats.max.max(axes)}


def _compare_camera_stats(name: str, stored: Mapping[str, Any], measured: ColumnStats) -> str | None:
    """Say how a camera's `stored` mean or std differs from the `measured` one, if it does.

    Both come from samples, and the stored one from before compression, so only gross errors count.
    """
    for statistic in ("mean", "std"):
        declared = np.ravel(stored.get(statistic, []))
        actual = np.ravel(measured[statistic])
        if declared.size not in (1, actual.size) or declared.dtype.kind not in "iuf":
            continue
        tolerance = 0.5 * np.ravel(measured.std) + 0.02
        is_off = ~(np.abs(declared - actual) <= tolerance)
        if is_off.any():
            at = is_off.argmax()
            return (
                f"the stored statistics of {name!r} disagree with a sample of its frames: "
                f"a {statistic} of {declared[at % declared.size]:.3g} is really about {actual[at]:.3g}"
            )
    return None
