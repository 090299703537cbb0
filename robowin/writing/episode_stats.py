"""A written dataset's statistics, and those of each episode, from which LeRobot's tools rebuild them after an edit."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.errors import DatasetError
from robowin.formats.lerobot.depth import get_stored_unit
from robowin.formats.lerobot.format import open_lerobot
from robowin.formats.lerobot.info import Feature
from robowin.io.files import Folder
from robowin.media.camera import CameraOptions
from robowin.media.frames import to_float
from robowin.parallel.parts import EpisodeRows, divide_episodes, get_camera, list_episode_rows, map_parts, use_workers
from robowin.stats.compute import QUANTILES, Tally, compute_stats, find_quantile
from robowin.stats.values import quantile_name
from robowin.tables.columns import Column
from robowin.tables.table import Table
from robowin.types import Floats, Ints
from robowin.windows import Episodes

STATISTICS = ("min", "max", "mean", "std", *map(quantile_name, QUANTILES))
VALUES_AT_ONCE = 1 << 21
CAMERA_FRAMES = 100
MIN_FRAMES_PER_EPISODE = 2
PIXELS_PER_FRAME = 4096
POOLED_PIXELS = 1 << 18
NO_CACHE = CameraOptions(cache=False)

# A feature's entry in `stats.json`, and its columns of `meta/episodes`.
Measured = tuple[dict[str, Any], dict[str, pa.Array]]


def measure_dataset(folder: Folder, features: Mapping[str, Feature]) -> Measured:
    """Measure a LeRobot dataset, into the content of `stats.json` and more columns for `meta/episodes`."""
    open_written = cache(lambda unit: open_lerobot(folder, cameras=NO_CACHE, depth_output_unit=unit))
    names = [
        name
        for name, feature in features.items()
        if feature["dtype"] not in ("string", "language") and not {-1, None} & set(feature["shape"])
    ]
    table = open_written("mm")
    numeric = list(table.open(name for name in names if table.kinds[name] != "camera"))
    with use_workers("threads"):  # Any other process would have to load the columns again.
        found = dict(zip(numeric, map_parts(_measure_column, table, numeric), strict=True))
    stats: dict[str, Any] = {}
    by_episode: dict[str, pa.Array] = {}
    for name in names:
        try:
            measured = found.get(name) or _measure_camera(open_written(get_stored_unit(features[name]) or "mm"), name)
        except DatasetError as error:
            measured = error
        if not isinstance(measured, DatasetError):
            stats[name] = measured[0]
            by_episode |= measured[1]
        elif measured.damage:
            raise measured
        else:
            warnings.warn(f"stats.json leaves out {name!r}. {measured}", stacklevel=5)
    return stats, by_episode


def _measure_column(table: Table, name: str) -> Measured | DatasetError:
    """Measure numbers of one shape. An episode's are `[D]` for a last axis of D, as LeRobot cannot pool more axes."""
    try:
        entry = compute_stats(table, columns=[name]).to_lerobot()[name]
    except DatasetError as error:
        return error
    if "image" in name:
        return entry, {}  # LeRobot's tools refuse any shape but a camera's under such a name.
    measured = _measure_numbers(name, table.open([name])[name], table.episodes)
    return entry, _make_columns(name, measured, table.episodes)


def _measure_camera(table: Table, name: str) -> Measured:
    """Measure random pixels of random frames, each decoded once, into statistics of shape `[C, 1, 1]`."""
    episodes = table.episodes
    count = max(math.ceil(CAMERA_FRAMES / len(episodes)), MIN_FRAMES_PER_EPISODE)
    sample = partial(_sample_episodes, name, count, POOLED_PIXELS / episodes.num_frames)
    decoded_bytes = count * len(episodes) * get_camera(table, name).layout.nbytes
    parts = map_parts(sample, table, divide_episodes(episodes, 1), decoded_bytes=decoded_bytes)
    summaries, samples = zip(*(episode for part in parts for episode in part), strict=True)
    measured = np.concatenate(summaries, axis=1)[..., None, None]
    whole = dict(zip(STATISTICS, _summarize(np.concatenate(samples)[None])[:, 0, :, None, None], strict=True))
    whole |= {"min": measured[0].min(axis=0), "max": measured[1].max(axis=0)}
    entry = {statistic: values.tolist() for statistic, values in whole.items()}
    return entry | {"count": [int(episodes.lengths.clip(max=count).sum())]}, _make_columns(name, measured, episodes)


def _sample_episodes(
    name: str, count: int, pixels_per_row: float, table: Table, episodes: Episodes
) -> list[tuple[Floats, NDArray[Any]]]:
    """For each episode, summarize the pixels of `count` frames, and draw some of them for the whole dataset."""
    camera = get_camera(table, name)
    sampled = []
    for span in list_episode_rows(episodes):
        rng = np.random.default_rng(span.start)
        rows = span.start + np.sort(rng.choice(span.length, min(count, span.length), replace=False))
        pixels = to_float(np.concatenate([_sample_pixels(camera.take(row)[0], rng) for row in rows[:, None]]))
        # An episode weighs in the whole by its length. Its pixels repeat if it has too few.
        pooled = np.resize(rng.permutation(len(pixels)), math.ceil(span.length * pixels_per_row))
        sampled.append((_summarize(pixels[None]), pixels[pooled]))
    return sampled


def _make_columns(name: str, measured: Floats, episodes: Episodes) -> dict[str, pa.Array]:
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
    flat = ordered.reshape(lowest.size, -1)
    counts = np.full(len(flat), flat.shape[1])
    quantiles = [find_quantile(flat, counts, share).reshape(lowest.shape) for share in QUANTILES]
    return np.stack([lowest, ordered[..., -1], *moments, *quantiles])


def _to_lists(values: NDArray[Any]) -> pa.Array:
    """Convert to Arrow lists of no fixed size, so that the types are those of LeRobot's own files."""
    array = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array
