"""The columns of a Zarr table: arrays that are loaded episode by episode, and cameras that are read in place."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robowin.errors import DatasetError, Message, Option
from robowin.formats.episode_storage import EpisodeStorage, StoredEpisode
from robowin.formats.zarr.arrays import Store, ZarrArray
from robowin.formats.zarr.cameras import ChunkSource, EpisodeVideos, measure_picture
from robowin.io.zip_folder import ZipMember
from robowin.media.camera import Camera
from robowin.media.frames import MAX_PIXELS
from robowin.tables.columns import Column

# Absent chunks stand for a fill value, so a few bytes of metadata could claim any amount of memory.
MAX_ABSENT_BYTES = 1 << 28
LEAVE_OUT = Message("Leave it out with ", Option("columns"), ".")


class Videos(NamedTuple):
    """The videos beside a store. `names` has each camera's file by episode."""

    store: Store
    names: Mapping[str, Mapping[int, str]]


@dataclass(frozen=True, eq=False, kw_only=True)
class ZarrStorage(EpisodeStorage):
    """The columns are `arrays` and `videos`. Those in `refusals` raise that message when they are opened."""

    path: str
    store_identity: str
    arrays: Mapping[str, ZarrArray]
    refusals: Mapping[str, str]
    videos: Videos
    fps_of_rows: float | None
    # While columns load, each one's latest chunk, in which the next episode may begin.
    _last_chunks: dict[str, dict[int, NDArray[Any]]] = field(default_factory=dict)

    format_name = "Zarr"

    @property
    def identity(self) -> str:
        return f"{super().identity} {self.store_identity}"

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.path, self.store_identity, super().origin(row)[2]

    def read(self, episode: StoredEpisode, names: Sequence[str]) -> Mapping[str, Any]:
        columns = {}
        for name in names:
            last_chunk = self._last_chunks.setdefault(name, {})
            columns[name] = self.arrays[name].read(episode.start, episode.start + episode.length, last_chunk)
            if columns[name].dtype.kind == "S":
                with suppress(UnicodeDecodeError):  # NumPy has one type for ASCII text and for bytes.
                    columns[name] = np.char.decode(columns[name], "utf-8")
        return columns

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        for name in names:
            if name in self.refusals:
                raise DatasetError(Message(self.refusals[name], " ", LEAVE_OUT))
        columns: dict[str, Column] = {}
        for name in names:
            array = self.arrays.get(name)
            if name in self.videos.names:
                columns[name] = self._open_videos(name)
            elif array is not None and self.kinds[name] == "camera" and array.dtype.kind in "biuf":
                columns[name] = self._open_pictures(name, array)
            elif array is not None:
                check_stored(array)
                # Flags and rewards are often zero for a whole chunk, and vectors of floats seldom are.
                if array.dtype.kind == "f" and array.row_bytes > array.dtype.itemsize:
                    _warn_of_absent_chunks(array)
                self._prefetch(array)
        try:
            columns |= super().open([name for name in names if name not in columns])
        finally:
            self._last_chunks.clear()
        return {name: columns[name] for name in names}

    def _prefetch(self, array: ZarrArray) -> None:
        """Ask for a column's chunks together, so that those of a remote store do not arrive one by one."""
        if array.store.is_remote or array.store.downloads:
            extents = ((episode.start, episode.start + episode.length) for episode in self.stored_episodes)
            array.prefetch(sorted({number for extent in extents for number in array.find_chunks(*extent)}))

    def _open_pictures(self, name: str, array: ZarrArray) -> Camera:
        _, height, width = measure_picture(array)
        if height * width > MAX_PIXELS:
            cause = f"The pictures of {array.path} are {width}x{height}, past the limit of {MAX_PIXELS:,} pixels. "
            raise DatasetError(Message(cause, LEAVE_OUT))
        _warn_of_absent_chunks(array)
        starts = np.array([episode.start for episode in self.stored_episodes], np.int64)
        source = ChunkSource(name, array, self.episodes, starts, self.store_identity)
        if array.store.downloads:
            array.pin_chunks(source.list_chunks())
        return self.camera_options.infer_camera(name, source)

    def _open_videos(self, name: str) -> Camera:
        files = self.videos.store.pin([self.videos.names[name][id_] for id_ in self.episodes.ids.tolist()])
        if any(isinstance(file, ZipMember) and file.is_compressed for file in files):
            raise DatasetError(f"The videos in {self.videos.store.folder.path} are compressed. Unpack the archive.")
        return self.camera_options.camera(name, EpisodeVideos(files, self.episodes, self.fps_of_rows))


def check_stored(array: ZarrArray, remedy: str = LEAVE_OUT) -> None:
    """Refuse to load an array whose absent chunks would take too much memory."""
    if (absent_bytes := array.count_absent_rows() * array.row_bytes) > MAX_ABSENT_BYTES:
        cause = (
            f"{array.path} claims the shape {list(array.shape)}, and has no chunks for {absent_bytes:,} bytes of it."
        )
        raise DatasetError(Message(cause, " " if remedy else "", remedy))


def _warn_of_absent_chunks(array: ZarrArray) -> None:
    """Warn of absent chunks. A writer may have left them out as holding only the fill value, or they may be lost."""
    stored, expected = array.count_files()
    if stored < expected and array.fill is not None:
        warnings.warn(
            f"{array.path} lacks {expected - stored} of its {expected} chunk files, which read as {array.fill}. "
            "Unless that is what was recorded, the copy is incomplete.",
            stacklevel=4,
        )
