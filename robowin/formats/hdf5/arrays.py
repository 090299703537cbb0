"""The arrays of an HDF5 group, listed without reading them and without leaving the file."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np

from robowin.tables.pictures import CALIBRATION_NAME, CAMERA_NAME, is_picture

Form = Literal["numbers", "text", "cells", "pixels", "encoded"]

ACTIONS = ("action", "actions")
# No JPEG or PNG is shorter, so a narrower row of bytes is a vector, such as a mask with a flag for each camera.
MIN_ENCODED_BYTES = 67
# The limit of HDF5 itself, which ends a cycle of links.
MAX_SOFT_LINKS = 16
MAX_NAMES = 100_000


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
