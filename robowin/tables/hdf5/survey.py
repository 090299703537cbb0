"""Finding the episodes of an HDF5 file, and the arrays in each, without reading them."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np

from robowin.errors import Damage, DatasetError
from robowin.storage.files import SourceFile
from robowin.tables.arrow.kinds import is_picture
from robowin.tables.finding import numeric_order
from robowin.tables.hdf5.handles import opened
from robowin.windows.offsets import check_fps

Form = Literal["numbers", "text", "cells", "pixels", "encoded"]

CAMERA_PATH = re.compile(r"image|rgb|depth", re.IGNORECASE)
# No JPEG or PNG is shorter, so a narrower row of bytes is a vector, such as a mask with a flag for each camera.
MIN_ENCODED_BYTES = 67


class Array(NamedTuple):
    """A dataset of `length` cells. `length` is None for a lone text, which holds for the whole episode."""

    form: Form
    length: int | None


@dataclass(frozen=True, eq=False)
class Recording:
    """One episode: the `arrays` below `group`. Its `label` is the name of that group, or of its file."""

    file: SourceFile
    group: str
    label: str
    arrays: Mapping[str, Array]
    fps: float | None = None

    @property
    def length(self) -> int:
        """That of its actions, or else of most of its arrays."""
        actions = [self.arrays[name] for name in ("action", "actions") if name in self.arrays]
        lengths = Counter(array.length for array in actions or self.arrays.values() if array.length is not None)
        return max(lengths, key=lambda length: (lengths[length], length), default=0)

    def has(self, name: str, length: int) -> bool:
        return name in self.arrays and self.arrays[name].length in (length, None)


def survey(file: SourceFile) -> list[Recording]:
    """robomimic keeps each episode in a group below `/data`. In ALOHA and RoboMIND, the file is the episode."""
    with opened(file) as root:
        data = _child(root, "data")
        demos = {name: _child(data, name) for name in data} if isinstance(data, h5py.Group) else {}
        if names := sorted((name for name in demos if isinstance(demos[name], h5py.Group)), key=numeric_order):
            return [Recording(file, f"/data/{name}", name, _arrays(demos[name]), _fps(data.attrs)) for name in names]
        whole = Recording(file, "", file_label(file), _arrays(root), _fps(root.attrs))
    if not whole.arrays:
        raise DatasetError(Damage(file.path, (), "the file holds no arrays in the ALOHA, RoboMIND or robomimic layout"))
    return [whole]


def file_label(file: SourceFile) -> str:
    return posixpath.splitext(posixpath.basename(file.path))[0]


def _child(group: h5py.Group, name: str) -> Any:
    # Any other link may lead out of the file.
    return group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None


def _arrays(group: h5py.Group) -> dict[str, Array]:
    names: list[str] = []
    group.visit_links(names.append)
    found = {name: _array(name, _child(group, name)) for name in names}
    return {name: array for name, array in found.items() if array}


def _array(name: str, dataset: Any) -> Array | None:
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None or dataset.is_virtual or dataset.external:
        return None
    shape, form = dataset.shape, _form(name, dataset.shape[1:], dataset.dtype)
    if form == "text" and shape in ((), (1,)):
        return Array(form, None)
    # ALOHA's table of JPEG sizes is [cameras, frames], so its first axis is not time.
    return Array(form, shape[0]) if shape and form and not name.endswith("compress_len") else None


def _form(name: str, cell: tuple[int, ...], dtype: np.dtype[Any]) -> Form | None:
    is_camera = bool(CAMERA_PATH.search(name))
    if dtype.kind in "biuf":
        if (dtype == np.uint8 and is_picture(cell)) or ("depth" in name and len(cell) > 1 and cell[2:] in ((), (1,))):
            return "pixels"
        is_bytes = dtype == np.uint8 and len(cell) == 1 and cell[0] >= MIN_ENCODED_BYTES
        return "encoded" if is_camera and is_bytes else "numbers"
    inner = h5py.check_vlen_dtype(dtype)
    is_blob = inner == np.uint8 or (dtype.kind in "SV" and not dtype.names and dtype.itemsize >= MIN_ENCODED_BYTES)
    if is_camera and is_blob and not cell:
        return "encoded"
    if h5py.check_string_dtype(dtype):
        return "text"
    return "cells" if inner is not None or dtype.kind == "V" else None


def _fps(attributes: Mapping[str, Any]) -> float | None:
    with suppress(KeyError, TypeError, ValueError):
        stated = next((attributes[name] for name in ("fps", "frame_rate") if name in attributes), None)
        fps = float(json.loads(attributes["env_args"])["env_kwargs"]["control_freq"] if stated is None else stated)
        check_fps(fps)
        return fps
    return None
