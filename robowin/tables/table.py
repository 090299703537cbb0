"""The frame table: episodes, and columns that open on demand."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, Protocol, runtime_checkable

import numpy as np
import xxhash
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.checks import check_count
from robowin.errors import Message, Option, Problem, abridge
from robowin.io.files import SourceFile
from robowin.io.system import after_fork, is_pickling_for_worker
from robowin.media.camera import CameraOptions
from robowin.media.images import are_like_images
from robowin.tables.columns import Column, Kind, select_names
from robowin.tables.damage import is_among
from robowin.tables.deferred import make_image_source
from robowin.types import Ints, Mask
from robowin.windows import Episodes

MAX_VERIFIED_ROWS = 1000

IMAGE_PROBES = 32


class Storage(Protocol):
    """Where a table's columns come from: what a file format implements. Its pickle holds no payload from files."""

    @property
    def kinds(self) -> Mapping[str, Kind]:
        """Every column, in order, known without reading it."""

    @property
    def identity(self) -> str:
        """Text that changes with the stored data."""

    @property
    def format_name(self) -> str:
        """The format as `robowin info` prints it, such as "HDF5" or "LeRobot v3.0"."""

    @property
    def files(self) -> Sequence[SourceFile]:
        """The data files that hold the rows. Videos and metadata are not among them."""

    @property
    def unread(self) -> Sequence[str]:
        """What the dataset holds and the table lacks, such as "the feature 'mic', of type audio"."""

    @property
    def camera_options(self) -> CameraOptions:
        """How the cameras are resized and cached."""

    @property
    def metadata(self) -> Any:
        """The `Metadata` of a LeRobot dataset, or else None. `get_metadata` gives it with its type."""

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        """Load and check these columns, in one pass. Cameras are made ready but not decoded."""

    def verify(self, row: int) -> None:
        """Raise `DatasetError` if the file that holds `row` has changed. Runs on every read, so is quick."""

    def origin(self, row: int) -> tuple[str, str, int]:
        """Return the path of the file that holds `row`, a name for that version of it, and the row's number there."""


@runtime_checkable
class FrameTable(Protocol):
    """Anything that can show its frames as a `Table`. A table that grows, such as replay, shows its present."""

    def snapshot(self) -> "Table": ...


class _OpenColumns(dict[str, Column]):
    """Shared by a table's selections and by workers. Any other pickle leaves them out, to be opened again."""

    lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenColumns, (dict(self) if is_pickling_for_worker() else {},)


after_fork(lambda: setattr(_OpenColumns, "lock", threading.RLock()))


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """An unchanging set of episodes, whose columns come from `storage`. `open_table` makes one.

    `fps` is the frame rate, if it is known. `group_key` and `order_key` name the columns of episode ids and frame
    numbers. `damage` lists what `on_damage="skip"` left out.
    """

    episodes: Episodes
    storage: Storage
    fps: float | None = None
    group_key: str = "episode_index"
    order_key: str = "frame_index"
    damage: tuple[Problem, ...] = ()
    _opened: _OpenColumns = field(default_factory=_OpenColumns)

    def __len__(self) -> int:
        return self.episodes.num_frames

    def __repr__(self) -> str:
        return f"Table({len(self.episodes)} episodes, {len(self)} frames, columns={self.column_names})"

    def snapshot(self) -> Self:
        return self

    @property
    def kinds(self) -> Mapping[str, Kind]:
        return self.storage.kinds

    @property
    def column_names(self) -> list[str]:
        return list(self.kinds)

    @property
    def snapshot_id(self) -> str:
        """Names this version of the data and this choice of episodes. It survives pickling."""
        episodes = self.episodes
        chosen = [
            self.storage.identity,
            *(each.tolist() for each in (episodes.ids, episodes.lengths, episodes.first_steps)),
        ]
        return xxhash.xxh3_128_hexdigest(repr(chosen).encode())

    @property
    def skipped_episodes(self) -> list[int | str]:
        return sorted({episode for found in self.damage for episode in found.episodes})

    def open(self, names: Iterable[str]) -> dict[str, Column]:
        """Open the named columns, each loaded once. Their rows are those of `episodes`, not `range(len(table))`."""
        names = select_names("columns", names, self.kinds)
        with _OpenColumns.lock:
            if missing := [name for name in names if name not in self._opened]:
                self._opened.update(self.storage.open(missing))
        return {name: self._opened[name] for name in names}

    def verify(self, rows: Ints) -> None:
        """Raise `DatasetError` if a file that holds one of `rows` has changed. Of very many, a spread is looked at."""
        for row in rows[:: len(rows) // MAX_VERIFIED_ROWS + 1].tolist():
            self.storage.verify(row)

    def check_names(self, argument: str, names: Iterable[str]) -> None:
        """Raise if one of the `names` that were given for `argument` is no column."""
        select_names(argument, names, self.kinds)

    def select(self, episodes: Iterable[int | str]) -> Self:
        """Keep the episodes with these ids, in storage order."""
        return replace(self, episodes=self.episodes.take(choose_episodes(self.episodes.ids, episodes)))

    def split(self, validation_share: float, seed: int = 0) -> tuple[Self, Self]:
        """Divide the episodes at random into `(train, validation)`. Neither is empty.

        Episodes are ranked by a hash of `seed` and their id, and the first are held out. So adding or dropping
        an episode moves at most one other across the split.
        """
        check_count("seed", seed, least=0)
        count = len(self.episodes)
        if not (isinstance(validation_share, Real) and 0 < float(validation_share) < 1):
            raise ValueError(f"The validation share must lie between 0 and 1, not {validation_share!r}.")
        if count < 2:
            raise ValueError(f"A split by episode needs two episodes or more, and the table has {count}.")
        # XXH3 is the same on every platform and in every release. Changing this text would move users' splits.
        hashes = [xxhash.xxh3_64_intdigest(f"{int(seed)}:{id_}".encode()) for id_ in self.episodes.ids.tolist()]
        ranks = np.array(hashes, np.uint64).argsort(kind="stable").argsort()
        held_out = ranks < min(max(round(count * validation_share), 1), count - 1)
        train = self.episodes.take(~held_out)
        validation = self.episodes.take(held_out)
        return replace(self, episodes=train), replace(self, episodes=validation)


def as_table(source: FrameTable, user: str) -> Table:
    """Return the present frames of `source`, which was given to the function or class called `user`."""
    if not isinstance(source, FrameTable):
        kind = f"{type(source).__module__.partition('.')[0]}.{type(source).__name__}".removeprefix("builtins.")
        raise TypeError(f"{user} takes a robowin table, not a {kind}. Pass it through open_table first.")
    return source.snapshot()


def get_base_storage(table: Table) -> Storage:
    """The storage that the table's rows come from, beneath any view of its columns as cameras."""
    return get_base_storage(table.storage.table) if isinstance(table.storage, _CameraView) else table.storage


def choose_episodes(ids: NDArray[Any], episodes: Iterable[int | str], name: str = "episodes") -> Mask:
    """Mark those of `ids` that the argument `episodes`, which messages call `name`, lists. It may list no others."""
    argument = Option(name)
    if isinstance(episodes, str) or not isinstance(episodes, Iterable):
        raise ValueError(Message(argument, f" must be a list, not {episodes!r}. For one, write [{episodes!r}]."))
    given: list[Any] = [id_.item() if hasattr(id_, "item") else id_ for id_ in episodes]
    if bool in map(type, given):
        advice = "For a mask, pass table.episodes.ids[mask]."
        raise ValueError(Message(argument, f" takes ids, and these are bools. {advice}"))
    known = ids.tolist()
    if unknown := set(given).difference(known):
        listed = abridge([repr(id_) for id_ in dict.fromkeys(given) if id_ in unknown])
        raise ValueError(Message(argument, f" names unknown episodes [{listed}]. Choose from {abridge(known)}."))
    return is_among(ids, set(given))


def with_cameras(table: Table, names: Iterable[str]) -> Table:
    """View `table` with those of `names` that hold plain cells decoded, resized and cached as its cameras are."""
    if not (plain := [name for name in names if table.kinds[name] == "cells"]):
        return table
    view = _CameraView(table, tuple(plain))
    return Table(table.episodes, view, table.fps, table.group_key, table.order_key, table.damage)


def with_named_images(table: Table, names: Iterable[str]) -> Table:
    """Apply `with_cameras` to those of `names` that hold bytes, which a column's first cell shows."""
    cells = table.open(name for name in names if table.kinds.get(name) == "cells")
    first = table.episodes.starts[:1]
    return with_cameras(table, [name for name in cells if bytes in map(type, cells[name].cells(first))])


def find_image_columns(table: Table, names: Iterable[str]) -> list[str]:
    """Find those of the columns `names` that are no cameras, though a spread of their cells are like encoded images."""
    if not len(table) or not (cells := table.open(name for name in names if table.kinds[name] == "cells")):
        return []
    # Neighbours too, as a picture on the first frame of each episode could pass an even spread.
    places = np.linspace(0, len(table) - 1, IMAGE_PROBES).astype(np.int64)
    rows = table.episodes.rows().take([*places, *(places + 1)], mode="clip")
    return [name for name, column in cells.items() if are_like_images(column.cells(rows))]


@dataclass(frozen=True, eq=False)
class _CameraView:
    """The `Storage` of `table`, with the columns `names` as cameras."""

    table: Table
    names: tuple[str, ...]

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        return {name: "camera" if name in self.names else kind for name, kind in self.table.kinds.items()}

    @property
    def identity(self) -> str:
        return self.table.storage.identity

    @property
    def format_name(self) -> str:
        return self.table.storage.format_name

    @property
    def files(self) -> Sequence[SourceFile]:
        return self.table.storage.files

    @property
    def unread(self) -> Sequence[str]:
        return self.table.storage.unread

    @property
    def camera_options(self) -> CameraOptions:
        return self.table.storage.camera_options

    @property
    def metadata(self) -> Any:
        return self.table.storage.metadata

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        columns = self.table.open(names)
        for name in set(names).intersection(self.names):
            source = make_image_source(name, columns[name], self, self.table.episodes)
            columns[name] = self.camera_options.infer_camera(name, source)
        return columns

    def verify(self, row: int) -> None:
        self.table.storage.verify(row)

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.table.storage.origin(row)
