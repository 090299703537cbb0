"""A ready-made `Storage` for formats that read one episode at a time."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from robowin.errors import DatasetError, Problem, is_system_failure
from robowin.formats.arrow import RawFrames
from robowin.formats.base import GROUP_KEY, ORDER_KEY, OpenOptions
from robowin.formats.memory import copy_to_arrow
from robowin.io.files import SourceFile
from robowin.media.camera import CameraOptions
from robowin.media.images import ImageSource
from robowin.tables.column_builder import Piece, build_columns
from robowin.tables.columns import Column, Kind
from robowin.tables.damage import CELL_REMEDY, name_episodes
from robowin.tables.file_map import FileMap
from robowin.tables.keys import make_key_columns
from robowin.tables.pictures import check_resizes
from robowin.tables.table import Table
from robowin.windows import Episodes


class StoredEpisode(NamedTuple):
    """An episode of `length` frames, which begin at frame `start` of those in `file`."""

    id: int | str
    file: SourceFile
    length: int
    start: int = 0


@dataclass(frozen=True, eq=False)
class EpisodeStorage(ABC):
    """A subclass sets `format_name` and implements `read`. It is pickled for workers, so it keeps no open file.

    `pictures` are the cameras whose cells are raw pixels. The others hold encoded images.
    """

    stored_episodes: Sequence[StoredEpisode]
    episodes: Episodes
    file_map: FileMap
    kinds: Mapping[str, Kind]
    camera_options: CameraOptions
    pictures: Collection[str] = ()
    unread: Sequence[str] = ()

    format_name: ClassVar[str]
    metadata: ClassVar[None] = None

    @classmethod
    def make_table(
        cls,
        stored_episodes: Sequence[StoredEpisode],
        stored_kinds: Mapping[str, Kind],
        options: OpenOptions,
        fps: float | None = None,
        **fields: Any,
    ) -> Table:
        """Make the table of these episodes, in ascending order of id, with `columns` and `cameras` applied.

        `stored_kinds` has every column but the two keys. `fields` are `pictures`, `unread` and a subclass's own.
        """
        filled = [episode for episode in stored_episodes if episode.length]
        has_text_ids = any(isinstance(episode.id, str) for episode in stored_episodes)
        ids = np.array([episode.id for episode in filled], object if has_text_ids else np.int64)
        episodes = Episodes.packed(ids, [episode.length for episode in filled])
        numbers = {file: number for number, file in enumerate(dict.fromkeys(episode.file for episode in filled))}
        owners = np.array([numbers[episode.file] for episode in filled], np.int64)
        starts = np.array([episode.start for episode in filled], np.int64)
        file_map = FileMap.from_runs(list(numbers), owners, starts, episodes.lengths)
        keys: dict[str, Kind] = {GROUP_KEY: "cells" if has_text_ids else "numeric", ORDER_KEY: "numeric"}
        kinds = keys | options.choose_columns({**stored_kinds, **keys})
        check_resizes(options.camera_options, [name for name in kinds if kinds[name] == "camera"], kinds)
        return Table(episodes, cls(filled, episodes, file_map, kinds, options.camera_options, **fields), fps)

    @abstractmethod
    def read(self, episode: StoredEpisode, names: Sequence[str]) -> Mapping[str, Any]:
        """Read these columns of one episode, each as an array or a list with one cell a frame.

        A column that is left out or has another length, an `OSError` and a `ValueError` are damage to the episode.
        """

    def group_episodes(self) -> Iterable[StoredEpisode]:
        """List what `read` is called with. An override may join neighbours into one, of their total length."""
        return self.stored_episodes

    def open_camera(self, name: str) -> ImageSource:
        """Load a camera's cells through `read`. Override this to read each frame from its file when it is needed."""
        is_encoded = name not in self.pictures
        column = self.load({name: "camera" if is_encoded else "numeric"})[name]
        return ImageSource(name, column if is_encoded else RawFrames(column), self, self.episodes, is_encoded)

    @property
    def identity(self) -> str:
        return f"{self.format_name} {self.file_map.identity}"

    @property
    def files(self) -> Sequence[SourceFile]:
        return self.file_map.files

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        columns = make_key_columns(self.episodes, GROUP_KEY, ORDER_KEY)
        stored = [name for name in names if name not in columns]
        columns |= self.load({name: self.kinds[name] for name in stored if self.kinds[name] != "camera"})
        for name in stored:
            if self.kinds[name] == "camera":
                columns[name] = self.camera_options.infer_camera(name, self.open_camera(name))
        return {name: columns[name] for name in names}

    def verify(self, row: int) -> None:
        self.file_map.verify(row)

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.file_map.origin(row)

    def load(self, kinds: Mapping[str, Kind]) -> dict[str, Column]:
        """Load these columns, or raise a `DatasetError` with all the damage to them."""
        unreadable: dict[int | str, Problem] = {}

        def stream(names: Sequence[str]) -> Iterator[Piece]:
            start = 0
            for episode in self.group_episodes():
                found = self._read_batch(episode, names)
                # A file that has changed is no damage to skip.
                episode.file.verify()
                if isinstance(found, Problem):
                    unreadable[episode.id] = found
                else:
                    yield Piece(np.arange(start, start + episode.length), found)
                start += episode.length

        columns, problems = build_columns(stream, self.episodes.num_frames, kinds, {})
        bad_cells = [name_episodes(problem, self.episodes) for problem in self.file_map.split_by_file(problems)]
        if unreadable or bad_cells:
            raise DatasetError(*unreadable.values(), *bad_cells)
        return columns

    def _read_batch(self, episode: StoredEpisode, names: Sequence[str]) -> pa.RecordBatch | Problem:
        """Read some columns of an episode, or else say why they cannot be read."""
        path = episode.file.path
        try:
            cells = self.read(episode, names)
            arrays = {name: copy_to_arrow(cells[name]) for name in names if name in cells}
        except DatasetError as error:
            return replace(error.require_damage()[0], episodes=(episode.id,))
        except (OSError, ValueError) as error:
            if is_system_failure(error):
                raise
            return Problem(path, (episode.id,), f"the file cannot be read as {self.format_name} ({error})")
        for name in names:
            if name not in arrays:
                return Problem(path, (episode.id,), f"column {name!r} is absent", CELL_REMEDY)
            if len(arrays[name]) != episode.length:
                cause = f"column {name!r} has {len(arrays[name])} cells for {episode.length} frames"
                return Problem(path, (episode.id,), cause, CELL_REMEDY)
        return pa.record_batch(arrays)
