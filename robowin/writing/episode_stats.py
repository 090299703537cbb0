"""The statistics of single episodes, from which LeRobot's tools rebuild `stats.json` after an edit."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.media.camera import Camera
from robowin.media.frames import to_float
from robowin.stats.compute import QUANTILES, Tally
from robowin.stats.values import Floats, quantile_name
from robowin.tables.columns import Column
from robowin.types import Ints
from robowin.windows import Episodes
from robowin.writing.columns import EpisodeRows, list_episode_rows

STATISTICS = ("min", "max", "mean", "std", *map(quantile_name, QUANTILES))
VALUES_AT_ONCE = 1 << 21
CAMERA_FRAMES = 100
MIN_FRAMES_PER_EPISODE = 2
PIXELS_PER_FRAME = 4096


def measure_episodes(name: str, column: Column, episodes: Episodes) -> dict[str, pa.Array]:
    """Make the columns `stats/<name>/<statistic>` of `meta/episodes`, for a camera or finite numbers of one shape.

    A camera's are `[C, 1, 1]`. Numbers give `[D]` for a last axis of D, as LeRobot cannot pool more axes.
    """
    if isinstance(column, Camera):
        measured = _measure_camera(column, episodes)[..., None, None]
    elif "image" in name:
        return {}  # LeRobot's tools refuse any shape but a camera's under such a name.
    else:
        measured = _measure_numbers(name, column, episodes)
    # A camera's count is the episode's length too, as it is the episode's weight.
    values = dict(zip(STATISTICS, measured, strict=True)) | {"count": episodes.lengths[:, None]}
    return {f"stats/{name}/{statistic}": _to_lists(each) for statistic, each in values.items()}


def _measure_numbers(name: str, column: Column, episodes: Episodes) -> Floats:
    """Measure every frame, into `[statistics, episodes, D]`."""
    cell = np.atleast_1d(np.asarray(column.take(episodes.starts[:1]))[0])
    width = cell.shape[-1]
    measured = np.empty((len(STATISTICS), len(episodes), width))
    for length, members in _group_by_length(episodes.lengths, VALUES_AT_ONCE // cell.size):
        if length * cell.size > VALUES_AT_ONCE:
            span = EpisodeRows(int(episodes.starts[members[0]]), length)
            measured[:, members[0]] = _measure_in_chunks(name, column, span, cell)
        else:
            values = column.take(episodes.starts[members, None] + np.arange(length))
            measured[:, members] = _summarize(np.reshape(values, (len(members), -1, width)))
    return measured


def _group_by_length(lengths: Ints, max_frames: int) -> Iterator[tuple[int, Ints]]:
    """Yield episodes of one length, to measure as one array: at least one, and else up to `max_frames` in all."""
    for length in np.unique(lengths).tolist():
        alike = np.flatnonzero(lengths == length)
        step = max(max_frames // length, 1)
        for first in range(0, len(alike), step):
            yield length, alike[first : first + step]


def _measure_in_chunks(name: str, column: Column, span: EpisodeRows, cell: NDArray[Any]) -> Floats:
    """Measure an episode that may not fit in memory, into `[statistics, D]`."""
    with closing(Tally(name, cell.shape[-1:], cell.dtype)) as tally:
        for rows in span.iter_chunks(cell.nbytes):
            tally.add(np.reshape(column.take(rows), (-1, cell.shape[-1])), len(rows))
        summary = tally.summary(QUANTILES, ddof=0)
    return np.stack([summary[statistic] for statistic in STATISTICS])


def _measure_camera(camera: Camera, episodes: Episodes) -> Floats:
    """Measure random pixels of random frames, into `[statistics, episodes, C]`."""
    rng = np.random.default_rng(0)
    count = max(math.ceil(CAMERA_FRAMES / len(episodes)), MIN_FRAMES_PER_EPISODE)
    measured = []
    for start, length in list_episode_rows(episodes):
        rows = start + np.sort(rng.choice(length, min(count, length), replace=False))
        pixels = [_sample_pixels(camera.take(row)[0], rng) for row in rows[:, None]]
        measured.append(_summarize(to_float(np.concatenate(pixels))[None]))
    return np.concatenate(measured, axis=1)


def _sample_pixels(frame: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Sample `[P, C]` from a frame `[C, H, W]`, without the pixels at which a depth sensor has no finite reading."""
    pixels = frame.reshape(len(frame), -1).T
    if pixels.dtype.kind == "f":
        pixels = pixels[np.isfinite(pixels).all(axis=1)] if np.isfinite(pixels).any() else np.zeros_like(pixels[:1])
    if len(pixels) <= PIXELS_PER_FRAME:
        return pixels
    return pixels[rng.integers(len(pixels), size=PIXELS_PER_FRAME)]


def _summarize(values: NDArray[Any]) -> Floats:
    """Reduce `values [episodes, N, D]` to `[statistics, episodes, D]`."""
    ordered = np.array(values.swapaxes(1, 2), np.float64, order="C")
    ordered.sort()
    lowest = ordered[..., 0]
    # Measured from the lowest value, a constant has exactly no spread.
    shifted = ordered - lowest[..., None]
    moments = [lowest + shifted.mean(axis=-1), shifted.std(axis=-1)]
    return np.stack([lowest, ordered[..., -1], *moments, *np.quantile(ordered, QUANTILES, axis=-1)])


def _to_lists(values: NDArray[Any]) -> pa.Array:
    """Convert to Arrow lists of no fixed size, so that the types are those of LeRobot's own files."""
    array = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array
