"""`robowin stats`: statistics as a table and as a file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from robowin.cli.source import Source, label_dimensions, list_columns, list_measurements
from robowin.cli.text import escape, format_table
from robowin.io.locations import DATA_SUFFIXES, INFO_NAME, check_local
from robowin.stats.compute import compute_stats
from robowin.stats.openpi import compute_norm_stats, parse_mask
from robowin.stats.values import Statistics
from robowin.tables.table import Table
from robowin.writing.writer import write_json

MAX_DIMENSIONS_SHOWN = 64
PROTECTED_SUFFIXES = (*DATA_SUFFIXES, ".mp4", ".jsonl")
# What LeRobot's recorder calls the two, and what openpi's conversion scripts do.
USUAL_COLUMNS = {"--state": ("observation.state", "state"), "--action": ("action", "actions")}


@dataclass(frozen=True)
class StatsReport:
    """The statistics of a table. As text, they have a block for each column, with a line for each dimension."""

    table: Table
    stats: Statistics
    form: Literal["robowin", "lerobot", "openpi"]

    def to_dict(self) -> dict[str, Any]:
        if self.form == "openpi":
            return self.stats.to_openpi()
        return self.stats.to_lerobot() if self.form == "lerobot" else self.stats.to_dict()

    def save(self, path: Path) -> None:
        """Write JSON, but over no data. A dataset's own `stats.json` keeps the columns that were not measured."""
        check_local(path)
        content = self.to_dict()
        resolved = path.resolve()
        is_meta = resolved.parent.name == "meta" and (resolved.parent.parent / INFO_NAME).is_file()
        is_protected = resolved.suffix.lower() in PROTECTED_SUFFIXES or (is_meta and resolved.name == "info.json")
        if is_protected and resolved.is_file():
            raise FileExistsError(f"{path} is part of a dataset, and would be lost. Choose another --output.")
        if is_meta and resolved.name == "stats.json":
            if self.form != "lerobot":
                raise ValueError(f"{path} must be in LeRobot's form. Add --lerobot, or choose another --output.")
            content = _read_entries(path) | content
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)

    def __str__(self) -> str:
        return "\n\n".join(map(self._format_column, self.stats))

    def _format_column(self, name: str) -> str:
        stats = self.stats[name]
        is_camera = self.table.kinds.get(name) == "camera"
        is_unnamed = is_camera or self.form == "openpi"
        labels = label_dimensions(self.table, "" if is_unnamed else name, stats.mean.shape)
        rows = [
            [label, *(f"{values.flat[at]:.6g}" for values in stats.values())]
            for at, label in enumerate(labels[:MAX_DIMENSIONS_SHOWN])
        ]
        lines = format_table([["channel" if is_camera else "dimension", *stats], *rows], "  ", numbers_from=1)
        more = f"\n  and {len(labels) - len(rows):,} more, which --json gives" if len(labels) > len(rows) else ""
        return f"{escape(name)} (count {stats.count})\n{lines}{more}"


def measure(
    source: Source,
    columns: Sequence[str] | None,
    quantiles: Sequence[float],
    validation_share: float | None,
    seed: int,
    as_lerobot: bool,
) -> StatsReport:
    """Measure `columns`, or all measurements. With `validation_share`, only on the training side of that split."""
    table = _open_training_side(source, columns or list_columns(source.kinds, "numeric"), validation_share, seed)
    names = columns or list_measurements(table)
    if not names:
        raise ValueError(f"{source} has no numeric measurements. Name a camera or another column with --columns.")
    stats = compute_stats(table, columns=names, quantiles=quantiles, seed=seed)
    return StatsReport(table, stats, "lerobot" if as_lerobot else "robowin")


def measure_for_openpi(
    source: Source,
    state: Sequence[str] | None,
    action: Sequence[str] | None,
    action_horizon: int | None,
    relative: str | None,
    validation_share: float | None,
    seed: int,
) -> StatsReport:
    """Measure `state` and `actions` as openpi does. `relative` is the text of a mask, such as `6,-1`."""
    if action_horizon is None:
        raise ValueError("--openpi needs --action-horizon, the action_horizon of the model's config, such as 50.")
    mask = None if relative is None else parse_mask(relative)
    state = _choose_columns(source, "--state", state)
    action = _choose_columns(source, "--action", action)
    table = _open_training_side(source, list(dict.fromkeys([*state, *action])), validation_share, seed)
    return StatsReport(table, compute_norm_stats(table, state, action, action_horizon, mask), "openpi")


def _choose_columns(source: Source, flag: str, given: Sequence[str] | None) -> Sequence[str]:
    """Check the columns that were given for `flag`, or else find the one that has a usual name."""
    numeric = list_columns(source.kinds, "numeric")
    if given is None:
        given = [name for name in USUAL_COLUMNS[flag] if name in numeric]
        if len(given) != 1:
            raise ValueError(f"Say with {flag} which columns make up the {flag[2:]}. Choose from {numeric}.")
    if unknown := [name for name in given if name not in numeric]:
        raise ValueError(f"{flag} names {unknown}, which are absent or not numbers. Choose from {numeric}.")
    return given


def _open_training_side(source: Source, columns: Sequence[str], validation_share: float | None, seed: int) -> Table:
    table = source.open(columns=columns)
    return table if validation_share is None else table.split(validation_share, seed)[0]


def _read_entries(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing or broken file has no entries, and is there to be replaced."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
