"""`robowin convert`: any table that we read, as LeRobot v3.0."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robowin.cli.source import Source
from robowin.cli.text import counted, printable
from robowin.media.encoding import Encoding
from robowin.tables.columns import select_names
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
    table = source.open(columns=_chosen(source, columns, without))
    has_other_task = options.get("task") or "task" in (options.get("rename") or {}).values()
    if "task" in without and not has_other_task:
        raise ValueError("A LeRobot dataset always has tasks. To replace them, give --task TEXT.")
    numbering = {table.group_key, table.order_key} & {"episode_index", "frame_index"}
    if source.description:
        numbering |= {"index", "task_index"}
    if needed := [name for name in without if name in numbering]:
        raise ValueError(f"--without names {needed}, which number the frames of every LeRobot dataset.")
    # A LeRobot table has its timestamps and numbering whether or not they were chosen.
    write_lerobot(
        table, target, columns=[name for name in table.kinds if name not in without], progress=True, **options
    )
    return f"Wrote {counted(len(table.episodes), 'episode')} and {counted(len(table), 'frame')} to {printable(target)}."


def encoding_of(**settings: Any) -> Encoding | None:
    """None if nothing is set, so that videos are copied."""
    chosen = {name: value for name, value in settings.items() if value is not None}
    return Encoding(**chosen) if chosen else None


def _chosen(source: Source, columns: Sequence[str] | None, without: Sequence[str]) -> list[str] | None:
    if not columns and not without:
        return None
    wanted = dict.fromkeys([*(columns or source.kinds), *source.kinds.keys() & {"task"}])
    return [name for name in wanted if name not in without]
