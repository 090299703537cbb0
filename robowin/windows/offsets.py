"""Checked frame offsets, from whole frames or from seconds."""

import math
from collections.abc import Iterable, Mapping, Set
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np

from robowin.windows.planner import Ints

DEFAULT_TOLERANCE_S = 1e-4
MAX_WINDOW = 1_000_000
MAX_OFFSET = 2**31


def offsets_from_frames(column: str, frames: Iterable[int]) -> Ints:
    """`frames` as int64 `[T]`, in the order given."""
    label = f"frame_offsets[{column!r}]"
    values = _numbers(label, frames)
    for value in values:
        if not isinstance(value, Integral):
            raise ValueError(f"{label} holds {value!r}; use integers, or delta_timestamps for seconds.")
    return _bounded(label, values)


def offsets_from_seconds(column: str, seconds: Iterable[float], fps: float, tolerance_s: float) -> Ints:
    """The frame offsets, int64 `[T]`, that lie within `tolerance_s` of `seconds`."""
    label = f"delta_timestamps[{column!r}]"
    check_fps(fps)
    check_tolerance(tolerance_s)
    values = _numbers(label, seconds)
    offsets = _bounded(label, np.rint([float(value) * float(fps) for value in values]).tolist())
    for value, offset in zip(values, offsets.tolist(), strict=True):
        if abs(value * fps - offset) / fps > tolerance_s:
            before = math.floor(value * fps)
            raise ValueError(
                f"{label} holds {value!r}, which is not within tolerance_s={tolerance_s:g} of a frame at "
                f"{fps:g} fps. Use a multiple of 1/{fps:g}, such as {before / fps:.6g} or "
                f"{(before + 1) / fps:.6g}."
            )
    return offsets


def check_fps(fps: float) -> None:
    if not _is_finite_number(fps) or fps <= 0:
        raise ValueError(f"fps must be a finite number above 0, not {fps!r}.")


def check_tolerance(tolerance_s: float) -> None:
    if not _is_finite_number(tolerance_s) or tolerance_s < 0:
        raise ValueError(f"tolerance_s must be a finite number, 0 or more, not {tolerance_s!r}.")


def _numbers(label: str, given: Any) -> list[Any]:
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


def _bounded(label: str, offsets: list[Any]) -> Ints:
    if max(map(abs, offsets)) > MAX_OFFSET:
        raise ValueError(f"{label} reaches more than {MAX_OFFSET:,} frames from its anchor.")
    return np.array(offsets, dtype=np.int64)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
