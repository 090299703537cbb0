"""The columns of a table of HDF5 episodes."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import xxhash

from robowin.errors import DatasetError, Problem
from robowin.formats.base import OpenOptions
from robowin.formats.hdf5.arrays import CALIBRATION_PATH, CAMERA_PATH, Array, Form, Unread, holds_blobs
from robowin.formats.hdf5.layouts import Recording, may_be_frames
from robowin.formats.hdf5.reading import Hdf5Frames, Stretch, opened
from robowin.io.files import LocalFile, SourceFile
from robowin.media.camera import Camera, CameraOptions
from robowin.media.images import ImageSource
from robowin.tables.arrow_types import from_numpy, is_picture
from robowin.tables.column_builder import BATCH_BYTES, Piece, build_columns
from robowin.tables.columns import Column, Kind
from robowin.tables.damage import CELL_REMEDY, get_rows
from robowin.tables.keys import key_columns
from robowin.windows import Episodes

KINDS: Mapping[Form, Kind] = {"numbers": "numeric", "pixels": "camera", "encoded": "camera"}
# These mean something of each frame, so an attribute must not pass for them.
FRAME_COLUMNS = ("timestamp", "index", "task_index", "episode_index", "frame_index")
# Smaller arrays that are shaped like a picture are more often poses or keypoints.
MIN_UNNAMED_SIDE = 16

SPANS_AT_ONCE = 16
LABEL_PATH = re.compile(r"segmentation|mask|(?<![a-z])seg(?![a-z])", re.IGNORECASE)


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


def choose_kinds(arrays: Mapping[str, Array], keys: Sequence[str], options: OpenOptions) -> dict[str, Kind]:
    """The columns asked for. Pictures that are stored as plain numbers become cameras if the options need that."""
    size = options.camera_options.image_size
    sizes_all = size is not None and not isinstance(size, Mapping)
    named = {*options.cameras, *(size if isinstance(size, Mapping) else ())}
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
    chosen = key_kinds | options.choose_columns(key_kinds | kinds) | key_kinds
    numeric = [name for name in arrays if sizes_all and chosen.get(name) == "numeric"]
    if stacks := [name for name in numeric if _is_stack(name, arrays[name])]:
        raise ValueError(
            f"image_size cannot resize {stacks}, which hold several pictures a frame. "
            "Give image_size by camera, or leave them out with columns=."
        )
    # Bytes may yet be asked for as a camera.
    blobs = [name for name, array in arrays.items() if kinds[name] == "cells" and _can_be_camera(array)]
    if "camera" not in kinds.values() and ((sizes_all and not blobs) or options.swap_red_blue):
        raise ValueError(
            f"{'swap_red_blue' if options.swap_red_blue else 'image_size'} needs a camera, and none is among "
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
    camera_options: CameraOptions
    swap_red_blue: bool | None
    unread: Sequence[str] = ()

    format_name = "HDF5"
    description = None

    @property
    def files(self) -> Sequence[SourceFile]:
        return list(dict.fromkeys(recording.file for recording in self.recordings))

    @property
    def identity(self) -> str:
        versions = [(recording.file.identity, _place(recording)) for recording in self.recordings]
        # What comes from a JSON file may change while the HDF5 file does not.
        stated = [recording.constants for recording in self.recordings if recording.group.startswith("/traj_")]
        return xxhash.xxh3_128_hexdigest(ascii((versions, self.swap_red_blue, *stated)).encode())

    def verify(self, row: int) -> None:
        self.recordings[int(self.episodes.find_owners(row))].file.verify()

    def origin(self, row: int) -> tuple[str, str, int]:
        episode = int(self.episodes.find_owners(row))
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

    def misfits(self, names: Sequence[str]) -> list[Problem]:
        """The episodes in which one of these columns is absent, or has not one cell a frame."""
        found = []
        for position, (recording, length) in enumerate(zip(self.recordings, self.episodes.lengths, strict=True)):
            for name in names:
                if name not in self.keys and not recording.has(name):
                    array = recording.arrays.get(name)
                    problem = f"has {array.length} cells for {length} frames" if array else "is absent"
                    found.append(self._damaged(position, f"column {name!r} {problem}"))
        return found

    def damage(self) -> list[Problem]:
        """Uneven cells and bad image headers, in a storage without `misfits`."""
        stored = [name for name in self.kinds if name not in self.keys]
        sources = [self._source(name) for name in stored if self.kinds[name] == "camera"]
        return self._load(stored)[1] + [found for source in sources for found in source.damage()]

    def _load(self, names: Sequence[str]) -> tuple[dict[str, Column], list[Problem]]:
        kinds = {name: self.kinds[name] for name in names if self.kinds[name] != "camera"}
        columns, problems = build_columns(self._stream, self.episodes.num_frames, kinds, {})
        return columns, [
            self._damaged(position, problem.cause)
            for problem in problems
            for position in np.unique(self.episodes.find_owners(get_rows(problem)))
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
        resize = self.camera_options.resize(name)
        if resize and LABEL_PATH.search(name) and source.layout.shape[0] == 1:
            # A blend of two labels would be a third, so each pixel copies the nearest one.
            return self.camera_options.camera(name, source, adjustments=[replace(resize, depth=True)])
        return source.camera(self.camera_options)

    def _source(self, name: str) -> ImageSource:
        stretches = [self._stretch(recording, name) for recording in self.recordings]
        frames = Hdf5Frames(stretches, self.episodes)
        encoded = all(stretch.form == "encoded" for stretch in stretches)
        is_remote = any(not isinstance(stretch.file, LocalFile) for stretch in frames.stretches)
        return ImageSource(
            name, frames, frames, self.episodes, encoded, fetch_ahead=frames.prefetch if is_remote else None
        )

    def _stretch(self, recording: Recording, name: str) -> Stretch:
        array = recording.arrays[name]
        form: Form = "pixels" if holds_pixels(array) else "encoded"
        # ALOHA's and RoboMIND's loaders use what OpenCV decodes, which is blue first, as it comes.
        by_layout = form == "encoded" and recording.is_opencv_encoded
        swapped = by_layout if self.swap_red_blue is None else self.swap_red_blue
        return Stretch(recording.file, array.path, form, swapped, array.start)

    def _damaged(self, position: int, cause: str) -> Problem:
        return Problem(self.recordings[position].file.path, (self.episodes.ids.item(position),), cause, CELL_REMEDY)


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
