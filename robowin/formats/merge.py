"""A list of datasets, of any formats, as one table: which lists are merged, and what their datasets must share."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.errors import Message, Option, Problem, abridge
from robowin.formats.base import GROUP_KEY, ORDER_KEY, Format, OpenOptions
from robowin.formats.discovery import Source
from robowin.formats.lerobot.columns import BOOKKEEPING, SOURCE_COLUMNS, merge_kinds
from robowin.formats.lerobot.format import LeRobotFormat
from robowin.formats.lerobot.info import Feature
from robowin.formats.lerobot.metadata import get_metadata, read_metadata
from robowin.formats.memory import MemoryFormat
from robowin.io.locations import DATA_SUFFIXES
from robowin.io.remote import redact
from robowin.media.camera import CameraOptions
from robowin.tables.columns import Kind, flatten_dimension_names, flatten_names, select_names
from robowin.tables.damage import find_undamaged
from robowin.tables.merged import (
    LEAVE_OUT,
    MergedStorage,
    Part,
    get_merged,
    make_merge_error,
    renumber_problem,
)
from robowin.tables.table import Table, with_cameras
from robowin.types import Ints

# Datasets need not agree on these.
OPTIONAL_COLUMNS = (*BOOKKEEPING, *SOURCE_COLUMNS)
# Each of these goes to the datasets whose format takes it.
FORMAT_OPTIONS = ("group_key", "order_key", "sort_by", "subset", "swap_red_blue")
# Wide enough for 29.97 beside 30000/1001.
RATE_TOLERANCE = 1e-5

DetectFormat = Callable[[Source], type[Format]]


@dataclass(frozen=True)
class Datasets:
    """`sources` that are merged even if they could be the files of one table. `rename` applies to each first."""

    sources: Sequence[Any]
    rename: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return abridge([_label(source, position) for position, source in enumerate(self.sources)], limit=5)


def get_features(table: Table) -> Mapping[str, Feature]:
    """What a LeRobot dataset declares of its columns, or those that the table merges. Other tables declare nothing."""
    declaring = get_metadata(table) or get_merged(table)
    return declaring.features if declaring else {}


def get_dimension_names(table: Table, column: str, width: int) -> tuple[str, ...]:
    """The declared names of the `width` values in a cell of `column`, or else none."""
    return flatten_dimension_names(get_features(table).get(column, {}).get("names"), width)


class OpenedFormat(Format):
    """A table that is already open, as one of a list."""

    name = "open tables"

    def __init__(self, source: Source, options: OpenOptions) -> None:
        super().__init__(source, options)
        self._table: Table = source.given.snapshot()
        self.ids = np.sort(self._table.episodes.ids)

    @staticmethod
    def detect(source: Source) -> bool:
        return hasattr(source.given, "snapshot")

    def open(self, ids: NDArray[Any]) -> Table:
        return with_cameras(self._table.select(ids), self.options.cameras)


class MergeFormat(Format):
    """Numbers the episodes of all its datasets from 0, in the order of the list. Each is opened by its own format."""

    name = "merged datasets"

    def __init__(self, source: Source, options: OpenOptions, detect: DetectFormat) -> None:
        super().__init__(source, options)
        given = source.given if isinstance(source.given, Datasets) else Datasets(source.given)
        self._members = []
        for position, each in enumerate(given.sources):
            own = Source(each, source.storage_options)
            format = OpenedFormat if OpenedFormat.detect(own) else detect(own)
            self._members.append(_Member(_label(each, position), own, format, options, given.rename))
        for argument in options.list_specific():
            if not any(argument in member.takes for member in self._members):
                raise ValueError(Message(Option(argument), " applies to none of the datasets. Leave it out."))
        if unused := [old for old in given.rename if not any(old in each.find_names() for each in self._members)]:
            raise ValueError(Message(Option("rename"), f" names {unused}, which none of the datasets has."))
        self._datasets = [member.start() for member in self._members]
        counts = np.array([len(dataset.ids) for dataset in self._datasets])
        self._first_ids: list[int] = (counts.cumsum() - counts).tolist()
        self.ids = np.arange(counts.sum())
        self._tables: dict[int, Table] = {}

    @staticmethod
    def detect(source: Source) -> bool:
        return isinstance(source.given, Datasets)

    def list_kinds(self) -> dict[str, Kind]:
        """List the columns that any of the datasets has, even if they cannot be merged."""
        kinds: dict[str, Kind] = {}
        for member in self._members:
            stored = member.find_kinds()
            names = member.find_names()
            for own in stored:
                if kinds.get(names[own]) != "camera" and own not in member.keys:
                    kinds[names[own]] = stored[own]
        if "task_index" in kinds:
            kinds["task"] = "cells"
        return {name: kind for name, kind in kinds.items() if name not in ("index", "task_index")}

    def index(self, ids: Ints) -> list[Problem]:
        chosen = self._divide(ids).items()
        return [self._renumber(at, problem) for at, own in chosen for problem in self._datasets[at].index(own)]

    def open(self, ids: Ints) -> Table:
        chosen = self._divide(ids) or {0: self._datasets[0].ids[:0]}
        self._tables = {at: self._datasets[at].open(own) for at, own in chosen.items()}
        parts = []
        first_row = 0
        for at, table in self._tables.items():
            member = self._members[at]
            names = member.map_columns(table)
            parts.append(Part(table, member.label, names, self._datasets[at].ids, self._first_ids[at], first_row, {}))
            first_row += table.episodes.num_rows
        return _merge(parts, self.options)

    def damage(self, table: Table) -> list[Problem]:
        tables = self._tables.items()
        return [self._renumber(at, problem) for at, own in tables for problem in self._datasets[at].damage(own)]

    def _divide(self, ids: Ints) -> dict[int, NDArray[Any]]:
        """Give, by its position, each dataset that has some of the merged `ids` its own ids for them."""
        shares = enumerate(np.split(ids, ids.searchsorted(self._first_ids[1:])))
        return {at: self._datasets[at].ids[own - self._first_ids[at]] for at, own in shares if len(own)}

    def _renumber(self, at: int, problem: Problem) -> Problem:
        return renumber_problem(problem, self._datasets[at].ids, self._first_ids[at])


def is_merged(source: Source, detect: DetectFormat, file_formats: Collection[type[Format]]) -> bool:
    """Tell whether a source lists several datasets. Paths that all have one of `file_formats` are one table's files."""
    given = source.given
    if not isinstance(given, list | tuple) or not given:
        return MergeFormat.detect(source)
    if not all(isinstance(each, str | os.PathLike) for each in given):
        return any(map(_is_table, given))
    # Files that end alike are alike, so a long list of shards costs no look at any.
    suffixes = {each: os.path.splitext(each)[1].lower() for each in given}
    unlike = {suffix if suffix in DATA_SUFFIXES else each: each for each, suffix in suffixes.items()}
    if len(unlike) == 1 and suffixes[given[0]] in DATA_SUFFIXES:
        return False
    formats = {detect(Source(each, source.storage_options)) for each in unlike.values()}
    return len(formats) > 1 or not formats <= set(file_formats)


def _is_table(given: Any) -> bool:
    source = Source(given)
    return OpenedFormat.detect(source) or MemoryFormat.detect(source)


class _Member:
    """One dataset of the list. It translates between its own names for columns and the merged ones."""

    def __init__(
        self, label: str, source: Source, format: type[Format], options: OpenOptions, rename: Mapping[str, str]
    ) -> None:
        self.label = label
        self.takes = () if format is LeRobotFormat else format.takes
        self._source = source
        self._format = format
        self._rename = rename
        plain = OpenOptions()
        defaults = {name: getattr(plain, name) for name in FORMAT_OPTIONS if name not in self.takes}
        self._options = replace(options, episodes=None, where=None, **defaults)
        self._kinds: Mapping[str, Kind] | None = None
        self.keys = (self._options.group_key, self._options.order_key)

    def start(self) -> Format:
        """Begin to open the dataset, with the options in its own names. The merged cameras do the caching."""
        options = self._options
        size = options.camera_options.image_size
        if isinstance(size, Mapping):
            size = {own: size[name] for name in size for own in self._translate([name])}
        columns = None if options.columns is None else self._translate([*options.columns, *self._list_task()])
        cameras = [own for own in self._translate(options.cameras) if self.find_kinds().get(own) != "camera"]
        own = replace(options, columns=columns, cameras=cameras, camera_options=CameraOptions(size, cache=False))
        return self._format(self._source, own)

    def find_kinds(self) -> Mapping[str, Kind]:
        """Find all the dataset's columns, whichever were asked for."""
        if self._kinds is None:
            if self._format is LeRobotFormat and self._source.folder:
                metadata = read_metadata(self._source.folder)
                self._kinds = merge_kinds(metadata.features, metadata.source_kinds)
            else:
                options = replace(self._options, columns=None, cameras=(), camera_options=CameraOptions(cache=False))
                dataset = self._format(self._source, options)
                self._kinds = dataset.open(dataset.ids[find_undamaged(dataset.ids, dataset.index(dataset.ids))]).kinds
        return self._kinds

    def find_names(self) -> dict[str, str]:
        """Map the name of each of the dataset's columns to its merged name."""
        return self._name_columns(self.find_kinds())

    def map_columns(self, table: Table) -> dict[str, str]:
        """Map the merged name of each column of `table`, but for those that number the frames, to its own."""
        known = self._kinds or {}
        # A column that was asked for keeps the name that it was asked for by.
        merged = self._name_columns({**table.kinds, **known})
        numbering = {table.group_key, table.order_key}
        asked = self._options.columns
        names: dict[str, str] = {}
        for own in table.kinds:
            name = merged[own]
            if own in numbering or (asked is not None and name not in (*asked, *BOOKKEEPING)):
                continue
            if names.setdefault(name, own) != own:
                raise make_merge_error(f"{names[name]!r} and {own!r} of {self.label} would both be called {name!r}")
        if "task_index" in names:
            names.setdefault("task", names["task_index"])
        return {name: own for name, own in names.items() if name not in (GROUP_KEY, ORDER_KEY, "index", "task_index")}

    def _name_columns(self, kinds: Mapping[str, Kind]) -> dict[str, str]:
        names = flatten_names(kinds)
        rename = dict(self._rename)
        if any(new == "task" and old in kinds for old, new in rename.items()):
            rename.setdefault("task", "source_task")
        return {own: rename.get(own, name) for own, name in names.items()}

    def _list_task(self) -> list[str]:
        names = self.find_names().values()
        return [name for name in ("task", "task_index") if name in names][:1]

    def _translate(self, names: Iterable[str]) -> list[str]:
        """Give the dataset's own name for each of the merged `names` that it has."""
        if not (wanted := list(names)):
            return []
        found = [own for own, name in self.find_names().items() if name in wanted]
        if self._format is LeRobotFormat:  # Its data files may hold more than it declares.
            found += [name for name in wanted if name not in (*self.find_names().values(), *OPTIONAL_COLUMNS)]
        return found


def _label(source: Any, position: int) -> str:
    return redact(os.fspath(source)) if isinstance(source, str | os.PathLike) else f"table {position} of the list"


def _merge(parts: Sequence[Part], options: OpenOptions) -> Table:
    """Check that `parts` agree, and make their table."""
    _check_unsplit(parts)
    fps = _agree_on_rate(parts, options.fps)
    if any("source_timestamp" in part.names for part in parts):
        parts = list(map(_add_source_timestamp, parts))
    kinds = _agree_on_columns(parts)
    cameras = [name for name, kind in kinds.items() if kind == "camera"]
    options.camera_options.check_names([name for name, kind in kinds.items() if kind != "numeric"])
    select_names("columns", [name for name in options.columns or () if name not in OPTIONAL_COLUMNS], kinds)
    select_names("cameras", options.cameras, kinds)
    features = {name: _merge_features(parts, name) for name in kinds}
    parts = [
        replace(
            part,
            table=with_cameras(part.table, [part.names[name] for name in cameras]),
            orders=_find_orders(part, features),
        )
        for part in parts
    ]
    unread = [f"{each} of {part.label}" for part in parts for each in part.table.storage.unread]
    partial = dict.fromkeys(name for part in parts for name in part.names if name not in kinds)
    unread += [f"the column {name!r}, which only some of the datasets have" for name in partial]
    kinds |= {GROUP_KEY: "numeric", ORDER_KEY: "numeric"}
    storage = MergedStorage(parts, kinds, features, unread, options.camera_options)
    table = Table(storage.episodes, storage, fps)
    # Shapes are compared as a column is opened. Where the declared ones differ, that need not wait.
    table.open(name for name in features if len({str(own.get("shape")) for _, own in _list_declared(parts, name)}) > 1)
    return table


def _add_source_timestamp(part: Part) -> Part:
    """Let a part's timestamps stand for those of its source, if it has no others."""
    times = {"source_timestamp": part.names["timestamp"]} if "timestamp" in part.names else {}
    return replace(part, names=times | dict(part.names))


def _check_unsplit(parts: Sequence[Part]) -> None:
    """Refuse the shards of one table, if merging them would cut an episode in two."""
    for first, second in pairwise(parts):
        before = first.table.episodes
        after = second.table.episodes
        is_same = before.ids[-1:].tolist() == after.ids[:1].tolist()
        if is_same and after.first_steps[0] == before.first_steps[-1] + before.lengths[-1]:
            cause = f"episode {after.ids[0]} of {first.label} goes on in {second.label}, so they are one table's files"
            raise make_merge_error(cause, "name their folder", "give a quoted glob")


def _agree_on_rate(parts: Sequence[Part], given: float | None) -> float | None:
    """Return the rate that all declare, or None if one declares none. A `given` one may not hide a difference."""
    rates = [(part.table.fps, part.label) for part in parts if part.table.fps is not None]
    is_declared = len(rates) == len(parts)
    if given is not None and not is_declared:
        rates += [(given, part.label) for part in parts if part.table.fps is None]
    for rate, label in rates:
        if not math.isclose(rate, rates[0][0], rel_tol=RATE_TOLERANCE):
            cause = f"the frame rate is {rates[0][0]:g} fps in {rates[0][1]}, and {rate:g} fps in {label}"
            raise make_merge_error(cause, "train on them as a Mixture")
    return rates[0][0] if is_declared else None


def _agree_on_columns(parts: Sequence[Part]) -> dict[str, Kind]:
    """Return the kind of each merged column. Encoded images are a camera if they are one in another part."""
    first = parts[0]
    for part in parts[1:]:
        differences = [
            f"{one.label} has {extra}, which {other.label} lacks"
            for one, other in ((first, part), (part, first))
            if (extra := [name for name in one.names if name not in (*other.names, *OPTIONAL_COLUMNS)])
        ]
        if differences:
            choose = Message("choose the shared columns with ", Option("columns"))
            raise make_merge_error(", and ".join(differences), choose)
    kinds: dict[str, Kind] = {}
    for name in filter(lambda name: name != "task" and all(name in part.names for part in parts), first.names):
        found = {part.table.kinds[part.names[name]]: part.label for part in parts}
        if "numeric" in found and len(found) > 1:
            other = next(label for kind, label in found.items() if kind != "numeric")
            raise make_merge_error(f"{name!r} holds numbers in {found['numeric']}, and not in {other}", LEAVE_OUT)
        kinds[name] = "camera" if "camera" in found else next(iter(found))
    return kinds | {"task": "cells"} if any("task" in part.names for part in parts) else kinds


def _list_declared(parts: Sequence[Part], name: str) -> list[tuple[Part, Feature]]:
    """List the parts that declare the merged column `name`, each with its feature."""
    features = ((part, get_features(part.table).get(part.names.get(name, ""))) for part in parts)
    return [(part, feature) for part, feature in features if feature]


def _list_dimensions(feature: Feature) -> tuple[str, ...]:
    shape = feature.get("shape", ())
    return flatten_dimension_names(feature.get("names"), shape[0]) if len(shape) == 1 and shape[0] > 1 else ()


def _merge_features(parts: Sequence[Part], name: str) -> Feature:
    """Take the feature of the first part that names its dimensions. Others that do must have the same names."""
    declared = _list_declared(parts, name)
    named = [(part, feature) for part, feature in declared if _list_dimensions(feature)] or declared[:1]
    for part, feature in named[1:]:
        shared = _list_dimensions(named[0][1])
        own = _list_dimensions(feature)
        if own != shared and (sorted(own) != sorted(shared) or len(set(own)) < len(own)):
            cause = f"the dimensions of {name!r} are {list(shared)} in {named[0][0].label}"
            raise make_merge_error(f"{cause}, and {list(own)} in {part.label}", "correct the names", LEAVE_OUT)
    return dict(named[0][1]) if named else {}


def _find_orders(part: Part, features: Mapping[str, Feature]) -> dict[str, list[int]]:
    """Find the columns whose dimensions `part` has in another order, each with its own place of every merged one."""
    orders = {}
    for name, merged in features.items():
        for _, feature in _list_declared([part], name):
            own = _list_dimensions(feature)
            if own and own != _list_dimensions(merged):
                orders[name] = list(map(own.index, _list_dimensions(merged)))
    return orders
