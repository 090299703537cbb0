"""From HDF5 files to a table: numbering their episodes, and choosing their columns."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from robowin.errors import DatasetError, Message, Option, Problem, Remedy, abridge
from robowin.formats.base import Format, OpenOptions
from robowin.formats.discovery import Source
from robowin.formats.signatures import HDF5
from robowin.tables.damage import find_undamaged
from robowin.tables.table import Table
from robowin.windows import Episodes

if TYPE_CHECKING:
    from robowin.formats.hdf5.arrays import Unread
    from robowin.formats.hdf5.layouts import Recording
    from robowin.formats.hdf5.storage import Hdf5Storage


class Hdf5Format(Format):
    """Episodes in HDF5 files. Opening reads the structure of every file, and only then is h5py imported."""

    name = "HDF5 files"
    takes = ("group_key", "order_key", "swap_red_blue")
    finds_all_damage = True

    def __init__(self, source: Source, options: OpenOptions) -> None:
        from robowin.formats.hdf5.layouts import LAYOUT_REMEDY, find_recordings

        super().__init__(source, options)
        files = list(source.table_files.values())
        found = [each for file in files for each in find_recordings(file, options.group_key, options.order_key)]
        problems = [recording.problem for recording in found if recording.problem]
        if all(recording.problem and recording.problem.remedy == LAYOUT_REMEDY for recording in found):
            # A layout that we do not read is no damage.
            raise DatasetError(problems[0].message)
        if not any(recording.arrays for recording in found):
            raise DatasetError(*(problems or [Problem(files[0].path, (), "its episodes hold no arrays", "")]))
        self._found = found
        self._recordings = dict(sorted(zip(_choose_ids(found), found, strict=True)))
        ids = list(self._recordings)
        self.ids = np.array(ids, object if isinstance(ids[0], str) else np.int64)

    @staticmethod
    def detect(source: Source) -> bool:
        return source.table_format == HDF5

    def index(self, ids: NDArray[Any]) -> list[Problem]:
        from robowin.formats.hdf5.storage import add_constants, choose_arrays, choose_constants, choose_kinds

        chosen = {id_: self._recordings[id_] for id_ in ids.tolist()}
        readable = [recording for recording in chosen.values() if recording.length and not recording.problem]
        arrays, unread = choose_arrays(self._found)
        self._keys = self.options.name_keys(arrays)
        constants, unread_constants = choose_constants(readable, {*arrays, *self._keys})
        unread += [*unread_constants, *(each for recording in self._found for each in recording.unread)]
        _warn_of_unread(unread, self.options, {*arrays, *constants, *self._keys})
        self._unread = tuple(dict.fromkeys(each.description for each in unread))
        self._kinds = choose_kinds(arrays | constants, self._keys, self.options)
        if ids.dtype == object:
            self._kinds[self._keys[0]] = "cells"
        rates = {recording.fps for recording in readable}
        self._fps = rates.pop() if len(rates) == 1 else None
        self._recordings = {id_: add_constants(recording, constants) for id_, recording in chosen.items()}
        return [replace(each.problem, episodes=(id_,)) for id_, each in chosen.items() if each.problem]

    def open(self, ids: NDArray[Any]) -> Table:
        storage = self._make_storage(ids)
        return Table(storage.episodes, storage, self._fps, *self._keys)

    def damage(self, table: Table) -> list[Problem]:
        ids = table.episodes.ids
        misfits = self._make_storage(ids).find_misfits(list(self._kinds))
        return misfits + self._make_storage(ids[find_undamaged(ids, misfits)]).find_damage()

    def _make_storage(self, ids: NDArray[Any]) -> "Hdf5Storage":
        from robowin.formats.hdf5.storage import Hdf5Storage

        filled = [id_ for id_ in ids.tolist() if self._recordings[id_].length]
        recordings = [self._recordings[id_] for id_ in filled]
        lengths = [recording.length for recording in recordings]
        first_steps = np.array([recording.first_step for recording in recordings], np.int64)
        episodes = Episodes.packed(np.array(filled, ids.dtype), lengths, first_steps)
        options = self.options
        return Hdf5Storage(
            recordings, episodes, self._keys, self._kinds, options.camera_options, options.swap_red_blue, self._unread
        )


def _choose_ids(recordings: Sequence["Recording"]) -> list[Any]:
    """Take the numbers in labels such as `episode_12`, or the stored ids. Unless each has its own, their positions."""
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


def _warn_of_unread(unread: Sequence["Unread"], options: OpenOptions, columns: set[str]) -> None:
    lost = list(dict.fromkeys(each.description for each in unread if each.may_be_frames))
    if lost and (options.columns is None or not columns.issuperset(options.columns)):
        advice = Remedy(Message("list the others in ", Option("columns"), " to not be warned"))
        warnings.warn(Message(f"These are left out: {abridge(lost, separator='; ')}. ", advice), stacklevel=5)
