"""The dataset that a command was given, and the roles of its columns."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import DatasetError, Problem, SkippedDamageWarning
from robowin.formats.lerobot.columns import BOOKKEEPING, column_kinds
from robowin.formats.lerobot.metadata import Metadata, description_of, is_lerobot, read_metadata
from robowin.formats.open import open_table
from robowin.io.locations import find_folder
from robowin.io.remote import redact
from robowin.tables.columns import Kind, is_dense
from robowin.tables.table import Table, find_image_columns

# RoboMIND calls the teleoperator's arm the master, and the robot the puppet.
_ACTION = re.compile(r"actions?\b|action_|master/")
_STATE = re.compile(r"(obs\w*[./])?(state\b|robot_state|qpos|joint_pos|eef_pos|gripper_|robot\d_)|puppet/")


def array_columns(table: Table) -> list[str]:
    """The numeric columns, but for those whose cells differ in length."""
    columns = table.open(name for name, kind in table.kinds.items() if kind == "numeric")
    return [name for name, column in columns.items() if is_dense(column)]


def measurements(table: Table) -> list[str]:
    """The array columns, but for those that number the frames."""
    numbering = {*BOOKKEEPING, table.group_key, table.order_key}
    return [name for name in array_columns(table) if name not in numbering]


def action_columns(kinds: Mapping[str, Kind]) -> list[str]:
    return _matching(_ACTION, kinds)


def state_columns(kinds: Mapping[str, Kind]) -> list[str]:
    return _matching(_STATE, kinds)


def dimension_labels(table: Table, column: str, shape: tuple[int, ...]) -> list[str]:
    """The names that the dataset gives to the values of a cell, or else their positions."""
    description = description_of(table)
    names = description.features.get(column, {}).get("names") if description else None
    # People nest the names in a list or in a mapping such as {"motors": [...]}.
    groups = list(names.values()) if isinstance(names, dict) else names if isinstance(names, list) else []
    flat = [name for group in groups for name in (group if isinstance(group, list) else [group])]
    return list(map(str, flat if len(flat) == math.prod(shape) else range(math.prod(shape))))


def _matching(pattern: re.Pattern[str], kinds: Mapping[str, Kind]) -> list[str]:
    return [name for name, kind in kinds.items() if kind == "numeric" and pattern.match(name)]


@dataclass(frozen=True)
class Source:
    """Anything that `open_table` takes, with the `options` to open it by."""

    location: Any
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return redact(str(self.location))

    def open(self, **options: Any) -> Table:
        """Without a cache by default, as most commands read a frame once. No command can use an empty table."""
        table = open_table(self.location, **{"cache": False, **self.options, **options})
        if not len(table):
            if table.damage:
                raise DatasetError(*(found.unskippable() for found in table.damage))
            raise DatasetError(f"{self} is empty: there are no frames.")
        return table

    def with_found_images(self) -> Self:
        """With the binary columns that hold images as cameras, unless the user named those. It loads three episodes."""
        try:
            if self.options.get("cameras") or self.description:
                return self
            if not (cells := [name for name, kind in self.kinds.items() if kind == "cells"]):
                return self
            ids = self.episode_ids
            found = find_image_columns(self.open(columns=cells, episodes=ids[[0, len(ids) // 2, -1]]), cells)
            return replace(self, options={**self.options, "cameras": found}) if found else self
        except DatasetError:  # The command itself will meet this damage, and tell of it.
            return self

    @cached_property
    def description(self) -> Metadata | None:
        """The metadata, if this is a LeRobot dataset."""
        folder = find_folder(self.location, self.options.get("storage_options"))
        return read_metadata(folder) if folder and is_lerobot(folder) else None

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        """Every column, even of a damaged dataset."""
        try:
            return self.open().kinds
        except DatasetError:
            if self.description:
                return column_kinds(self.description.features, {})
            return self.sound(None).kinds

    @property
    def cameras(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind == "camera"]

    @cached_property
    def episode_ids(self) -> NDArray[Any]:
        return self.lightly([]).episodes.ids

    @cached_property
    def text_ids(self) -> frozenset[str]:
        """The ids of the episodes, if they are text and not numbers."""
        try:
            ids = [] if self.description else self.episode_ids.tolist()
        except DatasetError:  # The command itself will meet this damage, and tell of it.
            ids = []
        return frozenset(id_ for id_ in ids if isinstance(id_, str))

    def sound(self, columns: Iterable[str] | None, **options: Any) -> Table:
        """The episodes in which `columns` are undamaged. The table's `damage` tells of the others."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SkippedDamageWarning)
            return self.open(columns=columns, on_damage="skip", **options)

    def lightly(self, columns: Iterable[str]) -> Table:
        """Like `sound`, but it verifies everything only once damage has shown."""
        try:
            return self.open(columns=columns)
        except DatasetError:
            return self.sound(columns)

    def readable_cameras(self, episodes: Iterable[int | str]) -> Iterator[str]:
        """The cameras that are sound in these episodes. It warns of the others that it passes."""
        for name in self.cameras:
            try:
                damage = list(self.sound([name], episodes=episodes).damage)
            except DatasetError as error:
                damage = damage_in(error, self)
            if damage:
                warnings.warn(f"{name!r} is left out: {damage[0].cause}.", stacklevel=2)
            else:
                yield name


def unread_parts(table: Table) -> list[str]:
    """Descriptions of the features or arrays that are in the files and not in the table, such as audio."""
    return list(getattr(table.storage, "unread", ()))


def damage_in(error: DatasetError, source: Source) -> list[Problem]:
    return error.damage or [Problem(str(source), (), str(error).rstrip("."), "")]
