"""From HDF5 files to a table: numbering their episodes, and choosing their columns."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from robowin.errors import Damage, DatasetError
from robowin.storage.files import SourceFile
from robowin.tables.columns import Kind
from robowin.tables.filters import narrowed
from robowin.tables.flawed import without_damage
from robowin.tables.hdf5.storage import Hdf5Storage
from robowin.tables.hdf5.survey import Form, Recording, file_label, survey
from robowin.tables.request import GROUP_KEY, ORDER_KEY, Request
from robowin.tables.table import Table
from robowin.windows.episodes import Episodes

KINDS: Mapping[Form, Kind] = {"numbers": "numeric", "pixels": "camera", "encoded": "camera"}
BGR_ROBOTS = re.compile(r"h5_(franka_[13]rgb|franka_fr3_dual|ur_1rgb)")


def open_hdf5(files: Sequence[SourceFile], request: Request) -> Table:
    recordings, unread = _recordings(files)
    if len(unread) == len(recordings):
        raise DatasetError(*unread.values())
    keys = (request.group_key or GROUP_KEY, request.order_key or ORDER_KEY)
    key_kinds: dict[str, Kind] = dict.fromkeys(keys, "numeric")
    kinds = key_kinds | request.chosen(key_kinds | _kinds(list(recordings.values()))) | key_kinds
    rates = {recording.fps for recording in recordings.values() if recording.arrays}
    fps = rates.pop() if len(rates) == 1 else None
    if request.swap_red_blue is None and "camera" in kinds.values():
        _warn_of_bgr_robots(files)

    def storage_of(ids: Sequence[int]) -> Hdf5Storage:
        episodes = Episodes.packed(np.array(ids, np.int64), [recordings[id_].length for id_ in ids])
        return Hdf5Storage(
            [recordings[id_] for id_ in ids], episodes, keys, kinds, request.cameras, request.swap_red_blue
        )

    def without(table: Table, damage: Sequence[Damage]) -> tuple[Table, Hdf5Storage]:
        sound = without_damage(table, damage, request.on_damage)
        storage = storage_of(sound.episodes.ids[sound.episodes.lengths > 0].tolist())
        return Table(storage.episodes, storage, fps, *keys, sound.damage), storage

    storage = storage_of(list(recordings))
    table = Table(storage.episodes, storage)
    table = table if request.episodes is None else table.select(request.episodes)
    table, storage = without(table, [unread[id_] for id_ in table.episodes.ids.tolist() if id_ in unread])
    table, storage = without(table, storage.contradictions(request.group_key, request.order_key))
    if request.on_damage == "skip":
        table, storage = without(table, storage.misfits(list(kinds)))
        table, storage = without(table, storage.damage())
    return table if request.where is None else narrowed(table, request.where, files[0].path, request.on_damage)


def _recordings(files: Sequence[SourceFile]) -> tuple[dict[int, Recording], dict[int, Damage]]:
    """The episodes by ascending id, and the damage of those that could not be read, which are empty."""
    found, causes = [], {}
    for file in files:
        try:
            found += survey(file)
        except DatasetError as error:
            causes[len(found)] = error.damage[0]
            found.append(Recording(file, "", file_label(file), {}))
    ids = _ids([recording.label for recording in found])
    unread = {ids[position]: replace(damage, episodes=(ids[position],)) for position, damage in causes.items()}
    return dict(sorted(zip(ids, found, strict=True))), unread


def _ids(labels: Sequence[str]) -> list[int]:
    """The numbers in labels such as `episode_12` or `demo_3`. Unless each has its own, their positions."""
    numbers = [int(match[1]) for label in labels if (match := re.fullmatch(r"\D*(\d{1,18})", label))]
    return numbers if len(set(numbers)) == len(labels) else list(range(len(labels)))


def _kinds(recordings: Sequence[Recording]) -> dict[str, Kind]:
    """The arrays that have one cell a frame in at least half of the episodes that hold them."""
    kinds: dict[str, Kind] = {}
    votes: Counter[str] = Counter()
    for recording in recordings:
        length = recording.length
        for name, array in recording.arrays.items():
            kinds.setdefault(name, KINDS.get(array.form, "cells"))
            votes[name] += 1 if recording.has(name, length) else -1
    if lost := [name for name, kind in kinds.items() if kind == "camera" and votes[name] < 0]:
        warnings.warn(f"The cameras {lost} do not have one picture a frame, and are left out.", stacklevel=5)
    return {name: kind for name, kind in kinds.items() if votes[name] >= 0}


def _warn_of_bgr_robots(files: Sequence[SourceFile]) -> None:
    if robot := next(filter(None, (BGR_ROBOTS.search(file.path) for file in files)), None):
        warnings.warn(
            f"RoboMIND's {robot[0]} cameras recorded blue first, which is how its loader and this table give them. "
            "Pass swap_red_blue=False for true colours from its JPEGs, or True to keep these and not be warned.",
            stacklevel=5,
        )
