"""Aligning rows with the frames of a video, by the rules in docs/damage.md.

A row's own timestamp decides only that row's episode. Everything else is judged from the file's frames and the list
of all its episodes, so that the result is the same whichever episodes a table has.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import SKIP_EPISODES, Message, Option, Problem, Remedy
from robowin.types import Floats, Ints, Mask

Seconds = NDArray[np.float64]

# How far from a frame's time, in frames, an offset may be and still count as measured from the video.
GRID_TOLERANCE = 0.1
OFFSET_REMEDY = Remedy("correct from_timestamp", SKIP_EPISODES)


@dataclass(frozen=True, eq=False)
class Clips:
    """One entry for every episode in some video files, whether or not the table has it, in the order of their ids.

    Episode `episodes[c]` has `lengths[c]` rows from `first_rows[c]`, which is -1 if the table leaves it out.
    The metadata at `listed_in` says that it spans `starts_s[c]` to `ends_s[c]` (NaN if unknown) of the file at
    position `files[c]`.
    """

    episodes: NDArray[Any]
    files: Ints
    starts_s: Seconds
    ends_s: Seconds
    lengths: Ints
    first_rows: Ints
    listed_in: str = ""

    def take(self, positions: Ints) -> Self:
        arrays: dict[str, Any] = {name: values[positions] for name, values in vars(self).items() if name != "listed_in"}
        return replace(self, **arrays)


# The frame of each row of a clip, or why it has none. The problem has no episodes yet, and it has a file only if the
# metadata is at fault.
Placement = Sequence[int] | Problem


def align(
    times: Seconds, clips: Clips, row_times: Callable[[int], Seconds], fps: float, tolerance_s: float
) -> dict[int, Placement]:
    """Place the clips of one file that the table has, and return the placements by position in `clips`.

    `times` are the file's frames' seconds, and `row_times(c)` the timestamps of clip `c` from its start.
    """
    grid = _FrameGrid(times, fps)
    if clips.lengths.sum() == len(times):
        placed = _place_end_to_end(grid, clips)
    else:
        placed = _place_by_offsets(grid, clips, row_times, tolerance_s)
    return {clip: found for clip, found in placed if clips.first_rows[clip] >= 0}


def find_overruled_offsets(times: Seconds, clips: Clips, fps: float, tolerance_s: float) -> Problem | None:
    """Return a warning about the table's episodes that `align` places elsewhere than their `from_timestamp` says."""
    if clips.lengths.sum() != len(times):
        return None
    grid = _FrameGrid(times, fps)
    limit_s = max(GRID_TOLERANCE * grid.period, tolerance_s)
    true_starts_s = {
        clip: times[frames[0]]
        for clip, frames in _place_end_to_end(grid, clips)
        if not isinstance(frames, Problem) and clips.first_rows[clip] >= 0
    }
    wrong = sorted(
        clip for clip, start_s in true_starts_s.items() if not abs(clips.starts_s[clip] - start_s) <= limit_s
    )
    if not wrong:
        return None
    first = wrong[0]
    cause = (
        f"from_timestamp of episode {clips.episodes[first]} is {clips.starts_s[first]:.4f} s, but its frames start at "
        f"{true_starts_s[first]:.4f} s. robowin reads the right frames, and LeRobot would read others or fail"
    )
    remedy = Remedy("correct from_timestamp", "write the dataset again with `robowin convert`")
    episodes = tuple(clips.episodes[wrong].tolist())
    return Problem(clips.listed_in, episodes, cause, remedy, kind="offsets", severity="warning")


@dataclass(frozen=True, eq=False)
class _FrameGrid:
    """The times of a file's frames, and the rate that the dataset declares."""

    times: Seconds
    fps: float

    @cached_property
    def period(self) -> float:
        """The usual seconds from one frame to the next."""
        measured = float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0
        return measured or 1 / self.fps

    @property
    def end_s(self) -> float:
        return float(self.times[-1]) + self.period

    def locate(self, seconds: Seconds) -> Floats:
        """Convert `seconds` to fractional frame numbers, which go on at the usual rate past the file's ends."""
        inside = seconds.clip(0, self.times[-1])
        return np.interp(inside, self.times, np.arange(len(self.times))) + (seconds - inside) / self.period


def _is_off_grid(frames: Floats) -> Mask:
    return np.abs(frames - frames.round()) > GRID_TOLERANCE


def _place_end_to_end(grid: _FrameGrid, clips: Clips) -> Iterator[tuple[int, Placement]]:
    """Place the clips of a file with one frame a row. They follow each other, unless the offsets disprove it."""
    if len(clips.lengths) == 1:
        yield 0, range(len(grid.times))
        return
    orders = [np.arange(len(clips.lengths))]
    if not (np.diff(clips.starts_s) > 0).all():
        orders += [clips.starts_s.argsort(kind="stable"), clips.ends_s.argsort(kind="stable")]
    layout = max((_EndToEnd(grid, clips, order) for order in orders), key=lambda layout: layout.support)
    bounds = layout.bounds.tolist()
    disputes = layout.find_disputes()
    for place, clip in enumerate(layout.order.tolist()):
        yield clip, disputes.get(place) or range(bounds[place], bounds[place + 1])


class _EndToEnd:
    """A file's episodes laid end to end in some `order`, and how far their stated offsets bear that out."""

    def __init__(self, grid: _FrameGrid, clips: Clips, order: Ints) -> None:
        self.order = order
        self._grid = grid
        self._clips = clips.take(order)
        self.bounds = np.concatenate([[0], self._clips.lengths.cumsum()])
        self._starts = grid.locate(self._clips.starts_s)
        self._start_agrees = np.abs(self._starts - self.bounds[:-1]) < 0.5
        # Writers disagree on whether an episode ends at its last frame or after it. The file's end tells which.
        errors = grid.locate(self._clips.ends_s) - self.bounds[1:]
        names_last_frame = abs(errors[-1] + 1) < 0.5
        self._end_agrees = np.abs(errors + names_last_frame) < 0.5

    @property
    def support(self) -> int:
        return int(self._start_agrees.sum() + self._end_agrees.sum())

    def find_disputes(self) -> dict[int, Problem]:
        """Find the places in the order whose episodes may have other frames, each with the reason."""
        if self._start_agrees.all() or self._is_on_another_clock():
            return {}
        start_is_known = self._start_agrees | np.append(False, self._end_agrees[:-1])
        end_is_known = np.append(self._start_agrees[1:], True)
        is_confirmed = (self._start_agrees & end_is_known) | (start_is_known & self._end_agrees)
        edges = np.flatnonzero(np.diff(np.concatenate([[True], is_confirmed, [True]])))
        disputes: dict[int, Problem] = {}
        for first, stop in edges.reshape(-1, 2).tolist():
            if not self._is_settled(first, stop):
                disputes |= dict.fromkeys(range(first, stop), self._describe_dispute(first, stop))
        return disputes

    def _is_on_another_clock(self) -> bool:
        """Whether the offsets count the rows before them, but at another rate or from another origin."""
        starts_s = self._clips.starts_s
        # A line fits any two points, and offsets that end with the file were measured from it.
        if self._end_agrees[-1] or (len(starts_s) < 3 and np.isnan(self._clips.ends_s[-1])):
            return False
        period = (starts_s[-1] - starts_s[0]) / self.bounds[-2]
        errors = starts_s - starts_s[0] - period * self.bounds[:-1]
        if len(starts_s) < 3:
            end_error = self._clips.ends_s[-1] - starts_s[0] - period * self.bounds[-1]
            errors = np.append(errors, min(abs(end_error), abs(end_error + period)))
        return bool((np.abs(errors) < GRID_TOLERANCE * period).all())

    def _is_settled(self, first: int, stop: int) -> bool:
        """Whether the episodes between two confirmed ones can only fill that gap in this order, at a frame a row."""
        starts = self._starts[first:stop]
        agrees = self._start_agrees[first:stop]
        if len(starts) == 1:
            return True
        if not (np.diff(starts[int(agrees[0]) :]) > 0).all():
            return False
        # An offset on a frame in the gap may be true: one episode may lack as many frames as another has to spare.
        is_possible = ~_is_off_grid(starts) & (starts > self.bounds[first] + 0.5) & (starts < self.bounds[stop] - 0.5)
        is_drifting = _is_off_grid(self._starts[1:]).mean() > 0.5
        return bool(is_drifting or is_possible[~agrees].mean() <= 0.5)

    def _describe_dispute(self, first: int, stop: int) -> Problem:
        place = first + int(self._start_agrees[first:stop].argmin())
        cause = (
            f"from_timestamp of episode {self._clips.episodes[place]} is {self._clips.starts_s[place]:.4f} s, but the "
            f"video has one frame a row, and the rows before it end at {self._grid.times[self.bounds[place]]:.4f} s"
        )
        return Problem(self._clips.listed_in, (), cause, OFFSET_REMEDY)


def _place_by_offsets(
    grid: _FrameGrid, clips: Clips, row_times: Callable[[int], Seconds], tolerance_s: float
) -> Iterator[tuple[int, Placement]]:
    """Place the clips of a file with more or fewer frames than rows. Each may use the frames up to the next one."""
    strays = _find_stray_offsets(grid, clips)
    yield from strays.items()
    order = [clip for clip in clips.starts_s.argsort(kind="stable").tolist() if clip not in strays]
    if not order:
        return
    rest = clips.take(np.array(order))
    firsts = grid.times.searchsorted(rest.starts_s - grid.period / 2)
    counts = np.diff(firsts, append=len(grid.times))
    # Only an episode that has the file to itself is sure to be in the table, with its timestamps.
    last_row_s = row_times(0).max() if len(clips.lengths) == 1 else (rest.lengths[-1] - 1) / grid.fps
    if lost := _find_lost_frames(grid, rest, counts, last_row_s, int(clips.lengths.sum())):
        yield from ((clip, lost) for clip in order)
        return
    problems = _find_drift(grid, rest, firsts, tolerance_s) | _find_overlaps(grid, rest, counts)
    for place, clip in enumerate(order):
        segment = range(firsts[place], firsts[place] + counts[place])
        if place in problems:
            yield clip, problems[place]
        elif len(segment) == rest.lengths[place]:
            yield clip, segment
        elif rest.first_rows[place] >= 0:
            yield clip, _match_by_time(grid, segment, rest.starts_s[place], row_times(clip), tolerance_s)


def _find_stray_offsets(grid: _FrameGrid, clips: Clips) -> dict[int, Problem]:
    """Find the clips whose starts are wrong by themselves, and so say nothing about the file or the other clips."""
    starts_s = clips.starts_s
    durations_s = clips.lengths / grid.fps
    reasons = dict.fromkeys(np.flatnonzero(~(starts_s > -0.5 / grid.fps)).tolist(), "is no time in the video")
    if clips.lengths.sum() < len(grid.times):
        ends_before_s = np.append(np.nan, clips.ends_s[:-1])
        gaps = (starts_s - ends_before_s) / grid.period
        fills_gap = np.abs(clips.ends_s - ends_before_s - durations_s) < GRID_TOLERANCE * grid.period
        for clip in np.flatnonzero(fills_gap & ((gaps < -0.5) | (gaps > 1.5))).tolist():
            reasons[clip] = f"is not where the episode before it ends, at {ends_before_s[clip]:.4f} s"
        # If the file had lost its last frames, such an episode would start where another one ends.
        ends_s = np.concatenate([clips.ends_s, starts_s + durations_s])
        for clip in np.flatnonzero(starts_s > grid.end_s - grid.period / 2).tolist():
            is_near = np.abs(ends_s - starts_s[clip]) < 1.5 * grid.period
            if not np.delete(is_near, [clip, clip + len(starts_s)]).any():
                reasons[clip] = f"is past the end of the video, at {grid.end_s:.4f} s"
    return {clip: _describe_bad_offset(clips, clip, reason) for clip, reason in reasons.items()}


def _find_lost_frames(grid: _FrameGrid, clips: Clips, counts: Ints, last_row_s: float, num_rows: int) -> Problem | None:
    """Report a file that ends too soon. Nobody can tell where it lost its frames, so all its episodes are damaged."""
    has_enough = len(grid.times) > num_rows
    # Where the last episode has the frames that it needs, another's end is no evidence about the file.
    said_end = clips.ends_s[-1] if has_enough else np.fmax.reduce(clips.ends_s)
    if counts[-1] < clips.lengths[-1]:
        duration = last_row_s + grid.period
        if (counts == clips.lengths).any():
            # The file was meant to have one frame a row, so the timestamps may be no guide to its end.
            duration = np.fmax(duration, clips.lengths[-1] * grid.period)
        said_end = np.fmax(said_end, clips.starts_s[-1] + duration)
    if counts[-1] and not said_end > grid.end_s + grid.period / 2:
        return None
    fault = "the video has lost frames" + (", or from_timestamp or to_timestamp is wrong" if has_enough else "")
    cause = (
        f"{fault}: it has {len(grid.times)} and ends at {grid.end_s:.3f} s, but its episodes have {num_rows} rows, "
        f"and the last starts at {clips.starts_s[-1]:.3f} s and ends at {said_end:.3f} s"
    )
    return Problem("", (), cause)


def _find_drift(grid: _FrameGrid, clips: Clips, firsts: Ints, tolerance_s: float) -> dict[int, Problem]:
    """Find the clips that start between frames; and if several do, all later ones, which may be whole frames off."""
    errors_s = clips.starts_s - grid.times[firsts]
    is_off = np.abs(errors_s) > max(GRID_TOLERANCE * grid.period, tolerance_s)
    if not is_off.any() or np.ptp(errors_s) <= GRID_TOLERANCE * grid.period:
        return {}
    first = int(is_off.argmax())
    is_doubtful = np.logical_or.accumulate(is_off) if is_off.sum() > 1 else is_off
    follows_rows = firsts == clips.lengths.cumsum() - clips.lengths
    cause = (
        f"from_timestamp leaves the video's frame times at episode {clips.episodes[first]}, where it is "
        f"{clips.starts_s[first]:.4f} s and the nearest frame is at {grid.times[firsts[first]]:.4f} s"
    )
    remedy = Remedy(*OFFSET_REMEDY.parts, _suggest_tolerance(np.abs(errors_s).max()))
    problem = Problem(clips.listed_in, (), cause, remedy)
    return dict.fromkeys(np.flatnonzero(is_doubtful & ~follows_rows).tolist(), problem)


def _find_overlaps(grid: _FrameGrid, clips: Clips, counts: Ints) -> dict[int, Problem]:
    """Find the clips that start within the one before them."""
    is_whole = counts == clips.lengths
    needs_more_time = np.diff(clips.starts_s) < (clips.lengths[:-1] - 0.5) / grid.fps
    is_cut_short = (counts < clips.lengths)[:-1] & (needs_more_time | is_whole.any())
    overlapping = 1 + np.flatnonzero((counts[:-1] == 0) | (is_cut_short & ~is_whole[1:]))
    return {
        place: _describe_bad_offset(clips, place, f"lies inside episode {clips.episodes[place - 1]}")
        for place in overlapping.tolist()
    }


def _describe_bad_offset(clips: Clips, clip: int, reason: str) -> Problem:
    return Problem(clips.listed_in, (), f"its from_timestamp of {clips.starts_s[clip]:.4f} s {reason}", OFFSET_REMEDY)


def _suggest_tolerance(distance_s: float) -> Message:
    tolerance = Option("tolerance_s", round(float(distance_s) + 1e-6, 6))
    return Message("pass ", tolerance, " if the nearest frames will do")


def _match_by_time(
    grid: _FrameGrid, segment: range, start_s: float, row_times: Seconds, tolerance_s: float
) -> Placement:
    """Give each row the frame of `segment` that is nearest to its time."""
    own = grid.times[segment.start : segment.stop]
    wanted = start_s + row_times
    counts = f"its stretch of video from {start_s:.4f} s has {len(own)} frames for {len(wanted)} rows"
    if not np.isfinite(wanted).all():
        return Problem("", (), f"{counts}, and a timestamp is not a number")
    if len(wanted) > 1 and not np.ptp(wanted):
        return Problem("", (), f"{counts}, and their timestamps are all the same")
    if not len(own):
        return Problem("", (), f"{counts}, so it would run into the next episode's frames")
    nearest = ((own[1:] + own[:-1]) / 2).searchsorted(wanted)
    distances = np.abs(own[nearest] - wanted)
    # Both times may have been stored as float32, whose steps pass the default tolerance after 1,024 s.
    rounding = (np.abs(row_times) + abs(start_s)) * 2.0**-24
    if (distances <= tolerance_s + rounding).all():
        return (segment.start + nearest).data
    worst = distances.max()
    overrun = ", so it would run into the next episode's frames" if wanted.max() > own[-1] + grid.period / 2 else ""
    cause = Message(
        f"{counts}{overrun}; row {distances.argmax()} is {worst:.6f} s from the nearest, and ",
        Option("tolerance_s"),
        f" is {tolerance_s:g}",
    )
    return Problem("", (), cause, Remedy(_suggest_tolerance(worst), SKIP_EPISODES))
