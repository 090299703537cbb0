"""The written dataset's features: what each column is called, and its entry in `info.json`."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from robowin.errors import Message, Option
from robowin.formats.lerobot.info import Feature, get_feature_info
from robowin.media.camera import Camera
from robowin.tables.columns import flatten_names
from robowin.tables.table import Table

LEAVE_COLUMN_OUT = Message("Leave it out with ", Option("columns"), ".")

_RENAME = Option("rename")
# The keys of a feature's `info` that tell how it is encoded.
_ENCODING_KEYS = re.compile(r"(video|audio)\..*|has_audio|is_depth_map|depth_unit")


def choose_names(table: Table, columns: Sequence[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Map each of `columns` to its new name. Nested names, as in HDF5, become the ones that policies look for."""
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must map old names to new ones, not be {rename!r}.")
    table.check_names("rename", rename)
    if unused := [old for old, new in rename.items() if old not in columns and "task" not in (old, new)]:
        cause = f" names {unused}, which are not among the columns to write. "
        raise ValueError(Message(_RENAME, cause, "Add them, or leave it out."))
    if "task" in rename.values():
        rename = {"task": "source_task", **rename}
    # A choice of columns does not cost a frame its task.
    tasks = [old for old, new in rename.items() if new == "task"] or table.kinds.keys() & {"task"}
    defaults = flatten_names(table.kinds)
    names = {}
    for old in (*columns, *tasks):
        new = rename.get(old, defaults[old])
        if not isinstance(new, str) or not new.strip(". ") or re.search(r"[/\\\0]", new):
            cause = f"LeRobot cannot call column {old!r} {new!r}. "
            raise ValueError(Message(cause, "Give it a plain name with ", _RENAME, "."))
        names[old] = new
    check_distinct(names)
    return names


def check_distinct(names: Mapping[str, str]) -> None:
    """Raise if two columns would get the same new name."""
    for new, count in Counter(names.values()).items():
        if count > 1:
            clashing = [old for old in names if names[old] == new]
            raise ValueError(Message(f"Columns {clashing} would all be called {new!r}. Part them with ", _RENAME, "."))


def describe_column(dtype: str, shape: tuple[int, ...] = (1,), **details: Any) -> Feature:
    return {"dtype": dtype, "shape": list(shape), "names": None, **details}


def describe_camera(dtype: str, camera: Camera, **info: Any) -> Feature:
    """Make the feature of a camera that is written as `dtype`, "video" or "image"."""
    channels, height, width = camera.layout.shape
    info["is_depth_map"] = camera.is_depth or camera.layout.dtype != np.uint8
    return describe_column(dtype, (height, width, channels), names=["height", "width", "channels"], info=info)


def set_dimension_names(features: Mapping[str, Feature], names: Mapping[str, Sequence[str]]) -> None:
    """Put the user's names for each column's values into its feature."""
    for column, given in names.items():
        if isinstance(given, str | Mapping) or not all(isinstance(name, str) for name in given):
            raise TypeError(f"dimension_names[{column!r}] must be a list of names, not {given!r}.")
        if column not in features or len(given) != math.prod(side or -1 for side in features[column]["shape"]):
            shapes = {name: feature["shape"] for name, feature in features.items()}
            raise ValueError(f"dimension_names has {len(given)} names for {column!r}. The shapes are {shapes}.")
        features[column]["names"] = list(given)


def select_inherited_entries(source: Feature, new: Feature) -> Feature:
    """Select the entries of the `source` feature that still hold for `new`, such as the names of its dimensions."""
    rewritten = {"dtype", "shape", "fps", "info", "video_info"}
    old_sides = source.get("shape", ())
    new_sides = [-1 if side is None else side for side in new["shape"]]
    is_reshaped = math.prod(old_sides) != math.prod(new_sides) and -1 not in old_sides
    if new["dtype"] in ("video", "image") or is_reshaped:
        rewritten.add("names")
    inherited = {key: value for key, value in source.items() if key not in rewritten}
    notes = {key: value for key, value in get_feature_info(source).items() if not _ENCODING_KEYS.fullmatch(key)}
    if notes and not is_resized(source, new):
        inherited["info"] = notes | new.get("info", {})
    return inherited


def is_resized(source: Feature, new: Feature) -> bool:
    """Whether a camera's pictures have another size. Sources declare their channels first, last or not at all."""
    if new["dtype"] not in ("video", "image") or not isinstance(source.get("shape"), list | tuple):
        return False
    return new["shape"][:2] not in (list(source["shape"][:2]), list(source["shape"][-2:]))
