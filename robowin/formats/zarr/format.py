"""A replay buffer as a `Format`: finding its arrays `data/<column>`, its `meta/episode_ends` and its videos."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from robowin.errors import SKIP, DatasetError, Message, Problem, Remedy, abridge
from robowin.formats.base import GROUP_KEY, ORDER_KEY, Format, OpenOptions
from robowin.formats.discovery import Source, drop_hidden, numeric_order
from robowin.formats.episode_storage import StoredEpisode
from robowin.formats.signatures import ZARR_NAMES
from robowin.formats.zarr.arrays import ARRAY_METADATA_NAMES, Store, ZarrArray, open_array
from robowin.formats.zarr.cameras import measure_picture
from robowin.formats.zarr.codecs import Unsupported
from robowin.formats.zarr.storage import Videos, ZarrStorage, check_stored
from robowin.io.files import Folder, LocalFolder, hash_identity
from robowin.io.locations import DATA_SUFFIXES
from robowin.tables.columns import Kind
from robowin.tables.damage import CELL_REMEDY
from robowin.tables.pictures import MIN_SIDE, MIN_UNNAMED_SIDE, is_camera, is_picture
from robowin.tables.table import Table
from robowin.types import Ints

EPISODE_ENDS = "meta/episode_ends"
EPISODE_ENDS_NAMES = tuple(f"{EPISODE_ENDS}/{name}" for name in ARRAY_METADATA_NAMES)
REAL_ROBOT_STORE = "replay_buffer.zarr"
VIDEO_NAME = re.compile(r"videos/(\d{1,18})/(\w+)\.mp4")
# Absent chunks stand for a fill value, so a few bytes of metadata could claim any number of frames.
MAX_ABSENT_FRAMES = 1 << 22


class ZarrFormat(Format):
    """Opening reads each array's metadata, and the episodes' ends."""

    name = "Zarr stores"

    def __init__(self, source: Source, options: OpenOptions) -> None:
        super().__init__(source, options)
        folder, names = _list_files(source)
        root = _find_root(folder, names)
        self._store = Store(folder, (name for name in names if name.startswith((f"{root}data/", f"{root}meta/"))))
        self._path = f"{folder.path}/{root}".removesuffix("/")
        self._arrays: dict[str, ZarrArray] = {}
        self._refusals: dict[str, str] = {}
        self._unread: list[str] = []
        metadata_names = [name for name in self._store.names if name.rpartition("/")[2] in ARRAY_METADATA_NAMES]
        metadata_files = self._store.pin(metadata_names)
        ends_array = self._open_arrays(root, metadata_names)
        self._ends = _read_ends(ends_array)
        self._starts = np.append(0, self._ends)[:-1]
        self._num_frames = int(self._ends.max(initial=0))
        self._check_lengths()
        # These files change when an episode is added or dropped. The last is verified on every read.
        version_files = [*metadata_files, *ends_array.pin_chunks(ends_array.find_chunks(0, len(ends_array)))]
        self._version_file = version_files[-1]
        self._videos = _find_videos(folder, names, root, self._arrays)
        versions = (self._store.version or "", self._videos.store.version or "")
        self._identity = hash_identity([*versions, *(file.identity for file in version_files)])
        self._fps = self._measure_fps() if self._videos.names else None
        self._kinds = self._choose_kinds()
        self.ids = np.arange(len(self._ends))

    @staticmethod
    def detect(source: Source) -> bool:
        names = source.archive.names("") if source.archive else source.names
        if not any(name.endswith(ZARR_NAMES) for name in names):
            return False
        # A store that merely lies among Parquet or HDF5 files is not what was meant.
        is_store = any(name in ZARR_NAMES for name in names)
        return is_store or not any(name.lower().endswith(DATA_SUFFIXES) for name in drop_hidden(names))

    def index(self, ids: Ints) -> list[Problem]:
        problems = []
        for name in self.options.choose_columns({**self._kinds, GROUP_KEY: "numeric", ORDER_KEY: "numeric"}):
            if name in self._videos.names:
                filled = ids[self._ends[ids] > self._starts[ids]].tolist()
                if absent := tuple(id_ for id_ in filled if id_ not in self._videos.names[name]):
                    problems.append(Problem(self._path, absent, f"the video of {name!r} is absent", CELL_REMEDY))
            elif name in self._arrays and len(array := self._arrays[name]) != self._num_frames:
                cause = f"the array has {len(array)} rows, and {EPISODE_ENDS} counts {self._num_frames}"
                if len(array) > self._num_frames:
                    remedy = Remedy("repair the store", Message("pass ", SKIP, " to ignore the rows at its end"))
                    problems.append(Problem(array.path, (), cause, remedy))
                elif cut := tuple(ids[self._ends[ids] > len(array)].tolist()):
                    problems.append(Problem(array.path, cut, cause, CELL_REMEDY))
        return problems

    def open(self, ids: Ints) -> Table:
        extents = zip(ids.tolist(), self._starts[ids].tolist(), self._ends[ids].tolist(), strict=True)
        episodes = [StoredEpisode(id_, self._version_file, end - start, start) for id_, start, end in extents]
        return ZarrStorage.make_table(
            episodes,
            self._kinds,
            self.options,
            self._fps,
            unread=tuple(self._unread),
            path=self._path,
            store_identity=self._identity,
            arrays=self._arrays,
            refusals=self._refusals,
            videos=self._videos,
            fps_of_rows=self._fps,
        )

    def _open_arrays(self, root: str, metadata_names: Sequence[str]) -> ZarrArray:
        """Sort the arrays into columns, refusals and the unread, and return that of the episodes' ends."""
        ends = None
        for metadata_name in metadata_names:
            place = posixpath.dirname(metadata_name).removeprefix(root)
            name = place.removeprefix("data/")
            is_column = place.startswith("data/") and name not in (GROUP_KEY, ORDER_KEY)
            try:
                array = open_array(self._store, metadata_name)
            except Unsupported as error:
                refusal = f"The array {self._path}/{place} {error}."
                if place == EPISODE_ENDS:
                    raise DatasetError(refusal) from None
                if is_column:
                    self._refusals[name] = refusal
                else:
                    self._unread.append(f"the array {place!r}")
                continue
            if array is None:
                continue
            if place == EPISODE_ENDS:
                ends = array
            elif is_column:
                self._arrays[name] = array
            else:
                self._unread.append(f"the array {place!r}")
        if ends is None:
            raise DatasetError(f"{self._path}/{EPISODE_ENDS} is not a list of the rows at which episodes end.")
        return ends

    def _check_lengths(self) -> None:
        """Refuse arrays that are far from one row a frame, and a number of frames that no array bears out."""
        held = max((len(array) - array.count_absent_rows() for array in self._arrays.values()), default=0)
        if self._num_frames > held + MAX_ABSENT_FRAMES:
            counts = f"{self._num_frames:,} frames, and no readable array in the store holds more than {held:,}"
            raise DatasetError(f"{self._path}/{EPISODE_ENDS} claims {counts}.")
        # An interrupted writer leaves all arrays alike, or some an episode apart. Others have a rate of their own.
        if len({len(array) for array in self._arrays.values()}) == 1:
            return
        for name, array in list(self._arrays.items()):
            if 3 * abs(len(array) - self._num_frames) > self._num_frames:
                del self._arrays[name]
                self._refusals[name] = f"The array {array.path} has {len(array)} rows for {self._num_frames} frames."

    def _choose_kinds(self) -> dict[str, Kind]:
        kinds: dict[str, Kind] = dict.fromkeys(self._refusals, "cells")
        for name, array in self._arrays.items():
            is_wanted = self.options.columns is None or name in self.options.columns
            if array.dtype.kind not in "biuf":
                kinds[name] = "cells"
            elif _holds_pictures(array):
                kinds[name] = "camera"
            else:
                is_uint8 = array.dtype == np.uint8
                options = self.options.camera_options
                is_named = is_wanted and is_camera(name, array.shape[1:], options, self.options.cameras, is_uint8)
                kinds[name] = "camera" if is_named else "numeric"
        kinds |= dict.fromkeys(self._videos.names, "camera")
        return {name: kinds[name] for name in sorted(kinds, key=numeric_order)}

    def _measure_fps(self) -> float | None:
        """Find the rate of the first readable episode's `timestamp`, if that rises evenly."""
        array = self._arrays.get("timestamp")
        if array is None or array.dtype.kind != "f" or array.row_bytes != array.dtype.itemsize:
            return None
        for start, end in zip(self._starts.tolist(), self._ends.tolist(), strict=True):
            if end - start < 2 or end > len(array):
                continue
            with suppress(DatasetError):  # Loading the column reports it.
                check_stored(array)
                seconds = array.read(start, end, {}).ravel().astype(np.float64)
                period = (seconds[-1] - seconds[0]) / (len(seconds) - 1)
                if np.abs(seconds - np.linspace(seconds[0], seconds[-1], len(seconds))).max() < period / 2:
                    # Seconds since 1970 are exact only to a quarter of a microsecond.
                    return float(f"{1 / period:.5g}")
        return None


def _list_files(source: Source) -> tuple[Folder, Sequence[str]]:
    if source.archive:
        return source.archive, source.archive.names("")
    listing = source.listings[0]
    if len(source.listings) > 1 or not listing.is_whole_folder:
        raise DatasetError(
            "A Zarr store is opened alone, by the name of its folder or zip archive. "
            "To train on several, open each and join them in a Mixture."
        )
    return listing.folder, listing.names


def _find_root(folder: Folder, names: Sequence[str]) -> str:
    """Find the one replay buffer among `names`, and return what its files' names begin with."""
    marks = (name for name in names if name.endswith(EPISODE_ENDS_NAMES))
    starts = {name.rpartition(EPISODE_ENDS)[0] for name in marks}
    roots = sorted(start for start in starts if start.endswith("/") or not start)
    if "" in roots or len(roots) == 1:
        return roots[0]
    if roots:
        listed = abridge([repr(root.removesuffix("/")) for root in roots])
        raise DatasetError(
            f"{folder.path} holds {len(roots)} Zarr replay buffers: {listed}. "
            "Name one of them. To train on several, open each and join them in a Mixture."
        )
    raise DatasetError(
        f"{folder.path} holds a Zarr store without {EPISODE_ENDS}, so it is no replay buffer. "
        "Load it yourself, and give open_table a dict of arrays."
    )


def _read_ends(array: ZarrArray) -> Ints:
    if len(array.shape) != 1 or array.dtype.kind not in "iu":
        raise DatasetError(f"{array.path} is {array.dtype} {list(array.shape)}, and not a list of integers.")
    check_stored(array, remedy="")
    try:
        ends = array.read(0, len(array), {}).astype(np.int64)
    except DatasetError as error:
        raise DatasetError(
            *(problem.unskippable() for problem in error.damage) if error.damage else error.args
        ) from None
    if (falls := np.flatnonzero(ends < np.append(0, ends)[:-1])).size:
        episode = falls.item(0)
        raise DatasetError(f"{array.path} must never fall, and episode {episode} ends at {ends[episode]}.")
    return ends


def _find_videos(folder: Folder, names: Sequence[str], root: str, taken: Mapping[str, Any]) -> Videos:
    """Find `videos/<episode>/<camera>.mp4` beside the store. A camera whose name is `taken` is in the store already."""
    parent = posixpath.join(posixpath.dirname(root.removesuffix("/")), "")
    if not root and isinstance(folder, LocalFolder) and os.path.basename(folder.path) == REAL_ROBOT_STORE:
        folder = LocalFolder(os.path.dirname(folder.path))
        names = folder.names("videos")
    cameras: dict[str, dict[int, str]] = {}
    for name in names:
        match = name.startswith(f"{parent}videos/") and VIDEO_NAME.fullmatch(name, len(parent))
        if match and (camera := f"camera_{match[2]}") not in taken:
            cameras.setdefault(camera, {})[int(match[1])] = name
    return Videos(Store(folder, (name for own in cameras.values() for name in own.values())), cameras)


def _holds_pictures(array: ZarrArray) -> bool:
    """Tell whether an array is a camera even if no argument names it."""
    if not is_picture(array.shape[1:]) or not (array.dtype == np.uint8 or array.dtype.kind == "f"):
        return False
    return min(measure_picture(array)[1:]) >= (MIN_SIDE if array.dtype == np.uint8 else MIN_UNNAMED_SIDE)
