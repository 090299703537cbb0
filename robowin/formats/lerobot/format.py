"""A LeRobot dataset of format v2.0, v2.1 or v3.0, in Parquet or Lance, as a table that is read in place."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from robowin.errors import Message, Option, Problem
from robowin.formats.base import GROUP_KEY, ORDER_KEY, Format, OpenOptions, open_episodes
from robowin.formats.discovery import Source
from robowin.formats.lerobot.columns import (
    BOOKKEEPING,
    DERIVABLE,
    choose_kinds,
    describe_feature,
    find_stored_kinds,
    find_unread,
    is_known_type,
    merge_kinds,
    refuse_unread,
)
from robowin.formats.lerobot.depth import check_unit
from robowin.formats.lerobot.file_index import RowIndex, VideoFiles
from robowin.formats.lerobot.lance_folder import LanceFolder
from robowin.formats.lerobot.metadata import Metadata, as_episode_ids, is_lerobot, read_metadata
from robowin.formats.lerobot.modality import MODALITY_NAME, check_source, find_unlisted_cameras, list_modality_columns
from robowin.formats.lerobot.storage import LeRobotStorage
from robowin.formats.metadata_files import CORRECT_REMEDY, make_metadata_error
from robowin.io.files import Folder
from robowin.media.camera import CameraOptions
from robowin.tables.arrow_types import is_binary
from robowin.tables.columns import Kind
from robowin.tables.file_map import FileMap
from robowin.tables.table import Table, with_cameras
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S, Episodes, check_tolerance, find_runs

DEFAULT_CAMERA_OPTIONS = CameraOptions()


class LeRobotFormat(Format):
    """A LeRobot dataset. Its table has `columns`, or all of them, and always `task` and those that number the frames.

    Rows and the presence of files are checked at once, cells when their column is opened, and a video before its
    first frame is served. The source may also be a `Folder`, or `Metadata` that was read before.
    """

    name = "LeRobot datasets"
    # It refuses these itself, to say how its files can be opened with other keys.
    takes = ("group_key", "order_key", "sort_by")

    def __init__(
        self, source: Source, options: OpenOptions, *, windowed: Sequence[str] = (), may_decode_bytes: bool = True
    ) -> None:
        """Read the list of episodes.

        Columns of `modality.json` that are `windowed` count as asked for. With `may_decode_bytes`, a dataset over the
        table may yet take a binary column for a camera.
        """
        super().__init__(source, options)
        self._windowed = windowed
        self._may_decode_bytes = may_decode_bytes
        found = source.folder or source.given
        if (options.group_key, options.order_key) != (GROUP_KEY, ORDER_KEY):
            keys = Message(Option("group_key"), ", ", Option("order_key"), " and ", Option("sort_by"))
            fixed = f"A LeRobot dataset's keys are {GROUP_KEY!r} and {ORDER_KEY!r}. Leave out "
            glob = f"{found.path}/data/**/*.parquet"
            raise ValueError(Message(fixed, keys, f", or open its Parquet files with the glob {glob}."))
        check_tolerance(options.tolerance_s)
        check_unit(options.depth_output_unit)
        if options.episodes is not None:
            as_episode_ids(options.episodes)
        self._metadata = found if isinstance(found, Metadata) else read_metadata(found)
        self.ids = self._metadata.episode_list.ids

    @staticmethod
    def detect(source: Source) -> bool:
        return source.folder is not None and is_lerobot(source.folder)

    def index(self, ids: Ints) -> list[Problem]:
        options = self.options
        check = FileCheck(self._metadata, self.ids.searchsorted(ids), options.columns, self._windowed)
        if options.columns is None:
            check.drop_unlisted_cameras(keep_partial=options.on_damage == "skip")
        self._check = check
        options.camera_options.check_names([*check.cameras, *options.cameras])
        # With no `columns` yet, a camera that came without any videos may still be left out, so its error waits.
        needed = [name for name, videos in check.videos.items() if videos.files or options.columns is not None]
        return check.find_damage(check.videos) if options.on_damage == "skip" or check.find_damage(needed) else []

    def open(self, ids: Ints) -> Table:
        check = self._check
        options = self.options
        episodes, file_map = check.locate(ids)
        storage = LeRobotStorage(
            self._metadata,
            episodes,
            file_map,
            check.kinds,
            check.stored,
            check.videos,
            options.camera_options,
            options.tolerance_s,
            options.depth_output_unit,
            check.unread,
            check.modality,
            # Skipping reads every image anyway, and a spawned worker would have to export a Lance table again.
            defers_images=options.on_damage != "skip" and not self._metadata.is_lance,
        )
        if check.extras:
            storage = _drop_damaged_columns(storage, check.extras)
        options.check_cameras(storage.kinds)
        has_camera = check.cameras or options.cameras or (self._may_decode_bytes and check.has_binary_column())
        if options.camera_options.image_size and not has_camera:
            complaint = " applies to no camera, as this dataset has none. Leave it out."
            raise ValueError(Message(Option("image_size"), complaint))
        return with_cameras(Table(episodes, storage, self._metadata.fps), options.cameras)


def open_lerobot(
    folder: Folder | Metadata,
    *,
    episodes: Iterable[int] | None = None,
    columns: Sequence[str] | None = None,
    cameras: CameraOptions = DEFAULT_CAMERA_OPTIONS,
    on_damage: str = "error",
    tolerance_s: float = DEFAULT_TOLERANCE_S,
    depth_output_unit: str = "mm",
    windowed: Sequence[str] = (),
) -> Table:
    """Open what is known to be a LeRobot dataset as `open_table` would, with the arguments of `LeRobotDataset`."""
    options = OpenOptions(
        episodes=None if episodes is None else as_episode_ids(episodes),
        columns=columns,
        camera_options=cameras,
        on_damage=on_damage,
        tolerance_s=tolerance_s,
        depth_output_unit=depth_output_unit,
    )
    return open_episodes(
        LeRobotFormat(Source(folder), options, windowed=windowed, may_decode_bytes=False), stacklevel=5
    )


def list_readable_features(metadata: Metadata) -> list[str]:
    """List the declared features that `columns` may name. Only an unknown type takes a look into a data file."""
    features = metadata.features
    if all(map(is_known_type, features.values())):
        return list(features)
    rows = RowIndex(metadata, np.flatnonzero(metadata.episode_list.lengths > 0)[:1])
    unread = find_unread(features, find_stored_kinds(rows.list_schemas(), features))
    return [name for name in features if name not in unread]


class FileCheck:
    """The files and columns of the list's episodes at the positions `chosen`, and the damage that shows."""

    def __init__(
        self, metadata: Metadata, chosen: Ints, columns: Sequence[str] | None, windowed: Sequence[str]
    ) -> None:
        self.metadata = metadata
        self._chosen = chosen
        self._columns = columns
        self._lengths = metadata.episode_list.lengths[chosen]
        self._rows = RowIndex(metadata, chosen[self._lengths >= 0])
        self._stored_kinds = find_stored_kinds(self._rows.list_schemas(), metadata.features)
        self.unread = {
            name: describe_feature(name, metadata.features[name])
            for name in find_unread(metadata.features, self._stored_kinds)
        }
        refuse_unread("columns", columns or (), self.unread)
        every = merge_kinds(metadata.features, self._stored_kinds) | metadata.source_kinds
        known = {name: kind for name, kind in every.items() if name not in self.unread}
        self._known = known
        undeclared = [name for name in (windowed if columns is None else columns) if name not in every]
        offered = list_modality_columns(metadata.folder, undeclared)
        offered = {name: column for name, column in offered.items() if name not in every}
        # With no rows to look at, a name that is not declared cannot be called wrong.
        asked = columns if self._stored_kinds or not columns else []
        self.modality = {name: offered[name] for name in undeclared if name in offered and self._stored_kinds}
        available = self.modality if columns is None else offered
        self.kinds = choose_kinds(known | {name: column.kind for name, column in available.items()}, asked)
        for name, column in self.modality.items():
            check_source(metadata.folder, name, column, known)
        self.cameras = [name for name, kind in known.items() if kind == "camera"]
        self.videos = {
            name: VideoFiles.find(metadata, name, chosen[self._lengths > 0])
            for name, feature in metadata.features.items()
            if feature["dtype"] == "video" and name in (known if columns is None else columns)
        }

    @cached_property
    def stored(self) -> dict[str, Kind]:
        """The columns that come from the data files, be they served or only the source of another."""
        derived = {*DERIVABLE, *self.metadata.source_kinds} - self._stored_kinds.keys()
        needed = {*self.kinds, *(column.source for column in self.modality.values())} - self.videos.keys() - derived
        return {name: kind for name, kind in self._known.items() if name in needed}

    def drop_unlisted_cameras(self, keep_partial: bool) -> None:
        """Leave out the cameras that lack videos and that `modality.json` does not list.

        With `keep_partial`, a camera that has some of its videos stays.
        """
        lacking = [name for name, each in self.videos.items() if not (each.has_all or (keep_partial and each.files))]
        for name in find_unlisted_cameras(self.metadata.folder, lacking):
            del self.videos[name]
            del self.kinds[name]
            self.unread[name] = f"the camera {name!r} (it lacks videos, and {MODALITY_NAME} does not list it)"

    @property
    def extras(self) -> list[str]:
        """The numeric and camera columns that nobody declared or asked for."""
        expected = (*self.metadata.features, *BOOKKEEPING, *self.modality, *(self._columns or ()))
        return [name for name, kind in self.kinds.items() if name not in expected and kind != "cells"]

    def find_damage(self, cameras: Iterable[str]) -> list[Problem]:
        """List the damage to the rows, and to the videos of `cameras`."""
        episode_list = self.metadata.episode_list
        found = [*self._rows.damage, *self._rows.find_missing_columns(frozenset(self.stored))]
        if unsized := episode_list.ids[self._chosen[self._lengths < 0]].tolist():
            found.append(
                Problem(episode_list.path, tuple(unsized), "their length is missing or absurd", CORRECT_REMEDY)
            )
        for name in cameras:
            found += self.videos[name].find_damage(self._chosen[self._lengths > 0])
        folder = self.metadata.data_folder
        return list(map(folder.explain, found)) if isinstance(folder, LanceFolder) else found

    def has_binary_column(self) -> bool:
        """Tell whether the data files hold bytes, which a dataset may yet decode as images."""
        return any(is_binary(field.type) for schema in self._rows.list_schemas() for field in schema)

    def locate(self, ids: Ints) -> tuple[Episodes, FileMap]:
        """Find the rows of the undamaged episodes `ids`."""
        runs = self._rows.runs[np.isin(self._rows.runs["episode"], ids)]
        if not len(runs):
            raise make_metadata_error(
                self.metadata.episode_list.path, "the episodes have no frames", "Record some first."
            )
        heads, _ = find_runs(runs["episode"])
        first_steps = runs["step"][heads] if "frame_index" in self.stored else None
        episodes = Episodes.packed(runs["episode"][heads], np.add.reduceat(runs["count"], heads), first_steps)
        return episodes, FileMap.from_runs(self._rows.files, runs["file"], runs["source"], runs["count"])


def _drop_damaged_columns(storage: LeRobotStorage, extras: list[str]) -> LeRobotStorage:
    """Leave out those of `extras` that are damaged: a column that nobody asked for is no reason to refuse a dataset."""
    causes = {problem.column: problem.cause for problem in storage.load(extras)[1]}
    for cause in causes.values():
        warnings.warn(f"The undeclared {cause}, and is left out.", stacklevel=5)
    return replace(storage, kinds={name: kind for name, kind in storage.kinds.items() if name not in causes})
