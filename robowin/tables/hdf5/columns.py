"""Choosing the columns of a table of HDF5 episodes, and saying what is left out."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from robowin.tables.arrow.kinds import is_picture
from robowin.tables.columns import Kind
from robowin.tables.hdf5.arrays import CALIBRATION_PATH, CAMERA_PATH, Array, Form, Unread, holds_blobs
from robowin.tables.hdf5.layouts import Recording, may_be_frames
from robowin.tables.request import Request

KINDS: Mapping[Form, Kind] = {"numbers": "numeric", "pixels": "camera", "encoded": "camera"}
# These mean something of each frame, so an attribute must not pass for them.
FRAME_COLUMNS = ("timestamp", "index", "task_index", "episode_index", "frame_index")
# Smaller arrays that are shaped like a picture are more often poses or keypoints.
MIN_UNNAMED_SIDE = 16


def choose_arrays(recordings: Sequence[Recording]) -> tuple[dict[str, Array], list[Unread]]:
    """An example of each array that fits the frames in at least half of the episodes that hold it, and the rest."""
    holders = defaultdict(list)
    for recording in [recording for recording in recordings if recording.length] or recordings:
        for name in recording.arrays:
            holders[name].append(recording)
    chosen = {}
    unread = []
    for name, own in holders.items():
        misfits = [recording for recording in own if not recording.has(name)]
        if misfits and all(recording.arrays[name].length == 1 for recording in own):
            is_camera = KINDS.get(own[0].arrays[name].form) == "camera"
            unread.append(Unread(f"the array {name!r}, which has one row an episode", is_camera))
        elif 2 * len(misfits) > len(own):
            rows = misfits[0].arrays[name].length
            is_frames = len(misfits) < len(own) and len({recording.arrays[name].length for recording in own}) > 1
            is_frames |= any(may_be_frames(recording.arrays[name], recording.length) for recording in misfits)
            unread.append(
                Unread(f"the array {name!r}, which has {rows} rows for {misfits[0].length} frames", is_frames)
            )
        else:
            chosen[name] = own[0].arrays[name]
    return chosen, unread


def choose_constants(recordings: Sequence[Recording], taken: Collection[str]) -> tuple[dict[str, Array], list[Unread]]:
    """An array with no value yet for each attribute that can be a column, and the rest."""
    chosen = {}
    unread = []
    for name in dict.fromkeys(name for recording in recordings for name in recording.constants):
        values = [recording.constants[name] for recording in recordings if name in recording.constants]
        if name in taken or name in FRAME_COLUMNS:
            unread.append(Unread(f"the attribute {name!r}, whose name belongs to a column of the frames"))
        elif all(isinstance(value, str) for value in values):
            chosen[name] = Array("text", None, "", (), np.dtype(object))
        elif len(values) < len(recordings) or any(isinstance(value, str) for value in values):
            unread.append(Unread(f"the attribute {name!r}, which is not a number in every episode", name == "success"))
        else:
            chosen[name] = Array("numbers", None, "", (), np.array(values).dtype)
    return chosen, unread


def add_constants(recording: Recording, constants: Mapping[str, Array]) -> Recording:
    """`recording` with its values of `constants` among its arrays. A text that it lacks is empty."""
    own = {name: array._replace(value=recording.constants.get(name, "")) for name, array in constants.items()}
    return replace(recording, arrays={**recording.arrays, **own}) if own else recording


def choose_kinds(arrays: Mapping[str, Array], keys: Sequence[str], request: Request) -> dict[str, Kind]:
    """The columns asked for. Pictures that are stored as plain numbers become cameras if the request needs that."""
    size = request.cameras.image_size
    sizes_all = size is not None and not isinstance(size, Mapping)
    named = {*request.camera_names, *(size if isinstance(size, Mapping) else ())}
    key_kinds: dict[str, Kind] = dict.fromkeys(keys, "numeric")
    kinds = {name: KINDS.get(array.form, "cells") for name, array in arrays.items()}
    for name, array in arrays.items():
        if name in named and not _can_be_camera(array):
            raise ValueError(
                f"cameras or image_size names {name!r}, whose cells are {array.dtype} {list(array.cell)}. "
                "Name pictures, [H, W], [H, W, C] or [C, H, W], or encoded images."
            )
        if name in named or (sizes_all and _looks_like_pictures(name, array, array.cell)):
            kinds[name] = "camera"
    chosen = key_kinds | request.chosen(key_kinds | kinds) | key_kinds
    numeric = [name for name in arrays if sizes_all and chosen.get(name) == "numeric"]
    if stacks := [name for name in numeric if _is_stack(name, arrays[name])]:
        raise ValueError(
            f"image_size cannot resize {stacks}, which hold several pictures a frame. "
            "Give image_size by camera, or leave them out with columns=."
        )
    # Bytes may yet be asked for as a camera.
    blobs = [name for name, array in arrays.items() if kinds[name] == "cells" and _can_be_camera(array)]
    if "camera" not in kinds.values() and ((sizes_all and not blobs) or request.swap_red_blue):
        raise ValueError(
            f"{'swap_red_blue' if request.swap_red_blue else 'image_size'} needs a camera, and none is among "
            f"{list(kinds)}. Name one in cameras=, or leave the argument out."
        )
    return chosen


def holds_pixels(array: Array) -> bool:
    """Whether each cell could be a raw frame."""
    return array.dtype.kind in "biuf" and (len(array.cell) == 2 or is_picture(array.cell))


def _can_be_camera(array: Array) -> bool:
    return array.length is not None and (holds_pixels(array) or holds_blobs(array.cell, array.dtype))


def _looks_like_pictures(name: str, array: Array, cell: tuple[int, ...]) -> bool:
    if array.form != "numbers" or CALIBRATION_PATH.search(name) or not (len(cell) == 2 or is_picture(cell)):
        return False
    shorter_side = sorted(cell)[-2]
    if CAMERA_PATH.search(name):
        return shorter_side > 4 or len(cell) == 3
    return shorter_side >= MIN_UNNAMED_SIDE and (len(cell) == 3 or array.dtype == np.uint8)


def _is_stack(name: str, array: Array) -> bool:
    return len(array.cell) > 3 and _looks_like_pictures(name, array, array.cell[-3:])
