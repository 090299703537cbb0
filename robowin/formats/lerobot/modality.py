"""GR00T's `meta/modality.json`: named slices of the state and the action, annotations as text, and its cameras."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.errors import DatasetError
from robowin.formats.lerobot.info import Feature
from robowin.formats.lerobot.metadata import StoredStats
from robowin.formats.metadata_files import make_metadata_error, pin_present, read_json
from robowin.io.files import Folder
from robowin.tables.columns import NO_ROWS, Column, Kind, copy_into, flatten_dimension_names, is_dense
from robowin.types import Ints

MODALITY_NAME = "meta/modality.json"
# The column that an entry means if it has no `original_key`.
DEFAULT_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}
# What each section's columns are called. An annotation's own name is taken by the stored column of task numbers.
PREFIXES = {"state": "state.", "action": "action.", "annotation": "language.annotation."}


@dataclass(frozen=True)
class ModalityColumn:
    """The values `start:end` of the column `source`, or for an annotation the tasks that it numbers."""

    source: str
    is_annotation: bool
    start: Any = None
    end: Any = None

    @property
    def kind(self) -> Kind:
        return "cells" if self.is_annotation else "numeric"


def read_modality(folder: Folder) -> dict[str, Any] | None:
    """Read `modality.json` and check its form. Return None if the dataset has none."""
    if not (file := pin_present(folder, [MODALITY_NAME]).get(MODALITY_NAME)):
        return None
    modality = read_json(file)
    for section in DEFAULT_KEYS:
        if not is_section(modality.get(section, {})):
            raise make_metadata_error(file.path, f"{section} is not a mapping from names to entries")
    return modality


def is_section(entries: Any) -> bool:
    return isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())


def get_source_name(section: str, key: str, entry: Mapping[str, Any]) -> str:
    """Return the name of the column that an entry refers to."""
    return str(entry.get("original_key") or DEFAULT_KEYS.get(section, "").format(key))


def list_modality_columns(folder: Folder, names: Iterable[str]) -> dict[str, ModalityColumn]:
    """List the columns that `modality.json` defines. It is read only if one of `names` could be among them."""
    if not any(str(name).startswith(tuple(PREFIXES.values())) for name in names):
        return {}
    modality = read_modality(folder) or {}
    columns = {}
    for section, prefix in PREFIXES.items():
        for key, entry in modality.get(section, {}).items():
            source = get_source_name(section, key, entry)
            if section == "annotation":
                columns[prefix + key] = ModalityColumn("task" if source == "task_index" else source, True)
            else:
                columns[prefix + key] = ModalityColumn(source, False, entry.get("start"), entry.get("end"))
    return columns


def find_unlisted_cameras(folder: Folder, cameras: list[str]) -> list[str]:
    """Find those of `cameras` that `modality.json` leaves out of its list of videos, if it has a readable one."""
    try:
        modality = read_modality(folder) if cameras else None
    except DatasetError:
        return []
    if modality is None or "video" not in modality:
        return []
    listed = {get_source_name("video", key, entry) for key, entry in modality["video"].items()}
    return [name for name in cameras if name not in listed]


def check_source(folder: Folder, name: str, column: ModalityColumn, kinds: Mapping[str, Kind]) -> None:
    """Raise unless the source of the column `name` is among `kinds`, and can be sliced or looked up."""
    if kinds.get(column.source) not in ("numeric", column.kind):
        raise _make_error(folder, name, f"the dataset has no column of numbers called {column.source!r}")


def slice_column(folder: Folder, name: str, column: ModalityColumn, source: Column) -> Column:
    """Make the column `name` from its opened `source`, and raise if its range does not fit."""
    cell = np.shape(source.take(NO_ROWS))[1:]
    if not is_dense(source) or len(cell) > 1:
        raise _make_error(folder, name, f"the cells of {column.source!r} are not vectors of one length")
    width = cell[0] if cell else 1
    if type(column.start) is not int or type(column.end) is not int or not 0 <= column.start < column.end <= width:
        bounds = f"its start {column.start!r:.50} and end {column.end!r:.50}"
        raise _make_error(folder, name, f"{bounds} are no range among the {width} values of {column.source!r}")
    return SlicedColumn(source, width, column.start, column.end)


def describe_columns(columns: Mapping[str, ModalityColumn], declared: Mapping[str, Feature]) -> dict[str, Feature]:
    """Make a feature for each of these opened columns, from the `declared` one of its source."""
    features: dict[str, Feature] = {}
    for name, column in columns.items():
        if column.is_annotation:
            features[name] = {"dtype": "string", "shape": (1,), "names": None}
            continue
        source = declared.get(column.source, {"dtype": "float32", "shape": ()})
        names = flatten_dimension_names(source.get("names"), int(np.prod(source["shape"])))
        features[name] = {
            "dtype": source["dtype"],
            "shape": (column.end - column.start,),
            "names": list(names[column.start : column.end]) if len(names) >= column.end else None,
        }
    return features


def slice_stats(columns: Mapping[str, ModalityColumn], stats: StoredStats) -> StoredStats:
    """Cut the stored statistics of each slice from those of its source, where those cover it."""
    sliced = {}
    for name, column in columns.items():
        if not column.is_annotation and isinstance(source := stats.get(column.source), dict):
            sliced[name] = {
                statistic: np.copy(values if statistic == "count" else values[column.start : column.end])
                for statistic, values in source.items()
                if statistic == "count" or (np.ndim(values) == 1 and len(values) >= column.end)
            }
    return sliced


@dataclass(frozen=True, eq=False)
class SlicedColumn:
    """The values `start:end` of a column of vectors of `width` values."""

    source: Column
    width: int
    start: int
    end: int

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        vectors = np.reshape(self.source.take(rows), (*rows.shape, self.width))
        return copy_into(out, vectors[..., self.start : self.end].copy())

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


def _make_error(folder: Folder, name: str, cause: str) -> DatasetError:
    """Make the error for a wrong entry. It is no damage to any episode, and so is never skipped."""
    return DatasetError(f"{folder.path}/{MODALITY_NAME}: {name!r} cannot be read, as {cause}. Correct its entry.")
