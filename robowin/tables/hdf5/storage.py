"""The columns of a table of HDF5 episodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import xxhash

from robowin.errors import Damage, DatasetError
from robowin.media.camera import CameraOptions
from robowin.media.image_source import ImageSource
from robowin.tables.arrow.building import Piece, build_columns
from robowin.tables.arrow.kinds import from_numpy
from robowin.tables.columns import Column, Kind
from robowin.tables.flawed import CELL_REMEDY
from robowin.tables.hdf5.frames import Hdf5Frames, Stretch
from robowin.tables.hdf5.handles import opened
from robowin.tables.hdf5.survey import Form, Recording
from robowin.tables.keys import key_columns
from robowin.windows.episodes import Episodes

RECORDINGS_AT_ONCE = 16
KEY_REMEDY = "Pass its arrays to open_table as a dict, or pass None for that key to ignore it."


@dataclass(frozen=True, eq=False)
class Hdf5Storage:
    """There is a recording for each of the `episodes`."""

    recordings: Sequence[Recording]
    episodes: Episodes
    keys: tuple[str, str]
    kinds: Mapping[str, Kind]
    cameras: CameraOptions
    swap_red_blue: bool | None

    @property
    def identity(self) -> str:
        versions = [(recording.file.identity, recording.group) for recording in self.recordings]
        return xxhash.xxh3_128_hexdigest(ascii((versions, self.swap_red_blue)).encode())

    def verify(self, row: int) -> None:
        self.recordings[int(self.episodes.owning(row))].file.verify()

    def origin(self, row: int) -> tuple[str, str, int]:
        episode = int(self.episodes.owning(row))
        file, group = self.recordings[episode].file, self.recordings[episode].group
        return file.path, f"{file.identity}:{group}", row - self.episodes.starts.item(episode)

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        stored = [name for name in names if name not in self.keys]
        if misfits := self.misfits(stored):
            raise DatasetError(*misfits)
        columns, uneven = self._load(stored)
        if uneven:
            raise DatasetError(*uneven)
        for name in filter(lambda name: self.kinds[name] == "camera", stored):
            columns[name] = self.cameras.camera(name, self._source(name), is_depth="depth" in name)
        columns |= key_columns(self.episodes, *self.keys)
        return {name: columns[name] for name in names}

    def misfits(self, names: Sequence[str]) -> list[Damage]:
        """The episodes in which one of these columns is absent, or has not one cell a frame."""
        found = []
        for position, (recording, length) in enumerate(zip(self.recordings, self.episodes.lengths, strict=True)):
            for name in names:
                if name not in self.keys and not recording.has(name, length):
                    array = recording.arrays.get(name)
                    problem = f"has {array.length} cells for {length} frames" if array else "is absent"
                    found.append(self._damaged(position, f"column {name!r} {problem}"))
        return found

    def contradictions(self, group_key: str | None, order_key: str | None) -> list[Damage]:
        """The recordings whose own arrays under these names show that they are not one unbroken episode."""
        found = []
        for position, recording in enumerate(self.recordings):
            for key, rise, fault in ((group_key, 0, "names several episodes"), (order_key, 1, "does not rise by one")):
                if key and key in recording.arrays and not _rises_by(recording, key, rise):
                    cause = f"it is read as one episode in stored order, but its {key!r} {fault}"
                    found.append(replace(self._damaged(position, cause), remedy=KEY_REMEDY))
        return found

    def damage(self) -> list[Damage]:
        """Uneven cells and bad image headers, in a storage without `misfits`."""
        stored = [name for name in self.kinds if name not in self.keys]
        sources = [self._source(name) for name in stored if self.kinds[name] == "camera"]
        return self._load(stored)[1] + [found for source in sources for found in source.damage()]

    def _load(self, names: Sequence[str]) -> tuple[dict[str, Column], list[Damage]]:
        kinds = {name: self.kinds[name] for name in names if self.kinds[name] != "camera"}
        columns, faults = build_columns(self._stream, self.episodes.num_frames, kinds, {})
        return columns, [
            self._damaged(position, f"column {name!r} {problem}")
            for name, rows, problem in faults
            for position in np.unique(self.episodes.owning(rows))
        ]

    def _stream(self, names: Sequence[str]) -> Iterator[Piece]:
        spans = zip(self.recordings, self.episodes.starts, self.episodes.lengths, strict=True)
        for file, own in groupby(spans, lambda span: span[0].file):
            # Nothing is yielded while the file is open, as other threads may be waiting for their turn.
            while some := list(islice(own, RECORDINGS_AT_ONCE)):
                with opened(file) as root:
                    pieces = [_piece(root, names, *span) for span in some]
                yield from pieces

    def _source(self, name: str) -> ImageSource:
        stretches = [self._stretch(recording, name) for recording in self.recordings]
        frames = Hdf5Frames(stretches, self.episodes)
        encoded = all(stretch.form == "encoded" for stretch in stretches)
        return ImageSource(name, frames, frames, self.episodes, encoded)

    def _stretch(self, recording: Recording, name: str) -> Stretch:
        form: Form = "pixels" if recording.arrays[name].form == "pixels" else "encoded"
        # ALOHA's and RoboMIND's loaders use what OpenCV decodes, which is blue first, as it comes.
        by_layout = form == "encoded" and not recording.group
        swapped = by_layout if self.swap_red_blue is None else self.swap_red_blue
        return Stretch(recording.file, f"{recording.group}/{name}", form, swapped)

    def _damaged(self, position: int, cause: str) -> Damage:
        return Damage(self.recordings[position].file.path, (self.episodes.ids.item(position),), cause, CELL_REMEDY)


def _piece(root: h5py.File, names: Sequence[str], recording: Recording, start: int, length: int) -> Piece:
    arrays = [_as_arrow(root[f"{recording.group}/{name}"], length) for name in names]
    return Piece(np.arange(start, start + length), pa.record_batch(arrays, names))


def _rises_by(recording: Recording, name: str, rise: int) -> bool:
    with opened(recording.file) as root:
        values = np.ravel(root[f"{recording.group}/{name}"][()])
    return bool(np.all(values[1:] == (values[:-1] + rise if values.dtype.kind in "iuf" else values[:-1])))


def _as_arrow(dataset: h5py.Dataset, length: int) -> pa.Array:
    values = np.asarray(dataset[()])
    if values.dtype.kind in "biuf":
        return from_numpy(values)
    if h5py.check_string_dtype(dataset.dtype):
        cells = np.broadcast_to(values, (length, *values.shape[1:])).tolist()
        return _as_text(pa.array(cells))
    return pa.array([_plain(cell) for cell in values])


def _as_text(cells: pa.Array) -> pa.Array:
    """HDF5 has one type for text and for bytes."""
    try:
        return cells.cast(pa.list_(pa.string()) if pa.types.is_list(cells.type) else pa.string())
    except pa.ArrowException:
        return cells


def _plain(cell: Any) -> Any:
    if cell.dtype.names:
        return {name: np.asarray(cell[name]).tolist() for name in cell.dtype.names}
    return cell.tobytes() if cell.dtype == np.uint8 else cell.tolist()
