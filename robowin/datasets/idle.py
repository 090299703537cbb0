"""`NotIdle`, which finds the frames in which a robot stands still."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robowin.checks import check_count, check_flag
from robowin.tables.columns import Column, is_dense, select_names
from robowin.tables.table import Table
from robowin.types import Floats, Ints, Mask
from robowin.windows import Episodes, find_runs

ROWS_AT_ONCE = 65_536
DEFAULT_THRESHOLD = 1e-3
# RoboMIND keeps its commands under `master`.
ACTION_NAMES = re.compile(r"actions?([._/].*)?|master/.*")
# RoboMIND calls the robot the puppet.
STATE_NAMES = re.compile(r"(obs\w*[./])?(state\b|robot_state|qpos|joint_pos|eef_pos|gripper_|robot\d_)|puppet/")
# A step of this many times a dimension's median step is no jitter.
JITTER_MEDIANS = 10

Threshold = float | Sequence[float]


@dataclass(frozen=True)
class NotIdle:
    """A `keep` for `filter_anchors` that leaves out pauses: `min_frames` or more still frames in a row.

    A frame is still if no dimension of `column` changes by more than `threshold` on the way to the next one.
    `threshold` is in the column's units: one number, or one a dimension. If the column `is_velocity`, its
    values are taken as that change.

    The frames on both sides of a change in `action` are never still, as a gripper may show only there. It names
    columns, by default all that are named like actions. A change is a step above `action_threshold`. By default
    that is `threshold`, lowered to 0.001 for a dimension that mostly rests, whose units may be others.
    """

    column: str
    threshold: Threshold = DEFAULT_THRESHOLD
    min_frames: int = 5
    is_velocity: bool = False
    action: str | Sequence[str] | None = None
    action_threshold: Threshold | None = None

    def __post_init__(self) -> None:
        check_count("min_frames", self.min_frames)
        check_flag("is_velocity", self.is_velocity)
        _check_threshold("threshold", self.threshold)
        if self.action_threshold is not None:
            _check_threshold("action_threshold", self.action_threshold)

    def __call__(self, table: Table) -> Mask:
        """Return one bool for each frame of `table`, in order: false in a pause."""
        column = _open_numbers(table, "column", self.column)
        actions = self._open_actions(table)
        episodes = table.episodes
        rows = episodes.rows()
        if not len(rows):
            return np.empty(0, dtype=bool)
        tolerances = {name: self._find_action_tolerance(name, action, episodes) for name, action in actions.items()}
        still = np.empty(len(rows), dtype=bool)
        for start in range(0, len(rows), ROWS_AT_ONCE):
            at = slice(start, start + ROWS_AT_ONCE)
            before, here, after = _find_neighbours(episodes, rows[at])
            # An episode's last frame has no next one, and is judged by the step that led to it.
            origins = np.where(after == here, before, here)
            change = np.abs(_read_vectors(column, here)) if self.is_velocity else _measure_steps(column, origins, after)
            still[at] = (change <= _fit_threshold("threshold", self.threshold, self.column, change)).all(axis=1)
            for name, action in actions.items():
                largest = np.maximum(_measure_steps(action, before, here), _measure_steps(action, here, after))
                still[at] &= (largest <= tolerances[name]).all(axis=1)
        _, run_lengths = find_runs(episodes.find_owners(rows), still)
        return ~still | (run_lengths.repeat(run_lengths) < self.min_frames)

    def _open_actions(self, table: Table) -> dict[str, Column]:
        if self.action is None:
            names = [name for name, kind in table.kinds.items() if kind == "numeric" and ACTION_NAMES.fullmatch(name)]
            actions = {name: column for name, column in table.open(names).items() if is_dense(column)}
        else:
            names = select_names("action", self.action, table.kinds)
            actions = {name: _open_numbers(table, "action", name) for name in names}
        if not actions and self.action_threshold is not None:
            raise ValueError(f"action_threshold needs an action. Choose action from {table.column_names}.")
        return actions

    def _find_action_tolerance(self, name: str, action: Column, episodes: Episodes) -> Floats:
        """Find the largest step of each dimension that is no change."""
        rows = episodes.rows()
        _, here, after = _find_neighbours(episodes, rows[:: len(rows) // ROWS_AT_ONCE + 1])
        steps = np.nan_to_num(_measure_steps(action, here, after))
        if self.action_threshold is not None:
            return _fit_threshold("action_threshold", self.action_threshold, name, steps)
        threshold = np.ravel(self.threshold)
        # The state's dimensions need not be the action's, even if they are as many.
        most = _fit_threshold("threshold", self.threshold, name, steps) if name == self.column else threshold.max()
        return np.minimum(most, np.maximum(JITTER_MEDIANS * np.median(steps, axis=0), DEFAULT_THRESHOLD))


def _check_threshold(argument: str, given: Threshold) -> None:
    threshold = np.asarray(given)
    if threshold.dtype.kind not in "iuf" or not threshold.size or not (threshold >= 0).all():
        raise ValueError(f"{argument} must be a number, 0 or more, or a list of them, not {given!r}.")


def _fit_threshold(argument: str, given: Threshold, name: str, steps: Floats) -> Floats:
    threshold = np.ravel(given).astype(np.float64)
    if len(threshold) not in (1, steps.shape[1]):
        raise ValueError(
            f"{name!r} has {steps.shape[1]} dimensions, and {argument} is {given}. Give one number, or one for each."
        )
    return threshold


def _open_numbers(table: Table, argument: str, name: str) -> Column:
    table.check_names(argument, [name])
    if table.kinds[name] != "numeric" or not is_dense(column := table.open([name])[name]):
        raise ValueError(f"{argument} must hold numbers of one shape, such as the state or action; {name!r} does not.")
    return column


def _find_neighbours(episodes: Episodes, rows: Ints) -> Ints:
    """Return `[3, N]`: the row before each of `rows`, itself, and the one after. An episode's ends repeat."""
    owners = episodes.find_owners(rows)
    return episodes.plan(owners, rows - episodes.starts[owners], np.arange(-1, 2)).rows.T


def _measure_steps(column: Column, before: Ints, after: Ints) -> Floats:
    return np.abs(_read_vectors(column, after) - _read_vectors(column, before))


def _read_vectors(column: Column, rows: Ints) -> Floats:
    return np.asarray(column.take(rows), dtype=np.float64).reshape(len(rows), -1)
