"""`robowin stats`: statistics as a table and as a file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robowin.cli.source import Source, label_dimensions, list_columns, list_measurements
from robowin.cli.text import escape, format_table
from robowin.io.locations import DATA_SUFFIXES, INFO_NAME, check_local
from robowin.stats.compute import compute_stats
from robowin.stats.values import Statistics
from robowin.tables.table import Table
from robowin.writing.writer import write_json

MAX_DIMENSIONS_SHOWN = 64
PROTECTED_SUFFIXES = (*DATA_SUFFIXES, ".mp4", ".jsonl")


@dataclass(frozen=True)
class StatsReport:
    """The statistics of a table. As text, they have a block for each column, with a line for each dimension."""

    table: Table
    stats: Statistics
    as_lerobot: bool

    def to_dict(self) -> dict[str, Any]:
        return self.stats.to_lerobot() if self.as_lerobot else self.stats.to_dict()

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
            if not self.as_lerobot:
                raise ValueError(f"{path} must be in LeRobot's form. Add --lerobot, or choose another --output.")
            content = _read_entries(path) | content
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)

    def __str__(self) -> str:
        return "\n\n".join(map(self._format_column, self.stats))

    def _format_column(self, name: str) -> str:
        stats = self.stats[name]
        is_camera = self.table.kinds[name] == "camera"
        labels = label_dimensions(self.table, "" if is_camera else name, stats.mean.shape)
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
    table = source.open(columns=columns or list_columns(source.kinds, "numeric"))
    if validation_share is not None:
        table, _ = table.split(validation_share, seed)
    names = columns or list_measurements(table)
    if not names:
        raise ValueError(f"{source} has no numeric measurements. Name a camera or another column with --columns.")
    return StatsReport(table, compute_stats(table, columns=names, quantiles=quantiles, seed=seed), as_lerobot)


def _read_entries(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing or broken file has no entries, and is there to be replaced."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
