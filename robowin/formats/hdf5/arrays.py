"""The arrays and attributes of an HDF5 group, listed without reading the arrays and without leaving the file."""

import json
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np

from robowin.errors import is_system_failure
from robowin.io.files import LocalFile, SourceFile
from robowin.tables.pictures import CALIBRATION_NAME, CAMERA_NAME, is_picture
from robowin.windows import check_fps

Form = Literal["numbers", "text", "cells", "pixels", "encoded"]

ACTIONS = ("action", "actions")
# No JPEG or PNG is shorter, so a narrower row of bytes is a vector, such as a mask with a flag for each camera.
MIN_ENCODED_BYTES = 67
# The limit of HDF5 itself, which ends a cycle of links.
MAX_SOFT_LINKS = 16
MAX_NAMES = 100_000

INSTRUCTIONS = ("task", "language_instruction", "instruction")
# These tell how the file is stored, or what the table knows anyway.
BOOKKEEPING = {"num_samples", "total", "compress", "sim", "fps", "frame_rate", "episode_id", "elapsed_steps"}
# A longer text, such as a scene's XML, is not worth repeating on every frame.
MAX_TEXT_LENGTH = 1000


class Array(NamedTuple):
    """`length` cells of the dataset at `path`, from its row `start`.

    `length` is None for one value that holds for a whole episode. That of an attribute is in `value`.
    """

    form: Form
    length: int | None
    path: str
    cell: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int = 0
    value: Any = None

    def fits(self, frames: int) -> bool:
        """Tell whether it has a cell for each frame. An observation may have one more, from after the last action."""
        return self.length in (None, frames, frames + 1)

    def read(self, root: h5py.File, frames: int) -> Any:
        """Read the cells of the first `frames` frames."""
        if self.length is not None:
            return root[self.path][self.start : self.start + frames]
        value = np.asarray(root[self.path][()] if self.path else self.value, self.dtype)
        return np.broadcast_to(value, (frames,))


class Unread(NamedTuple):
    """Something in a file that is no column. The user is warned of what `may_be_frames`."""

    description: str
    may_be_frames: bool = False


class GroupContents(NamedTuple):
    """What lies below a group. `scalars` are datasets of one number."""

    arrays: dict[str, Array]
    scalars: dict[str, Any]
    unread: list[Unread]


def list_arrays(group: h5py.Group, path: str, skipped: Collection[h5py.Group] = ()) -> GroupContents:
    """List what lies below `group`, which is at `path`, but for the groups `skipped`, under any of their names."""
    contents = GroupContents({}, {}, [])
    for count, (name, dataset) in enumerate(_walk(group, "", (group,), skipped)):
        if count == MAX_NAMES:
            raise OSError(f"its group {path or '/'} holds more than {MAX_NAMES} names")
        if dataset is None:
            contents.unread.append(Unread(f"the link {name!r}, which leads to nothing inside the file", True))
        elif not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            continue
        elif not _is_inside_file(dataset):
            contents.unread.append(Unread(f"the array {name!r}, whose values are not inside the file", True))
        else:
            _add_dataset(contents, name, f"{path}/{name}", dataset)
    return contents


def resolve(group: h5py.Group, name: str) -> Any:
    """Find the object at the path `name`. Return None if it is absent, or if a link on the way leaves the file."""
    found = group.file if name.startswith("/") else group
    parts = name.split("/")
    followed = 0
    while parts:
        part = parts.pop(0)
        if part in ("", "."):
            continue
        link = found.get(part, getlink=True) if isinstance(found, h5py.Group) else None
        if isinstance(link, h5py.HardLink):
            found = found[part]
        elif isinstance(link, h5py.SoftLink) and followed < MAX_SOFT_LINKS:
            followed += 1
            found = found.file if link.path.startswith("/") else found
            parts[:0] = link.path.split("/")
        else:
            return None
    return found


def count_frames(arrays: Mapping[str, Array]) -> int:
    """Count an episode's frames: the length of the actions, or else of most of the arrays."""
    actions = [arrays[name] for name in ACTIONS if name in arrays]
    actions = actions or [array for name, array in arrays.items() if name.partition("/")[0] in ACTIONS]
    lengths = Counter(array.length for array in actions if array.length is not None)
    lengths = lengths or Counter(array.length for array in arrays.values() if array.length is not None)
    return max(lengths, key=lambda length: (lengths[length], length), default=0)


def holds_blobs(cell: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Tell whether each cell is a run of bytes that is long enough for an encoded image."""
    if dtype == np.uint8:
        return len(cell) == 1 and cell[0] >= MIN_ENCODED_BYTES
    is_fixed = dtype.kind in "SV" and not dtype.names and dtype.itemsize >= MIN_ENCODED_BYTES
    return not cell and (is_fixed or h5py.check_vlen_dtype(dtype) == np.uint8)


def _walk(
    group: h5py.Group, prefix: str, ancestors: tuple[h5py.Group, ...], skipped: Collection[h5py.Group]
) -> Iterator[tuple[str, Any]]:
    """Yield the name of everything below `group`, with its object, or None for a link that leads nowhere."""
    for key in sorted(group):
        name = prefix + key
        found = resolve(group, key)
        if isinstance(found, h5py.Group) and found in skipped:
            continue
        yield name, found
        if isinstance(found, h5py.Group) and found not in ancestors:
            yield from _walk(found, f"{name}/", (*ancestors, found), skipped)


def _is_inside_file(dataset: h5py.Dataset) -> bool:
    if not dataset.is_virtual:
        return not dataset.external
    # HDF5 makes up fill values for a source that is absent.
    sources = [
        resolve(dataset.file, source.dset_name) if source.file_name == "." else None
        for source in dataset.virtual_sources()
    ]
    return all(isinstance(source, h5py.Dataset) and not (source.is_virtual or source.external) for source in sources)


def _add_dataset(contents: GroupContents, name: str, path: str, dataset: h5py.Dataset) -> None:
    shape = dataset.shape
    dtype = dataset.dtype
    form = _choose_form(name, shape[1:], dtype)
    if form == "text" and shape in ((), (1,)):
        contents.arrays[name] = Array(form, None, path, (), dtype)
    elif form == "numbers" and not shape:
        contents.scalars[name] = dataset[()]
    elif not shape:
        contents.unread.append(Unread(f"the value {name!r}, which is neither a number nor text"))
    elif form is None:
        contents.unread.append(Unread(f"the array {name!r}, whose type is {dtype}", True))
    # ALOHA's table of JPEG sizes is [cameras, frames], and the JPEGs themselves tell as much.
    elif not name.endswith("compress_len"):
        contents.arrays[name] = Array(form, shape[0], path, shape[1:], dtype)


def _choose_form(name: str, cell: tuple[int, ...], dtype: np.dtype[Any]) -> Form | None:
    if CAMERA_NAME.search(name) and holds_blobs(cell, dtype):
        return "encoded"
    if dtype.kind in "biuf":
        is_map = len(cell) > 1 and cell[2:] in ((), (1,))
        is_depth = is_map and "depth" in name and not CALIBRATION_NAME.search(name)
        return "pixels" if is_depth or (dtype == np.uint8 and is_picture(cell)) else "numbers"
    if h5py.check_string_dtype(dtype):
        return "text"
    return "cells" if h5py.check_vlen_dtype(dtype) is not None or dtype.kind == "V" else None


class Sidecar(NamedTuple):
    """ManiSkill's JSON file, as attributes of the whole file and of each group."""

    shared: dict[str, Any]
    by_group: dict[str, dict[str, Any]]
    unread: list[Unread]


def read_attributes(group: h5py.Group) -> dict[str, Any]:
    """Read a group's attributes: text as `str`, an array of one value as that value, and the unreadable as None."""
    found: dict[str, Any] = dict.fromkeys(group.attrs)
    for name in found:
        try:
            value = group.attrs[name]
            value = value.ravel()[0] if isinstance(value, np.ndarray) and value.size == 1 else value
            found[name] = value.decode() if isinstance(value, bytes) else value
        except (OSError, TypeError, UnicodeDecodeError) as error:
            if is_system_failure(error):
                raise
    return found


def read_sidecar(file: SourceFile) -> Sidecar:
    """Read the JSON file that ManiSkill keeps beside `file`, if there is one."""
    path = posixpath.splitext(file.path)[0] + ".json"
    if not isinstance(file, LocalFile):
        return Sidecar({}, {}, [Unread("any JSON file of ManiSkill's, which is read only beside a local file")])
    try:
        with LocalFile.pin(path).open() as stream:
            stated = json.load(stream)
        by_group = {f"traj_{episode['episode_id']}": episode for episode in stated["episodes"]}
    except FileNotFoundError:
        return Sidecar({}, {}, [])
    except (ValueError, KeyError, TypeError, RecursionError):
        return Sidecar({}, {}, [Unread(f"{posixpath.basename(path)}, which is not ManiSkill's list of episodes", True)])
    shared = {name: value for name, value in stated.items() if name != "episodes"}
    shared["task"] = _look_up(stated, "env_info", "env_id")
    shared["fps"] = _look_up(stated, "env_info", "env_kwargs", "sim_config", "control_freq")
    return Sidecar(shared, by_group, [])


def find_task(attributes: Mapping[str, Any]) -> str | None:
    """Find the instruction in any of the attributes that simulators keep it in."""
    stated = [attributes.get(name) for name in INSTRUCTIONS]
    libero = _look_up(attributes, "problem_info", "language_instruction")
    if isinstance(libero, list):
        libero = " ".join(map(str, libero))
    # LIBERO keeps the quotes of its task file in some instructions.
    if isinstance(libero, str) and libero.count('"') == 2 and libero[0] == libero[-1] == '"':
        libero = libero[1:-1]
    stated += [libero, _look_up(attributes, "ep_meta", "lang")]
    return next((text for text in stated if isinstance(text, str) and text), None)


def find_fps(attributes: Mapping[str, Any]) -> float | None:
    for stated in (attributes.get("fps"), attributes.get("frame_rate")):
        if fps := _as_fps(stated):
            return fps
    return _as_fps(_look_up(attributes, "env_args", "env_kwargs", "control_freq"))


def split_constants(attributes: Mapping[str, Any]) -> tuple[dict[str, Any], list[Unread]]:
    """Split an episode's attributes into those that are one number or a short text, and the rest."""
    constants = {}
    unread = []
    for name, value in attributes.items():
        if name in BOOKKEEPING:
            continue
        if isinstance(value, str):
            is_plain = len(value) <= MAX_TEXT_LENGTH
        else:
            is_plain = np.isscalar(value) and np.asarray(value).dtype.kind in "biuf"
        if is_plain:
            constants[name] = value
        else:
            unread.append(Unread(f"the attribute {name!r}, which is not one number or a short text"))
    return constants, unread


def describe_shared(attributes: Mapping[str, Any]) -> list[Unread]:
    """Describe the attributes of a whole file that are not read, which is all but the task and the rate."""
    names = [name for name in attributes if name not in BOOKKEEPING and name not in INSTRUCTIONS]
    return [Unread(f"the file's attribute {name!r}") for name in names]


def _as_fps(stated: Any) -> float | None:
    with suppress(TypeError, ValueError):
        fps = float(stated)
        check_fps(fps)
        return fps
    return None


def _look_up(value: Any, *keys: str) -> Any:
    """Look up a value nested in mappings, any of which may be JSON text. Return None if it is not there."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        for key in keys:
            value = (json.loads(value) if isinstance(value, str) else value)[key]
        return value
    return None
