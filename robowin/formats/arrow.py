"""What tables in Parquet files and in memory share: episodes from key columns, and columns from Arrow types."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from robowin.errors import DatasetError, Message, Option, Problem, Remedy
from robowin.formats.base import Format, OpenOptions
from robowin.io.files import SourceFile
from robowin.media.camera import CameraOptions
from robowin.media.images import ImageSource
from robowin.tables.arrow_types import classify_type, get_cell_layout, holds_pictures, is_binary, without_views
from robowin.tables.columns import NO_ROWS, Column, Kind
from robowin.tables.damage import (
    NULL,
    NULL_IMAGE,
    RAGGED,
    NullableColumn,
    get_rows,
    has_complaint,
    is_among,
    name_episodes,
)
from robowin.tables.deferred import make_image_source
from robowin.tables.filters import find_filtered_columns, find_matching_rows
from robowin.tables.keys import WITHOUT_FRAME_NUMBERS, arrange, make_key_columns, number_rows
from robowin.tables.pictures import as_frame, check_resizes, is_camera, list_sized_by_name, may_be_camera
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import Episodes, Rows, as_array

# Pandas saves its row labels beside the columns.
PANDAS_LABELS = "__index_level_"


class ArrowRows(Protocol):
    """Stored rows, in a table's order. What shares a name with `Storage` means the same."""

    @property
    def identity(self) -> str: ...

    @property
    def format_name(self) -> str: ...

    @property
    def files(self) -> Sequence[SourceFile]: ...

    def load(self, kinds: Mapping[str, Kind]) -> tuple[dict[str, Column], list[Problem]]:
        """Load these columns. Each problem has the file, the column and the rows of some unusable cells."""

    def defer(self, kinds: Mapping[str, Kind], episodes: Episodes) -> dict[str, Column]:
        """Open those of these columns that are better loaded as they are read."""

    def origin(self, row: int) -> tuple[str, str, int]: ...

    def verify(self, row: int) -> None: ...


class ArrowFormat(Format):
    """Rows in any order, which key columns sort into episodes. A subclass's constructor calls `arrange_rows`."""

    takes = ("group_key", "order_key", "sort_by")
    # A filter may be what removes rows with null or repeated keys.
    applies_where = True
    finds_all_damage = True

    @abstractmethod
    def select_rows(self, order: Rows) -> ArrowRows:
        """Make the rows of a table whose row `r` is the stored row `order[r]`."""

    def arrange_rows(self, index: pa.Table, sizes: Sequence[int], fields: Iterable[pa.Field]) -> None:
        """Find the episodes and columns of sources that have `sizes` rows, and whose index columns `index` joins."""
        options = self.options
        fields = [field for field in fields if not field.name.startswith(PANDAS_LABELS)]
        names = [field.name for field in fields]
        self._keys = options.name_keys(names)
        index = _add_counted_keys(without_views(index), sizes, self._keys, options)
        kept = None if options.where is None else find_matching_rows(index, options.where, names)
        keys = index if kept is None else index.select(self._keys).take(kept)
        order, self._episodes, self._gaps = arrange(keys, *self._keys)
        self._order = order if kept is None else kept[as_array(order)]
        self._choose_columns(fields, {key: classify_type(index[key].type) for key in self._keys})
        if options.sort_by is not None:
            self._gaps = [self._restate_by_time(gap, options.sort_by, index) for gap in self._gaps]
        self.ids = self._episodes.ids
        if kept is not None and options.episodes is not None:
            # `episodes` may name one of which the filter left nothing.
            self.ids = np.array(sorted(pc.unique(index[self._keys[0]]).drop_null().to_pylist()), self.ids.dtype)

    def index(self, ids: NDArray[Any]) -> list[Problem]:
        if not self._gaps:
            return []
        chosen = set(ids.tolist())
        rows = self.select_rows(self._order)
        gaps = [gap for gap in self._gaps if gap.episodes[0] in chosen]
        return [replace(gap, file=rows.origin(get_rows(gap).item())[0], rows=None) for gap in gaps]

    def open(self, ids: NDArray[Any]) -> Table:
        episodes = self._episodes
        order = self._order
        if not np.array_equal(ids, episodes.ids):
            # The storage holds the chosen episodes alone, so that no other is ever loaded.
            chosen = episodes.take(is_among(episodes.ids, set(ids.tolist())))
            order = chosen.rows() if isinstance(order, range) else order[chosen.rows()]
            episodes = Episodes.packed(chosen.ids, chosen.lengths, chosen.first_steps)
        rows = self.select_rows(order)
        storage = ArrowStorage(rows, episodes, self._keys, self._kinds, self._pictures, self.options.camera_options)
        return Table(episodes, storage, None, *self._keys)

    def damage(self, table: Table) -> list[Problem]:
        assert isinstance(table.storage, ArrowStorage)
        return table.storage.damage()

    def _choose_columns(self, fields: Sequence[pa.Field], key_kinds: dict[str, Kind]) -> None:
        stored = {field.name: classify_type(field.type) for field in fields}
        self._pictures = set(self._find_pictures(field for field in fields if stored[field.name] == "numeric"))
        stored.update(dict.fromkeys(self._pictures, "camera"))
        self._kinds = key_kinds | self.options.choose_columns(key_kinds | stored)
        # A dataset may yet decode any binary column.
        resizable = [field.name for field in fields if stored[field.name] == "camera" or is_binary(field.type)]
        check_resizes(self.options.camera_options, self._kinds.keys() & resizable, self._kinds)

    def _find_pictures(self, numeric: Iterable[pa.Field]) -> Iterator[str]:
        """Yield the columns of raw frames. Where lists have no fixed size, the first row shows the shape."""
        options = self.options
        camera_options = options.camera_options
        for field in numeric:
            name = field.name
            shape, value_type = get_cell_layout(field)
            is_wanted = options.columns is None or name in options.columns or name in list_sized_by_name(camera_options)
            if holds_pictures(field):
                yield name
            elif len(shape) > 1 and is_wanted and may_be_camera(name, camera_options, options.cameras):
                if None in shape:
                    columns, _ = self.select_rows(self._order[:1]).load({name: "numeric"})
                    shape = np.shape(columns[name].take(NO_ROWS))[1:]
                if is_camera(name, shape, camera_options, options.cameras, value_type == pa.uint8()):
                    yield name

    def _restate_by_time(self, gap: Problem, sort_by: str, index: pa.Table) -> Problem:
        """Describe a gap in frame numbers that the user never saw by the column that they were counted from."""
        time = index[sort_by][self._order[get_rows(gap).item()]]
        is_unknown = pc.is_null(time, nan_is_null=True).as_py()
        complaint = "is null or NaN" if is_unknown else f"is {time} twice, or rows before that were filtered out"
        return replace(gap, cause=f"group {gap.episodes[0]!r} has no clear order: its {sort_by!r} {complaint}")


def list_index_columns(path: str, names: Sequence[str], options: OpenOptions) -> list[str]:
    """List those of a source's columns that opening must read: its keys, and what the filter needs.

    Names that do not fit raise a `DatasetError` without damage, as nothing need be wrong with the source.
    """
    if len(set(names)) < len(names):
        raise DatasetError(f"{path}: two columns share a name, among {list(names)}. Rename one.")
    choices = [name for name in names if not name.startswith(PANDAS_LABELS)]
    for argument, key, alternatives in (
        ("group_key", options.group_key, [Message("pass ", Option("group_key", None), " if each file is one episode")]),
        ("order_key", options.order_key, WITHOUT_FRAME_NUMBERS),
        ("sort_by", options.sort_by, []),
    ):
        if key is not None and key not in names:
            remedy = Remedy(Message("choose ", Option(argument), f" from {choices}"), *alternatives)
            raise DatasetError(Message(f"{path}: there is no column {key!r}. ", remedy))
    wanted = {options.group_key, options.order_key, options.sort_by, *find_filtered_columns(options.where, names)}
    return [name for name in names if name in wanted]


def _add_counted_keys(index: pa.Table, sizes: Sequence[int], keys: tuple[str, str], options: OpenOptions) -> pa.Table:
    """Add those of the `keys` that the sources do not store."""
    group_key, order_key = keys
    columns = dict(zip(index.column_names, index.columns, strict=True))
    if options.group_key is None:
        columns[group_key] = np.arange(len(sizes)).repeat(sizes)
    if options.order_key is None:
        columns[order_key] = number_rows(pa.table(columns), group_key, options.sort_by)
    return pa.table(columns)


@dataclass(frozen=True, eq=False)
class ArrowStorage:
    """The `Storage` of Arrow rows. `pictures` are the cameras whose cells are raw pixels."""

    rows: ArrowRows
    episodes: Episodes
    keys: tuple[str, str]
    kinds: Mapping[str, Kind]
    pictures: Collection[str]
    camera_options: CameraOptions

    unread = ()
    metadata = None

    @property
    def format_name(self) -> str:
        return self.rows.format_name

    @property
    def files(self) -> Sequence[SourceFile]:
        return self.rows.files

    @property
    def identity(self) -> str:
        return f"{self.rows.identity} {self.keys}"

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        deferred = self.rows.defer(self._choose_stored_kinds(names), self.episodes)
        loaded, problems = self._load([name for name in names if name not in deferred])
        if fatal := [problem for problem in problems if not has_complaint(problem, NULL, NULL_IMAGE, RAGGED)]:
            raise DatasetError(*(name_episodes(problem, self.episodes) for problem in fatal))
        columns = make_key_columns(self.episodes, *self.keys)
        for name, column in (loaded | deferred).items():
            columns[name] = self._finish(name, column, [problem for problem in problems if problem.column == name])
        return {name: columns[name] for name in names}

    def damage(self) -> list[Problem]:
        """Find every null number, bad image header, and column that a file lacks."""
        columns, problems = self._load(list(self.kinds))
        damage = [name_episodes(problem, self.episodes) for problem in problems if not self._is_ragged(problem)]
        for name in filter(self._is_encoded, columns):
            source = ImageSource(name, columns[name], self.rows, self.episodes)
            damage += (source.allow_any_size() if self.camera_options.resize(name) else source).damage()
        return damage

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.rows.origin(row)

    def verify(self, row: int) -> None:
        self.rows.verify(row)

    def _load(self, names: Sequence[str]) -> tuple[dict[str, Column], list[Problem]]:
        return self.rows.load(self._choose_stored_kinds(names))

    def _choose_stored_kinds(self, names: Sequence[str]) -> dict[str, Kind]:
        stored = [name for name in names if name not in self.keys]
        return {name: "numeric" if name in self.pictures else self.kinds[name] for name in stored}

    def _is_encoded(self, name: str) -> bool:
        return self.kinds[name] == "camera" and name not in self.pictures

    def _is_ragged(self, problem: Problem) -> bool:
        """Tell whether it is only about lists of different lengths, which are no damage: they come as lists."""
        return has_complaint(problem, RAGGED) and problem.column not in self.pictures

    def _finish(self, name: str, column: Column, problems: Sequence[Problem]) -> Column:
        """Turn a loaded column into the one to serve: lists if it is ragged, and a camera if it holds frames."""
        is_encoded = self._is_encoded(name)
        if problems and not is_encoded:
            cells = self.rows.load({name: "cells"})[0][name]
            if any(map(self._is_ragged, problems)):
                return cells
            column = NullableColumn(column, cells, problems, self.episodes)
        if self.kinds[name] != "camera":
            return column
        if is_encoded:
            source = make_image_source(name, column, self.rows, self.episodes)
        else:
            source = ImageSource(name, RawFrames(column), self.rows, self.episodes, encoded=False)
        return self.camera_options.infer_camera(name, source)


@dataclass(frozen=True)
class RawFrames:
    """The cells of an `ImageSource`, from anything whose `take(rows)` gives raw frames."""

    column: Any

    def cells(self, rows: Ints) -> list[Any]:
        return [as_frame(frame) for frame in self.column.take(rows)]
