"""`Statistics` and `ColumnStats`, and their conversion to and from our files, LeRobot's, openpi's and ACT's."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.types import Floats, MissingKey, Names, as_names

FORMAT = "robowin-statistics"
VERSION = 1
LEROBOT_HISTOGRAM_BINS = 5000
OPENPI_KEY = "norm_stats"
OPENPI_STATISTICS = ("mean", "std", "q01", "q99")


class ColumnStats(Mapping[str, Floats]):
    """One column's statistics, by key or attribute: `min`, `max`, `mean`, `std`, and quantiles such as `q01`.

    Each is float64 in the shape of one cell, or `[C, 1, 1]` for a camera. `count` is the number of cells
    measured, if known. Statistics that came from elsewhere may lack any of them.
    """

    def __init__(self, count: Any = None, **values: Any) -> None:
        self.count = None if count is None else int(np.max(_as_floats("count", count)))
        self._values = {name: _as_floats(name, value) for name, value in values.items() if value is not None}
        if len({value.shape for value in self._values.values()}) > 1:
            shapes = {name: list(value.shape) for name, value in self._values.items()}
            raise ValueError(f"the statistics must all have one shape, not {shapes}")

    def __getitem__(self, name: str) -> Floats:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, name: str) -> Floats:
        values = vars(self).get("_values", {})
        if name not in values:
            raise AttributeError(f"These statistics have no {name!r}. They have {list(values)}.")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        """Replace a statistic, such as `std`, under its key too, by which it is saved and used."""
        if name in ("count", "_values"):
            super().__setattr__(name, value)
        else:
            self._values = ColumnStats(**{**self._values, name: value})._values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ColumnStats) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        values = "".join(f", {name}={value!r}" for name, value in self.items())
        return f"ColumnStats(count={self.count}{values})"

    def quantile(self, share: float) -> Floats:
        """Return the quantile at `share`, such as 0.995, which must have been measured."""
        return getattr(self, quantile_name(share))

    def to_dict(self) -> dict[str, Any]:
        return {"count": self.count} | {name: value.tolist() for name, value in self.items()}


class Statistics(dict[str, ColumnStats]):
    """`ColumnStats` by column name."""

    def __missing__(self, column: str) -> ColumnStats:
        raise MissingKey(f"There are no statistics for {column!r}. Measure it, or choose from {list(self)}.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON from which `load` gets every bit back."""
        Path(path).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file written by `save`, LeRobot's `stats.json`, or openpi's `norm_stats.json`."""
        try:
            document = json.loads(Path(path).read_bytes())
            if isinstance(document, dict) and document.get("format") == FORMAT:
                return cls.from_dict(document)
            return cls.from_openpi(document) if _is_openpi(document) else cls.from_lerobot(document)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} cannot be read as statistics: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """Convert to plain lists, numbers and text, for JSON or a checkpoint."""
        columns = {column: stats.to_dict() for column, stats in self.items()}
        return {"format": FORMAT, "version": VERSION, "columns": columns}

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        if (version := document.get("version")) != VERSION:
            raise ValueError(
                f"The statistics have version {version!r}, and this robowin reads {VERSION}. Upgrade robowin."
            )
        return cls(_parse_columns(document.get("columns")))

    def to_lerobot(self) -> dict[str, dict[str, list[Any]]]:
        """Convert to the content of LeRobot's `stats.json`, ready for `json.dump`."""
        return {column: _to_lerobot(stats) for column, stats in self.items()}

    @classmethod
    def from_lerobot(cls, stats: Mapping[str, Mapping[str, Any]]) -> Self:
        """Convert from `meta.stats`, or the content of `stats.json`. As there, shape `[1]` is a scalar column's."""
        return cls({column: _from_lerobot(found) for column, found in _parse_columns(stats).items() if found})

    def to_openpi(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Convert to the content of openpi's `norm_stats.json`, ready for `json.dump`."""
        return {OPENPI_KEY: {column: _to_openpi(stats) for column, stats in self.items()}}

    @classmethod
    def from_openpi(cls, document: Mapping[str, Any]) -> Self:
        """Convert from the content of `norm_stats.json`, whose keys are usually `state` and `actions`."""
        return cls(_parse_columns(document.get(OPENPI_KEY)))

    def to_act(self, state: Names = "qpos", action: Names = "action") -> dict[str, NDArray[np.float32]]:
        """Convert these columns to ACT's `qpos_mean`, `qpos_std`, `action_mean` and `action_std`, float32 `[D]`."""
        joined = {"qpos": self.joined(state), "action": self.joined(action)}
        return {
            f"{key}_{name}": getattr(stats, name).astype(np.float32)
            for key, stats in joined.items()
            for name in ("mean", "std")
        }

    @classmethod
    def from_act(cls, arrays: Mapping[str, Any]) -> Self:
        """Make statistics of `qpos` and `action` from ACT's four arrays. Other entries are ignored."""
        wanted = {key: {name: f"{key}_{name}" for name in ("mean", "std")} for key in ("qpos", "action")}
        if missing := [entry for names in wanted.values() for entry in names.values() if entry not in arrays]:
            raise ValueError(f"ACT's statistics lack {missing}. They have {list(arrays)}.")
        found = {key: {name: arrays[entry] for name, entry in names.items()} for key, names in wanted.items()}
        return cls({key: cls(_parse_columns(found)).joined(key) for key in found})

    def joined(self, columns: Names) -> ColumnStats:
        """Return the statistics `[D]` of the vector made by flattening these columns and joining them in order."""
        parts = [self[column] for column in as_names("columns", columns)]
        first = parts[0]
        shared = [name for name in first if all(name in part for part in parts)]
        values = {name: np.concatenate([part[name].ravel() for part in parts]) for name in shared}
        return ColumnStats(first.count, **values)


def as_statistics(stats: Mapping[str, Mapping[str, Any]]) -> Statistics:
    """Take our own statistics as they are, and read plain mappings, such as `meta.stats`, as LeRobot's."""
    found = Statistics.from_lerobot(stats)
    found.update({column: given for column, given in stats.items() if isinstance(given, ColumnStats)})
    return found


def quantile_name(share: float) -> str:
    """Give `q01` for 0.01, `q50` for 0.5, and `q99.5` for 0.995."""
    whole, point, fraction = f"{share * 100:.10f}".rstrip("0").partition(".")
    return f"q{whole:0>2}{point if fraction else ''}{fraction}"


def _parse_columns(columns: Any) -> dict[str, ColumnStats]:
    if not isinstance(columns, Mapping):
        raise ValueError(f"Statistics must map column names to their values, not be {columns!r:.60}.")
    parsed = {}
    for column, values in columns.items():
        try:
            parsed[column] = values if isinstance(values, ColumnStats) else ColumnStats(**values)
        except (TypeError, ValueError) as error:
            cause = error if isinstance(values, Mapping) else f"{values!r:.60} is not a mapping"
            raise ValueError(
                f'In the statistics of {column!r}, {cause}. Each column takes the form {{"mean": [...], "std": [...]}}.'
            ) from None
    return parsed


def _as_floats(name: str, value: Any) -> Floats:
    try:
        return np.array(value.tolist() if hasattr(value, "tolist") else value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} is {value!r:.60}, which is not an array of numbers") from None


def _is_openpi(document: Any) -> bool:
    """A LeRobot feature that happened to be called `norm_stats` would hold numbers, and not further mappings."""
    columns = document.get(OPENPI_KEY) if isinstance(document, dict) else None
    return isinstance(columns, dict) and any(isinstance(values, dict) for values in columns.values())


def _to_openpi(stats: ColumnStats) -> dict[str, Any]:
    return {name: np.atleast_1d(stats[name]).tolist() if name in stats else None for name in OPENPI_STATISTICS}


def _to_lerobot(stats: ColumnStats) -> dict[str, list[Any]]:
    values = {name: np.atleast_1d(value).tolist() for name, value in stats.items()}
    values.pop("quantile_error", None)
    return values if stats.count is None else values | {"count": [stats.count]}


def _from_lerobot(stats: ColumnStats) -> ColumnStats:
    values = {name: value.reshape(()) if value.shape == (1,) else value for name, value in stats.items()}
    if {"min", "max", "q01"} <= values.keys():
        # LeRobot reads quantiles off a histogram, so two that coincide can lie a whole bin apart.
        values["quantile_error"] = (values["max"] - values["min"]) / LEROBOT_HISTOGRAM_BINS
    return ColumnStats(stats.count, **values)
