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

from robowin.datasets.idle import ACTION_NAMES
from robowin.errors import DatasetError, Message, SkippedDamageWarning
from robowin.formats.lerobot.columns import BOOKKEEPING, merge_kinds
from robowin.formats.lerobot.metadata import Metadata, get_metadata, is_lerobot, read_metadata
from robowin.formats.open import open_table
from robowin.io.locations import find_folder
from robowin.io.remote import redact
from robowin.tables.columns import Kind, flatten_dimension_names, is_dense
from robowin.tables.table import Table, find_image_columns

# RoboMIND calls the robot the puppet.
STATE_NAMES = re.compile(r"(obs\w*[./])?(state\b|robot_state|qpos|joint_pos|eef_pos|gripper_|robot\d_)|puppet/")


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

    @cached_property
    def metadata(self) -> Metadata | None:
        """The metadata, if this is a LeRobot dataset."""
        folder = find_folder(self.location, self.options.get("storage_options"))
        return read_metadata(folder) if folder and is_lerobot(folder) else None

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        """The kind of every column, even of a damaged dataset."""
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
        return self.open_or_skip([]).episodes.ids

    @cached_property
    def text_ids(self) -> frozenset[str]:
        """The ids of the episodes, if they are text and not numbers."""
        try:
            ids = [] if self.metadata else self.episode_ids.tolist()
        except DatasetError:  # The command itself will meet this damage, and tell of it.
            ids = []
        return frozenset(id_ for id_ in ids if isinstance(id_, str))

    def detect_cameras(self) -> Self:
        """Take the binary columns that hold images as cameras, unless the user named some. It loads three episodes."""
        try:
            if self.options.get("cameras") or self.metadata:
                return self
            cells = list_columns(self.kinds, "cells")
            if not cells:
                return self
            ids = self.episode_ids
            sample = self.open(columns=cells, episodes=ids[[0, len(ids) // 2, -1]])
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
    metadata = get_metadata(table)
    names = metadata.features.get(column, {}).get("names") if metadata else None
    width = math.prod(shape)
    return list(flatten_dimension_names(names, width) or map(str, range(width)))
