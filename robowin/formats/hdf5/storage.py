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

from robowin.errors import DatasetError, Message, Option, Problem, Remedy
from robowin.formats.base import OpenOptions
from robowin.formats.hdf5.arrays import Array, Form, Unread, holds_blobs
from robowin.formats.hdf5.layouts import Recording, may_be_frames
from robowin.formats.hdf5.reading import FrameRange, Hdf5Frames, open_hdf5
from robowin.io.files import SourceFile, hash_identity, is_local
from robowin.media.camera import CameraOptions
from robowin.media.images import ImageSource
from robowin.tables.arrow_types import from_numpy
from robowin.tables.column_builder import BATCH_BYTES, Piece, build_columns
from robowin.tables.columns import Column, Kind
from robowin.tables.damage import CELL_REMEDY, get_rows
from robowin.tables.keys import make_key_columns
from robowin.tables.pictures import is_camera, is_picture, list_sized_by_name
from robowin.windows import Episodes

KINDS: Mapping[Form, Kind] = {"numbers": "numeric", "pixels": "camera", "encoded": "camera"}
# These mean something of each frame, so an attribute must not pass for them.
FRAME_COLUMNS = ("timestamp", "index", "task_index", "episode_index", "frame_index")

# The folders of RoboMIND's robots whose cameras gave blue first, as OpenCV expects.
BGR_ROBOTS = re.compile(r"h5_(franka_[13]rgb|franka_fr3_dual|ur_1rgb)")

SPANS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class Hdf5Storage:
    """The `Storage` of HDF5 files, with a recording for each of the `episodes`. `unread` is what else they hold."""

    recordings: Sequence[Recording]
    episodes: Episodes
    keys: tuple[str, str]
    kinds: Mapping[str, Kind]
    camera_options: CameraOptions
    swap_red_blue: bool | None
    unread: Sequence[str] = ()

    format_name = "HDF5"
    metadata = None

    @property
    def files(self) -> Sequence[SourceFile]:
        return list(dict.fromkeys(recording.file for recording in self.recordings))

    @property
    def identity(self) -> str:
        versions = [(recording.file.identity, _get_location(recording)) for recording in self.recordings]
        # What comes from a JSON file may change while the HDF5 file does not.
        stated = [recording.constants for recording in self.recordings if recording.group.startswith("/traj_")]
        return hash_identity((versions, self.swap_red_blue, *stated))

    def verify(self, row: int) -> None:
        self.recordings[int(self.episodes.find_owners(row))].file.verify()

    def origin(self, row: int) -> tuple[str, str, int]:
        episode = int(self.episodes.find_owners(row))
        recording = self.recordings[episode]
        version = f"{recording.file.identity}:{recording.group}"
        return recording.file.path, version, recording.start + row - self.episodes.starts.item(episode)

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        stored = [name for name in names if name not in self.keys]
        if misfits := self.find_misfits(stored):
            raise DatasetError(*misfits)
        columns, uneven = self._load(stored)
        if uneven:
            raise DatasetError(*uneven)
        for name in filter(lambda name: self.kinds[name] == "camera", stored):
            columns[name] = self.camera_options.infer_camera(name, self._make_source(name))
        columns |= make_key_columns(self.episodes, *self.keys)
        return {name: columns[name] for name in names}

    def find_misfits(self, names: Sequence[str]) -> list[Problem]:
        """Find the episodes in which one of these columns is absent, or has not one cell a frame."""
        found = []
        for position, (recording, length) in enumerate(zip(self.recordings, self.episodes.lengths, strict=True)):
            for name in names:
                if name not in self.keys and not recording.has(name):
                    array = recording.arrays.get(name)
                    problem = f"has {array.length} cells for {length} frames" if array else "is absent"
                    found.append(self._make_problem(position, f"column {name!r} {problem}"))
        return found

    def find_damage(self) -> list[Problem]:
        """Find uneven cells and bad image headers, in a storage without misfits."""
        stored = [name for name in self.kinds if name not in self.keys]
        damage = self._load(stored)[1]
        for name in stored:
            if self.kinds[name] == "camera":
                source = self._make_source(name)
                damage += (source.allow_any_size() if self.camera_options.resize(name) else source).damage()
        return damage

    def _load(self, names: Sequence[str]) -> tuple[dict[str, Column], list[Problem]]:
        kinds = {name: self.kinds[name] for name in names if self.kinds[name] != "camera"}
        columns, problems = build_columns(self._stream, self.episodes.num_frames, kinds, {})
        return columns, [
            self._make_problem(position, problem.cause)
            for problem in problems
            for position in np.unique(self.episodes.find_owners(get_rows(problem)))
        ]

    def _stream(self, names: Sequence[str]) -> Iterator[Piece]:
        for file, own in groupby(self._join_spans(names), lambda span: span.recording.file):
            # Nothing is yielded while the file is open, as other threads may be waiting for h5py.
            while batch := list(islice(own, SPANS_AT_ONCE)):
                with open_hdf5(file) as root:
                    pieces = [_read_piece(root, names, span) for span in batch]
                yield from pieces

    def _join_spans(self, names: Sequence[str]) -> list["_Span"]:
        """Join neighbours in a flat file, so that a compressed chunk is not unpacked for each of them."""
        spans: list[_Span] = []
        for recording, start in zip(self.recordings, self.episodes.starts.tolist(), strict=True):
            if spans and recording.start and _continues(spans[-1], recording, names):
                spans[-1] = spans[-1]._replace(length=spans[-1].length + recording.length)
            else:
                spans.append(_Span(recording, start, recording.length))
        return spans

    def _make_source(self, name: str) -> ImageSource:
        frame_ranges = [self._make_frame_range(recording, name) for recording in self.recordings]
        frames = Hdf5Frames(frame_ranges, self.episodes)
        encoded = all(frame_range.form == "encoded" for frame_range in frame_ranges)
        is_remote = not all(map(is_local, self.files))
        return ImageSource(
            name, frames, frames, self.episodes, encoded, fetch_ahead=frames.prefetch if is_remote else None
        )

    def _make_frame_range(self, recording: Recording, name: str) -> FrameRange:
        array = recording.arrays[name]
        form: Form = "pixels" if holds_pixels(array) else "encoded"
        # OpenCV was handed red first where it expects blue, which exchanged the two in the images that it encoded.
        by_layout = form == "encoded" and recording.is_opencv_encoded and not BGR_ROBOTS.search(recording.file.path)
        swapped = by_layout if self.swap_red_blue is None else self.swap_red_blue
        return FrameRange(recording.file, array.path, form, swapped, array.start)

    def _make_problem(self, position: int, cause: str) -> Problem:
        return Problem(self.recordings[position].file.path, (self.episodes.ids.item(position),), cause, CELL_REMEDY)


def choose_arrays(recordings: Sequence[Recording]) -> tuple[dict[str, Array], list[Unread]]:
    """Choose the arrays that fit the frames in at least half of the episodes that hold them.

    Return an example of each by name, and descriptions of the rest.
    """
    holders = defaultdict(list)
    for recording in [recording for recording in recordings if recording.length] or recordings:
        for name in recording.arrays:
            holders[name].append(recording)
    chosen = {}
    unread = []
    for name, own in holders.items():
        misfits = [recording for recording in own if not recording.has(name)]
        if misfits and all(recording.arrays[name].length == 1 for recording in own):
            holds_frames = KINDS.get(own[0].arrays[name].form) == "camera"
            unread.append(Unread(f"the array {name!r}, which has one row an episode", holds_frames))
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
    """Choose the attributes that can be columns. Return an array with no value yet for each, and the rest."""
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
    """Add a recording's values of `constants` to its arrays. A text that it lacks is empty."""
    own = {name: array._replace(value=recording.constants.get(name, "")) for name, array in constants.items()}
    return replace(recording, arrays={**recording.arrays, **own}) if own else recording


def choose_kinds(arrays: Mapping[str, Array], keys: Sequence[str], options: OpenOptions) -> dict[str, Kind]:
    """Choose the columns asked for. Pictures that are stored as plain numbers become cameras by `is_camera`."""
    camera_options = options.camera_options
    named = {*options.cameras, *list_sized_by_name(camera_options)}
    kinds = {name: KINDS.get(array.form, "cells") for name, array in arrays.items()}
    for name, array in arrays.items():
        if name in named and not _can_be_camera(array):
            complaint = f" names {name!r}, whose cells are {array.dtype} {list(array.cell)}. "
            advice = "Name pictures, [H, W], [H, W, C] or [C, H, W], or encoded images."
            raise ValueError(Message(Option("cameras"), " or ", Option("image_size"), complaint, advice))
        is_wanted = array.form == "numbers" and (options.columns is None or name in options.columns)
        if name in named or (is_wanted and is_camera(name, array.cell, camera_options, (), array.dtype == np.uint8)):
            kinds[name] = "camera"
    key_kinds: dict[str, Kind] = dict.fromkeys(keys, "numeric")
    chosen = key_kinds | options.choose_columns(key_kinds | kinds) | key_kinds
    # Bytes may yet be asked for as a camera.
    has_blobs = any(kinds[name] == "cells" and _can_be_camera(array) for name, array in arrays.items())
    if "camera" not in kinds.values() and ((camera_options.image_size and not has_blobs) or options.swap_red_blue):
        argument = Option("swap_red_blue" if options.swap_red_blue else "image_size")
        advice = Remedy(Message("name one in ", Option("cameras")), "leave the argument out")
        raise ValueError(Message(argument, f" needs a camera, and none is among {list(kinds)}. ", advice))
    return chosen


def holds_pixels(array: Array) -> bool:
    """Tell whether each cell could be a raw frame."""
    return array.dtype.kind in "biuf" and (len(array.cell) == 2 or is_picture(array.cell))


def _can_be_camera(array: Array) -> bool:
    return array.length is not None and (holds_pixels(array) or holds_blobs(array.cell, array.dtype))


def _get_location(recording: Recording) -> str | int:
    return recording.start or recording.group


class _Span(NamedTuple):
    """The table's `length` rows from `start`, which begin with `recording` and are read together."""

    recording: Recording
    start: int
    length: int


def _continues(span: _Span, recording: Recording, names: Sequence[str]) -> bool:
    """Tell whether the rows of `recording` follow those of `span` in each array, and the span has room."""
    if recording.file != span.recording.file:
        return False
    arrays = [(span.recording.arrays[name], recording.arrays[name]) for name in names]
    row_bytes = sum(math.prod(own.cell) * own.dtype.itemsize for _, own in arrays)
    is_next = all(own.length is None or own.start == first.start + span.length for first, own in arrays)
    return is_next and span.length * row_bytes < BATCH_BYTES


def _read_piece(root: h5py.File, names: Sequence[str], span: _Span) -> Piece:
    arrays = [_as_arrow(root, span.recording.arrays[name], span.length) for name in names]
    return Piece(np.arange(span.start, span.start + span.length), pa.record_batch(arrays, names))


def _as_arrow(root: h5py.File, array: Array, length: int) -> pa.Array:
    values = array.read(root, length)
    if values.dtype.kind in "biuf":
        return from_numpy(values)
    if array.form == "text":
        return _as_text(pa.array(values.tolist()))
    return pa.array([_to_python(cell) for cell in values])


def _as_text(cells: pa.Array) -> pa.Array:
    """Cast bytes to text if they are UTF-8, as HDF5 has one type for both."""
    try:
        return cells.cast(pa.list_(pa.string()) if pa.types.is_list(cells.type) else pa.string())
    except pa.ArrowException:
        return cells


def _to_python(cell: Any) -> Any:
    if cell.dtype.names:
        return {name: np.asarray(cell[name]).tolist() for name in cell.dtype.names}
    return cell.tobytes() if cell.dtype == np.uint8 else cell.tolist()
