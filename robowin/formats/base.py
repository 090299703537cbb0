"""What a format implements, the options that it receives, and the steps by which any format becomes a table."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pyarrow.compute as pc
from numpy.typing import NDArray

from robowin.checks import check_flag, check_on_damage
from robowin.errors import DatasetError, Message, Option, Problem
from robowin.formats.discovery import Source
from robowin.media.camera import CameraOptions
from robowin.tables.columns import Kind, select_names
from robowin.tables.damage import find_undamaged, refuse_damage, warn_of_skipped
from robowin.tables.filters import apply_filter
from robowin.tables.pictures import list_sized_by_name
from robowin.tables.table import Table, choose_episodes
from robowin.windows import DEFAULT_TOLERANCE_S

GROUP_KEY = "episode_index"
ORDER_KEY = "frame_index"


@dataclass(frozen=True, eq=False, kw_only=True)
class OpenOptions:
    """The arguments of `open_table`, and two of `LeRobotDataset`, checked."""

    group_key: str | None = GROUP_KEY
    order_key: str | None = ORDER_KEY
    sort_by: str | None = None
    subset: str | None = None
    episodes: Sequence[Any] | None = None
    where: pc.Expression | None = None
    fps: float | None = None
    columns: Sequence[str] | None = None
    cameras: Sequence[str] = ()
    camera_options: CameraOptions = field(default_factory=CameraOptions)
    on_damage: str = "error"
    swap_red_blue: bool | None = None
    tolerance_s: float = DEFAULT_TOLERANCE_S
    depth_output_unit: str = "mm"

    def __post_init__(self) -> None:
        check_on_damage(self.on_damage)
        check_keys(self.group_key, self.order_key)
        if self.swap_red_blue is not None:
            check_flag("swap_red_blue", self.swap_red_blue)

    def list_specific(self) -> list[str]:
        """List the arguments in use that only some formats take."""
        is_used = {
            "sort_by": self.sort_by is not None,
            "group_key": self.group_key != GROUP_KEY,
            "order_key": self.order_key != ORDER_KEY,
            "subset": self.subset is not None,
            "swap_red_blue": bool(self.swap_red_blue),
        }
        return [name for name in is_used if is_used[name]]

    def choose_columns(self, stored: Mapping[str, Kind]) -> dict[str, Kind]:
        """Choose the columns asked for among those `stored`. Cells named in `cameras` or `image_size` are cameras."""
        names = select_names("columns", stored if self.columns is None else self.columns, stored)
        self.check_cameras(stored)
        self.camera_options.check_names([name for name, kind in stored.items() if kind != "numeric"])
        named = {*self.cameras, *list_sized_by_name(self.camera_options)}
        return {name: "camera" if name in named else stored[name] for name in names}

    def check_cameras(self, stored: Mapping[str, Kind]) -> None:
        """Raise if `cameras` names a column that is not among those `stored`, or that holds numbers."""
        named = select_names("cameras", self.cameras, stored)
        if numeric := [name for name in named if stored[name] == "numeric"]:
            advice = "Name columns of encoded images."
            raise ValueError(Message(Option("cameras"), f" names {numeric}, which hold numbers. {advice}"))

    def name_keys(self, columns: Collection[str]) -> tuple[str, str]:
        """Name the group and order keys. One that is counted and not stored avoids the names of the `columns`."""
        group_key = self.group_key or ("file_index" if GROUP_KEY in columns else GROUP_KEY)
        order_key = self.order_key or ("row_index" if ORDER_KEY in columns else ORDER_KEY)
        return group_key, order_key


class Format(ABC):
    """A way to store episodes. An instance is one dataset while it is being opened.

    `open_table` takes the first format that can `detect` its source, and constructs it. The constructor reads as
    little as it takes to set `ids`. Then `open_episodes` calls `index`, `open` and `damage`, and applies `episodes`,
    `on_damage` and `where`. Every format's module is imported, so it must import its own library only in methods.
    """

    # What messages call it, in the plural, such as "HDF5 files".
    name: ClassVar[str]
    # Those of `OpenOptions.list_specific` that it honours. The others are refused.
    takes: ClassVar[Collection[str]] = ()
    # Whether it has applied `where` to its rows by the time that it forms episodes from them.
    applies_where: ClassVar[bool] = False
    # Whether one call of `damage` finds everything. If not, it is called on what is left until it finds nothing.
    finds_all_damage: ClassVar[bool] = False

    # The id of every episode, ascending: int64, or strings in an object array.
    ids: NDArray[Any]

    def __init__(self, source: Source, options: OpenOptions) -> None:
        self.source = source
        self.options = options

    @staticmethod
    @abstractmethod
    def detect(source: Source) -> bool:
        """Tell whether `source` is of this format, by its files' names or first bytes."""

    def index(self, ids: NDArray[Any]) -> list[Problem]:
        """Locate the chosen episodes, and return the damage that shows without loading a column. Called once."""
        return []

    @abstractmethod
    def open(self, ids: NDArray[Any]) -> Table:
        """Make the table of these episodes, which are some of those indexed, or none. Touch no other's files."""

    def damage(self, table: Table) -> list[Problem]:
        """Find the damage in a table from `open`, by loading every column and checking every camera's files."""
        try:
            columns: dict[str, Any] = table.open(table.column_names)
            cameras = [column for name, column in columns.items() if table.kinds[name] == "camera"]
            return [problem for camera in cameras for problem in camera.source.damage()]
        except DatasetError as error:
            return error.require_damage()


def open_episodes(dataset: Format, stacklevel: int = 4) -> Table:
    """Make the table of a dataset of any format, with its `episodes`, `on_damage` and `where` applied.

    `stacklevel` makes the warning of skipped episodes name the user's line.
    """
    options = dataset.options
    ids = dataset.ids
    if options.episodes is not None:
        ids = ids[choose_episodes(ids, options.episodes)]
    damage = dataset.index(ids)
    if options.on_damage == "skip":
        table = _open_undamaged(dataset, ids, damage)
        warn_of_skipped(table.damage, stacklevel)
    else:
        refuse_damage(ids, damage)
        table = dataset.open(ids)
    if options.where is None or dataset.applies_where:
        return table
    return apply_filter(table, options.where, options.on_damage)


def _open_undamaged(dataset: Format, ids: NDArray[Any], damage: list[Problem]) -> Table:
    """Open those of `ids` that are spoiled neither by `damage` nor by what a thorough check finds."""
    table = _open_without(dataset, ids, damage)
    while found := dataset.damage(table):
        damage = [*damage, *found]
        if find_undamaged(table.episodes.ids, found).all():  # Leaving episodes out cannot mend this.
            raise DatasetError(*(problem.unskippable() for problem in damage))
        table = _open_without(dataset, ids, damage)
        if dataset.finds_all_damage:
            break
    return replace(table, damage=tuple(damage))


def _open_without(dataset: Format, ids: NDArray[Any], damage: list[Problem]) -> Table:
    """Open the undamaged episodes. If they make no table, the error names the damage that led there."""
    kept = ids[find_undamaged(ids, damage)]
    try:
        return dataset.open(kept)
    except DatasetError as error:
        if not (damage and error.damage):
            raise
        problems = [*damage, *error.damage] if len(kept) else damage
        raise DatasetError(*(problem.unskippable() for problem in problems)) from None


def check_keys(group_key: str | None, order_key: str | None) -> None:
    """Raise if one column is named as both keys."""
    if group_key is not None and group_key == order_key:
        rule = f" must name different columns, and both are {group_key!r}."
        raise ValueError(Message(Option("group_key"), " and ", Option("order_key"), rule))
