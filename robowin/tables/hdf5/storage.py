"""The columns of a table of HDF5 episodes."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import xxhash

from robowin.errors import Damage, DatasetError
from robowin.media.camera import Camera, CameraOptions
from robowin.media.image_source import ImageSource
from robowin.tables.arrow.building import BATCH_BYTES, Piece, build_columns
from robowin.tables.arrow.kinds import from_numpy
from robowin.tables.columns import Column, Kind
from robowin.tables.flawed import CELL_REMEDY
from robowin.tables.hdf5.arrays import Array, Form
from robowin.tables.hdf5.columns import holds_pixels
from robowin.tables.hdf5.frames import Hdf5Frames, Stretch
from robowin.tables.hdf5.handles import opened
from robowin.tables.hdf5.layouts import Recording
from robowin.tables.keys import key_columns
from robowin.windows.episodes import Episodes

SPANS_AT_ONCE = 16
LABEL_PATH = re.compile(r"segmentation|mask|(?<![a-z])seg(?![a-z])", re.IGNORECASE)


class _Span(NamedTuple):
    """The table's `length` rows from `start`, which begin with `recording` and are read together."""

    recording: Recording
    start: int
    length: int


@dataclass(frozen=True, eq=False)
class Hdf5Storage:
    """There is a recording for each of the `episodes`. `unread` describes what else the files hold."""

    recordings: Sequence[Recording]
    episodes: Episodes
    keys: tuple[str, str]
    kinds: Mapping[str, Kind]
    cameras: CameraOptions
    swap_red_blue: bool | None
    unread: Sequence[str] = ()

    @property
    def identity(self) -> str:
        versions = [(recording.file.identity, _place(recording)) for recording in self.recordings]
        # What comes from a JSON file may change while the HDF5 file does not.
        stated = [recording.constants for recording in self.recordings if recording.group.startswith("/traj_")]
        return xxhash.xxh3_128_hexdigest(ascii((versions, self.swap_red_blue, *stated)).encode())

    def verify(self, row: int) -> None:
        self.recordings[int(self.episodes.owning(row))].file.verify()

    def origin(self, row: int) -> tuple[str, str, int]:
        episode = int(self.episodes.owning(row))
        recording = self.recordings[episode]
        version = f"{recording.file.identity}:{recording.group}"
        return recording.file.path, version, recording.start + row - self.episodes.starts.item(episode)

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        stored = [name for name in names if name not in self.keys]
        if misfits := self.misfits(stored):
            raise DatasetError(*misfits)
        columns, uneven = self._load(stored)
        if uneven:
            raise DatasetError(*uneven)
        for name in filter(lambda name: self.kinds[name] == "camera", stored):
            columns[name] = self._camera(name)
        columns |= key_columns(self.episodes, *self.keys)
        return {name: columns[name] for name in names}

    def misfits(self, names: Sequence[str]) -> list[Damage]:
        """The episodes in which one of these columns is absent, or has not one cell a frame."""
        found = []
        for position, (recording, length) in enumerate(zip(self.recordings, self.episodes.lengths, strict=True)):
            for name in names:
                if name not in self.keys and not recording.has(name):
                    array = recording.arrays.get(name)
                    problem = f"has {array.length} cells for {length} frames" if array else "is absent"
                    found.append(self._damaged(position, f"column {name!r} {problem}"))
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
        for file, own in groupby(self._spans(names), lambda span: span.recording.file):
            # Nothing is yielded while the file is open, as other threads may be waiting for their turn.
            while some := list(islice(own, SPANS_AT_ONCE)):
                with opened(file) as root:
                    pieces = [_piece(root, names, span) for span in some]
                yield from pieces

    def _spans(self, names: Sequence[str]) -> list[_Span]:
        """Neighbours in a flat file are joined, so that a compressed chunk is not unpacked for each of them."""
        spans: list[_Span] = []
        for recording, start in zip(self.recordings, self.episodes.starts.tolist(), strict=True):
            if spans and recording.start and _continues(spans[-1], recording, names):
                spans[-1] = spans[-1]._replace(length=spans[-1].length + recording.length)
            else:
                spans.append(_Span(recording, start, recording.length))
        return spans

    def _camera(self, name: str) -> Camera:
        source = self._source(name)
        resize = self.cameras.resize(name)
        if resize and LABEL_PATH.search(name) and source.layout.shape[0] == 1:
            # A blend of two labels would be a third, so each pixel copies the nearest one.
            return self.cameras.camera(name, source, adjustments=[replace(resize, depth=True)])
        return source.camera(self.cameras)

    def _source(self, name: str) -> ImageSource:
        stretches = [self._stretch(recording, name) for recording in self.recordings]
        frames = Hdf5Frames(stretches, self.episodes)
        encoded = all(stretch.form == "encoded" for stretch in stretches)
        return ImageSource(name, frames, frames, self.episodes, encoded)

    def _stretch(self, recording: Recording, name: str) -> Stretch:
        array = recording.arrays[name]
        form: Form = "pixels" if holds_pixels(array) else "encoded"
        # ALOHA's and RoboMIND's loaders use what OpenCV decodes, which is blue first, as it comes.
        by_layout = form == "encoded" and recording.is_opencv_encoded
        swapped = by_layout if self.swap_red_blue is None else self.swap_red_blue
        return Stretch(recording.file, array.path, form, swapped, array.start)

    def _damaged(self, position: int, cause: str) -> Damage:
        return Damage(self.recordings[position].file.path, (self.episodes.ids.item(position),), cause, CELL_REMEDY)


def _place(recording: Recording) -> str | int:
    return recording.start or recording.group


def _continues(span: _Span, recording: Recording, names: Sequence[str]) -> bool:
    """Whether the rows of `recording` follow those of `span` in each array, and the span has room."""
    if recording.file != span.recording.file:
        return False
    arrays = [(span.recording.arrays[name], recording.arrays[name]) for name in names]
    row_bytes = sum(math.prod(own.cell) * own.dtype.itemsize for _, own in arrays)
    is_next = all(own.length is None or own.start == first.start + span.length for first, own in arrays)
    return is_next and span.length * row_bytes < BATCH_BYTES


def _piece(root: h5py.File, names: Sequence[str], span: _Span) -> Piece:
    arrays = [_as_arrow(root, span.recording.arrays[name], span.length) for name in names]
    return Piece(np.arange(span.start, span.start + span.length), pa.record_batch(arrays, names))


def _as_arrow(root: h5py.File, array: Array, length: int) -> pa.Array:
    values = array.read(root, length)
    if values.dtype.kind in "biuf":
        return from_numpy(values)
    if array.form == "text":
        return _as_text(pa.array(values.tolist()))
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
