"""Where the episodes of a flat HDF5 file end: by a column of ids, a list of ends, or flags on the frames."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from robowin.tables.hdf5.arrays import Array
from robowin.tables.request import GROUP_KEY
from robowin.windows.planner import Ints
from robowin.windows.runs import runs_of

ID_COLUMNS = (GROUP_KEY, "episode_id", "episode_ids", "episode_idx", "episode", "traj_id", "trajectory_id")
END_LISTS = ("episode_ends", "meta/episode_ends")
LENGTH_LISTS = ("episode_lengths", "meta/episode_lengths")
START_FLAGS = ("is_first", "episode_starts")
END_FLAGS = (
    *("terminals", "terminal", "terminated", "terminations", "is_terminal"),
    *("timeouts", "timeout", "truncated", "truncations"),
    *("dones", "done", "next.done", "is_last"),
)


class UnclearEpisodes(Exception):
    """The file does not show where its episodes are. The message says why."""


class Boundaries(NamedTuple):
    """Episodes of these `lengths` follow each other, as the arrays `evidence` show. They may have `ids`."""

    lengths: Ints
    evidence: list[str]
    ids: list[Any] | None = None


def find_boundaries(root: h5py.File, arrays: Mapping[str, Array], frames: int, group_key: str) -> Boundaries | None:
    """By the first kind of evidence that the file has. None if it has none."""
    for name in ID_COLUMNS if group_key == GROUP_KEY else (group_key,):
        if name in arrays and arrays[name].length is not None and arrays[name].fits(frames):
            return _split_by_ids(name, _read_vector(root, name, arrays[name], frames))
    for name in (*END_LISTS, *LENGTH_LISTS):
        if name in arrays:
            return _split_by_list(name, _read_vector(root, name, arrays[name], arrays[name].length or 0), frames)
    names = [name for name in (*START_FLAGS, *END_FLAGS) if name in arrays]
    return _split_by_flags({name: _read_flags(root, name, arrays[name], frames) for name in names}, frames)


def _read_vector(root: h5py.File, name: str, array: Array, count: int) -> Any:
    if array.cell not in ((), (1,)) or array.form not in ("numbers", "text"):
        raise UnclearEpisodes(f"its {name!r} does not hold one value a row")
    return array.read(root, count).ravel()


def _read_flags(root: h5py.File, name: str, array: Array, frames: int) -> Any:
    if array.length is None or not array.fits(frames):
        raise UnclearEpisodes(f"its {name!r} has {array.length or 1} rows for {frames} frames")
    values = _read_vector(root, name, array, frames)
    if array.form != "numbers" or not np.isin(values, (0, 1)).all():
        raise UnclearEpisodes(f"its {name!r} holds other values than true and false")
    return values.astype(bool)


def _as_integers(name: str, values: Any) -> Ints:
    if values.dtype.kind not in "iuf" or not (np.isfinite(values).all() and (values == values.round()).all()):
        raise UnclearEpisodes(f"its {name!r} does not hold whole numbers")
    return values.astype(np.int64)


def _split_by_ids(name: str, values: Any) -> Boundaries:
    is_text = values.dtype.kind in "SO"
    values = values if is_text else _as_integers(name, values)
    starts, lengths = runs_of(values)
    ids = [id_.decode(errors="backslashreplace") if is_text else id_ for id_ in values[starts].tolist()]
    if len(set(ids)) < len(ids):
        raise UnclearEpisodes(f"the rows of one episode are not next to each other, by its {name!r}")
    return Boundaries(lengths, [name], ids)


def _split_by_list(name: str, values: Any, frames: int) -> Boundaries:
    numbers = _as_integers(name, values)
    lengths = np.diff(numbers, prepend=0) if name in END_LISTS else numbers
    if (lengths < 0).any():
        raise UnclearEpisodes(f"its {name!r} gives an episode a negative length")
    if lengths.sum() != frames:
        raise UnclearEpisodes(f"its {name!r} accounts for {lengths.sum()} frames, and it has {frames}")
    return Boundaries(lengths, [name])


def _split_by_flags(flags: Mapping[str, Any], frames: int) -> Boundaries | None:
    if not any(values.any() for values in flags.values()):
        return None
    is_last = np.zeros(frames, bool)
    for name, values in flags.items():
        is_last |= np.append(values[1:], False) if name in START_FLAGS else values
    # Recorders of one episode keep `done` set from the success to the end.
    if not is_last[0] and is_last[is_last.argmax() :].all():
        is_last[:] = False
    is_last[-1] = True
    return Boundaries(np.diff(np.flatnonzero(is_last) + 1, prepend=0), list(flags))
