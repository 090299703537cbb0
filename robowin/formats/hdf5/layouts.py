"""The layouts of episodes in HDF5 files, each recognised by evidence."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import h5py
import numpy as np

from robowin.errors import SKIP, DatasetError, Message, Option, Problem, Remedy, abridge
from robowin.formats.base import GROUP_KEY, ORDER_KEY
from robowin.formats.discovery import numeric_order
from robowin.formats.hdf5.arrays import ACTIONS, Array, GroupContents, Unread, count_frames, list_arrays, resolve
from robowin.formats.hdf5.attributes import (
    Sidecar,
    describe_shared,
    find_fps,
    find_task,
    read_attributes,
    read_sidecar,
    split_constants,
)
from robowin.formats.hdf5.reading import open_hdf5
from robowin.io.files import SourceFile
from robowin.types import Ints
from robowin.windows import find_runs

ID_COLUMNS = (GROUP_KEY, "episode_id", "episode_ids", "episode_idx", "episode", "traj_id", "trajectory_id")
END_LISTS = ("episode_ends", "meta/episode_ends")
LENGTH_LISTS = ("episode_lengths", "meta/episode_lengths")
START_FLAGS = ("is_first", "episode_starts")
END_FLAGS = (
    *("terminals", "terminal", "terminated", "terminations", "is_terminal"),
    *("timeouts", "timeout", "truncated", "truncations"),
    *("dones", "done", "next.done", "is_last"),
)

EPISODE_NAME = re.compile(r"(demo|traj|trajectory|episode|ep|rollout)[_-]?\d+", re.IGNORECASE)
LOOSE_EPISODE_NAME = re.compile(r"demo|traj|episode|run|trial|\d")
EPISODE_FILE = re.compile(rf"(.*[_-])?{EPISODE_NAME.pattern}", re.IGNORECASE)
ALOHA_OR_ROBOMIND = re.compile(r"observations/(qpos$|(rgb_|depth_)?images/)|(puppet|master)/")
_WITH_KEYS = "to open_table as a dict, with the columns episode_index and frame_index"
LAYOUT_REMEDY = Remedy(
    Message("if each file is one episode, pass ", Option("group_key", None)),
    f"name the files episode_0.hdf5 and so on. Otherwise pass the arrays {_WITH_KEYS}",
)
UNCLEAR_REMEDY = Message(
    "If the file is one episode, pass ", Option("group_key", None), f". Otherwise pass its arrays {_WITH_KEYS}."
)
KEY_REMEDY = "Pass its arrays to open_table as a dict, or pass None for that key to ignore it."
# Isolated arrays as short as this are more often limits or calibrations than a slow sensor.
MAX_STATIC_ROWS = 32


@dataclass(frozen=True, eq=False)
class Recording:
    """One episode of `length` frames: the `arrays` below `group`, from row `start` if the file is flat.

    Its `label` is the name of that group, or of its file. `constants` hold for all of its frames. One with a
    `problem` cannot be read.
    """

    file: SourceFile
    group: str
    label: str
    arrays: Mapping[str, Array] = field(default_factory=dict)
    length: int = 0
    constants: Mapping[str, Any] = field(default_factory=dict)
    unread: Sequence[Unread] = ()
    fps: float | None = None
    start: int = 0
    stored_id: int | str | None = None
    first_step: int = 0
    is_opencv_encoded: bool = False
    problem: Problem | None = None

    def has(self, name: str) -> bool:
        """Tell whether the array `name` is there, with a cell for each frame."""
        return name in self.arrays and self.arrays[name].fits(self.length)


def find_recordings(file: SourceFile, group_key: str | None, order_key: str | None) -> list[Recording]:
    """Find the episodes of `file`. If it cannot be read, or its layout is unknown, give one with a problem."""
    try:
        with open_hdf5(file) as root:
            found = _read_groups(file, root) or _read_flat(file, root, group_key, order_key)
            return [_check_keys(root, recording, group_key, order_key) for recording in found]
    except DatasetError as error:
        return [Recording(file, "", _get_file_label(file), problem=error.require_damage()[0])]


def may_be_frames(array: Array, frames: int) -> bool:
    """Tell whether an array that does not fit the frames may yet run along them, as at another rate."""
    rows = array.length or 0
    return array.form in ("pixels", "encoded") or (rows > 1 and (2 * rows >= frames or rows > MAX_STATIC_ROWS))


def _get_file_label(file: SourceFile) -> str:
    return posixpath.splitext(posixpath.basename(file.path))[0]


def _read_groups(file: SourceFile, root: h5py.File) -> list[Recording]:
    """Read the episodes of a file that keeps each in a group: below `/data`, or as ManiSkill does, below the root."""
    groups = _find_episode_groups(root, "")
    shared = read_attributes(root)
    sidecar = read_sidecar(file) if any(name.startswith("traj_") for name in groups) else Sidecar({}, {}, [])
    data = resolve(root, "data")
    if isinstance(data, h5py.Group):
        groups |= _find_episode_groups(data, "data/")
        shared |= read_attributes(data)
    if not groups:
        return []
    shared = sidecar.shared | shared
    task = find_task(shared)
    fps = find_fps(shared)
    found = []
    for name in sorted(groups, key=numeric_order):
        recording = Recording(file, f"/{name}", posixpath.basename(name))
        if groups[name] is None:
            cause = f"the episode {name!r} is a link that leads to nothing inside the file"
            remedy = Remedy("open the file that it names", Message("pass ", SKIP, " to leave it out"))
            found.append(replace(recording, problem=Problem(file.path, (), cause, remedy)))
        else:
            attributes = sidecar.by_group.get(name, {}) | read_attributes(groups[name])
            found.append(_add_contents(recording, list_arrays(groups[name], recording.group), attributes, task, fps))
    outside = list_arrays(root, "", {group for group in groups.values() if group is not None})
    unread = [*_describe_outside(outside, found), *describe_shared(shared), *sidecar.unread]
    found[0] = replace(found[0], unread=[*found[0].unread, *unread])
    return found


def _find_episode_groups(parent: h5py.Group, prefix: str) -> dict[str, h5py.Group | None]:
    """Find the episodes' groups by their paths. A link that leads nowhere, under an episode's name, gives None."""
    children = {name: resolve(parent, name) for name in parent}
    groups = {name: child for name, child in children.items() if child is None or isinstance(child, h5py.Group)}
    found = {name: group for name, group in groups.items() if EPISODE_NAME.fullmatch(name)}
    # robomimic takes any name, but `data/left/action` and `data/right/action` are no episodes.
    is_robomimic = bool(prefix) and ("env_args" in parent.attrs or "total" in parent.attrs)
    takes_loose_names = bool(prefix or found)
    known = set(found.values())
    for name, group in groups.items():
        is_likely = is_robomimic or (takes_loose_names and LOOSE_EPISODE_NAME.match(name))
        if is_likely and group is not None and group not in known and _holds_frames(name, group):
            found[name] = group
    return {prefix + name: group for name, group in found.items()}


def _holds_frames(name: str, group: h5py.Group) -> bool:
    """Tell whether a group with no number for a name is an episode all the same, and not statistics or the like."""
    return name.startswith("demo_") or any(isinstance(resolve(group, action), h5py.Dataset) for action in ACTIONS)


def _add_contents(
    recording: Recording, contents: GroupContents, attributes: Mapping[str, Any], task: str | None, fps: float | None
) -> Recording:
    """Give `recording` its arrays and constants. The file's `task` and `fps` hold unless its `attributes` differ."""
    constants, unread = split_constants({**attributes, **contents.scalars})
    if task := find_task(attributes) or task:
        constants["task"] = task
    return replace(
        recording,
        arrays=contents.arrays,
        length=count_frames(contents.arrays),
        constants=constants,
        unread=[*contents.unread, *unread],
        fps=find_fps({**attributes, **contents.scalars}) or fps,
    )


def _describe_outside(contents: GroupContents, recordings: Sequence[Recording]) -> Iterator[Unread]:
    yield from contents.unread
    shortest = min(recording.length for recording in recordings)
    for name in (*contents.arrays, *contents.scalars):
        array = contents.arrays.get(name)
        # robomimic's masks list the names of episodes.
        is_by_episode = (array is not None and array.length == len(recordings) < shortest) or name.startswith("mask/")
        is_frames = array is not None and not is_by_episode and may_be_frames(array, shortest)
        yield Unread(f"the array {name!r}, which is outside the episodes' groups", is_frames)


def _read_flat(file: SourceFile, root: h5py.File, group_key: str | None, order_key: str | None) -> list[Recording]:
    """Read the episodes of a file whose arrays run over all of its frames."""
    contents = list_arrays(root, "")
    arrays = contents.arrays
    if "meta/episode_ends" in arrays and all(name.startswith(("data/", "meta/")) for name in arrays):
        arrays = {name.removeprefix("data/"): array for name, array in arrays.items()}
    whole = Recording(file, "", _get_file_label(file), is_opencv_encoded=True)
    whole = _add_contents(whole, contents._replace(arrays=arrays), read_attributes(root), None, None)
    if all(array.length is None for array in arrays.values()):
        others = "".join(f", but for {unread.description}" for unread in contents.unread[:1])
        raise DatasetError(Problem(file.path, (), f"the file holds no arrays{others}", "Leave it out."))
    if group_key is None:
        return [whole]
    is_aloha = any(map(ALOHA_OR_ROBOMIND.match, arrays))
    is_named_episode = bool(EPISODE_FILE.fullmatch(whole.label))
    try:
        boundaries = find_boundaries(root, arrays, whole.length, group_key)
        if boundaries and len(boundaries.lengths) > 1:
            if is_named_episode and not boundaries.ids:
                raise UnclearEpisodes(f"it is named as one episode, but {boundaries.evidence} mark several")
            return _split_recording(replace(whole, is_opencv_encoded=is_aloha), boundaries)
    except UnclearEpisodes as error:
        raise DatasetError(Problem(file.path, (), f"its episodes cannot be told, as {error}", UNCLEAR_REMEDY)) from None
    if not (boundaries or is_aloha or is_named_episode or arrays.keys() & {order_key, ORDER_KEY}):
        held = abridge([f"{name} {[array.length or 1, *array.cell]}" for name, array in arrays.items()], 8)
        cause = (
            "its layout is not ALOHA, RoboMIND, robomimic, LIBERO, Isaac Lab or ManiSkill, and no terminals, "
            f"timeouts, dones, episode_ends or {group_key} show where its episodes end. It holds {held}"
        )
        raise DatasetError(Problem(file.path, (), cause, LAYOUT_REMEDY))
    return [replace(whole, stored_id=boundaries.ids[0] if boundaries and boundaries.ids else None)]


def _split_recording(whole: Recording, boundaries: "Boundaries") -> list[Recording]:
    """Cut the recording of a whole flat file into its episodes."""
    count = len(boundaries.lengths)
    # With a last observation for each episode, every episode lies one row further on.
    shifts = {name: 1 for name, array in whole.arrays.items() if array.length == whole.length + count}
    shifts |= {name: 0 for name in whole.arrays if whole.has(name)}
    unread = list(whole.unread)
    for name, array in whole.arrays.items():
        if name not in shifts and name not in boundaries.evidence:
            is_frames = array.length != count and may_be_frames(array, whole.length)
            unread.append(
                Unread(f"the array {name!r}, which has {array.length} rows for {whole.length} frames", is_frames)
            )
    # Attributes of the whole file, such as a rate of success, are not those of an episode.
    unread += describe_shared(whole.constants)
    constants = {name: value for name, value in whole.constants.items() if name == "task"}
    found = []
    start = 0
    for position, length in enumerate(boundaries.lengths.tolist()):
        arrays = {name: array for name, array in whole.arrays.items() if name in shifts}
        for name, array in arrays.items():
            if array.length is not None:
                arrays[name] = array._replace(length=length, start=start + position * shifts[name])
        episode = replace(whole, label="", arrays=arrays, length=length, start=start, constants=constants)
        stored_id = boundaries.ids[position] if boundaries.ids else None
        found.append(replace(episode, stored_id=stored_id, unread=() if position else unread))
        start += length
    return found


def _check_keys(root: h5py.File, recording: Recording, group_key: str | None, order_key: str | None) -> Recording:
    """Give `recording` its first frame number, or a problem if its own keys show that it is not one episode."""
    problem = None
    if group_key and recording.length and recording.has(group_key) and recording.stored_id is None:
        ids = recording.arrays[group_key].read(root, recording.length).ravel()
        if (ids != ids[0]).any():
            problem = f"{group_key!r} names several episodes"
    if order_key and recording.length and recording.has(order_key):
        steps = recording.arrays[order_key].read(root, recording.length).ravel()
        is_number = steps.dtype.kind in "iuf" and np.isfinite(steps[0])
        if is_number and (steps == int(steps[0]) + np.arange(len(steps))).all():
            recording = replace(recording, first_step=int(steps[0]))
        else:
            problem = f"{order_key!r} does not rise by one"
    if problem is None:
        return recording
    cause = f"it is read as one episode in stored order, but its {problem}"
    return replace(recording, problem=Problem(recording.file.path, (), cause, KEY_REMEDY))


class UnclearEpisodes(Exception):
    """The file does not show where its episodes are. The message says why."""


class Boundaries(NamedTuple):
    """Episodes of these `lengths` follow each other, as the arrays `evidence` show. They may have `ids`."""

    lengths: Ints
    evidence: list[str]
    ids: list[Any] | None = None


def find_boundaries(root: h5py.File, arrays: Mapping[str, Array], frames: int, group_key: str) -> Boundaries | None:
    """Find a flat file's episodes by the first kind of evidence that it has. Return None if it has none."""
    for name in ID_COLUMNS if group_key == GROUP_KEY else (group_key,):
        if name in arrays and arrays[name].length is not None and arrays[name].fits(frames):
            return _split_by_ids(name, _read_vector(root, name, arrays[name], frames))
    for name in (*END_LISTS, *LENGTH_LISTS):
        if name in arrays:
            return _split_by_list(name, _read_vector(root, name, arrays[name], arrays[name].length or 0), frames)
    names = [name for name in (*START_FLAGS, *END_FLAGS) if name in arrays]
    return _split_by_flags({name: _read_flags(root, name, arrays[name], frames) for name in names}, frames)


def _split_by_ids(name: str, values: Any) -> Boundaries:
    is_text = values.dtype.kind in "SO"
    values = values if is_text else _as_integers(name, values)
    starts, lengths = find_runs(values)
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
