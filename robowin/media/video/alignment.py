"""Which frame of a video belongs to which row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import SKIP_REMEDY
from robowin.windows.planner import Ints

Seconds = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Clips:
    """One entry for every episode in some video files, whether or not the table has it.

    Episode `episodes[c]` has `lengths[c]` rows from `first_rows[c]`, which is -1 if the table leaves it out.
    It is said to span `starts_s[c]` to `ends_s[c]` (NaN if unknown) of the file at position `files[c]`.
    """

    episodes: NDArray[Any]
    files: Ints
    starts_s: Seconds
    ends_s: Seconds
    lengths: Ints
    first_rows: Ints

    def take(self, positions: Ints) -> Self:
        return type(self)(*(values[positions] for values in vars(self).values()))


@dataclass(frozen=True)
class Misaligned:
    cause: str
    remedy: str = SKIP_REMEDY


def align(
    times: Seconds, clips: Clips, row_times: Callable[[int], Seconds], fps: float, tolerance_s: float
) -> list[Sequence[int] | Misaligned]:
    """For the clips of one file, in order of their starts: the frame of each row, or why there is none.

    `times` are the file's frames' seconds, and `row_times(c)` the timestamps of clip `c` from its start.
    """
    period = float(np.median(np.diff(times))) if len(times) > 1 else 1 / fps
    firsts = times.searchsorted(clips.starts_s - period / 2)
    stretches = list(map(range, firsts.tolist(), [*firsts[1:].tolist(), len(times)]))
    if lost := _lost_frames(times, period, clips, stretches, row_times):
        return [lost] * len(stretches)
    found: list[Sequence[int] | Misaligned] = []
    for clip, stretch in enumerate(stretches):
        if clip and not stretches[clip - 1]:
            found.append(Misaligned("it starts on the same video frame as the episode before it"))
        elif len(stretch) == clips.lengths[clip]:
            found.append(stretch)
        elif clip and isinstance(found[-1], Misaligned) and len(stretches[clip - 1]) < clips.lengths[clip - 1]:
            found.append(Misaligned("its start in the video lies inside the episode before it"))
        else:
            found.append(_nearest(times, period, stretch, clips.starts_s[clip], row_times(clip), tolerance_s))
    return found


def _lost_frames(
    times: Seconds, period: float, clips: Clips, stretches: list[range], row_times: Callable[[int], Seconds]
) -> Misaligned | None:
    """Nobody can tell where a file that ends too soon lost its frames, so this spoils all its episodes."""
    file_end = times[-1] + period
    said_end = np.fmax.reduce(clips.ends_s)
    counts = np.array(list(map(len, stretches)))
    if counts[-1] < clips.lengths[-1]:
        duration = row_times(len(counts) - 1).max() + period
        if (counts == clips.lengths).any():
            # The file was meant to have one frame a row, so the timestamps may be no guide to its end.
            duration = np.fmax(duration, clips.lengths[-1] * period)
        said_end = np.fmax(said_end, clips.starts_s[-1] + duration)
    if counts[-1] and not said_end > file_end + period / 2:
        return None
    return Misaligned(
        f"the video has lost frames: it has {len(times)} and ends at {file_end:.3f} s, but its episodes have "
        f"{clips.lengths.sum()} rows and end at {said_end:.3f} s"
    )


def _nearest(
    times: Seconds, period: float, stretch: range, start_s: float, row_times: Seconds, tolerance_s: float
) -> Sequence[int] | Misaligned:
    own, wanted = times[stretch.start : stretch.stop], start_s + row_times
    counts = f"its stretch of video has {len(own)} frames for {len(wanted)} rows"
    if not np.isfinite(wanted).all():
        return Misaligned(f"{counts}, and a timestamp is not a number")
    if len(wanted) > 1 and not np.ptp(wanted):
        return Misaligned(f"{counts}, and their timestamps are all the same")
    if not len(own):
        return Misaligned(f"{counts}, so it would run into the next episode's frames")
    nearest = ((own[1:] + own[:-1]) / 2).searchsorted(wanted)
    distances = np.abs(own[nearest] - wanted)
    # Both times may have been stored as float32, whose steps pass the default tolerance after 1,024 s.
    rounding = (np.abs(row_times) + abs(start_s)) * 2.0**-24
    if (distances <= tolerance_s + rounding).all():
        return (stretch.start + nearest).data
    worst = distances.max()
    overrun = ", so it would run into the next episode's frames" if wanted.max() > own[-1] + period / 2 else ""
    return Misaligned(
        f"{counts}{overrun}; row {distances.argmax()} is {worst:.6f} s from the nearest, and tolerance_s is "
        f"{tolerance_s:g}",
        f'If such frames will do, pass tolerance_s={worst + 1e-6:.6f}; or on_damage="skip" to leave it out.',
    )
