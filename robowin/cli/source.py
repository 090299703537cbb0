"""The dataset that a command was given, and the roles of its columns."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.datasets.idle import ACTION_NAMES, STATE_NAMES
from robowin.errors import DatasetError, Message, SkippedDamageWarning
from robowin.formats import discovery
from robowin.formats.base import OpenOptions
from robowin.formats.lerobot.columns import BOOKKEEPING, merge_kinds
from robowin.formats.lerobot.metadata import Metadata, is_lerobot, read_metadata
from robowin.formats.merge import FORMAT_OPTIONS, Datasets, MergeFormat, get_dimension_names
from robowin.formats.open import detect_format, open_table
from robowin.io.locations import find_folder
from robowin.io.remote import redact
from robowin.tables.columns import Kind, is_dense
from robowin.tables.table import Table, find_image_columns


@dataclass(frozen=True)
class Source:
    """Anything that `open_table` takes, with the `options` to open it by. Much can be asked of a damaged one too."""

    location: Any
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return redact(str(self.location))

    def open(self, **options: Any) -> Table:
        """Open the table, and refuse an empty one. The cache is off by default, as most commands read a frame once."""
        table = open_table(self.location, **{"cache": False, **self.options, **options})
        if len(table):
            return table
        if table.damage:
            raise DatasetError(*(problem.unskippable() for problem in table.damage))
        raise DatasetError(f"{self} is empty: there are no frames.")

    def open_undamaged(self, columns: Iterable[str] | None, **options: Any) -> Table:
        """Verify `columns`, and open the episodes in which they are undamaged. The table's `damage` has the others."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SkippedDamageWarning)
            return self.open(columns=columns, on_damage="skip", **options)

    def open_or_skip(self, columns: Iterable[str]) -> Table:
        """Open `columns`, and turn to the slower `open_undamaged` only if that meets damage."""
        try:
            return self.open(columns=columns)
        except DatasetError:
            return self.open_undamaged(columns)

    @property
    def is_merged(self) -> bool:
        return isinstance(self.location, Datasets)

    @cached_property
    def metadata(self) -> Metadata | None:
        """The metadata, if this is a LeRobot dataset."""
        if self.is_merged:
            return None
        folder = find_folder(self.location, self.options.get("storage_options"))
        return read_metadata(folder) if folder and is_lerobot(folder) else None

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        """The kind of every column, even of a damaged dataset, or of several that differ."""
        if self.is_merged:
            return self._start_merge().list_kinds()
        try:
            return self.open().kinds
        except DatasetError:
            if self.metadata:
                return merge_kinds(self.metadata.features, {})
            return self.open_undamaged(None).kinds

    @property
    def cameras(self) -> list[str]:
        return list_columns(self.kinds, "camera")

    @property
    def non_cameras(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind != "camera"]

    @cached_property
    def episode_ids(self) -> NDArray[Any]:
        return replace(self, options={**self.options, "image_size": None}).open_or_skip([]).episodes.ids

    @cached_property
    def all_episode_ids(self) -> NDArray[Any]:
        """The ids of all the episodes, be they chosen or not, damaged or not."""
        if self.is_merged:
            return self._start_merge().ids
        if self.metadata:
            return self.metadata.episode_list.ids
        table = replace(self, options={**self.options, "episodes": None}).open_or_skip([])
        return np.array(sorted([*table.episodes.ids.tolist(), *table.skipped_episodes]), table.episodes.ids.dtype)

    def _start_merge(self) -> MergeFormat:
        keys = {name: self.options[name] for name in FORMAT_OPTIONS if name in self.options}
        if keys.get("sort_by"):
            keys["order_key"] = None
        return MergeFormat(discovery.Source(self.location), OpenOptions(**keys), detect_format)

    @cached_property
    def text_ids(self) -> frozenset[str]:
        """The ids of the episodes, if they are text and not numbers."""
        try:
            ids = [] if self.metadata or self.is_merged else self.episode_ids.tolist()
        except DatasetError:  # The command itself will meet this damage, and tell of it.
            ids = []
        return frozenset(id_ for id_ in ids if isinstance(id_, str))

    def detect_cameras(self) -> Self:
        """Take the binary columns that hold images as cameras, unless the user named some. It loads three episodes."""
        try:
            if self.options.get("cameras") or self.metadata or self.is_merged:
                return self
            cells = list_columns(self.kinds, "cells")
            if not cells:
                return self
            ids = self.episode_ids
            sample = self.open(columns=cells, episodes=ids[[0, len(ids) // 2, -1]], image_size=None)
            cameras = find_image_columns(sample, cells)
        except DatasetError:  # The command itself will meet this damage, and tell of it.
            return self
        return replace(self, options={**self.options, "cameras": cameras}) if cameras else self

    def find_readable_cameras(self, episodes: Iterable[int | str]) -> Iterator[str]:
        """Yield the cameras that are undamaged in `episodes`, and warn of the others along the way."""
        for name in self.cameras:
            try:
                damage = self.open_undamaged([name], episodes=episodes).damage
                cause = damage[0].cause if damage else None
            except DatasetError as error:
                cause = get_cause(error)
            if cause is None:
                yield name
            else:
                ending = "" if cause.endswith(".") else "."
                warnings.warn(UserWarning(Message(f"{name!r} is left out: ", cause, ending)), stacklevel=2)


def get_cause(error: DatasetError) -> str:
    """The cause of the error's first problem, or else its whole message."""
    return error.damage[0].cause if error.damage else error.message


def list_columns(kinds: Mapping[str, Kind], wanted: Kind) -> list[str]:
    return [name for name, kind in kinds.items() if kind == wanted]


def list_actions(kinds: Mapping[str, Kind]) -> list[str]:
    """The numeric columns that are named like actions."""
    return list(filter(ACTION_NAMES.fullmatch, list_columns(kinds, "numeric")))


def list_states(kinds: Mapping[str, Kind]) -> list[str]:
    """The numeric columns that are named like a robot's state."""
    return list(filter(STATE_NAMES.match, list_columns(kinds, "numeric")))


def list_arrays(table: Table) -> list[str]:
    """The numeric columns, but for those whose cells differ in length."""
    columns = table.open(list_columns(table.kinds, "numeric"))
    return [name for name, column in columns.items() if is_dense(column)]


def list_measurements(table: Table) -> list[str]:
    """The array columns, but for those that number the frames."""
    numbering = {*BOOKKEEPING, table.group_key, table.order_key}
    return [name for name in list_arrays(table) if name not in numbering]


def label_dimensions(table: Table, column: str, shape: tuple[int, ...]) -> list[str]:
    """The names that the dataset gives to the values of a cell, or else their positions."""
    width = math.prod(shape)
    return list(get_dimension_names(table, column, width) or map(str, range(width)))
