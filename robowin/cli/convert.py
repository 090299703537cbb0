"""`robowin convert`: any table that we read, as LeRobot v3.0."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robowin.cli.source import Source
from robowin.cli.text import escape, format_count
from robowin.media.encoding import Encoding
from robowin.tables.columns import select_names
from robowin.tables.table import Table
from robowin.writing.writer import write_lerobot


def convert(
    source: Source, target: Path, columns: Sequence[str] | None, without: Sequence[str] | None, **options: Any
) -> str:
    """Write `columns`, or all, but for those in `without`, and say so. `options` go to `write_lerobot`."""
    folder = Path(source.location).expanduser().resolve()
    if folder.is_dir() and target.expanduser().resolve().is_relative_to(folder):
        raise ValueError(f"{target} lies inside the source {source}. Choose a target outside it.")
    without = select_names("--without", without, source.kinds) if without else []
    if both := [name for name in columns or () if name in without]:
        raise ValueError(f"--columns and --without both name {both}. Leave them out of one.")
    table = source.open(columns=_choose_columns(source, columns, without))
    has_other_task = options.get("task") or "task" in (options.get("rename") or {}).values()
    if "task" in without and not has_other_task:
        raise ValueError("A LeRobot dataset always has tasks. To replace them, give --task TEXT.")
    _check_numbering_kept(source, table, without)
    # A LeRobot table has its timestamps and numbering whether or not they were chosen.
    kept = [name for name in table.kinds if name not in without]
    write_lerobot(table, target, columns=kept, progress=True, **options)
    episodes = format_count(len(table.episodes), "episode")
    return f"Wrote {episodes} and {format_count(len(table), 'frame')} to {escape(target)}."


def make_encoding(**settings: Any) -> Encoding | None:
    """Make an `Encoding` of the settings that are given. With none, return None, so that videos are copied."""
    chosen = {name: value for name, value in settings.items() if value is not None}
    return Encoding(**chosen) if chosen else None


def _choose_columns(source: Source, columns: Sequence[str] | None, without: Sequence[str]) -> list[str] | None:
    """The columns to open, with the task unless it is left out. None means all."""
    if not columns and not without:
        return None
    wanted = dict.fromkeys([*(columns or source.kinds), *source.kinds.keys() & {"task"}])
    return [name for name in wanted if name not in without]


def _check_numbering_kept(source: Source, table: Table, without: Sequence[str]) -> None:
    numbering = {table.group_key, table.order_key} & {"episode_index", "frame_index"}
    if source.metadata:
        numbering |= {"index", "task_index"}
    if needed := [name for name in without if name in numbering]:
        raise ValueError(f"--without names {needed}, which number the frames of every LeRobot dataset.")
