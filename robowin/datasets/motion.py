"""How the robot moves in each episode: its idle start and end, and its largest jump. Thresholds come from the data."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from robowin.datasets.idle import ACTION_NAMES, STATE_NAMES
from robowin.formats.lerobot.columns import BOOKKEEPING
from robowin.formats.merge import get_dimension_names
from robowin.tables.columns import is_dense
from robowin.tables.table import Table
from robowin.types import Floats, Ints, Mask

GRIPPER_NAMES = re.compile(r"grip|finger|jaw|claw|suction", re.IGNORECASE)
# Wider cells are pictures or point clouds.
MAX_DIMENSIONS = 512
FULL_TURNS = (2 * math.pi, 360.0)

# A dimension has moved once it is this share of its usual travel from where it rested.
MOVED_SHARE = 0.02
# For a joint that hardly travels, the share rises up to this, towards the threshold of its column's busiest one.
MAX_MOVED_SHARE = 0.5
# Below this share of its column's largest travel, a change is no motion, unless it is a gripper's.
MIN_MOVED_SHARE = 0.002
# A joint rests if it travels less than this share of its column's busiest, and jitters to and fro so many times.
RESTING_SHARE = 0.2
RESTING_CROSSINGS = 4
# White noise stays within this many times its 95th percentile of jitter.
JITTER_MARGIN = 2.5
# The share of its threshold within which a dimension is still near its place.
ONSET_SHARE = 0.25
MIN_IDLE_FRAMES = 5
PAUSE_SECONDS = 1

# A jump is this many times the steps that are usual, and this share of the dimension's usual travel.
JUMP_STEPS = 4
JUMP_SHARE = 0.3
# A step of this many times the usual travel is a jump, however many episodes have one like it.
EXTREME_SHARE = 1.5
# A dimension that covers its usual travel in so few steps is not measured by that, but by its column's busiest.
STEPWISE_STEPS = 3
MIN_EPISODES = 3
# So many of an episode's largest steps may belong to jumps. The next is taken for ordinary motion.
MAX_JUMP_STEPS = 4


class Dimension(NamedTuple):
    column: str
    name: str


class Jump(NamedTuple):
    """A step of `size` in one dimension, into the frame at `position`. `share` is its part of the usual travel."""

    dimension: Dimension
    position: int
    size: float
    share: float
    stands_out: bool


class _Extents(NamedTuple):
    """Each is `[episodes, D]`."""

    low: Floats
    high: Floats
    distance: Floats
    jitter: Floats
    is_two_valued: Floats


@dataclass(frozen=True, eq=False)
class Motion:
    """Measures the state and action of `table`, with the dimensions of all their columns side by side."""

    table: Table

    @cached_property
    def columns(self) -> dict[str, int]:
        """The width of each column that is measured. Without a state by name, all columns of floats stand in."""
        table = self.table
        numbering = {*BOOKKEEPING, table.group_key, table.order_key}
        numeric = [name for name, kind in table.kinds.items() if kind == "numeric" and name not in numbering]
        has_state = any(map(STATE_NAMES.match, numeric))
        named = list(filter(_is_named, numeric))
        others = [name for name in numeric if name not in named and not has_state and "time" not in name]
        widths = {}
        for name, column in table.open([*named, *others]).items():
            if is_dense(column):
                cell = np.asarray(column.take(table.episodes.starts[:1]))
                if 0 < cell.size <= MAX_DIMENSIONS and (name in named or cell.dtype.kind == "f"):
                    widths[name] = cell.size
        return widths

    @cached_property
    def dimensions(self) -> list[Dimension]:
        return [
            Dimension(column, name)
            for column, width in self.columns.items()
            for name in get_dimension_names(self.table, column, width) or map(str, range(width))
        ]

    def count_idle_frames(self) -> Ints:
        """Count `[episodes, 2]`: the frames before the robot starts to move, and those after it has stopped.

        The frame from which it moves off is not idle. Where it never moves, both counts are the episode's length.
        """
        thresholds = self._find_thresholds()
        counts = [[_count_idle(own, thresholds), _count_idle(own[::-1], thresholds)] for own in self._iter_values()]
        return np.array(counts, np.int64)

    def mark_idle(self, pause_frames: int) -> Mask:
        """Mark each frame of an idle start or end, or after which nothing moves for the next `pause_frames`."""
        thresholds = self._find_thresholds()
        marks = []
        for values in self._iter_values():
            is_idle = np.zeros(len(values), bool)
            is_idle[_find_pauses(values, thresholds, pause_frames)] = True
            for order in (slice(None), slice(None, None, -1)):
                if (count := _count_idle(values[order], thresholds)) >= MIN_IDLE_FRAMES:
                    is_idle[order][:count] = True
            marks.append(is_idle)
        return np.concatenate(marks)

    def find_not_finite(self) -> Mask:
        """Mark the episodes that hold NaN or infinity."""
        return np.array([np.isnan(values).any() for values in self._iter_values()])

    def find_jumps(self, groups: Ints) -> list[Jump | None]:
        """Find each episode's largest step for its dimension's travel, or None if there is no step.

        One that `stands_out` comes first. It is far larger than the episode's other steps, and than the largest
        step of most episodes, be they all or those with the same number in `groups`. A gripper's stroke is left out.
        """
        if not self.columns:
            return [None] * len(groups)
        positions, largest, ordinary = map(np.array, zip(*map(self._rank_steps, self._iter_values()), strict=True))
        usual = np.maximum(ordinary, _find_lower_median(largest))
        for group in np.flatnonzero(np.bincount(groups) > 1):
            members = groups == group
            usual[members] = np.maximum(usual[members], _find_lower_median(largest[members]))
        if len(groups) == 1:
            usual = ordinary
        is_stepwise = self._travel <= STEPWISE_STEPS * _find_lower_median(largest)
        floor = np.where(is_stepwise | (_find_lower_median(largest) == 0), RESTING_SHARE, MOVED_SHARE)
        travel = np.maximum(self._travel, floor * self._busiest_travel)
        shares = np.divide(largest, travel, out=np.zeros_like(largest), where=travel > 0)
        shares[self._is_gripper & (largest <= 2 * self._travel)] = 0
        stands_out = (largest > JUMP_STEPS * usual) & (shares > JUMP_SHARE)
        stands_out |= (largest > JUMP_STEPS * ordinary) & (shares > EXTREME_SHARE)
        if len(groups) < MIN_EPISODES:  # Columns that stand in for the state may hold anything, such as forces.
            stands_out &= [_is_named(dimension.column) for dimension in self.dimensions]
        jumps: list[Jump | None] = []
        for episode, own in enumerate(shares):
            at = int(np.lexsort((own, stands_out[episode]))[-1])
            place = (episode, at)
            jump = Jump(
                self.dimensions[at], positions.item(place), largest.item(place), own.item(at), stands_out.item(place)
            )
            jumps.append(jump if jump.share else None)
        return jumps

    def _iter_values(self) -> Iterator[Floats]:
        """Yield each episode's values `[T, D]`, with NaN for any that is not finite."""
        columns = self.table.open(self.columns).values()
        episodes = self.table.episodes
        for start, length in zip(episodes.starts.tolist(), episodes.lengths.tolist(), strict=True):
            rows = np.arange(start, start + length)
            cells = [np.reshape(column.take(rows), (length, -1)) for column in columns]
            values = np.concatenate([np.empty((length, 0)), *cells], axis=1, dtype=np.float64)
            values[np.isinf(values)] = np.nan
            yield values

    @cached_property
    def _extents(self) -> _Extents:
        measured = []
        for values in self._iter_values():
            low = np.fmin.reduce(values)
            high = np.fmax.reduce(values)
            distance = np.nansum(np.abs(np.diff(values, axis=0)), axis=0)
            is_two_valued = ((values == low) | (values == high)).all(axis=0)
            measured.append([low, high, distance, _measure_jitter(values), is_two_valued])
        return _Extents(*np.nan_to_num(measured).swapaxes(0, 1))

    @cached_property
    def _travel(self) -> Floats:
        """How far each dimension ranges in the median one of the episodes in which it changes at all."""
        spans = self._extents.high - self._extents.low
        return np.array([_find_lower_median(own[own > 0]) if own.any() else 0.0 for own in spans.T])

    @cached_property
    def _busiest_travel(self) -> Floats:
        """For each dimension, the largest usual travel in its column."""
        widths = np.array(list(self.columns.values()), np.int64)
        spans = _find_lower_median(self._extents.high - self._extents.low)
        return np.maximum.reduceat(spans, widths.cumsum() - widths).repeat(widths) if len(widths) else spans

    def _find_thresholds(self) -> Floats:
        """Find how far each dimension must go to have moved. It is infinite for one that is nothing but noise."""
        travel = self._travel
        busiest = self._busiest_travel
        moved = np.clip(MOVED_SHARE * busiest, MOVED_SHARE * travel, MAX_MOVED_SHARE * travel)
        jitters = _find_lower_median(self._extents.distance) > RESTING_CROSSINGS * travel
        floor = np.where(jitters & (travel < RESTING_SHARE * busiest), travel, MIN_MOVED_SHARE * busiest)
        moved = np.where(self._is_gripper, moved, np.maximum(moved, floor))
        noise = JITTER_MARGIN * np.median(self._extents.jitter, axis=0)
        # Where only one episode has more than noise, it must still count as moving.
        widest = (self._extents.high - self._extents.low).max(axis=0)
        return np.where(2 * noise < widest, np.maximum(moved, noise), np.inf)

    def _rank_steps(self, values: Floats) -> tuple[Ints, Floats, Floats]:
        """Find for each dimension the frame that its largest step leads to, that step, and the largest ordinary one."""
        steps = np.nan_to_num(np.abs(np.diff(values, axis=0, prepend=values[:1])))
        steps = np.minimum(steps, np.abs(steps - self._full_turns))
        # In a short episode, a brief motion takes few steps too. A spike takes two.
        suspects = min(max(len(steps) // 10, 2), MAX_JUMP_STEPS)
        ordinary = max(len(steps) - 1 - suspects, len(steps) // 2)
        return steps.argmax(axis=0), steps.max(axis=0), np.partition(steps, ordinary, axis=0)[ordinary]

    @cached_property
    def _full_turns(self) -> Floats:
        """A full turn for each angle that wraps around, as its range shows, and otherwise 0."""
        low = self._extents.low.min(axis=0)
        high = self._extents.high.max(axis=0)
        turns = np.zeros(len(low))
        for turn in FULL_TURNS:
            is_at_seam = (np.abs(low) < 0.03 * turn) | (np.abs(low + turn / 2) < 0.03 * turn)
            turns[is_at_seam & (0.95 * turn < high - low) & (high - low < 1.001 * turn)] = turn
        return turns

    @cached_property
    def _is_gripper(self) -> Mask:
        """Which dimensions are grippers: by name, or as they switch between two values."""
        is_named = np.array([bool(GRIPPER_NAMES.search(" ".join(dimension))) for dimension in self.dimensions], bool)
        changes = self._extents.high > self._extents.low
        is_switch = (self._extents.is_two_valued * changes).sum(axis=0) > changes.sum(axis=0) / 2
        return is_named | is_switch


def trim_idle(table: Table) -> Table:
    """Cut the idle start and end off each episode. One in which the robot never moves stays whole."""
    episodes = table.episodes
    idle = _measure_motion(table).count_idle_frames()
    idle[(idle < MIN_IDLE_FRAMES) | (idle.sum(axis=1) >= episodes.lengths)[:, None]] = 0
    return replace(table, episodes=episodes.trim(idle[:, 0], episodes.lengths - idle.sum(axis=1)))


def mark_moving(table: Table) -> Mask:
    """A `keep` for `filter_anchors` that leaves out idle starts and ends, and all but the last second of a pause."""
    assert table.fps is not None
    return ~_measure_motion(table).mark_idle(max(round(PAUSE_SECONDS * table.fps), MIN_IDLE_FRAMES))


def _measure_motion(table: Table) -> Motion:
    motion = Motion(table)
    if not motion.columns:
        raise ValueError(f"Idle frames are found by the state or action, and neither is among {table.column_names}.")
    return motion


def _find_pauses(values: Floats, thresholds: Floats, span: int) -> Ints:
    """Find the frames of `values [T, D]` from which no dimension moves off within the next `span` frames."""
    frames = np.arange(len(values) - span)
    # The furthest frame comes first, as it rules out nearly all.
    for offset in range(span, 0, -1):
        frames = frames[(np.abs(values[frames + offset] - values[frames]) <= thresholds).all(axis=1)]
        if not len(frames):
            break
    return frames


def _is_named(column: str) -> bool:
    return bool(STATE_NAMES.match(column) or ACTION_NAMES.fullmatch(column))


def _count_idle(values: Floats, thresholds: Floats) -> int:
    """Count the frames of `values [T, D]` before the one from which the first dimension moves off."""
    distances = np.abs(values - values[0])
    has_moved = distances > thresholds
    if not has_moved.any():
        return len(values)
    frame = int(has_moved.any(axis=1).argmax())
    # A motion starts gently. It began when the dimension was last near its place, and not on its way.
    leading = distances[: frame + 1, has_moved[frame]]
    is_under_way = (leading > ONSET_SHARE * thresholds[has_moved[frame]]) | (np.diff(leading, axis=0, prepend=0) > 0)
    return frame - int(is_under_way[::-1].argmin(axis=0).max())


def _measure_jitter(values: Floats) -> Floats:
    """Measure the 95th percentile of the steps that the next one takes back. Smooth motion has next to none."""
    if len(values) < 3:
        return np.zeros(values.shape[1])
    steps = np.diff(values, axis=0)
    undone = np.where(steps[1:] * steps[:-1] < 0, np.minimum(np.abs(steps[1:]), np.abs(steps[:-1])), 0)
    rank = int(0.95 * (len(undone) - 1))
    return np.partition(undone, rank, axis=0)[rank]


def _find_lower_median(values: Floats) -> Floats:
    """Find the median along the first axis. Of two values it takes the lower, so that one outlier does not count."""
    return np.sort(values, axis=0)[(len(values) - 1) // 2]
