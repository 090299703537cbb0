"""`robowin stats`: statistics as a table and as a file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robowin.cli.source import Source, dimension_labels, measurements
from robowin.cli.text import printable, tabulated
from robowin.io.locations import DATA_SUFFIXES, INFO_NAME, check_local
from robowin.stats.compute import compute_stats
from robowin.stats.values import Statistics
from robowin.tables.table import Table
from robowin.writing.writer import write_json

MAX_DIMENSIONS_SHOWN = 64
PROTECTED_SUFFIXES = (*DATA_SUFFIXES, ".mp4", ".jsonl")


@dataclass(frozen=True)
class StatsReport:
    """`str()` has a block for each column, with a line for each dimension."""

    table: Table
    stats: Statistics
    as_lerobot: bool

    def to_dict(self) -> dict[str, Any]:
        return self.stats.to_lerobot() if self.as_lerobot else self.stats.to_dict()

    def save(self, path: Path) -> None:
        """A dataset's own `stats.json` keeps the columns that were not measured, as its cameras seldom are."""
        check_local(path)
        content, place = self.to_dict(), path.resolve()
        is_meta = place.parent.name == "meta" and (place.parent.parent / INFO_NAME).is_file()
        if place.is_file() and (place.suffix.lower() in PROTECTED_SUFFIXES or (is_meta and place.name == "info.json")):
            raise FileExistsError(f"{path} is part of a dataset, and would be lost. Choose another --output.")
        if is_meta and place.name == "stats.json":
            if not self.as_lerobot:
                raise ValueError(f"{path} must be in LeRobot's form. Add --lerobot, or choose another --output.")
            content = _entries(path) | content
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)

    def __str__(self) -> str:
        return "\n\n".join(map(self._block, self.stats))

    def _block(self, name: str) -> str:
        stats, is_camera = self.stats[name], self.table.kinds[name] == "camera"
        labels = dimension_labels(self.table, "" if is_camera else name, stats.mean.shape)
        rows = [
            [label, *(f"{values.flat[at]:.6g}" for values in stats.values())]
            for at, label in enumerate(labels[:MAX_DIMENSIONS_SHOWN])
        ]
        lines = tabulated([["channel" if is_camera else "dimension", *stats], *rows], "  ", numbers_from=1)
        more = f"\n  and {len(labels) - len(rows):,} more, which --json gives" if len(labels) > len(rows) else ""
        return f"{printable(name)} (count {stats.count})\n{lines}{more}"


def measure(
    source: Source,
    columns: Sequence[str] | None,
    quantiles: Sequence[float],
    validation_share: float | None,
    seed: int,
    as_lerobot: bool,
) -> StatsReport:
    """Of `columns`, or all measurements. With `validation_share`, of the training side of that split."""
    table = source.open(columns=columns or [name for name, kind in source.kinds.items() if kind == "numeric"])
    if validation_share is not None:
        table, _ = table.split(validation_share, seed)
    if not (names := columns or measurements(table)):
        raise ValueError(f"{source} has no numeric measurements. Name a camera or another column with --columns.")
    return StatsReport(table, compute_stats(table, columns=names, quantiles=quantiles, seed=seed), as_lerobot)


def _entries(path: Path) -> dict[str, Any]:
    """Those of a JSON object. A missing or broken file has none, and is there to be replaced."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
