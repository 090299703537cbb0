"""From HDF5 files to a table: numbering their episodes, and choosing their columns."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from robowin.errors import DatasetError, Problem, abridge
from robowin.formats.base import GROUP_KEY, ORDER_KEY, OpenOptions
from robowin.formats.hdf5.arrays import Unread
from robowin.formats.hdf5.layouts import LAYOUT_REMEDY, Recording, find_recordings
from robowin.formats.hdf5.storage import Hdf5Storage, add_constants, choose_arrays, choose_constants, choose_kinds
from robowin.io.files import SourceFile
from robowin.tables.damage import without_damage
from robowin.tables.filters import apply_filter
from robowin.tables.table import Table
from robowin.windows import Episodes

BGR_ROBOTS = re.compile(r"h5_(franka_[13]rgb|franka_fr3_dual|ur_1rgb)")


def open_hdf5(files: Sequence[SourceFile], request: OpenOptions) -> Table:
    found = [recording for file in files for recording in find_recordings(file, request.group_key, request.order_key)]
    recordings = dict(sorted(zip(_choose_ids(found), found, strict=True)))
    faults = {id_: replace(each.fault, episodes=(id_,)) for id_, each in recordings.items() if each.fault}
    if all(each.fault and each.fault.remedy == LAYOUT_REMEDY for each in found):
        # A layout that we do not read is no damage.
        raise DatasetError(str(found[0].fault))
    if not any(recording.arrays for recording in found):
        empty = Problem(files[0].path, (), "its episodes hold no arrays", "")
        raise DatasetError(*([each.fault for each in found if each.fault] or [empty]))
    id_type = object if isinstance(next(iter(recordings)), str) else np.int64
    wanted = recordings.keys() if request.episodes is None else {np.asarray(id_).item() for id_ in request.episodes}
    readable = [each for id_, each in recordings.items() if id_ in wanted and each.length and not each.fault]

    arrays, unread = choose_arrays(found)
    keys = (
        request.group_key or ("file_index" if GROUP_KEY in arrays else GROUP_KEY),
        request.order_key or ("row_index" if ORDER_KEY in arrays else ORDER_KEY),
    )
    constants, unread_constants = choose_constants(readable, {*arrays, *keys})
    unread += [*unread_constants, *(each for recording in found for each in recording.unread)]
    _warn_of_unread(unread, request, {*arrays, *constants, *keys})
    kinds = choose_kinds(arrays | constants, keys, request)
    if id_type is object:
        kinds[keys[0]] = "cells"
    descriptions = tuple(dict.fromkeys(each.description for each in unread))
    recordings = {id_: add_constants(recording, constants) for id_, recording in recordings.items()}
    rates = {recording.fps for recording in readable}
    fps = rates.pop() if len(rates) == 1 else None
    if request.swap_red_blue is None and "camera" in kinds.values():
        _warn_of_bgr_robots(files)

    def storage_of(ids: Sequence[Any]) -> Hdf5Storage:
        own = [recordings[id_] for id_ in ids]
        first_steps = np.array([recording.first_step for recording in own], np.int64)
        episodes = Episodes.packed(np.array(ids, id_type), [recording.length for recording in own], first_steps)
        return Hdf5Storage(own, episodes, keys, kinds, request.cameras, request.swap_red_blue, descriptions)

    def without(table: Table, damage: Sequence[Problem]) -> tuple[Table, Hdf5Storage]:
        sound = without_damage(table, damage, request.on_damage)
        storage = storage_of(sound.episodes.ids[sound.episodes.lengths > 0].tolist())
        return Table(storage.episodes, storage, fps, *keys, sound.damage), storage

    storage = storage_of(list(recordings))
    table = Table(storage.episodes, storage)
    table = table if request.episodes is None else table.select(request.episodes)
    table, storage = without(table, [faults[id_] for id_ in table.episodes.ids.tolist() if id_ in faults])
    if request.on_damage == "skip":
        table, storage = without(table, storage.misfits(list(kinds)))
        table, storage = without(table, storage.damage())
    return table if request.where is None else apply_filter(table, request.where, files[0].path, request.on_damage)


def _choose_ids(recordings: Sequence[Recording]) -> list[Any]:
    """The numbers in labels such as `episode_12`, or the stored ids. Unless each has its own, their positions."""
    labels = [re.fullmatch(r"\D*(\d{1,18})", recording.label) for recording in recordings]
    numbers = [int(label[1]) for label in labels if label]
    if len(set(numbers)) == len(recordings):
        return numbers
    stored: list[Any] = [recording.stored_id for recording in recordings if recording.arrays]
    is_split = any(not recording.label for recording in recordings)
    if not is_split or len(set(stored)) < len(stored) or set(map(type, stored)) not in ({int}, {str}):
        return list(range(len(recordings)))
    # A file that cannot be read must not cost the others their ids.
    last = max(stored)
    return [
        recording.stored_id if recording.arrays else last + (f"+{place}" if isinstance(last, str) else place)
        for place, recording in enumerate(recordings, 1)
    ]


def _warn_of_unread(unread: Sequence[Unread], request: OpenOptions, columns: set[str]) -> None:
    lost = list(dict.fromkeys(each.description for each in unread if each.may_be_frames))
    if lost and (request.columns is None or not columns.issuperset(request.columns)):
        warnings.warn(
            f"These are left out: {abridge(lost, separator='; ')}. List the others in columns= to not be warned.",
            stacklevel=5,
        )


def _warn_of_bgr_robots(files: Sequence[SourceFile]) -> None:
    if robot := next(filter(None, (BGR_ROBOTS.search(file.path) for file in files)), None):
        warnings.warn(
            f"RoboMIND's {robot[0]} cameras recorded blue first, which is how its loader and this table give them. "
            "Pass swap_red_blue=False for true colours from its JPEGs, or True to keep these and not be warned.",
            stacklevel=5,
        )
