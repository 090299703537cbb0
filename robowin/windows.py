"""Window arithmetic: a window is a list of offsets from an anchor frame, bounded by its episode."""

import math
import warnings
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from itertools import islice
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from robowin.checks import as_column_dict, check_count
from robowin.errors import Message, Option
from robowin.types import Ints, Mask

Rows = range | Ints

BOUNDARIES = ("drop", "pad", "error")
DEFAULT_TOLERANCE_S = 1e-4
MAX_WINDOW = 1_000_000
MAX_OFFSET = 2**31

# The offsets of a window that holds only its anchor.
ANCHOR_ONLY = np.zeros(1, np.int64)


class Window(NamedTuple):
    """The rows to read, `[B, T]`, and which of them stand in for a frame outside the episode."""

    rows: Ints
    is_pad: Mask


def plan_windows(positions: Ints, lengths: Ints, starts: Ints, offsets: Ints) -> Window:
    """Plan windows of `offsets [T]` around anchors at `positions [B]` in their episodes.

    Each anchor's episode has `lengths [B]` rows from row `starts [B]`. Outside it, the nearest end repeats.
    """
    first = starts[:, None]
    wanted = (starts + positions)[:, None] + offsets
    rows = np.maximum(wanted, first)
    np.minimum(rows, first + (lengths[:, None] - 1), out=rows)
    return Window(rows, rows != wanted)


@dataclass(frozen=True, eq=False)
class Episodes:
    """Episode `ids[e]` owns `lengths[e]` consecutive rows from `starts[e]`, which ascend.

    Ids are int64, or strings in an object array. Its frames are numbered from `first_steps[e]`.
    """

    ids: NDArray[Any]
    starts: Ints
    lengths: Ints
    first_steps: Ints

    @classmethod
    def packed(cls, ids: NDArray[Any], lengths: ArrayLike, first_steps: Ints | None = None) -> Self:
        """Episodes that follow each other from row 0."""
        sizes = np.asarray(lengths, dtype=np.int64)
        steps = np.zeros_like(sizes) if first_steps is None else first_steps
        return cls(ids, sizes.cumsum() - sizes, sizes, steps)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def num_frames(self) -> int:
        return int(self.lengths.sum())

    @property
    def num_rows(self) -> int:
        """The rows up to the last episode's end, with those that no episode owns."""
        return int((self.starts + self.lengths).max(initial=0))

    def take(self, chosen: NDArray[Any]) -> Self:
        """The episodes at a mask or at ascending positions. They keep their rows."""
        return type(self)(self.ids[chosen], self.starts[chosen], self.lengths[chosen], self.first_steps[chosen])

    def trim(self, skipped: Ints, lengths: Ints) -> Self:
        """Keep `lengths[e]` frames of each episode, after its first `skipped[e]`. They keep their rows and numbers."""
        return type(self)(self.ids, self.starts + skipped, lengths, self.first_steps + skipped)

    def rows(self) -> Ints:
        """Every row of every episode, in order."""
        return concatenate_ranges(self.starts, self.lengths)

    def plan(self, episodes: Ints, positions: Ints, offsets: Ints) -> Window:
        """Plan windows of `offsets [T]` around the frames at `positions [B]` of `episodes [B]`, also by position."""
        return plan_windows(positions, self.lengths[episodes], self.starts[episodes], offsets)

    def find_owners(self, rows: ArrayLike) -> Ints:
        """Find the position of the episode that owns each row."""
        return self.starts.searchsorted(np.asarray(rows), side="right") - 1

    def describe(self, row: int) -> str:
        """Say where a row is, for a message: `episode 3, frame 17`."""
        episode = self.find_owners(row)
        return f"episode {self.ids[episode]}, frame {self.first_steps[episode] + row - self.starts[episode]}"


class Anchors:
    """Runs of anchors: run `r` has `counts[r]` of them in `episodes[r]`, `stride` apart from `firsts[r]`.

    An unfiltered episode is one run, so memory grows with episodes and not with windows.
    """

    def __init__(self, episodes: Ints, firsts: Ints, counts: Ints, stride: int) -> None:
        used = counts > 0
        self.episodes = episodes[used]
        self.stride = stride
        self._ends = counts[used].cumsum()
        self._shifts = firsts[used] - (self._ends - counts[used]) * stride
        self._total = int(counts[used].sum())

    @classmethod
    def scheduled(cls, lengths: Ints, stride: int = 1, before: int = 0, after: int = 0) -> Self:
        """Take every `stride`-th frame from each episode's first, where `before` and `after` frames fit beside it."""
        stride = min(stride, int(lengths.max(initial=1)))  # A longer one gives the same anchors, or overflows.
        first = round_up(before, stride)
        counts = -((first + after - lengths) // stride)
        return cls(np.arange(len(lengths)), np.full_like(lengths, first), counts, stride)

    def __len__(self) -> int:
        return self._total

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the episode of each anchor at `indices` in `[0, len)`, and its position in that episode."""
        runs = self._ends.searchsorted(indices, side="right")
        return self.episodes[runs], indices * self.stride + self._shifts[runs]

    def list_runs(self) -> tuple[Ints, Ints, Ints]:
        """Return each run's episode, the position of its first anchor there, and its number of anchors."""
        counts = np.diff(self._ends, prepend=0)
        return *self.locate(self._ends - counts), counts

    def find_episode_starts(self) -> Ints:
        """The index of the first anchor of each episode that has any."""
        heads, _ = find_runs(self.episodes)
        return np.append(0, self._ends)[heads]

    def filter(self, keep: Mask) -> Self:
        """Keep the anchors whose entry in `keep [len]` is true."""
        episodes, positions = self.locate(np.flatnonzero(keep))
        heads, counts = find_runs(episodes, positions - np.arange(len(positions)) * self.stride)
        return type(self)(episodes[heads], positions[heads], counts, self.stride)

    def filter_by_frame(self, keep: Mask, lengths: Ints) -> Self:
        """Keep the anchors whose frame's entry is true in `keep`, which covers episodes of these `lengths`."""
        episodes, positions = self.locate(np.arange(len(self)))
        return self.filter(keep[(lengths.cumsum() - lengths)[episodes] + positions])


class Bounds(NamedTuple):
    """The lowest and the highest offset of some windows."""

    low: int
    high: int

    @classmethod
    def of(cls, windows: Iterable[Ints]) -> "Bounds":
        offsets = np.concatenate(list(windows))
        return cls(int(offsets.min()), int(offsets.max()))

    @property
    def before(self) -> int:
        """How many frames the windows need before their anchor."""
        return max(-self.low, 0)

    @property
    def after(self) -> int:
        """How many frames the windows need after their anchor."""
        return max(self.high, 0)

    @property
    def span(self) -> int:
        """How many consecutive frames hold the windows and their anchor."""
        return self.before + 1 + self.after


def schedule_anchors(episodes: Episodes, stride: int, bounds: Bounds, boundary: str) -> Anchors:
    """Place anchors `stride` apart, and apply `boundary` to those whose windows leave the episode.

    Warns if none is left.
    """
    check_count("stride", stride)
    if boundary == "error":
        check_complete(episodes, stride, bounds)
    if boundary == "drop":
        anchors = Anchors.scheduled(episodes.lengths, stride, bounds.before, bounds.after)
    else:
        anchors = Anchors.scheduled(episodes.lengths, stride)
    if not len(anchors):
        reason = f'no anchor has room for offsets {list(bounds)}. boundary="pad" keeps every anchor'
        warnings.warn(f"The dataset is empty: {reason if len(episodes) else 'the table has no rows'}.", stacklevel=3)
    return anchors


def find_first_anchor(stride: int, bounds: Bounds, boundary: str) -> int:
    """Return the position of the first anchor that `schedule_anchors` gives an episode which is long enough."""
    return round_up(bounds.before, stride) if boundary == "drop" else 0


def check_complete(episodes: Episodes, stride: int, bounds: Bounds) -> None:
    """Raise if the window of any `stride`-th frame leaves its episode."""
    first_incomplete = round_up(np.maximum(episodes.lengths - bounds.high, 0), stride)
    if bounds.before:
        first_incomplete[:] = 0
    for episode in np.flatnonzero(first_incomplete < episodes.lengths)[:1]:
        raise ValueError(
            f"Group {episodes.ids[episode]} has an incomplete window at anchor "
            f"{episodes.first_steps[episode] + first_incomplete[episode]}: offsets {list(bounds)} leave its "
            f'{episodes.lengths[episode]} frames. Use boundary="pad" or "drop".'
        )


def round_up(position: Any, stride: int) -> Any:
    """Round a position, or an array of them, up to a multiple of `stride`."""
    return -(-position // stride) * stride


def parse_offsets(
    frame_offsets: Mapping[str, Iterable[int]] | None,
    delta_timestamps: Mapping[str, Iterable[float]] | None,
    fps: float | None,
    tolerance_s: float = DEFAULT_TOLERANCE_S,
) -> dict[str, Ints]:
    """Check windows given in frames and in seconds, and return each column's offsets in frames, int64 `[T]`."""
    frames = as_column_dict("frame_offsets", frame_offsets)
    seconds = as_column_dict("delta_timestamps", delta_timestamps)
    if both := sorted(frames.keys() & seconds.keys()):
        raise ValueError(f"frame_offsets and delta_timestamps both give a window for {both}. Keep one of them.")
    offsets = {name: offsets_from_frames(name, given) for name, given in frames.items()}
    if delta_timestamps is None:
        return offsets
    if fps is None:
        raise ValueError(
            Message("delta_timestamps needs a frame rate, and the table knows none. Pass ", Option("fps"), ".")
        )
    check_fps(fps)
    check_tolerance(tolerance_s)
    return offsets | {name: offsets_from_seconds(name, given, fps, tolerance_s) for name, given in seconds.items()}


def offsets_from_size(argument: str, size: int) -> Ints:
    """Return the offsets 0 to `size - 1`. Messages call the size `argument`."""
    check_count(argument, size)
    if size > MAX_WINDOW:
        raise ValueError(f"{argument} is {size:,}, and the limit is {MAX_WINDOW:,}.")
    return np.arange(size)


def offsets_from_frames(column: str, frames: Iterable[int]) -> Ints:
    """Check `frames`, and return them as int64 `[T]`, in the order given."""
    label = f"frame_offsets[{column!r}]"
    values = _list_numbers(label, frames)
    for value in values:
        if not isinstance(value, Integral):
            raise ValueError(f"{label} holds {value!r}; use integers, or delta_timestamps for seconds.")
    return _check_reach(label, values)


def offsets_from_seconds(column: str, seconds: Iterable[float], fps: float, tolerance_s: float) -> Ints:
    """Return the frame offsets, int64 `[T]`, that lie within `tolerance_s` of `seconds`."""
    label = f"delta_timestamps[{column!r}]"
    values = _list_numbers(label, seconds)
    offsets = _check_reach(label, np.rint([float(value) * float(fps) for value in values]).tolist())
    for value, offset in zip(values, offsets.tolist(), strict=True):
        if abs(value * fps - offset) / fps > tolerance_s:
            before = math.floor(value * fps)
            raise ValueError(
                Message(
                    f"{label} holds {value!r}, which is not within ",
                    Option("tolerance_s", tolerance_s),
                    f" of a frame at {fps:g} fps. Use a multiple of 1/{fps:g}, such as {before / fps:.6g} or "
                    f"{(before + 1) / fps:.6g}.",
                )
            )
    return offsets


def check_fps(fps: float) -> None:
    if not _is_finite_number(fps) or fps <= 0:
        raise ValueError(Message(Option("fps"), f" must be a finite number above 0, not {fps!r}."))


def check_tolerance(tolerance_s: float) -> None:
    if not _is_finite_number(tolerance_s) or tolerance_s < 0:
        raise ValueError(Message(Option("tolerance_s"), f" must be a finite number, 0 or more, not {tolerance_s!r}."))


def find_runs(*keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """Return the first positions and the lengths of the runs in which none of the equally long `keys` changes."""
    is_head = np.zeros(len(keys[0]), dtype=bool)
    is_head[:1] = True
    for key in keys:
        is_head[1:] |= key[1:] != key[:-1]
    heads = np.flatnonzero(is_head)
    return heads, np.diff(heads, append=len(is_head))


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Join `range(start, start + length)` for each pair into one array."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def as_array(rows: Rows) -> Ints:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def compact(rows: Ints) -> Rows:
    """Turn `rows` into a range, if they are consecutive."""
    return range(int(rows[0]), int(rows[-1]) + 1) if len(rows) and (np.diff(rows) == 1).all() else rows


def _list_numbers(label: str, given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise ValueError(f"{label} must be a list of offsets, in order, not {given!r}.")
    values = list(islice(given, MAX_WINDOW + 1))
    if not 0 < len(values) <= MAX_WINDOW:
        problem = "has too many offsets" if values else "is empty"
        raise ValueError(f"{label} {problem}; a window has 1 to {MAX_WINDOW:,} offsets.")
    for value in values:
        if not _is_finite_number(value):
            raise ValueError(f"{label} holds {value!r}, which is not a finite number.")
    return values


def _check_reach(label: str, offsets: list[Any]) -> Ints:
    if max(map(abs, offsets)) > MAX_OFFSET:
        raise ValueError(f"{label} reaches more than {MAX_OFFSET:,} frames from its anchor.")
    return np.array(offsets, dtype=np.int64)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
