"""The three ways to ask for windows, checked and reduced to one."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from robowin.checks import check_count
from robowin.tables.columns import chosen_names
from robowin.transforms.names import MASK_SUFFIX, SHARED_MASK
from robowin.windows.anchors import Anchors
from robowin.windows.episodes import Episodes
from robowin.windows.offsets import (
    DEFAULT_TOLERANCE_S,
    MAX_WINDOW,
    check_fps,
    check_tolerance,
    offsets_from_frames,
    offsets_from_seconds,
)
from robowin.windows.planner import Ints

BOUNDARIES = ("drop", "pad", "error")


@dataclass(frozen=True, eq=False)
class WindowSpec:
    """Each column's `offsets`, and the `boundary` policy. `horizon` is set when they share one mask."""

    offsets: dict[str, Ints]
    boundary: str
    horizon: Ints | None = None

    @classmethod
    def parse(
        cls,
        columns: Sequence[str],
        table_fps: float | None,
        *,
        frame_offsets: Mapping[str, Iterable[int]] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        fps: float | None = None,
        tolerance_s: float | None = None,
        window_size: int | None = None,
        anchor_columns: Iterable[str] | None = None,
        tail: str | None = None,
        boundary: str | None = None,
    ) -> Self:
        if sum(form is not None for form in (frame_offsets, delta_timestamps, window_size)) > 1:
            raise ValueError("Give only one of frame_offsets, delta_timestamps and window_size.")
        if delta_timestamps is None and (fps is not None or tolerance_s is not None):
            raise ValueError("fps and tolerance_s apply only to delta_timestamps. Give that, or leave them out.")
        if window_size is None and (anchor_columns is not None or tail is not None):
            raise ValueError("anchor_columns and tail need window_size. Use frame_offsets and boundary without it.")
        horizon = None if window_size is None else consecutive("window_size", window_size)
        if horizon is not None:
            still = chosen_names("anchor_columns", anchor_columns or (), columns)
            named = {name: horizon for name in columns if name not in still}
        elif delta_timestamps is not None:
            seconds = by_column("delta_timestamps", delta_timestamps, columns)
            named = _from_seconds(seconds, table_fps if fps is None else fps, tolerance_s)
        else:
            frames = by_column("frame_offsets", frame_offsets, columns)
            named = {name: offsets_from_frames(name, given) for name, given in frames.items()}
        offsets = {name: named.get(name, np.zeros(1, np.int64)) for name in columns}
        return cls(offsets, _boundary(boundary, tail), horizon)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest offset and the highest."""
        reach = np.concatenate([*self.offsets.values()]) if self.horizon is None else self.horizon
        return int(reach.min()), int(reach.max())

    def mask(self, column: str) -> str | None:
        return column + MASK_SUFFIX if self.horizon is None else None

    def check_masks(self, outputs: Sequence[str]) -> None:
        masks = {self.mask(column) or SHARED_MASK for column in self.offsets}
        if clashes := sorted(masks.intersection(outputs)):
            raise ValueError(f"The padding masks {clashes} collide with columns. Leave those out of columns.")

    def anchors(self, episodes: Episodes, stride: int) -> Anchors:
        check_count("stride", stride)
        low, high = self.bounds
        if self.boundary == "error":
            _refuse_incomplete(episodes, stride, low, high)
        before, after = (max(-low, 0), max(high, 0)) if self.boundary == "drop" else (0, 0)
        anchors = Anchors.scheduled(episodes.lengths, stride, before, after)
        if not len(anchors):
            reason = f'no anchor has room for offsets [{low}, {high}]. boundary="pad" keeps every anchor'
            warnings.warn(
                f"The dataset is empty: {reason if len(episodes) else 'the table has no rows'}.", stacklevel=3
            )
        return anchors


def by_column(argument: str, given: Mapping[str, Any] | None, columns: Sequence[str]) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a mapping from column names, not {given!r}.")
    chosen_names(argument, given or (), columns)
    return dict(given or {})


def consecutive(argument: str, length: int) -> Ints:
    """The offsets 0 to `length - 1`."""
    check_count(argument, length)
    if length > MAX_WINDOW:
        raise ValueError(f"{argument} is {length:,}, and the limit is {MAX_WINDOW:,}.")
    return np.arange(length)


def _from_seconds(seconds: Mapping[str, Any], fps: float | None, tolerance_s: float | None) -> dict[str, Ints]:
    if fps is None:
        raise ValueError("delta_timestamps needs a frame rate, and the table knows none. Pass fps.")
    tolerance_s = DEFAULT_TOLERANCE_S if tolerance_s is None else tolerance_s
    check_fps(fps)
    check_tolerance(tolerance_s)
    return {name: offsets_from_seconds(name, given, fps, tolerance_s) for name, given in seconds.items()}


def _boundary(boundary: str | None, tail: str | None) -> str:
    if boundary is not None and tail is not None:
        raise ValueError("tail is another name for boundary. Give one of them, not both.")
    argument, policy = ("boundary", boundary) if tail is None else ("tail", tail)
    if policy is not None and policy not in BOUNDARIES:
        raise ValueError(f"{argument} must be one of {BOUNDARIES}, not {policy!r}.")
    return policy or "drop"


def _refuse_incomplete(episodes: Episodes, stride: int, low: int, high: int) -> None:
    # Each episode's first scheduled position whose window would leave it.
    firsts = -(-np.maximum(episodes.lengths - high, 0) // stride) * stride * (low >= 0)
    for episode in np.flatnonzero(firsts < episodes.lengths)[:1]:
        raise ValueError(
            f"Group {episodes.ids[episode]} has an incomplete window at anchor "
            f"{episodes.first_steps[episode] + firsts[episode]}: offsets [{low}, {high}] leave its "
            f'{episodes.lengths[episode]} frames. Use boundary="pad" or "drop".'
        )
