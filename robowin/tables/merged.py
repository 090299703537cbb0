"""Several tables as one: their rows end to end, their episodes numbered through, and their joints in one order."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.errors import DatasetError, Message, Option, Problem, Remedy
from robowin.io.files import SourceFile, hash_identity
from robowin.media.camera import AdjustedSource, Camera, CameraOptions
from robowin.media.frames import DecodeJob, FrameSource, Layout, Packing, Planes
from robowin.tables.columns import NO_ROWS, Column, Kind, copy_into, is_dense, nest_like
from robowin.tables.keys import make_key_columns
from robowin.tables.table import Table, get_base_storage
from robowin.types import Ints
from robowin.windows import Episodes

LEAVE_OUT = Message("leave it out with ", Option("columns"))


@dataclass(frozen=True, eq=False)
class Part:
    """One of the merged tables, which messages call `label`. Its row 0 is the merged table's `first_row`.

    `names` has its own name for each merged column. `all_ids` are the ids of all its episodes, chosen or not,
    which the merged table numbers from `first_id`. `orders` has, for each column whose dimensions it stores in
    another order, its own place of each.
    """

    table: Table
    label: str
    names: Mapping[str, str]
    all_ids: NDArray[Any]
    first_id: int
    first_row: int
    orders: Mapping[str, list[int]]

    @cached_property
    def num_rows(self) -> int:
        return self.table.episodes.num_rows

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        """Open those of the merged columns `names` that this part has."""
        present = {name: self.names[name] for name in names if name in self.names}
        with self.renumber_damage():
            opened = self.table.open(present.values())
        return {name: opened[own] for name, own in present.items()}

    def select(self, episodes: Episodes) -> Episodes:
        """Take this part's share of the merged `episodes`, with its own ids and rows."""
        own = episodes.take((self.first_row <= episodes.starts) & (episodes.starts < self.first_row + self.num_rows))
        return replace(own, ids=self.all_ids[own.ids - self.first_id], starts=own.starts - self.first_row)

    def renumber(self, problem: Problem) -> Problem:
        return renumber_problem(problem, self.all_ids, self.first_id)

    @contextmanager
    def renumber_damage(self) -> Iterator[None]:
        """Give the damage that is raised in this block the merged table's episode ids."""
        try:
            yield
        except DatasetError as error:
            raise DatasetError(*map(self.renumber, error.require_damage())) from error.__cause__


def renumber_problem(problem: Problem, all_ids: NDArray[Any], first_id: int) -> Problem:
    """Restate a part's problem by the merged table's ids."""
    return replace(problem, episodes=tuple((first_id + all_ids.searchsorted(list(problem.episodes))).tolist()))


@dataclass(frozen=True, eq=False)
class MergedStorage:
    """The columns of `parts`. `features` has what they declare of each, such as the `names` of its dimensions."""

    parts: Sequence[Part]
    kinds: Mapping[str, Kind]
    features: Mapping[str, dict[str, Any]]
    unread: Sequence[str]
    camera_options: CameraOptions

    metadata = None

    @cached_property
    def episodes(self) -> Episodes:
        tables = [(part, part.table.episodes) for part in self.parts]
        return Episodes(
            np.concatenate([part.first_id + part.all_ids.searchsorted(own.ids) for part, own in tables]),
            np.concatenate([part.first_row + own.starts for part, own in tables]),
            np.concatenate([own.lengths for _, own in tables]),
            np.concatenate([own.first_steps for _, own in tables]),
        )

    @cached_property
    def identity(self) -> str:
        return hash_identity([part.table.snapshot_id for part in self.parts])

    @property
    def format_name(self) -> str:
        return " and ".join(dict.fromkeys(part.table.storage.format_name for part in self.parts))

    @property
    def files(self) -> Sequence[SourceFile]:
        return [file for part in self.parts for file in part.table.storage.files]

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        keys = make_key_columns(self.episodes, "episode_index", "frame_index")
        stored = [name for name in names if name not in keys]
        opened = [part.open(stored) for part in self.parts]
        merged = {name: self._merge(name, [columns.get(name) for columns in opened]) for name in stored}
        return {name: keys[name] if name in keys else merged[name] for name in names}

    def verify(self, row: int) -> None:
        part = self.parts[self._rows.find_part(row)]
        part.table.storage.verify(row - part.first_row)

    def origin(self, row: int) -> tuple[str, str, int]:
        part = self.parts[self._rows.find_part(row)]
        return part.table.storage.origin(row - part.first_row)

    @cached_property
    def _rows(self) -> "_RowMap":
        return _RowMap(np.array([part.first_row for part in self.parts]))

    def _merge(self, name: str, columns: Sequence[Any]) -> Column:
        if self.kinds[name] == "camera":
            return self._merge_cameras(name, columns)
        if name == "task":
            return _MergedCells(self._rows, columns, is_task=True)
        if not all(map(is_dense, columns)):
            if any(name in part.orders for part in self.parts):
                raise ValueError(f"The cells of {name!r} differ in length, so their dimensions cannot be reordered.")
            return _MergedCells(self._rows, columns)
        empties = [column.take(NO_ROWS) for column in columns]
        # A single number is stored as a scalar by some, and as a vector of one by others.
        self._check_alike(name, "cells of shape", [list(empty.shape[1:]) or [1] for empty in empties], LEAVE_OUT)
        orders = [part.orders.get(name) for part in self.parts]
        return _MergedNumbers(self._rows, columns, orders, empties[0].shape[1:], np.result_type(*empties))

    def _merge_cameras(self, name: str, cameras: Sequence[Camera]) -> Camera:
        is_depth = cameras[0].is_depth
        resize = self.camera_options.resize(name, is_depth)
        steps = [tuple(step for step in camera.adjustments if step != resize) for camera in cameras]
        # Steps that all the parts share stay apart from the frames, where a writer can see through them.
        shared = steps[0] if all(own == steps[0] for own in steps) else ()
        sources = [
            camera.source if own == shared else AdjustedSource(camera.source, own)
            for camera, own in zip(cameras, steps, strict=True)
        ]
        layouts = []
        for part, source in zip(self.parts, sources, strict=True):
            with part.renumber_damage():
                layouts.append(AdjustedSource(source, (*shared, resize) if resize else shared).layout)
        sizes = [f"{layout.shape[1]}x{layout.shape[2]}" for layout in layouts]
        self._check_alike(name, "pictures of", sizes, Message("give them one size with ", Option("image_size")))
        pixels = [f"{layout.shape[0]} channels of {layout.dtype}" for layout in layouts]
        self._check_alike(name, "pictures with", pixels, LEAVE_OUT)
        frames = MergedFrames(self._rows, self.parts, sources)
        return self.camera_options.camera(name, frames, is_depth=is_depth, adjustments=shared)

    def _check_alike(self, name: str, what: str, found: Sequence[object], remedy: str) -> None:
        for part, own in zip(self.parts, found, strict=True):
            if own != found[0]:
                cause = f"{name!r} has {what} {found[0]} in {self.parts[0].label}, and {own} in {part.label}"
                raise make_merge_error(cause, remedy)


def get_merged(table: Table) -> MergedStorage | None:
    """The storage, if the table merges several."""
    storage = get_base_storage(table)
    return storage if isinstance(storage, MergedStorage) else None


def make_merge_error(cause: str, *remedies: str) -> ValueError:
    return ValueError(Message(f"The datasets cannot be merged: {cause}. ", Remedy(*remedies)))


def format_task(cell: Any) -> str:
    """Turn a cell into a task, which is text even where a table has only numbers."""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell)


@dataclass(frozen=True, eq=False)
class _RowMap:
    """Part `p` has the rows from `firsts[p]` on."""

    firsts: Ints

    def find_part(self, row: int) -> int:
        return int(self.firsts.searchsorted(row, "right")) - 1

    def divide(self, rows: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield each part that has some of `rows [N]`, their places among those, and its own numbers for them."""
        owners = self.firsts.searchsorted(rows, "right") - 1
        for part in np.unique(owners).tolist():
            places = np.flatnonzero(owners == part)
            yield part, places, rows[places] - self.firsts[part]


@dataclass(frozen=True, eq=False)
class _MergedNumbers:
    rows: _RowMap
    columns: Sequence[Column]
    orders: Sequence[list[int] | None]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        values = np.empty((rows.size, *self.shape), self.dtype)
        for part, places, own in self.rows.divide(rows.ravel()):
            taken = np.reshape(self.columns[part].take(own), (len(own), *self.shape))
            values[places] = taken if (order := self.orders[part]) is None else taken[..., order]
        return copy_into(out, values.reshape(*rows.shape, *self.shape))

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


@dataclass(frozen=True, eq=False)
class _MergedCells:
    """A part without the column has None in it. If the column `is_task`, every cell is text."""

    rows: _RowMap
    columns: Sequence[Any]
    is_task: bool = False

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> list[Any]:
        return nest_like(rows, self.cells(rows.ravel()))

    def cells(self, rows: Ints) -> list[Any]:
        cells: list[Any] = [None] * len(rows)
        for part, places, own in self.rows.divide(rows):
            if self.columns[part] is not None:
                for place, cell in zip(places.tolist(), self.columns[part].cells(own), strict=True):
                    cells[place] = cell
        return list(map(format_task, cells)) if self.is_task else cells


@dataclass(frozen=True, eq=False)
class MergedFrames(FrameSource):
    """The frames of one camera, from the `sources` of all `parts`."""

    rows: _RowMap
    parts: Sequence[Part]
    sources: Sequence[FrameSource]

    def __len__(self) -> int:
        return self.parts[-1].first_row + self.parts[-1].num_rows

    @property
    def layout(self) -> Layout:
        return self.sources[0].layout

    @cached_property
    def identity(self) -> str:
        owned = [self.rows.firsts.tolist(), [source.identity for source in self.sources]]
        return hash_identity(owned)

    @property
    def packing(self) -> Packing:
        first, *others = (source.packing for source in self.sources)
        return first if all(repr(other) == repr(first) for other in others) else super().packing

    @property
    def paths(self) -> Sequence[str]:
        return [path for source in self.sources for path in source.paths]

    @property
    def is_remote(self) -> bool:
        return any(source.is_remote for source in self.sources)

    def describe(self) -> dict[str, Any]:
        return self.sources[0].describe()

    def jobs(self, rows: list[int]) -> Iterator[DecodeJob]:
        for number, _, own in self.rows.divide(np.array(rows, np.int64)):
            part = self.parts[number]
            with part.renumber_damage():
                jobs = list(self.sources[number].jobs(own.tolist()))
            for job in jobs:
                merged_rows = [part.first_row + row for row in job.rows]
                yield DecodeJob(merged_rows, partial(_run_job, part, job), partial(_list_neighbors, part, job))

    def origin(self, row: int) -> tuple[str, int]:
        part = self.rows.find_part(row)
        return self.sources[part].origin(row - self.parts[part].first_row)

    def path_of(self, row: int) -> str:
        part = self.rows.find_part(row)
        return self.sources[part].path_of(row - self.parts[part].first_row)

    def prefetch(self, rows: list[int]) -> None:
        if self.is_remote:
            for part, _, own in self.rows.divide(np.array(rows, np.int64)):
                with self.parts[part].renumber_damage():
                    self.sources[part].prefetch(own.tolist())

    def find_gop_starts(self, rows: Ints) -> Ints:
        starts = np.empty(rows.size, np.int64)
        for part, places, own in self.rows.divide(rows.ravel()):
            starts[places] = self.parts[part].first_row + self.sources[part].find_gop_starts(own)
        return starts.reshape(rows.shape)

    def cells(self, rows: Ints) -> list[Any] | None:
        if any(source.cells(NO_ROWS) is None for source in self.sources):
            return None
        return _MergedCells(self.rows, self.sources).cells(rows)

    def damage(self) -> list[Problem]:
        pairs = zip(self.parts, self.sources, strict=True)
        return [part.renumber(problem) for part, source in pairs for problem in source.damage()]

    def warnings(self) -> list[Problem]:
        pairs = zip(self.parts, self.sources, strict=True)
        return [part.renumber(problem) for part, source in pairs for problem in source.warnings()]

    def allow_any_size(self) -> "MergedFrames":
        return replace(self, sources=[source.allow_any_size() for source in self.sources])


def _run_job(part: Part, job: DecodeJob, neighbors: Collection[int]) -> Iterator[tuple[int, Planes]]:
    with part.renumber_damage():
        for row, planes in job.run([row - part.first_row for row in neighbors]):
            yield part.first_row + row, planes


def _list_neighbors(part: Part, job: DecodeJob) -> list[int]:
    # The part's source may have rows past its last chosen episode, and those numbers belong to the next part.
    return [part.first_row + row for row in job.list_neighbors() if row < part.num_rows]
