"""Checks of what a LeRobot dataset's metadata says, against its files and values."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.datasets.stats.measuring import compute_stats
from robowin.media.camera import Camera
from robowin.media.video.source import VideoSource
from robowin.storage.files import SourceFile
from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.paths import pointers
from robowin.tables.lerobot.storage import LeRobotStorage
from robowin.tables.table import Table
from robowin.tools.check.findings import Finding, describe_dimensions
from robowin.transforms.statistics import ColumnStats, Statistics

STATS_REMEDY = "Measure them with `robowin stats --lerobot`."
UNLISTED_REMEDY = "robowin does not read it. If it holds episodes that you want, add them to the list of episodes."
CAMERA_SAMPLES = 64
VIDEO_SUFFIXES = (".mp4", ".mkv", ".avi", ".mov", ".webm")


def check_row_metadata(table: Table, description: Description, measured: Statistics) -> Iterator[Finding]:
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


def check_camera_metadata(table: Table, name: str, description: Description) -> Iterator[Finding]:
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


def _check_totals(table: Table, description: Description) -> Iterator[Finding]:
    for name, actual in (("total_episodes", len(description.catalog)), ("total_frames", len(table))):
        if (said := description.info[name]) != actual:
            cause = f"{name} is {said}, but there are {actual}"
            remedy = "Correct it; robowin does not rely on it."
            yield Finding("warning", "stale_totals", description.info_file.path, (), cause, remedy)


def _find_unlisted(
    description: Description, camera: str | None, names: list[str], used: Iterable[SourceFile]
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
