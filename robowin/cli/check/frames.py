"""Checks of the cameras' frames: whether they decode, and whether they are black or frozen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from robowin.cli.check.report import LEAVE_EPISODES_OUT, make_warning, split_by_file
from robowin.cli.source import list_actions, list_arrays, list_states
from robowin.cli.text import escape
from robowin.errors import DatasetError, Message, Problem
from robowin.media.camera import Camera
from robowin.media.resize import Resize
from robowin.parallel.parts import EpisodeRows, divide_episodes, get_camera, list_episode_rows, map_parts
from robowin.tables.table import Table
from robowin.windows import Episodes

# Of the most that the dimension travels in any episode.
MIN_TRAVEL_SHARE = 0.1
# Of the most that any dimension of the column travels. Less is a joint that only settles.
MIN_COLUMN_SHARE = 1e-3
# An encoder at rest flickers between fewer values.
MIN_DISTINCT_VALUES = 4
# The mean squared step over the variance. It is 2 for noise, and near 0 for a movement.
MAX_ROUGHNESS = 0.5

THUMBNAIL = Resize(16, 16)
# Of 255. Compression moves even a frozen picture a little, and lifts a black one.
MAX_THUMBNAIL_CHANGE = 4
MAX_BLACK = 12
# It moves little of a thumbnail, though, while the noise of a live camera moves it all.
MAX_MEAN_THUMBNAIL_CHANGE = 0.4
# A small object is lost in a thumbnail, so blocks of pixels are compared too. Compression spreads its error over
# the picture, so a block must change by more than MAX_BLOCK_CHANGE plus this many times the mean change.
BLOCK_SIDE = 4
MAX_BLOCK_CHANGE = 6
PEAK_TO_MEAN = 8
MIN_FROZEN_FRAMES = 4
REMEDY = Message("Look at it with `robowin show`. If the camera failed, ", LEAVE_EPISODES_OUT, ".")


def check_sampled_frames(table: Table, name: str) -> Iterator[Problem]:
    """Decode the middle frame of each episode of the camera `name`."""
    return _check_episodes(table, name, _inspect_middle, len(table.episodes), None)


def check_every_frame(table: Table, name: str, motion: "JointMotion | None") -> Iterator[Problem]:
    """Decode every frame of the camera `name`. With `motion`, a still picture of a resting robot is not frozen."""
    return _check_episodes(table, name, partial(_inspect_all, table.fps), len(table), motion)


class JointMotion:
    """Tells when the robot moves, by the table's state columns, or else by its actions."""

    def __init__(self, table: Table) -> None:
        dense = list_arrays(table)
        kinds = {name: table.kinds[name] for name in dense}
        self._columns = table.open(list_states(kinds) or list_actions(kinds))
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
            moving = values.T[is_far & is_smooth]
            if any(len(np.unique(dimension)) >= MIN_DISTINCT_VALUES for dimension in moving):
                return True
        return False

    def _measure_min_travel(self, name: str) -> NDArray[Any]:
        """How far each dimension of a column must travel to count as moving."""
        extents = zip(self._episodes.starts.tolist(), self._episodes.lengths.tolist(), strict=True)
        travel = np.max([np.ptp(self._read(name, start, length), axis=0) for start, length in extents], axis=0)
        return np.maximum(MIN_TRAVEL_SHARE * travel, MIN_COLUMN_SHARE * travel.max(initial=0))

    def _read(self, name: str, start: int, count: int) -> NDArray[np.float64]:
        """Read `[count, dimensions]`, with zeros for values that are not finite, which are reported elsewhere."""
        cells = np.asarray(self._columns[name].take(np.arange(start, start + count)), np.float64)
        return np.where(np.isfinite(cells), cells, 0).reshape(count, -1)


@dataclass(frozen=True)
class _BadRun:
    """`count` black or frozen frames, the first of them at `row`. `extent` tells how many, in words."""

    kind: str
    row: int
    count: int
    extent: str


Inspect = Callable[[Camera, EpisodeRows], list[_BadRun]]


def _check_episodes(
    table: Table, name: str, inspect: Inspect, num_decoded: int, motion: JointMotion | None
) -> Iterator[Problem]:
    """Run `inspect` on every episode, and report what it finds or fails to decode."""
    frame_bytes = get_camera(table, name).layout.nbytes
    with tqdm(total=len(table), desc=escape(name), unit="frame", disable=None) as progress:
        parts = map_parts(
            partial(_inspect_part, name, inspect),
            table,
            divide_episodes(table.episodes, frame_bytes),
            on_done=lambda part: progress.update(part.num_frames),
            decoded_bytes=num_decoded * frame_bytes,
        )
    findings = list(chain.from_iterable(parts))
    yield from (found for found in findings if isinstance(found, Problem))
    runs = [found for found in findings if isinstance(found, _BadRun)]
    yield from _report_runs(table, name, [run for run in runs if run.kind == "black"])
    yield from _report_runs(table, name, _choose_frozen(table, [run for run in runs if run.kind == "frozen"], motion))


def _inspect_part(name: str, inspect: Inspect, table: Table, episodes: Episodes) -> list[_BadRun | Problem]:
    camera = get_camera(table, name)
    findings: list[_BadRun | Problem] = []
    for span in list_episode_rows(episodes):
        try:
            findings += inspect(camera, span)
        except DatasetError as error:
            if not error.damage:
                raise
            findings += [replace(problem, kind="corrupt_frame") for problem in error.damage]
    return findings


def _inspect_middle(camera: Camera, span: EpisodeRows) -> list[_BadRun]:
    row = span.start + span.length // 2
    frame = camera.take(np.array([row]))[0]
    if frame.dtype == np.uint8:
        # Pillow has the filter of `Resize`. It is slower, but for so few frames quicker than importing torch.
        height, width = _count_blocks(frame)
        frame = np.array([Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in frame])
    return [_BadRun("black", row, 1, "in the one frame sampled")] if _is_black(frame) else []


def _inspect_all(fps: float | None, camera: Camera, span: EpisodeRows) -> list[_BadRun]:
    """Find an episode's black frames, and each long run in which its picture stands still."""
    is_black, still_starts = _scan_episode(camera, span)
    runs = []
    if count := int(is_black.sum()):
        runs.append(_BadRun("black", span.start + int(is_black.argmax()), count, f"for {count} frames"))
    shortest = max(min(fps or 30, span.length / 2), MIN_FROZEN_FRAMES)
    for start, count in zip(still_starts, np.diff([*still_starts, span.length]).tolist(), strict=True):
        if count >= shortest and not is_black[start]:
            runs.append(_BadRun("frozen", span.start + start, count, f"for {count} frames"))
    return runs


def _choose_frozen(table: Table, still: list[_BadRun], motion: JointMotion | None) -> list[_BadRun]:
    """Keep each episode's first run in which the robot moves, or if that is unknown, that lasts for half of it."""
    episodes = table.episodes
    frozen: dict[int, _BadRun] = {}
    for run, owner in zip(still, episodes.find_owners([run.row for run in still]).tolist(), strict=True):
        episode = episodes.ids.item(owner)
        if owner in frozen:
            continue
        if motion and motion.is_known(episode):
            if motion.is_moving(episode, run.row - episodes.starts.item(owner), run.count):
                frozen[owner] = replace(run, extent=f"{run.extent} while the robot moves")
        elif run.count >= episodes.lengths[owner] / 2:
            frozen[owner] = run
    return list(frozen.values())


def _scan_episode(camera: Camera, span: EpisodeRows) -> tuple[NDArray[np.bool_], list[int]]:
    """Whether each of the episode's frames is black, and the positions at which the picture changes, from 0."""
    is_black: list[bool] = []
    starts: list[int] = []
    reference = None
    for rows in span.iter_chunks(camera.layout.nbytes):
        frames = camera.take(rows)
        average_blocks = Resize(*_count_blocks(frames))
        for thumbnail, blocks in zip(THUMBNAIL(frames), average_blocks(frames), strict=True):
            if reference is None or not _is_same_picture(reference, (thumbnail, blocks)):
                reference = (thumbnail.copy(), blocks.copy())
                starts.append(len(is_black))
            is_black.append(_is_black(blocks))
    return np.array(is_black), starts


def _count_blocks(frames: NDArray[Any]) -> tuple[int, int]:
    height, width = frames.shape[-2:]
    return max(height // BLOCK_SIDE, 1), max(width // BLOCK_SIDE, 1)


def _is_black(blocks: NDArray[Any]) -> bool:
    return bool(blocks.max() <= (MAX_BLACK if blocks.dtype == np.uint8 else 0))


def _is_same_picture(first: tuple[NDArray[Any], ...], second: tuple[NDArray[Any], ...]) -> bool:
    """Whether two frames differ only by compression. Each is given as its thumbnail and its blocks."""
    coarse, fine = (np.abs(one.astype(np.float32) - other) for one, other in zip(first, second, strict=True))
    if first[0].dtype != np.uint8:  # Depth is stored exactly, and needs no allowance.
        return not fine.any()
    return bool(
        coarse.max() <= MAX_THUMBNAIL_CHANGE
        and coarse.mean() <= MAX_MEAN_THUMBNAIL_CHANGE
        and fine.max() <= MAX_BLOCK_CHANGE + PEAK_TO_MEAN * fine.mean()
    )


def _report_runs(table: Table, name: str, runs: list[_BadRun]) -> Iterator[Problem]:
    """Give one warning for each file that has any of the `runs`."""
    runs_by_row = {run.row: run for run in runs}
    for file, row, episodes in split_by_file(table, name, runs_by_row):
        first = runs_by_row[row]
        cause = f"{name!r} is {first.kind} {first.extent}, first at {table.episodes.describe(row)}"
        yield make_warning(f"{first.kind}_camera", file, cause, REMEDY, episodes)
