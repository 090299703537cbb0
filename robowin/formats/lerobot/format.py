"""A LeRobot dataset of format v2.0, v2.1 or v3.0 as a table, read in place."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from robowin.checks import check_on_damage
from robowin.errors import DatasetError, Problem, SkippedDamageWarning, abridge
from robowin.formats.lerobot.columns import (
    BOOKKEEPING,
    DERIVABLE,
    chosen_kinds,
    column_kinds,
    describe_feature,
    find_unread,
    is_known_type,
    refuse_unread,
    stored_kinds,
)
from robowin.formats.lerobot.depth import check_unit
from robowin.formats.lerobot.file_index import RowIndex, VideoFiles, placement_of
from robowin.formats.lerobot.info import MEND_REMEDY, unusable
from robowin.formats.lerobot.metadata import Metadata, read_metadata
from robowin.formats.lerobot.storage import LeRobotStorage
from robowin.io.files import Folder
from robowin.media.camera import CameraOptions
from robowin.tables.file_map import FileMap
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S, Episodes, check_tolerance, find_runs

DEFAULT_CAMERAS = CameraOptions()


class FileCheck:
    """The files and columns of the catalog's episodes at the positions `chosen`, and the damage that shows."""

    def __init__(self, description: Metadata, chosen: Ints, columns: Sequence[str] | None) -> None:
        self.description, self._chosen, self._columns = description, chosen, columns
        self._lengths = description.catalog.lengths[chosen]
        self._survey = RowIndex(description, chosen[self._lengths >= 0])
        self._in_data = stored_kinds(self._survey.distinct_schemas(), description.features)
        self.unread = {
            name: describe_feature(name, description.features[name])
            for name in find_unread(description.features, self._in_data)
        }
        refuse_unread("columns", columns or (), self.unread)
        every = column_kinds(description.features, self._in_data)
        known = {name: kind for name, kind in every.items() if name not in self.unread}
        # With no rows to look at, a name that is not declared cannot be called wrong.
        self.kinds = chosen_kinds(known, columns) if self._in_data or not columns else chosen_kinds(known, [])
        self.cameras = [name for name, kind in known.items() if kind == "camera"]
        self.videos = {
            name: VideoFiles.find(description, name, chosen[self._lengths > 0])
            for name, feature in description.features.items()
            if feature["dtype"] == "video" and name in (known if columns is None else columns)
        }

    @cached_property
    def stored(self) -> frozenset[str]:
        """The columns that come from the data files."""
        derived = DERIVABLE.keys() - self._in_data.keys()
        return frozenset(self.kinds.keys() - self.videos.keys() - derived)

    @property
    def extras(self) -> list[str]:
        """The numeric and camera columns that nobody declared or asked for."""
        expected = (*self.description.features, *BOOKKEEPING, *(self._columns or ()))
        return [name for name, kind in self.kinds.items() if name not in expected and kind != "cells"]

    def damage(self, cameras: Iterable[str]) -> list[Problem]:
        """To the rows, and to the videos of `cameras`."""
        catalog = self.description.catalog
        found = [*self._survey.damage, *self._survey.lacking(self.stored)]
        if unsized := catalog.ids[self._chosen[self._lengths < 0]].tolist():
            found.append(Problem(catalog.path, tuple(unsized), "their length is missing or absurd", MEND_REMEDY))
        return found + [each for name in cameras for each in self.videos[name].damage(self._chosen[self._lengths > 0])]

    def without(self, damage: Sequence[Problem]) -> tuple[Episodes, FileMap]:
        """The episodes that `damage` does not spoil, and where their rows are."""
        spoiled = [episode for finding in damage for episode in finding.episodes]
        runs = self._survey.runs[~np.isin(self._survey.runs["episode"], spoiled)]
        if damage and not len(runs):
            raise DatasetError(*damage)
        if not len(runs):
            raise unusable(self.description.catalog.path, "the episodes have no frames", "Record some first.")
        heads, _ = find_runs(runs["episode"])
        first_steps = runs["step"][heads] if "frame_index" in self.stored else None
        episodes = Episodes.packed(runs["episode"][heads], np.add.reduceat(runs["count"], heads), first_steps)
        return episodes, placement_of(self._survey.files, runs)


def readable_features(description: Metadata) -> list[str]:
    """The declared features that `columns` may name. Only an unknown type takes a look into a data file."""
    features = description.features
    if all(map(is_known_type, features.values())):
        return list(features)
    survey = RowIndex(description, np.flatnonzero(description.catalog.lengths > 0)[:1])
    unread = find_unread(features, stored_kinds(survey.distinct_schemas(), features))
    return [name for name in features if name not in unread]


def open_lerobot(
    folder: Folder | Metadata,
    *,
    episodes: Iterable[int] | None = None,
    columns: Sequence[str] | None = None,
    cameras: CameraOptions = DEFAULT_CAMERAS,
    on_damage: str = "error",
    tolerance_s: float = DEFAULT_TOLERANCE_S,
    depth_output_unit: str = "mm",
) -> Table:
    """The table of `episodes`, by ascending id. Its `storage.description` is the metadata.

    It has `columns`, or all of them, and always `task` and those that number the frames. It touches no file
    that these do not need. Rows and the presence of files are checked now, cells when their column is opened,
    and a video before its first frame is served. With `on_damage="skip"`, all of it is checked now.
    """
    check_on_damage(on_damage)
    check_tolerance(tolerance_s)
    check_unit(depth_output_unit)
    description = folder if isinstance(folder, Metadata) else read_metadata(folder)
    catalog = description.catalog
    chosen = np.arange(len(catalog)) if episodes is None else catalog.positions(episodes)
    inventory = FileCheck(description, chosen, columns)
    cameras.check_names(inventory.cameras)
    table_without = partial(_table, inventory, cameras, tolerance_s, depth_output_unit)
    if on_damage == "skip":
        return _skipping(table_without, inventory.damage(inventory.videos))
    # With no `columns` yet, a camera that came without any videos may still be left out, so its error waits.
    if inventory.damage(name for name, footage in inventory.videos.items() if footage.files or columns is not None):
        raise DatasetError(*inventory.damage(inventory.videos))
    return table_without([])


def _table(inventory: FileCheck, cameras: CameraOptions, tolerance_s: float, unit: str, damage: list[Problem]) -> Table:
    episodes, placement = inventory.without(damage)
    description = inventory.description
    storage = LeRobotStorage(
        description,
        episodes,
        placement,
        inventory.kinds,
        inventory.stored,
        inventory.videos,
        cameras,
        tolerance_s,
        unit,
        inventory.unread,
    )
    if inventory.extras:
        storage = _without_flawed(storage, inventory.extras)
    return Table(episodes, storage, description.fps, damage=tuple(damage))


def _without_flawed(storage: LeRobotStorage, extras: list[str]) -> LeRobotStorage:
    """A column that nobody declared or asked for is no reason to refuse a dataset."""
    flawed = {flaw.column: flaw.cause for flaw in storage.load(extras)[1]}
    for cause in flawed.values():
        warnings.warn(f"The undeclared {cause}, and is left out.", stacklevel=4)
    return replace(storage, kinds={name: kind for name, kind in storage.kinds.items() if name not in flawed})


def _skipping(table_without: Callable[[list[Problem]], Table], damage: list[Problem]) -> Table:
    table = table_without(damage)
    while found := _verified(table):
        damage = [*damage, *found]
        if set(table.episodes.ids.tolist()).isdisjoint(episode for each in found for episode in each.episodes):
            raise DatasetError(*damage)  # Leaving episodes out cannot mend this.
        table = table_without(damage)
    if skipped := table.skipped_episodes:
        warnings.warn(
            f"Left out {len(skipped)} damaged episodes: {abridge(skipped, limit=100)}. `table.damage` lists "
            f"every cause. The first: {damage[0].file}: {damage[0].cause}.",
            SkippedDamageWarning,
            stacklevel=4,
        )
    return table


def _verified(table: Table) -> list[Problem]:
    """What opening every column, and then checking every camera's files, finds."""
    try:
        columns: dict[str, Any] = table.open(table.column_names)
        cameras = [column for name, column in columns.items() if table.kinds[name] == "camera"]
        return [finding for camera in cameras for finding in camera.source.damage()]
    except DatasetError as error:
        if not error.damage:
            raise
        return error.damage
